//! The rows of a Delta table's version, a split for each file.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::stats::Precision;

use super::filters;
use crate::change::Column;
use crate::error::Result;
use crate::formats::delta::{DataFile, DeltaTable, Layout};
use crate::sql::relation::{Output, Relation, Request, ScanPlan, Split};
use crate::sql::row_groups;
use crate::table::Selection;

pub struct Rows {
    table: DeltaTable,
    layout: Layout,
}

impl Rows {
    pub fn new(table: DeltaTable) -> Result<Self> {
        Ok(Self { layout: Layout::of(&table.snapshot)?, table })
    }

    async fn read(&self, file: &DataFile, request: &Request, output: &Output) -> Result<()> {
        let (layout, mut columns) = (&self.layout, request.pick(&self.layout.columns));
        // Rows can be counted only by a column.
        columns.extend(layout.columns.first().filter(|_| request.columns.is_empty()).cloned());
        let (footer, deleted) = futures::try_join!(self.table.footer(layout, file), self.table.deleted_rows(file))?;
        let skipped = deleted | row_groups::skipped(&footer, &request.pruner, &layout.columns, 0, 1);
        let mut reader = footer
            .read(&columns, Selection::Except(&skipped), |_, own| layout.constant(own, &file.partition_values))?;
        while let Some(arrays) = reader.next().await? {
            output.send_requested(arrays).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Relation for Rows {
    fn columns(&self) -> Vec<Column> {
        self.layout.columns.clone()
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let DeltaTable { location, snapshot, .. } = &self.table;
        let files = self.table.files(filters::all_of(&request.filters, &snapshot.schema()).map(Arc::new)).await?;
        let description = format!("{location}, version={}, files={}", snapshot.version(), files.len());
        let (rows, request) = (files.iter().map(|file| file.rows).sum::<Option<u64>>(), Arc::new(request));
        let read = |(own, request, file): (Arc<Self>, Arc<Request>, DataFile), output| async move {
            own.read(&file, &request, &output).await
        };
        let split = |file: DataFile| Split::new(file.bytes, (self.clone(), request.clone(), file), read);
        let rows = rows.map_or(Precision::Absent, |rows| Precision::Inexact(rows as usize));
        Ok(ScanPlan { description, rows, splits: files.into_iter().map(split).collect() })
    }
}
