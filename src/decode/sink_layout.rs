//! Gives rows the layout of a Kafka Connect sink: which part of a record is the row, and what transforms add to it.
//!
//! For a layout with steps, `steps` does both, and only `finish` is called here.

use std::sync::Arc;

use super::added::{self, Cell, Noted};
use super::avro::Input;
use super::cursor::Cursor;
use super::fault::Decoded;
use super::message::{Body, Message};
use super::outline::Outline;
use super::wire::Wire;
use crate::change::time::Unit;
use crate::change::{ChangeBatch, Column, ColumnType, Op, Record, RecordFormat, cast};
use crate::config::{Fact, Mode, OnDelete, RowSource, SinkLayout, TableSettings};
use crate::error::Result;

pub struct Reshaper {
    layout: SinkLayout,
    upserts: bool,
    /// Whether the table's key is the Kafka key, whose fields must then be columns.
    needs_key_columns: bool,
    /// The values that are read from each record.
    paths: Vec<String>,
    /// The values noted from the record that is being decoded.
    latest: Option<Arc<Noted>>,
    /// One for each row of the open batch.
    rows: Vec<Arc<Noted>>,
}

impl Reshaper {
    pub fn new(settings: &TableSettings) -> Option<Self> {
        let (mut layout, upserts) = (settings.layout.clone()?, settings.mode == Some(Mode::Upsert));
        // Steps add their columns themselves, before a record is decoded.
        if layout.has_steps() {
            layout.added.clear();
        }
        let mut paths: Vec<String> = layout.added.iter().flat_map(|column| added::paths(&column.fact)).collect();
        paths.extend(layout.op_field.clone());
        paths.sort();
        paths.dedup();
        let needs_key_columns = upserts && settings.key.is_none();
        Some(Self { layout, upserts, needs_key_columns, paths, latest: None, rows: Vec::new() })
    }

    /// The rows that the batch has gained since the last call are those of the latest record.
    fn catch_up(&mut self, rows: usize) {
        if let Some(latest) = self.latest.as_ref().filter(|_| !self.layout.added.is_empty()) {
            self.rows.resize(rows, latest.clone());
        }
    }

    /// What the record is to the table; none if it is skipped. `rows` counts those of the open batch.
    pub fn reshape<'a>(
        &mut self,
        outline: Outline<'a>,
        value: &'a Message<'_>,
        record: &Record<'_>,
        rows: usize,
    ) -> Decoded<Option<Outline<'a>>> {
        self.catch_up(rows);
        let mut finder = Finder { wanted: &self.paths, path: String::new(), found: vec![Cell::Null; self.paths.len()] };
        match value.body() {
            _ if self.paths.is_empty() => {}
            Body::Json(text) | Body::Text(text) => finder.read_json(&mut Cursor::new(text))?,
            Body::Avro(wire, mut input) => finder.read_avro(wire, &mut input)?,
        }
        let keeps_key = self.layout.added.iter().any(|column| column.fact == Fact::KeyText);
        let noted = Noted {
            op: outline.op,
            values: finder.found,
            key: record.key.filter(|_| keeps_key).map(|key| String::from_utf8_lossy(key).into_owned()),
            schema: value.schema.clone(),
        };
        let marks_delete = self.layout.op_field.as_ref().is_some_and(|path| {
            noted.value(&self.paths, path).text().is_some_and(|op| op.trim_start().starts_with(['d', 'D']))
        });
        self.latest = Some(Arc::new(noted));
        if self.layout.rows == RowSource::Record || outline.record_format != RecordFormat::Envelope {
            let (op, before, after) = if marks_delete && self.upserts {
                (Op::Delete, Some(value.body()), None)
            } else {
                (Op::Create, None, Some(value.body()))
            };
            return Ok(Some(Outline { record_format: RecordFormat::Plain, op, before, after, ..outline }));
        }
        Ok(match (outline.op, self.layout.on_delete) {
            (Op::Truncate, OnDelete::Apply) if self.upserts => Some(outline),
            (Op::Truncate, _) | (Op::Delete, OnDelete::Skip) => None,
            (Op::Delete, OnDelete::Write) => {
                Some(Outline { op: Op::Create, after: outline.before, before: None, ..outline })
            }
            _ => Some(outline),
        })
    }

    /// Gives a finished batch its columns. `key_only` names those that the Kafka key has and the row lacks.
    pub fn finish(&mut self, batch: &mut ChangeBatch, key_only: &[String]) -> Result<()> {
        self.catch_up(batch.events.len());
        let rows = std::mem::take(&mut self.rows);
        if batch.record_format == RecordFormat::Unknown {
            return Ok(());
        }
        let added = added::columns(&self.layout, &self.paths, &rows, batch)?;
        let is_replaced = |name: &String| added.iter().any(|(column, _)| column.name == *name);
        let own = std::mem::take(&mut batch.columns).into_iter().zip(std::mem::take(&mut batch.arrays));
        let own: Vec<_> = own
            .filter(|(column, _)| self.needs_key_columns || !key_only.contains(&column.name))
            .filter(|(column, _)| !is_replaced(&column.name))
            .collect();
        for (column, array) in own.into_iter().chain(added) {
            if let Some(kind) = typed_part(&column.kind) {
                batch.arrays.push(cast(&array, &kind, Unit::Micros)?);
                batch.columns.push(Column { kind, ..column });
            }
        }
        Ok(())
    }
}

