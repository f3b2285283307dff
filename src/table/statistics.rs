//! A manifest entry's column statistics, from the footer of the Parquet file.

use std::collections::HashMap;

use iceberg::spec::{DataFileBuilder, Datum, PrimitiveType, Schema};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::Statistics;

/// Iceberg's `write.metadata.metrics.*` modes.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    None,
    Counts,
    Truncate(usize),
}

/// With no `properties`, every column gets full bounds, as the paths in a delete file need.
fn mode(properties: Option<&HashMap<String, String>>, column: &str, leaf: usize) -> Mode {
    let Some(properties) = properties else { return Mode::Truncate(usize::MAX) };
    let get = |name: &str| properties.get(&format!("write.metadata.metrics.{name}")).map(|text| text.to_lowercase());
    match get(&format!("column.{column}")).or_else(|| get("default")).as_deref() {
        None if leaf >= get("max-inferred-column-defaults").and_then(|limit| limit.parse().ok()).unwrap_or(100) => {
            Mode::None
        }
        Some("none") => Mode::None,
        Some("counts") => Mode::Counts,
        Some("full") => Mode::Truncate(usize::MAX),
        other => Mode::Truncate(
            other.and_then(|text| text.strip_prefix("truncate(")?.strip_suffix(')')?.parse().ok()).unwrap_or(16),
        ),
    }
}

/// The field id that the file has for each of its columns.
pub fn stored_ids(footer: &ParquetMetaData) -> Vec<Option<i32>> {
    let leaves = footer.file_metadata().schema_descr().columns().iter();
    leaves.map(|leaf| Some(leaf.self_type().get_basic_info().id())).collect()
}

/// `ids` has the field of each of the file's columns.
pub fn describe(
    file: &mut DataFileBuilder,
    (footer, ids): (&ParquetMetaData, &[Option<i32>]),
    schema: &Schema,
    nans: &HashMap<i32, u64>,
    properties: Option<&HashMap<String, String>>,
) {
    let [mut sizes, mut values, mut nulls, mut nan_counts]: [HashMap<i32, u64>; 4] = Default::default();
    let (mut lower, mut upper) = (HashMap::new(), HashMap::new());
    for (leaf, descriptor) in footer.file_metadata().schema_descr().columns().iter().enumerate() {
        let Some(&Some(id)) = ids.get(leaf) else { continue };
        let Some((field, name)) = schema.field_by_id(id).zip(schema.name_by_field_id(id)) else { continue };
        let mode = mode(properties, name, leaf);
        if mode == Mode::None {
            continue;
        }
        let chunks: Vec<_> = footer.row_groups().iter().map(|group| group.column(leaf)).collect();
        sizes.insert(id, chunks.iter().map(|chunk| chunk.compressed_size().unsigned_abs()).sum());
        // Inside a list or a map, Parquet's counts are not those of the table's values.
        if descriptor.max_rep_level() > 0 {
            continue;
        }
        values.insert(id, chunks.iter().map(|chunk| chunk.num_values().unsigned_abs()).sum());
        nulls.extend(
            chunks
                .iter()
                .map(|chunk| chunk.statistics()?.null_count_opt())
                .sum::<Option<u64>>()
                .map(|count| (id, count)),
        );
        nan_counts.extend(nans.get(&id).map(|count| (id, *count)));
        let (Mode::Truncate(length), Some(kind)) = (mode, field.field_type.as_primitive_type()) else { continue };
        let with_values = chunks.iter().filter(|chunk| {
            chunk.statistics().and_then(Statistics::null_count_opt) != Some(chunk.num_values().unsigned_abs())
        });
        let bounds: Option<Vec<(Datum, Datum)>> =
            with_values.map(|chunk| chunk_bounds(chunk.statistics()?, kind)).collect();
        let (least, greatest): (Vec<_>, Vec<_>) = bounds.unwrap_or_default().into_iter().unzip();
        lower.extend(
            least
                .into_iter()
                .reduce(|a, b| if b < a { b } else { a })
                .and_then(|bound| shortened(bound, length, false))
                .map(|bound| (id, bound)),
        );
        upper.extend(
            greatest
                .into_iter()
                .reduce(|a, b| if b > a { b } else { a })
                .and_then(|bound| shortened(bound, length, true))
                .map(|bound| (id, bound)),
        );
    }
    let offsets = footer.row_groups().iter().map(|group| group.column(0).byte_range().0.cast_signed()).collect();
    file.column_sizes(sizes)
        .value_counts(values)
        .null_value_counts(nulls)
        .nan_value_counts(nan_counts)
        .lower_bounds(lower)
        .upper_bounds(upper)
        .split_offsets(Some(offsets));
}

fn chunk_bounds(statistics: &Statistics, kind: &PrimitiveType) -> Option<(Datum, Datum)> {
    // Old writers compared bytes as signed, and INT96 has no order.
    let has_bytes = matches!(statistics, Statistics::ByteArray(_) | Statistics::FixedLenByteArray(_));
    if (has_bytes && statistics.is_min_max_deprecated()) || matches!(statistics, Statistics::Int96(_)) {
        return None;
    }
    let datum = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        // Iceberg's decimals are big-endian; Parquet stores short ones as little-endian integers.
        if matches!((kind, statistics), (PrimitiveType::Decimal { .. }, Statistics::Int32(_) | Statistics::Int64(_))) {
            bytes.reverse();
        }
        Datum::try_from_bytes(&bytes, kind.clone()).ok().filter(|datum| !datum.is_nan())
    };
    datum(statistics.min_bytes_opt()?).zip(datum(statistics.max_bytes_opt()?))
}

/// A bound of at most `length` characters or bytes that still holds.
fn shortened(bound: Datum, length: usize, is_upper: bool) -> Option<Datum> {
    fn cut<T: Copy>(mut units: Vec<T>, length: usize, is_upper: bool, next: impl Fn(T) -> Option<T>) -> Option<Vec<T>> {
        let is_cut = units.len() > length;
        units.truncate(length);
        if is_cut && is_upper {
            let (last, raised) = units.iter().enumerate().rev().find_map(|(at, unit)| Some((at, next(*unit)?)))?;
            units.splice(last.., [raised]);
        }
        Some(units)
    }
    match (bound.data_type(), bound.literal()) {
        (_, iceberg::spec::PrimitiveLiteral::String(text)) => {
            let next = |character: char| (character..=char::MAX).nth(1);
            cut(text.chars().collect(), length, is_upper, next)
                .map(|characters| Datum::string(String::from_iter(characters)))
        }
        (PrimitiveType::Binary, iceberg::spec::PrimitiveLiteral::Binary(bytes)) => {
            cut(bytes.clone(), length, is_upper, |byte| byte.checked_add(1)).map(Datum::binary)
        }
        _ => Some(bound),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_upper_bound_is_still_above() {
        assert_eq!(shortened(Datum::string("abcd"), 2, false), Some(Datum::string("ab")));
        assert_eq!(shortened(Datum::string("a\u{10FFFF}cd"), 2, true), Some(Datum::string("b")));
        assert_eq!(shortened(Datum::string("\u{D7FF}x"), 1, true), Some(Datum::string("\u{E000}")));
        assert_eq!(shortened(Datum::binary([255, 255, 0]), 2, true), None);
    }
}
