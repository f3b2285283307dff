//! Evaluates an expression on batches, and finds the row at which it fails.

use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, SchemaRef};
use arrow::error::ArrowError;
use datafusion_common::{DataFusionError, ScalarValue};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::utils::{Guarantee, LiteralGuarantee};

use super::plan::{check_functions, input_type, plan};
use crate::change::time::Unit;
use crate::change::{Column, ColumnType, TypeSource, cast, kind_of};
use crate::config::Expression;
use crate::error::{Error, Result};

/// A topic's partitions can be at different schemas at one time.
const KEPT_PLANS: usize = 8;

pub struct Evaluator {
    pub expression: Expression,
    /// What errors call it, such as "`where`".
    pub name: String,
    plans: Mutex<Vec<Arc<Planned>>>,
}

struct Planned {
    inputs: Vec<Column>,
    schema: SchemaRef,
    physical: Arc<dyn PhysicalExpr>,
    kind: ColumnType,
}

/// An error, with the index of the first row that has it.
pub type AtRow = (usize, Error);

/// The column type that holds a result. None for one that Iceberg lacks.
fn result_kind(result: &DataType) -> Option<ColumnType> {
    match result {
        DataType::Null => Some(ColumnType::Unknown),
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::UInt8 | DataType::UInt16 => {
            Some(ColumnType::Int)
        }
        DataType::Utf8View | DataType::LargeUtf8 => Some(ColumnType::String),
        DataType::BinaryView | DataType::LargeBinary | DataType::FixedSizeBinary(_) => Some(ColumnType::Binary),
        DataType::Time32(_) | DataType::Time64(_) => Some(ColumnType::Time),
        DataType::Timestamp(_, zone) => Some(ColumnType::Timestamp { zoned: zone.is_some(), nanos: false }),
        other => kind_of(other),
    }
}

/// DataFusion's own messages quote values.
fn cause_of(error: &DataFusionError) -> &'static str {
    match error.find_root() {
        DataFusionError::ArrowError(cause, _) => match **cause {
            ArrowError::DivideByZero => "it divides by zero; NULLIF(divisor, 0) gives null instead",
            ArrowError::ArithmeticOverflow(_) => "its result overflows; CAST an operand to a wider type",
            ArrowError::CastError(_) | ArrowError::ParseError(_) => "a cast fails; TRY_CAST gives null instead",
            _ => "a value is out of range, or not valid",
        },
        _ => "a function refuses a value",
    }
}

impl Planned {
    fn evaluate(&self, batch: &RecordBatch, selection: &BooleanArray) -> Result<ArrayRef, DataFusionError> {
        let (target, exact) = (self.kind.arrow_type(), CastOptions { safe: false, ..CastOptions::default() });
        let result = self.physical.evaluate_selection(batch, selection)?.into_array(batch.num_rows())?;
        let stored = cast_with_options(&result, &target, &exact)?;
        let may_round = result.data_type().is_temporal() && *result.data_type() != target;
        if may_round && cast_with_options(&stored, result.data_type(), &exact)? != result {
            return Err(ArrowError::ComputeError("it has digits below a microsecond".into()).into());
        }
        Ok(stored)
    }

    /// Halves the rows until it has found those that fail. `first` is the index of the batch's first row.
    fn evaluate_in_parts(
        &self,
        (batch, selection): (&RecordBatch, &BooleanArray),
        first: usize,
        may_fail: &dyn Fn(usize) -> bool,
        parts: &mut Vec<ArrayRef>,
    ) -> Result<(), (usize, DataFusionError)> {
        let rows = batch.num_rows();
        match self.evaluate(batch, selection) {
            Ok(values) => parts.push(values),
            Err(_) if rows > 1 => {
                for (start, count) in [(0, rows / 2), (rows / 2, rows - rows / 2)] {
                    let half = (&batch.slice(start, count), &selection.slice(start, count));
                    self.evaluate_in_parts(half, first + start, may_fail, parts)?;
                }
            }
            Err(_) if may_fail(first) => parts.push(new_null_array(&self.kind.arrow_type(), rows)),
            Err(error) => return Err((first, error)),
        }
        Ok(())
    }
}

impl Evaluator {
    pub fn new(name: String, expression: &Expression) -> Result<Self> {
        check_functions(expression).map_err(|problem| Error::bad_setting(format!("{name}: {problem}")))?;
        Ok(Self { expression: expression.clone(), name, plans: Mutex::default() })
    }

