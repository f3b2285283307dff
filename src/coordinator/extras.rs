//! The columns that a table has beside the source's: each event's metadata, and the flag of a soft delete.

use std::sync::Arc;

use arrow::array::BooleanArray;

use crate::change::{ChangeBatch, Column, ColumnType, Op, RecordFormat};
use crate::changelog::rows::{metadata_array, metadata_type};
use crate::config::{
    DELETED_COLUMN, IS_CURRENT, MetadataColumn, Mode, SCD2, TableSettings, VALID_FROM, VALID_TO, VERSION_COLUMNS,
};
use crate::error::{Error, Result};
use crate::table::profile::Profile;

/// Only the main table has them, and the materializer fills them.
pub fn version_columns() -> [Column; 3] {
    [(VALID_FROM, ColumnType::TIMESTAMPTZ), (VALID_TO, ColumnType::TIMESTAMPTZ), (IS_CURRENT, ColumnType::Boolean)]
        .map(|(name, kind)| Column::new(name, kind))
}

pub fn add_extra_columns(batch: &mut ChangeBatch, settings: &TableSettings, profile: &Profile) -> Result<()> {
    if let Some(name) = VERSION_COLUMNS.iter().find(|name| profile.keeps_versions && batch.place_of(name).is_some()) {
        return Err(Error::bad_setting(format!(
            "the source has a column {name:?}, which mode = \"{SCD2}\" needs; give it another name with `renamed`"
        )));
    }
    let mut facts = settings.metadata_columns.clone();
    if profile.mode == Mode::Append && profile.records != RecordFormat::Plain && settings.layout.is_none() {
        // Without these a history could not tell a delete from an insert.
        facts.splice(
            0..0,
            [MetadataColumn::Op, MetadataColumn::SourceTs]
                .into_iter()
                .filter(|fact| !settings.metadata_columns.contains(fact)),
        );
    }
    let mut extras: Vec<_> = facts
        .into_iter()
        .map(|fact| (fact.column_name(), metadata_type(fact), metadata_array(fact, &batch.events)))
        .collect();
    if settings.soft_deletes && profile.mode == Mode::Upsert {
        let deleted: BooleanArray = batch.events.iter().map(|event| Some(!event.op.writes_row())).collect();
        extras.push((DELETED_COLUMN, ColumnType::Boolean, Arc::new(deleted)));
    }
    for (name, kind, array) in extras {
        let free = free_name(name, &batch.columns);
        // A column that was asked for is looked up by its name later, so it cannot make way.
        if free != name
            && (name == DELETED_COLUMN || settings.metadata_columns.iter().any(|fact| fact.column_name() == name))
        {
            return Err(Error::bad_setting(format!(
                "the source has a column {name:?}, which `metadata_columns` or `soft_deletes` needs; give it another name with `renamed`"
            )));
        }
        batch.columns.push(Column::new(free, kind));
        batch.arrays.push(array);
    }
    Ok(())
}

/// `name`, with as many underscores in front as it takes to leave the source's columns theirs.
pub fn free_name(name: &str, columns: &[Column]) -> String {
    let mut name = name.to_owned();
    while columns.iter().any(|column| column.name == name) {
        name.insert(0, '_');
    }
    name
}

/// Without a key a delete finds its row by its values, and must not be asked for those of a column that was dropped.
pub fn mark_dropped_columns(batch: &mut ChangeBatch, table_columns: &[String]) {
    let dropped: Arc<[String]> = table_columns
        .iter()
        .filter(|name| !batch.columns.iter().any(|column| column.name == **name))
        .cloned()
        .collect();
    for event in
        batch.events.iter_mut().filter(|event| !dropped.is_empty() && matches!(event.op, Op::Delete | Op::Before))
    {
        event.unavailable = Some(event.unavailable().iter().chain(dropped.iter()).cloned().collect());
    }
}
