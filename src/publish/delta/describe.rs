//! An Iceberg table's schema, paths, partitions and statistics in Delta's terms. Pure.

use std::sync::Arc;

use iceberg::spec::{DataFile, Literal, PrimitiveLiteral, TableMetadata, Transform};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::actions::Strings;
use crate::change::number::Digits;
use crate::change::render::{object, quoted};
use crate::change::time::{FIRST_DAY, LAST_DAY, format_date};
use crate::change::{Column, ColumnType};
use crate::storage::canonical_uri;
use crate::table::Entry;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'=');
const DAY_MS: i64 = 86_400_000;

/// Every column is nullable, which asks nothing of the protocol.
pub fn struct_type(columns: &[Column]) -> Value {
    let fields: Vec<Value> = columns.iter().map(field).collect();
    json!({"type": "struct", "fields": fields})
}

fn field(column: &Column) -> Value {
    json!({"name": column.name, "type": data_type(&column.kind), "nullable": true, "metadata": {}})
}

fn data_type(kind: &ColumnType) -> Value {
    match kind {
        ColumnType::Struct(columns) => struct_type(columns),
        ColumnType::List(element) => json!({"type": "array", "elementType": data_type(element), "containsNull": true}),
        ColumnType::Map(key, value) => {
            json!({"type": "map", "keyType": data_type(key), "valueType": data_type(value), "valueContainsNull": true})
        }
        ColumnType::Unknown => "string".into(),
        ColumnType::Int => "integer".into(),
        ColumnType::Fixed(_) => "binary".into(),
        ColumnType::Timestamp { zoned: true, .. } => "timestamp".into(),
        ColumnType::Timestamp { zoned: false, .. } => "timestamp_ntz".into(),
        same => same.to_string().into(),
    }
}

/// Iceberg's paths are plain text, and Delta's are URIs. Some readers take only relative ones.
pub fn path_in(root: &str, uri: &str) -> String {
    let escaped = |path: &str| utf8_percent_encode(path, ESCAPED).to_string();
    let canonical = canonical_uri(uri);
    if let Some(inside) = canonical.strip_prefix(&format!("{}/", canonical_uri(root))) {
        return escaped(inside);
    }
    if let Some(local) = canonical.strip_prefix("file/") {
        return format!("file:///{}", escaped(local));
    }
    match uri.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.split_once('/')?))) {
        Some((scheme, (bucket, path))) => format!("{scheme}://{bucket}/{}", escaped(path)),
        None => escaped(uri),
    }
}

fn date_text(days: i64) -> Option<String> {
    (i64::from(FIRST_DAY)..=i64::from(LAST_DAY)).contains(&days).then(|| format_date(days))
}

/// The one value that a file has in a column, if its partition says so and Delta can state it exactly.
fn partition_value(metadata: &TableMetadata, entry: &Entry, column: &Column) -> Option<Option<String>> {
    let fields = metadata.partition_spec_by_id(entry.partition_key.spec_id)?.fields();
    let at = fields.iter().position(|own| Some(own.source_id) == column.id && own.transform == Transform::Identity)?;
    let literal = match entry.partition_key.values.fields().get(at)? {
        Some(Literal::Primitive(literal)) => literal,
        Some(_) => return None,
        None => return Some(None),
    };
    let text = match (&column.kind, literal) {
        (ColumnType::Boolean, PrimitiveLiteral::Boolean(value)) => value.to_string(),
        (ColumnType::Int | ColumnType::Long, PrimitiveLiteral::Long(value)) => value.to_string(),
        (ColumnType::Date, PrimitiveLiteral::Long(days)) => date_text(*days)?,
        // Delta reads an empty value, and some readers Hive's name for null, as null.
        (ColumnType::String, PrimitiveLiteral::String(text))
            if !["", "__HIVE_DEFAULT_PARTITION__"].contains(&text.as_str()) =>
        {
            text.clone()
        }
        _ => return None,
    };
    Some(Some(text))
}

/// The identity partitions that hold for every file. Readers skip files by statistics for the other ones.
pub fn partition_columns(metadata: &TableMetadata, columns: &[Column], files: &[&Arc<Entry>]) -> Vec<Column> {
    let terms = metadata.default_partition_spec().fields().iter();
    let chosen: Vec<Column> = terms
        .filter(|term| term.transform == Transform::Identity)
        .filter_map(|term| columns.iter().find(|column| column.id == Some(term.source_id)))
        .filter(|column| {
            matches!(
                column.kind,
                ColumnType::Boolean | ColumnType::Int | ColumnType::Long | ColumnType::Date | ColumnType::String
            )
        })
        .filter(|column| files.iter().all(|entry| partition_value(metadata, entry, column).is_some()))
        .cloned()
        .collect();
    // Delta needs one column that is read from the files.
    if chosen.len() < columns.len() { chosen } else { Vec::new() }
}

