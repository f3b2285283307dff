//! What each group of tables waits for, saved for `frazil status`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

const REPORTS: &str = "groups";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    /// Changes that an END counts.
    Events,
    /// A partition whose changelog is behind Kafka.
    Partition,
    /// The END of changes that have come.
    End,
    /// The last rows of a snapshot.
    Snapshot,
    /// A table whose changes are not decided, or that has stopped.
    Table,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitingFor {
    pub what: Awaited,
    pub message: String,
    /// Whether it has lasted longer than `transactions.timeout`.
    pub overdue: bool,
    pub transaction: Option<String>,
    pub table: Option<String>,
    /// Of the table's changes in that transaction.
    pub expected: Option<u64>,
    pub missing: Option<u64>,
}

impl WaitingFor {
    pub fn new(what: Awaited, message: String, overdue: bool) -> Self {
        Self { what, message, overdue, transaction: None, table: None, expected: None, missing: None }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct GroupReport {
    /// The group's newest point at that time. Once there is another, the report is out of date.
    pub point: i64,
    pub waiting_for: Option<WaitingFor>,
}

/// By transaction topic. Clones share the same states.
#[derive(Clone)]
pub struct GroupStates {
    state_dir: Option<PathBuf>,
    groups: Arc<Mutex<BTreeMap<String, GroupReport>>>,
}

fn file_name(group: &str) -> String {
    format!("{:016x}.json", xxhash_rust::xxh3::xxh3_64(group.as_bytes()))
}

impl GroupStates {
    pub fn new(state_dir: Option<&Path>) -> Self {
        Self { state_dir: state_dir.map(Path::to_owned), groups: Arc::default() }
    }

    pub fn current(&self) -> MutexGuard<'_, BTreeMap<String, GroupReport>> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The directory is a convenience: a failure to write there stops nothing.
    pub fn set(&self, group: &str, report: GroupReport) {
        let before = self.current().insert(group.to_owned(), report.clone());
        if let Some(state_dir) = self.state_dir.as_ref().filter(|_| before.as_ref() != Some(&report)) {
            let _ = crate::state_dir::subdirectory(state_dir, REPORTS).and_then(|directory| {
                let mut file = tempfile::NamedTempFile::new_in(&directory)?;
                file.write_all(&serde_json::to_vec(&report)?)?;
                Ok(file.persist(directory.join(file_name(group)))?)
            });
        }
    }

    pub fn saved(state_dir: &Path, group: &str) -> Option<GroupReport> {
        serde_json::from_slice(&std::fs::read(state_dir.join(REPORTS).join(file_name(group))).ok()?).ok()
    }
}
