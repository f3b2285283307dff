//! Checks that Iceberg's readers find in a file what its own table's do, and describes it for a manifest. Pure.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use iceberg::arrow::arrow_primitive_to_literal;
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, DataFileFormat, Datum, Literal, NestedFieldRef, PrimitiveLiteral,
    PrimitiveType, Struct, Type,
};
use parquet::basic::Repetition;

use super::schema::{Layout, Stray};
use super::version::{SourceFile, cannot_carry};
use crate::change::field_id;
use crate::error::{Error, Result};
use crate::table::{ParquetFile, statistics};

struct Matcher<'a> {
    layout: &'a Layout,
    /// Readers use the name mapping only for a file that has no ids at all.
    goes_by_ids: bool,
    /// For each of the file's columns, the field whose statistics it gives.
    leaves: Vec<Option<i32>>,
    strays: Vec<Stray>,
}

/// Those of Iceberg's promotions, and the ways in which other writers store a type.
fn is_readable(stored: &DataType, wanted: &PrimitiveType) -> bool {
    use {DataType as Arrow, PrimitiveType as Iceberg};
    match (stored, wanted) {
        (Arrow::Decimal128(digits, own), Iceberg::Decimal { precision, scale }) => {
            u32::from(*digits) <= *precision && u32::try_from(*own) == Ok(*scale)
        }
        (Arrow::FixedSizeBinary(own), Iceberg::Fixed(length)) => u64::try_from(*own) == Ok(*length),
        (Arrow::Int8 | Arrow::Int16 | Arrow::Int32, Iceberg::Int | Iceberg::Long)
        | (Arrow::Int64, Iceberg::Long)
        | (Arrow::Float32, Iceberg::Float | Iceberg::Double)
        | (Arrow::Float64, Iceberg::Double)
        | (Arrow::Boolean, Iceberg::Boolean)
        | (Arrow::Date32, Iceberg::Date)
        | (Arrow::Time64(TimeUnit::Microsecond), Iceberg::Time)
        | (
            Arrow::Timestamp(TimeUnit::Millisecond | TimeUnit::Microsecond, _),
            Iceberg::Timestamp | Iceberg::Timestamptz,
        )
        | (Arrow::Utf8, Iceberg::String)
        | (Arrow::Binary, Iceberg::Binary | Iceberg::String) => true,
        _ => false,
    }
}

/// Iceberg's Java library loses its place in such a list. The rule is that of Parquet's specification.
fn has_two_level_list(kind: &parquet::schema::types::Type) -> bool {
    let is_repeated =
        kind.get_basic_info().has_repetition() && kind.get_basic_info().repetition() == Repetition::REPEATED;
    (is_repeated && (kind.is_primitive() || kind.name() == "array" || kind.name().ends_with("_tuple")))
        || (kind.is_group() && kind.get_fields().iter().any(|own| has_two_level_list(own)))
}

impl Matcher<'_> {
    fn fields(&mut self, stored: &Fields, parent: Option<i32>, wanted: &[NestedFieldRef]) -> Result<()> {
        for field in stored {
            let names = |own: &NestedFieldRef| self.layout.names.get(&own.id).into_iter().flatten();
            let by_name = wanted.iter().find(|own| names(own).any(|name| name == field.name()));
            let by_id = wanted.iter().find(|own| Some(own.id) == field_id(field));
            if self.goes_by_ids && by_id != by_name && (by_name.is_some() || !self.layout.has_ids_in_files) {
                return Err(cannot_carry(format!("column {:?}: the file gives it another field id", field.name())));
            }
            let found = if self.goes_by_ids { by_id } else { by_name };
            if found.is_none() && wanted.iter().flat_map(names).any(|name| name.eq_ignore_ascii_case(field.name())) {
                return Err(cannot_carry(format!("column {:?}: the file has it in another letter case", field.name())));
            }
            self.strays.extend((found.is_none() && !self.goes_by_ids).then(|| (parent, field.name().clone())));
            self.field(field, found)?;
        }
        Ok(())
    }

    /// An element, a key or a value.
    fn part(&mut self, stored: &Field, wanted: &NestedFieldRef) -> Result<()> {
        let is_found = match self.goes_by_ids {
            true => field_id(stored) == Some(wanted.id),
            false => self.layout.names.get(&wanted.id).is_some_and(|names| names.contains(stored.name())),
        };
        match is_found {
            true => self.field(stored, Some(wanted)),
            false => {
                Err(cannot_carry(format!("an array or a map whose part {:?} has another id or name", stored.name())))
            }
        }
    }

    fn field(&mut self, stored: &Field, wanted: Option<&NestedFieldRef>) -> Result<()> {
        match (stored.data_type(), wanted.map(|own| &*own.field_type)) {
            (DataType::Struct(fields), Some(Type::Struct(own))) => {
                self.fields(fields, wanted.map(|own| own.id), own.fields())
            }
            (DataType::List(element), Some(Type::List(own))) => self.part(element, &own.element_field),
            (DataType::Map(entries, _), Some(Type::Map(own))) => match entries.data_type() {
                DataType::Struct(pair) if pair.len() == 2 => {
                    self.part(&pair[0], &own.key_field)?;
                    self.part(&pair[1], &own.value_field)
                }
                _ => Err(cannot_carry(format!("the map {:?}", stored.name()))),
            },
            (DataType::Struct(fields), None) => fields.iter().try_for_each(|own| self.field(own, None)),
            (DataType::List(inner) | DataType::Map(inner, _), None) => self.field(inner, None),
            (_, None) => {
                self.leaves.push(None);
                Ok(())
            }
            (kind, Some(Type::Primitive(own))) if is_readable(kind, own) => {
                // Iceberg's bounds count microseconds.
                let is_in_millis = matches!(kind, DataType::Timestamp(TimeUnit::Millisecond, _));
                self.leaves.push(wanted.map(|own| own.id).filter(|_| !is_in_millis));
                Ok(())
            }
            (kind, Some(own)) => {
                let name = wanted.map_or(stored.name(), |own| &own.name);
                Err(cannot_carry(format!("column {name:?} as {own}: the file has it as {kind}")))
            }
        }
    }
}

