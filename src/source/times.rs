//! Reads the times of single records, outside the pipeline. Its calls block.
//!
//! It sees uncommitted records too, since those that an open transaction holds back are also missing from a table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Message, Offset as Logical};
use serde_json::Value;

use super::cluster::{Cluster, observer_with, offsets_of, partition_list};
use super::consumer::push_message;
use super::kafka_client::Context;
use super::view::Topics;
use crate::change::{Offset, Records, TopicPartition};
use crate::error::{Error, Result};

const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordTime {
    /// When the source made the change, if the record is JSON and says so. Otherwise it is `sent_ms`.
    pub source_ms: i64,
    /// Kafka's timestamp.
    pub sent_ms: i64,
}

impl RecordTime {
    /// A record without any time counts as very old.
    pub fn new(source_ms: Option<i64>, sent_ms: Option<i64>) -> Self {
        // MySQL's snapshots have had a source time of zero.
        let (source_ms, sent_ms) = (source_ms.filter(|ms| *ms > 0), sent_ms.filter(|ms| *ms > 0));
        let sent_ms = sent_ms.or(source_ms).unwrap_or(0);
        // No change is made after it is sent. A source whose clock is ahead would hide that its connector has stopped.
        Self { source_ms: source_ms.unwrap_or(sent_ms).min(sent_ms), sent_ms }
    }
}

/// Asks for one record among a partition's offsets from `from` up to `to`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lookup {
    pub at: TopicPartition,
    pub from: Offset,
    pub to: Offset,
    /// The last record that is no tombstone, rather than the first record.
    pub is_for_last: bool,
}

/// None where the offsets hold no such record. A lookup that Kafka has not answered is left out.
pub type RecordTimes = BTreeMap<Lookup, Option<RecordTime>>;

#[derive(Default)]
pub struct Answers {
    pub times: RecordTimes,
    /// The records that are not JSON. Their source times take a decoder.
    pub encoded: BTreeMap<Lookup, Records>,
    /// Whether Kafka's ACLs have ever refused a read. The client does not say of which topic, and says it only once.
    pub was_refused: bool,
}

pub struct TimeReader {
    cluster: Arc<Cluster>,
    consumer: Arc<BaseConsumer<Context>>,
}

impl TimeReader {
    pub fn new(cluster: Arc<Cluster>) -> Result<Self> {
        let defaults = [
            ("fetch.wait.max.ms", "10"),
            ("fetch.queue.backoff.ms", "5"),
            ("queued.max.messages.kbytes", "2048"),
            ("max.partition.fetch.bytes", "65536"),
        ];
        let consumer = observer_with(&cluster, &cluster.group, "read_uncommitted", &defaults)?;
        Ok(Self { cluster, consumer })
    }

    /// The topics that `is_wanted` picks. The ranges of `whole` include uncommitted records, and are taken last.
    pub fn topics(&self, is_wanted: impl Fn(&str) -> bool, whole: &BTreeSet<Arc<str>>) -> Result<Topics> {
        let mut topics = self.cluster.topics_with_ids(is_wanted, |_| BTreeMap::new())?;
        let mut partitions = Vec::new();
        for (name, topic) in topics.iter().filter(|(name, _)| whole.contains(*name)) {
            partitions.extend(topic.partitions.keys().map(|&partition| TopicPartition::new(name, partition)));
        }
        let ends = self.cluster.ends_seen_by(&self.consumer, &partitions)?;
        for at in partitions {
            let end = ends.get(&at).ok_or_else(|| Error::outage(format!("Kafka has no leader for {at}")))?;
            if let Some(held) = topics.get_mut(&at.topic).and_then(|topic| topic.partitions.get_mut(&at.partition)) {
                held.end = end;
            }
        }
        Ok(topics)
    }

    /// Adds the answers that are missing, as far as they come within a few seconds.
    pub fn read(&self, lookups: &BTreeSet<Lookup>, answers: &mut Answers) -> Result<()> {
        let deadline = Instant::now() + READ_TIMEOUT;
        while Instant::now() < deadline {
            // A consumer is at one place in a partition, so further lookups there take another pass.
            let unanswered = lookups.iter().filter(|lookup| !answers.times.contains_key(*lookup));
            let pass: BTreeMap<TopicPartition, (Lookup, Option<RecordTime>)> =
                unanswered.map(|lookup| (lookup.at.clone(), (lookup.clone(), None))).collect();
            if pass.is_empty() {
                break;
            }
            let starts = pass.values().map(|(lookup, _)| (lookup.at.clone(), Logical::Offset(lookup.from)));
            self.consumer.incremental_assign(&partition_list(starts)).map_err(Error::outage)?;
            self.read_pass(pass, deadline, answers);
        }
        Ok(())
    }

