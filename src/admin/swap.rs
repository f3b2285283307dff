//! Writes a refolded copy's rows as files of the main table, and swaps such files in with one commit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use iceberg::spec::{Schema, SchemaRef};

use super::completeness::WHOLE_EPOCH;
use crate::change::schema::columns_of;
use crate::change::{Column, ColumnType, Offsets, conform};
use crate::error::{Error, Result};
use crate::table::evolve::{Evolution, without_ids};
use crate::table::profile::Profile;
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

/// A new epoch tells running workers that their offsets, and the changelog, no longer count. It is above that of
/// any snapshot that the table could be taken to, on any branch, so that each of those shows that it lacks this commit.
pub async fn next_epoch(main: &Table) -> Result<u32> {
    let of_snapshots = main.metadata().snapshots().filter_map(|own| Some(State::in_summary(own).ok()??.epoch));
    let highest = of_snapshots.chain(main.property(profile::LETTERS_EPOCH)).fold(epoch_of(main), u32::max);
    Ok(highest.max(changelog::load(main).await?.as_ref().map_or(0, epoch_of)) + 1)
}

/// An epoch's number may be used again once its snapshots have expired, so an earlier entry must not stay.
pub fn whole_epoch_property(main: &Table, epoch: u32, has_whole_history: bool) -> Option<(String, String)> {
    let value = if has_whole_history { epoch.to_string() } else { "none".to_owned() };
    let is_needed = has_whole_history || main.metadata().properties().contains_key(WHOLE_EPOCH);
    is_needed.then(|| (WHOLE_EPOCH.to_owned(), value))
}

/// Fails if rows from `cut` would undo changes that readers of the table have seen.
pub fn check_not_past(main: &Table, cut: &Offsets) -> Result<()> {
    if cut.covers(&main.state()?.offsets) {
        return Ok(());
    }
    Err(Error::stop("the sink has gone on, and all rows must be replaced; pause the table, and replay again"))
}

/// Gives `main` the columns that the copy has gained. Those in `reshaped` keep their types.
pub async fn widen(main: &mut Table, copy: &Table, reshaped: &BTreeSet<String>) -> Result<()> {
    let mut attempts = AlterAttempts::default();
    loop {
        let (settings, mut key) = (main.settings().clone(), profile::identifier_names(main.metadata()));
        key.retain(|_| key_property(copy) == key_property(main));
        let mut evolution = Evolution::new(main.columns()?, &settings.renamed);
        // A purge may have dropped a column since the copy was made.
        let mut columns = copy.columns()?;
        columns.retain(|own| !settings.exclude.contains(&own.name) || main.schema().field_by_name(&own.name).is_some());
        columns.retain(|own| !reshaped.contains(&own.name));
        evolution.widen_for(&columns, &attempts.inexact)?;
        let altered = main.alter(&evolution, &settings, &|name| !key.iter().any(|own| own == name)).await?;
        if attempts.conclude(altered, main).await? {
            return Ok(());
        }
    }
}

/// The schema of `main` in which the columns whose mask or expression has changed are as the copy has them.
fn reshaped_schema(main: &Table, copy: &Table, reshaped: &BTreeSet<String>) -> Result<Schema> {
    let (settings, mut columns) = (main.settings(), main.columns()?);
    let was_computed =
        |name: &str| main.state().is_ok_and(|state| state.shaping.contains_key(&format!("compute.{name}")));
    for new in copy.columns()?.iter().filter(|column| reshaped.contains(&column.name)) {
        let is_gone = new.kind == ColumnType::Unknown
            && was_computed(&new.name)
            && !settings.shaping.computed.contains_key(&new.name);
        match columns.iter().position(|own| own.name == new.name) {
            Some(at) if is_gone => _ = columns.remove(at),
            Some(at) if columns[at].kind != new.kind => columns[at] = without_ids(new),
            Some(at) => columns[at].type_source = new.type_source,
            None => columns.push(without_ids(new)),
        }
    }
    let key = Profile::of(main.metadata())?.map(|profile| profile.key).unwrap_or_default();
    let is_nullable = |name: &str| reshaped.contains(name) && !key.iter().any(|own| own == name);
    main.schema_for(&Evolution { columns, ..Evolution::default() }, settings, &is_nullable)
}

