//! Small relations that are made in memory: a table's snapshots, files and partitions, and the answers to `SHOW`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::json::ReaderBuilder;
use async_trait::async_trait;
use datafusion::common::stats::Precision;
use serde::Serialize;
use serde_json::json;

use super::relation::{Output, Relation, Request, ScanPlan, Split};
use crate::change::Column;
use crate::change::ColumnType::{self, Long};
use crate::error::Result;
use crate::formats::types::{columns_of, schema_of};

const TEXT: ColumnType = ColumnType::String;

/// An Iceberg snapshot, or a Delta version.
#[derive(Serialize)]
pub struct Snapshot {
    pub snapshot_id: i64,
    pub parent_id: Option<i64>,
    pub committed_at: String,
    pub operation: Option<String>,
    /// As JSON.
    pub summary: Option<String>,
    pub refs: Vec<String>,
}

#[derive(Serialize)]
pub struct File {
    pub content: &'static str,
    pub file_path: String,
    pub partition: String,
    pub record_count: Option<u64>,
    /// Of a data file's records.
    pub deleted_count: Option<u64>,
    pub file_size_in_bytes: u64,
}

pub struct Listing(pub RecordBatch);

impl Listing {
    pub fn new(columns: &[(&str, ColumnType)], rows: &[impl Serialize]) -> Result<Self> {
        let schema =
            schema_of(&columns.iter().map(|(name, kind)| Column::new(*name, kind.clone())).collect::<Vec<_>>());
        let mut decoder = ReaderBuilder::new(schema.clone()).build_decoder()?;
        decoder.serialize(rows)?;
        Ok(Self(decoder.flush()?.unwrap_or(RecordBatch::new_empty(schema))))
    }

    pub fn of_snapshots(snapshots: &[Snapshot]) -> Result<Self> {
        let columns = [
            ("snapshot_id", Long),
            ("parent_id", Long),
            ("committed_at", ColumnType::TIMESTAMPTZ),
            ("operation", TEXT),
            ("summary", TEXT),
            ("refs", ColumnType::List(Box::new(TEXT))),
        ];
        Self::new(&columns, snapshots)
    }

    pub fn of_files(files: &[File]) -> Result<Self> {
        let columns = [
            ("content", TEXT),
            ("file_path", TEXT),
            ("partition", TEXT),
            ("record_count", Long),
            ("deleted_count", Long),
            ("file_size_in_bytes", Long),
        ];
        Self::new(&columns, files)
    }

    pub fn of_partitions(files: &[File]) -> Result<Self> {
        let mut partitions = BTreeMap::<&str, Vec<&File>>::new();
        for file in files.iter().filter(|file| file.content == "data") {
            partitions.entry(&file.partition).or_default().push(file);
        }
        let row = |(partition, files): (&str, Vec<&File>)| {
            let live = |file: &&File| file.record_count?.checked_sub(file.deleted_count?);
            let bytes: u64 = files.iter().map(|file| file.file_size_in_bytes).sum();
            let rows: Option<u64> = files.iter().map(live).sum();
            json!({"partition": partition, "record_count": rows, "file_count": files.len(), "size_in_bytes": bytes})
        };
        let columns = [("partition", TEXT), ("record_count", Long), ("file_count", Long), ("size_in_bytes", Long)];
        Self::new(&columns, &partitions.into_iter().map(row).collect::<Vec<_>>())
    }
}

#[async_trait]
impl Relation for Listing {
    fn columns(&self) -> Vec<Column> {
        columns_of(self.0.schema().fields())
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let (arrays, rows) = (request.pick(self.0.columns()), self.0.num_rows());
        let split = Split::new(0, arrays, move |arrays, output: Output| async move { output.send(arrays, rows).await });
        Ok(ScanPlan { description: "metadata".into(), rows: Precision::Exact(rows), splits: vec![split] })
    }
}
