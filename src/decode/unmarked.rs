//! Decides what a record is when it has neither a `source` block nor the markers of ExtractNewRecordState. Pure.
//!
//! The answer picks a new table's mode. A table that exists, or whose mode is set, goes on as it began.

use super::options::Options;
use crate::change::{Record, RecordFormat};
use crate::config::Mode;

#[derive(Clone, Copy)]
pub struct Hints {
    known: RecordFormat,
    mode: Option<Mode>,
    has_key: bool,
    imitates_a_sink: bool,
    /// Whether the schemas are named `….Key` and `….Value`, as Debezium names a table's.
    has_row_schemas: bool,
}

impl Hints {
    pub fn new(options: &Options, has_row_schemas: bool) -> Self {
        Self {
            known: options.record_format,
            mode: options.mode,
            has_key: options.key.as_ref().is_some_and(|key| !key.is_empty()),
            imitates_a_sink: options.settings.layout.is_some(),
            has_row_schemas,
        }
    }

    /// Whether `before`, `after` and `op` alone make an envelope, as they do in Flink's debezium-json.
    pub fn takes_bare_envelopes(self) -> bool {
        match self.known {
            _ if self.imitates_a_sink => false,
            RecordFormat::Unknown => self.mode != Some(Mode::Append),
            known => known == RecordFormat::Envelope,
        }
    }

    pub fn is_flattened(self, record: &Record<'_>) -> bool {
        let has_context = has_context(record);
        // Without a key nothing says which row an event replaces. An outbox event has an id of its own, and shares its
        // key with the other events of its aggregate.
        let names_a_row = || record.key.is_some() && record.header("id").is_none();
        match self.known {
            _ if self.imitates_a_sink => has_context,
            RecordFormat::Unknown if self.mode.is_some() || self.has_key => has_context,
            RecordFormat::Unknown if has_context => names_a_row(),
            RecordFormat::Unknown | RecordFormat::Flattened => has_context || self.has_row_schemas,
            RecordFormat::Plain => has_context && names_a_row(),
            RecordFormat::Envelope => has_context,
        }
    }
}

/// Whether it has the headers that Debezium puts on every record.
pub fn has_context(record: &Record<'_>) -> bool {
    record.headers().any(|(name, _)| name.starts_with(b"__debezium."))
}
