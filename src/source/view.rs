//! What a source knows of its topics at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use crate::change::{Offset, Offsets, TopicPartition};
use crate::error::Error;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topic {
    /// The cluster's id and the topic's, where Kafka gives them.
    pub id: Option<String>,
    /// The offsets that each partition holds.
    pub partitions: BTreeMap<i32, Range<Offset>>,
}

pub type Topics = BTreeMap<Arc<str>, Topic>;

/// The topics' offset ranges, and the partitions assigned to this process.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub topics: Topics,
    /// The partitions that the consumer group gives this process.
    pub owned: BTreeSet<TopicPartition>,
    /// Why the source cannot be reached.
    pub trouble: Option<Error>,
    /// Where the transactions begin that have been open for too long.
    pub open_transactions: Offsets,
}

pub fn deleted_topic(topic: &str) -> Error {
    Error::outage(format!(
        "topic {topic} was deleted, or these credentials may no longer see it; if it is meant to be gone, take it out \
         of the settings, or restart if a pattern matched it"
    ))
}

impl View {
    /// Why records of `topics`, which the source has had, cannot come although it is reached.
    pub fn stall(&self, topics: &BTreeSet<Arc<str>>) -> Option<Error> {
        if let Some(topic) = topics.iter().find(|topic| !self.topics.contains_key(*topic)) {
            return Some(deleted_topic(topic));
        }
        let (at, offset) = self.open_transactions.iter().find(|(at, _)| topics.contains(&at.topic))?;
        let cause = Error::outage(format!(
            "{at} has an open transaction, which holds back its records from offset {offset} on; have its producer \
             commit or abort it"
        ));
        Some(cause.about(&at.topic, at.partition))
    }

    pub fn partitions<'a>(
        &'a self,
        topics: &'a BTreeSet<Arc<str>>,
    ) -> impl Iterator<Item = (TopicPartition, &'a Range<Offset>)> {
        let known = topics.iter().filter_map(|name| self.topics.get_key_value(name));
        known.flat_map(|(name, topic)| {
            topic.partitions.iter().map(|(&partition, held)| (TopicPartition { topic: name.clone(), partition }, held))
        })
    }

    /// The end of each partition of `topics` that holds anything.
    pub fn ends(&self, topics: &BTreeSet<Arc<str>>) -> Offsets {
        self.partitions(topics).filter(|(_, held)| !held.is_empty()).map(|(at, held)| (at, held.end)).collect()
    }

    /// The first offset that each partition of every topic holds.
    pub fn all_starts(&self) -> Offsets {
        self.partitions(&self.topics.keys().cloned().collect()).map(|(at, held)| (at, held.start)).collect()
    }

    pub fn all_ends(&self) -> Offsets {
        self.partitions(&self.topics.keys().cloned().collect()).map(|(at, held)| (at, held.end)).collect()
    }

    /// Of the topics that have one.
    pub fn topic_ids(&self) -> BTreeMap<Arc<str>, String> {
        self.topics.iter().filter_map(|(name, topic)| Some((name.clone(), topic.id.clone()?))).collect()
    }
}
