//! The connectors as their topic holds them. Each fact has a key of its own, so a pause never undoes an update.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::json;

use super::config_topic::ConfigRecord;
use super::connector::{DesiredState, Target};
use crate::change::Offset;
use crate::config::Properties;

const CONFIG: &str = "config/";
const STATE: &str = "state/";
const RESTART: &str = "restart/";
const RETRY: &str = "retry/";

pub enum Change {
    Configure(Properties),
    SetTarget(Target),
    Restart { only_failed: bool },
    Delete,
}

impl Change {
    pub fn notes(&self, name: &str) -> Vec<ConfigRecord> {
        let key = |kind: &str| format!("{kind}{name}");
        match self {
            Self::Configure(properties) => vec![(key(CONFIG), Some(json!(properties).to_string()))],
            Self::SetTarget(target) => vec![(key(STATE), Some(json!(target).to_string()))],
            // The record's offset is what tells one request from the next.
            Self::Restart { only_failed } => vec![(key(if *only_failed { RETRY } else { RESTART }), Some("{}".into()))],
            Self::Delete => [CONFIG, STATE, RESTART, RETRY].into_iter().map(|kind| (key(kind), None)).collect(),
        }
    }

    /// For the connector of `frazil run`, which has no config topic.
    pub fn apply(self, desired: &mut DesiredState) {
        match self {
            Self::Configure(properties) => desired.properties = properties,
            Self::SetTarget(target) => desired.target = target,
            Self::Restart { only_failed: false } => desired.restarts += 1,
            Self::Restart { only_failed: true } => desired.retries += 1,
            Self::Delete => desired.target = Target::Stopped,
        }
    }
}

#[derive(Default)]
pub struct ConfigState(BTreeMap<String, (Offset, String)>);

impl ConfigState {
    pub fn enter(&mut self, offset: Offset, (key, value): ConfigRecord) {
        match value {
            Some(value) => self.0.insert(key, (offset, value)),
            None => self.0.remove(&key),
        };
    }

    fn value<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Option<T> {
        serde_json::from_str(&self.0.get(&format!("{kind}{name}"))?.1).ok()
    }

    /// A configuration that cannot be read counts as an empty one, so the connector shows as failed and can be deleted.
    pub fn desired(&self, name: &str) -> Option<DesiredState> {
        let offset = |kind: &str| self.0.get(&format!("{kind}{name}")).map(|(offset, _)| *offset);
        offset(CONFIG).map(|_| DesiredState {
            properties: self.value(CONFIG, name).unwrap_or_default(),
            target: self.value(STATE, name).unwrap_or_default(),
            restarts: offset(RESTART).unwrap_or(-1),
            retries: offset(RETRY).unwrap_or(-1),
        })
    }

    pub fn desired_states(&self) -> BTreeMap<String, DesiredState> {
        let names = self.0.keys().filter_map(|key| key.strip_prefix(CONFIG));
        names.filter_map(|name| Some((name.to_owned(), self.desired(name)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(changes: &[Change]) -> ConfigState {
        let mut state = ConfigState::default();
        for (offset, note) in (0..).zip(changes.iter().flat_map(|change| change.notes("a/b"))) {
            state.enter(offset, note);
        }
        state
    }

    fn configure(topic: &str) -> Change {
        Change::Configure([("topics".to_owned(), topic.to_owned())].into())
    }

    #[test]
    fn an_update_keeps_the_pause() {
        let desired_states =
            after(&[configure("old"), Change::SetTarget(Target::Paused), configure("new")]).desired_states();
        assert_eq!(
            (desired_states["a/b"].target, desired_states["a/b"].properties["topics"].as_str()),
            (Target::Paused, "new")
        );
    }

    #[test]
    fn a_deleted_connector_leaves_nothing() {
        let restart = Change::Restart { only_failed: false };
        assert!(after(&[configure("t"), Change::SetTarget(Target::Paused), restart, Change::Delete]).0.is_empty());
        assert!(after(&[Change::SetTarget(Target::Paused)]).desired_states().is_empty());
    }

    #[test]
    fn junk_is_no_connector_or_one_that_fails() {
        let mut state = ConfigState::default();
        state.enter(0, ("other".into(), Some("{}".into())));
        state.enter(1, ("config/x".into(), Some("not JSON".into())));
        let desired_states = state.desired_states();
        assert_eq!(desired_states.keys().collect::<Vec<_>>(), ["x"]);
        assert!(desired_states["x"].properties.is_empty());
    }
}
