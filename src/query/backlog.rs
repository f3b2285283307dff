//! What Kafka holds that tables lack: by partition, for tables not created yet, and the topics that are not there.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::dead_letter_counts::DeadLetterCounts;
use crate::change::{Offset, Offsets};
use crate::config::{Config, TableName};
use crate::observe::Health;
use crate::source::View;

/// A busy table always has some lag. It is behind once a record has waited for this many commit intervals.
const BEHIND_INTERVALS: u32 = 3;
const BEHIND_AT_LEAST: Duration = Duration::from_secs(10);

/// The offsets that a partition holds from `offset` on. A table without an offset lacks them all.
pub fn lag_in(held: &Range<Offset>, offset: Option<Offset>) -> u64 {
    (held.end - offset.unwrap_or(0).max(held.start)).max(0).unsigned_abs()
}

pub fn is_behind(lag_seconds: u64, commit_interval: Duration) -> bool {
    Duration::from_secs(lag_seconds) >= BEHIND_AT_LEAST.max(commit_interval.saturating_mul(BEHIND_INTERVALS))
}

#[derive(Serialize)]
pub struct PartitionLag {
    topic: Arc<str>,
    partition: i32,
    /// The next offset that the table needs.
    offset: Option<Offset>,
    /// These three are unknown while Kafka is away, or lacks the partition.
    start: Option<Offset>,
    end: Option<Offset>,
    lag: Option<u64>,
}

/// The partitions that Kafka has of `topics`, and those that the table has an offset for.
pub fn partition_lags(view: &View, topics: &BTreeSet<Arc<str>>, offsets: &Offsets) -> Arc<[PartitionLag]> {
    let all: BTreeSet<_> = view.partitions(topics).map(|(at, _)| at).chain(offsets.iter().map(|(at, _)| at)).collect();
    all.into_iter()
        .map(|at| {
            let topic = view.topics.get(&at.topic).filter(|_| view.trouble.is_none());
            let (held, offset) = (topic.and_then(|topic| topic.partitions.get(&at.partition)), offsets.get(&at));
            PartitionLag {
                offset,
                start: held.map(|held| held.start),
                end: held.map(|held| held.end),
                lag: held.map(|held| lag_in(held, offset)),
                partition: at.partition,
                topic: at.topic,
            }
        })
        .collect()
}

/// A table that topics lead to, and that does not exist yet.
#[derive(Clone, Serialize)]
pub struct ExpectedTable {
    pub name: String,
    pub topics: Vec<String>,
    pub state: Option<Health>,
    /// All that its topics hold.
    pub lag: Option<u64>,
    pub dead_letters: Option<u64>,
    #[serde(skip)]
    pub partitions: Arc<[PartitionLag]>,
}

impl ExpectedTable {
    pub fn new(name: &TableName, topics: &BTreeSet<Arc<str>>, view: &View, dead_letters: &DeadLetterCounts) -> Self {
        let partitions = partition_lags(view, topics, &Offsets::default());
        let topics: Vec<String> = topics.iter().map(ToString::to_string).collect();
        Self {
            name: name.to_string(),
            state: None,
            lag: partitions.iter().map(|partition| partition.lag).sum(),
            dead_letters: dead_letters.of_topics(&topics),
            topics,
            partitions,
        }
    }
}

/// The listed topics that Kafka lacks, and the patterns that match none. Empty while Kafka is away.
pub fn missing_topics(config: &Config, view: &View) -> Vec<String> {
    if view.trouble.is_some() {
        return Vec::new();
    }
    let mut missing = config.listed_topics();
    missing.retain(|topic| !view.topics.contains_key(topic.as_str()));
    for pattern in config.patterns() {
        if !view.topics.keys().any(|topic| pattern.is_match(topic)) {
            missing.push(pattern.to_string());
        }
    }
    missing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_behind_after_three_intervals_and_ten_seconds() {
        for (lag_seconds, interval_seconds, expected) in
            [(9, 1, false), (10, 1, true), (179, 60, false), (180, 60, true)]
        {
            assert_eq!(is_behind(lag_seconds, Duration::from_secs(interval_seconds)), expected);
        }
    }
}
