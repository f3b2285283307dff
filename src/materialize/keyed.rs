//! Applies one cut to a table with a key.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use hashbrown::HashMap;
use iceberg::spec::Struct;

use super::assemble::{Assembler, Stored};
use super::deletes::{Touched, remove_rows};
use super::fold::{self, Change, Prior, Ranks, Rules, Source, Version};
use super::history::LateEvents;
use super::index::KeyIndex;
use super::location::Location;
use super::needed::Deletes;
use super::order::{self, Selected};
use super::round::{Draft, Round};
use crate::change::{Event, FoldMemory, Key, Op, RecordFormat, render};
use crate::changelog::Window;
use crate::config::{DELETED_COLUMN, DeleteFormat, MetadataColumn, TableSettings};
use crate::error::Result;
use crate::safeguard::Safeguard;
use crate::stored_state::positions;
use crate::table::delete_files::write_keys;
use crate::table::{PartitionKey, TableWriter};

/// A row that takes values from the table can be far larger than its event, so chunks start small and go by the size of
/// the last.
const FIRST_CHUNK_ROWS: usize = 128;
const MAX_CHUNK_ROWS: usize = 8192;

/// One topic's share of a cut.
struct TopicEvents {
    /// The indexes of the events that apply, in order.
    order: Vec<usize>,
    replayed_deletes: Vec<usize>,
    /// Whether a truncate removes all rows that the topic has in the table.
    is_truncated: bool,
}

