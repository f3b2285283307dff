//! One of several processes that share a table's work, and the rows that are its own.

use std::fmt;
use std::str::FromStr;

use arrow::array::ArrayRef;

use super::cast::conform;
use super::key::{Key, hash_keys, hash_rows};
use super::kind::{Column, ColumnType};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    pub index: u16,
    pub count: u16,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// That one also does the work that is not split.
    pub fn is_first(self) -> bool {
        self.index == 0
    }

    pub fn takes_hash(self, hash: u64) -> bool {
        hash % u64::from(self.count) == u64::from(self.index)
    }

    /// It uses bits that neither the key index nor a comparison's passes go by.
    pub fn takes_key(self, key: Key) -> bool {
        self.takes_hash(key.1 >> 32)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count }).filter(|shard| shard.index < shard.count);
        shard.ok_or("expected I/N, with I from 0 to N - 1: two shards are 0/2 and 1/2")
    }
}

/// The rows that one shard folds.
#[derive(Clone, Debug)]
pub struct RowShard {
    pub shard: Shard,
    /// The key's columns, or all of the source's. They stay at these types, so that no row changes its shard. Without
    /// any, records are split by their offsets.
    pub columns: Vec<Column>,
    pub is_key: bool,
}

impl RowShard {
    /// Numbers take their widest types, which give the same hashes.
    pub fn new(shard: Shard, mut columns: Vec<Column>, is_key: bool) -> Self {
        for column in &mut columns {
            match &mut column.kind {
                kind @ ColumnType::Int => *kind = ColumnType::Long,
                kind @ ColumnType::Float => *kind = ColumnType::Double,
                ColumnType::Decimal { precision, .. } => *precision = 38,
                _ => {}
            }
        }
        Self { shard, columns, is_key }
    }

    /// Whether each of `rows` rows is the shard's. `arrays` are those of `columns`.
    pub fn takes(&self, columns: &[Column], arrays: &[ArrayRef], rows: usize) -> Result<Vec<bool>> {
        let own = conform(columns, arrays, &self.columns, rows).map_err(|error| {
            error.at(
                "rows are split by their values at the types that the table had, so run the command without --shard",
            )
        })?;
        let keys = if self.is_key { hash_keys(&own, rows) } else { hash_rows(&own, rows) };
        Ok(keys.into_iter().map(|key| self.shard.takes_key(key)).collect())
    }
}
