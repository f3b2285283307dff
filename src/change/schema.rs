//! Iceberg schemas as columns, and back.

use std::sync::Arc;

use iceberg::spec::{ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type};

use super::defaults::value_of;
use super::kind::{Column, ColumnType, TypeSource};
use super::time::Unit;
use crate::error::{Error, Result};

// A field's doc records that its type is a guess, so the two change in one commit and survive a rename.
const INFERRED: &str = "Type inferred from JSON values";
const UNKNOWN: &str = "Type not known yet: only nulls so far";
const EMPTY: &str = "An object with no fields so far";
const UNITS: [(Unit, &str); 3] = [
    (Unit::Millis, "The source counts milliseconds"),
    (Unit::Micros, "The source counts microseconds"),
    (Unit::Nanos, "The source counts nanoseconds"),
];

pub fn columns_of(schema: &Schema) -> Result<Vec<Column>> {
    schema.as_struct().fields().iter().map(|field| column_of(field)).collect()
}

pub fn column_of(field: &NestedField) -> Result<Column> {
    let doc = field.doc.as_deref();
    let kind = kind_with_doc(&field.field_type, doc).map_err(|error| error.at(format!("column {:?}", field.name)))?;
    let type_source =
        if matches!(doc, Some(INFERRED | UNKNOWN | EMPTY)) { TypeSource::Inferred } else { TypeSource::Declared };
    let unit = UNITS.iter().find(|(_, text)| doc == Some(text)).map(|(unit, _)| *unit);
    let write_default = field.write_default.is_some().then(|| value_of(field, &kind, &|own| own.write_default.clone()));
    let write_default = write_default.map(|value| value.map_err(|error| error.to_string()));
    Ok(Column { name: field.name.clone(), kind, type_source, id: Some(field.id), unit, write_default })
}

/// Whether a field's doc is one of Frazil's notes on its type.
pub fn is_own_doc(doc: &str) -> bool {
    [INFERRED, UNKNOWN, EMPTY].contains(&doc) || UNITS.iter().any(|own| own.1 == doc)
}

pub fn kind_of(iceberg: &Type) -> Result<ColumnType> {
    kind_with_doc(iceberg, None)
}

fn kind_with_doc(iceberg: &Type, doc: Option<&str>) -> Result<ColumnType> {
    let inner = |field: &NestedField| kind_with_doc(&field.field_type, doc).map(Box::new);
    let unsupported = || Error::stop(format!("Frazil cannot read or write the type {iceberg}"));
    Ok(match iceberg {
        Type::Struct(fields) => {
            ColumnType::Struct(fields.fields().iter().map(|field| column_of(field)).collect::<Result<_>>()?)
        }
        Type::List(list) => ColumnType::List(inner(&list.element_field)?),
        Type::Map(map) => ColumnType::Map(inner(&map.key_field)?, inner(&map.value_field)?),
        Type::Primitive(PrimitiveType::String) if doc == Some(UNKNOWN) => ColumnType::Unknown,
        Type::Primitive(PrimitiveType::String) if doc == Some(EMPTY) => ColumnType::EmptyStruct,
        Type::Primitive(PrimitiveType::Decimal { precision, scale }) => ColumnType::Decimal {
            precision: (*precision).try_into().map_err(|_| unsupported())?,
            scale: (*scale).try_into().map_err(|_| unsupported())?,
        },
        Type::Primitive(PrimitiveType::Fixed(length)) => {
            ColumnType::Fixed((*length).try_into().map_err(|_| unsupported())?)
        }
        Type::Primitive(primitive) => {
            SIMPLE.iter().find(|(_, simple)| simple == primitive).ok_or_else(unsupported)?.0.clone()
        }
        _ => return Err(unsupported()),
    })
}

static SIMPLE: [(ColumnType, PrimitiveType); 14] = [
    (ColumnType::Boolean, PrimitiveType::Boolean),
    (ColumnType::Int, PrimitiveType::Int),
    (ColumnType::Long, PrimitiveType::Long),
    (ColumnType::Float, PrimitiveType::Float),
    (ColumnType::Double, PrimitiveType::Double),
    (ColumnType::Date, PrimitiveType::Date),
    (ColumnType::Time, PrimitiveType::Time),
    (ColumnType::TIMESTAMP, PrimitiveType::Timestamp),
    (ColumnType::TIMESTAMPTZ, PrimitiveType::Timestamptz),
    (ColumnType::Timestamp { zoned: false, nanos: true }, PrimitiveType::TimestampNs),
    (ColumnType::Timestamp { zoned: true, nanos: true }, PrimitiveType::TimestamptzNs),
    (ColumnType::String, PrimitiveType::String),
    (ColumnType::Uuid, PrimitiveType::Uuid),
    (ColumnType::Binary, PrimitiveType::Binary),
];

