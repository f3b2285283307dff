//! How far each table is behind its source, from the times of records in Kafka and from Debezium's heartbeats.
//!
//! A table is *complete* up to the source time of the oldest record that it lacks. If it lacks none, it is complete as
//! far as its connector is known to have come. Its staleness is the time since then.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::source_times::SourceTimes;
use super::status::Digest;
use crate::change::{Offsets, TopicPartition};
use crate::clock;
use crate::config::Config;
use crate::error::Result;
use crate::source::{Answers, Cluster, Lookup, RecordTime, RecordTimes, TimeReader, Topics};

pub const HEARTBEAT_PREFIX: &str = "__debezium-heartbeat.";
/// A partition may end with a tombstone and transaction markers, so this many offsets are searched for its last change.
const LAST_OFFSETS: i64 = 4;
/// A heartbeat has the connector's clock, however far behind the connector is. A change's delay shows that, and is
/// taken to hold for this long.
const DELAY_HOLDS_MS: i64 = 30_000;
/// Asking for heartbeats that Kafka refuses holds a round up, so it is tried only this often.
const RETRY_REFUSED: Duration = Duration::from_secs(60);

/// How far a table has come in one of its topics.
struct Progress {
    table: String,
    topic: Arc<str>,
    offsets: Offsets,
}

#[derive(Default)]
pub struct Staleness {
    reading: Option<Reading>,
    source_times: SourceTimes,
    /// By table. It stays true when Kafka is away, so the staleness then grows.
    complete_ms: BTreeMap<String, i64>,
}

impl Staleness {
    pub fn seconds(&self, table: &str) -> Option<u64> {
        self.complete_ms.get(table).map(|ms| clock::now_ms().saturating_sub(*ms).max(0).unsigned_abs() / 1000)
    }

    /// Keeps only the measurements, for other settings.
    pub fn without_reader(self) -> Self {
        Self { complete_ms: self.complete_ms, ..Self::default() }
    }

    /// `patience` is for the schema registry. After an error, some tables may be measured all the same.
    pub async fn measure(
        &mut self,
        config: &Config,
        cluster: Arc<Cluster>,
        digests: Vec<&Digest>,
        patience: Duration,
    ) -> Result<()> {
        let mut all = Vec::new();
        for digest in digests {
            let is_fed = config.wants_any(&digest.topics);
            for topic in digest.topics.iter().filter(|topic| !is_fed || config.wants(topic)) {
                let offsets = digest.stored.offsets.iter().filter(|(at, _)| at.topic == *topic).collect();
                all.push(Progress { table: digest.stored.name.clone(), topic: topic.clone(), offsets });
            }
        }
        let names: BTreeSet<String> = all.iter().map(|own| own.table.clone()).collect();
        self.complete_ms.retain(|table, _| names.contains(table));
        if all.is_empty() {
            return Ok(());
        }
        // A reader that has failed is not used again.
        let mut reading = match self.reading.take() {
            Some(reading) => reading,
            None => {
                Reading { reader: TimeReader::new(cluster)?, answers: Answers::default(), refused: BTreeMap::new() }
            }
        };
        let ask = move || reading.read(&all).map(|topics| (reading, all, topics));
        let (mut reading, all, topics) = tokio::task::spawn_blocking(ask).await??;
        let decoded = self.source_times.decode(config, &mut reading.answers, patience).await;
        self.complete_ms.extend(tables_ms(&topics, &all, &reading.answers.times));
        self.reading = Some(reading);
        decoded
    }
}

/// Reads the records that tell how far the tables are.
struct Reading {
    reader: TimeReader,
    /// They are kept for the next round, so that a quiet partition is read once.
    answers: Answers,
    /// The heartbeat topics that Kafka's ACLs show but do not allow to be read, and when that was last found.
    refused: BTreeMap<Arc<str>, Instant>,
}

