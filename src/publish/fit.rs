//! Whether a snapshot can be published exactly.
//!
//! Iceberg finds a file's columns by id and converts their types. The other formats' readers find them by name, so a
//! file from before a rename or a change of type has to be written again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use iceberg::spec::{DataFileFormat, Transform};
use xxhash_rust::xxh3::xxh3_128;

use super::target::Target;
use crate::change::{Column, ColumnType, field_id};
use crate::config::PublishFormat;
use crate::error::{Error, Result};
use crate::table::{Contents, Entry, Table, stored_fields};

const CONCURRENT_FOOTERS: usize = 16;

/// Why the snapshot cannot be published, where the publisher's own rewriting of files would not help.
pub fn refusal(format: PublishFormat, target: &Target) -> Option<Error> {
    let mut held = target.contents.deletes().filter_map(|entry| entry.delete_format());
    if let Some(deletes) = held.find(|deletes| !format.carries(*deletes)) {
        return Some(Error::stop(format!(
            "it has {deletes} deletes, which {format} cannot carry; {} for it, or compact it with an engine",
            format.advice()
        )));
    }
    let is_unusable = |entry: &&Arc<Entry>| {
        entry.file.file_format() != DataFileFormat::Parquet
            || entry.file.key_metadata().is_some_and(|key| !key.is_empty())
    };
    if let Some(entry) = target.contents.data().find(is_unusable) {
        return Some(Error::stop(format!("{} is not a plain Parquet file, which {format} needs", entry.path())));
    }
    check_columns(format, &target.columns).err().map(Error::stop)
}

pub fn check_columns(format: PublishFormat, columns: &[Column]) -> Result<(), String> {
    let mut names = HashSet::new();
    for Column { name, kind, .. } in columns {
        if !names.insert(name.to_lowercase()) {
            return Err(format!("column {name:?} differs from another only in case, which {format} ignores"));
        }
        let is_avro_name = !name.starts_with(|first: char| first.is_ascii_digit())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        if format == PublishFormat::Hudi && !is_avro_name {
            return Err(format!(
                "Hudi allows only letters, digits and _ in names, so column {name:?} needs another under `renamed`"
            ));
        }
        check_kind(format, name, kind)?;
    }
    Ok(())
}

fn check_kind(format: PublishFormat, name: &str, kind: &ColumnType) -> Result<(), String> {
    match kind {
        ColumnType::Struct(columns) => check_columns(format, columns),
        ColumnType::List(element) => check_kind(format, name, element),
        ColumnType::Map(key, _) if format == PublishFormat::Hudi && **key != ColumnType::String => {
            Err(format!("column {name:?} is a map with keys of type {key}, and Hudi allows only strings"))
        }
        ColumnType::Map(key, value) => check_kind(format, name, key).and_then(|()| check_kind(format, name, value)),
        ColumnType::Time | ColumnType::Uuid | ColumnType::Timestamp { nanos: true, .. } => Err(format!(
            "column {name:?} has the type {kind}, which {format}'s readers lack; give it another in `column_types`"
        )),
        _ => Ok(()),
    }
}

/// Whether reading `stored` by name gives what reading it by id does. Pure.
fn fields_fit(stored: &Fields, columns: &[Column]) -> bool {
    let by_name: HashMap<String, &Column> = columns.iter().map(|column| (column.name.to_lowercase(), column)).collect();
    let field_fits = |field: &Field| {
        let named = by_name.get(&field.name().to_lowercase());
        match (named, field_id(field)) {
            (Some(column), id) => {
                column.name == *field.name()
                    && (id.is_none() || id == column.id)
                    && type_fits(field.data_type(), &column.kind)
            }
            // A dropped column, or one of Iceberg's own.
            (None, Some(id)) => columns.iter().all(|column| column.id != Some(id)),
            // The table's name mapping may give it to any column.
            (None, None) => false,
        }
    };
    stored.iter().all(|field| field_fits(field.as_ref()))
}

fn type_fits(stored: &DataType, kind: &ColumnType) -> bool {
    match (stored, kind) {
        (DataType::Struct(fields), ColumnType::Struct(columns)) => fields_fit(fields, columns),
        (DataType::List(field), ColumnType::List(element)) => type_fits(field.data_type(), element),
        (DataType::Map(entries, _), ColumnType::Map(key, value)) => match entries.data_type() {
            DataType::Struct(pair) if pair.len() == 2 => {
                type_fits(pair[0].data_type(), key) && type_fits(pair[1].data_type(), value)
            }
            _ => false,
        },
        (DataType::Timestamp(unit, zone), ColumnType::Timestamp { zoned, .. }) => {
            *unit == TimeUnit::Microsecond && zone.is_some() == *zoned
        }
        _ => *stored == kind.arrow_type(),
    }
}

