//! Records on their way to a decoder, stored without the schema that JSON repeats at the start of every value.

use super::offsets::Offset;
use super::record::{Record, Records};

/// Shorter values are not worth comparing.
const MIN_PACKED_BYTES: usize = 1024;
const BLOCK_BYTES: usize = 64;

/// A long value is stored without the start that it shares with the long one before it.
#[derive(Default)]
pub struct PackedRecords {
    rests: Records,
    /// For each record, how many bytes its value shares; none for a short one.
    shared: Vec<Option<usize>>,
    /// The start of the last long value.
    last: Vec<u8>,
    byte_count: usize,
}

/// A schema of a thousand columns fits, and a huge value is not held twice.
const MAX_SHARED_BYTES: usize = 256 << 10;

impl PackedRecords {
    pub fn push<'a>(
        &mut self,
        offset: Offset,
        timestamp_ms: Option<i64>,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) {
        let shared = value.filter(|value| (MIN_PACKED_BYTES..MAX_SHARED_BYTES).contains(&value.len())).map(|value| {
            let blocks = self.last.as_chunks::<BLOCK_BYTES>().0.iter().zip(value.as_chunks::<BLOCK_BYTES>().0);
            let shared = BLOCK_BYTES * blocks.take_while(|(known, new)| known == new).count();
            self.last.truncate(shared);
            self.last.extend_from_slice(&value[shared..]);
            shared
        });
        self.byte_count += key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len);
        self.rests.push(offset, timestamp_ms, key, value.map(|value| &value[shared.unwrap_or(0)..]), headers);
        self.shared.push(shared);
    }

    /// Takes the records, and leaves a buffer of the same capacity, since the next chunk is likely to be as large.
    pub fn take(&mut self) -> Self {
        let next = Self { rests: self.rests.with_same_capacity(), ..Self::default() };
        Self { last: Vec::new(), ..std::mem::replace(self, next) }
    }

    pub fn len(&self) -> usize {
        self.rests.len()
    }

    /// The size of the keys and values, whole.
    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    pub fn memory_size(&self) -> usize {
        self.rests.memory_size() + size_of_val(self.shared.as_slice())
    }

    pub fn unpack(&self) -> Unpacker<'_> {
        Unpacker { records: self, next: 0, value: Vec::new() }
    }
}

pub struct Unpacker<'a> {
    records: &'a PackedRecords,
    next: usize,
    value: Vec<u8>,
}

impl Unpacker<'_> {
    pub fn next_record(&mut self) -> Option<Record<'_>> {
        let (mut record, shared) = (self.records.rests.get(self.next)?, self.records.shared[self.next]);
        self.next += 1;
        if let Some((shared, rest)) = shared.zip(record.value) {
            self.value.truncate(shared);
            self.value.extend_from_slice(rest);
            record.value = Some(&self.value);
        }
        Some(record)
    }

    pub fn into_records(mut self) -> Records {
        let mut records = Records::default();
        while let Some(record) = self.next_record() {
            records.push_copy(&record);
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_whole() {
        let value = |length: usize, odd: usize| Some((0..length).map(|at| u8::from(at == odd)).collect::<Vec<u8>>());
        let values = [
            value(4000, 3900),
            value(4000, 3900),
            None,
            value(9, 0),
            value(5000, 0),
            value(1024, 0),
            value(1 << 20, 7),
            value(3000, 64),
        ];
        let mut packed = PackedRecords::default();
        for _ in 0..2 {
            for value in values.iter() {
                packed.push(0, None, None, value.as_deref(), []);
            }
            let taken = packed.take();
            assert!(taken.memory_size() < taken.byte_count() - 3000);
            assert!(
                taken.unpack().into_records().iter().map(|record| record.value).eq(values.iter().map(Option::as_deref))
            );
        }
    }
}
