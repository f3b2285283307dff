//! Metadata and offset requests to Kafka, through the group's consumer, which fetches no records. Its calls block.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Offset as Logical, TopicPartitionList};

use super::kafka_client::{Context, KafkaClient, is_about_the_group};
use super::native::topic_ids;
use super::view::{Topic, Topics, View};
use crate::change::{Offsets, TopicPartition};
use crate::config::{Config, Start};
use crate::error::{Error, ErrorKind, Result};

const TIMEOUT: Duration = Duration::from_secs(5);
const TRANSACTION_WAIT: Duration = Duration::from_secs(10);
/// Marks group offsets that pin `start = "latest"` while there is no table to hold them.
const PINNED_START: &str = "frazil start";

pub struct Cluster {
    pub client: KafkaClient,
    pub group: String,
    pub consumer: Arc<BaseConsumer<Context>>,
    /// librdkafka says so once, to the poller, and requests about the group then only time out.
    is_group_refused: Arc<AtomicBool>,
    closing: Arc<AtomicBool>,
    poller: Option<JoinHandle<()>>,
}

pub fn partition_list(partitions: impl IntoIterator<Item = (TopicPartition, Logical)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    // Only a negative offset is refused, and none is ever stored.
    for (at, offset) in partitions {
        let _ = list.add_partition_offset(&at.topic, at.partition, offset);
    }
    list
}

pub fn offsets_of(list: &TopicPartitionList) -> Offsets {
    let known = |element: rdkafka::topic_partition_list::TopicPartitionListElem<'_>| match element.offset() {
        Logical::Offset(offset) if element.error().is_ok() => {
            Some((TopicPartition::new(element.topic(), element.partition()), offset))
        }
        _ => None,
    };
    list.elements().into_iter().filter_map(known).collect()
}

impl Cluster {
    pub fn connect(config: &Config) -> Result<Self> {
        let (client, group) = (KafkaClient::new(&config.kafka)?, config.group());
        // Never `range`, which gives every topic of one partition to the same worker.
        let classic = [
            ("partition.assignment.strategy", "cooperative-sticky"),
            ("session.timeout.ms", "10000"),
            ("heartbeat.interval.ms", "1000"),
        ];
        let is_classic = !config.kafka.consumer_protocol
            && config.kafka.properties.get("group.protocol").is_none_or(|protocol| protocol != "consumer");
        let forced = [
            ("group.id", group.as_str()),
            ("enable.auto.commit", "false"),
            ("auto.offset.reset", "latest"),
            ("isolation.level", "read_committed"),
            ("queued.min.messages", "1"),
            ("max.partition.fetch.bytes", "1024"),
        ];
        let consumer: Arc<BaseConsumer<Context>> =
            client.create(if is_classic { &classic } else { &[("group.protocol", "consumer")] }, &forced)?;
        let (closing, is_group_refused) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        // A thread that does nothing else, so that no slow commit ever gets the worker evicted from its group.
        let poller = std::thread::spawn({
            let (consumer, closing, is_group_refused) = (consumer.clone(), closing.clone(), is_group_refused.clone());
            move || {
                while !closing.load(Relaxed) {
                    if let Some(Err(error)) = consumer.poll(Duration::from_millis(50)) {
                        is_group_refused.fetch_or(is_about_the_group(&error), Relaxed);
                    }
                }
            }
        });
        Ok(Self { client, group, consumer, is_group_refused, closing, poller: Some(poller) })
    }

    fn failure(&self, error: &KafkaError) -> Error {
        self.consumer.context().explain(&format!("Kafka at {}", self.client.brokers), error)
    }

    pub fn id(&self) -> Option<String> {
        self.consumer.client().fetch_cluster_id(TIMEOUT)
    }

    /// The topics that `wanted` picks, with their ids and what they hold.
    pub fn topics(&self, wanted: impl Fn(&str) -> bool) -> Result<Topics> {
        self.topics_with_ids(wanted, |names| self.topic_ids(names))
    }

