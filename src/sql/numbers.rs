//! Puts Frazil's rules for numbers and times before and after DataFusion's choice of types.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Between, BinaryExpr, Cast, Expr, ExprSchemable, cast};
use datafusion::optimizer::analyzer::function_rewrite::ApplyFunctionRewrites;
use datafusion::prelude::SessionContext;

use super::decimals::with_fast_arithmetic;
use crate::transform::with_standard_floats;

#[derive(Debug)]
struct Rule(fn(Expr, &DFSchema) -> Result<Transformed<Expr>>);

impl FunctionRewrite for Rule {
    fn name(&self) -> &str {
        "numbers"
    }

    fn rewrite(&self, expression: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        self.0(expression, schema)
    }
}

/// DataFusion reads a time in quotes as nanoseconds, which end in the year 2262. Here it gets its column's type.
fn with_times_in_micros(expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let first = match &expression {
        Expr::BinaryExpr(BinaryExpr { left, op, .. }) if op.supports_propagation() && !op.is_numerical_operators() => {
            left
        }
        Expr::Between(Between { expr, .. }) => expr,
        _ => return Ok(Transformed::no(expression)),
    };
    let Ok(kind @ DataType::Timestamp(TimeUnit::Microsecond, _)) = first.get_type(schema) else {
        return Ok(Transformed::no(expression));
    };
    expression.map_children(|operand| {
        let inner = match &operand {
            Expr::Cast(Cast { expr, field }) if matches!(field.data_type(), DataType::Timestamp(..)) => expr,
            other => other,
        };
        Ok(match inner {
            Expr::Literal(text, _) if text.data_type().is_string() => {
                Transformed::yes(cast(inner.clone(), kind.clone()))
            }
            _ => Transformed::no(operand),
        })
    })
}

pub fn add_rules(context: &mut SessionContext) -> Result<()> {
    // It comes last, since it relies on the operands' final types.
    context.add_analyzer_rule(Arc::new(ApplyFunctionRewrites::new(vec![Arc::new(Rule(with_fast_arithmetic))])));
    context.register_function_rewrite(Arc::new(Rule(with_times_in_micros)))?;
    context.register_function_rewrite(Arc::new(Rule(with_standard_floats)))
}
