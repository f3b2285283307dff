//! Where the group's partitions ended at recent times. A changelog that has reached such an end lacks nothing older.

use std::collections::VecDeque;

use crate::change::{Offset, Offsets, TopicPartition};
use crate::source::Topics;

struct Sample {
    /// When Kafka was asked. The end of time in a run that is meant to end, since nothing more counts there.
    at_ms: i64,
    /// Of the tables' partitions that hold anything.
    ends: Offsets,
    transactions_end: Offset,
}

#[derive(Default)]
pub struct RecentEnds {
    samples: VecDeque<Sample>,
    /// As of the last sample, with the transaction topic.
    pub topics: Topics,
}

impl RecentEnds {
    pub fn last_ms(&self) -> Option<i64> {
        self.samples.back().map(|last| last.at_ms)
    }

    /// Forgets the samples from before `since_ms`.
    pub fn add(&mut self, topics: Topics, transaction_topic: &str, at_ms: i64, since_ms: i64) {
        let (mut ends, mut transactions_end) = (Offsets::default(), 0);
        for (name, topic) in &topics {
            for (&partition, held) in &topic.partitions {
                if **name == *transaction_topic {
                    transactions_end = held.end;
                } else if !held.is_empty() {
                    ends.set(&TopicPartition { topic: name.clone(), partition }, held.end);
                }
            }
        }
        self.samples.retain(|sample| sample.at_ms >= since_ms);
        self.samples.push_back(Sample { at_ms, ends, transactions_end });
        self.topics = topics;
    }

    pub fn ends(&self) -> Offsets {
        self.samples.back().map(|last| last.ends.clone()).unwrap_or_default()
    }

    pub fn transactions_end(&self) -> Offset {
        self.samples.back().map_or(0, |last| last.transactions_end)
    }

    /// The transaction topic's end in the first sample from that time on.
    pub fn transactions_end_after(&self, ms: i64) -> Option<Offset> {
        self.samples.iter().find(|sample| sample.at_ms >= ms).map(|sample| sample.transactions_end)
    }

    /// The last time at which the partition had nothing from `read` on.
    pub fn whole_at_ms(&self, at: &TopicPartition, read: Option<Offset>) -> i64 {
        self.samples.iter().rfind(|sample| sample.ends.get(at) <= read).map_or(i64::MIN, |sample| sample.at_ms)
    }

    /// The partitions' ends at the last time up to `until_ms` for which all END records are read that were sent before.
    pub fn without_open_ends(&self, transactions_read: Offset, until_ms: i64, delay_ms: i64) -> Option<&Offsets> {
        let read_ms = self.samples.iter().rfind(|sample| sample.transactions_end <= transactions_read)?.at_ms;
        let until_ms = until_ms.min(read_ms.saturating_sub(delay_ms));
        self.samples.iter().rfind(|sample| sample.at_ms <= until_ms).map(|sample| &sample.ends)
    }
}
