//! What manifests and their entries say about a column's values. Pure.

use chrono::{Months, NaiveDate};
use datafusion::common::ScalarValue;
use iceberg::spec::{
    Datum, FieldSummary, Literal, ManifestFile, PartitionField, PrimitiveLiteral, TableMetadata, Transform,
};

use crate::change::{Column, ColumnType};
use crate::sql::prune::Summary;
use crate::table::Entry;

const HOUR_MICROS: i64 = 3_600_000_000;
const DAY_MICROS: i64 = 24 * HOUR_MICROS;

/// None for types whose bounds engines order in different ways, and for a bound from before a date became a timestamp.
fn value_of(literal: &PrimitiveLiteral, kind: &ColumnType) -> Option<ScalarValue> {
    use PrimitiveLiteral::{Boolean, Int, Int128, Long, String};
    Some(match (literal, kind) {
        (Boolean(value), ColumnType::Boolean) => (*value).into(),
        (Int(value), ColumnType::Int) => (*value).into(),
        (Int(value), ColumnType::Long) => i64::from(*value).into(),
        (Int(value), ColumnType::Date) => ScalarValue::Date32(Some(*value)),
        (Long(value), ColumnType::Long) => (*value).into(),
        (Long(value), ColumnType::Time) => ScalarValue::Time64Microsecond(Some(*value)),
        (Long(value), ColumnType::Timestamp { zoned, nanos }) => {
            let timestamp = if *nanos { ScalarValue::TimestampNanosecond } else { ScalarValue::TimestampMicrosecond };
            timestamp(Some(*value), zoned.then(|| "+00:00".into()))
        }
        (Int128(value), ColumnType::Decimal { precision, scale }) => {
            ScalarValue::Decimal128(Some(*value), *precision, scale.cast_signed())
        }
        (String(value), ColumnType::String) => value.as_str().into(),
        _ => return None,
    })
}

/// The first moment of a partition by time, in microseconds.
fn start_of(transform: Transform, number: i32) -> Option<i64> {
    let epoch = NaiveDate::from_ymd_opt(1970, 1, 1)?;
    let after =
        |months: i32| Some((epoch.checked_add_months(Months::new(months.try_into().ok()?))? - epoch).num_days());
    match transform {
        Transform::Hour => i64::from(number).checked_mul(HOUR_MICROS),
        Transform::Day => i64::from(number).checked_mul(DAY_MICROS),
        Transform::Month => after(number)?.checked_mul(DAY_MICROS),
        Transform::Year => after(number.checked_mul(12)?)?.checked_mul(DAY_MICROS),
        _ => None,
    }
}

fn moment(micros: i64, kind: &ColumnType) -> Option<ScalarValue> {
    match kind {
        ColumnType::Date => value_of(&PrimitiveLiteral::Int(micros.div_euclid(DAY_MICROS).try_into().ok()?), kind),
        ColumnType::Timestamp { nanos: false, .. } => value_of(&PrimitiveLiteral::Long(micros), kind),
        _ => None,
    }
}

/// Adds what the least and the greatest value of a partition field say about its source column.
fn add_partition(summary: &mut Summary, transform: Transform, range: [&PrimitiveLiteral; 2], kind: &ColumnType) {
    let (lower, upper) = match (transform, range) {
        (Transform::Identity, [lower, upper]) => (value_of(lower, kind), value_of(upper, kind)),
        (Transform::Bucket(count), [PrimitiveLiteral::Int(lower), PrimitiveLiteral::Int(upper)]) => {
            // SQL sees a UUID as text, which hashes differently.
            summary.buckets = Some((count, *lower..=*upper)).filter(|_| count > 0 && *kind != ColumnType::Uuid);
            return;
        }
        // Old writers put times before 1970 one partition too late, up to the first of that year.
        (_, [PrimitiveLiteral::Int(lower), PrimitiveLiteral::Int(upper)]) => (
            start_of(transform, *lower).filter(|_| *lower > 0).and_then(|start| moment(start, kind)),
            start_of(transform, upper.saturating_add(1)).and_then(|end| moment(end - 1, kind)),
        ),
        _ => return,
    };
    (summary.lower, summary.upper) = (summary.lower.take().or(lower), summary.upper.take().or(upper));
}

/// The fields of a partition spec that come from the column, with their places.
fn fields_of<'a>(metadata: &'a TableMetadata, spec_id: i32, column: &Column) -> Vec<(usize, &'a PartitionField)> {
    let fields = metadata.partition_spec_by_id(spec_id).into_iter().flat_map(|spec| spec.fields()).enumerate();
    fields.filter(|(_, field)| Some(field.source_id) == column.id && field.transform != Transform::Void).collect()
}

pub fn of_manifest(metadata: &TableMetadata, manifest: &ManifestFile, column: &Column) -> Summary {
    let mut summary = Summary::default();
    let source = column.id.and_then(|id| metadata.current_schema().field_by_id(id));
    for (at, field) in fields_of(metadata, manifest.partition_spec_id, column) {
        let Some(FieldSummary { contains_null, lower_bound, upper_bound, .. }) =
            manifest.partitions.as_ref().and_then(|own| own.get(at))
        else {
            continue;
        };
        let stored = source.and_then(|source| field.transform.result_type(&source.field_type).ok());
        let bound = |bytes: &[u8]| Datum::try_from_bytes(bytes, stored.as_ref()?.as_primitive_type()?.clone()).ok();
        let bounds =
            lower_bound.as_ref().and_then(|own| bound(own)).zip(upper_bound.as_ref().and_then(|own| bound(own)));
        if let Some((lower, upper)) = bounds {
            add_partition(&mut summary, field.transform, [lower.literal(), upper.literal()], &column.kind);
        }
        summary.nulls = summary.nulls.or((!contains_null).then_some(0));
    }
    summary
}

pub fn of_file(metadata: &TableMetadata, entry: &Entry, column: &Column) -> Summary {
    let Some(id) = column.id.filter(|_| !column.kind.is_nested()) else { return Summary::default() };
    let bound = |datum: Option<&Datum>| value_of(datum?.literal(), &column.kind);
    let mut summary = Summary {
        lower: bound(entry.file.lower_bounds().get(&id)),
        upper: bound(entry.file.upper_bounds().get(&id)),
        nulls: entry.file.null_value_counts().get(&id).copied(),
        buckets: None,
    };
    for (at, field) in fields_of(metadata, entry.partition_key.spec_id, column) {
        if let Some(Some(Literal::Primitive(value))) = entry.file.partition().fields().get(at) {
            add_partition(&mut summary, field.transform, [value, value], &column.kind);
        }
    }
    summary
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_by_time_bounds_its_source_column() {
        let days = |transform, number| {
            let (mut summary, value) = (Summary::default(), PrimitiveLiteral::Int(number));
            add_partition(&mut summary, transform, [&value, &value], &ColumnType::Date);
            [summary.lower, summary.upper].map(|bound| bound.map(|own| own.to_string()))
        };
        let known = |first: &str, last: &str| [Some(first.to_owned()), Some(last.to_owned())];
        assert_eq!(days(Transform::Year, 2), known("1972-01-01", "1972-12-31"));
        assert_eq!(days(Transform::Month, 25), known("1972-02-01", "1972-02-29"));
        assert_eq!(days(Transform::Day, 1), known("1970-01-02", "1970-01-02"));
        assert_eq!(days(Transform::Day, -1), [None, Some("1969-12-31".to_owned())]);
        assert_eq!(days(Transform::Truncate(10), 20), [None, None]);
    }
}
