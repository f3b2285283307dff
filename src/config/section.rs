//! Reads typed values out of a TOML table as people write them, and refuses keys that nobody asked for.

use std::collections::BTreeMap;
use std::time::Duration;

use toml::{Table, Value};

use crate::error::{Error, Result};

pub struct Section {
    path: String,
    values: Table,
    asked: Vec<&'static str>,
}

impl Section {
    pub fn new(path: impl Into<String>, values: Table) -> Self {
        Self { path: path.into(), values, asked: Vec::new() }
    }

    pub fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::bad_setting(format!("setting `{}`: {problem}", self.path_of(key)))
    }

    /// Whether nothing is left to read.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        self.asked.push(key);
        self.values.remove(key)
    }

    pub fn table(&mut self, key: &'static str) -> Result<Table> {
        match self.take(key) {
            None => Ok(Table::new()),
            Some(Value::Table(table)) => Ok(table),
            Some(_) => Err(self.invalid(key, "expected a table of settings")),
        }
    }

    /// A section that Frazil itself has added, so it is never suggested for a misspelt key.
    pub fn inner(&mut self, key: &str) -> Self {
        let values = self.values.remove(key).and_then(|value| value.try_into().ok());
        Self::new(self.path.clone(), values.unwrap_or_default())
    }

    /// Reads the section `key` with `read`, and then refuses what that left over.
    pub fn section<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut section = Self::new(self.path_of(key), self.table(key)?);
        let value = read(&mut section)?;
        section.finish().map(|()| value)
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<String>> {
        let value = self.take(key);
        value.map(|value| scalar_text(value).ok_or_else(|| self.invalid(key, "expected a single value"))).transpose()
    }

    pub fn parsed<T>(&mut self, key: &'static str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        let text = self.text(key)?;
        text.map(|text| parse(text.trim()).map_err(|problem| self.invalid(key, problem))).transpose()
    }

    pub fn choice<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.parsed(key, |text| choose(text, choices))
    }

    pub fn flag(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    pub fn count(&mut self, key: &'static str, least: usize) -> Result<Option<usize>> {
        self.parsed(key, |text| {
            let count = text.parse().ok().filter(|count| (least..=1_000_000_000).contains(count));
            count.ok_or_else(|| format!("`{text}` is not a whole number of {least} or more"))
        })
    }

    pub fn duration(&mut self, key: &'static str) -> Result<Option<Duration>> {
        self.parsed(key, parse_duration)
    }

    pub fn size(&mut self, key: &'static str) -> Result<Option<usize>> {
        self.parsed(key, |text| {
            let size = text.parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
            size.ok_or_else(|| format!("`{text}` is not a size; write it like \"512MiB\" or \"1GB\""))
        })
    }

    /// A list, or a comma-separated string.
    pub fn list(&mut self, key: &'static str) -> Result<Option<Vec<String>>> {
        let items = match self.take(key) {
            None => return Ok(None),
            Some(Value::Array(items)) => items.into_iter().map(scalar_text).collect(),
            Some(value) => scalar_text(value).map(|text| split_list(&text)),
        };
        items.map(Some).ok_or_else(|| self.invalid(key, "expected a list of names"))
    }

    pub fn parsed_list<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<Vec<T>>> {
        let Some(items) = self.list(key)? else { return Ok(None) };
        let parsed: Result<_, _> = items.iter().map(|item| parse(item.trim())).collect();
        parsed.map(Some).map_err(|problem| self.invalid(key, problem))
    }

    /// Free-form pairs. Dotted names may be written with or without quotes.
    pub fn pairs(&mut self, key: &'static str) -> Result<BTreeMap<String, String>> {
        let mut pairs = BTreeMap::new();
        let mut pending: Vec<(String, Value)> = self.table(key)?.into_iter().collect();
        while let Some((name, value)) = pending.pop() {
            if let Value::Table(inner) = value {
                pending.extend(inner.into_iter().map(|(rest, value)| (format!("{name}.{rest}"), value)));
            } else {
                let text =
                    scalar_text(value).ok_or_else(|| self.invalid(key, format!("`{name}` needs a single value")))?;
                pairs.insert(name, text);
            }
        }
        Ok(pairs)
    }

    pub fn finish(self) -> Result<()> {
        let Some(unknown) = self.values.keys().next() else { return Ok(()) };
        let hint = nearest(unknown, self.asked.iter().copied()).map_or_else(
            || format!("the settings here are {}", self.asked.join(", ")),
            |key| format!("did you mean `{}`?", self.path_of(key)),
        );
        Err(Error::bad_setting(format!("unknown setting `{}`; {hint}", self.path_of(unknown))))
    }
}

fn scalar_text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Array(_) | Value::Table(_) => None,
        Value::Datetime(moment) => Some(moment.to_string()),
        other => Some(other.to_string()),
    }
}

/// Splits at commas outside parentheses, so that `bucket(16, id)` stays whole.
pub fn split_list(text: &str) -> Vec<String> {
    let mut depth = 0;
    let is_separator = |character: char| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    let parsed = humantime::parse_duration(&text.to_lowercase()).ok().filter(|duration| *duration <= CENTURY);
    parsed.ok_or_else(|| format!("`{text}` is not a duration; write it with a unit, like \"10s\" or \"5 minutes\""))
}

pub fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    if let Some((_, value)) = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        return Ok(*value);
    }
    let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
    let hint = nearest(text, names.iter().copied()).map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
    Err(format!("`{text}` is not one of {}{hint}", names.join(", ")))
}

pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
