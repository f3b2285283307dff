//! Chooses the next point. Pure.
//!
//! Each run gets a *rank*: how many of the pending transactions a point must have, for its cut to pass the run. A point
//! of `k` transactions takes the runs up to rank `k`. It is valid if those hold every change that the first `k` END
//! records count, and no partition can have an earlier event that is not read yet. Rank `n + 1` of `n` transactions
//! stands for the time after the last of them.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::log::{Log, SourceTable, Transaction};
use super::runs::{Contents, Numbers, Run};
use crate::change::{Offset, SourceOrder, TransactionId};
use crate::safeguard::Safeguard;

const NEVER: usize = usize::MAX;

/// One partition of one of the group's tables.
pub struct Partition<'a> {
    pub runs: &'a VecDeque<Run>,
    /// It is read as far as it went at this time.
    pub whole_at_ms: i64,
    /// Its table has just joined, so it has events of transactions that nobody remembers.
    pub is_new: bool,
    /// Before this offset, no event is of a transaction whose END is still to be read. None while that is unknown.
    pub idle_before: Option<Offset>,
    /// Where several tables take one partition, only the events of the table that has read least count.
    pub is_counted: bool,
}

pub struct Facts<'a> {
    pub log: &'a Log,
    pub partitions: Vec<Partition<'a>>,
    /// For each source table, the offset from which transactions must have all their events after the cuts. None for one
    /// that no table of the group takes.
    pub counted_from: Vec<Option<Offset>>,
    /// Some table has events of the transactions that began before this offset, so a point must have them all.
    pub floor: Offset,
    /// The newest change of the last point. None before the first.
    pub position: Option<SourceOrder>,
    pub now_ms: i64,
    pub timeout_ms: i64,
    /// How long a producer may take to bring to one partition what it has sent before an END.
    pub producer_delay_ms: i64,
    pub proceeds: bool,
    /// Whether the transaction topic is read to its end.
    pub has_all_ends: bool,
    /// A point is kept below this size, unless it is the least that is possible.
    pub budget_bytes: usize,
}

#[derive(Debug, PartialEq)]
pub struct Point {
    /// How many of the pending transactions it has.
    pub transactions: usize,
    /// How many runs of each partition.
    pub runs: Vec<usize>,
    pub position: Option<SourceOrder>,
    /// The first of the overdue events or END records that it goes on without.
    pub lacks: Option<Obstacle>,
}

/// What keeps the group from a later point. Transactions and partitions are named by their indexes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    Events {
        transaction: usize,
        table: SourceTable,
        expected: u64,
        arrived: u64,
        is_overdue: bool,
    },
    /// The partition may have earlier events that are not in its changelog yet.
    Partition {
        partition: usize,
        is_overdue: bool,
    },
    /// No END is known for the partition's events from `offset` on.
    End {
        partition: usize,
        offset: Offset,
        has_block: bool,
        is_overdue: bool,
    },
    /// A table that has just joined may have applied events of the transaction that is still open.
    Floor,
}

#[derive(Debug, PartialEq)]
pub struct Choice {
    pub point: Option<Point>,
    pub obstacle: Option<Obstacle>,
    /// Whether only the budget stands in the way of a later point.
    pub has_more: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// It is of the pending transaction with this rank.
    Counted(usize),
    /// It has no block, and came before the transaction with this rank.
    Before(usize),
    /// It is of a transaction that a point has had, or goes with the run before it.
    Passed,
    /// A replay from further back than is remembered. Its END may come again and count it, so no cut ends on it.
    OldReplay,
    /// Its END has not been read, or it has no block and no transaction is known to come after it.
    Unknown,
    /// It is `Unknown` and overdue, and the user lets it pass.
    GivenUp,
}

/// A partition's runs, each with its place and its rank.
type Ranked = Vec<(Place, usize)>;

/// A source table, with how many changes a transaction has of it and how many have arrived.
type Shortfall = (SourceTable, u64, u64);

struct Chooser<'a> {
    facts: &'a Facts<'a>,
    pending: &'a VecDeque<Transaction>,
    /// For each rank, the newest change up to it.
    positions: Vec<Option<SourceOrder>>,
    /// When each transaction without an END was last seen to grow.
    grown_ms: HashMap<TransactionId, i64>,
}