async fn file_fits(table: &Table, target: &Target, entry: &Entry) -> Result<bool> {
    let stored = stored_fields(table, entry).await?;
    let spec = table.metadata().partition_spec_by_id(entry.partition_key.spec_id);
    let identities: Vec<i32> = spec
        .into_iter()
        .flat_map(|spec| spec.fields())
        .filter(|field| field.transform == Transform::Identity)
        .map(|field| field.source_id)
        .collect();
    // Iceberg fills in such a column where a file lacks it.
    let lacks_values = target.schema.as_struct().fields().iter().any(|field| {
        (field.initial_default.is_some() || identities.contains(&field.id)) && stored.find(&field.name).is_none()
    });
    Ok(!lacks_values && fields_fit(&stored, &target.columns))
}

/// The files that are known to suit one schema, by their paths' hashes.
#[derive(Default)]
pub struct Fitness {
    schema_id: i32,
    fitting: HashSet<u128>,
}

fn key_of(entry: &Entry) -> u128 {
    xxh3_128(entry.path().as_bytes())
}

impl Fitness {
    /// For files that were published with this schema.
    pub fn proven(schema_id: i32, contents: &Contents) -> Self {
        Self { schema_id, fitting: contents.data().map(|entry| key_of(entry)).collect() }
    }

    /// Reads the footers of the files that it does not know.
    pub async fn misfits(&mut self, table: &Table, target: &Target) -> Result<Vec<Arc<Entry>>> {
        let mut known = std::mem::take(&mut self.fitting);
        if self.schema_id != target.published.schema_id {
            known.clear();
            self.schema_id = target.published.schema_id;
        }
        let (mut unknown, mut misfits) = (Vec::new(), Vec::new());
        for entry in target.contents.data() {
            match known.take(&key_of(entry)) {
                Some(key) => _ = self.fitting.insert(key),
                None => unknown.push(entry.clone()),
            }
        }
        for batch in unknown.chunks(CONCURRENT_FOOTERS) {
            let checks: Vec<_> = batch.iter().map(|entry| file_fits(table, target, entry)).collect();
            let verdicts = futures::future::try_join_all(checks).await?;
            for (entry, fits) in batch.iter().zip(verdicts) {
                if fits {
                    self.fitting.insert(key_of(entry));
                } else {
                    misfits.push(entry.clone());
                }
            }
        }
        Ok(misfits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::FIELD_ID;

    fn column(id: i32, name: &str, kind: ColumnType) -> Column {
        Column { id: Some(id), ..Column::new(name, kind) }
    }

    #[test]
    fn a_file_fits_until_a_name_or_a_type_changes() {
        let id = HashMap::from([(FIELD_ID.to_owned(), "1".to_owned())]);
        let stored = Fields::from(vec![Field::new("a", DataType::Int32, true).with_metadata(id)]);
        assert!(fields_fit(&stored, &[column(1, "a", ColumnType::Int), column(2, "added", ColumnType::String)]));
        assert!(fields_fit(&stored, &[column(2, "other", ColumnType::Int)]));
        for changed in
            [column(1, "b", ColumnType::Int), column(1, "A", ColumnType::Int), column(1, "a", ColumnType::Long)]
        {
            assert!(!fields_fit(&stored, &[changed]));
        }
        // Dropped and added again, so its old values must not show.
        assert!(!fields_fit(&stored, &[column(2, "a", ColumnType::Int)]));
    }

    #[test]
    fn a_refusal_names_the_column() {
        let nested = [column(1, "times", ColumnType::List(Box::new(ColumnType::Time)))];
        assert!(check_columns(PublishFormat::Delta, &nested).unwrap_err().contains("\"times\""));
        let spaced = [column(1, "a b", ColumnType::Int)];
        assert!(check_columns(PublishFormat::Delta, &spaced).is_ok());
        assert!(check_columns(PublishFormat::Hudi, &spaced).unwrap_err().contains("`renamed`"));
        assert!(
            check_columns(PublishFormat::Delta, &[column(1, "a", ColumnType::Int), column(2, "A", ColumnType::Int)])
                .is_err()
        );
    }
}
