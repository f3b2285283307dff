//! The change feed: the events that took a table from one of its snapshots to another, read from its changelog.

use arrow::array::{ArrayRef, BooleanArray};
use arrow::compute::filter;

use super::status::offsets_text;
use super::time_travel::state_at;
use crate::change::{Column, Event, Flag, Op, RecordFormat};
use crate::changelog::rows::{metadata_array, metadata_type};
use crate::changelog::{self, Batch, Projection, Reader};
use crate::config::MetadataColumn;
use crate::coordinator::free_name;
use crate::error::{Error, Result};
use crate::table::Table;
use crate::table::profile::Profile;
use crate::table::state::State;

/// The columns that come before the row's.
const FACTS: [MetadataColumn; 5] = [
    MetadataColumn::Op,
    MetadataColumn::Topic,
    MetadataColumn::Partition,
    MetadataColumn::Offset,
    MetadataColumn::SourceTs,
];

pub struct ChangeFeed {
    log: Table,
    from: State,
    to: State,
    record_format: RecordFormat,
    has_key: bool,
    row_columns: Vec<Column>,
}

impl ChangeFeed {
    /// `since` and `until` are snapshot ids or times.
    pub async fn open(table: &Table, profile: &Profile, since: &str, until: Option<&str>) -> Result<Self> {
        let to = until.map_or_else(|| table.state(), |until| state_at(table, until))?;
        Self::between(table, profile, Some(state_at(table, since)?), to).await
    }

    /// Without `from`, it has all that the changelog retains.
    pub async fn between(table: &Table, profile: &Profile, from: Option<State>, to: State) -> Result<Self> {
        let log = changelog::load(table).await?.ok_or_else(|| {
            Error::stop(format!(
                "table {} has no changelog; an append-only table is its own history, so use `frazil scan`",
                table.name
            ))
        })?;
        let range = log.state()?;
        let from = from.unwrap_or(State { offsets: range.start.clone(), epoch: range.epoch, ..State::default() });
        if from.epoch == to.epoch && !to.offsets.covers(&from.offsets) {
            return Err(Error::bad_setting("--since is later than --until, or was rolled back"));
        }
        if from.offsets != to.offsets && !(changelog::continues(&range, &from) && changelog::continues(&range, &to)) {
            return Err(Error::stop(format!(
                "some of those changes have been trimmed from the changelog, which now starts at offsets {}; \
                 `changelog.retention` says how long they stay",
                offsets_text(&range.start)
            )));
        }
        let (mut row_columns, stored) = (changelog::row_columns(&log)?, &table.settings().metadata_columns);
        row_columns
            .retain(|column| !FACTS.iter().any(|fact| stored.contains(fact) && fact.column_name() == column.name));
        Ok(Self { log, from, to, record_format: profile.records, has_key: !profile.key.is_empty(), row_columns })
    }

    pub fn columns(&self) -> Vec<Column> {
        let facts =
            FACTS.map(|fact| Column::new(free_name(fact.column_name(), &self.row_columns), metadata_type(fact)));
        facts.into_iter().chain(self.row_columns.iter().cloned()).collect()
    }

    fn is_wanted(&self, event: &Event) -> bool {
        // An envelope's tombstone only repeats its delete.
        (event.op != Op::Tombstone || self.record_format != RecordFormat::Envelope)
            && event.op != Op::Skipped
            && !event.is_erased()
            && (!event.has(Flag::LeftOut) || (self.has_key && event.op == Op::Update))
            && !self.from.offsets.passed(&event.at, event.offset)
            && self.to.offsets.passed(&event.at, event.offset)
    }

    /// The batches that have the changes, among others.
    pub async fn reader(&self) -> Result<Reader<'_>> {
        let projection = Projection::new(&self.log, &self.row_columns)?;
        let applied = self.from.applied_sequence(self.log.metadata());
        let mut files = changelog::files_in_order(&self.log).await?;
        files.retain(|file| file.sequence > applied);
        Reader::new(&self.log, projection, files).await
    }

    /// The arrays of `columns`.
    pub fn changes_in(&self, Batch { mut events, arrays: row, .. }: Batch) -> Result<Vec<ArrayRef>> {
        let wanted: BooleanArray = events.iter().map(|event| Some(self.is_wanted(event))).collect();
        // An update whose row is not the table's deletes it, if it was.
        for event in events.iter_mut().filter(|event| event.has(Flag::LeftOut)) {
            event.op = Op::Delete;
        }
        let arrays = FACTS.iter().map(|fact| metadata_array(*fact, &events)).chain(row);
        Ok(arrays.map(|array| filter(&array, &wanted)).collect::<Result<_, _>>()?)
    }
}
