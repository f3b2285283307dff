//! Decodes Kafka records, in JSON or Avro, into Arrow batches of change events.
//!
//! It touches nothing: a missing Avro schema is returned as a fault, and the caller fetches it. A record adds all its
//! rows or none. Limits on size, depth and columns bound the memory that one record can take.

mod added;
mod avro;
mod avro_schema;
mod builder;
mod context;
mod cursor;
mod decimal;
mod exclusion;
mod fault;
mod frame;
#[cfg(any(test, feature = "fuzz"))]
#[allow(dead_code, reason = "under the feature only the fuzz target calls it")]
pub mod harness;
mod json;
mod key_form;
mod options;
mod outline;
mod placeholder;
mod plan;
mod rows;
mod scalar;
mod shape;
mod sink_layout;
mod source_info;
#[cfg(test)]
mod tests;
mod unmarked;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use self::context::{Context, Placeholder};
pub use self::fault::Fault;
use self::fault::{Decoded, MAX_SPARSE_COLUMNS};
use self::frame::{Body, Framer, Message, Schema};
use self::key_form::{KeyForm, key_form, readable_key};
use self::options::WHOLE_KEY_COLUMN;
pub use self::options::{Options, default_mode};
use self::outline::{Control, Outline, is_control_schema, outline};
use self::plan::{Layout, Part, Plan};
use self::rows::Rows;
use self::shape::Shape;
use self::sink_layout::Reshaper;
use self::source_info::SourceInfo;
use self::unmarked::{Hints, has_context};
use crate::change::{
    ChangeBatch, Column, Event, Op, Record, RecordFormat, SchemaId, SchemaText, TopicPartition, TypeSource,
};
use crate::config::{MetadataColumn, Mode};
use crate::error::Result;

/// A batch is closed at about this size, which keeps it in the processor's caches and far from Arrow's 2 GiB.
const BATCH_BYTES: usize = 2 << 20;
const MANY_BATCHES: usize = 16;

/// What tells one plan from another.
#[derive(Default)]
struct PlanId {
    value: Option<Arc<Schema>>,
    key: Option<Arc<Schema>>,
    key_form: KeyForm,
}

pub struct Decoder {
    options: Options,
    placeholder: Placeholder,
    keys: Framer,
    values: Framer,
    reshaper: Option<Reshaper>,
    current: Option<(PlanId, Plan)>,
    /// The leaf columns of the current plan.
    width: usize,
    open_bytes: usize,
    sealed: Vec<ChangeBatch>,
    sealed_bytes: usize,
    warnings: BTreeMap<String, u64>,
    is_control: bool,
    source_columns: BTreeSet<String>,
}

impl Decoder {
    pub fn new(options: Options) -> Self {
        Self {
            placeholder: Placeholder::new(&options.settings.types.placeholder),
            keys: Framer::new("key", options.apicurio),
            values: Framer::new("value", options.apicurio),
            reshaper: Reshaper::new(&options.settings),
            options,
            current: None,
            width: 0,
            open_bytes: 0,
            sealed: Vec::new(),
            sealed_bytes: 0,
            warnings: BTreeMap::new(),
            is_control: false,
            source_columns: BTreeSet::new(),
        }
    }

