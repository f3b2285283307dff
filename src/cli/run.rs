//! `frazil run`.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::allocator;
use super::args::{Common, Job};
use super::reload::{Reloader, hangups};
use super::shutdown::on_signal;
use crate::api::{self, Token};
use crate::config::{Config, Listen};
use crate::connect::{ConnectSink, Connector, Ending, Worker, keep_running};
use crate::error::{Error, Result};
use crate::observe::TableStates;
use crate::pipeline::Controls;

async fn run_without_api(
    config: Arc<Config>,
    dump: Option<&Path>,
    until_idle: bool,
    shutdown: CancellationToken,
) -> Result<()> {
    let states = TableStates::new(Some(&config.state_dir));
    crate::pipeline::run(states, config, dump, until_idle, Arc::new(ConnectSink), &Controls::default(), shutdown).await
}

/// `frazil run`. One that is meant to end reloads nothing, and serves the API only where an address is set. One of a dump
/// never does.
pub async fn run(common: Common, job: Job, until_idle: bool) -> Result<()> {
    let (dump, shutdown) = (job.flags.from_file.clone(), on_signal()?);
    let is_meant_to_end = until_idle || dump.is_some();
    let hangups = (!is_meant_to_end).then(hangups).transpose()?;
    let resolved = common.resolved(job.file.as_deref(), &job.flags)?;
    let (contents, config) = (resolved.contents(), resolved.into_config()?);
    allocator::fit_to(config.memory_limit);
    let serves = match config.api.listen {
        Listen::Off => false,
        Listen::Unset => !until_idle,
        Listen::At(_) => true,
    };
    if dump.is_some() || (until_idle && !serves) {
        run_without_api(config, dump.as_deref(), until_idle, shutdown.clone()).await?;
    } else {
        let connector = Arc::new(Connector::of_settings(&config, serves, &shutdown));
        let token = if serves { Some(start_api(&config, &connector).await?.1) } else { None };
        if let Some((hangups, files)) = hangups.zip(common.files_to_reload(job.file.as_deref())) {
            let read = Arc::new(move || common.resolved(job.file.as_deref(), &job.flags));
            let reloader = Reloader {
                connector: Some(connector.clone()),
                worker: None,
                token,
                first: config.clone(),
                files,
                read,
            };
            tokio::spawn(reloader.run(contents, hangups));
        }
        keep_running(&connector, Ending::Exit { until_idle }, |_| Ok(config.clone())).await?;
    }
    if shutdown.is_cancelled() && is_meant_to_end {
        return Err(Error::stop("interrupted before the end; the next run goes on from what is stored"));
    }
    Ok(())
}

/// Returns its address, and the token that it asks for.
pub async fn start_api(
    config: &Arc<Config>,
    connector: &Arc<Connector>,
) -> Result<(SocketAddr, watch::Sender<String>)> {
    let (listener, address) = api::bind(config.api.listen, true).await?;
    // The tables need no state directory, so they do not stop for it.
    let token = Token::of(config).unwrap_or_else(|error| {
        tracing::warn!("the API refuses every request that needs a token: {error}");
        Token::unknown()
    });
    let value = token.value.clone();
    api::start(listener, address, &config.api, token, Arc::new(Worker::of_one(address, connector)))?;
    Ok((address, value))
}
