//! Which topics are read, and which tables each of them feeds.

use std::collections::BTreeSet;
use std::sync::Arc;

use regex::Regex;

use super::naming::{Naming, TableName};
use super::table::TableSettings;
use super::{Config, DeadLetterTarget};
use crate::error::{Error, Result};

impl Config {
    /// A topic that is asked for by name must lead to a table.
    pub(super) fn check_routes(&self) -> Result<()> {
        if let Some(topic) = self.listed_topics().iter().find(|topic| self.kafka.excludes(topic)) {
            return Err(Error::bad_setting(format!(
                "topic {topic} is listed, and `kafka.exclude_topics_regex` leaves it out; change one of the two"
            )));
        }
        let Some(routing) = &self.routing else { return Ok(()) };
        let all_settings = || self.tables.values().chain([&self.defaults]);
        let column = routing.field.split('.').next().unwrap_or_default();
        if routing.routes_table.is_some() && all_settings().any(|settings| settings.exclude.hides(column)) {
            return Err(Error::bad_setting(format!(
                "setting `routing.field`: `{column}` is masked or excluded, and the tables' names would show its values"
            )));
        }
        let has_table = |topic: &String| self.tables_asking_for(topic).next().is_some();
        for topic in self.kafka.topics.iter().filter(|topic| !has_table(topic)) {
            routing
                .tables_for(topic)
                .map_err(|problem| Error::bad_setting(format!("routing topic {topic}: {problem}")))?;
        }
        Ok(())
    }

