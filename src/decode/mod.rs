//! Decodes Kafka records, in JSON, Avro or Protobuf, into Arrow batches of change events.
//!
//! It touches nothing: a missing schema is returned as a fault, and the caller fetches it. A record adds all its
//! rows or none. Limits on size, depth and columns bound the memory that one record can take.

mod added;
mod avro;
mod avro_schema;
mod builder;
mod cell;
mod context;
mod cursor;
mod decimal;
mod declared;
mod document;
mod elsewhere;
mod exclusion;
mod fault;
mod fork;
mod frame;
mod framing;
#[cfg(any(test, feature = "fuzz"))]
#[allow(dead_code, reason = "under the feature only the fuzz target calls it")]
pub mod harness;
mod json;
mod json_schema;
mod key_form;
mod message;
mod names;
mod options;
mod outline;
mod placeholder;
mod plan;
mod plans;
mod protobuf;
mod quoted_name;
mod registered;
mod rows;
mod scalar;
mod shape;
mod share;
mod sink_layout;
mod source_column;
mod source_info;
mod steps;
#[cfg(test)]
mod tests;
mod transaction;
mod unmarked;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::context::Placeholder;
use self::fault::Decoded;
pub use self::fault::Fault;
pub use self::fork::Fork;
use self::frame::Framer;
use self::key_form::{KeyForm, PlanId, readable_key};
use self::message::{Body, Message, Schema};
use self::options::WHOLE_KEY_COLUMN;
pub use self::options::{Options, default_mode};
use self::outline::{Control, Outline, is_control_schema, outline};
use self::plan::Plan;
use self::rows::Rows;
use self::scalar::Scalar;
use self::sink_layout::Reshaper;
pub use self::transaction::BoundaryDecoder;
use self::unmarked::{Hints, has_context};
use crate::change::{
    Cause, ChangeBatch, Event, Flag, Op, Record, RecordFormat, SchemaRequest, SchemaText, Side, TopicPartition,
};
use crate::config::{Fact, Mode};
use crate::error::Result;

/// A batch is closed at about this size, which keeps it in the processor's caches and far from Arrow's 2 GiB.
const BATCH_BYTES: usize = 2 << 20;

pub struct Decoder {
    options: Options,
    placeholder: Placeholder,
    keys: Framer,
    values: Framer,
    reshaper: Option<Reshaper>,
    current: Option<(PlanId, Plan)>,
    /// How many plans there have been, wider ones too.
    plan_count: u64,
    /// The leaf columns of the current plan.
    width: usize,
    open_bytes: usize,
    sealed: Vec<ChangeBatch>,
    sealed_bytes: usize,
    warnings: BTreeMap<String, u64>,
    is_control: bool,
    /// With the version that it was worked out for.
    fingerprint: Option<((u64, usize), u64)>,
    source_columns: BTreeSet<String>,
    /// The last event's source table, and room to spell the next one's.
    source_table: (Option<Arc<str>>, String),
}

impl Decoder {
    pub fn new(options: Options) -> Self {
        Self {
            placeholder: Placeholder::new(&options.settings.types.placeholder),
            keys: Framer::new(Side::Key, options.framing),
            values: Framer::new(Side::Value, options.framing),
            reshaper: Reshaper::new(&options.settings),
            options,
            current: None,
            plan_count: 0,
            width: 0,
            open_bytes: 0,
            sealed: Vec::new(),
            sealed_bytes: 0,
            warnings: BTreeMap::new(),
            is_control: false,
            fingerprint: None,
            source_columns: BTreeSet::new(),
            source_table: Default::default(),
        }
    }

    pub fn learn(&mut self, request: SchemaRequest, schema: Result<&SchemaText, &str>) {
        let framer = if request.side == Side::Key { &mut self.keys } else { &mut self.values };
        framer.registered.learn(request.id, schema);
    }

    /// The next record that names such a schema has the registry asked again.
    pub fn forget_missing_schemas(&mut self) {
        self.keys.registered.forget_missing();
        self.values.registered.forget_missing();
    }