pub fn partition_values(metadata: &TableMetadata, entry: &Entry, partitions: &[Column]) -> Strings {
    partitions.iter().map(|column| (column.name.clone(), partition_value(metadata, entry, column).flatten())).collect()
}

/// A bound as JSON, which is text here so that a decimal keeps all its digits.
fn bound(kind: &ColumnType, literal: &PrimitiveLiteral, is_upper: bool) -> Option<String> {
    let finite = |value: f64| serde_json::Number::from_f64(value).map(|number| number.to_string());
    match (kind, literal) {
        (ColumnType::Int | ColumnType::Long, PrimitiveLiteral::Int(value)) => Some(value.to_string()),
        (ColumnType::Long, PrimitiveLiteral::Long(value)) => Some(value.to_string()),
        (ColumnType::Float, PrimitiveLiteral::Float(value)) => finite(f64::from(value.0)),
        (ColumnType::Double, PrimitiveLiteral::Double(value)) => finite(value.0),
        (ColumnType::Decimal { scale, .. }, PrimitiveLiteral::Int128(value)) => {
            Some(Digits::new(*value, i64::from(*scale)).to_text())
        }
        (ColumnType::String, PrimitiveLiteral::String(text)) => Some(quoted(text.clone())),
        (ColumnType::Date, PrimitiveLiteral::Int(days)) => date_text(i64::from(*days)).map(quoted),
        // Delta's bounds have milliseconds, so they are rounded outwards.
        (ColumnType::Timestamp { zoned, .. }, PrimitiveLiteral::Long(micros)) => {
            let millis = micros.div_euclid(1000) + i64::from(is_upper && micros.rem_euclid(1000) > 0);
            let (date, time) = (date_text(millis.div_euclid(DAY_MS))?, millis.rem_euclid(DAY_MS));
            let clock = format!("{:02}:{:02}:{:02}", time / 3_600_000, time / 60_000 % 60, time / 1000 % 60);
            Some(format!("\"{date}T{clock}.{:03}{}\"", time % 1000, if *zoned { "Z" } else { "" }))
        }
        _ => None,
    }
}

/// From the manifest's statistics of the top-level columns.
pub fn stats(file: &DataFile, columns: &[Column], partitions: &[Column], has_vector: bool) -> String {
    let (mut least, mut greatest, mut nulls) = (Vec::new(), Vec::new(), Vec::new());
    for column in columns.iter().filter(|column| !column.kind.is_nested() && !partitions.contains(column)) {
        let Some(id) = column.id else { continue };
        let named = |json: String| (column.name.clone(), json);
        nulls.extend(file.null_value_counts().get(&id).map(|count| named(count.to_string())));
        // Iceberg's bounds leave NaN out, and to Delta it is the greatest value.
        if matches!(column.kind, ColumnType::Float | ColumnType::Double) && file.nan_value_counts().get(&id) != Some(&0)
        {
            continue;
        }
        let lower = file.lower_bounds().get(&id).and_then(|datum| bound(&column.kind, datum.literal(), false));
        let upper = file.upper_bounds().get(&id).and_then(|datum| bound(&column.kind, datum.literal(), true));
        if let (Some(lower), Some(upper)) = (lower, upper) {
            least.push(named(lower));
            greatest.push(named(upper));
        }
    }
    format!(
        r#"{{"numRecords":{},"minValues":{},"maxValues":{},"nullCount":{}{}}}"#,
        file.record_count(),
        object(least.into_iter()),
        object(greatest.into_iter()),
        object(nulls.into_iter()),
        if has_vector { r#","tightBounds":false"# } else { "" }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_relative_where_they_can_be_and_always_escaped() {
        assert_eq!(path_in("s3://lake/t", "s3a://lake/t/data/a=b%2F c.parquet"), "data/a=b%252F%20c.parquet");
        assert_eq!(path_in("s3://lake/t", "s3://lake/t2/a b.parquet"), "s3://lake/t2/a%20b.parquet");
        assert_eq!(path_in("file:///lake/t", "/other/a.parquet"), "file:///other/a.parquet");
    }

    #[test]
    fn bounds_hold_after_rounding_or_are_left_out() {
        let time = |micros, is_upper| bound(&ColumnType::TIMESTAMPTZ, &PrimitiveLiteral::Long(micros), is_upper);
        assert_eq!(time(-1, false).unwrap(), r#""1969-12-31T23:59:59.999Z""#);
        assert_eq!(time(1001, true).unwrap(), r#""1970-01-01T00:00:00.002Z""#);
        assert_eq!(time((i64::from(LAST_DAY) + 1) * DAY_MS * 1000 - 1, true), None);
        let price = ColumnType::Decimal { precision: 38, scale: 2 };
        let exact = bound(&price, &PrimitiveLiteral::Int128(-1_234_567_890_123_456_789_012), false);
        assert_eq!(exact.unwrap(), "-12345678901234567890.12");
    }
}
