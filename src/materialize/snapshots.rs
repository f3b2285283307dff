//! Follows Debezium's full snapshots: where each begins and ends, and which changes it contains. Pure.

use crate::change::{Event, Flag, Op, SnapshotMark, SnapshotMemory};

/// A snapshot's time is by the connector's clock, and some databases give changes theirs in whole seconds.
const CLOCK_SLACK_MS: i64 = 1000;

/// What is known of a source table when one of its events arrives.
#[derive(Clone, Copy)]
pub struct Circumstances {
    pub has_key: bool,
    /// Whether the table may have rows of it.
    pub has_rows: bool,
    /// Whether the partition's last event ended a snapshot.
    pub is_after_end: bool,
    /// Whether this run of the connector has sent the partition something before.
    pub is_known_run: bool,
}

fn is_row(event: &Event, has_key: bool) -> bool {
    event.is_in_full_snapshot() && (has_key || event.position.is_some() || event.has(Flag::InSnapshot))
}

/// Whether a lagging partition brings a row of a snapshot before `known`. MongoDB's rows do not share a position.
fn is_of_earlier(event: &Event, known: &SnapshotMemory) -> bool {
    let (own, start) = (event.source_order(), known.source_order);
    own.position.zip(start.position).is_some_and(|(own, start)| own < start)
        && own.ts_ms < start.ts_ms
        && event.schema.as_ref().is_some_and(|schema| !schema.is_mongodb())
}

/// Whether a snapshot's row is not one of `known`.
fn begins_another(event: &Event, known: &SnapshotMemory, circumstances: Circumstances) -> bool {
    let (ts_ms, has_moved) = (event.source_order().ts_ms, known.source_order.position != event.position);
    let is_second_first = event.snapshot == SnapshotMark::First && known.begun;
    // The end that this partition had last may be that of a snapshot before `known`. Format 1 did not store the places.
    let has_ended_here =
        known.first.is_none() || known.end.is_some_and(|(partition, ..)| partition == event.at.partition);
    match known.end {
        _ if !circumstances.has_key => has_moved || is_second_first || (circumstances.is_after_end && has_ended_here),
        // MongoDB's rows each have their own time, and none is marked as the first.
        Some((.., end_ms)) => ts_ms > end_ms || (has_moved && (is_second_first || circumstances.is_after_end)),
        None if known.latest.is_some() && event.snapshot != SnapshotMark::First => {
            event.run.zip(known.run).is_some_and(|(own, theirs)| own != theirs)
                || known.followed_ms.is_some_and(|followed_ms| event.timestamp_ms.unwrap_or(ts_ms) > followed_ms)
        }
        None => has_moved && (is_second_first || (known.is_followed && ts_ms > known.source_order.ts_ms)),
    }
}

