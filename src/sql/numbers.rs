//! Puts Frazil's two rules for numbers before and after DataFusion's choice of types.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::optimizer::analyzer::function_rewrite::ApplyFunctionRewrites;
use datafusion::prelude::SessionContext;

use super::decimals::with_fast_arithmetic;
use crate::transform::with_floats_first;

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

pub fn add_rules(context: &mut SessionContext) -> Result<()> {
    // It comes last, since it relies on the operands' final types.
    context.add_analyzer_rule(Arc::new(ApplyFunctionRewrites::new(vec![Arc::new(Rule(with_fast_arithmetic))])));
    context.register_function_rewrite(Arc::new(Rule(with_floats_first)))
}
