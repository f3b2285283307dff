//! The types that all stages share: records, offsets, events, keys, columns and batches, with their conversions.
//!
//! It touches nothing. Each column type has one Arrow form, and a cast that would change a value fails. A key's hash is
//! stored with the tables, so its encoding must not change.

mod cast;
mod cause;
mod defaults;
mod erased;
mod event;
mod key;
mod kind;
mod memory;
pub mod number;
mod offsets;
mod packed;
mod record;
pub mod render;
pub mod schema;
mod schema_id;
mod shard;
mod source_schema;
pub mod time;
mod transaction;

use arrow::array::{Array, ArrayRef, BooleanArray};

pub use self::cast::{absent, cast, cast_to_column, conform, kind_of, repeat};
pub use self::cause::Cause;
pub use self::defaults::{value_of, with_write_defaults};
pub use self::erased::{Cutoff, ErasedKeys, KeyColumns};
pub use self::event::{Event, Flag, Op, Position, SnapshotMark, SourceOrder};
pub use self::key::{Key, hash_keys, hash_rows};
pub use self::kind::{Column, ColumnType, FIELD_ID, TypeSource, field_id};
pub use self::memory::{EarlyDelete, FoldMemory, Overwrite, PartitionMark, SchemaVersion, SnapshotMemory};
pub use self::offsets::{Offset, Offsets, TopicPartition};
pub use self::packed::PackedRecords;
pub use self::record::{Record, Records};
pub use self::schema_id::{SchemaFormat, SchemaId, SchemaRequest, SchemaText, Side};
pub use self::shard::{RowShard, Shard};
pub use self::source_schema::{InitialValue, SourceColumn, SourceSchema, UnchangedValue};
pub use self::transaction::{Boundary, TransactionBlock, TransactionId};
use crate::error::Result;

/// Decoded records of one topic that share a schema.
#[derive(Clone, Debug)]
pub struct ChangeBatch {
    pub columns: Vec<Column>,
    /// One for each column, with a value for each event.
    pub arrays: Vec<ArrayRef>,
    pub events: Vec<Event>,
    /// The names of the fields in the records' Kafka key.
    pub key: Vec<String>,
    pub record_format: RecordFormat,
}

/// What kind of record a batch was decoded from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordFormat {
    Envelope,
    /// A Debezium row without its envelope.
    Flattened,
    Plain,
    /// Tombstones or truncates, which tell nothing about a table's columns or key.
    Unknown,
}

impl RecordFormat {
    pub fn name(self) -> &'static str {
        ["envelope", "flattened", "plain", "unknown"][self as usize]
    }

    pub fn from_name(name: &str) -> Self {
        [Self::Envelope, Self::Flattened, Self::Plain]
            .into_iter()
            .find(|record_format| record_format.name() == name)
            .unwrap_or(Self::Unknown)
    }
}

impl ChangeBatch {
    pub fn memory_size(&self) -> usize {
        self.arrays.iter().map(|array| array.get_buffer_memory_size()).sum::<usize>()
            + size_of_val(self.events.as_slice())
    }

    pub fn place_of(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|own| own.name == column)
    }

    /// Takes the events from `first` on out, with their rows.
    pub fn split_off(&mut self, first: usize) -> Self {
        let arrays = self.arrays.iter().map(|array| array.slice(first, array.len() - first)).collect();
        self.arrays = self.arrays.iter().map(|array| array.slice(0, first)).collect();
        Self { arrays, events: self.events.split_off(first), ..self.emptied() }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Event) -> bool) -> Result<()> {
        let kept = BooleanArray::from(self.events.iter().map(&is_kept).collect::<Vec<_>>());
        if kept.false_count() > 0 {
            self.arrays =
                self.arrays.iter().map(|array| arrow::compute::filter(array, &kept)).collect::<Result<_, _>>()?;
            self.events.retain(is_kept);
        }
        Ok(())
    }

    /// The same columns, key and record format, with no rows.
    pub fn emptied(&self) -> Self {
        Self {
            columns: self.columns.clone(),
            arrays: Vec::new(),
            events: Vec::new(),
            key: self.key.clone(),
            record_format: self.record_format,
        }
    }
}

/// Joins batches that have an array for each of `kinds`.
pub fn concat<'a>(kinds: impl IntoIterator<Item = &'a ColumnType>, batches: &[Vec<ArrayRef>]) -> Result<Vec<ArrayRef>> {
    let join = |(at, kind): (usize, &ColumnType)| match batches {
        [] => Ok(arrow::array::new_empty_array(&kind.arrow_type())),
        _ => Ok(arrow::compute::concat(&batches.iter().map(|batch| batch[at].as_ref()).collect::<Vec<_>>())?),
    };
    kinds.into_iter().enumerate().map(join).collect()
}
