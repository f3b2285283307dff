//! An Iceberg table at one of its snapshots, and its columns as SQL sees them.

use arrow::array::ArrayRef;
use iceberg::spec::SnapshotRef;

use crate::change::time::Unit;
use crate::change::{Column, ColumnType, cast, schema};
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::query::snapshot_as_of;
use crate::table::Table;

pub struct Version {
    pub table: Table,
    /// None before the first.
    pub snapshot: Option<SnapshotRef>,
    pub columns: Vec<Column>,
}

impl Version {
    /// A snapshot or a tag has the schema of its time, and a branch the table's own.
    pub fn of(table: Table, as_of: &AsOf) -> Result<Self> {
        let (snapshot, is_past) = match as_of {
            AsOf::Head => (table.head(), false),
            AsOf::Time(at_ms) => (Some(snapshot_as_of(&table, *at_ms)?), true),
            AsOf::Version(text) => {
                let named = table.loaded().refs.get(text);
                let id = named.map(|own| own.snapshot_id).or(text.parse().ok());
                let snapshot = id.and_then(|id| table.metadata().snapshot_by_id(id)).ok_or_else(|| {
                    Error::stop(format!(
                        "table {} has no snapshot, tag or branch {text:?}; it may have expired",
                        table.name
                    ))
                })?;
                (Some(snapshot), named.is_none_or(|own| !own.is_branch()))
            }
        };
        let schema =
            snapshot.filter(|_| is_past).map_or(Ok(table.schema().clone()), |own| own.schema(table.metadata()))?;
        Ok(Self { snapshot: snapshot.cloned(), columns: schema::columns_of(&schema)?, table })
    }
}

/// A UUID is text, so that it compares with one in quotes.
pub fn shown_columns(columns: &[Column]) -> Vec<Column> {
    let shown = |column: &Column| match column.kind {
        ColumnType::Uuid => Column::new(&column.name, ColumnType::String),
        _ => column.clone(),
    };
    columns.iter().map(shown).collect()
}

pub fn shown_arrays(columns: &[Column], arrays: Vec<ArrayRef>) -> Result<Vec<ArrayRef>> {
    let shown = |(column, array): (&Column, ArrayRef)| match column.kind {
        ColumnType::Uuid => cast(&array, &ColumnType::String, Unit::Micros),
        _ => Ok(array),
    };
    columns.iter().zip(arrays).map(shown).collect()
}
