//! `frazil serve`: runs the connectors that are posted to the REST API, and the one that its own settings describe.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::args::{Common, JobFlags};
use super::reload::{Reloader, hangups};
use super::settings::Resolved;
use crate::api::{self, Token};
use crate::config::{Access, Listen};
use crate::connect::{ConfigTopic, Connector, Ending, Loader, Worker, WorkerSettings, follow, keep_running, settings};
use crate::error::{Error, Result};

/// Where the settings have a `name`, these describe that connector, and do not hold for the posted ones.
const OF_ONE_CONNECTOR: [&str; 6] = ["name", "tables", "naming", "routing", "transactions", "takeover"];
const TOPIC_KEYS: [&str; 3] = ["topics", "topics_regex", "exclude_topics_regex"];

/// The settings that lie under the posted connectors, and all of the worker's own.
fn read_settings(common: &Common, flags: &JobFlags) -> Result<(Arc<WorkerSettings>, Resolved)> {
    let mut base = common.document(None, flags)?;
    let properties = common.worker.as_deref().map(settings::read_properties).transpose()?.unwrap_or_default();
    let mut resolved = Resolved::of(settings::worker_document(&properties, &base)?)?;
    if base.root.contains_key("name") {
        for key in OF_ONE_CONNECTOR {
            base.root.remove(key);
        }
        for key in TOPIC_KEYS {
            base.remove("kafka", key);
        }
    }
    let under_posted = Arc::new(WorkerSettings { properties, base });
    resolved.under_posted = Some(under_posted.clone());
    Ok((under_posted, resolved))
}

pub async fn serve(common: Common, brokers: Option<String>, shutdown: CancellationToken) -> Result<()> {
    if common.connector_file(None).is_some() {
        return Err(Error::bad_setting(
            "`frazil serve` takes TOML settings; post a connector to its API, or use `frazil run`",
        ));
    }
    let (flags, hangups) = (JobFlags::of_brokers(brokers), hangups()?);
    let (under_posted, resolved) = read_settings(&common, &flags)?;
    let (contents, config) = (resolved.contents(), resolved.into_config()?);
    if config.api.listen == Listen::Off {
        return Err(Error::bad_setting("setting `api.listen`: `frazil serve` cannot do without its API"));
    }
    let has_topics = config.has_topics();
    if has_topics != config.name.is_some() {
        return Err(Error::bad_setting(
            "the settings of `frazil serve` describe a connector if they have both a `name` and topics; give both or \
             neither",
        ));
    }
    let access = Access::Only { variables: config.api.allow_env.clone(), paths: config.api.allow_files.clone() };
    let loader = Loader { worker: watch::Sender::new(under_posted), access };
    let of_file = has_topics.then(|| Arc::new(Connector::of_settings(&config, true, &shutdown)));
    let topic = ConfigTopic::new(&config)?;
    let (listener, address) = api::bind(config.api.listen, false).await?;
    let worker = Worker::of_topic(address, topic, loader.clone(), &shutdown);
    let worker = Arc::new(worker.with_connector_of_file(of_file.as_ref()));
    let token = Token::of(&config)?;
    if let Some(files) = common.files_to_reload(None) {
        let reloader = Reloader {
            connector: of_file.clone(),
            worker: Some(worker.clone()),
            token: Some(token.value.clone()),
            first: config.clone(),
            files,
            read: Arc::new(move || read_settings(&common, &flags).map(|(_, resolved)| resolved)),
        };
        tokio::spawn(reloader.run(contents, hangups));
    }
    api::start(listener, address, &config.api, token, worker.clone())?;
    tracing::info!("each connector has a `memory.limit` of its own, {}MiB", config.memory_limit >> 20);
    let mut running = JoinSet::new();
    if let Some(connector) = of_file {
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
