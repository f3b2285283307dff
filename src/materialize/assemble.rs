//! Turns folded versions into rows, fetching the values that their events lack.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use hashbrown::{HashMap, HashSet};
use roaring::RoaringBitmap;

use super::fold::{self, Prior, Rules, Source, Version};
use super::history::{Found, History};
use super::index::{Identity, KeyIndex};
use super::location::Location;
use super::order::{self, Hashes};
use crate::change::{Column, Event, Key, Op, Position, UnchangedValue};
use crate::changelog::{Place, Projection, Window};
use crate::error::Result;
use crate::table::state::{State, ancestry};
use crate::table::{FileReader, LiveRows, Selection, Slot, Table, runs_to_open};

/// The rows of one snapshot, by key.
pub enum Stored<'a> {
    Nothing,
    Indexed(&'a mut KeyIndex),
    /// An earlier snapshot, which has no index and is seldom asked.
    Scanned(LiveRows),
}

impl Stored<'_> {
    fn live(&self) -> Option<&LiveRows> {
        match self {
            Self::Nothing => None,
            Self::Indexed(index) => Some(&index.live),
            Self::Scanned(live) => Some(live),
        }
    }

    async fn locate(&mut self, table: &Table, identity: &Identity, keys: &[Key]) -> Result<Vec<(Key, Location)>> {
        let live = match self {
            Self::Scanned(live) if !keys.is_empty() => live,
            Self::Indexed(index) => {
                return Ok(index.find(keys)?.into_iter().map(|(asked, location)| (keys[asked], location)).collect());
            }
            _ => return Ok(Vec::new()),
        };
        let (wanted, mut found): (HashSet<&Key>, _) = (keys.iter().collect(), Vec::new());
        for (&slot, file) in &live.files {
            let (mut reader, mut positions) =
                (file.open(table, &identity.columns).await?, file.live_positions().into_iter());
            while let Some(arrays) = reader.next().await? {
                let rows = identity.hash(&arrays).into_iter().zip(&mut positions);
                found.extend(
                    rows.filter(|(key, _)| wanted.contains(key))
                        .map(|(key, position)| (key, Location { slot, position })),
                );
            }
        }
        Ok(found)
    }

    /// Reads `columns` of the rows of `keys`, and only the pages that hold them.
    pub async fn read(
        &mut self,
        table: &Table,
        identity: &Identity,
        keys: &[Key],
        columns: &[Column],
    ) -> Result<(Vec<Vec<ArrayRef>>, HashMap<Key, Place>)> {
        let found = self.locate(table, identity, keys).await?;
        let mut by_file: BTreeMap<Slot, RoaringBitmap> = BTreeMap::new();
        for (_, location) in found.iter() {
            by_file.entry(location.slot).or_default().insert(location.position);
        }
        let Some(live) = self.live() else { return Ok(Default::default()) };
        let (files, mut batches) = (Vec::from_iter(&by_file), Vec::new());
        for files in runs_to_open(table, &files) {
            let read = async |(slot, positions): (&Slot, &RoaringBitmap)| {
                FileReader::open(table, &live.files[slot].entry, columns, Selection::Only(positions))
                    .await?
                    .collect()
                    .await
            };
            let reads: Vec<_> = files.iter().map(|file| read(*file)).collect();
            batches.extend(try_join_all(reads).await?);
        }
        let batch_of: HashMap<Slot, usize> = by_file.keys().copied().zip(0..).collect();
        let place = |location: &Location| {
            (batch_of[&location.slot], by_file[&location.slot].rank(location.position) as usize - 1)
        };
        Ok((batches, found.iter().map(|(key, location)| (*key, place(location))).collect()))
    }
}

pub struct Assembler<'a> {
    pub table: &'a Table,
    pub columns: &'a [Column],
    pub history: History<'a>,
    pub window: &'a Window,
    pub stored: Stored<'a>,
    /// Each event and column for which the stream does not give the value.
    pub unfilled: Vec<(usize, usize)>,
}

type Fetched<K> = (Vec<Vec<ArrayRef>>, HashMap<K, Place>);

