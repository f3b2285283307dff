//! One line of a `kcat -J` dump.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::usual_line::Head;
use crate::change::{Offset, PackedRecords};

/// Where a line's record belongs.
#[derive(Deserialize)]
pub struct Place<'a> {
    #[serde(borrow)]
    pub topic: Cow<'a, str>,
    pub partition: i32,
    pub offset: Offset,
    pub ts: Option<i64>,
    #[serde(default, deserialize_with = "is_present")]
    payload: bool,
    #[serde(default, deserialize_with = "is_present")]
    payload_base64: bool,
}

fn is_present<'de, D: Deserializer<'de>>(value: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(value).map(|_| true)
}

impl<'a> Place<'a> {
    /// A line that starts as kcat's do is checked only when its record is read.
    pub fn glance(line: &'a [u8]) -> Result<Self, serde_json::Error> {
        let Some(Head { topic, partition, offset, ts, .. }) = Head::parse(line) else { return Self::parse(line) };
        Ok(Self { topic: topic.into(), partition, offset, ts, payload: true, payload_base64: false })
    }

    pub fn parse(line: &'a [u8]) -> Result<Self, serde_json::Error> {
        let place: Self = serde_json::from_slice(line)?;
        let problem = match place {
            // Taking it for a tombstone would delete the row.
            Self { payload: false, payload_base64: false, .. } => "missing field `payload`",
            Self { partition: ..0, .. } | Self { offset: ..0 | Offset::MAX, .. } => {
                "`partition` or `offset` is out of range"
            }
            _ if !line.starts_with(b"{") => "expected an object",
            _ => return Ok(place),
        };
        Err(serde::de::Error::custom(problem))
    }
}

/// A string's bytes, which kcat writes as they are, valid UTF-8 or not.
struct Raw<'a>(Cow<'a, [u8]>);

impl<'de: 'a, 'a> Deserialize<'de> for Raw<'a> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl<'de> Visitor<'de> for Bytes {
            type Value = Cow<'de, [u8]>;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str("a string")
            }

            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
                Ok(bytes.into())
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
                Ok(bytes.to_vec().into())
            }
        }
        value.deserialize_bytes(Bytes).map(Raw)
    }
}

/// kcat writes names and values in one flat list; older versions write an object.
#[derive(Default)]
struct Headers<'a>(Vec<(Raw<'a>, Option<Raw<'a>>)>);

impl<'de: 'a, 'a> Deserialize<'de> for Headers<'a> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct Pairs;
        impl<'de> Visitor<'de> for Pairs {
            type Value = Headers<'de>;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str("a list of header names and values")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
                let mut headers = Vec::new();
                while let Some(name) = items.next_element()? {
                    headers.push((name, items.next_element()?.flatten()));
                }
                Ok(Headers(headers))
            }

            fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| members.next_entry().transpose()).collect::<Result<_, _>>().map(Headers)
            }
        }
        value.deserialize_any(Pairs)
    }
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a, T: Deserialize<'de>")]
struct Content<'a, T> {
    key: Option<T>,
    payload: Option<T>,
    key_base64: Option<Raw<'a>>,
    payload_base64: Option<Raw<'a>>,
    headers: Option<Headers<'a>>,
}

/// A key or payload that is written as JSON, not as a string of JSON.
fn unquoted(value: Option<&RawValue>) -> Result<Option<Raw<'_>>, serde_json::Error> {
    value
        .map(|value| {
            if value.get().starts_with('"') {
                serde_json::from_str(value.get())
            } else {
                Ok(Raw(value.get().as_bytes().into()))
            }
        })
        .transpose()
}

/// Why a line is no record. The parser's own message for a value of the wrong type quotes the value.
pub fn describe(error: &serde_json::Error) -> String {
    let text = error.to_string().replace(" at line 1 ", " at ");
    let problem = match text.rsplit_once(", expected ") {
        Some((_, expected)) if error.is_data() => format!("expected {expected}"),
        _ => text,
    };
    format!("it is not a record as `kcat -J` writes them: {problem}")
}

pub fn push_record(
    line: &[u8],
    offset: Offset,
    timestamp_ms: Option<i64>,
    records: &mut PackedRecords,
) -> Result<(), String> {
    let content = serde_json::from_slice::<Content<'_, Raw<'_>>>(line).or_else(|_| {
        let Content { key, payload, key_base64, payload_base64, headers } =
            serde_json::from_slice::<Content<'_, &RawValue>>(line)?;
        Ok(Content { key: unquoted(key)?, payload: unquoted(payload)?, key_base64, payload_base64, headers })
    });
    let content = content.map_err(|error| describe(&error))?;
    fn bytes<'a>(
        line: &[u8],
        text: Option<Raw<'a>>,
        encoded: Option<Raw<'_>>,
    ) -> Result<Option<Cow<'a, [u8]>>, String> {
        match (encoded, text) {
            (Some(encoded), _) => BASE64_STANDARD
                .decode(encoded.0)
                .map(|bytes| Some(bytes.into()))
                .map_err(|_| "key_base64 or payload_base64 is not valid base64".into()),
            // Scripts write Avro's bytes above 127 as escapes, which kcat never does, and which JSON reads as
            // characters.
            (None, Some(Raw(text))) if text.starts_with(&[0]) && line.is_ascii() && !text.is_ascii() => Err(
                "it has binary data in escapes from \\u0080 on, which can stand for bytes or for characters; write \
                     it as key_base64 or payload_base64"
                    .into(),
            ),
            (None, text) => Ok(text.map(|text| text.0)),
        }
    }
    let (key, payload) =
        (bytes(line, content.key, content.key_base64)?, bytes(line, content.payload, content.payload_base64)?);
    let headers = content.headers.unwrap_or_default();
    let headers = headers.0.iter().map(|(name, value)| (&*name.0, value.as_ref().map(|value| &*value.0)));
    records.push(offset, timestamp_ms, key.as_deref(), payload.as_deref(), headers);
    Ok(())
}
