//! The rows that each of an Iceberg table's snapshots has deleted and inserted, whoever wrote it.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, StringArray, TimestampMicrosecondArray};
use arrow::compute::filter;
use async_trait::async_trait;
use datafusion::common::stats::Precision;
use hashbrown::HashMap;
use iceberg::spec::{Operation, SnapshotRef};
use roaring::RoaringBitmap;

use super::version::{Version, shown_arrays, shown_columns};
use crate::change::{Column, ColumnType, Key, hash_rows};
use crate::coordinator::free_name;
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::sql::relation::{Output, Relation, Request, ScanPlan, Split};
use crate::table::state::ancestry;
use crate::table::{Entry, FileReader, LiveRows, Selection};

/// Some rows of some files.
type Positions = Vec<(Arc<Entry>, RoaringBitmap)>;

pub struct Differences {
    until: Version,
    /// The snapshot before the first, unless that is the table's first.
    base: Option<SnapshotRef>,
    /// Oldest first.
    snapshots: Vec<SnapshotRef>,
}

/// The rows that are live in `one` and not in `other`.
fn only_in(one: &LiveRows, other: &LiveRows) -> Positions {
    let own = one.files.values().map(|file| match other.slot_of(file.entry.path()) {
        Some(slot) => (file.entry.clone(), &other.files[&slot].deleted - &file.deleted),
        None => (file.entry.clone(), file.live_positions()),
    });
    own.filter(|(_, positions)| !positions.is_empty()).collect()
}

/// Counts one copy of the row off. Returns whether there was one left.
fn take_one(counts: &mut HashMap<Key, u64>, row: &Key) -> bool {
    counts.get_mut(row).filter(|count| **count > 0).map(|count| *count -= 1).is_some()
}

impl Differences {
    pub fn new(until: Version, since: Option<AsOf>) -> Result<Self> {
        let table = &until.table;
        let mut snapshots: Vec<SnapshotRef> = ancestry(table.metadata(), until.snapshot.as_ref()).cloned().collect();
        snapshots.reverse();
        let is_whole =
            snapshots.first().is_none_or(|first| first.parent_snapshot_id().is_none() && first.sequence_number() <= 1);
        let first = match since {
            None => usize::from(!is_whole),
            Some(AsOf::Time(at_ms)) if is_whole && snapshots.first().is_none_or(|own| at_ms < own.timestamp_ms()) => 0,
            Some(since) => {
                let since = Version::of(table.clone(), &since)?.snapshot;
                1 + snapshots.iter().position(|own| Some(own) == since.as_ref()).ok_or_else(|| {
                    Error::bad_setting("`since` is later than `until`, or is no longer among its retained ancestors")
                })?
            }
        };
        let later = snapshots.split_off(first);
        Ok(Self { base: snapshots.pop(), snapshots: later, until })
    }

    fn all_columns(&self) -> Vec<Column> {
        let facts = [
            ("_change_type", ColumnType::String),
            ("_commit_snapshot_id", ColumnType::Long),
            ("_commit_timestamp", ColumnType::TIMESTAMPTZ),
        ];
        let facts = facts.map(|(name, kind)| Column::new(free_name(name, &self.until.columns), kind));
        self.until.columns.iter().cloned().chain(facts).collect()
    }

    async fn open(&self, (entry, positions): &(Arc<Entry>, RoaringBitmap)) -> Result<FileReader> {
        FileReader::open(&self.until.table, entry, &self.until.columns, Selection::Only(positions)).await
    }

    async fn count(&self, rows: &Positions) -> Result<HashMap<Key, u64>> {
        let mut counts = HashMap::new();
        for file in rows {
            let mut reader = self.open(file).await?;
            while let Some(arrays) = reader.next().await? {
                for row in hash_rows(&arrays, arrays[0].len()) {
                    *counts.entry(row).or_default() += 1;
                }
            }
        }
        Ok(counts)
    }

    /// Leaves out the rows that are among `opposite` too: a rewritten file's rows have not changed.
    async fn send(
        &self,
        (change, rows, opposite): (&str, &Positions, &Positions),
        snapshot: &SnapshotRef,
        (request, output): (&Request, &Output),
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let (mut unchanged, columns) = (self.count(opposite).await?, request.pick(&self.all_columns()));
        for file in rows {
            let mut reader = self.open(file).await?;
            while let Some(arrays) = reader.next().await? {
                let hashes = hash_rows(&arrays, arrays[0].len());
                let is_changed = BooleanArray::from_iter(hashes.iter().map(|row| Some(!take_one(&mut unchanged, row))));
                let count = is_changed.true_count();
                let mut arrays: Vec<ArrayRef> =
                    arrays.iter().map(|own| filter(own, &is_changed)).collect::<Result<_, _>>()?;
                let time = TimestampMicrosecondArray::from_value(snapshot.timestamp_ms().saturating_mul(1000), count);
                arrays.push(Arc::new(StringArray::from(vec![change; count])));
                arrays.push(Arc::new(Int64Array::from_value(snapshot.snapshot_id(), count)));
                arrays.push(Arc::new(time.with_timezone("+00:00")));
                output.send(shown_arrays(&columns, request.pick(&arrays))?, count).await?;
            }
        }
        Ok(())
    }

    async fn read(&self, request: &Request, output: &Output) -> Result<()> {
        let table = &self.until.table;
        let mut live = LiveRows::load(table, &table.contents_of(self.base.as_ref()).await?).await?;
        for snapshot in &self.snapshots {
            let before = live.clone();
            live.advance(table, &table.clone().pinned_to(snapshot.snapshot_id()).contents().await?).await?;
            if snapshot.summary().operation != Operation::Replace {
                let (deleted, inserted) = (only_in(&before, &live), only_in(&live, &before));
                self.send(("delete", &deleted, &inserted), snapshot, (request, output)).await?;
                self.send(("insert", &inserted, &deleted), snapshot, (request, output)).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Relation for Differences {
    fn columns(&self) -> Vec<Column> {
        shown_columns(&self.all_columns())
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let description = format!("changes of {}, snapshots={}", self.until.table.name, self.snapshots.len());
        let read = |(own, request): (Arc<Self>, Arc<Request>), output| async move { own.read(&request, &output).await };
        Ok(ScanPlan {
            description,
            rows: Precision::Absent,
            splits: vec![Split::new(0, (self, Arc::new(request)), read)],
        })
    }
}
