//! Writes a translated table's rows into files that Hudi can read.
//!
//! Delta's files may lack their partition columns, have other names for the rest, or have deleted rows. Hudi needs
//! copies under its own names anyway, so each copy is made from the rows.

use std::sync::Arc;

use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, Struct};
use xxhash_rust::xxh3::xxh3_128;

use super::hudi::Timeline;
use super::target::Target;
use crate::error::{Error, Result};
use crate::table::delete_files::frame_vector;
use crate::table::rewrite::copy_alone;
use crate::table::{Entry, LiveFile, LiveRows, PartitionKey, Table};

/// It differs whenever the rows or their columns do, and names no stored file.
fn identity(file: &LiveFile, target: &Target) -> Result<String> {
    let deleted = xxh3_128(&frame_vector(&file.deleted)?);
    Ok(format!("{}#{}-{deleted:032x}", file.entry.path(), target.schema.schema_id()))
}

fn entry(path: String, rows: u64, bytes: u64) -> Result<Arc<Entry>> {
    let mut file = DataFileBuilder::default();
    file.content(DataContentType::Data).file_format(DataFileFormat::Parquet).file_path(path);
    let file = file.record_count(rows).file_size_in_bytes(bytes).build().map_err(Error::stop)?;
    let partition_key = PartitionKey::new(0, &Struct::empty());
    Ok(Arc::new(Entry { file, partition_key, sequence: 0, file_sequence: 0, snapshot_id: 0, first_row_id: None }))
}

/// Puts converted files in the place of the target's own, and writes those that Hudi does not show yet.
pub async fn convert(table: &Table, timeline: &Timeline, target: &mut Target) -> Result<()> {
    let mut entries = Vec::new();
    for file in LiveRows::load(table, &target.contents).await?.files.values().filter(|file| file.live_rows() > 0) {
        let (path, mut bytes) = (identity(file, target)?, 0);
        if !timeline.shows(&path) {
            let written = copy_alone(table, file, &target.schema).await?.file;
            bytes = written.file_size_in_bytes();
            target.converted.insert(path.clone(), written.file_path().to_owned());
        }
        entries.push(entry(path, file.live_rows(), bytes)?);
    }
    target.contents.manifests.truncate(1);
    if let Some((_, own)) = target.contents.manifests.first_mut() {
        *own = entries.into();
    }
    Ok(())
}
