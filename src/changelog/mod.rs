//! The changelog: an append-only Iceberg table with every change to one main table, over a range of offsets.
//!
//! This module names, creates and reads it, through the catalog and the table's storage. The coordinator appends to it,
//! and maintenance trims it.
//!
//! It holds every event from its state's `start` up to its `offsets`, and counts only while the main table's cut lies
//! in that range and has the same epoch. Otherwise it is emptied and starts again at the cut. Another engine may
//! compact it, so events are found by their offsets, whatever files hold them.

mod file_cache;
mod reader;
pub mod rows;
pub mod schemas;
pub mod segments;
mod window;

use std::sync::Arc;

use arrow::array::{ArrayRef, TimestampMicrosecondArray};
use iceberg::spec::{FormatVersion, Schema, UnboundPartitionSpec};

pub use self::file_cache::{CacheBudget, CachedFile, FileCache};
pub use self::reader::{Batch, FilePlace, Reader, unordered_count};
pub use self::window::{Place, Projection, Window};
use crate::catalog::NewTable;
use crate::change::schema::SchemaBuilder;
use crate::change::{ChangeBatch, Column, ColumnType, Event};
use crate::config::{INTERNAL_NAMESPACE, TableName, portable};
use crate::error::Result;
use crate::retry::Retries;
use crate::table::evolve::without_ids;
use crate::table::state::State;
use crate::table::{Edit, Entry, Table, profile};
use crate::{clock, transform};

/// The name of a table that Frazil keeps for `main`. It has part of that table's UUID, so that one which is dropped and
/// made again gets new ones.
pub fn internal_name(main: &Table, branch: &str, suffix: &str) -> TableName {
    let branch = if branch == "main" { String::new() } else { format!("_{branch}") };
    let mut name = portable(&format!("{}{branch}", main.name));
    name.truncate(200);
    TableName::new(INTERNAL_NAMESPACE, &format!("{name}_{:08x}{suffix}", main.metadata().uuid().as_fields().0))
}

pub fn name_of(main: &Table) -> TableName {
    internal_name(main, main.branch(), "")
}

pub async fn load(main: &Table) -> Result<Option<Table>> {
    Table::load(main.catalog(), &name_of(main), &main.settings().for_internal_table()).await
}

/// Whether the main table's cut lies in the changelog's range.
pub fn continues(changelog: &State, main: &State) -> bool {
    changelog.epoch == main.epoch && changelog.offsets.covers(&main.offsets) && main.offsets.covers(&changelog.start)
}

fn starting_at(main: &State) -> State {
    State {
        offsets: main.offsets.clone(),
        start: main.offsets.clone(),
        topic_ids: main.topic_ids.clone(),
        epoch: main.epoch,
        trimmed_ms: main.latest_ms,
        shaping: main.shaping.clone(),
        ..State::default()
    }
}

/// Readies what `load` gave for appends. A changelog that is missing, or does not continue from the main table's cut,
/// starts anew there.
pub async fn open(main: &mut Table, loaded: Option<Table>) -> Result<Table> {
    let mut changelog = match loaded {
        Some(changelog) => changelog,
        None => create(main).await?,
    };
    let mut retries = Retries::for_conflicts();
    loop {
        let seen = main.state()?;
        let continuing = |changelog: &Table| changelog.state().is_ok_and(|state| continues(&state, &seen));
        if continuing(&changelog) {
            return Ok(changelog);
        }
        // The two were loaded at different moments, so a mismatch counts only if it is still there after both are
        // reloaded, and the main table's state has not changed meanwhile.
        changelog.refresh().await?;
        main.refresh().await?;
        if continuing(&changelog) {
            continue;
        }
        if main.state()? != seen {
            retries.after_conflict().await?;
            continue;
        }
        tracing::info!(table = %main.name,
            "table {}: its changelog does not continue from its offsets, so it starts anew from them",
            main.name
        );
        let edit = Edit {
            removed: changelog.contents().await?.files().cloned().collect(),
            state: starting_at(&seen),
            schema: without_reshaped_columns(&changelog, &seen, main)?,
            ..Edit::default()
        };
        if changelog.commit_on_head(edit).await?.is_none() {
            retries.after_conflict().await?;
        }
    }
}

/// A column whose mask or expression has changed may have another type from now on, or be gone.
fn without_reshaped_columns(changelog: &Table, state: &State, main: &Table) -> Result<Option<Schema>> {
    let stored = changelog.state().map(|own| own.shaping).unwrap_or_default();
    let changed =
        transform::changed_columns(&transform::changed_parts(&stored, &state.shaping, &main.settings().renamed));
    let mut columns = changelog.columns()?;
    columns.retain(|column| rows::source_name(&column.name).is_none_or(|name| !changed.contains(name)));
    let builder = SchemaBuilder::new(Some(changelog.schema()), changelog.metadata().last_column_id());
    (!changed.is_empty()).then(|| builder.build(&columns, &[], &[])).transpose()
}

