//! Kafka consumers that join no group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset as Logical};

use super::cluster::partition_list;
use super::kafka_client::{Context, KafkaClient, classify, is_about_the_group};
use crate::change::{Offset, Records, TopicPartition};
use crate::config::Shares;
use crate::error::{Error, ErrorKind, Result};

/// What librdkafka keeps beside a message's own bytes.
const BYTES_PER_MESSAGE: usize = 400;

pub fn plain_consumer(
    client: &KafkaClient,
    group: &str,
    shares: Shares,
    reports_end: bool,
) -> Result<Arc<BaseConsumer<Context>>> {
    let [kilobytes, messages, fetch_bytes] =
        [shares.prefetch >> 10, shares.prefetch / BYTES_PER_MESSAGE, shares.fetch].map(|number| number.to_string());
    let defaults = [
        ("queued.max.messages.kbytes", &*kilobytes),
        ("queued.min.messages", &messages),
        // A broker sends a larger batch all the same.
        ("fetch.max.bytes", &fetch_bytes),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "100"),
    ];
    let forced = [
        // Assigning needs a group's name, although nothing is ever committed or joined under it.
        ("group.id", group),
        ("group.instance.id", ""),
        ("group.protocol", "classic"),
        ("group.remote.assignor", ""),
        // It limits only what is produced, but librdkafka wants it below `fetch.max.bytes`.
        ("message.max.bytes", "65536"),
        ("session.timeout.ms", ""),
        ("max.poll.interval.ms", ""),
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("auto.offset.reset", "error"),
        ("isolation.level", "read_committed"),
        ("enable.partition.eof", if reports_end { "true" } else { "false" }),
    ];
    client.create(&defaults, &forced)
}

/// Polls a consumer that has joined no group.
pub fn next_event(consumer: &BaseConsumer<Context>, wait: Duration) -> Option<KafkaResult<BorrowedMessage<'_>>> {
    consumer.poll(wait).filter(|event| !event.as_ref().is_err_and(is_about_the_group))
}

pub fn push_message(message: &BorrowedMessage<'_>, records: &mut Records) {
    records.push(
        message.offset(),
        message.timestamp().to_millis(),
        message.key(),
        message.payload(),
        super::native::headers(message),
    );
}

pub fn logical(from: Option<Offset>) -> Logical {
    from.map_or(Logical::Beginning, Logical::Offset)
}

/// None for trouble with a connection, which librdkafka mends by itself.
pub fn failure_of_partition(error: &KafkaError) -> Option<Error> {
    use RDKafkaErrorCode::{
        AutoOffsetReset, BadCompression, BadMessage, LogTruncation, NotImplemented, OffsetOutOfRange,
    };
    let cause = classify(error, &format!("Kafka: {error}"));
    let is_about_records = matches!(
        error.rdkafka_error_code(),
        Some(AutoOffsetReset | OffsetOutOfRange | LogTruncation | BadMessage | BadCompression | NotImplemented)
    );
    (is_about_records || cause.kind == ErrorKind::Denied).then_some(cause)
}

/// Whether a partition has a record from `from` on; none if Kafka does not say. It uses a client of its own, since the
/// crate's errors and end-of-partition events do not name the topic.
pub fn probe(client: &KafkaClient, group: &str, at: &TopicPartition, from: Option<Offset>) -> Option<Result<bool>> {
    let consumer = plain_consumer(client, group, Shares::of(0), true).ok()?;
    consumer.assign(&partition_list([(at.clone(), logical(from))])).ok()?;
    let deadline = Instant::now() + Duration::from_secs(10);
    let mut events =
        std::iter::from_fn(|| (Instant::now() < deadline).then(|| next_event(&consumer, Duration::from_millis(100))))
            .flatten();
    events.find_map(|event| match event {
        Ok(_) => Some(Ok(true)),
        Err(KafkaError::PartitionEOF(_)) => Some(Ok(false)),
        Err(error) => failure_of_partition(&error).map(|cause| Err(cause.at(at))),
    })
}
