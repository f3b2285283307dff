//! Whether a table still has values of the columns that it excludes.

use std::collections::{BTreeSet, HashMap};

use iceberg::spec::{SnapshotRef, TableMetadata};

use crate::changelog;
use crate::error::{Error, Result};
use crate::table::Table;
use crate::table::profile::{self, Profile};

/// Those of `columns` that one of the snapshots has. One that names no schema may have any.
pub fn stored_in<'a>(
    metadata: &TableMetadata,
    snapshots: impl IntoIterator<Item = &'a SnapshotRef>,
    columns: &BTreeSet<String>,
) -> BTreeSet<String> {
    let used: BTreeSet<Option<i32>> = snapshots.into_iter().map(|snapshot| snapshot.schema_id()).collect();
    let schemas =
        || metadata.schemas_iter().filter(|own| used.contains(&Some(own.schema_id())) || used.contains(&None));
    let is_stored = |name: &&String| schemas().any(|schema| schema.as_struct().field_by_name(name).is_some());
    columns.iter().filter(is_stored).cloned().collect()
}

/// The excluded columns that the table is not yet known to be free of.
pub fn unchecked(main: &Table) -> BTreeSet<String> {
    let checked = profile::checked_exclusions(main.metadata());
    main.settings().exclude.names().filter(|name| !checked.contains(*name)).map(String::from).collect()
}

pub struct Findings {
    /// The excluded columns whose values can still be read, in the table or its changelog.
    pub stored: BTreeSet<String>,
    /// The excluded names that have not been seen as columns yet.
    pub unknown: BTreeSet<String>,
    /// The properties that the table should have: its rules, and the names that need no check again.
    pub properties: HashMap<String, String>,
}

/// A new `include` that leaves out a stored column would hide nothing, and leave that column with stale values.
fn check_include(main: &Table) -> Result<()> {
    let (settings, Some(stored), Some(profile)) =
        (main.settings(), profile::rules(main.metadata())?, Profile::of(main.metadata())?)
    else {
        return Ok(());
    };
    let Some(included) = settings.include.as_ref().filter(|_| !stored.includes_like(&settings.rules)) else {
        return Ok(());
    };
    let added =
        settings.layout.iter().flat_map(|layout| &layout.added).map(|own| own.parent.as_ref().unwrap_or(&own.name));
    let new_names = included.iter().filter_map(|old| settings.renamed.get(old));
    let kept: BTreeSet<&String> = included
        .iter()
        .chain(new_names)
        .chain(&profile.key)
        .chain(&settings.order_by)
        .chain(added)
        .chain(settings.shaping.computed.keys())
        .collect();
    let is_left_out = |name: &&String| {
        // Frazil's own columns start with an underscore.
        let is_kept = kept.contains(settings.renamed.get(*name).unwrap_or(name)) || name.starts_with('_');
        !is_kept && !settings.exclude.contains(name)
    };
    match main.schema().as_struct().fields().iter().map(|field| &field.name).find(is_left_out) {
        Some(name) => Err(Error::bad_setting(format!(
            "the new `include` leaves out its column {name:?}, whose stored values would stay readable; include it, or add \
             it to `exclude` and run `frazil purge {}`",
            main.name
        ))),
        None => Ok(()),
    }
}

pub async fn examine(main: &Table) -> Result<Findings> {
    check_include(main)?;
    let (unchecked, settings) = (unchecked(main), main.settings());
    let changelog = if unchecked.is_empty() { None } else { changelog::load(main).await? };
    let tables = || [main].into_iter().chain(&changelog).map(Table::metadata);
    let stored: BTreeSet<String> = tables().flat_map(|own| stored_in(own, own.snapshots(), &unchecked)).collect();
    let was_column =
        |name: &str| main.metadata().schemas_iter().any(|schema| schema.as_struct().field_by_name(name).is_some());
    let is_checked = |name: &&str| !unchecked.contains(*name) || (was_column(name) && !stored.contains(*name));
    let checked: Vec<&str> = settings.exclude.names().filter(is_checked).collect();
    let mut properties = HashMap::from([(profile::RULES.to_owned(), settings.rules.to_json()?)]);
    if !checked.is_empty() || main.metadata().properties().contains_key(profile::EXCLUDED) {
        properties.insert(profile::EXCLUDED.into(), serde_json::to_string(&checked)?);
    }
    let unknown = unchecked.iter().filter(|name| !was_column(name) && !stored.contains(*name)).cloned().collect();
    Ok(Findings { stored, unknown, properties })
}

impl Findings {
    /// Removing the values ends the table's history, so only a command does it.
    pub fn check(&self, main: &Table) -> Result<()> {
        if self.stored.is_empty() {
            return Ok(());
        }
        Err(Error::stop(format!(
            "`exclude` names {:?}, whose stored values can still be read. `frazil purge {}` removes them, with the older \
             snapshots; to keep them, set `exclude` to a list without them",
            Vec::from_iter(&self.stored),
            main.name
        )))
    }
}