async fn create(main: &Table) -> Result<Table> {
    // Events fill `_source_table`. If the source has its own, that comes with its next event.
    let row = main
        .columns()?
        .into_iter()
        .filter(|column| column.name != crate::config::SOURCE_TABLE_COLUMN)
        .filter(|column| !main.settings().keeps_versions || !crate::config::VERSION_COLUMNS.contains(&&*column.name))
        .map(|column| Column { name: rows::stored_name(&column.name), ..without_ids(&column) });
    let schema = SchemaBuilder::new(None, 0).build(&own_columns().chain(row).collect::<Vec<_>>(), &[], &[])?;
    let mut properties = profile::defaults();
    properties.insert(profile::ORIGIN.into(), starting_at(&main.state()?).to_json(None)?);
    properties.insert(profile::CHANGELOG_OF.into(), main.name.to_string());
    // A flush is one file, so that the two rows of one update are never parted.
    properties.insert("write.target-file-size-bytes".into(), (1_u64 << 40).to_string());
    properties.insert("write.metadata.previous-versions-max".into(), "10".into());
    properties.insert("write.metadata.metrics.default".into(), "none".into());
    properties.extend(
        [rows::SOURCE_TS, rows::TIMESTAMP, rows::OFFSET, rows::STORED_AT]
            .map(|name| (format!("write.metadata.metrics.column.{name}"), "full".into())),
    );
    let version = main.metadata().format_version().max(FormatVersion::V2);
    Table::create(
        main.catalog(),
        &name_of(main),
        &main.settings().for_internal_table(),
        NewTable { schema, spec: UnboundPartitionSpec::default(), version, properties },
    )
    .await
}

/// The batch with the changelog's own columns in front.
pub fn with_event_columns(batch: ChangeBatch) -> ChangeBatch {
    let has_blocks = batch.events.iter().any(|event| event.transaction.is_some());
    let blocks = has_blocks.then(|| (rows::transaction_columns(), rows::transaction_arrays(&batch.events)));
    let (block_columns, block_arrays) = blocks.unzip();
    let stored_at: ArrayRef = Arc::new(
        TimestampMicrosecondArray::from_value(clock::now_ms() * 1000, batch.events.len()).with_timezone("+00:00"),
    );
    let row = batch.columns.iter().map(|column| Column { name: rows::stored_name(&column.name), ..column.clone() });
    ChangeBatch {
        columns: own_columns().chain(block_columns.into_iter().flatten()).chain(row).collect(),
        arrays: rows::event_arrays(&batch.events)
            .into_iter()
            .chain([stored_at])
            .chain(block_arrays.into_iter().flatten())
            .chain(batch.arrays.iter().cloned())
            .collect(),
        events: batch.events,
        key: Vec::new(),
        record_format: batch.record_format,
    }
}

/// The source's columns as the changelog has them, under their own names.
pub fn row_columns(changelog: &Table) -> Result<Vec<Column>> {
    Ok(changelog
        .columns()?
        .into_iter()
        .filter_map(|column| Some(Column { name: rows::source_name(&column.name)?.to_owned(), ..column }))
        .collect())
}

/// What a flush has just committed as one file, where `arrays` are in the changelog's `columns`.
pub fn cached_file(
    path: String,
    sequence: i64,
    columns: Vec<Column>,
    batches: impl Iterator<Item = (Vec<Event>, Vec<ArrayRef>)>,
) -> CachedFile {
    let is_source = |column: &Column| rows::source_name(&column.name).is_some();
    let row = |arrays: Vec<ArrayRef>| {
        columns.iter().zip(arrays).filter(|(column, _)| is_source(column)).map(|(_, array)| array).collect()
    };
    let batches = batches.map(|(events, arrays)| (events, row(arrays))).collect();
    CachedFile { path, sequence, columns: columns.into_iter().filter(is_source).collect(), batches, encoded: None }
}

fn own_columns() -> impl Iterator<Item = Column> {
    rows::event_columns().into_iter().chain([Column::new(rows::STORED_AT, ColumnType::TIMESTAMPTZ)])
}

fn latest(changelog: &Table, file: &Entry, column: &str) -> Option<i64> {
    Some(file.integer_bounds(changelog.schema().field_id_by_name(column)?)?.1 / 1000)
}

/// The time of the latest event in a file, by the source's clock where the file has it.
pub fn latest_ms(changelog: &Table, file: &Entry) -> Option<i64> {
    latest(changelog, file, rows::SOURCE_TS).or_else(|| latest(changelog, file, rows::TIMESTAMP))
}

/// When the file's last row was stored. Retention counts from then, so a backlog's old events are kept just as long.
pub fn stored_ms(changelog: &Table, file: &Entry) -> Option<i64> {
    latest(changelog, file, rows::STORED_AT)
}

pub fn first_stored_ms(changelog: &Table, file: &Entry) -> Option<i64> {
    Some(file.integer_bounds(changelog.schema().field_id_by_name(rows::STORED_AT)?)?.0 / 1000)
}

/// Oldest first. After a column was rewritten, all files share a sequence number.
pub async fn files_in_order(changelog: &Table) -> Result<Vec<Arc<Entry>>> {
    let mut files: Vec<_> = changelog.contents().await?.data().cloned().collect();
    files.sort_by_cached_key(|file| (file.sequence, stored_ms(changelog, file)));
    Ok(files)
}

/// Reads the whole changelog, with `columns` of its rows.
pub async fn read<'a>(changelog: &'a Table, columns: &[Column]) -> Result<Reader<'a>> {
    Reader::new(changelog, Projection::new(changelog, columns)?, files_in_order(changelog).await?).await
}
