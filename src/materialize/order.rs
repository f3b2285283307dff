//! Puts one topic's events in the order in which they apply, and decides which of them still count. Pure.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use crate::change::{Event, FoldMemory, Key, Op, PartitionMark, Position, SnapshotMark, SnapshotMemory, SourceOrder};
use crate::safeguard::Safeguard;

/// Indexes into `events`: by offset within a partition, and by the source's order across partitions.
pub fn merge(events: &[Event], chosen: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut partitions: BTreeMap<i32, Vec<usize>> = BTreeMap::new();
    for at in chosen {
        partitions.entry(events[at].at.partition).or_default().push(at);
    }
    for queue in partitions.values_mut() {
        queue.sort_by_key(|at| events[*at].offset);
    }
    let mut queues: Vec<_> = partitions.into_values().map(Vec::into_iter).collect();
    if let [only] = queues.as_mut_slice() {
        return only.collect();
    }
    // The two halves of a key change share a position, and the delete goes first.
    let entry = |at: usize, queue: usize| Reverse((events[at].source_order(), events[at].op != Op::Delete, queue, at));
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
    pub source_order: SourceOrder,
    partition: i32,
    offset: i64,
}

impl Barrier {
    fn at(event: &Event) -> Self {
        Self { source_order: event.source_order(), partition: event.at.partition, offset: event.offset }
    }

    pub fn removes(&self, event: &Event) -> bool {
        event.at.partition == self.partition && event.offset < self.offset
    }

    /// Whether another partition has applied events that must survive it.
    pub fn is_late(&self, memory: &FoldMemory) -> bool {
        memory
            .partitions
            .iter()
            .any(|(partition, mark)| *partition != self.partition && !mark.newest.is_older_than(&self.source_order))
    }
}

/// Whether a truncate or a snapshot that is remembered has removed the event's row.
pub fn is_superseded(event: &Event, memory: &FoldMemory) -> bool {
    let source_order = event.source_order();
    let by_snapshot = |snapshot: SnapshotMemory| match source_order.position == snapshot.source_order.position
        && event.op == Op::Read
    {
        true => snapshot.restarted && source_order.ts_ms < snapshot.source_order.ts_ms,
        false => source_order.is_older_than(&snapshot.source_order),
    };
    event.op != Op::Tombstone
        && (memory
            .truncate
            .is_some_and(|truncate| source_order.is_older_than(&truncate) && Safeguard::TruncateMemory.holds())
            || memory.snapshot.is_some_and(by_snapshot))
}

pub struct Selected {
    /// The new events that count, merged.
    pub events: Vec<usize>,
    /// Deletes that their partition has brought before: the connector is replaying.
    pub replayed_deletes: Vec<usize>,
    pub barriers: Vec<Barrier>,
    pub memory: FoldMemory,
}

/// `chosen` are the indexes of one topic's events. `keys` is none for a table without a key.
pub fn select(events: &[Event], chosen: Vec<usize>, keys: Option<&[Key]>, memory: &FoldMemory) -> Selected {
    let mut selected =
        Selected { events: Vec::new(), replayed_deletes: Vec::new(), barriers: Vec::new(), memory: memory.clone() };
    let filtered = without_idle_tombstones(events, chosen, keys, memory);
    for at in merge(events, filtered.kept.into_iter()) {
        let (event, memory) = (&events[at], &mut selected.memory);
        let source_order = event.source_order();
        let mark = memory
            .partitions
            .entry(event.at.partition)
            .or_insert(PartitionMark::new(SourceOrder { ts_ms: i64::MIN, position: None }));
        if event.op == Op::Delete
            && source_order.position.is_some()
            && (source_order == mark.newest || source_order.is_older_than(&mark.newest))
        {
            selected.replayed_deletes.push(at);
        }
        let after_snapshot =
            std::mem::replace(&mut mark.snapshot_ended, keys.is_none() && event.snapshot == SnapshotMark::Last);
        let is_replay = keys.is_none() && is_replay(event, mark) && Safeguard::ReplayDetection.holds();
        if keys.is_some() && event.op != Op::Tombstone {
            mark.newest = mark.newest.max(source_order);
        }
        let is_known_truncate =
            event.op == Op::Truncate && source_order.position.is_some() && memory.truncate == Some(source_order);
        if is_replay || is_known_truncate || is_superseded(event, memory) {
            continue;
        }
        if event.op == Op::Truncate {
            memory.truncate = Some(source_order);
            selected.barriers.push(Barrier::at(event));
            continue;
        }
        if keys.is_none() && begins_snapshot(event, after_snapshot, &mut memory.snapshot) {
            selected.barriers.push(Barrier::at(event));
        }
        selected.events.push(at);
    }
    for (partition, deleted) in filtered.last_deleted {
        selected.memory.partitions.entry(partition).and_modify(|mark| mark.deleted = deleted);
    }
    if !selected.barriers.is_empty() {
        let Selected { events: kept_events, barriers, memory, .. } = &mut selected;
        kept_events.retain(|at| survives(&events[*at], barriers, memory));
    }
    selected
}

