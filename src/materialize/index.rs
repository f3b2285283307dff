//! The key index: from a key to the file and position of its live row. It is a cache of the key columns.
//!
//! An entry counts only while its file is in the table and its position is not deleted, so a stale one does no harm.
//! A file's keys are read when a lookup first may need them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::ArrayRef;
use roaring::RoaringBitmap;

use super::buckets::Buckets;
use super::entries::{Entries, MIN_SAVED_KEYS};
use super::index_budget::IndexBudget;
use super::location::Location;
use crate::change::{Column, Key, hash_keys, hash_rows};
use crate::config::{TableSettings, VALID_TO};
use crate::error::{ErrorKind, Result};
use crate::table::{
    Contents, Entry, FileReader, Landed, LiveFile, LiveRows, NAME_MAPPING, NewFile, Slot, Table, Written, runs_to_open,
};

/// The columns that tell a table's rows apart.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub columns: Vec<Column>,
    /// Their places among the table's columns.
    pub places: Vec<usize>,
    pub is_key: bool,
}

/// The columns that identify a row: the key's, or all of the source's. A version is told by its key and its end.
pub fn identity(columns: &[Column], key: &[String], settings: &TableSettings) -> Identity {
    let is_metadata = |column: &Column| settings.metadata_columns.iter().any(|fact| fact.column_name() == column.name);
    let is_key = |name: &String| key.contains(name) || (settings.keeps_versions && name == VALID_TO);
    let places: Vec<usize> = (0..columns.len())
        .filter(|at| if key.is_empty() { !is_metadata(&columns[*at]) } else { is_key(&columns[*at].name) })
        .collect();
    Identity { columns: places.iter().map(|at| columns[*at].clone()).collect(), places, is_key: !key.is_empty() }
}

impl Identity {
    /// `arrays` are the identity's own columns.
    pub fn hash(&self, arrays: &[ArrayRef]) -> Vec<Key> {
        let rows = arrays.first().map_or(0, |array| array.len());
        if self.is_key { hash_keys(arrays, rows) } else { hash_rows(arrays, rows) }
    }

    /// `arrays` are all of the table's columns.
    pub fn hash_row(&self, arrays: &[ArrayRef]) -> Vec<Key> {
        self.hash(&self.places.iter().map(|place| arrays[*place].clone()).collect::<Vec<_>>())
    }

    /// Widening a column changes no hash; a column that takes a new id does.
    pub fn hashes_like(&self, other: &Self) -> bool {
        self.is_key == other.is_key
            && self.columns.iter().map(|column| column.id).eq(other.columns.iter().map(|column| column.id))
    }
}

pub struct KeyIndex {
    pub identity: Identity,
    pub live: LiveRows,
    entries: Entries,
    /// The files whose live rows are all in the index.
    indexed: BTreeSet<Slot>,
    /// Of other files, the positions that need not be read.
    partly_indexed: BTreeMap<Slot, RoaringBitmap>,
    /// The snapshot that the index is up to date with, if any.
    snapshot_id: Option<i64>,
    /// Only a failure of local disk can leave it half updated. Errors of the store and the catalog leave it whole.
    is_broken: bool,
    /// False for a temporary copy of a table, and once saving has failed.
    is_saved: bool,
}

/// A saved run serves only an index whose keys are read and hashed in the same way.
fn scope_of(table: &Table, identity: &Identity) -> Key {
    let (uuid, mapping) = (table.metadata().uuid(), table.metadata().properties().get(NAME_MAPPING));
    let ids = identity.columns.iter().map(|column| column.id);
    let types: Vec<_> = ids.map(|id| Some((id, &table.schema().field_by_id(id?)?.field_type))).collect();
    let scope = serde_json::json!([uuid.to_string(), identity.is_key, types, mapping]);
    Key::of(scope.to_string().as_bytes())
}

fn entries_for(table: &Table, identity: &Identity, budget: &Arc<IndexBudget>) -> Entries {
    Entries::new(budget, table.metadata().uuid(), scope_of(table, identity))
}

/// Saves a run for files that are about to be committed, so that the table's index need not read them.
pub async fn index_before_commit(
    table: &Table,
    identity: Identity,
    files: &[NewFile],
    budget: IndexBudget,
) -> Result<()> {
    let rows: u64 = files.iter().map(|new| new.file.record_count()).sum();
    if rows < MIN_SAVED_KEYS as u64 {
        return Ok(());
    }
    let mut index = KeyIndex::new(table, identity, &Arc::new(budget));
    // That deletes the runs of earlier compactions, where no materializer does.
    index.entries.adopt(&LiveRows::outline(&table.contents().await?), |_| false);
    for new in files {
        index.live.add_uncommitted(new);
    }
    index.read_new_files(table, Vec::from_iter(index.live.files.keys().copied())).await?;
    index.entries.spill(&index.live)?;
    index.entries.merge_after(rows as usize, &index.live)
}

