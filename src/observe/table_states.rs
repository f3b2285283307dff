//! The state of each table in this process: logged when it changes, and saved for `frazil status`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::group_states::GroupStates;
use super::log::safe_line;
use super::metrics;
use crate::change::Cause;
use crate::change::time::format_millis;
use crate::clock;
use crate::config::TableName;
use crate::error::{Error, Result};

/// A cause that lasts is logged again this often.
const REPEAT_MS: i64 = 60_000;
const REPORTS: &str = "tables";

/// The parts of a table's work, which fail and recover apart from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Consume,
    Ingest,
    Materialize,
    Group,
    Maintain,
    Publish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Running,
    /// Retrying.
    Stuck,
    /// Until a restart or a reload, or, for a main table that waits, until that is decided.
    Stopped,
    /// On request, until it is resumed.
    Paused,
}

/// The changes that a table has rightly not stored, since it last started in this process.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Dropped {
    /// Those whose rows its `where` has left out.
    pub filtered: u64,
    /// Those that the connector had sent before. Only a table without a key and a history table look for them.
    pub replayed: u64,
}

/// The last error that a table has had in this process, whether or not it has recovered.
#[derive(Clone, Debug, Serialize)]
pub struct LatestError {
    time: String,
    state: Health,
    cause: Option<Cause>,
    message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub table: String,
    pub state: Health,
    pub error: Option<String>,
    /// Why its main table waits, if it does.
    #[serde(default)]
    pub cause: Option<Cause>,
    pub written_ms: i64,
    /// How often each counted warning has come up in this run.
    #[serde(skip)]
    pub warnings: BTreeMap<String, u64>,
    #[serde(skip)]
    pub dropped: Dropped,
    #[serde(skip)]
    pub latest_error: Option<LatestError>,
    /// Whether its topics are Debezium's own, such as heartbeats, so that it will never be created.
    #[serde(skip)]
    pub is_control: bool,
}

#[derive(Default)]
struct TableState {
    stuck: BTreeMap<Activity, (String, i64)>,
    stopped: Option<Error>,
    waiting: Option<(Cause, String)>,
    has_failed: bool,
    is_paused: bool,
    is_control: bool,
    warnings: BTreeMap<String, (u64, i64)>,
    dropped: Dropped,
}

impl TableState {
    fn why_stopped(&self) -> Option<Error> {
        self.stopped.clone().or_else(|| self.waiting.as_ref().map(|(_, message)| Error::stop(message)))
    }

    fn report(&self, table: &TableName) -> Report {
        let cause = self.waiting.as_ref().filter(|_| self.stopped.is_none()).map(|(cause, _)| *cause);
        let (state, error) = match (&self.why_stopped(), self.stuck.values().next()) {
            (Some(cause), _) => (Health::Stopped, Some(cause.to_string())),
            (None, Some((cause, _))) => (Health::Stuck, Some(cause.clone())),
            (None, None) if self.is_paused => (Health::Paused, None),
            (None, None) => (Health::Running, None),
        };
        Report {
            table: table.to_string(),
            state,
            error: error.as_deref().map(safe_line),
            cause,
            written_ms: clock::now_ms(),
            warnings: self.warnings.iter().map(|(warning, (total, _))| (safe_line(warning), *total)).collect(),
            dropped: self.dropped,
            latest_error: None,
            is_control: self.is_control,
        }
    }
}

fn fields_of(cause: &Error) -> (Option<&str>, Option<i32>) {
    cause.partition.as_deref().map(|(topic, partition)| (topic.as_str(), *partition)).unzip()
}

fn read_report(path: &Path) -> Option<Report> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// Clones share the same states.
#[derive(Clone)]
pub struct TableStates {
    state_dir: Option<PathBuf>,
    tables: Arc<Mutex<BTreeMap<TableName, TableState>>>,
    /// Apart from `tables`, since a stopped table recovers by starting afresh.
    latest_errors: Arc<Mutex<BTreeMap<TableName, LatestError>>>,
    pub groups: GroupStates,
}

impl TableStates {
    pub fn new(state_dir: Option<&Path>) -> Self {
        Self {
            state_dir: state_dir.map(Path::to_owned),
            tables: Arc::default(),
            latest_errors: Arc::default(),
            groups: GroupStates::new(state_dir),
        }
    }

