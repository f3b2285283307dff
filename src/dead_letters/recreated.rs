//! Tells a letter from the record that has its offset in a recreated topic, by their timestamps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use super::stored::{DeadLetter, Place};
use crate::change::{Offset, PackedRecords, TopicPartition};

/// Compares stored letters with the records that a fold reads.
pub struct LetterCheck {
    /// A place has several only if its topic was recreated.
    times: BTreeMap<Place, Vec<i64>>,
    differing: Mutex<BTreeSet<Place>>,
}

impl LetterCheck {
    pub fn new(letters: &[DeadLetter]) -> Self {
        let mut times = BTreeMap::<Place, Vec<i64>>::new();
        for letter in letters {
            times.entry(letter.place.clone()).or_default().extend(letter.timestamp_ms);
        }
        Self { times, differing: Mutex::default() }
    }

    /// `records` are those of the partition between the two offsets.
    pub fn compare(&self, at: &TopicPartition, (from, to): (Offset, Offset), records: &PackedRecords) {
        if from >= to || self.times.range((at.clone(), from)..(at.clone(), to)).next().is_none() {
            return;
        }
        let mut records = records.unpack();
        while let Some(record) = records.next_record() {
            let place = (at.clone(), record.offset);
            let mut times = self.times.get(&place).into_iter().flatten();
            if record.timestamp_ms.is_some_and(|own| times.any(|ms| *ms != own)) {
                self.differing.lock().unwrap_or_else(PoisonError::into_inner).insert(place);
            }
        }
    }

    /// The places of the letters that are not the records which were read there.
    pub fn recreated(&self) -> BTreeSet<Place> {
        self.differing.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
