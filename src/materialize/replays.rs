//! Finds the events that a connector sends again, in a table without a key, where each would double a row. Pure.

use std::collections::{BTreeMap, HashMap};

use crate::change::{Event, Flag, Key, Op, PartitionMark, Position};

/// Streamed events up to the partition's newest position are replays. Changes can share a position, as the rows of one
/// `COPY` do, so it also matters how many there were. `row` is the hash of the event's row.
pub fn is_replay(event: &Event, row: Option<Key>, mark: &mut PartitionMark) -> bool {
    let source_order = event.source_order();
    let is_same_run = std::mem::replace(&mut mark.run, event.run).zip(event.run).map(|(before, now)| before == now);
    let content =
        row.zip(event.position).map(|(row, position)| (row.0 ^ position.0[1] ^ position.0[2] ^ event.op as u64) as u32);
    let begin = |mark: &mut PartitionMark, ties: u64, group: u64| {
        let first_tie = if group > 1 { mark.first_tie } else { content.filter(|_| group > 0) };
        *mark = PartitionMark {
            newest: source_order,
            ties,
            group,
            first_tie,
            repeated: None,
            is_unordered: false,
            ..*mark
        };
    };
    let Some(position) = event.position.filter(|_| event.op != Op::Read) else {
        if source_order > mark.newest {
            begin(mark, 0, 0);
        }
        return false;
    };
    let is_in_group = mark.group > 0 && mark.newest.position.is_some_and(|newest| position.shares_group(newest));
    let is_like_first = content.zip(mark.first_tie).map(|(own, first)| own == first);
    if is_in_group && mark.is_unordered {
        let starts_again = is_same_run.map_or(is_like_first == Some(true), |is_same| !is_same);
        return count_repeat(starts_again, mark.group, mark);
    }
    // An update follows its old row at the same position; anything else that cannot tie there is a replay.
    let may_tie = event.op == Op::Update || position.may_tie(event.op);
    let steps_back = Some(position) < mark.newest.position || (Some(position) == mark.newest.position && !may_tie);
    // A compressed binlog gives a transaction's statements one position, and each numbers its rows from the start.
    let may_begin = position.0[2] == 1 || position.0[2] == Position::ALL_TIE;
    if is_in_group
        && steps_back
        && mark.repeated.is_none()
        && is_same_run.unwrap_or(may_begin && is_like_first == Some(false))
    {
        (mark.is_unordered, mark.group) = (true, mark.group + 1);
        return false;
    }
    if source_order.is_older_than(&mark.newest) && mark.ties > 0 {
        // PostgreSQL's LSN alone does not rise from one commit to the next.
        let lacks_commit = position.0[2] == Position::INSERTS_TIE && position.0[0] == position.0[1];
        if lacks_commit && is_same_run == Some(true) && mark.repeated.is_none() && !event.has(Flag::FirstTransaction) {
            return false;
        }
        mark.repeated = Some(0);
        return true;
    }
    if source_order != mark.newest {
        let is_grouped = position.shares_group(position);
        begin(mark, 1, if is_in_group { mark.group + 1 } else { is_grouped.into() });
        return false;
    }
    count_repeat(is_same_run == Some(false) || !may_tie, mark.ties, mark)
}

/// How many of the source's changes the events at `order` stand for.
pub fn count_changes(events: &[Event], order: &[usize]) -> u64 {
    order.iter().filter(|at| !matches!(events[**at].op, Op::Before | Op::Tombstone | Op::Skipped)).count() as u64
}

/// Finds the replays among applied events again. It must see each partition's events in the order of their offsets.
#[derive(Default)]
pub struct Replays {
    marks: BTreeMap<i32, PartitionMark>,
    firsts: HashMap<(Position, bool, Key), (i32, Option<i64>)>,
}

impl Replays {
    pub fn includes(&mut self, event: &Event, row: Option<Key>) -> bool {
        is_replay(event, row, self.marks.entry(event.at.partition).or_default())
    }

    /// The same, with the events that another partition has had. It remembers each event.
    pub fn has_seen(&mut self, event: &Event, row: Key) -> bool {
        let Some(position) = event.position else { return false };
        let (partition, run) =
            *self.firsts.entry((position, event.op.writes_row(), row)).or_insert((event.at.partition, event.run));
        self.includes(event, Some(row)) || (partition != event.at.partition && !is_another_row(event, position, run))
    }
}

/// Whether the event is a change of its own, although one from `first_run` had its position and an equal row.
fn is_another_row(event: &Event, position: Position, first_run: Option<i64>) -> bool {
    match first_run.zip(event.run) {
        Some((then, now)) => then == now && (position.may_tie(event.op) || position.shares_binlog_event(position)),
        None => position.may_tie(event.op),
    }
}

/// Whether a replay under way has not yet repeated all `known` events. If it has, the event is a new one.
fn count_repeat(starts_again: bool, known: u64, mark: &mut PartitionMark) -> bool {
    mark.repeated =
        if starts_again { Some(0) } else { mark.repeated }.filter(|done| *done < known).map(|done| done + 1);
    if mark.repeated.is_none() {
        mark.ties += 1;
        mark.group += u64::from(mark.group > 0);
    }
    mark.repeated.is_some()
}

/// A replayed record without a key can land on another partition than the original. This removes from `order` the
/// events that another partition has had too, in `order` or in `earlier`. Equal rows that may share a position count as
/// repeats only if another run of the connector sent them.
pub fn drop_repeats_across_partitions(events: &[Event], rows: &[Key], earlier: &[usize], order: &mut Vec<usize>) {
    let mut originals: HashMap<(Position, bool, Key), Vec<&Event>> = HashMap::new();
    let mut is_first = |at: &usize| {
        let event = &events[*at];
        let Some(position) = event.position.filter(|_| event.op != Op::Read) else { return true };
        let known = originals.entry((position, event.op.writes_row(), rows[*at])).or_default();
        let is_first = known.iter().all(|first| {
            first.at == event.at
                || first.source_order() != event.source_order()
                || is_another_row(event, position, first.run)
        });
        if is_first && known.iter().all(|first| first.at != event.at) {
            known.push(event);
        }
        is_first
    };
    for at in earlier.iter() {
        is_first(at);
    }
    order.retain(is_first);
}
