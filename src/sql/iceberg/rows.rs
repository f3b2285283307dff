//! The live rows of an Iceberg snapshot, read only from the manifests, files and row groups that a filter can match.

use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use async_trait::async_trait;
use datafusion::common::stats::Precision;
use iceberg::spec::DataFileFormat;
use roaring::RoaringBitmap;

use super::statistics;
use super::version::{Version, shown_arrays, shown_columns};
use crate::change::Column;
use crate::error::{Error, Result};
use crate::sql::prune::{Pruner, Summary};
use crate::sql::relation::{Output, Relation, Request, ScanPlan, Split};
use crate::sql::row_groups;
use crate::table::{Contents, Entry, FieldMapping, Footer, LiveFile, LiveRows, Selection};

/// A larger file's row groups are shared among several splits.
const SPLIT_BYTES: u64 = 32 << 20;
/// For a query that counts rows and reads no column.
const COUNTED_BATCH_ROWS: u64 = 8192;

pub struct Rows(pub Version);

/// Part `number` of `count` of a file.
#[derive(Clone)]
struct FilePart {
    rows: Arc<Rows>,
    file: Arc<LiveFile>,
    columns: Arc<[Column]>,
    pruner: Arc<Pruner>,
    number: usize,
    count: usize,
}

fn kept<T>(all: impl IntoIterator<Item = T>, is_kept: Vec<bool>) -> Vec<T> {
    all.into_iter().zip(is_kept).filter_map(|(item, is_kept)| is_kept.then_some(item)).collect()
}

/// For each row that is not skipped, whether it is live. None if all are.
fn live_among_read(file: &LiveFile, skipped: &RoaringBitmap) -> Option<BooleanBuffer> {
    let (deleted, rows) = (Some(&file.deleted - skipped).filter(|own| !own.is_empty())?, file.entry.rows());
    let mut live = BooleanBufferBuilder::new(0);
    live.append_n(rows.saturating_sub(skipped.len()) as usize, true);
    for at in deleted.iter().map(|position| (u64::from(position) - skipped.rank(position)) as usize) {
        if at < live.len() {
            live.set_bit(at, false);
        }
    }
    Some(live.finish())
}

impl Rows {
    fn column(&self, name: &str) -> Option<&Column> {
        self.0.columns.iter().find(|column| column.name == name)
    }

    fn summarize<T>(&self, name: &str, sets: &[T], of: impl Fn(&T, &Column) -> Summary) -> Option<Vec<Summary>> {
        self.column(name).map(|column| sets.iter().map(|own| of(own, column)).collect())
    }

    /// The data files that may match, with their delete files, and how many manifests there are in all.
    async fn matching_files(&self, pruner: &Pruner) -> Result<(Contents, usize)> {
        let Version { table, snapshot: Some(snapshot), .. } = &self.0 else { return Ok((Contents::default(), 0)) };
        let (metadata, manifests) = (table.metadata(), table.manifest_list(snapshot).await?);
        let total = manifests.len();
        let matches = pruner.may_match(&vec![None; total], &|name| {
            self.summarize(name, &manifests, |own, column| statistics::of_manifest(metadata, own, column))
        });
        let mut contents = table.contents_in(kept(manifests, matches)).await?;
        // A delete file's bounds are not those of the rows that it deletes.
        let has_data = |entries: &[Arc<Entry>]| entries.iter().all(|own| own.delete_format().is_none());
        for (_, entries) in contents.manifests.iter_mut().filter(|(_, entries)| has_data(entries)) {
            let rows: Vec<_> = entries.iter().map(|entry| Some(entry.rows())).collect();
            let matches = pruner.may_match(&rows, &|name| {
                self.summarize(name, entries, |own, column| statistics::of_file(metadata, own, column))
            });
            *entries = kept(entries.iter().cloned(), matches).into();
        }
        Ok((contents, total))
    }
}

impl FilePart {
    async fn read(self, output: Output) -> Result<()> {
        let (table, entry) = (&self.rows.0.table, &self.file.entry);
        if self.columns.is_empty() {
            for first in (0..self.file.live_rows()).step_by(COUNTED_BATCH_ROWS as usize) {
                output.send(Vec::new(), COUNTED_BATCH_ROWS.min(self.file.live_rows() - first) as usize).await?;
            }
            return Ok(());
        }
        let footer = Footer::load(table, entry, false).await?;
        let skipped = row_groups::skipped(&footer, &self.pruner, &self.rows.0.columns, self.number, self.count);
        let constant = |own: &FieldMapping, column: &Column| own.constant(table, entry, column);
        let mut reader = footer.read(&self.columns, Selection::Except(&skipped), constant)?;
        let (live, mut first) = (live_among_read(&self.file, &skipped), 0);
        while let Some(arrays) = reader.next().await? {
            let rows = arrays[0].len();
            if live.as_ref().is_some_and(|own| own.len() < first + rows) {
                return Err(Error::stop(format!("{} has more rows than its manifest says", entry.path())));
            }
            let own = live.as_ref().map(|own| own.slice(first, rows));
            output.send_live(shown_arrays(&self.columns, arrays)?, rows, own).await?;
            first += rows;
        }
        Ok(())
    }
}

#[async_trait]
impl Relation for Rows {
    fn columns(&self) -> Vec<Column> {
        shown_columns(&self.0.columns)
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let (contents, manifests) = self.matching_files(&request.pruner).await?;
        let files = LiveRows::load(&self.0.table, &contents).await?.files;
        let (columns, mut splits): (Arc<[Column]>, _) = (request.pick(&self.0.columns).into(), Vec::new());
        let description = format!(
            "{}, snapshot={}, manifests={}/{manifests}, files={}",
            self.0.table.name,
            self.0.snapshot.as_ref().map_or("none".into(), |own| own.snapshot_id().to_string()),
            contents.manifests.len(),
            files.len()
        );
        let rows = files.values().map(LiveFile::live_rows).sum::<u64>() as usize;
        for file in files.into_values().filter(|file| file.live_rows() > 0).map(Arc::new) {
            let is_one = columns.is_empty() || file.entry.file.file_format() != DataFileFormat::Parquet;
            let count = if is_one { 1 } else { file.entry.bytes().div_ceil(SPLIT_BYTES).max(1) as usize };
            for number in 0..count {
                let (rows, columns, pruner) = (self.clone(), columns.clone(), request.pruner.clone());
                let part = FilePart { rows, file: file.clone(), columns, pruner, number, count };
                splits.push(Split::new(file.entry.bytes() / count as u64, part, FilePart::read));
            }
        }
        let rows = if request.filters.is_empty() { Precision::Exact(rows) } else { Precision::Inexact(rows) };
        Ok(ScanPlan { description, rows, splits })
    }
}
