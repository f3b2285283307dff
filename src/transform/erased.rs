//! Tells the rows that were erased, by keyed hashes of their keys.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::datatypes::DataType;

use super::mask::{Hasher, masked, value_bytes};
use super::record::Recorded;
use crate::change::{ChangeBatch, Column, ColumnType, ErasedKeys, Key, KeyColumns};
use crate::config::{Mask, MetadataColumn, TableSettings};
use crate::error::{Error, Result};

/// Its hashes are stored, so the encoding must not change.
pub struct KeyHasher(Hasher);

impl KeyHasher {
    pub fn new(salt: &[u8; 16]) -> Self {
        Self(Hasher::new(salt))
    }

    /// `arrays` are those of `columns`.
    pub fn hash(&self, columns: &[Column], arrays: &[ArrayRef], row: usize) -> Key {
        let mut encoded = Vec::new();
        for (column, array) in columns.iter().zip(arrays) {
            let bytes = value_bytes(array, &column.kind, row);
            encoded.extend(bytes.as_ref().map_or(u32::MAX, |bytes| bytes.len() as u32).to_le_bytes());
            encoded.extend_from_slice(&bytes.unwrap_or_default());
        }
        let hash = self.0.hash(&encoded);
        let [high, low] = [0, 1].map(|half| u64::from_be_bytes(hash.as_chunks().0[half]));
        Key(high, low)
    }
}

/// For an erasure by the columns `names`, of a table whose rows were made under `recorded`.
pub fn key_columns(names: Vec<String>, recorded: &Recorded) -> KeyColumns {
    let masks = names.iter().filter_map(|name| Some((name.clone(), recorded.get(&format!("mask.{name}"))?.clone())));
    KeyColumns { masks: masks.collect(), names }
}

/// Hashes that were made from masked values find nothing under another mask.
pub fn check_masks(erased: &ErasedKeys, settings: &TableSettings, recorded: &Recorded) -> Result<()> {
    for (name, mask) in erased.lists.keys().flat_map(|columns| &columns.masks) {
        if recorded.get(&format!("mask.{}", settings.renamed.get(name).unwrap_or(name))) != Some(mask) {
            return Err(Error::bad_setting(format!(
                "rows were erased by the hashed column {name:?}, whose mask or `masking.secret` has changed since, so they could \
                 come back; restore that, or drop the table of erased keys beside its changelog, and erase them again"
            )));
        }
    }
    Ok(())
}

/// A batch's values of a list's columns, in the form that the table had them in. The batch is not masked yet.
pub fn values_of(
    list: &KeyColumns,
    batch: &ChangeBatch,
    settings: &TableSettings,
    masking: &Hasher,
) -> (Vec<Column>, Vec<ArrayRef>) {
    let values = |name: &String| match batch.place_of(settings.renamed.get(name).unwrap_or(name)) {
        Some(at) if list.masks.contains_key(name) => masked(Mask::Hash, masking, &batch.columns[at], &batch.arrays[at]),
        Some(at) => (batch.columns[at].clone(), batch.arrays[at].clone()),
        None if name == MetadataColumn::Topic.column_name() => {
            let topics = arrow::array::StringArray::from_iter_values(batch.events.iter().map(|event| &event.at.topic));
            (Column::new(name, ColumnType::String), Arc::new(topics) as ArrayRef)
        }
        None => (Column::new(name, ColumnType::Unknown), new_null_array(&DataType::Utf8, batch.events.len())),
    };
    list.names.iter().map(values).unzip()
}
