//! Gives floating-point numbers the meaning that they have in standard SQL, where DataFusion's differs. Pure.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast, lit};

/// The functions whose arguments are brought to one type.
const CHOOSING: [&str; 6] = ["coalesce", "greatest", "least", "make_array", "nullif", "nvl"];

fn operands(expression: &Expr) -> Result<Vec<&Expr>> {
    let mut all = Vec::new();
    expression.apply_children(|operand| {
        all.push(operand);
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(all)
}

/// Whether two operands, by their places, are brought to one type. A `CASE` has those that it compares, and its results.
fn meet(expression: &Expr, one: usize, other: usize) -> bool {
    match expression {
        Expr::BinaryExpr(_) | Expr::Between(_) | Expr::InList(_) => true,
        Expr::ScalarFunction(call) => CHOOSING.contains(&call.name()),
        Expr::Case(case) => {
            let first = usize::from(case.expr.is_some());
            let is_compared = |at: usize| {
                at < first || ((at - first).is_multiple_of(2) && at - first < 2 * case.when_then_expr.len())
            };
            is_compared(one) == is_compared(other)
        }
        _ => false,
    }
}

/// DataFusion would round a float to 15 decimal places beside a decimal, and a power to its base's places.
fn with_decimals_cast(expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let all = operands(&expression)?;
    let types: Vec<DataType> = all.iter().map(|own| own.get_type(schema).unwrap_or(DataType::Null)).collect();
    let floats: Vec<usize> = (0..types.len()).filter(|at| types[*at].is_floating()).collect();
    let function = if let Expr::ScalarFunction(call) = &expression { call.name() } else { "" };
    let wanted = |at: usize| {
        let DataType::Decimal128(precision, scale) = types[at] else { return None };
        let met = floats.iter().filter(|float| meet(&expression, at, **float)).map(|float| &types[*float]).max();
        match (function, met) {
            ("power" | "log", _) => Some(DataType::Float64),
            // The result may have one more digit.
            ("ceil" | "floor" | "round", _) if at == 0 && precision < 38 => {
                Some(DataType::Decimal128(precision + 1, scale))
            }
            // Beside a float, 0.1 is the float nearest to it.
            (_, Some(float)) if matches!(all[at], Expr::Literal(..)) => Some(float.clone()),
            (_, met) => met.map(|_| DataType::Float64),
        }
    };
    let mut wanted = (0..types.len()).map(wanted).collect::<Vec<_>>().into_iter();
    expression.map_children(|operand| match wanted.next().flatten() {
        Some(kind) => Ok(Transformed::yes(cast(operand, kind))),
        None => Ok(Transformed::no(operand)),
    })
}

/// Arrow orders -0.0 before 0.0.
fn with_one_zero(expression: &Expr, schema: &DFSchema) -> Option<Expr> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = expression else { return None };
    let is_zero = |own: &Expr| match own {
        Expr::Literal(value, _) if value.data_type().is_numeric() => {
            value.cast_to(&DataType::Float64).is_ok_and(|own| own == ScalarValue::from(0.0_f64))
        }
        _ => false,
    };
    let (value, operator) = if is_zero(right) { (left, *op) } else { (right, op.swap().filter(|_| is_zero(left))?) };
    let value = || Expr::clone(value);
    let (least, greatest) = (lit(-0.0_f64), lit(0.0_f64));
    match value().get_type(schema).ok()?.is_floating().then_some(operator)? {
        Operator::Lt => Some(value().lt(least)),
        Operator::GtEq => Some(value().gt_eq(least)),
        Operator::Eq => Some(value().gt_eq(least).and(value().lt_eq(greatest))),
        Operator::NotEq => Some(value().lt(least).or(value().gt(greatest))),
        _ => None,
    }
}

/// It changes only the expression itself and its own operands.
pub fn with_standard_floats(expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    match with_one_zero(&expression, schema) {
        Some(comparison) => Ok(Transformed::yes(comparison)),
        None => with_decimals_cast(expression, schema),
    }
}
