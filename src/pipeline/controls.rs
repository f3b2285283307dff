//! What an operator changes while a pipeline runs: its settings, and which tables are paused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

use crate::config::{Config, TableName};

/// Settings that have passed the checks of a start.
#[derive(Clone)]
pub struct Reloaded {
    pub config: Arc<Config>,
    /// Tables that have settings, and no topic yet.
    pub awaited: Vec<TableName>,
}

/// The tables of a run, each with the transaction topic of its group.
pub type TableGroups = BTreeMap<TableName, Option<Arc<str>>>;

/// It outlives the pipelines that follow it, and so does a pause.
#[derive(Default)]
pub struct Controls {
    pub reloaded: watch::Sender<Option<Reloaded>>,
    pub(super) paused: watch::Sender<BTreeSet<TableName>>,
    tables: Mutex<TableGroups>,
}

impl Controls {
    fn tables(&self) -> MutexGuard<'_, TableGroups> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// None while the first settings hold.
    pub fn config(&self) -> Option<Arc<Config>> {
        self.reloaded.borrow().as_ref().map(|reloaded| reloaded.config.clone())
    }

    pub(super) fn set_tables(&self, tables: TableGroups) {
        *self.tables() = tables;
    }

    /// Pauses or resumes a table with all of its group, since a point needs them all. Returns those tables, which are
    /// none if the table is unknown.
    pub fn set_paused(&self, table: &TableName, is_paused: bool) -> Vec<TableName> {
        let tables = self.tables().clone();
        let Some(group) = tables.get(table) else { return Vec::new() };
        let together = tables.iter().filter(|(name, own)| *name == table || (group.is_some() && *own == group));
        let names: Vec<TableName> = together.map(|(name, _)| name.clone()).collect();
        self.paused.send_modify(|paused| {
            paused.retain(|name| !names.contains(name));
            if is_paused {
                paused.extend(names.iter().cloned());
            }
        });
        names
    }
}
