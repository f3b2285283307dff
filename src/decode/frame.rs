//! Tells a message's format from its first bytes, and finds its schema.

use std::sync::Arc;

use super::cursor::Cursor;
use super::fault::{Decoded, Fault, MAX_MESSAGE_BYTES, MAX_SCHEMA_BYTES};
use super::framing;
use super::message::{Body, Message, Schema};
use super::registered::Registered;
use crate::change::{Record, Side};
use crate::config::Framing;

/// A topic alternates between few schemas, even while its partitions lag behind each other.
const RECENT_JSON_SCHEMAS: usize = 8;

/// The schemas of a topic's keys, or of its values.
#[derive(Clone)]
pub struct Framer {
    side: Side,
    framing: Option<Framing>,
    /// Each with the bytes that come before the payload, so that a repeated schema is compared and not parsed.
    json: Vec<(Vec<u8>, Option<Arc<Schema>>)>,
    pub registered: Registered,
}

impl Framer {
    pub fn new(side: Side, framing: Option<Framing>) -> Self {
        Self { side, framing, json: Vec::new(), registered: Registered::default() }
    }

    pub fn open<'a>(&mut self, bytes: &'a [u8], record: &Record<'a>) -> Decoded<Message<'a>> {
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(Fault::too_large());
        }
        match framing::frame(bytes, record, self.side, self.framing)? {
            Some(frame) => self.registered.open(frame, self.side),
            None => self.open_json(bytes),
        }
    }

    fn open_json<'a>(&mut self, bytes: &'a [u8]) -> Decoded<Message<'a>> {
        let utf8 = |bytes: &'a [u8]| {
            simdutf8::basic::from_utf8(bytes)
                .map_err(|_| Fault::bad("it is neither JSON in UTF-8 nor in a schema registry's framing"))
        };
        for (head, schema) in self.json.iter().rev() {
            if let Some(payload) = bytes.strip_prefix(&**head).and_then(|rest| rest.trim_ascii_end().strip_suffix(b"}"))
            {
                return Ok(Message::json(schema.clone(), utf8(payload)?));
            }
        }
        let text = utf8(bytes)?.trim_start_matches('\u{feff}');
        let Some((schema_text, payload)) = unwrap_connect(text, self.side == Side::Key)? else {
            return Ok(Message::json(None, text));
        };
        if schema_text.len() > MAX_SCHEMA_BYTES {
            return Err(Fault::schema_too_large());
        }
        if !text.as_bytes().as_ptr_range().contains(&schema_text.as_ptr()) {
            return Ok(Message::json(None, payload));
        }
        let payload_start = payload.as_ptr().addr() - bytes.as_ptr().addr();
        let head =
            if schema_text.as_ptr() < payload.as_ptr() { &bytes[..payload_start] } else { schema_text.as_bytes() };
        if let Some((_, schema)) = self.json.iter().find(|(known, _)| **known == *head) {
            return Ok(Message::json(schema.clone(), payload));
        }
        let document: serde_json::Value =
            serde_json::from_str(schema_text).map_err(|error| Fault::bad(format_args!("its schema: {error}")))?;
        let schema = match &document {
            serde_json::Value::Null => None,
            _ if document["type"].is_string() => Some(Arc::new(Schema::of_connect(&document)?)),
            _ => return Ok(Message::json(None, text)),
        };
        if self.json.len() == RECENT_JSON_SCHEMAS {
            self.json.remove(0);
        }
        self.json.push((head.into(), schema.clone()));
        Ok(Message::json(schema, payload))
    }
}

/// The two members of `{"schema": …, "payload": …}`, if the text is just that. Some producers leave `schema` out,
/// around an envelope or its key.
fn unwrap_connect(text: &str, is_key: bool) -> Decoded<Option<(&str, &str)>> {
    let first = text.trim_start().strip_prefix('{').map(str::trim_start).unwrap_or_default();
    if !first.starts_with("\"schema\"") && !first.starts_with("\"payload\"") {
        return Ok(None);
    }
    let (mut schema, mut payload, mut others) = (None, None, false);
    let mut cursor = Cursor::new(text);
    cursor.members(|cursor, name| {
        match &*name {
            "schema" if cursor.peek() == b'{' => schema = Some(cursor.skip_schema()?),
            "schema" => schema = Some(cursor.skip()?),
            "payload" => payload = Some(cursor.skip()?),
            _ => others |= !cursor.skip()?.is_empty(),
        }
        Ok(())
    })?;
    cursor.end()?;
    let is_wrapped = |payload: &str| {
        payload.starts_with('{')
            && (is_key || ["op", "source"].iter().all(|name| Body::Json(payload).member(name).is_some()))
    };
    let schema = schema.or_else(|| payload.filter(|payload| !others && is_wrapped(payload)).map(|_| "null"));
    Ok(schema.zip(payload).filter(|_| !others))
}
