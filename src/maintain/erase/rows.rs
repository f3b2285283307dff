//! Finds the files of a main table that hold erased rows, deletes those rows, and writes the files again.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use async_trait::async_trait;
use roaring::RoaringBitmap;

use super::find::all_files;
use crate::change::{Column, Cutoff, ErasedKeys, Key};
use crate::config::DeleteFormat;
use crate::error::{Error, Result};
use crate::maintain::Maintainer;
use crate::materialize::deletes::{Touched, remove_rows};
use crate::table::delete_files::write_keys;
use crate::table::{Change, Edit, Entry, FileReader, LiveRows, NewFile, Selection, Table, Writer, equality_columns};
use crate::transform::KeyHasher;

const MAX_REWRITES: usize = 10;

type Keys = hashbrown::HashMap<Key, Arc<Cutoff>>;

/// Tells the erased rows among a table's.
pub struct Matcher<'a> {
    hasher: KeyHasher,
    /// What it needs of each row.
    pub columns: Vec<Column>,
    /// Each with the places of its own among those.
    lists: Vec<(Vec<usize>, &'a Keys)>,
}

impl<'a> Matcher<'a> {
    pub fn new(main: &Table, erased: &'a ErasedKeys) -> Result<Self> {
        let (mut columns, renamed) = (main.columns()?, &main.settings().renamed);
        let is_called =
            |column: &Column, name: &String| column.name == *name || renamed.get(name) == Some(&column.name);
        columns.retain(|column| erased.lists.keys().flat_map(|list| &list.names).any(|name| is_called(column, name)));
        let place = |name: &String| columns.iter().position(|column| is_called(column, name));
        let lists = erased
            .lists
            .iter()
            .filter_map(|(list, keys)| Some((list.names.iter().map(place).collect::<Option<_>>()?, keys)));
        Ok(Self { hasher: KeyHasher::new(&erased.salt), lists: lists.collect(), columns })
    }

    /// `arrays` are those of its columns.
    pub fn rows(&self, arrays: &[ArrayRef]) -> impl Iterator<Item = usize> {
        let own = |places: &[usize]| -> (Vec<Column>, Vec<ArrayRef>) {
            places.iter().map(|at| (self.columns[*at].clone(), arrays[*at].clone())).unzip()
        };
        let lists: Vec<_> = self.lists.iter().map(|(places, keys)| (own(places), *keys)).collect();
        (0..arrays.first().map_or(0, |array| array.len())).filter(move |row| {
            lists.iter().any(|((columns, arrays), keys)| keys.contains_key(&self.hasher.hash(columns, arrays, *row)))
        })
    }
}

/// The positions of the erased rows in each file that was searched, deleted ones too.
pub struct Holders<'a> {
    matcher: Matcher<'a>,
    format: DeleteFormat,
    positions: HashMap<String, RoaringBitmap>,
    written: Vec<NewFile>,
    /// How many live rows the last staged commit deletes.
    pub deleted_rows: u64,
}

impl<'a> Holders<'a> {
    /// Searches the files of every snapshot.
    pub async fn find(main: &Table, erased: &'a ErasedKeys, format: DeleteFormat) -> Result<Self> {
        let (positions, written, deleted_rows) = Default::default();
        let mut holders = Self { matcher: Matcher::new(main, erased)?, format, positions, written, deleted_rows };
        holders.search(main, all_files(main).await?.values()).await?;
        holders.deleted_rows = holders.live_rows(&LiveRows::load(main, &main.contents().await?).await?);
        Ok(holders)
    }

    async fn search(&mut self, main: &Table, files: impl Iterator<Item = &Arc<Entry>>) -> Result<()> {
        let has_values =
            |entry: &&Arc<Entry>| entry.delete_format().is_none_or(|format| format == DeleteFormat::Equality);
        let files: Vec<_> =
            files.filter(has_values).filter(|entry| !self.positions.contains_key(entry.path())).cloned().collect();
        for entry in files.iter().filter(|_| !self.matcher.lists.is_empty()) {
            let (mut found, mut first) = (RoaringBitmap::new(), 0);
            let mut reader = FileReader::open(main, entry, &self.matcher.columns, Selection::All).await?;
            while let Some(arrays) = reader.next().await? {
                found.extend(self.matcher.rows(&arrays).map(|row| first + row as u32));
                first += arrays[0].len() as u32;
            }
            self.positions.insert(entry.path().to_owned(), found);
        }
        Ok(())
    }

