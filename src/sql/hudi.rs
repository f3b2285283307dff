//! Hudi tables as relations: their rows, a split for each file slice, and their instants and files.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::compute::filter;
use async_trait::async_trait;
use datafusion::common::ScalarValue;
use datafusion::common::stats::Precision;

use super::listing::{File, Snapshot};
use super::prune::Summary;
use super::relation::{Output, Relation, Request, ScanPlan, Split};
use super::row_groups;
use crate::change::Column;
use crate::change::time::format_millis;
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::formats::hudi::{COMMIT_TIME, DataFile, HudiTable, HudiVersion, Slice, SliceReader};

pub struct Rows {
    version: HudiVersion,
    /// For an incremental read: the instant after which a row must have been written.
    since: Option<String>,
}

fn files_of(slice: &Slice) -> impl Iterator<Item = &DataFile> {
    slice.base.iter().chain(&slice.logs)
}

impl Rows {
    pub fn new(version: HudiVersion) -> Self {
        Self { version, since: None }
    }

    pub fn changed(table: &Arc<HudiTable>, since: Option<AsOf>, until: &AsOf) -> Result<Self> {
        if !table.properties.has_meta_columns() {
            return Err(
                table.error(Error::stop("with hoodie.populate.meta.fields=false its rows have no commit times"))
            );
        }
        let since = since.map(|own| table.instant_of(&own)).transpose()?;
        if *until != AsOf::Head && since > Some(table.instant_of(until)?) {
            return Err(Error::bad_setting("`since` is later than `until`"));
        }
        Ok(Self { version: table.at(until)?, since })
    }

    fn column(&self, name: &str) -> Option<&Column> {
        self.version.columns.iter().find(|column| column.name == name)
    }

    fn is_new(&self, instant: &str) -> bool {
        self.since.as_ref().is_none_or(|since| self.version.table.timeline.follows(instant, since))
    }

    /// A log file may have blocks that are later than its name says.
    fn may_have_changed(&self, slice: &Slice) -> bool {
        !slice.logs.is_empty() || slice.base.as_ref().is_some_and(|base| self.is_new(&base.instant))
    }

    async fn read(&self, slice: &Slice, request: &Request, output: &Output) -> Result<()> {
        // Rows can be counted only by a column, and the first is the commit time where there is one.
        let needs_first = request.columns.is_empty() || self.since.is_some();
        let mut columns = request.pick(&self.version.columns);
        columns.extend(self.column(COMMIT_TIME).or(self.version.columns.first()).filter(|_| needs_first).cloned());
        let mut stored = self.version.columns.clone();
        stored.retain(|own| self.version.table.partition_value(slice, own).is_none());
        let skipped = |footer: &_| row_groups::skipped(footer, &request.pruner, &stored, 0, 1);
        let mut reader = SliceReader::open(&self.version, slice, &columns, skipped).await?;
        while let Some(mut arrays) = reader.next().await? {
            if let Some(times) = arrays.last().filter(|_| self.since.is_some()) {
                let is_later: BooleanArray =
                    times.as_string::<i32>().iter().map(|own| own.map(|own| self.is_new(own))).collect();
                arrays = arrays.iter().map(|own| filter(own, &is_later)).collect::<Result<_, _>>()?;
            }
            output.send_requested(arrays).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Relation for Rows {
    fn columns(&self) -> Vec<Column> {
        self.version.columns.clone()
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let HudiVersion { table, instant, slices, .. } = &self.version;
        let summary = |slice: &Slice, column: &Column| {
            // An empty string lies in the directory of nulls too.
            let value = table.partition_value(slice, column).and_then(|own| ScalarValue::try_from_array(&own, 0).ok());
            let value = value.filter(|own| !own.is_null());
            Summary { nulls: value.as_ref().map(|_| 0), lower: value.clone(), upper: value, buckets: None }
        };
        let matches = request.pruner.may_match(&vec![None; slices.len()], &|name| {
            self.column(name).map(|column| slices.iter().map(|slice| summary(slice, column)).collect())
        });
        let wanted: Vec<usize> =
            (0..slices.len()).filter(|at| matches[*at] && self.may_have_changed(&slices[*at])).collect();
        let files = || wanted.iter().flat_map(|at| files_of(&slices[*at]));
        let description = format!("{}, instant={instant}, files={}", table.location, files().count());
        let rows = files().map(|file| file.rows).sum::<Option<u64>>();
        let read = |(own, request, at): (Arc<Self>, Arc<Request>, usize), output| async move {
            own.read(&own.version.slices[at], &request, &output).await.map_err(|error| own.version.table.error(error))
        };
        let request = Arc::new(request);
        let split = |at: &usize| {
            Split::new(files_of(&slices[*at]).map(|file| file.bytes).sum(), (self.clone(), request.clone(), *at), read)
        };
        let rows = rows.map_or(Precision::Absent, |rows| Precision::Inexact(rows as usize));
        Ok(ScanPlan { description, rows, splits: wanted.iter().map(split).collect() })
    }
}

/// The commits of the active timeline.
pub fn snapshots(table: &HudiTable) -> Vec<Snapshot> {
    let mut all: Vec<Snapshot> = Vec::new();
    for (instant, commit) in &table.timeline.commits {
        let Ok(snapshot_id) = instant.parse() else { continue };
        all.push(Snapshot {
            snapshot_id,
            parent_id: all.last().map(|parent| parent.snapshot_id),
            committed_at: format_millis(HudiTable::time_of(instant).unwrap_or_default()),
            operation: commit.operation_type.clone(),
            summary: None,
            refs: Vec::new(),
        });
    }
    all
}

pub fn files(version: &HudiVersion) -> Vec<File> {
    let describe = |slice: &Slice, content, file: &DataFile| File {
        content,
        file_path: version.table.uri(&file.path),
        partition: slice.partition.clone(),
        record_count: file.rows,
        deleted_count: slice.logs.is_empty().then_some(0),
        file_size_in_bytes: file.bytes,
    };
    let of_slice = |slice: &Slice| {
        let (base, logs) = (slice.base.iter().map(|own| ("data", own)), slice.logs.iter().map(|own| ("log", own)));
        base.chain(logs).map(|(content, file)| describe(slice, content, file)).collect::<Vec<_>>()
    };
    version.slices.iter().flat_map(of_slice).collect()
}
