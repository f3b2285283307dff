//! Applies a layout's steps, which do what Kafka Connect's transforms do, to one record at a time.
//!
//! A record is rewritten before it is decoded. The decoder thus sees only the table's own columns, a value that a step
//! removes is never in a batch, and a record that fails a step is a bad record like any other.

mod apply;
mod convert;
mod facts;
mod field;
mod from_avro;
mod json_map;
mod mongo;
mod output;
mod rewrite;
mod shapes;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;
use std::sync::Arc;

use self::apply::{Outcome, choose};
use self::field::{Field, quoted};
use self::rewrite::{Input, Rewritten, rewrite, stores_key};
use super::Decoder;
use super::cursor::Cursor;
use super::fault::{Decoded, Fault, MAX_MESSAGE_BYTES};
use super::message::{Body, Message, Schema};
use super::options::default_mode;
use super::outline::Outline;
use super::shape::Shape;
use crate::change::{ColumnType, Flag, Op, Record, RecordFormat, Records, TopicPartition};
use crate::config::{Action, Mode, OnDelete, RowSource, SinkLayout};

impl Decoder {
    #[inline]
    pub(super) fn has_steps(&self) -> bool {
        self.reshaper.is_some() && self.options.settings.layout.as_ref().is_some_and(SinkLayout::has_steps)
    }

    /// Deals with a record whose value is not to be parsed, since it is skipped or taken as text. None for any other.
    pub(super) fn decode_unparsed(&mut self, at: &TopicPartition, record: &Record<'_>) -> Option<Decoded<()>> {
        let layout = self.options.settings.layout.as_ref()?;
        if choose(&layout.steps, &at.topic, record).is_none() {
            return Some(Ok(()));
        }
        let bytes = record.value.filter(|_| layout.rows == RowSource::Text)?;
        Some(self.decode_text(at, record, bytes))
    }

