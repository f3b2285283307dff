//! Picks the next cut, keeping a topic's partitions aligned in time. Pure.

use std::collections::{BTreeMap, VecDeque};

use crate::change::{Event, Offsets};
use crate::changelog::segments::{Segment, time_ms};

/// What a partition has for the next cut. Each segment comes with its file's rank, the oldest first.
pub struct Queue<'a> {
    /// In the order of their offsets.
    pub segments: VecDeque<(usize, &'a Segment)>,
    /// Kafka has more, which the changelog does not have yet.
    pub lagging: bool,
    /// The latest time that has been applied or chosen.
    pub reached_ms: i64,
}

impl Queue<'_> {
    /// The earliest source time that is still expected from the partition. None once it is read to its end.
    fn frontier(&self) -> Option<i64> {
        self.segments
            .front()
            .map(|(_, next)| next.first_ms.max(self.reached_ms))
            .or(self.lagging.then_some(self.reached_ms))
    }
}

pub struct Choice<'a> {
    pub segments: Vec<(usize, &'a Segment)>,
    /// Each partition is cut before its first event that is later than this.
    pub watermark_ms: i64,
}

/// Takes segments off the queues, earliest first, until the budget is spent or a lagging partition holds the rest back.
/// Where time allows, files are taken whole, since the main table can then copy their column chunks.
pub fn choose<'a>(queues: &mut BTreeMap<i32, Queue<'a>>, budget_bytes: usize) -> Choice<'a> {
    let mut file_bytes: BTreeMap<usize, usize> = BTreeMap::new();
    for (file, segment) in queues.values().flat_map(|queue| &queue.segments) {
        *file_bytes.entry(*file).or_default() += segment.bytes;
    }
    let mut segments = Vec::new();
    let mut take = |queue: &mut Queue<'a>| {
        let (file, segment) = queue.segments.pop_front()?;
        queue.reached_ms = queue.reached_ms.max(segment.latest_ms);
        segments.push((file, segment));
        Some((file, segment.bytes))
    };
    let (mut bytes, mut newest_file) = (0, 0);
    // Each partition's first segment is always taken. It may be partly applied, and then its `first_ms` is out of date.
    for queue in queues.values_mut() {
        // Files that another engine has compacted can interleave, and no cut passes a segment that is left.
        let last = queue.segments.front().map(|(_, segment)| segment.last);
        while queue.segments.front().is_some_and(|(_, segment)| Some(segment.first) <= last) {
            let (file, size) = take(queue).unwrap_or_default();
            (bytes, newest_file) = (bytes + size, newest_file.max(file));
        }
    }
    let order = |queue: &&mut Queue<'a>| (queue.frontier(), queue.segments.front().map_or(usize::MAX, |next| next.0));
    while let Some(earliest) = queues.values_mut().filter(|queue| queue.frontier().is_some()).min_by_key(order) {
        let next_file = earliest.segments.front().map(|(file, _)| *file).filter(|file| *file > newest_file);
        if next_file.is_some_and(|file| bytes >= budget_bytes / 2 && bytes + file_bytes[&file] > budget_bytes) {
            break;
        }
        let Some((file, size)) = take(earliest) else { break };
        (bytes, newest_file) = (bytes + size, newest_file.max(file));
        if bytes >= budget_bytes {
            break;
        }
    }
    Choice { segments, watermark_ms: queues.values().filter_map(Queue::frontier).min().unwrap_or(i64::MAX) }
}

/// For each partition, the offset of its first event past its topic's watermark.
pub fn held_back(events: &[Event], watermark_ms: impl Fn(&str) -> i64) -> Offsets {
    let mut first = Offsets::default();
    for run in events.chunk_by(|a, b| a.at == b.at) {
        let (at, watermark_ms) = (&run[0].at, watermark_ms(&run[0].at.topic));
        let past = run.iter().filter(|event| time_ms(event) > watermark_ms).map(|event| event.offset);
        if let Some(offset) = past.chain(first.get(at)).min() {
            first.set(at, offset);
        }
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(first_ms: i64, latest_ms: i64) -> Segment {
        Segment { first: first_ms, last: latest_ms, first_ms, latest_ms, bytes: 10, positions: Default::default() }
    }

    fn watermark(fast: &[Segment], slow: &[Segment], lagging: bool, budget: usize) -> (usize, i64) {
        let queue = |segments, lagging| Queue {
            segments: <[Segment]>::iter(segments).map(|segment| (0, segment)).collect(),
            lagging,
            reached_ms: i64::MIN,
        };
        let choice = choose(&mut [(0, queue(fast, false)), (1, queue(slow, lagging))].into(), budget);
        (choice.segments.len(), choice.watermark_ms)
    }

    #[test]
    fn only_a_lagging_partition_holds_the_cut_back() {
        let (fast, slow) = ([segment(1, 10), segment(11, 20), segment(21, 30)], [segment(2, 12)]);
        assert_eq!(watermark(&fast, &slow, true, 1000), (3, 12));
        assert_eq!(watermark(&fast, &slow, false, 1000), (4, i64::MAX));
        assert_eq!(watermark(&fast, &slow, false, 30), (3, 21));
    }

    #[test]
    fn rows_of_one_time_are_taken_a_file_at_a_time() {
        let segments = Vec::from_iter((0..4).map(|offset| Segment { first: offset, last: offset, ..segment(5, 5) }));
        let queue =
            || Queue { segments: [0, 0, 1, 1].into_iter().zip(&segments).collect(), lagging: false, reached_ms: 5 };
        let files = |budget| {
            let choice = choose(&mut [(0, queue()), (1, queue())].into(), budget);
            Vec::from_iter(choice.segments.iter().map(|(file, _)| *file))
        };
        assert_eq!((files(70), files(80)), (vec![0; 4], [[0; 4], [1; 4]].concat()));
    }
}
