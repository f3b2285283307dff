//! Plans a statement and runs it within the memory limit.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::catalog::{MemoryCatalogProvider, MemorySchemaProvider};
use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::DataFusionError;
use datafusion::execution::context::SQLOptions;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast::{self, Expr, Value};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::failure::of_query;
use super::functions::{self, Arguments};
use super::listing::Listing;
use super::locate::Locator;
use super::memory::Shares;
use super::parse::Statement;
use super::provider::Provider;
use super::references::take_calls;
use super::relation::Relation;
use super::{numbers, refusals};
use crate::change::{Column, ColumnType, render};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::formats::types::{columns_of, converted, schema_of};

/// Each partition of a query reads files of its own, and sorts by itself.
const BYTES_PER_PARTITION: usize = 128 << 20;
const LIMIT_BYTES_PER_BATCH_ROW: usize = 64 << 10;

type Batches = BoxStream<'static, Result<RecordBatch, DataFusionError>>;

pub struct Session {
    config: Arc<Config>,
    runtime: Arc<RuntimeEnv>,
}

/// A statement's rows, as they come.
pub struct Answer {
    pub columns: Vec<Column>,
    batches: Batches,
}

impl Answer {
    fn of_listing(Listing(batch): Listing) -> Self {
        Self { columns: columns_of(batch.schema().fields()), batches: futures::stream::iter([Ok(batch)]).boxed() }
    }

    pub fn schema(&self) -> arrow::datatypes::SchemaRef {
        schema_of(&self.columns)
    }

    pub async fn next(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        let batch = self.batches.try_next().await.map_err(of_query)?;
        batch.map(|batch| converted(batch.columns(), &self.columns)).transpose()
    }
}

fn register(
    context: &SessionContext,
    name: TableReference,
    relation: Arc<dyn Relation>,
) -> Result<(), DataFusionError> {
    let defaults = context.copied_config().options().catalog.clone();
    let name = name.resolve(&defaults.default_catalog, &defaults.default_schema);
    let catalog = context.catalog(&name.catalog).unwrap_or_else(|| Arc::new(MemoryCatalogProvider::new()));
    let schema = catalog.schema(&name.schema).unwrap_or_else(|| Arc::new(MemorySchemaProvider::new()));
    if !schema.table_exist(&name.table) {
        schema.register_table(name.table.to_string(), Arc::new(Provider::new(relation)))?;
    }
    catalog.register_schema(&name.schema, schema)?;
    context.register_catalog(&*name.catalog, catalog);
    Ok(())
}

fn read_only() -> SQLOptions {
    SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false)
}

/// An argument's value as text.
async fn constant(context: &SessionContext, expression: Expr) -> Result<String> {
    if let Expr::Value(own) = &expression
        && let Value::Number(text, _) | Value::SingleQuotedString(text) = &own.value
    {
        return Ok(text.clone());
    }
    let query = context.sql_with_options(&format!("SELECT {expression}"), read_only()).await.map_err(of_query)?;
    let (columns, batches) = (columns_of(query.schema().fields()), query.collect().await.map_err(of_query)?);
    let arrays =
        batches.iter().find(|own| own.num_rows() > 0).map(|own| converted(own.columns(), &columns)).transpose()?;
    let text = arrays.and_then(|arrays| render::text(arrays.first()?, &columns[0].kind, 0));
    text.ok_or_else(|| Error::bad_setting(format!("the argument {expression} is null")))
}

/// Whether it has a hash join, and none for `NOT IN`, whose rule for nulls a merge join lacks.
fn may_use_merge_joins(plan: &Arc<dyn ExecutionPlan>) -> Result<bool, DataFusionError> {
    let has = |test: fn(&HashJoinExec) -> bool| plan.exists(|own| Ok(own.downcast_ref().is_some_and(test)));
    Ok(has(|_| true)? && !has(|join| join.null_aware)?)
}

impl Session {
    pub fn new(config: Arc<Config>) -> Result<Self> {
        let pool = Arc::new(Shares::new(config.memory_limit));
        Ok(Self { runtime: RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc().map_err(of_query)?, config })
    }

