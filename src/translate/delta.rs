//! A Delta table's version as columns and files.

use std::collections::HashMap;
use std::sync::Arc;

use delta_kernel::scan::state::DvInfo;
use futures::{StreamExt, TryStreamExt};
use roaring::RoaringBitmap;

use super::version::{SourceFile, SourceVersion, cannot_carry};
use crate::change::{Column, ColumnType};
use crate::error::Result;
use crate::formats::delta::{DataFile, DeltaTable, Layout};

const CONCURRENT_VECTORS: usize = 16;

/// The vectors of the last version, by their data files, so that only new ones are read.
pub type Vectors = HashMap<String, (DvInfo, Arc<RoaringBitmap>)>;

async fn describe(table: &DeltaTable, layout: &Layout, file: &DataFile, known: &Vectors) -> Result<SourceFile> {
    let deleted = match known.get(&file.uri) {
        Some((vector, rows)) if *vector == file.vector => rows.clone(),
        _ => table.deleted_rows(file).await?.into(),
    };
    let partition = layout.partition_columns().map(|own| layout.constant(own, &file.partition_values));
    Ok(SourceFile { uri: file.uri.clone(), bytes: file.bytes, partition: partition.collect::<Result<_>>()?, deleted })
}

pub async fn version_of(table: &DeltaTable, vectors: &mut Vectors) -> Result<SourceVersion> {
    let layout = Layout::of(&table.snapshot)?;
    // Readers go by ids in a file that has any, and Delta gives none to elements, keys and values.
    let has_parts =
        |own: &&Column| own.kind.contains(&|kind| matches!(kind, ColumnType::List(_) | ColumnType::Map(..)));
    if let Some(column) = layout.columns.iter().find(has_parts).filter(|_| layout.is_mapped()) {
        return Err(cannot_carry(format!("column {:?}: it has an array or a map, under column mapping", column.name)));
    }
    let listed = table.files(None).await?;
    let reads: Vec<_> = listed.iter().map(|file| describe(table, &layout, file, vectors)).collect();
    let files: Vec<SourceFile> = futures::stream::iter(reads).buffered(CONCURRENT_VECTORS).try_collect().await?;
    let with_vectors = listed.into_iter().zip(&files).filter(|(own, _)| own.vector.has_vector());
    *vectors = with_vectors.map(|(own, file)| (own.uri, (own.vector, file.deleted.clone()))).collect();
    Ok(SourceVersion {
        name: table.snapshot.version().to_string(),
        has_ids_in_files: layout.is_mapped(),
        partition_columns: layout.partition_columns().map(|column| column.name.clone()).collect(),
        columns: layout.columns,
        stored_names: layout.stored_names,
        files,
    })
}
