//! Appends batches and their offsets in one snapshot, to a changelog or to an append-only table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::ArrayRef;

use super::decide::{Fence, Spans, fence};
use crate::change::{Cause, ChangeBatch, Column, Op, TypeSource, conform};
use crate::changelog::{CachedFile, cached_file};
use crate::config::TableSettings;
use crate::error::{Error, Result};
use crate::table::evolve::Evolution;
use crate::table::profile::CHANGELOG_OF;
use crate::table::{AlterAttempts, Contents, Edit, Sharing, Table, TableWriter, Written, rewrite};

/// The schema evolution that fits as many of `batches` as it can, with the index and error of the first that does not.
pub fn evolve_for<'a>(
    columns: Vec<Column>,
    settings: &TableSettings,
    batches: impl IntoIterator<Item = &'a [Column]>,
    inexact: &BTreeSet<String>,
) -> (Evolution, Option<(usize, Error)>) {
    let mut evolution = Evolution::new(columns, &settings.renamed);
    let refusal = batches
        .into_iter()
        .enumerate()
        .find_map(|(at, columns)| evolution.widen_for(columns, inexact).err().map(|error| (at, error)));
    (evolution, refusal)
}

fn rows(batch: &ChangeBatch) -> usize {
    batch.arrays.first().map_or(batch.events.len(), |array| array.len())
}

/// Evolves the table's schema to hold the batches, and returns them converted to its columns.
async fn fit(table: &mut Table, settings: &TableSettings, batches: &[ChangeBatch]) -> Result<Vec<Vec<ArrayRef>>> {
    let mut attempts = AlterAttempts::default();
    loop {
        let inexact = &mut attempts.inexact;
        let (evolution, refusal) =
            evolve_for(table.columns()?, settings, batches.iter().map(|batch| batch.columns.as_slice()), inexact);
        if let Some((_, error)) = refusal {
            // It fitted a moment ago, so another worker has changed the schema: start again, and stop at the right
            // record.
            return Err(Error::stale(error));
        }
        let convert = |columns: &[Column]| {
            batches
                .iter()
                .map(|batch| conform(&batch.columns, &batch.arrays, columns, rows(batch)))
                .collect::<Result<Vec<_>>>()
        };
        let converted = match convert(&evolution.columns) {
            Ok(converted) => converted,
            Err(error) => {
                let mut guessed = evolution
                    .columns
                    .iter()
                    .filter(|column| column.type_source == TypeSource::Inferred && !inexact.contains(&column.name));
                inexact.insert(
                    guessed.find(|column| convert(std::slice::from_ref(column)).is_err()).ok_or(error)?.name.clone(),
                );
                continue;
            }
        };
        let has_nulls = |name: &str| {
            evolution
                .columns
                .iter()
                .position(|column| column.name == name)
                .is_some_and(|at| converted.iter().any(|arrays| arrays[at].null_count() > 0))
        };
        let altered = table.alter(&evolution, settings, &has_nulls).await?;
        if attempts.conclude(altered, table).await? {
            // Someone else's change can arrive with the answer to ours.
            return converted
                .iter()
                .map(|arrays| conform(&evolution.columns, arrays, &table.columns()?, arrays[0].len()))
                .collect();
        }
    }
}

async fn write(table: &Table, batches: &[Vec<ArrayRef>], sharing: Sharing) -> Result<Vec<Written>> {
    let mut writer = TableWriter::new(table, table.schema().clone(), false)?.sharing(sharing);
    if !batches.is_empty() && table.arranges_rows() {
        writer.write(&rewrite::join(batches)?, &[]).await?;
    } else {
        for arrays in batches {
            writer.write(arrays, &[]).await?;
        }
    }
    writer.finish().await
}

/// A flush of inserts alone is likely to reach the main table whole, which can then copy its optional columns.
pub fn sharing_with(main: &Table, key: &[String], batches: &[ChangeBatch]) -> Sharing {
    let only_inserts = batches
        .iter()
        .flat_map(|batch| &batch.events)
        .all(|own| matches!(own.op, Op::Read | Op::Create) && own.leaves_row());
    if !only_inserts || key.is_empty() || !main.may_copy_chunks() {
        return Sharing::Nothing;
    }
    let optional = main.schema().as_struct().fields().iter().filter(|field| !field.required);
    Sharing::Offers(optional.map(|field| field.name.clone()).collect())
}

pub enum Appended {
    /// With the rows, where they went to one file in the order in which they came.
    Stored(Option<CachedFile>),
    /// The stored offsets, the epoch, the generation or the schema changed meanwhile, so the batches must be dropped and read again.
    Fenced,
}

pub async fn append(
    table: &mut Table,
    settings: &TableSettings,
    batches: Vec<ChangeBatch>,
    sharing: Sharing,
    mut losses: BTreeMap<Cause, u64>,
    spans: &Spans,
    topic_ids: &BTreeMap<Arc<str>, String>,
) -> Result<Appended> {
    let (epoch, generation) = (table.state()?.epoch, table.generation());
    if fence(&table.state()?.offsets, spans) == Fence::Moved {
        return Ok(Appended::Fenced);
    }
    let fitted = if batches.is_empty() { Vec::new() } else { fit(table, settings, &batches).await? };
    // A changelog's placeholders are filled later. In an append-only table the user has accepted nulls for them.
    let is_main = table.property::<String>(CHANGELOG_OF).is_none();
    let writes =
        batches.iter().filter(|_| is_main).flat_map(|batch| &batch.events).filter(|event| event.op.writes_row());
    for event in writes.filter(|event| !event.unavailable().is_empty()) {
        *losses.entry(event.cause_of_unavailable()).or_default() += event.unavailable().len() as u64;
    }
    let events: Vec<_> = batches.into_iter().map(|batch| batch.events).collect();
    let (written_with, columns, keeps_order) = (table.schema().clone(), table.columns()?, !table.arranges_rows());
    let (mut written, mut is_fenced) = (write(table, &fitted, sharing).await?, false);
    let files: Vec<_> = written.iter().map(|file| file.new.clone()).collect();
    let stage = |table: &Table, _: &Contents| {
        super::previous_sink::check_sink_stayed_stopped(table)?;
        let mut state = table.state()?;
        match fence(&state.offsets, spans) {
            Fence::NothingMoved => return Ok(None),
            Fence::Open(offsets)
                if table.has_fields_of(&written_with) && state.epoch == epoch && table.generation() == generation =>
            {
                state.offsets = offsets
            }
            _ => {
                is_fenced = true;
                return Ok(None);
            }
        }
        for (cause, count) in &losses {
            state.count_loss(*cause, *count);
        }
        for (topic, id) in topic_ids {
            state.topic_ids.entry(topic.clone()).or_insert_with(|| id.clone());
        }
        Ok(Some(Edit { added: files.clone(), state, ..Edit::default() }))
    };
    Ok(match (table.commit_snapshot(&files, stage).await?, written.as_mut_slice()) {
        (Some(landed), [only]) if keeps_order => {
            let (path, batches) = (only.new.file.file_path().into(), events.into_iter().zip(fitted));
            let encoded = only.encoded.take();
            Appended::Stored(Some(CachedFile { encoded, ..cached_file(path, landed.sequence, columns, batches) }))
        }
        _ if is_fenced => Appended::Fenced,
        _ => Appended::Stored(None),
    })
}
