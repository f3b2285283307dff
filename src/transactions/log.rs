//! The transaction topic as it has been read: the transactions after the last point, in commit order. Pure.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::change::{Boundary, Offset, TransactionId};

/// A replay of this many transactions is known by their ids. One that goes further back is taken as new transactions,
/// whose events come again too.
const REMEMBERED: usize = 20_000;
/// How far before the last point the topic is read again at a start, to remember those.
pub const REMEMBERED_RECORDS: Offset = 2 * REMEMBERED as Offset;
const MAX_INTERRUPTED: usize = 64;
const NEAR: usize = 8;

/// An index into `SourceTables`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceTable(pub usize);

/// The names that END records give source tables.
#[derive(Default)]
pub struct SourceTables {
    pub names: Vec<Arc<str>>,
    known: HashMap<Arc<str>, SourceTable>,
}

impl SourceTables {
    pub fn find_or_add(&mut self, name: &str) -> SourceTable {
        self.known.get(name).copied().unwrap_or_else(|| {
            let table = SourceTable(self.names.len());
            self.names.push(name.into());
            self.known.insert(name.into(), table);
            table
        })
    }
}

pub struct Transaction {
    pub id: TransactionId,
    /// The id as its END spells it.
    pub name: Box<str>,
    /// The offset of its BEGIN, and the one after its END.
    pub began: Offset,
    pub end: Offset,
    pub source_ms: Option<i64>,
    pub kafka_ms: Option<i64>,
    /// When this process read its END.
    pub read_ms: i64,
    pub counts: Vec<(SourceTable, u64)>,
    /// Debezium was restarted within it. It then counts and numbers only the changes that it had not sent before.
    pub is_resumed: bool,
}

#[derive(Default)]
pub struct Log {
    pub pending: VecDeque<Transaction>,
    /// The offset after the last point's END.
    pub base: Offset,
    /// The next offset to read.
    pub read: Offset,
    /// The transaction that has begun and not ended, with the offset of its BEGIN.
    pub open: Option<(TransactionId, Offset)>,
    /// Each pending transaction's index, plus `passed_count`.
    numbers: HashMap<TransactionId, usize>,
    passed_count: usize,
    passed: (HashSet<TransactionId>, VecDeque<TransactionId>),
    /// Those after whose BEGIN came another BEGIN.
    interrupted: VecDeque<TransactionId>,
}

impl Log {
    pub fn new(base: Offset, read: Offset) -> Self {
        Self { base, read, ..Self::default() }
    }

    /// Its index in `pending`.
    pub fn find(&self, id: TransactionId) -> Option<usize> {
        self.numbers.get(&id).map(|number| number - self.passed_count)
    }

    /// The same for one that is likely to be among the few from `near` on, which spares a cache miss in the hash table.
    pub fn find_from(&self, near: usize, id: TransactionId) -> Option<usize> {
        (near..self.pending.len()).take(NEAR).find(|at| self.pending[*at].id == id).or_else(|| self.find(id))
    }

    pub fn has_passed(&self, id: TransactionId) -> bool {
        self.passed.0.contains(&id)
    }

    /// `times` are the record's, and the present.
    pub fn add(
        &mut self,
        offset: Offset,
        boundary: &Boundary<'_>,
        times: (Option<i64>, i64),
        tables: &mut SourceTables,
    ) {
        let id = TransactionId::of(&boundary.id);
        let open = std::mem::replace(&mut self.open, (!boundary.is_end).then_some((id, offset)));
        if let Some((other, _)) = open.filter(|(other, _)| !boundary.is_end || *other != id) {
            self.interrupted.push_front(other);
            self.interrupted.truncate(MAX_INTERRUPTED);
        }
        if !boundary.is_end || self.has_passed(id) {
            return;
        }
        if offset < self.base {
            return self.remember(id);
        }
        let mut counts = Vec::from_iter(boundary.counts.iter().map(|(name, count)| (tables.find_or_add(name), *count)));
        counts.sort_unstable();
        if let Some(at) = self.find(id) {
            let known = &mut self.pending[at];
            known.is_resumed |= std::mem::replace(&mut known.counts, counts) != known.counts;
            return;
        }
        let began = open.filter(|(other, _)| *other == id).map(|(_, began)| began);
        self.numbers.insert(id, self.passed_count + self.pending.len());
        self.pending.push_back(Transaction {
            id,
            name: boundary.id.as_ref().into(),
            began: began.unwrap_or(offset),
            end: offset + 1,
            source_ms: boundary.ts_ms,
            kafka_ms: times.0,
            read_ms: times.1,
            counts,
            is_resumed: began.is_none() || self.interrupted.contains(&id),
        });
    }

    /// Takes the first `count` transactions out, once a point has them.
    pub fn pass(&mut self, count: usize) {
        for _ in 0..count {
            let Some(Transaction { id, end, .. }) = self.pending.pop_front() else { return };
            self.numbers.remove(&id);
            (self.passed_count, self.base) = (self.passed_count + 1, end);
            self.remember(id);
        }
    }

    fn remember(&mut self, id: TransactionId) {
        let (ids, in_order) = &mut self.passed;
        ids.insert(id);
        in_order.push_back(id);
        if in_order.len() > REMEMBERED
            && let Some(oldest) = in_order.pop_front()
        {
            ids.remove(&oldest);
        }
    }
}
