//! Gives any Arrow column the nearest of Frazil's types, which are those that can be printed. Pure.

use arrow::array::ArrayRef;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};

use crate::change::{Column, ColumnType};
use crate::error::Result;

/// A type that has no counterpart, such as an interval, becomes text.
fn nearest_kind(arrow: &DataType) -> ColumnType {
    use DataType::*;
    match arrow {
        Boolean => ColumnType::Boolean,
        Int8 | Int16 | Int32 | UInt8 | UInt16 => ColumnType::Int,
        Int64 | UInt32 | UInt64 => ColumnType::Long,
        Float16 | Float32 => ColumnType::Float,
        Float64 => ColumnType::Double,
        Decimal32(precision, scale @ 0..) | Decimal64(precision, scale @ 0..) | Decimal128(precision, scale @ 0..) => {
            ColumnType::Decimal { precision: *precision, scale: scale.unsigned_abs() }
        }
        Date32 | Date64 => ColumnType::Date,
        Time32(_) | Time64(_) => ColumnType::Time,
        Timestamp(unit, zone) => ColumnType::Timestamp { zoned: zone.is_some(), nanos: *unit == TimeUnit::Nanosecond },
        Binary | LargeBinary | BinaryView => ColumnType::Binary,
        FixedSizeBinary(length) => ColumnType::Fixed(*length),
        Dictionary(_, values) => nearest_kind(values),
        Struct(fields) => ColumnType::Struct(columns_of(fields)),
        List(element) | LargeList(element) | FixedSizeList(element, _) | ListView(element) | LargeListView(element) => {
            ColumnType::List(Box::new(nearest_kind(element.data_type())))
        }
        Map(entries, _) => match entries.data_type() {
            Struct(pair) if pair.len() == 2 => ColumnType::Map(
                Box::new(nearest_kind(pair[0].data_type())),
                Box::new(nearest_kind(pair[1].data_type())),
            ),
            _ => ColumnType::String,
        },
        _ => ColumnType::String,
    }
}

/// A name that repeats, as after a join, gets a number. JSON and Parquet would otherwise lose a column.
pub fn columns_of(fields: &Fields) -> Vec<Column> {
    let mut columns: Vec<Column> = Vec::new();
    for field in fields {
        let is_free = |name: &String| columns.iter().all(|own| own.name != *name);
        let numbered = (1..).map(|number| format!("{}:{number}", field.name()));
        let name = [field.name().clone()].into_iter().chain(numbered).find(is_free).unwrap_or_default();
        columns.push(Column::new(name, nearest_kind(field.data_type())));
    }
    columns
}

pub fn schema_of(columns: &[Column]) -> SchemaRef {
    let field = |column: &Column| Field::new(&column.name, column.kind.arrow_type(), true);
    Schema::new(columns.iter().map(field).collect::<Fields>()).into()
}

/// A value that does not fit is an error, and never becomes null.
pub fn converted(arrays: &[ArrayRef], columns: &[Column]) -> Result<Vec<ArrayRef>> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let convert = |(array, column): (&ArrayRef, &Column)| cast_with_options(array, &column.kind.arrow_type(), &strict);
    Ok(arrays.iter().zip(columns).map(convert).collect::<Result<_, _>>()?)
}
