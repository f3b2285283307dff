//! Brings an array to a column's type, exactly or not at all.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Decimal128Array, FixedSizeBinaryArray, Float64Array, Int64Array, ListArray,
    MapArray, StringArray, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Int64Type, TimeUnit};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::kind::{Column, ColumnType, FIELD_ID};
use super::number::{Digits, exact_double, long_as_double, signed_from_bytes, special_double};
use super::render;
use super::time::{NANOS_PER_DAY, Unit, format_time, parse_time_nanos, parse_timestamp_nanos};
use crate::error::{Error, Result};

/// Whole numbers become times in the unit that the column's source has.
pub fn cast_to_column(array: &ArrayRef, to: &Column) -> Result<ArrayRef> {
    match (array.as_primitive_opt::<Int64Type>(), &to.kind, to.unit) {
        (Some(counts), ColumnType::String, Some(unit)) => {
            Ok(Arc::new(counts.iter().map(|count| Some(format_time(unit.to_nanos(count?)))).collect::<StringArray>()))
        }
        _ => cast(array, &to.kind, to.unit.unwrap_or(Unit::Micros)),
    }
}

pub fn repeat(value: &ArrayRef, rows: usize) -> Result<ArrayRef> {
    if value.is_null(0) {
        return Ok(new_null_array(value.data_type(), rows));
    }
    Ok(arrow::compute::take(value, &arrow::array::UInt32Array::from(vec![0; rows]), None)?)
}

/// The values of a column that the rows do not have: its `write-default`, or else nulls.
pub fn absent(column: &Column, rows: usize) -> Result<ArrayRef> {
    match &column.write_default {
        None => Ok(new_null_array(&column.kind.arrow_type(), rows)),
        Some(value) => repeat(&cast(value.as_ref().map_err(Error::stop)?, &column.kind, Unit::Micros)?, rows),
    }
}

/// Struct fields are matched by id where both sides have one, and by name otherwise.
/// `unit` says what a whole number counts when it becomes a time.
pub fn cast(array: &ArrayRef, to: &ColumnType, unit: Unit) -> Result<ArrayRef> {
    let target = to.arrow_type();
    if *array.data_type() == target && *to != ColumnType::Unknown {
        return Ok(array.clone());
    }
    if array.logical_null_count() == array.len() {
        return Ok(new_null_array(&target, array.len()));
    }
    match (array.data_type(), to) {
        (DataType::Struct(fields), ColumnType::Struct(columns)) => {
            let source = array.as_struct();
            let children =
                columns.iter().map(|column| match fields.iter().position(|field| is_same_field(field, column)) {
                    Some(found) => cast(source.column(found), &column.kind, unit),
                    None => absent(column, array.len()),
                });
            Ok(Arc::new(StructArray::try_new(
                ColumnType::struct_fields(columns),
                children.collect::<Result<_>>()?,
                source.nulls().cloned(),
            )?))
        }
        (DataType::List(_), ColumnType::List(element)) => {
            let list = array.as_list::<i32>();
            Ok(Arc::new(ListArray::try_new(
                element.element_field(),
                list.offsets().clone(),
                cast(list.values(), element, unit)?,
                list.nulls().cloned(),
            )?))
        }
        (DataType::Map(..), ColumnType::Map(key, value)) => {
            let map = array.as_map();
            let entries = StructArray::try_new(
                ColumnType::entry_fields(key, value),
                vec![cast(map.keys(), key, unit)?, cast(map.values(), value, unit)?],
                None,
            )?;
            Ok(Arc::new(MapArray::try_new(
                ColumnType::entries_field(key, value),
                map.offsets().clone(),
                entries,
                map.nulls().cloned(),
                false,
            )?))
        }
        (from, ColumnType::Struct(columns)) if !matches!(from, DataType::Struct(_)) => as_struct(array, columns),
        (DataType::Struct(fields), ColumnType::String)
            if fields.iter().map(|field| field.name()).eq(["scale", "value"]) =>
        {
            variable_decimals(array.as_struct())
        }
        (from, _) if is_plain_widening(from, &target) => convert(array, &target),
        (DataType::Int64, ColumnType::Double) => {
            let doubles = array
                .as_primitive::<Int64Type>()
                .iter()
                .map(|cell| cell.map(|value| long_as_double(value).ok_or_else(|| inexact(to))).transpose());
            Ok(Arc::new(doubles.collect::<Result<Float64Array>>()?))
        }
        (from, _) => {
            let from = kind_of(from).ok_or_else(|| Error::stop(format!("cannot read Arrow type {from} as {to}")))?;
            let array = cast(array, &from, unit)?;
            from_text(&(0..array.len()).map(|row| render::text(&array, &from, row)).collect(), &from, to, unit)
        }
    }
}