    fn decode_text(&mut self, at: &TopicPartition, record: &Record<'_>, bytes: &[u8]) -> Decoded<()> {
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(Fault::too_large());
        }
        let json = quoted(simdutf8::basic::from_utf8(bytes).map_err(|_| Fault::bad("it is not text in UTF-8"))?);
        let schema = Arc::new(Schema::of_json(String::new(), Shape::plain(ColumnType::String)));
        self.decode_with_steps(at, record, Outline::of_key(Op::Create), &Message::json(Some(schema), &json))
    }

    pub(super) fn decode_with_steps(
        &mut self,
        at: &TopicPartition,
        record: &Record<'_>,
        outline: Outline<'_>,
        value: &Message<'_>,
    ) -> Decoded<()> {
        let settings = Arc::clone(&self.options.settings);
        let Some(layout) = &settings.layout else { return Ok(()) };
        let Some(steps) = choose(&layout.steps, &at.topic, record) else { return Ok(()) };
        let upserts = settings.mode == Some(Mode::Upsert);
        let unwraps = layout.rows == RowSource::Unwrapped
            && outline.record_format == RecordFormat::Envelope
            && !steps.iter().any(|chosen| matches!(chosen.step.action, Action::KeepEnvelope));
        let op = match (outline.op, layout.on_delete) {
            _ if !unwraps => Op::Create,
            (Op::Truncate, OnDelete::Apply) if upserts => return self.add_outline(at, record, &outline, None),
            (Op::Truncate, _) | (Op::Delete, OnDelete::Skip) => return Ok(()),
            (Op::Delete, OnDelete::Write) => Op::Create,
            (op, _) => op,
        };
        // A plain record's key can be any bytes, so it is only read where it is needed.
        let replaces_key = steps.iter().any(|chosen| matches!(chosen.step.action, Action::KeyFrom(_)));
        let reads_key = stores_key(layout)
            || layout.documents.is_some()
            || (upserts && (unwraps || (settings.key.is_none() && !replaces_key)));
        let key = record.key.filter(|_| reads_key).map(|bytes| self.keys.open(bytes, record)).transpose();
        let key = key.map_err(|fault| fault.within("its key"))?;
        let like_connect = settings.types.like_connect;
        let input = Input {
            options: &self.options,
            layout,
            steps: &steps,
            placeholder: &self.placeholder,
            record,
            partition: at.partition,
            value: as_field(value, record.value, like_connect)?,
            key: match &key {
                Some(key) => key_field(key, record.key, like_connect).map_err(|fault| fault.within("its key"))?,
                None => Field::new("", None, "null"),
            },
            declared: value.schema.as_ref().map(|schema| &schema.fields),
            op: unwraps.then_some(outline.op),
            is_postgresql: outline.source.connector == "postgresql",
            last_schema: self.current.as_ref().and_then(|(id, _)| id.value.as_ref()),
        };
        let outcome = rewrite(&input)?;
        drop(input);
        let rewritten = match outcome {
            Outcome::Kept(rewritten) => rewritten,
            Outcome::Skipped(warning) => return self.warn(warning),
        };
        let op = if rewritten.marks_delete && upserts { Op::Delete } else { op };
        let record_format = if unwraps { RecordFormat::Envelope } else { RecordFormat::Plain };
        let mut outline = Outline { record_format, op, ..outline };
        // The decoder would take the rows of MongoDB's connector for documents.
        if outline.source.is_mongo() {
            outline.source.connector = Cow::Borrowed("");
        }
        self.add_rewritten(at, record, outline, &rewritten)
    }

    fn add_rewritten(
        &mut self,
        at: &TopicPartition,
        record: &Record<'_>,
        outline: Outline<'_>,
        rewritten: &Rewritten,
    ) -> Decoded<()> {
        if !rewritten.new_columns.is_empty() {
            // The current plan may have them already, as columns whose type is still to be inferred.
            self.seal().map_err(Fault::bad)?;
            self.current = None;
            self.options.known.extend(rewritten.new_columns.iter().map(|column| (column.name.clone(), column.clone())));
        }
        // Other headers could name a schema for the key, which is JSON now.
        let headers = record.headers().filter(|(name, _)| name.starts_with(b"__debezium."));
        let mut records = Records::default();
        records.push(record.offset, record.timestamp_ms, rewritten.key.as_deref().map(str::as_bytes), None, headers);
        let Some(mut own) = records.get(0) else { return Ok(()) };
        own.value = Some(rewritten.row.as_bytes());
        let row = Some(Body::Json(&rewritten.row));
        let (before, after) =
            if outline.op == Op::Delete { (row, None) } else { (rewritten.before.as_deref().map(Body::Json), row) };
        let Outline { record_format, op, source, transaction, names_its_op, marks_deletes, .. } = outline;
        let outline = Outline { record_format, op, before, after, source, transaction, names_its_op, marks_deletes };
        let counted = self.rows_so_far();
        self.add_outline(at, &own, &outline, rewritten.schema.as_ref())?;
        if !rewritten.unavailable.is_empty() && self.rows_so_far() != counted {
            self.mark_missing_document(&rewritten.unavailable);
        }
        Ok(())
    }

    /// The sealed batches, and the rows of the open one.
    fn rows_so_far(&self) -> (usize, usize) {
        (self.sealed.len(), self.current.as_ref().map_or(0, |(_, plan)| plan.events.len()))
    }

    /// For the last row, which may have filled its batch.
    fn mark_missing_document(&mut self, columns: &[String]) {
        let open = self.current.as_mut().and_then(|(_, plan)| plan.events.last_mut());
        if let Some(event) = open.or(self.sealed.last_mut().and_then(|batch| batch.events.last_mut())) {
            event.unavailable = Some(Arc::from(columns));
            event.flags |= Flag::NoDocument as u8;
        }
    }

    fn add_outline(
        &mut self,
        at: &TopicPartition,
        record: &Record<'_>,
        outline: &Outline<'_>,
        schema: Option<&Arc<Schema>>,
    ) -> Decoded<()> {
        let known = self.options.record_format;
        if known != RecordFormat::Unknown && known != outline.record_format {
            let not = if outline.record_format == RecordFormat::Plain { "not " } else { "" };
            return Err(Fault::bad(format_args!("it is {not}an unwrapped envelope, unlike the earlier records")));
        }
        let mode = self.options.mode.unwrap_or(default_mode(outline.record_format));
        if self.options.routes_elsewhere(outline, schema.map(|schema| &**schema), mode) {
            return Ok(());
        }
        self.change(at, record, outline, schema, mode)?;
        if known == RecordFormat::Unknown && outline.op != Op::Truncate {
            (self.options.record_format, self.options.mode) = (outline.record_format, Some(mode));
        }
        Ok(())
    }
}

/// `bytes` are those that the message came in.
fn as_field<'a>(message: &'a Message<'_>, bytes: Option<&[u8]>, like_connect: bool) -> Decoded<Field<'a>> {
    let shape = message.schema.as_ref().map(|schema| &schema.shape);
    let json = match (message.body(), shape) {
        (Body::Json(text) | Body::Text(text), _) => Cow::Borrowed(text.trim()),
        (Body::Avro(wire, input), Some(shape)) => {
            Cow::Owned(from_avro::to_json(wire, input, shape, bytes.map_or(0, <[u8]>::len), like_connect)?)
        }
        (Body::Avro(..), None) => return Err(Fault::bad("it is Avro without a schema")),
    };
    Ok(Field::new("", shape.map(Cow::Borrowed), json))
}

/// A producer's own key may be any text.
fn key_field<'a>(key: &'a Message<'_>, bytes: Option<&[u8]>, like_connect: bool) -> Decoded<Field<'a>> {
    let field = as_field(key, bytes, like_connect)?;
    let mut cursor = Cursor::new(&field.json);
    match cursor.pass().and_then(|()| cursor.end()) {
        Ok(()) => Ok(field),
        Err(_) if field.shape.is_none() => Ok(Field::new("", None, quoted(&field.json))),
        Err(fault) => Err(fault),
    }
}
