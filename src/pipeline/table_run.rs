//! One table in this run: its topics, its target offsets, which worker materializes it, and how it reports failures.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::process::Process;
use crate::change::{Offset, Offsets, TopicPartition};
use crate::config::TableName;
use crate::error::Error;
use crate::observe::Activity;
use crate::retry::Retries;

/// How long a run that is ending waits for a service.
pub const FINAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A table that waits longer than this for a permit is reported as stuck.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(60);
/// Losing a race now and then is ordinary, and this many in a row is not.
const CONFLICTS_WORTH_REPORTING: u32 = 12;

pub struct TableRun {
    pub process: Arc<Process>,
    pub name: TableName,
    /// In a run that is meant to end: how far the table must get.
    pub targets: Option<Offsets>,
    /// The transaction topic of its group.
    pub group: Option<Arc<str>>,
    /// Cancelled by a signal, a reload or a pause, or when the table stops.
    pub stop: CancellationToken,
    /// How far this process has read.
    read: Mutex<Offsets>,
}

impl TableRun {
    pub fn new(process: Arc<Process>, name: TableName, targets: Option<Offsets>) -> Self {
        let group = process.group_of(&name);
        Self { stop: process.shutdown.child_token(), group, process, name, targets, read: Mutex::default() }
    }

    pub fn topics(&self) -> BTreeSet<Arc<str>> {
        self.process.router.topics_of(&self.name)
    }

    /// The consumer group gets the offsets of the table that is furthest behind.
    pub fn acknowledge(&self, offsets: &Offsets) {
        self.process.source.acknowledge(self.process.router.least_stored(&self.name, offsets));
    }

    /// How many offsets of this process's partitions are not read yet.
    pub fn lag(&self) -> u64 {
        let view = self.process.view();
        let ends = self.targets.clone().unwrap_or_else(|| view.ends(&self.topics()));
        let ours = ends.iter().filter(|(at, _)| view.owned.contains(at) && !self.stop.is_cancelled()).collect();
        self.read.lock().unwrap_or_else(PoisonError::into_inner).lag_behind(&ours)
    }

    pub fn has_read(&self, at: &TopicPartition, offset: Offset) {
        self.read.lock().unwrap_or_else(PoisonError::into_inner).set(at, offset);
    }

    /// Whether this process materializes, maintains and publishes the table.
    ///
    /// That is the job of the worker that owns one of its partitions, which is chosen by the table's name so that
    /// tables spread evenly.
    pub fn is_ours(&self) -> bool {
        if let Some(group) = &self.group {
            return self.process.owns_group(group);
        }
        let (view, topics) = (self.process.view(), self.topics());
        let partitions: Vec<_> = view.partitions(&topics).map(|(at, _)| at).collect();
        let choice = xxhash_rust::xxh3::xxh3_64(self.name.to_string().as_bytes()) as usize;
        partitions.get(choice % partitions.len().max(1)).is_some_and(|at| view.owned.contains(at))
    }

    /// A table that is told to stop leaves work undone without an error, which does not show that it has recovered.
    pub fn report_working(&self, activity: Activity) {
        if !self.stop.is_cancelled() {
            self.process.states.working(&self.name, activity);
        }
    }

    /// Reports the table as stuck if the wait is long, since a table whose catalog or store hangs keeps its permit.
    pub async fn wait_for_permit<T>(&self, activity: Activity, permit: impl Future<Output = T>) -> T {
        let mut permit = std::pin::pin!(permit);
        if let Ok(permit) = tokio::time::timeout(PERMIT_TIMEOUT, &mut permit).await {
            return permit;
        }
        let cause = Error::outage("it waits for its turn behind tables that are slow or stuck");
        self.process.states.stuck(&self.name, activity, &cause);
        permit.await
    }

    /// Counts one more of the `conflicts` that have come in a row.
    pub fn count_conflict(&self, activity: Activity, conflicts: &mut u32) {
        *conflicts += 1;
        if *conflicts >= CONFLICTS_WORTH_REPORTING {
            self.process.states.stuck(&self.name, activity, &Error::endless_conflicts());
        }
    }

    /// Reports the error, and waits. Returns false where the work is not to be tried again.
    pub async fn recover(&self, activity: Activity, retries: &mut Retries, error: Error) -> bool {
        if !retries.allow(&error) || self.process.shutdown.is_cancelled() {
            self.process.states.stop(&self.name, error);
            self.stop.cancel();
            return false;
        }
        if retries.is_worth_reporting(&error) {
            self.process.states.stuck(&self.name, activity, &error);
        }
        self.process.shutdown.run_until_cancelled(retries.wait()).await;
        true
    }
}