    /// Whether the topic is one of Debezium's own, which never becomes a table.
    pub fn is_control(&self) -> bool {
        self.is_control
    }

    /// The columns that the records have had, also those that are not stored.
    pub fn source_columns(&self) -> &BTreeSet<String> {
        &self.source_columns
    }

    /// Whether the topic has had a good record.
    pub fn has_decoded(&self) -> bool {
        self.options.record_format != RecordFormat::Unknown && self.current.is_some()
    }

    pub fn memory_size(&self) -> usize {
        self.sealed_bytes + self.open_bytes
    }

    /// Takes the batches decoded so far, and the warnings about them with their counts.
    pub fn take(&mut self) -> Result<(Vec<ChangeBatch>, BTreeMap<String, u64>)> {
        self.seal()?;
        self.sealed_bytes = 0;
        Ok((std::mem::take(&mut self.sealed), std::mem::take(&mut self.warnings)))
    }

    fn seal(&mut self) -> Result<()> {
        self.open_bytes = 0;
        let Some((_, plan)) = self.current.as_mut().filter(|(_, plan)| !plan.events.is_empty()) else { return Ok(()) };
        let mut batch = plan.finish()?;
        if let Some(reshaper) = &mut self.reshaper {
            reshaper.finish(&mut batch, &plan.key_only_columns())?;
        }
        self.sealed_bytes += batch.memory_size();
        self.sealed.push(batch);
        Ok(())
    }

    fn warn(&mut self, warning: &str) -> Decoded<()> {
        *self.warnings.entry(warning.to_owned()).or_default() += 1;
        Ok(())
    }

    /// Adds the record's rows, or nothing at all.
    pub fn decode(&mut self, at: &TopicPartition, record: &Record<'_>) -> Decoded<()> {
        let first = self.options.record_format == RecordFormat::Unknown;
        self.is_control |= first && at.topic.starts_with("__debezium-heartbeat.");
        if self.is_control {
            return Ok(());
        }
        if self.has_steps()
            && let Some(done) = self.decode_unparsed(at, record)
        {
            return done;
        }
        let value =
            record.value.map(|bytes| self.values.open(bytes, record)).transpose()?.filter(|value| !value.is_null());
        let Some(value) = value else { return self.tombstone(at, record) };
        let named_control = value.schema.as_ref().is_some_and(|schema| is_control_schema(&schema.name));
        let has_row_schemas = self.has_row_schemas(&value, record)?;
        let hints = Hints::new(&self.options, has_row_schemas);
        let outline = match outline(value.body(), record, hints, self.options.reads_transactions)? {
            Ok(outline) if !named_control => outline,
            Err(Control::InlineDdl { keeps_rows: true }) => return Ok(()),
            Err(Control::InlineDdl { .. }) => {
                return Err(Fault::bad("it is a DDL statement that may have removed rows, which no event names"));
            }
            _ if first => {
                self.is_control = true;
                return Ok(());
            }
            _ => return Err(Fault::bad("it is one of Debezium's heartbeat, transaction or schema-change records")),
        };
        if self.has_steps() {
            return self.decode_with_steps(at, record, outline, &value);
        }
        let outline = match &mut self.reshaper {
            None => Some(outline),
            Some(reshaper) => {
                let rows = self.current.as_ref().map_or(0, |(_, plan)| plan.events.len());
                reshaper.reshape(outline, &value, record, rows)?
            }
        };
        let Some(outline) = outline else { return Ok(()) };
        match (self.options.record_format, outline.record_format) {
            (RecordFormat::Envelope, RecordFormat::Plain) => {
                return Err(Fault::bad("it is not a Debezium envelope, unlike the topic's earlier records"));
            }
            (RecordFormat::Plain, RecordFormat::Envelope) => {
                return Err(Fault::bad("it is a Debezium envelope, unlike the topic's earlier records"));
            }
            (RecordFormat::Envelope, RecordFormat::Flattened)
                if !value.is_from_registry && !has_flattening_markers(record) =>
            {
                return Err(Fault::bad("it is not a whole Debezium envelope"));
            }
            _ => {}
        }
        let mode = self.options.mode.unwrap_or(default_mode(outline.record_format));
        if self.options.routes_elsewhere(&outline, value.schema.as_deref(), mode) {
            return Ok(());
        }
        // A flat row is first checked as it is read. An error in its syntax is to name a byte of the whole value.
        self.change(at, record, &outline, value.schema.as_ref(), mode).map_err(|fault| {
            match (&fault, value.body()) {
                (Fault::Bad(_), Body::Json(text)) => cursor::Cursor::new(text).pass().err().unwrap_or(fault),
                _ => fault,
            }
        })?;
        if first && outline.op != Op::Truncate {
            (self.options.record_format, self.options.mode) = (outline.record_format, Some(mode));
        }
        Ok(())
    }

