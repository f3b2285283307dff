//! Finds the source times in Avro and Protobuf records. Kafka's timestamp would hide a connector that is behind.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::change::{Record, SchemaRequest, SchemaText, TopicPartition};
use crate::config::Config;
use crate::decode::{Decoder, Fault, Options};
use crate::error::{Error, Result};
use crate::source::{Answers, RecordTime, Registry};

#[derive(Default)]
pub struct SourceTimes {
    registry: Option<Registry>,
    /// By topic. They keep their schemas, so the registry is asked once for each.
    decoders: BTreeMap<Arc<str>, Decoder>,
}

impl SourceTimes {
    /// Puts the encoded records' source times into `answers`. An answer whose schema cannot be had within `patience`
    /// is taken out, and the last such failure is returned.
    pub async fn decode(&mut self, config: &Config, answers: &mut Answers, patience: Duration) -> Result<()> {
        let (deadline, mut outcome) = (Instant::now() + patience, Ok(()));
        for (lookup, records) in std::mem::take(&mut answers.encoded) {
            let Some(Some(time)) = answers.times.remove(&lookup) else { continue };
            let Some(record) = records.get(0) else { continue };
            match self.source_ms(config, &lookup.at, &record, deadline).await {
                Ok(source_ms) => {
                    answers.times.insert(lookup, Some(RecordTime::new(source_ms, Some(time.sent_ms))));
                }
                Err(error) => outcome = Err(error.at(&lookup.at)),
            }
        }
        outcome
    }

    /// None for a record that is bad, or is no change event.
    async fn source_ms(
        &mut self,
        config: &Config,
        at: &TopicPartition,
        record: &Record<'_>,
        deadline: Instant,
    ) -> Result<Option<i64>> {
        let decoder = self.decoders.entry(at.topic.clone()).or_insert_with(|| {
            let framing = config.registry.as_ref().map(|registry| registry.framing);
            Decoder::new(Options::without_table(config.settings_of(&config.table_for(&at.topic)), framing))
        });
        while let Err(Fault::NeedsSchema(request)) = decoder.decode(at, record) {
            if self.registry.is_none() {
                self.registry = config.registry.as_ref().map(Registry::new).transpose()?;
            }
            let schema = fetch(self.registry.as_ref(), request, &at.topic, deadline).await?;
            decoder.learn(request, schema.as_ref().map_err(String::as_str));
        }
        let (batches, _) = decoder.take()?;
        Ok(batches.iter().flat_map(|batch| &batch.events).find_map(|event| event.source_ts_ms))
    }
}

/// The inner error says that the registry has no such schema.
async fn fetch(
    registry: Option<&Registry>,
    request: SchemaRequest,
    topic: &str,
    deadline: Instant,
) -> Result<Result<SchemaText, String>> {
    let Some(registry) = registry else {
        return Err(Error::bad_setting("it looks like Avro or Protobuf; pass --schema-registry URL"));
    };
    let too_late = || Error::outage("the schema registry does not answer in time");
    if Instant::now() >= deadline {
        return Err(too_late());
    }
    timeout_at(deadline, registry.fetch(request, topic)).await.map_err(|_| too_late())?
}
