//! Puts one topic's events in the order in which they apply, and decides which of them still count. Pure.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use crate::change::{Event, FoldMemory, Key, Op, PartitionMark, Position, SnapshotMark, SnapshotMemory, Stamp};
use crate::safeguard::Safeguard;

/// Indexes into `events`: by offset within a partition, and by the source's order across partitions.
pub fn merge(events: &[Event], chosen: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut partitions: BTreeMap<i32, Vec<usize>> = BTreeMap::new();
    chosen.for_each(|at| partitions.entry(events[at].at.partition).or_default().push(at));
    partitions.values_mut().for_each(|queue| queue.sort_by_key(|at| events[*at].offset));
    let mut queues: Vec<_> = partitions.into_values().map(Vec::into_iter).collect();
    if let [only] = queues.as_mut_slice() {
        return only.collect();
    }
    // The two halves of a key change share a position, and the delete goes first.
    let entry = |at: usize, queue: usize| Reverse((events[at].stamp(), events[at].op != Op::Delete, queue, at));
    let mut heads: BinaryHeap<_> =
        queues.iter_mut().enumerate().filter_map(|(queue, rest)| Some(entry(rest.next()?, queue))).collect();
    let mut merged = Vec::new();
    while let Some(Reverse((.., queue, at))) = heads.pop() {
        merged.push(at);
        heads.extend(queues[queue].next().map(|next| entry(next, queue)));
    }
    merged
}

/// An event that empties the table of everything older: a truncate, or a full snapshot of a table without a key.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    pub stamp: Stamp,
    partition: i32,
    offset: i64,
}

impl Barrier {
    fn at(event: &Event) -> Self {
        Self { stamp: event.stamp(), partition: event.at.partition, offset: event.offset }
    }

    pub fn removes(&self, event: &Event) -> bool {
        event.at.partition == self.partition && event.offset < self.offset
    }

    /// Whether another partition has applied events that must survive it.
    pub fn is_late(&self, memory: &FoldMemory) -> bool {
        memory
            .partitions
            .iter()
            .any(|(partition, mark)| *partition != self.partition && !mark.newest.is_older_than(&self.stamp))
    }
}

/// Whether a truncate or a snapshot that is remembered has removed the event's row.
pub fn is_superseded(event: &Event, memory: &FoldMemory) -> bool {
    let stamp = event.stamp();
    let by_snapshot = |snapshot: SnapshotMemory| match stamp.position == snapshot.stamp.position && event.op == Op::Read
    {
        true => snapshot.restarted && stamp.ts_ms < snapshot.stamp.ts_ms,
        false => stamp.is_older_than(&snapshot.stamp),
    };
    event.op != Op::Tombstone
        && (memory.truncate.is_some_and(|truncate| stamp.is_older_than(&truncate) && Safeguard::TruncateMemory.holds())
            || memory.snapshot.is_some_and(by_snapshot))
}

pub struct Admission {
    /// The new events that count, merged.
    pub events: Vec<usize>,
    /// Deletes that their partition has brought before: the connector is replaying.
    pub replayed_deletes: Vec<usize>,
    pub barriers: Vec<Barrier>,
    pub memory: FoldMemory,
}

/// `chosen` are the indexes of one topic's events. `keys` is none for a table without a key.
pub fn admit(events: &[Event], chosen: Vec<usize>, keys: Option<&[Key]>, memory: &FoldMemory) -> Admission {
    let mut admission =
        Admission { events: Vec::new(), replayed_deletes: Vec::new(), barriers: Vec::new(), memory: memory.clone() };
    let own_work = without_idle_tombstones(events, chosen, keys, memory);
    for at in merge(events, own_work.kept.into_iter()) {
        let (event, memory) = (&events[at], &mut admission.memory);
        let stamp = event.stamp();
        let mark = memory
            .partitions
            .entry(event.at.partition)
            .or_insert(PartitionMark::new(Stamp { ts_ms: i64::MIN, position: None }));
        if event.op == Op::Delete
            && stamp.position.is_some()
            && (stamp == mark.newest || stamp.is_older_than(&mark.newest))
        {
            admission.replayed_deletes.push(at);
        }
        let after_snapshot =
            std::mem::replace(&mut mark.snapshot_ended, keys.is_none() && event.snapshot == SnapshotMark::Last);
        let is_replay = keys.is_none() && is_replay(event, mark) && Safeguard::ReplayDetection.holds();
        if keys.is_some() && event.op != Op::Tombstone {
            mark.newest = mark.newest.max(stamp);
        }
        let is_known_truncate = event.op == Op::Truncate && stamp.position.is_some() && memory.truncate == Some(stamp);
        if is_replay || is_known_truncate || is_superseded(event, memory) {
            continue;
        }
        if event.op == Op::Truncate {
            memory.truncate = Some(stamp);
            admission.barriers.push(Barrier::at(event));
            continue;
        }
        if keys.is_none() && begins_snapshot(event, after_snapshot, &mut memory.snapshot) {
            admission.barriers.push(Barrier::at(event));
        }
        admission.events.push(at);
    }
    for (partition, deleted) in own_work.last_deleted {
        admission.memory.partitions.entry(partition).and_modify(|mark| mark.deleted = deleted);
    }
    if !admission.barriers.is_empty() {
        let Admission { events: admitted, barriers, memory, .. } = &mut admission;
        admitted.retain(|at| survives(&events[*at], barriers, memory));
    }
    admission
}

