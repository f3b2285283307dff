//! Finds or creates a table's internal tables.

use iceberg::spec::{FormatVersion, UnboundPartitionSpec};

use crate::catalog::NewTable;
use crate::change::Column;
use crate::change::schema::SchemaBuilder;
use crate::config::TableName;
use crate::error::Result;
use crate::table::{Table, profile};

pub async fn load(main: &Table, name: &TableName) -> Result<Option<Table>> {
    Table::load(main.catalog(), name, &main.settings().for_internal_table()).await
}

/// `bounded` is the only column that gets bounds in the manifests, which readers use to skip files.
pub async fn load_or_create(main: &Table, name: &TableName, columns: &[Column], bounded: &str) -> Result<Table> {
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
