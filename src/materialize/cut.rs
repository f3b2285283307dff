//! Picks the next cut, keeping a topic's partitions aligned in the source's order. Pure.
//!
//! Time alone would not do: a large transaction's events share one, and each event that a cut leaves behind a later one
//! makes the next cut search the changelog.

use std::collections::{BTreeMap, VecDeque};

use crate::change::{Event, Offsets, SourceOrder};
use crate::changelog::segments::{Segment, order_of};

/// What a partition has for the next cut. Each segment comes with its file's rank, the oldest first.
pub struct Queue<'a> {
    /// In the order of their offsets.
    pub segments: VecDeque<(usize, &'a Segment)>,
    /// Kafka has more, which the changelog does not have yet.
    pub lagging: bool,
    /// The latest event that has been applied or chosen.
    pub reached: SourceOrder,
}

impl Queue<'_> {
    /// The earliest event that is still expected from the partition. None once it is read to its end.
    fn frontier(&self) -> Option<SourceOrder> {
        self.segments.front().map(|(_, next)| next.begins.max(self.reached)).or(self.lagging.then_some(self.reached))
    }
}

pub struct Choice<'a> {
    pub segments: Vec<(usize, &'a Segment)>,
    /// Each partition is cut before its first event that is later than this.
    pub watermark: SourceOrder,
}

/// Takes segments off the queues, earliest first, until the budget is spent or a lagging partition holds the rest back.
/// Where that order allows, files are taken whole, since the main table can then copy their column chunks.
pub fn choose<'a>(queues: &mut BTreeMap<i32, Queue<'a>>, budget_bytes: usize) -> Choice<'a> {
    let mut file_bytes: BTreeMap<usize, usize> = BTreeMap::new();
    for (file, segment) in queues.values().flat_map(|queue| &queue.segments) {
        *file_bytes.entry(*file).or_default() += segment.bytes;
    }
    let mut segments = Vec::new();
    let mut take = |queue: &mut Queue<'a>| {
        let (file, segment) = queue.segments.pop_front()?;
        queue.reached = queue.reached.max(segment.reaches);
        segments.push((file, segment));
        Some((file, segment.bytes))
    };
    let (mut bytes, mut newest_file) = (0, 0);
    // Each partition's first segment is always taken. It may be partly applied, and then its `begins` is out of date.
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
    Choice { segments, watermark: queues.values().filter_map(Queue::frontier).min().unwrap_or(SourceOrder::LATEST) }
}

/// For each partition, the offset of its first event past its topic's watermark.
pub fn held_back(events: &[Event], watermark: impl Fn(&str) -> SourceOrder) -> Offsets {
    let mut first = Offsets::default();
    for run in events.chunk_by(|a, b| a.at == b.at) {
        let (at, watermark) = (&run[0].at, watermark(&run[0].at.topic));
        let past = run.iter().filter(|event| order_of(event) > watermark).map(|event| event.offset);
        if let Some(offset) = past.chain(first.get(at)).min() {
            first.set(at, offset);
        }
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Position;

    fn time(ts_ms: i64) -> SourceOrder {
        SourceOrder { ts_ms, ..SourceOrder::EARLIEST }
    }

    fn segment(first: i64, last: i64) -> Segment {
        Segment { first, last, begins: time(first), reaches: time(last), bytes: 10, positions: Default::default() }
    }

    fn watermark(fast: &[Segment], slow: &[Segment], lagging: bool, budget: usize) -> (usize, i64) {
        let queue = |segments, lagging| Queue {
            segments: <[Segment]>::iter(segments).map(|segment| (0, segment)).collect(),
            lagging,
            reached: SourceOrder::EARLIEST,
        };
        let choice = choose(&mut [(0, queue(fast, false)), (1, queue(slow, lagging))].into(), budget);
        (choice.segments.len(), choice.watermark.ts_ms)
    }

    #[test]
    fn only_a_lagging_partition_holds_the_cut_back() {
        let (fast, slow) = ([segment(1, 10), segment(11, 20), segment(21, 30)], [segment(2, 12)]);
        assert_eq!(watermark(&fast, &slow, true, 1000), (3, 12));
        assert_eq!(watermark(&fast, &slow, false, 1000), (4, i64::MAX));
        assert_eq!(watermark(&fast, &slow, false, 30), (3, 21));
    }

    #[test]
    fn the_events_of_one_transaction_are_aligned_by_their_positions() {
        let at = |place: i64| SourceOrder { position: Some(Position([1, place.unsigned_abs(), 0])), ..time(5) };
        let part = |first, last| Segment { begins: at(first), reaches: at(last), ..segment(first, last) };
        let (dense, sparse) = ([part(1, 4), part(5, 8), part(9, 12)], [part(2, 20), part(21, 40)]);
        let queue = |segments| Queue {
            segments: <[Segment]>::iter(segments).map(|segment| (0, segment)).collect(),
            lagging: false,
            reached: SourceOrder::EARLIEST,
        };
        let choice = choose(&mut [(0, queue(&dense)), (1, queue(&sparse))].into(), 30);
        assert_eq!((choice.segments.len(), choice.watermark), (3, at(9)));
    }

    #[test]
    fn rows_of_one_time_are_taken_a_file_at_a_time() {
        let segments = Vec::from_iter((0..4).map(|offset| Segment { first: offset, last: offset, ..segment(5, 5) }));
        let queue =
            || Queue { segments: [0, 0, 1, 1].into_iter().zip(&segments).collect(), lagging: false, reached: time(5) };
        let files = |budget| {
            let choice = choose(&mut [(0, queue()), (1, queue())].into(), budget);
            Vec::from_iter(choice.segments.iter().map(|(file, _)| *file))
        };
        assert_eq!((files(70), files(80)), (vec![0; 4], [[0; 4], [1; 4]].concat()));
    }
}