    pub fn learn(&mut self, id: SchemaId, schema: Result<&SchemaText, &str>) {
        self.keys.learn(id, schema);
        self.values.learn(id, schema);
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
        for (column, count) in std::mem::take(&mut plan.rounded) {
            let warning = format!(
                "column {column:?} lost digits below a microsecond; `types.nanoseconds`, or the type \"string\" in `column_types`, keeps them"
            );
            *self.warnings.entry(warning).or_default() += count;
        }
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
        let value =
            record.value.map(|bytes| self.values.open(bytes, record)).transpose()?.filter(|value| !value.is_null());
        let Some(value) = value else { return self.tombstone(at, record) };
        let named_control = value.schema.as_ref().is_some_and(|schema| is_control_schema(&schema.name));
        let has_row_schemas = self.has_row_schemas(&value, record)?;
        let hints = Hints::new(&self.options, has_row_schemas);
        let outline = match outline(value.body(), record, hints)? {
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
            (RecordFormat::Envelope, RecordFormat::Flattened) if !flattened_on_purpose(record) => {
                return Err(Fault::bad("it is not a whole Debezium envelope"));
            }
            _ => {}
        }
        let mode = self.options.mode.unwrap_or(default_mode(outline.record_format));
        self.change(at, record, &outline, value.schema.as_ref(), mode)?;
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
            Err(Fault::NeedsSchema(id)) if matches!(value.body(), Body::Avro(..)) => Err(Fault::NeedsSchema(id)),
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
            _ if record.key.is_none() || self.options.key.as_ref().is_some_and(Vec::is_empty) => Ok(()),
            _ => {
                let outline = Outline {
                    record_format: RecordFormat::Unknown,
                    op: Op::Tombstone,
                    before: None,
                    after: None,
                    source: SourceInfo::default(),
                };
                self.change(at, record, &outline, None, Mode::Upsert)
            }
        }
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
        if op.writes_row() && outline.after.is_none() {
            return if outline.source.is_mongo && op == Op::Update {
                self.warn("updates without a document were skipped; unless those documents were deleted, set the connector's capture.mode to change_streams_update_full")
            } else {
                Err(Fault::bad("its `after` is null"))
            };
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
        if !self.options.settings.exclude.is_empty() {
            key_body = self.without_excluded(key_body, record, outline, mode)?;
        }
        let keyless = mode == Mode::Upsert
            && self
                .options
                .settings
                .key
                .as_ref()
                .map_or(key.is_none() && self.options.key.as_ref().is_none_or(Vec::is_empty), Vec::is_empty);
        if keyless && outline.record_format == RecordFormat::Plain {
            return Err(Fault::bad("it has no Kafka key to upsert by; name the key's columns in the table's `key`"));
        }
        if keyless && matches!(op, Op::Update | Op::Delete) && outline.before.is_none() {
            return Err(Fault::bad(
                "it has neither a key nor the old row; give the source table a primary key or REPLICA IDENTITY FULL, or set the table's `key`",
            ));
        }
        let event = Event {
            timestamp_ms: record.timestamp_ms.filter(fits_timestamp),
            source_ts_ms: outline.source.ts_ms.filter(fits_timestamp),
            position: outline.source.position(),
            snapshot: outline.source.snapshot,
            run: keyless
                .then(|| record.header("__debezium.context.runId"))
                .flatten()
                .map(|run| xxhash_rust::xxh3::xxh3_64(run).cast_signed()),
            ..Event::new(if keyless { outline.source.op_without_key(op) } else { op }, at.clone(), record.offset)
        };
        // Where the Kafka key is not the table's, an update can change the table's key.
        let with_before =
            op == Op::Update && mode == Mode::Upsert && (key.is_none() || self.options.settings.key.is_some());
        let rows = Rows {
            before: outline.before.filter(|_| with_before),
            row: if op.writes_row() { outline.after } else { outline.before.filter(|_| op == Op::Delete) },
            key: key_body,
            is_keyless: keyless,
            needs_key: mode == Mode::Upsert && !keyless && op != Op::Truncate,
            // Without its markers a flattened record passes for a plain one, and can still hold a placeholder.
            is_debezium: outline.record_format != RecordFormat::Plain || mode == Mode::Upsert || has_context(record),
            bytes: record.value.map_or(0, <[u8]>::len) + record.key.map_or(0, <[u8]>::len),
        };
        self.add(&rows, &event)?;
        let is_kafkas = |name: &String| {
            name == MetadataColumn::Topic.column_name()
                || self.current.as_ref().is_some_and(|(_, plan)| plan.key_names.contains(name))
        };
        if with_before
            && outline.record_format == RecordFormat::Envelope
            && outline.before.is_none()
            && !self.options.settings.key.iter().flatten().all(is_kafkas)
        {
            self.warn("`key` is not the source's primary key, and its changes lack the old row, so a delete or a change of `key` may leave a row behind; set REPLICA IDENTITY FULL")?;
        }
        if self.open_bytes >= BATCH_BYTES { self.seal().map_err(Fault::bad) } else { Ok(()) }
    }

