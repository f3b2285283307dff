//! What one snapshot adds and removes, and the state that it records.

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::spec::{DataFile, Schema};

use super::manifests::{Entry, PartitionKey};
use super::state::State;

#[derive(Clone)]
pub struct NewFile {
    pub file: DataFile,
    pub spec_id: i32,
    pub started_ms: i64,
    /// The table's when the file was begun.
    pub generation: u32,
    /// The data sequence number, where it is not the commit's own.
    pub sequence: Option<i64>,
}

impl NewFile {
    /// For deletes that are committed together with the file.
    pub fn as_entry(&self) -> Entry {
        Entry {
            file: self.file.clone(),
            partition_key: PartitionKey::new(self.spec_id, self.file.partition()),
            sequence: 0,
            file_sequence: 0,
            snapshot_id: 0,
            first_row_id: None,
        }
    }
}

/// What one snapshot changes. It holds files and no rows, so its size does not depend on memory.
#[derive(Clone, Default)]
pub struct Edit {
    pub added: Vec<NewFile>,
    pub removed: Vec<Arc<Entry>>,
    pub state: State,
    /// The table has the same rows afterwards, so readers of changes can skip the snapshot.
    pub keeps_rows: bool,
    /// All manifests are written again, since their entries of deleted files still have those files' partition values.
    pub rewrites_manifests: bool,
    /// A schema that takes effect with the snapshot.
    pub schema: Option<Schema>,
    /// Table properties that take effect with it.
    pub properties: HashMap<String, String>,
    /// Further entries of its summary.
    pub summary: HashMap<String, String>,
}
