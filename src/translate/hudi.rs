//! A Hudi table's version as columns and files. Pure.

use super::version::{SourceFile, SourceVersion, cannot_carry};
use crate::change::Column;
use crate::error::Result;
use crate::formats::hudi::{HudiTable, HudiVersion, Slice};

pub fn version_of(HudiVersion { table, instant, columns, slices }: HudiVersion) -> Result<SourceVersion> {
    if let Some(log) = slices.iter().flat_map(|slice| &slice.logs).next() {
        return Err(cannot_carry(format!(
            "merge-on-read log files, such as {}; compact the table, or read it with `frazil sql`",
            log.path
        )));
    }
    // One name mapping serves all of an Iceberg table's files.
    let stored_names = table
        .history
        .all_names()
        .map_err(|name| cannot_carry(format!("the name {name:?}, which two columns have had")))?;
    let named = |name: &&str| columns.iter().find(|own| own.name == *name && HudiTable::reads_from_paths(&own.kind));
    let partitions: Option<Vec<&Column>> = table.properties.partition_columns().iter().map(named).collect();
    // Where the files have those columns, an unpartitioned table has the same rows.
    let partitions = partitions.unwrap_or_default();
    if partitions.is_empty() && !table.properties.dropped_columns().is_empty() {
        return Err(cannot_carry("its partition columns, which are only in the names of its directories"));
    }
    let file = |slice: &Slice| {
        let base = slice.base.as_ref()?;
        let partition: Option<_> = partitions.iter().map(|column| table.partition_value(slice, column)).collect();
        Some(match partition {
            Some(partition) => {
                Ok(SourceFile { uri: table.uri(&base.path), bytes: base.bytes, partition, deleted: Default::default() })
            }
            None => {
                Err(cannot_carry(format!("the partition {}, whose values its path does not tell", slice.partition)))
            }
        })
    };
    let files = slices.iter().filter_map(file).collect::<Result<_>>()?;
    let partition_columns = partitions.iter().map(|column| column.name.clone()).collect();
    Ok(SourceVersion { name: instant, columns, stored_names, has_ids_in_files: false, partition_columns, files })
}
