//! Sorts index entries by key. Keys are hashes, so their first bits split them into even buckets. Pure.

use super::run::Entry;
use crate::change::Key;

const BUCKET_BITS: u32 = 8;
pub const BUCKETS: usize = 1 << BUCKET_BITS;

pub fn bucket_of(key: &Key) -> usize {
    (key.0 >> (64 - BUCKET_BITS)) as usize
}

/// Entries by the first bits of their keys. Each bucket is small enough to be sorted within the processor's caches.
pub struct Buckets {
    buckets: Vec<Vec<Entry>>,
    pub len: usize,
    pub capacity: usize,
}

impl Buckets {
    pub fn with_capacity(capacity: usize) -> Self {
        let each = capacity / BUCKETS;
        // Four standard deviations, so that hardly any bucket grows.
        Self { buckets: (0..BUCKETS).map(|_| Vec::with_capacity(each + 4 * each.isqrt())).collect(), len: 0, capacity }
    }

    pub fn extend(&mut self, entries: impl Iterator<Item = Entry>) {
        for entry in entries {
            self.buckets[bucket_of(&entry.0)].push(entry);
            self.len += 1;
        }
    }

    pub fn clear(&mut self) {
        self.buckets.iter_mut().for_each(Vec::clear);
        self.len = 0;
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry> {
        self.buckets.iter().flatten().copied()
    }

    /// A bucket at a time.
    pub fn sorted(&self) -> impl Iterator<Item = Vec<Entry>> {
        self.buckets.iter().map(|bucket| sort_by_hash(bucket, BUCKET_BITS))
    }
}

/// Sorts items whose keys share their first `shared_bits`. Counting the next bits leaves only a few items to compare.
pub fn sort_by_hash<T: Copy>(items: &[(Key, T)], shared_bits: u32) -> Vec<(Key, T)> {
    let bits = (items.len() / 2).max(2).ilog2();
    let group_of = |key: &Key| (key.0 << shared_bits >> (64 - bits)) as usize;
    let mut ends = vec![0_u32; 1 << bits];
    for (key, _) in items {
        ends[group_of(key)] += 1;
    }
    ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    let mut sorted = items.to_vec();
    for item in items {
        let end = &mut ends[group_of(&item.0)];
        sorted[*end as usize] = *item;
        *end += 1;
    }
    let mut start = 0;
    for end in ends {
        sorted[start..end as usize].sort_unstable_by_key(|(key, _)| u128::from(key.0) << 64 | u128::from(key.1));
        start = end as usize;
    }
    sorted
}
