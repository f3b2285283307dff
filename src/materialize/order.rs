//! Puts one topic's events in the order in which they apply, and decides which of them still count. Pure.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use super::replays::is_replay;
use super::snapshots::{self, Circumstances};
use super::sources::{self, Memories};
use crate::change::{Event, FoldMemory, Key, Op, SnapshotMark, SourceOrder};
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

/// Whether the event is the tombstone of the one before it.
pub fn follows_delete(events: &[Event], at: usize) -> bool {
    let is_its_delete = |before: &Event| before.op == Op::Delete && before.at == events[at].at;
    events[at].op == Op::Tombstone && events[..at].last().is_some_and(is_its_delete)
}

/// A truncate, which removes everything older of its source table.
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

/// What tells a table's rows apart, as a hash for each event.
#[derive(Clone, Copy)]
pub enum Hashes<'a> {
    Keys(&'a [Key]),
    /// The keys of a history table, in which truncates count as events, and so does all that came before them.
    Versions(&'a [Key]),
    Rows(&'a [Key]),
}

/// The events of one source table that count.
pub struct Selected {
    /// Merged.
    pub events: Vec<usize>,
    /// Deletes that their partition has brought before: the connector is replaying.
    pub replayed_deletes: Vec<usize>,
    /// How many changes were dropped as replays.
    pub replayed: u64,
    pub barriers: Vec<Barrier>,
    pub before: FoldMemory,
    pub memory: FoldMemory,
    has_key: bool,
}

/// Whether a truncate or a snapshot that is remembered has removed the event's row.
pub fn is_superseded(event: &Event, memory: &FoldMemory, has_key: bool) -> bool {
    let is_truncated =
        |truncate: SourceOrder| event.source_order().is_older_than(&truncate) && Safeguard::TruncateMemory.holds();
    !matches!(event.op, Op::Tombstone | Op::Skipped)
        && (memory.truncate.is_some_and(is_truncated)
            || memory.snapshot.is_some_and(|snapshot| snapshots::supersedes(&snapshot, event, has_key)))
}

impl Selected {
    pub fn survives(&self, event: &Event) -> bool {
        !is_superseded(event, &self.memory, self.has_key) && !self.barriers.iter().any(|barrier| barrier.removes(event))
    }

    /// The events that are older than an applied one, so their keys may have newer values already.
    pub fn late<'a>(&'a self, events: &'a [Event]) -> impl Iterator<Item = usize> + 'a {
        let mut newest: Vec<(SourceOrder, i32)> =
            self.before.partitions.iter().map(|(partition, mark)| (mark.newest, *partition)).collect();
        newest.sort_by_key(|pair| Reverse(*pair));
        self.events.iter().copied().filter(move |at| {
            let (event, source_order) = (&events[*at], events[*at].source_order());
            // Statements' times do not rise with their positions, so there any partition may be the furthest.
            let looked_at = if event.log.is_some() { usize::MAX } else { 1 };
            let mut others = newest.iter().filter(|(_, partition)| *partition != event.at.partition).take(looked_at);
            let own = self.before.partitions.get(&event.at.partition).filter(|_| event.is_streamed());
            let is_behind = |newest: &SourceOrder| {
                source_order.is_older_than(newest) || (event.op == Op::Delete && source_order == *newest)
            };
            event.op != Op::Skipped
                && (own.is_some_and(|own| is_behind(&own.newest)) || others.any(|(others, _)| is_behind(others)))
        })
    }
}

/// By the name of each source table's memory. `chosen` are the indexes of one topic's events, and `has_rows` says
/// whether the table has any.
pub fn select(
    events: &[Event],
    mut chosen: Vec<usize>,
    hashes: Hashes<'_>,
    memories: &Memories,
    has_rows: bool,
) -> BTreeMap<Arc<str>, Selected> {
    let Some(topic) = chosen.first().map(|at| &events[*at].at.topic) else { return BTreeMap::new() };
    let last_deleted = drop_idle_tombstones(events, &mut chosen, hashes, memories.get(topic));
    let mut groups = sources::group(memories, events, &chosen);
    groups.entry(topic.clone()).or_default();
    let select = |(name, own): (Arc<str>, Vec<usize>)| {
        let memory = memories.get(&name).cloned().unwrap_or_default();
        let mut selected = select_of_source(events, own, hashes, memory, has_rows && name == *topic);
        for (partition, deleted) in last_deleted.iter().filter(|_| name == *topic) {
            if deleted.is_some() || selected.memory.partitions.contains_key(partition) {
                selected.memory.partitions.entry(*partition).or_default().deleted = *deleted;
            }
        }
        (name, selected)
    };
    groups.into_iter().map(select).collect()
}

fn select_of_source(
    events: &[Event],
    chosen: Vec<usize>,
    hashes: Hashes<'_>,
    mut before: FoldMemory,
    has_rows: bool,
) -> Selected {
    let (memory, has_key) = (before.clone(), !matches!(hashes, Hashes::Rows(_)));
    let keeps_past = matches!(hashes, Hashes::Versions(_));
    before.early_deletes = Vec::new();
    let mut has_rows = has_rows || before.partitions.values().any(|mark| mark.newest != SourceOrder::EARLIEST);
    let (kept, replayed_deletes, barriers) = Default::default();
    let mut selected = Selected { events: kept, replayed_deletes, replayed: 0, barriers, before, memory, has_key };
    for at in merge(events, chosen.into_iter()) {
        let (event, source_order) = (&events[at], events[at].source_order());
        let mark = selected.memory.partitions.entry(event.at.partition).or_default();
        if matches!(event.op, Op::Tombstone | Op::Skipped) {
            selected.events.extend(has_key.then_some(at));
            continue;
        }
        if event.op == Op::Delete
            && source_order.position.is_some()
            && (source_order == mark.newest || source_order.is_older_than(&mark.newest))
        {
            selected.replayed_deletes.push(at);
        }
        let circumstances = Circumstances {
            has_key,
            has_rows: std::mem::replace(&mut has_rows, true),
            is_after_end: std::mem::replace(&mut mark.snapshot_ended, event.snapshot == SnapshotMark::Last),
            is_known_run: event.run.is_some() && mark.run == event.run,
        };
        let is_replay = match hashes {
            Hashes::Rows(rows) => is_replay(event, Some(rows[at]), mark) && Safeguard::ReplayDetection.holds(),
            Hashes::Keys(_) | Hashes::Versions(_) => {
                (mark.newest, mark.run) = (mark.newest.newer_of(source_order), event.run.or(mark.run));
                false
            }
        };
        let is_known_truncate = event.op == Op::Truncate
            && source_order.position.is_some()
            && selected.memory.truncate == Some(source_order);
        if is_replay || is_known_truncate {
            selected.replayed += u64::from(event.op != Op::Before);
            continue;
        }
        if is_superseded(event, &selected.memory, has_key) {
            selected.events.extend(keeps_past.then_some(at));
        } else if event.op == Op::Truncate {
            selected.events.extend(keeps_past.then_some(at));
            selected.memory.truncate = Some(source_order);
            selected.barriers.push(Barrier::at(event));
            if let Some(snapshot) =
                selected.memory.snapshot.as_mut().filter(|own| snapshots::is_followed_by(own, event))
            {
                (snapshot.is_pending, snapshot.is_followed) = (false, true);
            }
        } else if snapshots::note(event, &mut selected.memory.snapshot, circumstances) {
            selected.events.push(at);
        }
    }
    if !selected.barriers.is_empty() && !keeps_past {
        let mut kept = std::mem::take(&mut selected.events);
        kept.retain(|at| selected.survives(&events[*at]));
        selected.events = kept;
    }
    selected
}

/// The events of several source tables in one order.
pub fn join<'a>(events: &[Event], selected: impl Iterator<Item = &'a Selected>) -> Vec<usize> {
    match selected.filter(|own| !own.events.is_empty()).collect::<Vec<_>>().as_slice() {
        [only] => only.events.clone(),
        several => merge(events, several.iter().flat_map(|own| own.events.iter().copied())),
    }
}

/// A tombstone right after the delete of its key has that delete's position, and so changes nothing. Returns the key
/// that each partition's last event deleted.
fn drop_idle_tombstones(
    events: &[Event],
    by_offset: &mut Vec<usize>,
    hashes: Hashes<'_>,
    memory: Option<&FoldMemory>,
) -> BTreeMap<i32, Option<Key>> {
    let marks = memory.into_iter().flat_map(|memory| &memory.partitions);
    let mut last_deleted: BTreeMap<i32, Option<Key>> =
        marks.map(|(partition, mark)| (*partition, mark.deleted)).collect();
    by_offset.sort_by_key(|at| (events[*at].at.partition, events[*at].offset));
    by_offset.retain(|at| {
        let (event, key) = (
            &events[*at],
            if let Hashes::Keys(keys) | Hashes::Versions(keys) = hashes { Some(keys[*at]) } else { None },
        );
        let before = std::mem::replace(
            last_deleted.entry(event.at.partition).or_default(),
            key.filter(|_| event.op == Op::Delete),
        );
        event.op != Op::Tombstone || (key.is_some() && before != key)
    });
    last_deleted
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::materialize::examples::events;

    /// Selects from each cut in order, and returns what the last one gave.
    fn after_cuts(cuts: &[&[&str]], has_key: bool) -> (Vec<Event>, Selected) {
        let (all, keys) = events(&cuts.concat());
        let (mut memories, mut start, mut last) = (Memories::new(), 0, None);
        let hashes = if has_key { Hashes::Keys(&keys) } else { Hashes::Rows(&keys) };
        for cut in cuts {
            let (name, selected) =
                select(&all, (start..start + cut.len()).collect(), hashes, &memories, false).pop_first().unwrap();
            start += cut.len();
            memories.insert(name, selected.memory.clone());
            last = Some(selected);
        }
        (all, last.unwrap())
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
        let (_, selected) = after_cuts(&[&["0 t - 3", "0 c a 4"], &["0 t - 3"]], true);
        assert!(selected.barriers.is_empty());
    }

    #[test]
    fn a_truncate_is_late_once_another_partition_has_passed_it() {
        for (applied_before, is_late) in [("1 c a 2", false), ("1 c a 4", true)] {
            let (_, selected) = after_cuts(&[&[applied_before], &["0 t - 3"]], true);
            assert_eq!(selected.barriers[0].is_late(&selected.before), is_late, "{applied_before}");
        }
    }

    #[test]
    fn an_event_is_late_once_another_partition_has_passed_it() {
        let (all, selected) = after_cuts(&[&["0 u a 5"], &["1 u a 4", "1 u b 6"]], true);
        assert_eq!(selected.late(&all).collect::<Vec<_>>(), [1]);
    }

    #[test]
    fn without_a_key_a_replay_is_dropped_up_to_the_newest_position() {
        let cuts: [&[&str]; 2] = [&["0 c a 1", "0 c b 2"], &["0 c a 1", "0 c b 2", "0 c c 3"]];
        assert_eq!(applied(&cuts, false), [4]);
    }
}
