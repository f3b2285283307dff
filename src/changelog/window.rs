//! Events read from a changelog, with their rows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_null_array};
use roaring::RoaringBitmap;

use super::file_cache::CachedFile;
use super::rows::{REQUIRED_COLUMNS, event_columns, parse_events, source_name, source_tables, transaction_columns};
use super::schemas::{self, Schemas};
use crate::change::time::Unit;
use crate::change::{Column, Event, Offset, Op, TopicPartition, cast, conform};
use crate::config::SOURCE_TABLE_COLUMN;
use crate::error::{Error, Result};
use crate::table::{Entry, FileReader, Selection, SharedRows, Table};

/// A batch's index, and a row's index in that batch.
pub type Place = (usize, usize);

#[derive(Default)]
pub struct Window {
    pub events: Vec<Event>,
    /// Where each event's row is.
    pub places: Vec<Place>,
    pub batches: Vec<Vec<ArrayRef>>,
    /// The files that were loaded whole and are still encoded, each with its first batch.
    encoded: Vec<(usize, Arc<CachedFile>)>,
}

/// Reads a changelog's rows as `columns` of its main table.
pub struct Projection {
    /// The changelog's own columns, then those of the row.
    stored: Vec<Column>,
    named: Vec<Column>,
    columns: Vec<Column>,
    schemas: Schemas,
    /// Where `columns` has `_source_table`, which the events fill.
    source_table: Option<usize>,
}

impl Projection {
    pub fn new(changelog: &Table, columns: &[Column]) -> Result<Self> {
        let all = changelog.columns()?;
        let own = |wanted: Column| {
            all.iter().find(|column| column.name == wanted.name && column.kind == wanted.kind).cloned()
        };
        let own: Vec<Column> = event_columns().into_iter().chain(transaction_columns()).map_while(own).collect();
        let mut stored = (own.len() >= REQUIRED_COLUMNS).then_some(own).ok_or_else(|| {
            Error::stop(format!(
                "the changelog {} lacks some of its own columns; drop it, and Frazil starts a new one",
                changelog.name
            ))
        })?;
        let mut named = Vec::new();
        for column in all {
            if let Some(name) =
                source_name(&column.name).filter(|name| columns.iter().any(|wanted| wanted.name == *name))
            {
                named.push(Column::new(name, column.kind.clone()));
                stored.push(column);
            }
        }
        let is_source_table = |column: &Column| column.name == SOURCE_TABLE_COLUMN;
        let source_table = columns.iter().position(is_source_table).filter(|_| !named.iter().any(is_source_table));
        Ok(Self { stored, named, columns: columns.to_vec(), schemas: schemas::stored_in(changelog), source_table })
    }

    fn conform(&self, row: &[ArrayRef], events: &[Event]) -> Result<Vec<ArrayRef>> {
        let mut arrays = conform(&self.named, row, &self.columns, events.len())?;
        if let Some(at) = self.source_table {
            arrays[at] = source_tables(events);
        }
        Ok(arrays)
    }

    pub async fn open(&self, changelog: &Table, file: &Entry, selection: Selection<'_>) -> Result<FileReader> {
        FileReader::open(changelog, file, &self.stored, selection).await
    }

    pub async fn next(&self, reader: &mut FileReader) -> Result<Option<(Vec<Event>, Vec<ArrayRef>)>> {
        let Some(arrays) = reader.next().await? else { return Ok(None) };
        let (own, row) = arrays.split_at(self.stored.len() - self.named.len());
        let events = parse_events(own, &self.schemas)?;
        let row = self.conform(row, &events)?;
        Ok(Some((events, row)))
    }

    /// One batch of a cached file, as reading the file would give it.
    fn of_cached(&self, file: &CachedFile, arrays: &[ArrayRef], events: &[Event]) -> Result<Vec<ArrayRef>> {
        let array = |wanted: &Column| match file.columns.iter().position(|own| own.id == wanted.id) {
            Some(at) => cast(&arrays[at], &wanted.kind, Unit::Micros),
            None => Ok(new_null_array(&wanted.kind.arrow_type(), events.len())),
        };
        let row: Vec<ArrayRef> =
            self.stored[self.stored.len() - self.named.len()..].iter().map(array).collect::<Result<_>>()?;
        self.conform(&row, events)
    }
}

impl Window {
    pub fn of_batch(events: Vec<Event>, arrays: Vec<ArrayRef>) -> Self {
        Self {
            places: (0..events.len()).map(|row| (0, row)).collect(),
            events,
            batches: vec![arrays],
            encoded: Vec::new(),
        }
    }

    pub async fn load(
        &mut self,
        changelog: &Table,
        projection: &Projection,
        files: &[(Arc<Entry>, RoaringBitmap)],
    ) -> Result<()> {
        let first = self.events.len();
        for (file, positions) in files.iter().filter(|(_, positions)| !positions.is_empty()) {
            self.load_file(changelog, projection, file, positions).await?;
        }
        self.restore_order(first, files)
    }

    pub async fn load_file(
        &mut self,
        changelog: &Table,
        projection: &Projection,
        file: &Entry,
        positions: &RoaringBitmap,
    ) -> Result<()> {
        let selection = if positions.len() == file.rows() { Selection::All } else { Selection::Only(positions) };
        let mut reader = projection.open(changelog, file, selection).await?;
        while let Some((events, arrays)) = projection.next(&mut reader).await? {
            self.places.extend((0..events.len()).map(|row| (self.batches.len(), row)));
            self.events.extend(events);
            self.batches.push(arrays);
        }
        Ok(())
    }

