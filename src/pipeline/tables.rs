//! Starts a task for each table as its topics appear, and ends when they have.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::channels::Control;
use super::exclusions::ExclusionCheck;
use super::group::{Group, Member};
use super::ingest::IngestServices;
use super::on_demand::RouteWatcher;
use super::process::Process;
use super::progress;
use super::routes::Found;
use super::routes::Router;
use super::table::{Clients, Signals, run_table};
use super::table_run::TableRun;
use crate::catalog::Catalog;
use crate::change::Offsets;
use crate::config::{Config, TableName};
use crate::coordinator::PreviousSink;
use crate::dead_letters::DeadLetters;
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{self, TableStates};
use crate::publish::Mirrors;
use crate::source::{Registry, Source, View};

pub struct Pipeline {
    pub config: Arc<Config>,
    pub catalog: Arc<dyn Catalog>,
    pub source: Arc<dyn Source>,
    pub dead_letters: Option<DeadLetters>,
    /// Where tables with `start = "connect"` begin.
    pub previous_sink: Option<Arc<dyn PreviousSink>>,
    /// Tables that have settings, and no topic yet.
    pub awaited: Vec<TableName>,
    pub states: TableStates,
    /// Whether to end once all that the topics hold now is in the main tables.
    pub until_idle: bool,
    /// Nothing is read from these offsets on.
    pub limit: Option<Offsets>,
    /// Cancelling it flushes, commits and ends the run.
    pub shutdown: CancellationToken,
}

impl Pipeline {
    pub async fn run(self) -> Result<()> {
        let Self { config, catalog, source, dead_letters, previous_sink, awaited, states, until_idle, limit, shutdown } =
            self;
        for name in &awaited {
            tracing::warn!(table = %name, "there are settings for table {name}, but no topic leads to it yet");
        }
        let has_new_dead_letters = Arc::<AtomicBool>::default();
        let ingest = Arc::new(IngestServices {
            catalog: catalog.clone(),
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            dead_letters,
            has_new_dead_letters: has_new_dead_letters.clone(),
            exclusions: ExclusionCheck::new(&config, source.clone(), awaited, !until_idle)?,
            previous_sink,
            limit,
            records: AtomicU64::new(0),
        });
        let mirrors = Arc::new(Mirrors::new(config.clone()));
        let first_view = source.view().borrow().clone();
        let (budget, router) = (Budget::new(&config), Router::default());
        let (found, arrivals) = mpsc::unbounded_channel();
        let tables = Tables {
            found,
            first_view,
            process: Arc::new(Process { config, source, states, budget, router, shutdown }),
            clients: Arc::new(Clients { ingest, catalog, mirrors, has_new_dead_letters }),
            until_idle,
            runs: Vec::new(),
            groups: BTreeMap::new(),
            tasks: JoinSet::new(),
        };
        tables.run(arrivals).await
    }
}

/// The tables of a run, each with a task of its own.
struct Tables {
    process: Arc<Process>,
    clients: Arc<Clients>,
    until_idle: bool,
    /// A run that is meant to end goes as far as this, also for a table that it finds later.
    first_view: Arc<View>,
    runs: Vec<Arc<TableRun>>,
    /// By their transaction topics. A table's task outlasts its group's.
    groups: BTreeMap<Arc<str>, Arc<Group>>,
    tasks: JoinSet<(TableName, Result<()>)>,
    /// For the tables that are made on demand.
    found: mpsc::UnboundedSender<Vec<Found>>,
}

impl Tables {
    async fn run(mut self, mut found: mpsc::UnboundedReceiver<Vec<Found>>) -> Result<()> {
        let (process, mut meter, mut tick) = (self.process.clone(), progress::Meter::default(), 0_u64);
        let (mut view, mut ticks) = (process.source.view(), tokio::time::interval(Duration::from_millis(500)));
        self.start_new(Vec::new());
        while !self.tasks.is_empty() || !found.is_empty() || self.awaits_topics() {
            tokio::select! {
                biased;
                Some(tables) = found.recv() => self.start_new(tables),
                Some(ended) = self.tasks.join_next() => if let (name, Err(error)) = ended? { process.states.stop(&name, error) },
                Ok(()) = view.changed(), if !self.until_idle && !process.shutdown.is_cancelled() => self.start_new(Vec::new()),
                _ = ticks.tick() => {
                    let lag = self.runs.iter().map(|run| run.lag()).sum();
                    observe::progress_line(meter.line(self.clients.ingest.records.load(Relaxed), lag));
                    tick += 1;
                    if tick.is_multiple_of(40) {
                        process.states.heartbeat();
                    }
                }
            }
        }
        observe::progress_line(None);
        process.states.close();
        outcome(&process.states)
    }

