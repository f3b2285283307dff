//! What a decoder is told about its table.

use std::collections::HashMap;
use std::sync::Arc;

use crate::change::{Column, RecordFormat};
use crate::config::{Framing, MetadataColumn, Mode, TableSettings};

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
        }
    }
}

/// The mode of a table whose settings name none.
pub fn default_mode(record_format: RecordFormat) -> Mode {
    if record_format == RecordFormat::Plain { Mode::Append } else { Mode::Upsert }
}
