//! How far each table is behind its source, from the times of records in Kafka and from Debezium's heartbeats.
//!
//! A table is *complete* up to the source time of the oldest record that it lacks. If it lacks none, it is complete as
//! far as its connector is known to have come. Its staleness is the time since then.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::status::Digest;
use crate::change::{Offsets, TopicPartition};
use crate::clock;
use crate::error::Result;
use crate::source::{Cluster, Lookup, RecordTime, RecordTimes, TimeReader, Topics};

const HEARTBEAT_PREFIX: &str = "__debezium-heartbeat.";
/// A partition may end with a tombstone and transaction markers, so this many offsets are searched for its last change.
const LAST_OFFSETS: i64 = 4;
/// A heartbeat has the connector's clock, however far behind the connector is. A change's delay shows that, and is
/// taken to hold for this long.
const DELAY_HOLDS_MS: i64 = 30_000;

/// How far a table has come in one of its topics.
struct Progress {
    table: String,
    topic: Arc<str>,
    offsets: Offsets,
}

#[derive(Default)]
pub struct Staleness {
    reader: Option<Arc<TimeReader>>,
    /// The last round's answers, so that a quiet partition is read once.
    times: RecordTimes,
    /// By table. It stays true when Kafka is away, so the staleness then grows.
    complete_ms: BTreeMap<String, i64>,
}

impl Staleness {
    pub fn seconds(&self, table: &str) -> Option<u64> {
        self.complete_ms.get(table).map(|ms| clock::now_ms().saturating_sub(*ms).max(0).unsigned_abs() / 1000)
    }

    pub async fn measure(&mut self, cluster: Arc<Cluster>, digests: Vec<&Digest>) -> Result<()> {
        let mut all = Vec::new();
        for digest in digests {
            for topic in &digest.topics {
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
        let reader = match self.reader.take() {
            Some(reader) => reader,
            None => Arc::new(TimeReader::new(cluster)?),
        };
        let mut times = std::mem::take(&mut self.times);
        let ask = move || measure_all(&reader, &all, &mut times).map(|complete_ms| (reader, times, complete_ms));
        let (reader, times, complete_ms) = tokio::task::spawn_blocking(ask).await??;
        (self.reader, self.times) = (Some(reader), times);
        self.complete_ms.extend(complete_ms);
        Ok(())
    }
}

/// Leaves out the tables of which too little is known.
fn measure_all(reader: &TimeReader, all: &[Progress], times: &mut RecordTimes) -> Result<BTreeMap<String, i64>> {
    let names: BTreeSet<Arc<str>> = all.iter().map(|own| own.topic.clone()).collect();
    // The tables' ends are taken after the heartbeats', so no heartbeat vouches for a record that came after it.
    let topics = reader.topics(|name| names.contains(name) || name.starts_with(HEARTBEAT_PREFIX), &names)?;
    // A topic that another has replaced may be gone for good.
    let present: Vec<&Progress> = all.iter().filter(|own| topics.contains_key(&own.topic)).collect();

    let mut lookups: BTreeSet<Lookup> = present.iter().filter_map(|own| unread(&topics, own)).flatten().collect();
    reader.read(&lookups, times)?;
    for own in &present {
        if unread(&topics, own).and_then(|first| answers(&first, times)).is_some_and(|waiting| waiting.is_empty()) {
            lookups.extend(newest(&topics, &own.topic));
            lookups.extend(heartbeats(&topics, &own.topic));
        }
    }
    times.retain(|lookup, _| lookups.contains(lookup));
    reader.read(&lookups, times)?;

    let mut tables: BTreeMap<String, Option<i64>> = BTreeMap::new();
    for own in present {
        let of_topic = complete_ms(&topics, own, times);
        // None is the least, so one unknown topic makes its table unknown.
        let of_table = tables.entry(own.table.clone()).or_insert(of_topic);
        *of_table = of_topic.min(*of_table);
    }
    Ok(tables.into_iter().filter_map(|(table, ms)| Some((table, ms?))).collect())
}

fn complete_ms(topics: &Topics, own: &Progress, times: &RecordTimes) -> Option<i64> {
    let waiting = answers(&unread(topics, own)?, times)?;
    if let Some(oldest_ms) = waiting.iter().map(|time| time.source_ms).min() {
        return Some(oldest_ms);
    }
    let last = |lookups: Vec<Lookup>| Some(answers(&lookups, times)?.into_iter().max_by_key(|time| time.sent_ms));
    let (change, heartbeat) = (last(newest(topics, &own.topic))?, last(heartbeats(topics, &own.topic))?);
    connector_ms(change, heartbeat.map(|time| time.source_ms))
}

/// The source time that a connector is known to have reached, by a topic's last change and the last heartbeat.
fn connector_ms(change: Option<RecordTime>, heartbeat_ms: Option<i64>) -> Option<i64> {
    let (Some(change), Some(heartbeat_ms)) = (change, heartbeat_ms) else {
        return change.map(|time| time.source_ms).or(heartbeat_ms);
    };
    let is_recent = heartbeat_ms.saturating_sub(change.sent_ms) < DELAY_HOLDS_MS;
    let delay_ms = if is_recent { change.sent_ms.saturating_sub(change.source_ms).max(0) } else { 0 };
    Some(change.source_ms.max(heartbeat_ms.saturating_sub(delay_ms)))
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

/// For the last heartbeats of the connector that writes `topic`. A connector's `topic.prefix` may hold dots, so the
/// longest one counts.
fn heartbeats(topics: &Topics, topic: &str) -> Vec<Lookup> {
    let mut names = topic.rmatch_indices('.').map(|(end, _)| format!("{HEARTBEAT_PREFIX}{}", &topic[..end]));
    names.find(|name| topics.contains_key(name.as_str())).map(|name| newest(topics, &name)).unwrap_or_default()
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
        let change = |source_ms, sent_ms| Some(RecordTime { source_ms, sent_ms });
        assert_eq!(connector_ms(None, None), None);
        assert_eq!(connector_ms(None, Some(900_000)), Some(900_000));
        assert_eq!(connector_ms(change(1000, 2000), None), Some(1000));
        assert_eq!(connector_ms(change(1000, 2000), Some(900_000)), Some(900_000));
        assert_eq!(connector_ms(change(1000, 899_000), Some(900_000)), Some(2000));
        assert_eq!(connector_ms(change(950_000, 950_100), Some(900_000)), Some(950_000));
    }

    #[test]
    fn a_topic_has_the_heartbeats_of_its_longest_prefix() {
        let topics = topics(&["__debezium-heartbeat.shop", "__debezium-heartbeat.shop.eu"]);
        let of = |topic: &str| heartbeats(&topics, topic).pop().map(|lookup| lookup.at.topic.to_string());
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
