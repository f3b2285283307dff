//! Which events of a history table count. Pure.
//!
//! In a current table a replay does no harm, since the later events follow it again. Here it would add versions.

use hashbrown::{HashMap, HashSet};

use super::order::merge;
use super::snapshots;
use crate::change::{Event, Flag, FoldMemory, Key, Op, SnapshotMemory, SourceOrder};

/// Stands for a truncate's key.
const ALL_KEYS: Key = Key(0, 0);

pub fn key_of(event: &Event, key: Key) -> Key {
    if event.op == Op::Truncate { ALL_KEYS } else { key }
}

/// An event that is older than one that came before it, so that its key may have newer events.
pub struct Suspect {
    pub at: usize,
    /// Whether its own partition has brought a newer one, which only a connector that starts over does.
    pub is_sent_again: bool,
}

/// `order` has one source table's new events, and `before` is its memory without them.
pub fn suspects(events: &[Event], order: &[usize], before: &FoldMemory) -> Vec<Suspect> {
    let mut newest: HashMap<i32, SourceOrder> =
        before.partitions.iter().map(|(own, mark)| (*own, mark.newest)).collect();
    let furthest = before.partitions.values().map(|mark| mark.newest).reduce(SourceOrder::newer_of);
    let mut found = Vec::new();
    for &at in order.iter().filter(|at| !matches!(events[**at].op, Op::Tombstone | Op::Skipped)) {
        let (event, own) = (&events[at], events[at].source_order());
        let in_partition = newest.entry(event.at.partition).or_insert(SourceOrder::EARLIEST);
        let is_behind = own.is_older_than(in_partition) && event.source_ts_ms.is_some();
        *in_partition = in_partition.newer_of(own);
        // Both halves of a key change have one position, and the delete goes first.
        let is_late = |other: SourceOrder| own.is_older_than(&other) || (event.op == Op::Delete && own == other);
        if is_behind
            || (before.partitions.keys().any(|own| *own != event.at.partition) && furthest.is_some_and(is_late))
        {
            found.push(Suspect {
                at,
                is_sent_again: is_behind && event.is_streamed() && !event.has(Flag::FirstTransaction),
            });
        }
    }
    found
}

/// What a partition has had of one key.
#[derive(Default, Clone, Copy)]
struct Last {
    seen: Option<Op>,
    kept: Option<usize>,
    streamed: Option<usize>,
}

/// Takes the replays out of `order`, which has each partition's events by offset. `rows` has a hash of each event's row.
pub fn drop_replays(events: &[Event], keys: &[Key], rows: &[Key], order: &mut Vec<usize>) {
    let mut last: HashMap<(Key, i32), Last> = HashMap::new();
    let mut newest: HashMap<i32, SourceOrder> = HashMap::new();
    let mut originals: HashMap<(Key, i64, _, u8, Key), usize> = HashMap::new();
    order.retain(|&at| {
        let (event, own, key) = (&events[at], events[at].source_order(), key_of(&events[at], keys[at]));
        let truncate = last.get(&(ALL_KEYS, event.at.partition)).and_then(|own| own.streamed);
        let last = last.entry((key, event.at.partition)).or_default();
        if last.seen.replace(event.op) == Some(Op::Delete) && event.op == Op::Tombstone {
            return false;
        }
        let in_partition = newest.entry(event.at.partition).or_insert(SourceOrder::EARLIEST);
        let has_gone_back = own.is_older_than(in_partition);
        if event.source_ts_ms.is_some() {
            *in_partition = in_partition.newer_of(own);
        }
        let content = (key, own.ts_ms, own.position, event.op as u8, rows[at]);
        let original = originals.get(&content).copied().unwrap_or(at);
        // A row can return to the same values within one position or millisecond, so being equal is not enough.
        let is_repeated = event.source_ts_ms.is_some()
            && original != at
            && (events[original].at != event.at || has_gone_back || last.kept == Some(original));
        let is_outranked = |other: usize| events[other].source == event.source && event.loses_to(&events[other]);
        if is_repeated || last.streamed.into_iter().chain(truncate).any(is_outranked) {
            return false;
        }
        originals.insert(content, original);
        last.kept = Some(at);
        last.streamed = Some(at).filter(|_| event.is_streamed()).or(last.streamed);
        true
    });
}

/// Those of `order` that repeat no other, in order. An `applied` event counts as the original wherever it sorts.
pub fn new_events(events: &[Event], keys: &[Key], rows: &[Key], order: &[usize], applied: &[usize]) -> Vec<usize> {
    let content = |at: usize| {
        let (event, own) = (&events[at], events[at].source_order());
        (key_of(event, keys[at]), own.ts_ms, own.position, event.op as u8, rows[at])
    };
    // A replay that came behind newer events of its partition did not count, so its original still must.
    let mut counted = merge(events, applied.iter().copied());
    drop_replays(events, keys, rows, &mut counted);
    let originals: HashMap<_, usize> = counted.into_iter().map(|at| (content(at), at)).collect();
    let is_applied_elsewhere = |at: usize| {
        events[at].source_ts_ms.is_some()
            && originals.get(&content(at)).is_some_and(|own| events[*own].at != events[at].at)
    };
    let mut kept = merge(events, applied.iter().chain(order).copied());
    drop_replays(events, keys, rows, &mut kept);
    let applied: HashSet<usize> = applied.iter().copied().collect();
    kept.retain(|at| !applied.contains(at) && (applied.is_empty() || !is_applied_elsewhere(*at)));
    kept
}

