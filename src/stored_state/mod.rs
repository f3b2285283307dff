//! The state that grows with partitions or keys, and so does not fit in a snapshot's summary.
//!
//! It lives in two Iceberg tables beside the changelog, which are made when first needed. Each is written before the
//! commit that relies on it, and all that counts is in its current snapshot. Other engines may therefore expire,
//! compact and clean them like any table.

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
