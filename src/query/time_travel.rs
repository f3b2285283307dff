//! Finds a table's snapshot or state by an id or a time.

use iceberg::spec::SnapshotRef;

use crate::change::time::format_millis;
use crate::clock;
use crate::config::{parse_duration, parse_time_ms};
use crate::error::{Error, Result};
use crate::maintain::DAILY_TAG;
use crate::table::state::{State, ancestry};
use crate::table::{Table, profile};

/// A time, or how long ago.
pub fn parse_moment(text: &str) -> Result<i64> {
    let ago = parse_duration(text.trim_end_matches("ago").trim()).ok().map(|ago| clock::now_ms() - clock::millis(ago));
    parse_time_ms(text).or(ago).ok_or_else(|| {
        Error::bad_setting(format!("{text:?} is not a time; write it like 2026-01-31T12:00:00Z or \"2h ago\""))
    })
}

pub fn snapshot_by_id(table: &Table, id: i64) -> Result<&SnapshotRef> {
    table.metadata().snapshot_by_id(id).ok_or_else(|| {
        Error::stop(format!(
            "table {} has no snapshot {id}; it may have expired, and `frazil history` lists the others",
            table.name
        ))
    })
}

/// The snapshot that was current at that time: by the table's log, which knows of rollbacks, or else by the retained
/// snapshots.
pub fn snapshot_as_of(table: &Table, at_ms: i64) -> Result<&SnapshotRef> {
    let metadata = table.metadata();
    let logged = metadata
        .history()
        .iter()
        .rfind(|entry| entry.timestamp_ms <= at_ms)
        .filter(|_| table.branch() == "main")
        .and_then(|entry| metadata.snapshot_by_id(entry.snapshot_id));
    let tagged = table
        .loaded()
        .refs
        .iter()
        // With `history.daily_tags` the user has asked for one state a day. Any other tag may be far older than the
        // time.
        .filter(|(name, _)| name.starts_with(DAILY_TAG))
        .filter_map(|(_, tag)| metadata.snapshot_by_id(tag.snapshot_id));
    let retained = ancestry(metadata, table.head())
        .chain(tagged)
        .filter(|snapshot| snapshot.timestamp_ms() <= at_ms)
        .max_by_key(|snapshot| snapshot.timestamp_ms());
    let is_exact = ancestry(metadata, table.head()).any(|snapshot| snapshot.timestamp_ms() <= at_ms);
    if let Some(snapshot) = retained.filter(|_| logged.is_none() && !is_exact) {
        tracing::warn!(
            "the snapshots of that time have expired; this is the tagged one of {}",
            format_millis(snapshot.timestamp_ms())
        );
    }
    logged.or(retained).ok_or_else(|| {
        Error::stop(format!(
            "table {} retains no snapshot from {} or before; `frazil history` lists them",
            table.name,
            format_millis(at_ms)
        ))
    })
}

/// The state at a snapshot, given by its id, or at a time.
pub fn state_at(table: &Table, point: &str) -> Result<State> {
    let metadata = table.metadata();
    // Snapshot ids are far larger than times in milliseconds.
    if let Some(id) = point
        .parse::<i64>()
        .ok()
        .filter(|id| *id > 1 << 45 || parse_moment(point).is_err() || metadata.snapshot_by_id(*id).is_some())
    {
        return table.state_at(Some(snapshot_by_id(table, id)?));
    }
    let at_ms = parse_moment(point)?;
    let root = ancestry(metadata, table.head()).last().filter(|oldest| oldest.sequence_number() <= 1);
    if table.head().is_none() || root.is_some_and(|root| at_ms < root.timestamp_ms()) {
        return profile::origin(metadata);
    }
    let snapshot = snapshot_as_of(table, at_ms).map_err(|error| {
        Error::stop(format!("{error}. The changes from then on have been trimmed, or can no longer be told apart"))
    })?;
    table.state_at(Some(snapshot))
}
