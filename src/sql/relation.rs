//! What a query needs of anything that it can select from.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::stats::Precision;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc;

use super::prune::Pruner;
use super::simple_filter;
use crate::change::Column;
use crate::error::{Error, Result};

pub struct Request {
    /// The indexes of the columns that are wanted, which may be none.
    pub columns: Vec<usize>,
    /// Rows that fail one of these may be left out. They are applied afterwards in any case.
    pub filters: Vec<Expr>,
    pub pruner: Arc<Pruner>,
}

impl Request {
    pub fn pick<T: Clone>(&self, all: &[T]) -> Vec<T> {
        self.columns.iter().map(|at| all[*at].clone()).collect()
    }
}

/// What a scan makes of the columns that it has read.
pub struct Shape {
    /// The columns of the request. Those that only `filters` need come last.
    pub read: SchemaRef,
    pub filters: Vec<Arc<dyn PhysicalExpr>>,
    pub wanted: SchemaRef,
}

/// Takes a scan's rows. It fails once the query wants no more, which ends the reading.
#[derive(Clone)]
pub struct Output {
    pub shape: Arc<Shape>,
    pub sender: mpsc::Sender<datafusion::error::Result<RecordBatch>>,
}

fn batch(schema: &SchemaRef, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), arrays, &options)?)
}

impl Output {
    pub async fn send(&self, arrays: Vec<ArrayRef>, rows: usize) -> Result<()> {
        self.send_live(arrays, rows, None).await
    }

    /// Rows can be counted only by a column, so `arrays` may end with one that the request lacks. It is left out.
    pub async fn send_requested(&self, mut arrays: Vec<ArrayRef>) -> Result<()> {
        let rows = arrays.first().map_or(0, |own| own.len());
        arrays.truncate(self.shape.read.fields().len());
        self.send(arrays, rows).await
    }

    /// `live` tells the rows that are not deleted.
    pub async fn send_live(&self, arrays: Vec<ArrayRef>, rows: usize, live: Option<BooleanBuffer>) -> Result<()> {
        let Shape { read, filters, wanted } = &*self.shape;
        let (arrays, rows) = simple_filter::apply(&batch(read, arrays, rows)?, filters, live, wanted.fields().len())?;
        self.sender.send(Ok(batch(wanted, arrays, rows)?)).await.map_err(Error::stop)
    }
}

/// A piece of a scan that can be read beside the others, and more than once.
pub struct Split {
    pub bytes: u64,
    pub read: Box<dyn Fn(Output) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

impl Split {
    /// `read` gets its own copy of `state` each time.
    pub fn new<S, F>(bytes: u64, state: S, read: impl Fn(S, Output) -> F + Send + Sync + 'static) -> Self
    where
        S: Clone + Send + Sync + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self { bytes, read: Box::new(move |output| read(state.clone(), output).boxed()) }
    }
}

pub struct ScanPlan {
    /// For `EXPLAIN`.
    pub description: String,
    pub rows: Precision<usize>,
    pub splits: Vec<Split>,
}

#[async_trait]
pub trait Relation: Send + Sync {
    fn columns(&self) -> Vec<Column>;
    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan>;
}
