//! A record's key or value, with its schema.

use std::borrow::Cow;
use std::sync::Arc;

use super::avro::Input;
use super::cursor::Cursor;
use super::declared::DeclaredFields;
use super::fault::{Decoded, Fault};
use super::scalar::Scalar;
use super::shape::Shape;
use super::wire::Wire;

pub struct Schema {
    pub name: String,
    pub shape: Shape,
    pub fields: DeclaredFields,
    /// Only for Avro.
    pub wire: Option<Wire>,
}

impl Schema {
    pub fn of_json(name: String, shape: Shape) -> Self {
        Self { name, shape, fields: DeclaredFields::default(), wire: None }
    }

    pub fn of_connect(schema: &serde_json::Value) -> Decoded<Self> {
        let (name, shape) = (schema["name"].as_str().unwrap_or_default().to_owned(), Shape::from_connect(schema, 0)?);
        Ok(Self { name, shape, fields: DeclaredFields::of_connect(schema), wire: None })
    }
}

pub struct Message<'a> {
    pub schema: Option<Arc<Schema>>,
    pub payload: Payload<'a>,
    pub is_from_registry: bool,
}

pub enum Payload<'a> {
    Json(Cow<'a, str>),
    Avro(Cow<'a, [u8]>),
}

/// A value that has not been read yet.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    Json(&'a str),
    Avro(&'a Wire, Input<'a>),
    /// Text outside any format, such as a key written by Connect's StringConverter.
    Text(&'a str),
}

impl<'a> Body<'a> {
    /// The member of that name, or else the one at that dotted path through JSON objects.
    pub fn member_at(self, path: &str) -> Option<Scalar<'a>> {
        self.member(path).or_else(|| {
            let (first, rest) = path.split_once('.')?;
            let Scalar::Json(inner) = self.member(first)? else { return None };
            Self::Json(inner).member_at(rest)
        })
    }

    /// One member of an object or a record. It reads no further than that.
    pub fn member(self, wanted: &str) -> Option<Scalar<'a>> {
        match self {
            Self::Json(text) => {
                let mut found = None;
                // The error only ends the search.
                let _ = Cursor::new(text).members(|cursor, name| {
                    if name != wanted {
                        return cursor.pass();
                    }
                    found = Some(cursor.scalar()?);
                    Err(Fault::Outgrown)
                });
                found
            }
            Self::Avro(wire, mut input) => {
                let Wire::Record(fields) = input.resolve(wire).ok()? else { return None };
                for (name, wire) in fields {
                    if name == wanted {
                        return input.scalar(wire).ok();
                    }
                    input.skip(wire).ok()?;
                }
                None
            }
            Self::Text(_) => None,
        }
    }
}

impl<'a> Message<'a> {
    pub fn json(schema: Option<Arc<Schema>>, text: &'a str) -> Self {
        Self { schema, payload: Payload::Json(text.into()), is_from_registry: false }
    }

    pub fn body(&self) -> Body<'_> {
        match (&self.payload, self.schema.as_ref().and_then(|schema| schema.wire.as_ref())) {
            (Payload::Avro(bytes), wire) => Body::Avro(wire.unwrap_or(&Wire::Null), Input::new(bytes)),
            (Payload::Json(text), _) => Body::Json(text),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.payload, Payload::Json(text) if text.trim() == "null")
    }
}
