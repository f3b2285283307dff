//! Whether new settings would store values that the old ones keep out, as a file that is cut short can have it. Pure.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Config;
use super::changes::needs_sighup;
use super::layout::SinkLayout;
use super::naming::TableName;
use super::table::TableSettings;
use crate::error::Result;

fn hidden_columns(settings: &TableSettings) -> BTreeSet<&str> {
    settings.exclude.hidden().chain(settings.layout.iter().flat_map(SinkLayout::hidden)).collect()
}

fn include_lists(settings: &TableSettings) -> impl Iterator<Item = &Vec<String>> {
    settings.include.iter().chain(settings.layout.iter().flat_map(SinkLayout::include_lists))
}

fn hides_as_much(old: &TableSettings, new: &TableSettings) -> bool {
    let is_kept = |list: &Vec<String>| include_lists(new).any(|own| own.iter().all(|column| list.contains(column)));
    hidden_columns(old).is_subset(&hidden_columns(new))
        && include_lists(old).all(is_kept)
        && (new.hides_values() || !old.hides_values())
}

impl Config {
    /// Refuses settings that mask or leave out less than the `old` ones. `existing` are topics that these settings want.
    pub fn check_still_hides(&self, old: &Self, existing: &[Arc<str>]) -> Result<()> {
        let hides_less = |what: &str| Err(needs_sighup(&format!("less of {what} would be masked or left out")));
        let listed = self.listed_topics();
        for topic in existing.iter().map(|topic| &**topic).chain(listed.iter().map(String::as_str)) {
            if old.kafka.excludes(topic) {
                return Err(needs_sighup(&format!("topic {topic} would no longer be left out")));
            }
            if !self.hides_as_much_of(old, topic) {
                return hides_less(&format!("topic {topic}"));
            }
        }
        if old.kafka.exclude_topics_regex.is_some() && self.kafka.exclude_topics_regex.is_none() {
            return Err(needs_sighup("`kafka.exclude_topics_regex` is gone"));
        }
        // The settings of `frazil serve` may have no topics, and hold for the tables of posted connectors. Nor does a
        // topic tell which tables are made on demand.
        if (!self.has_topics() || self.routes_table().is_some())
            && let Some(name) = old.tables.keys().find(|name| !self.hides_as_much_in(old, name))
        {
            return hides_less(&format!("table {name}"));
        }
        if !hides_as_much(&old.defaults, &self.defaults) {
            return hides_less("[defaults]");
        }
        Ok(())
    }

    fn hides_as_much_in(&self, old: &Self, table: &TableName) -> bool {
        hides_as_much(&old.settings_of(table), &self.settings_of(table))
    }

    /// A table that the topic still feeds must hide what it did. What any other hid, one of the topic's tables must.
    fn hides_as_much_of(&self, old: &Self, topic: &str) -> bool {
        let tables = self.tables_for(topic);
        old.tables_for(topic).iter().all(|table| {
            if tables.contains(table) {
                return self.hides_as_much_in(old, table);
            }
            tables.iter().any(|other| hides_as_much(&old.settings_of(table), &self.settings_of(other)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Document;

    fn is_taken(before: &str, after: &str) -> bool {
        let config = |more: &str| {
            let text = format!("kafka.topics_regex = 'a.*'\n{more}");
            Config::from_document(Document::parse(&text).unwrap()).unwrap()
        };
        config(after).check_still_hides(&config(before), &[Arc::from("a.b")]).is_ok()
    }

    #[test]
    fn settings_that_hide_less_are_refused_and_those_that_hide_more_are_taken() {
        let masking = |table: &str| format!("tables.'{table}' = {{topics = ['a.b'], mask = {{x = 'redact'}}}}\n");
        let (one, both) = (masking("s.one"), masking("s.one") + &masking("s.two"));
        for (more, less) in [
            (format!("defaults.exclude = ['y']\n{one}"), "defaults.exclude = ['y']".to_owned()),
            (both, format!("{one}tables.'s.two'.topics = ['a.b']")),
            ("defaults.exclude = ['x', 'y']".to_owned(), "defaults.exclude = ['x']".to_owned()),
            ("defaults.include = ['x']".to_owned(), "defaults.include = ['x', 'y']".to_owned()),
            ("kafka.exclude_topics_regex = 'a.c'".to_owned(), String::new()),
            ("kafka.exclude_topics_regex = 'a.[bc]'".to_owned(), "kafka.exclude_topics_regex = 'a.c'".to_owned()),
        ] {
            assert!(!is_taken(&more, &less), "{more}");
            assert!(is_taken(&less, &more), "{more}");
        }
        assert!(is_taken(&one, &masking("s.renamed")));
    }
}
