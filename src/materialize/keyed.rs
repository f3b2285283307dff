//! Applies one cut to a table with a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, new_null_array};
use arrow::datatypes::DataType;
use futures::future::try_join_all;
use hashbrown::{HashMap, HashSet};
use iceberg::spec::Struct;

use super::assemble::{Assembler, Stored};
use super::deletes::{remove_rows, small_files_at_once};
use super::doubts::{Doubt, add_to};
use super::fold::{self, Change, Folded, Prior, Ranks, Rules, Source, Version};
use super::index::KeyIndex;
use super::location::Location;
use super::order::{self, Hashes};
use super::round::{Draft, Round, unavailable_value};
use super::{shared_rows, sources};
use crate::change::{Cause, Event, Flag, Key, Op};
use crate::changelog::Window;
use crate::config::DeleteFormat;
use crate::error::Result;
use crate::table::delete_files::write_keys;
use crate::table::{Edit, PartitionKey, Sharing, TableWriter};

/// A row that takes values from the table can be far larger than its event, so chunks start small and go by the size of
/// the last.
const FIRST_CHUNK_ROWS: usize = 128;
const MAX_CHUNK_ROWS: usize = 8192;

/// One topic's share of a cut.
#[derive(Default)]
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
        let (mut topics, mut draft, first_applied) = (BTreeMap::new(), Draft::default(), keys.len());
        let mut displacing = HashSet::new();
        for (topic, events) in window.by_topic() {
            let mut own = self.order_topic(window, &mut keys, &topic, events, &mut draft).await?;
            displacing.extend(self.follow_shifted_keys(window, &keys, &mut own.order).await?);
            topics.insert(topic, own);
        }
        let mut ranks = self.ranks(window, &keys, &draft).await?;
        let Folded { mut changes, overwrites, .. } =
            self.fold_topics(window, &keys, &topics, first_applied, ranks.as_mut());
        let mut old_rows = if draft.cleared { None } else { self.find_old_rows(window, &changes).await? };
        if let Some(old_rows) = &mut old_rows {
            old_rows.retain(|(_, location)| !draft.removes(*location));
        }
        let found = old_rows.as_deref().unwrap_or_default();
        for (at, change) in changes.iter_mut().enumerate().filter(|(_, change)| change.marks_stored_row) {
            if found.binary_search_by_key(&at, |own| own.0).is_err() {
                change.row = Prior::Absent;
            }
        }
        self.check_overwrites(window, &keys, &overwrites, (&changes, found), &displacing).await?;
        let lacks_old_key = |at: &usize| window.events[changes[*at].first].has(Flag::NoOldKey);
        for at in
            (0..changes.len()).filter(lacks_old_key).filter(|at| found.binary_search_by_key(at, |own| own.0).is_err())
        {
            self.doubt_unidentified(&window.events[changes[at].first]);
        }
        // A truncate rewrites files, and equality deletes do not reach files of their own commit.
        let deletes_by_key = self.format == DeleteFormat::Equality && draft.deleted.is_empty();
        for (_, location) in found {
            draft.deleted.entry(location.slot).or_default().insert(location.position);
        }
        self.write_rows(window, &keys, &changes, found, &mut draft).await?;
        draft.gone = changes.iter().filter(|change| change.row == Prior::Absent).map(|change| change.key).collect();
        if !self.may_commit(&mut draft) {
            // Staged deletes name positions.
            for (_, location) in self
                .index()
                .await?
                .find(&changes.iter().filter(|_| old_rows.is_none()).map(|own| own.key).collect::<Vec<_>>())?
            {
                draft.deleted.entry(location.slot).or_default().insert(location.position);
            }
        } else {
            let (table, format, edit) = (self.table, self.format, draft.deletes.insert(Edit::default()));
            if deletes_by_key && !draft.cleared {
                self.delete_by_key(window, &changes, old_rows.as_deref(), edit).await?;
            } else if !draft.deleted.is_empty() {
                remove_rows(table, self.live().await?, &draft.deleted, format, edit).await?;
            }
        }
        Ok(draft)
    }

    /// Brings the topic's memories up to date, and adds the rows that its truncates remove to the draft.
    async fn order_topic(
        &mut self,
        window: &mut Window,
        keys: &mut Vec<Key>,
        topic: &Arc<str>,
        mut events: Vec<usize>,
        draft: &mut Draft,
    ) -> Result<TopicEvents> {
        self.drop_unidentified_deletes(window, &mut events);
        self.drop_routed_tombstones(window, keys, topic, &mut events).await?;
        let selected = order::select(&window.events, events, Hashes::Keys(keys), self.memory, self.has_rows());
        let mut order = self.with_overtaking_events(window, keys, topic, &selected).await?;
        self.keep_own_keys(window, &mut order)?;
        self.drop_outdated_by_other_topics(window, keys, topic, &mut order).await?;
        let (mut own, has_several) =
            (TopicEvents { order, ..TopicEvents::default() }, sources::has_several(self.memory, topic));
        for (name, selected) in selected {
            self.refuse_shared_truncate(topic, &selected)?;
            own.replayed_deletes.extend(selected.replayed_deletes);
            self.memory.insert(name.clone(), selected.memory);
            if selected.barriers.is_empty() {
                continue;
            }
            own.is_truncated = !has_several;
            if has_several || self.settings.keyed_by_topic() {
                add_to(&mut draft.deleted, &self.rows_of(&name).await?);
            } else {
                draft.cleared = true;
            }
        }
        own.replayed_deletes.sort_unstable();
        Ok(own)
    }

    fn fold_topics(
        &mut self,
        window: &Window,
        keys: &[Key],
        topics: &BTreeMap<Arc<str>, TopicEvents>,
        first_applied: usize,
        mut ranks: Option<&mut Ranks>,
    ) -> Folded {
        let mut kept = self.source_columns();
        kept.retain(|at| !self.identity.places.contains(at));
        let by_name = self.places_by_name();
        let notes_departures = window.events.iter().any(|event| event.op == Op::Create && event.unavailable.is_some());
        let mut all = Folded::default();
        for (name, topic) in topics {
            let stored = &mut self.memory.entry(name.clone()).or_default().skipped;
            let mut skipped: HashSet<Key> = stored.drain(..).filter(|_| !topic.is_truncated).collect();
            let rules = Rules {
                columns: &by_name,
                cleared: topic.is_truncated,
                kept_by_deletes: self.settings.soft_deletes.then_some(&kept),
                picks_rows: self.settings.shaping.picks_rows(),
                ranks: ranks.as_deref_mut(),
                replayed_deletes: &topic.replayed_deletes,
                notes_departures,
                first_applied,
                skipped: &mut skipped,
            };
            let mut folded = fold::fold(&window.events, keys, &topic.order, rules);
            stored.extend(skipped);
            stored.sort_unstable();
            if all.changes.is_empty() {
                all = folded;
            } else {
                all.changes.append(&mut folded.changes);
                all.overwrites.append(&mut folded.overwrites);
            }
        }
        all
    }

    /// Where each change's old row is. None where equality deletes make it needless to look.
    async fn find_old_rows(&mut self, window: &Window, changes: &[Change]) -> Result<Option<Vec<(usize, Location)>>> {
        if changes.is_empty() || !self.has_rows() {
            return Ok(Some(Vec::new()));
        }
        let needs_old_row = |change: &Change| {
            let (first, mut fills) =
                (&window.events[change.first], version_of(change).into_iter().flat_map(|own| &own.fills));
            // A stored row would show a lost delete, or that the Kafka key is not unique.
            let expects_no_row = (first.op == Op::Create && first.is_streamed()) || first.is_in_full_snapshot();
            (expects_no_row && self.settings.key.is_none())
                || first.has(Flag::NoOldKey)
                || change.marks_stored_row
                // Most such events are of rows that the table never had.
                || window.events[change.event].has(Flag::LeftOut)
                || fills.any(|(_, sources)| sources.iter().any(|source| matches!(source, Source::Stored(_))))
        };
        let is_partitioned = !self.table.metadata().default_partition_spec().fields().is_empty();
        if self.format == DeleteFormat::Equality
            && !is_partitioned
            && self.index.is_none()
            && !changes.iter().any(needs_old_row)
        {
            return Ok(None);
        }
        self.index_for(window).await?.find(&changes.iter().map(|change| change.key).collect::<Vec<_>>()).map(Some)
    }

    async fn delete_by_key(
        &mut self,
        window: &Window,
        changes: &[Change],
        old_rows: Option<&[(usize, Location)]>,
        edit: &mut Edit,
    ) -> Result<()> {
        let (table, identity) = (self.table, self.identity);
        let key_values = |own: &[usize]| {
            let gather = |place: &usize| window.gather(*place, own.iter().map(|change| changes[*change].event));
            identity.places.iter().map(gather).collect::<Result<Vec<_>>>()
        };
        let (Some(found), Some(index)) = (old_rows, self.index.as_ref()) else {
            if old_rows.is_none() {
                let (keys, spec_id) =
                    (key_values(&Vec::from_iter(0..changes.len()))?, table.metadata().default_partition_spec_id());
                edit.added.push(write_keys(table, &identity.columns, &keys, spec_id, &Struct::empty()).await?);
            }
            return Ok(());
        };
        let mut partitions = Vec::new();
        for (file, own) in by_partition(index, found) {
            partitions.push((key_values(&own)?, &index.live.files[&file.slot].entry));
        }
        for partitions in partitions.chunks(small_files_at_once(table)) {
            let writes = partitions.iter().map(|(keys, entry)| {
                write_keys(table, &identity.columns, keys, entry.partition_key.spec_id, entry.file.partition())
            });
            edit.added.extend(try_join_all(Vec::from_iter(writes)).await?);
        }
        Ok(())
    }

    async fn write_rows(
        &mut self,
        window: &Window,
        keys: &[Key],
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
            let fills = version_of(&changes[*change])
                .filter(|_| !self.staged.doubts.is_empty())
                .into_iter()
                .flat_map(|own| &own.fills);
            let kept = fills.filter(|(_, sources)| sources.contains(&Source::Stored(changes[*change].key)));
            let doubts =
                kept.filter_map(|(column, _)| self.staged.doubts.of_value(*location, &self.columns[*column].name));
            let is_current = window.events[changes[*change].event].op.writes_row();
            draft.doubted.extend(doubts.filter(|_| is_current).map(|doubt| (doubt.clone(), changes[*change].key)));
        }
        let replaced: Vec<Option<Location>> = rows.iter().map(|(change, _)| replaced[*change]).collect();
        let row_ids =
            match self.index.as_ref().filter(|_| self.table.is_version_3() && replaced.iter().any(Option::is_some)) {
                Some(index) => Some(self.row_ids.of(self.table, &index.live, &replaced, self.budget_bytes).await?),
                None => None,
            };
        let regroups = self.table.arranges_rows();
        let shared = match row_ids.is_none() && self.table.may_copy_chunks() {
            true => shared_rows::take_out(self.table, window, &mut rows, |change| changes[change].key),
            false => Vec::new(),
        };
        let sharing = if shared.is_empty() { Sharing::Nothing } else { Sharing::Copies };
        let mut writer = TableWriter::new(self.table, self.table.schema().clone(), row_ids.is_some())?.sharing(sharing);
        for (rows, keys) in shared {
            writer.write_shared(&rows, &keys).await?;
        }
        let (mut done, mut chunk_rows) = (0, FIRST_CHUNK_ROWS);
        let history = self.history("");
        let stored = self.index.as_mut().filter(|_| !draft.cleared).map_or(Stored::Nothing, Stored::Indexed);
        let mut assembler =
            Assembler { table: self.table, columns: self.columns, history, window, stored, unfilled: Vec::new() };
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
        for (event, column) in assembler.unfilled {
            draft
                .doubted
                .push((lacking_value(&window.events[event], self.memory, &self.columns[column].name), keys[event]));
        }
        draft.written = writer.finish().await?;
        Ok(())
    }
}

pub fn lacking_value(event: &Event, memories: &sources::Memories, column: &str) -> Doubt {
    let source = sources::name_of(memories, event);
    match event.cause_of_unavailable() {
        cause @ Cause::MissingDocument => {
            Doubt::new(cause, &source, "an update came without its document").in_column(column)
        }
        _ => unavailable_value(&source, column),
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