/// An empty object becomes a struct of nulls, and a value of an Avro union goes to the field of its branch.
fn as_struct(array: &ArrayRef, columns: &[Column]) -> Result<ArrayRef> {
    let is_empty = |text: &str| text.chars().filter(|character| !character.is_whitespace()).eq("{}".chars());
    let own = kind_of(array.data_type());
    let branch = own.as_ref().and_then(|own| own.branch_among(columns));
    if branch.is_none() && !array.as_string_opt::<i32>().is_some_and(|texts| texts.iter().flatten().all(is_empty)) {
        return Err(inexact(&"a struct"));
    }
    let child = |(at, column): (usize, &Column)| {
        if Some(at) == branch { array.clone() } else { new_null_array(&column.kind.arrow_type(), array.len()) }
    };
    let children = columns.iter().enumerate().map(child).collect();
    Ok(Arc::new(StructArray::try_new(ColumnType::struct_fields(columns), children, array.nulls().cloned())?))
}

/// Without a schema, Debezium's decimals of variable scale were stored as the objects that they came in.
fn variable_decimals(array: &StructArray) -> Result<ArrayRef> {
    let (scales, values) = (convert(array.column(0), &DataType::Int64)?, convert(array.column(1), &DataType::Utf8)?);
    let text = |(scale, value): (Option<i64>, Option<&str>)| {
        let scale = scale.filter(|scale| scale.unsigned_abs() <= u16::MAX.into())?;
        Some(Digits::from_bytes(&BASE64_STANDARD.decode(value?).ok()?, scale)?.to_text())
    };
    let cells = scales.as_primitive::<Int64Type>().iter().zip(values.as_string::<i32>()).enumerate();
    let texts = cells
        .map(|(row, cell)| array.is_valid(row).then(|| text(cell).ok_or_else(|| inexact(&"a decimal"))).transpose());
    Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
}

fn is_same_field(field: &Field, column: &Column) -> bool {
    match (field.metadata().get(FIELD_ID), column.id) {
        (Some(id), Some(wanted)) => id.parse() == Ok(wanted),
        _ => *field.name() == column.name,
    }
}

fn convert(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    // Arrow's own message quotes the value.
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() }).map_err(|_| inexact(to))
}

/// Conversions that Arrow makes without loss, or refuses.
fn is_plain_widening(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Decimal128(_, from), DataType::Decimal128(_, to)) => from <= to,
        (DataType::Timestamp(from, _), DataType::Timestamp(to, _)) => from <= to,
        (DataType::Float32, DataType::Float64)
        | (DataType::Boolean, DataType::Int32 | DataType::Int64)
        | (DataType::Date32, DataType::Timestamp(..))
        | (DataType::Time32(_), DataType::Time64(_))
        | (DataType::FixedSizeBinary(_), DataType::Binary) => true,
        _ => from.is_integer() && to.is_integer(),
    }
}

pub fn kind_of(arrow: &DataType) -> Option<ColumnType> {
    Some(match arrow {
        DataType::Boolean => ColumnType::Boolean,
        DataType::Float32 => ColumnType::Float,
        DataType::Float64 => ColumnType::Double,
        DataType::Decimal128(precision, scale) => {
            ColumnType::Decimal { precision: *precision, scale: u8::try_from(*scale).ok()? }
        }
        DataType::Date32 => ColumnType::Date,
        DataType::Time64(TimeUnit::Microsecond) => ColumnType::Time,
        DataType::Timestamp(unit, zone) => {
            ColumnType::Timestamp { zoned: zone.is_some(), nanos: *unit == TimeUnit::Nanosecond }
        }
        DataType::Utf8 => ColumnType::String,
        DataType::Binary => ColumnType::Binary,
        DataType::FixedSizeBinary(16) => ColumnType::Uuid,
        DataType::FixedSizeBinary(length) => ColumnType::Fixed(*length),
        DataType::Struct(fields) => ColumnType::Struct(
            fields
                .iter()
                .map(|field| Some(Column::new(field.name(), kind_of(field.data_type())?)))
                .collect::<Option<_>>()?,
        ),
        DataType::List(element) => ColumnType::List(Box::new(kind_of(element.data_type())?)),
        DataType::Map(entries, _) => match kind_of(entries.data_type())? {
            ColumnType::Struct(pair) => {
                ColumnType::Map(Box::new(pair.first()?.kind.clone()), Box::new(pair.get(1)?.kind.clone()))
            }
            _ => return None,
        },
        integer if integer.is_integer() => ColumnType::Long,
        _ => return None,
    })
}

fn inexact(to: &dyn std::fmt::Display) -> Error {
    Error::stop(format!("a value is not exact as {to}"))
}