/// A Kafka Connect sink makes no column or field for what has only been null.
fn typed_part(kind: &ColumnType) -> Option<ColumnType> {
    match kind {
        ColumnType::Unknown => None,
        ColumnType::List(element) => Some(ColumnType::List(Box::new(typed_part(element)?))),
        ColumnType::Struct(fields) => {
            let typed = |field: &Column| Some(Column { kind: typed_part(&field.kind)?, ..field.clone() });
            let fields: Vec<Column> = fields.iter().filter_map(typed).collect();
            (!fields.is_empty()).then_some(ColumnType::Struct(fields))
        }
        other => Some(other.clone()),
    }
}

/// Picks single values out of a record, by their dotted paths.
struct Finder<'a> {
    wanted: &'a [String],
    path: String,
    found: Vec<Cell>,
}

enum Step {
    Take(usize),
    Descend,
    Pass,
}

impl Finder<'_> {
    /// Moves to the member `name` of the struct whose path, with its final dot, has `parent` bytes.
    fn step(&mut self, parent: usize, name: &str) -> Step {
        self.path.truncate(parent);
        self.path.push_str(name);
        if let Some(at) = self.wanted.iter().position(|wanted| *wanted == self.path) {
            return Step::Take(at);
        }
        self.path.push('.');
        if self.wanted.iter().any(|wanted| wanted.starts_with(&self.path)) { Step::Descend } else { Step::Pass }
    }

    fn read_json(&mut self, cursor: &mut Cursor<'_>) -> Decoded<()> {
        if cursor.peek() != b'{' {
            return cursor.skip().map(drop);
        }
        let parent = self.path.len();
        cursor.members(|cursor, name| match self.step(parent, &name) {
            Step::Take(at) => cursor.scalar().map(|value| self.found[at] = Cell::of(&value)),
            Step::Descend => self.read_json(cursor),
            Step::Pass => cursor.skip().map(drop),
        })
    }

    fn read_avro<'a>(&mut self, wire: &'a Wire, input: &mut Input<'a>) -> Decoded<()> {
        let wire = input.resolve(wire)?;
        let Wire::Record(fields) = wire else { return input.skip(wire) };
        let parent = self.path.len();
        for (name, wire) in fields {
            match self.step(parent, name) {
                Step::Take(at) => self.found[at] = Cell::of(&input.scalar(wire)?),
                Step::Descend => self.read_avro(wire, input)?,
                Step::Pass => input.skip(wire)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::decode::harness::Harness;

    fn rows(layout: &str, ops: &[&str]) -> Vec<serde_json::Value> {
        let mut harness = Harness::new(&format!("[defaults]\nmode = 'append'\n[defaults.layout]\n{layout}"), "");
        for op in ops {
            let row = if *op == "d" { "before" } else { "after" };
            let source = r#""source":{"db":"shop","schema":"public","table":"orders","xmin":null}"#;
            let value = format!(r#"{{"{row}":{{"id":7}},{source},"op":"{op}","ts_ms":5}}"#);
            assert_eq!(harness.feed(Some(br#"{"id":7}"#), Some(value.as_bytes())).is_ok(), *op != "x");
            harness.feed(Some(br#"{"id":7}"#), None).unwrap();
        }
        harness.rows().iter().map(|(_, row)| serde_json::from_str(row).unwrap()).collect()
    }

    #[test]
    fn added_columns_follow_their_records_past_bad_ones() {
        let layout = "rows = 'unwrapped'\nadded = ['c.op = change', 'c.ts = ts', 'c.at = offset', \
                      'c.to = source:x.{db}_{table}', 'c.key = key', 'gone = deleted']";
        let expected = [("I", 0, "false"), ("U", 4, "false"), ("D", 6, "true")].map(|(op, at, gone)| {
            let added = serde_json::json!({"op": op, "ts": 5, "at": at, "to": "x.public_orders", "key": {"id": 7}});
            serde_json::json!({"id": 7, "c": added, "gone": gone})
        });
        assert_eq!(rows(layout, &["r", "x", "u", "d", "t"]), expected);
    }

    #[test]
    fn a_record_keeps_its_envelope_without_the_fields_that_were_only_null() {
        let source = serde_json::json!({"db": "shop", "schema": "public", "table": "orders"});
        let expected = serde_json::json!({"after": {"id": 7}, "source": source, "op": "c", "ts_ms": 5});
        assert_eq!(rows("rows = 'record'", &["c"]), [expected]);
    }

    #[test]
    fn deletes_can_be_skipped() {
        assert_eq!(rows("rows = 'unwrapped'\non_delete = 'skip'", &["c", "d"]), [serde_json::json!({"id": 7})]);
    }
}
