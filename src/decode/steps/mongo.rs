//! Gives fields and types to MongoDB's documents, which Debezium sends as text in Extended JSON.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::field::{Field, Part, items, object, split, struct_of};
use super::shapes::{leaf_count, merged, open};
use super::value::{TIMESTAMP, double_json, text_of};
use crate::change::ColumnType;
use crate::change::time::parse_timestamp_nanos;
use crate::config::Arrays;
use crate::decode::cursor::Cursor;
use crate::decode::fault::{Decoded, Fault, MAX_COLUMNS};
use crate::decode::scalar::Scalar;
use crate::decode::shape::Shape;

/// A value's type, and its JSON under that type.
type Typed = (Shape, String);

/// Replaces an envelope's `before` and `after`, and its key's `id`.
pub fn parse_documents<'a>(envelope: &mut Part<'a>, key: &mut Part<'a>, arrays: Arrays) -> Decoded<()> {
    if !envelope.has_schema || envelope.field("after").is_none() {
        return Err(Fault::bad("it is not an envelope with a schema, as `layout.documents` needs"));
    }
    let documents = envelope.fields.iter_mut().filter(|field| field.name == "before" || field.name == "after");
    for field in documents.chain(key.fields.iter_mut().filter(|field| field.name == "id")) {
        let text = if field.is_null() { Some("null".to_owned()) } else { text_of(field) };
        let text = text.ok_or_else(|| field.fault("it is not a document's text"))?;
        let text = with_valid_numbers(&text);
        let mut cursor = Cursor::new(&text);
        let parsed = cursor.skip().and_then(|json| cursor.end().and_then(|()| typed(json, arrays)));
        let (shape, json) = parsed.map_err(|fault| fault.within(format_args!("its `{}`", field.name)))?;
        field.set(Some(Cow::Owned(shape)), json);
    }
    Ok(())
}

/// Debezium writes `NaN` and the infinities bare, which JSON does not allow.
fn with_valid_numbers(text: &str) -> Cow<'_, str> {
    static STRING_OR_WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid"));
    if !text.contains("NaN") && !text.contains("Infinity") {
        return Cow::Borrowed(text);
    }
    STRING_OR_WORD.replace_all(text, |found: &Captures<'_>| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        word => format!("{{\"$numberDouble\":\"{word}\"}}"),
    })
}

/// `json` has been checked, which bounds its depth.
fn typed(json: &str, arrays: Arrays) -> Decoded<Typed> {
    let kind = match Cursor::new(json).scalar()? {
        Scalar::Null => ColumnType::Unknown,
        Scalar::Bool(_) => ColumnType::Boolean,
        Scalar::Int(number) if i32::try_from(number).is_ok() => ColumnType::Int,
        Scalar::Int(_) => ColumnType::Long,
        Scalar::Number(_) => ColumnType::Double,
        Scalar::Json(_) if json.starts_with('[') => return array(&items(json)?, arrays),
        Scalar::Json(_) => {
            let members = split(json, None)?;
            return special(&members).map_or_else(|| document(members, arrays), Ok);
        }
        _ => ColumnType::String,
    };
    Ok((Shape::plain(kind), json.to_owned()))
}

fn document(mut members: Vec<Field<'_>>, arrays: Arrays) -> Decoded<Typed> {
    for member in &mut members {
        let (shape, json) = typed(&member.json, arrays)?;
        member.set(Some(Cow::Owned(shape)), json);
    }
    Ok((struct_of(&members), object(&members)?))
}

fn array(elements: &[&str], arrays: Arrays) -> Decoded<Typed> {
    if arrays == Arrays::Structs {
        // One more than the limit is enough to be refused.
        let numbered = elements.iter().take(MAX_COLUMNS + 1).enumerate();
        return document(numbered.map(|(place, json)| Field::new(format!("_{place}"), None, *json)).collect(), arrays);
    }
    let (mut shape, mut texts) = (open(), Vec::new());
    for element in elements {
        let (own, json) = typed(element, arrays)?;
        if own != shape {
            shape = merged(&shape, &own).ok_or_else(|| {
                Fault::bad(
                    "an array has values of several types; set documents = \"structs\", or a connector's array_handling_mode to document",
                )
            })?;
            if leaf_count(&shape) > MAX_COLUMNS {
                return Err(Fault::too_many_columns());
            }
        }
        texts.push(json);
    }
    Ok((Shape::List(Box::new(shape)), format!("[{}]", texts.join(","))))
}

/// An object that stands for one of BSON's own types, in Extended JSON's older form or its newer.
fn special(members: &[Field<'_>]) -> Option<Typed> {
    let (first, second) = (members.first().filter(|_| members.len() <= 2)?, members.get(1));
    let inner = |name: &str| first.members().ok().into_iter().flatten().find(|own| own.name == name);
    let is_text = first.json.starts_with('"');
    let time = |millis: i64| (Shape::clone(&TIMESTAMP), millis.to_string());
    let pattern = |regex: &Field<'_>, options: &Field<'_>| {
        let text = |name: &str| (name.to_owned(), Shape::plain(ColumnType::String));
        let json = format!("{{\"regex\":{},\"options\":{}}}", regex.json, options.json);
        (Shape::Struct(vec![text("regex"), text("options")]), json)
    };
    Some(match (&*first.name, second.map(|own| &*own.name)) {
        ("$oid" | "$numberDecimal" | "$code" | "$symbol", None) if is_text => {
            (Shape::plain(ColumnType::String), first.json.to_string())
        }
        ("$numberInt", None) => (Shape::plain(ColumnType::Int), whole_number(first)?.to_string()),
        ("$numberLong", None) => (Shape::plain(ColumnType::Long), whole_number(first)?.to_string()),
        ("$numberDouble", None) => {
            let number: f64 = text_of(first)?.parse().ok()?;
            (Shape::plain(ColumnType::Double), double_json(number))
        }
        ("$date", None) if is_text => {
            time(i64::try_from(parse_timestamp_nanos(&text_of(first)?)?.div_euclid(1_000_000)).ok()?)
        }
        ("$date", None) => time(whole_number(first).or_else(|| whole_number(&inner("$numberLong")?))?),
        ("$timestamp", None) => time(whole_number(&inner("t")?)?.checked_mul(1000)?),
        ("$binary", Some("$type")) => (Shape::BYTES, first.json.to_string()),
        ("$binary", None) => (Shape::BYTES, inner("base64")?.json.to_string()),
        ("$regex", Some("$options")) => pattern(first, second?),
        ("$regularExpression", None) => pattern(&inner("pattern")?, &inner("options")?),
        _ => return None,
    })
}

fn whole_number(field: &Field<'_>) -> Option<i64> {
    field.json.trim_matches('"').parse().ok()
}
