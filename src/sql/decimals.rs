//! Adds, subtracts and multiplies decimals without a check for each row, where no row can overflow. Pure.
//!
//! Arrow's checked 128-bit multiplication, which its sums use too, takes a fifth of the time of TPC-H's first query.

use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array, new_null_array};
use arrow::compute::binary;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, cast,
};

#[derive(Debug, PartialEq, Eq, Hash)]
struct Arithmetic {
    operator: Operator,
    result: DataType,
    signature: Signature,
}

/// Sums and products of such values fit 128 bits.
fn is_small(values: &Decimal128Array) -> bool {
    values.values().iter().fold(true, |all, value| all & (i128::from(*value as i64) == *value))
}

impl ScalarUDFImpl for Arithmetic {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Plus => "add",
            Operator::Minus => "subtract",
            _ => "multiply",
        }
    }

    /// That of the expression which it replaces, since others refer to it by that.
    fn schema_name(&self, operands: &[Expr]) -> Result<String> {
        let names: Vec<String> = operands.iter().map(|own| own.schema_name().to_string()).collect();
        Ok(names.join(&format!(" {} ", self.operator)))
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = ColumnarValue::values_to_arrays(&call.args)?;
        // The optimizer tries a subquery's expression with an untyped null in an aggregate's place.
        let [Some(left), Some(right)] = [0, 1].map(|at| arrays[at].as_primitive_opt::<Decimal128Type>()) else {
            return match arrays.iter().any(|own| own.data_type().is_null()) {
                true => Ok(ColumnarValue::Array(new_null_array(&self.result, arrays[0].len()))),
                false => internal_err!("{} got no decimals", self.name()),
            };
        };
        let result: Decimal128Array = match (self.operator, is_small(left) && is_small(right)) {
            (Operator::Plus, true) => binary(left, right, i128::wrapping_add)?,
            (Operator::Minus, true) => binary(left, right, i128::wrapping_sub)?,
            (_, true) => binary(left, right, i128::wrapping_mul)?,
            (Operator::Plus, false) => numeric::add(left, right)?.as_primitive().clone(),
            (Operator::Minus, false) => numeric::sub(left, right)?.as_primitive().clone(),
            (_, false) => numeric::mul(left, right)?.as_primitive().clone(),
        };
        Ok(ColumnarValue::Array(Arc::new(result.with_data_type(self.result.clone()))))
    }
}

fn call(expression: &Expr, schema: &DFSchema) -> Option<Expr> {
    use Operator::{Minus, Multiply, Plus};
    let Expr::BinaryExpr(BinaryExpr { left, op: operator @ (Plus | Minus | Multiply), right }) = expression else {
        return None;
    };
    let result @ DataType::Decimal128(_, result_scale) = expression.get_type(schema).ok()? else { return None };
    // The operands of a sum need the result's scale. Only a constant is brought to it, since that is done once.
    let operand = |own: &Expr| match own.get_type(schema).ok()? {
        DataType::Decimal128(_, scale) if *operator == Multiply || scale == result_scale => Some(own.clone()),
        _ if *operator != Multiply && !own.any_column_refs() => Some(cast(own.clone(), result.clone())),
        _ => None,
    };
    let (operands, signature) = (vec![operand(left)?, operand(right)?], Signature::any(2, Volatility::Immutable));
    Some(ScalarUDF::from(Arithmetic { operator: *operator, result, signature }).call(operands))
}

pub fn with_fast_arithmetic(expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    Ok(call(&expression, schema).map_or(Transformed::no(expression), Transformed::yes))
}