    /// For the events from `first` on, which came from these files.
    pub fn restore_order(&mut self, first: usize, files: &[(Arc<Entry>, RoaringBitmap)]) -> Result<()> {
        if files.iter().any(|(file, positions)| !positions.is_empty() && !file.keeps_row_order()) {
            self.sort(first)?;
        }
        Ok(())
    }

    /// Sorts the events from `first` on by partition and offset, and joins their batches into one. Returns their former
    /// indexes.
    pub(super) fn sort(&mut self, first: usize) -> Result<Vec<usize>> {
        let Some(&(first_batch, _)) = self.places.get(first) else { return Ok(Vec::new()) };
        let mut order: Vec<usize> = (first..self.events.len()).collect();
        order.sort_by_key(|at| (&self.events[*at].at, self.events[*at].offset, self.events[*at].op != Op::Before));
        let arrays = (0..self.batches[first_batch].len())
            .map(|column| self.gather(column, order.iter().copied()))
            .collect::<Result<_>>()?;
        let events: Vec<Event> = order.iter().map(|at| self.events[*at].clone()).collect();
        self.batches.splice(first_batch.., [arrays]);
        self.places.splice(first.., (0..order.len()).map(|row| (first_batch, row)));
        self.events.splice(first.., events);
        Ok(order)
    }

    /// The arrays are shared with the file, not copied.
    pub fn load_cached(
        &mut self,
        projection: &Projection,
        file: &Arc<CachedFile>,
        positions: &RoaringBitmap,
    ) -> Result<()> {
        if file.encoded.is_some() && positions.len() == file.rows() as u64 {
            self.encoded.push((self.batches.len(), file.clone()));
        }
        let mut first = 0;
        for (events, arrays) in &file.batches {
            let (end, before) = (first + events.len() as u32, self.events.len());
            for row in positions.range(first..end).map(|position| (position - first) as usize) {
                self.places.push((self.batches.len(), row));
                self.events.push(events[row].clone());
            }
            if self.events.len() > before {
                self.batches.push(projection.of_cached(file, arrays, events)?);
            }
            first = end;
        }
        Ok(())
    }

    /// Each such file's first batch, and which columns still have its very arrays: a cast or a rename makes new ones.
    pub fn whole_files(&self) -> impl Iterator<Item = (usize, SharedRows<'_>)> {
        self.encoded.iter().filter_map(|(first, file)| {
            let batches = self.batches.get(*first..first + file.batches.len())?;
            let field_id = |column: usize| {
                let is_same = |own: &usize| {
                    let mut pairs = batches.iter().zip(&file.batches);
                    pairs.all(|(row, (_, stored))| row[column].to_data().ptr_eq(&stored[*own].to_data()))
                };
                file.columns[(0..file.columns.len()).find(is_same)?].id
            };
            let field_ids = (0..batches.first()?.len()).map(field_id).collect();
            Some((*first, SharedRows { file: file.encoded.as_ref()?, batches, field_ids }))
        })
    }

    pub fn reserve(&mut self, events: usize) {
        self.events.reserve_exact(events);
        self.places.reserve_exact(events);
    }

    /// Keeps the events whose offsets lie in their partition's `range`.
    pub fn retain(&mut self, range: impl Fn(&TopicPartition) -> Range<Offset>) {
        let mut kept = Vec::with_capacity(self.events.len());
        for run in self.events.chunk_by(|a, b| a.at == b.at) {
            let range = range(&run[0].at);
            kept.extend(run.iter().map(|event| range.contains(&event.offset)));
        }
        self.keep(&kept);
    }

    /// `kept` has an entry for each event.
    pub fn keep(&mut self, kept: &[bool]) {
        if kept.contains(&false) {
            let (mut for_places, mut for_events) = (kept.iter(), kept.iter());
            self.places.retain(|_| for_places.next() == Some(&true));
            self.events.retain(|_| for_events.next() == Some(&true));
        }
    }

    /// The indexes of each topic's events.
    pub fn by_topic(&self) -> BTreeMap<Arc<str>, Vec<usize>> {
        let (mut topics, mut first) = (BTreeMap::<_, Vec<usize>>::new(), 0);
        for run in self.events.chunk_by(|a, b| a.at == b.at) {
            topics.entry(run[0].at.topic.clone()).or_default().extend(first..first + run.len());
            first += run.len();
        }
        topics
    }

    /// One column's values for the given events.
    pub fn gather(&self, column: usize, events: impl Iterator<Item = usize>) -> Result<ArrayRef> {
        let arrays: Vec<&dyn Array> = self.batches.iter().map(|batch| batch[column].as_ref()).collect();
        Ok(arrow::compute::interleave(&arrays, &events.map(|event| self.places[event]).collect::<Vec<_>>())?)
    }

    /// Whether the event's row has a value in one of `columns`.
    pub fn has_values(&self, event: usize, columns: &[usize]) -> bool {
        let (batch, row) = self.places[event];
        columns.iter().any(|at| self.batches[batch][*at].is_valid(row))
    }

    /// A value for each event from `first` on, computed a batch at a time.
    pub fn per_event<T: Clone>(&self, first: usize, compute: impl Fn(&[ArrayRef]) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let (mut values, mut current) = (Vec::with_capacity(self.events.len() - first), (usize::MAX, Vec::new()));
        for &(batch, row) in &self.places[first..] {
            if current.0 != batch {
                current = (batch, compute(&self.batches[batch])?);
            }
            values.push(current.1[row].clone());
        }
        Ok(values)
    }
}