/// `partition_fields` are the source's partition columns in the schema.
pub fn describe(
    layout: &Layout,
    partition_fields: &[NestedFieldRef],
    file: &SourceFile,
    footer: &ParquetFile,
) -> Result<(DataFileBuilder, Vec<Stray>)> {
    let goes_by_ids = footer.fields().iter().any(|field| field_id(field).is_some());
    let (mut matcher, metadata) =
        (Matcher { layout, goes_by_ids, leaves: Vec::new(), strays: Vec::new() }, footer.metadata.metadata());
    matcher.fields(footer.fields(), None, layout.schema.as_struct().fields())?;
    if has_two_level_list(metadata.file_metadata().schema()) {
        return Err(cannot_carry(
            "an array in Parquet's old two-level form; write it with Hadoop's parquet.avro.write-old-list-structure=false",
        ));
    }
    let rows = metadata.file_metadata().num_rows().unsigned_abs();
    if rows > u32::MAX.into() {
        return Err(cannot_carry("a file of more than 2^32 rows in a table of Frazil's"));
    }
    let literal = |(value, field): (_, &NestedFieldRef)| {
        Ok(arrow_primitive_to_literal(value, &field.field_type)?.pop().flatten())
    };
    let partition: Struct = file.partition.iter().zip(partition_fields).map(literal).collect::<Result<_>>()?;
    let mut described = DataFileBuilder::default();
    described.content(DataContentType::Data).file_format(DataFileFormat::Parquet).file_path(file.uri.clone());
    described.record_count(rows).file_size_in_bytes(file.bytes).partition(partition);
    let (ids, usual_modes) = (matcher.leaves.as_slice(), HashMap::new());
    statistics::describe(&mut described, (metadata, ids), &layout.schema, &HashMap::new(), Some(&usual_modes));
    let built = described.partition_spec_id(0).build().map_err(Error::stop)?;
    match partition_fields
        .iter()
        .zip(built.partition().iter())
        .find(|(field, value)| contradicts(&built, field.id, *value))
    {
        Some((field, _)) => {
            Err(cannot_carry(format!("column {:?}: the file has other values than its partition", field.name)))
        }
        None => Ok((described, matcher.strays)),
    }
}

/// Readers take a partition's value in place of the file's. Hudi keeps empty strings among the nulls, for one.
fn contradicts(file: &DataFile, id: i32, value: Option<&Literal>) -> bool {
    let nulls = file.null_value_counts().get(&id).copied();
    let Some(Literal::Primitive(value)) = value else { return nulls.is_some_and(|nulls| nulls < file.record_count()) };
    let differs = |lower: &Datum| match (lower.literal(), value) {
        (PrimitiveLiteral::String(start), PrimitiveLiteral::String(whole)) => !whole.starts_with(start),
        (PrimitiveLiteral::Binary(start), PrimitiveLiteral::Binary(whole)) => !whole.starts_with(start),
        (lower, value) => lower != value || file.upper_bounds().get(&id).is_some_and(|own| own.literal() != value),
    };
    nulls.is_some_and(|nulls| nulls > 0) || file.lower_bounds().get(&id).is_some_and(differs)
}