impl Reading {
    /// Returns the tables' topics, and the heartbeat topics that can be read. It blocks.
    fn read(&mut self, all: &[Progress]) -> Result<Topics> {
        let names: BTreeSet<Arc<str>> = all.iter().map(|own| own.topic.clone()).collect();
        let mut beating: BTreeSet<String> = names.iter().flat_map(|topic| heartbeat_names(topic)).collect();
        beating.retain(|name| self.refused.get(name.as_str()).is_none_or(|at| at.elapsed() >= RETRY_REFUSED));
        // The tables' ends are taken after the heartbeats', so no heartbeat vouches for a record that came after it.
        let mut topics = self.reader.topics(|name| names.contains(name) || beating.contains(name), &names)?;

        let mut lookups: BTreeSet<Lookup> = all.iter().filter_map(|own| unread(&topics, own)).flatten().collect();
        self.reader.read(&lookups, &mut self.answers)?;
        for own in all {
            let waiting = unread(&topics, own).and_then(|first| answers(&first, &self.answers.times));
            if waiting.is_some_and(|waiting| waiting.is_empty()) {
                lookups.extend(newest(&topics, &own.topic));
                lookups.extend(heartbeat_topic(&topics, &own.topic).iter().flat_map(|name| newest(&topics, name)));
            }
        }
        self.answers.times.retain(|lookup, _| lookups.contains(lookup));
        self.reader.read(&lookups, &mut self.answers)?;
        // A heartbeat's time is the connector's clock, which Kafka's timestamp has too.
        self.answers.encoded.retain(|lookup, _| names.contains(&lookup.at.topic));

        for lookup in lookups.iter().filter(|lookup| !names.contains(&lookup.at.topic)) {
            if self.answers.was_refused && !self.answers.times.contains_key(lookup) {
                let name = &lookup.at.topic;
                topics.remove(name);
                if self.refused.insert(name.clone(), Instant::now()).is_none() {
                    tracing::warn!(
                        "these credentials may not read topic {name}, so quiet tables grow stale; allow Read on it"
                    );
                }
            }
        }
        Ok(topics)
    }
}

/// Up to when each table is complete. Leaves out those of which too little is known.
fn tables_ms(topics: &Topics, all: &[Progress], times: &RecordTimes) -> BTreeMap<String, i64> {
    let mut changes: BTreeMap<String, Vec<RecordTime>> = BTreeMap::new();
    for (lookup, time) in times {
        if let Some(name) = heartbeat_topic(topics, &lookup.at.topic) {
            changes.entry(name).or_default().extend(*time);
        }
    }
    let of_connector = |topic: &str| -> Option<Option<i64>> {
        let Some(name) = heartbeat_topic(topics, topic) else { return Some(None) };
        let heartbeat = last_of(topics, &name, times)?;
        let changes = changes.get(&name).map(Vec::as_slice).unwrap_or_default();
        Some(heartbeat.map(|time| connector_ms(time.source_ms, changes)))
    };
    let of_topic = |own: &Progress| -> Option<i64> {
        let waiting = answers(&unread(topics, own)?, times)?;
        if let Some(oldest_ms) = waiting.iter().map(|time| time.source_ms).min() {
            return Some(oldest_ms);
        }
        last_of(topics, &own.topic, times)?.map(|change| change.source_ms).max(of_connector(&own.topic)?)
    };
    let mut tables: BTreeMap<String, Option<i64>> = BTreeMap::new();
    // A topic that another has replaced may be gone for good.
    for own in all.iter().filter(|own| topics.contains_key(&own.topic)) {
        let topic_ms = of_topic(own);
        // None is the least, so one unknown topic makes its table unknown.
        let table_ms = tables.entry(own.table.clone()).or_insert(topic_ms);
        *table_ms = topic_ms.min(*table_ms);
    }
    tables.into_iter().filter_map(|(table, ms)| Some((table, ms?))).collect()
}

/// The source time that a connector is known to have reached. It reads one log for all its tables, so the delay of a
/// change in any of them holds for the quiet ones too.
fn connector_ms(heartbeat_ms: i64, changes: &[RecordTime]) -> i64 {
    let recent = changes.iter().filter(|change| heartbeat_ms.saturating_sub(change.sent_ms) < DELAY_HOLDS_MS);
    let delay_ms = recent.map(|change| change.sent_ms.saturating_sub(change.source_ms)).fold(0, i64::max);
    heartbeat_ms.saturating_sub(delay_ms)
}

