//! The settings that pick a table's rows and change their values: its route, `where`, `compute` and `mask`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::expression::Expression;
use super::route::Route;
use super::section::{Section, choose};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Hash,
    Null,
    Redact,
}

impl Mask {
    const NAMES: [(&str, Option<Self>); 4] =
        [("hash", Some(Self::Hash)), ("null", Some(Self::Null)), ("redact", Some(Self::Redact)), ("none", None)];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// `masking.secret`.
#[derive(Clone)]
pub struct Secret(pub Arc<str>);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("***")
    }
}

#[derive(Clone, Debug, Default)]
pub struct Shaping {
    pub route: Option<Route>,
    pub filter: Option<Expression>,
    pub computed: BTreeMap<String, Expression>,
    pub masks: BTreeMap<String, Mask>,
    /// The columns that the user has called harmless, with the mask `none`.
    pub unmasked: BTreeSet<String>,
}

impl Shaping {
    pub(super) fn read(section: &mut Section, renamed: &BTreeMap<String, String>) -> Result<Self> {
        let filter = |text: &str| (!text.is_empty()).then(|| Expression::parse(text)).transpose();
        let mut shaping = Self {
            route: Route::read(section)?,
            filter: section.parsed("where", filter)?.flatten(),
            ..Self::default()
        };
        for (name, text) in section.pairs("compute")?.into_iter().filter(|(_, text)| !text.trim().is_empty()) {
            let invalid = |problem| section.invalid(&format!("compute.{name}"), problem);
            if name.is_empty() || name.contains('.') {
                return Err(invalid("a computed column's name cannot be empty, or have a dot".into()));
            }
            shaping.computed.insert(name.clone(), Expression::parse(&text).map_err(invalid)?);
        }
        for (name, text) in section.pairs("mask")? {
            let mask = choose(text.trim(), &Mask::NAMES)
                .map_err(|problem| section.invalid(&format!("mask.{name}"), problem))?;
            // A column is masked under each of its names.
            let name = renamed.get(&name).cloned().unwrap_or(name);
            match mask {
                Some(mask) => _ = shaping.masks.insert(name, mask),
                None => _ = shaping.unmasked.insert(name),
            }
        }
        Ok(shaping)
    }

    /// Whether some of the source's rows are not the table's.
    pub fn picks_rows(&self) -> bool {
        self.route.is_some() || self.filter.is_some()
    }

    pub fn hashes(&self) -> bool {
        self.masks.values().any(|mask| *mask == Mask::Hash)
    }

    /// The columns that decide whether a row is the table's.
    pub fn deciding_columns(&self) -> impl Iterator<Item = &str> {
        let of_filter = self.filter.iter().flat_map(|filter| &filter.columns).map(String::as_str);
        self.route.iter().map(Route::column).chain(of_filter)
    }

    /// All the columns that its route and its expressions read.
    pub fn read_columns(&self) -> impl Iterator<Item = &str> {
        self.deciding_columns().chain(self.computed.values().flat_map(|own| &own.columns).map(String::as_str))
    }

    /// Whether the table's column may have another type than the source's.
    pub fn retypes(&self, column: &str) -> bool {
        self.computed.contains_key(column) || self.masks.get(column).is_some_and(|mask| *mask != Mask::Null)
    }

    /// The setting at fault, and why. `is_excluded` says which columns `exclude` names.
    pub(super) fn problem(
        &self,
        key: &[String],
        order_by: Option<&String>,
        is_excluded: impl Fn(&str) -> bool,
    ) -> Option<(&'static str, String)> {
        let is_hidden = |column: &str| is_excluded(column) || self.masks.contains_key(column);
        for (name, expression) in &self.computed {
            if key.contains(name) || is_excluded(name) {
                return Some((
                    "compute",
                    format!("`{name}` is computed, and so can be neither in `key` nor in `exclude`"),
                ));
            }
            let is_judged = self.masks.contains_key(name) || self.unmasked.contains(name);
            if let Some(hidden) = expression.columns.iter().find(|column| !is_judged && is_hidden(column)) {
                let problem = format!(
                    "`{name}` reads `{hidden}`, which is masked or excluded, and could give its values away; put `{name}` in \
                     `mask` too, as \"none\" if it is harmless"
                );
                return Some(("compute", problem));
            }
        }
        if let Some(name) = key.iter().find(|name| self.masks.get(*name).is_some_and(|mask| *mask != Mask::Hash)) {
            return Some(("mask", format!("`{name}` is part of the key, which takes only \"hash\"")));
        }
        let name = order_by.filter(|name| self.masks.contains_key(*name))?;
        Some(("mask", format!("`{name}` is needed by `order_by`")))
    }
}
