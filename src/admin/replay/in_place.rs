//! Replaces the rows of some keys in a table as it is by now, so that a running sink's changes stay.
//!
//! The commit keeps the table's offsets and begins a new epoch. The changelog then starts anew, since it lacks the
//! replayed events, and the keys table makes late events lose as it does after a trim.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use hashbrown::{HashMap, HashSet};
use roaring::RoaringBitmap;

use super::applied::{has_all_positions, newest_in, newest_logged, place_of};
use super::patch::Patch;
use crate::admin::rebuild::Rebuilding;
use crate::admin::swap::{key_property, next_epoch, whole_epoch_property, widen};
use crate::change::{Column, Event, Key, Offsets, conform};
use crate::config::Config;
use crate::dead_letters::{Failures, Place, check_are_stored};
use crate::error::{Error, Result};
use crate::materialize::deletes::{Touched, remove_rows};
use crate::materialize::{Identity, effective_format, identity};
use crate::observe::TableStates;
use crate::retry::Retries;
use crate::stored_state::positions;
use crate::table::profile::LETTERS_EPOCH;
use crate::table::state::State;
use crate::table::{Edit, Entry, FileReader, LiveRows, Selection, Table, TableWriter, rewrite};
use crate::{changelog, stored_state};

/// What is known of a key whose row is to be replaced.
pub struct Replacement {
    pub letters: Vec<Event>,
    /// The change that the new row is from. None if the key has had only tombstones.
    pub change: Option<Event>,
    /// Whether a later change of the key is still a dead letter.
    pub is_skipped: bool,
}

impl Replacement {
    pub fn failures(&self, why: &str) -> impl Iterator<Item = (Place, String)> {
        self.letters.iter().map(move |letter| (place_of(letter), why.to_owned()))
    }
}

/// Keys that are to have a copy's rows.
pub struct Replacements {
    pub copy: Table,
    pub keys: HashMap<Key, Replacement>,
}

impl Replacements {
    /// `folded` is the copy's expanded state.
    pub async fn new(copy: Table, folded: &State, key: &[String], patch: Patch) -> Result<Self> {
        let identity = identity(&copy.columns()?, key, copy.settings());
        let wanted: HashSet<Key> = patch.letters.keys().copied().collect();
        let mut newest = newest_logged(&copy, &identity, &wanted).await?;
        let skipped: HashSet<Key> = folded.fold.values().flat_map(|memory| &memory.skipped).copied().collect();
        let mut keys = HashMap::new();
        for (key, letters) in patch.letters {
            let change = newest.remove(&key).and_then(|own| own.change);
            keys.insert(key, Replacement { letters, change, is_skipped: skipped.contains(&key) });
        }
        Ok(Self { copy, keys })
    }
}

fn only(arrays: &[ArrayRef], identity: &Identity, keys: &HashMap<Key, Replacement>) -> Result<Vec<ArrayRef>> {
    let taken: BooleanArray = identity.hash_row(arrays).iter().map(|key| Some(keys.contains_key(key))).collect();
    let kept: Vec<ArrayRef> =
        arrays.iter().map(|array| arrow::compute::filter(array, &taken)).collect::<Result<_, _>>()?;
    Ok(kept)
}

fn has_rows(arrays: &[ArrayRef]) -> bool {
    arrays.iter().any(|array| !array.is_empty())
}

/// Whether the sink has met nothing between the two states that changes rows without an event of their key.
fn has_same_source(before: &State, now: &State) -> bool {
    before.fold.len() == now.fold.len()
        && before.fold.values().zip(now.fold.values()).all(|(before, now)| {
            before.truncate == now.truncate
                && before.snapshot == now.snapshot
                && before.schemas == now.schemas
                && before.key == now.key
        })
}

/// Makes the state say what it would if the sink had applied the replayed changes itself.
fn note_replayed(state: &mut State, keys: &HashMap<Key, Replacement>) {
    if let Some(change) = keys.values().find_map(|own| own.change.as_ref()).filter(|_| state.fold.is_empty()) {
        state.fold.entry(change.at.topic.clone()).or_default();
    }
    for memory in state.fold.values_mut() {
        memory.skipped.retain(|key| !keys.contains_key(key));
        memory.skipped.extend(keys.iter().filter(|(_, own)| own.is_skipped).map(|(key, _)| *key));
        memory.skipped.sort_unstable();
        memory.overwrites.retain(|overwrite| !keys.contains_key(&overwrite.key));
        // Only an event that is older than a partition's newest is looked up in the keys table.
        for change in keys.values().filter_map(|own| own.change.as_ref()) {
            let mark = memory.partitions.entry(change.at.partition).or_default();
            mark.newest = mark.newest.newer_of(change.source_order());
        }
    }
    state.note_latest_time();
}

