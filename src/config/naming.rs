//! Table names, and the template that makes one from a topic.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName {
    /// Levels are separated by dots.
    pub namespace: String,
    pub table: String,
}

/// Holds changelogs and Frazil's other internal tables, apart from the users' tables.
pub const INTERNAL_NAMESPACE: &str = "frazil_internal";

impl TableName {
    pub fn new(namespace: &str, table: &str) -> Self {
        Self { namespace: namespace.to_owned(), table: table.to_owned() }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        match text.rsplit_once('.') {
            Some((namespace, table)) if !text.split('.').any(str::is_empty) => Ok(Self::new(namespace, table)),
            _ => Err(format!("`{text}` is not a table name; write it as namespace.table")),
        }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.namespace, self.table)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Naming {
    template: Option<String>,
}

impl Naming {
    pub fn parse(template: &str) -> Result<Self, String> {
        let sample = fill(template, ["p", "s", "t", "x"]);
        if sample.contains(['{', '}']) {
            return Err("the placeholders are {prefix}, {schema}, {table} and {topic}".into());
        }
        TableName::parse(&sample).map_err(|_| "the template needs a dot between namespace and table")?;
        Ok(Self { template: Some(template.to_owned()) })
    }

    pub fn is_default(&self) -> bool {
        self.template.is_none()
    }

    /// Whether the name has the form that the template gives.
    pub fn can_give(&self, name: &TableName) -> bool {
        // No template holds a line break, and escaping leaves one as it is.
        let form = regex::escape(&fill(self.template.as_deref().unwrap_or("{prefix}.{table}"), ["\n"; 4]));
        let pattern = regex::Regex::new(&format!("^{}$", form.replace('\n', "[a-z0-9_]+")));
        pattern.is_ok_and(|pattern| pattern.is_match(&name.to_string()))
    }

    pub fn table_for(&self, topic: &str) -> TableName {
        let parts: Vec<String> = topic.splitn(3, '.').map(portable).collect();
        let (prefix, schema, table, default) = match parts.as_slice() {
            [prefix, schema, table] => (prefix.as_str(), schema.as_str(), table.clone(), "{prefix}_{schema}.{table}"),
            [prefix, table] => (prefix.as_str(), prefix.as_str(), table.clone(), "{prefix}.{table}"),
            _ => ("default", "default", portable(topic), "{prefix}.{table}"),
        };
        let name = fill(self.template.as_deref().unwrap_or(default), [prefix, schema, &table, &portable(topic)]);
        let (namespace, table) = name.rsplit_once('.').unwrap_or(("default", &name));
        TableName::new(namespace, table)
    }
}

fn fill(template: &str, [prefix, schema, table, topic]: [&str; 4]) -> String {
    template.replace("{prefix}", prefix).replace("{schema}", schema).replace("{table}", table).replace("{topic}", topic)
}

/// Lower case, with `_` for what Glue, the strictest catalog, refuses.
pub fn portable(name: &str) -> String {
    let safe = |character: char| if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '_' };
    if name.is_empty() { "_".into() } else { name.chars().map(safe).collect() }
}
