//! Reads Debezium's transaction metadata: a change's block, and the records of the transaction topic.

use std::borrow::Cow;
use std::num::NonZeroU32;

use super::avro::Input;
use super::cursor::Cursor;
use super::fault::{Decoded, Fault};
use super::frame::Framer;
use super::message::Body;
use super::scalar::Scalar;
use super::wire::Wire;
use crate::change::{Boundary, Record, SchemaRequest, SchemaText, Side, TransactionBlock, TransactionId};
use crate::config::Framing;

/// The members of a `transaction` block, which may come in any order.
#[derive(Clone, Copy, Default)]
pub struct BlockFields {
    id: Option<TransactionId>,
    order: Option<NonZeroU32>,
}

impl BlockFields {
    pub fn set(&mut self, name: &str, value: &Scalar<'_>) {
        match (name, value) {
            ("id", Scalar::Text(id)) => self.id = Some(TransactionId::of(id)),
            ("data_collection_order", Scalar::Int(order)) => {
                self.order = u32::try_from(*order).ok().and_then(NonZeroU32::new)
            }
            _ => {}
        }
    }

    pub fn block(self) -> Option<TransactionBlock> {
        Some(TransactionBlock { id: self.id?, order: self.order? })
    }
}

#[derive(Default)]
struct BoundaryFields<'a> {
    status: Cow<'a, str>,
    boundary: Boundary<'a>,
    total: Option<i64>,
}

impl<'a> BoundaryFields<'a> {
    fn set(&mut self, name: &str, value: Scalar<'a>) {
        match (name, value) {
            ("status", Scalar::Text(status)) => self.status = status,
            ("id", Scalar::Text(id)) => self.boundary.id = id,
            ("ts_ms", Scalar::Int(millis)) => self.boundary.ts_ms = Some(millis),
            ("event_count", Scalar::Int(count)) => self.total = Some(count),
            _ => {}
        }
    }

    /// For a member of the last entry of `data_collections`.
    fn set_count(&mut self, name: &str, value: Scalar<'a>) {
        match (name, value, self.boundary.counts.last_mut()) {
            ("data_collection", Scalar::Text(table), Some(last)) => last.0 = table,
            ("event_count", Scalar::Int(count), Some(last)) => last.1 = count.try_into().unwrap_or(0),
            _ => {}
        }
    }

    fn read_json(&mut self, text: &'a str) -> Decoded<()> {
        let mut cursor = Cursor::new(text);
        cursor.members(|cursor, name| {
            if name != "data_collections" || cursor.peek() != b'[' {
                return cursor.scalar().map(|value| self.set(&name, value));
            }
            cursor.items(|cursor| {
                self.boundary.counts.push(Default::default());
                cursor.members(|cursor, name| cursor.scalar().map(|value| self.set_count(&name, value)))
            })
        })?;
        cursor.end()
    }

    fn read_avro(&mut self, wire: &'a Wire, mut input: Input<'a>) -> Decoded<()> {
        let Wire::Record(fields) = input.resolve(wire)? else { return Ok(()) };
        for (name, wire) in fields {
            match input.resolve(wire)? {
                Wire::Array(entry) if name == "data_collections" => input.items(|input| {
                    let Wire::Record(fields) = input.resolve(entry)? else { return Err(not_a_boundary()) };
                    self.boundary.counts.push(Default::default());
                    fields.iter().try_for_each(|(name, wire)| input.scalar(wire).map(|own| self.set_count(name, own)))
                })?,
                wire => self.set(name, input.scalar(wire)?),
            }
        }
        input.end()
    }

    fn finish(self) -> Decoded<Boundary<'a>> {
        let (is_end, counts) = (self.status == "END", &self.boundary.counts);
        if self.boundary.id.is_empty() || (!is_end && self.status != "BEGIN") {
            return Err(not_a_boundary());
        }
        let lacks_counts = counts.is_empty() && self.total != Some(0);
        if is_end && (lacks_counts || counts.iter().any(|(table, count)| table.is_empty() || *count == 0)) {
            return Err(Fault::bad("it is an END that does not count the changes of each table"));
        }
        Ok(Boundary { is_end, ..self.boundary })
    }
}

fn not_a_boundary() -> Fault {
    Fault::bad("it is neither the BEGIN nor the END of a transaction; check `transactions.topics`")
}

pub struct BoundaryDecoder(Framer);

impl BoundaryDecoder {
    pub fn new(framing: Option<Framing>) -> Self {
        Self(Framer::new(Side::Value, framing))
    }

    pub fn learn(&mut self, request: SchemaRequest, schema: Result<&SchemaText, &str>) {
        self.0.registered.learn(request.id, schema);
    }

    /// A tombstone is passed over.
    pub fn decode(&mut self, record: &Record<'_>, visit: impl FnOnce(&Boundary<'_>)) -> Decoded<()> {
        let Some(bytes) = record.value else { return Ok(()) };
        let message = self.0.open(bytes, record)?;
        let mut fields = BoundaryFields::default();
        match message.body() {
            Body::Json(text) | Body::Text(text) => fields.read_json(text)?,
            Body::Avro(wire, input) => fields.read_avro(wire, input)?,
        }
        fields.finish().map(|boundary| visit(&boundary))
    }
}