/// The table as a replay found it.
pub struct Base {
    pub table: Table,
    /// Expanded.
    pub state: State,
    /// The offsets up to which the new rows have every change.
    pub cut: Offsets,
    pub has_whole_history: bool,
}

/// What the attempts at the commit share. Each reads only what the sink has added since the one before.
struct Attempts {
    keys: HashMap<Key, Replacement>,
    columns: Vec<Column>,
    identity: Identity,
    rows: Vec<Vec<ArrayRef>>,
    /// The offsets up to which the sink's changes have been looked at.
    cut: Offsets,
    /// The changelog's sequence number up to which its files are in the keys table.
    stored_sequence: i64,
    live: LiveRows,
    /// Where the keys' rows are in each data file, by its path.
    old_rows: HashMap<String, Vec<(u32, Key)>>,
}

impl Attempts {
    /// Takes the copy's rows, and stores the positions of its events.
    async fn add(&mut self, main: &Table, new: Replacements, budget_bytes: usize) -> Result<()> {
        let Replacements { copy, keys } = new;
        let (columns, contents) = (copy.columns()?, copy.contents().await?);
        let live = LiveRows::load(&copy, &contents).await?;
        for file in live.files.values() {
            let mut reader = file.open(&copy, &columns).await?;
            while let Some(arrays) = reader.next().await? {
                let arrays = conform(&columns, &arrays, &self.columns, arrays[0].len())?;
                self.rows.push(only(&arrays, &self.identity, &keys)?);
            }
            self.rows.retain(|arrays| has_rows(arrays));
        }
        let wanted: HashSet<Key> = keys.keys().copied().collect();
        positions::store_of_copy(main, &copy, Some(&wanted), budget_bytes).await?;
        self.keys.extend(keys);
        Ok(())
    }

    /// Gives up the keys that the sink has changed since, and stores the positions of all that it has applied.
    async fn catch_up(&mut self, main: &Table, left: &mut Failures, budget_bytes: usize) -> Result<()> {
        let state = main.state()?;
        let loaded = changelog::load(main).await?;
        let log = loaded.filter(|log| log.state().is_ok_and(|own| changelog::continues(&own, &state)));
        let has_all = log.as_ref().is_some_and(|log| log.state().is_ok_and(|own| self.cut.covers(&own.start)));
        if !has_all && !self.cut.covers(&state.offsets) {
            return Err(Error::stop("its changelog was trimmed meanwhile; pause the table, and replay again"));
        }
        let Some(log) = log else { return Ok(()) };
        let mut files = changelog::files_in_order(&log).await?;
        files.retain(|file| file.sequence > self.stored_sequence);
        if !self.cut.covers(&state.offsets) {
            let wanted: HashSet<Key> = self.keys.keys().copied().collect();
            let changed = newest_in(&log, files.clone(), &self.identity, &wanted, &self.cut, &state.offsets).await?;
            for (key, newest) in changed {
                let Some(own) = self.keys.remove(&key) else { continue };
                if newest.may_have_moved || !own.change.as_ref().is_some_and(|change| newest.replaces(change)) {
                    left.extend(own.failures("its row has changed meanwhile; replay again"));
                }
            }
        }
        positions::store(main, &log, files, budget_bytes).await?;
        self.stored_sequence = state.applied_sequence(log.metadata());
        self.cut = state.offsets;
        Ok(())
    }

    async fn find_old_rows(&self, main: &Table, file: &Arc<Entry>) -> Result<Vec<(u32, Key)>> {
        let mut reader = FileReader::open(main, file, &self.identity.columns, Selection::All).await?;
        let (mut found, mut position) = (Vec::new(), 0_u32);
        while let Some(arrays) = reader.next().await? {
            for key in self.identity.hash(&arrays) {
                if self.keys.contains_key(&key) {
                    found.push((position, key));
                }
                position += 1;
            }
        }
        Ok(found)
    }

