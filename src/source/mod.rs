//! Where records come from: Kafka or a dump file. Also the schema registry, and where bad records go.

mod cluster;
mod config_topic;
mod control_event;
mod dead_letters;
mod dump;
mod dump_line;
mod fetch;
mod inbox;
mod kafka;
mod kafka_client;
mod native;
mod registry;
mod takeover;
mod usual_line;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

pub use self::cluster::Cluster;
pub use self::config_topic::{ConfigTopic, Note};
pub use self::dead_letters::{DeadLetters, Letters};
pub use self::dump::DumpSource;
#[cfg(test)]
pub use self::inbox::Reading;
pub use self::inbox::{Chunk, Delivery, Inbox, Outbox, Queued};
pub use self::kafka::KafkaSource;
pub use self::kafka_client::{Context, KafkaClient};
pub use self::registry::Registry;
pub use self::takeover::{Handover, take_over};
use crate::change::{Offset, Offsets, Records, TopicPartition};
use crate::config::Start;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topic {
    /// The cluster's id and the topic's, where Kafka gives them.
    pub id: Option<String>,
    /// The offsets that each partition holds.
    pub partitions: BTreeMap<i32, Range<Offset>>,
}

pub type Topics = BTreeMap<Arc<str>, Topic>;

/// What the source knows at one moment.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub topics: Topics,
    /// The partitions that the consumer group gives this process.
    pub owned: BTreeSet<TopicPartition>,
    /// Why the source cannot be reached.
    pub trouble: Option<Error>,
}

impl View {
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
}

/// A sample ends at this size, however many records were asked for.
const MAX_SAMPLE_BYTES: usize = 8 << 20;

/// Reads a few records beside the pipeline, and joins no group.
#[async_trait]
pub trait Sampler: Send + Sync {
    /// Up to `count` records from an offset on.
    async fn sample(&self, at: &TopicPartition, from: Offset, count: usize) -> Result<Records>;
}

#[async_trait]
pub trait Source: Sampler {
    /// In a run that is meant to end: why the view's ends of these topics are short of what they hold.
    fn held_back(&self, _topics: &BTreeSet<Arc<str>>) -> Option<Error> {
        None
    }
    fn view(&self) -> watch::Receiver<Arc<View>>;
    /// Sends a partition's records to `outbox`, from an offset or from the earliest. It replaces any earlier request.
    fn read(&self, at: &TopicPartition, from: Option<Offset>, outbox: &Outbox);
    fn stop(&self, at: &TopicPartition);
    /// Tells lag tools how far the tables are.
    fn acknowledge(&self, offsets: Offsets);
    /// Where a table that has no offsets begins. Partitions that are not listed begin at their earliest.
    async fn resolve_start(&self, topic: &Arc<str>, start: Start) -> Result<Offsets>;
    /// The offsets of a stopped Kafka Connect sink, once they are known to be the table's. Only Kafka has any.
    async fn take_over(&self, _handover: Handover) -> Result<Offsets> {
        Ok(Offsets::default())
    }
    /// A topic's id at this moment. It is only asked where the view gave one, and none means no answer.
    async fn topic_id(&self, _topic: &Arc<str>) -> Option<String> {
        None
    }
    /// A topic as it is at this moment, where the view may lag. None from a source that holds only a part of it.
    async fn current(&self, topic: &Arc<str>) -> Result<Option<Topic>>;
}
