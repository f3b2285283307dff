//! Starts and ends the tasks of tables and groups.
//!
//! A table keeps the settings that it started with. To change or pause it is to end it as at shutdown, and it starts
//! again only once all its tasks have ended. A group's tables end and start together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError};

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::channels::Control;
use super::controls::TableGroups;
use super::group::{Group, Member};
use super::on_demand::RouteWatcher;
use super::process::Process;
use super::routes::Found;
use super::table::{Clients, Signals, run_table};
use super::table_run::TableRun;
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::source::View;

struct Started {
    run: Arc<TableRun>,
    /// How many of its tasks have not ended.
    tasks: usize,
}

impl Started {
    fn was_told_to_end(&self) -> bool {
        self.run.process.shutdown.is_cancelled()
    }
}

pub struct Launcher {
    /// A table that has stopped by itself stays here, so that it is not started again.
    started: BTreeMap<TableName, Started>,
    /// By their transaction topics. A table's task outlasts its group's.
    pub groups: BTreeMap<Arc<str>, Arc<Group>>,
    pub tasks: JoinSet<(TableName, Result<()>)>,
    /// A run that is meant to end goes as far as this, also for a table that it finds later.
    pub last_view: Option<Arc<View>>,
    /// For the tables that are made on demand.
    found: mpsc::UnboundedSender<Vec<Found>>,
}

impl Launcher {
    pub fn new(last_view: Option<Arc<View>>, found: mpsc::UnboundedSender<Vec<Found>>) -> Self {
        Self { started: BTreeMap::new(), groups: BTreeMap::new(), tasks: JoinSet::new(), last_view, found }
    }

    pub fn runs(&self) -> impl Iterator<Item = &Arc<TableRun>> {
        self.started.values().map(|own| &own.run)
    }

    pub fn has(&self, table: &TableName) -> bool {
        self.started.contains_key(table)
    }

    pub fn task_has_ended(&mut self, table: &TableName) {
        if let Some(own) = self.started.get_mut(table) {
            own.tasks -= 1;
        }
    }

    /// Has the tables that `must_end` picks flush, commit and end, and the rest of their groups too.
    pub fn end(&self, must_end: impl Fn(&TableRun) -> bool) {
        let mut groups = BTreeSet::new();
        for run in self.runs().filter(|run| must_end(run)) {
            run.process.shutdown.cancel();
            groups.extend(run.group.clone());
        }
        for run in self.runs().filter(|run| run.group.as_ref().is_some_and(|group| groups.contains(group))) {
            run.process.shutdown.cancel();
        }
    }

    /// The tables that were told to end, until `take_ended` has returned them.
    pub fn ending(&self) -> impl Iterator<Item = &Arc<TableRun>> {
        self.started.values().filter(|own| own.was_told_to_end()).map(|own| &own.run)
    }

    fn ending_groups(&self) -> BTreeSet<Arc<str>> {
        let ending = self.started.values().filter(|own| own.was_told_to_end() && own.tasks > 0);
        ending.filter_map(|own| own.run.group.clone()).collect()
    }

    /// Forgets the tables that were told to end and have, and returns them.
    pub fn take_ended(&mut self) -> Vec<TableName> {
        let ending = self.ending_groups();
        self.groups.retain(|topic, group| ending.contains(topic) || !group.process.shutdown.is_cancelled());
        let ended = self.started.extract_if(.., |_, own| {
            own.was_told_to_end() && own.tasks == 0 && own.run.group.as_ref().is_none_or(|own| !ending.contains(own))
        });
        ended.map(|(name, _)| name).collect()
    }

    /// Starts those of `tables` that are not started yet.
    pub fn start(&mut self, process: &Process, clients: &Arc<Clients>, tables: &TableGroups) {
        let (ending, mut new_groups) = (self.ending_groups(), Vec::new());
        self.groups.retain(|_, group| !group.has_ended.is_cancelled());
        for (name, topic) in tables {
            if self.has(name) || topic.as_ref().is_some_and(|topic| ending.contains(topic)) {
                continue;
            }
            let group = topic.as_ref().map(|topic| {
                let group = self.groups.entry(topic.clone()).or_insert_with(|| {
                    let own = process.ended_by(process.shutdown.child_token());
                    let targets = self.last_view.as_ref().map(|view| view.topics.clone());
                    let group = Arc::new(Group::new(topic.clone(), own, clients.ingest.clone(), targets));
                    new_groups.push(group.clone());
                    group
                });
                group.clone()
            });
            self.start_table(process, clients, name, group);
        }
        for group in new_groups {
            crate::cpu::spawn(group.run());
        }
    }

    fn start_table(&mut self, process: &Process, clients: &Arc<Clients>, name: &TableName, group: Option<Arc<Group>>) {
        let settings = process.config.settings_of(name);
        if let Some((format, reason)) = settings.deletes.zip(settings.deletes_reason.as_ref()) {
            tracing::info!(table = %name, "table {name}: `readers` picks {format} deletes, since {reason}");
        }
        let ends = || self.last_view.as_ref().map(|view| view.ends(&process.router.topics_of(name)));
        let targets = clients.ingest.limit.clone().or_else(ends);
        let shutdown =
            group.as_ref().map_or_else(|| process.shutdown.child_token(), |own| own.process.shutdown.clone());
        let run = Arc::new(TableRun::new(process.ended_by(shutdown), name.clone(), targets));
        let (mut signals, mut works) = (Signals::default(), Vec::new());
        if let Some(group) = group {
            signals.channels.control.send_replace(Control::Group);
            signals.group_ended = Some(group.has_ended.clone());
            let member = Member::new(run.clone(), signals.channels.clone(), signals.ingested.clone());
            group.arrivals.lock().unwrap_or_else(PoisonError::into_inner).push(member);
        }
        if process.config.routes_table() == Some(name) {
            let (channels, catalog) = (signals.channels.clone(), clients.catalog.clone());
            let watcher = RouteWatcher { run: run.clone(), channels, catalog, found: self.found.clone() };
            works.push(crate::cpu::spawn(watcher.run_until(signals.ingested.clone())));
        }
        works.push(crate::cpu::spawn(run_table(run.clone(), clients.clone(), signals)));
        self.started.insert(name.clone(), Started { run, tasks: works.len() });
        for work in works {
            let name = name.clone();
            self.tasks.spawn(async move { (name, work.await.map_err(Error::from).flatten()) });
        }
    }
}
