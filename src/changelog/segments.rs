//! Groups a changelog file's events by partition and offset, so that they can be read a part at a time. Pure.

use std::collections::BTreeMap;

use roaring::RoaringBitmap;

use crate::change::{Event, Offset, Op, SourceOrder, TopicPartition};

const SEGMENT_ROWS: usize = 1024;
/// The memory that folding takes for each event beside its row: the event, its key, its change and several indexes.
pub const FOLD_BYTES: usize = size_of::<Event>() + 300;

/// The events that one file has of one partition between two offsets.
#[derive(Clone, Debug)]
pub struct Segment {
    pub first: Offset,
    pub last: Offset,
    /// Where its first event, and its latest one, stand in the source's order.
    pub begins: SourceOrder,
    pub reaches: SourceOrder,
    pub bytes: usize,
    pub positions: RoaringBitmap,
}

/// Each partition's, in the order of their offsets.
pub type FileSegments = BTreeMap<TopicPartition, Vec<Segment>>;

/// A tombstone has only Kafka's time, which can be far ahead of the source's.
pub fn order_of(event: &Event) -> SourceOrder {
    if matches!(event.op, Op::Tombstone | Op::Skipped) { SourceOrder::EARLIEST } else { event.source_order() }
}

pub struct Segmenter {
    /// By a number that rises with their offsets.
    partitions: BTreeMap<TopicPartition, BTreeMap<Offset, Segment>>,
    is_in_order: bool,
    max_bytes: usize,
    position: u32,
}

impl Segmenter {
    /// `is_in_order` says that the file has each partition's events in the order of their offsets.
    pub fn new(is_in_order: bool, max_bytes: usize) -> Self {
        Self { partitions: BTreeMap::new(), is_in_order, max_bytes, position: 0 }
    }

    /// Takes the file's next events.
    pub fn add(&mut self, events: &[Event], row_bytes: usize) {
        let max_rows = (self.max_bytes / row_bytes.max(1)).clamp(1, SEGMENT_ROWS);
        for run in events.chunk_by(|a, b| a.at == b.at) {
            let segments = self.partitions.entry(run[0].at.clone()).or_default();
            for event in run {
                let number = match segments.last_key_value() {
                    _ if !self.is_in_order => event.offset / max_rows as Offset,
                    // The two rows of one update stay together.
                    Some((number, own)) if own.last == event.offset || own.bytes < max_rows * row_bytes => *number,
                    _ => event.offset,
                };
                let segment = segments.entry(number).or_insert_with(|| Segment {
                    first: Offset::MAX,
                    last: Offset::MIN,
                    begins: SourceOrder::EARLIEST,
                    reaches: SourceOrder::EARLIEST,
                    bytes: 0,
                    positions: RoaringBitmap::new(),
                });
                if event.offset < segment.first {
                    (segment.first, segment.begins) = (event.offset, order_of(event));
                }
                (segment.last, segment.reaches) =
                    (segment.last.max(event.offset), segment.reaches.max(order_of(event)));
                segment.bytes += row_bytes;
                let _ = segment.positions.try_push(self.position);
                self.position += 1;
            }
        }
    }

    pub fn finish(self) -> FileSegments {
        let compact = |mut segment: Segment| {
            segment.positions.optimize();
            segment
        };
        self.partitions.into_iter().map(|(at, own)| (at, own.into_values().map(compact).collect())).collect()
    }
}
