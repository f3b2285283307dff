//! Reads the events that a changelog has beyond its main table's cut, as runs.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use super::log::{SourceTable, SourceTables};
use super::runs::{self, Run};
use crate::change::{Event, Flag, Offsets, SnapshotMark, TopicPartition};
use crate::changelog::segments::FOLD_BYTES;
use crate::changelog::{self, FileCache, Projection, Reader};
use crate::error::Result;
use crate::table::{Selection, Table};

/// For files that another engine has written, whose rows are read in parts of several.
const GUESSED_ROW_BYTES: usize = 1024;

pub struct ScanLimits {
    /// For each partition.
    pub max_runs: usize,
    /// The changelog's files up to this sequence number are applied.
    pub applied: i64,
    pub now_ms: i64,
}

/// Kafka's times of the newest rows that a snapshot has marked.
#[derive(Clone, Copy, Default)]
pub struct SnapshotMarks {
    pub first: Option<i64>,
    pub last: Option<i64>,
    pub last_of_all_tables: Option<i64>,
    rows: u64,
}

impl SnapshotMarks {
    fn note(&mut self, event: &Event) {
        let newer = |mark: Option<i64>, is_marked: bool| mark.max(is_marked.then(|| event.timestamp_ms.unwrap_or(0)));
        self.rows += 1;
        self.first = newer(self.first, event.snapshot == SnapshotMark::First);
        self.last = newer(self.last, event.snapshot == SnapshotMark::Last);
        self.last_of_all_tables = newer(self.last_of_all_tables, event.has(Flag::LastOfAllTables));
    }

    /// If the first table has one row, Debezium marks that as the first only. `newest` is any table's newest last row.
    pub fn close_single_row(&mut self, newest: Option<i64>) {
        if self.rows == 1 && self.is_open() && newest >= self.first {
            self.last = self.first;
        }
    }

    pub fn has_rows(&self) -> bool {
        self.rows > 0
    }

    pub fn is_open(&self) -> bool {
        self.first > self.last
    }
}

pub struct Scan {
    /// The main table's cut, where the runs begin.
    pub cut: Offsets,
    /// Where they end.
    pub ends: Offsets,
    pub runs: BTreeMap<TopicPartition, VecDeque<Run>>,
    /// The source tables that this table has had events of.
    pub tables: BTreeSet<SourceTable>,
    pub snapshot: SnapshotMarks,
    /// Whether a partition has had no room for its next run.
    pub is_full: bool,
    /// Debezium's `topic.prefix`.
    prefix: Arc<str>,
    finished_files: HashSet<String>,
}

/// One call of `Scan::advance`.
struct Pass<'a> {
    scan: &'a mut Scan,
    limits: &'a ScanLimits,
    tables: &'a Mutex<SourceTables>,
    /// A partition that has had no room for one event must not take a later one.
    full: BTreeSet<TopicPartition>,
}

impl Scan {
    pub fn new(cut: Offsets, prefix: &str) -> Self {
        let (runs, tables, snapshot, is_full, finished_files) = Default::default();
        Self { ends: cut.clone(), cut, runs, tables, snapshot, is_full, prefix: prefix.into(), finished_files }
    }

    /// The cut after this many of each partition's runs.
    pub fn cut_after(&self, taken: impl Fn(&TopicPartition) -> usize) -> Offsets {
        let mut cut = self.cut.clone();
        for (at, end) in self.ends.iter() {
            match self.runs.get(&at).and_then(|runs| runs.get(taken(&at))) {
                Some(_) if taken(&at) == 0 => {}
                next => cut.raise(&at, next.map_or(end, |run| run.first)),
            }
        }
        cut
    }

    /// Forgets the runs that the main table has applied.
    pub fn pass(&mut self, cut: Offsets) {
        for (at, runs) in &mut self.runs {
            runs.drain(..runs.partition_point(|run| cut.passed(at, run.first)));
        }
        self.cut = cut;
    }