    /// Whether a topic may still appear: a pattern can always match a new one, and a list can name one that is missing.
    fn awaits_topics(&self) -> bool {
        let (config, view) = (&self.process.config, self.process.view());
        let has_all = !config.has_patterns()
            && !self.runs.is_empty()
            && config.listed_topics().iter().all(|topic| view.topics.contains_key(topic.as_str()));
        !self.until_idle && !self.process.shutdown.is_cancelled() && !has_all
    }

    fn start_new(&mut self, found: Vec<Found>) {
        let (process, mut new_groups) = (&self.process, Vec::new());
        let view = if self.until_idle { self.first_view.clone() } else { process.view() };
        for name in process.router.add(&process.config, view.topics.keys(), found) {
            let settings = process.config.settings_of(&name);
            if let Some((format, reason)) = settings.deletes.zip(settings.deletes_reason.as_ref()) {
                tracing::info!(table = %name, "table {name}: `readers` picks {format} deletes, since {reason}");
            }
            let ends = || self.until_idle.then(|| view.ends(&process.router.topics_of(&name)));
            let run =
                Arc::new(TableRun::new(process.clone(), name.clone(), self.clients.ingest.limit.clone().or_else(ends)));
            self.runs.push(run.clone());
            let mut signals = Signals::default();
            if let Some(topic) = &run.group {
                self.groups.retain(|_, group| !group.has_ended.is_cancelled());
                let group = self.groups.entry(topic.clone()).or_insert_with(|| {
                    new_groups.push(topic.clone());
                    let targets = self.until_idle.then(|| view.topics.clone());
                    Arc::new(Group::new(topic.clone(), process.clone(), self.clients.ingest.clone(), targets))
                });
                signals.channels.control.send_replace(Control::Group);
                signals.group_ended = Some(group.has_ended.clone());
                let member = Member::new(run.clone(), signals.channels.clone(), signals.ingested.clone());
                group.arrivals.lock().unwrap_or_else(PoisonError::into_inner).push(member);
            }
            if process.config.routes_table() == Some(&name) {
                let (channels, catalog) = (signals.channels.clone(), self.clients.catalog.clone());
                let watcher = RouteWatcher { run: run.clone(), channels, catalog, found: self.found.clone() };
                let (name, work) = (name.clone(), crate::cpu::spawn(watcher.run_until(signals.ingested.clone())));
                self.tasks.spawn(async move { (name, work.await.map_err(Error::from).flatten()) });
            }
            let work = crate::cpu::spawn(run_table(run, self.clients.clone(), signals));
            self.tasks.spawn(async move { (name, work.await.map_err(Error::from).flatten()) });
        }
        for topic in new_groups {
            crate::cpu::spawn(self.groups[&topic].clone().run());
        }
    }
}

fn outcome(states: &TableStates) -> Result<()> {
    let stopped = states.stopped();
    let kind = if stopped.iter().all(|(_, cause)| cause.kind == ErrorKind::BadSetting) {
        ErrorKind::BadSetting
    } else {
        ErrorKind::Stop
    };
    let names: Vec<String> = stopped.iter().map(|(name, _)| name.to_string()).collect();
    match names.as_slice() {
        [] => match states.failed().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ") {
            failed if failed.is_empty() => Ok(()),
            failed => Err(Error::stop(format!("the work on {failed} is not complete, for the reasons above"))),
        },
        [name] => Err(Error::new(kind, format!("table {name} stopped, for the reason above"))),
        _ => Err(Error::new(kind, format!("tables {} stopped, for the reasons above", names.join(", ")))),
    }
}
