//! Which rows of a Parquet file a scan can skip, by the statistics in its footer. Pure.

use arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::file::metadata::RowGroupMetaData;
use roaring::RoaringBitmap;

use super::prune::{Pruner, Summary};
use crate::change::Column;
use crate::table::{FieldMapping, Footer, Format, ParquetFile};

fn summaries(file: &ParquetFile, mapping: &FieldMapping, column: &Column) -> Option<Vec<Summary>> {
    let (schema, groups) = (file.metadata.schema(), file.metadata.metadata().row_groups());
    let field = schema.field(mapping.place_of(schema.fields(), column)?);
    let converter = StatisticsConverter::try_new(field.name(), schema, file.metadata.parquet_schema()).ok()?;
    let (leaf, wanted) = (converter.parquet_column_index()?, column.kind.arrow_type());
    // Old writers compared bytes as signed.
    let is_unreliable = |group: &RowGroupMetaData| {
        group.column(leaf).statistics().is_some_and(|own| own.is_min_max_deprecated() && !wanted.is_integer())
    };
    // Numbers that have become text have another order.
    let keeps_order = field.data_type().is_primitive() == wanted.is_primitive();
    if groups.iter().any(is_unreliable) || !keeps_order {
        return None;
    }
    let converter = converter.with_missing_null_counts_as_zero(false);
    let widened = |bounds: ArrayRef| mapping.read(&bounds, &column.kind).ok();
    let (lower, upper) =
        (widened(converter.row_group_mins(groups).ok()?)?, widened(converter.row_group_maxes(groups).ok()?)?);
    let summary = |(at, nulls)| Summary {
        lower: ScalarValue::try_from_array(&lower, at).ok(),
        upper: ScalarValue::try_from_array(&upper, at).ok(),
        nulls,
        buckets: None,
    };
    Some(converter.row_group_null_counts(groups).ok()?.iter().enumerate().map(summary).collect())
}

/// The row groups that cannot match, and those outside part `number` of `count`. An ORC file is one part.
pub fn skipped(footer: &Footer, pruner: &Pruner, columns: &[Column], number: usize, count: usize) -> RoaringBitmap {
    let (Format::Parquet(file), mut skipped) = (&footer.format, RoaringBitmap::new()) else {
        return RoaringBitmap::new();
    };
    let groups = file.row_groups();
    let rows: Vec<_> = groups.iter().map(|group| Some(group.len() as u64)).collect();
    let summarize = |name: &str| summaries(file, &footer.mapping, columns.iter().find(|own| own.name == name)?);
    for (at, may_match) in pruner.may_match(&rows, &summarize).into_iter().enumerate() {
        if !may_match || at * count / groups.len() != number {
            skipped.insert_range(groups[at].clone());
        }
    }
    skipped
}
