//! The bad records of one flush, each with its cause.

use crate::change::{Record, Records, TopicPartition};
use crate::config::TableSettings;

#[derive(Default)]
pub struct BadRecords {
    records: Records,
    about: Vec<(TopicPartition, String)>,
}

pub type BadRecord<'a> = (Record<'a>, &'a (TopicPartition, String));

impl BadRecords {
    /// Columns cannot be taken out of bytes that do not decode, so a table that leaves any out keeps none of the
    /// record.
    pub fn push(&mut self, at: &TopicPartition, record: &Record<'_>, cause: String, settings: &TableSettings) {
        if settings.leaves_columns_out() {
            self.records.push(record.offset, record.timestamp_ms, None, None, []);
        } else {
            self.records.push_copy(record);
        }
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
