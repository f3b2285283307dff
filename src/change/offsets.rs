//! Kafka's topic partitions and offsets.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Error;

pub type Offset = i64;

#[derive(Clone, Debug, Eq, PartialOrd, Ord)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub partition: i32,
}

impl PartialEq for TopicPartition {
    /// Neighbouring events nearly always share their topic's name, which spares comparing it.
    fn eq(&self, other: &Self) -> bool {
        self.partition == other.partition && (Arc::ptr_eq(&self.topic, &other.topic) || self.topic == other.topic)
    }
}

impl std::hash::Hash for TopicPartition {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (&self.topic, self.partition).hash(state);
    }
}

impl TopicPartition {
    /// Names the record that caused an error.
    pub fn locate(&self, error: Error, offset: Offset) -> Error {
        error.at(format_args!("{self} offset {offset}")).about(&self.topic, self.partition)
    }

    pub fn new(topic: &str, partition: i32) -> Self {
        Self { topic: topic.into(), partition }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "topic {} partition {}", self.topic, self.partition)
    }
}

/// The next offset of each partition. A partition that is not listed has not been read at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offsets(BTreeMap<Arc<str>, BTreeMap<i32, Offset>>);

impl Offsets {
    pub fn get(&self, at: &TopicPartition) -> Option<Offset> {
        self.0.get(&at.topic)?.get(&at.partition).copied()
    }

    pub fn set(&mut self, at: &TopicPartition, offset: Offset) {
        self.0.entry(at.topic.clone()).or_default().insert(at.partition, offset);
    }

    /// Moves a partition forward, never back.
    pub fn raise(&mut self, at: &TopicPartition, offset: Offset) {
        if self.get(at) < Some(offset) {
            self.set(at, offset);
        }
    }

    pub fn raise_to(&mut self, other: &Self) {
        for (at, offset) in other.iter() {
            self.raise(&at, offset);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (TopicPartition, Offset)> + '_ {
        self.0.iter().flat_map(|(topic, partitions)| {
            partitions.iter().map(|(&partition, &offset)| (TopicPartition { topic: topic.clone(), partition }, offset))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the record at `offset` lies before these offsets.
    pub fn passed(&self, at: &TopicPartition, offset: Offset) -> bool {
        self.get(at) > Some(offset)
    }

    /// Whether every partition of `other` is at least as far here.
    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(at, offset)| self.get(&at).unwrap_or(0) >= offset)
    }

    /// How many offsets are missing up to `ends`.
    pub fn lag_behind(&self, ends: &Self) -> u64 {
        ends.iter()
            .map(|(at, end)| end.saturating_sub(self.get(&at).unwrap_or(0)).max(0).unsigned_abs())
            .fold(0, u64::saturating_add)
    }
}

impl FromIterator<(TopicPartition, Offset)> for Offsets {
    fn from_iter<I: IntoIterator<Item = (TopicPartition, Offset)>>(pairs: I) -> Self {
        let mut offsets = Self::default();
        for (at, offset) in pairs {
            offsets.set(&at, offset);
        }
        offsets
    }
}
