//! A key index's entries: in hash tables up to the process's memory budget, and in sorted runs on disk beyond it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::location::Location;
use super::spill::Run;
use crate::change::Key;
use crate::error::{Error, Result};

/// An entry and its control byte, at the hash table's highest load.
const BYTES_PER_KEY: usize = 29;
/// A list of locations in a hash table.
const BYTES_PER_COPY: usize = 96;
/// Shards grow one at a time, so rehashing needs little extra memory, and each is sorted alone for a spill.
const SHARD_BITS: u32 = 8;

/// The memory that all of a process's indexes share, and where they go beyond it.
pub struct IndexBudget {
    bytes: usize,
    state_dir: PathBuf,
    used: AtomicUsize,
    indexes: AtomicUsize,
}

impl IndexBudget {
    pub fn new(bytes: usize, state_dir: PathBuf) -> Self {
        Self { bytes, state_dir, used: AtomicUsize::new(0), indexes: AtomicUsize::new(0) }
    }

    /// An eighth is split evenly, so that no index is left with nothing. The rest goes to whichever asks first.
    fn allows(&self, held: usize, more: usize) -> bool {
        let indexes = self.indexes.load(Relaxed).max(1);
        held + more <= self.bytes / 8 / indexes || self.used.load(Relaxed) + more <= self.bytes - self.bytes / 8
    }
}

pub struct Entries {
    shards: Vec<HashMap<Key, Location>>,
    /// Further rows with a key that a shard has: equal rows without a key, or duplicates that others wrote.
    copies: HashMap<Key, Vec<Location>>,
    runs: Vec<Run>,
    budget: Arc<IndexBudget>,
    charged: usize,
}

fn shard_of(key: &Key) -> usize {
    (key.0 >> (64 - SHARD_BITS)) as usize
}

impl Entries {
    pub fn new(budget: &Arc<IndexBudget>) -> Self {
        budget.indexes.fetch_add(1, Relaxed);
        let shards = vec![HashMap::default(); 1 << SHARD_BITS];
        Self { shards, copies: HashMap::new(), runs: Vec::new(), budget: budget.clone(), charged: 0 }
    }

    pub fn clear(&mut self) {
        self.release();
        self.runs.clear();
    }

    fn release(&mut self) {
        self.shards.fill_with(HashMap::new);
        self.copies = HashMap::new();
        self.budget.used.fetch_sub(std::mem::take(&mut self.charged), Relaxed);
    }

    fn charge(&mut self, bytes: usize) {
        self.charged += bytes;
        self.budget.used.fetch_add(bytes, Relaxed);
    }

    fn grow(&mut self, shard: usize, keys: usize) {
        let before = self.shards[shard].allocation_size();
        self.shards[shard].reserve(keys);
        self.charge(self.shards[shard].allocation_size() - before);
    }

    /// Reserves space for this many more keys, if the budget allows, to avoid rehashing.
    pub fn expect(&mut self, keys: usize) {
        // A hash table has a power of two of slots, and an eighth of them stay empty.
        let each = (keys + keys / 32) >> SHARD_BITS;
        let slots = (each + each / 7).next_power_of_two() << SHARD_BITS;
        if self.charged == 0 && self.budget.allows(0, slots / 8 * 7 * BYTES_PER_KEY) {
            for shard in 0..self.shards.len() {
                self.grow(shard, each);
            }
        }
    }

    /// How many rows to gather for one call of `insert_all`.
    pub fn batch_rows(&self) -> usize {
        (self.budget.bytes / 256).clamp(1024, 1 << 21)
    }

    /// A shard at a time, since jumping all over a large index misses every cache.
    pub fn insert_all(&mut self, rows: &[(Key, Location)], is_live: impl Fn(Location) -> bool) -> Result<()> {
        let mut next = [0; 1 << SHARD_BITS];
        for (key, _) in rows.iter() {
            next[shard_of(key)] += 1;
        }
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut by_shard = rows.to_vec();
        for row in rows {
            let place = &mut next[shard_of(&row.0)];
            by_shard[*place] = *row;
            *place += 1;
        }
        by_shard.into_iter().try_for_each(|(key, location)| self.insert(key, location, &is_live))
    }

    #[inline]
    fn insert(&mut self, key: Key, location: Location, is_live: impl Fn(Location) -> bool) -> Result<()> {
        let shard = shard_of(&key);
        if self.shards[shard].len() == self.shards[shard].capacity() {
            self.spill_for(self.shards[shard].capacity().max(4) * BYTES_PER_KEY, &is_live)?;
            self.grow(shard, 1);
        }
        match self.shards[shard].entry(key) {
            Entry::Occupied(taken) if is_live(*taken.get()) => {
                self.copies.entry(key).or_default().push(location);
                self.charge(BYTES_PER_COPY);
                self.spill_for(0, &is_live)?;
            }
            entry => drop(entry.insert(location)),
        }
        Ok(())
    }

