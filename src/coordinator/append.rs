//! Appends batches and their offsets in one snapshot, to a changelog or to an append-only table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::ArrayRef;

use super::decide::{Fence, Spans, fence};
use crate::change::{Certainty, ChangeBatch, Column, conform};
use crate::changelog::{FreshFile, fresh_file};
use crate::clock::Backoff;
use crate::config::TableSettings;
use crate::error::{Error, Result};
use crate::table::evolve::Evolution;
use crate::table::{Altered, Edit, NewFile, Table, TableWriter, fits_no_type, rewrite};

/// About twenty seconds of backoff.
const COMMIT_TRIES: usize = 18;

/// The evolution that admits as many of `batches` as it can, and why it could not admit the next.
pub fn admit<'a>(
    columns: Vec<Column>,
    settings: &TableSettings,
    batches: impl IntoIterator<Item = &'a [Column]>,
    inexact: &BTreeSet<String>,
) -> (Evolution, Option<(usize, Error)>) {
    let mut evolution = Evolution::new(columns, &settings.renamed);
    let refusal = batches
        .into_iter()
        .enumerate()
        .find_map(|(at, columns)| evolution.admit(columns, inexact).err().map(|error| (at, error)));
    (evolution, refusal)
}

fn rows(batch: &ChangeBatch) -> usize {
    batch.arrays.first().map_or(batch.events.len(), |array| array.len())
}

/// Makes room for the batches in the table's schema, and returns them in its columns.
async fn fit(table: &mut Table, settings: &TableSettings, batches: &[ChangeBatch]) -> Result<Vec<Vec<ArrayRef>>> {
    let (mut inexact, mut backoff, mut conflicts) = (BTreeSet::new(), Backoff::for_conflicts(), 0);
    loop {
        let (evolution, refusal) =
            admit(table.columns()?, settings, batches.iter().map(|batch| batch.columns.as_slice()), &inexact);
        if let Some((_, error)) = refusal {
            // It fitted a moment ago, so another worker has changed the schema: start again, and stop at the right record.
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
                    .filter(|column| column.certainty == Certainty::Inferred && !inexact.contains(&column.name));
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
        match table.alter(&evolution, settings, &has_nulls).await? {
            // Someone else's change can arrive with the answer to ours.
            Altered::Done => {
                return converted
                    .iter()
                    .map(|arrays| conform(&evolution.columns, arrays, &table.columns()?, arrays[0].len()))
                    .collect();
            }
            Altered::Inexact(column) if inexact.insert(column.clone()) => {}
            Altered::Inexact(column) => return Err(fits_no_type(&column)),
            Altered::Conflict if conflicts == COMMIT_TRIES => return Err(Error::endless_conflicts()),
            Altered::Conflict => {
                conflicts += 1;
                backoff.wait().await;
                table.refresh().await?;
            }
        }
    }
}

async fn write(table: &Table, batches: &[Vec<ArrayRef>]) -> Result<Vec<NewFile>> {
    let mut writer = TableWriter::new(table, table.schema().clone(), false)?;
    if !batches.is_empty() && table.arranges_rows() {
        writer.write(&rewrite::join(batches)?, &[]).await?;
    } else {
        for arrays in batches {
            writer.write(arrays, &[]).await?;
        }
    }
    writer.into_files().await
}

pub enum Appended {
    /// With the rows, where they went to one file in the order in which they came.
    Stored(Option<FreshFile>),
    /// The work must be dropped.
    Fenced,
}

pub async fn append(
    table: &mut Table,
    settings: &TableSettings,
    batches: Vec<ChangeBatch>,
    spans: &Spans,
    topic_ids: &BTreeMap<Arc<str>, String>,
) -> Result<Appended> {
    let epoch = table.state()?.epoch;
    if fence(&table.state()?.offsets, spans) == Fence::Moved {
        return Ok(Appended::Fenced);
    }
    let fitted = if batches.is_empty() { Vec::new() } else { fit(table, settings, &batches).await? };
    let events: Vec<_> = batches.into_iter().map(|batch| batch.events).collect();
    let (written_with, columns, keeps_order) = (table.schema().clone(), table.columns()?, !table.arranges_rows());
    let mut edit = Edit { added: write(table, &fitted).await?, ..Edit::default() };
    let mut backoff = Backoff::for_conflicts();
    for _ in 0..COMMIT_TRIES {
        super::sink::check_sink_stayed_stopped(table)?;
        edit.state = table.state()?;
        let columns_survive = table.has_fields_of(&written_with);
        match fence(&edit.state.offsets, spans) {
            Fence::NothingMoved => return Ok(Appended::Stored(None)),
            Fence::Open(offsets) if columns_survive && edit.state.epoch == epoch => edit.state.offsets = offsets,
            _ => {
                table.discard_files(&edit.added).await;
                return Ok(Appended::Fenced);
            }
        }
        topic_ids
            .iter()
            .for_each(|(topic, id)| _ = edit.state.topic_ids.entry(topic.clone()).or_insert_with(|| id.clone()));
        if table.commit(&edit).await?.landed()?.is_some() {
            let only = edit.added.pop().filter(|_| keeps_order && edit.added.is_empty());
            let (sequence, batches) = (table.metadata().last_sequence_number(), events.into_iter().zip(fitted));
            return Ok(Appended::Stored(
                only.map(|new| fresh_file(new.file.file_path().into(), sequence, columns, batches)),
            ));
        }
        backoff.wait().await;
        table.refresh().await?;
    }
    table.discard_files(&edit.added).await;
    Err(Error::endless_conflicts())
}
