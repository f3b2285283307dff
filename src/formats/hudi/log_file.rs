//! Splits a log file into its blocks, and decodes their framing. Pure.

use std::sync::LazyLock;

use apache_avro::Schema;
use apache_avro::types::Value;
use arrow::array::RecordBatch;
use bytes::{Buf, Bytes};
use serde_json::json;

use super::merge::{Ordering, OrderingValue};
use super::properties::unsupported;
use super::schema::{AVRO_FRAME, avro_decoder};
use crate::error::{Error, Result};

const MAGIC: &[u8] = b"#HUDI#";

#[derive(Clone, Copy, PartialEq)]
pub enum BlockKind {
    Rollback,
    Deletes,
    Avro,
    Parquet,
    /// A writer failed in the middle of it.
    Damaged,
    Other(u32),
}

/// The keys of a block's header.
#[derive(Clone, Copy)]
pub enum Header {
    Instant = 0,
    TargetInstant = 1,
    Schema = 2,
    CompactedBlocks = 4,
    IsPartial = 7,
}

pub struct Block {
    pub kind: BlockKind,
    header: Vec<(u32, String)>,
    pub content: Bytes,
}

fn take(rest: &mut Bytes, length: u64) -> Option<Bytes> {
    (length <= rest.len() as u64).then(|| rest.split_to(length as usize))
}

fn take_sized(rest: &mut Bytes) -> Option<Bytes> {
    let length = rest.try_get_u32().ok()?;
    take(rest, length.into())
}

/// Fills `block` as far as it gets, and returns the block's length if it is whole.
fn parse_block(mut rest: Bytes, block: &mut Block) -> Option<usize> {
    let whole = rest.clone();
    take(&mut rest, MAGIC.len() as u64).filter(|own| own == MAGIC)?;
    let length = usize::try_from(rest.try_get_u64().ok()?).ok()?.checked_add(MAGIC.len() + 8)?;
    let (_version, kind) = (rest.try_get_u32().ok()?, rest.try_get_u32().ok()?);
    for _ in 0..rest.try_get_u32().ok()? {
        block.header.push((rest.try_get_u32().ok()?, String::from_utf8(take_sized(&mut rest)?.into()).ok()?));
    }
    let content_length = rest.try_get_u64().ok()?;
    block.content = take(&mut rest, content_length)?;
    // The block ends with the length of what comes before that field.
    let repeated = whole.get(length - 8..length)?.try_get_u64().ok()?;
    block.kind = match kind {
        _ if repeated != length as u64 - 8 => return None,
        0 => BlockKind::Rollback,
        1 => BlockKind::Deletes,
        3 => BlockKind::Avro,
        5 => BlockKind::Parquet,
        other => BlockKind::Other(other),
    };
    Some(length)
}

pub fn blocks(mut rest: Bytes) -> Vec<Block> {
    let mut blocks = Vec::new();
    while !rest.is_empty() {
        let mut block = Block { kind: BlockKind::Damaged, header: Vec::new(), content: Bytes::new() };
        let next_magic = || memchr::memmem::find(&rest[1..], MAGIC).map_or(rest.len(), |at| at + 1);
        rest.advance(parse_block(rest.clone(), &mut block).unwrap_or_else(next_magic));
        blocks.push(block);
    }
    blocks
}

/// Hudi wraps each ordering value in a record, since a union cannot have a type twice.
static DELETES: LazyLock<Result<Schema, String>> = LazyLock::new(|| {
    let wrap =
        |name: String, kind| json!({"type": "record", "name": name, "fields": [{"name": "value", "type": kind}]});
    let kinds = ["boolean", "int", "long", "float", "double", "bytes", "string", "int", "bytes", "long", "long"];
    let union = |prefix: &str, last| {
        let wrapped = kinds.map(|kind| json!(kind)).into_iter().chain([last]).enumerate();
        let wrapped = wrapped.map(|(at, kind)| wrap(format!("{prefix}{at}"), kind));
        [json!("null")].into_iter().chain(wrapped).collect::<Vec<_>>()
    };
    let several = json!(["null", {"type": "array", "items": union("inner", json!("int"))}]);
    let fields = json!([
        {"name": "key", "type": ["null", "string"]},
        {"name": "partition", "type": ["null", "string"]},
        {"name": "ordering", "type": union("outer", several)},
    ]);
    let list = json!({"type": "array", "items": {"type": "record", "name": "delete", "fields": fields}});
    Schema::parse(&list).map_err(|error| error.to_string())
});

