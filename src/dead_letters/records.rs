//! The bad records of one flush, each with its cause.

use crate::change::{Offset, Record, Records, TopicPartition};

#[derive(Default)]
pub struct BadRecords {
    records: Records,
    about: Vec<(TopicPartition, String)>,
}

pub type BadRecord<'a> = (Record<'a>, &'a (TopicPartition, String));

impl BadRecords {
    pub fn push(&mut self, at: &TopicPartition, record: &Record<'_>, cause: String) {
        self.records.push_copy(record);
        self.about.push((at.clone(), cause));
    }

    /// Keeps none of the record, since values cannot be taken out of bytes that do not decode.
    pub fn push_place(&mut self, at: &TopicPartition, offset: Offset, timestamp_ms: Option<i64>, cause: String) {
        self.records.push(offset, timestamp_ms, None, None, []);
        self.about.push((at.clone(), cause));
    }

    pub fn len(&self) -> usize {
        self.about.len()
    }

    pub fn memory_size(&self) -> usize {
        self.records.memory_size() + 200 * self.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = BadRecord<'_>> {
        self.records.iter().zip(&self.about)
    }
}
