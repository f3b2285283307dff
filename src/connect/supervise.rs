//! Keeps a connector in its desired state. To pause it is to end its pipeline, and to resume it is to start a new one.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::connector::{Connector, DesiredState, Target};
use super::connector_status::Phase;
use super::monitor::Monitor;
use super::takeover::ConnectSink;
use crate::config::{Config, Properties};
use crate::error::Result;
use crate::observe::TableStates;

/// What follows when a pipeline ends by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exit { until_idle: bool },
    AwaitRestart,
}

pub async fn keep_running(
    connector: &Connector,
    ending: Ending,
    load: impl Fn(&Properties) -> Result<Arc<Config>>,
) -> Result<()> {
    let (name, mut monitor) = (&connector.name, Monitor::default());
    while !connector.ended.is_cancelled() {
        let (desired, superseded) = connector.watch_desired();
        let config = match connector.controls.config().map_or_else(|| load(&desired.properties), Ok) {
            Ok(config) => config,
            Err(cause) => {
                tracing::error!("connector {name} cannot run: {cause}");
                connector.enter(idle_phase(desired.target).unwrap_or(Phase::Refused(cause.clone())), None);
                superseded.cancelled().await;
                if connector.ended.is_cancelled() && desired.target == Target::Running {
                    return Err(cause);
                }
                continue;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = run_as_desired(connector, &config, desired.target, ending, &superseded) => outcome,
            () = monitor.watch(connector, &config), if connector.is_monitored => Ok(()),
        };
        if connector.ended.is_cancelled() || !superseded.is_cancelled() {
            return outcome;
        }
        tracing::info!("connector {name} was told to {}", requested_change(&desired, &connector.desired()));
    }
    Ok(())
}

fn idle_phase(target: Target) -> Option<Phase> {
    match target {
        Target::Running => None,
        Target::Paused => Some(Phase::Paused),
        Target::Stopped => Some(Phase::Stopped),
    }
}

fn requested_change(before: &DesiredState, now: &DesiredState) -> &'static str {
    match now.target {
        _ if before.target == now.target && before.properties != now.properties => "take a new configuration",
        Target::Paused => "pause",
        Target::Stopped => "stop",
        Target::Running if before.target == Target::Running => "restart",
        Target::Running => "resume",
    }
}

async fn run_as_desired(
    connector: &Connector,
    config: &Arc<Config>,
    target: Target,
    ending: Ending,
    superseded: &CancellationToken,
) -> Result<()> {
    if let Some(phase) = idle_phase(target) {
        connector.enter(phase, None);
        superseded.cancelled().await;
        return Ok(());
    }
    let states = TableStates::new(Some(&config.state_dir));
    connector.enter(Phase::Running, Some(states.clone()));
    let until_idle = matches!(ending, Ending::Exit { until_idle: true });
    let outcome = Box::pin(crate::pipeline::run(
        states.clone(),
        config.clone(),
        None,
        until_idle,
        Arc::new(ConnectSink),
        &connector.controls,
        superseded.child_token(),
    ))
    .await;
    if ending == Ending::AwaitRestart && !superseded.is_cancelled() {
        if let Err(cause) = &outcome {
            tracing::error!("connector {} has failed, and waits for a restart: {cause}", connector.name);
            connector.enter(Phase::Failed(cause.clone()), Some(states));
        }
        superseded.cancelled().await;
    }
    outcome
}