pub fn choose(facts: &Facts<'_>) -> Choice {
    let chooser = Chooser::new(facts);
    let ranked: Vec<Ranked> = facts.partitions.iter().map(|partition| chooser.rank(partition)).collect();
    let (needs, shortfall) = chooser.count(&ranked);
    let last = facts.log.pending.len();
    let read = [false, true].map(|surely| chooser.least_read(&ranked, surely));
    let is_idle = facts.partitions.iter().all(|partition| partition.idle_before.is_some());

    let (mut bytes, mut needs_time) = (vec![0; last + 2], vec![false; last + 2]);
    for (partition, ranked) in facts.partitions.iter().zip(&ranked) {
        for (run, (place, rank)) in partition.runs.iter().zip(ranked).filter(|(_, (_, rank))| *rank != NEVER) {
            bytes[*rank] += run.bytes;
            needs_time[*rank] |= matches!(place, Place::Before(_));
        }
    }
    let least = facts.log.pending.partition_point(|own| own.began < facts.floor);
    let knows_floor = facts.log.read >= facts.floor && facts.log.open.is_none_or(|(_, began)| began >= facts.floor);
    let (mut chosen, mut obstacle, mut has_more) = (None, None, false);
    let (mut needed, mut total, mut given_up) = (0, 0, None);
    let lost_end = chooser.unknown(&ranked).map(|own| (chooser.rank_by_position(own.1), own)).min_by_key(|own| own.0);
    for rank in 0..=last + usize::from(is_idle) {
        if let Some(transaction) = rank.checked_sub(1).and_then(|at| facts.log.pending.get(at)) {
            // Events that the source committed before this transaction belong to any point that has it.
            if let Some((_, (partition, run))) = lost_end.filter(|(before, _)| *before <= rank) {
                obstacle = Some(chooser.lacking_end(partition, run));
                break;
            }
            let is_short = needs[rank] == NEVER;
            // Counts say nothing of rows without a block, and not all of a transaction that is partly applied or resumed.
            let is_uncounted = transaction.is_resumed || transaction.began < facts.floor || facts.position.is_none();
            let is_overdue = chooser.is_overdue(transaction);
            let (read, partition) = read[usize::from(is_uncounted || needs_time[rank] || (is_short && is_overdue))];
            let is_read = rank <= read || !Safeguard::PointFollowsPartitions.holds();
            let events = || {
                let (table, expected, arrived) = shortfall.get(&rank).copied().unwrap_or((SourceTable(0), 0, 0));
                Obstacle::Events { transaction: rank - 1, table, expected, arrived, is_overdue }
            };
            if is_short && !(is_read && is_overdue && facts.proceeds) {
                obstacle = Some(if is_read || !is_overdue { events() } else { chooser.behind(partition, transaction) });
                break;
            } else if !is_read {
                obstacle = Some(chooser.behind(partition, transaction));
                break;
            }
            given_up = given_up.or_else(|| is_short.then(|| (rank, events())));
            needed = if is_short { needed } else { needed.max(needs[rank]) };
        }
        total += bytes[rank];
        if needed <= rank && least <= rank && knows_floor {
            // No cut ends on an old replay, so bytes alone do not show that a point moves.
            let moves = |rank: usize| rank > 0 || chooser.point(&ranked, 0, None).runs.iter().any(|count| *count > 0);
            has_more = total > facts.budget_bytes && chosen.is_some_and(moves);
            if has_more {
                break;
            }
            chosen = Some(rank);
        }
    }
    let lacks = |rank: usize| given_up.filter(|(from, _)| *from <= rank).map(|(_, events)| events);
    let point = chosen.map(|rank| chooser.point(&ranked, rank, lacks(rank)));
    let oldest = || chooser.unknown(&ranked).min_by_key(|(_, run)| run.seen_ms).filter(|_| !has_more);
    let obstacle = obstacle
        .or_else(|| oldest().map(|(partition, run)| chooser.lacking_end(partition, run)))
        .or((!knows_floor && facts.floor != Offset::MAX).then_some(Obstacle::Floor));
    Choice { point, obstacle, has_more }
}

impl<'a> Chooser<'a> {
    fn new(facts: &'a Facts<'a>) -> Self {
        let pending = &facts.log.pending;
        let (mut positions, mut grown_ms) = (vec![None; pending.len() + 1], HashMap::new());
        let mut near = 0;
        for run in facts.partitions.iter().flat_map(|partition| partition.runs) {
            let Contents::Transaction(id) = run.contents else { continue };
            match facts.log.find_from(near, id) {
                Some(at) => (near, positions[at + 1]) = (at, newer(positions[at + 1], Some(run.newest))),
                None => {
                    _ = grown_ms.entry(id).and_modify(|ms: &mut i64| *ms = run.seen_ms.max(*ms)).or_insert(run.seen_ms)
                }
            }
        }
        let mut newest = facts.position;
        for position in &mut positions {
            newest = position.or(newest);
            *position = newest;
        }
        Self { facts, pending, positions, grown_ms }
    }

