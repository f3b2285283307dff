//! Tells from their statistics which manifests, files or row groups can have a row that passes a filter. Pure.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt64Array};
use arrow::datatypes::{DataType, Int32Type, SchemaRef};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::pruning::PruningPredicate;
use iceberg::spec::Transform;
use iceberg::transform::create_transform_function;

/// What is known of one column's values in some rows.
#[derive(Clone, Default)]
pub struct Summary {
    pub lower: Option<ScalarValue>,
    pub upper: Option<ScalarValue>,
    pub nulls: Option<u64>,
    /// The number of buckets, and those that the values lie in.
    pub buckets: Option<(u32, RangeInclusive<i32>)>,
}

pub struct Pruner(Option<PruningPredicate>);

impl Pruner {
    pub fn new(condition: Option<Arc<dyn PhysicalExpr>>, schema: &SchemaRef) -> Self {
        let predicate = condition.and_then(|own| PruningPredicate::try_new(own, schema.clone()).ok());
        Self(predicate.filter(|own| !own.always_true()))
    }

    /// `rows` has the count of each set of rows, where it is known. `summarize` gives a column's summary for each set.
    pub fn may_match(&self, rows: &[Option<u64>], summarize: &dyn Fn(&str) -> Option<Vec<Summary>>) -> Vec<bool> {
        let prune = |predicate: &PruningPredicate| {
            predicate.prune(&Statistics { schema: predicate.schema(), rows, summarize }).ok()
        };
        self.0.as_ref().filter(|_| !rows.is_empty()).and_then(prune).unwrap_or_else(|| vec![true; rows.len()])
    }
}

struct Statistics<'a> {
    schema: &'a SchemaRef,
    rows: &'a [Option<u64>],
    summarize: &'a dyn Fn(&str) -> Option<Vec<Summary>>,
}

impl Statistics<'_> {
    fn bounds(&self, column: &Column, pick: fn(Summary) -> Option<ScalarValue>) -> Option<ArrayRef> {
        let data_type: &DataType = self.schema.field_with_name(&column.name).ok()?.data_type();
        // Bounds leave NaN out, which SQL sorts above all numbers.
        let unknown = ScalarValue::try_from(data_type).ok().filter(|_| !data_type.is_floating())?;
        let bound = |summary| pick(summary).filter(|own| own.data_type() == *data_type).unwrap_or(unknown.clone());
        ScalarValue::iter_to_array((self.summarize)(&column.name)?.into_iter().map(bound)).ok()
    }
}

impl PruningStatistics for Statistics<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, |summary| summary.lower)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, |summary| summary.upper)
    }

    fn num_containers(&self) -> usize {
        self.rows.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new((self.summarize)(&column.name)?.iter().map(|summary| summary.nulls).collect::<UInt64Array>()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from(self.rows.to_vec())))
    }

    /// False where none of the values is in the set's buckets.
    fn contained(&self, column: &Column, values: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        let data_type = self.schema.field_with_name(&column.name).ok()?.data_type();
        let values =
            ScalarValue::iter_to_array(values.iter().cloned()).ok().filter(|own| own.data_type() == data_type)?;
        let is_absent = |summary: Summary| {
            let (count, buckets) = summary.buckets?;
            let own = create_transform_function(&Transform::Bucket(count)).ok()?.transform(values.clone()).ok()?;
            own.as_primitive_opt::<Int32Type>()?.iter().flatten().all(|own| !buckets.contains(&own)).then_some(false)
        };
        Some((self.summarize)(&column.name)?.into_iter().map(is_absent).collect())
    }
}