    fn has_row_schemas(&mut self, value: &Message<'_>, record: &Record<'_>) -> Decoded<bool> {
        let table = value.schema.as_ref().and_then(|schema| schema.name.strip_suffix(".Value"));
        let Some((table, key)) = table.zip(record.key) else { return Ok(false) };
        match self.options.record_format {
            RecordFormat::Unknown if self.options.mode.is_none() => {}
            // The first record has settled it.
            known => return Ok(known == RecordFormat::Flattened),
        }
        match self.keys.open(key, record) {
            Ok(key) => Ok(key.schema.is_some_and(|schema| schema.name.strip_suffix(".Key") == Some(table))),
            Err(Fault::NeedsSchema(id)) if value.is_from_registry => Err(Fault::NeedsSchema(id)),
            // A plain record's key can be any bytes.
            Err(_) => Ok(false),
        }
    }

    fn tombstone(&mut self, at: &TopicPartition, record: &Record<'_>) -> Decoded<()> {
        match (self.options.mode, self.options.record_format) {
            // Kafka Connect's sinks skip tombstones.
            _ if self.reshaper.is_some() => Ok(()),
            (Some(Mode::Append), RecordFormat::Plain | RecordFormat::Flattened) => self
                .warn("tombstones were skipped, since the table is appended to; mode = \"upsert\" makes them deletes"),
            // Before the first row there is nothing to delete.
            (_, RecordFormat::Unknown) if self.options.key.is_none() => Ok(()),
            (Some(Mode::Append), _) => Ok(()),
            _ if record.key.is_none() || self.options.settings.key.as_ref().is_some_and(Vec::is_empty) => Ok(()),
            _ => self.change(at, record, &Outline::of_key(Op::Tombstone), None, Mode::Upsert),
        }
    }

    /// Notes that a bad record went to the dead letters, so that no later placeholder takes a value from before it.
    /// Returns the schema that its key needs first.
    pub fn skip(&mut self, at: &TopicPartition, record: &Record<'_>) -> Option<SchemaRequest> {
        let is_debezium = matches!(self.options.record_format, RecordFormat::Envelope | RecordFormat::Flattened);
        if is_debezium && self.options.mode == Some(Mode::Upsert) && self.reshaper.is_none() && record.key.is_some() {
            // A record whose key cannot be read either names no row.
            let noted = self.change(at, record, &Outline::of_key(Op::Skipped), None, Mode::Upsert);
            if let Err(Fault::NeedsSchema(request)) = noted {
                return Some(request);
            }
        }
        None
    }

