//! Finds settings under `[tables]` that no topic leads to, since a misspelt name leaves the intended table without
//! them.

use std::collections::HashSet;

use regex::Regex;
use regex_automata::Anchored;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::util::start;

use super::naming::TableName;
use super::section::nearest;
use super::{Config, DeadLetterTarget};
use crate::error::Error;

/// Whether the pattern may match a topic that the default naming turns into `name`.
///
/// That naming changes only letter case and punctuation, so each of the name's characters stands for a few of the
/// topic's.
fn may_match(pattern: &Regex, name: &str) -> Option<bool> {
    let dfa = DFA::builder().configure(DFA::config().unicode_word_boundary(true)).build(pattern.as_str()).ok()?;
    let mut cache = dfa.create_cache();
    let mut states =
        HashSet::from([dfa.start_state(&mut cache, &start::Config::new().anchored(Anchored::Yes)).ok()?]);
    for byte in name.bytes() {
        let spellings = if byte == b'_' { [b'_', b'-', b'.'] } else { [byte, byte, byte.to_ascii_uppercase()] };
        let steps = states.iter().flat_map(|state| spellings.map(|spelling| (*state, spelling)));
        states = steps.map(|(state, byte)| dfa.next_state(&mut cache, state, byte).ok()).collect::<Option<_>>()?;
        // Clearing the cache makes the states in hand meaningless.
        (cache.clear_count() == 0).then_some(())?;
    }
    Some(states.into_iter().any(|state| dfa.next_eoi_state(&mut cache, state).is_ok_and(|end| end.is_match())))
}

impl Config {
    /// The tables that have settings, and that neither a listed topic nor one of the `fed` tables' topics leads to.
    pub fn unfed_tables(&self, fed: &[TableName]) -> Vec<TableName> {
        let listed: Vec<TableName> = self.listed_topics().iter().flat_map(|topic| self.tables_for(topic)).collect();
        let is_dead_letters =
            |name: &TableName| matches!(&self.dead_letter_target, DeadLetterTarget::Table(own) if own == name);
        let is_unfed = |name: &&TableName| !fed.contains(name) && !listed.contains(name) && !is_dead_letters(name);
        self.tables.keys().filter(is_unfed).cloned().collect()
    }

    /// Whether a topic that does not exist yet could lead to the table. In doubt it could.
    pub fn may_feed(&self, name: &TableName, reads_dump: bool) -> bool {
        let is_routed = self.routing.as_ref().is_some_and(|routing| routing.rule_for(name).is_some());
        if is_routed || self.settings_of(name).topics_regex.is_some() {
            return true;
        }
        let is_open = self.kafka.topics_regex.is_some() || (reads_dump && !self.filters_topics());
        if !is_open || self.routing.is_some() {
            return is_open;
        }
        let matches = |topic: &str| {
            self.kafka.topics_regex.as_ref().is_none_or(|pattern| may_match(pattern, topic).unwrap_or(true))
        };
        let has_no_prefix = name.namespace == "default" && matches(&name.table);
        self.naming.can_give(name) && (!self.naming.is_default() || matches(&name.to_string()) || has_no_prefix)
    }

    /// Whether the settings of `unfed` may have been meant for `table`, which is about to store `columns`.
    pub fn may_be_meant_for(&self, unfed: &TableName, table: &TableName, columns: &[&str]) -> bool {
        let (settings, own) = (self.settings_of(unfed), self.settings_of(table));
        // These say themselves which rows they are for.
        if settings.topics_regex.is_some() || self.routing.as_ref().is_some_and(|own| own.rule_for(unfed).is_some()) {
            return false;
        }
        let excludes_one = columns.iter().any(|column| settings.exclude.hides(column));
        let includes_fewer = settings.include.as_ref().is_some_and(|included| {
            settings.include != own.include && included.iter().all(|column| columns.contains(&column.as_str()))
        });
        let is_near = strsim::damerau_levenshtein(&unfed.to_string(), &table.to_string()) <= 2;
        excludes_one || (!self.tables.contains_key(table) && (includes_fewer || is_near))
    }

    /// `fed` are the tables that the user may have meant.
    pub fn unfed_error(&self, name: &TableName, fed: &[TableName]) -> Error {
        let (text, names) = (name.to_string(), fed.iter().map(ToString::to_string).collect::<Vec<_>>());
        let of_topic = Some(self.table_for(&text)).filter(|table| fed.contains(table));
        let hint = match (of_topic, nearest(&text, names.iter().map(String::as_str))) {
            (Some(table), _) => format!("that is the name of a topic, whose table is {table}"),
            (None, Some(near)) => format!("did you mean {near}?"),
            (None, None) => "`frazil check` lists the tables".to_owned(),
        };
        Error::bad_setting(format!(
            "there are settings for table {name}, but no topic leads to it ({hint}). Mend the name, remove the settings, \
             or list the topic that will feed it in its `topics`. A run that is meant to end needs that topic to exist"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::document::Document;

    #[test]
    fn a_pattern_can_feed_only_the_names_of_topics_that_it_matches() {
        for (settings, table, expected) in [
            (r"kafka.topics_regex = 'shop\..*'", "shop_public.orders", true),
            (r"kafka.topics_regex = 'My-Shop\.public\.\w+'", "my_shop_public.order_lines", true),
            (r"kafka.topics_regex = 'clicks.*'", "default.clicks_eu", true),
            (r"kafka.topics_regex = 'shop\..*'", "shpo_public.orders", false),
            (r"kafka.topics_regex = 'shop\..*'", "shop.public.orders", false),
            (r"kafka.topics_regex = 'shop\..*'", "shop_public.Orders", false),
            ("kafka.topics_regex = '.*'\nnaming.table = 'Lake.{schema}_{table}'", "Lake.public_orders", true),
            ("kafka.topics_regex = '.*'\nnaming.table = 'Lake.{schema}_{table}'", "shop_public.orders", false),
            ("kafka.topics = 'shop.public.orders'", "shop_public.lines", false),
        ] {
            let config = Config::from_document(Document::parse(settings).unwrap()).unwrap();
            assert_eq!(config.may_feed(&TableName::parse(table).unwrap(), false), expected, "{settings}: {table}");
        }
    }
}
