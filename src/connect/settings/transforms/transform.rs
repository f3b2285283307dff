//! One transform while its keys are read: its options, and the steps that it adds to the chain.

use toml::{Table, Value};

use super::chain::{Chain, Need};
use super::predicates::Condition;
use crate::connect::settings::keys::Keys;

/// The options of a transform, from which one is suggested for a misspelt key.
pub type Options = &'static [&'static str];

pub struct Transform<'a, 'b> {
    pub keys: &'a mut Keys<'b>,
    pub chain: &'a mut Chain,
    pub prefix: String,
    pub condition: Option<Condition>,
    pub is_on_key: bool,
    pub unwraps: bool,
    /// What it adds, as `layout.added` spells it.
    columns: Vec<String>,
}

impl<'a, 'b> Transform<'a, 'b> {
    pub fn new(keys: &'a mut Keys<'b>, chain: &'a mut Chain, prefix: String) -> Self {
        Self { keys, chain, prefix, condition: None, is_on_key: false, unwraps: false, columns: Vec::new() }
    }

    pub fn key(&self, option: &str) -> String {
        format!("{}{option}", self.prefix)
    }

    pub fn text(&mut self, option: &str) -> Option<String> {
        let key = self.key(option);
        self.keys.text(&key)
    }

    /// Empty if it is missing, which is refused.
    pub fn required(&mut self, option: &str) -> String {
        let key = self.key(option);
        self.keys.required(&key).unwrap_or_default()
    }

    pub fn list(&mut self, option: &str) -> Option<Vec<String>> {
        let key = self.key(option);
        self.keys.list(&key)
    }

    pub fn required_list(&mut self, option: &str) -> Vec<String> {
        let items = self.list(option).unwrap_or_default();
        if items.is_empty() {
            self.refuse(option, "it is required");
        }
        items
    }

    pub fn flag(&mut self, option: &str) -> bool {
        let key = self.key(option);
        self.keys.flag(&key)
    }

    pub fn refuse(&mut self, option: &str, why: impl std::fmt::Display) {
        let key = self.key(option);
        self.keys.refuse(&key, why);
    }

    pub fn ignore(&mut self, option: &str, why: &str) {
        let key = self.key(option);
        self.keys.ignore(&key, why);
    }

    pub fn apply_under(&mut self, condition: Condition) {
        if condition.tests_topic {
            self.chain.use_topic();
        } else if self.chain.adds_headers {
            self.refuse("predicate", "it may test a header of an earlier `add.headers`, and Frazil adds no headers");
        }
        self.condition = Some(condition);
    }

    pub fn plan(&mut self, action: &str, settings: impl IntoIterator<Item = (&'static str, Value)>, need: Need) {
        let mut step = Table::new();
        step.insert("do".to_owned(), action.into());
        for (name, value) in settings {
            step.insert(name.to_owned(), value);
        }
        if let Some(condition) = &self.condition {
            step.insert(condition.setting().to_owned(), condition.text.as_str().into());
        }
        if self.is_on_key {
            step.insert("on".to_owned(), "key".into());
        }
        let key = self.key("type");
        self.chain.push(key, step, need);
    }

    /// A step that the layout always gets.
    pub fn step(&mut self, action: &str, settings: impl IntoIterator<Item = (&'static str, Value)>) {
        self.plan(action, settings, Need::Steps);
    }

    /// A step that changes the row or the key. The layout gets one of the key only where that can matter.
    pub fn change(&mut self, action: &str, settings: impl IntoIterator<Item = (&'static str, Value)>) {
        let need = if self.is_on_key { Need::Key } else { Need::Steps };
        self.plan(action, settings, need);
        self.chain.has_changed_rows |= !self.is_on_key;
    }

    /// Says where the transform moves each path of the row. None is for a value that it removes or changes.
    pub fn follow(&mut self, moved: impl Fn(&[String]) -> Option<Vec<String>>) {
        if !self.is_on_key {
            self.chain.follow(self.condition.is_some(), moved);
        }
    }

    /// For top-level fields whose values it changes.
    pub fn forget(&mut self, fields: &[String]) {
        self.follow(|path| (!fields.contains(path.first()?)).then(|| path.to_vec()));
    }

    /// `option` is the one that names the column.
    pub fn add(&mut self, option: &str, path: &[&str], fact: &str) {
        if path.iter().any(|name| name.is_empty() || name.contains(['.', '='])) {
            self.refuse(option, "a new field's name cannot be empty, or hold `.` or `=`");
        }
        let dotted = path.join(".");
        if fact == "topic" {
            self.chain.store_topic();
        }
        if !self.is_on_key {
            if self.condition.is_none() && self.chain.is_added(&dotted) {
                self.refuse(option, format!("the field {dotted} is added twice"));
            }
            self.follow(|own| (own.join(".") != dotted).then(|| own.to_vec()));
            // A record that is not unwrapped has no such field, which routing and upserts then find out.
            if self.condition.is_none() || self.unwraps {
                self.chain.note_fact(path, fact);
            }
        }
        self.columns.push(format!("{dotted} = {fact}"));
    }

    /// Makes one step of the columns that it adds.
    pub fn finish(&mut self) {
        let columns = std::mem::take(&mut self.columns);
        if columns.is_empty() {
            return;
        }
        if self.is_on_key || self.condition.is_some() {
            return self.change("add", [("columns", columns.into())]);
        }
        self.chain.has_changed_rows = true;
        self.chain.added.extend(columns.iter().cloned());
        self.plan("add", [("columns", columns.into())], Need::Nothing);
    }
}