    fn read_pass(
        &self,
        mut open: BTreeMap<TopicPartition, (Lookup, Option<RecordTime>)>,
        deadline: Instant,
        answers: &mut Answers,
    ) {
        let positions = || self.consumer.position().map(|list| offsets_of(&list)).unwrap_or_default();
        // Until a partition has moved, its position may be that of an earlier pass.
        let mut outdated = positions();
        while !open.is_empty() && Instant::now() < deadline {
            let mut ended = Vec::new();
            match self.consumer.poll(Duration::from_millis(50)) {
                Some(Ok(message)) => {
                    let at = TopicPartition::new(message.topic(), message.partition());
                    let Some((lookup, found)) = open.get_mut(&at) else { continue };
                    outdated.set(&at, lookup.from);
                    if message.offset() < lookup.to && (!lookup.is_for_last || message.payload().is_some()) {
                        let json = serde_json::from_slice::<Value>(message.payload().unwrap_or(b"null"));
                        answers.encoded.remove(&*lookup);
                        if json.is_err() {
                            push_message(&message, answers.encoded.entry(lookup.clone()).or_default());
                        }
                        *found = Some(time_of(&json.unwrap_or_default(), message.timestamp().to_millis()));
                    }
                    if !lookup.is_for_last || message.offset() + 1 >= lookup.to {
                        ended.push(at);
                    }
                }
                Some(Err(error)) => {
                    answers.was_refused |=
                        error.rdkafka_error_code() == Some(RDKafkaErrorCode::TopicAuthorizationFailed);
                }
                // Transaction markers move the position, and are never delivered.
                None => {
                    let reached = positions();
                    let passed = open.iter().filter(|(at, (lookup, _))| {
                        reached.get(at) >= Some(lookup.to) && reached.get(at) != outdated.get(at)
                    });
                    ended.extend(passed.map(|(at, _)| at.clone()));
                }
            }
            answers.times.extend(ended.iter().filter_map(|at| open.remove(at)));
            self.unassign(ended);
        }
        self.unassign(open.into_keys().collect());
    }

    fn unassign(&self, partitions: Vec<TopicPartition>) {
        if !partitions.is_empty() {
            let list = partition_list(partitions.into_iter().map(|at| (at, Logical::Invalid)));
            // If this fails, so does the next assignment, which reports it.
            let _ = self.consumer.incremental_unassign(&list);
        }
    }
}

fn time_of(json: &Value, timestamp_ms: Option<i64>) -> RecordTime {
    let has_schema = json.get("schema").is_some() || json.get("schemaId").is_some();
    let body = if has_schema { json.get("payload").unwrap_or(json) } else { json };
    let is_heartbeat = body.as_object().is_some_and(|fields| fields.len() == 1);
    let said = match body.get("op") {
        Some(_) if body["source"].is_object() => &body["source"]["ts_ms"],
        _ if is_heartbeat => &body["ts_ms"],
        _ => &body["__source_ts_ms"],
    };
    RecordTime::new(said.as_i64(), timestamp_ms)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_the_sources_time_or_else_kafkas() {
        for (value, expected) in [
            (r#"{"schema": {}, "payload": {"op": "c", "source": {"ts_ms": 5}, "ts_ms": 7}}"#, 5),
            (r#"{"op": "r", "source": {"ts_ms": 0}}"#, 9),
            (r#"{"id": 1, "__source_ts_ms": 6}"#, 6),
            (r#"{"op": "c", "source": {"ts_ms": 10}}"#, 9),
            (r#"{"ts_ms": 8}"#, 8),
            (r#"{"id": 1, "ts_ms": 8}"#, 9),
            ("[1]", 9),
            (r#"{"schemaId": 1, "payload": {"op": "c", "source": {"ts_ms": 5}}}"#, 5),
            ("null", 9),
        ] {
            assert_eq!(time_of(&serde_json::from_str(value).unwrap(), Some(9)).source_ms, expected, "{value}");
        }
    }
}