/// Iceberg allows neither floats nor nested values as identifier fields, or in equality deletes.
pub fn can_identify(kind: &ColumnType) -> bool {
    !kind.is_nested() && !matches!(kind, ColumnType::Float | ColumnType::Double)
}

/// Builds schemas, giving ids to the columns that have none.
pub struct SchemaBuilder<'a> {
    previous: Option<&'a Schema>,
    last_id: i32,
}

impl<'a> SchemaBuilder<'a> {
    pub fn new(previous: Option<&'a Schema>, last_id: i32) -> Self {
        Self { previous, last_id }
    }

    /// `required` and `identifiers` name top-level columns; everything else is optional.
    pub fn build(mut self, columns: &[Column], required: &[String], identifiers: &[String]) -> Result<Schema> {
        let mut fields = self.fields(columns);
        for field in fields.iter_mut() {
            field.required = required.contains(&field.name);
        }
        let identifier_ids: Vec<i32> =
            fields.iter().filter(|field| identifiers.contains(&field.name)).map(|field| field.id).collect();
        Ok(Schema::builder()
            .with_fields(fields.into_iter().map(Arc::new))
            .with_identifier_field_ids(identifier_ids)
            .build()?)
    }

    fn id(&mut self, known: Option<i32>) -> i32 {
        known.unwrap_or_else(|| {
            self.last_id += 1;
            self.last_id
        })
    }

    fn fields(&mut self, columns: &[Column]) -> Vec<NestedField> {
        // Level by level, as catalogs number the fields of a new table.
        let ids: Vec<i32> = columns.iter().map(|column| self.id(column.id)).collect();
        let field = |(column, id): (&Column, i32)| {
            let previous = self.previous.and_then(|schema| schema.field_by_id(id));
            let mut field = previous.map_or_else(
                || NestedField::optional(id, "", Type::Primitive(PrimitiveType::String)),
                |field| NestedField::clone(field),
            );
            *field.field_type = self.iceberg_type(&column.kind, previous.map(|field| &*field.field_type));
            (field.name, field.required) = (column.name.clone(), false);
            if column.type_source == TypeSource::Inferred || field.doc.as_deref().is_none_or(is_own_doc) {
                field.doc = doc_of(column).map(String::from);
            }
            field
        };
        columns.iter().zip(ids).map(field).collect()
    }

    fn part(&mut self, name: &str, kind: &ColumnType, previous: Option<&NestedFieldRef>) -> NestedFieldRef {
        let id = self.id(previous.map(|field| field.id));
        Arc::new(NestedField::new(
            id,
            name,
            self.iceberg_type(kind, previous.map(|field| &*field.field_type)),
            name == "key",
        ))
    }

    fn iceberg_type(&mut self, kind: &ColumnType, previous: Option<&Type>) -> Type {
        match kind {
            ColumnType::Struct(columns) => {
                Type::Struct(StructType::new(self.fields(columns).into_iter().map(Arc::new).collect()))
            }
            ColumnType::List(element) => Type::List(ListType::new(self.part(
                "element",
                element,
                if let Some(Type::List(list)) = previous { Some(&list.element_field) } else { None },
            ))),
            ColumnType::Map(key, value) => {
                let map = if let Some(Type::Map(map)) = previous { Some(map) } else { None };
                Type::Map(MapType::new(
                    self.part("key", key, map.map(|map| &map.key_field)),
                    self.part("value", value, map.map(|map| &map.value_field)),
                ))
            }
            flat => primitive_of(flat),
        }
    }
}

/// For a type that is not nested.
pub fn primitive_of(kind: &ColumnType) -> Type {
    match kind {
        ColumnType::Decimal { precision, scale } => {
            Type::Primitive(PrimitiveType::Decimal { precision: (*precision).into(), scale: (*scale).into() })
        }
        ColumnType::Fixed(length) => Type::Primitive(PrimitiveType::Fixed(length.unsigned_abs().into())),
        simple => Type::Primitive(
            SIMPLE
                .iter()
                .find(|(kind, _)| kind == simple)
                .map_or(PrimitiveType::String, |(_, primitive)| primitive.clone()),
        ),
    }
}

fn doc_of(column: &Column) -> Option<&'static str> {
    let mut innermost = &column.kind;
    while let ColumnType::List(element) = innermost {
        innermost = element;
    }
    match (innermost, column.type_source, column.unit) {
        (ColumnType::EmptyStruct, ..) => Some(EMPTY),
        (ColumnType::Unknown, TypeSource::Inferred, _) => Some(UNKNOWN),
        (_, TypeSource::Inferred, _) => Some(INFERRED),
        // Microseconds need no note, except where only the note says that a string is a time of day.
        (kind, _, Some(Unit::Micros)) if *kind != ColumnType::String => None,
        (.., unit) => UNITS.iter().find(|(own, _)| Some(*own) == unit).map(|(_, doc)| *doc),
    }
}