impl<'a> Assembler<'a> {
    /// One array for each of the table's columns.
    pub async fn rows(&mut self, versions: &[&Version]) -> Result<Vec<ArrayRef>> {
        let sources = || {
            versions
                .iter()
                .flat_map(|version| &version.fills)
                .flat_map(|(column, sources)| sources.iter().map(move |source| (*column, *source)))
        };
        let mut filled: Vec<usize> =
            versions.iter().flat_map(|version| &version.fills).map(|(column, _)| *column).collect();
        filled.sort_unstable();
        filled.dedup();
        let keys: HashSet<Key> = sources()
            .filter_map(|(_, source)| if let Source::Stored(key) = source { Some(key) } else { None })
            .collect();
        let stored_columns: Vec<Column> = filled.iter().map(|column| self.columns[*column].clone()).collect();
        let stored = self
            .stored
            .read(self.table, self.history.identity, &keys.into_iter().collect::<Vec<_>>(), &stored_columns)
            .await?;
        let positions: HashSet<Position> = sources()
            .filter_map(|(_, source)| if let Source::Departed(position) = source { Some(position) } else { None })
            .collect();
        // The delete has the time of the insert that it is paired with, which a row's last event need not be.
        let events = if positions.is_empty() { &[] } else { self.window.events.as_slice() };
        let inserts = events.iter().filter(|event| event.position.is_some_and(|own| positions.contains(&own)));
        let since_ms = inserts.map(|event| event.source_order().ts_ms).min();
        let departed = self.departed(positions, since_ms).await?;
        let count = self.columns.len();
        let column = |column: usize| match filled.binary_search(&column) {
            Ok(among_filled) => self.fill(versions, column, (&stored, among_filled), &departed),
            Err(_) => self.window.gather(column, versions.iter().map(|version| version.event)),
        };
        (0..count).map(column).collect()
    }

    fn fill(
        &mut self,
        versions: &[&Version],
        column: usize,
        (stored, stored_column): (&Fetched<Key>, usize),
        departed: &Fetched<Position>,
    ) -> Result<ArrayRef> {
        let null = new_null_array(&self.columns[column].kind.arrow_type(), 1);
        let own = self.window.batches.iter().map(|batch| batch[column].as_ref());
        let arrays: Vec<&dyn Array> = own
            .chain(stored.0.iter().map(|batch| batch[stored_column].as_ref()))
            .chain(departed.0.iter().map(|batch| batch[column].as_ref()))
            .chain([null.as_ref()])
            .collect();
        let (first_stored, first_departed) = (self.window.batches.len(), self.window.batches.len() + stored.0.len());
        let locate = |source: &Source| match source {
            Source::Event(event) => Some(self.window.places[*event]),
            Source::Stored(key) => stored.1.get(key).map(|(batch, row)| (first_stored + batch, *row)),
            Source::Departed(position) => departed.1.get(position).map(|(batch, row)| (first_departed + batch, *row)),
        };
        let mut place = |version: &&Version| {
            let Some((_, sources)) = version.fills.iter().find(|(filled, _)| *filled == column) else {
                return self.window.places[version.event];
            };
            let (event, null) = (&self.window.events[version.event], (arrays.len() - 1, 0));
            let found = sources.iter().filter_map(locate).find(|(array, row)| arrays[*array].is_valid(*row));
            let Some(unchanged) = unchanged_value(event, &self.columns[column].name) else {
                return found.unwrap_or(null);
            };
            let (place, is_known) = match unchanged {
                UnchangedValue::Placeholder => {
                    (found, found.is_some() && !event.schema.as_ref().is_some_and(|own| own.is_mongodb()))
                }
                UnchangedValue::Null => (None, !found.is_some_and(|(array, row)| may_be_toasted(arrays[array], row))),
                UnchangedValue::UnsetCell => (found, true),
            };
            if !is_known {
                self.unfilled.push((version.event, column));
            }
            place.unwrap_or(null)
        };
        Ok(arrow::compute::interleave(&arrays, &versions.iter().map(&mut place).collect::<Vec<_>>())?)
    }

    /// The rows that earlier cuts deleted at these source positions. Each such cut is folded again, on the snapshot
    /// before it. Where that has expired, the key's events in the changelog are folded from an empty table.
    fn departed(
        &self,
        mut wanted: HashSet<Position>,
        since_ms: Option<i64>,
    ) -> BoxFuture<'a, Result<Fetched<Position>>> {
        let (table, history) = (self.table, self.history);
        let mut past = Past { table, columns: self.columns, history, fetched: Fetched::default() };
        async move {
            let Some(since_ms) = since_ms else { return Ok(past.fetched) };
            let (mut deletes, mut keys) = (Vec::new(), HashSet::new());
            let note = |event: &Event, key: Option<Key>| {
                if event.op == Op::Delete && event.position.is_some_and(|position| wanted.remove(&position)) {
                    deletes.push(event.clone());
                    keys.extend(key);
                }
                false
            };
            history.search(since_ms, note).await?;
            // The cut may be past the head's, while changes are staged.
            let mut after = State { offsets: history.cut.clone(), ..State::default() };
            let mut snapshots: Vec<_> = ancestry(table.metadata(), table.head()).map(Some).collect();
            if snapshots.last().copied().flatten().is_some_and(|oldest| oldest.sequence_number() <= 1) {
                snapshots.push(None);
            }
            for snapshot in snapshots {
                if deletes.is_empty() {
                    break;
                }
                let known = snapshot.and_then(|_| table.state_at(snapshot).ok());
                let state = known.map_or_else(|| crate::table::profile::origin(table.metadata()), Ok)?;
                let own: Vec<Event> =
                    deletes.extract_if(.., |event| !state.offsets.passed(&event.at, event.offset)).collect();
                if !own.is_empty() {
                    let found = History { cut: &after.offsets, ..history }
                        .search(i64::MIN, |event, _| !state.offsets.passed(&event.at, event.offset))
                        .await?;
                    let stored = Stored::Scanned(LiveRows::load(table, &table.contents_of(snapshot).await?).await?);
                    past.refold(&found, &crate::stored_state::expand(table, state.clone()).await?, stored, &own)
                        .await?;
                }
                after = state;
            }
            if !deletes.is_empty() {
                let found = history.search(i64::MIN, |_, key| key.is_some_and(|key| keys.contains(&key))).await?;
                past.refold(&found, &State::default(), Stored::Nothing, &deletes).await?;
            }
            Ok(past.fetched)
        }
        .boxed()
    }
}

