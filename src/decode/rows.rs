//! The rows of one record, added to a batch whole or not at all.

use super::context::{Context, Placeholder};
use super::fault::{Decoded, Fault};
use super::frame::Body;
use super::options::Options;
use super::plan::{Part, Plan};
use crate::change::{Event, Op, RecordFormat};

/// What one record adds to a batch.
pub struct Rows<'a> {
    pub before: Option<Body<'a>>,
    pub row: Option<Body<'a>>,
    pub key: Option<Body<'a>>,
    pub needs_key: bool,
    pub is_keyless: bool,
    pub is_debezium: bool,
    pub bytes: usize,
}

impl Rows<'_> {
    pub fn data_bytes(&self) -> usize {
        let size = |body: Body<'_>| if let Body::Json(text) = body { text.len() } else { self.bytes };
        self.before.into_iter().chain(self.row).map(size).sum()
    }

    pub fn add_to(&self, plan: &mut Plan, event: &Event, options: &Options, placeholder: &Placeholder) -> Decoded<()> {
        let start = plan.events.len();
        let added =
            self.try_add(plan, event, options, &mut Context::new(self.is_debezium.then_some(placeholder), self.bytes));
        if added != Ok(true) {
            plan.roll_back(start);
        }
        added.map(drop)
    }

    /// Returns whether the rows are to be kept.
    fn try_add(&self, plan: &mut Plan, event: &Event, options: &Options, context: &mut Context<'_>) -> Decoded<bool> {
        if let Some(before) = self.before {
            plan.read(Part::Row, before, context)?;
            if self.is_keyless {
                plan.mark_absent_columns();
            }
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
        let own_key = options.settings.key.as_ref().or(options.key.as_ref().filter(|_| self.key.is_none()));
        if self.needs_key
            && let Some(name) = plan.first_null(own_key.unwrap_or(&plan.key_names))
        {
            // The delete event before this tombstone has already removed the row.
            if event.op == Op::Tombstone && options.record_format == RecordFormat::Envelope {
                return Ok(false);
            }
            return Err(Fault::bad(format_args!("column {name:?} is part of the key, and it is missing or null")));
        }
        plan.end_row(event.clone());
        Ok(true)
    }
}