    /// Reads on, as far as the changelog goes and each partition has room.
    pub async fn advance(
        &mut self,
        changelog: &Table,
        cache: &FileCache,
        tables: &Mutex<SourceTables>,
        limits: &ScanLimits,
    ) -> Result<()> {
        let stored = changelog.state()?.offsets;
        if self.ends.covers(&stored) {
            self.ends.raise_to(&stored);
            return Ok(());
        }
        let mut files = changelog::files_in_order(changelog).await?;
        files.retain(|file| file.sequence > limits.applied);
        let paths: HashSet<&str> = files.iter().map(|file| file.path()).collect();
        self.finished_files.retain(|path| paths.contains(path.as_str()));
        files.retain(|file| !self.finished_files.contains(file.path()));

        let mut pass = Pass { scan: self, limits, tables, full: BTreeSet::new() };
        let ordered = files.split_off(changelog::unordered_count(&files));
        let mut reader = Reader::new(changelog, Projection::new(changelog, &[])?, files).await?;
        while let Some(batch) = reader.next().await? {
            pass.add(&batch.events, GUESSED_ROW_BYTES);
        }
        for file in ordered {
            if stored.iter().all(|(at, end)| pass.full.contains(&at) || pass.scan.ends.get(&at) >= Some(end)) {
                break;
            }
            let mut is_whole = true;
            if let Some(cached) = cache.get(file.path()) {
                let row_bytes = cached.row_bytes();
                for (events, _) in &cached.batches {
                    is_whole &= pass.add(events, row_bytes);
                }
            } else {
                let projection = Projection::new(changelog, &[])?;
                let mut reader = projection.open(changelog, &file, Selection::All).await?;
                while let Some((events, _)) = projection.next(&mut reader).await? {
                    is_whole &= pass.add(&events, reader.row_bytes);
                }
            }
            pass.scan.finished_files.extend(is_whole.then(|| file.path().to_owned()));
        }
        let full = pass.full;
        self.is_full = !full.is_empty();
        self.ends.raise_to(&stored.iter().filter(|(at, _)| !full.contains(at)).collect());
        Ok(())
    }
}

impl Pass<'_> {
    /// Returns whether there was room for all.
    fn add(&mut self, events: &[Event], row_bytes: usize) -> bool {
        let (scan, mut is_whole) = (&mut *self.scan, true);
        for events in events.chunk_by(|a, b| a.at == b.at && a.source == b.source) {
            let at = &events[0].at;
            let events = &events[events.partition_point(|event| scan.ends.passed(at, event.offset))..];
            let Some(first) = events.first() else { continue };
            let table =
                self.tables.lock().unwrap_or_else(PoisonError::into_inner).find_or_add(name_of(first, &scan.prefix));
            scan.tables.insert(table);
            let (runs, seen) = (scan.runs.entry(at.clone()).or_default(), (self.limits.now_ms, row_bytes + FOLD_BYTES));
            let has_room = |event: &&Event| runs::add(runs, event, table, seen, self.limits.max_runs);
            let count = if self.full.contains(at) { 0 } else { events.iter().take_while(has_room).count() };
            for event in events[..count].iter().filter(|event| event.is_in_full_snapshot()) {
                scan.snapshot.note(event);
            }
            if let Some(last) = events[..count].last() {
                scan.ends.set(at, last.offset + 1);
            }
            if count < events.len() {
                self.full.insert(at.clone());
                is_whole = false;
            }
        }
        is_whole
    }
}

/// The name that END records give the event's source table.
fn name_of<'a>(event: &'a Event, prefix: &str) -> &'a str {
    let topic = &*event.at.topic;
    let of_topic = || topic.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('.')).unwrap_or(topic);
    event.source.as_deref().and_then(|source| source.split_once('/')).map_or_else(of_topic, |(_, name)| name)
}
