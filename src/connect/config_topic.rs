//! The compacted topic in which `frazil serve` keeps its connectors. Its calls block.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Message, Offset as Logical};

use crate::change::{Offset, TopicPartition};
use crate::config::{Config, Shares};
use crate::error::{Error, Result};
use crate::source::{Context, KafkaClient, next_event, partition_list, plain_consumer};

const TIMEOUT: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// A key and its value; without a value it removes the key.
pub type ConfigRecord = (String, Option<String>);

pub struct ConfigTopic {
    name: String,
    client: KafkaClient,
    consumer: Arc<BaseConsumer<Context>>,
    producer: Arc<BaseProducer<Context>>,
    assumes_compacted: bool,
    is_checked: bool,
    next: Offset,
}

impl ConfigTopic {
    /// Kafka is not asked yet.
    pub fn new(config: &Config) -> Result<Self> {
        let (client, api) = (KafkaClient::new(&config.kafka)?, &config.api);
        Ok(Self {
            name: api.config_topic.clone(),
            assumes_compacted: api.assume_compacted,
            consumer: plain_consumer(&client, &config.group(), Shares::of(0), true)?,
            producer: client.create(&[], &[("enable.idempotence", "true"), ("message.timeout.ms", "15000")])?,
            client,
            is_checked: false,
            next: 0,
        })
    }

    /// Reads on with new clients, as after a rotated secret.
    pub fn reconnect(&mut self, config: &Config) -> Result<()> {
        *self = Self { is_checked: self.is_checked, next: self.next, ..Self::new(config)? };
        Ok(())
    }

    fn place(&self) -> String {
        format!("the connectors' topic {} at {}", self.name, self.client.brokers)
    }

    fn failure(&self, error: &KafkaError) -> Error {
        self.consumer.context().explain(&self.place(), error)
    }

    pub fn cluster_id(&self) -> Option<String> {
        self.consumer.client().fetch_cluster_id(TIMEOUT)
    }

    /// Creates the topic, or makes sure that the one that exists keeps its records, and keeps them in one order.
    fn check(&self) -> Result<()> {
        let metadata = self.consumer.fetch_metadata(None, TIMEOUT).map_err(|error| self.failure(&error))?;
        let admin: Arc<AdminClient<Context>> = self.client.create(&[], &[])?;
        let options = AdminOptions::new().request_timeout(Some(2 * TIMEOUT));
        let Some(topic) = metadata.topics().iter().find(|topic| topic.name() == self.name) else {
            return self.create(&admin, &options);
        };
        let unfit =
            |flaw: &str| Error::bad_setting(format!("{} {flaw}; name another in `api.config_topic`", self.place()));
        if topic.partitions().len() > 1 {
            return Err(unfit("has more than one partition"));
        }
        let resource = ResourceSpecifier::Topic(&self.name);
        let described = block_on(admin.describe_configs([&resource], &options)).unwrap_or_default();
        let policy = described.iter().flatten().find_map(|config| config.get("cleanup.policy")?.value.clone());
        match policy.as_deref() {
            Some("compact") => {}
            Some(_) => return Err(unfit("needs cleanup.policy=compact, or connectors would expire")),
            None if self.assumes_compacted => {}
            None => {
                return Err(Error::outage(format!(
                    "{} cannot be described, and unless it is compacted connectors would expire; allow DescribeConfigs on \
                     it, or make sure of it and set api.assume_compacted = true",
                    self.place()
                )));
            }
        }
        Ok(())
    }

    fn create(&self, admin: &AdminClient<Context>, options: &AdminOptions) -> Result<()> {
        // -1 stands for the broker's default.
        let topic = NewTopic::new(&self.name, 1, TopicReplication::Fixed(-1)).set("cleanup.policy", "compact");
        let refusal = match block_on(admin.create_topics([&topic], options)) {
            Ok(results) => results.into_iter().find_map(Result::err).map(|(_, code)| KafkaError::AdminOp(code)),
            Err(error) => Some(error),
        };
        match refusal {
            None | Some(KafkaError::AdminOp(RDKafkaErrorCode::TopicAlreadyExists)) => Ok(()),
            Some(error) => Err(Error::outage(format!(
                "{} cannot be created: {error}; create it with one partition and cleanup.policy=compact",
                self.place()
            ))),
        }
    }

    /// All that was written, by anyone, since the last call that succeeded.
    pub fn read_on(&mut self) -> Result<Vec<(Offset, ConfigRecord)>> {
        // Polling is what hands over errors.
        while self.consumer.poll(Duration::from_millis(1)).is_some() {}
        self.producer.poll(Duration::ZERO);
        if !self.is_checked {
            self.check()?;
            self.is_checked = true;
        }
        let (start, end) =
            self.consumer.fetch_watermarks(&self.name, 0, TIMEOUT).map_err(|error| self.failure(&error))?;
        if end < self.next {
            return Err(Error::stop(format!("{} has lost records; restart this worker", self.place())));
        }
        let from = start.max(self.next);
        if from >= end {
            return Ok(Vec::new());
        }
        let partition = partition_list([(TopicPartition::new(&self.name, 0), Logical::Offset(from))]);
        self.consumer.assign(&partition).map_err(|error| self.failure(&error))?;
        let notes = self.read_until(end);
        let _ = self.consumer.unassign();
        notes.inspect(|_| self.next = end)
    }

    fn read_until(&self, end: Offset) -> Result<Vec<(Offset, ConfigRecord)>> {
        let (mut notes, deadline) = (Vec::new(), Instant::now() + READ_TIMEOUT);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        while Instant::now() < deadline {
            match next_event(&self.consumer, Duration::from_millis(100)) {
                Some(Ok(message)) => {
                    let note = (text(message.key().unwrap_or_default()), message.payload().map(text));
                    notes.push((message.offset(), note));
                    if message.offset() + 1 >= end {
                        return Ok(notes);
                    }
                }
                // Compaction may have taken the last records.
                Some(Err(KafkaError::PartitionEOF(_))) => return Ok(notes),
                Some(Err(error)) => return Err(self.failure(&error)),
                None => {}
            }
        }
        Err(Error::outage(format!("{} was not read to its end in time", self.place())))
    }

    /// Returns once Kafka has stored the records, in their order.
    pub fn write(&self, notes: &[ConfigRecord]) -> Result<()> {
        let failure = |error: KafkaError| self.producer.context().explain(&self.place(), &error);
        for (key, value) in notes {
            let record = BaseRecord::<str, str> {
                key: Some(key.as_str()),
                payload: value.as_deref(),
                partition: Some(0),
                ..BaseRecord::to(&self.name)
            };
            self.producer.send(record).map_err(|(error, _)| failure(error))?;
        }
        self.producer.flush(4 * TIMEOUT).map_err(failure)?;
        self.producer.context().undelivered().map_or(Ok(()), |error| Err(failure(error)))
    }
}
