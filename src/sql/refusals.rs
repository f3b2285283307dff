//! Refuses the forms of SQL for which DataFusion gives wrong rows, each with one that it gets right. Pure.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator};

/// How an expression stands in a `WHERE` or `HAVING`. Elsewhere, null and false are different results.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    UnderAnd,
    UnderOr,
    Elsewhere,
}

fn refuse<T>(what: &str) -> Result<T> {
    Err(DataFusionError::NotImplemented(what.to_owned()))
}

fn check_subqueries(expression: &Expr, place: Place) -> Result<()> {
    let inner = match expression {
        Expr::SetComparison(_) => return refuse("ANY or ALL with a subquery; write IN or EXISTS"),
        Expr::InSubquery(InSubquery { negated, subquery, .. })
            if place == Place::Elsewhere
                || (*negated && (place == Place::UnderOr || !subquery.outer_ref_columns.is_empty())) =>
        {
            return refuse(
                "this use of IN or NOT IN with a subquery, which would ignore nulls; write EXISTS or NOT EXISTS",
            );
        }
        Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }) => place,
        Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }) if place != Place::Elsewhere => Place::UnderOr,
        _ => Place::Elsewhere,
    };
    expression.apply_children(|own| check_subqueries(own, inner).map(|()| TreeNodeRecursion::Continue)).map(drop)
}

fn casts_from_floats(plan: &LogicalPlan) -> Result<usize> {
    let mut count = 0;
    plan.apply_with_subqueries(|node| {
        let schema = merge_schema(&node.inputs());
        node.apply_expressions(|whole| {
            whole.apply(|part| {
                if let Expr::Cast(Cast { expr, field }) = part {
                    let is_float = expr.get_type(&schema).is_ok_and(|own| own.is_floating());
                    count += usize::from(is_float && field.data_type().is_decimal());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(count)
}

/// `typed` is the plan once DataFusion has added its casts.
pub fn check(plan: &LogicalPlan, typed: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        let place = if matches!(node, LogicalPlan::Filter(_)) { Place::UnderAnd } else { Place::Elsewhere };
        node.apply_expressions(|own| check_subqueries(own, place).map(|()| TreeNodeRecursion::Continue))
    })?;
    match casts_from_floats(typed)? > casts_from_floats(plan)? {
        true => refuse("a float with a decimal in this place, such as a UNION; cast the decimal to DOUBLE"),
        false => Ok(()),
    }
}