    /// The key, unless all of it is excluded. Fails where an excluded value would be stored all the same.
    fn without_excluded<'a>(
        &self,
        key: Option<Body<'a>>,
        record: &Record<'_>,
        outline: &Outline<'_>,
        mode: Mode,
    ) -> Decoded<Option<Body<'a>>> {
        let (settings, Some((id, plan))) = (&self.options.settings, &self.current) else { return Ok(key) };
        if mode == Mode::Upsert && settings.key.is_none() {
            exclusion::check_key_fields(&settings.exclude, &plan.key_names)?;
        }
        if outline.source.is_mongo && outline.record_format == RecordFormat::Envelope {
            exclusion::check_document(&settings.exclude, record.value.unwrap_or_default())?;
        }
        let Some(whole) = key.filter(|_| id.key_form == KeyForm::Whole) else { return Ok(key) };
        // With `key` naming one column, the whole key is taken for that column unless the user says otherwise.
        if settings.exclude.contains(WHOLE_KEY_COLUMN) {
            return Ok(None);
        }
        if let Some(row) = outline.after.or(outline.before) {
            exclusion::check_whole_key(&settings.exclude, whole, row)?;
        }
        Ok(key)
    }

    /// Makes the current plan one that fits the record, and returns the key in the form that the plan reads.
    fn choose_plan<'a>(
        &mut self,
        outline: &Outline<'_>,
        schema: Option<&Arc<Schema>>,
        key: Option<&'a Message<'_>>,
    ) -> Decoded<Option<Body<'a>>> {
        let same = |a: Option<&Arc<Schema>>, b: Option<&Arc<Schema>>| a.map(Arc::as_ptr) == b.map(Arc::as_ptr);
        let key_schema = key.and_then(|key| key.schema.as_ref());
        let known_form =
            self.current.as_ref().filter(|(id, _)| same(id.key.as_ref(), key_schema)).map(|(id, _)| &id.key_form);
        let (key_body, new_form) = match (key_form(key, known_form), key.map(Message::body)) {
            // A producer's own key may be any text.
            (Err(_), Some(Body::Json(text)))
                if outline.record_format != RecordFormat::Envelope
                    && self.options.record_format != RecordFormat::Envelope =>
            {
                (Some(Body::Text(text)), (known_form != Some(&KeyForm::Whole)).then_some(KeyForm::Whole))
            }
            (form, _) => form.map_err(|fault| fault.within("its key"))?,
        };
        let has_no_row = matches!(outline.op, Op::Tombstone | Op::Truncate);
        let fits = |(id, plan): &(PlanId, Plan)| {
            has_no_row || (same(id.value.as_ref(), schema) && plan.record_format == outline.record_format)
        };
        if self.current.as_ref().is_some_and(fits) && (new_form.is_none() || outline.op == Op::Truncate) {
            return Ok(key_body);
        }
        let key_form = new_form.or(known_form.cloned()).unwrap_or_default();
        let no_fields = Shape::Struct(Vec::new());
        let row = match schema.map(|schema| &schema.shape) {
            _ if has_no_row => Some(&no_fields),
            Some(shape) if outline.record_format == RecordFormat::Envelope => {
                shape.field("after").or(shape.field("before"))
            }
            shape => shape,
        };
        let table_key_is_id = self.options.key.as_ref().is_some_and(|key| *key == ["_id"])
            || self.current.as_ref().is_some_and(|(_, plan)| plan.key_names == ["_id"]);
        let layout = Layout {
            record_format: if has_no_row { RecordFormat::Unknown } else { outline.record_format },
            row,
            key: key_schema.map(|schema| &schema.shape),
            key_fields: if let KeyForm::Fields(fields) = &key_form { Some(fields) } else { None },
            whole_key: (key_form == KeyForm::Whole).then(|| self.options.whole_key_column()),
            is_document: if has_no_row {
                table_key_is_id && key_form == KeyForm::Fields(vec!["id".into()])
            } else {
                outline.source.is_mongo && outline.record_format == RecordFormat::Envelope
            },
        };
        let plan = Plan::new(&layout, &self.options)?;
        plan.add_source_columns(&self.options, &mut self.source_columns);
        // Remembered, so that a later schema gets the same types as it would after a restart.
        for column in plan.columns.iter().filter(|column| column.type_source == TypeSource::Declared) {
            self.options.known.entry(column.name.clone()).or_insert_with(|| column.clone());
        }
        self.seal().map_err(Fault::bad)?;
        self.width = plan.width();
        self.current = Some((PlanId { value: schema.cloned(), key: key_schema.cloned(), key_form }, plan));
        Ok(key_body)
    }

    fn add(&mut self, rows: &Rows<'_>, event: &Event) -> Decoded<()> {
        let Some((_, plan)) = &mut self.current else { return Ok(()) };
        match rows.add_to(plan, event, &self.options, &self.placeholder) {
            Err(Fault::Outgrown) => self.add_with_wider_types(rows, event)?,
            added => added?,
        }
        self.open_bytes += size_of::<Event>() + 8 * self.width + rows.data_bytes();
        Ok(())
    }

    /// The wider plan replaces the current one only once the record has decoded without a fault.
    #[cold]
    fn add_with_wider_types(&mut self, rows: &Rows<'_>, event: &Event) -> Decoded<()> {
        // A change of columns ends the batch, unless there are many batches already. In that case the open rows get
        // nulls in the new columns, whose number the record's size bounds.
        let open_rows = self.current.as_ref().map_or(0, |(_, plan)| plan.events.len());
        if self.sealed.len() >= MANY_BATCHES && open_rows * rows.bytes <= BATCH_BYTES {
            match self.widen_and_add(rows, event) {
                Err(Fault::Outgrown) => {}
                added => return added,
            }
        }
        self.seal().map_err(Fault::bad)?;
        self.widen_and_add(rows, event)
            .map_err(|fault| if fault == Fault::Outgrown { Fault::bad("its values fit no type") } else { fault })
    }

    fn widen_and_add(&mut self, rows: &Rows<'_>, event: &Event) -> Decoded<()> {
        let Some((_, plan)) = &mut self.current else { return Ok(()) };
        let bodies: Vec<_> = [(Part::Row, rows.before), (Part::Row, rows.row), (Part::Key, rows.key)]
            .into_iter()
            .filter_map(|(part, body)| Some((part, body?)))
            .collect();
        let context = Context::new(rows.is_debezium.then_some(&self.placeholder), rows.bytes);
        // Twice, since a list's later element can widen the type past what an earlier one fits.
        let mut wider =
            plan.clone().grown(&bodies, &context, &self.options)?.grown(&bodies, &context, &self.options)?;
        wider.add_source_columns(&self.options, &mut self.source_columns);
        check_sparseness(&wider, &self.options.known, rows)?;
        rows.add_to(&mut wider, event, &self.options, &self.placeholder)?;
        let inferred = wider.columns.iter().filter(|column| column.type_source == TypeSource::Inferred);
        let changed: Vec<_> = inferred.filter(|column| self.options.known.get(&column.name) != Some(column)).collect();
        self.options.known.extend(changed.into_iter().map(|column| (column.name.clone(), column.clone())));
        let width = wider.width();
        self.open_bytes += 8 * width.saturating_sub(self.width) * wider.events.len();
        (*plan, self.width) = (wider, width);
        Ok(())
    }
}

