//! Combines the types of documents, each of which has types only for the values that it holds.

use super::value::TIMESTAMP;
use crate::change::ColumnType;
use crate::decode::document::is_open;
use crate::decode::shape::Shape;

/// The type of a null, and of an empty array's elements.
pub fn open() -> Shape {
    Shape::plain(ColumnType::Unknown)
}

/// The type that holds the values of both, if there is one. It equals `own` where that is wide enough.
pub fn merged(own: &Shape, other: &Shape) -> Option<Shape> {
    Some(match (own, other) {
        _ if own == other || is_open(other) => own.clone(),
        _ if is_open(own) => other.clone(),
        (Shape::Scalar(_, ColumnType::Long), Shape::Scalar(_, ColumnType::Int)) => own.clone(),
        (Shape::Scalar(_, ColumnType::Int), Shape::Scalar(_, ColumnType::Long)) => other.clone(),
        (Shape::List(own), Shape::List(other)) => Shape::List(Box::new(merged(own, other)?)),
        (Shape::Struct(own), Shape::Struct(others)) => {
            let (mut fields, mut next) = (own.clone(), 0);
            for (name, shape) in others {
                // Fields nearly always come in the same order.
                let found = (next..own.len()).chain(0..next).find(|at| own[*at].0 == *name);
                if let Some(at) = found {
                    fields[at].1 = merged(&own[at].1, shape)?;
                    next = at + 1;
                } else {
                    fields.push((name.clone(), shape.clone()));
                }
            }
            Shape::Struct(fields)
        }
        _ => return None,
    })
}

pub fn leaf_count(shape: &Shape) -> usize {
    match shape {
        Shape::Struct(fields) => fields.iter().map(|(_, field)| leaf_count(field)).sum::<usize>().max(1),
        Shape::List(element) => leaf_count(element),
        _ => 1,
    }
}

/// Takes what is open from the table's type. A column of an open type is left out, so an empty array would be null.
pub fn completed(shape: &Shape, known: Option<&ColumnType>) -> Shape {
    match (shape, known) {
        (Shape::Struct(fields), Some(ColumnType::Struct(columns))) => {
            let kind = |name: &str| columns.iter().find(|column| column.name == name).map(|column| &column.kind);
            Shape::Struct(fields.iter().map(|(name, field)| (name.clone(), completed(field, kind(name)))).collect())
        }
        (Shape::List(element), Some(ColumnType::List(kind))) => {
            Shape::List(Box::new(completed(element, Some(&**kind))))
        }
        (_, Some(kind)) if is_open(shape) => of_kind(kind),
        _ => shape.clone(),
    }
}

fn of_kind(kind: &ColumnType) -> Shape {
    match kind {
        ColumnType::Struct(columns) => {
            Shape::Struct(columns.iter().map(|column| (column.name.clone(), of_kind(&column.kind))).collect())
        }
        ColumnType::List(element) => Shape::List(Box::new(of_kind(element))),
        ColumnType::Map(key, value) => Shape::Map(Box::new(of_kind(key)), Box::new(of_kind(value))),
        ColumnType::Timestamp { .. } => Shape::clone(&TIMESTAMP),
        ColumnType::Binary => Shape::BYTES,
        other => Shape::plain(other.clone()),
    }
}
