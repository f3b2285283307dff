//! The state that grows with partitions or keys, and so does not fit in a snapshot's summary.
//!
//! It lives in two internal Iceberg tables, which are created when first needed. The state table (`_state`) holds what
//! the fold remembers between cuts, and the keys table (`_keys`) holds each key's last trimmed event. This module reads
//! and commits to both, through the catalog and the storage. It never commits to a main table.
//!
//! Each row is committed before the commit that relies on it, and every row that is still needed is in its table's
//! current snapshot. Other engines may therefore expire, compact and clean these tables like any other.

mod fold;
mod internal_table;
pub mod positions;

pub use self::fold::{bound, expand};
use self::internal_table::load;
use crate::error::Result;
use crate::table::Table;

/// The state tables that `main` has.
pub async fn tables_of(main: &Table) -> Result<Vec<Table>> {
    Ok([load(main, &fold::name_of(main)).await?, load(main, &positions::name_of(main)).await?]
        .into_iter()
        .flatten()
        .collect())
}

/// Removes the rows that no longer count. Returns the tables, whose snapshots are still to be expired.
pub async fn maintain(main: &Table) -> Result<Vec<Table>> {
    let mut tables = tables_of(main).await?;
    for table in &mut tables {
        if table.name == fold::name_of(main) {
            fold::remove_unnamed(main, table).await?;
        } else {
            positions::merge(table).await?;
        }
    }
    Ok(tables)
}