    fn tables(&self) -> MutexGuard<'_, BTreeMap<TableName, TableState>> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn latest_errors(&self) -> MutexGuard<'_, BTreeMap<TableName, LatestError>> {
        self.latest_errors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, table: &TableName, change: impl FnOnce(&mut TableState) -> bool) {
        let mut tables = self.tables();
        let is_new = !tables.contains_key(table);
        if is_new {
            metrics::begin(table);
        }
        let entry = tables.entry(table.clone()).or_default();
        if change(entry) || is_new {
            self.save(table, entry);
            if let Report { error: Some(message), state, cause, written_ms, .. } = entry.report(table) {
                let latest = LatestError { time: format_millis(written_ms), state, cause, message };
                self.latest_errors().insert(table.clone(), latest);
            }
        }
    }

    pub fn working(&self, table: &TableName, activity: Activity) {
        self.change(table, |entry| {
            let was_stuck = entry.stuck.remove(&activity).is_some();
            if was_stuck && entry.stuck.is_empty() && entry.why_stopped().is_none() {
                tracing::info!(%table, "table {table}: working again");
            }
            was_stuck
        });
    }

    /// For a table whose tasks have ended.
    pub fn pause(&self, table: &TableName) {
        tracing::info!(%table, "table {table} is paused");
        self.change(table, |entry| {
            entry.is_paused = true;
            true
        });
    }

    /// For a table that no longer runs here, or is about to start afresh.
    pub fn remove(&self, table: &TableName) {
        self.tables().remove(table);
        self.forget(table);
    }

    pub fn stuck(&self, table: &TableName, activity: Activity, cause: &Error) {
        let now = clock::now_ms();
        self.change(table, |entry| {
            let (known, logged_ms) = entry.stuck.entry(activity).or_default();
            if now - *logged_ms >= REPEAT_MS {
                let (topic, partition) = fields_of(cause);
                tracing::warn!(%table, topic, partition, "table {table} is stuck, and retrying: {cause}");
                *logged_ms = now;
            }
            std::mem::replace(known, cause.to_string()) != *known
        });
    }

    pub fn stop(&self, table: &TableName, cause: Error) {
        self.change(table, |entry| {
            if entry.stopped.is_none() {
                let (topic, partition) = fields_of(&cause);
                tracing::error!(%table, topic, partition, "table {table} stopped: {cause}");
            }
            entry.stopped.get_or_insert(cause);
            true
        });
    }

    /// With none, the main table does not wait, or no longer does.
    pub fn waiting(&self, table: &TableName, wait: Option<(Cause, String)>) {
        self.change(table, |entry| {
            match (&entry.waiting, &wait) {
                (Some((before, _)), Some((cause, _))) if before == cause => {}
                (_, Some((_, message))) => tracing::error!(%table, "table {table} stopped: {message}"),
                (Some(_), None) => tracing::info!(%table, "table {table}: its main table no longer waits"),
                (None, None) => {}
            }
            std::mem::replace(&mut entry.waiting, wait) != entry.waiting
        });
    }

    /// For work that is left undone when the run ends, although the table has not stopped.
    pub fn fail(&self, table: &TableName, cause: &Error) {
        let (topic, partition) = fields_of(cause);
        tracing::error!(%table, topic, partition, "table {table}: {cause}");
        self.change(table, |entry| {
            entry.has_failed = true;
            false
        });
    }

    pub fn failed(&self) -> Vec<TableName> {
        self.tables().iter().filter(|(_, entry)| entry.has_failed).map(|(table, _)| table.clone()).collect()
    }

    /// Deletes a table's saved report.
    pub fn forget(&self, table: &TableName) {
        if let Some(path) = self.path(table) {
            let _ = std::fs::remove_file(path);
        }
    }

    /// For a command that has repaired the table. Any other report stays, since it shows `frazil drop` a worker.
    pub fn forget_stop(&self, table: &TableName) {
        if self.path(table).and_then(|path| read_report(&path)).is_some_and(|report| report.state == Health::Stopped) {
            self.forget(table);
        }
    }

