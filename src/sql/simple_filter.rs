//! The filters that a scan applies itself, together with its deletes, so that rows are copied only once. Pure.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, prep_null_mask_filter};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use datafusion::physical_expr::PhysicalExpr;

use super::failure::of_query;
use crate::error::Result;

/// It must not fail on any value, since it also sees rows that are deleted.
pub fn is_simple(filter: &Expr) -> bool {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    match filter {
        Expr::Column(_) | Expr::Literal(..) => true,
        Expr::BinaryExpr(BinaryExpr { left, op: And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq, right }) => {
            is_simple(left) && is_simple(right)
        }
        Expr::IsNull(operand) | Expr::IsNotNull(operand) => is_simple(operand),
        _ => false,
    }
}

/// The first `count` columns of the rows that are `live` and pass all filters, and how many those are.
pub fn apply(
    batch: &RecordBatch,
    filters: &[Arc<dyn PhysicalExpr>],
    mut live: Option<BooleanBuffer>,
    count: usize,
) -> Result<(Vec<ArrayRef>, usize)> {
    for filter in filters {
        let passes = filter.evaluate(batch).and_then(|own| own.into_array(batch.num_rows())).map_err(of_query)?;
        let passes = match passes.as_boolean_opt() {
            Some(own) if passes.null_count() > 0 => prep_null_mask_filter(own).values().clone(),
            Some(own) => own.values().clone(),
            None => BooleanBuffer::new_unset(batch.num_rows()),
        };
        live = Some(live.map_or(passes.clone(), |own| &own & &passes));
    }
    let arrays = &batch.columns()[..count];
    let Some(live) = live else { return Ok((arrays.to_vec(), batch.num_rows())) };
    let kept = FilterBuilder::new(&BooleanArray::from(live)).optimize().build();
    Ok((arrays.iter().map(|own| kept.filter(own)).collect::<Result<_, _>>()?, kept.count()))
}
