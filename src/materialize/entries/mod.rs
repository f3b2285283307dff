//! A key index's entries: the newest in hash tables, and the others in sorted runs on disk.
//!
//! The hash tables are written out as a run when they have enough entries, or outgrow the budget. Runs that lookups read
//! often are cached, as far as the budget allows.

use std::io;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use uuid::Uuid;

use super::buckets::{BUCKETS, Buckets, bucket_of, sort_by_hash};
use super::index_budget::{Charge, IndexBudget};
use super::location::Location;
use super::run::{ENTRY_BYTES, Held, Run};
use super::run_directory::{RUNS_PER_MERGE, RunDirectory, prune};
use crate::change::Key;
use crate::error::{Error, Result};
use crate::table::{LiveRows, Slot};

/// An entry and its control byte, at the hash table's highest load.
const BYTES_PER_KEY: usize = 29;
/// A list of locations in a hash table.
const BYTES_PER_COPY: usize = 96;
/// Fewer keys, in fewer files, are quickly read from the table again.
pub const MIN_SAVED_KEYS: usize = 1 << 16;
const MIN_SAVED_FILES: usize = 256;
const MAX_UNMERGED_RUNS: usize = 64;

pub struct Entries {
    /// One for each bucket. They grow one at a time, so rehashing needs little extra memory.
    tables: Vec<HashMap<Key, Location>>,
    /// Further rows with a key that a hash table has: equal rows without a key, or duplicates that others wrote.
    copies: HashMap<Key, Vec<Location>>,
    table_bytes: usize,
    /// How many data files have been indexed since the hash tables were last written out.
    pub unsaved_files: usize,
    runs: Vec<Run>,
    /// The room of the buckets that the caller is filling.
    bucket_bytes: usize,
    pub directory: RunDirectory,
    pub charge: Charge,
}

impl Entries {
    /// `scope` stands for the table and the columns that are hashed.
    pub fn new(budget: &Arc<IndexBudget>, table: Uuid, scope: Key) -> Self {
        Self {
            tables: vec![HashMap::default(); BUCKETS],
            copies: HashMap::new(),
            table_bytes: 0,
            unsaved_files: 0,
            runs: Vec::new(),
            bucket_bytes: 0,
            directory: RunDirectory::new(budget.state_dir.clone(), table, scope),
            charge: Charge::new(budget),
        }
    }

    fn recharge(&mut self) {
        self.charge.set(self.table_bytes + self.bucket_bytes + self.runs.iter().map(Run::cached_bytes).sum::<usize>());
    }

    /// Drops the entries that are in no run.
    pub fn clear_tables(&mut self) {
        self.tables.fill_with(HashMap::new);
        self.copies = HashMap::new();
        (self.table_bytes, self.unsaved_files) = (0, 0);
        self.recharge();
    }

    /// Of `keys` that are about to be read, how many to gather for one call of `add_run`. Their memory counts against
    /// the budget until the next call.
    pub fn reserve(&mut self, keys: usize) -> usize {
        self.bucket_bytes = 0;
        self.recharge();
        let budget = &self.charge.budget;
        let room = (budget.spare() / (ENTRY_BYTES + 1)).max(budget.bytes / 256).max(1024);
        // Runs of one size, so that the last is no stub.
        let each = keys.div_ceil(keys.div_ceil(room).max(1));
        self.bucket_bytes = each * ENTRY_BYTES;
        self.recharge();
        each
    }

    /// After an error the run is not there, and the other entries are.
    pub fn add_run(&mut self, entries: &Buckets, live: &LiveRows) -> Result<()> {
        if self.runs.len() >= MAX_UNMERGED_RUNS {
            self.merge_after(0, live)?;
        }
        let run = self.directory.write(live, entries.sorted().map(Ok));
        self.runs.push(run.map_err(|error| self.failure("be saved to", &error))?);
        Ok(())
    }

    /// Puts them in the hash tables.
    pub fn insert_all(&mut self, entries: impl Iterator<Item = (Key, Location)>, live: &LiveRows) -> Result<()> {
        for (key, location) in entries {
            let bucket = bucket_of(&key);
            if self.tables[bucket].len() == self.tables[bucket].capacity() {
                self.spill_for(self.tables[bucket].capacity().max(4) * BYTES_PER_KEY, live)?;
                self.grow(bucket);
            }
            match self.tables[bucket].entry(key) {
                Entry::Occupied(taken) if *taken.get() != location && taken.get().is_live_in(live) => {
                    self.copies.entry(key).or_default().push(location);
                    self.table_bytes += BYTES_PER_COPY;
                    self.recharge();
                    self.spill_for(0, live)?;
                }
                entry => _ = entry.insert(location),
            }
        }
        Ok(())
    }

    fn grow(&mut self, bucket: usize) {
        let before = self.tables[bucket].allocation_size();
        self.tables[bucket].reserve(1);
        self.table_bytes += self.tables[bucket].allocation_size() - before;
        self.recharge();
    }

    pub fn remove_if_deleted(&mut self, key: &Key, live: &LiveRows) {
        let table = &mut self.tables[bucket_of(key)];
        if table.get(key).is_some_and(|location| !location.is_live_in(live)) {
            table.remove(key);
        }
    }

