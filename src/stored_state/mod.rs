//! The state that grows with partitions or keys, and so does not fit in a snapshot's summary.
//!
//! It lives in internal Iceberg tables, which are created when first needed. The state table (`_state`) holds what the
//! fold remembers between cuts, the keys table (`_keys`) each key's last trimmed event, the rebuild table
//! (`_rebuild`) the work of shards, and `_erased` the erased keys. The table `points` has the states of groups that
//! readers can pin, and the table of routes the tables that are made on demand. This module reads and commits to them,
//! through the catalog and the storage. It never commits to a main table.
//!
//! Each row is committed before the commit that relies on it, and every row that is still needed is in its table's
//! current snapshot. Other engines may therefore expire, compact and clean these tables like any other.

pub mod erased;
mod fold;
mod internal_table;
pub mod points;
pub mod positions;
pub mod rebuild;
pub mod routes;

pub use self::fold::{bound, expand};
use self::internal_table::load;
use crate::error::Result;
use crate::table::Table;

/// The state tables that `main` has.
pub async fn tables_of(main: &Table) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for name in [fold::name_of(main), positions::name_of(main), rebuild::name_of(main)] {
        tables.extend(load(main, &name).await?);
    }
    if main.property::<i64>(crate::table::profile::ERASURES).is_some() {
        tables.extend(load(main, &erased::name_of(main)).await?);
    }
    Ok(tables)
}

/// Removes the rows that no longer count. Returns the tables, whose snapshots are still to be expired.
pub async fn maintain(main: &Table) -> Result<Vec<Table>> {
    let mut tables = tables_of(main).await?;
    for table in &mut tables {
        if table.name == fold::name_of(main) {
            fold::remove_unnamed(main, table).await?;
        } else if table.name == positions::name_of(main) {
            positions::merge(table).await?;
        }
    }
    Ok(tables)
}