impl KeyIndex {
    pub fn new(table: &Table, identity: Identity, budget: &Arc<IndexBudget>) -> Self {
        let (live, indexed, partly_indexed) = Default::default();
        let (entries, is_saved) = (entries_for(table, &identity, budget), !table.settings().is_copy);
        Self { identity, live, entries, indexed, partly_indexed, snapshot_id: None, is_broken: false, is_saved }
    }

    pub fn serves(&self, table: &Table, identity: &Identity) -> bool {
        !self.is_broken && self.entries.directory.scope == scope_of(table, identity)
    }

    /// Catches up with the files and deletes of any writer's commits. It reads no keys.
    pub async fn catch_up(&mut self, table: &Table, contents: &Contents) -> Result<()> {
        let head = table.head().map(|head| head.snapshot_id());
        if head.is_some() && head == self.snapshot_id {
            return Ok(());
        }
        self.snapshot_id = None;
        let mut live = self.live.clone();
        live.advance(table, contents).await?;
        self.live = live;
        self.forget_removed_files();
        self.snapshot_id = head;
        Ok(())
    }

    fn forget_removed_files(&mut self) {
        self.indexed.retain(|slot| self.live.files.contains_key(slot));
        self.partly_indexed.retain(|slot, _| self.live.files.contains_key(slot));
        self.entries.prune(&self.live);
        if self.indexed.is_empty() && self.partly_indexed.is_empty() {
            self.entries.clear_tables();
        }
    }

    /// The files whose rows lookups may miss.
    pub fn new_files(&self) -> Vec<(Slot, &Entry)> {
        let is_whole = self.indexed.len() == self.live.files.len();
        let new = self.live.files.iter().take_while(|_| !is_whole).filter(|(slot, _)| !self.indexed.contains(slot));
        new.map(|(slot, file)| (*slot, &*file.entry)).collect()
    }

    pub async fn index_new_files(&mut self, table: &Table) -> Result<()> {
        self.index_files(table, self.new_files().into_iter().map(|(slot, _)| slot).collect()).await
    }

    /// Takes their keys from saved runs, and reads those that no run holds. After an error, the next call resumes where
    /// this one stopped.
    pub async fn index_files(&mut self, table: &Table, slots: Vec<Slot>) -> Result<()> {
        if slots.is_empty() {
            return Ok(());
        }
        for (slot, positions) in self.entries.adopt(&self.live, |slot| !self.indexed.contains(&slot)) {
            *self.partly_indexed.entry(slot).or_default() |= positions;
        }
        let new_keys = self.read_new_files(table, slots).await?;
        self.try_saving(|entries, live| entries.merge_after(new_keys, live));
        Ok(())
    }

    /// For work that only makes lookups or the next start quicker. Returns whether it was done.
    fn try_saving(&mut self, save: impl FnOnce(&mut Entries, &LiveRows) -> Result<()>) -> bool {
        let Err(error) = save(&mut self.entries, &self.live) else { return true };
        if error.kind == ErrorKind::Stale {
            self.is_broken = true;
        } else if std::mem::take(&mut self.is_saved) {
            tracing::warn!("{error}; the next start will read more of the table's keys");
        }
        false
    }

    /// Indexes the same rows, staged ones too, by other columns.
    pub async fn rekey(&mut self, table: &Table, identity: &Identity) -> Result<()> {
        if !self.identity.hashes_like(identity) {
            self.entries = entries_for(table, identity, &self.entries.charge.budget);
            self.indexed.clear();
            self.partly_indexed.clear();
        }
        self.identity = identity.clone();
        self.index_new_files(table).await
    }

    /// Follows changes that are not committed. If they never are, the index must be dropped. A file without keys is
    /// left for `index_new_files`.
    pub fn stage(&mut self, deleted: &BTreeMap<Slot, RoaringBitmap>, files: Vec<Written>) -> Result<Vec<Slot>> {
        self.snapshot_id = None;
        for (slot, positions) in deleted {
            self.live.files.entry(*slot).and_modify(|file| file.deleted |= positions);
        }
        let files: Vec<_> = files.into_iter().map(|file| (self.live.add_uncommitted(&file.new), file.keys)).collect();
        let slots = files.iter().map(|(slot, _)| *slot).collect();
        self.add_files(files).map(|()| slots)
    }

    /// The file as if its indexed rows were deleted.
    fn unread(&self, slot: Slot) -> LiveFile {
        let mut file = self.live.files[&slot].clone();
        self.partly_indexed.get(&slot).inspect(|positions| file.deleted |= *positions);
        file
    }

