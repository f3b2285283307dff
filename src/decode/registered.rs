//! The schemas from a registry that a topic's keys, or its values, have named.

use std::borrow::Cow;
use std::sync::Arc;

use hashbrown::HashMap;
use serde_json::Value;

use super::fault::{Decoded, Fault, MAX_SCHEMA_BYTES};
use super::framing::Frame;
use super::message::{Message, Payload, Schema};
use super::protobuf::ProtoFile;
use super::{avro_schema, json_schema};
use crate::change::{SchemaFormat, SchemaId, SchemaRequest, SchemaText, Side};

#[derive(Clone)]
enum Compiled {
    Avro(Arc<Schema>),
    /// Without a schema the types are inferred.
    Json(Option<Arc<Schema>>),
    Protobuf(ProtoFile),
}

fn compile(schema: &SchemaText) -> Decoded<Compiled> {
    if schema.text.len() + schema.references.iter().map(|(_, text)| text.len()).sum::<usize>() > MAX_SCHEMA_BYTES {
        return Err(Fault::schema_too_large());
    }
    let json = || -> Decoded<Value> {
        serde_json::from_str(&schema.text).map_err(|error| Fault::bad(format_args!("it is not JSON: {error}")))
    };
    let of_connect = |connect: Option<Value>| connect.map(|own| Schema::of_connect(&own).map(Arc::new)).transpose();
    Ok(match schema.format {
        SchemaFormat::Avro => Compiled::Avro(Arc::new(avro_schema::compile(schema)?)),
        SchemaFormat::Protobuf => Compiled::Protobuf(ProtoFile::compile(schema)?),
        SchemaFormat::JsonSchema => Compiled::Json(of_connect(json_schema::to_connect(&json()?)?)?),
        SchemaFormat::Connect => Compiled::Json(of_connect(Some(json()?))?),
    })
}

/// A failure has its cause, and how often it was met.
#[derive(Clone, Default)]
pub struct Registered(HashMap<SchemaId, Result<Compiled, (String, u64)>>);

impl Registered {
    /// `Err` means that the registry has no such schema.
    pub fn learn(&mut self, id: SchemaId, schema: Result<&SchemaText, &str>) {
        let compiled = match schema.map(compile) {
            Ok(Ok(compiled)) => Ok(compiled),
            Ok(Err(Fault::Bad(cause))) => Err(cause),
            Ok(Err(other)) => Err(format!("{other:?}")),
            Err(cause) => Err(cause.to_owned()),
        };
        // Corrupt records can name any number of ids, so few failed look-ups are kept.
        if self.0.values().filter(|known| known.is_err()).count() > 64 {
            self.forget_missing();
        }
        let misses = self.0.get(&id).and_then(|known| known.as_ref().err()).map_or(0, |(_, misses)| *misses);
        self.0.insert(id, compiled.map_err(|cause| (cause, misses)));
    }

    pub fn forget_missing(&mut self) {
        self.0.retain(|_, known| known.is_ok());
    }

    pub fn open<'a>(&mut self, frame: Frame<'a>, side: Side) -> Decoded<Message<'a>> {
        let needed = Fault::NeedsSchema(SchemaRequest { id: frame.id, side });
        let (schema, payload) = match self.0.get_mut(&frame.id) {
            None => return Err(needed),
            Some(Ok(Compiled::Avro(schema))) => (Some(schema.clone()), Payload::Avro(frame.payload)),
            Some(Ok(Compiled::Json(schema))) => {
                let text = match frame.payload {
                    Cow::Borrowed(bytes) => simdutf8::basic::from_utf8(bytes).ok().map(Cow::Borrowed),
                    Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
                };
                (schema.clone(), Payload::Json(text.ok_or_else(|| Fault::bad("it is not JSON in UTF-8"))?))
            }
            Some(Ok(Compiled::Protobuf(file))) => {
                let (schema, json) = file.read(&frame.payload, frame.message)?;
                (Some(schema), Payload::Json(json.into()))
            }
            Some(Err((cause, misses))) => {
                // A replica of the registry can lag, so it is asked again, at intervals that double.
                *misses += 1;
                let asks_again = *misses > 1 && misses.is_power_of_two();
                return Err(if asks_again { needed } else { Fault::bad(format_args!("{}: {cause}", frame.id)) });
            }
        };
        Ok(Message { schema, payload, is_from_registry: true })
    }
}
