//! Has Delta's kernel add a checkpoint and the commits after it up to a version's state.
//!
//! The kernel gets copies of the files in memory. So they are fetched like all others, with the table's credentials,
//! and it sees no stray version that a stalled process has written.

use std::sync::{Arc, LazyLock};

use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use bytes::Bytes;
use delta_kernel::Snapshot;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel_default_engine::DefaultEngineBuilder;
use delta_kernel_default_engine::executor::tokio::TokioBackgroundExecutor;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use serde::Deserialize;

use super::actions::{Add, State, Strings, Vector};
use crate::error::{Error, Result};

/// One thread that does the kernel's I/O. It outlives the runtime, since the kernel panics if a task of its is dropped.
pub static KERNEL_EXECUTOR: LazyLock<Arc<TokioBackgroundExecutor>> =
    LazyLock::new(|| TokioBackgroundExecutor::new().into());

/// A file as the kernel lists it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ScanRow {
    path: String,
    size: u64,
    modification_time: i64,
    stats: Option<String>,
    deletion_vector: Option<Vector>,
    file_constant_values: Constants,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Constants {
    partition_values: Strings,
    tags: Option<Strings>,
}

/// `files` have their names in the log's directory.
pub async fn replay(files: Vec<(String, Bytes)>) -> Result<State> {
    let store = InMemory::new();
    for (name, bytes) in files {
        store.put(&format!("_delta_log/{name}").into(), bytes.into()).await.map_err(Error::stop)?;
    }
    let engine = DefaultEngineBuilder::new(Arc::new(store)).with_task_executor(KERNEL_EXECUTOR.clone()).build();
    let snapshot = Snapshot::builder_for("memory:///").build(&engine)?;
    let table = snapshot.table_configuration();
    let mut state = State {
        protocol: serde_json::from_value(serde_json::to_value(table.protocol())?)?,
        metadata: serde_json::from_value(serde_json::to_value(table.metadata())?)?,
        ..State::default()
    };
    for listed in snapshot.scan_builder().build()?.scan_metadata(&engine)? {
        // A null partition value must stay one.
        let mut lines = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::<u8>::new());
        lines.write(&listed?.scan_files.apply_selection_vector().try_into_record_batch()?)?;
        lines.finish()?;
        for row in serde_json::Deserializer::from_slice(&lines.into_inner()).into_iter() {
            let ScanRow { path, size, modification_time, stats, deletion_vector, file_constant_values } = row?;
            let (Constants { partition_values, tags }, data_change) = (file_constant_values, false);
            let add =
                Add { path, partition_values, size, modification_time, data_change, stats, tags, deletion_vector };
            state.files.insert(add.path.clone(), add);
        }
    }
    Ok(state)
}
