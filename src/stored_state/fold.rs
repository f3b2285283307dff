//! What the fold remembers between cuts, where that is too large for a summary.
//!
//! A snapshot then names one row of the state table by its id. That root row has each partition's newest source
//! position, and names the rows with the deletes that have found no row yet. Those rows are shared from one commit to
//! the next for as long as they do not change.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::change::{Column, ColumnType, FoldMemory};
use crate::changelog::internal_name;
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::table::state::{SUMMARY_KEY, State};
use crate::table::{Contents, Edit, Entry, FileReader, Selection, Table, TableWriter};

/// Enough for about twenty partitions. Up to this size the memory stays in the summary, and costs no extra commit.
/// The simulation's tables are tiny, so tests have limits that those reach.
const MAX_INLINE_BYTES: usize = if cfg!(test) { 400 } else { 2560 };
const DELETES_PER_ROW: usize = if cfg!(test) { 2 } else { 4096 };
/// Rows that nothing names are removed once they fill this many files.
const MIN_UNNAMED_FILES: usize = if cfg!(test) { 3 } else { 16 };
const SEQUENCE: &str = "sequence_number";

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Root {
    /// Without the unmatched deletes.
    fold: BTreeMap<Arc<str>, FoldMemory>,
    /// By topic, the ids of the rows that hold those, in order.
    early_deletes: BTreeMap<Arc<str>, Vec<String>>,
}

/// All branches share it, since a new branch begins with the state of the one that it starts from.
pub fn name_of(main: &Table) -> TableName {
    internal_name(main, "main", "_state")
}

fn columns() -> [Column; 3] {
    [
        Column::new("id", ColumnType::String),
        Column::new(SEQUENCE, ColumnType::Long),
        Column::new("json", ColumnType::String),
    ]
}

/// An id is the sequence number of the main table's commit for which the row was written, and the hash of its JSON.
fn parts_of(id: &str) -> (Option<i64>, &str) {
    id.split_once('-').map_or((None, id), |(sequence, hash)| (sequence.parse().ok(), hash))
}

fn sequences_in(table: &Table, file: &Entry) -> Option<(i64, i64)> {
    file.integer_bounds(table.schema().field_id_by_name(SEQUENCE)?)
}

/// The JSON of each of these rows.
async fn read(table: &Table, ids: &BTreeSet<&str>) -> Result<HashMap<String, String>> {
    let sequences: BTreeSet<i64> = ids.iter().filter_map(|id| parts_of(id).0).collect();
    let may_hold = |file: &&Arc<Entry>| {
        sequences_in(table, file).is_none_or(|(low, high)| sequences.range(low..=high).next().is_some())
    };
    let (contents, columns, mut rows) = (table.contents().await?, table.columns()?, HashMap::new());
    for file in contents.data().filter(may_hold) {
        let mut reader = FileReader::open(table, file, &columns, Selection::All).await?;
        while let Some(arrays) = reader.next().await? {
            let (Some(own), Some(json)) =
                (arrays[0].as_string_opt::<i32>(), arrays.get(2).and_then(|json| json.as_string_opt::<i32>()))
            else {
                return Err(Error::stop(format!("{} no longer has its own columns", table.name)));
            };
            let wanted = own.iter().zip(json).filter_map(|(id, json)| id.zip(json)).filter(|(id, _)| ids.contains(id));
            rows.extend(wanted.map(|(id, json)| (id.to_owned(), json.to_owned())));
        }
    }
    Ok(rows)
}

/// The error is retried, since the snapshot that names the row may have expired a moment ago.
fn missing(main: &Table) -> Error {
    Error::stale(format!(
        "a row of its state table {} is missing; restore that table, or run `frazil rebuild`",
        name_of(main)
    ))
}

async fn read_root(main: &Table, table: &Table, id: &str) -> Result<Root> {
    Ok(serde_json::from_str(read(table, &[id].into()).await?.get(id).ok_or_else(|| missing(main))?)?)
}

/// Fills in `state.fold` from the state table, if it is stored there.
pub async fn expand(main: &Table, mut state: State) -> Result<State> {
    let Some(id) = &state.fold_id else { return Ok(state) };
    let table = super::internal_table::load(main, &name_of(main)).await?.ok_or_else(|| missing(main))?;
    let Root { mut fold, early_deletes } = read_root(main, &table, id).await?;
    let rows = read(&table, &early_deletes.values().flatten().map(String::as_str).collect()).await?;
    for (topic, ids) in early_deletes {
        let deletes = &mut fold.entry(topic).or_default().early_deletes;
        for id in ids {
            deletes.append(&mut serde_json::from_str(rows.get(&id).ok_or_else(|| missing(main))?)?);
        }
    }
    state.fold = fold;
    Ok(state)
}

