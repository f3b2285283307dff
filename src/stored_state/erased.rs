//! The table of erased keys. It is apart from its main table, so that a rollback or a rebuild leaves it as it is.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};

use super::internal_table;
use crate::change::{Column, ColumnType, Cutoff, ErasedKeys, Key, KeyColumns};
use crate::changelog::internal_name;
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::table::{Contents, Edit, LiveFile, LiveRows, Table, TableWriter, profile, rewrite};

const BATCH_ROWS: usize = 8192;
/// Each start of the table reads all files, so they are merged at this many.
const MAX_FILES: usize = 16;

/// What the keys of one erasure have in common. Parquet stores it once.
#[derive(Serialize, Deserialize)]
struct Erasure {
    columns: KeyColumns,
    cutoff: Cutoff,
}

pub fn name_of(main: &Table) -> TableName {
    internal_name(main, main.branch(), "_erased")
}

fn columns() -> [Column; 3] {
    [("key_high", ColumnType::Long), ("key_low", ColumnType::Long), ("erasure", ColumnType::String)]
        .map(|(name, kind)| Column::new(name, kind))
}

/// It asks the catalog only for a table that says it has had an erasure.
pub async fn load(main: &Table) -> Result<ErasedKeys> {
    let mut erased = ErasedKeys { salt: main.metadata().uuid().into_bytes(), lists: BTreeMap::new() };
    if main.property::<i64>(profile::ERASURES).is_none() {
        return Ok(erased);
    }
    let Some(table) = internal_table::load(main, &name_of(main)).await? else { return Ok(erased) };
    let (stored, mut parsed) = (table.columns()?, HashMap::<String, (KeyColumns, Arc<Cutoff>)>::new());
    if !stored.iter().map(|column| &column.kind).eq(columns().iter().map(|column| &column.kind)) {
        return Err(Error::stop(format!("{} no longer has its own columns", table.name)));
    }
    for file in LiveRows::load(&table, &table.contents().await?).await?.files.values() {
        let mut reader = file.open(&table, &stored).await?;
        while let Some(arrays) = reader.next().await? {
            let long =
                |column: usize, row: usize| arrays[column].as_primitive::<Int64Type>().value(row).cast_unsigned();
            for (row, json) in arrays[2].as_string::<i32>().iter().map(Option::unwrap_or_default).enumerate() {
                if !parsed.contains_key(json) {
                    let Erasure { columns, cutoff } = serde_json::from_str(json)?;
                    parsed.insert(json.to_owned(), (columns, Arc::new(cutoff)));
                }
                let (columns, cutoff) = &parsed[json];
                let list = erased.lists.entry(columns.clone()).or_default();
                let newest = list.entry(Key(long(0, row), long(1, row))).or_insert_with(|| cutoff.clone());
                if newest.number < cutoff.number {
                    *newest = cutoff.clone();
                }
            }
        }
    }
    Ok(erased)
}

pub async fn store(main: &Table, erased: &ErasedKeys, cutoff: &Cutoff) -> Result<()> {
    let mut table = internal_table::load_or_create(main, &name_of(main), &columns(), "key_high").await?;
    let mut writer = TableWriter::new(&table, table.schema().clone(), false)?;
    for (columns, keys) in &erased.lists {
        let json = serde_json::to_string(&Erasure { columns: columns.clone(), cutoff: cutoff.clone() })?;
        for keys in Vec::from_iter(keys.keys()).chunks(BATCH_ROWS.min((4 << 20) / json.len() + 1)) {
            let longs = |half: fn(&Key) -> u64| {
                Arc::new(Int64Array::from_iter_values(keys.iter().map(|key| half(key).cast_signed()))) as ArrayRef
            };
            let erasure = Arc::new(StringArray::new_repeated(&json, keys.len()));
            writer.write(&[longs(|key| key.0), longs(|key| key.1), erasure], &[]).await?;
        }
    }
    let added = writer.into_files().await?;
    table.commit_snapshot(&added, |_, _| Ok(Some(Edit { added: added.clone(), ..Edit::default() }))).await?;
    merge(&mut table).await
}

async fn merge(table: &mut Table) -> Result<()> {
    let live = LiveRows::load(table, &table.contents().await?).await?;
    if live.files.len() < MAX_FILES {
        return Ok(());
    }
    let files: Vec<&LiveFile> = live.files.values().collect();
    let (added, removed) =
        (rewrite::copy(table, &files).await?, Vec::from_iter(files.iter().map(|own| own.entry.clone())));
    let edit = Edit { added: added.clone(), removed, keeps_rows: true, ..Edit::default() };
    let stage = |_: &Table, now: &Contents| Ok(now.has_all(&edit.removed).then(|| edit.clone()));
    table.commit_snapshot(&added, stage).await.map(drop)
}
