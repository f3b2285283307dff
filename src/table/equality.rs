//! Turns equality deletes into the positions that they remove.

use std::collections::{BTreeMap, HashMap};

use roaring::RoaringBitmap;

use super::Table;
use super::manifests::{Entry, PartitionKey};
use super::read::{FileReader, Selection};
use crate::change::schema::column_of;
use crate::change::{Column, Key, hash_keys};
use crate::error::{Error, Result};

/// The memory of one key in a hash table that is half full.
const BYTES_PER_KEY: u64 = 50;

/// For each set of columns and each partition (none: all), the newest sequence number that deletes a key.
pub type DeletedKeys = BTreeMap<Vec<i32>, HashMap<Option<PartitionKey>, hashbrown::HashMap<Key, i64>>>;

/// One part of the deleted keys, where all of them would not fit in memory.
#[derive(Clone, Copy)]
pub struct Pass {
    number: u64,
    count: u64,
}

impl Pass {
    pub fn all(keys: u64, table: &Table) -> impl Iterator<Item = Self> + use<> {
        let count = keys.saturating_mul(BYTES_PER_KEY).div_ceil(4 * table.settings().row_group_bytes as u64);
        (0..count).map(move |number| Self { number, count })
    }
}

pub fn is_global(table: &Table, delete: &Entry) -> bool {
    table.metadata().partition_spec_by_id(delete.partition_key.spec_id).is_some_and(|spec| spec.is_unpartitioned())
}

/// A column that an equality delete names may have been dropped since.
pub fn equality_columns(table: &Table, ids: &[i32]) -> Result<Vec<Column>> {
    let column = |id: &i32| {
        let mut schemas = [table.schema()].into_iter().chain(table.metadata().schemas_iter());
        let field = schemas.find_map(|schema| schema.as_struct().field_by_id(*id));
        column_of(field.ok_or_else(|| Error::stop(format!("an equality delete uses field {id}, which is no top-level column; rewrite the table's files with an engine")))?)
    };
    ids.iter().map(column).collect()
}

pub async fn read_keys(table: &Table, delete: &Entry, pass: Pass, keys: &mut DeletedKeys) -> Result<()> {
    let ids = delete
        .file
        .equality_ids()
        .filter(|ids| !ids.is_empty())
        .ok_or_else(|| Error::stop(format!("{} names no equality columns", delete.path())))?;
    let mut reader = FileReader::open(table, delete, &equality_columns(table, &ids)?, Selection::All).await?;
    let deleted = keys
        .entry(ids)
        .or_default()
        .entry((!is_global(table, delete)).then(|| delete.partition_key.clone()))
        .or_default();
    while let Some(arrays) = reader.next().await? {
        for key in hash_keys(&arrays, arrays[0].len()).into_iter().filter(|key| key.1 % pass.count == pass.number) {
            let newest = deleted.entry(key).or_default();
            *newest = delete.sequence.max(*newest);
        }
    }
    Ok(())
}

/// A hash anti-join: the positions of a data file that equality deletes remove.
pub async fn probe(table: &Table, data: &Entry, keys: &DeletedKeys) -> Result<RoaringBitmap> {
    let mut deleted = RoaringBitmap::new();
    for (ids, by_partition) in keys {
        let sets: Vec<_> = [None, Some(data.partition_key.clone())]
            .iter()
            .filter_map(|partition_key| by_partition.get(partition_key))
            .collect();
        let mut reader = FileReader::open(table, data, &equality_columns(table, ids)?, Selection::All).await?;
        let mut positions = 0..;
        while let Some(arrays) = reader.next().await? {
            let rows = hash_keys(&arrays, arrays[0].len()).into_iter().zip(&mut positions);
            deleted.extend(
                rows.filter(|(key, _)| sets.iter().any(|set| set.get(key) > Some(&data.sequence)))
                    .map(|(_, position)| position),
            );
        }
    }
    Ok(deleted)
}
