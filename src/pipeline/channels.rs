//! The signals between the stages of one table. They are only hints: the tables alone record what is done.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tokio::sync::{Notify, watch};

use crate::changelog::FileCache;
use crate::table::Table;
use crate::table::profile::Profile;

/// Who moves the main table.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Control {
    /// Its own materializer.
    #[default]
    Own,
    /// That has done all that it can in this run.
    Ended,
    Group,
}

#[derive(Default)]
pub struct Channels {
    /// The main table as ingestion last saw it, once it exists.
    pub main: watch::Sender<Option<Table>>,
    /// Whether the table has passed the checks that allow writing to it.
    pub is_open: AtomicBool,
    /// How many flushes were stored.
    pub flushes: AtomicU64,
    /// The last flush was triggered by size, or by reaching the run's target offsets, and not by the interval.
    pub is_catching_up: AtomicBool,
    /// Ingestion will skip a gap in its topic once the changelog is applied.
    pub skips_gap: AtomicBool,
    /// Wakes the materializer.
    pub has_changes: Notify,
    pub has_changes_for_group: Notify,
    pub control: watch::Sender<Control>,
    /// Its group has met an error in folding it that no retry mends.
    pub has_failed_in_group: AtomicBool,
    /// The rows of the last flushes, for the materializer.
    pub file_cache: Arc<FileCache>,
    pub is_materializing: watch::Sender<bool>,
    /// Held for a commit to the main table, so that this process's writers do not make each other start over.
    pub commit_lock: Arc<tokio::sync::Mutex<()>>,
    /// These change with each commit of rows to the main table. Each has one receiver, since a channel wakes several in a
    /// random order, which a seed could not repeat.
    pub maintenance_is_due: watch::Sender<()>,
    pub publishing_is_due: watch::Sender<()>,
}

impl Channels {
    /// The main table, once Frazil has created or adopted it.
    pub fn own_table(&self) -> Option<Table> {
        self.main.borrow().clone().filter(|main| Profile::of(main.metadata()).is_ok_and(|profile| profile.is_some()))
    }

    /// Tells the later stages of the table as it is after a load or a flush.
    pub fn announce(&self, main: Option<&Table>) {
        self.skips_gap.store(false, Relaxed);
        self.main.send_replace(main.cloned());
        self.has_changes.notify_one();
        self.has_changes_for_group.notify_one();
    }

    pub fn announce_commit(&self) {
        self.maintenance_is_due.send_replace(());
        self.publishing_is_due.send_replace(());
    }

    pub fn flush_count(&self) -> u64 {
        self.flushes.load(Relaxed)
    }
}
