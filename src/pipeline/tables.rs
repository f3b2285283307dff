//! Keeps a task running for each table that the topics and the settings call for, and ends when they have.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::controls::{Controls, Reloaded, TableGroups};
use super::exclusions::ExclusionCheck;
use super::ingest::IngestServices;
use super::launch::Launcher;
use super::process::Process;
use super::progress;
use super::reload::{is_same_group, is_same_table};
use super::routes::Found;
use super::table::Clients;
use crate::catalog::Catalog;
use crate::change::Offsets;
use crate::config::{Config, TableName};
use crate::coordinator::PreviousSink;
use crate::dead_letters::{DeadLetters, LetterCheck};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{self, Health, TableStates};
use crate::publish::Mirrors;
use crate::source::{Registry, Source};

pub struct Pipeline {
    pub config: Arc<Config>,
    pub catalog: Arc<dyn Catalog>,
    pub source: Arc<dyn Source>,
    pub dead_letters: Option<DeadLetters>,
    /// For a fold that is to settle stored letters.
    pub letter_check: Option<Arc<LetterCheck>>,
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
        self.run_under(None).await
    }

    pub(super) async fn run_under(self, controls: Option<&Controls>) -> Result<()> {
        let Self { config, catalog, source, awaited, states, until_idle, shutdown, .. } = self;
        warn_of_awaited(&awaited);
        let ingest = IngestServices {
            catalog,
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            dead_letters: self.dead_letters,
            letter_check: self.letter_check,
            has_new_dead_letters: Arc::default(),
            exclusions: ExclusionCheck::new(&config, source.clone(), awaited, !until_idle)?,
            previous_sink: self.previous_sink,
            limit: self.limit,
            records: Arc::default(),
            reloaded: controls.map(|controls| controls.reloaded.subscribe()),
        };
        let last_view = until_idle.then(|| source.view().borrow().clone());
        let (budget, unused) = (Arc::new(Budget::new(&config)), Controls::default());
        let (found, arrivals) = mpsc::unbounded_channel();
        let tables = Tables {
            clients: clients_of(ingest, &config),
            process: Process { config, source, states, budget, router: Arc::default(), shutdown },
            until_idle,
            launcher: Launcher::new(last_view, found),
            controls,
            pending: None,
            has_reloaded: false,
            paused: BTreeSet::new(),
        };
        tables.run(arrivals, controls.unwrap_or(&unused)).await
    }
}

fn warn_of_awaited(awaited: &[TableName]) {
    for name in awaited {
        tracing::warn!(table = %name, "there are settings for table {name}, but no topic leads to it yet");
    }
}

fn clients_of(ingest: IngestServices, config: &Arc<Config>) -> Arc<Clients> {
    Arc::new(Clients {
        catalog: ingest.catalog.clone(),
        mirrors: Arc::new(Mirrors::new(config.clone())),
        has_new_dead_letters: ingest.has_new_dead_letters.clone(),
        ingest: Arc::new(ingest),
    })
}

/// The tables of a run, each with a task of its own.
struct Tables<'a> {
    /// With the settings that tables start with now.
    process: Process,
    clients: Arc<Clients>,
    until_idle: bool,
    launcher: Launcher,
    controls: Option<&'a Controls>,
    /// Settings that take effect once the tables whose topics they change have ended.
    pending: Option<Reloaded>,
    has_reloaded: bool,
    /// Those that have ended for a pause.
    paused: BTreeSet<TableName>,
}

