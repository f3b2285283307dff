//! Each key's last event among those that the changelog has trimmed: its place in Kafka and in the source's log.
//!
//! Without it, a late event would overwrite a newer one that has left the changelog. A key may have several rows, and
//! only the newest counts, so storing an event twice does no harm. Each file is sorted by key, for merging.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Int32Array, Int64Array, StringArray};
use arrow::datatypes::{Int32Type, Int64Type};
use hashbrown::{HashMap, HashSet};

use crate::change::{
    Column, ColumnType, Event, Key, Offset, Offsets, Op, Position, RecordFormat, SourceOrder, TopicPartition, hash_keys,
};
use crate::changelog::{self, Batch, Projection, Reader, internal_name};
use crate::config::{TableName, VALID_TO};
use crate::error::{Error, Result};
use crate::table::profile::Profile;
use crate::table::{Contents, Edit, Entry, FileReader, NewFile, Selection, Table, TableWriter};

const SOURCE_TS: &str = "source_ts_ms";
const BYTES_PER_KEY: usize = 200;
const BATCH_ROWS: usize = 8192;
/// Files of like size merge this many at a time, so a row is copied a logarithmic number of times.
const MERGE_FILES: usize = 4;
const MAX_MERGE_FILES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct LastEvent {
    pub at: TopicPartition,
    pub offset: Offset,
    pub source_order: SourceOrder,
    pub is_deleted: bool,
    /// Offsets of different epochs cannot be compared.
    epoch: u32,
}

impl LastEvent {
    /// Whether an event of the same key, which came later, loses to this one.
    pub fn beats(&self, event: &Event) -> bool {
        event.loses_to(&Event { source: event.source.clone(), log: event.log, ..self.to_event() })
    }

    /// A snapshot's row is stored without its position, which no change of the same key is compared with.
    pub fn to_event(&self) -> Event {
        let op = match self.source_order.position {
            _ if self.is_deleted => Op::Delete,
            Some(_) => Op::Update,
            None => Op::Read,
        };
        let (source_ts_ms, position) = (Some(self.source_order.ts_ms), self.source_order.position);
        Event { source_ts_ms, position, ..Event::new(op, self.at.clone(), self.offset) }
    }

    /// The source's order decides across partitions and for a replay, and otherwise the offset.
    fn replaces(&self, other: &Self) -> bool {
        match self.epoch.cmp(&other.epoch) {
            std::cmp::Ordering::Equal if self.at == other.at => {
                let (own, theirs) = (self.to_event(), other.to_event());
                if self.offset >= other.offset { !own.loses_to(&theirs) } else { theirs.loses_to(&own) }
            }
            std::cmp::Ordering::Equal => !self.source_order.is_older_than(&other.source_order),
            // A later epoch's changelog also has the late events that have lost.
            std::cmp::Ordering::Greater => !self.to_event().loses_to(&other.to_event()),
            std::cmp::Ordering::Less => other.to_event().loses_to(&self.to_event()),
        }
    }

    fn keep_last(&mut self, other: Self) {
        if other.replaces(self) {
            *self = other;
        }
    }
}

pub fn name_of(main: &Table) -> TableName {
    internal_name(main, main.branch(), "_keys")
}

fn columns() -> [Column; 9] {
    [
        ("key_high", ColumnType::Long),
        ("key_low", ColumnType::Long),
        ("topic", ColumnType::String),
        ("partition", ColumnType::Int),
        ("offset", ColumnType::Long),
        (SOURCE_TS, ColumnType::Long),
        ("position", ColumnType::Binary),
        ("deleted", ColumnType::Boolean),
        ("epoch", ColumnType::Long),
    ]
    .map(|(name, kind)| Column::new(name, kind))
}

