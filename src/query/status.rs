//! A table's status, from its metadata and what Kafka holds. The page, the gauges and `frazil status` all show this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use iceberg::spec::SnapshotRef;
use serde::Serialize;

use super::backlog::lag_in;
use crate::change::time::format_millis;
use crate::change::{Cause, Offsets};
use crate::config::Mode;
use crate::observe::Health;
use crate::publish::Publications;
use crate::source::{View, deleted_topic};
use crate::table::Table;
use crate::table::profile::Profile;
use crate::table::state::ancestry;
use crate::{changelog, clock};

const RATE_WINDOW: Duration = Duration::from_secs(30);
// Past these, a table's reads are slower than maintenance would leave them.
const MANY_FILES: u64 = 100;
const SMALL_FILE_BYTES: u64 = 8 << 20;
const HIGH_DELETED_SHARE: f64 = 0.3;

#[derive(Clone, Serialize)]
pub struct TableStatus {
    pub name: String,
    pub topics: Vec<String>,
    pub mode: &'static str,
    pub deletes: String,
    pub metadata_location: String,
    pub changelog: Option<String>,
    pub offsets: Offsets,
    /// Unknown while equality deletes are outstanding, since they do not say how many rows they remove.
    pub rows: Option<u64>,
    /// Position and equality deletes that readers have to apply.
    pub pending_deletes: u64,
    pub bytes: u64,
    pub data_files: u64,
    pub delete_files: u64,
    /// What about its files slows its readers down.
    pub file_warning: Option<String>,
    pub last_commit: Option<String>,
    pub freshness_seconds: Option<u64>,
    /// How far it is behind its source, at most. `Staleness` measures it.
    pub staleness_seconds: Option<u64>,
    pub records_per_second: f64,
    pub lag: Option<u64>,
    pub state: Option<Health>,
    pub last_error: Option<String>,
    /// Why its main table waits, if it does.
    pub cause: Option<Cause>,
    /// The losses that its settings have accepted, by cause.
    pub losses: BTreeMap<Cause, u64>,
    /// Those of its topics, where they are kept in a table that can be read.
    pub dead_letters: Option<u64>,
    /// Only `frazil status` reads these.
    #[serde(flatten)]
    pub publications: Option<Publications>,
}

impl TableStatus {
    /// Marks it as stuck if it has read one of the `missing` topics, and returns whether it has. No task reports that
    /// of a topic that was gone before the worker started.
    pub fn note_deleted_topic(&mut self, missing: &[String]) -> bool {
        let Some(topic) = self.topics.iter().find(|topic| missing.contains(*topic)) else { return false };
        if self.state.is_none() {
            (self.state, self.last_error) = (Some(Health::Stuck), Some(deleted_topic(topic).to_string()));
        }
        true
    }
}

pub fn total(snapshot: Option<&SnapshotRef>, name: &str) -> u64 {
    snapshot.and_then(|snapshot| snapshot.summary().additional_properties.get(name)?.parse().ok()).unwrap_or(0)
}

pub fn row_count(snapshot: Option<&SnapshotRef>) -> Option<u64> {
    (total(snapshot, "total-equality-deletes") == 0)
        .then(|| total(snapshot, "total-records").saturating_sub(total(snapshot, "total-position-deletes")))
}

/// `total` gives a figure of a snapshot's summary.
fn file_warning(total: impl Fn(&str) -> u64) -> Option<String> {
    let data_files = total("total-data-files");
    let deleted_share = total("total-position-deletes") as f64 / total("total-records").max(1) as f64;
    if data_files > MANY_FILES && total("total-files-size") / data_files < SMALL_FILE_BYTES {
        Some("many small files".to_owned())
    } else if total("total-delete-files") > data_files.saturating_add(MANY_FILES) {
        Some("many delete files".to_owned())
    } else {
        (deleted_share > HIGH_DELETED_SHARE).then(|| format!("{:.0}% deleted rows", 100.0 * deleted_share))
    }
}

/// A snapshot's time, and the offsets that the table has gained since, where its state can be read.
type Gain = (i64, Option<u64>);

/// Newest first, back to the first snapshot that is not after `since_ms`.
fn gains(table: &Table, offsets: &Offsets, since_ms: i64) -> Vec<Gain> {
    let mut gains = Vec::new();
    for snapshot in ancestry(table.metadata(), table.head()) {
        let gained = table.state_at(Some(snapshot)).ok().map(|state| state.offsets.lag_behind(offsets));
        gains.push((snapshot.timestamp_ms(), gained));
        if snapshot.timestamp_ms() <= since_ms {
            break;
        }
    }
    gains
}

/// How fast the offsets moved from `since_ms`, or from the oldest snapshot if that is later, until `until_ms`.
fn rate(gains: &[Gain], since_ms: i64, until_ms: i64) -> Option<f64> {
    let &(first_ms, gained) = gains.iter().find(|(at_ms, _)| *at_ms <= since_ms).or(gains.last())?;
    let over_ms = (until_ms - first_ms.max(since_ms)).max(1000);
    Some((gained? as f64 * 10_000.0 / over_ms as f64).round() / 10.0)
}

