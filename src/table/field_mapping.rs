//! Finds a table's fields in a data file, at every depth: by field id, else by the name mapping, else by a default.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::datatypes::{DataType, Field, Fields};
use iceberg::spec::{Literal, MappedField, NameMapping, NestedField, SchemaRef, Transform};

use super::Table;
use super::manifests::Entry;
use crate::change::time::Unit;
use crate::change::{Column, ColumnType, FIELD_ID, cast, repeat, value_of};
use crate::error::Result;

pub const NAME_MAPPING: &str = "schema.name-mapping.default";

pub struct FieldMapping {
    schema: SchemaRef,
    /// Each field id's names. None for a file that has ids, as all do that were not imported into the table.
    names: Option<HashMap<i32, Vec<String>>>,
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
        Self { schema: table.schema().clone(), names }
    }

    pub fn place_of(&self, fields: &Fields, column: &Column) -> Option<usize> {
        let Some(names) = &self.names else {
            let id = column.id?.to_string();
            return fields.iter().position(|field| field.metadata().get(FIELD_ID) == Some(&id));
        };
        let mapped = column.id.and_then(|id| names.get(&id));
        fields
            .iter()
            .position(|field| mapped.map_or(*field.name() == column.name, |names| names.contains(field.name())))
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
        match column.id.and_then(|id| self.schema.field_by_id(id)) {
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
