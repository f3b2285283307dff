//! The values that an Iceberg field's defaults stand for.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, StructArray, new_null_array};
use iceberg::spec::{
    ListType, Literal, MapType, NestedField, NestedFieldRef, PrimitiveLiteral, Schema, StructType, Type,
};

use super::cast::cast;
use super::kind::{Column, ColumnType};
use super::time::Unit;
use crate::error::{Error, Result};

/// One row with the value that `literal_of` gives the field. A struct's value is that of each of its fields.
pub fn value_of(
    field: &NestedField,
    kind: &ColumnType,
    literal_of: &dyn Fn(&NestedField) -> Option<Literal>,
) -> Result<ArrayRef> {
    let Some(literal) = literal_of(field) else { return Ok(new_null_array(&kind.arrow_type(), 1)) };
    let text = match (&literal, kind, &*field.field_type) {
        (Literal::Struct(_), ColumnType::Struct(columns), Type::Struct(fields)) => {
            let child = |own: &Column| match own.id.and_then(|id| fields.field_by_id(id)) {
                Some(field) => value_of(field, &own.kind, literal_of),
                None => Ok(new_null_array(&own.kind.arrow_type(), 1)),
            };
            let children = columns.iter().map(child).collect::<Result<_>>()?;
            return Ok(Arc::new(StructArray::try_new(ColumnType::struct_fields(columns), children, None)?));
        }
        (Literal::Primitive(PrimitiveLiteral::Binary(bytes)), ..) => {
            base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
        }
        (Literal::Primitive(PrimitiveLiteral::Int(number)), ..) => number.to_string(),
        (Literal::Primitive(_), ..) => {
            let json = literal.try_into_json(&field.field_type)?;
            json.as_str().map_or_else(|| json.to_string(), String::from)
        }
        _ => {
            return Err(Error::stop(format!(
                "column {:?} has a list or a map as its default, which Frazil cannot apply; remove the default, and rewrite the table's files with an engine",
                field.name
            )));
        }
    };
    cast(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), kind, Unit::Micros)
}

fn field_with_defaults(field: &NestedField, from: &NestedField) -> NestedFieldRef {
    let field_type = match (&*field.field_type, &*from.field_type) {
        (Type::Struct(own), Type::Struct(theirs)) => Type::Struct(StructType::new(fields_with_defaults(own, theirs))),
        (Type::List(own), Type::List(theirs)) => {
            Type::List(ListType::new(field_with_defaults(&own.element_field, &theirs.element_field)))
        }
        (Type::Map(own), Type::Map(theirs)) => {
            Type::Map(MapType::new(own.key_field.clone(), field_with_defaults(&own.value_field, &theirs.value_field)))
        }
        (own, theirs) if own == theirs => own.clone(),
        _ => return Arc::new(field.clone()),
    };
    // A struct's default says only that it is not null. Its values are those of its fields.
    let write_default = match (&from.write_default, &field_type) {
        (Some(Literal::Struct(_)), Type::Struct(own)) => {
            Some(Literal::Struct(own.fields().iter().map(|_| None).collect()))
        }
        (default, _) => default.clone(),
    };
    Arc::new(NestedField { field_type: Box::new(field_type), write_default, ..field.clone() })
}

fn fields_with_defaults(fields: &StructType, from: &StructType) -> Vec<NestedFieldRef> {
    let field = |own: &NestedFieldRef| {
        from.field_by_name(&own.name).map_or_else(|| own.clone(), |theirs| field_with_defaults(own, theirs))
    };
    fields.fields().iter().map(field).collect()
}

/// `schema` with the `write-default` of each field of `from` that has the same name and type, at any depth.
pub fn with_write_defaults(schema: &Schema, from: &Schema) -> Result<Schema> {
    let builder = Schema::builder().with_fields(fields_with_defaults(schema.as_struct(), from.as_struct()));
    Ok(builder.with_identifier_field_ids(schema.identifier_field_ids()).build()?)
}