    pub fn topics_with_ids(
        &self,
        wanted: impl Fn(&str) -> bool,
        ids_of: impl FnOnce(&[&str]) -> BTreeMap<String, String>,
    ) -> Result<Topics> {
        let metadata = self.consumer.fetch_metadata(None, TIMEOUT).map_err(|error| self.failure(&error))?;
        let is_internal =
            |name: &str| matches!(name, "__consumer_offsets" | "__transaction_state" | "__share_group_state");
        let found: Vec<_> = metadata
            .topics()
            .iter()
            .filter(|topic| !is_internal(topic.name()) && !topic.partitions().is_empty() && wanted(topic.name()))
            .collect();
        let names: Vec<&str> = found.iter().map(|topic| topic.name()).collect();
        let ids = ids_of(&names);
        let topic = |topic: &&rdkafka::metadata::MetadataTopic| {
            let id = ids.get(topic.name()).cloned();
            (
                topic.name().into(),
                Topic { id, partitions: topic.partitions().iter().map(|partition| (partition.id(), 0..0)).collect() },
            )
        };
        self.with_ranges(found.iter().map(topic).collect())
    }

    /// Fails if Kafka's ACLs do not allow the group. Any other failure shows elsewhere.
    pub fn check_group(&self, topics: &Topics) -> Result<()> {
        let Some(topic) = topics.keys().next() else { return Ok(()) };
        let first = partition_list([(TopicPartition::new(topic, 0), Logical::Invalid)]);
        match self.consumer.committed_offsets(first, TIMEOUT) {
            Ok(_) => {
                self.is_group_refused.store(false, Relaxed);
                Ok(())
            }
            Err(error) if is_about_the_group(&error) || self.is_group_refused.load(Relaxed) => Err(Error::new(
                ErrorKind::Denied,
                format!(
                    "Kafka at {}: not authorized for the consumer group {}; allow Read on it, or set `name` to a group \
                     that is allowed",
                    self.client.brokers, self.group
                ),
            )),
            _ => Ok(()),
        }
    }

    /// With the cluster's id in front. A topic is left out if the broker has no id for it, or does not answer.
    pub fn topic_ids(&self, names: &[&str]) -> BTreeMap<String, String> {
        let ids = topic_ids(self.consumer.client(), names, TIMEOUT);
        let cluster = (!ids.is_empty()).then(|| self.id()).flatten().unwrap_or_default();
        ids.into_iter().map(|(name, id)| (name, format!("{cluster}/{id}"))).collect()
    }

    /// Brings the partitions' ranges up to date.
    pub fn with_ranges(&self, mut topics: Topics) -> Result<Topics> {
        let all: Vec<TopicPartition> = topics
            .iter()
            .flat_map(|(name, topic)| {
                topic.partitions.keys().map(|&partition| TopicPartition { topic: name.clone(), partition })
            })
            .collect();
        let (starts, ends) = (self.offsets_at(&all, Logical::Beginning)?, self.offsets_at(&all, Logical::End)?);
        for at in all {
            let (start, end) = starts
                .get(&at)
                .zip(ends.get(&at))
                .ok_or_else(|| Error::outage(format!("Kafka has no leader for {at}")))?;
            topics.entry(at.topic).or_default().partitions.insert(at.partition, start..end);
        }
        Ok(topics)
    }

    /// Waits a little for the transactions that are open now. Returns the topics as they are then, and the ends of the
    /// partitions in which one is still open: readers of committed records see neither its records nor any after them.
    pub fn await_transactions(&self, mut topics: Topics) -> Result<(Topics, Offsets)> {
        let view = View { topics: topics.clone(), ..View::default() };
        let all: Vec<TopicPartition> = view.partitions(&topics.keys().cloned().collect()).map(|(at, _)| at).collect();
        let eager = observer(self, &self.group, "read_uncommitted")?;
        let (ends, deadline) = (self.offsets_seen_by(&eager, &all, Logical::End)?, Instant::now() + TRANSACTION_WAIT);
        loop {
            let held = |at: &TopicPartition| topics.get(&at.topic)?.partitions.get(&at.partition).map(|held| held.end);
            let hidden: Offsets = ends.iter().filter(|(at, end)| held(at) < Some(*end)).collect();
            if hidden.is_empty() || Instant::now() > deadline {
                return Ok((topics, hidden));
            }
            std::thread::sleep(Duration::from_millis(100));
            topics = self.with_ranges(topics)?;
        }
    }