impl Tables<'_> {
    async fn run(mut self, mut found: mpsc::UnboundedReceiver<Vec<Found>>, controls: &Controls) -> Result<()> {
        let (states, mut meter, mut tick) = (self.process.states.clone(), progress::Meter::default(), 0_u64);
        let (mut view, mut ticks) = (self.process.source.view(), tokio::time::interval(Duration::from_millis(500)));
        let (mut reloads, mut pauses) = (controls.reloaded.subscribe(), controls.paused.subscribe());
        self.take_reload()?;
        self.route(Vec::new())?;
        while !self.launcher.tasks.is_empty() || !found.is_empty() || self.awaits_tables() {
            tokio::select! {
                biased;
                Some(tables) = found.recv() => self.route(tables)?,
                Some(ended) = self.launcher.tasks.join_next() => {
                    let (name, outcome) = ended?;
                    if let Err(error) = outcome {
                        states.stop(&name, error);
                    }
                    self.launcher.task_has_ended(&name);
                    if self.launcher.ending().next().is_some() {
                        self.reconcile()?;
                    }
                }
                Ok(()) = reloads.changed() => self.take_reload()?,
                Ok(()) = pauses.changed() => self.reconcile()?,
                Ok(()) = view.changed(), if !self.until_idle && !self.process.shutdown.is_cancelled() => self.route(Vec::new())?,
                _ = ticks.tick() => {
                    let lag = self.launcher.runs().map(|run| run.lag()).sum();
                    observe::progress_line(meter.line(self.clients.ingest.records.load(Relaxed), lag));
                    tick += 1;
                    if tick.is_multiple_of(40) {
                        states.heartbeat();
                    }
                }
            }
        }
        observe::progress_line(None);
        states.close();
        outcome(&states)
    }

    /// Whether a table may still start: a pattern can always match a new topic, a list can name one that is missing, and
    /// a paused table can be resumed. What one reload has stopped, the next can mend.
    fn awaits_tables(&self) -> bool {
        let (config, view) = (&self.process.config, self.process.view());
        let has_all = !config.has_patterns()
            && self.launcher.runs().next().is_some()
            && self.paused.is_empty()
            && self.controls.is_none_or(|controls| controls.config().is_none())
            && config.listed_topics().iter().all(|topic| view.topics.contains_key(topic.as_str()));
        !self.until_idle && !self.process.shutdown.is_cancelled() && !has_all
    }

    /// Takes in new topics, and the tables that were `found`.
    fn route(&mut self, found: Vec<Found>) -> Result<()> {
        let config = self.process.config.clone();
        let view = self.launcher.last_view.clone().unwrap_or_else(|| self.process.view());
        // For a moment after a reload, the view still has the topics of the old settings.
        let topics = view.topics.keys().filter(|topic| !self.has_reloaded || config.wants(topic));
        if self.process.router.add(&config, topics, found).is_empty() {
            return Ok(());
        }
        // Old and new settings can agree on a table, and differ on its new topic.
        self.end_outdated();
        self.reconcile()
    }

    fn take_reload(&mut self) -> Result<()> {
        let reloaded = self.controls.and_then(|controls| controls.reloaded.borrow().clone());
        let Some(reloaded) = reloaded.filter(|own| !Arc::ptr_eq(&own.config, &self.process.config)) else {
            return Ok(());
        };
        self.pending = Some(reloaded);
        // What mends a table can lie outside its own settings.
        let reports = self.process.states.current().into_iter();
        let troubled: BTreeSet<String> =
            reports.filter(|report| report.state != Health::Running).map(|report| report.table).collect();
        self.launcher.end(|run| troubled.contains(&run.name.to_string()));
        self.end_outdated();
        self.reconcile()
    }

    /// Ends the tables that the newest settings change or remove.
    fn end_outdated(&self) {
        if self.pending.is_none() && !self.has_reloaded {
            return;
        }
        let new = self.pending.as_ref().map_or(&self.process.config, |pending| &pending.config);
        let routes = self.process.router.routes_under(new);
        let topics: Vec<Arc<str>> = self.process.view().topics.keys().cloned().collect();
        let mut groups = self.launcher.groups.clone();
        groups.retain(|topic, group| !is_same_group(&group.process.config, new, topic, &topics));
        self.launcher.end(|run| {
            let own = run.topics();
            routes.get(&run.name) != Some(&own)
                || !is_same_table(&run.process.config, new, &run.name, &own)
                || run.group.as_ref().is_some_and(|group| groups.contains_key(group))
        });
    }

    /// Ends the tables that are to pause, and starts those that should run and do not.
    fn reconcile(&mut self) -> Result<()> {
        if self.process.shutdown.is_cancelled() {
            return Ok(());
        }
        let asked = self.controls.map(|controls| controls.paused.borrow().clone()).unwrap_or_default();
        self.launcher.end(|run| asked.contains(&run.name));
        for name in self.launcher.take_ended() {
            tracing::info!(table = %name, "table {name}: it has ended, for new settings or a pause");
            self.process.states.remove(&name);
        }
        if self.pending.as_ref().is_some_and(|pending| self.must_wait(&pending.config)) {
            return Ok(());
        }
        if let Some(reloaded) = self.pending.take() {
            self.switch_to(reloaded)?;
        }
        let process = &self.process;
        let mut tables: TableGroups =
            process.router.tables().into_iter().map(|name| (name.clone(), process.group_of(&name))).collect();
        if let Some(controls) = self.controls {
            controls.set_tables(tables.clone());
        }
        let groups: BTreeSet<Arc<str>> = asked.iter().filter_map(|name| tables.get(name)?.clone()).collect();
        let held = tables.extract_if(.., |name, group| {
            asked.contains(name) || group.as_ref().is_some_and(|group| groups.contains(group))
        });
        let paused: BTreeSet<TableName> = held.map(|(name, _)| name).filter(|name| !self.launcher.has(name)).collect();
        for name in paused.difference(&self.paused) {
            process.states.pause(name);
        }
        for name in self.paused.difference(&paused) {
            process.states.remove(name);
        }
        self.paused = paused;
        self.launcher.start(process, &self.clients, &tables);
        Ok(())
    }

    /// Whether new settings would change the topics of a table that has not ended yet, or may change its group. Any
    /// other table that is slow to end holds up only itself.
    fn must_wait(&self, new: &Config) -> bool {
        let routes = self.process.router.routes_under(new);
        self.launcher.ending().any(|run| run.group.is_some() || routes.get(&run.name) != Some(&run.topics()))
    }

    /// The tables that go on keep the old clients, whose settings are the same for them.
    fn switch_to(&mut self, Reloaded { config, awaited }: Reloaded) -> Result<()> {
        warn_of_awaited(&awaited);
        let old = &self.clients.ingest;
        let ingest = IngestServices {
            catalog: old.catalog.clone(),
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            dead_letters: DeadLetters::new(&config, &old.catalog)?,
            letter_check: None,
            has_new_dead_letters: old.has_new_dead_letters.clone(),
            exclusions: ExclusionCheck::new(&config, self.process.source.clone(), awaited, true)?,
            previous_sink: old.previous_sink.clone(),
            limit: None,
            records: old.records.clone(),
            reloaded: old.reloaded.clone(),
        };
        self.clients = clients_of(ingest, &config);
        let (view, process) = (self.process.view(), &mut self.process);
        let mut removed = BTreeSet::from_iter(process.router.tables());
        process.router.reroute(&config);
        process.router.add(&config, view.topics.keys().filter(|topic| config.wants(topic)), Vec::new());
        // The view still lacks the topics that these settings add.
        let listed: BTreeSet<TableName> =
            config.listed_topics().iter().flat_map(|topic| config.tables_for(topic)).collect();
        let has_pattern = |name: &TableName| config.settings_of(name).topics_regex.is_some();
        removed
            .retain(|name| process.router.topics_of(name).is_empty() && !listed.contains(name) && !has_pattern(name));
        if let Some(controls) = self.controls {
            controls.paused.send_modify(|paused| paused.retain(|name| !removed.contains(name)));
        }
        process.source.select_topics(config.clone());
        process.config = config;
        self.has_reloaded = true;
        Ok(())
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