    /// A column that is not among `columns` is null.
    fn plan_for(&self, columns: &[Column]) -> Result<Arc<Planned>> {
        let input = |name: &String| match columns.iter().find(|column| column.name == *name) {
            Some(own) => Column { type_source: own.type_source, ..Column::new(name, own.kind.clone()) },
            None => Column::inferred(name, ColumnType::Unknown),
        };
        let inputs: Vec<Column> = self.expression.columns.iter().map(input).collect();
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = plans.iter().find(|known| known.inputs == inputs) {
            return Ok(known.clone());
        }
        let invalid = |problem: String| Error::bad_setting(format!("{}: {problem}", self.name));
        let (physical, schema) = plan(&self.expression, &inputs).map_err(invalid)?;
        let result = physical.data_type(&schema).map_err(|error| invalid(error.message().into()))?;
        let kind = result_kind(&result).ok_or_else(|| invalid(format!("Iceberg has no type for {result}; CAST it")))?;
        plans.insert(0, Arc::new(Planned { inputs, schema, physical, kind }));
        plans.truncate(KEPT_PLANS);
        Ok(plans[0].clone())
    }

    /// The result for the selected rows, and null for the others. A row that `may_fail` gets null in place of an error.
    pub fn evaluate(
        &self,
        (columns, arrays): (&[Column], &[ArrayRef]),
        selection: &BooleanArray,
        may_fail: &dyn Fn(usize) -> bool,
    ) -> Result<(Column, ArrayRef), AtRow> {
        let (rows, first) = (selection.len(), selection.values().set_indices().next().unwrap_or(0));
        let at_first = |error: Error| (first, error);
        let planned = self.plan_for(columns).map_err(at_first)?;
        let values = |input: &Column| match columns.iter().position(|column| column.name == input.name) {
            Some(at) if input.kind == ColumnType::Uuid => cast(&arrays[at], &ColumnType::String, Unit::Micros),
            Some(at) if input_type(&input.kind) != DataType::Null => Ok(arrays[at].clone()),
            _ => Ok(Arc::new(NullArray::new(rows)) as ArrayRef),
        };
        let inputs = planned.inputs.iter().map(values).collect::<Result<_>>().map_err(at_first)?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(planned.schema.clone(), inputs, &options);
        let (batch, mut parts) = (batch.map_err(|error| at_first(error.into()))?, Vec::new());
        let failure = |(row, error)| (row, Error::stop(format!("{} fails: {}", self.name, cause_of(&error))));
        planned.evaluate_in_parts((&batch, selection), 0, may_fail, &mut parts).map_err(failure)?;
        let result = arrow::compute::concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        let result = result.map_err(|error| at_first(error.into()))?;
        let has_no_type = |input: &Column| input.kind == ColumnType::Unknown;
        Ok(match planned.inputs.iter().any(|input| input.type_source == TypeSource::Inferred) {
            // Its type would be a guess from a column that has only been null.
            true if result.null_count() == rows && planned.inputs.iter().any(has_no_type) => {
                (Column::inferred("", ColumnType::Unknown), new_null_array(&DataType::Utf8, rows))
            }
            false if planned.kind != ColumnType::Unknown => (Column::new("", planned.kind.clone()), result),
            _ => (Column::inferred("", planned.kind.clone()), result),
        })
    }

    /// For each row, whether it is selected and the expression is true.
    pub fn test(
        &self,
        rows: (&[Column], &[ArrayRef]),
        selection: &BooleanArray,
        may_fail: &dyn Fn(usize) -> bool,
    ) -> Result<BooleanArray, AtRow> {
        let (column, values) = self.evaluate(rows, selection, may_fail)?;
        match values.as_boolean_opt() {
            Some(values) => {
                Ok(selection.iter().zip(values).map(|pair| Some(pair == (Some(true), Some(true)))).collect())
            }
            None if column.kind == ColumnType::Unknown => Ok(vec![false; selection.len()].into()),
            None => {
                Err((0, Error::bad_setting(format!("{} must be true or false, and is a {}", self.name, column.kind))))
            }
        }
    }

    /// Rows with an array for each of `columns`, among which are all that can pass. None unless the expression lists
    /// the values of each of them, as with `=` and `IN`, and at most `limit` rows come of that.
    pub fn listed_rows(&self, columns: &[Column], limit: usize) -> Result<Option<Vec<ArrayRef>>> {
        let guarantees = LiteralGuarantee::analyze(&self.plan_for(columns)?.physical);
        let listed = |column: &Column| {
            let own = guarantees.iter().find(|own| own.guarantee == Guarantee::In && own.column.name == column.name)?;
            cast(&ScalarValue::iter_to_array(own.literals.iter().cloned()).ok()?, &column.kind, Unit::Micros).ok()
        };
        let Some(lists) = columns.iter().map(listed).collect::<Option<Vec<ArrayRef>>>() else { return Ok(None) };
        let rows = lists.iter().fold(1_usize, |rows, list| rows.saturating_mul(list.len()));
        if rows > limit {
            return Ok(None);
        }
        let (mut step, mut arrays) = (1, Vec::new());
        for list in lists {
            let picks: arrow::array::UInt64Array = (0..rows).map(|row| (row / step % list.len()) as u64).collect();
            arrays.push(arrow::compute::take(&list, &picks, None)?);
            step *= list.len();
        }
        Ok(Some(arrays))
    }
}