/// A topic's last record, if it has one. The outer None means that Kafka has not answered.
fn last_of(topics: &Topics, name: &str, times: &RecordTimes) -> Option<Option<RecordTime>> {
    Some(answers(&newest(topics, name), times)?.into_iter().max_by_key(|time| time.sent_ms))
}

/// None unless all are answered.
fn answers(lookups: &[Lookup], times: &RecordTimes) -> Option<Vec<RecordTime>> {
    let found: Option<Vec<Option<RecordTime>>> = lookups.iter().map(|lookup| times.get(lookup).copied()).collect();
    Some(found?.into_iter().flatten().collect())
}

/// For the first record that the table lacks in each partition. None if Kafka no longer has the table's offset.
fn unread(topics: &Topics, own: &Progress) -> Option<Vec<Lookup>> {
    let mut lookups = Vec::new();
    for (&partition, held) in &topics.get(&own.topic)?.partitions {
        let at = TopicPartition { topic: own.topic.clone(), partition };
        let from = own.offsets.get(&at).unwrap_or(held.start);
        if held.contains(&from) {
            lookups.push(Lookup { at, from, to: held.end, is_for_last: false });
        } else if from != held.end {
            return None;
        }
    }
    Some(lookups)
}

/// For the last record of each partition.
fn newest(topics: &Topics, name: &str) -> Vec<Lookup> {
    let partitions = topics.get(name).into_iter().flat_map(|topic| &topic.partitions);
    partitions
        .filter(|(_, held)| !held.is_empty())
        .map(|(&partition, held)| Lookup {
            at: TopicPartition::new(name, partition),
            from: held.start.max(held.end - LAST_OFFSETS),
            to: held.end,
            is_for_last: true,
        })
        .collect()
}

/// Where the connector that writes `topic` may send its heartbeats. Its `topic.prefix` may hold dots, and the longest
/// comes first.
fn heartbeat_names(topic: &str) -> Vec<String> {
    topic.rmatch_indices('.').map(|(end, _)| format!("{HEARTBEAT_PREFIX}{}", &topic[..end])).collect()
}

fn heartbeat_topic(topics: &Topics, topic: &str) -> Option<String> {
    heartbeat_names(topic).into_iter().find(|name| topics.contains_key(name.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Topic;

    fn topics(names: &[&str]) -> Topics {
        names.iter().map(|name| (Arc::from(*name), Topic { id: None, partitions: [(0, 10..20)].into() })).collect()
    }

    #[test]
    fn heartbeats_vouch_for_a_quiet_topic_but_not_for_a_connector_that_is_behind() {
        let change = |source_ms, sent_ms| RecordTime { source_ms, sent_ms };
        assert_eq!(connector_ms(900_000, &[]), 900_000);
        assert_eq!(connector_ms(900_000, &[change(1000, 2000)]), 900_000);
        assert_eq!(connector_ms(900_000, &[change(1000, 899_000), change(899_500, 899_500)]), 2000);
        assert_eq!(connector_ms(900_000, &[change(899_500, 899_000)]), 900_000);
    }

    #[test]
    fn a_topic_has_the_heartbeats_of_its_longest_prefix() {
        let topics = topics(&["__debezium-heartbeat.shop", "__debezium-heartbeat.shop.eu"]);
        let of = |topic: &str| heartbeat_topic(&topics, topic);
        assert_eq!(of("shop.public.orders").as_deref(), Some("__debezium-heartbeat.shop"));
        assert_eq!(of("shop.eu.public.orders").as_deref(), Some("__debezium-heartbeat.shop.eu"));
        assert_eq!(of("shopping.public.orders"), None);
    }

    #[test]
    fn an_offset_that_kafka_lacks_leaves_the_staleness_unknown() {
        let count = |offset: i64| {
            let offsets = [(TopicPartition::new("t", 0), offset)].into_iter().collect();
            let own = Progress { table: "t".into(), topic: "t".into(), offsets };
            unread(&topics(&["t"]), &own).map(|lookups| lookups.len())
        };
        assert_eq!([9, 10, 20, 21].map(count), [None, Some(1), Some(0), None]);
    }
}