fn to_arrays(rows: &[(Key, LastEvent)]) -> Vec<ArrayRef> {
    let longs = |value: fn(&(Key, LastEvent)) -> i64| {
        Arc::new(Int64Array::from_iter_values(rows.iter().map(value))) as ArrayRef
    };
    let events = || rows.iter().map(|(_, event)| event);
    vec![
        longs(|(key, _)| key.0.cast_signed()),
        longs(|(key, _)| key.1.cast_signed()),
        Arc::new(StringArray::from_iter_values(events().map(|event| &event.at.topic))),
        Arc::new(Int32Array::from_iter_values(events().map(|event| event.at.partition))),
        longs(|(_, event)| event.offset),
        longs(|(_, event)| event.source_order.ts_ms),
        Arc::new(events().map(|event| event.source_order.position.map(Position::to_bytes)).collect::<BinaryArray>()),
        Arc::new(events().map(|event| Some(event.is_deleted)).collect::<BooleanArray>()),
        longs(|(_, event)| event.epoch.into()),
    ]
}

/// Reads one file's rows.
struct Rows {
    reader: FileReader,
    batch: VecDeque<(Key, LastEvent)>,
}

impl Rows {
    async fn open(table: &Table, file: &Entry) -> Result<Self> {
        let stored = table.columns()?;
        if !stored.iter().map(|column| &column.kind).eq(columns().iter().map(|column| &column.kind)) {
            return Err(Error::stop(format!("{} no longer has its own columns", table.name)));
        }
        Ok(Self { reader: FileReader::open(table, file, &stored, Selection::All).await?, batch: VecDeque::new() })
    }

    async fn next(&mut self) -> Result<Option<(Key, LastEvent)>> {
        while self.batch.is_empty()
            && let Some(arrays) = self.reader.next().await?
        {
            let long = |column: usize, row: usize| arrays[column].as_primitive::<Int64Type>().value(row);
            let (topics, mut topic) = (arrays[2].as_string::<i32>(), Arc::<str>::from(""));
            for row in 0..topics.len() {
                if *topic != *topics.value(row) {
                    topic = topics.value(row).into();
                }
                let event = LastEvent {
                    at: TopicPartition {
                        topic: topic.clone(),
                        partition: arrays[3].as_primitive::<Int32Type>().value(row),
                    },
                    offset: long(4, row),
                    source_order: SourceOrder {
                        ts_ms: long(5, row),
                        position: Position::from_bytes(arrays[6].as_binary::<i32>().value(row)),
                        log: None,
                    },
                    is_deleted: arrays[7].as_boolean().value(row),
                    epoch: long(8, row) as u32,
                };
                self.batch.push_back((Key(long(0, row).cast_unsigned(), long(1, row).cast_unsigned()), event));
            }
        }
        Ok(self.batch.pop_front())
    }
}

/// Gathers the events that are about to be trimmed, in a bounded amount of memory.
struct PositionWriter<'a> {
    main: &'a Table,
    epoch: u32,
    max_keys: usize,
    keys: BTreeMap<Key, LastEvent>,
    written: Option<(Table, Vec<NewFile>)>,
}

impl<'a> PositionWriter<'a> {
    fn new(main: &'a Table, epoch: u32, budget_bytes: usize) -> Self {
        Self {
            main,
            epoch,
            max_keys: (budget_bytes / BYTES_PER_KEY).max(BATCH_ROWS),
            keys: BTreeMap::new(),
            written: None,
        }
    }

    /// A partition's events come in the order of their offsets.
    async fn add(&mut self, key: Key, event: &Event) -> Result<()> {
        let (at, offset) = (event.at.clone(), event.offset);
        let source_order =
            SourceOrder { position: event.position.filter(|_| event.is_streamed()), ..event.source_order() };
        let last = LastEvent { at, offset, source_order, is_deleted: !event.op.writes_row(), epoch: self.epoch };
        self.keys.entry(key).or_insert_with(|| last.clone()).keep_last(last);
        if self.keys.len() >= self.max_keys { self.write_file().await } else { Ok(()) }
    }

    async fn write_file(&mut self) -> Result<()> {
        let (table, files) = match &mut self.written {
            Some(written) => written,
            none => none.insert((
                super::internal_table::load_or_create(self.main, &name_of(self.main), &columns(), SOURCE_TS).await?,
                Vec::new(),
            )),
        };
        let mut writer = TableWriter::new(table, table.schema().clone(), false)?;
        while !self.keys.is_empty() {
            let batch: Vec<_> = std::iter::from_fn(|| self.keys.pop_first()).take(BATCH_ROWS).collect();
            writer.write(&to_arrays(&batch), &[]).await?;
        }
        files.extend(writer.into_files().await?);
        Ok(())
    }

