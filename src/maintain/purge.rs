//! Removes the stored values of excluded columns, from every file and snapshot. Each step can be repeated after a kill.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use parquet::file::metadata::ParquetMetaDataReader;

use super::forget::{check_may_delete, expire_all, foreign_refs};
use super::work::Work;
use super::{orphans, remove};
use crate::coordinator::exclusion::stored_in;
use crate::error::{Error, ErrorKind, Result};
use crate::retry::Retries;
use crate::table::evolve::Evolution;
use crate::table::{Altered, Edit, LiveRows, Table, TableWriter, rewrite};

/// Fails, before anything is changed, where the values would stay all the same.
pub fn check(table: &Table, columns: &BTreeSet<String>) -> Result<()> {
    check_may_delete(table)?;
    let partitioned =
        table.metadata().partition_specs_iter().flat_map(|spec| spec.fields()).map(|field| field.source_id);
    let sorted = table.metadata().default_sort_order().fields.iter().map(|field| field.source_id);
    let names = partitioned.chain(sorted).filter_map(|id| table.schema().name_by_field_id(id));
    if let Some(name) = names.filter_map(|path| path.split('.').next()).find(|name| columns.contains(*name)) {
        return Err(Error::stop(format!(
            "it is, or was, partitioned or sorted by {name:?}, which Iceberg then cannot drop; send the topic to a new table, \
             and drop this one with its files"
        )));
    }
    for (name, reference) in foreign_refs(table) {
        if !stored_in(table.metadata(), table.metadata().snapshot_by_id(reference.snapshot_id), columns).is_empty() {
            return Err(Error::stop(format!(
                "its branch or tag {name:?} has those values too; remove it with an engine"
            )));
        }
    }
    Ok(())
}

/// Writes the table's files again without the columns.
pub async fn drop_columns(table: &mut Table, columns: &BTreeSet<String>) -> Result<()> {
    let mut retries = Retries::for_conflicts();
    loop {
        let (settings, metadata) = (table.settings().clone(), table.metadata());
        // A column that an engine has dropped is still in the files, and one that no snapshot has may be in a shard's.
        let is_in_schema = columns.iter().any(|name| table.schema().field_by_name(name).is_some());
        if !is_in_schema && stored_in(metadata, metadata.snapshots(), columns).is_empty() {
            return Ok(());
        }
        let mut evolution = Evolution { rewrites: true, ..Evolution::new(table.columns()?, &settings.renamed) };
        evolution.columns.retain(|column| !columns.contains(&column.name));
        if let Altered::Done = table.alter(&evolution, &settings, &|_| false).await? {
            return Ok(());
        }
        retries.after_conflict().await?;
    }
}

/// Expires the snapshots from before the columns were dropped, and deletes the orphans that have them.
pub async fn forget_columns(table: &mut Table, columns: &BTreeSet<String>, work: &mut Work) -> Result<()> {
    let holders = |table: &Table| {
        let metadata = table.metadata();
        let holding = metadata.snapshots().filter(|own| !stored_in(metadata, [*own], columns).is_empty());
        holding.map(|snapshot| snapshot.sequence_number()).max()
    };
    // Older snapshots go too, so that what is left is one unbroken line.
    let last = holders(table);
    let is_due =
        |table: &Table, id| table.metadata().snapshot_by_id(id).is_some_and(|own| Some(own.sequence_number()) <= last);
    expire_all(table, &is_due, work).await?;
    if holders(table).is_some() {
        return Err(Error::stop(
            "a published version or a tag still needs a snapshot with those values; see `frazil status`",
        ));
    }
    // No grace is needed: a file with a column that the table lacks can never be committed.
    let dropped: Vec<&String> = columns.iter().filter(|name| table.schema().field_by_name(name).is_none()).collect();
    for uri in orphans::find(table, Duration::ZERO).await? {
        let bytes = match table.store().read(&uri).await {
            Err(error) if error.kind == ErrorKind::Stale => continue,
            bytes => bytes?,
        };
        if dropped.iter().any(|column| has_column(&uri, &bytes, column)) {
            table.store().delete(&uri).await?;
            work.orphans.push(uri);
        }
    }
    Ok(())
}

