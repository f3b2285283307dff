//! Ties published versions to snapshot expiry: each lives as long as its snapshot, and the newest keeps it alive.

use std::collections::BTreeSet;

use iceberg::spec::SnapshotRef;

use super::delta::log;
use super::hudi::archive::archive;
use super::log_position::LogPosition;
use super::target::{MAX_CATCH_UP, descends_from};
use crate::config::{INTERNAL_NAMESPACE, PublishFormat};
use crate::error::Result;
use crate::table::Table;
use crate::table::state::ancestry;

/// The time from which every version still has its snapshot, once these have `expired`.
fn horizon_ms(table: &Table, expired: &[SnapshotRef]) -> i64 {
    let ids: BTreeSet<i64> = expired.iter().map(|snapshot| snapshot.snapshot_id()).collect();
    let staying =
        ancestry(table.metadata(), table.head()).take_while(|snapshot| !ids.contains(&snapshot.snapshot_id()));
    let staying: Vec<&SnapshotRef> = staying.collect();
    let whole_ms = staying.iter().map(|snapshot| snapshot.timestamp_ms()).min().unwrap_or(0);
    let oldest = staying.last().map(|snapshot| snapshot.sequence_number());
    let undone = expired.iter().filter(|snapshot| Some(snapshot.sequence_number()) > oldest);
    // A snapshot that was rolled back has its version among theirs, and a log can be cut only at its start.
    let spent = expired.iter().chain(undone_descendants(table, undone.map(|own| own.snapshot_id()).collect()));
    spent.map(|snapshot| snapshot.timestamp_ms() + 1).fold(whole_ms, i64::max)
}

/// The descendants of `ids` that are on no branch. A rollback to one of `ids` gave it another version after theirs.
fn undone_descendants(table: &Table, mut ids: BTreeSet<i64>) -> Vec<&SnapshotRef> {
    let metadata = table.metadata();
    let heads = table.loaded().refs.values().filter(|reference| reference.is_branch());
    let lines = heads.flat_map(|head| ancestry(metadata, metadata.snapshot_by_id(head.snapshot_id)));
    let on_branches: BTreeSet<i64> = lines.map(|snapshot| snapshot.snapshot_id()).collect();
    let mut undone: Vec<_> = metadata.snapshots().filter(|own| !on_branches.contains(&own.snapshot_id())).collect();
    undone.sort_by_key(|snapshot| snapshot.sequence_number());
    undone.retain(|snapshot| {
        let descends = snapshot.parent_snapshot_id().is_some_and(|parent| ids.contains(&parent));
        ids.extend(descends.then_some(snapshot.snapshot_id()));
        descends
    });
    undone
}

/// The snapshots that a publisher may be working on, even one that has not seen a rollback yet.
fn under_way(table: &Table, log_position: &LogPosition) -> Vec<i64> {
    // Twice what a publisher takes at once, and no more: a log that has stopped must not make the table grow.
    const LIMIT: usize = 2 * MAX_CATCH_UP;
    let metadata = table.metadata();
    let order = |snapshot: &SnapshotRef| (snapshot.sequence_number(), snapshot.timestamp_ms());
    let is_published = |snapshot: &SnapshotRef| Some(snapshot.snapshot_id()) == log_position.snapshot_id();
    let published = ancestry(metadata, table.head()).find(|snapshot| is_published(snapshot)).map(order);
    let mut later: Vec<&SnapshotRef> =
        metadata.snapshots().filter(|snapshot| Some(order(snapshot)) > published).collect();
    later.sort_by_key(|snapshot| (order(snapshot), snapshot.snapshot_id()));
    // Other branches may have more than the limit.
    let waiting = ancestry(metadata, table.head()).take_while(|snapshot| !is_published(snapshot)).take(LIMIT);
    waiting.chain(later.into_iter().rev().take(LIMIT)).map(|snapshot| snapshot.snapshot_id()).collect()
}

fn needed(table: &Table, format: PublishFormat, log_position: &LogPosition) -> Vec<i64> {
    let mut needed =
        if table.settings().publish.contains(&format) { under_way(table, log_position) } else { Vec::new() };
    needed.extend(log_position.visible.iter().chain(&log_position.planned).map(|published| published.snapshot_id));
    needed
}

/// The snapshots that no published version needs.
pub struct Released {
    ids: BTreeSet<i64>,
    head: Option<i64>,
}

impl Released {
    /// Those of `due`. None after a rollback, which may have had one of them published again.
    pub fn among(&self, table: &Table, due: &BTreeSet<i64>) -> BTreeSet<i64> {
        let holds = self.head.is_none_or(|then| descends_from(table, then));
        if holds { due & &self.ids } else { BTreeSet::new() }
    }
}

/// Takes the Delta versions of the snapshots that are `due` out of the log, and returns those that may expire now.
///
/// It goes by what is stored, not by the settings, since any process may have published the table.
pub async fn before_expiry(table: &Table, mut due: BTreeSet<i64>) -> Result<Released> {
    if table.name.namespace == INTERNAL_NAMESPACE {
        return Ok(Released { ids: due, head: None });
    }
    let mut has_delta_log = false;
    for format in PublishFormat::ALL {
        let log_position = LogPosition::read(table, format).await?;
        has_delta_log |=
            format == PublishFormat::Delta && log_position.visible.is_some() && log_position.problem.is_none();
        for id in needed(table, format, &log_position) {
            due.remove(&id);
        }
    }
    if has_delta_log {
        let expiring: Vec<SnapshotRef> =
            due.iter().filter_map(|id| table.metadata().snapshot_by_id(*id).cloned()).collect();
        log::forget(table, horizon_ms(table, &expiring)).await?;
    }
    Ok(Released { ids: due, head: table.head().map(|head| head.snapshot_id()) })
}

/// A Hudi instant also hides the files that it replaced, so it is archived only once expiry has deleted those.
pub async fn after_expiry(table: &Table, expired: &[SnapshotRef]) -> Result<()> {
    if table.name.namespace == INTERNAL_NAMESPACE {
        return Ok(());
    }
    archive(table, horizon_ms(table, expired)).await
}