/// Refuses a record that widens a table whose rows would then be nearly all nulls.
fn check_sparseness(wider: &Plan, known: &HashMap<String, Column>, rows: &Rows<'_>) -> Decoded<()> {
    let before: usize = known.values().map(|column| column.kind.leaf_count()).sum();
    let gain = |column: &Column| {
        column.kind.leaf_count().saturating_sub(known.get(&column.name).map_or(0, |own| own.kind.leaf_count()))
    };
    let added: usize = wider.columns.iter().map(gain).sum();
    // Each field has a colon, so this is an upper bound on the number of fields.
    let fields =
        if let Some(Body::Json(text)) = rows.row { memchr::memchr_iter(b':', text.as_bytes()).count() } else { 0 };
    if before == 0 || added == 0 || (added <= MAX_SPARSE_COLUMNS && before + added <= fields + MAX_SPARSE_COLUMNS) {
        return Ok(());
    }
    Err(Fault::bad(format_args!(
        "it adds columns, and the table's rows would then lack more than the limit of {MAX_SPARSE_COLUMNS} columns; give an \
         object that is used as a map the type \"string\" in `column_types`, or name the wanted columns in `include`"
    )))
}

/// A changelog stores times in microseconds, and an event must be the same before it is stored and after.
fn fits_timestamp(millis: &i64) -> bool {
    millis.checked_mul(1000).is_some()
}

/// A connector puts its headers on envelopes too, so on a topic of envelopes they alone prove nothing.
fn flattened_on_purpose(record: &Record<'_>) -> bool {
    let has = |name: &[u8]| record.value.is_some_and(|value| memchr::memmem::find(value, name).is_some());
    has(b"\"__op\"") || has(b"\"__deleted\"") || record.value.is_some_and(|value| value.starts_with(&[0]))
}
