//! Protobuf messages, which become JSON with a Connect schema and are then decoded as that.

mod connect_schema;
mod descriptors;
mod known;
mod to_json;

use std::collections::HashMap;
use std::sync::Arc;

use prost_reflect::prost::encoding::decode_varint;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor};

use self::descriptors::Fields;
use self::known::is_debeziums;
use self::to_json::Writer;
use super::fault::{Decoded, Fault};
use super::framing::MessageName;
use super::message::Schema;
use crate::change::SchemaText;

/// Lower than for other formats, since a decoded list takes some fifty bytes for each of its items.
const MAX_PROTOBUF_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct ProtoFile {
    file: FileDescriptor,
    /// Nested ones too, in the order of their full names.
    messages: Vec<MessageDescriptor>,
    fields: Fields,
    /// By the full names of the messages that records have held.
    schemas: HashMap<String, Decoded<Arc<Schema>>>,
}

impl ProtoFile {
    pub fn compile(schema: &SchemaText) -> Decoded<Self> {
        let (file, fields) = descriptors::compile(schema)?;
        let mut messages: Vec<_> = file.parent_pool().all_messages().filter(|own| own.parent_file() == file).collect();
        messages.sort_by(|a, b| a.full_name().cmp(b.full_name()));
        Ok(Self { file, messages, fields, schemas: HashMap::new() })
    }

    /// The message's schema, and its content as JSON.
    pub fn read(&mut self, mut payload: &[u8], name: MessageName<'_>) -> Decoded<(Arc<Schema>, String)> {
        if payload.len() > MAX_PROTOBUF_BYTES {
            return Err(Fault::bad(format_args!("it is larger than the limit of {} MiB", MAX_PROTOBUF_BYTES >> 20)));
        }
        let descriptor =
            self.find(&mut payload, name).ok_or_else(|| Fault::bad("it names no message of its Protobuf schema"))?;
        let schema = self
            .schemas
            .entry(descriptor.full_name().to_owned())
            .or_insert_with(|| Ok(Arc::new(Schema::of_connect(&connect_schema::derive(&descriptor, &self.fields)?)?)));
        let (schema, is_debeziums) = (schema.clone()?, is_debeziums(&descriptor));
        let message = DynamicMessage::decode(descriptor, payload).map_err(Fault::bad)?;
        let mut writer = Writer::new(&self.fields, is_debeziums);
        writer.message(&message)?;
        Ok((schema, writer.out))
    }

    /// Takes the message's name off the payload, if it is there.
    fn find(&self, payload: &mut &[u8], name: MessageName<'_>) -> Option<MessageDescriptor> {
        match name {
            MessageName::Indexes => self.by_indexes(payload),
            MessageName::IndexesInHeader([]) | MessageName::NameInHeader(None) => self.file.messages().next(),
            MessageName::IndexesInHeader(mut indexes) => self.by_indexes(&mut indexes),
            MessageName::NameInHeader(Some(name)) => self.by_name(name),
            MessageName::NameOrIndexes => self.by_leading_name(payload).or_else(|| {
                let message = self.by_indexes(payload)?;
                self.by_leading_name(payload).or(Some(message))
            }),
            MessageName::GlueIndex => self.messages.get(usize::try_from(decode_varint(payload).ok()?).ok()?).cloned(),
        }
    }

    /// A count and as many indexes, one for each level of nesting, all in zigzag. A count of zero means the first.
    fn by_indexes(&self, bytes: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut next = || usize::try_from(decode_varint(bytes).ok().filter(|zigzag| zigzag % 2 == 0)? / 2).ok();
        let count = next()?;
        let mut message = self.file.messages().nth(if count == 0 { 0 } else { next()? })?;
        for _ in 1..count {
            let nested = message.child_messages().filter(|own| !own.is_map_entry()).nth(next()?)?;
            message = nested;
        }
        Some(message)
    }

    fn by_name(&self, name: &[u8]) -> Option<MessageDescriptor> {
        let named =
            self.messages.iter().filter(|own| own.full_name().as_bytes() == name || own.name().as_bytes() == name);
        named.min_by_key(|own| own.parent_message().is_some()).cloned()
    }

    /// Apicurio writes the name as the one field of a message, with its length in front.
    fn by_leading_name(&self, payload: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut rest = *payload;
        let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
        let (reference, rest) = rest.split_at_checked(length)?;
        let mut name = reference.strip_prefix(&[0x0A])?;
        decode_varint(&mut name).ok()?;
        self.by_name(name).inspect(|_| *payload = rest)
    }
}
