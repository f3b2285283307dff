//! What a decoder is told about its table.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::change::{Column, RecordFormat};
use crate::config::{Framing, MetadataColumn, Mode, Route, TableSettings};

/// The column of a Kafka key that is a single value.
pub const WHOLE_KEY_COLUMN: &str = "_key";

#[derive(Clone)]
pub struct Options {
    pub settings: Arc<TableSettings>,
    /// None where no schema registry is set.
    pub framing: Option<Framing>,
    /// The table's columns by name; empty while there is no table.
    pub known: HashMap<String, Column>,
    pub record_format: RecordFormat,
    pub mode: Option<Mode>,
    pub key: Option<Vec<String>>,
    /// Whether the table has its key from the records' Kafka keys, so that a record without one shows a dropped key.
    pub follows_kafka_key: bool,
    /// Whether events get their transaction blocks.
    pub reads_transactions: bool,
    /// Columns that are decoded for the table's expressions alone, which take them out again.
    pub unstored: BTreeSet<String>,
}

impl Options {
    pub fn column_name<'a>(&'a self, field: &'a str) -> &'a str {
        let name = self.settings.renamed.get(field).map_or(field, String::as_str);
        if !self.settings.layout.as_ref().is_some_and(|layout| layout.ignore_case) || self.known.contains_key(name) {
            return name;
        }
        self.known.keys().filter(|known| known.eq_ignore_ascii_case(name)).min().map_or(name, String::as_str)
    }

    pub fn selects(&self, field: &str, name: &str, only_on_request: bool) -> bool {
        let listed = |list: &Vec<String>| list.iter().any(|item| item == field || item == name);
        let included = self.settings.include.as_ref().map_or(!only_on_request, listed);
        included || self.settings.order_by.as_deref() == Some(name)
    }

    /// The column that a Kafka key of a single value fills: the one that `key` names, if it names just one.
    pub fn whole_key_column(&self) -> &str {
        let mut named = self.settings.key.iter().flatten().filter(|name| *name != MetadataColumn::Topic.column_name());
        named.next().filter(|_| named.next().is_none()).map_or(WHOLE_KEY_COLUMN, String::as_str)
    }

    pub fn excludes(&self, field: &str, name: &str) -> bool {
        self.settings.exclude.contains(field) || self.settings.exclude.contains(name)
    }

    /// The table's route, if a record shows its value before it is decoded.
    pub(super) fn early_route(&self) -> Option<&Route> {
        let (settings, route) = (&self.settings, self.settings.shaping.route.as_ref()?);
        let is_changed = settings.layout.as_ref().is_some_and(|own| !own.has_steps() && own.may_make(&route.field))
            || settings.column_types.contains_key(&route.field)
            || !settings.renamed.is_empty();
        // A transaction's events are all counted, wherever they go.
        (!is_changed && !self.reads_transactions).then_some(route)
    }

    /// The columns whose old values an append-only table needs in a delete.
    pub(super) fn deciding_columns(&self) -> Vec<String> {
        let is_needed = self.mode != Some(Mode::Upsert) && self.settings.layout.is_none();
        self.settings.shaping.deciding_columns().filter(|_| is_needed).map(String::from).collect()
    }

    /// All that decides which rows a record gives, once there is a plan for its columns.
    pub(super) fn description(&self) -> String {
        let TableSettings { key, include, exclude, order_by, column_types, renamed, layout, types, accept, .. } =
            &*self.settings;
        let excluded: Vec<&str> = exclude.names().collect();
        let of_settings = (key, include, excluded, order_by, column_types, renamed, layout, types, accept);
        let route = self.early_route().filter(|_| self.mode == Some(Mode::Append) || layout.is_some());
        let of_table = (self.record_format, self.mode, &self.key, self.follows_kafka_key, self.reads_transactions);
        format!("{of_settings:?} {of_table:?} {:?} {route:?} {:?}", self.unstored, self.deciding_columns())
    }

    /// For a topic of which no table knows anything yet.
    pub fn without_table(settings: Arc<TableSettings>, framing: Option<Framing>) -> Self {
        Self {
            mode: settings.mode,
            settings,
            framing,
            known: HashMap::new(),
            record_format: RecordFormat::Unknown,
            key: None,
            follows_kafka_key: true,
            reads_transactions: false,
            unstored: BTreeSet::new(),
        }
    }
}

/// The mode of a table whose settings name none.
pub fn default_mode(record_format: RecordFormat) -> Mode {
    if record_format == RecordFormat::Plain { Mode::Append } else { Mode::Upsert }
}
