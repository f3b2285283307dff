//! The state that grows with partitions or keys, and so does not fit in a snapshot's summary.
//!
//! It lives in two Iceberg tables beside the changelog, which are made when first needed. Each is written before the
//! commit that relies on it, and all that counts is in its current snapshot. Other engines may therefore expire,
//! compact and clean them like any table.

mod fold;
pub mod positions;

use iceberg::spec::{FormatVersion, UnboundPartitionSpec};

pub use self::fold::{bound, expand};
use crate::change::Column;
use crate::config::TableName;
use crate::error::Result;
use crate::table::catalog::NewTable;
use crate::table::schema::SchemaBuilder;
use crate::table::{Table, profile};

async fn load(main: &Table, name: &TableName) -> Result<Option<Table>> {
    Table::load(main.catalog(), name, &main.settings().for_internal_table()).await
}

/// `bounded` is the one column by whose bounds files are picked.
async fn load_or_create(main: &Table, name: &TableName, columns: &[Column], bounded: &str) -> Result<Table> {
    if let Some(table) = load(main, name).await? {
        return Ok(table);
    }
    let mut properties = profile::defaults();
    properties.extend([
        // A sorted run of keys is one file.
        ("write.target-file-size-bytes".to_owned(), (1_u64 << 40).to_string()),
        ("write.metadata.previous-versions-max".to_owned(), "10".to_owned()),
        ("write.metadata.metrics.default".to_owned(), "none".to_owned()),
        (format!("write.metadata.metrics.column.{bounded}"), "full".to_owned()),
    ]);
    let schema = SchemaBuilder::new(None, 0).build(columns, &[], &[])?;
    let table = NewTable { schema, spec: UnboundPartitionSpec::default(), version: FormatVersion::V2, properties };
    Table::create(main.catalog(), name, &main.settings().for_internal_table(), table).await
}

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
