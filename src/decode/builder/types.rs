//! Chooses a builder's type: from a schema, a table's column or a setting, or a wider one for values that outgrow it.

use super::{Builder, Values};
use crate::change::time::Unit;
use crate::change::{Column, ColumnType, TypeSource};
use crate::config::{TypeOverride, TypeSettings};
use crate::decode::fault::{Decoded, Fault};
use crate::decode::scalar::Meaning;
use crate::decode::shape::{Shape, kind_for};

impl Builder {
    /// For values that a schema describes. `existing` is the table's type for them.
    pub fn for_shape(shape: &Shape, existing: Option<&ColumnType>, types: &TypeSettings) -> Self {
        // A Kafka Connect sink converts values to the type that the table's column has, so that type is kept.
        let chosen = existing.filter(|kind| {
            matches!(
                kind,
                ColumnType::Date
                    | ColumnType::Time
                    | ColumnType::Timestamp { .. }
                    | ColumnType::Decimal { .. }
                    | ColumnType::Uuid
            )
        });
        if let (Shape::Scalar(Meaning::Plain, default), Some(kind), true) = (shape, chosen, types.like_connect) {
            return Self { declared: Some(default.clone()), ..Self::for_kind(kind, Unit::Millis, false) };
        }
        let (kind, children) = match shape {
            Shape::Either { ours, sinks } => {
                let shape = if types.like_connect && chosen.is_none() { sinks } else { ours };
                return Self::for_shape(shape, existing, types);
            }
            Shape::Scalar(meaning, default) => {
                return Self {
                    declared: Some(default.clone()),
                    ..Self::new(kind_for(*meaning, default, existing, types), *meaning, Vec::new())
                };
            }
            Shape::Struct(fields) if fields.is_empty() => (ColumnType::EmptyStruct, Vec::new()),
            Shape::Struct(fields) => {
                let known = if let Some(ColumnType::Struct(known)) = existing { known.as_slice() } else { &[] };
                let (mut columns, mut children) = (Vec::new(), Vec::new());
                for (name, shape) in fields {
                    // A field that the table has in another case is the same one, unless the source has both.
                    let is_twin = |own: &&Column| {
                        own.name.eq_ignore_ascii_case(name)
                            && fields.iter().filter(|(other, _)| other.eq_ignore_ascii_case(name)).count() == 1
                    };
                    let stored = known.iter().find(|own| own.name == *name).or_else(|| known.iter().find(is_twin));
                    let child = Self::for_shape(shape, stored.map(|own| &own.kind), types);
                    columns.push(Column::new(stored.map_or(name, |own| &own.name), child.kind.clone()));
                    children.push((name.clone(), child));
                }
                let empty = Self::new(ColumnType::Struct(columns), Meaning::Plain, Vec::new());
                return Self { values: Values::Struct(children), ..empty };
            }
            Shape::List(element) => {
                let child = Self::for_shape(
                    element,
                    if let Some(ColumnType::List(known)) = existing { Some(known) } else { None },
                    types,
                );
                (ColumnType::List(Box::new(child.kind.clone())), vec![child])
            }
            Shape::Map(key, value) => {
                let (known_key, known_value) = if let Some(ColumnType::Map(key, value)) = existing {
                    (Some(&**key), Some(&**value))
                } else {
                    (None, None)
                };
                let (key, value) = (Self::for_shape(key, known_key, types), Self::for_shape(value, known_value, types));
                (ColumnType::Map(Box::new(key.kind.clone()), Box::new(value.kind.clone())), vec![key, value])
            }
        };
        Self::new(kind, Meaning::Plain, children)
    }

    /// For JSON without a schema.
    pub fn for_kind(kind: &ColumnType, unit: Unit, inferred: bool) -> Self {
        let child = |kind: &ColumnType| Self::for_kind(kind, unit, inferred);
        let children = match kind {
            ColumnType::Struct(fields) => fields.iter().map(|field| child(&field.kind)).collect(),
            ColumnType::List(element) => vec![child(element)],
            ColumnType::Map(key, value) => vec![child(key), child(value)],
            _ => Vec::new(),
        };
        let meaning = match kind {
            ColumnType::Date => Meaning::Date,
            ColumnType::Time => Meaning::Time(unit),
            ColumnType::Timestamp { .. } => Meaning::Timestamp(unit),
            ColumnType::Binary | ColumnType::Fixed(_) => Meaning::Bytes,
            _ => Meaning::Plain,
        };
        Self { inferred, ..Self::new(kind.clone(), meaning, children) }
    }

    /// For JSON without a schema, in a column that a table has already.
    pub fn for_column(column: &Column) -> Self {
        let builder = Self::for_kind(
            &column.kind,
            column.unit.unwrap_or(Unit::Micros),
            column.type_source == TypeSource::Inferred,
        );
        match (&column.kind, column.unit) {
            (ColumnType::String, Some(unit)) => Self { meaning: Meaning::Time(unit), ..builder },
            _ => builder,
        }
    }

    /// For a column whose type is set. What the schema knows about its values outranks the setting's unit.
    pub fn for_setting(setting: &TypeOverride, shape: Option<&Shape>) -> Decoded<Self> {
        let mut builder = Self { base64: setting.base64, ..Self::for_kind(&setting.kind, setting.unit, false) };
        match shape {
            None => {}
            Some(Shape::Either { ours, .. }) => return Self::for_setting(setting, Some(&**ours)),
            Some(Shape::Scalar(meaning, default)) => {
                builder.meaning = if *meaning == Meaning::Plain { builder.meaning } else { *meaning };
                builder.declared = Some(default.clone());
            }
            Some(_) => {
                return Err(Fault::bad("`column_types` cannot change the type of a nested column; remove it there"));
            }
        }
        Ok(builder)
    }

    /// An inferred column at a wider type, with the values that it has. None where one of those would have to change.
    pub fn widened(self, kind: &ColumnType) -> Option<Self> {
        if self.kind == *kind {
            return Some(self);
        }
        let (mut wider, rows) = (Self::for_kind(kind, Unit::Micros, true), self.len());
        match (self.values, &mut wider.values) {
            (Values::Struct(fields), Values::Struct(wider_fields)) => {
                let mut fields = fields.into_iter();
                for (_, field) in wider_fields {
                    let narrower = fields.next().map_or_else(|| Self::nulls(&field.kind, rows), |(_, own)| own);
                    *field = narrower.widened(&field.kind)?;
                }
            }
            (Values::Repeated(offsets, mut parts), Values::Repeated(wider_offsets, wider_parts))
                if parts.len() == 1 =>
            {
                wider_parts[0] = parts.pop()?.widened(&wider_parts[0].kind)?;
                *wider_offsets = offsets;
            }
            _ => return (!self.valid.contains(&true)).then(|| Self::nulls(kind, rows)),
        }
        Some(Self { valid: self.valid, ..wider })
    }

    fn nulls(kind: &ColumnType, rows: usize) -> Self {
        let mut builder = Self::for_kind(kind, Unit::Micros, true);
        for _ in 0..rows {
            builder.push_null();
        }
        builder
    }
}
