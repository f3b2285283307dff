//! A file's keys while they are translated: each is taken once, to be honoured, reported or refused.

use std::fmt::Display;
use std::path::Path;

use toml::Value;

use super::providers::Providers;
use super::stray::{self, Stray};
use crate::config::{Access, Document, Properties, choose, has_reference, nearest, split_list};

pub struct Keys<'a> {
    left: Properties,
    providers: &'a Providers,
    /// None where references are kept as they are.
    access: Option<&'a Access>,
    pub document: Document,
    pub problems: Vec<Problem>,
    pub notes: Vec<Problem>,
}

impl<'a> Keys<'a> {
    pub fn new(properties: &Properties, providers: &'a Providers, access: Option<&'a Access>) -> Self {
        let (document, problems, notes) = Default::default();
        Self { left: properties.clone(), providers, access, document, problems, notes }
    }

    pub fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        self.document.set(path, value);
    }

    pub fn has(&self, key: &str) -> bool {
        self.left.contains_key(key)
    }

    /// A value as the file has it, without taking its key.
    pub fn written(&self, key: &str) -> &str {
        self.left.get(key).map_or("", String::as_str)
    }

    /// Whether a key that is not taken yet has a value that starts so.
    pub fn mentions(&self, start: &str) -> bool {
        self.left.values().any(|value| value.trim_start().starts_with(start))
    }

    /// The keys that start with `prefix` and are not taken yet, each with what follows it.
    pub fn under(&self, prefix: &str) -> Vec<(String, String)> {
        self.left.keys().filter_map(|key| Some((key.clone(), key.strip_prefix(prefix)?.to_owned()))).collect()
    }

    /// A value that is handed on as it is, and so may still hold a reference.
    pub fn passed(&mut self, key: &str) -> Option<String> {
        let written = self.left.remove(key)?;
        let filled = self.providers.fill(&written, self.access);
        self.check(key, filled)
    }

    /// The same, where a blank value counts as none.
    pub fn filled(&mut self, key: &str) -> Option<String> {
        self.passed(key).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn can_see(&self, value: &str) -> bool {
        self.access.is_some() || !has_reference(value)
    }

    /// A value that decides what the translation is.
    pub fn text(&mut self, key: &str) -> Option<String> {
        let value = self.filled(key)?;
        if !self.can_see(&value) {
            self.refuse(key, "the settings depend on its value, and `convert` asks no provider; write the value out");
            return None;
        }
        Some(value)
    }

    pub fn required(&mut self, key: &str) -> Option<String> {
        let value = self.text(key);
        if value.is_none() {
            self.refuse(key, "it is required");
        }
        value
    }

    pub fn list(&mut self, key: &str) -> Option<Vec<String>> {
        self.text(key).map(|text| split_list(&text))
    }

    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text(key)?;
        self.check(key, choose(&text, choices))
    }

    pub fn flag(&mut self, key: &str) -> bool {
        self.choice(key, &[("true", true), ("false", false)]).unwrap_or(false)
    }

    pub fn check<T>(&mut self, key: &str, parsed: Result<T, String>) -> Option<T> {
        parsed.map_err(|problem| self.refuse(key, problem)).ok()
    }

    /// Only a key's first problem is kept, since the others follow from it.
    pub fn refuse(&mut self, key: &str, why: impl Display) {
        self.left.remove(key);
        if !self.problems.iter().any(|problem| problem.key == key) {
            self.problems.push(Problem { key: key.to_owned(), message: why.to_string() });
        }
    }

    /// Reports a key that was taken, and turned out to have no meaning.
    pub fn note(&mut self, key: &str, why: &str) {
        self.notes.push(Problem { key: key.to_owned(), message: why.to_owned() });
    }

    pub fn ignore(&mut self, key: &str, why: &str) {
        if self.left.remove(key).is_some() {
            self.note(key, why);
        }
    }

    pub fn ignore_all(&mut self, prefix: &str, why: &str) {
        for (key, _) in self.under(prefix).iter() {
            self.ignore(key, why);
        }
    }

    /// Takes the keys of something that has been dealt with as a whole.
    pub fn discard(&mut self, prefix: &str) {
        self.left.retain(|key, _| !key.starts_with(prefix));
    }

    /// Refuses what is left under `prefix`. `known` is what may follow it.
    pub fn refuse_unknown(&mut self, prefix: &str, known: &[&str]) {
        for (key, name) in self.under(prefix) {
            let hint = nearest(&name, known.iter().copied()).map(|near| format!("; did you mean {prefix}{near}?"));
            self.refuse(&key, format!("Frazil does not know this key{}", hint.unwrap_or_default()));
        }
    }

    /// For a key of something that is not `listed`, which Kafka Connect ignores. It is refused if `name` looks misspelt.
    pub fn judge_unlisted(&mut self, key: &str, name: &str, listed: &[String], why: &str) {
        let is_close = |near: &&str| strsim::osa_distance(&name.to_lowercase(), &near.to_lowercase()) <= 2;
        match nearest(name, listed.iter().map(String::as_str)).filter(is_close) {
            Some(near) => self.refuse(key, format!("{why}; did you mean {near}?")),
            None => self.ignore(key, why),
        }
    }

    pub fn judge_the_rest(&mut self) {
        for (key, _) in self.under("") {
            match stray::judge(&key) {
                Stray::Harmless => self.ignore(&key, "Frazil does not know it, and Kafka Connect ignores unknown keys"),
                Stray::NearMiss(meant) => {
                    let hint = meant
                        .map_or("it may be meant to change the rows".into(), |name| format!("did you mean {name}?"));
                    self.refuse(&key, format!("Frazil does not know this key; {hint}"));
                }
            }
        }
    }

    pub fn is_limited(&self) -> bool {
        matches!(self.access, Some(Access::Only { .. }))
    }

    /// For a key that makes Frazil or a library open `path`.
    pub fn check_file(&mut self, key: &str, path: &str) {
        if let Some(access) = self.access {
            self.check(key, access.check_path(Path::new(path)));
        }
    }

    /// For a key that makes Frazil sign requests with the process's own AWS credentials.
    pub fn check_aws_identity(&mut self, key: &str) {
        if let Some(access) = self.access {
            self.check(key, access.check_identity("AWS_*"));
        }
    }

    /// As `check_file`, for the location of tables, which may be in an object store instead.
    pub fn check_location(&mut self, key: &str, location: &str) {
        let local = ["file://localhost", "file://", "file:"].iter().find_map(|scheme| location.strip_prefix(scheme));
        if local.is_some() || location.starts_with('/') || !location.contains("://") {
            self.check_file(key, local.unwrap_or(location));
        }
    }
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub key: String,
    pub message: String,
}