pub fn survives(event: &Event, barriers: &[Barrier], memory: &FoldMemory) -> bool {
    !is_superseded(event, memory) && !barriers.iter().any(|barrier| barrier.removes(event))
}

struct OwnWork {
    kept: Vec<usize>,
    last_deleted: BTreeMap<i32, Option<Key>>,
}

/// A tombstone right after the delete of its key has that delete's position, and so changes nothing.
fn without_idle_tombstones(
    events: &[Event],
    mut by_offset: Vec<usize>,
    keys: Option<&[Key]>,
    memory: &FoldMemory,
) -> OwnWork {
    let mut last_deleted: BTreeMap<i32, Option<Key>> =
        memory.partitions.iter().map(|(partition, mark)| (*partition, mark.deleted)).collect();

    by_offset.sort_by_key(|at| (events[*at].at.partition, events[*at].offset));
    by_offset.retain(|at| {
        let (event, key) = (&events[*at], keys.map(|keys| keys[*at]));
        let before = std::mem::replace(
            last_deleted.entry(event.at.partition).or_default(),
            key.filter(|_| event.op == Op::Delete),
        );
        event.op != Op::Tombstone || (key.is_some() && before != key)
    });
    OwnWork { kept: by_offset, last_deleted }
}

/// Without a key a replay would double rows, so streamed events up to the partition's newest position are dropped.
/// The rows of one `COPY` share a position, so it also matters how many of them there were.
pub fn is_replay(event: &Event, mark: &mut PartitionMark) -> bool {
    let stamp = event.stamp();
    let is_new_run =
        std::mem::replace(&mut mark.run, event.run).zip(event.run).is_some_and(|(before, now)| before != now);
    if event.op == Op::Read || stamp.position.is_none() {
        if stamp > mark.newest {
            (mark.newest, mark.ties, mark.repeated) = (stamp, 0, None);
        }
        return false;
    }
    if stamp.is_older_than(&mark.newest) && mark.ties > 0 {
        mark.repeated = Some(0);
        return true;
    }
    if stamp != mark.newest {
        (mark.newest, mark.ties, mark.repeated) = (stamp, 1, None);
        return false;
    }
    // An update follows its old row at the same position; anything else that cannot tie there is a replay.
    let must_be_alone = event.op != Op::Update && event.position.is_some_and(|position| !position.may_tie(event.op));
    match if is_new_run || must_be_alone { Some(0) } else { mark.repeated } {
        Some(repeated) if repeated < mark.ties => mark.repeated = Some(repeated + 1),
        _ => {
            (mark.ties, mark.repeated) = (mark.ties + 1, None);
            return false;
        }
    }
    true
}

/// A replay of records without a key need not land on their first partition. Takes out of `order` the events that
/// another partition has had too, there or among `earlier`. Equal rows that may tie are repeats only if another run of the connector sent them.
pub fn drop_repeats_across_partitions(events: &[Event], rows: &[Key], earlier: &[usize], order: &mut Vec<usize>) {
    let mut firsts: HashMap<(Position, bool, Key), &Event> = HashMap::new();
    let mut is_first = |at: &usize| {
        let event = &events[*at];
        let Some(position) = event.position.filter(|_| event.op != Op::Read) else { return true };
        let first = *firsts.entry((position, event.op.writes_row(), rows[*at])).or_insert(event);
        let is_another_row =
            position.may_tie(event.op) && first.run.zip(event.run).is_none_or(|(then, now)| then == now);
        first.at == event.at || first.stamp() != event.stamp() || is_another_row
    };
    earlier.iter().for_each(|at| _ = is_first(at));
    order.retain(is_first);
}

/// Whether the event is the first to arrive of a full snapshot.
fn begins_snapshot(event: &Event, after_snapshot: bool, remembered: &mut Option<SnapshotMemory>) -> bool {
    if event.op != Op::Read || event.snapshot == SnapshotMark::Incremental || event.position.is_none() {
        return false;
    }
    let is_first = event.snapshot == SnapshotMark::First;
    let same_position = remembered.as_mut().filter(|known| known.stamp.position == event.position);
    let restarted = same_position.is_some();
    if let Some(known) = same_position.filter(|known| !(after_snapshot || is_first && known.begun)) {
        known.begun |= is_first;
        return false;
    }
    *remembered = Some(SnapshotMemory { stamp: event.stamp(), begun: is_first, restarted });
    true
}

/// Events that another partition had overtaken before they came: their keys may have newer events that are applied already.
pub fn late<'a>(events: &'a [Event], admitted: &'a [usize], memory: &FoldMemory) -> impl Iterator<Item = usize> + 'a {
    let mut newest: Vec<(Stamp, i32)> =
        memory.partitions.iter().map(|(partition, mark)| (mark.newest, *partition)).collect();
    newest.sort_by_key(|pair| Reverse(*pair));
    admitted.iter().copied().filter(move |at| {
        let (event, stamp) = (&events[*at], events[*at].stamp());
        let others = newest.iter().find(|(_, partition)| *partition != event.at.partition);
        others.is_some_and(|(others, _)| stamp.is_older_than(others) || (event.op == Op::Delete && stamp == *others))
    })
}
