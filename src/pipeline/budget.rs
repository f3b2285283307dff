//! Keeps a process's tables within their shares of `memory.limit`.
//!
//! Locks are taken in one order: a maintenance permit, then the table's commit lock, then a cut permit. Whoever holds a
//! later one never waits for an earlier one. A group takes its tables' commit locks in the order of their names.
//! The permits for flushes and loads are held with no other.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::changelog::CacheBudget;
use crate::config::{Config, Shares};
use crate::materialize::IndexBudget;
use crate::source::Queued;

/// The coordinator, the materializer and maintenance each hold a table and its changelog.
const HANDLES_PER_TABLE: usize = 6;

/// A flush holds a row group and an upload in memory.
const CONCURRENT_FLUSHES: usize = 8;
/// A table that has just been loaded holds all its snapshots.
const CONCURRENT_LOADS: usize = 16;

/// A compaction's upload holds three parts of 5 MiB, which no share counts.
const LIMIT_PER_COMPACTION: usize = 128 << 20;

/// The records that one thread decodes at a time, during a backlog.
pub const DECODE_PART_BYTES: usize = 2 << 20;

pub struct Budget {
    /// How many threads may decode one table's records.
    pub decode_threads: usize,
    shares: Shares,
    flush_bytes: usize,
    concurrency: usize,
    /// Decoded and not flushed, over all tables; and how many tables have any.
    buffered: AtomicUsize,
    buffering: AtomicUsize,
    /// Permits to materialize, and to maintain.
    cut_permits: Semaphore,
    maintenance_permits: Semaphore,
    /// Permits to flush, and to load a table.
    pub flushes: Semaphore,
    pub loads: Semaphore,
    pub indexes: Arc<IndexBudget>,
    pub file_cache: CacheBudget,
    pub inboxes: Arc<Queued>,
}

impl Budget {
    pub fn new(config: &Config) -> Self {
        let shares = Shares::of(config.memory_limit);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            // What they decode together must be small beside a flush.
            decode_threads: cores.min(config.commit_size.min(shares.flush) / 4 / DECODE_PART_BYTES),
            shares,
            flush_bytes: config.commit_size,
            concurrency: config.concurrency,
            buffered: AtomicUsize::new(0),
            buffering: AtomicUsize::new(0),
            cut_permits: Semaphore::new(config.concurrency),
            maintenance_permits: Semaphore::new(
                (config.concurrency / 2).min(config.memory_limit / LIMIT_PER_COMPACTION).max(1),
            ),
            flushes: Semaphore::new(CONCURRENT_FLUSHES),
            loads: Semaphore::new(CONCURRENT_LOADS),
            indexes: Arc::new(IndexBudget::new(shares.indexes, config.state_dir.clone())),
            file_cache: CacheBudget::new(shares.file_cache),
            // One slow table, with all that a poll can bring it, must not hold up the others.
            inboxes: Queued::new(shares.inboxes + (4 << 20)),
        }
    }

    /// How many bytes of undecoded records one table may queue, in a process that reads `topics` topics.
    pub fn inbox_bytes(&self, topics: usize) -> usize {
        (self.shares.inboxes / topics.max(1)).clamp(16 << 10, 16 << 20)
    }

    /// What one holder of a table may keep of its snapshots between uses.
    pub fn snapshot_bytes(&self, tables: usize) -> usize {
        self.shares.snapshots / HANDLES_PER_TABLE / tables.max(1)
    }

    /// Sets a table's `charged` bytes to `now`.
    pub fn charge(&self, charged: &mut usize, now: usize) {
        self.buffered.fetch_add(now, Relaxed);
        self.buffering.fetch_add(usize::from(now > 0), Relaxed);
        self.buffered.fetch_sub(*charged, Relaxed);
        self.buffering.fetch_sub(usize::from(*charged > 0), Relaxed);
        *charged = now;
    }

    /// Once all tables together hold two thirds of their share, each may fill only its part of the rest.
    pub fn must_flush(&self, charged: usize) -> bool {
        let third = self.shares.batches / 3;
        let is_tight = self.buffered.load(Relaxed) >= 2 * third;
        charged > 0 && (charged >= self.flush_bytes || (is_tight && charged * self.buffering.load(Relaxed) >= third))
    }

    pub fn is_spent(&self) -> bool {
        self.buffered.load(Relaxed) >= self.shares.batches
    }

    /// Whether a table that has decoded `charged` bytes during its flush may go on.
    pub fn may_read_ahead(&self, charged: usize) -> bool {
        charged < self.flush_bytes && self.buffered.load(Relaxed) < self.shares.batches / 3 * 2
    }

    /// Maintenance has permits of its own, since a long compaction must not stop commits.
    pub async fn maintenance_permit(&self, tables: usize) -> (Option<SemaphorePermit<'_>>, usize) {
        (
            self.maintenance_permits.acquire().await.ok(),
            self.bytes_per_permit(tables) / if self.concurrency == 1 { 2 } else { 1 },
        )
    }

    pub fn bytes_per_permit(&self, tables: usize) -> usize {
        (self.shares.cuts / self.concurrency.min(tables).max(1)).min(256 << 20)
    }

    /// Waits for a permit, which comes with the bytes that one cut or compaction may load.
    pub async fn cut_permit(&self, tables: usize) -> (Option<SemaphorePermit<'_>>, usize) {
        (self.cut_permits.acquire().await.ok(), self.bytes_per_permit(tables))
    }
}
