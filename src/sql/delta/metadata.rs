//! A Delta table's versions and files.

use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use super::commit::{self, Commit};
use crate::change::time::format_millis;
use crate::change::{Column, render};
use crate::error::Result;
use crate::formats::delta::{DeltaTable, Layout};
use crate::sql::listing::{File, Snapshot};
use crate::storage::Listed;

const CONCURRENT_READS: usize = 16;

async fn describe(table: &DeltaTable, (version, file): (u64, Listed)) -> Result<Snapshot> {
    let Commit { info, at_ms, .. } = commit::read(table, &file).await?;
    Ok(Snapshot {
        snapshot_id: version.cast_signed(),
        parent_id: version.checked_sub(1).map(u64::cast_signed),
        committed_at: format_millis(at_ms),
        operation: info["operation"].as_str().map(String::from),
        summary: info.get("operationMetrics").map(Value::to_string),
        refs: Vec::new(),
    })
}

pub async fn snapshots(table: &DeltaTable) -> Result<Vec<Snapshot>> {
    let reads: Vec<_> = commit::list(table).await?.into_iter().map(|commit| describe(table, commit)).collect();
    futures::stream::iter(reads).buffered(CONCURRENT_READS).try_collect().await
}

pub async fn files(table: &DeltaTable) -> Result<Vec<File>> {
    let (layout, mut files) = (Layout::of(&table.snapshot)?, Vec::new());
    for file in table.files(None).await? {
        let text = |own: &Column| {
            let value = render::text(&layout.constant(own, &file.partition_values)?, &own.kind, 0);
            Ok(format!("{}={}", own.name, value.as_deref().unwrap_or("null")))
        };
        let partition = layout.partition_columns().map(text).collect::<Result<Vec<_>>>()?.join("/");
        let deleted_count = Some(table.deleted_rows(&file).await?.len());
        let (file_path, record_count, file_size_in_bytes) = (file.uri, file.rows, file.bytes);
        files.push(File { content: "data", file_path, partition, record_count, deleted_count, file_size_in_bytes });
    }
    Ok(files)
}
