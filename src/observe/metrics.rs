//! What is counted and timed as it happens. docs/monitoring.md lists the metrics, with the gauges that the API adds.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_histogram, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::change::PackedRecords;
use crate::config::TableName;
use crate::error::{Error, Result};

const RECORDS: &str = "frazil_records_total";
const BYTES: &str = "frazil_record_bytes_total";
const DEAD_LETTERS: &str = "frazil_dead_letters_total";
const WARNINGS: &str = "frazil_warnings_total";
const CONFLICTS: &str = "frazil_commit_conflicts_total";
const COMMIT_TIME: &str = "frazil_commit_seconds";
const MATERIALIZE_TIME: &str = "frazil_materialize_seconds";

const COUNTERS: [(&str, &str); 5] = [
    (RECORDS, "Kafka records that this worker has read."),
    (BYTES, "Bytes of those records, uncompressed."),
    (DEAD_LETTERS, "Bad records that went to the dead letters."),
    (WARNINGS, "Cases of anything that the log warns of with a count."),
    (CONFLICTS, "Commits that lost to another writer."),
];
const BUCKET_SECONDS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

/// Nothing is recorded before this, so a process that serves no metrics keeps none.
pub fn install() -> Result<PrometheusHandle> {
    let builder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS).map_err(Error::stop)?;
    let handle = builder.install_recorder().map_err(Error::stop)?;
    for (name, help) in COUNTERS {
        describe_counter!(name, help);
    }
    describe_histogram!(COMMIT_TIME, "Time of one attempt to commit a snapshot, with its manifests.");
    describe_histogram!(MATERIALIZE_TIME, "Time to fold one cut of the changelog into the main table.");
    Ok(handle)
}

fn count(name: &'static str, table: &TableName, more: u64) {
    counter!(name, "table" => table.to_string()).increment(more);
}

/// Prometheus sees a counter's first rise only if it has seen the zero before it.
pub fn begin(table: &TableName) {
    for (name, _) in COUNTERS {
        count(name, table, 0);
    }
}

pub fn read(table: &TableName, records: &PackedRecords) {
    count(RECORDS, table, records.len() as u64);
    count(BYTES, table, records.byte_count() as u64);
}

pub fn dead_letters(table: &TableName, records: u64) {
    count(DEAD_LETTERS, table, records);
}

pub fn warnings(table: &TableName, cases: u64) {
    count(WARNINGS, table, cases);
}

pub fn commit(table: &TableName, took: Duration, is_conflict: bool) {
    histogram!(COMMIT_TIME, "table" => table.to_string()).record(took);
    count(CONFLICTS, table, u64::from(is_conflict));
}

/// `took` is the time of a step, which counts only if it made a commit.
pub fn materialized(table: &TableName, took: Duration, has_committed: bool) {
    if has_committed {
        histogram!(MATERIALIZE_TIME, "table" => table.to_string()).record(took);
    }
}

/// None on a system without /proc.
pub fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
