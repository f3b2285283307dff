//! The part of a changelog that the main table has not applied, and the next cut through it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::cut::{self, Queue};
use crate::change::{Column, Offset, Offsets, SourceOrder, TopicPartition};
use crate::changelog::segments::{FOLD_BYTES, FileSegments, Segment, Segmenter};
use crate::changelog::{FileCache, Projection, Window};
use crate::error::Result;
use crate::table::state::State;
use crate::table::{Entry, Selection, Table};

/// Remembers the segments of each pending file, so that a file is scanned for them only once.
#[derive(Default)]
pub struct Backlog {
    segments_by_file: HashMap<String, FileSegments>,
    file_cache: Arc<FileCache>,
}

/// An offset for each partition of any number of topics, with the events between the table's last cut and those.
pub struct Cut {
    pub window: Window,
    pub offsets: Offsets,
    /// The changelog's sequence number up to which every file is then applied.
    pub applied: i64,
}

impl Cut {
    /// Takes these events out, and all after them in their partitions. `before` is the table's state.
    pub fn end_before(&mut self, events: &[usize], before: &State, changelog: &Table) {
        let mut ends = Offsets::default();
        for event in events.iter().map(|at| &self.window.events[*at]) {
            ends.set(&event.at, ends.get(&event.at).map_or(event.offset, |end| end.min(event.offset)));
        }
        self.window.retain(|at| Offset::MIN..ends.get(at).unwrap_or(Offset::MAX));
        self.offsets = self.offsets.iter().map(|(at, offset)| (at.clone(), ends.get(&at).unwrap_or(offset))).collect();
        self.applied = before.applied_sequence(changelog.metadata());
    }
}

pub struct Limits<'a> {
    /// How far the changelog is to be applied.
    pub ends: &'a Offsets,
    /// A partition whose changelog ends before this is lagging.
    pub kafka_ends: &'a Offsets,
    pub budget_bytes: usize,
    /// Whether each row belongs to one topic, so that one cut can cover all topics. Otherwise one topic has replaced
    /// another, and each cut covers only one.
    pub topics_are_disjoint: bool,
}

impl Backlog {
    pub fn new(file_cache: Arc<FileCache>) -> Self {
        Self { segments_by_file: HashMap::new(), file_cache }
    }

    pub fn release(&self, applied: i64) {
        self.file_cache.release(applied);
    }

    async fn read_segments(&self, changelog: &Table, file: &Entry, segment_bytes: usize) -> Result<FileSegments> {
        let mut segments = Segmenter::new(file.keeps_row_order(), segment_bytes);
        if let Some(cached) = self.file_cache.get(file.path()) {
            let row_bytes = cached.row_bytes();
            for (events, _) in cached.batches.iter() {
                segments.add(events, row_bytes + FOLD_BYTES);
            }
            return Ok(segments.finish());
        }
        let projection = Projection::new(changelog, &[])?;
        let mut reader = projection.open(changelog, file, Selection::All).await?;
        while let Some((events, _)) = projection.next(&mut reader).await? {
            segments.add(&events, reader.row_bytes + FOLD_BYTES);
        }
        Ok(segments.finish())
    }

    async fn load(
        &self,
        changelog: &Table,
        projection: &Projection,
        files: &[(Arc<Entry>, RoaringBitmap)],
    ) -> Result<Window> {
        let mut window = Window::default();
        window.reserve(files.iter().map(|(_, positions)| positions.len() as usize).sum());
        for (file, positions) in files.iter().filter(|(_, positions)| !positions.is_empty()) {
            match self.file_cache.get(file.path()) {
                Some(cached) => window.load_cached(projection, &cached, positions)?,
                None => window.load_file(changelog, projection, file, positions).await?,
            }
        }
        window.restore_order(0, files)?;
        Ok(window)
    }

    /// None where nothing can be applied now.
    pub async fn next_cut(
        &mut self,
        changelog: &Table,
        main: &State,
        columns: &[Column],
        limits: &Limits<'_>,
    ) -> Result<Option<Cut>> {
        let (ends, contents) = (limits.ends, changelog.contents().await?);
        let applied = main.applied_sequence(changelog.metadata());
        let mut files: Vec<&Arc<Entry>> = contents.data().filter(|file| file.sequence > applied).collect();
        files.sort_by_key(|file| file.sequence);
        let mut known = std::mem::take(&mut self.segments_by_file);
        // A cut takes a segment of every partition, however many there are.
        let segment_bytes = limits.budget_bytes / 2 / ends.iter().count().max(1);
        for file in &files {
            let segments = match known.remove(file.path()) {
                Some(segments) => segments,
                None => self.read_segments(changelog, file, segment_bytes).await?,
            };
            self.segments_by_file.insert(file.path().to_owned(), segments);
        }
        let topics: BTreeSet<_> =
            ends.iter().filter(|(at, end)| main.offsets.get(at) < Some(*end)).map(|(at, _)| at.topic).collect();
        let mut waiting_since: HashMap<&Arc<str>, usize> = HashMap::new();
        for (file, at, _) in self.pending(&files, &main.offsets) {
            waiting_since.entry(&at.topic).or_insert(file);
        }
        // The topic that has waited longest goes first.
        let mut topics: Vec<_> = topics.into_iter().collect();
        topics.sort_by_key(|topic| waiting_since.get(topic));
        let projection = Projection::new(changelog, columns)?;
        for topics in topics.chunks(if limits.topics_are_disjoint { usize::MAX } else { 1 }) {
            let (window, offsets) = self.cut_topics(changelog, &files, topics, main, &projection, limits).await?;
            if offsets != main.offsets {
                let unfinished = self.pending(&files, &offsets).next().map(|(file, ..)| files[file].sequence - 1);
                let applied = unfinished.unwrap_or(changelog.head().map_or(0, |head| head.sequence_number()));
                return Ok(Some(Cut { window, offsets, applied }));
            }
        }
        Ok(None)
    }

