//! Predicates, as the conditions of a layout's steps.

use std::collections::BTreeMap;

use crate::config::whole_match;
use crate::connect::settings::keys::Keys;

#[derive(Clone)]
pub struct Condition {
    /// Otherwise `text` is a header's name.
    pub tests_topic: bool,
    pub text: String,
    is_negated: bool,
}

impl Condition {
    pub fn negated(&self) -> Self {
        Self { is_negated: !self.is_negated, ..self.clone() }
    }

    pub fn setting(&self) -> &'static str {
        match (self.tests_topic, self.is_negated) {
            (true, false) => "if_topic",
            (true, true) => "unless_topic",
            (false, false) => "if_header",
            (false, true) => "unless_header",
        }
    }
}

/// To which records a transform applies.
pub enum Applies {
    /// To all that a sink stores, which tombstones are not.
    Always,
    ToTombstones,
    Under(Condition),
}

/// By name. The test for a tombstone has no condition.
pub struct Predicates(BTreeMap<String, Option<Condition>>);

impl Predicates {
    pub fn read(keys: &mut Keys<'_>) -> Self {
        let mut predicates = BTreeMap::new();
        for name in keys.list("predicates").unwrap_or_default() {
            let prefix = format!("predicates.{name}.");
            let type_key = format!("{prefix}type");
            let class = keys.required(&type_key).unwrap_or_default();
            let option = match class.rsplit('.').next().unwrap_or_default() {
                "RecordIsTombstone" => None,
                "TopicNameMatches" => Some("pattern"),
                "HasHeaderKey" => Some("name"),
                _ => {
                    keys.refuse(&type_key, "the predicates are TopicNameMatches, HasHeaderKey and RecordIsTombstone");
                    keys.discard(&prefix);
                    continue;
                }
            };
            let condition = option.map(|option| {
                let (key, tests_topic) = (format!("{prefix}{option}"), option == "pattern");
                let text = keys.required(&key).unwrap_or_default();
                if tests_topic {
                    keys.check(&key, whole_match(&text));
                }
                Condition { tests_topic, text, is_negated: false }
            });
            keys.ignore(&format!("{prefix}plugin.version"), "Frazil has no plugins");
            keys.refuse_unknown(&prefix, option.as_slice());
            predicates.insert(name, condition);
        }
        Self(predicates)
    }

    /// None if there is no such predicate.
    pub fn applies(&self, name: &str, is_negated: bool) -> Option<Applies> {
        Some(match self.0.get(name)? {
            None if is_negated => Applies::Always,
            None => Applies::ToTombstones,
            Some(condition) => Applies::Under(Condition { is_negated, ..condition.clone() }),
        })
    }
}
