//! A version's columns, and where their values are: in the files under some name or id, or in the log. Pure.

use std::collections::HashMap;

use arrow::array::{ArrayRef, new_null_array};
use arrow::datatypes::Fields;
use delta_kernel::Snapshot;
use delta_kernel::schema::{ColumnMetadataKey, DataType, MetadataValue, PrimitiveType, StructField, StructType};
use delta_kernel::table_features::ColumnMappingMode;

use crate::change::{Column, ColumnType, FIELD_ID};
use crate::error::{Error, Result};
use crate::formats::types::converted;
use crate::table::FieldMapping;

pub struct Layout {
    /// They have ids only under column mapping.
    pub columns: Vec<Column>,
    /// Their names in files, by those ids.
    pub stored_names: HashMap<i32, Vec<String>>,
    /// Each with its name among a file's partition values, and its type.
    partitions: Vec<(String, String, PrimitiveType)>,
    mode: ColumnMappingMode,
}

impl Layout {
    pub fn of(snapshot: &Snapshot) -> Result<Self> {
        let (schema, settings) = (snapshot.schema(), snapshot.table_configuration());
        let (columns, stored_names, partitions) = Default::default();
        let mut own = Self { columns, stored_names, partitions, mode: settings.column_mapping_mode() };
        own.columns = own.columns_of(&schema)?;
        for name in settings.logical_partition_columns() {
            let Some(field @ StructField { data_type: DataType::Primitive(kind), .. }) = schema.field(name) else {
                return Err(Error::stop(format!("its schema lacks the partition column {name:?}")));
            };
            own.partitions.push((name.clone(), own.stored_name(field), kind.clone()));
        }
        Ok(own)
    }

    pub fn is_mapped(&self) -> bool {
        self.mode != ColumnMappingMode::None
    }

    fn stored_name(&self, field: &StructField) -> String {
        match field.get_config_value(&ColumnMetadataKey::ColumnMappingPhysicalName) {
            Some(MetadataValue::String(name)) if self.is_mapped() => name.clone(),
            _ => field.name.clone(),
        }
    }

    fn columns_of(&mut self, fields: &StructType) -> Result<Vec<Column>> {
        let column = |field: &StructField| {
            let id = match field.get_config_value(&ColumnMetadataKey::ColumnMappingId) {
                Some(MetadataValue::Number(id)) if self.is_mapped() => Some(i32::try_from(*id).map_err(Error::stop)?),
                _ => None,
            };
            let stored = self.stored_name(field);
            self.stored_names.extend(id.map(|id| (id, vec![stored])));
            Ok(Column { id, ..Column::new(&field.name, self.kind(&field.name, &field.data_type)?) })
        };
        fields.fields().map(column).collect()
    }

    fn kind(&mut self, name: &str, kind: &DataType) -> Result<ColumnType> {
        use PrimitiveType as Delta;
        Ok(match kind {
            DataType::Struct(fields) => ColumnType::Struct(self.columns_of(fields)?),
            DataType::Array(list) => ColumnType::List(self.kind(name, &list.element_type)?.into()),
            DataType::Map(map) => {
                ColumnType::Map(self.kind(name, &map.key_type)?.into(), self.kind(name, &map.value_type)?.into())
            }
            // No file has a column of type void, so it reads as nulls.
            DataType::Primitive(Delta::String | Delta::Void) => ColumnType::String,
            DataType::Primitive(Delta::Long) => ColumnType::Long,
            DataType::Primitive(Delta::Integer | Delta::Short | Delta::Byte) => ColumnType::Int,
            DataType::Primitive(Delta::Float) => ColumnType::Float,
            DataType::Primitive(Delta::Double) => ColumnType::Double,
            DataType::Primitive(Delta::Boolean) => ColumnType::Boolean,
            DataType::Primitive(Delta::Binary) => ColumnType::Binary,
            DataType::Primitive(Delta::Date) => ColumnType::Date,
            DataType::Primitive(Delta::Timestamp) => ColumnType::TIMESTAMPTZ,
            DataType::Primitive(Delta::TimestampNtz) => ColumnType::TIMESTAMP,
            DataType::Primitive(Delta::Decimal(own)) => {
                ColumnType::Decimal { precision: own.precision(), scale: own.scale() }
            }
            other => return Err(Error::stop(format!("Frazil cannot read column {name:?} of type {other}"))),
        })
    }

    pub fn partition_columns(&self) -> impl Iterator<Item = &Column> {
        self.partitions.iter().filter_map(|(name, ..)| self.columns.iter().find(|column| column.name == *name))
    }

    /// One row with the value of a column that a file lacks. The protocol reads an empty partition value as null.
    pub fn constant(&self, column: &Column, partition_values: &HashMap<String, String>) -> Result<ArrayRef> {
        let partition = self.partitions.iter().find(|(name, ..)| *name == column.name);
        match partition.and_then(|(_, stored, kind)| Some((kind, partition_values.get(stored)?))) {
            Some((kind, text)) if !text.is_empty() => {
                Ok(converted(&[kind.parse_scalar(text)?.to_array(1)?], std::slice::from_ref(column))?.swap_remove(0))
            }
            _ => Ok(new_null_array(&column.kind.arrow_type(), 1)),
        }
    }

    /// `fields` are a file's columns.
    pub fn mapping(&self, fields: &Fields) -> FieldMapping {
        match self.mode == ColumnMappingMode::Id && fields.iter().any(|own| own.metadata().contains_key(FIELD_ID)) {
            true => FieldMapping::by_ids(),
            false => FieldMapping::by_names(self.stored_names.clone()),
        }
    }
}