    pub fn remove_if(&mut self, key: &Key, is_gone: impl Fn(Location) -> bool) {
        let shard = &mut self.shards[shard_of(key)];
        if shard.get(key).is_some_and(|location| is_gone(*location)) {
            shard.remove(key);
        }
    }

    #[cold]
    fn spill_for(&mut self, bytes: usize, is_live: &dyn Fn(Location) -> bool) -> Result<()> {
        if self.charged == 0 || self.budget.allows(self.charged, bytes) {
            return Ok(());
        }
        let state_dir = self.budget.state_dir.clone();
        crate::state_dir::subdirectory(&state_dir, "spill")
            .and_then(|directory| self.spill(&directory, is_live))
            .map_err(|error| Error::outage(format!("the key index cannot spill to {}: {error}", state_dir.display())))
    }

    fn spill(&mut self, directory: &std::path::Path, is_live: &dyn Fn(Location) -> bool) -> io::Result<()> {
        let sorted = self.shards.iter().enumerate().flat_map(|(number, shard)| {
            let copies = self.copies.iter().filter(|(key, _)| shard_of(key) == number);
            let copies = copies.flat_map(|(key, locations)| locations.iter().map(move |location| (key, location)));
            let mut entries: Vec<_> = shard.iter().chain(copies).map(|(key, location)| (*key, *location)).collect();
            entries.sort_unstable_by_key(|(key, _)| *key);
            entries
        });
        self.runs.push(Run::write(directory, sorted.map(Ok))?);
        self.release();
        // Runs of like size merge, so there are logarithmically many.
        let mut tail = (1, self.runs[self.runs.len() - 1].len);
        while let Some(before) = self.runs.iter().rev().nth(tail.0).filter(|before| before.len <= 2 * tail.1) {
            tail = (tail.0 + 1, tail.1 + before.len);
        }
        if tail.0 >= 4 {
            let merged = self.runs.split_off(self.runs.len() - tail.0);
            self.runs.push(Run::merge(directory, &merged, is_live)?);
        }
        Ok(())
    }

    /// Every live row of each key, with the key's place in `keys`, in the order of those places.
    pub fn find(&mut self, keys: &[Key], is_live: impl Fn(Location) -> bool) -> Result<Vec<(usize, Location)>> {
        let mut found = Vec::with_capacity(keys.len());
        for (asked, key) in keys.iter().enumerate() {
            found.extend(self.shards[shard_of(key)].get(key).map(|location| (asked, *location)));
            if let Some(copies) = (!self.copies.is_empty()).then(|| self.copies.get_mut(key)).flatten() {
                copies.retain(|location| is_live(*location));
                found.extend(copies.iter().map(|location| (asked, *location)));
            }
        }
        if !self.runs.is_empty() {
            let mut sorted: Vec<(Key, usize)> = keys.iter().copied().zip(0..).collect();
            sorted.sort_unstable();
            for run in &self.runs {
                run.find(&sorted, |asked, location| found.push((asked, location)))
                    .map_err(|error| Error::outage(format!("the key index cannot be read: {error}")))?;
            }
            found.sort_unstable();
        }
        found.retain(|(_, location)| is_live(*location));
        Ok(found)
    }
}

impl Drop for Entries {
    fn drop(&mut self) {
        self.release();
        self.budget.indexes.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::Slot;

    #[test]
    fn an_index_spills_nowhere_but_to_the_state_directory() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut entries = Entries::new(&Arc::new(IndexBudget::new(1 << 10, file.path().join("state"))));
        let mut insert = |position: u32| {
            entries.insert(Key::of(&position.to_le_bytes()), Location { slot: Slot(1), position }, |_| true)
        };
        assert!((0..10_000).try_for_each(&mut insert).unwrap_err().to_string().contains("the key index cannot spill"));
    }

    #[test]
    fn indexes_stay_within_their_share_and_lose_no_row() {
        let directory = tempfile::tempdir().unwrap();
        let budget = Arc::new(IndexBudget::new(64 << 10, directory.path().to_owned()));
        let mut indexes = [(); 3].map(|()| Entries::new(&budget));
        let key = |position: u32| Key::of(&(position % 9000).to_le_bytes());
        for entries in &mut indexes {
            for position in 0..10_000 {
                entries.insert(key(position), Location { slot: Slot(1), position }, |_| true).unwrap();
                assert!(budget.used.load(Relaxed) <= 65 << 10);
            }
        }
        for entries in &mut indexes {
            let found = entries.find(&[key(7), key(8999), Key(0, 0)], |_| true).unwrap();
            let positions: Vec<_> = found.iter().map(|(asked, location)| (*asked, location.position)).collect();
            assert_eq!(positions, [(0, 7), (0, 9007), (1, 8999)]);
        }
        drop(indexes);
        assert_eq!(budget.used.load(Relaxed), 0);
    }
}