/// Writes the live rows of `from` with the columns `own`.
async fn copy_rows(writer: &mut TableWriter, from: &Table, own: &[Column], run_bytes: usize) -> Result<()> {
    let (columns, mut run) = (from.columns()?, Vec::<Vec<ArrayRef>>::new());
    for file in LiveRows::load(from, &from.contents().await?).await?.files.values() {
        let mut reader = file.open(from, &columns).await?;
        while let Some(arrays) = reader.next().await? {
            run.push(conform(&columns, &arrays, own, arrays[0].len())?);
            if run.iter().flatten().map(|array| array.get_buffer_memory_size()).sum::<usize>() >= run_bytes {
                writer.write(&rewrite::join(&std::mem::take(&mut run))?, &[]).await?;
            }
        }
    }
    if !run.is_empty() {
        writer.write(&rewrite::join(&run)?, &[]).await?;
    }
    Ok(())
}

/// The files have the schema that `main` has afterwards, or else the one that is returned, to be committed with them.
pub async fn write_rows(
    main: &mut Table,
    copy: &Table,
    reshaped: &BTreeSet<String>,
    run_bytes: usize,
) -> Result<(Vec<NewFile>, Option<Schema>)> {
    widen(main, copy, reshaped).await?;
    let new_schema = (!reshaped.is_empty()).then(|| reshaped_schema(main, copy, reshaped)).transpose()?;
    let schema = new_schema.clone().map_or_else(|| main.schema().clone(), Arc::new);
    let own = columns_of(&schema)?;
    let mut writer = TableWriter::new(main, schema, false)?;
    copy_rows(&mut writer, copy, &own, run_bytes).await?;
    Ok((writer.into_files().await?, new_schema))
}

#[derive(Clone, Copy, PartialEq)]
pub enum SwapKind {
    /// It may take the table back to earlier offsets. A running sink catches up from there.
    Rebuild,
    /// A rebuild with the files of its shards, which another process may commit too.
    Shards,
    /// A replay of dead letters, which may not take the table back.
    Replay,
}

/// Replaces all of a table's files, whatever it has by then.
pub struct Swap {
    pub kind: SwapKind,
    pub files: Vec<NewFile>,
    pub state: State,
    pub written_with: Vec<SchemaRef>,
    /// One that takes effect with the files. It was made from the first of `written_with`.
    pub schema: Option<Schema>,
    pub properties: HashMap<String, String>,
    /// The epoch that the table must still have. It must not undo a replay, whose letters are gone by now.
    pub planned_in: u32,
    /// Whether the rows are a fold of all that the table's topics ever had.
    pub has_whole_history: bool,
}

#[async_trait]
impl Writer for Swap {
    async fn stage(&mut self, main: &Table) -> Result<Option<Change>> {
        let has_moved_on = self.schema.is_some() && self.written_with[0].schema_id() != main.schema().schema_id();
        if has_moved_on || !self.written_with.iter().all(|schema| main.has_fields_of(schema)) {
            return Err(columns_changed());
        }
        if self.planned_in != epoch_of(main) {
            return Err(Error::stop("another rebuild or a replay has finished meanwhile; run the command again"));
        }
        let epoch = next_epoch(main).await?;
        let (mut state, mut properties) = (State { epoch, ..self.state.clone() }, self.properties.clone());
        properties.extend(whole_epoch_property(main, epoch, self.has_whole_history));
        if self.kind == SwapKind::Replay {
            check_not_past(main, &state.offsets)?;
            (state.positions_epoch, state.point) = (Some(epoch), None);
            state.replayed_epoch = main.state()?.is_unbroken().then_some(epoch);
            properties.insert(profile::LETTERS_EPOCH.to_owned(), epoch.to_string());
        }
        let state = stored_state::bound(main, state).await?;
        let removed = main.contents().await?.files().cloned().collect();
        Ok(Some(
            Edit {
                added: self.files.clone(),
                removed,
                state,
                schema: self.schema.clone(),
                properties,
                ..Edit::default()
            }
            .into(),
        ))
    }

    /// The shards' files stay if this fails, since another process may have committed them, or may yet.
    fn files(&self) -> Vec<&NewFile> {
        self.files.iter().filter(|_| self.kind != SwapKind::Shards).collect()
    }
}
