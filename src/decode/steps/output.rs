//! Turns a row that has been through the steps into what the decoder reads: JSON, a schema and a key.

use std::collections::HashMap;
use std::sync::Arc;

use super::apply::Row;
use super::field::{Field, Part, Role, object, quoted, struct_of};
use super::shapes::{completed, leaf_count, merged};
use super::value::MILLIS_PER_DAY;
use crate::change::time::{Unit, format_millis, format_time};
use crate::change::{Column, ColumnType};
use crate::decode::declared::{DeclaredField, DeclaredFields};
use crate::decode::fault::{Decoded, Fault, MAX_SPARSE_COLUMNS};
use crate::decode::message::Schema;
use crate::decode::options::Options;
use crate::decode::shape::Shape;

/// Stands for key fields of which the row has none left. The decoder leaves a column out that only a key has.
const LOST_KEY: &str = r#"{"__lost_key":null}"#;

/// The schema of the decoder's current plan, which a new schema would end.
pub struct Schemas<'a> {
    pub last: Option<&'a Arc<Schema>>,
    pub is_envelope: bool,
    pub options: &'a Options,
}

impl Schemas<'_> {
    fn last_row(&self) -> Option<&Shape> {
        let shape = &self.last?.shape;
        if self.is_envelope { shape.field("after") } else { Some(shape) }
    }

    /// For a row whose types follow from its record's schema.
    pub fn declared(&self, row: &Part<'_>) -> Arc<Schema> {
        let is_same = |((name, shape), field): (&(String, Shape), &Field<'_>)| {
            field.name == name.as_str() && field.shape.as_deref() == Some(shape)
        };
        let fits =
            |own: &Shape| own.fields().len() == row.fields.len() && own.fields().iter().zip(&row.fields).all(is_same);
        match self.last.zip(self.last_row()) {
            Some((last, own)) if fits(own) => Arc::clone(last),
            _ => self.schema(struct_of(&row.fields), row),
        }
    }

    /// For a row whose types follow from its values. The schema grows, so that documents which differ share a batch.
    pub fn inferred(&self, mut shape: Shape, row: &Part<'_>) -> Arc<Schema> {
        if let Some((last, own)) = self.last.zip(self.last_row()) {
            match merged(own, &shape) {
                Some(both) if both == *own => return Arc::clone(last),
                Some(both) if leaf_count(&both) <= MAX_SPARSE_COLUMNS => shape = both,
                _ => {}
            }
        }
        let kind = |name: &str| self.options.known.get(self.options.column_name(name)).map(|column| &column.kind);
        let fields = shape.fields().iter().map(|(name, own)| (name.clone(), completed(own, kind(name))));
        self.schema(Shape::Struct(fields.collect()), row)
    }

    fn schema(&self, shape: Shape, row: &Part<'_>) -> Arc<Schema> {
        let mut declared = HashMap::new();
        for field in &row.fields {
            if let Some(own) = field.declared {
                declared.insert(field.name.to_string(), DeclaredField { default: own.default.clone(), ..*own });
            }
        }
        let (shape, fields) = if self.is_envelope {
            let envelope = Shape::Struct(vec![("after".to_owned(), shape)]);
            (envelope, DeclaredFields { of_row: declared, of_record: HashMap::new() })
        } else {
            (shape, DeclaredFields { of_record: declared, of_row: HashMap::new() })
        };
        Arc::new(Schema { name: String::new(), shape, fields, wire: None })
    }
}

/// Writes the times of a row without a schema as text. Returns the columns that the decoder must first be told of,
/// since it would infer strings.
pub fn spell_times(row: &mut Part<'_>, options: &Options) -> Decoded<Vec<Column>> {
    let mut new_columns = Vec::new();
    for field in row.fields.iter_mut().filter(|field| field.shape.is_some()) {
        let Ok(millis) = field.json.parse::<i64>() else { continue };
        let name = options.column_name(&field.name);
        let set = options.settings.column_types.get(name).map(|setting| &setting.kind);
        let text = match set.or_else(|| options.known.get(name).map(|column| &column.kind)) {
            None | Some(ColumnType::Unknown) => {
                new_columns.push(Column::new(name, ColumnType::TIMESTAMPTZ));
                format_millis(millis)
            }
            Some(ColumnType::Time) if (0..MILLIS_PER_DAY).contains(&millis) => {
                format_time(Unit::Millis.to_nanos(millis))
            }
            Some(ColumnType::Timestamp { .. } | ColumnType::Date | ColumnType::Time | ColumnType::String) => {
                format_millis(millis)
            }
            Some(other) => {
                return Err(Fault::Refused(format!(
                    "column {name:?} has the type {other}, and a step makes times for it; give it a type for those in `column_types`"
                )));
            }
        };
        field.json = quoted(&text).into();
    }
    Ok(new_columns)
}

/// The key, if the table's key is the Kafka key. It is made of the row's own fields, so it has their names and types,
/// and none of the values that the steps have hidden.
pub fn whole_key(row: &Row<'_>) -> Decoded<Option<String>> {
    let mut fields = Vec::new();
    for place in 0..row.key_width {
        let Some(field) = row.value.fields.iter().find(|field| field.role == Role::Key(place)) else {
            return Err(Fault::Refused(
                "after the steps of `layout` the row does not hold its Kafka key as it came; set the table's `key`, or the connector's id columns".into(),
            ));
        };
        fields.push(field.clone());
    }
    if fields.is_empty() { Ok(None) } else { object(&fields).map(Some) }
}

/// The table's key columns that follow from Debezium's key. For any other, the decoder asks for the old row.
pub fn stable_part(row: &Part<'_>, key: &[String], options: &Options) -> Decoded<String> {
    let is_wanted = |field: &&Field<'_>| {
        field.role != Role::Data && key.iter().any(|name| name == options.column_name(&field.name))
    };
    let fields: Vec<Field<'_>> = row.fields.iter().filter(is_wanted).cloned().collect();
    if fields.is_empty() { Ok(LOST_KEY.to_owned()) } else { object(&fields) }
}

/// MongoDB tells the id 1 from the id "1", and a column that holds both would not.
pub fn check_document_id(row: &Part<'_>, options: &Options) -> Decoded<()> {
    for field in row.fields.iter().filter(|field| matches!(field.role, Role::Key(_))) {
        let is_text = matches!(field.sink_shape(), Some(Shape::Scalar(_, ColumnType::String)));
        let known = options.known.get(options.column_name(&field.name));
        if let Some(column) = known.filter(|column| (column.kind == ColumnType::String) != is_text) {
            return Err(Fault::Undecided(format!(
                "its `_id` is not of the type of column {:?}, which is {}, so two documents could share a row; store this collection without `layout.documents`",
                column.name, column.kind
            )));
        }
    }
    Ok(())
}
