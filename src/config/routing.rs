//! `[routing]`: the tables of a topic, by a field of its records.
//!
//! With `value`, the topic's name gives that field's value, as Kafka Connect's transforms often make it. The topic then
//! feeds only that value's tables. Otherwise it feeds them all, and each has a route that picks its rows.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use regex::Regex;

use super::layout::{Rewrite, rewritten, whole_match};
use super::naming::{INTERNAL_NAMESPACE, TableName};
use super::route::NameTemplate;
use super::section::Section;
use crate::error::Result;

#[derive(Clone)]
pub struct Routing {
    /// The path of the column that holds the value.
    pub field: String,
    of_topic: Option<String>,
    rewrites: Vec<Rewrite>,
    /// Each pattern as it was written too. Without any, the value gives the table's name.
    patterns: Vec<(TableName, Regex, String)>,
    pub template: NameTemplate,
    pub max_tables: usize,
    /// The table that lists those which were made on demand. None where none are.
    pub routes_table: Option<TableName>,
    reported: Arc<Mutex<BTreeSet<String>>>,
}

impl Routing {
    /// `sink` is the setting `name`.
    pub fn read(section: &mut Section, rewrites: &[Rewrite], sink: Option<&str>) -> Result<Option<Self>> {
        let is_set = !section.is_empty();
        let (field, of_topic, tables) = (section.text("field")?, section.text("value")?, section.pairs("tables")?);
        let of_topic = of_topic.filter(|value| !value.is_empty());
        let (template, max_tables) = (section.parsed("table", NameTemplate::parse)?, section.count("max_tables", 1)?);
        let pattern = |(table, pattern): (&String, &String)| {
            let parsed = TableName::parse(table).and_then(|name| Ok((name, whole_match(pattern)?, pattern.clone())));
            parsed.map_err(|problem| section.invalid("tables", problem))
        };
        let patterns = tables.iter().map(pattern).collect::<Result<Vec<_>>>()?;
        let Some(field) = field.filter(|field| !field.is_empty()) else {
            // A misspelt `field` is left for the message that suggests the right name.
            return if is_set && section.is_empty() {
                Err(section.invalid("field", "routing needs it"))
            } else {
                Ok(None)
            };
        };
        let is_on_demand = of_topic.is_none() && patterns.is_empty();
        if template.is_some() && !is_on_demand {
            return Err(
                section.invalid("table", "it names tables that are made on demand; leave `tables` and `value` out")
            );
        }
        let template = template.unwrap_or_default();
        let id = xxhash_rust::xxh3::xxh3_64(format!("{} {field} {template}", sink.unwrap_or_default()).as_bytes());
        Ok(Some(Self {
            field,
            of_topic,
            rewrites: rewrites.to_vec(),
            patterns,
            template,
            max_tables: max_tables.unwrap_or(100),
            routes_table: is_on_demand.then(|| TableName::new(INTERNAL_NAMESPACE, &format!("routes_{id:016x}"))),
            reported: Arc::default(),
        }))
    }

    /// None where each record has a value of its own. Debezium ends a topic's name with the source's schema or
    /// database, and its table.
    pub fn value_for(&self, topic: &str) -> Option<String> {
        let mut parts = topic.rsplit('.');
        let (table, db) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let filled = self.of_topic.as_ref()?.replace("{db}", db).replace("{table}", table);
        Some(filled.replace("{topic}", &rewritten(&self.rewrites, topic)))
    }

    /// The tables that are known before a record is read.
    pub fn tables_for(&self, topic: &str) -> Result<Vec<TableName>, String> {
        let listed = self.patterns.iter();
        let Some(value) = self.value_for(topic) else {
            return Ok(listed.map(|(name, ..)| name).chain(&self.routes_table).cloned().collect());
        };
        if self.patterns.is_empty() {
            return TableName::parse(&value.to_lowercase()).map(|name| vec![name]);
        }
        match Vec::from_iter(listed.filter(|(_, pattern, _)| pattern.is_match(&value)).map(|(name, ..)| name.clone())) {
            none if none.is_empty() => Err(format!("`{value}` matches no table's pattern")),
            names => Ok(names),
        }
    }

    /// The route of a table that is fed by each record's value, as the rule that the table stores.
    pub fn rule_for(&self, table: &TableName) -> Option<toml::Table> {
        let listed = || Some(("pattern", self.patterns.iter().find(|(name, ..)| name == table)?.2.clone()));
        let (setting, text) = match &self.routes_table {
            Some(_) => ("value", self.template.value_of(table)?),
            None => listed().filter(|_| self.of_topic.is_none())?,
        };
        Some(
            [("field", self.field.clone()), (setting, text)]
                .into_iter()
                .map(|(key, text)| (key.into(), text.into()))
                .collect(),
        )
    }

    pub fn report_dropped(&self, topic: &str) {
        if self.reported.lock().is_ok_and(|mut reported| reported.insert(topic.to_owned())) {
            let value = self.value_for(topic).unwrap_or_default();
            tracing::warn!(topic, "topic {topic} is not read: `{value}` matches no table's route-regex");
        }
    }

    /// Whether no table asks for the topic's records.
    pub fn drops(&self, topic: &str) -> bool {
        !self.patterns.is_empty() && self.tables_for(topic).is_err()
    }
}
