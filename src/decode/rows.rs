//! The rows of one record, added to a batch whole or not at all.

use super::context::{Context, Placeholder};
use super::fault::{Decoded, Fault};
use super::message::Body;
use super::options::Options;
use super::plan::{Part, Plan};
use crate::change::{Event, Flag, Op, RecordFormat};
use crate::config::{MetadataColumn, Mode};

/// What one record adds to a batch.
pub struct Rows<'a> {
    pub before: Option<Body<'a>>,
    pub row: Option<Body<'a>>,
    pub key: Option<Body<'a>>,
    pub needs_key: bool,
    pub is_keyless: bool,
    pub is_debezium: bool,
    pub mode: Mode,
    /// Whether the record has the row as it was before.
    pub has_old_row: bool,
    /// A flattened record may not, and then passes for an update.
    pub names_its_op: bool,
    /// Whether a row that it writes has every column of its table, so that one which is missing was dropped.
    pub has_all_columns: bool,
    pub bytes: usize,
}

impl Rows<'_> {
    pub fn data_bytes(&self) -> usize {
        let size = |body: Body<'_>| if let Body::Json(text) = body { text.len() } else { self.bytes };
        self.before.into_iter().chain(self.row).map(size).sum()
    }

    pub fn add_to(&self, plan: &mut Plan, event: Event, options: &Options, placeholder: &Placeholder) -> Decoded<()> {
        let start = plan.events.len();
        let added =
            self.try_add(plan, event, options, &mut Context::new(self.is_debezium.then_some(placeholder), self.bytes));
        if added != Ok(true) {
            plan.roll_back(start);
        }
        added.map(drop)
    }

    /// Returns whether the rows are to be kept.
    fn try_add(
        &self,
        plan: &mut Plan,
        mut event: Event,
        options: &Options,
        context: &mut Context<'_>,
    ) -> Decoded<bool> {
        let start = plan.events.len();
        if let Some(before) = self.before {
            plan.read(Part::Row, before, context)?;
            if self.is_keyless {
                plan.mark_absent_columns();
            }
            plan.keep_nanos(options, context)?;
            plan.end_row(Event { op: Op::Before, ..event.clone() });
        }
        if let Some(row) = self.row {
            plan.read(Part::Row, row, context)?;
            if self.is_keyless && event.op == Op::Delete {
                plan.mark_absent_columns();
            }
        }
        if let Some(key) = self.key {
            plan.read(if event.op.writes_row() { Part::Key } else { Part::KeyOfDelete }, key, context)?;
        }
        plan.keep_nanos(options, context)?;
        let own_key = options.settings.key.as_ref().or(options.key.as_ref().filter(|_| self.key.is_none()));
        if self.needs_key
            && let Some(name) = plan.first_null(own_key.unwrap_or(&plan.key_names))
        {
            // The delete event before this tombstone has already removed the row.
            if event.op == Op::Tombstone && options.record_format == RecordFormat::Envelope {
                return Ok(false);
            }
            if event.op != Op::Delete || !lacks_old_key(plan, options) {
                return Err(Fault::bad(format_args!(
                    "column {name:?} is part of the key, and it is missing or null; set the table's `key` to columns that always have values, or key = [] if its changes carry whole old rows"
                )));
            }
            event.flags |= Flag::NoOldKey as u8;
        }
        if event.op == Op::Update && self.row.is_none() {
            plan.mark_missing_document();
            event.flags |= Flag::NoDocument as u8;
        }
        match self.mode {
            Mode::Append => {
                check_placeholders(plan, &event, options)?;
                self.note_lacking_old_row(plan, &mut event, options);
            }
            Mode::Upsert => self.note_what_is_lacking(plan, &mut event, options),
        }
        let is_delete = event.op == Op::Delete;
        let has_row = event.op.writes_row() || is_delete;
        let is_whole = self.has_all_columns && (event.op.writes_row() || plan.has_schema());
        let has_key = self.key.is_some() || (self.is_keyless && options.follows_kafka_key);
        plan.end_row(event);
        // Only this tells a null in an appended old row from a column that the source has renamed.
        let shows_columns = self.mode == Mode::Append && is_delete && self.row.is_some() && !plan.has_schema();
        if (self.mode == Mode::Upsert && has_row) || shows_columns {
            let schema = plan.source_schema(is_whole || (shows_columns && self.has_all_columns), has_key, options);
            for event in &mut plan.events[start..] {
                event.schema = Some(schema.clone());
            }
        }
        Ok(true)
    }

    fn note_lacking_old_row(&self, plan: &Plan, event: &mut Event, options: &Options) {
        if event.op != Op::Delete {
            return;
        }
        let mut needed = options.deciding_columns();
        needed.retain(|name| !plan.key_names.contains(name));
        // Without a key, PostgreSQL sends either the whole old row or no delete.
        let may_invent = matches!(plan.connector.as_str(), "postgresql" | "") && !plan.key_names.is_empty();
        if !needed.is_empty() && (!self.has_old_row || (may_invent && plan.has_only_its_key(&needed))) {
            event.flags |= Flag::NoOldKey as u8;
        }
    }

    fn note_what_is_lacking(&self, plan: &mut Plan, event: &mut Event, options: &Options) {
        if !self.has_old_row && (event.op == Op::Update || event.has(Flag::KeyChange)) {
            plan.mark_silent_nulls();
        }
        let lacks_old_row = || match event.op {
            Op::Update => !self.has_old_row && self.names_its_op,
            Op::Delete => {
                let may_invent = plan.connector == "postgresql"
                    || (plan.connector.is_empty() && plan.record_format == RecordFormat::Flattened);
                may_invent && plan.has_only_its_key(options.settings.key.as_deref().unwrap_or_default())
            }
            _ => false,
        };
        if options.settings.key.is_some() && lacks_old_key(plan, options) && lacks_old_row() {
            event.flags |= Flag::NoOldKey as u8;
        }
    }
}

/// Whether the table's `key` has a column that Debezium's Kafka key lacks, and only an old row can give.
fn lacks_old_key(plan: &Plan, options: &Options) -> bool {
    let is_kafkas = |name: &String| name == MetadataColumn::Topic.column_name() || plan.key_names.contains(name);
    let is_flattened = plan.record_format == RecordFormat::Flattened && options.settings.layout.is_none();
    (plan.record_format == RecordFormat::Envelope || is_flattened)
        && plan.has_key_fields()
        && !options.settings.key.iter().flatten().all(is_kafkas)
}

/// An append-only table has no earlier row to take a value from, and no changelog in which to wait.
fn check_placeholders(plan: &Plan, event: &Event, options: &Options) -> Decoded<()> {
    let cause = event.cause_of_unavailable();
    match plan.first_unavailable().filter(|_| event.op.writes_row() && !options.settings.accepts(cause)) {
        Some(name) => Err(Fault::Undecided(format!(
            "column {name:?} has a TOAST placeholder in place of its value ({cause}); set accept = [\"{cause}\"] to store null there. REPLICA IDENTITY FULL avoids placeholders from then on"
        ))),
        None => Ok(()),
    }
}