/// Brings `known` up to date. Returns whether the event is to be folded. Without a key the rows of a repeated snapshot
/// are not, since the table has them already: they are compared with its rows when the snapshot has ended.
pub fn note(event: &Event, known: &mut Option<SnapshotMemory>, circumstances: Circumstances) -> bool {
    let (source_order, has_key) = (event.source_order(), circumstances.has_key);
    let place = (event.at.partition, event.offset, source_order.ts_ms);
    if !is_row(event, has_key) {
        let is_later = |known: &&mut SnapshotMemory| {
            let is_change = event.is_streamed() || (known.latest.is_some() && event.op != Op::Read);
            is_change && known.source_order.ts_ms < source_order.ts_ms
        };
        if let Some(known) = known.as_mut().filter(is_later) {
            known.is_followed = true;
            // MongoDB's connector and older ones mark no table's last row.
            match known.end {
                None if known.latest.is_some() => {
                    known.followed_ms.get_or_insert(event.timestamp_ms.unwrap_or(place.2));
                }
                None if has_key => known.is_pending = false,
                None if known.is_pending => (known.end, known.lacks_last) = (Some(place), true),
                _ => {}
            }
        }
        return true;
    }
    let snapshot = match known {
        Some(known) if has_key && is_of_earlier(event, known) => return true,
        Some(known) if !begins_another(event, known, circumstances) => known,
        Some(known) if source_order.is_older_than(&known.source_order) => return has_key,
        _ => known.insert(SnapshotMemory {
            source_order,
            begun: false,
            restarted: event.position.is_none()
                || known.is_some_and(|known| known.source_order.position == event.position),
            first: Some((place.0, place.1, event.timestamp_ms.unwrap_or(place.2))),
            end: None,
            lacks_last: false,
            latest: None,
            followed_ms: None,
            run: event.run,
            is_blocking: circumstances.is_known_run,
            keeps_older: has_key,
            is_repeat: circumstances.has_rows,
            is_pending: circumstances.has_rows,
            is_retry: known.is_some_and(|known| {
                known.first.is_some()
                    && known.last_place().is_none()
                    && !known.is_followed
                    && (known.is_retry || !known.is_repeat)
            }) && !circumstances.is_known_run,
            is_followed: false,
        }),
    };
    snapshot.begun |= event.snapshot == SnapshotMark::First;
    if !snapshot.restarted && !source_order.is_older_than(&snapshot.source_order) || has_key && snapshot.end.is_none() {
        snapshot.source_order.ts_ms = snapshot.source_order.ts_ms.min(source_order.ts_ms);
    }
    if has_key && !snapshot.begun && event.has(Flag::InSnapshot) {
        snapshot.latest = snapshot.latest.into_iter().chain([place]).max_by_key(|own| (own.2, own.0, own.1));
    } else if snapshot.latest.take().is_some() && snapshot.followed_ms.take().is_some() {
        // Its first row was in a partition that lagged. So it has broken off, unless its last one is late too.
        snapshot.is_pending &= snapshot.end.is_some();
    }
    if event.snapshot == SnapshotMark::Last {
        snapshot.is_pending |= snapshot.is_repeat && snapshot.end.is_none();
        (snapshot.end, snapshot.lacks_last) = (Some(place), false);
    }
    snapshot.is_pending |= snapshot.is_repeat && !has_key;
    has_key || !snapshot.is_repeat
}

/// Whether the event is one of the snapshot's rows.
pub fn contains(snapshot: &SnapshotMemory, event: &Event) -> bool {
    let is_before_it = event.source_order().ts_ms < snapshot.source_order.ts_ms
        || snapshot
            .first
            .is_some_and(|(partition, offset, _)| event.at.partition == partition && event.offset < offset);
    event.is_in_full_snapshot()
        && event.position == snapshot.source_order.position
        && !(snapshot.restarted && is_before_it)
}

/// Whether the change was made after the snapshot, and so is not in it.
pub fn is_followed_by(snapshot: &SnapshotMemory, event: &Event) -> bool {
    let (own, start) = (event.source_order(), snapshot.source_order);
    let is_near = own.ts_ms.saturating_add(CLOCK_SLACK_MS) > start.ts_ms;
    let is_later_in_partition = snapshot
        .first
        .filter(|(partition, ..)| *partition == event.at.partition)
        .map(|(_, offset, _)| event.offset > offset);
    // PostgreSQL's first transaction may have begun before the snapshot, and then has the lower position.
    let is_same_run = event.run.zip(snapshot.run).map_or(!snapshot.is_repeat, |(own, theirs)| own == theirs);
    if event.has(Flag::FirstTransaction) && is_later_in_partition.unwrap_or(is_near && is_same_run) {
        return true;
    }
    !own.is_older_than(&start)
        && is_later_in_partition.unwrap_or(own.ts_ms >= start.ts_ms || (is_near && own.position > start.position))
}

/// Whether the snapshot has made the event needless.
pub fn supersedes(snapshot: &SnapshotMemory, event: &Event, has_key: bool) -> bool {
    let source_order = event.source_order();
    match event.is_in_full_snapshot() {
        _ if snapshot.is_pending || snapshot.keeps_older => false,
        true if has_key => false,
        true if source_order.position == snapshot.source_order.position => {
            snapshot.restarted && source_order.ts_ms < snapshot.source_order.ts_ms
        }
        _ => source_order.is_older_than(&snapshot.source_order) && !is_followed_by(snapshot, event),
    }
}

/// A blocking snapshot is read after the connector has paused, and the changes in between are sent afterwards too.
pub fn may_repeat(snapshot: &SnapshotMemory, event: &Event) -> bool {
    // Its own time is from before the table is read. Its first row's is from after that has begun.
    let read_ms = snapshot.first.map_or(i64::MIN, |(.., kafka_ms)| kafka_ms);
    snapshot.is_blocking
        && snapshot.is_repeat
        && event.op != Op::Truncate
        && event.is_streamed()
        && event.position > snapshot.source_order.position
        && event.source_order().ts_ms < read_ms.max(snapshot.source_order.ts_ms)
}
