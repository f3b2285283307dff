//! Finds the events that lack a value which an expression or a route needs.

use std::collections::BTreeSet;

use crate::change::{Cause, ChangeBatch, Event, Flag, Op, RecordFormat, TypeSource};
use crate::config::TableSettings;
use crate::error::Error;

/// Whether the source's table had no such column when the event was made. A plain record may just leave a null out.
pub fn is_not_a_column(batch: &ChangeBatch, event: &Event, name: &str) -> bool {
    let whole_row = event.schema.as_ref().map(|schema| &schema.columns).filter(|columns| !columns.is_empty());
    match batch.place_of(name) {
        // Without a schema a batch has every column that its topic has had. Flattening adds some that no table has.
        Some(at) => {
            let is_guessed = batch.columns[at].type_source == TypeSource::Inferred && !name.starts_with("__");
            is_guessed && whole_row.is_some_and(|columns| columns.iter().all(|column| column.name != name))
        }
        None => whole_row.is_some() || (batch.record_format == RecordFormat::Envelope && event.schema.is_none()),
    }
}

/// The columns that something reads, and what errors call it.
pub struct Needs<'a> {
    pub reader: &'a str,
    pub columns: &'a BTreeSet<String>,
    /// Whether a delete's old row must be a real one.
    pub needs_old_row: bool,
}

impl Needs<'_> {
    /// Whether an update has left all the columns as they were, and sent none of them.
    pub fn are_unchanged(&self, event: &Event) -> bool {
        !event.unavailable().is_empty()
            && !self.columns.is_empty()
            && event.cause_of_unavailable() == Cause::UnavailableValue
            && self.columns.iter().all(|name| event.unavailable().contains(name))
    }

    /// Why the event does not decide the result, if it does not.
    pub fn lack(&self, batch: &ChangeBatch, event: &Event, settings: &TableSettings) -> Option<(Cause, String)> {
        if let Some(name) = self.columns.iter().find(|name| event.unavailable().contains(name)) {
            let what =
                format!("column {name:?}, whose value the event leaves out, as it does an unchanged TOAST value");
            return Some((event.cause_of_unavailable(), what));
        }
        if self.needs_old_row && event.op == Op::Delete && event.has(Flag::NoOldKey) {
            return Some((Cause::UnidentifiedRow, "the old row of a delete, which has only its key".into()));
        }
        let name = self.columns.iter().find(|name| settings.layout.is_none() && is_not_a_column(batch, event, name))?;
        let what =
            format!("column {name:?}, which the row does not have: it was dropped or renamed, or is added later");
        Some((Cause::UnknownValues, what))
    }

    pub fn error(&self, cause: Cause, what: &str) -> Error {
        let remedy = match cause {
            Cause::UnknownValues => {
                "Change that setting and rebuild, or keep the name with renamed = { NEW = \"OLD\" }"
            }
            _ => "REPLICA IDENTITY FULL avoids this from then on",
        };
        Error::stop(format!(
            "{} needs {what} ({cause}). {remedy}; accept = [\"{cause}\"] takes null for it",
            self.reader
        ))
    }
}
