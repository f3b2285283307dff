//! One Kafka client, and the partitions that it fetches for the tables.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset as Logical};

use super::cluster::{offsets_of, partition_list};
use super::consumer::{failure_of_partition, logical, next_event};
use super::inbox::{CHUNK_BYTES, Outbox};
use super::kafka_client::{Context, classify};
use super::readings::{Reading, Readings};
use super::view::View;
use crate::change::{Offset, TopicPartition};
use crate::error::{Error, Result};

/// How long a table with a full inbox may hold up the others. Pausing its partitions discards what is prefetched, so it
/// is not done at once.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
const PROBE_AFTER: Duration = Duration::from_secs(2);

struct Partition {
    at: TopicPartition,
    readings: Readings,
    assigned: bool,
    /// Whether a record has come since it was assigned. Until then librdkafka's position may be an earlier
    /// assignment's.
    started: bool,
    quiet_since: Instant,
    /// An error came after its last record, and librdkafka may have stopped fetching it.
    is_suspect: bool,
    /// The size of its recent records.
    record_bytes: usize,
}

/// A partition that Kafka has more of, and that has brought nothing for a while.
pub struct Stalled {
    pub at: TopicPartition,
    pub from: Option<Offset>,
    pub end: Offset,
}

pub struct Assignment {
    consumer: Arc<BaseConsumer<Context>>,
    partitions: BTreeMap<Arc<str>, BTreeMap<i32, Partition>>,
    full_since: Option<Instant>,
}

impl Assignment {
    pub fn new(consumer: Arc<BaseConsumer<Context>>) -> Self {
        Self { consumer, partitions: BTreeMap::new(), full_since: None }
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Partition> {
        self.partitions.values_mut().flat_map(BTreeMap::values_mut)
    }

    pub fn partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        self.partitions.values().flat_map(BTreeMap::values).map(|partition| &partition.at)
    }

    /// The partition's readings, and the size of its records.
    pub fn readings(&self, at: &TopicPartition) -> Option<(&Readings, usize)> {
        self.partitions.get(&at.topic)?.get(&at.partition).map(|own| (&own.readings, own.record_bytes))
    }

    /// Changes a partition's readings, and has the client seek if they then begin elsewhere.
    fn change(&mut self, at: &TopicPartition, must_seek: bool, change: impl FnOnce(&mut Readings)) {
        let partitions = self.partitions.entry(at.topic.clone()).or_default();
        let partition = partitions.entry(at.partition).or_insert_with(|| Partition {
            at: at.clone(),
            readings: Readings::default(),
            assigned: false,
            started: false,
            quiet_since: Instant::now(),
            is_suspect: false,
            record_bytes: 1024,
        });
        let before = partition.readings.next();
        change(&mut partition.readings);
        let has_moved = must_seek || partition.readings.is_empty() || partition.readings.next() != before;
        if has_moved && std::mem::take(&mut partition.assigned) {
            let _ = self.consumer.incremental_unassign(&partition_list([(at.clone(), Logical::Invalid)]));
        }
        if partition.readings.is_empty() {
            partitions.remove(&at.partition);
        }
    }

    pub fn add(&mut self, reading: Reading) {
        self.change(&reading.at.clone(), false, |readings| readings.add(reading));
    }

    pub fn stop(&mut self, at: &TopicPartition, outbox: &Outbox) {
        self.change(at, false, |readings| readings.remove(outbox));
    }

    pub fn take(&mut self, at: &TopicPartition) -> Readings {
        let mut taken = Readings::default();
        self.change(at, false, |readings| taken = std::mem::take(readings));
        taken
    }

    /// Acts on what a probe has found where the partition stalled.
    pub fn resolve(&mut self, Stalled { at, from, end }: &Stalled, has_records: &Result<bool>) {
        let Some(partition) = self.all().find(|own| own.at == *at && own.readings.next() == *from) else { return };
        match has_records {
            Ok(false) => partition.readings.reach(*end),
            Ok(true) if std::mem::take(&mut partition.is_suspect) => self.change(at, true, |_| {}),
            Ok(true) => {}
            Err(cause) => self.change(at, true, |readings| readings.fail_up_to(*from, cause)),
        }
    }