    fn change(
        &mut self,
        at: &TopicPartition,
        record: &Record<'_>,
        outline: &Outline<'_>,
        schema: Option<&Arc<Schema>>,
        mode: Mode,
    ) -> Decoded<()> {
        let op = outline.op;
        let may_lack = mode == Mode::Upsert || self.options.settings.accepts(Cause::MissingDocument);
        let lacks_document = outline.source.is_mongo() && op == Op::Update && may_lack;
        if op.writes_row() && outline.after.is_none() && !lacks_document {
            return Err(match outline.source.is_mongo() && op == Op::Update {
                true => Fault::Undecided(format!(
                    "the update has no document ({0}); set the connector's capture.mode to change_streams_update_full, and accept = [\"{0}\"] to store null for it",
                    Cause::MissingDocument
                )),
                false => Fault::bad("its `after` is null"),
            });
        }
        // A plain record's key can be any bytes, so it is only read where it is needed.
        let reads_key = op != Op::Truncate
            && (outline.record_format != RecordFormat::Plain
                || (mode == Mode::Upsert && self.options.settings.key.is_none()));
        let key = record
            .key
            .filter(|_| reads_key)
            .and_then(|key| readable_key(key, op, &self.options))
            .map(|bytes| self.keys.open(bytes, record))
            .transpose()
            .map_err(|fault| fault.within("its key"))?
            .filter(|key| !key.is_null());
        let mut key_body = self.choose_plan(outline, schema, key.as_ref())?;
        if self.options.settings.exclude.hidden().next().is_some() {
            key_body = self.without_excluded(key_body, outline, mode)?;
        }
        let has_old_row = outline.before.is_some();
        // A change with neither a Kafka key nor an old row can only mean the row that has its key.
        let shows_dropped_key = self.options.follows_kafka_key
            && outline.record_format != RecordFormat::Plain
            && (has_old_row || op != Op::Update);
        let has_no_key = key.is_none() && (shows_dropped_key || self.options.key.as_ref().is_none_or(Vec::is_empty));
        let keyless = mode == Mode::Upsert && self.options.settings.key.as_ref().map_or(has_no_key, Vec::is_empty);
        if keyless && outline.record_format == RecordFormat::Plain {
            return Err(Fault::bad("it has no Kafka key to upsert by; name the key's columns in the table's `key`"));
        }
        if keyless && matches!(op, Op::Update | Op::Delete) && outline.before.is_none() {
            return Err(Fault::bad(
                "it has neither a key nor the old row; set the table's `key` and rebuild it, or else set REPLICA IDENTITY FULL, let the dead letters take this record, and take a new snapshot with resnapshot = \"replace\"",
            ));
        }
        if mode == Mode::Upsert && !outline.marks_deletes && self.has_masked_key(outline, key_body) {
            return Err(Fault::Undecided(
                "its Kafka key differs from the row's, as where that column is masked, so a tombstone would not name its row; set the transform's delete.tombstone.handling.mode to rewrite, and send the records to a new topic".into(),
            ));
        }
        let is_key_change = op == Op::Create && record.header("__debezium.oldkey").is_some();
        let source = outline.source.table(&mut self.source_table.0, &mut self.source_table.1);
        let event = || Event {
            timestamp_ms: record.timestamp_ms.filter(fits_timestamp),
            source_ts_ms: outline.source.ts_ms.filter(fits_timestamp),
            position: outline.source.position(),
            snapshot: outline.source.snapshot,
            source: source.clone(),
            log: outline.source.log(),
            transaction: outline.transaction,
            flags: outline.source.flags(op) | if is_key_change { Flag::KeyChange as u8 } else { 0 },
            run: (keyless || op == Op::Read || outline.source.flags(op) != 0)
                .then(|| record.header("__debezium.context.runId"))
                .flatten()
                .map(|run| xxhash_rust::xxh3::xxh3_64(run).cast_signed()),
            ..Event::new(if keyless { outline.source.op_without_key(op) } else { op }, at.clone(), record.offset)
        };
        // Where the Kafka key is not the table's, an update can change the table's key.
        let with_before = op == Op::Update
            && mode == Mode::Upsert
            && (key.is_none() || self.options.settings.key.is_some() || self.changes_key(outline));
        let rows = Rows {
            before: outline.before.filter(|_| with_before),
            row: if op.writes_row() { outline.after } else { outline.before.filter(|_| op == Op::Delete) },
            key: key_body,
            is_keyless: keyless,
            needs_key: mode == Mode::Upsert && !keyless && op != Op::Truncate,
            // Without its markers a flattened record passes for a plain one, and can still hold a placeholder.
            is_debezium: outline.record_format != RecordFormat::Plain || mode == Mode::Upsert || has_context(record),
            mode,
            has_old_row,
            names_its_op: outline.names_its_op,
            has_all_columns: self.reshaper.is_none() && outline.has_all_columns(schema.is_some(), record),
            bytes: record.value.map_or(0, <[u8]>::len) + record.key.map_or(0, <[u8]>::len),
        };
        self.add(&rows, event)?;
        if self.open_bytes >= BATCH_BYTES {
            self.seal().map_err(Fault::bad)?;
            // During a backlog the next batch is as large, and its buffers then need not grow.
            if let Some(((_, plan), full)) = self.current.as_mut().zip(self.sealed.last()) {
                plan.reserve_like(full);
            }
        }
        Ok(())
    }

