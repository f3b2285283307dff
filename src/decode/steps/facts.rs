//! The step that adds fields: a record's place in Kafka, its key, and values of its envelope.

use std::borrow::Cow;

use super::field::{Field, Part, Role, object, quoted, struct_of};
use super::value::{TIMESTAMP, plain, text_of};
use crate::change::{ColumnType, Op, Record};
use crate::config::{AddedColumn, Fact};
use crate::decode::fault::Decoded;

pub struct Facts<'a> {
    pub record: &'a Record<'a>,
    pub partition: i32,
    /// The envelope that the row came out of, with its operation.
    pub envelope: Option<(&'a Part<'a>, Op)>,
    pub has_schema: bool,
}

impl<'a> Facts<'a> {
    /// `topic` and `key` are as the earlier steps have left them.
    pub fn fields(&self, columns: &'a [AddedColumn], topic: &str, key: &Part<'a>) -> Decoded<Vec<Field<'a>>> {
        let mut added = Vec::new();
        for group in columns.chunk_by(|a, b| a.parent.is_some() && a.parent == b.parent) {
            if self.envelope.is_none() && group.iter().any(|column| column.needs_envelope) {
                continue;
            }
            let mut fields = Vec::new();
            for column in group {
                fields.extend(self.field(column, topic, key)?);
            }
            match group.first().and_then(|column| column.parent.as_deref()) {
                Some(parent) if !fields.is_empty() => {
                    let shape = self.has_schema.then(|| Cow::Owned(struct_of(&fields)));
                    added.push(Field::new(parent, shape, object(&fields)?));
                }
                _ => added.extend(fields),
            }
        }
        Ok(added)
    }

    fn field(&self, column: &'a AddedColumn, topic: &str, key: &Part<'a>) -> Decoded<Option<Field<'a>>> {
        let name = column.name.as_str();
        let text = |value: Option<&str>| {
            Field::new(name, Some(plain(ColumnType::String)), value.map_or_else(|| "null".to_owned(), quoted))
        };
        let number = |kind: ColumnType, value: Option<i64>| {
            Field::new(name, Some(plain(kind)), value.map_or_else(|| "null".to_owned(), |own| own.to_string()))
        };
        let time =
            |millis: Option<i64>| Field { shape: Some(Cow::Borrowed(&*TIMESTAMP)), ..number(ColumnType::Long, millis) };
        let op = self.envelope.map(|(_, op)| op);
        let mut field = match &column.fact {
            Fact::Change if op == Some(Op::Update) => text(Some("U")),
            Fact::Change => text(Some(if op == Some(Op::Delete) { "D" } else { "I" })),
            Fact::Deleted => text(Some(if op == Some(Op::Delete) { "true" } else { "false" })),
            Fact::Ts => time(self.of_envelope("ts_ms")?.and_then(|own| own.json.parse().ok())),
            // A struct with a schema cannot hold a key without one. Without a schema the sinks keep only an object.
            Fact::Key if key.is_null() || (if self.has_schema { !key.has_schema } else { key.is_single }) => {
                return Ok(None);
            }
            Fact::Key => key.joined(name)?,
            Fact::KeyText => text(self.record.key.map(String::from_utf8_lossy).as_deref()),
            Fact::Field(path) => match self.of_envelope(path)? {
                Some(own) => Field::new(name, own.shape, own.json),
                None => return Ok(None),
            },
            Fact::Source(template) => text(self.source(template)?.as_deref()),
            Fact::Topic => text(Some(topic)),
            Fact::Partition => number(ColumnType::Int, Some(i64::from(self.partition))),
            Fact::Offset => number(ColumnType::Long, Some(self.record.offset)),
            Fact::Timestamp => time(self.record.timestamp_ms),
            Fact::TimestampMs => number(ColumnType::Long, self.record.timestamp_ms),
            Fact::Text(value) => text(Some(value.as_str())),
        };
        if !self.has_schema {
            field.shape = None;
        }
        let names_source = |path: &str| ["source.name", "source.db", "source.schema", "source.table"].contains(&path);
        field.role = match &column.fact {
            Fact::Topic | Fact::Text(_) | Fact::Source(_) | Fact::KeyText => Role::Stable,
            Fact::Field(path) if names_source(path) => Role::Stable,
            _ => Role::Data,
        };
        Ok(Some(field))
    }

    fn of_envelope(&self, path: &str) -> Decoded<Option<Field<'a>>> {
        self.envelope.map_or(Ok(None), |(envelope, _)| envelope.descend(path.split('.')))
    }

    fn source(&self, template: &str) -> Decoded<Option<String>> {
        let Some(source) = self.of_envelope("source")? else { return Ok(None) };
        let source = Part::of(&source, self.has_schema)?;
        let first = |names: [&str; 2]| names.into_iter().find_map(|name| text_of(source.field(name)?));
        let names = first(["schema", "db"]).zip(first(["table", "collection"]));
        Ok(names.map(|(db, table)| template.replace("{db}", &db).replace("{table}", &table)))
    }
}
