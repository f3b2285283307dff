//! Which topics feed which table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::config::{Config, TableName};

pub type Routes = BTreeMap<TableName, BTreeSet<Arc<str>>>;

pub fn route_topics<'a>(config: &Config, topics: impl IntoIterator<Item = &'a Arc<str>>) -> Routes {
    let mut routes = Routes::new();
    for topic in topics.into_iter().filter(|topic| !config.transactions.has_topic(topic)) {
        routes.entry(config.table_for(topic)).or_default().insert(topic.clone());
    }
    routes
}

/// The routes of a running process, which grow as topics appear.
#[derive(Default)]
pub struct Router(Mutex<Routes>);

impl Router {
    fn known(&self) -> MutexGuard<'_, Routes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn topics_of(&self, table: &TableName) -> BTreeSet<Arc<str>> {
        self.known().get(table).cloned().unwrap_or_default()
    }

    pub fn table_count(&self) -> usize {
        self.known().len()
    }

    /// Routes those of `topics` that are new, and returns the tables that had no topic before.
    pub fn add<'a>(&self, config: &Config, topics: impl Iterator<Item = &'a Arc<str>>) -> Vec<TableName> {
        let (mut known, mut new_tables) = (self.known(), Vec::new());
        let routed: BTreeSet<Arc<str>> = known.values().flatten().cloned().collect();
        for (name, topics) in route_topics(config, topics.filter(|topic| !routed.contains(*topic))) {
            if !known.contains_key(&name) {
                new_tables.push(name.clone());
            }
            known.entry(name).or_default().extend(topics);
        }
        new_tables
    }
}
