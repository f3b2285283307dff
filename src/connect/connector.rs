//! One connector in this worker: its desired state and its observed state.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::connector_status::{ConnectorStatus, Observation, Phase};
use crate::config::{Config, Properties};
use crate::observe::{TableStates, safe_line};
use crate::pipeline::{Controls, Reloaded};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Target {
    #[default]
    Running,
    Paused,
    Stopped,
}

#[derive(Clone, Default, PartialEq)]
pub struct DesiredState {
    /// As written, with their secrets.
    pub properties: Properties,
    pub target: Target,
    /// Each changes with a request to restart: the first for every worker, the second for those where it has failed.
    pub restarts: i64,
    pub retries: i64,
}

impl DesiredState {
    fn is_ended_by(&self, new: &Self, has_failed: bool) -> bool {
        self.properties != new.properties
            || self.target != new.target
            || self.restarts != new.restarts
            || (has_failed && self.retries != new.retries)
    }
}

#[derive(Default)]
struct Known {
    desired: DesiredState,
    /// Cancels the work for an earlier desired state.
    superseded: CancellationToken,
    phase: Phase,
    states: Option<TableStates>,
    observed: Option<Observation>,
    reload_error: Option<String>,
}

pub struct Connector {
    pub name: String,
    /// Cancelled when it is deleted, or the process ends.
    pub ended: CancellationToken,
    pub controls: Controls,
    /// Whether an API shows its tables.
    pub is_monitored: bool,
    known: Mutex<Known>,
}

impl Connector {
    pub fn new(name: String, desired: DesiredState, shutdown: &CancellationToken) -> Self {
        let known = Mutex::new(Known { desired, ..Known::default() });
        Self { name, ended: shutdown.child_token(), controls: Controls::default(), is_monitored: true, known }
    }

    /// The one that the process's own settings describe.
    pub fn of_settings(config: &Config, is_monitored: bool, shutdown: &CancellationToken) -> Self {
        let properties = shown_properties(config);
        let name = properties.get("name").cloned().unwrap_or_else(|| config.group());
        Self { is_monitored, ..Self::new(name, DesiredState { properties, ..DesiredState::default() }, shutdown) }
    }

    /// With `needs_new_clients` the pipeline ends and starts again. Otherwise only the tables that change do.
    pub fn reload(&self, reloaded: Reloaded, needs_new_clients: bool) {
        let mut known = self.known();
        known.desired.properties = shown_properties(&reloaded.config);
        self.controls.reloaded.send_replace(Some(reloaded));
        if needs_new_clients || matches!(known.phase, Phase::Failed(_)) {
            known.superseded.cancel();
        }
    }

    /// Ends the pipeline in this worker, so that it starts again with its settings loaded anew.
    pub fn reconnect(&self) {
        self.known().superseded.cancel();
    }

    pub fn set_reload_error(&self, problem: Option<String>) {
        self.known().reload_error = problem.as_deref().map(safe_line);
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn desired(&self) -> DesiredState {
        self.known().desired.clone()
    }

    pub fn update_desired(&self, change: impl FnOnce(&mut DesiredState)) {
        let has_failed = self.status().has_failed();
        let mut known = self.known();
        let before = known.desired.clone();
        change(&mut known.desired);
        if before.is_ended_by(&known.desired, has_failed) {
            known.superseded.cancel();
        }
    }

    /// The desired state, and a token that is cancelled when that no longer holds.
    pub fn watch_desired(&self) -> (DesiredState, CancellationToken) {
        let mut known = self.known();
        known.superseded = self.ended.child_token();
        (known.desired.clone(), known.superseded.clone())
    }

    pub fn enter(&self, phase: Phase, states: Option<TableStates>) {
        let mut known = self.known();
        if matches!(phase, Phase::Refused(_)) {
            known.observed = None;
        }
        known.phase = phase;
        known.states = states;
    }

    pub fn record(&self, observed: Observation) {
        self.known().observed = Some(observed);
    }

    pub fn status(&self) -> ConnectorStatus {
        let known = self.known();
        let reports = known.states.as_ref().map(TableStates::current).unwrap_or_default();
        let mut status = ConnectorStatus::new(&self.name, known.phase.clone(), known.observed.clone(), reports);
        status.reload_error.clone_from(&known.reload_error);
        for group in &mut status.observed.groups {
            group.take_report(
                known.states.as_ref().and_then(|states| states.groups.current().get(&group.group).cloned()),
            );
        }
        status
    }
}

/// What Connect's tools are shown, also of settings that came as TOML.
fn shown_properties(config: &Config) -> Properties {
    if let Some(properties) = &config.connector {
        return properties.clone();
    }
    let pattern = config.kafka.topics_regex.as_ref().map(ToString::to_string);
    let topics = config.listed_topics().join(",");
    let pairs = [
        ("name", Some(config.group())),
        ("connector.class", Some("Frazil".to_owned())),
        ("topics", (!topics.is_empty()).then_some(topics)),
        ("topics.regex", pattern),
    ];
    pairs.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    #[test]
    fn work_is_cancelled_only_when_the_desired_state_changes() {
        let connector = Connector::new("shop".into(), DesiredState::default(), &CancellationToken::new());
        let (_, superseded) = connector.watch_desired();
        connector.update_desired(|desired| desired.target = Target::Running);
        connector.update_desired(|desired| desired.retries += 1);
        assert!(!superseded.is_cancelled());

        connector.enter(Phase::Failed(Error::stop("no")), None);
        connector.update_desired(|desired| desired.retries += 1);
        assert!(superseded.is_cancelled());

        let (_, superseded) = connector.watch_desired();
        assert!(!superseded.is_cancelled());
        connector.update_desired(|desired| desired.target = Target::Paused);
        assert!(superseded.is_cancelled() && !connector.ended.is_cancelled());
    }
}
