//! The columns that a table must not store. The lists of `[defaults]` and of the table add up.

use std::collections::{BTreeMap, BTreeSet};

use super::rules::DEFAULT_LISTS;
use super::section::Section;
use crate::error::Result;

pub const LISTS: [&str; 2] = ["exclude", "exclude_if_present"];

#[derive(Clone, Debug, Default)]
pub struct Exclusions {
    /// Names that must be columns of this table, so that a misspelt one is noticed.
    pub of_table: Vec<String>,
    /// Names that must be columns of some table.
    pub of_defaults: Vec<String>,
    all: BTreeSet<String>,
}

impl Exclusions {
    pub fn read(section: &mut Section, renamed: &BTreeMap<String, String>) -> Result<Self> {
        let lists = |section: &mut Section| -> Result<_> {
            Ok((section.list(LISTS[0])?.unwrap_or_default(), section.list(LISTS[1])?.unwrap_or_default()))
        };
        let (of_table, unchecked) = lists(section)?;
        let (of_defaults, unchecked_defaults) = lists(&mut section.inner(DEFAULT_LISTS))?;
        let mut all: BTreeSet<String> =
            [&of_table, &of_defaults, &unchecked, &unchecked_defaults].into_iter().flatten().cloned().collect();
        // A column is excluded under each of its names.
        all.extend(
            renamed.iter().filter(|(old, _)| all.contains(*old)).map(|(_, new)| new.clone()).collect::<Vec<_>>(),
        );
        all.extend(
            renamed.iter().filter(|(_, new)| all.contains(*new)).map(|(old, _)| old.clone()).collect::<Vec<_>>(),
        );
        Ok(Self { of_table, of_defaults, all })
    }

    pub fn contains(&self, column: &str) -> bool {
        self.all.contains(column)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.all.iter().map(String::as_str)
    }
}
