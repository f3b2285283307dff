//! Makes a row of a text that holds a JSON object, with its nested objects as maps of texts.
//!
//! The types are those of Iceberg's JsonToMapTransform, which leaves out nulls, empty objects and empty arrays.

use std::borrow::Cow;

use super::field::{Field, Part, items, object, quoted, split};
use super::value::{java_number, text_of};
use crate::change::ColumnType;
use crate::change::number::exact_double;
use crate::decode::cursor::Cursor;
use crate::decode::fault::{Decoded, Fault};
use crate::decode::scalar::Scalar;
use crate::decode::shape::Shape;

/// With `is_one_column`, the whole object is one map, named `payload`.
pub fn parse<'a>(part: &Part<'_>, is_one_column: bool) -> Decoded<Part<'a>> {
    let text = part.fields.first().filter(|_| part.is_single).and_then(text_of);
    let text = text.ok_or_else(|| Fault::bad("it is not text"))?;
    let mut cursor = Cursor::new(&text);
    let json = cursor.skip()?;
    cursor.end()?;
    if !json.starts_with('{') {
        return Err(Fault::bad("it is not a JSON object"));
    }
    let mut fields = Vec::new();
    let mut add = |name: &str, json: &str, shape: Shape| -> Decoded<()> {
        let json = written(json, &shape)?;
        fields.push(Field::new(name.to_owned(), Some(Cow::Owned(shape)), json));
        Ok(())
    };
    if is_one_column {
        add("payload", json, map())?;
    } else {
        for member in split(json, None)? {
            if let Some(shape) = shape_of(&member.json)? {
                add(&member.name, &member.json, shape)?;
            }
        }
    }
    Ok(Part { fields, is_single: false, has_schema: true })
}

fn string() -> Shape {
    Shape::plain(ColumnType::String)
}

fn map() -> Shape {
    Shape::Map(Box::new(string()), Box::new(string()))
}

fn list(element: Shape) -> Shape {
    Shape::List(Box::new(element))
}

/// None for a value that is left out. `json` has been checked, which bounds its depth.
fn shape_of(json: &str) -> Decoded<Option<Shape>> {
    Ok(match Cursor::new(json).scalar()? {
        Scalar::Null => None,
        Scalar::Bool(_) => Some(Shape::plain(ColumnType::Boolean)),
        Scalar::Int(number) if i32::try_from(number).is_ok() => Some(Shape::plain(ColumnType::Int)),
        Scalar::Int(_) => Some(Shape::plain(ColumnType::Long)),
        Scalar::Number(text) if text.contains(['.', 'e', 'E']) => Some(Shape::plain(ColumnType::Double)),
        Scalar::Number(_) => Some(Shape::decimal(None, 0)),
        Scalar::Json(_) if json.starts_with('[') => element_shape(&items(json)?)?.map(list),
        Scalar::Json(_) => (!split(json, None)?.is_empty()).then(map),
        _ => Some(string()),
    })
}

/// Elements of several types become texts.
fn element_shape(elements: &[&str]) -> Decoded<Option<Shape>> {
    let Some((first, others)) = elements.split_first() else { return Ok(None) };
    let all_begin = |bracket: char| elements.iter().all(|json| json.starts_with(bracket));
    if all_begin('{') {
        return Ok(Some(map()));
    }
    let (shape, mut agree) = (shape_of(first)?, true);
    for other in others {
        agree = agree && shape_of(other)? == shape;
    }
    Ok(match (all_begin('['), agree) {
        (true, true) => shape,
        (true, false) => Some(list(string())),
        (false, true) => shape.or_else(|| Some(string())),
        (false, false) => Some(string()),
    })
}

fn written(json: &str, shape: &Shape) -> Decoded<String> {
    match shape {
        Shape::List(element) => array_of(json, |item| written(item, element)),
        Shape::Map(_, value) => object_of(json, |member| written(member, value)),
        Shape::Scalar(_, ColumnType::String) if !json.starts_with('"') => Ok(quoted(&compact(json)?)),
        _ => Ok(json.to_owned()),
    }
}

/// As Java's JSON library prints a value, but with all the digits of a number that a double cannot hold.
fn compact(json: &str) -> Decoded<String> {
    match Cursor::new(json).scalar()? {
        Scalar::Json(_) if json.starts_with('[') => array_of(json, compact),
        Scalar::Json(_) => object_of(json, compact),
        Scalar::Text(text) => Ok(quoted(&text)),
        Scalar::Number(text) if text.contains(['.', 'e', 'E']) => {
            Ok(exact_double(text).map_or_else(|| text.to_owned(), java_number::<f64>))
        }
        _ => Ok(json.to_owned()),
    }
}

fn array_of(json: &str, write: impl Fn(&str) -> Decoded<String>) -> Decoded<String> {
    let elements: Vec<String> = items(json)?.into_iter().map(write).collect::<Decoded<_>>()?;
    Ok(format!("[{}]", elements.join(",")))
}

fn object_of(json: &str, write: impl Fn(&str) -> Decoded<String>) -> Decoded<String> {
    let mut members = split(json, None)?;
    for member in &mut members {
        member.json = Cow::Owned(write(&member.json)?);
    }
    object(&members)
}