    async fn commit(mut self) -> Result<()> {
        if !self.keys.is_empty() {
            self.write_file().await?;
        }
        let Some((mut table, files)) = self.written else { return Ok(()) };
        table.commit_snapshot(&files, |_, _| Ok(Some(Edit { added: files.clone(), ..Edit::default() }))).await.map(drop)
    }
}

/// Stores the positions of the events in a changelog's `files` that `main` has applied, before those files go. Returns the
/// offsets that follow the files.
pub async fn store(main: &Table, changelog: &Table, files: Vec<Arc<Entry>>, budget_bytes: usize) -> Result<Offsets> {
    let positions = PositionWriter::new(main, changelog.state()?.epoch, budget_bytes);
    store_applied(positions, main, changelog, files, None).await
}

/// Stores the positions of the events that a private copy of `main` has applied, as if `main` had. With `keys`, only theirs.
pub async fn store_of_copy(main: &Table, copy: &Table, keys: Option<&HashSet<Key>>, budget_bytes: usize) -> Result<()> {
    let Some(log) = changelog::load(copy).await? else { return Ok(()) };
    let files = changelog::files_in_order(&log).await?;
    let positions = PositionWriter::new(main, main.state()?.epoch, budget_bytes);
    store_applied(positions, copy, &log, files, keys).await.map(drop)
}

async fn store_applied(
    mut positions: PositionWriter<'_>,
    main: &Table,
    changelog: &Table,
    files: Vec<Arc<Entry>>,
    keys: Option<&HashSet<Key>>,
) -> Result<Offsets> {
    let (profile, mut key, cut) = (Profile::of(main.metadata())?, main.columns()?, main.state()?.offsets);
    key.retain(|column| profile.as_ref().is_some_and(|profile| profile.key.contains(&column.name)));
    let versions =
        main.columns()?.into_iter().filter(|column| main.settings().keeps_versions && column.name == VALID_TO);
    // As the materializer hashes an event's key.
    key.extend(versions);
    key.sort_by_key(|column| main.schema().as_struct().fields().iter().position(|field| field.name == column.name));
    let (projection, mut ends) = (Projection::new(changelog, &key)?, Offsets::default());
    // An envelope's tombstone has no place in the source's order, and its delete has done its work.
    let is_envelope = profile.is_some_and(|profile| profile.records == RecordFormat::Envelope);
    let counts = |event: &Event| {
        let has_no_place = matches!(event.op, Op::Truncate | Op::Skipped)
            || (is_envelope && event.op == Op::Tombstone)
            || event.is_erased();
        !key.is_empty() && !has_no_place && cut.passed(&event.at, event.offset)
    };
    let mut reader = Reader::new(changelog, projection, files).await?;
    while let Some(Batch { events, arrays, .. }) = reader.next().await? {
        for last in events.chunk_by(|a, b| a.at == b.at).filter_map(<[_]>::last) {
            ends.raise(&last.at, last.offset + 1);
        }
        for (event, key) in events.iter().zip(hash_keys(&arrays, events.len())).filter(|(event, _)| counts(event)) {
            if keys.is_none_or(|wanted| wanted.contains(&key)) {
                positions.add(key, event).await?;
            }
        }
    }
    positions.commit().await.map(|()| ends)
}

/// After a rollback past its start a changelog begins anew, and loses events that `main` has applied.
pub async fn store_after_rollback(main: &Table, changelog: &Table, budget_bytes: usize) -> Result<()> {
    let own = main.state()?;
    if changelog.state().is_ok_and(|log| log.epoch == own.epoch && !own.offsets.covers(&log.start)) {
        store(main, changelog, changelog::files_in_order(changelog).await?, budget_bytes).await?;
    }
    Ok(())
}

