//! Copies of a decoder, which take later records on other threads.
//!
//! A record can change how the next ones are read, by a new schema or a wider type. So a copy's rows count only if
//! neither it nor the decoder has met such a record, and the result is always that of decoding in order.

use super::Decoder;
use crate::change::{PackedRecords, TopicPartition};
use crate::error::Result;

/// Few bytes can stand for many nulls, and a copy's rows count against the memory limit only once they are joined.
const MAX_FORK_BYTES: usize = 12 << 20;

/// How many plans a decoder has had, and how much the last has learnt.
type Version = (u64, usize);

pub struct Fork {
    decoder: Decoder,
    forked_at: Version,
}

impl Decoder {
    pub(super) fn version(&self) -> Version {
        (self.plan_count, self.current.as_ref().map_or(0, |(_, plan)| plan.learnt()))
    }

    /// None before the topic's first row, and for Kafka Connect's row layouts.
    pub fn fork(&mut self) -> Result<Option<Fork>> {
        if !self.has_decoded() || self.reshaper.is_some() {
            return Ok(None);
        }
        self.seal()?;
        let decoder = Self {
            keys: self.keys.clone(),
            values: self.values.clone(),
            current: self.current.clone().map(|(id, plan)| (id, plan.with_own_schemas())),
            plan_count: self.plan_count,
            width: self.width,
            ..Self::new(self.options.clone())
        };
        Ok(Some(Fork { decoder, forked_at: self.version() }))
    }

    /// Adds the copy's rows after its own. False if it has changed since, so that it must decode those records itself.
    pub fn join(&mut self, mut fork: Fork) -> Result<bool> {
        if fork.forked_at != self.version() {
            return Ok(false);
        }
        self.seal()?;
        let (batches, warnings) = fork.decoder.take()?;
        self.sealed_bytes += batches.iter().map(|batch| batch.memory_size()).sum::<usize>();
        self.sealed.extend(batches);
        for (warning, count) in warnings {
            *self.warnings.entry(warning).or_default() += count;
        }
        Ok(true)
    }
}

impl Fork {
    /// None at a record that is bad, changes the decoder, or takes too much memory.
    pub fn decode(mut self, at: &TopicPartition, records: &PackedRecords) -> Option<Self> {
        // Each event counts a reference to the name, and threads that share one would wait for each other.
        let (at, mut records) = (TopicPartition::new(&at.topic, at.partition), records.unpack());
        while let Some(record) = records.next_record() {
            self.decoder.decode(&at, &record).ok().filter(|()| self.decoder.memory_size() <= MAX_FORK_BYTES)?;
        }
        (self.decoder.version() == self.forked_at).then_some(self)
    }
}
