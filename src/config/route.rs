//! One table's part of routing by a field's value: which values are its own, and which values may name a table.

use regex::Regex;

use super::layout::whole_match;
use super::naming::{INTERNAL_NAMESPACE, TableName};
use super::section::Section;
use crate::error::Result;

/// The rule under which a table stores its route. `[routing]` gives it, so users never write it.
pub const ROUTE: &str = "route";
const PLACEHOLDER: &str = "{value}";
const MAX_VALUE_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Route {
    /// A column, or a dotted path into a struct.
    pub field: String,
    pub values: RouteValues,
}

#[derive(Clone, Debug)]
pub enum RouteValues {
    Matching(Regex),
    /// Of a table that is made on demand: this one, in any letter case.
    Only(String),
}

impl Route {
    pub(super) fn read(section: &mut Section) -> Result<Option<Self>> {
        let mut rule = section.inner(ROUTE);
        let values = match (rule.parsed("pattern", whole_match)?, rule.text("value")?) {
            (Some(pattern), _) => Some(RouteValues::Matching(pattern)),
            (None, value) => value.map(RouteValues::Only),
        };
        Ok(rule.text("field")?.zip(values).map(|(field, values)| Self { field, values }))
    }

    /// The top-level column that holds the field, unless a column has the whole path for its name.
    pub fn column(&self) -> &str {
        self.field.split('.').next().unwrap_or_default()
    }

    pub fn takes(&self, value: &str) -> bool {
        match &self.values {
            RouteValues::Matching(pattern) => pattern.is_match(value),
            RouteValues::Only(own) => own.eq_ignore_ascii_case(value),
        }
    }

    pub fn describe(&self) -> String {
        match &self.values {
            RouteValues::Matching(pattern) => format!("{} ~ {pattern}", self.field),
            RouteValues::Only(value) => format!("{} = {value}", self.field),
        }
    }
}

/// `routing.table`: the name of a table that is made on demand, around its value.
#[derive(Clone, Debug, Default)]
pub struct NameTemplate {
    before: String,
    after: String,
}

impl NameTemplate {
    pub fn parse(text: &str) -> Result<Self, String> {
        let around = text.split_once(PLACEHOLDER).filter(|_| text.matches(['{', '}']).count() == 2);
        let (before, after) = around.ok_or_else(|| format!("it must have {PLACEHOLDER} once, and no other braces"))?;
        let template = Self { before: before.to_owned(), after: after.to_owned() };
        template.name_for(if template.is_whole_name() { "a.b" } else { "a" }).map(|_| template)
    }

    fn is_whole_name(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }

    /// Its errors never quote the value.
    pub fn name_for(&self, value: &str) -> Result<TableName, String> {
        let is_allowed =
            |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte) || (byte == b'.' && self.is_whole_name());
        if value.is_empty() || value.len() > MAX_VALUE_BYTES || !value.bytes().all(is_allowed) {
            return Err(format!(
                "a table's name takes 1 to {MAX_VALUE_BYTES} letters from A to Z, digits, `_` and `-`"
            ));
        }
        match TableName::parse(&format!("{}{}{}", self.before, value.to_ascii_lowercase(), self.after)) {
            Ok(name) if name.namespace.split('.').next() == Some(INTERNAL_NAMESPACE) => {
                Err(format!("the namespace {INTERNAL_NAMESPACE} is Frazil's own"))
            }
            Ok(name) => Ok(name),
            Err(_) => Err("the table's name must come out as namespace.table; see `routing.table`".into()),
        }
    }

    /// The value that gives this name, if any does.
    pub fn value_of(&self, table: &TableName) -> Option<String> {
        let name = table.to_string();
        let value = name.strip_prefix(&self.before)?.strip_suffix(&self.after)?;
        self.name_for(value).is_ok_and(|own| own == *table).then(|| value.to_owned())
    }
}

impl std::fmt::Display for NameTemplate {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{PLACEHOLDER}{}", self.before, self.after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_value_names_a_table() {
        let (whole, part) = (NameTemplate::parse("{value}").unwrap(), NameTemplate::parse("lake.t_{value}").unwrap());
        assert_eq!(whole.name_for("Lake.EU-1").unwrap().to_string(), "lake.eu-1");
        assert_eq!(part.value_of(&part.name_for("EU").unwrap()).as_deref(), Some("eu"));
        for value in ["", "a", "a..b", ".a", "../a.b", "a/b.c", "a.b c", "é.a", "FRAZIL_INTERNAL.points", "a.b\n"] {
            assert!(whole.name_for(value).is_err(), "{value:?}");
        }
        assert!(part.name_for("a.b").is_err() && part.name_for(&"a".repeat(129)).is_err());
        for template in ["lake.t", "t_{value}", "{value}.{value}", "frazil_internal.{value}"] {
            assert!(NameTemplate::parse(template).is_err(), "{template}");
        }
    }
}