    /// Later records of its topic show its age too, so that a backlog does not wait anew for each transaction.
    fn is_overdue(&self, transaction: &Transaction) -> bool {
        let newest_ms = self.pending.back().and_then(|last| last.kafka_ms);
        let age_ms = newest_ms.zip(transaction.kafka_ms).map_or(0, |(newest, own)| newest.saturating_sub(own));
        age_ms.max(self.facts.now_ms - transaction.read_ms) >= self.facts.timeout_ms
    }

    fn has_stalled(&self, run: &Run) -> bool {
        let grown_ms = if let Contents::Transaction(id) = run.contents { self.grown_ms.get(&id) } else { None };
        self.facts.now_ms - grown_ms.unwrap_or(&run.seen_ms) >= self.facts.timeout_ms
    }

    /// Whether its END would have been read by now, had it been sent.
    fn has_no_end(&self, run: &Run) -> bool {
        self.facts.has_all_ends || self.rank_by_position(run) <= self.pending.len()
    }

    fn behind(&self, partition: usize, transaction: &Transaction) -> Obstacle {
        Obstacle::Partition { partition, is_overdue: self.facts.now_ms - transaction.read_ms >= self.facts.timeout_ms }
    }

    /// The rank of the first transaction that came after the run in the source's log.
    fn rank_by_position(&self, run: &Run) -> usize {
        self.positions.partition_point(|own| own.is_none_or(|own| !run.newest.is_older_than(&own)))
    }

    fn place(&self, run: &Run, is_new: bool, near: usize) -> Place {
        let (log, last) = (self.facts.log, self.pending.len());
        match run.contents {
            Contents::Trailing => Place::Passed,
            Contents::Transaction(id) => match log.find_from(near, id) {
                Some(at) => Place::Counted(at + 1),
                None if log.has_passed(id) => Place::Passed,
                None if self.facts.position.is_some_and(|own| run.newest.is_older_than(&own)) => {
                    if is_new {
                        Place::Passed
                    } else {
                        Place::OldReplay
                    }
                }
                None => Place::Unknown,
            },
            Contents::Truncate => Place::Before(self.rank_by_position(run)),
            Contents::Unmarked => {
                Some(self.rank_by_position(run)).filter(|rank| *rank <= last).map_or(Place::Unknown, Place::Before)
            }
            // A snapshot's rows have no place in the source's log. One producer sends them and the END records.
            Contents::Snapshot | Contents::IncrementalSnapshot => Place::Before(
                1 + self
                    .pending
                    .partition_point(|own| own.kafka_ms.zip(run.kafka_ms).is_some_and(|(end, row)| end < row)),
            ),
        }
    }

    fn rank(&self, partition: &Partition<'_>) -> Ranked {
        let (mut ranked, mut reached, last) = (Ranked::with_capacity(partition.runs.len()), 0, self.pending.len());
        for run in partition.runs {
            let place = self.place(run, partition.is_new, reached);
            let is_first_of_its_rank = matches!(place, Place::Counted(rank) if rank > reached);
            reached = if let Place::Counted(rank) = place { reached.max(rank) } else { reached };
            ranked.push((place, if is_first_of_its_rank { reached } else { NEVER }));
        }
        // What precedes a transaction's first events in its partition came before that transaction, whatever clocks say.
        let mut next = NEVER;
        for (run, (place, first_of)) in partition.runs.iter().zip(&mut ranked).rev() {
            next = next.min(*first_of);
            *place = match *place {
                Place::Before(rank) => Place::Before(rank.min(next)),
                Place::Unknown if run.contents == Contents::Unmarked && next != NEVER => Place::Before(next),
                Place::Unknown
                    if self.facts.proceeds && (next != NEVER || self.has_no_end(run)) && self.has_stalled(run) =>
                {
                    Place::GivenUp
                }
                other => other,
            };
        }
        let mut reached = 0;
        for (run, (place, rank)) in partition.runs.iter().zip(&mut ranked) {
            reached = reached.max(match *place {
                Place::Before(own) if own > last && partition.idle_before <= Some(run.first) => NEVER,
                Place::Counted(own) | Place::Before(own) => own,
                Place::Passed | Place::OldReplay => 0,
                Place::GivenUp => self.rank_by_position(run).min(last),
                Place::Unknown => NEVER,
            });
            *rank = reached;
        }
        ranked
    }