/// How the event stands in for the column's value. None for a soft delete, whose row just keeps what it has.
pub fn unchanged_value(event: &Event, name: &str) -> Option<UnchangedValue> {
    let column = event.schema.iter().flat_map(|schema| &schema.columns).find(|column| column.name == name);
    event.op.writes_row().then(|| column.map_or(UnchangedValue::Placeholder, |column| column.unchanged))
}

/// PostgreSQL moves a row's largest values out of line once the row passes 2 KB. Half of that is taken to be enough.
pub fn may_be_toasted(lists: &dyn Array, row: usize) -> bool {
    let items = lists.as_list_opt::<i32>().map(|lists| lists.value(row));
    items.is_some_and(|items| items.len() * items.data_type().primitive_width().unwrap_or(4).min(8) >= 1024)
}

/// Collects rows as they were when they were deleted.
struct Past<'a> {
    table: &'a Table,
    columns: &'a [Column],
    history: History<'a>,
    fetched: Fetched<Position>,
}

impl Past<'_> {
    async fn refold(&mut self, events: &Found, before: &State, stored: Stored<'_>, deletes: &[Event]) -> Result<()> {
        let (table, columns, history, mut window) = (self.table, self.columns, self.history, Window::default());
        window.load(history.changelog, &Projection::new(history.changelog, columns)?, events).await?;
        let versions = rows_at_deletion(&window, columns, history, before, deletes)?;
        if versions.is_empty() {
            return Ok(());
        }
        let history = History { cut: &before.offsets, ..history };
        let mut assembler = Assembler { table, columns, history, window: &window, stored, unfilled: Vec::new() };
        let rows: Vec<&Version> = versions.iter().map(|(_, version)| version).collect();
        let (batches, places) = &mut self.fetched;
        places.extend(versions.iter().enumerate().map(|(row, (position, _))| (*position, (batches.len(), row))));
        batches.push(assembler.rows(&rows).await?);
        Ok(())
    }
}

/// Folds one past cut, and returns what each of `deletes` removed in it.
fn rows_at_deletion(
    window: &Window,
    columns: &[Column],
    history: History<'_>,
    before: &State,
    deletes: &[Event],
) -> Result<Vec<(Position, Version)>> {
    let keys = window.per_event(0, |arrays| Ok(history.identity.hash_row(arrays)))?;
    let selected = order::select(&window.events, (0..keys.len()).collect(), Hashes::Keys(&keys), &before.fold, false);
    let mut replayed_deletes: Vec<usize> = selected.values().flat_map(|own| own.replayed_deletes.clone()).collect();
    replayed_deletes.sort_unstable();
    let by_name = columns.iter().enumerate().map(|(at, column)| (column.name.as_str(), at)).collect();
    let rules = Rules {
        columns: &by_name,
        cleared: selected.values().all(|own| !own.barriers.is_empty()),
        kept_by_deletes: None,
        picks_rows: false,
        ranks: None,
        replayed_deletes: &replayed_deletes,
        notes_departures: true,
        first_applied: keys.len(),
        skipped: &mut before.fold.values().flat_map(|memory| &memory.skipped).copied().collect(),
    };
    let folded = fold::fold(&window.events, &keys, &order::join(&window.events, selected.values()), rules);
    let version = |row: &Prior| Version {
        event: 0,
        fills: (0..columns.len()).map(|column| (column, row.sources(column))).collect(),
    };
    Ok(deletes
        .iter()
        .filter_map(|delete| Some((delete.position?, version(&folded.departed.get(&delete.position)?.row))))
        .collect())
}