/// The last trimmed event of each of `keys`, among those from `since_ms` on that lie before `cut`.
pub async fn last_events(
    main: &Table,
    keys: &HashSet<Key>,
    since_ms: i64,
    cut: &Offsets,
) -> Result<HashMap<Key, LastEvent>> {
    let mut found: HashMap<Key, LastEvent> = HashMap::new();
    let Some(table) = super::internal_table::load(main, &name_of(main)).await? else { return Ok(found) };
    let (contents, time_id, epoch) =
        (table.contents().await?, table.schema().field_id_by_name(SOURCE_TS), main.state()?.epoch);
    let is_recent = |file: &&Arc<Entry>| {
        time_id.and_then(|id| file.integer_bounds(id)).is_none_or(|(_, latest)| latest >= since_ms)
    };
    for file in contents.data().filter(is_recent) {
        let mut rows = Rows::open(&table, file).await?;
        while let Some((key, event)) = rows.next().await? {
            // After a rollback, an event past the cut is still to be applied. An earlier epoch's offsets mean nothing
            // now, but its source positions still do.
            let is_applied = event.epoch < epoch || (event.epoch == epoch && cut.passed(&event.at, event.offset));
            if is_applied && keys.contains(&key) {
                found.entry(key).or_insert_with(|| event.clone()).keep_last(event);
            }
        }
    }
    Ok(found)
}

/// How many of the smallest files to merge, given their rows in ascending order. Pure.
fn merge_count(rows: &[u64]) -> usize {
    let doubles = |count: &usize| rows[..*count - 1].iter().sum::<u64>() >= rows[*count - 1];
    (MERGE_FILES..=rows.len().min(MAX_MERGE_FILES)).rfind(doubles).unwrap_or(0)
}

/// Merges files of like size into one with a row for each key.
pub async fn merge(table: &mut Table) -> Result<()> {
    let mut inputs: Vec<Arc<Entry>> = table.contents().await?.data().cloned().collect();
    inputs.sort_by_key(|file| file.rows());
    inputs.truncate(merge_count(&inputs.iter().map(|file| file.rows()).collect::<Vec<_>>()));
    // Where the source's order cannot tell two events apart, the one that was trimmed later is read last and wins.
    inputs.sort_by_key(|file| file.sequence);
    let (mut files, mut heads, mut queue) = (Vec::new(), Vec::new(), BinaryHeap::new());
    for (at, input) in inputs.iter().enumerate() {
        files.push(Rows::open(table, input).await?);
        heads.push(files[at].next().await?);
        queue.extend(heads[at].as_ref().map(|(key, _)| Reverse((*key, at))));
    }
    let (mut writer, mut batch) =
        (TableWriter::new(table, table.schema().clone(), false)?, Vec::<(Key, LastEvent)>::new());
    while let Some(Reverse((_, at))) = queue.pop() {
        let next = files[at].next().await?;
        queue.extend(next.as_ref().map(|(key, _)| Reverse((*key, at))));
        let Some((key, event)) = std::mem::replace(&mut heads[at], next) else { continue };
        if let Some((_, last)) = batch.last_mut().filter(|(last, _)| *last == key) {
            last.keep_last(event);
            continue;
        }
        if batch.len() == BATCH_ROWS {
            writer.write(&to_arrays(&std::mem::take(&mut batch)), &[]).await?;
        }
        batch.push((key, event));
    }
    if batch.is_empty() {
        return Ok(());
    }
    writer.write(&to_arrays(&batch), &[]).await?;
    let added = writer.into_files().await?;
    let stage = |_: &Table, now: &Contents| {
        Ok(now.has_all(&inputs).then(|| Edit { added: added.clone(), removed: inputs.clone(), ..Edit::default() }))
    };
    table.commit_snapshot(&added, stage).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_merge_only_where_the_largest_at_least_doubles() {
        assert_eq!(merge_count(&[10, 10, 10]), 0);
        assert_eq!(merge_count(&[10, 10, 10, 10, 1000]), 4);
        assert_eq!(merge_count(&[10, 10, 10, 10, 40]), 5);
    }
}
