//! One batch while it is shaped: which of its rows count, and which values are taken out.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::BooleanArray;

use super::evaluate::AtRow;
use super::lacking::Needs;
use crate::change::{Cause, ChangeBatch, Event, Flag, Op, SourceSchema};
use crate::config::TableSettings;
use crate::error::Result;

/// How a table finds the row that an event changes.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    ByKey,
    ByValues,
    Appended,
}

/// One batch on its way.
pub struct Step<'a> {
    pub batch: ChangeBatch,
    pub rows: Rows,
    /// The columns that an event keeps when its row is left out.
    pub key: Vec<&'a String>,
    pub losses: BTreeMap<Cause, u64>,
    /// How many rows the filter has left out.
    pub filtered: u64,
}

pub fn select(events: &[Event], test: impl Fn(&Event) -> bool) -> BooleanArray {
    events.iter().map(test).collect::<Vec<_>>().into()
}

impl Step<'_> {
    /// Whether the event has a row that the table would store, or look for.
    pub fn has_row(&self, event: &Event) -> bool {
        let is_old_row = matches!(event.op, Op::Delete | Op::Before);
        !event.has(Flag::LeftOut) && (event.op.writes_row() || (is_old_row && self.rows != Rows::ByKey))
    }

    /// Fails at the first row that lacks what is needed, unless the user accepts that, or it `is_decided` anyway.
    pub fn check(
        &mut self,
        needs: &Needs<'_>,
        settings: &TableSettings,
        is_decided: impl Fn(&Event) -> bool,
    ) -> Result<(), AtRow> {
        let mut last_whole: Option<Option<*const SourceSchema>> = None;
        for (row, event) in self.batch.events.iter().enumerate() {
            // Nearly all events lack nothing, and have the schema of the one before.
            let schema = event.schema.as_ref().map(Arc::as_ptr);
            let is_usual = event.unavailable.is_none() && !event.has(Flag::NoOldKey);
            if (is_usual && last_whole == Some(schema)) || !self.has_row(event) || is_decided(event) {
                continue;
            }
            match needs.lack(&self.batch, event, settings) {
                None => last_whole = Some(schema),
                Some((cause, _)) if settings.accepts(cause) => *self.losses.entry(cause).or_default() += 1,
                Some((cause, what)) => return Err((row, needs.error(cause, &what))),
            }
        }
        Ok(())
    }

    pub fn leave_out(&mut self, passes: impl Fn(usize) -> bool) {
        for row in 0..self.batch.events.len() {
            if self.has_row(&self.batch.events[row]) && !passes(row) {
                self.batch.events[row].flags |= Flag::LeftOut as u8;
            }
        }
    }

    /// Leaves nothing to apply of the other changes. They stay in the batch, since transactions count them.
    pub fn drop_changes(&mut self, passes: impl Fn(usize) -> bool) {
        let mut passes_next = true;
        for (row, event) in self.batch.events.iter_mut().enumerate().rev() {
            // An update's old row goes where its new one does.
            passes_next = if event.op == Op::Before { passes_next } else { event.op == Op::Truncate || passes(row) };
            if !passes_next {
                event.flags |= Flag::LeftOut as u8 | Flag::Erased as u8;
            }
        }
    }

    pub fn remove_column(&mut self, name: &str) {
        if let Some(at) = self.batch.place_of(name) {
            self.batch.columns.remove(at);
            self.batch.arrays.remove(at);
        }
        self.make_available(name);
    }

    /// The name of the column that holds a timestamp's last three digits, if the batch may have one.
    pub fn nanos_of(&self, name: &str) -> Option<String> {
        let is_timestamp = self.batch.arrays[self.batch.place_of(name)?].data_type().is_temporal();
        Some(format!("{name}_nanos")).filter(|nanos| is_timestamp && !self.key.contains(&nanos))
    }

    pub fn remove_with_nanos(&mut self, name: &str) {
        if let Some(nanos) = self.nanos_of(name) {
            self.remove_column(&nanos);
        }
        self.remove_column(name);
    }

    pub fn make_available(&mut self, name: &str) {
        for event in self.batch.events.iter_mut().filter(|event| event.unavailable().iter().any(|own| own == name)) {
            let rest: Arc<[String]> = event.unavailable().iter().filter(|own| *own != name).cloned().collect();
            event.unavailable = (!rest.is_empty()).then_some(rest);
        }
    }

    /// Takes the values out of the rows that are left out, and of those in `key_only`.
    pub fn blank(&mut self, key_only: &[usize]) -> Result<()> {
        let left_out = select(&self.batch.events, |event| event.has(Flag::LeftOut));
        let mut valueless: Vec<bool> = left_out.values().iter().collect();
        for row in key_only {
            valueless[*row] = true;
        }
        let (valueless, keyless) = (BooleanArray::from(valueless), select(&self.batch.events, Event::is_erased));
        for (column, array) in self.batch.columns.iter().zip(&mut self.batch.arrays) {
            let rows = match (self.key.contains(&&column.name), self.batch.key.contains(&column.name)) {
                (true, _) => &keyless,
                (false, true) => &left_out,
                (false, false) => &valueless,
            };
            if rows.has_true() {
                *array = arrow::compute::nullif(array, rows)?;
            }
        }
        for event in self.batch.events.iter_mut().filter(|event| event.has(Flag::LeftOut)) {
            event.unavailable = None;
        }
        Ok(())
    }
}