    /// Debezium sends a key change as a delete and an insert. Other producers of its format send one update.
    fn changes_key(&self, outline: &Outline<'_>) -> bool {
        let (Some(before), Some(after), Some((id, _))) = (outline.before, outline.after, &self.current) else {
            return false;
        };
        let KeyForm::Fields(fields) = &id.key_form else { return false };
        let differs = |field: &String| {
            before
                .member(field)
                .is_some_and(|old| old != Scalar::Null && after.member(field).is_some_and(|new| new != old))
        };
        fields.iter().any(differs)
    }

    fn has_masked_key(&self, outline: &Outline<'_>, key: Option<Body<'_>>) -> bool {
        let (Some(row), Some(key), Some((id, plan))) = (outline.after, key, &self.current) else { return false };
        let KeyForm::Fields(fields) = &id.key_form else { return false };
        let differs = |field: &String| match key.member(field) {
            Some(Scalar::Text(own)) => matches!(row.member(field), Some(Scalar::Text(other)) if own != other),
            _ => false,
        };
        plan.record_format == RecordFormat::Flattened
            && self.options.settings.key.is_none()
            && plan.key_names != ["_id"]
            && fields.iter().any(differs)
    }

    /// The key, unless all of it is excluded. Fails where an excluded value would be stored all the same.
    fn without_excluded<'a>(
        &self,
        key: Option<Body<'a>>,
        outline: &Outline<'_>,
        mode: Mode,
    ) -> Decoded<Option<Body<'a>>> {
        let (settings, Some((id, plan))) = (&self.options.settings, &self.current) else { return Ok(key) };
        if mode == Mode::Upsert && settings.key.is_none() {
            exclusion::check_key_fields(&settings.exclude, &plan.key_names)?;
        }
        if settings.layout.iter().flat_map(|layout| &layout.added).any(|added| added.fact == Fact::Key) {
            exclusion::check_copied_key(&settings.exclude, &plan.key_names)?;
        }
        if outline.source.is_mongo() && outline.record_format == RecordFormat::Envelope {
            exclusion::check_documents(&settings.exclude, [outline.before, outline.after])?;
        }
        let Some(whole) = key.filter(|_| id.key_form == KeyForm::Whole) else { return Ok(key) };
        // With `key` naming one column, the whole key is taken for that column unless the user says otherwise.
        if settings.exclude.contains(WHOLE_KEY_COLUMN) {
            return Ok(None);
        }
        let is_masked = settings.exclude.hides(self.options.whole_key_column());
        if let Some(row) = outline.after.or(outline.before).filter(|_| !is_masked) {
            exclusion::check_whole_key(&settings.exclude, whole, row)?;
        }
        Ok(key)
    }
}

/// A changelog stores times in microseconds, and an event must be the same before it is stored and after.
fn fits_timestamp(millis: &i64) -> bool {
    millis.checked_mul(1000).is_some()
}

/// A connector puts its headers on envelopes too, so on a topic of envelopes they alone prove nothing.
fn has_flattening_markers(record: &Record<'_>) -> bool {
    let has = |name: &[u8]| record.value.is_some_and(|value| memchr::memmem::find(value, name).is_some());
    has(b"\"__op\"") || has(b"\"__deleted\"")
}
