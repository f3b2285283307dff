//! The sink that wrote a table before Frazil: where it stopped, and whether it has stayed stopped.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use iceberg::spec::SnapshotRef;

use crate::change::Offsets;
use crate::config::{Config, Start, TableName, TakeoverSettings};
use crate::error::{Error, Result};
use crate::source::Source;
use crate::table::{Table, state};

/// Kafka Connect's Iceberg sinks store their control topic's offsets in a summary property with this prefix, followed
/// by that topic and their group.
const OFFSETS_PROPERTY: &str = "kafka.connect.offsets.";

/// A table with `start = "connect"` that Frazil has not written yet.
pub struct TakenTable<'a> {
    pub config: &'a Config,
    pub name: &'a TableName,
    /// None if it does not exist.
    pub main: Option<&'a Table>,
    pub topics: &'a BTreeSet<Arc<str>>,
}

/// Where a table begins that another sink may have written.
pub struct TakeoverStart {
    pub offsets: Offsets,
    /// Whether the stopped sink left the table at these offsets.
    pub is_resumed: bool,
}

#[async_trait]
pub trait PreviousSink: Send + Sync {
    /// Fails unless the sink has stopped, and has committed all that its offsets cover.
    async fn start_of(&self, table: &TakenTable<'_>, source: &dyn Source) -> Result<TakeoverStart>;
}

/// The properties that sinks left in the table's snapshots, newest first.
pub fn marks(main: Option<&Table>) -> Vec<(&String, &String)> {
    main.into_iter()
        .flat_map(|main| state::ancestry(main.metadata(), main.head()))
        .flat_map(|snapshot| &snapshot.summary().additional_properties)
        .filter(|(property, _)| property.starts_with(OFFSETS_PROPERTY))
        .collect()
}

pub fn own_mark(settings: &TakeoverSettings) -> String {
    format!("{OFFSETS_PROPERTY}{}.{}", settings.control_topic, settings.offsets_group)
}

/// Whether the sink that is taken over has committed to the table.
pub fn has_written(config: &Config, table: &Table) -> bool {
    let own = config.takeover.as_ref().map(own_mark);
    marks(Some(table)).into_iter().any(|(property, _)| Some(property) == own.as_ref())
}

/// A sink that runs again after the takeover adds records that Frazil has stored, or will store.
pub fn check_sink_stayed_stopped(table: &Table) -> Result<()> {
    let has = |snapshot: &SnapshotRef, prefix: &str| {
        snapshot.summary().additional_properties.keys().any(|property| property.starts_with(prefix))
    };
    let newer = state::ancestry(table.metadata(), table.head()).take_while(|own| !has(own, state::SUMMARY_KEY));
    let has_state = table.metadata().properties().contains_key(&state::copy_key(table.branch()));
    let is_taken_over = has_state && table.settings().start == Some(Start::Connect);
    match newer.filter(|own| is_taken_over && has(own, OFFSETS_PROPERTY)).last() {
        Some(snapshot) => Err(Error::stop(format!(
            "a Kafka Connect sink has written to it since the takeover, so it may hold records twice. Stop the connector, \
             and roll the table back to before snapshot {}, or run `frazil rebuild`",
            snapshot.snapshot_id()
        ))),
        None => Ok(()),
    }
}