    /// The live rows of the keys.
    async fn touched(&mut self, main: &Table) -> Result<Touched> {
        let contents = main.contents().await?;
        self.live.advance(main, &contents).await?;
        let mut touched = Touched::new();
        for (slot, file) in &self.live.files {
            let path = file.entry.path();
            if !self.old_rows.contains_key(path) {
                let found = self.find_old_rows(main, &file.entry).await?;
                self.old_rows.insert(path.to_owned(), found);
            }
            let mut rows = RoaringBitmap::new();
            for (position, key) in self.old_rows.get(path).into_iter().flatten() {
                if self.keys.contains_key(key) && !file.deleted.contains(*position) {
                    rows.insert(*position);
                }
            }
            if !rows.is_empty() {
                touched.insert(*slot, rows);
            }
        }
        Ok(touched)
    }

    /// The files of the commit.
    async fn write(&mut self, own: &Rebuilding) -> Result<Edit> {
        let (main, mut edit) = (&own.main, Edit::default());
        let touched = self.touched(main).await?;
        if !touched.is_empty() {
            remove_rows(main, &self.live, &touched, effective_format(main, &own.profile)?, &mut edit).await?;
        }
        let mut rows = Vec::new();
        for arrays in &self.rows {
            rows.push(only(arrays, &self.identity, &self.keys)?);
        }
        rows.retain(|arrays| has_rows(arrays));
        if !rows.is_empty() {
            let mut writer = TableWriter::new(main, main.schema().clone(), false)?;
            writer.write(&rewrite::join(&rows)?, &[]).await?;
            edit.added.extend(writer.into_files().await?);
        }
        Ok(edit)
    }
}

/// No key may be in two of `all`. Adds to `left` the letters that a running sink has kept from landing.
pub async fn replace_rows(
    config: &Config,
    mut own: Rebuilding,
    base: &Base,
    all: Vec<Replacements>,
    left: &mut Failures,
) -> Result<Table> {
    let budget_bytes = config.memory_limit / 32;
    let had_all_positions = has_all_positions(&base.table).await?;
    own.check_rules().await?;
    for new in &all {
        widen(&mut own.main, &new.copy, &Default::default()).await?;
    }
    let (columns, schema_id) = (own.main.columns()?, own.main.schema().schema_id());
    // Columns are matched by name, so one that was renamed meanwhile would lose its values.
    let has_all_columns =
        base.table.columns()?.iter().all(|old| columns.iter().any(|new| new.name == old.name && new.id == old.id));
    let mut attempts = Attempts {
        keys: HashMap::new(),
        identity: identity(&columns, &own.profile.key, own.main.settings()),
        columns,
        rows: Vec::new(),
        cut: base.cut.clone(),
        stored_sequence: 0,
        live: LiveRows::default(),
        old_rows: HashMap::new(),
    };
    for new in all {
        attempts.add(&own.main, new, budget_bytes).await?;
    }
    check_are_stored(config, own.main.catalog(), left).await?;
    let mut retries = Retries::for_conflicts();
    loop {
        own.check_rules().await?;
        let mut state = stored_state::expand(&own.main, own.main.state()?).await?;
        if state.epoch != base.state.epoch || !state.offsets.covers(&attempts.cut) {
            return Err(Error::stop("it was rebuilt, replayed or rolled back meanwhile; replay again"));
        }
        let has_same_columns = has_all_columns
            && own.main.schema().schema_id() == schema_id
            && key_property(&own.main) == key_property(&base.table);
        if !has_same_columns || !has_same_source(&base.state, &state) {
            return Err(Error::stop("its source was altered, truncated or snapshotted meanwhile; replay again"));
        }
        attempts.catch_up(&own.main, left, budget_bytes).await?;
        note_replayed(&mut state, &attempts.keys);
        let epoch = next_epoch(&own.main).await?;
        let positions_epoch = had_all_positions.then_some(epoch);
        let replayed_epoch = state.is_unbroken().then_some(epoch);
        // Without its point, a group's table joins the group again, as it does after a rebuild.
        let state =
            State { epoch, positions_epoch, replayed_epoch, applied: None, fold_id: None, point: None, ..state };
        let mut edit = attempts.write(&own).await?;
        edit.state = stored_state::bound(&own.main, state).await?;
        edit.properties.extend(whole_epoch_property(&own.main, epoch, base.has_whole_history));
        edit.properties.insert(LETTERS_EPOCH.to_owned(), epoch.to_string());
        if own.main.commit_on_head(edit).await?.is_some() {
            break;
        }
        if retries.after_conflict().await.is_err() {
            return Err(Error::stop("the sink commits too often for a replay; pause the table, and replay again"));
        }
    }
    let mut main = own.main;
    let loaded = changelog::load(&main).await?;
    changelog::open(&mut main, loaded).await?;
    TableStates::new(Some(&config.state_dir)).forget_stop(&main.name);
    Ok(main)
}
