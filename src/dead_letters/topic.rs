//! Dead letters in a Kafka topic, with the headers that Kafka Connect gives them.

use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::records::BadRecords;
use crate::error::Result;
use crate::source::{Context, classify};

pub fn produce(producer: &BaseProducer<Context>, topic: &str, connector: &str, bad_records: &BadRecords) -> Result<()> {
    let failure = |error: rdkafka::error::KafkaError| classify(&error, &error.to_string());
    for (record, (at, cause)) in bad_records.iter() {
        let own = record.headers().fold(OwnedHeaders::new(), |headers, (name, value)| {
            headers.insert(Header { key: &String::from_utf8_lossy(name), value })
        });
        let (partition, offset) = (at.partition.to_string(), record.offset.to_string());
        let context = [
            ("topic", &*at.topic),
            ("partition", &partition),
            ("offset", &offset),
            ("connector.name", connector),
            ("task.id", "0"),
            ("stage", if cause.starts_with("its key") { "KEY_CONVERTER" } else { "VALUE_CONVERTER" }),
            ("class.name", "frazil"),
            ("exception.class.name", "org.apache.kafka.connect.errors.DataException"),
            ("exception.message", cause),
        ];
        let headers = context.into_iter().fold(own, |headers, (name, value)| {
            headers.insert(Header { key: &format!("__connect.errors.{name}"), value: Some(value) })
        });
        let bad_record = BaseRecord::<[u8], [u8]> {
            key: record.key,
            payload: record.value,
            timestamp: record.timestamp_ms,
            headers: Some(headers),
            ..BaseRecord::to(topic)
        };
        producer.send(bad_record).map_err(|(error, _)| failure(error))?;
    }
    producer.flush(Duration::from_secs(40)).map_err(failure)?;
    producer.context().undelivered().map_or(Ok(()), |error| Err(failure(error)))
}
