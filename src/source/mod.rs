//! Where records come from: Kafka, or a dump file. It also fetches schemas from the schema registry.
//!
//! It touches Kafka, the registry, the dump and temporary files, and never a table. A partition is read from the offset
//! that the caller asks for, in order, and without aborted or open transactions. The consumer group's offsets serve lag
//! tools and a table's first `start`: exactly-once delivery never depends on them.

mod assignment;
mod cluster;
mod consumer;
mod dump;
mod dump_line;
mod dump_scan;
mod fetch;
mod inbox;
mod input;
mod kafka;
mod kafka_client;
mod kafka_login;
mod native;
mod readings;
mod registry;
mod signal;
mod stalls;
mod times;
mod usual_line;
mod view;

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

pub use self::cluster::{Cluster, observer, offsets_of, partition_list};
pub use self::consumer::{next_event, plain_consumer};
pub use self::dump::DumpSource;
pub use self::inbox::{Chunk, Delivery, Inbox, Outbox, Queued};
pub use self::input::{Input, find_topics, first_contact};
pub use self::kafka_client::{Context, KafkaClient, classify, is_about_the_group};
#[cfg(test)]
pub use self::readings::{Reading, Readings};
pub use self::registry::Registry;
pub use self::signal::request_snapshots;
pub use self::times::{Answers, Lookup, RecordTime, RecordTimes, TimeReader};
pub use self::view::{Topic, Topics, View, deleted_topic};
use crate::change::{Offset, Offsets, Records, TopicPartition};
use crate::config::{Config, Start};
use crate::error::{Error, Result};

/// A sample ends at this size, however many records were asked for.
const MAX_SAMPLE_BYTES: usize = 8 << 20;

/// Reads a few records outside the pipeline, without joining the consumer group.
#[async_trait]
pub trait Sampler: Send + Sync {
    /// Up to `count` records from an offset on.
    async fn sample(&self, at: &TopicPartition, from: Offset, count: usize) -> Result<Records>;
}

#[async_trait]
pub trait Source: Sampler {
    /// For a run that is meant to end: an error if an open transaction hides records of these topics.
    fn held_back(&self, _topics: &BTreeSet<Arc<str>>) -> Option<Error> {
        None
    }
    /// From now on the view has the topics that these settings ask for. A dump's never change.
    fn select_topics(&self, _config: Arc<Config>) {}
    fn view(&self) -> watch::Receiver<Arc<View>>;
    /// Sends a partition's records to `outbox`, from an offset or from the earliest. It replaces any earlier request
    /// for that outbox.
    fn read(&self, at: &TopicPartition, from: Option<Offset>, outbox: &Outbox);
    fn stop(&self, at: &TopicPartition, outbox: &Outbox);
    /// Commits offsets to the consumer group, only so that lag tools show how far the tables are.
    fn acknowledge(&self, offsets: Offsets);
    /// Where a table that has no offsets begins. Partitions that are not listed begin at their earliest.
    async fn resolve_start(&self, topic: &Arc<str>, start: Start) -> Result<Offsets>;
    /// The Kafka cluster, for questions that only it can answer. A dump has none.
    fn cluster(&self) -> Option<Arc<Cluster>> {
        None
    }
    /// A topic's id at this moment. It is only asked where the view gave one, and none means no answer.
    async fn topic_id(&self, _topic: &Arc<str>) -> Option<String> {
        None
    }
    /// The topics that `is_wanted` picks, as they are at this moment. Their ids are the view's, which saves a request.
    async fn current_topics(&self, is_wanted: Arc<dyn for<'a> Fn(&'a str) -> bool + Send + Sync>) -> Result<Topics> {
        let view = self.view().borrow().clone();
        let Some(cluster) = self.cluster() else {
            return Ok(view.topics.clone().into_iter().filter(|(name, _)| is_wanted(name)).collect());
        };
        let ids = view.topic_ids().into_iter().map(|(name, id)| (name.to_string(), id)).collect();
        tokio::task::spawn_blocking(move || cluster.topics_with_ids(|name| is_wanted(name), |_| ids)).await?
    }
    /// A topic as it is at this moment, where the view may lag. None from a source that holds only a part of it.
    async fn current(&self, topic: &Arc<str>) -> Result<Option<Topic>>;
}
