//! The settings that shape a table's rows and its retention. The table stores them, so every command applies them.
//!
//! Rules are kept as the user wrote them, without defaults, so that a value that was given can be told from one that
//! was left out.

use toml::{Table, Value};

use super::document::merge;
use super::route::ROUTE;
use crate::error::{Error, Result};

/// Holds the lists of `[defaults]` that add up with a table's own. Each is replaced only by a new value at its level.
pub const DEFAULT_LISTS: &str = "default_lists";

const RULES: [&str; 23] = [
    "mode",
    "key",
    "include",
    "exclude",
    "exclude_if_present",
    DEFAULT_LISTS,
    "metadata_columns",
    "soft_deletes",
    "order_by",
    "column_types",
    "renamed",
    "layout",
    ROUTE,
    "where",
    "compute",
    "mask",
    "track",
    "sort_by",
    "zorder_by",
    "types",
    "maintenance",
    "changelog",
    "history",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules(pub Table);

impl Rules {
    /// The rules among a table's settings.
    pub fn among(settings: &Table) -> Self {
        let mut rules: Table = settings.clone().into_iter().filter(|(key, _)| RULES.contains(&key.as_str())).collect();
        // Which process compacts changes neither rows nor history.
        if let Some(Value::Table(maintenance)) = rules.get_mut("maintenance") {
            maintenance.remove("compact");
            if maintenance.is_empty() {
                rules.remove("maintenance");
            }
        }
        Self(rules)
    }

    /// Without the rules that shape rows.
    pub fn retention(&self) -> Self {
        Self(self.0.clone().into_iter().filter(|(key, _)| key == "history" || key == "maintenance").collect())
    }

    pub fn includes_like(&self, other: &Self) -> bool {
        self.0.get("include") == other.0.get("include")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn parse(json: &str) -> Result<Self> {
        Ok(Self::among(&serde_json::from_str(json)?))
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(&self.0).map_err(Error::from)
    }

    /// These stored rules, with each value that is `given` in the place of theirs.
    pub fn updated(&self, given: &Self) -> Self {
        let mut rules = self.0.clone();
        if given.0.contains_key("sort_by") || given.0.contains_key("zorder_by") {
            rules.retain(|key, _| key != "sort_by" && key != "zorder_by");
        }
        // A layout or a route is one value, and an empty table is the way to clear a setting of columns.
        for (key, value) in &given.0 {
            let is_cleared =
                ["column_types", "renamed", "compute", "mask"].contains(&key.as_str()) && *value == Table::new().into();
            if key == "layout" || key == ROUTE || is_cleared {
                rules.remove(key);
            }
        }
        merge(&mut rules, given.0.clone());
        Self(rules)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::config::Config;
    use crate::config::document::Document;
    use crate::config::naming::TableName;
    use crate::config::table::TableSettings;

    fn given(toml: &str) -> Arc<TableSettings> {
        Config::from_document(Document::parse(toml).unwrap()).unwrap().settings_of(&TableName::new("a", "b"))
    }

    fn after(first: &str, then: &str) -> Arc<TableSettings> {
        given(then).with_stored(&Rules::parse(&given(first).rules.to_json().unwrap()).unwrap()).unwrap()
    }

    #[test]
    fn a_rule_that_is_not_given_again_stays() {
        let first =
            "history = { max_age = '365d', max_snapshots = 9 }\ntypes.uuid = true\ndefaults.soft_deletes = true";
        let settings = after(first, "history.max_snapshots = 5\nmaintenance.compact = false");
        assert_eq!(settings.maintenance.max_age, Duration::from_secs(365 * 86_400));
        assert_eq!(settings.maintenance.max_snapshots, 5);
        assert!(settings.types.uuid && settings.soft_deletes && !settings.maintenance.compact);
        assert!(after("maintenance.compact = false", "").maintenance.compact);
    }

    #[test]
    fn each_list_of_excluded_columns_is_replaced_only_at_its_own_level() {
        let first = "defaults.exclude = 'email'\ntables.a.b.exclude = 'note'";
        let excluded = |then: &str| after(first, then).exclude.names().collect::<Vec<_>>().join(" ");
        assert_eq!(excluded(""), "email note");
        assert_eq!(excluded("defaults.exclude = 'phone'"), "note phone");
        assert_eq!(excluded("tables.a.b.exclude = []"), "email");
    }

    #[test]
    fn every_rule_can_be_taken_back() {
        let first = "[defaults]\ninclude = 'id'\norder_by = 'id'\nkey = 'id'\nrenamed.a = 'b'\nsort_by = 'id'";
        let then = after(first, "[defaults]\ninclude = '*'\norder_by = ''\nkey = '*'\nrenamed = {}\nzorder_by = 'id'");
        assert_eq!((&then.include, &then.order_by, &then.key), (&None, &None, &None));
        assert!(then.renamed.is_empty() && then.sort_by.is_empty());
    }
}
