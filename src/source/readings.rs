//! The tables that read one partition. Those at the same offset get the same chunks, without a copy.

use std::sync::Arc;

use super::inbox::{CHUNK_BYTES, Chunk, Delivery, Outbox};
use crate::change::{Offset, PackedRecords, TopicPartition};
use crate::error::Error;

/// Tables that are at the same offset of a partition, and their records that are not sent yet.
pub struct Reading {
    pub at: TopicPartition,
    outboxes: Vec<Outbox>,
    sent_to: Option<Offset>,
    /// The offset that comes next.
    pub next: Option<Offset>,
    records: PackedRecords,
}

impl Reading {
    pub fn new(at: TopicPartition, from: Option<Offset>, outbox: Outbox) -> Self {
        Self { at, outboxes: vec![outbox], sent_to: from, next: from, records: PackedRecords::default() }
    }

    pub fn is_full(&self) -> bool {
        self.outboxes.iter().any(Outbox::is_full)
    }

    pub fn is_for(&self, outbox: &Outbox) -> bool {
        self.outboxes.contains(outbox)
    }

    fn send(&mut self) {
        if self.next == self.sent_to {
            // An idle partition frees its buffer.
            self.records = PackedRecords::default();
        } else if let Some(to) = self.next {
            let (from, records) = (self.sent_to.replace(to), Arc::new(self.records.take()));
            let decoded = (self.outboxes.len() > 1).then(Arc::default);
            for outbox in &self.outboxes {
                let (at, records, decoded) = (self.at.clone(), records.clone(), decoded.clone());
                outbox.send(Delivery::Chunk(Chunk { at, from, to, records, decoded }));
            }
        }
    }

    pub fn fail(mut self, cause: &Error) {
        self.send();
        for outbox in &self.outboxes {
            outbox.send(Delivery::Failed { at: self.at.clone(), from: self.next, cause: cause.clone() });
        }
    }
}

/// Records are offered from the offset of the reading that is furthest behind. The others pass over those that they
/// have had, and become one with it once it has caught up.
#[derive(Default)]
pub struct Readings(Vec<Reading>);

impl Readings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where the next records must begin. None stands for the partition's earliest.
    pub fn next(&self) -> Option<Offset> {
        self.0.iter().map(|reading| reading.next).min().flatten()
    }

    pub fn furthest(&self) -> Option<Offset> {
        self.0.iter().map(|reading| reading.next).max().flatten()
    }

    pub fn wants(&self, offset: Offset) -> bool {
        self.0.iter().any(|reading| reading.next <= Some(offset))
    }

    pub fn is_full(&self) -> bool {
        self.0.iter().any(Reading::is_full)
    }

    /// Whether the process's inboxes together are full, so that nothing at all is to be read.
    pub fn are_all_full(&self) -> bool {
        self.0.iter().flat_map(|reading| &reading.outboxes).any(Outbox::are_all_full)
    }

    /// It replaces an earlier reading for the same table.
    pub fn add(&mut self, reading: Reading) {
        for outbox in &reading.outboxes {
            self.remove(outbox);
        }
        self.0.push(reading);
        self.send();
    }

    pub fn remove(&mut self, outbox: &Outbox) {
        for reading in &mut self.0 {
            reading.outboxes.retain(|own| own != outbox);
        }
        self.0.retain(|reading| !reading.outboxes.is_empty());
    }

    /// Takes out the tables whose inboxes are full, each as a reading of its own.
    pub fn take_full(&mut self) -> Vec<Reading> {
        self.send();
        let mut full = Vec::new();
        for Reading { at, outboxes, next, .. } in &mut self.0 {
            full.extend(
                outboxes.extract_if(.., |outbox| outbox.is_full()).map(|own| Reading::new(at.clone(), *next, own)),
            );
        }
        self.0.retain(|reading| !reading.outboxes.is_empty());
        full
    }

    /// Has `push` add the record at `offset` for each reading that wants it.
    pub fn offer<E>(
        &mut self,
        offset: Offset,
        mut push: impl FnMut(&mut PackedRecords) -> Result<(), E>,
    ) -> Result<(), E> {
        for reading in self.0.iter_mut().filter(|reading| reading.next <= Some(offset)) {
            push(&mut reading.records)?;
        }
        self.reach(offset + 1);
        Ok(())
    }

    /// Notes that everything before `offset` has been offered, or does not exist.
    pub fn reach(&mut self, offset: Offset) {
        let mut is_due = false;
        for reading in &mut self.0 {
            reading.next = reading.next.max(Some(offset));
            is_due |= reading.records.memory_size() >= CHUNK_BYTES;
        }
        if is_due {
            self.send();
        }
    }

    pub fn send(&mut self) {
        for reading in &mut self.0 {
            reading.send();
        }
        self.0.sort_by_key(|reading| reading.next);
        self.0.dedup_by(|later, kept| {
            (later.next == kept.next).then(|| kept.outboxes.append(&mut later.outboxes)).is_some()
        });
    }

    /// Fails the readings that have not got past `offset`. The others do not need what cannot be read.
    pub fn fail_up_to(&mut self, offset: Option<Offset>, cause: &Error) {
        for reading in self.0.extract_if(.., |reading| reading.next <= offset) {
            reading.fail(cause);
        }
    }
}

impl IntoIterator for Readings {
    type Item = Reading;
    type IntoIter = std::vec::IntoIter<Reading>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::source::Inbox;

    /// Each chunk's range, and whether another table has it too.
    fn received(inbox: &mut Inbox) -> Vec<(Option<Offset>, Offset, bool)> {
        let describe = |delivery| match delivery {
            Delivery::Chunk(chunk) => (chunk.from, chunk.to, chunk.decoded.is_some()),
            Delivery::Failed { .. } => panic!("nothing fails"),
        };
        inbox.take(usize::MAX).into_iter().map(describe).collect()
    }

    #[test]
    fn a_table_that_catches_up_shares_the_chunks_from_then_on() {
        let (mut behind, mut ahead, mut readings) = (Inbox::new(1 << 20), Inbox::new(1 << 20), Readings::default());
        readings.add(Reading::new(TopicPartition::new("t", 0), Some(3), ahead.outbox.clone()));
        readings.add(Reading::new(TopicPartition::new("t", 0), None, behind.outbox.clone()));
        assert_eq!(readings.next(), None);
        for offsets in [0..4, 4..6] {
            for offset in offsets {
                let Ok(()) = readings.offer(offset, |records| {
                    records.push(offset, None, None, None, []);
                    Ok::<_, Infallible>(())
                });
            }
            readings.send();
        }
        assert_eq!(received(&mut behind), [(None, 4, false), (Some(4), 6, true)]);
        assert_eq!(received(&mut ahead), [(Some(3), 4, false), (Some(4), 6, true)]);
    }
}
