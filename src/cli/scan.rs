//! `frazil scan`.

use iceberg::spec::SnapshotRef;

use super::args::Scan;
use super::output::RowPrinter;
use super::tables::find_table;
use crate::change::time::format_millis;
use crate::clock;
use crate::config::{Config, parse_duration, parse_time_ms};
use crate::error::{Error, Result};

use crate::table::partition::no_such_column;

use crate::table::state::ancestry;
use crate::table::{LiveRows, Table, schema};

/// A time, or how long ago.
pub fn parse_moment(text: &str) -> Result<i64> {
    let ago = parse_duration(text.trim_end_matches("ago").trim()).ok().map(|ago| clock::now_ms() - clock::millis(ago));
    parse_time_ms(text).or(ago).ok_or_else(|| {
        Error::usage(format!("{text:?} is not a time; write it like 2026-01-31T12:00:00Z or \"2h ago\""))
    })
}

pub fn snapshot_by_id(table: &Table, id: i64) -> Result<&SnapshotRef> {
    table.metadata().snapshot_by_id(id).ok_or_else(|| {
        Error::stop(format!(
            "table {} has no snapshot {id}; it may have expired, and `frazil history` lists the others",
            table.name
        ))
    })
}

/// The snapshot that was current at that time: by the table's log, which knows of rollbacks, or else by the retained snapshots.
pub fn snapshot_as_of(table: &Table, at_ms: i64) -> Result<&SnapshotRef> {
    let metadata = table.metadata();
    let logged = metadata
        .history()
        .iter()
        .rfind(|entry| entry.timestamp_ms <= at_ms)
        .filter(|_| table.branch() == "main")
        .and_then(|entry| metadata.snapshot_by_id(entry.snapshot_id));
    let tagged = table
        .loaded()
        .refs
        .iter()
        // With `history.daily_tags` the user has asked for one state a day. Any other tag may be far older than the time.
        .filter(|(name, _)| name.starts_with(crate::maintain::DAILY_TAG))
        .filter_map(|(_, tag)| metadata.snapshot_by_id(tag.snapshot_id));
    let retained = ancestry(metadata, table.head())
        .chain(tagged)
        .filter(|snapshot| snapshot.timestamp_ms() <= at_ms)
        .max_by_key(|snapshot| snapshot.timestamp_ms());
    let is_exact = ancestry(metadata, table.head()).any(|snapshot| snapshot.timestamp_ms() <= at_ms);
    if let Some(snapshot) = retained.filter(|_| logged.is_none() && !is_exact) {
        tracing::warn!(
            "the snapshots of that time have expired; this is the tagged one of {}",
            format_millis(snapshot.timestamp_ms())
        );
    }
    logged.or(retained).ok_or_else(|| {
        Error::stop(format!(
            "table {} retains no snapshot from {} or before; `frazil history` lists them",
            table.name,
            format_millis(at_ms)
        ))
    })
}

pub async fn scan(config: &Config, options: &Scan) -> Result<()> {
    let table = find_table(config, &options.table).await?;
    let past = match (options.snapshot, &options.as_of) {
        (Some(id), _) => Some(snapshot_by_id(&table, id)?),
        (None, Some(time)) => Some(snapshot_as_of(&table, parse_moment(time)?)?),
        (None, None) => None,
    };
    let mut columns =
        schema::columns_of(&*past.map_or(Ok(table.schema().clone()), |snapshot| snapshot.schema(table.metadata()))?)?;
    if !options.columns.is_empty() {
        let find = |name: &String| columns.iter().find(|column| column.name == name.trim()).cloned();
        let pick = |name| {
            find(name)
                .ok_or_else(|| no_such_column("--columns", name, columns.iter().map(|column| column.name.as_str())))
        };
        columns = options.columns.iter().map(pick).collect::<Result<_>>()?;
    }
    let live = LiveRows::load(&table, &table.contents_of(past.or(table.head())).await?).await?;
    let mut files: Vec<_> = live.files.values().collect();
    files.sort_by_key(|file| file.entry.sequence);
    let (mut printer, limit) = (RowPrinter::new(options.format, columns.clone())?, options.limit.unwrap_or(usize::MAX));
    for file in files {
        if printer.rows() == limit {
            break;
        }
        let mut reader = file.open(&table, &columns).await?;
        while printer.rows() < limit
            && let Some(arrays) = reader.next().await?
        {
            (0..arrays[0].len().min(limit - printer.rows())).try_for_each(|row| printer.row(&arrays, row))?;
        }
    }
    printer.finish()
}
