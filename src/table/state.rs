//! Frazil's progress, as each of its snapshots records it. docs/format.md describes the stored form.

use std::collections::BTreeMap;
use std::sync::Arc;

use iceberg::spec::{Snapshot, SnapshotRef, TableMetadata};
use serde::{Deserialize, Serialize};

use crate::change::{Cause, FoldMemory, Offset, Offsets};
use crate::error::{Error, Result};

pub const SUMMARY_KEY: &str = "frazil.state";
const VERSION: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct State {
    /// The next offset of each partition: how far a main table is materialized, or where a changelog ends.
    pub offsets: Offsets,
    /// The identity of each topic, where Kafka gives one, so that a recreated topic is noticed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub topic_ids: BTreeMap<Arc<str>, String>,
    /// Counts the times that the offsets took on a new meaning, by a rebuild or a skipped gap.
    #[serde(skip_serializing_if = "is_first_epoch")]
    pub epoch: u32,
    /// For a main table: the epoch that a replay began with every applied event in the keys table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub positions_epoch: Option<u32>,
    /// For a main table: the last epoch that it reached by replays alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replayed_epoch: Option<u32>,
    /// For a changelog: the first offset that it holds, for partitions that it does not hold from the start.
    #[serde(skip_serializing_if = "Offsets::is_empty")]
    pub start: Offsets,
    /// For a changelog: the latest source time among the events before `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trimmed_ms: Option<i64>,
    /// For a main table: a changelog's UUID, and the sequence number up to which all its files are applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<(uuid::Uuid, i64)>,
    /// For a main table: the latest source time that it has applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest_ms: Option<i64>,
    /// For a main table: the source time at which a Debezium snapshot began that is still to be compared with its rows.
    /// The changelog keeps the events from then on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_ms: Option<i64>,
    /// For a new table: the first offsets of the partitions that had lost their start when it was made.
    #[serde(skip_serializing_if = "Offsets::is_empty")]
    pub expired: Offsets,
    /// How many losses the user has accepted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub losses: BTreeMap<Cause, u64>,
    /// For a main table: what the fold of each source table remembers, while that is small enough for a summary.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fold: BTreeMap<Arc<str>, FoldMemory>,
    /// For a main table: the id under which its state table holds a larger `fold`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fold_id: Option<String>,
    /// The route, filter, computed columns and masks that its rows were made under.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shaping: BTreeMap<String, String>,
    /// For a main table whose cut is that of a point.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub point: Option<PointMark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PointMark {
    pub number: i64,
    /// The offset in the transaction topic after the point's last END.
    pub offset: Offset,
}

fn is_first_epoch(epoch: &u32) -> bool {
    *epoch == 0
}

#[derive(Serialize, Deserialize)]
struct Stored<S> {
    version: u32,
    /// Only in the table property: the snapshot that it is a copy from.
    #[serde(rename = "sequence-number", skip_serializing_if = "Option::is_none")]
    sequence: Option<i64>,
    #[serde(flatten)]
    state: S,
}

/// The table property with a copy of a branch's newest state.
pub fn copy_key(branch: &str) -> String {
    if branch == "main" { SUMMARY_KEY.to_owned() } else { format!("{SUMMARY_KEY}.{branch}") }
}

impl State {
    /// Whether the table has had no rebuild and has skipped no gap. A replay begins an epoch too, but its offsets keep
    /// their meaning.
    pub fn is_unbroken(&self) -> bool {
        self.epoch == 0 || self.replayed_epoch == Some(self.epoch)
    }

    pub fn to_json(&self, sequence: Option<i64>) -> Result<String> {
        Ok(serde_json::to_string(&Stored { version: VERSION, sequence, state: self })?)
    }

    /// Also returns the sequence number of a copy.
    pub fn parse(json: &str) -> Result<(Self, Option<i64>)> {
        let unreadable = |error| Error::stop(format!("its stored state cannot be read: {error}"));
        let head: Stored<()> = serde_json::from_str(json).map_err(unreadable)?;
        if head.version > VERSION {
            return Err(Error::stop(format!(
                "a newer Frazil wrote its state (format {}); upgrade this one",
                head.version
            )));
        }
        let state = serde_json::from_str(json).map_err(unreadable)?;
        Ok((if head.version == 1 { Self::from_format_1(state) } else { state }, head.sequence))
    }

    /// Format 1 has the same fields, with `fold` always inline and no `latest-ms`. Nothing is rewritten: the next
    /// commit stores format 2, so a kill leaves a table in one format or the other.
    fn from_format_1(mut state: Self) -> Self {
        state.note_latest_time();
        state
    }

    /// Brings `latest_ms` and `snapshot_ms` up to date with `fold`.
    pub fn note_latest_time(&mut self) {
        let marks = self.fold.values().flat_map(|memory| memory.partitions.values());
        self.latest_ms = marks.map(|mark| mark.newest.ts_ms).max();
        let pending = self.fold.values().filter_map(|memory| memory.snapshot).filter(|snapshot| snapshot.is_pending);
        self.snapshot_ms = pending.map(|snapshot| snapshot.source_order.ts_ms).min();
    }

    pub fn count_loss(&mut self, cause: Cause, count: u64) {
        if count > 0 {
            *self.losses.entry(cause).or_default() += count;
        }
    }

    /// The sequence number up to which this changelog's files are applied; 0 for another changelog than the recorded
    /// one.
    pub fn applied_sequence(&self, changelog: &TableMetadata) -> i64 {
        self.applied.filter(|(uuid, _)| *uuid == changelog.uuid()).map_or(0, |(_, sequence)| sequence)
    }

    pub fn in_summary(snapshot: &Snapshot) -> Result<Option<Self>> {
        snapshot.summary().additional_properties.get(SUMMARY_KEY).map(|json| Ok(Self::parse(json)?.0)).transpose()
    }
}

/// A snapshot and its retained ancestors, newest first.
pub fn ancestry<'a>(
    metadata: &'a TableMetadata,
    head: Option<&'a SnapshotRef>,
) -> impl Iterator<Item = &'a SnapshotRef> {
    std::iter::successors(head, |snapshot| metadata.snapshot_by_id(snapshot.parent_snapshot_id()?))
        .take(metadata.snapshots().len())
}

/// The state as of `head`; none if Frazil never committed to the branch.
pub fn find(metadata: &TableMetadata, head: Option<&SnapshotRef>, branch: &str) -> Result<Option<State>> {
    let mut oldest = None;
    for snapshot in ancestry(metadata, head) {
        if let Some(state) = State::in_summary(snapshot)? {
            return Ok(Some(state));
        }
        oldest = Some(snapshot.sequence_number());
    }
    let Some(copy) = metadata.properties().get(&copy_key(branch)) else { return Ok(None) };
    match State::parse(copy)? {
        (state, sequence) if oldest > sequence => Ok(Some(state)),
        _ => Err(Error::stop(format!(
            "it was rolled back to before Frazil's oldest retained snapshot, so its offsets are unknown; \
             roll it forward again, or remove the table property {} to read the topic from its start",
            copy_key(branch)
        ))),
    }
}