pub fn survives(event: &Event, barriers: &[Barrier], memory: &FoldMemory) -> bool {
    !is_superseded(event, memory) && !barriers.iter().any(|barrier| barrier.removes(event))
}

struct WithoutTombstones {
    kept: Vec<usize>,
    last_deleted: BTreeMap<i32, Option<Key>>,
}

/// A tombstone right after the delete of its key has that delete's position, and so changes nothing.
fn without_idle_tombstones(
    events: &[Event],
    mut by_offset: Vec<usize>,
    keys: Option<&[Key]>,
    memory: &FoldMemory,
) -> WithoutTombstones {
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
    WithoutTombstones { kept: by_offset, last_deleted }
}

/// Without a key a replay would double rows, so streamed events up to the partition's newest position are dropped.
/// The rows of one `COPY` share a position, so it also matters how many of them there were.
pub fn is_replay(event: &Event, mark: &mut PartitionMark) -> bool {
    let source_order = event.source_order();
    let is_new_run =
        std::mem::replace(&mut mark.run, event.run).zip(event.run).is_some_and(|(before, now)| before != now);
    if event.op == Op::Read || source_order.position.is_none() {
        if source_order > mark.newest {
            (mark.newest, mark.ties, mark.repeated) = (source_order, 0, None);
        }
        return false;
    }
    if source_order.is_older_than(&mark.newest) && mark.ties > 0 {
        mark.repeated = Some(0);
        return true;
    }
    if source_order != mark.newest {
        (mark.newest, mark.ties, mark.repeated) = (source_order, 1, None);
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

/// A replayed record without a key can land on another partition than the original. This removes from `order` the
/// events that another partition has had too, in `order` or in `earlier`. Equal rows that may share a position count as
/// repeats only if another run of the connector sent them.
pub fn drop_repeats_across_partitions(events: &[Event], rows: &[Key], earlier: &[usize], order: &mut Vec<usize>) {
    let mut firsts: HashMap<(Position, bool, Key), &Event> = HashMap::new();
    let mut is_first = |at: &usize| {
        let event = &events[*at];
        let Some(position) = event.position.filter(|_| event.op != Op::Read) else { return true };
        let first = *firsts.entry((position, event.op.writes_row(), rows[*at])).or_insert(event);
        let is_another_row =
            position.may_tie(event.op) && first.run.zip(event.run).is_none_or(|(then, now)| then == now);
        first.at == event.at || first.source_order() != event.source_order() || is_another_row
    };
    for at in earlier.iter() {
        is_first(at);
    }
    order.retain(is_first);
}

/// Whether the event is the first to arrive of a full snapshot.
fn begins_snapshot(event: &Event, after_snapshot: bool, remembered: &mut Option<SnapshotMemory>) -> bool {
    if event.op != Op::Read || event.snapshot == SnapshotMark::Incremental || event.position.is_none() {
        return false;
    }
    let is_first = event.snapshot == SnapshotMark::First;
    let same_position = remembered.as_mut().filter(|known| known.source_order.position == event.position);
    let restarted = same_position.is_some();
    if let Some(known) = same_position.filter(|known| !(after_snapshot || is_first && known.begun)) {
        known.begun |= is_first;
        return false;
    }
    *remembered = Some(SnapshotMemory { source_order: event.source_order(), begun: is_first, restarted });
    true
}

/// Events that are older than what another partition has applied, so their keys may have newer values already.
pub fn late<'a>(
    events: &'a [Event],
    kept_events: &'a [usize],
    memory: &FoldMemory,
) -> impl Iterator<Item = usize> + 'a {
    let mut newest: Vec<(SourceOrder, i32)> =
        memory.partitions.iter().map(|(partition, mark)| (mark.newest, *partition)).collect();
    newest.sort_by_key(|pair| Reverse(*pair));
    kept_events.iter().copied().filter(move |at| {
        let (event, source_order) = (&events[*at], events[*at].source_order());
        let others = newest.iter().find(|(_, partition)| *partition != event.at.partition);
        others.is_some_and(|(others, _)| {
            source_order.is_older_than(others) || (event.op == Op::Delete && source_order == *others)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::materialize::examples::events;

    /// Selects from each cut in order, and returns what the last one gave, with the memory from before it.
    fn after_cuts(cuts: &[&[&str]], has_key: bool) -> (Vec<Event>, Selected, FoldMemory) {
        let (all, keys) = events(&cuts.concat());
        let (mut memory, mut start, mut last) = (FoldMemory::default(), 0, None);
        for cut in cuts {
            let selected = select(&all, (start..start + cut.len()).collect(), has_key.then_some(&keys), &memory);
            start += cut.len();
            let before = std::mem::replace(&mut memory, selected.memory.clone());
            last = Some((selected, before));
        }
        let (selected, before) = last.unwrap();
        (all, selected, before)
    }

    /// The numbers of the last cut's lines that apply, in their order. Lines are counted over all cuts.
    fn applied(cuts: &[&[&str]], has_key: bool) -> Vec<usize> {
        after_cuts(cuts, has_key).1.events
    }

    #[test]
    fn offsets_order_one_partition_and_source_positions_order_several() {
        assert_eq!(applied(&[&["0 u a 9", "0 u a 3"]], true), [0, 1]);
        assert_eq!(applied(&[&["0 u a 1", "0 u a 3", "1 u a 2"]], true), [0, 2, 1]);
    }

    #[test]
    fn the_delete_of_a_key_change_goes_before_its_insert() {
        assert_eq!(applied(&[&["0 c new 5", "1 d old 5"]], true), [1, 0]);
    }

    #[test]
    fn a_tombstone_counts_only_where_no_delete_came_just_before() {
        assert_eq!(applied(&[&["0 d a 1", "0 tombstone a -", "0 tombstone b -"]], true), [0, 2]);
        assert_eq!(applied(&[&["0 d a 1"], &["0 tombstone a -"]], true), [] as [usize; 0]);
    }

    #[test]
    fn a_truncate_removes_older_events_whenever_they_arrive() {
        assert_eq!(applied(&[&["0 c a 1", "0 t - 3", "1 c b 2", "1 c c 4"]], true), [3]);
        assert_eq!(applied(&[&["0 t - 3"], &["1 c b 2", "1 c c 4"]], true), [2]);
    }

    #[test]
    fn a_truncate_that_is_sent_again_does_nothing() {
        let (_, selected, _) = after_cuts(&[&["0 t - 3", "0 c a 4"], &["0 t - 3"]], true);
        assert!(selected.barriers.is_empty());
    }

    #[test]
    fn a_truncate_is_late_once_another_partition_has_passed_it() {
        for (applied_before, is_late) in [("1 c a 2", false), ("1 c a 4", true)] {
            let (_, selected, before) = after_cuts(&[&[applied_before], &["0 t - 3"]], true);
            assert_eq!(selected.barriers[0].is_late(&before), is_late, "{applied_before}");
        }
    }

    #[test]
    fn an_event_is_late_once_another_partition_has_passed_it() {
        let (all, selected, before) = after_cuts(&[&["0 u a 5"], &["1 u a 4", "1 u b 6"]], true);
        assert_eq!(late(&all, &selected.events, &before).collect::<Vec<_>>(), [1]);
    }

    #[test]
    fn without_a_key_a_replay_is_dropped_up_to_the_newest_position() {
        let cuts: [&[&str]; 2] = [&["0 c a 1", "0 c b 2"], &["0 c a 1", "0 c b 2", "0 c c 3"]];
        assert_eq!(applied(&cuts, false), [4]);
    }
}
