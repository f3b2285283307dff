//! Reads a table's live rows, now or in the past.

use arrow::array::ArrayRef;

use super::time_travel::{parse_moment, snapshot_as_of, snapshot_by_id};
use crate::change::{Column, schema};
use crate::error::Result;
use crate::table::partition::no_such_column;
use crate::table::{LiveRows, Table};

/// Which of a table's snapshots is meant.
pub enum AsOf<'a> {
    Head,
    Snapshot(i64),
    Time(&'a str),
}

pub struct TableScan {
    table: Table,
    live: LiveRows,
    pub columns: Vec<Column>,
}

impl TableScan {
    /// With no `names` it reads all columns.
    pub async fn open(table: Table, as_of: AsOf<'_>, names: &[String]) -> Result<Self> {
        let past = match as_of {
            AsOf::Head => None,
            AsOf::Snapshot(id) => Some(snapshot_by_id(&table, id)?),
            AsOf::Time(time) => Some(snapshot_as_of(&table, parse_moment(time)?)?),
        };
        let schema = past.map_or(Ok(table.schema().clone()), |snapshot| snapshot.schema(table.metadata()))?;
        let all = schema::columns_of(&schema)?;
        let pick = |name: &String| {
            let found = all.iter().find(|column| column.name == name.trim()).cloned();
            found.ok_or_else(|| no_such_column("--columns", name, all.iter().map(|column| column.name.as_str())))
        };
        let columns = if names.is_empty() { all } else { names.iter().map(pick).collect::<Result<_>>()? };
        let live = LiveRows::load(&table, &table.contents_of(past.or(table.head())).await?).await?;
        Ok(Self { table, live, columns })
    }

    /// Shows `visit` up to `limit` rows, those of the oldest files first. A row is an index into the arrays of its
    /// batch.
    pub async fn read(&self, mut limit: usize, mut visit: impl FnMut(&[ArrayRef], usize) -> Result<()>) -> Result<()> {
        let mut files: Vec<_> = self.live.files.values().collect();
        files.sort_by_key(|file| file.entry.sequence);
        for file in files {
            if limit == 0 {
                break;
            }
            let mut reader = file.open(&self.table, &self.columns).await?;
            while limit > 0
                && let Some(arrays) = reader.next().await?
            {
                let rows = arrays[0].len().min(limit);
                for row in 0..rows {
                    visit(&arrays, row)?;
                }
                limit -= rows;
            }
        }
        Ok(())
    }
}
