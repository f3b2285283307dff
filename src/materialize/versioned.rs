//! Applies one cut to a history table, which keeps a row for each version.
//!
//! Its rows are indexed by their key and `_valid_to`. An event has null there, and so finds the current version.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, TimestampMicrosecondArray, new_null_array};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use hashbrown::{HashMap, HashSet};

use super::deletes::{Touched, remove_rows};
use super::doubts::split_off;
use super::fold::{Change, Prior};
use super::keyed::lacking_value;
use super::late_versions::{Hashed, Refold};
use super::location::Location;
use super::order::{self, Hashes};
use super::round::{Draft, Round};
use super::sources;
use super::version_events::correct_ends;
use super::versions::{self, Chain, Comparer, Rules, Values, Version};
use crate::change::{Event, Flag, Key, Op};
use crate::changelog::{Place, Window};
use crate::config::{IS_CURRENT, VALID_FROM, VALID_TO, VERSION_COLUMNS};
use crate::error::Result;
use crate::table::{Contents, Edit, FileReader, Selection, TableWriter, runs_to_open};

const CHUNK_ROWS: usize = 8192;
/// About how much larger rows are in memory than in a file.
const COMPRESSION: u64 = 4;
const FEWEST_EVENTS: usize = 256;

fn times(millis: impl Iterator<Item = Option<i64>>) -> ArrayRef {
    Arc::new(
        millis
            .map(|own| Some(own?.saturating_mul(1000)))
            .collect::<TimestampMicrosecondArray>()
            .with_timezone("+00:00"),
    )
}

/// How many events a cut may have. Each can need its stored row whole, however small it is itself.
pub fn most_events(contents: &Contents, budget_bytes: usize) -> usize {
    let sizes = contents.data().map(|entry| (entry.bytes(), entry.rows()));
    let (bytes, rows) = sizes.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
    let row_bytes = (COMPRESSION * bytes / rows.max(1)).max(1);
    (budget_bytes / row_bytes as usize).max(FEWEST_EVENTS)
}

fn add(rows: &mut Touched, location: Location) {
    rows.entry(location.slot).or_default().insert(location.position);
}

