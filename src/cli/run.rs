//! `frazil run`, and the signals that end it.

use std::path::Path;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::api::{self, Token};
use crate::config::{Config, Listen};
use crate::connect::{ConnectSink, Connector, DesiredState, Ending, Worker, keep_running, summary};
use crate::error::{Error, Result};
use crate::observe::TableStates;

/// The first SIGINT or SIGTERM cancels the token; a second one exits at once, which is safe too.
pub fn on_signal() -> Result<CancellationToken> {
    let listen = |kind| signal(kind).map_err(|error| Error::stop(format!("cannot listen for signals: {error}")));
    let (mut interrupts, mut terminations, token) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?, CancellationToken::new());
    let shutdown = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
            if shutdown.is_cancelled() {
                std::process::exit(1);
            }
            tracing::info!("flushing and committing before exit; signal again to exit at once");
            shutdown.cancel();
        }
    });
    Ok(token)
}

pub async fn run_without_api(
    config: Arc<Config>,
    dump: Option<&Path>,
    until_idle: bool,
    shutdown: CancellationToken,
) -> Result<()> {
    let states = TableStates::new(Some(&config.state_dir));
    crate::pipeline::run(states, config, dump, until_idle, Arc::new(ConnectSink), shutdown).await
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
        return run_without_api(config, dump, until_idle, shutdown).await;
    }
    let properties = config.connector.clone().unwrap_or_else(|| summary(&config));
    let name = properties.get("name").cloned().unwrap_or_else(|| config.group());
    let connector = Arc::new(Connector::new(name, DesiredState { properties, ..DesiredState::default() }, &shutdown));
    let (listener, address) = api::bind(config.api.listen, true).await?;
    // The tables need no state directory, so they do not stop for it.
    let token = Token::of(&config).unwrap_or_else(|error| {
        tracing::warn!("the API refuses every request that needs a token: {error}");
        Token::unknown()
    });
    api::start(listener, address, &config.api, token, Arc::new(Worker::of_one(address, &connector)))?;
    keep_running(&connector, Ending::Exit { until_idle }, |_| Ok(config.clone())).await
}
