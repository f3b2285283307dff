//! `frazil history` and `frazil changes`.

use serde_json::json;

use super::args::Format;
use super::output::{RowPrinter, print, print_table, safe_json};
use super::scan::{parse_moment, snapshot_as_of, snapshot_by_id};
use super::status::offsets_text;
use super::tables::{find_own_table, find_table};
use crate::api::tables::{row_count, total};
use crate::change::time::format_millis;
use crate::change::{Column, Op, Origin};
use crate::changelog::rows::{fact_array, fact_kind};
use crate::changelog::{self, Projection};
use crate::config::{Config, MetadataColumn};
use crate::error::{Error, Result};
use crate::table::state::{State, ancestry};
use crate::table::{Selection, Table, profile};

pub async fn history(config: &Config, name: &str, as_json: bool) -> Result<()> {
    let table = find_table(config, name).await?;
    let mut snapshots: Vec<_> = table.metadata().snapshots().collect();
    snapshots.sort_by_key(|snapshot| (snapshot.sequence_number(), snapshot.timestamp_ms()));
    let current: Vec<i64> = ancestry(table.metadata(), table.head()).map(|snapshot| snapshot.snapshot_id()).collect();
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for snapshot in snapshots {
        let (id, time, operation) =
            (snapshot.snapshot_id(), format_millis(snapshot.timestamp_ms()), snapshot.summary().operation.as_str());
        let (offsets, count, added) = (
            State::in_summary(snapshot)?.map(|state| state.offsets),
            row_count(Some(snapshot)),
            total(Some(snapshot), "added-records"),
        );
        let refs: Vec<&str> = table
            .loaded()
            .refs
            .iter()
            .filter(|(_, reference)| reference.snapshot_id == id)
            .map(|(name, _)| name.as_str())
            .collect();
        let is_current = current.contains(&id);
        let note = if is_current || !refs.is_empty() { refs.join(" ") } else { "(not an ancestor)".into() };
        let known = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        rows.push(vec![
            id.to_string(),
            time.clone(),
            operation.into(),
            known(count.map(|count| count.to_string())),
            added.to_string(),
            known(offsets.as_ref().map(offsets_text)),
            note,
        ]);
        objects.push(json!({"snapshot_id": id, "time": time, "operation": operation, "rows": count, "added_rows": added, "offsets": offsets, "refs": refs, "is_ancestor": is_current}));
    }
    if as_json {
        return print(safe_json(serde_json::to_string_pretty(&json!({"snapshots": objects}))?));
    }
    print_table(&["snapshot", "time", "operation", "rows", "written", "offsets", "refs"], rows)
}

/// The state at a snapshot, given by its id, or at a time.
fn state_at(table: &Table, point: &str) -> Result<State> {
    let metadata = table.metadata();
    // Snapshot ids are far larger than times in milliseconds.
    if let Some(id) = point
        .parse::<i64>()
        .ok()
        .filter(|id| *id > 1 << 45 || parse_moment(point).is_err() || metadata.snapshot_by_id(*id).is_some())
    {
        return table.state_at(Some(snapshot_by_id(table, id)?));
    }
    let at_ms = parse_moment(point)?;
    let root = ancestry(metadata, table.head()).last().filter(|oldest| oldest.sequence_number() <= 1);
    if table.head().is_none() || root.is_some_and(|root| at_ms < root.timestamp_ms()) {
        return profile::origin(metadata);
    }
    let snapshot = snapshot_as_of(table, at_ms).map_err(|error| {
        Error::stop(format!("{error}. The changes from then on have been trimmed, or can no longer be told apart"))
    })?;
    table.state_at(Some(snapshot))
}

pub async fn changes(config: &Config, name: &str, since: &str, until: Option<&str>, format: Format) -> Result<()> {
    let (table, profile) = find_own_table(config, name).await?;
    let log = changelog::load(&table).await?.ok_or_else(|| {
        Error::stop(format!(
            "table {} has no changelog; an append-only table is its own history, so use `frazil scan`",
            table.name
        ))
    })?;
    let (from, to, range) =
        (state_at(&table, since)?, until.map_or_else(|| table.state(), |until| state_at(&table, until))?, log.state()?);
    if from.epoch == to.epoch && !to.offsets.covers(&from.offsets) {
        return Err(Error::usage("--since is later than --until, or was rolled back"));
    }
    if from.offsets != to.offsets && !(changelog::continues(&range, &from) && changelog::continues(&range, &to)) {
        let start = offsets_text(&range.start);
        return Err(Error::stop(format!(
            "some of those changes have been trimmed from the changelog, which now starts at offsets {start}; `changelog.retention` says how long they stay"
        )));
    }
    let facts = [
        MetadataColumn::Op,
        MetadataColumn::Topic,
        MetadataColumn::Partition,
        MetadataColumn::Offset,
        MetadataColumn::SourceTs,
    ];
    let mut columns = changelog::row_columns(&log)?;
    let own = table.settings().metadata_columns.clone();
    columns.retain(|column| !facts.iter().any(|fact| own.contains(fact) && fact.column_name() == column.name));
    let mut header: Vec<Column> = facts
        .map(|fact| Column::new(crate::coordinator::free_name(fact.column_name(), &columns), fact_kind(fact)))
        .to_vec();
    header.extend(columns.iter().cloned());
    let (projection, mut printer) = (Projection::new(&log, &columns)?, RowPrinter::new(format, header)?);
    let applied = from.applied_sequence(log.metadata());
    for file in changelog::files_in_order(&log).await?.iter().filter(|file| file.sequence > applied) {
        let mut reader = projection.open(&log, file, Selection::All).await?;
        while let Some((events, row)) = projection.next(&mut reader).await? {
            let arrays: Vec<_> = facts.iter().map(|fact| fact_array(*fact, &events)).chain(row).collect();
            // An envelope's tombstone only repeats its delete.
            let is_change =
                |event: &crate::change::Event| event.op != Op::Tombstone || profile.records != Origin::Envelope;
            let wanted = events.iter().enumerate().filter(|(_, event)| {
                is_change(event)
                    && !from.offsets.passed(&event.at, event.offset)
                    && to.offsets.passed(&event.at, event.offset)
            });
            wanted.into_iter().try_for_each(|(at, _)| printer.row(&arrays, at))?;
        }
    }
    printer.finish()
}
