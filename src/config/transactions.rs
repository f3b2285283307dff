//! The settings under `[transactions]`, and which tables form a group.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::naming::TableName;
use super::section::Section;
use crate::error::Result;

#[derive(Clone, Default)]
pub struct TransactionSettings {
    /// Each names a group.
    pub topics: Vec<Arc<str>>,
    pub timeout: Duration,
    /// Whether a group goes on without the events that have not come within `timeout`.
    pub proceeds: bool,
    /// How long a point's snapshots are kept after the next point.
    pub retention: Duration,
    /// The tables whose topics' names do not tell their group, or that are to be in none.
    tables: BTreeMap<TableName, Option<Arc<str>>>,
}

/// Debezium's `topic.prefix`, which is also the name of the server in its events.
pub fn prefix_of(transaction_topic: &str) -> &str {
    transaction_topic.rsplit_once('.').map_or("", |(prefix, _)| prefix)
}

impl TransactionSettings {
    pub(super) fn read(section: &mut Section) -> Result<Self> {
        let has_any = !section.is_empty();
        let named = |topic: &str| match prefix_of(topic) {
            "" => Err(format!("`{topic}` is not named like Debezium's transaction topic, PREFIX.transaction")),
            _ => Ok(Arc::<str>::from(topic)),
        };
        let topics = section.parsed_list("topics", named)?;
        let mut settings = Self {
            timeout: section.duration("timeout")?.unwrap_or(Duration::from_secs(300)),
            proceeds: section.choice("on_timeout", &[("wait", false), ("proceed", true)])?.unwrap_or(false),
            retention: section.duration("retention")?.unwrap_or(Duration::from_secs(3600)),
            topics: topics.clone().unwrap_or_default(),
            tables: BTreeMap::new(),
        };
        for (name, topic) in section.pairs("tables")? {
            let name = TableName::parse(&name).map_err(|problem| section.invalid("tables", problem))?;
            if !topic.is_empty() && !settings.has_topic(&topic) {
                return Err(section.invalid("tables", format!("`{topic}` is not in `transactions.topics`")));
            }
            settings.tables.insert(name, (!topic.is_empty()).then(|| topic.into()));
        }
        let mut prefixes: Vec<&str> = settings.topics.iter().map(|topic| prefix_of(topic)).collect();
        prefixes.sort_unstable();
        if let Some(pair) = prefixes.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(
                section.invalid("topics", format!("two have the prefix `{}`, and a connector has one", pair[0]))
            );
        }
        // A misspelt `topics` is left for the message that suggests the right name.
        if has_any && topics.is_none() && section.is_empty() {
            return Err(section.invalid("topics", "it must name each connector's transaction topic"));
        }
        Ok(settings)
    }

    pub fn has_topic(&self, topic: &str) -> bool {
        self.topics.iter().any(|own| **own == *topic)
    }

    /// Whether the user has said which group the table is in, or that it is in none.
    pub fn lists(&self, table: &TableName) -> bool {
        self.tables.contains_key(table)
    }

    /// The transaction topic of the table that `topic` feeds. The longest prefix decides.
    pub fn group_of(&self, table: &TableName, topic: &str) -> Option<&Arc<str>> {
        if let Some(listed) = self.tables.get(table) {
            return listed.as_ref();
        }
        let is_under = |own: &&Arc<str>| topic.strip_prefix(prefix_of(own)).is_some_and(|rest| rest.starts_with('.'));
        self.topics.iter().filter(is_under).max_by_key(|own| prefix_of(own).len())
    }
}
