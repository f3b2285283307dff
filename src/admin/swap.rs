//! Writes a refolded copy's rows as files of the main table, and swaps such files in with one commit.

use std::collections::HashMap;

use async_trait::async_trait;
use iceberg::spec::SchemaRef;

use crate::change::conform;
use crate::error::{Error, Result};
use crate::table::evolve::Evolution;
use crate::table::state::State;
use crate::table::{AlterAttempts, Change, Edit, LiveRows, NewFile, Table, TableWriter, Writer, profile, rewrite};
use crate::{changelog, stored_state};

fn columns_changed() -> Error {
    Error::stop("the table's columns changed meanwhile; run `frazil rebuild` again")
}

pub fn key_property(table: &Table) -> Option<&String> {
    table.metadata().properties().get(profile::KEY)
}

/// A rebuild also mends a table whose state cannot be read.
pub fn epoch_of(table: &Table) -> u32 {
    table.state().map_or(0, |state| state.epoch)
}

/// Gives `main` the columns that the copy has gained.
async fn widen(main: &mut Table, copy: &Table) -> Result<()> {
    let mut attempts = AlterAttempts::default();
    loop {
        let (settings, mut key) = (main.settings().clone(), profile::identifier_names(main.metadata()));
        key.retain(|_| key_property(copy) == key_property(main));
        let mut evolution = Evolution::new(main.columns()?, &settings.renamed);
        // A purge may have dropped a column since the copy was made.
        let mut columns = copy.columns()?;
        columns.retain(|own| !settings.exclude.contains(&own.name) || main.schema().field_by_name(&own.name).is_some());
        evolution.widen_for(&columns, &attempts.inexact)?;
        let altered = main.alter(&evolution, &settings, &|name| !key.iter().any(|own| own == name)).await?;
        if attempts.conclude(altered, main).await? {
            return Ok(());
        }
    }
}

/// The files have the schema that `main` has afterwards.
pub async fn write_rows(main: &mut Table, copy: &Table, run_bytes: usize) -> Result<Vec<NewFile>> {
    widen(main, copy).await?;
    let (columns, own) = (copy.columns()?, main.columns()?);
    let (mut writer, mut run) = (TableWriter::new(main, main.schema().clone(), false)?, Vec::new());
    for file in LiveRows::load(copy, &copy.contents().await?).await?.files.values() {
        let mut reader = file.open(copy, &columns).await?;
        while let Some(arrays) = reader.next().await? {
            run.push(conform(&columns, &arrays, &own, arrays[0].len())?);
            if run.iter().flatten().map(|array| array.get_buffer_memory_size()).sum::<usize>() >= run_bytes {
                writer.write(&rewrite::join(&std::mem::take(&mut run))?, &[]).await?;
            }
        }
    }
    if !run.is_empty() {
        writer.write(&rewrite::join(&run)?, &[]).await?;
    }
    writer.into_files().await
}

/// Replaces all of a table's files, whatever it has by then.
pub struct Swap {
    pub files: Vec<NewFile>,
    pub state: State,
    pub written_with: Vec<SchemaRef>,
    pub properties: HashMap<String, String>,
    /// For files that shards wrote: the epoch of their plan. Another process may commit them too, and only one must.
    pub planned_in: Option<u32>,
}

#[async_trait]
impl Writer for Swap {
    async fn stage(&mut self, main: &Table) -> Result<Option<Change>> {
        if !self.written_with.iter().all(|schema| main.has_fields_of(schema)) {
            return Err(columns_changed());
        }
        if self.planned_in.is_some_and(|epoch| epoch != epoch_of(main)) {
            return Err(Error::stop("another rebuild has finished meanwhile"));
        }
        // A new epoch tells running workers that their offsets, and the changelog, no longer count.
        let epoch = epoch_of(main).max(changelog::load(main).await?.as_ref().map_or(0, epoch_of)) + 1;
        let state = stored_state::bound(main, State { epoch, ..self.state.clone() }).await?;
        let removed = main.contents().await?.files().cloned().collect();
        Ok(Some(
            Edit { added: self.files.clone(), removed, state, properties: self.properties.clone(), ..Edit::default() }
                .into(),
        ))
    }

    /// The shards' files stay if this fails, since another process may have committed them, or may yet.
    fn files(&self) -> Vec<&NewFile> {
        self.files.iter().filter(|_| self.planned_in.is_none()).collect()
    }
}