    /// For each transaction's rank, the rank at which the cuts have all its events. For those that never do, also the
    /// first table that falls short.
    fn count(&self, ranked: &[Ranked]) -> (Vec<usize>, HashMap<usize, Shortfall>) {
        let mut parts: Vec<(usize, SourceTable, usize, &Numbers)> = Vec::new();
        for (partition, ranked) in self.facts.partitions.iter().zip(ranked).filter(|(own, _)| own.is_counted) {
            for (run, (place, rank)) in partition.runs.iter().zip(ranked).filter(|(_, (_, rank))| *rank != NEVER) {
                if let Place::Counted(own) = place {
                    parts.extend(run.numbers().map(|(table, numbers)| (*own, *table, *rank, numbers)));
                }
            }
        }
        // Each partition's are nearly in order, and this sort merges such stretches.
        parts.sort_by_key(|(own, table, rank, _)| (*own, *table, *rank));
        let (mut needs, mut shortfall, mut rest) = (vec![0; self.pending.len() + 1], HashMap::new(), parts.as_slice());
        for (own, transaction) in (1..).zip(self.pending) {
            for &(table, expected) in &transaction.counts {
                let skipped = rest.iter().take_while(|part| (part.0, part.1) < (own, table)).count();
                rest = &rest[skipped..];
                let from = self.facts.counted_from.get(table.0).copied().flatten();
                if from.is_none_or(|from| transaction.began < from) || !Safeguard::PointCountsEvents.holds() {
                    continue;
                }
                let (mut numbers, mut parts) =
                    (Numbers::default(), rest.iter().take_while(|part| (part.0, part.1) == (own, table)));
                let completing = parts.find(|(.., more)| {
                    numbers.add(more);
                    numbers.count() >= expected
                });
                needs[own] = needs[own].max(completing.map_or(NEVER, |part| part.2));
                if completing.is_none() {
                    shortfall.entry(own).or_insert((table, expected, numbers.count()));
                }
            }
        }
        (needs, shortfall)
    }

    /// How many transactions every partition is read past, and the partition that sets this limit.
    fn least_read(&self, ranked: &[Ranked], surely: bool) -> (usize, usize) {
        let read = |(partition, ranked): (&Partition<'_>, &Ranked)| {
            let whole_at_ms =
                partition.whole_at_ms.saturating_sub(if surely { self.facts.producer_delay_ms } else { 0 });
            // A producer with a backlog delays a partition for longer, and that shows: its last run still grows.
            let grows = |run: &Run| {
                matches!(run.contents, Contents::Snapshot | Contents::Transaction(_)) && run.seen_ms >= whole_at_ms
            };
            let whole_at_ms = if surely && partition.runs.back().is_some_and(grows) { i64::MIN } else { whole_at_ms };
            // A partition has its events in the order of their commits.
            let later = partition.runs.iter().zip(ranked).map(|(run, (place, _))| match place {
                Place::Counted(rank) => rank - 1,
                Place::Unknown if run.contents != Contents::Unmarked => self.pending.len(),
                _ => 0,
            });
            later.chain([self.pending.partition_point(|own| own.read_ms < whole_at_ms)]).max().unwrap_or(0)
        };
        self.facts.partitions.iter().zip(ranked).map(read).zip(0..).min().unwrap_or((NEVER, 0))
    }

    fn point(&self, ranked: &[Ranked], rank: usize, lacks: Option<Obstacle>) -> Point {
        let taken = |ranked: &Ranked| {
            let within = &ranked[..ranked.partition_point(|(_, own)| *own <= rank)];
            within.iter().rposition(|(place, _)| *place != Place::OldReplay).map_or(0, |last| last + 1)
        };
        let runs: Vec<usize> = ranked.iter().map(taken).collect();
        let given_up = |(partition, count): (usize, &usize)| {
            let at = ranked[partition][..*count].iter().position(|(place, _)| *place == Place::GivenUp)?;
            Some(self.lacking_end(partition, &self.facts.partitions[partition].runs[at]))
        };
        let lacks = lacks.or_else(|| runs.iter().enumerate().find_map(given_up));
        let transactions = rank.min(self.pending.len());
        Point { transactions, runs, position: self.positions[transactions], lacks }
    }

    /// Each partition's first run without an END.
    fn unknown(&self, ranked: &[Ranked]) -> impl Iterator<Item = (usize, &'a Run)> {
        let first = |(at, (partition, ranked)): (usize, (&'a Partition<'a>, &Ranked))| {
            Some((at, &partition.runs[ranked.iter().position(|(place, _)| *place == Place::Unknown)?]))
        };
        self.facts.partitions.iter().zip(ranked).enumerate().filter_map(first)
    }

    fn lacking_end(&self, partition: usize, run: &Run) -> Obstacle {
        let (has_block, is_overdue) =
            (run.contents != Contents::Unmarked, self.has_no_end(run) && self.has_stalled(run));
        Obstacle::End { partition, offset: run.first, has_block, is_overdue }
    }
}

fn newer(one: Option<SourceOrder>, other: Option<SourceOrder>) -> Option<SourceOrder> {
    one.zip(other).map(|(one, other)| one.newer_of(other)).or(one).or(other)
}