impl Round<'_> {
    fn place_of(&self, name: &str) -> usize {
        self.columns.iter().position(|column| column.name == name).unwrap_or_default()
    }

    pub async fn apply_versioned(&mut self, window: &mut Window) -> Result<Draft> {
        let (topics, mut draft, mut written) = (window.by_topic(), Draft::default(), Vec::new());
        let (first_applied, mut hashed) = (window.events.len(), Hashed { window, keys: Vec::new(), rows: Vec::new() });
        self.hash_new_events(&mut hashed)?;
        for (topic, mut events) in topics {
            self.drop_unidentified_deletes(hashed.window, &mut events);
            self.drop_routed_tombstones(hashed.window, &hashed.keys, &topic, &mut events).await?;
            let selected = order::select(
                &hashed.window.events,
                events,
                Hashes::Versions(&hashed.keys),
                self.memory,
                self.has_rows(),
            );
            let (mut order, refolds) = self.order_versions(&mut hashed, &topic, &selected).await?;
            self.memory.extend(selected.into_iter().map(|(name, own)| (name, own.memory)));
            let displacing = self.follow_shifted_keys(hashed.window, &hashed.keys, &mut order).await?;
            let mut chains = self.load_chains(&mut hashed, &order, refolds, &mut draft).await?;
            let overwrites = self.fold_versions(&hashed, &topic, &order, first_applied, &mut chains);
            self.check_chains(&hashed, &chains, &overwrites, &displacing).await?;
            self.follow_doubts(hashed.window, &chains, &mut draft);
            for version in chains.values().flat_map(|chain| &chain.versions).filter(|version| version.has_changed) {
                version.stored.inspect(|location| add(&mut draft.deleted, *location));
            }
            self.truncate_other_rows(hashed.window, order.iter().filter(|at| **at < first_applied), &draft.deleted)
                .await?;
            let is_gone = |chain: &Chain| chain.versions.last().is_none_or(|last| last.to_ms.is_some());
            draft.gone.extend(chains.iter().filter(|(_, chain)| is_gone(chain)).map(|(key, _)| *key));
            written.extend(chains.into_values().flat_map(|chain| chain.versions).filter(|version| version.has_changed));
        }
        written.sort_unstable_by_key(|version| version.values.row);
        self.write_versions(hashed.window, &written, &mut draft).await?;
        if self.may_commit(&mut draft) {
            let (table, format, edit) = (self.table, self.format, draft.deletes.insert(Edit::default()));
            if !draft.deleted.is_empty() {
                remove_rows(table, self.live().await?, &draft.deleted, format, edit).await?;
            }
        }
        Ok(draft)
    }

    /// Adds the rows to the window's batches, and returns their places there.
    async fn read_rows(&mut self, window: &mut Window, rows: &Touched) -> Result<HashMap<(u32, u32), Place>> {
        let (table, columns, mut places) = (self.table, self.columns, HashMap::new());
        if rows.is_empty() {
            return Ok(places);
        }
        let (live, files) = (self.live().await?, Vec::from_iter(rows));
        for files in runs_to_open(table, &files) {
            let read = async |(slot, positions): (&crate::table::Slot, &roaring::RoaringBitmap)| {
                FileReader::open(table, &live.files[slot].entry, columns, Selection::Only(positions))
                    .await?
                    .collect()
                    .await
            };
            let reads: Vec<_> = files.iter().map(|file| read(*file)).collect();
            for ((slot, positions), arrays) in files.iter().zip(futures::future::try_join_all(reads).await?) {
                places.extend(
                    positions.iter().enumerate().map(|(row, own)| ((slot.0, own), (window.batches.len(), row))),
                );
                window.batches.push(arrays);
            }
        }
        Ok(places)
    }

    /// A chain for each key of `order`, with the version that is current before its first event there.
    async fn load_chains(
        &mut self,
        hashed: &mut Hashed<'_>,
        order: &[usize],
        refolds: HashMap<Key, Refold>,
        draft: &mut Draft,
    ) -> Result<HashMap<Key, Chain>> {
        let (events, mut chains) = (&hashed.window.events, HashMap::<Key, Chain>::new());
        let mut closes: HashSet<(Option<Key>, i64)> = HashSet::new();
        let mut refolded: HashMap<Key, Vec<&Event>> = HashMap::new();
        for (event, key) in
            order.iter().map(|at| (&events[*at], Some(hashed.keys[*at]).filter(|_| events[*at].op != Op::Truncate)))
        {
            closes.extend((!refolds.is_empty() && !event.leaves_row()).then(|| (key, event.source_order().ts_ms)));
            if let Some(key) = key.filter(|key| refolds.contains_key(key)) {
                refolded.entry(key).or_default().push(event);
            }
            if let Some(chain) = key.map(|key| chains.entry(key).or_default()).filter(|_| event.source.is_some()) {
                chain.source.clone_from(&event.source);
            }
        }
        let mut current: Vec<(Key, Location, bool)> = Vec::new();
        for (key, Refold { since_ms, versions }) in refolds {
            let (chain, first) =
                (chains.entry(key).or_default(), versions.partition_point(|own| own.from_ms < since_ms));
            chain.refolded_ms = Some(since_ms);
            let open = first.checked_sub(1).filter(|last| versions[*last].to_ms.is_none_or(|to_ms| to_ms >= since_ms));
            current.extend(open.map(|at| (key, versions[at].location, versions[at].to_ms.is_some())));
            for at in open.unwrap_or(first)..versions.len() {
                let end_ms =
                    versions[at].to_ms.filter(|to_ms| versions.get(at + 1).is_none_or(|next| next.from_ms > *to_ms));
                chain
                    .ends_ms
                    .extend(end_ms.filter(|ms| !closes.contains(&(Some(key), *ms)) && !closes.contains(&(None, *ms))));
            }
            if let Some(events) = refolded.remove(&key)
                && let Some(snapshot) =
                    self.memory.get(&sources::name_of(self.memory, events[0])).and_then(|memory| memory.snapshot)
            {
                correct_ends(&mut chain.ends_ms, since_ms, &snapshot, &events);
            }
            for version in &versions[first..] {
                add(&mut draft.deleted, version.location);
            }
        }
        drop(refolded);
        let keys: Vec<Key> =
            chains.iter().filter(|(_, chain)| chain.refolded_ms.is_none()).map(|(key, _)| *key).collect();
        if self.has_rows() && !keys.is_empty() {
            let found = self.index_for(hashed.window).await?.find(&keys)?;
            current.extend(found.into_iter().map(|(asked, location)| (keys[asked], location, false)));
        }
        let mut rows = Touched::new();
        for (_, location, _) in &current {
            add(&mut rows, *location);
        }
        let (places, from) = (self.read_rows(hashed.window, &rows).await?, self.place_of(VALID_FROM));
        for (key, location, has_changed) in current {
            let row = places[&(location.slot.0, location.position)];
            let from_ms =
                hashed.window.batches[row.0][from].as_primitive::<TimestampMicrosecondType>().value(row.1) / 1000;
            let values = Values { row, fills: Vec::new() };
            let version = Version { values, from_ms, to_ms: None, stored: Some(location), has_changed, event: None };
            let chain = chains.entry(key).or_default();
            chain.stored_row = Some((location, row));
            chain.versions.push(version);
        }
        Ok(chains)
    }

    /// Returns the inserts over rows of the same fold.
    fn fold_versions(
        &mut self,
        hashed: &Hashed<'_>,
        topic: &Arc<str>,
        order: &[usize],
        first_applied: usize,
        chains: &mut HashMap<Key, Chain>,
    ) -> Vec<(usize, usize)> {
        let window = &*hashed.window;
        let all = Comparer::new(self.source_columns(), &window.batches);
        let places = |names: &Vec<String>| names.iter().map(|name| self.place_of(name)).collect();
        let tracked = self.settings.track.as_ref().map(|names| Comparer::new(places(names), &window.batches));
        let has_several_sources = sources::has_several(self.memory, topic);
        let (by_name, stored) = (self.places_by_name(), &mut self.memory.entry(topic.clone()).or_default().skipped);
        let mut skipped: HashSet<Key> = stored.drain(..).collect();
        let mut rules = Rules {
            columns: self.columns,
            by_name: &by_name,
            all: &all,
            tracked: tracked.as_ref(),
            first_applied,
            has_several_sources,
            skipped: &mut skipped,
        };
        let found = versions::fold(window, &hashed.keys, order, chains, &mut rules);
        stored.extend(skipped);
        stored.sort_unstable();
        let applied = order.iter().copied().filter(|at| *at >= first_applied && window.events[*at].op.writes_row());
        let doubted: HashSet<usize> =
            applied.filter(|at| self.staged.doubts.forget_event(&window.events[*at])).collect();
        // No later event replaces a version, so the doubt is tied to its event and not to its row.
        for (at, column) in found.unfilled.into_iter().filter(|(at, _)| *at < first_applied || doubted.contains(at)) {
            let doubt = lacking_value(&window.events[at], self.memory, &self.columns[column].name);
            if !self.takes_loss(doubt.cause, 1) {
                self.staged.doubts.add_event(doubt, &window.events[at]);
            }
            self.staged.is_provisional = true;
        }
        found.overwrites
    }

    /// A stored row that an event confirms is in doubt no more. A doubt about a value passes on with that value.
    fn follow_doubts(&mut self, window: &Window, chains: &HashMap<Key, Chain>, draft: &mut Draft) {
        if self.staged.doubts.is_empty() {
            return;
        }
        let mut confirmed = Touched::new();
        for (key, chain) in chains {
            let current = chain.versions.last().filter(|version| version.to_ms.is_none());
            let Some((current, (location, place))) = current.zip(chain.stored_row) else { continue };
            if current.has_changed {
                let kept = (0..self.columns.len()).filter(|column| current.values.place_of(*column) == Some(place));
                let doubts =
                    kept.filter_map(|column| self.staged.doubts.of_value(location, &self.columns[column].name));
                draft.doubted.extend(doubts.map(|doubt| (doubt.clone(), *key)));
            } else if current.event.is_some_and(|at| window.events[at].unavailable.is_none()) {
                add(&mut confirmed, location);
            }
        }
        self.staged.doubts.forget_rows(&confirmed);
    }

    /// Looks for the same signs of lost or unidentified changes as in a current table.
    async fn check_chains(
        &mut self,
        hashed: &Hashed<'_>,
        chains: &HashMap<Key, Chain>,
        overwrites: &[(usize, usize)],
        displacing: &HashSet<usize>,
    ) -> Result<()> {
        let (events, mut firsts) = (&hashed.window.events, BTreeMap::new());
        for (key, chain) in chains.iter().filter(|(_, chain)| chain.refolded_ms.is_none()) {
            let Some(first) = chain.first else { continue };
            let stored = chain.versions.first().filter(|own| own.stored.is_some());
            // A truncate of this cut may have closed it before the event.
            let is_open = |own: &&Version| own.to_ms.is_none_or(|to_ms| to_ms >= events[first].source_order().ts_ms);
            match stored.filter(is_open).and_then(|version| version.stored) {
                Some(location) => _ = firsts.insert(first, (*key, location)),
                None if events[first].has(Flag::NoOldKey) => self.doubt_unidentified(&events[first]),
                None => {}
            }
        }
        let change = |(first, (key, _)): (&usize, &(Key, Location))| Change::of_event(*key, *first, Prior::Absent);
        let changes: Vec<Change> = firsts.iter().map(change).collect();
        let old_rows: Vec<(usize, Location)> = firsts.values().map(|(_, location)| *location).enumerate().collect();
        self.check_overwrites(hashed.window, &hashed.keys, overwrites, (&changes, &old_rows), displacing).await
    }

    /// Closes the current versions of the keys that the cut has no event for, where it has a truncate.
    async fn truncate_other_rows(
        &mut self,
        window: &Window,
        new: impl Iterator<Item = &usize>,
        replaced: &Touched,
    ) -> Result<()> {
        let mut emptied = HashSet::new();
        for event in new.map(|at| &window.events[*at]).filter(|event| event.op == Op::Truncate).collect::<Vec<_>>() {
            let name = sources::name_of(self.memory, event);
            if self.has_rows() && emptied.insert(name.clone()) {
                let mut rows = self.current_rows_of(&name).await?;
                split_off(&mut rows, replaced);
                self.close_versions(rows, event.source_order().ts_ms).await?;
            }
        }
        Ok(())
    }

    /// Stages these current versions as closed.
    pub async fn close_versions(&mut self, rows: Touched, time_ms: i64) -> Result<()> {
        let [from, to, is_current] = VERSION_COLUMNS.map(|name| self.place_of(name));
        let close = |mut arrays: Vec<ArrayRef>| {
            let starts = arrays[from].as_primitive::<TimestampMicrosecondType>().iter();
            arrays[to] = times(starts.map(|micros| Some(micros.map_or(time_ms, |own| time_ms.max(own / 1000)))));
            arrays[is_current] = Arc::new(BooleanArray::from(vec![false; arrays[from].len()]));
            Ok(arrays)
        };
        self.staged.doubts.forget_rows(&rows);
        self.rewrite(rows, &close).await
    }

    async fn write_versions(&mut self, window: &Window, versions: &[Version], draft: &mut Draft) -> Result<()> {
        let replaced: Vec<Option<Location>> = versions.iter().map(|version| version.stored).collect();
        let row_ids =
            match self.index.as_ref().filter(|_| self.table.is_version_3() && replaced.iter().any(Option::is_some)) {
                Some(index) => Some(self.row_ids.of(self.table, &index.live, &replaced, self.budget_bytes).await?),
                None => None,
            };
        let mut writer = TableWriter::new(self.table, self.table.schema().clone(), row_ids.is_some())?;
        let chunk_rows = if self.table.arranges_rows() { versions.len().max(1) } else { CHUNK_ROWS };
        for (number, chunk) in versions.chunks(chunk_rows).enumerate() {
            let array = |(column, name): (usize, &str)| match name {
                VALID_FROM => Ok(times(chunk.iter().map(|version| Some(version.from_ms)))),
                VALID_TO => Ok(times(chunk.iter().map(|version| version.to_ms))),
                IS_CURRENT => {
                    Ok(Arc::new(chunk.iter().map(|own| Some(own.to_ms.is_none())).collect::<BooleanArray>()) as _)
                }
                _ => {
                    let null = new_null_array(&self.columns[column].kind.arrow_type(), 1);
                    let sources: Vec<&dyn Array> =
                        window.batches.iter().map(|own| &*own[column]).chain([&*null]).collect();
                    let place = |version: &Version| version.values.place_of(column).unwrap_or((sources.len() - 1, 0));
                    arrow::compute::interleave(&sources, &chunk.iter().map(place).collect::<Vec<_>>())
                }
            };
            let names = self.columns.iter().map(|column| column.name.as_str()).enumerate();
            let mut arrays: Vec<ArrayRef> = names.map(array).collect::<Result<_, _>>()?;
            let keys = self.identity.hash_row(&arrays);
            if let Some(ids) = &row_ids {
                // A null sequence number is inherited from this commit.
                arrays.extend([
                    Arc::new(ids.slice(number * chunk_rows, chunk.len())),
                    new_null_array(&DataType::Int64, chunk.len()),
                ]);
            }
            writer.write(&arrays, &keys).await?;
        }
        draft.written = writer.finish().await?;
        Ok(())
    }
}