    fn mark_indexed(&mut self, slot: Slot) {
        self.partly_indexed.remove(&slot);
        self.indexed.insert(slot);
        self.entries.unsaved_files += 1;
    }

    /// Returns how many keys it has read.
    async fn read_new_files(&mut self, table: &Table, mut slots: Vec<Slot>) -> Result<usize> {
        let mut count = 0;
        slots.retain(|slot| {
            let rows = self.unread(*slot).live_rows() as usize;
            count += rows;
            if rows == 0 {
                self.mark_indexed(*slot);
            }
            rows > 0
        });
        let mut rows = Buckets::with_capacity(self.entries.reserve(count));
        let read = self.read_files(table, &slots, &mut rows).await;
        let inserted = self.insert(&mut rows);
        self.entries.reserve(0);
        inserted.and(read).map(|()| count)
    }

    /// What is left in `rows` counts as indexed, and is for the caller to insert.
    async fn read_files(&mut self, table: &Table, slots: &[Slot], rows: &mut Buckets) -> Result<()> {
        for slots in runs_to_open(table, slots) {
            let files: Vec<LiveFile> = slots.iter().map(|slot| self.unread(*slot)).collect();
            let opening: Vec<_> = files.iter().map(|file| file.open(table, &self.identity.columns)).collect();
            let readers = futures::future::join_all(opening).await;
            for (at, reader) in readers.into_iter().enumerate() {
                self.read_keys(slots[at], &files[at], reader?, rows).await?;
            }
        }
        Ok(())
    }

    async fn read_keys(
        &mut self,
        slot: Slot,
        file: &LiveFile,
        mut reader: FileReader,
        rows: &mut Buckets,
    ) -> Result<()> {
        let (mut live, mut count) = (file.live_positions().into_iter(), 0);
        while let Some(arrays) = reader.next().await? {
            let keys = self.identity.hash(&arrays);
            // Counting is several times quicker than walking a bitmap.
            let positions: Vec<u32> = match file.deleted.is_empty() {
                true => (count..count + keys.len() as u32).collect(),
                false => live.by_ref().take(keys.len()).collect(),
            };
            count += keys.len() as u32;
            let mut done = 0;
            while done < positions.len() {
                let end = positions.len().min(done + (rows.capacity - rows.len).max(1));
                rows.extend((done..end).map(|at| (keys[at], Location { slot, position: positions[at] })));
                self.partly_indexed.entry(slot).or_default().insert_range(0..=positions[end - 1]);
                done = end;
                if rows.len >= rows.capacity {
                    self.insert(rows)?;
                }
            }
        }
        self.mark_indexed(slot);
        Ok(())
    }

    /// Follows a commit of our own, whose keys need no reading. `gone` are keys that it deleted for good.
    pub fn accept(
        &mut self,
        landed: &Landed,
        deleted: &BTreeMap<Slot, RoaringBitmap>,
        written: Vec<(String, Vec<Key>)>,
        gone: &[Key],
    ) -> Result<()> {
        self.live.accept(&landed.contents, deleted);
        self.forget_removed_files();
        for key in gone.iter() {
            self.entries.remove_if_deleted(key, &self.live);
        }
        self.add_files(
            written.into_iter().filter_map(|(path, keys)| Some((self.live.slot_of(&path)?, keys))).collect(),
        )?;
        self.snapshot_id = Some(landed.snapshot_id);
        if self.is_saved {
            self.try_saving(Entries::save);
        }
        Ok(())
    }

    /// For files with the key of each of their rows, or of none.
    fn add_files(&mut self, files: Vec<(Slot, Vec<Key>)>) -> Result<()> {
        let mut rows = Buckets::with_capacity(files.iter().map(|(_, keys)| keys.len()).sum());
        for (slot, keys) in files.into_iter().filter(|(_, keys)| !keys.is_empty()) {
            rows.extend(keys.into_iter().zip(0..).map(|(key, position)| (key, Location { slot, position })));
            self.mark_indexed(slot);
        }
        self.insert(&mut rows)
    }

    /// Many go straight into a run, if that can be written. It leaves `rows` empty.
    fn insert(&mut self, rows: &mut Buckets) -> Result<()> {
        let is_in_run = rows.len >= MIN_SAVED_KEYS && self.try_saving(|entries, live| entries.add_run(rows, live));
        let inserted = if is_in_run { Ok(()) } else { self.entries.insert_all(rows.iter(), &self.live) };
        self.is_broken |= inserted.is_err();
        rows.clear();
        inserted
    }

    /// Every live row of each key, with the key's place in `keys`, in the order of those places. The files
    /// that may have these keys must be indexed.
    pub fn find(&mut self, keys: &[Key]) -> Result<Vec<(usize, Location)>> {
        self.entries.find(keys, &self.live).inspect_err(|_| self.is_broken = true)
    }
}
