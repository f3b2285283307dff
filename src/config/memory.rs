//! How `memory.limit` is divided among the stages. docs/operations.md has the table.

/// Peak memory may exceed the limit by a quarter. Below this limit the program alone takes more than that.
pub const SMALLEST_KEPT_LIMIT: usize = 128 << 20;

/// Each in bytes, for the whole process unless it says otherwise.
#[derive(Clone, Copy)]
pub struct Shares {
    /// One fetch response, compressed. Uncompressed, JSON with schemas is some twenty times that.
    pub fetch: usize,
    pub prefetch: usize,
    /// Records that wait to be decoded.
    pub inboxes: usize,
    /// Decoded records that wait for their flush.
    pub batches: usize,
    /// The size at which one table flushes, unless `commit.size` is set.
    pub flush: usize,
    /// Flushed records that wait for the materializer.
    pub file_cache: usize,
    /// Rows that are being materialized or compacted.
    pub cuts: usize,
    /// For each file that is being written.
    pub row_group: usize,
    pub indexes: usize,
    pub snapshots: usize,
    /// Metadata files and manifests that were just written to an object store.
    pub recent_files: usize,
    /// What groups know of the transactions and events after their points.
    pub transactions: usize,
}

/// The program's own pages take a third of the smallest kept limit. The quarter by which the peak may exceed a limit
/// covers them only from 288 MiB on, so below that the stages share less: 88 MiB of 128.
fn beside_the_program(limit: usize) -> usize {
    limit.min((limit / 4).saturating_mul(5).saturating_sub(72 << 20).max(88 << 20))
}

impl Shares {
    /// Queues stop growing with the limit once they are long enough to keep the next stage busy.
    pub fn of(limit: usize) -> Self {
        let limit = beside_the_program(limit);
        Self {
            fetch: (limit / 1024).clamp(64 << 10, 4 << 20),
            prefetch: (limit / 128).clamp(256 << 10, 32 << 20),
            inboxes: limit / 32,
            batches: limit / 10,
            flush: limit / 32,
            file_cache: limit / 14,
            cuts: limit / 8,
            row_group: (limit / 64).clamp(1 << 20, 64 << 20),
            // Under a small limit the program itself leaves little room, and lookups in runs cost little more.
            indexes: limit / 4 - (limit / 8).min(16 << 20),
            snapshots: limit / 16,
            recent_files: limit / 32,
            transactions: limit / 16,
        }
    }
}
