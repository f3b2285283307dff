//! Row identity: a 128-bit hash of an encoding that widening a column does not change.

use arrow::array::{Array, ArrayRef, AsArray, downcast_primitive_array};
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, ToByteSlice};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

/// Two halves rather than a `u128`, whose alignment would pad every index entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(pub u64, pub u64);

impl Key {
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        let hash = xxh3_128(bytes);
        Self((hash >> 64) as u64, hash as u64)
    }
}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.0);
    }
}

/// The key of each of `rows` rows.
pub fn hash_keys(columns: &[ArrayRef], rows: usize) -> Vec<Key> {
    if let [only] = columns
        && let Some(numbers) = only.as_primitive_opt::<Int64Type>().filter(|numbers| numbers.null_count() == 0)
    {
        // The commonest key, in the same encoding as below. Hashing bytes that were just stored would stall the processor.
        let encode = |number: &i64| {
            let mut bytes = [1; 9];
            bytes[1..].copy_from_slice(&number.to_le_bytes());
            bytes
        };
        let encoded: Vec<[u8; 9]> = numbers.values()[..rows].iter().map(encode).collect();
        return encoded.iter().map(|bytes| Key::of(bytes)).collect();
    }
    let mut buffer = Vec::new();
    let hash = |row| {
        buffer.clear();
        for column in columns.iter() {
            encode(column, row, &mut buffer);
        }
        Key::of(&buffer)
    };
    (0..rows).map(hash).collect()
}

/// The identity of whole rows. Nulls leave no trace, so that adding a column changes nothing.
pub fn hash_rows(columns: &[ArrayRef], rows: usize) -> Vec<Key> {
    let mut buffer = Vec::new();
    let hash = |row| {
        buffer.clear();
        encode_fields(columns, row, &mut buffer);
        Key::of(&buffer)
    };
    (0..rows).map(hash).collect()
}

fn encode_fields(columns: &[ArrayRef], row: usize, out: &mut Vec<u8>) {
    for (number, column) in (1_u32..).zip(columns).filter(|(_, column)| column.is_valid(row)) {
        out.extend(number.to_le_bytes());
        encode(column, row, out);
    }
    out.extend([0; 4]);
}

fn encode(array: &dyn Array, row: usize, out: &mut Vec<u8>) {
    out.push(array.is_valid(row).into());
    if array.is_null(row) {
        return;
    }
    let mut sized = |bytes: &[u8]| {
        out.extend((bytes.len() as u32).to_le_bytes());
        out.extend(bytes);
    };
    // NaN equals itself, and the two zeros are one value, as they are to the source.
    let canonical = |value: f64| if value.is_nan() { f64::NAN } else { value + 0.0 }.to_le_bytes();
    match array.data_type() {
        DataType::Int64 => out.extend(array.as_primitive::<Int64Type>().value(row).to_le_bytes()),
        DataType::Int32 => out.extend(i64::from(array.as_primitive::<Int32Type>().value(row)).to_le_bytes()),
        DataType::Utf8 => sized(array.as_string::<i32>().value(row).as_bytes()),
        DataType::Binary => sized(array.as_binary::<i32>().value(row)),
        DataType::FixedSizeBinary(_) => sized(array.as_fixed_size_binary().value(row)),
        DataType::Boolean => out.push(array.as_boolean().value(row).into()),
        DataType::Float32 => out.extend(canonical(array.as_primitive::<Float32Type>().value(row).into())),
        DataType::Float64 => out.extend(canonical(array.as_primitive::<Float64Type>().value(row))),
        DataType::Decimal128(..) => out.extend(array.as_primitive::<Decimal128Type>().value(row).to_le_bytes()),
        DataType::Struct(_) => encode_fields(array.as_struct().columns(), row, out),
        DataType::List(_) => encode_items(&array.as_list::<i32>().value(row), out),
        DataType::Map(..) => encode_items(&array.as_map().value(row), out),
        _ => downcast_primitive_array!(array => out.extend(array.value(row).to_byte_slice()), _ => ()),
    }
}

fn encode_items(items: &dyn Array, out: &mut Vec<u8>) {
    out.extend((items.len() as u32).to_le_bytes());
    for item in 0..items.len() {
        encode(items, item, out);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, Int64Array, StringArray};

    use super::*;

    #[test]
    fn widening_keeps_a_key() {
        assert_eq!(
            hash_keys(&[Arc::new(Int32Array::from(vec![-7]))], 1),
            hash_keys(&[Arc::new(Int64Array::from(vec![-7]))], 1)
        );
    }

    #[test]
    fn the_border_between_columns_counts() {
        let keys =
            hash_keys(&[Arc::new(StringArray::from(vec!["ab", "a"])), Arc::new(StringArray::from(vec!["c", "bc"]))], 2);
        assert_ne!(keys[0], keys[1]);
    }
}