impl Round<'_> {
    /// Each topic is ordered and folded by itself. Their changes then go into the same files.
    pub async fn apply_keyed(&mut self, window: &mut Window) -> Result<Draft> {
        let mut keys = window.per_event(0, |arrays| Ok(self.identity.hash_row(arrays)))?;
        let (mut topics, first_applied) = (BTreeMap::new(), keys.len());
        for (topic, events) in window.by_topic() {
            let before = self.memory.remove(&topic).unwrap_or_default();
            let mut selected = order::select(&window.events, events, Some(&keys), &before);
            let order = self.with_overtaking_events(window, &mut keys, &topic, &before, &mut selected).await?;
            let Selected { mut replayed_deletes, barriers, memory, .. } = selected;
            replayed_deletes.sort_unstable();
            self.memory.insert(topic.clone(), memory);
            topics.insert(topic, TopicEvents { order, replayed_deletes, is_truncated: !barriers.is_empty() });
        }
        let truncated: BTreeSet<&str> =
            topics.iter().filter(|(_, own)| own.is_truncated).map(|(topic, _)| &**topic).collect();
        let mut draft = self.draft(!truncated.is_empty() && !self.settings.keyed_by_topic());
        if !truncated.is_empty() && !draft.cleared {
            draft.deleted = self.rows_of_topics(&truncated).await?;
        }
        let mut ranks = self.ranks(window, &keys, &truncated).await?;
        let changes = self.fold_topics(window, &keys, &topics, first_applied, ranks.as_mut());
        let old_rows =
            if draft.cleared { Vec::new() } else { self.remove_old_rows(window, &changes, &mut draft).await? };
        self.write_rows(window, &changes, &old_rows, &mut draft).await?;
        draft.gone = changes.iter().filter(|change| change.row == Prior::Absent).map(|change| change.key).collect();
        Ok(draft)
    }

    fn fold_topics(
        &self,
        window: &Window,
        keys: &[Key],
        topics: &BTreeMap<Arc<str>, TopicEvents>,
        first_applied: usize,
        mut ranks: Option<&mut Ranks>,
    ) -> Vec<Change> {
        let is_own = |name: &str| {
            name == DELETED_COLUMN || self.settings.metadata_columns.iter().any(|fact| fact.column_name() == name)
        };
        let kept: Vec<usize> = (0..self.columns.len())
            .filter(|at| !self.identity.places.contains(at) && !is_own(&self.columns[*at].name))
            .collect();
        let mut by_name: HashMap<&str, usize> =
            self.columns.iter().enumerate().map(|(at, column)| (column.name.as_str(), at)).collect();
        // Events name the columns that they lack as those were called then.
        by_name.extend(self.settings.renamed.iter().filter_map(|(old, new)| {
            Some((old.as_str(), self.columns.iter().position(|column| column.name == *new)?))
        }));
        let notes_departures = window.events.iter().any(|event| event.op == Op::Create && event.unavailable.is_some());
        let folds = topics.values().map(|topic| {
            let rules = Rules {
                columns: &by_name,
                cleared: topic.is_truncated,
                kept_by_deletes: self.settings.soft_deletes.then_some(&kept),
                ranks: ranks.as_deref_mut(),
                replayed_deletes: &topic.replayed_deletes,
                notes_departures,
                first_applied,
            };
            fold::fold(&window.events, keys, &topic.order, rules).changes
        });
        let join = |mut all: Vec<Change>, mut more: Vec<Change>| {
            all.append(&mut more);
            all
        };
        folds.reduce(join).unwrap_or_default()
    }

    /// The selected events in order, merged with the applied ones that a late event or a late truncate must not undo.
    async fn with_overtaking_events(
        &self,
        window: &mut Window,
        keys: &mut Vec<Key>,
        topic: &str,
        before: &FoldMemory,
        selected: &mut Selected,
    ) -> Result<Vec<usize>> {
        let late: Vec<usize> = order::late(&window.events, &selected.events, before).collect();
        let late_events = || late.iter().map(|at| &window.events[*at]);
        let moves = window.events.iter().filter(|event| event.op == Op::Create && event.unavailable.is_some());
        let summary = late_events().map(|event| event.source_order().ts_ms).min().map(|since_ms| LateEvents {
            since_ms,
            keys: late.iter().map(|at| keys[*at]).collect(),
            delete_positions: late_events()
                .filter(|event| event.op == Op::Delete)
                .filter_map(|event| event.position)
                .collect(),
            move_positions: moves.filter_map(|event| event.position).collect(),
        });
        let deletes = match self.settings {
            TableSettings { order_by: Some(_), .. } => Deletes::ByVersion,
            TableSettings { soft_deletes: true, .. } => Deletes::KeepValues,
            _ => Deletes::RemoveRows,
        };
        // An envelope's tombstone has no place in the source's order, and its delete has done its work.
        let counts = |event: &Event| {
            event.op != Op::Truncate
                && (event.op != Op::Tombstone || self.profile.records != RecordFormat::Envelope)
                && order::survives(event, &selected.barriers, &selected.memory)
        };
        let found = match summary {
            _ if !selected.barriers.is_empty() => self.survivors(topic, before, &selected.barriers, counts).await?,
            Some(late) => self.history(topic).of_keys(late, deletes, counts).await?,
            None => Vec::new(),
        };
        let (new, mut order) = (window.events.len(), std::mem::take(&mut selected.events));
        self.load(window, &found).await?;
        let loaded = new..window.events.len();
        if !loaded.is_empty() {
            keys.extend(window.per_event(new, |arrays| Ok(self.identity.hash_row(arrays)))?);
            order = order::merge(&window.events, order.into_iter().chain(loaded.clone()));
        }
        if deletes != Deletes::ByVersion {
            // An applied event may be a replay that lost to a trimmed one, and must lose again.
            let suspects: Vec<usize> = late.into_iter().chain(loaded).collect();
            self.drop_older_than_trimmed(window, keys, &suspects, &mut order).await?;
        }
        Ok(order)
    }

    /// Takes out of `order` the events whose key has a newer one that the changelog has trimmed.
    async fn drop_older_than_trimmed(
        &self,
        window: &Window,
        keys: &[Key],
        suspects: &[usize],
        order: &mut Vec<usize>,
    ) -> Result<()> {
        let trimmed_ms = self.changelog.state()?.trimmed_ms.filter(|_| Safeguard::LastPositions.holds());
        // A copy does not know how far each partition had got, so any old event may be a late one.
        let suspects = if self.original.is_some() { order.as_slice() } else { suspects };
        let time_ms = |at: &usize| window.events[*at].source_order().ts_ms;
        let suspects = || suspects.iter().filter(|at| Some(time_ms(at)) <= trimmed_ms);
        let Some(since_ms) = suspects().map(time_ms).min() else { return Ok(()) };
        let wanted = suspects().map(|at| keys[*at]).collect();
        let trimmed = positions::last_events(self.original.unwrap_or(self.table), &wanted, since_ms, self.cut).await?;
        order.retain(|at| !trimmed.get(&keys[*at]).is_some_and(|last| last.beats(&window.events[*at])));
        Ok(())
    }

    async fn ranks(&mut self, window: &Window, keys: &[Key], truncated: &BTreeSet<&str>) -> Result<Option<Ranks>> {
        let Some(place) = self.columns.iter().position(|column| Some(&column.name) == self.settings.order_by.as_ref())
        else {
            return Ok(None);
        };
        let column = self.columns[place].clone();
        let converter = RowConverter::new(vec![SortField::new(column.kind.arrow_type())])?;
        let encode = |array: &ArrayRef| {
            Ok(converter
                .convert_columns(std::slice::from_ref(array))?
                .iter()
                .map(|row| Some(row.as_ref().to_vec()))
                .collect::<Vec<_>>())
        };
        let mut events = window.per_event(0, |arrays| encode(&arrays[place]))?;
        for ((rank, event), (batch, row)) in events
            .iter_mut()
            .zip(&window.events)
            .zip(&window.places)
            .filter(|((_, event), _)| !event.op.writes_row() || event.unavailable.is_some())
        {
            // Debezium fills a delete's NOT NULL columns with zeros, which must not count as an `order_by` value.
            let value = render::text(&window.batches[*batch][place], &column.kind, *row);
            let is_invented =
                |text: &str| text.trim_start_matches("1970-01-01").chars().all(|character| "0.:T+".contains(character));
            if event.unavailable().contains(&column.name)
                || (!event.op.writes_row() && value.is_none_or(|text| is_invented(&text)))
            {
                *rank = None;
            }
        }
        let mut stored = HashMap::new();
        let has_row = |(event, _): &(&Event, &Key)| !truncated.contains(&*event.at.topic);
        let keys: Vec<Key> = window.events.iter().zip(keys).filter(has_row).map(|(_, key)| *key).collect();
        if !keys.is_empty() {
            let (table, identity) = (self.table, self.identity);
            let (batches, places) =
                Stored::Indexed(self.index().await?).read(table, identity, &keys, &[column]).await?;
            let ranks: Vec<Vec<Option<Vec<u8>>>> =
                batches.iter().map(|arrays| encode(&arrays[0])).collect::<Result<_>>()?;
            stored.extend(places.into_iter().filter_map(|(key, (batch, row))| Some((key, ranks[batch][row].clone()?))));
        }
        Ok(Some(Ranks { events, stored }))
    }

    /// Returns where each change's old row is, as far as that had to be looked up.
    async fn remove_old_rows(
        &mut self,
        window: &Window,
        changes: &[Change],
        draft: &mut Draft,
    ) -> Result<Vec<(usize, Location)>> {
        let (table, identity, format) = (self.table, self.identity, self.format);
        let key_values = |changes: &mut dyn Iterator<Item = &Change>| {
            let events: Vec<usize> = changes.map(|change| change.event).collect();
            identity
                .places
                .iter()
                .map(|place| window.gather(*place, events.iter().copied()))
                .collect::<Result<Vec<_>>>()
        };
        if (changes.is_empty() && draft.deleted.is_empty()) || self.contents.data().next().is_none() {
            return Ok(Vec::new());
        }
        let needs_old_values = changes
            .iter()
            .filter_map(version_of)
            .flat_map(|version| &version.fills)
            .flat_map(|(_, sources)| sources)
            .any(|source| matches!(source, Source::Stored(_)));
        let spec = table.metadata().default_partition_spec();
        // A truncate rewrites files here, and equality deletes do not reach files of their own commit.
        let deletes_by_key = format == DeleteFormat::Equality && draft.deleted.is_empty();
        if deletes_by_key && spec.fields().is_empty() && self.index.is_none() && !needs_old_values {
            let keys = key_values(&mut changes.iter())?;
            draft.edit.added.push(write_keys(table, &identity.columns, &keys, spec.spec_id(), &Struct::empty()).await?);
            return Ok(Vec::new());
        }
        let index = self.index().await?;
        let found = index.find(&changes.iter().map(|change| change.key).collect::<Vec<_>>())?;
        for (_, location) in found.iter() {
            draft.deleted.entry(location.slot).or_default().insert(location.position);
        }
        if !deletes_by_key {
            return remove_rows(table, &index.live, &draft.deleted, format, &mut draft.edit).await.map(|()| found);
        }
        for (file, own) in by_partition(index, &found) {
            let keys = key_values(&mut own.iter().map(|change| &changes[*change]))?;
            let entry = &index.live.files[&file.slot].entry;
            draft.edit.added.push(
                write_keys(table, &identity.columns, &keys, entry.partition_key.spec_id, entry.file.partition())
                    .await?,
            );
        }
        Ok(found)
    }

    async fn write_rows(
        &mut self,
        window: &Window,
        changes: &[Change],
        old_rows: &[(usize, Location)],
        draft: &mut Draft,
    ) -> Result<()> {
        let mut rows: Vec<(usize, &Version)> =
            changes.iter().enumerate().filter_map(|(at, change)| Some((at, version_of(change)?))).collect();
        let topic_of = |(_, version): &(usize, &Version)| &*window.events[version.event].at.topic;
        rows.sort_unstable_by_key(|(_, version)| version.event);
        // Past events are looked up by topic, so each chunk has the rows of one.
        if self.settings.keyed_by_topic() {
            rows.sort_by_key(topic_of);
        }
        let mut replaced: Vec<Option<Location>> = vec![None; changes.len()];
        for (change, location) in old_rows.iter().filter(|(change, _)| !changes[*change].reborn) {
            replaced[*change] = Some(*location);
        }
        let replaced: Vec<Option<Location>> = rows.iter().map(|(change, _)| replaced[*change]).collect();
        let row_ids =
            match self.index.as_ref().filter(|_| self.table.is_version_3() && replaced.iter().any(Option::is_some)) {
                Some(index) => Some(self.row_ids.of(self.table, &index.live, &replaced, self.budget_bytes).await?),
                None => None,
            };
        let mut writer = TableWriter::new(self.table, self.table.schema().clone(), row_ids.is_some())?;
        let regroups = self.table.arranges_rows();
        let (mut done, mut chunk_rows) = (0, FIRST_CHUNK_ROWS);
        let history = self.history("");
        let stored = self.index.as_mut().filter(|_| !draft.cleared).map_or(Stored::Nothing, Stored::Indexed);
        let mut assembler =
            Assembler { table: self.table, columns: self.columns, history, window, stored, unfilled: BTreeMap::new() };
        let (mut pending, mut pending_keys, mut pending_bytes) = (Vec::new(), Vec::new(), 0);
        while let Some(chunk) = rows[done..].chunks(chunk_rows).next() {
            assembler.history.topic = topic_of(&chunk[0]);
            let chunk = &chunk[..chunk.partition_point(|row| topic_of(row) == assembler.history.topic)];
            let mut arrays = assembler.rows(&chunk.iter().map(|(_, version)| *version).collect::<Vec<_>>()).await?;
            if let Some(ids) = &row_ids {
                // A null sequence number is inherited from this commit.
                arrays.extend([Arc::new(ids.slice(done, chunk.len())), new_null_array(&DataType::Int64, chunk.len())]);
            }
            let bytes: usize = arrays.iter().map(|array| array.get_array_memory_size()).sum();
            (done, pending_bytes) = (done + chunk.len(), pending_bytes + bytes);
            chunk_rows = (chunk.len() * (self.table.settings().row_group_bytes / 2) / bytes.max(1))
                .clamp(1, MAX_CHUNK_ROWS.min(4 * chunk.len()));
            pending.push(arrays);
            pending_keys.extend(chunk.iter().map(|(change, _)| changes[*change].key));
            if !regroups || pending_bytes >= self.budget_bytes / 4 || done == rows.len() {
                writer
                    .write(
                        &crate::table::rewrite::join(&std::mem::take(&mut pending))?,
                        &std::mem::take(&mut pending_keys),
                    )
                    .await?;
                pending_bytes = 0;
            }
        }
        for (column, count) in assembler.unfilled.into_iter().filter(|(_, count)| *count > 0) {
            draft.warn_of_placeholders(&self.columns[column].name, count);
        }
        draft.add_rows(writer.finish().await?);
        Ok(())
    }

    /// The positions of these topics' rows in a table that several share.
    async fn rows_of_topics(&mut self, topics: &BTreeSet<&str>) -> Result<Touched> {
        let column: Vec<_> =
            self.columns.iter().filter(|column| column.name == MetadataColumn::Topic.column_name()).cloned().collect();
        let (table, mut touched) = (self.table, Touched::new());
        for (slot, file) in &self.index().await?.live.files {
            let (mut reader, mut positions) = (file.open(table, &column).await?, file.live_positions().into_iter());
            while let Some(arrays) = reader.next().await? {
                for (topic, position) in arrays[0].as_string::<i32>().iter().zip(&mut positions) {
                    if topic.is_some_and(|topic| topics.contains(topic)) {
                        touched.entry(*slot).or_default().insert(position);
                    }
                }
            }
        }
        Ok(touched)
    }
}

fn version_of(change: &Change) -> Option<&Version> {
    if let Prior::Version(version) = &change.row { Some(version) } else { None }
}

/// The changes whose old rows are in each partition, with one row's location to name the partition.
fn by_partition(index: &KeyIndex, found: &[(usize, Location)]) -> Vec<(Location, Vec<usize>)> {
    let mut places: HashMap<&PartitionKey, usize> = HashMap::new();
    let mut groups = Vec::new();
    for (change, location) in found {
        let place = *places.entry(&index.live.files[&location.slot].entry.partition_key).or_insert(groups.len());
        if place == groups.len() {
            groups.push((*location, Vec::new()));
        }
        groups[place].1.push(*change);
    }
    groups
}
