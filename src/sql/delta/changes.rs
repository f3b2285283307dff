//! A Delta table's change data feed: each commit's change files, or else the rows that it added and removed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, StringArray, TimestampMicrosecondArray};
use async_trait::async_trait;
use datafusion::common::stats::Precision;
use delta_kernel::table_changes::TableChanges;

use super::commit::{self, Commit, FileAction};
use crate::change::{Column, ColumnType};
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::formats::delta::{DataFile, DeltaTable, Layout};
use crate::sql::relation::{Output, Relation, Request, ScanPlan, Split};
use crate::storage::Listed;
use crate::table::Selection;

const CHANGE_TYPE: &str = "_change_type";
const VERSION: &str = "_commit_version";
const TIMESTAMP: &str = "_commit_timestamp";

pub struct Changes {
    table: DeltaTable,
    layout: Layout,
    versions: RangeInclusive<u64>,
}

/// Sends the changes of one commit.
struct Sender<'a> {
    changes: &'a Changes,
    request: &'a Request,
    output: &'a Output,
    version: u64,
    at_ms: i64,
}

impl Sender<'_> {
    /// A change file has the type of each change itself.
    async fn send(&self, file: &DataFile, selection: Selection<'_>, change_type: Option<&str>) -> Result<()> {
        let (Changes { table, layout, .. }, all) = (self.changes, self.changes.columns());
        // One more column counts the rows, also where the query wants none.
        let (mut columns, type_at) =
            (self.request.pick(&all), self.request.columns.iter().position(|at| *at == all.len() - 3));
        columns.extend(all.last().cloned());
        let constant = |_: &_, column: &Column| match column.name.as_str() {
            VERSION => Ok(Arc::new(Int64Array::from_value(self.version.cast_signed(), 1)) as ArrayRef),
            TIMESTAMP => {
                let time = TimestampMicrosecondArray::from_value(self.at_ms.saturating_mul(1000), 1);
                Ok(Arc::new(time.with_timezone("+00:00")) as ArrayRef)
            }
            _ => layout.constant(column, &file.partition_values),
        };
        let mut reader = table.footer(layout, file).await?.read(&columns, selection, constant)?;
        while let Some(mut arrays) = reader.next().await? {
            // A data file may have that column too, with nulls.
            if let Some((at, change_type)) = type_at.zip(change_type) {
                arrays[at] = Arc::new(StringArray::from(vec![change_type; arrays[at].len()]));
            }
            self.output.send_requested(arrays).await?;
        }
        Ok(())
    }

    /// A file that is both removed and added has a new deletion vector.
    async fn send_difference(&self, [removed, added]: [Option<DataFile>; 2]) -> Result<()> {
        let table = &self.changes.table;
        let (file, change_type) = match (&removed, &added) {
            (Some(old), Some(new)) => {
                let (before, after) = (table.deleted_rows(old).await?, table.deleted_rows(new).await?);
                self.send(new, Selection::Only(&(&after - &before)), Some("delete")).await?;
                return self.send(new, Selection::Only(&(before - after)), Some("insert")).await;
            }
            (Some(old), None) => (old, "delete"),
            (None, Some(new)) => (new, "insert"),
            (None, None) => return Ok(()),
        };
        self.send(file, Selection::Except(&table.deleted_rows(file).await?), Some(change_type)).await
    }
}

impl Changes {
    /// Those after `since`, or from the first version on, up to `until`.
    pub async fn open(table: DeltaTable, since: Option<AsOf>, until: AsOf) -> Result<Self> {
        let range = move |table: DeltaTable| {
            let first = since.map(|own| table.version_of(&own)).transpose()?.map_or(0, |version| version + 1);
            let (last, root) = (table.version_of(&until)?, table.snapshot.table_root().clone());
            if first > last + 1 {
                return Err(Error::bad_setting("`since` is later than `until`"));
            }
            // The kernel checks that the feed is turned on, and that the schema holds for the whole range.
            TableChanges::try_new(root, &*table.engine, first.min(last), Some(last))?;
            Ok(first..=last)
        };
        let versions = table.run(range).await?;
        let table = table.at(AsOf::Version(versions.end().to_string())).await?;
        Ok(Self { layout: Layout::of(&table.snapshot)?, table, versions })
    }

    async fn read(&self, commits: &[(u64, Listed)], request: &Request, output: &Output) -> Result<()> {
        for (version, listed) in commits {
            let Commit { at_ms, actions, .. } = commit::read(&self.table, listed).await?;
            let sender = Sender { changes: self, request, output, version: *version, at_ms };
            let has_change_files = actions.iter().any(|action| action.cdc.is_some());
            let mut differences = BTreeMap::<String, [Option<DataFile>; 2]>::new();
            for action in actions {
                if let Some(file) = action.cdc {
                    sender.send(&file.file(&self.table)?, Selection::All, None).await?;
                }
                for (side, file) in [action.remove, action.add].into_iter().enumerate() {
                    let Some(file) = file.filter(|own: &FileAction| own.data_change && !has_change_files) else {
                        continue;
                    };
                    let file = file.file(&self.table)?;
                    differences.entry(file.uri.clone()).or_default()[side].replace(file);
                }
            }
            for difference in differences.into_values() {
                sender.send_difference(difference).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Relation for Changes {
    fn columns(&self) -> Vec<Column> {
        let facts =
            [(CHANGE_TYPE, ColumnType::String), (VERSION, ColumnType::Long), (TIMESTAMP, ColumnType::TIMESTAMPTZ)];
        self.layout.columns.iter().cloned().chain(facts.map(|(name, kind)| Column::new(name, kind))).collect()
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let (description, mut listed) =
            (format!("changes of {}", self.table.location), commit::list(&self.table).await?);
        let commit = |version| match listed.remove(&version) {
            Some(file) => Ok((version, file)),
            None => Err(Error::stop(format!("the log of {} no longer has version {version}", self.table.location))),
        };
        let commits: Arc<[_]> = self.versions.clone().map(commit).collect::<Result<_>>()?;
        let read = |(own, commits, request): (Arc<Self>, Arc<[_]>, Arc<Request>), output| async move {
            own.read(&commits, &request, &output).await
        };
        let splits = vec![Split::new(0, (self, commits, Arc::new(request)), read)];
        Ok(ScanPlan { description, rows: Precision::Absent, splits })
    }
}
