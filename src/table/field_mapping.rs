//! Finds a table's fields in a data file, at every depth: by field id, else by the name mapping, else by a default.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Fields, Int64Type};
use iceberg::spec::{Literal, MappedField, NameMapping, NestedField, TableMetadata, Transform};

use super::Table;
use super::manifests::Entry;
use crate::change::time::Unit;
use crate::change::{Column, ColumnType, FIELD_ID, cast, repeat, value_of};
use crate::error::{Error, Result};

pub const NAME_MAPPING: &str = "schema.name-mapping.default";

pub struct FieldMapping {
    /// None for a file of another format's table.
    metadata: Option<Arc<TableMetadata>>,
    /// Each field id's names. None for a file that has ids, as all do that were not imported into the table.
    names: Option<HashMap<i32, Vec<String>>>,
}

fn strict(array: &ArrayRef, kind: &ColumnType) -> Result<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    // Arrow's own message quotes the value.
    cast_with_options(array, &kind.arrow_type(), &options).map_err(|_| Error::stop(format!("a value is no {kind}")))
}

/// They are decoded as seconds with nine decimals. Hive stores nanoseconds, which Iceberg's readers cut off.
fn orc_timestamps(array: &ArrayRef, kind: &ColumnType, keeps_nanos: bool) -> Result<ArrayRef> {
    let count = |nanos: i128| i64::try_from(nanos.div_euclid(if keeps_nanos { 1 } else { 1000 })).map_err(Error::stop);
    strict(&(Arc::new(array.as_primitive::<Decimal128Type>().try_unary::<_, Int64Type, _>(count)?) as ArrayRef), kind)
}

impl FieldMapping {
    /// `fields` are the file's columns.
    pub fn new(table: &Table, fields: &Fields) -> Self {
        fn add(field: &MappedField, names: &mut HashMap<i32, Vec<String>>) {
            names.extend(field.field_id().map(|id| (id, field.names().to_vec())));
            field.fields().iter().for_each(|child| add(child, names));
        }
        let names = (!fields.iter().any(|field| field.metadata().contains_key(FIELD_ID))).then(|| {
            let (json, mut names) = (table.metadata().properties().get(NAME_MAPPING), HashMap::new());
            let mapping = json.and_then(|json| serde_json::from_str::<NameMapping>(json).ok());
            mapping.iter().flat_map(NameMapping::fields).for_each(|field| add(field, &mut names));
            names
        });
        Self { metadata: Some(table.loaded().metadata.clone()), names }
    }

    /// For a file of another format's table. A column that `names` lacks goes by its own name.
    #[cfg(feature = "sql")]
    pub fn by_names(names: HashMap<i32, Vec<String>>) -> Self {
        Self { metadata: None, names: Some(names) }
    }

    #[cfg(feature = "sql")]
    pub fn by_ids() -> Self {
        Self { metadata: None, names: None }
    }

    /// Whether the file is read by names, and this one is no column's.
    pub fn lacks_name(&self, name: &str) -> bool {
        let is_column = self.metadata.as_ref().is_some_and(|own| own.current_schema().field_by_name(name).is_some());
        !is_column && self.names.as_ref().is_some_and(|names| names.values().flatten().all(|own| own != name))
    }

    pub fn place_of(&self, fields: &Fields, column: &Column) -> Option<usize> {
        if let (None, Some(id)) = (&self.names, column.id) {
            let id = id.to_string();
            return fields.iter().position(|field| field.metadata().get(FIELD_ID) == Some(&id));
        }
        let is_iceberg = self.metadata.is_some();
        if is_iceberg && self.names.is_none() {
            return None;
        }
        let mapped = self.names.as_ref().zip(column.id).and_then(|(names, id)| names.get(&id));
        let names = mapped.map_or(std::slice::from_ref(&column.name), Vec::as_slice);
        // Delta and Hudi ignore the letter case.
        let is_like = |field: &FieldRef| !is_iceberg && names.iter().any(|own| own.eq_ignore_ascii_case(field.name()));
        fields.iter().position(|field| names.contains(field.name())).or_else(|| fields.iter().position(is_like))
    }

