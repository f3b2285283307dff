//! Opens Kafka or a dump as the source of a run.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Source;
use super::cluster::Cluster;
use super::dump::DumpSource;
use super::kafka::KafkaSource;
use super::view::Topics;
use crate::change::Offsets;
use crate::config::{Config, nearest};
use crate::error::{Error, ErrorKind, Result};
use crate::retry::Retries;

/// A run that is meant to end gives up on a service that has never answered: its address is probably wrong.
const FIRST_CONTACT: Duration = Duration::from_secs(30);

pub async fn first_contact<T>(ends: bool, mut connect: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut retries = if ends { Retries::within(FIRST_CONTACT) } else { Retries::new(false) };
    loop {
        match connect().await {
            Err(error) if error.kind == ErrorKind::Outage && retries.allow(&error) => {
                tracing::warn!("retrying: {error}")
            }
            result => return result,
        }
        retries.wait().await;
    }
}

/// The topics that the settings ask for, or why one that they name is not there.
pub async fn find_topics(config: &Arc<Config>, cluster: &Arc<Cluster>) -> Result<(Topics, Option<String>)> {
    if config.listed_topics().is_empty() && !config.has_patterns() {
        return Err(Error::bad_setting(
            "no topics: pass --topics A,B or --topics-regex PATTERN, or set `kafka.topics`",
        ));
    }
    let (config, cluster) = (config.clone(), cluster.clone());
    tokio::task::spawn_blocking(move || {
        let all = std::cell::RefCell::new(Vec::new());
        let topics = cluster.topics(|topic| {
            all.borrow_mut().push(topic.to_owned());
            config.wants(topic)
        })?;
        for topic in all.borrow().iter() {
            config.report_missing_route(topic);
        }
        let missing =
            config.listed_topics().into_iter().find(|topic| !topics.contains_key(topic.as_str())).map(|topic| {
                let hint = nearest(&topic, all.borrow().iter().map(String::as_str))
                    .map(|near| format!("; did you mean {near}?"))
                    .unwrap_or_default();
                format!("Kafka has no topic {topic}, or these credentials may not see it{hint}")
            });
        let but = if config.kafka.exclude_topics_regex.is_some() { " and not `exclude_topics_regex`" } else { "" };
        let unmatched = topics.is_empty().then(|| format!("no topic's whole name matches `topics_regex`{but}"));
        Ok((topics, missing.or(unmatched)))
    })
    .await?
}

/// A source, with what is left to do when the pipeline has ended.
pub enum Input {
    Dump(Arc<DumpSource>),
    Kafka(Arc<KafkaSource>),
}

impl Input {
    pub async fn open(config: &Arc<Config>, dump: Option<&Path>, until_idle: bool) -> Result<Self> {
        if let Some(path) = dump {
            let (config, path) = (config.clone(), path.to_owned());
            return Ok(Self::Dump(Arc::new(
                tokio::task::spawn_blocking(move || DumpSource::open(&path, &config)).await??,
            )));
        }
        let cluster = Arc::new(Cluster::connect(config)?);
        let (topics, problem) = first_contact(until_idle, async || find_topics(config, &cluster).await).await?;
        match problem {
            Some(problem) if until_idle => return Err(Error::bad_setting(problem)),
            Some(problem) => tracing::warn!("{problem}; waiting for it"),
            None => {}
        }
        if config.kafka.joins_group {
            let check_group = async || {
                let (cluster, topics) = (cluster.clone(), topics.clone());
                tokio::task::spawn_blocking(move || cluster.check_group(&topics)).await?
            };
            first_contact(until_idle, check_group).await?;
            tracing::info!(
                "reading {} topics from {} in consumer group {}",
                topics.len(),
                cluster.client.brokers,
                config.group()
            );
        }
        let await_transactions = async || {
            let (cluster, topics) = (cluster.clone(), topics.clone());
            tokio::task::spawn_blocking(move || cluster.await_transactions(topics)).await?
        };
        let (topics, hidden_ends) =
            if until_idle { first_contact(true, await_transactions).await? } else { (topics, Offsets::default()) };
        Ok(Self::Kafka(Arc::new(KafkaSource::start(config.clone(), cluster, topics, hidden_ends)?)))
    }

    pub fn source(&self) -> Arc<dyn Source> {
        match self {
            Self::Dump(dump) => dump.clone(),
            Self::Kafka(kafka) => kafka.clone(),
        }
    }

    /// A dump does not say how its topics were kept.
    pub async fn may_be_compacted(&self) -> Result<bool> {
        let Self::Kafka(kafka) = self else { return Ok(true) };
        let (cluster, view) = (kafka.cluster.clone(), kafka.view().borrow().clone());
        let ask = move || cluster.may_be_compacted(&view.topics.keys().map(AsRef::as_ref).collect::<Vec<_>>());
        tokio::task::spawn_blocking(ask).await?
    }

    pub async fn close(self) -> Result<()> {
        match self {
            Self::Dump(dump) => dump.flaw.clone().map_or(Ok(()), Err),
            Self::Kafka(kafka) => Ok(tokio::task::spawn_blocking(move || kafka.close()).await?),
        }
    }
}
