//! A partition's events as runs, so that a transaction of any size takes about a bit for each event. Pure.

use std::collections::VecDeque;

use roaring::RoaringBitmap;

use super::log::SourceTable;
use crate::change::{Event, Offset, Op, SourceOrder, TransactionId};

/// A set of changes' order numbers. Those of a small transaction need no allocation.
#[derive(Clone, Debug, Default)]
pub struct Numbers {
    low: u64,
    high: Option<Box<RoaringBitmap>>,
}

impl Numbers {
    fn insert(&mut self, number: u32) {
        match 1_u64.checked_shl(number) {
            Some(bit) => self.low |= bit,
            None => _ = self.high.get_or_insert_default().insert(number),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.low |= other.low;
        if let Some(high) = &other.high {
            **self.high.get_or_insert_default() |= &**high;
        }
    }

    pub fn count(&self) -> u64 {
        u64::from(self.low.count_ones()) + self.high.as_ref().map_or(0, |high| high.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contents {
    Transaction(TransactionId),
    /// Changes of rows without a transaction block.
    Unmarked,
    /// A truncate without one, as MySQL's are.
    Truncate,
    Snapshot,
    IncrementalSnapshot,
    /// Tombstones and dead letters, which go with the event before them.
    Trailing,
}

impl Contents {
    fn of(event: &Event) -> Self {
        match (event.transaction, event.op) {
            _ if event.is_in_full_snapshot() => Self::Snapshot,
            (_, Op::Read) => Self::IncrementalSnapshot,
            (Some(block), _) => Self::Transaction(block.id),
            (None, Op::Tombstone | Op::Skipped) => Self::Trailing,
            (None, Op::Truncate) => Self::Truncate,
            (None, _) => Self::Unmarked,
        }
    }
}

/// Events that follow each other in a partition, and that a point takes all or none of.
#[derive(Clone, Debug)]
pub struct Run {
    pub contents: Contents,
    pub first: Offset,
    /// By source table. A topic seldom has more than one.
    first_numbers: (SourceTable, Numbers),
    other_numbers: Vec<(SourceTable, Numbers)>,
    /// The place in the source's log, and Kafka's time, of the last event. A snapshot has the time of its first.
    pub newest: SourceOrder,
    pub kafka_ms: Option<i64>,
    /// When this process saw it grow last.
    pub seen_ms: i64,
    /// The memory that folding it takes.
    pub bytes: usize,
}

impl Run {
    pub fn numbers(&self) -> impl Iterator<Item = &(SourceTable, Numbers)> {
        [&self.first_numbers].into_iter().chain(&self.other_numbers)
    }

    fn numbers_of(&mut self, table: SourceTable) -> &mut Numbers {
        if self.first_numbers.0 == table {
            return &mut self.first_numbers.1;
        }
        let at = self.other_numbers.binary_search_by_key(&table, |own| own.0).unwrap_or_else(|at| {
            self.other_numbers.insert(at, (table, Numbers::default()));
            at
        });
        &mut self.other_numbers[at].1
    }
}

/// Adds a partition's next event. Returns false, and adds nothing, if that would make more than `max_runs`.
pub fn add(runs: &mut VecDeque<Run>, event: &Event, table: SourceTable, seen: (i64, usize), max_runs: usize) -> bool {
    let (contents, (seen_ms, bytes)) = (Contents::of(event), seen);
    let continues = |last: &Run| match contents {
        Contents::Trailing => true,
        Contents::Truncate => false,
        Contents::Snapshot | Contents::Transaction(_) => last.contents == contents,
        // These can go on for ever beside the transactions, so a run that grew with them would never be taken.
        Contents::Unmarked | Contents::IncrementalSnapshot => last.contents == contents && last.seen_ms == seen_ms,
    };
    if !runs.back().is_some_and(continues) {
        if runs.len() >= max_runs {
            return false;
        }
        runs.push_back(Run {
            contents,
            first: event.offset,
            first_numbers: (table, Numbers::default()),
            other_numbers: Vec::new(),
            newest: event.source_order(),
            kafka_ms: None,
            seen_ms,
            bytes: 0,
        });
    }
    let Some(run) = runs.back_mut() else { return false };
    run.bytes += bytes;
    if contents != Contents::Trailing {
        // No transaction ends during a full snapshot, but a broker may get its later rows after the next END.
        let kept_ms = run.kafka_ms.filter(|_| contents == Contents::Snapshot);
        (run.newest, run.kafka_ms, run.seen_ms) = (event.source_order(), kept_ms.or(event.timestamp_ms), seen_ms);
    }
    if let Some(block) = event.transaction {
        run.numbers_of(table).insert(block.order.get());
    }
    true
}