fn add_ordering(value: &Value, ordering: &mut Ordering) {
    match value {
        Value::Union(_, inner) => add_ordering(inner, ordering),
        Value::Record(fields) => fields.iter().take(1).for_each(|(_, own)| add_ordering(own, ordering)),
        Value::Array(values) => values.iter().for_each(|own| add_ordering(own, ordering)),
        Value::Null => ordering.push(OrderingValue::Null),
        Value::Boolean(own) => ordering.push(OrderingValue::Integer((*own).into())),
        Value::Int(own) => ordering.push(OrderingValue::Integer((*own).into())),
        Value::Long(own) => ordering.push(OrderingValue::Integer(*own)),
        Value::Float(own) => ordering.push(OrderingValue::Float((*own).into())),
        Value::Double(own) => ordering.push(OrderingValue::Float(*own)),
        Value::String(own) => ordering.push(OrderingValue::Text(own.clone())),
        _ => ordering.push(OrderingValue::Unknown),
    }
}

fn delete_of(record: &Value) -> Option<(String, Option<Ordering>)> {
    let Value::Record(fields) = record else { return None };
    let [(_, Value::Union(_, key)), _, (_, value @ Value::Union(branch, _))] = fields.as_slice() else { return None };
    let (Value::String(key), mut ordering) = (&**key, Ordering::new()) else { return None };
    add_ordering(value, &mut ordering);
    // A delete without an ordering value has the int 0.
    let has_none = *branch == 0 || (*branch == 2 && ordering == [OrderingValue::Integer(0)]);
    Some((key.clone(), (!has_none).then_some(ordering)))
}

fn damaged() -> Error {
    Error::stop("one of its blocks is damaged")
}

impl Block {
    pub fn header(&self, key: Header) -> Option<&str> {
        self.header.iter().find(|(own, _)| *own == key as u32).map(|(_, value)| value.as_str())
    }

    /// Each record's key, and its ordering value.
    pub fn deletes(&self) -> Result<Vec<(String, Option<Ordering>)>> {
        let mut rest = self.content.clone();
        if rest.try_get_u32().map_err(|_| damaged())? < 3 {
            return Err(unsupported("the delete blocks of Hudi before 0.14; compact the table"));
        }
        let (schema, encoded) = (DELETES.as_ref().map_err(Error::stop)?, take_sized(&mut rest).ok_or_else(damaged)?);
        match apache_avro::from_avro_datum(schema, &mut encoded.reader(), None) {
            Ok(Value::Array(records)) => records.iter().map(delete_of).collect::<Option<_>>().ok_or_else(damaged),
            _ => Err(damaged()),
        }
    }

    pub fn avro_records(&self) -> Result<Vec<RecordBatch>> {
        let mut decoder = avro_decoder(self.header(Header::Schema).ok_or_else(damaged)?)?;
        let (mut rest, mut batches) = (self.content.clone(), Vec::new());
        let (_version, count) = (rest.try_get_u32(), rest.try_get_u32().map_err(|_| damaged())?);
        for number in 1..=count {
            let record = take_sized(&mut rest).ok_or_else(damaged)?;
            let decoded = decoder.decode(&AVRO_FRAME).and_then(|_| decoder.decode(&record));
            if decoded.ok() != Some(record.len()) {
                return Err(damaged());
            }
            if decoder.batch_is_full() || number == count {
                batches.extend(decoder.flush().map_err(|_| damaged())?);
            }
        }
        Ok(batches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A block of deletes by instant 7, with the key "k" and the ordering value that `ordering` encodes.
    fn delete_block(ordering: &[u8]) -> Vec<u8> {
        let list = [&[2, 2, 2, b'k', 0], ordering, &[0]].concat();
        let content = [&3_u32.to_be_bytes(), &(list.len() as u32).to_be_bytes(), list.as_slice()].concat();
        let head = [1_u32, 1, 1, 0, 1].map(u32::to_be_bytes).concat();
        let body = [head.as_slice(), b"7", &(content.len() as u64).to_be_bytes(), &content, &[0; 4]].concat();
        let length = body.len() as u64 + 8;
        [MAGIC, &length.to_be_bytes(), &body, &(length + 6).to_be_bytes()].concat()
    }

    #[test]
    fn only_the_int_0_is_no_ordering_value() {
        let long = |value| Some(vec![OrderingValue::Integer(value)]);
        for (encoded, expected) in [([4, 0], None), ([6, 0], long(0)), ([4, 10], long(5))] {
            assert_eq!(blocks(delete_block(&encoded).into())[0].deletes().unwrap(), [("k".to_owned(), expected)]);
        }
    }

    #[test]
    fn a_block_that_is_cut_short_hides_no_later_one() {
        let whole = delete_block(&[0]);
        for length in 1..whole.len() {
            let found = blocks([&whole[..length], &whole].concat().into());
            assert!(found.iter().map(|block| block.kind).eq([BlockKind::Damaged, BlockKind::Deletes]), "{length}");
        }
    }
}
