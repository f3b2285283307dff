//! Has DataFusion plan an expression for columns of given types.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, DataFusionError, ScalarValue, TableReference};
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_expr::planner::{ContextProvider, ExprPlanner};
use datafusion_expr::simplify::SimplifyContext;
use datafusion_expr::{
    AggregateUDF, Expr, ExprSchemable, HigherOrderUDF, Operator, ScalarUDF, TableSource, Volatility, WindowUDF,
};
use datafusion_functions::core::planner::CoreFunctionPlanner;
use datafusion_functions::datetime::planner::DatetimeFunctionPlanner;
use datafusion_functions::unicode::planner::UnicodeFunctionPlanner;
use datafusion_optimizer::simplify_expressions::ExprSimplifier;
use datafusion_physical_expr::expressions::{BinaryExpr, NegativeExpr, lit};
use datafusion_physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion_sql::planner::{ParserOptions, PlannerContext, SqlToRel};

use super::floats::with_standard_floats;
use crate::change::{Column, ColumnType, TypeSource};
use crate::config::{Expression, nearest};

struct Functions {
    by_name: BTreeMap<String, Arc<ScalarUDF>>,
    planners: Vec<Arc<dyn ExprPlanner>>,
    options: ConfigOptions,
}

static FUNCTIONS: LazyLock<Functions> = LazyLock::new(|| {
    let mut by_name = BTreeMap::new();
    for function in datafusion_functions::all_default_functions() {
        for name in function.aliases().iter().map(String::as_str).chain([function.name()]) {
            by_name.insert(name.to_owned(), function.clone());
        }
    }
    // Its result changes with DataFusion's release.
    by_name.remove("version");
    let planners: Vec<Arc<dyn ExprPlanner>> = vec![
        Arc::new(CoreFunctionPlanner::default()),
        Arc::new(DatetimeFunctionPlanner),
        Arc::new(UnicodeFunctionPlanner),
    ];
    Functions { by_name, planners, options: ConfigOptions::default() }
});

impl ContextProvider for Functions {
    fn get_table_source(&self, _: TableReference) -> Result<Arc<dyn TableSource>, DataFusionError> {
        Err(DataFusionError::Plan("it may read only its own row".into()))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.by_name.get(&name.to_lowercase()).cloned()
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, _: &str) -> Option<Arc<AggregateUDF>> {
        None
    }

    fn get_window_meta(&self, _: &str) -> Option<Arc<WindowUDF>> {
        None
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &self.options
    }

    fn udf_names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Refuses a function that is unknown, or whose result depends on more than its arguments.
pub fn check_functions(expression: &Expression) -> Result<(), String> {
    for name in &expression.functions {
        match FUNCTIONS.by_name.get(name).map(|function| function.signature().volatility) {
            Some(Volatility::Immutable) => {}
            Some(_) => return Err(format!("{name}() is not deterministic, so a replay would give other rows")),
            None => {
                let hint = nearest(name, FUNCTIONS.by_name.keys().map(String::as_str));
                let hint = hint.map(|near| format!("; did you mean {near}()?")).unwrap_or_default();
                return Err(format!("there is no function {name}(){hint}"));
            }
        }
    }
    Ok(())
}

/// The type in which an expression sees a column.
pub fn input_type(kind: &ColumnType) -> DataType {
    match kind {
        ColumnType::Unknown => DataType::Null,
        ColumnType::Uuid => DataType::Utf8,
        kind => kind.arrow_type(),
    }
}

/// A column without a schema holds whole numbers only until its first fraction, and `/` would then round no more.
fn check_divisions(expression: &Expr, schema: &DFSchema, inputs: &[Column]) -> Result<(), DataFusionError> {
    let is_guessed = |name: &str| {
        inputs
            .iter()
            .any(|own| own.name == name && own.type_source == TypeSource::Inferred && own.kind != ColumnType::Unknown)
    };
    let refuse_guessed = |part: &Expr| match part {
        Expr::Cast(_) | Expr::TryCast(_) => Ok(TreeNodeRecursion::Jump),
        Expr::Column(column) if is_guessed(&column.name) => Err(DataFusionError::Plan(format!(
            "it divides whole numbers, and the type of {0:?} is only inferred; write CAST({0} AS DOUBLE) or CAST({0} AS BIGINT), \
             or give it a type in `column_types`",
            column.name
        ))),
        _ => Ok(TreeNodeRecursion::Continue),
    };
    let check = |part: &Expr| match part {
        Expr::BinaryExpr(binary) if binary.op == Operator::Divide && part.get_type(schema)?.is_integer() => {
            part.apply(refuse_guessed).map(|_| TreeNodeRecursion::Continue)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    };
    expression.apply(check).map(drop)
}

/// DataFusion's arithmetic wraps around unless it is told otherwise.
fn failing_on_overflow(
    expression: Arc<dyn PhysicalExpr>,
    schema: &Schema,
) -> Result<Arc<dyn PhysicalExpr>, DataFusionError> {
    let checked = |part: Arc<dyn PhysicalExpr>| {
        let binary = if let Some(binary) = part.downcast_ref::<BinaryExpr>() {
            BinaryExpr::new(binary.left().clone(), *binary.op(), binary.right().clone())
        } else if let Some(negative) = part.downcast_ref::<NegativeExpr>()
            && let kind = part.data_type(schema)?
            && kind.is_integer()
        {
            BinaryExpr::new(lit(ScalarValue::new_zero(&kind)?), Operator::Minus, negative.arg().clone())
        } else {
            return Ok(Transformed::no(part));
        };
        Ok(Transformed::yes(Arc::new(binary.with_fail_on_overflow(true)) as _))
    };
    expression.transform_up(checked).map(|transformed| transformed.data)
}

/// `inputs` are the columns that it reads.
pub fn plan(expression: &Expression, inputs: &[Column]) -> Result<(Arc<dyn PhysicalExpr>, SchemaRef), String> {
    let fields = inputs.iter().map(|column| Field::new(&column.name, input_type(&column.kind), true));
    let fields = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    // Beside a decimal column, a literal such as 1.1 is exact too.
    let has_decimals = inputs.iter().any(|own| own.kind.contains(&|kind| matches!(kind, ColumnType::Decimal { .. })));
    let options = ParserOptions::new()
        .with_enable_ident_normalization(false)
        .with_map_string_types_to_utf8view(false)
        .with_parse_float_as_decimal(has_decimals);
    let planned = || {
        let schema = Arc::new(DFSchema::try_from(fields.clone())?);
        let planner = SqlToRel::new_with_options(&*FUNCTIONS, options);
        let logical = planner.sql_to_expr(expression.tree.clone(), &schema, &mut PlannerContext::new())?;
        let logical = logical.transform_up(|part| with_standard_floats(part, &schema))?.data;
        check_divisions(&logical, &schema, inputs)?;
        // Some functions, such as `coalesce`, exist only as what the simplifier turns them into.
        let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(schema.clone()).build());
        let logical = simplifier.simplify(simplifier.coerce(logical, &schema)?)?;
        failing_on_overflow(create_physical_expr(&logical, &schema, &ExecutionProps::new())?, &fields)
    };
    let describe = |error: DataFusionError| {
        let types: Vec<String> = inputs.iter().map(|column| format!("{} is {}", column.name, column.kind)).collect();
        let types = if types.is_empty() { String::new() } else { format!(" ({})", types.join(", ")) };
        format!("{}{types}", error.find_root().message().lines().next().unwrap_or_default())
    };
    planned().map(|physical| (physical, fields.clone())).map_err(describe)
}