/// Whether a new event belongs before one that is applied.
pub fn is_overtaken(new: &Event, applied: &Event) -> bool {
    let is_first_half = new.op == Op::Delete && applied.op.writes_row() && new.source_order() == applied.source_order();
    new.at != applied.at && (new.loses_to(applied) || (is_first_half && new.position.is_some()))
}

/// Whether the versions of the rows that the snapshot lacked have been closed.
fn has_replaced_rows(snapshot: &SnapshotMemory) -> bool {
    snapshot.is_repeat && !snapshot.is_pending && !snapshot.keeps_older
}

/// Whether a repeated snapshot may have closed a version only because this new event had not arrived.
pub fn is_late_for(snapshot: &SnapshotMemory, event: &Event) -> bool {
    if snapshots::contains(snapshot, event) {
        return has_replaced_rows(snapshot);
    }
    let end_ms = snapshot.end.map_or(snapshot.source_order.ts_ms, |(.., end_ms)| end_ms);
    snapshot.is_repeat
        && !matches!(event.op, Op::Tombstone | Op::Skipped)
        && !snapshots::is_followed_by(snapshot, event)
        && event.source_order().ts_ms <= end_ms
}

/// Corrects the times at which snapshots closed a key's versions, given all its `events` from `since_ms` on.
pub fn correct_ends(ends_ms: &mut Vec<i64>, since_ms: i64, snapshot: &SnapshotMemory, events: &[&Event]) {
    let start_ms = snapshot.source_order.ts_ms;
    if has_replaced_rows(snapshot) && start_ms >= since_ms && !ends_ms.contains(&start_ms) {
        ends_ms.push(start_ms);
        ends_ms.sort_unstable();
    }
    for event in events.iter().filter(|event| event.op.writes_row()) {
        let own_ms = event.source_order().ts_ms;
        if event.is_in_full_snapshot() {
            let other_ms = if snapshots::contains(snapshot, event) { start_ms } else { own_ms };
            ends_ms.retain(|end_ms| !(own_ms.min(other_ms)..=own_ms.max(other_ms)).contains(end_ms));
        } else {
            // A snapshot of the same moment that lacks the row was taken before it.
            let follows = own_ms <= start_ms && snapshots::is_followed_by(snapshot, event);
            ends_ms.retain(|end_ms| *end_ms != own_ms && !(follows && *end_ms == start_ms));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Position, TopicPartition};

    /// Events of one key, each as its partition, operation, time and value. Time is also position, unless it is negative.
    fn kept(stream: &[(i32, &str, i64, u64)]) -> Vec<usize> {
        let event = |(offset, &(partition, op, time, _)): (i64, &(i32, &str, i64, u64))| Event {
            source_ts_ms: Some(time.abs()).filter(|_| op != "tombstone"),
            position: (time > 0).then(|| Position([time.unsigned_abs(), time.unsigned_abs(), 0])),
            ..Event::new(Op::from_code(op).unwrap(), TopicPartition::new("t", partition), offset)
        };
        let events: Vec<Event> = (0..).zip(stream).map(event).collect();
        let rows: Vec<Key> = stream.iter().map(|own| Key(own.3, 0)).collect();
        let mut order = Vec::from_iter(0..stream.len());
        drop_replays(&events, &vec![Key(1, 1); stream.len()], &rows, &mut order);
        order
    }

    #[test]
    fn a_replay_is_dropped_and_a_return_to_earlier_values_is_not() {
        assert_eq!(kept(&[(0, "c", 1, 7), (0, "u", 2, 8), (0, "c", 1, 7), (0, "u", 2, 8), (0, "u", 3, 7)]), [0, 1, 4]);
        assert_eq!(kept(&[(0, "u", -1, 7), (0, "u", -1, 8), (0, "u", -1, 7)]), [0, 1, 2]);
        assert_eq!(kept(&[(0, "u", -1, 7), (0, "u", -2, 8), (0, "u", -1, 7), (0, "u", -2, 8)]), [0, 1]);
        assert_eq!(kept(&[(0, "u", 1, 7), (1, "u", 1, 7)]), [0]);
        assert_eq!(kept(&[(0, "u", 1, 7), (0, "t", 2, 0), (0, "u", 1, 7), (0, "t", 2, 0)]), [0, 1]);
        let deleted = [(0, "d", 1, 0), (0, "tombstone", 0, 0)];
        assert_eq!(kept(&[&deleted[..], &[(0, "c", 2, 7)], &deleted].concat()), [0, 2]);
    }
}
