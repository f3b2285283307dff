//! Decodes a topic's first records, which show its table's columns and key.

use std::ops::Range;
use std::sync::Arc;

use crate::change::{Offset, TopicPartition};
use crate::coordinator::Coordinator;
use crate::decode::{Decoder, Fault};
use crate::error::{Error, Result};
use crate::source::{Registry, Sampler, Topic};

const SAMPLE_RECORDS: usize = 100;

pub struct Sample<'a> {
    pub sampler: Arc<dyn Sampler>,
    pub registry: Option<&'a Registry>,
    pub skips_bad_records: bool,
    /// Whether to take the last records instead.
    pub is_from_end: bool,
}

impl Sample<'_> {
    /// Returns a decoder for the coordinator's table, which holds the records.
    pub async fn decode(&self, coordinator: &Coordinator, name: &Arc<str>, topic: &Topic) -> Result<Decoder> {
        let mut decoder = Decoder::new(coordinator.decoder_options()?);
        let Some((&partition, held)) = topic.partitions.iter().find(|(_, held)| !held.is_empty()) else {
            return Ok(decoder);
        };
        let at = TopicPartition { topic: name.clone(), partition };
        self.decode_partition(&mut decoder, &at, held).await.map(|()| decoder)
    }

    pub async fn decode_partition(
        &self,
        decoder: &mut Decoder,
        at: &TopicPartition,
        held: &Range<Offset>,
    ) -> Result<()> {
        let from = if self.is_from_end { held.start.max(held.end - SAMPLE_RECORDS as i64) } else { held.start };
        for record in self.sampler.sample(at, from, SAMPLE_RECORDS).await?.iter() {
            while let Err(fault) = decoder.decode(at, &record) {
                let cause = match (fault, self.registry) {
                    (Fault::NeedsSchema(request), Some(registry)) => {
                        decoder
                            .learn(request, registry.fetch(request, &at.topic).await?.as_ref().map_err(String::as_str));
                        continue;
                    }
                    (Fault::Refused(cause) | Fault::Undecided(cause), _) => cause,
                    (Fault::Bad(_), _) if self.skips_bad_records => break,
                    (Fault::Bad(cause), _) => {
                        format!("{cause}; with errors.tolerance = \"all\" such records go to the dead letters")
                    }
                    _ => "it looks like Avro or Protobuf, and no schema registry is set; pass --schema-registry URL"
                        .into(),
                };
                return Err(Error::stop(format!("{at} offset {}: {cause}", record.offset)));
            }
        }
        Ok(())
    }
}