    /// Damage costs only a new attempt, since the run is deleted.
    fn failure(&self, verb: &str, error: &io::Error) -> Error {
        if error.kind() == io::ErrorKind::InvalidData {
            tracing::warn!("the key index reads some keys again, since {error}");
            return Error::stale(format!("the key index is not whole: {error}"));
        }
        Error::outage(format!("the key index cannot {verb} {}: {error}", self.directory.state_dir.display()))
    }

    #[cold]
    fn spill_for(&mut self, bytes: usize, live: &LiveRows) -> Result<()> {
        if self.table_bytes == 0 || self.charge.budget.allows(self.table_bytes, bytes) {
            return Ok(());
        }
        self.spill(live)
    }

    pub fn spill(&mut self, live: &LiveRows) -> Result<()> {
        self.write_tables(live).map_err(|error| self.failure("spill to", &error))
    }

    fn len_of_tables(&self) -> usize {
        self.tables.iter().map(HashMap::len).sum::<usize>() + self.copies.values().map(Vec::len).sum::<usize>()
    }

    fn write_tables(&mut self, live: &LiveRows) -> io::Result<()> {
        let mut copies = vec![Vec::new(); BUCKETS];
        for (key, locations) in &self.copies {
            copies[bucket_of(key)].extend(locations.iter().map(|location| (*key, *location)));
        }
        let sorted = self.tables.iter().zip(copies).map(|(table, mut entries)| {
            entries.extend(table.iter().map(|(key, location)| (*key, *location)));
            sort_by_hash(&entries, BUCKETS.ilog2())
        });
        if self.len_of_tables() > 0 {
            self.runs.push(self.directory.write(live, sorted.map(Ok))?);
        }
        self.clear_tables();
        self.directory.merge_alike(&mut self.runs, live).inspect(|()| self.recharge())
    }

    /// Saves the entries that are only in memory, if there are enough. After an error all entries are still there.
    pub fn save(&mut self, live: &LiveRows) -> Result<()> {
        if self.len_of_tables() < MIN_SAVED_KEYS && self.unsaved_files < MIN_SAVED_FILES {
            return self.merge_after(0, live);
        }
        self.write_tables(live).map_err(|error| self.failure("be saved to", &error))
    }

    /// Merges runs: all of them if they are many, and `new_keys` are most of their entries. After an error all entries
    /// are still there.
    pub fn merge_after(&mut self, new_keys: usize, live: &LiveRows) -> Result<()> {
        let merged = if self.runs.len() < RUNS_PER_MERGE || 2 * new_keys < self.runs.iter().map(|run| run.len).sum() {
            self.directory.merge_alike(&mut self.runs, live)
        } else {
            self.directory.merge_from(0, &mut self.runs, live)
        };
        self.recharge();
        merged.map_err(|error| self.failure("be saved to", &error))
    }

    pub fn prune(&mut self, live: &LiveRows) {
        prune(&mut self.runs, live);
        self.recharge();
    }

    /// Takes in the runs that an earlier process or a compaction has left for the files that `is_wanted` picks.
    pub fn adopt(&mut self, live: &LiveRows, is_wanted: impl Fn(Slot) -> bool) -> Held {
        let is_open = |path: &std::path::Path| self.runs.iter().any(|run| run.path == path);
        let mut all = Held::new();
        for (run, mut held) in self.directory.open_others(is_open, live) {
            held.retain(|(slot, _)| is_wanted(*slot));
            self.runs.extend((!held.is_empty()).then_some(run));
            all.append(&mut held);
        }
        all
    }

    fn find_in_runs(&mut self, keys: &[Key], found: &mut Vec<(usize, Location)>) -> io::Result<()> {
        let sorted = sort_by_hash(&keys.iter().copied().zip(0..).collect::<Vec<(Key, usize)>>(), 0);
        // The smallest go first, since a byte of cache spares more reads there.
        self.runs.sort_by_key(|run| run.len);
        for at in 0..self.runs.len() {
            self.runs[at].cache_if_busy(keys.len(), self.charge.budget.spare())?;
            self.recharge();
            self.runs[at].find(&sorted, |asked, location| found.push((asked, location)))?;
        }
        Ok(())
    }

    /// Every live row of each key, with the key's place in `keys`, in the order of those places. After an error the
    /// entries must be dropped.
    pub fn find(&mut self, keys: &[Key], live: &LiveRows) -> Result<Vec<(usize, Location)>> {
        let mut found = Vec::with_capacity(keys.len());
        for (asked, key) in keys.iter().enumerate().filter(|_| self.table_bytes > 0) {
            found.extend(self.tables[bucket_of(key)].get(key).map(|location| (asked, *location)));
            if let Some(copies) = (!self.copies.is_empty()).then(|| self.copies.get_mut(key)).flatten() {
                copies.retain(|location| location.is_live_in(live));
                found.extend(copies.iter().map(|location| (asked, *location)));
            }
        }
        if !self.runs.is_empty() {
            self.find_in_runs(keys, &mut found).map_err(|error| self.failure("be read from", &error))?;
        }
        found.retain(|(_, location)| location.is_live_in(live));
        // Two processes may have saved the same row.
        if !self.runs.is_empty() || !self.copies.is_empty() {
            found.sort_unstable();
            found.dedup();
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests;