    fn context(&self) -> Result<SessionContext> {
        let (cores, limit) = (std::thread::available_parallelism().map_or(1, usize::from), self.config.memory_limit);
        // With one partition DataFusion plans no merge join.
        let partitions = cores.min(limit / BYTES_PER_PARTITION).max(2);
        let mut settings = SessionConfig::new().with_target_partitions(partitions);
        let options = settings.options_mut();
        // Merges have a share of their own, and need room for a few batches of each spill file.
        options.execution.sort_spill_reservation_bytes = 0;
        options.execution.batch_size = (limit / partitions / LIMIT_BYTES_PER_BATCH_ROW).clamp(256, 8192);
        options.execution.time_zone = Some("+00:00".into());
        // A view keeps its whole page in memory, so sorts could not spill in small steps.
        options.sql_parser.map_string_types_to_utf8view = false;
        // A decimal column must compare exactly with a number such as 8.7.
        options.sql_parser.parse_float_as_decimal = true;
        let mut context = SessionContext::new_with_config_rt(settings, self.runtime.clone());
        numbers::add_rules(&mut context).map_err(of_query)?;
        Ok(context)
    }

    async fn plan(&self, context: &SessionContext, mut statement: ast::Statement) -> Result<LogicalPlan> {
        let (locator, calls) = (Locator::new(&self.config), take_calls(&mut statement)?);
        let statement = parser::Statement::Statement(Box::new(statement));
        for reference in context.state().resolve_table_references(&statement).map_err(of_query)? {
            let name = reference.to_vec().join(".");
            let relation = match calls.iter().find(|call| call.placeholder == name) {
                Some(call) => {
                    let mut arguments = Arguments::default();
                    for (name, value) in call.arguments.clone() {
                        let value = constant(context, value).await?;
                        match name {
                            Some(name) => arguments.named.push((name, value)),
                            None => arguments.unnamed.push(value),
                        }
                    }
                    functions::called(&locator, &call.name, arguments).await?
                }
                None if context.table_function(&name).is_ok() || name == "unnest" => continue,
                None => functions::named(&locator, &name, AsOf::Head).await?,
            };
            register(context, reference, relation).map_err(of_query)?;
        }
        let state = context.state();
        let plan = state.statement_to_plan(statement).await.map_err(of_query)?;
        read_only().verify_plan(&plan).map_err(|_| Error::bad_setting("`frazil sql` is read-only"))?;
        let typed = state.analyzer().execute_and_check(plan.clone(), state.config_options(), |_, _| ());
        typed.and_then(|typed| refusals::check(&plan, &typed)).map_err(of_query)?;
        Ok(plan)
    }

    /// A hash join cannot spill. If one runs out of memory before the first row, the query starts over with merge joins.
    async fn execute(context: &SessionContext, plan: &LogicalPlan) -> Result<Batches, DataFusionError> {
        let mut state = context.state();
        let physical = state.create_physical_plan(plan).await?;
        let may_start_over = may_use_merge_joins(&physical)?;
        let mut batches = execute_stream(physical, state.task_ctx())?;
        match batches.try_next().await {
            Err(error) if may_start_over && matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
                drop(batches);
                state.config_mut().options_mut().optimizer.prefer_hash_join = false;
                // The first try's tasks end in their own time, and hold its memory until then.
                let state = datafusion::execution::SessionStateBuilder::new_from_existing(state).build();
                while state.runtime_env().memory_pool.reserved() > 0 {
                    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                }
                Ok(execute_stream(state.create_physical_plan(plan).await?, state.task_ctx())?.boxed())
            }
            first => Ok(futures::stream::iter(first?.map(Ok)).chain(batches).boxed()),
        }
    }

    pub async fn run(&self, statement: Statement) -> Result<Answer> {
        let (context, text) = (self.context()?, ColumnType::String);
        match statement {
            Statement::ShowTables => {
                let mut names = Locator::new(&self.config).catalog().await?.list().await?;
                names.sort();
                let rows: Vec<_> =
                    names.iter().map(|own| json!({"namespace": own.namespace, "table_name": own.table})).collect();
                Listing::new(&[("namespace", text.clone()), ("table_name", text)], &rows).map(Answer::of_listing)
            }
            Statement::Describe(query) => {
                let columns = columns_of(self.plan(&context, query).await?.schema().fields());
                let row = |own: &Column| json!({"column_name": own.name, "data_type": own.kind.to_string()});
                let rows: Vec<_> = columns.iter().map(row).collect();
                Listing::new(&[("column_name", text.clone()), ("data_type", text)], &rows).map(Answer::of_listing)
            }
            Statement::Query(query) => {
                let plan = self.plan(&context, query).await?;
                let mut batches = Self::execute(&context, &plan).await.map_err(of_query)?.peekable();
                // The optimizer may change a type, so the columns are those of the rows where there are any.
                let schema = match std::pin::Pin::new(&mut batches).peek().await {
                    Some(Ok(first)) => first.schema(),
                    _ => plan.schema().inner().clone(),
                };
                Ok(Answer { columns: columns_of(schema.fields()), batches: batches.boxed() })
            }
        }
    }
}