/// What a status needs of a table's metadata. The metadata itself, of hundreds of tables, would not fit in memory.
pub struct Digest {
    /// Without what depends on Kafka or on the time.
    pub stored: TableStatus,
    pub topics: BTreeSet<Arc<str>>,
    pub snapshot_count: usize,
    read_ms: i64,
    window_ms: i64,
    gains: Vec<Gain>,
}

impl Digest {
    pub fn of(table: &Table, profile: &Profile, commit_interval: Duration) -> Self {
        let (head, state) = (table.head(), table.state());
        let (read_ms, window_ms) = (clock::now_ms(), clock::millis(RATE_WINDOW.max(commit_interval.saturating_mul(6))));
        let stored = TableStatus {
            name: table.name.to_string(),
            topics: profile.topics.iter().cloned().collect(),
            mode: profile.mode_name(),
            deletes: profile.deletes.to_string(),
            metadata_location: table.loaded().location.clone(),
            changelog: (profile.mode == Mode::Upsert).then(|| changelog::name_of(table).to_string()),
            offsets: state.as_ref().map(|state| state.offsets.clone()).unwrap_or_default(),
            rows: row_count(head),
            pending_deletes: total(head, "total-position-deletes")
                .saturating_add(total(head, "total-equality-deletes")),
            bytes: total(head, "total-files-size"),
            data_files: total(head, "total-data-files"),
            delete_files: total(head, "total-delete-files"),
            file_warning: file_warning(|name| total(head, name)),
            last_commit: head.map(|head| format_millis(head.timestamp_ms())),
            freshness_seconds: None,
            staleness_seconds: None,
            records_per_second: 0.0,
            lag: None,
            cause: None,
            losses: state.as_ref().map(|state| state.losses.clone()).unwrap_or_default(),
            state: state.is_err().then_some(Health::Stopped),
            last_error: state.err().map(|error| error.to_string()),
            dead_letters: None,
            publications: None,
        };
        Self {
            topics: profile.topics.iter().map(|topic| topic.as_str().into()).collect(),
            snapshot_count: table.metadata().snapshots().len(),
            gains: gains(table, &stored.offsets, read_ms - window_ms),
            stored,
            read_ms,
            window_ms,
        }
    }

    pub fn status(&self, kafka: Option<&View>) -> TableStatus {
        let behind = |view: &View| -> u64 {
            view.partitions(&self.topics).map(|(at, held)| lag_in(held, self.stored.offsets.get(&at))).sum()
        };
        let lag = kafka.filter(|view| view.partitions(&self.topics).next().is_some()).map(behind);
        let now_ms = clock::now_ms();
        // A table that is behind may have moved since it was read, so only the rate until then is known.
        let until_ms = if lag > Some(0) { self.read_ms } else { now_ms };
        TableStatus {
            lag,
            freshness_seconds: self.gains.first().map(|(head_ms, _)| (now_ms - head_ms).max(0).unsigned_abs() / 1000),
            records_per_second: rate(&self.gains, until_ms - self.window_ms, until_ms).unwrap_or(0.0),
            ..self.stored.clone()
        }
    }
}

/// Each partition's offset, or their sum where there are many.
pub fn offsets_text(offsets: &Offsets) -> String {
    let all: Vec<_> = offsets.iter().collect();
    if all.len() > 4 {
        return format!(
            "{} in {} partitions",
            all.iter().map(|(_, offset)| i128::from(*offset)).sum::<i128>(),
            all.len()
        );
    }
    all.iter().map(|(at, offset)| format!("{}:{offset}", at.partition)).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_files_that_slow_readers_down_get_a_warning() {
        let of = |totals: &[(&str, u64)]| {
            file_warning(|name| totals.iter().find(|(own, _)| name.ends_with(*own)).map_or(0, |(_, total)| *total))
        };
        assert_eq!(of(&[]), None);
        assert_eq!(of(&[("data-files", 101), ("size", 1 << 30), ("delete-files", 201)]), None);
        assert_eq!(of(&[("data-files", 101), ("size", 1 << 20)]).unwrap(), "many small files");
        assert_eq!(of(&[("data-files", 1), ("delete-files", 102)]).unwrap(), "many delete files");
        assert_eq!(of(&[("records", 200), ("position-deletes", 70)]).unwrap(), "35% deleted rows");
    }

    #[test]
    fn the_rate_of_an_idle_table_falls_to_zero() {
        let gains = [(100_000, Some(0)), (90_000, Some(300)), (60_000, Some(900))];
        let at = |now_ms: i64| rate(&gains, now_ms - 30_000, now_ms);
        assert_eq!([at(100_000), at(125_000), at(130_000)], [Some(30.0), Some(10.0), Some(0.0)]);
        assert_eq!(rate(&gains[..2], 70_000, 100_000), Some(30.0));
        assert_eq!(rate(&[], 70_000, 100_000), None);
    }
}