    /// Counts `count` more cases of something that a user should know, and logs the total at most once a minute.
    pub fn warn(&self, table: &TableName, warning: &str, count: u64) {
        metrics::warnings(table, count);
        let now = clock::now_ms();
        self.change(table, |entry| {
            let (total, logged_ms) = entry.warnings.entry(warning.to_owned()).or_default();
            *total += count;
            if now - *logged_ms >= REPEAT_MS {
                tracing::warn!(%table, "table {table}: {warning} ({total} so far)");
                *logged_ms = now;
            }
            false
        });
    }

    pub fn count_dropped(&self, table: &TableName, more: Dropped) {
        if let Some(entry) = self.tables().get_mut(table) {
            entry.dropped.filtered += more.filtered;
            entry.dropped.replayed += more.replayed;
        }
    }

    pub fn set_control(&self, table: &TableName, is_control: bool) {
        if let Some(entry) = self.tables().get_mut(table) {
            entry.is_control = is_control;
        }
    }

    pub fn current(&self) -> Vec<Report> {
        let latest_of = |table: &TableName| self.latest_errors().get(table).cloned();
        self.tables()
            .iter()
            .map(|(table, entry)| Report { latest_error: latest_of(table), ..entry.report(table) })
            .collect()
    }

    pub fn stopped(&self) -> Vec<(TableName, Error)> {
        self.tables().iter().filter_map(|(table, entry)| Some((table.clone(), entry.why_stopped()?))).collect()
    }

    /// Writes every report again, which shows `frazil status` that this process lives.
    pub fn heartbeat(&self) {
        for (table, entry) in self.tables().iter() {
            self.save(table, entry);
        }
    }

    /// At the end of a run only the stopped tables' reports stay true.
    pub fn close(&self) {
        for (table, entry) in self.tables().iter() {
            for (warning, (total, _)) in entry.warnings.iter() {
                tracing::warn!(%table, "table {table}: {warning} ({total} in this run)");
            }
            if entry.why_stopped().is_none() {
                self.forget(table);
            }
        }
    }

    fn path(&self, table: &TableName) -> Option<PathBuf> {
        let file = format!("{:016x}.json", xxhash_rust::xxh3::xxh3_64(table.to_string().as_bytes()));
        Some(self.state_dir.as_ref()?.join(REPORTS).join(file))
    }

    /// The directory is a convenience: a failure to write there stops nothing.
    fn save(&self, table: &TableName, entry: &TableState) {
        let report = entry.report(table);
        if let (Some(state_dir), Some(path), Ok(json)) =
            (&self.state_dir, self.path(table), serde_json::to_vec(&report))
        {
            let replaced = crate::state_dir::subdirectory(state_dir, REPORTS).and_then(|directory| {
                // A temporary file is readable by its owner alone.
                let mut file = tempfile::NamedTempFile::new_in(directory)?;
                file.write_all(&json)?;
                Ok(file.persist(&path)?)
            });
            if replaced.is_err() {
                // On a full disk the old report is overwritten in place, so that it does not go on saying that all is
                // well.
                let rewritten = std::fs::OpenOptions::new()
                    .write(true)
                    .open(&path)
                    .and_then(|mut file| file.write_all(&json).and_then(|()| file.set_len(json.len() as u64)));
                let _ = rewritten.or_else(|_| std::fs::remove_file(path));
            }
        }
    }

    /// The reports that a worker left in `state_dir`, without those of one that has died.
    pub fn reports(state_dir: &Path) -> Result<Vec<Report>> {
        let files = match std::fs::read_dir(state_dir.join(REPORTS)) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Err(Error::stop(format!(
                    "the workers' reports in {} are not readable, so it is unknown whether a table has stopped; ask as \
                     the user who runs them, or name another --state-dir",
                    state_dir.display()
                )));
            }
            files => files.into_iter().flatten().flatten().map(|file| file.path()),
        };
        let reports = files
            .filter(|path| path.extension().is_some_and(|end| end == "json"))
            .filter_map(|path| read_report(&path));
        let is_current =
            |report: &Report| report.state == Health::Stopped || clock::now_ms() - report.written_ms < REPEAT_MS;
        Ok(reports.filter(is_current).collect())
    }
}
