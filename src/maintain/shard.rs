//! Splits a table's compaction among processes that do not know of each other.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use crate::change::Shard;
use crate::table::Entry;

/// With fewer partitions for each shard, hashing them would leave some shards idle.
const MIN_PARTITIONS_PER_SHARD: usize = 8;

/// Shards see the table at different times, so a file's shard must not depend on the other files. A partition stays
/// together where it can, since its small files merge only with each other.
pub fn takes(shard: Shard, file: &Entry, partitions: usize) -> bool {
    if shard == Shard::WHOLE {
        return true;
    }
    let mut hasher = Xxh3::new();
    if partitions >= MIN_PARTITIONS_PER_SHARD * usize::from(shard.count) {
        file.partition_key.hash(&mut hasher);
    } else {
        file.path().hash(&mut hasher);
    }
    shard.takes_hash(hasher.finish())
}