    /// Whether Kafka may have removed records from the middle of any of these topics. So it may if it will not say.
    pub fn may_be_compacted(&self, names: &[&str]) -> Result<bool> {
        let admin: Arc<AdminClient<Context>> = self.client.create(&[], &[])?;
        let topics: Vec<_> = names.iter().map(|name| ResourceSpecifier::Topic(name)).collect();
        let described = block_on(admin.describe_configs(&topics, &AdminOptions::new().request_timeout(Some(TIMEOUT))));
        let policies =
            described.iter().flatten().flatten().filter_map(|own| own.get("cleanup.policy")?.value.as_deref());
        Ok(policies.filter(|policy| !policy.contains("compact")).count() < names.len())
    }

    /// For a consumer that nothing else polls. Its events are dropped, since they would pile up.
    pub fn ends_seen_by(&self, consumer: &BaseConsumer<Context>, partitions: &[TopicPartition]) -> Result<Offsets> {
        while consumer.poll(Duration::from_millis(1)).is_some() {}
        self.offsets_seen_by(consumer, partitions, Logical::End)
    }

    fn offsets_at(&self, partitions: &[TopicPartition], place: Logical) -> Result<Offsets> {
        self.offsets_seen_by(&self.consumer, partitions, place)
    }

    fn offsets_seen_by(
        &self,
        consumer: &BaseConsumer<Context>,
        partitions: &[TopicPartition],
        place: Logical,
    ) -> Result<Offsets> {
        if partitions.is_empty() {
            return Ok(Offsets::default());
        }
        let found = consumer
            .offsets_for_times(partition_list(partitions.iter().map(|at| (at.clone(), place))), TIMEOUT)
            .map_err(|error| self.failure(&error))?;
        // A partition that failed must not pass for one that has nothing after that time.
        found.elements().iter().try_for_each(|element| element.error()).map_err(|error| self.failure(&error))?;
        Ok(offsets_of(&found))
    }

    pub fn resolve_start(&self, partitions: &[TopicPartition], start: Start) -> Result<Offsets> {
        let committed = || {
            self.consumer
                .committed_offsets(partition_list(partitions.iter().map(|at| (at.clone(), Logical::Invalid))), TIMEOUT)
                .map_err(|error| self.failure(&error))
        };
        match start {
            Start::Earliest => Ok(Offsets::default()),
            Start::Connect => Err(Error::stop("internal error: a takeover was asked for without its table")),
            Start::Group => committed().map(|list| offsets_of(&list)),
            Start::TimeMs(ms) => {
                let (ends, found) = (
                    self.offsets_at(partitions, Logical::End)?,
                    self.offsets_at(partitions, Logical::Offset(ms.max(0)))?,
                );
                Ok(ends.iter().map(|(at, end)| (at.clone(), found.get(&at).unwrap_or(end))).collect())
            }
            Start::Latest => match committed()? {
                pinned if pinned.elements().iter().any(|element| element.metadata() == PINNED_START) => {
                    Ok(offsets_of(&pinned))
                }
                _ => self.offsets_at(partitions, Logical::End),
            },
        }
    }

    /// `pins_start` is for a topic that has no table yet. A failure costs only the accuracy of lag tools.
    pub fn commit(&self, offsets: &Offsets, pins_start: bool) -> bool {
        let list = partition_list(offsets.iter().map(|(at, offset)| (at, Logical::Offset(offset))));
        if pins_start {
            for element in list.elements().iter_mut() {
                element.set_metadata(PINNED_START);
            }
        }
        self.consumer
            .commit(&list, CommitMode::Sync)
            .inspect_err(|error| tracing::debug!("the group's offsets were not committed: {error}"))
            .is_ok()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.closing.store(true, Relaxed);
        let _ = self.poller.take().map(JoinHandle::join);
    }
}

/// A client that reads a group's offsets, and neither joins it nor commits for it.
pub fn observer(cluster: &Cluster, group: &str, isolation: &str) -> Result<Arc<BaseConsumer<Context>>> {
    observer_with(cluster, group, isolation, &[("fetch.wait.max.ms", "100"), ("queued.max.messages.kbytes", "2048")])
}

pub fn observer_with(
    cluster: &Cluster,
    group: &str,
    isolation: &str,
    defaults: &[(&str, &str)],
) -> Result<Arc<BaseConsumer<Context>>> {
    let forced = [
        ("group.id", group),
        ("group.instance.id", ""),
        ("group.protocol", "classic"),
        ("group.remote.assignor", ""),
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("isolation.level", isolation),
    ];
    cluster.client.create(defaults, &forced)
}
