//! The forms that a Kafka key takes.

use std::sync::Arc;

use super::cursor::Cursor;
use super::fault::{Decoded, Fault, MAX_COLUMNS};
use super::message::{Body, Message, Schema};
use super::options::{Options, WHOLE_KEY_COLUMN};
use super::shape::Shape;
use crate::change::{Op, RecordFormat};

#[derive(Clone, Default, PartialEq)]
pub enum KeyForm {
    #[default]
    Absent,
    Whole,
    Fields(Vec<String>),
}

/// What tells one plan from another.
#[derive(Clone)]
pub struct PlanId {
    pub value: Option<Arc<Schema>>,
    pub key: Option<Arc<Schema>>,
    pub key_form: KeyForm,
}

pub fn text_as_json(text: &str) -> String {
    if text.parse::<i64>().is_ok_and(|number| number.to_string() == text) {
        text.to_owned()
    } else {
        serde_json::Value::from(text).to_string()
    }
}

/// StringConverter prints a struct as `Struct{id=1}`, which is not the value of the column that `key` names. The row
/// has that value, and only a tombstone that is itself the delete has to take it from the text.
pub fn readable_key<'a>(key: &'a [u8], op: Op, options: &Options) -> Option<&'a [u8]> {
    let Some(fields) = key.strip_prefix(b"Struct{").filter(|_| options.whole_key_column() != WHOLE_KEY_COLUMN) else {
        return Some(key);
    };
    let value = fields.strip_prefix(options.whole_key_column().as_bytes())?.strip_prefix(b"=")?.strip_suffix(b"}")?;
    // A comma may begin another field, and a quote would be read as JSON's.
    let is_plain = !value.iter().any(|byte| b",\"{".contains(byte));
    (op == Op::Tombstone && options.record_format != RecordFormat::Envelope && is_plain).then_some(value)
}

/// Whether the text is an object with exactly these members.
fn has_fields(text: &str, names: &[String]) -> bool {
    let (mut cursor, mut names) = (Cursor::new(text), names.iter());
    // The error only ends the reading.
    let read =
        cursor.members(
            |cursor, name| {
                if names.next().is_some_and(|own| *own == name) { cursor.pass() } else { Err(Fault::Outgrown) }
            },
        );
    read.is_ok() && cursor.end().is_ok() && names.next().is_none()
}

/// A key's body, and its form where that is not `known`.
pub fn key_form<'a>(
    key: Option<&'a Message<'_>>,
    known: Option<&KeyForm>,
) -> Decoded<(Option<Body<'a>>, Option<KeyForm>)> {
    let unless_known = |form: KeyForm| (known != Some(&form)).then_some(form);
    let Some(key) = key else { return Ok((None, unless_known(KeyForm::Absent))) };
    match (key.schema.as_ref().map(|schema| &schema.shape), key.body()) {
        (Some(_), body) if known.is_some() => Ok((Some(body), None)),
        (Some(Shape::Struct(fields)), body) => {
            Ok((Some(body), Some(KeyForm::Fields(fields.iter().map(|(name, _)| name.clone()).collect()))))
        }
        (None, Body::Json(text)) if text.trim_start().starts_with('{') => {
            if matches!(known, Some(KeyForm::Fields(known)) if has_fields(text, known)) {
                return Ok((Some(Body::Json(text)), None));
            }
            let mut names = Vec::new();
            let mut cursor = Cursor::new(text);
            cursor.members(|cursor, name| {
                names.push(name);
                if names.len() > MAX_COLUMNS { Err(Fault::too_many_columns()) } else { cursor.pass() }
            })?;
            cursor.end()?;
            Ok((Some(Body::Json(text)), Some(KeyForm::Fields(names.into_iter().map(String::from).collect()))))
        }
        (None, Body::Json(text)) => {
            let mut cursor = Cursor::new(text);
            let is_quoted = cursor.peek() == b'"' && cursor.skip().and_then(|_| cursor.end()).is_ok();
            Ok((Some(if is_quoted { Body::Json(text) } else { Body::Text(text) }), unless_known(KeyForm::Whole)))
        }
        (_, body) => Ok((Some(body), unless_known(KeyForm::Whole))),
    }
}