/// A manifest has the bounds of each column of the schema in its header.
fn has_column(uri: &str, bytes: &bytes::Bytes, column: &str) -> bool {
    if uri.ends_with("-m0.avro") {
        let schema = iceberg::spec::Manifest::parse_avro(bytes).map(|manifest| manifest.metadata().schema().clone());
        return schema.is_ok_and(|schema| schema.field_by_name(column).is_some());
    }
    ParquetMetaDataReader::new()
        .parse_and_finish(bytes)
        .is_ok_and(|footer| footer.file_metadata().schema().get_fields().iter().any(|field| field.name() == column))
}

/// Takes the records of `topics` out of the dead letters, with causes that may quote them. Their positions stay.
pub async fn blank_dead_letters(table: &mut Table, topics: &BTreeSet<String>, work: &mut Work) -> Result<()> {
    let (columns, has_changed) = (table.columns()?, AtomicBool::new(false));
    let place = |name: &str| columns.iter().position(|column| column.name == name);
    let (Some(topic), Some(key), Some(value)) = (place("topic"), place("key"), place("value")) else { return Ok(()) };
    let blank = |mut arrays: Vec<ArrayRef>| {
        let names = arrays[topic].as_string_opt::<i32>().ok_or_else(|| Error::stop("its topics are not strings"))?;
        let has_record = |row: usize| arrays[key].is_valid(row) || arrays[value].is_valid(row);
        let is_due = |row: usize| Some(topics.contains(names.value(row)) && has_record(row));
        let due: BooleanArray = (0..names.len()).map(is_due).collect();
        has_changed.fetch_or(due.true_count() > 0, Relaxed);
        for at in ["key", "value", "headers", "cause"].into_iter().filter_map(place) {
            arrays[at] = arrow::compute::nullif(&arrays[at], &due)?;
        }
        Ok(arrays)
    };
    rewrite_rows(table, &blank, &has_changed).await?;
    expire_all(table, &|_, _| true, work).await
}

/// Takes the rows of `topics` out of the dead letters.
pub async fn delete_dead_letters(table: &mut Table, topics: &BTreeSet<String>, work: &mut Work) -> Result<()> {
    let (columns, has_changed) = (table.columns()?, AtomicBool::new(false));
    let Some(topic) = columns.iter().position(|column| column.name == "topic") else { return Ok(()) };
    let others = |arrays: Vec<ArrayRef>| -> Result<Vec<ArrayRef>> {
        let names = arrays[topic].as_string_opt::<i32>().ok_or_else(|| Error::stop("its topics are not strings"))?;
        let kept: BooleanArray = (0..names.len()).map(|row| Some(!topics.contains(names.value(row)))).collect();
        has_changed.fetch_or(kept.false_count() > 0, Relaxed);
        arrays.iter().map(|array| arrow::compute::filter(array, &kept).map_err(Error::from)).collect()
    };
    rewrite_rows(table, &others, &has_changed).await?;
    if has_changed.load(Relaxed) && remove::deletes_files(table) {
        expire_all(table, &|_, _| true, work).await?;
    }
    Ok(())
}

/// Copies all rows through `convert`, and commits the copies if that has set `has_changed`.
async fn rewrite_rows(
    table: &mut Table,
    convert: &(dyn Fn(Vec<ArrayRef>) -> Result<Vec<ArrayRef>> + Sync),
    has_changed: &AtomicBool,
) -> Result<()> {
    let contents = table.contents().await?;
    let (live, mut writer) = (
        LiveRows::load(table, &contents).await?,
        TableWriter::new(table, table.schema().clone(), table.is_version_3())?,
    );
    rewrite::copy_into(&mut writer, table, &live.files.values().collect::<Vec<_>>(), convert).await?;
    let (added, removed) = (writer.into_files().await?, contents.files().cloned().collect());
    let edit = Edit { added, removed, state: table.state()?, ..Edit::default() };
    if !has_changed.load(Relaxed) {
        table.commit_snapshot(&edit.added, |_, _| Ok(None)).await?;
    } else if table.commit_on_head(edit).await?.is_none() {
        return Err(Error::stale("it changed meanwhile"));
    }
    Ok(())
}
