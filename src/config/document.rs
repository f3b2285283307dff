//! The settings as one untyped TOML document: the file, the overrides on top, and `${…}` references filled in.

use std::path::Path;

use toml::{Table, Value};

use super::secrets::{refer_to_secrets, secrets_in};
use super::text::{expand, look_up, read_text};
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub struct Document {
    pub root: Table,
    /// Values that no output may show.
    pub secrets: Vec<String>,
    /// Whether the user named a file of settings.
    pub is_from_file: bool,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let parsed =
            Self::parse(&read_text(path).map_err(Error::bad_setting)?).map_err(|error| error.at(path.display()))?;
        Ok(Self { is_from_file: true, ..parsed })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let root = text.parse::<Table>().map_err(|error| {
            // The parser's own display quotes the line, which may hold a password.
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            Error::bad_setting(format!("line {}: {}", before.matches('\n').count() + 1, error.message()))
        })?;
        Ok(Self { root, ..Self::default() })
    }

    /// Applies `KEY=VALUE`, where a value that is not valid TOML is a string.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let malformed = || Error::bad_setting("--set takes KEY=VALUE, like --set commit.interval=5s");
        let (path, text) = split_assignment(assignment).ok_or_else(malformed)?;
        let parsed = text.parse::<Value>().ok();
        // A password such as 1e3 or 0x10 must arrive as it was typed.
        let value = parsed.filter(|value| value.is_str() || value.is_array() || value.is_table());
        self.set(&path, value.unwrap_or_else(|| text.into()));
        Ok(())
    }

    pub fn set(&mut self, path: &[impl AsRef<str>], value: impl Into<Value>) {
        let nested = path
            .iter()
            .rev()
            .fold(value.into(), |inner, key| Table::from_iter([(key.as_ref().to_owned(), inner)]).into());
        if let Value::Table(table) = nested {
            merge(&mut self.root, table);
        }
    }

    /// Lays `top` over this document. Both have their references filled in.
    pub fn overlay(&mut self, top: Self) {
        merge(&mut self.root, top.root);
        self.find_secrets();
    }

    pub fn remove(&mut self, section: &str, key: &str) {
        if let Some(Value::Table(table)) = self.root.get_mut(section) {
            table.remove(key);
        }
    }

    /// Fills in `${env:NAME}`, `${file:PATH}` and `${properties:PATH:KEY}`.
    pub fn resolve(&mut self) -> Result<()> {
        for (path, text) in strings_of(&mut self.root) {
            *text =
                expand(text, look_up).map_err(|problem| Error::bad_setting(format!("setting `{path}`: {problem}")))?;
        }
        self.find_secrets();
        Ok(())
    }

    pub fn find_secrets(&mut self) {
        self.secrets.extend(strings_of(&mut self.root).into_iter().flat_map(|(path, text)| secrets_in(&path, text)));
    }

    /// Puts a reference to an environment variable in the place of each secret, and returns the variables.
    pub fn refer_to_secrets(&mut self) -> Vec<String> {
        strings_of(&mut self.root).into_iter().filter_map(|(path, text)| refer_to_secrets(&path, text)).collect()
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(&self.root).map_err(Error::stop)
    }

    pub fn secrets(&self) -> &[String] {
        &self.secrets
    }
}

/// Every string, with its dotted path.
fn strings_of(root: &mut Table) -> Vec<(String, &mut String)> {
    let mut pending: Vec<(String, &mut Value)> = root.iter_mut().map(|(key, value)| (key.clone(), value)).collect();
    let mut strings = Vec::new();
    while let Some((path, value)) = pending.pop() {
        match value {
            Value::Table(table) => {
                pending.extend(table.iter_mut().map(|(key, value)| (format!("{path}.{key}"), value)))
            }
            Value::Array(items) => pending.extend(items.iter_mut().map(|item| (path.clone(), item))),
            Value::String(text) => strings.push((path, text)),
            _ => {}
        }
    }
    strings.reverse();
    strings
}

fn split_assignment(assignment: &str) -> Option<(Vec<String>, &str)> {
    let mut path = vec![String::new()];
    let mut quote = None;
    for (at, character) in assignment.char_indices() {
        match (character, quote) {
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            ('.', None) => path.push(String::new()),
            (' ', None) => {}
            ('=', None) => return path.iter().all(|key| !key.is_empty()).then(|| (path, assignment[at + 1..].trim())),
            _ => path.last_mut()?.push(character),
        }
    }
    None
}

/// Lays `top` over `base`. `"a.b" = 1` and `a.b = 1` name the same setting.
pub fn merge(base: &mut Table, top: Table) {
    for (key, value) in top {
        if let Value::Table(inner) = &value {
            let prefix = format!("{key}.");
            let quoted: Vec<String> = base.keys().filter(|name| name.starts_with(&prefix)).cloned().collect();
            for name in quoted {
                let mut steps = name[prefix.len()..].split('.');
                let first = steps.next().and_then(|step| inner.get(step));
                if steps.fold(first, |found, step| found?.get(step)).is_some_and(|found| !found.is_table()) {
                    base.remove(&name);
                }
            }
        }
        match (base.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => merge(below, above),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
