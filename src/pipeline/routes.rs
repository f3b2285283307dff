//! Which topics feed which table, and how far all of a topic's tables have got.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::change::Offsets;
use crate::config::{Config, TableName};
use crate::transform::RouteStart;

/// A table that is made on demand, and where it starts.
pub type Found = (TableName, RouteStart);

pub type Routes = BTreeMap<TableName, BTreeSet<Arc<str>>>;

/// Without the tables that are made on demand, for which the table of routes stands.
pub fn route_topics<'a>(config: &Config, topics: impl IntoIterator<Item = &'a Arc<str>>) -> Routes {
    let mut routes = Routes::new();
    for topic in topics.into_iter().filter(|topic| !config.transactions.has_topic(topic)) {
        for table in config.tables_for(topic) {
            routes.entry(table).or_default().insert(topic.clone());
        }
    }
    routes
}

#[derive(Default)]
struct Known {
    routes: Routes,
    /// The tables of each topic.
    tables: BTreeMap<Arc<str>, BTreeSet<TableName>>,
    /// Of the tables that were made on demand.
    starts: BTreeMap<TableName, RouteStart>,
    stored: BTreeMap<TableName, Offsets>,
}

impl Known {
    /// The routes that other settings give the known topics.
    fn routes_under(&self, config: &Config) -> Routes {
        let mut routes = route_topics(config, self.tables.keys().filter(|topic| config.wants(topic)));
        if let Some(routed) = config.routes_table().and_then(|name| routes.get(name)).cloned() {
            for name in self.starts.keys() {
                routes.entry(name.clone()).or_insert_with(|| routed.clone());
            }
        }
        routes
    }

    /// Returns whether a topic is new to the table.
    fn feed(&mut self, table: &TableName, topics: &BTreeSet<Arc<str>>) -> bool {
        for topic in topics {
            self.tables.entry(topic.clone()).or_default().insert(table.clone());
        }
        let is_new = self.routes.get(table).is_none_or(|known| !known.is_superset(topics));
        self.routes.entry(table.clone()).or_default().extend(topics.iter().cloned());
        is_new
    }
}

/// The routes of a running process, which grow as topics and values appear, and change with its settings.
#[derive(Default)]
pub struct Router(Mutex<Known>);

impl Router {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn topics_of(&self, table: &TableName) -> BTreeSet<Arc<str>> {
        self.known().routes.get(table).cloned().unwrap_or_default()
    }

    pub fn tables(&self) -> Vec<TableName> {
        self.known().routes.keys().cloned().collect()
    }

    pub fn routes_under(&self, config: &Config) -> Routes {
        self.known().routes_under(config)
    }

    /// Takes other settings. No table whose topics they change may be running.
    pub fn reroute(&self, config: &Config) {
        let mut known = self.known();
        let routes = known.routes_under(config);
        let fed = route_topics(config, known.tables.keys().filter(|topic| config.wants(topic)));
        known.starts.retain(|name, _| routes.contains_key(name) && !fed.contains_key(name));
        known.stored.retain(|name, _| routes.contains_key(name));
        known.routes.clear();
        known.tables.clear();
        for (name, topics) in &routes {
            known.feed(name, topics);
        }
    }

    pub fn table_count(&self) -> usize {
        self.known().routes.len()
    }

    /// None unless the table was made on demand.
    pub fn start_of(&self, table: &TableName) -> Option<RouteStart> {
        self.known().starts.get(table).cloned()
    }

    /// Routes those of `topics` that are new, and the tables that were `found`. Returns those that gained a topic.
    pub fn add<'a>(
        &self,
        config: &Config,
        topics: impl Iterator<Item = &'a Arc<str>>,
        found: Vec<Found>,
    ) -> Vec<TableName> {
        let mut known = self.known();
        let mut routes = route_topics(config, topics.filter(|topic| !known.tables.contains_key(*topic)));
        for (name, start) in found {
            // A record's value must not change a table that its own topics feed.
            if (known.routes.contains_key(&name) || routes.contains_key(&name)) && !known.starts.contains_key(&name) {
                tracing::error!(table = %name, "table {name}: a record's value leads to it, and other topics feed it; mend `routing.table`");
                continue;
            }
            known.starts.entry(name).or_insert(start);
        }
        let of_routes =
            |routes: &Routes| config.routes_table().and_then(|name| routes.get(name)).cloned().unwrap_or_default();
        let routed = &of_routes(&known.routes) | &of_routes(&routes);
        for name in known.starts.keys() {
            routes.entry(name.clone()).or_default().extend(routed.iter().cloned());
        }
        routes.into_iter().filter(|(name, topics)| known.feed(name, topics)).map(|(name, _)| name).collect()
    }

    /// Notes a table's stored offsets. Returns how far all tables of those partitions are, where each has said so.
    pub fn least_stored(&self, table: &TableName, offsets: &Offsets) -> Offsets {
        let mut known = self.known();
        let own = known.stored.entry(table.clone()).or_default();
        for (at, offset) in offsets.iter() {
            own.set(&at, offset);
        }
        let least = |(at, _): (crate::change::TopicPartition, _)| {
            let offset = known.tables.get(&at.topic)?.iter().map(|table| known.stored.get(table)?.get(&at)).min()??;
            Some((at, offset))
        };
        offsets.iter().filter_map(least).collect()
    }
}
