//! The columns that a table must not store. The lists of `[defaults]` and of the table add up.

use std::collections::{BTreeMap, BTreeSet};

use super::rules::DEFAULT_LISTS;
use super::section::Section;
use super::shaping::Shaping;
use crate::error::Result;

pub const LISTS: [&str; 2] = ["exclude", "exclude_if_present"];

#[derive(Clone, Debug, Default)]
pub struct Exclusions {
    /// Names that must be columns of this table, so that a misspelt one is noticed.
    pub of_table: Vec<String>,
    /// Names that must be columns of some table.
    pub of_defaults: Vec<String>,
    /// The names in the `mask` of `[defaults]`, which likewise must be columns of some table.
    pub masks_of_defaults: Vec<String>,
    all: BTreeSet<String>,
    masked: BTreeSet<String>,
}

impl Exclusions {
    pub fn read(section: &mut Section, renamed: &BTreeMap<String, String>, shaping: &Shaping) -> Result<Self> {
        let lists = |section: &mut Section| -> Result<_> {
            Ok((section.list(LISTS[0])?.unwrap_or_default(), section.list(LISTS[1])?.unwrap_or_default()))
        };
        let (of_table, unchecked) = lists(section)?;
        let mut defaults = section.inner(DEFAULT_LISTS);
        let (of_defaults, unchecked_defaults) = lists(&mut defaults)?;
        let mut all: BTreeSet<String> =
            [&of_table, &of_defaults, &unchecked, &unchecked_defaults].into_iter().flatten().cloned().collect();
        // A column is excluded under each of its names.
        all.extend(
            renamed.iter().filter(|(old, _)| all.contains(*old)).map(|(_, new)| new.clone()).collect::<Vec<_>>(),
        );
        all.extend(
            renamed.iter().filter(|(_, new)| all.contains(*new)).map(|(old, _)| old.clone()).collect::<Vec<_>>(),
        );
        let old_names = renamed.iter().filter(|(_, new)| shaping.masks.contains_key(*new)).map(|(old, _)| old);
        let masked = shaping.masks.keys().chain(old_names).cloned().collect();
        Ok(Self { of_table, of_defaults, masks_of_defaults: defaults.list("mask")?.unwrap_or_default(), all, masked })
    }

    pub fn contains(&self, column: &str) -> bool {
        self.all.contains(column)
    }

    /// Whether the column is excluded or masked, so that nothing may copy its values.
    pub fn hides(&self, column: &str) -> bool {
        self.contains(column) || self.masked.contains(column)
    }

    pub fn hidden(&self) -> impl Iterator<Item = &str> {
        self.all.iter().chain(&self.masked).map(String::as_str)
    }

    /// The setting that hides the column.
    pub fn setting_of(&self, column: &str) -> &'static str {
        if self.contains(column) { "exclude" } else { "mask" }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.all.iter().map(String::as_str)
    }
}
