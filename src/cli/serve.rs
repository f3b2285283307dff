//! `frazil serve`: runs the connectors that are posted to the REST API, and the one that its own settings describe.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::args::{Common, JobFlags};
use super::reload::{Reloader, hangups};
use super::settings::Resolved;
use crate::api::{self, Token};
use crate::config::{Access, Document, Listen, Properties};
use crate::connect::{ConfigTopic, Connector, Ending, Loader, Worker, follow, keep_running, settings};
use crate::error::{Error, Result};

/// Where the settings have topics, these describe that connector, and do not hold for the posted ones.
const OF_ONE_CONNECTOR: [&str; 6] = ["name", "tables", "naming", "routing", "transactions", "takeover"];
const TOPIC_KEYS: [&str; 3] = ["topics", "topics_regex", "exclude_topics_regex"];

/// The properties of `--worker`, the TOML settings, and the two together.
fn read_settings(common: &Common, flags: &JobFlags) -> Result<(Properties, Document, Resolved)> {
    let base = common.document(None, flags)?;
    let worker = common.worker.as_deref().map(settings::read_properties).transpose()?.unwrap_or_default();
    let resolved = Resolved::of(settings::worker_document(&worker, &base)?)?;
    Ok((worker, base, resolved))
}

pub async fn serve(common: Common, brokers: Option<String>, shutdown: CancellationToken) -> Result<()> {
    if common.connector_file(None).is_some() {
        return Err(Error::bad_setting(
            "`frazil serve` takes TOML settings; post a connector to its API, or use `frazil run`",
        ));
    }
    let (flags, hangups) = (JobFlags::of_brokers(brokers), hangups()?);
    let (properties, mut base, resolved) = read_settings(&common, &flags)?;
    let (document, config) = (resolved.document.root.clone(), resolved.into_config()?);
    if config.api.listen == Listen::Off {
        return Err(Error::bad_setting("setting `api.listen`: `frazil serve` cannot do without its API"));
    }
    let has_topics = config.has_patterns() || !config.listed_topics().is_empty();
    if has_topics != config.name.is_some() {
        return Err(Error::bad_setting(
            "the settings of `frazil serve` describe a connector if they have both a `name` and topics; give both or \
             neither",
        ));
    }
    if has_topics {
        for key in OF_ONE_CONNECTOR {
            base.root.remove(key);
        }
        for key in TOPIC_KEYS {
            base.remove("kafka", key);
        }
    }
    let access = Access::Only { variables: config.api.allow_env.clone(), paths: config.api.allow_files.clone() };
    let loader = Loader { worker: properties, base, access };
    let of_file = has_topics.then(|| Arc::new(Connector::of_settings(&config, true, &shutdown)));
    let topic = ConfigTopic::new(&config)?;
    let (listener, address) = api::bind(config.api.listen, false).await?;
    let worker = Worker::of_topic(address, topic, loader.clone(), &shutdown);
    let worker = Arc::new(worker.with_connector_of_file(of_file.as_ref()));
    api::start(listener, address, &config.api, Token::of(&config)?, worker.clone())?;
    tracing::info!("each connector has a `memory.limit` of its own, {}MiB", config.memory_limit >> 20);
    let mut running = JoinSet::new();
    if let Some(connector) = of_file {
        if common.can_read_again(None) {
            let read = Arc::new(move || read_settings(&common, &flags).map(|(_, _, resolved)| resolved));
            tokio::spawn(Reloader { connector: connector.clone(), first: config.clone(), read }.run(document, hangups));
        }
        let runtime = Handle::current();
        running.spawn_blocking(move || {
            runtime.block_on(keep_running(&connector, Ending::AwaitRestart, |_| Ok(config.clone())))
        });
    }
    let followed = shutdown.run_until_cancelled(follow(&worker, &loader, &mut running)).await;
    shutdown.cancel();
    let mut outcome = followed.unwrap_or(Ok(()));
    while let Some(ended) = running.join_next().await {
        outcome = outcome.and(ended?);
    }
    outcome
}