    /// The tables that list the topic, or whose pattern matches it.
    fn tables_asking_for<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = &'a TableName> {
        let asks = |settings: &TableSettings| settings.asks_for(topic) && !self.kafka.excludes(topic);
        self.tables.iter().filter(move |(_, settings)| asks(settings)).map(|(name, _)| name)
    }

    pub fn tables_with_own_topics(&self) -> impl Iterator<Item = &TableName> {
        let asks = |settings: &TableSettings| !settings.topics.is_empty() || settings.topics_regex.is_some();
        self.tables.iter().filter(move |(_, settings)| asks(settings)).map(|(name, _)| name)
    }

    /// At least one. The table of routes stands for those that are made on demand.
    pub fn tables_for(&self, topic: &str) -> Vec<TableName> {
        let asking: Vec<TableName> = self.tables_asking_for(topic).cloned().collect();
        let routed = || self.routing.as_ref()?.tables_for(topic).ok();
        let tables = Some(asking).filter(|asking| !asking.is_empty()).or_else(routed);
        tables.unwrap_or_else(|| vec![self.naming.table_for(topic)])
    }

    /// The tables that a run with these settings feeds from the topic, without those that it makes on demand.
    pub fn tables_fed_by(&self, topic: &str) -> Vec<TableName> {
        let mut tables = if self.wants(topic) { self.tables_for(topic) } else { Vec::new() };
        tables.retain(|table| self.routes_table() != Some(table));
        tables
    }

    /// The first of the topic's tables.
    pub fn table_for(&self, topic: &str) -> TableName {
        self.tables_for(topic).swap_remove(0)
    }

    /// The table that lists those which are made on demand.
    pub fn routes_table(&self) -> Option<&TableName> {
        self.routing.as_ref()?.routes_table.as_ref()
    }

    /// The table's settings, with the route that `[routing]` gives it for these topics.
    pub fn settings_for(&self, table: &TableName, topics: &BTreeSet<Arc<str>>) -> Result<Arc<TableSettings>> {
        let (settings, rule) = (self.settings_of(table), self.routing.as_ref().and_then(|own| own.rule_for(table)));
        let (asked, routed): (Vec<_>, Vec<_>) = topics.iter().partition(|topic| settings.asks_for(topic));
        match (rule, asked.first(), routed.first()) {
            (Some(_), Some(asked), Some(routed)) => Err(Error::bad_setting(format!(
                "it takes all of topic {asked}, and `routing` leads rows of topic {routed} to it too; a table is fed in one \
                 of the two ways"
            ))),
            (Some(rule), None, _) => settings.with_route(rule),
            _ => Ok(settings),
        }
    }

    /// Whether a table that the topic feeds, or may feed, must store some of its values nowhere.
    pub fn hides_values_of(&self, topic: &str) -> bool {
        let hides = |table: &TableName| match self.routes_table() == Some(table) {
            true => self.tables.values().chain([&self.defaults]).any(|settings| settings.hides_values()),
            false => self.settings_of(table).hides_values(),
        };
        self.tables_for(topic).iter().any(hides)
    }

    /// The transaction topic of the group that a table is in, as far as this one of its topics tells.
    pub fn group_of(&self, table: &TableName, topic: &str) -> Option<&Arc<str>> {
        self.transactions.group_of(table, topic).filter(|_| self.routes_table() != Some(table))
    }

    /// The transaction topics of the groups that have this topic's tables.
    pub fn groups_of_topic(&self, topic: &str) -> Vec<&Arc<str>> {
        let may_be_in_one = !self.transactions.topics.is_empty() && !self.transactions.has_topic(topic);
        let tables = if may_be_in_one { self.tables_for(topic) } else { Vec::new() };
        tables.iter().filter_map(|table| self.transactions.group_of(table, topic)).collect()
    }

    /// Refuses topics that land on one table by accident. `earlier` are those that the table has had before.
    pub fn check_sharing(
        table: &TableName,
        settings: &TableSettings,
        topics: Vec<&str>,
        earlier: Vec<&str>,
    ) -> Result<()> {
        let is_routed = |topic: &str| settings.asks_for(topic);
        let default_name = |topic: &str| Naming::default().table_for(topic);
        for topic in &topics {
            // A topic that is routed here by name may take the place of an earlier one.
            let others =
                topics.iter().chain(earlier.iter().filter(|_| !is_routed(topic))).filter(|other| *other != topic);
            for other in others {
                let is_deliberate = is_routed(topic) || is_routed(other) || default_name(topic) != default_name(other);
                if !is_deliberate || !settings.may_share() {
                    return Err(Error::bad_setting(format!(
                        "topics {other} and {topic} both land on table {table}; route one elsewhere with a table's `topics`, or change `naming.table`. \
                         To share the table, list both in its `topics`, with mode = \"append\" or with \"_topic\" in its `key`"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Topics named one by one, under `[kafka]` or under a table.
    pub fn listed_topics(&self) -> Vec<String> {
        let routed = self.tables.values().flat_map(|settings| &settings.topics);
        let topics: BTreeSet<_> = self.kafka.topics.iter().chain(routed).cloned().collect();
        topics.into_iter().collect()
    }

    /// Whether the settings ask for `topic`.
    pub fn wants(&self, topic: &str) -> bool {
        self.takes(topic, self.kafka.topics_regex.as_ref().is_some_and(|pattern| pattern.is_match(topic)))
    }

    /// A table remembers all topics that it has read. The settings have given it up once they ask for none of them.
    pub fn wants_any(&self, topics: impl IntoIterator<Item: AsRef<str>>) -> bool {
        topics.into_iter().any(|topic| self.wants(topic.as_ref()))
    }

    /// With neither a list nor a pattern, the settings ask for every topic of a dump.
    pub fn wants_from_dump(&self, topic: &str) -> bool {
        self.wants(topic) || self.takes(topic, !self.filters_topics())
    }

    /// Logs, once, a topic that `topics_regex` matches and that is not read because no table's route does.
    pub fn report_missing_route(&self, topic: &str) {
        let matches =
            self.kafka.topics_regex.as_ref().map_or(!self.filters_topics(), |pattern| pattern.is_match(topic));
        let matches = matches && !self.kafka.excludes(topic);
        if let Some(routing) =
            self.routing.as_ref().filter(|routing| matches && routing.drops(topic) && !self.takes(topic, false))
        {
            routing.report_dropped(topic);
        }
    }

    pub fn filters_topics(&self) -> bool {
        !self.kafka.topics.is_empty() || self.kafka.topics_regex.is_some()
    }

    fn takes(&self, topic: &str, matches: bool) -> bool {
        let is_dead_letters = matches!(&self.dead_letters, Some(DeadLetterTarget::Topic(name)) if name == topic);
        let matches = matches
            && !self.kafka.excludes(topic)
            && !self.routing.as_ref().is_some_and(|routing| routing.drops(topic));
        let mut all_settings = self.tables.values().chain([&self.defaults]);
        let is_signals = all_settings.any(|settings| settings.signal_topic.as_deref() == Some(topic));
        // The connectors of `frazil serve` are stored with their secrets, which must not reach a table.
        !is_dead_letters
            && !is_signals
            && topic != self.api.config_topic
            && (matches
                || self.transactions.has_topic(topic)
                || self.kafka.topics.iter().any(|name| name == topic)
                || self.tables_asking_for(topic).next().is_some())
    }

    pub fn has_topics(&self) -> bool {
        self.has_patterns() || !self.listed_topics().is_empty()
    }

    /// Whether a topic that does not exist yet may be wanted.
    pub fn has_patterns(&self) -> bool {
        self.patterns().next().is_some()
    }

    pub fn has_same_patterns(&self, other: &Self) -> bool {
        let texts = |config: &Self| -> Vec<String> {
            config.patterns().chain(&config.kafka.exclude_topics_regex).map(ToString::to_string).collect()
        };
        texts(self) == texts(other)
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Regex> {
        self.kafka.topics_regex.iter().chain(self.tables.values().flat_map(|settings| &settings.topics_regex))
    }
}
