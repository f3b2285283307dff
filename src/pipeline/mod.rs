//! Wiring and shutdown: the only module that knows every stage.

mod budget;
mod exclusions;
mod ingest;
mod progress;
mod publishing;

#[cfg(test)]
mod simulation;
mod table;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::budget::Budget;
pub use self::exclusions::{ExclusionCheck, Storing, awaited_tables};

use self::table::TableTask;
use crate::change::Offsets;
use crate::config::{Config, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{self, Board};
use crate::publish::Mirrors;
use crate::source::{DeadLetters, Registry, Source, View};
use crate::table::catalog::Catalog;

/// A flush holds a row group and an upload in memory.
const CONCURRENT_FLUSHES: usize = 8;
/// A table that has just been loaded holds all its snapshots.
const CONCURRENT_LOADS: usize = 16;

type Routes = BTreeMap<TableName, BTreeSet<Arc<str>>>;

/// What all tables of a process share.
pub struct Shared {
    config: Arc<Config>,
    catalog: Arc<dyn Catalog>,
    source: Arc<dyn Source>,
    registry: Option<Registry>,
    mirrors: Mirrors,
    dead_letters: Option<DeadLetters>,
    exclusions: ExclusionCheck,
    board: Board,
    budget: Budget,
    flushes: Semaphore,
    loads: Semaphore,
    routes: Mutex<Routes>,
    records: AtomicU64,
    has_new_letters: AtomicBool,
    limit: Option<Offsets>,
    shutdown: CancellationToken,
}

impl Shared {
    fn view(&self) -> Arc<View> {
        self.source.view().borrow().clone()
    }

    fn topics_of(&self, table: &TableName) -> BTreeSet<Arc<str>> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner).get(table).cloned().unwrap_or_default()
    }

    fn snapshot_bytes(&self) -> usize {
        self.budget.snapshot_bytes(self.table_count())
    }

    fn table_count(&self) -> usize {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner).len()
    }
}

pub fn routes<'a>(config: &Config, topics: impl IntoIterator<Item = &'a Arc<str>>) -> Routes {
    let mut routes = Routes::new();
    topics.into_iter().for_each(|topic| _ = routes.entry(config.table_for(topic)).or_default().insert(topic.clone()));
    routes
}

pub struct Pipeline {
    pub config: Arc<Config>,
    pub catalog: Arc<dyn Catalog>,
    pub source: Arc<dyn Source>,
    pub dead_letters: Option<DeadLetters>,
    /// Tables that have settings, and no topic yet.
    pub awaited: Vec<TableName>,
    pub board: Board,
    /// Whether to end once all that the topics hold now is in the main tables.
    pub until_idle: bool,
    /// Nothing is read from these offsets on.
    pub limit: Option<Offsets>,
    /// Cancelling it flushes, commits and ends the run.
    pub shutdown: CancellationToken,
}

impl Pipeline {
    pub async fn run(self) -> Result<()> {
        let Self { config, catalog, source, dead_letters, awaited, board, until_idle, limit, shutdown } = self;
        for name in &awaited {
            tracing::warn!("there are settings for table {name}, but no topic leads to it yet");
        }
        let shared = Arc::new(Shared {
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            dead_letters,
            exclusions: ExclusionCheck::new(&config, source.clone(), awaited, !until_idle)?,
            mirrors: Mirrors::new(config.clone()),
            budget: Budget::new(&config),
            flushes: Semaphore::new(CONCURRENT_FLUSHES),
            loads: Semaphore::new(CONCURRENT_LOADS),
            routes: Mutex::default(),
            records: AtomicU64::new(0),
            has_new_letters: AtomicBool::new(false),
            limit,
            config,
            catalog,
            source,
            board,
            shutdown,
        });
        let (mut tasks, mut running, mut meter) = (Vec::new(), JoinSet::new(), progress::Meter::default());
        let (mut view, mut ticks) = (shared.source.view(), tokio::time::interval(Duration::from_millis(500)));
        start_tables(&shared, until_idle, &mut tasks, &mut running);

        let mut tick = 0_u64;
        while !running.is_empty() || !(until_idle || shared.shutdown.is_cancelled() || is_hopeless(&shared)) {
            tokio::select! {
                biased;
                Some(ended) = running.join_next() => if let (name, Err(error)) = ended? { shared.board.stop(&name, error) },
                Ok(()) = view.changed(), if !until_idle && !shared.shutdown.is_cancelled() => start_tables(&shared, false, &mut tasks, &mut running),
                _ = ticks.tick() => {
                    observe::progress_line(meter.line(shared.records.load(Relaxed), tasks.iter().map(|task| task.lag()).sum()));
                    tick += 1;
                    if tick.is_multiple_of(40) {
                        shared.board.heartbeat();
                    }
                }
            }
        }
        observe::progress_line(None);
        shared.board.close();
        outcome(&shared)
    }
}

/// A list of topics whose tables have all stopped leaves nothing to wait for; a pattern may match a new one.
fn is_hopeless(shared: &Shared) -> bool {
    shared.config.kafka.topics_regex.is_none()
        && shared.table_count() > 0
        && shared.config.listed_topics().iter().all(|topic| shared.view().topics.contains_key(topic.as_str()))
}

fn start_tables(
    shared: &Arc<Shared>,
    until_idle: bool,
    tasks: &mut Vec<Arc<TableTask>>,
    running: &mut JoinSet<(TableName, Result<()>)>,
) {
    let view = shared.view();
    let mut new = Vec::new();
    {
        let mut known = shared.routes.lock().unwrap_or_else(PoisonError::into_inner);
        let routed: BTreeSet<Arc<str>> = known.values().flatten().cloned().collect();
        for (name, topics) in routes(&shared.config, view.topics.keys().filter(|topic| !routed.contains(*topic))) {
            new.extend((!known.contains_key(&name)).then(|| name.clone()));
            known.entry(name).or_default().extend(topics);
        }
    }
    for name in new {
        let settings = shared.config.settings_of(&name);
        if let Some((format, reason)) = settings.deletes.zip(settings.deletes_reason.as_ref()) {
            tracing::info!("table {name}: `readers` picks {format} deletes, since {reason}");
        }
        let task = Arc::new(TableTask::new(shared.clone(), name.clone(), until_idle, shared.shutdown.child_token()));
        tasks.push(task.clone());
        let work = crate::cpu::spawn(task.run());
        running.spawn(async move { (name, work.await.map_err(Error::from).flatten()) });
    }
}

fn outcome(shared: &Shared) -> Result<()> {
    let stopped = shared.board.stopped();
    let kind = if stopped.iter().all(|(_, cause)| cause.kind == ErrorKind::Usage) {
        ErrorKind::Usage
    } else {
        ErrorKind::Stop
    };
    let names: Vec<String> = stopped.iter().map(|(name, _)| name.to_string()).collect();
    match names.as_slice() {
        [] => match shared.board.failed().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ") {
            failed if failed.is_empty() => Ok(()),
            failed => Err(Error::stop(format!("the work on {failed} is not complete, for the reasons above"))),
        },
        [name] => Err(Error::new(kind, format!("table {name} stopped, for the reason above"))),
        _ => Err(Error::new(kind, format!("tables {} stopped, for the reasons above", names.join(", ")))),
    }
}