    /// The segments with events at or after `cut`, file by file.
    fn pending<'a>(
        &'a self,
        files: &'a [&Arc<Entry>],
        cut: &'a Offsets,
    ) -> impl Iterator<Item = (usize, &'a TopicPartition, &'a Segment)> {
        let partitions = files.iter().enumerate().flat_map(|(file, entry)| {
            self.segments_by_file[entry.path()].iter().map(move |(at, segments)| (file, at, segments))
        });
        partitions.flat_map(|(file, at, segments)| {
            let first = segments.partition_point(|segment| cut.passed(at, segment.last));
            segments[first..].iter().map(move |segment| (file, at, segment))
        })
    }

    /// The pending segments, by topic and partition. Each comes with its file's index in `files`.
    fn queues<'a>(
        &'a self,
        files: &'a [&Arc<Entry>],
        main: &'a State,
        limits: &Limits<'_>,
    ) -> BTreeMap<Arc<str>, BTreeMap<i32, Queue<'a>>> {
        let mut queues: BTreeMap<Arc<str>, BTreeMap<i32, Queue<'a>>> = BTreeMap::new();
        for (at, _) in limits.ends.iter().chain(limits.kafka_ends.iter()) {
            let mark = main.fold.get(&at.topic).and_then(|memory| memory.partitions.get(&at.partition));
            let queue = Queue {
                segments: Default::default(),
                lagging: limits.ends.get(&at) < limits.kafka_ends.get(&at),
                reached: mark.map_or(SourceOrder::EARLIEST, |mark| mark.newest),
            };
            queues.entry(at.topic).or_default().insert(at.partition, queue);
        }
        for (file, at, segment) in
            self.pending(files, &main.offsets).filter(|(_, at, own)| limits.ends.passed(at, own.first))
        {
            if let Some(queue) = queues.get_mut(&at.topic).and_then(|queues| queues.get_mut(&at.partition)) {
                queue.segments.push_back((file, segment));
            }
        }
        for queue in queues.values_mut().flat_map(BTreeMap::values_mut) {
            queue.segments.make_contiguous().sort_by_key(|(_, segment)| segment.first);
        }
        queues
    }

    /// Each topic's partitions are aligned among themselves, so one topic that lags holds back no other.
    async fn cut_topics(
        &self,
        changelog: &Table,
        files: &[&Arc<Entry>],
        topics: &[Arc<str>],
        main: &State,
        projection: &Projection,
        limits: &Limits<'_>,
    ) -> Result<(Window, Offsets)> {
        let (ends, mut queues) = (limits.ends, self.queues(files, main, limits));
        let mut selections: Vec<(Arc<Entry>, RoaringBitmap)> =
            files.iter().map(|file| (Arc::clone(file), RoaringBitmap::new())).collect();
        let (mut watermarks, mut free_bytes) = (HashMap::<&str, SourceOrder>::new(), limits.budget_bytes);
        // The smallest go first, so that what they leave of their shares goes to the larger ones.
        let mut topics: Vec<&Arc<str>> = topics.iter().collect();
        topics.sort_by_cached_key(|topic| {
            let segments = queues.get(*topic).into_iter().flat_map(BTreeMap::values).flat_map(|queue| &queue.segments);
            segments.map(|(_, segment)| segment.bytes).sum::<usize>()
        });
        for (done, &topic) in topics.iter().enumerate() {
            let choice = cut::choose(queues.entry(topic.clone()).or_default(), free_bytes / (topics.len() - done));
            // This runs often while one partition catches up, so segments that cannot apply yet are not read.
            if choice.segments.is_empty() || choice.segments.iter().any(|(_, own)| own.begins <= choice.watermark) {
                watermarks.insert(topic, choice.watermark);
                for (file, segment) in choice.segments {
                    selections[file].1 |= &segment.positions;
                    free_bytes = free_bytes.saturating_sub(segment.bytes);
                }
            }
        }
        let mut window = self.load(changelog, projection, &selections).await?;
        let unread = |at: &TopicPartition| Some(queues.get(&at.topic)?.get(&at.partition)?.segments.front()?.1.first);
        window.retain(|at| {
            let end = ends.get(at).unwrap_or(Offset::MIN).min(unread(at).unwrap_or(Offset::MAX));
            main.offsets.get(at).unwrap_or(Offset::MIN)..end
        });
        let held = cut::held_back(&window.events, |topic| watermarks[topic]);
        window.retain(|at| Offset::MIN..held.get(at).unwrap_or(Offset::MAX));

        let advancing: BTreeSet<&TopicPartition> =
            window.events.chunk_by(|a, b| a.at == b.at).map(|run| &run[0].at).collect();
        let mut offsets = main.offsets.clone();
        for (at, end) in ends.iter().filter(|(at, _)| watermarks.contains_key(&*at.topic)) {
            let cut = held.get(&at).or(unread(&at));
            // A partition whose pending events are all held back keeps the offset that it has, or stays without one.
            if cut.is_none() || advancing.contains(&at) {
                offsets.raise(&at, cut.unwrap_or(end));
            }
        }
        Ok((window, offsets))
    }
}