/// Turns an expanded state into the form that a summary stores. What is too large is committed to the state table now,
/// under the next sequence number of `main`, so the result is valid only for that table's very next commit.
pub async fn bound(main: &Table, mut state: State) -> Result<State> {
    state.note_latest_time();
    let previous = state.fold_id.take();
    let delete_count: usize = state.fold.values().map(|memory| memory.early_deletes.len()).sum();
    if delete_count < MAX_INLINE_BYTES && serde_json::to_string(&state.fold)?.len() <= MAX_INLINE_BYTES {
        return Ok(state);
    }
    let mut table = super::internal_table::load_or_create(main, &name_of(main), &columns(), SEQUENCE).await?;
    let earlier = match previous.filter(|_| delete_count > DELETES_PER_ROW) {
        Some(id) => read_root(main, &table, &id).await?,
        None => Root::default(),
    };
    let stored: HashMap<&str, &String> =
        earlier.early_deletes.values().flatten().map(|id| (parts_of(id).1, id)).collect();
    let (sequence, mut rows) = (main.metadata().next_sequence_number(), Vec::new());
    let mut store = |json: String| {
        let hash = format!("{:032x}", xxh3_128(json.as_bytes()));
        stored.get(hash.as_str()).map(|id| (*id).clone()).unwrap_or_else(|| {
            rows.push((format!("{sequence}-{hash}"), json));
            format!("{sequence}-{hash}")
        })
    };
    let mut root = Root { fold: std::mem::take(&mut state.fold), ..Root::default() };
    for (topic, memory) in root.fold.iter_mut().filter(|(_, memory)| !memory.early_deletes.is_empty()) {
        let deletes = std::mem::take(&mut memory.early_deletes);
        let ids = deletes.chunks(DELETES_PER_ROW).map(|chunk| serde_json::to_string(chunk).map(&mut store));
        root.early_deletes.insert(topic.clone(), ids.collect::<Result<_, _>>()?);
    }
    state.fold_id = Some(store(serde_json::to_string(&root)?));

    let mut writer = TableWriter::new(&table, table.schema().clone(), false)?;
    for (id, json) in rows {
        let text = |text: String| Arc::new(StringArray::from(vec![text])) as ArrayRef;
        writer.write(&[text(id), Arc::new(Int64Array::from(vec![sequence])), text(json)], &[]).await?;
    }
    let files = writer.into_files().await?;
    table.commit_snapshot(&files, |_, _| Ok(Some(Edit { added: files.clone(), ..Edit::default() }))).await?;
    Ok(state)
}

/// Removes the files whose rows no snapshot of `main` names, and no future commit can name.
pub async fn remove_unnamed(main: &Table, table: &mut Table) -> Result<()> {
    let mut main = main.clone();
    main.reload_history().await?;
    let metadata = main.metadata();
    let summaries =
        metadata.snapshots().filter_map(|snapshot| snapshot.summary().additional_properties.get(SUMMARY_KEY));
    let copies = metadata.properties().iter().filter(|(name, _)| name.starts_with(SUMMARY_KEY)).map(|(_, json)| json);
    let mut roots = BTreeSet::new();
    for json in summaries.chain(copies) {
        roots.extend(State::parse(json)?.0.fold_id);
    }
    let contents = table.contents().await?;
    if contents.data().count() < roots.len() + MIN_UNNAMED_FILES {
        return Ok(());
    }
    let mut named: BTreeSet<i64> = roots.iter().filter_map(|id| parts_of(id).0).collect();
    // An old snapshot's root is missing where the state table was dropped, and the table rebuilt.
    for json in read(table, &roots.iter().map(String::as_str).collect()).await?.values() {
        let root: Root = serde_json::from_str(json)?;
        named.extend(root.early_deletes.values().flatten().filter_map(|id| parts_of(id).0));
    }
    // A row for a later sequence number belongs to a commit that may still land.
    let is_unnamed = |file: &&Arc<Entry>| {
        sequences_in(table, file).is_some_and(|(low, high)| {
            high <= metadata.last_sequence_number() && named.range(low..=high).next().is_none()
        })
    };
    let removed: Vec<Arc<Entry>> = contents.data().filter(is_unnamed).cloned().collect();
    let stage = |_: &Table, now: &Contents| {
        Ok((!removed.is_empty() && now.has_all(&removed)).then(|| Edit { removed: removed.clone(), ..Edit::default() }))
    };
    table.commit_snapshot(&[], stage).await.map(drop)
}
