//! Takes the values of erased rows out of a changelog. The events stay, since transactions and offsets count them.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int32Array};
use arrow::datatypes::Int32Type;
use roaring::RoaringBitmap;

use super::rows::Matcher;
use crate::change::{Cutoff, ErasedKeys, Event, Flag, Offsets, Op};
use crate::changelog::{self, Projection, rows};
use crate::error::{Error, Result};
use crate::table::evolve::Evolution;
use crate::table::{AlterAttempts, Contents, Edit, Entry, LiveFile, NewFile, Selection, Table, TableWriter, rewrite};

/// The positions in a changelog's file of the erased keys' events that `pick` wants.
async fn positions_in(
    log: &Table,
    file: &Entry,
    matcher: &Matcher<'_>,
    pick: impl Fn(&Event) -> bool,
) -> Result<RoaringBitmap> {
    let (projection, mut found, mut first) = (Projection::new(log, &matcher.columns)?, RoaringBitmap::new(), 0);
    let mut reader = projection.open(log, file, Selection::All).await?;
    while let Some((events, arrays)) = projection.next(&mut reader).await? {
        let is_due = |row: &usize| events[*row].op != Op::Truncate && !events[*row].is_erased() && pick(&events[*row]);
        found.extend(matcher.rows(&arrays).filter(is_due).map(|row| first + row as u32));
        first += events.len() as u32;
    }
    Ok(found)
}

/// One that an earlier release made may lack the column of flags.
async fn add_event_columns(log: &mut Table) -> Result<()> {
    let mut attempts = AlterAttempts::default();
    loop {
        let (settings, mut evolution) =
            (log.settings().clone(), Evolution { columns: log.columns()?, ..Evolution::default() });
        evolution.widen_for(&rows::event_columns(), &attempts.inexact)?;
        let altered = log.alter(&evolution, &settings, &|_| false).await?;
        if attempts.conclude(altered, log).await? {
            return Ok(());
        }
    }
}

async fn copy_without(log: &Table, file: &Arc<Entry>, erased: &RoaringBitmap) -> Result<Vec<NewFile>> {
    let (columns, next) = (log.columns()?, AtomicU32::new(0));
    let blank = |mut arrays: Vec<ArrayRef>| {
        let count = arrays[0].len() as u32;
        let first = next.fetch_add(count, Relaxed);
        let due: BooleanArray = (first..first + count).map(|position| Some(erased.contains(position))).collect();
        for (column, array) in columns.iter().zip(&mut arrays) {
            if column.name == rows::FLAGS {
                let added = |is_due: bool| if is_due { Flag::Erased as i32 | Flag::LeftOut as i32 } else { 0 };
                let flags = array.as_primitive::<Int32Type>().iter().zip(due.values());
                *array =
                    Arc::new(Int32Array::from_iter_values(flags.map(|(own, is_due)| own.unwrap_or(0) | added(is_due))));
            } else if column.name == rows::UNAVAILABLE || rows::source_name(&column.name).is_some() {
                *array = arrow::compute::nullif(array, &due)?;
            }
        }
        Ok(arrays)
    };
    let mut writer =
        TableWriter::new(log, log.schema().clone(), log.is_version_3())?.unordered(!file.keeps_row_order());
    rewrite::copy_into(&mut writer, log, &[&LiveFile { entry: file.clone(), deleted: RoaringBitmap::new() }], &blank)
        .await?;
    // The sequence number keeps the events in their place among the other files.
    Ok(writer.into_files().await?.into_iter().map(|new| NewFile { sequence: Some(file.sequence), ..new }).collect())
}

/// Returns how many events it has blanked, or in a dry run would.
pub async fn remove_events(
    main: &Table,
    log: &mut Table,
    erased: &ErasedKeys,
    cutoff: &Cutoff,
    dry_run: bool,
) -> Result<u64> {
    let (matcher, topic_ids, mut count) = (Matcher::new(main, erased)?, log.state()?.topic_ids, 0);
    for file in changelog::files_in_order(log).await? {
        let due = positions_in(log, &file, &matcher, |event| cutoff.covers(event, &topic_ids)).await?;
        count += due.len();
        if due.is_empty() || dry_run {
            continue;
        }
        add_event_columns(log).await?;
        let (added, written_with) = (copy_without(log, &file, &due).await?, log.schema().clone());
        let stage = |log: &Table, now: &Contents| {
            let edit =
                Edit { added: added.clone(), removed: vec![file.clone()], state: log.state()?, ..Edit::default() };
            Ok((log.has_fields_of(&written_with) && now.has_all([&file])).then_some(edit))
        };
        log.commit_snapshot(&added, stage)
            .await?
            .ok_or_else(|| Error::stale("its changelog was merged or trimmed meanwhile"))?;
    }
    Ok(count)
}

/// Whether an erased key has a row from after the erasure among the events before `cut`.
pub async fn has_applied_later_rows(
    main: &Table,
    log: &Table,
    erased: &ErasedKeys,
    cutoff: &Cutoff,
    cut: &Offsets,
) -> Result<bool> {
    if cutoff.offsets.covers(cut) {
        return Ok(false);
    }
    let matcher = Matcher::new(main, erased)?;
    for file in changelog::files_in_order(log).await? {
        let is_later = |event: &Event| event.leaves_row() && cut.passed(&event.at, event.offset);
        if !positions_in(log, &file, &matcher, is_later).await?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}
