//! `frazil serve`: runs every connector that the topic lists. Each connector's group spreads its work over the workers.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::args::{Common, JobFlags, finish};
use super::supervise::{Ending, supervise};
use crate::api::{self, Connector, Host, Loader, Token};
use crate::config::connect::{self, Access};
use crate::config::{Config, Listen};
use crate::error::{Error, ErrorKind, Result};
use crate::source::ConfigTopic;

const FOLLOW_EVERY: Duration = Duration::from_millis(250);

/// The worker's own settings, and what it makes of a connector's.
fn settings(common: &Common, brokers: Option<String>) -> Result<(Arc<Config>, Loader)> {
    if common.connector_file(None).is_some() {
        return Err(Error::usage(
            "`frazil serve` takes TOML settings; post a connector to its API, or use `frazil run`",
        ));
    }
    let base = common.document(None, &JobFlags::of_brokers(brokers))?;
    let worker = common.worker.as_deref().map(connect::read_properties).transpose()?.unwrap_or_default();
    let config = finish(connect::worker_document(&worker, &base)?)?;
    if config.api.listen == Listen::Off {
        return Err(Error::usage("setting `api.listen`: `frazil serve` cannot do without its API"));
    }
    if config.name.is_some() || config.kafka.topics_regex.is_some() || !config.listed_topics().is_empty() {
        return Err(Error::usage(
            "the settings of `frazil serve` hold for every connector, so they cannot have a `name` or topics",
        ));
    }
    let access = Access::Only { variables: config.api.allow_env.clone(), paths: config.api.allow_files.clone() };
    Ok((config, Loader { worker, base, access }))
}

pub async fn serve(common: &Common, brokers: Option<String>, shutdown: CancellationToken) -> Result<()> {
    let (config, loader) = settings(common, brokers)?;
    let topic = ConfigTopic::new(&config.kafka, &config.api)?;
    let (listener, address) = api::bind(config.api.listen, false).await?;
    let host = Arc::new(Host::of_topic(&config.api, Token::of(&config)?, address, topic, loader.clone(), &shutdown)?);
    api::start(listener, &host);
    tracing::info!("each connector has a `memory.limit` of its own, {}MiB", config.memory_limit >> 20);
    let mut running = JoinSet::new();
    let followed = shutdown.run_until_cancelled(follow(&host, &loader, &mut running)).await;
    shutdown.cancel();
    let mut outcome = followed.unwrap_or(Ok(()));
    while let Some(ended) = running.join_next().await {
        outcome = outcome.and(ended?);
    }
    outcome
}

/// Ends only over a setting that is wrong. While Kafka is away, the connectors keep their last orders.
async fn follow(host: &Arc<Host>, loader: &Loader, running: &mut JoinSet<Result<()>>) -> Result<()> {
    let mut has_failed = false;
    loop {
        let own = host.clone();
        let caught_up = tokio::task::spawn_blocking(move || own.catch_up()).await?;
        match &caught_up {
            Err(cause) if cause.kind == ErrorKind::Usage => return Err(cause.clone()),
            Err(cause) if !has_failed => tracing::warn!("retrying: {cause}"),
            Ok(()) if has_failed => tracing::info!("the connectors' topic can be read again"),
            _ => {}
        }
        has_failed = caught_up.is_err();
        for connector in host.take_arrivals() {
            let (loader, runtime) = (loader.clone(), Handle::current());
            // Closing a Kafka client blocks, which on a thread of its own holds up no other connector.
            running.spawn_blocking(move || runtime.block_on(run_connector(&connector, &loader)));
        }
        while let Some(ended) = running.try_join_next() {
            // These were deleted, and the log has how they ended.
            let _ = ended?;
        }
        tokio::time::sleep(if has_failed { 4 * FOLLOW_EVERY } else { FOLLOW_EVERY }).await;
    }
}

async fn run_connector(connector: &Connector, loader: &Loader) -> Result<()> {
    let name = &connector.name;
    tracing::info!("connector {name} begins in this worker");
    let outcome = supervise(connector, Ending::AwaitRestart, |properties| loader.load(name, properties)).await;
    match &outcome {
        Ok(()) => tracing::info!("connector {name} has ended in this worker"),
        Err(cause) => tracing::error!("connector {name} has ended in this worker: {cause}"),
    }
    outcome.map_err(|_| Error::stop(format!("connector {name} did not end cleanly, for the reason above")))
}
