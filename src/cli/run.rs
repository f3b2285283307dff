//! `frazil run`: connects to everything, and hands over to the pipeline.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use tokio_util::sync::CancellationToken;

use crate::change::Offsets;
use crate::config::{Config, SMALLEST_KEPT_LIMIT, TableName, nearest};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{Board, Health};
use crate::pipeline::{Pipeline, awaited_tables};
use crate::retry::Retries;
use crate::source::{Cluster, DeadLetters, DumpSource, KafkaSource, Source, Topics};
use crate::table::catalog::{self, Access, Catalog};

/// A run that is meant to end gives up on a service that has never answered: its address is probably wrong.
const FIRST_CONTACT: Duration = Duration::from_secs(30);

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

async fn first_contact<T>(ends: bool, mut connect: impl AsyncFnMut() -> Result<T>) -> Result<T> {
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
    if config.listed_topics().is_empty() && config.kafka.topics_regex.is_none() {
        return Err(Error::usage("no topics: pass --topics A,B or --topics-regex PATTERN, or set `kafka.topics`"));
    }
    let (config, cluster) = (config.clone(), cluster.clone());
    tokio::task::spawn_blocking(move || {
        let all = std::cell::RefCell::new(Vec::new());
        let topics = cluster.topics(|topic| {
            all.borrow_mut().push(topic.to_owned());
            config.wants(topic)
        })?;
        let missing =
            config.listed_topics().into_iter().find(|topic| !topics.contains_key(topic.as_str())).map(|topic| {
                let hint = nearest(&topic, all.borrow().iter().map(String::as_str))
                    .map(|near| format!("; did you mean {near}?"))
                    .unwrap_or_default();
                format!("Kafka has no topic {topic}, or these credentials may not see it{hint}")
            });
        let unmatched = topics.is_empty().then(|| "no topic's whole name matches `topics_regex`".to_owned());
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
            Some(problem) if until_idle => return Err(Error::usage(problem)),
            Some(problem) => tracing::warn!("{problem}; waiting for it"),
            None => {}
        }
        if config.kafka.joins_group {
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

    pub async fn close(self) -> Result<()> {
        match self {
            Self::Dump(dump) => dump.flaw.clone().map_or(Ok(()), Err),
            Self::Kafka(kafka) => Ok(tokio::task::spawn_blocking(move || kafka.close()).await?),
        }
    }
}

pub async fn run(
    config: Arc<Config>,
    dump: Option<&Path>,
    until_idle: bool,
    shutdown: CancellationToken,
) -> Result<()> {
    run_on(Board::new(Some(&config.state_dir)), config, dump, until_idle, shutdown).await
}

/// A table that stopped before it was made would be reported for ever, once no topic leads to it.
async fn forget_unmade_tables(board: &Board, config: &Config, catalog: &dyn Catalog) {
    let reports = Board::reports(&config.state_dir).unwrap_or_default();
    for name in reports.iter().filter(|own| own.state == Health::Stopped).flat_map(|own| TableName::parse(&own.table)) {
        if matches!(catalog.load(&name, None).await, Ok(None)) {
            board.forget(&name);
        }
    }
}

/// The tables' states go to `board`.
pub async fn run_on(
    board: Board,
    config: Arc<Config>,
    dump: Option<&Path>,
    until_idle: bool,
    shutdown: CancellationToken,
) -> Result<()> {
    let until_idle = until_idle || dump.is_some();
    if config.memory_limit < SMALLEST_KEPT_LIMIT {
        tracing::warn!(
            "`memory.limit` is below {}MiB, so the process may pass it: the program itself needs some",
            SMALLEST_KEPT_LIMIT >> 20
        );
    }
    let connect = async {
        let input = Input::open(&config, dump, until_idle).await?;
        let topics = input.source().view().borrow().topics.clone();
        let open_catalog = async || {
            let catalog = catalog::connect(&config, Access::Create).await?;
            forget_unmade_tables(&board, &config, &*catalog).await;
            awaited_tables(&config, &*catalog, &topics, dump.is_some()).await.map(|awaited| (catalog, awaited))
        };
        first_contact(until_idle, open_catalog).await.map(|opened| (input, opened))
    };
    let Some((input, (catalog, awaited))) = shutdown.run_until_cancelled(connect).await.transpose()? else {
        return Ok(());
    };
    let (source, dead_letters) = (input.source(), DeadLetters::new(&config, &catalog)?);
    let outcome = Pipeline { config, catalog, source, dead_letters, awaited, board, until_idle, limit: None, shutdown }
        .run()
        .await;
    let closed = input.close().await;
    if let (Err(_), Err(flaw)) = (&outcome, &closed) {
        tracing::error!("{flaw}");
    }
    outcome.and(closed)
}
