//! Finds the keys of the rows that a filter matches, wherever a table or its changelog still has them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::datatypes::TimestampMicrosecondType;
use hashbrown::HashSet;

use crate::change::{Column, Cutoff, Event, Key, Op, SourceOrder};
use crate::changelog::{self, Batch};
use crate::config::{DELETED_COLUMN, MetadataColumn, VALID_TO};
use crate::error::Result;
use crate::table::{Entry, FileReader, LiveRows, Selection, Table};
use crate::transform::{Evaluator, KeyHasher};

/// Of the keys that a filter lists.
const MAX_LISTED_KEYS: usize = 100_000;

pub struct Search<'a> {
    pub main: &'a Table,
    pub filter: &'a Evaluator,
    /// The table's key, or for a table without one the filter's columns.
    pub key: &'a [String],
}

#[derive(Default)]
pub struct Found {
    pub keys: HashSet<Key>,
    /// How many keys match in an earlier version, and not in their current row.
    pub spared: usize,
}

/// The files of all of a table's snapshots, by their paths.
pub async fn all_files(table: &Table) -> Result<BTreeMap<String, Arc<Entry>>> {
    let mut files = BTreeMap::new();
    for snapshot in table.metadata().snapshots() {
        let contents = table.contents_of(Some(snapshot)).await?;
        files.extend(contents.files().map(|entry| (entry.path().to_owned(), entry.clone())));
    }
    Ok(files)
}

impl Search<'_> {
    fn is_on_key(&self) -> bool {
        self.filter.expression.columns.iter().all(|name| self.key.contains(name))
    }

    /// Whether the filter can be tried on a changelog's event.
    fn has_values(&self, event: &Event) -> bool {
        let settings = self.main.settings();
        match event.op {
            _ if event.op == Op::Truncate || event.is_erased() => false,
            _ if self.is_on_key() => true,
            // An old row can be made up, apart from its key. A table that keeps deleted rows has the true one.
            Op::Delete | Op::Before => !settings.keeps_versions && !settings.soft_deletes,
            _ => {
                event.leaves_row()
                    && !event.unavailable().iter().any(|own| self.filter.expression.columns.contains(own))
            }
        }
    }

    /// The key's columns, then the filter's others, then those of `more` that the table has.
    fn columns(&self, more: &[&str]) -> Result<Vec<Column>> {
        let (all, mut columns) = (self.main.columns()?, Vec::<Column>::new());
        for name in
            self.key.iter().chain(&self.filter.expression.columns).map(String::as_str).chain(more.iter().copied())
        {
            if !columns.iter().any(|column| column.name == name) {
                columns.extend(all.iter().find(|column| column.name == name).cloned());
            }
        }
        Ok(columns)
    }

    fn key_of(&self, columns: &[Column], arrays: &[ArrayRef], row: usize) -> Key {
        KeyHasher::new(self.main.metadata().uuid().as_bytes()).hash(&columns[..self.key.len()], arrays, row)
    }

    /// Adds the keys of the selected rows that match. `may_fail` is for rows that can have made-up values.
    fn note(
        &self,
        rows: (&[Column], &[ArrayRef]),
        selection: BooleanArray,
        may_fail: bool,
        keys: &mut HashSet<Key>,
    ) -> Result<()> {
        let matches = self.filter.test(rows, &selection, &|_| may_fail).map_err(|(_, error)| error)?;
        keys.extend(matches.values().set_indices().map(|row| self.key_of(rows.0, rows.1, row)));
        Ok(())
    }

    /// It also brings `cutoff` up to the newest event that it meets.
    pub async fn run(&self, log: Option<&Table>, cutoff: &mut Cutoff) -> Result<Found> {
        let (source_time, mut keys) = (MetadataColumn::SourceTs.column_name(), HashSet::new());
        let (columns, all) = (self.columns(&[source_time])?, |rows: usize| BooleanArray::from(vec![true; rows]));
        // This also tries the filter on a table without rows.
        let empty: Vec<ArrayRef> =
            columns.iter().map(|own| arrow::array::new_empty_array(&own.kind.arrow_type())).collect();
        self.note((&columns, &empty), all(0), false, &mut keys)?;
        let key = &columns[..self.key.len()];
        if let Some(listed) = self.filter.listed_rows(key, MAX_LISTED_KEYS)?.filter(|_| self.is_on_key()) {
            self.note((key, &listed), all(listed[0].len()), false, &mut keys)?;
        }
        let has_key = |entry: &Entry| {
            entry.file.equality_ids().is_some_and(|ids| key.iter().all(|own| ids.contains(&own.id.unwrap_or(0))))
        };
        for entry in all_files(self.main).await?.values() {
            if entry.delete_format().is_some() && !(has_key(entry) && self.is_on_key()) {
                continue;
            }
            let mut reader = FileReader::open(self.main, entry, &columns, Selection::All).await?;
            while let Some(arrays) = reader.next().await? {
                self.note((&columns, &arrays), all(arrays[0].len()), false, &mut keys)?;
                // An append-only table has no other record of how far its source has got.
                let times = columns.iter().position(|own| own.name == source_time).filter(|_| log.is_none());
                let times = times.and_then(|at| arrays[at].as_primitive_opt::<TimestampMicrosecondType>());
                if let Some(micros) = times.and_then(arrow::compute::max) {
                    cutoff.reach(SourceOrder { ts_ms: micros / 1000, ..SourceOrder::EARLIEST });
                }
            }
        }
        if let Some(log) = log {
            let mut reader = changelog::read(log, &columns).await?;
            while let Some(Batch { events, arrays, .. }) = reader.next().await? {
                let selection = events.iter().map(|event| Some(self.has_values(event))).collect();
                self.note((&columns, &arrays), selection, true, &mut keys)?;
                for event in events.iter().filter(|event| event.source_ts_ms.is_some()) {
                    cutoff.reach(event.source_order());
                }
            }
        }
        let spared = if self.is_on_key() || keys.is_empty() { 0 } else { self.spare_changed_rows(&mut keys).await? };
        Ok(Found { keys, spared })
    }

    /// Takes out the keys whose current rows do not match, and returns their number.
    async fn spare_changed_rows(&self, keys: &mut HashSet<Key>) -> Result<usize> {
        let (settings, before) = (self.main.settings(), keys.len());
        let marker =
            if settings.keeps_versions { Some(VALID_TO) } else { settings.soft_deletes.then_some(DELETED_COLUMN) };
        let columns = self.columns(marker.as_slice())?;
        let marker = columns.iter().position(|column| Some(column.name.as_str()) == marker);
        for file in LiveRows::load(self.main, &self.main.contents().await?).await?.files.values() {
            let mut reader = file.open(self.main, &columns).await?;
            while let Some(arrays) = reader.next().await? {
                let is_past = |marks: &ArrayRef, row| {
                    marks.is_valid(row) && marks.as_boolean_opt().is_none_or(|own| own.value(row))
                };
                let current: BooleanArray =
                    (0..arrays[0].len()).map(|row| Some(!marker.is_some_and(|at| is_past(&arrays[at], row)))).collect();
                let matches =
                    self.filter.test((&columns, &arrays), &current, &|_| false).map_err(|(_, error)| error)?;
                for row in current.values().set_indices().filter(|row| !matches.value(*row)) {
                    keys.remove(&self.key_of(&columns, &arrays, row));
                }
            }
        }
        Ok(before - keys.len())
    }
}
