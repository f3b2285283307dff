//! Makes a decimal floating-point where it meets a floating-point number, as standard SQL does. Pure.
//!
//! DataFusion would round the other one to 15 decimal places, and fail on NaN.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, Result};
use datafusion_expr::{Expr, ExprSchemable, cast};

/// The functions whose arguments are brought to one type.
const CHOOSING: [&str; 5] = ["coalesce", "greatest", "least", "nullif", "nvl"];

/// It changes only the expression's own operands.
pub fn with_floats_first(expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let has_one_type = match &expression {
        Expr::BinaryExpr(_) | Expr::Between(_) | Expr::InList(_) | Expr::Case(_) => true,
        Expr::ScalarFunction(call) => CHOOSING.contains(&call.name()),
        _ => false,
    };
    let (mut types, mut has_decimal_column) = (Vec::new(), false);
    if has_one_type {
        expression.apply_children(|operand| {
            let kind = operand.get_type(schema).unwrap_or(DataType::Null);
            has_decimal_column |= kind.is_decimal() && !matches!(operand, Expr::Literal(..));
            types.push(kind);
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    if !types.iter().any(DataType::is_floating) {
        return Ok(Transformed::no(expression));
    }
    // Beside a float, 0.1 is the float nearest to it.
    let wanted =
        if has_decimal_column || types.contains(&DataType::Float64) { DataType::Float64 } else { DataType::Float32 };
    let mut types = types.into_iter();
    expression.map_children(|operand| match types.next().is_some_and(|own| own.is_decimal()) {
        true => Ok(Transformed::yes(cast(operand, wanted.clone()))),
        false => Ok(Transformed::no(operand)),
    })
}
