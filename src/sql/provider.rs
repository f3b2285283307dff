//! Shows a relation to DataFusion as a table.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Cast, Expr, TableProviderFilterPushDown, TableType, TryCast};
use datafusion::physical_plan::ExecutionPlan;

use super::prune::Pruner;
use super::relation::{Relation, Request, Shape};
use super::scan::Scan;
use super::simple_filter::is_simple;
use crate::formats::types::schema_of;

pub struct Provider {
    relation: Arc<dyn Relation>,
    schema: SchemaRef,
}

/// DataFusion prunes by casting the bounds. That is wrong where a cast changes the order, as to a time of day.
fn keeps_order(filter: &Expr) -> bool {
    let is_safe =
        |to: &DataType| to.is_numeric() || to.is_string() || matches!(to, DataType::Date32 | DataType::Timestamp(..));
    let reorders = |own: &Expr| match own {
        Expr::Cast(Cast { field, .. }) | Expr::TryCast(TryCast { field, .. }) => Ok(!is_safe(field.data_type())),
        _ => Ok(false),
    };
    filter.exists(reorders).is_ok_and(|found| !found)
}

impl Provider {
    pub fn new(relation: Arc<dyn Relation>) -> Self {
        Self { schema: schema_of(&relation.columns()), relation }
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Provider")
    }
}

#[async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Inexact};
        Ok(filters.iter().map(|own| if is_simple(own) { Exact } else { Inexact }).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let (whole, wanted) = (DFSchema::try_from(self.schema.clone())?, self.schema.project(&columns)?);
        let simple = || filters.iter().filter(|own| is_simple(own));
        for column in simple().flat_map(Expr::column_refs) {
            let at = self.schema.index_of(&column.name)?;
            columns.extend((!columns.contains(&at)).then_some(at));
        }
        let read = DFSchema::try_from(self.schema.project(&columns)?)?;
        let simple = simple().map(|own| session.create_physical_expr(own.clone(), &read)).collect::<Result<_>>()?;
        let shape = Shape { read: read.inner().clone(), filters: simple, wanted: wanted.into() };
        // A filter that has no form of its own here, such as one with a subquery, just prunes nothing.
        let condition = conjunction(filters.iter().filter(|own| keeps_order(own)).cloned())
            .and_then(|own| session.create_physical_expr(own, &whole).ok());
        let pruner = Arc::new(Pruner::new(condition, &self.schema));
        let plan = self.relation.clone().plan(Request { columns, filters: filters.to_vec(), pruner }).await?;
        Ok(Arc::new(Scan::new(plan, shape, session.config().target_partitions())))
    }
}