/// The slow way, for a column that a setting or a surprising value gives another type.
fn from_text(texts: &StringArray, from: &ColumnType, to: &ColumnType, unit: Unit) -> Result<ArrayRef> {
    fn each<T, A: FromIterator<Option<T>>>(
        texts: &StringArray,
        to: &ColumnType,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<A> {
        texts.iter().map(|cell| cell.map(|text| parse(text).ok_or_else(|| inexact(to))).transpose()).collect()
    }
    let integers =
        |parse: &dyn Fn(&str) -> Option<i128>| each::<_, Int64Array>(texts, to, |text| parse(text)?.try_into().ok());
    let counted = |text: &str| text.parse().ok().map(|count| unit.to_nanos(count));
    let whole = |nanos: i128, step: i128| (nanos % step == 0).then_some(nanos / step);
    let target = to.arrow_type();
    match to {
        ColumnType::String => Ok(Arc::new(texts.clone())),
        ColumnType::Boolean => convert(
            &integers(&|text| {
                ["false", "true", "0", "1"].iter().position(|word| *word == text).map(|at| at as i128 % 2)
            })?,
            &target,
        ),
        ColumnType::Int | ColumnType::Long => convert(&integers(&|text| Digits::parse(text)?.rescaled(0))?, &target),
        ColumnType::Double => Ok(Arc::new(each::<_, Float64Array>(texts, to, |text| {
            special_double(text).or_else(|| exact_double(text))
        })?)),
        ColumnType::Float => {
            let fits = |value: &f64| {
                format!("{:e}", *value as f32).parse() == Ok(*value) || f64::from(*value as f32) == *value
            };
            convert(
                &each::<_, Float64Array>(texts, to, |text| {
                    special_double(text).or_else(|| exact_double(text).filter(fits))
                })?,
                &target,
            )
        }
        ColumnType::Decimal { precision, scale } => {
            // "1234" is valid base64 too, so the encoding is decided from the whole column.
            let is_base64 =
                *from == ColumnType::String && texts.iter().flatten().any(|text| Digits::parse(text).is_none());
            let parse = |text: &str| {
                if is_base64 {
                    signed_from_bytes(&BASE64_STANDARD.decode(text).ok()?)
                } else {
                    Digits::parse(text)?.rescaled(*scale)
                }
            };
            let values: Decimal128Array = each(texts, to, |text| {
                parse(text).filter(|value| value.unsigned_abs() < 10_u128.pow((*precision).into()))
            })?;
            Ok(Arc::new(values.with_data_type(target)))
        }
        ColumnType::Date => convert(
            &convert(
                &integers(&|text| text.parse().ok().or_else(|| whole(parse_timestamp_nanos(text)?, NANOS_PER_DAY)))?,
                &DataType::Int32,
            )?,
            &target,
        ),
        ColumnType::Time => convert(
            &integers(&|text| {
                whole(
                    counted(text)
                        .or_else(|| parse_time_nanos(text))
                        .filter(|nanos| (0..NANOS_PER_DAY).contains(nanos))?,
                    1000,
                )
            })?,
            &target,
        ),
        ColumnType::Timestamp { nanos, .. } => convert(
            &integers(&|text| {
                whole(counted(text).or_else(|| parse_timestamp_nanos(text))?, if *nanos { 1 } else { 1000 })
            })?,
            &target,
        ),
        ColumnType::Binary => {
            Ok(Arc::new(each::<_, BinaryArray>(texts, to, |text| BASE64_STANDARD.decode(text).ok())?))
        }
        ColumnType::Fixed(_) => convert(&from_text(texts, from, &ColumnType::Binary, unit)?, &target),
        ColumnType::Uuid => {
            let values: Vec<_> = each(texts, to, |text| uuid::Uuid::parse_str(text).ok().map(uuid::Uuid::into_bytes))?;
            Ok(Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(values.into_iter(), 16)?))
        }
        ColumnType::Unknown
        | ColumnType::EmptyStruct
        | ColumnType::Struct(_)
        | ColumnType::List(_)
        | ColumnType::Map(..) => Err(Error::stop(format!("{from} values cannot become {to}"))),
    }
}

/// Brings `arrays`, which are those of `from`, to the columns `to` by name. One that is missing gets its default.
pub fn conform(from: &[Column], arrays: &[ArrayRef], to: &[Column], rows: usize) -> Result<Vec<ArrayRef>> {
    let by_name: std::collections::HashMap<&str, &ArrayRef> =
        from.iter().map(|column| column.name.as_str()).zip(arrays).collect();
    // Missing columns of one type share an array, so a narrow batch stays small in a wide table.
    let mut nulls = std::collections::HashMap::new();
    let array = |column: &Column| match by_name.get(column.name.as_str()) {
        Some(array) => cast_to_column(array, column).map_err(|error| error.at(format!("column {:?}", column.name))),
        None if column.write_default.is_some() => absent(column, rows),
        None => Ok(nulls
            .entry(column.kind.arrow_type())
            .or_insert_with_key(|kind| arrow::array::new_null_array(kind, rows))
            .clone()),
    };
    to.iter().map(array).collect()
}
