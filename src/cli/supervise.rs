//! Makes a connector do what it is told. To pause it is to end its pipeline, and to resume it is to start a new one.

use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::run::{run, run_on};
use crate::api::{self, Connector, Host, Monitor, Order, Phase, Target, Token};
use crate::config::{Config, Listen, Properties};
use crate::error::Result;
use crate::observe::Board;

/// What follows when a pipeline ends by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exit { until_idle: bool },
    AwaitRestart,
}

pub async fn supervise(
    connector: &Connector,
    ending: Ending,
    load: impl Fn(&Properties) -> Result<Arc<Config>>,
) -> Result<()> {
    let (name, mut monitor) = (&connector.name, Monitor::default());
    while !connector.ended.is_cancelled() {
        let (order, turn) = connector.begin_turn();
        let config = match load(&order.properties) {
            Ok(config) => config,
            Err(cause) => {
                tracing::error!("connector {name} cannot run: {cause}");
                connector.enter(resting(order.target).unwrap_or(Phase::Refused(cause.clone())), None);
                turn.cancelled().await;
                if connector.ended.is_cancelled() && order.target == Target::Running {
                    return Err(cause);
                }
                continue;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = take_turn(connector, &config, order.target, ending, &turn) => outcome,
            () = monitor.watch(connector, &config) => Ok(()),
        };
        if connector.ended.is_cancelled() || !turn.is_cancelled() {
            return outcome;
        }
        tracing::info!("connector {name} was told to {}", wish(&order, &connector.order()));
    }
    Ok(())
}

fn resting(target: Target) -> Option<Phase> {
    match target {
        Target::Running => None,
        Target::Paused => Some(Phase::Paused),
        Target::Stopped => Some(Phase::Stopped),
    }
}

fn wish(before: &Order, now: &Order) -> &'static str {
    match now.target {
        _ if before.properties != now.properties => "take a new configuration",
        Target::Paused => "pause",
        Target::Stopped => "stop",
        Target::Running if before.target == Target::Running => "restart",
        Target::Running => "resume",
    }
}

async fn take_turn(
    connector: &Connector,
    config: &Arc<Config>,
    target: Target,
    ending: Ending,
    turn: &CancellationToken,
) -> Result<()> {
    if let Some(phase) = resting(target) {
        connector.enter(phase, None);
        turn.cancelled().await;
        return Ok(());
    }
    let board = Board::new(Some(&config.state_dir));
    connector.enter(Phase::Running, Some(board.clone()));
    let until_idle = matches!(ending, Ending::Exit { until_idle: true });
    let outcome = Box::pin(run_on(board.clone(), config.clone(), None, until_idle, turn.child_token())).await;
    if ending == Ending::AwaitRestart && !turn.is_cancelled() {
        if let Err(cause) = &outcome {
            tracing::error!("connector {} has failed, and waits for a restart: {cause}", connector.name);
            connector.enter(Phase::Failed(cause.clone()), Some(board));
        }
        turn.cancelled().await;
    }
    outcome
}

/// What Connect's tools are shown of settings that came as TOML.
fn summary(config: &Config) -> Properties {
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

/// `frazil run`. One that is meant to end serves the API only where an address is set, and one of a dump never does.
pub async fn run_with_api(
    config: Arc<Config>,
    dump: Option<&Path>,
    until_idle: bool,
    shutdown: CancellationToken,
) -> Result<()> {
    let serves = match config.api.listen {
        Listen::Off => false,
        Listen::Unset => !until_idle,
        Listen::At(_) => true,
    };
    if dump.is_some() || !serves {
        return run(config, dump, until_idle, shutdown).await;
    }
    let properties = config.connector.clone().unwrap_or_else(|| summary(&config));
    let name = properties.get("name").cloned().unwrap_or_else(|| config.group());
    let connector = Arc::new(Connector::new(name, Order { properties, ..Order::default() }, &shutdown));
    let (listener, address) = api::bind(config.api.listen, true).await?;
    // The tables need no state directory, so they do not stop for it.
    let token = Token::of(&config).unwrap_or_else(|error| {
        tracing::warn!("the API refuses every request that needs a token: {error}");
        Token::unknown()
    });
    api::start(listener, &Arc::new(Host::of_one(&config.api, token, address, &connector)?));
    supervise(&connector, Ending::Exit { until_idle }, |_| Ok(config.clone())).await
}