    fn of(&self, entry: &Entry) -> Option<&RoaringBitmap> {
        self.positions.get(entry.path()).filter(|positions| !positions.is_empty())
    }

    pub fn holds(&self, entry: &Entry) -> bool {
        self.of(entry).is_some()
    }

    pub fn file_count(&self) -> usize {
        self.positions.values().filter(|positions| !positions.is_empty()).count()
    }

    fn live_rows(&self, live: &LiveRows) -> u64 {
        live.files.values().filter_map(|file| Some(self.of(&file.entry)?.difference_len(&file.deleted))).sum()
    }

    /// An equality delete file without the erased keys. None if it has no others.
    async fn copy_keys(&self, main: &Table, entry: &Entry, erased: &RoaringBitmap) -> Result<Option<NewFile>> {
        if erased.len() == entry.rows() {
            return Ok(None);
        }
        let columns = equality_columns(main, &entry.file.equality_ids().unwrap_or_default())?;
        let kept: BooleanArray = (0..entry.rows() as u32).map(|position| Some(!erased.contains(position))).collect();
        let arrays = FileReader::open(main, entry, &columns, Selection::All).await?.collect().await?;
        let arrays: Vec<ArrayRef> =
            arrays.iter().map(|array| arrow::compute::filter(array, &kept)).collect::<Result<_, _>>()?;
        let new = write_keys(main, &columns, &arrays, entry.partition_key.spec_id, entry.file.partition()).await?;
        Ok(Some(NewFile { sequence: Some(entry.sequence), ..new }))
    }

    /// After its commit: writes the files again that still have the rows, as deleted ones.
    pub async fn rewrite(&self, main: &mut Table, budget_bytes: usize) -> Result<()> {
        for _ in 0..MAX_REWRITES {
            main.refresh().await?;
            let files: Vec<Arc<Entry>> =
                main.contents().await?.data().filter(|entry| self.holds(entry)).cloned().collect();
            if files.is_empty() {
                return Ok(());
            }
            Maintainer::new(main.clone(), Arc::default()).rewrite_files(&files, budget_bytes).await?;
        }
        Err(Error::stale("other writers keep changing the files that have the rows"))
    }
}

/// Deletes the rows, and starts a new generation. So no cut or compaction that has read them can still be committed.
#[async_trait]
impl Writer for Holders<'_> {
    async fn stage(&mut self, main: &Table) -> Result<Option<Change>> {
        let contents = main.contents().await?;
        self.search(main, contents.files().cloned().collect::<Vec<_>>().iter()).await?;
        let mut live = LiveRows::outline(&contents);
        if contents.files().any(|entry| self.holds(entry)) {
            live = LiveRows::load(main, &contents).await?;
        }
        self.deleted_rows = self.live_rows(&live);
        // Rows that are deleted already count too, since the equality deletes that name them are about to go.
        let touched: Touched =
            live.files.iter().filter_map(|(slot, file)| Some((*slot, self.of(&file.entry)?.clone()))).collect();
        let mut edit = Edit { keeps_rows: self.deleted_rows == 0, ..main.next_generation()? };
        if !touched.is_empty() {
            remove_rows(main, &live, &touched, self.format, &mut edit).await?;
        }
        for entry in &live.deletes {
            if let Some(erased) = self.of(entry).filter(|_| !edit.removed.iter().any(|own| own.id() == entry.id())) {
                edit.added.extend(self.copy_keys(main, entry, erased).await?);
                edit.removed.push(entry.clone());
            }
        }
        self.written.extend(edit.added.iter().cloned());
        Ok(Some(edit.into()))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.written.iter().collect()
    }
}