    /// A file's column at the type that the table's has now.
    pub fn read(&self, array: &ArrayRef, kind: &ColumnType) -> Result<ArrayRef> {
        Ok(match (array.data_type(), kind) {
            (DataType::Struct(fields), ColumnType::Struct(columns)) if columns.iter().all(|own| own.id.is_some()) => {
                let child = |column: &Column| match self.place_of(fields, column) {
                    Some(at) => self.read(array.as_struct().column(at), &column.kind),
                    None => repeat(&self.initial_default(column)?, array.len()),
                };
                let children = columns.iter().map(child).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new(ColumnType::struct_fields(columns), children, array.nulls().cloned())?)
            }
            (DataType::List(_), ColumnType::List(element)) => {
                let (_, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
                Arc::new(ListArray::try_new(element.element_field(), offsets, self.read(&values, element)?, nulls)?)
            }
            (DataType::Map(..), ColumnType::Map(key, value)) => {
                let (_, offsets, entries, nulls, _) = array.as_map().clone().into_parts();
                let parts = vec![self.read(entries.column(0), key)?, self.read(entries.column(1), value)?];
                let entries = StructArray::try_new(ColumnType::entry_fields(key, value), parts, None)?;
                Arc::new(MapArray::try_new(ColumnType::entries_field(key, value), offsets, entries, nulls, false)?)
            }
            (DataType::Decimal128(38, 9), ColumnType::Timestamp { nanos, .. }) => orc_timestamps(array, kind, *nanos)?,
            // ORC has a UUID as bytes, and Avro an enum as a dictionary.
            (DataType::Binary, ColumnType::Uuid) | (DataType::Dictionary(..), ColumnType::String) => {
                strict(array, kind)?
            }
            // Early Hive and Impala did not mark text as such.
            (DataType::Binary, ColumnType::String) if self.names.is_some() => strict(array, kind)?,
            _ => cast(array, kind, Unit::Micros)?,
        })
    }

    /// The one value of a column that a file lacks: its identity partition's, else its initial default, else null.
    pub fn constant(&self, table: &Table, entry: &Entry, column: &Column) -> Result<ArrayRef> {
        let spec = table.metadata().partition_spec_by_id(entry.partition_key.spec_id);
        let is_identity = |own: &iceberg::spec::PartitionField| {
            Some(own.source_id) == column.id && own.transform == Transform::Identity
        };
        match spec.and_then(|spec| spec.fields().iter().position(is_identity)) {
            Some(at) => self.value(column, &|_| entry.file.partition().fields().get(at).cloned().flatten()),
            None => self.initial_default(column),
        }
    }

    fn initial_default(&self, column: &Column) -> Result<ArrayRef> {
        self.value(column, &|field| field.initial_default.clone())
    }

    fn value(&self, column: &Column, literal_of: &dyn Fn(&NestedField) -> Option<Literal>) -> Result<ArrayRef> {
        // An earlier snapshot may have a column that was dropped since.
        let mut schemas =
            self.metadata.iter().flat_map(|own| [own.current_schema()].into_iter().chain(own.schemas_iter()));
        match schemas.find_map(|schema| schema.field_by_id(column.id?)) {
            Some(field) => value_of(field, &column.kind, literal_of),
            None => Ok(new_null_array(&column.kind.arrow_type(), 1)),
        }
    }
}

/// The file's field with microseconds for its INT96 leaves, as Spark and Hive mean them. Nanoseconds would not reach
/// from year 1 to 9999. `is_int96` has an entry for each leaf.
pub fn with_int96_as_micros(field: &Field, is_int96: &mut dyn Iterator<Item = bool>) -> Field {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|own| with_int96_as_micros(own, is_int96)).collect())
        }
        DataType::List(element) => DataType::List(with_int96_as_micros(element, is_int96).into()),
        DataType::Map(entries, sorted) => DataType::Map(with_int96_as_micros(entries, is_int96).into(), *sorted),
        _ if is_int96.next() == Some(true) => ColumnType::TIMESTAMP.arrow_type(),
        other => other.clone(),
    };
    field.clone().with_data_type(data_type)
}