    /// Whether to wait for a full inbox. A table whose inbox stays full goes to `paused`, and the others go on.
    pub fn hold_back(&mut self, paused: &mut Vec<Reading>) -> bool {
        let full: Vec<TopicPartition> =
            self.all().filter(|own| own.readings.is_full()).map(|own| own.at.clone()).collect();
        if full.is_empty() {
            self.full_since = None;
            return self.all().next().is_some_and(|partition| partition.readings.are_all_full());
        }
        if self.full_since.get_or_insert_with(Instant::now).elapsed() >= PAUSE_AFTER {
            for at in &full {
                self.change(at, false, |readings| paused.extend(readings.take_full()));
            }
        }
        true
    }

    /// Fetches for up to `wait`, and sends what came.
    pub fn fetch(&mut self, wait: Duration) {
        self.assign();
        self.poll(wait);
        self.send();
    }

    fn send(&mut self) {
        for partition in self.all() {
            partition.readings.send();
        }
    }

    fn assign(&mut self) {
        let mut wanted = Vec::new();
        for partition in self.all().filter(|partition| !partition.assigned) {
            (partition.assigned, partition.started, partition.quiet_since) = (true, false, Instant::now());
            wanted.push((partition.at.clone(), logical(partition.readings.next())));
        }
        if !wanted.is_empty()
            && let Err(error) = self.consumer.incremental_assign(&partition_list(wanted))
        {
            self.fail_all(&Error::outage(format!("Kafka: {error}")));
        }
    }

    fn poll(&mut self, mut wait: Duration) {
        let (mut bytes, now) = (0, Instant::now());
        while bytes < 8 * CHUNK_BYTES {
            let error = match next_event(&self.consumer, std::mem::take(&mut wait)) {
                None => return,
                Some(Err(error)) => error,
                Some(Ok(message)) => {
                    let (offset, size) = (message.offset(), message.payload_len() + 100);
                    let partition =
                        self.partitions.get_mut(message.topic()).and_then(|own| own.get_mut(&message.partition()));
                    if let Some(partition) = partition.filter(|own| own.assigned && own.readings.wants(offset)) {
                        let Ok(()) = partition.readings.offer(offset, |records| {
                            let (time, headers) = (message.timestamp().to_millis(), super::native::headers(&message));
                            records.push(offset, time, message.key(), message.payload(), headers);
                            Ok::<_, Infallible>(())
                        });
                        (partition.started, partition.quiet_since, partition.is_suspect) = (true, now, false);
                        partition.record_bytes = (15 * partition.record_bytes + size) / 16;
                    }
                    bytes += size;
                    continue;
                }
            };
            return self.handle(&error);
        }
    }

    /// Errors do not say which partition they are about. The one that stalls is probed, so the other tables go on.
    fn handle(&mut self, error: &KafkaError) {
        if matches!(error, KafkaError::MessageConsumptionFatal(_)) {
            self.fail_all(&classify(error, &format!("Kafka: {error}")));
        } else if failure_of_partition(error).is_some() {
            for partition in self.all() {
                partition.is_suspect = true;
            }
        }
    }

    fn fail_all(&mut self, cause: &Error) {
        for at in self.partitions().cloned().collect::<Vec<_>>() {
            self.take(&at).fail_up_to(Some(Offset::MAX), cause);
        }
    }

    /// A partition can end in offsets that hold no record: transaction markers, aborted records, or compacted ones.
    /// With `may_probe`, it returns the partition that has stalled for longest.
    pub fn pass_gaps(&mut self, view: &View, may_probe: bool) -> Option<Stalled> {
        let positions = self.consumer.position().map(|list| offsets_of(&list)).unwrap_or_default();
        let mut stalled = Vec::new();
        for partition in self.all().filter(|partition| partition.assigned) {
            if let Some(position) = positions.get(&partition.at).filter(|_| partition.started) {
                partition.readings.reach(position);
            }
            let held =
                view.topics.get(&partition.at.topic).and_then(|topic| topic.partitions.get(&partition.at.partition));
            match held.filter(|held| !held.is_empty() && partition.readings.next() < Some(held.end)) {
                None => partition.quiet_since = Instant::now(),
                Some(held) if may_probe && partition.quiet_since.elapsed() >= PROBE_AFTER => {
                    stalled.push((partition, held.end))
                }
                Some(_) => {}
            }
        }
        let (partition, end) = stalled.into_iter().min_by_key(|(partition, _)| partition.quiet_since)?;
        partition.quiet_since = Instant::now();
        Some(Stalled { at: partition.at.clone(), from: partition.readings.next(), end })
    }
}
