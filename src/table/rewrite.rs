//! Copies the live rows of data files, with their lineage on version 3.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::Int64Type;
use iceberg::metadata_columns::{last_updated_sequence_number_field, row_id_field};
use iceberg::spec::{SchemaRef, Struct};

use super::Table;
use super::edit::NewFile;
use super::live::LiveFile;
use super::read::FileReader;
use super::write::{FileWriter, TableWriter};
use crate::change::schema::{column_of, columns_of};
use crate::change::{Column, ColumnType, concat};
use crate::error::Result;

/// Reads a file's live rows. On version 3 each batch ends with the two lineage columns, inheritance resolved.
pub struct RowCopier {
    reader: FileReader,
    /// The positions to come, the file's first row id and its sequence number.
    lineage: Option<(roaring::bitmap::IntoIter, Option<i64>, i64)>,
}

impl RowCopier {
    pub async fn open(table: &Table, file: &LiveFile, columns: &[Column]) -> Result<Self> {
        let mut columns = columns.to_vec();
        if table.is_version_3() {
            columns.extend([column_of(row_id_field())?, column_of(last_updated_sequence_number_field())?]);
        }
        let lineage = table
            .is_version_3()
            .then(|| (file.live_positions().into_iter(), file.entry.first_row_id, file.entry.sequence));
        Ok(Self { reader: file.open(table, &columns).await?, lineage })
    }

    pub async fn next(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        let Some(mut arrays) = self.reader.next().await? else { return Ok(None) };
        if let (Some((positions, first_row_id, sequence)), [.., ids, updated]) =
            (&mut self.lineage, arrays.as_mut_slice())
        {
            let stored = ids.as_primitive::<Int64Type>().iter().zip(positions);
            *ids = Arc::new(
                stored
                    .map(|(id, position)| id.or(first_row_id.map(|first| first + i64::from(position))))
                    .collect::<Int64Array>(),
            );
            *updated = Arc::new(
                updated
                    .as_primitive::<Int64Type>()
                    .iter()
                    .map(|own| own.or(first_row_id.and(Some(*sequence))))
                    .collect::<Int64Array>(),
            );
        }
        Ok(Some(arrays))
    }
}

/// Joins batches of the same columns.
pub fn join(batches: &[Vec<ArrayRef>]) -> Result<Vec<ArrayRef>> {
    let width = batches.first().map_or(0, Vec::len);
    concat(std::iter::repeat_n(&ColumnType::Unknown, width), batches)
}

/// Copies the live rows of `files` into `writer`, through `convert`.
pub async fn copy_into(
    writer: &mut TableWriter,
    table: &Table,
    files: &[&LiveFile],
    convert: &(dyn Fn(Vec<ArrayRef>) -> Result<Vec<ArrayRef>> + Sync),
) -> Result<()> {
    let metadata = table.metadata();
    let regroups = !metadata.default_sort_order().is_unsorted()
        || files.iter().any(|file| file.entry.partition_key.spec_id != metadata.default_partition_spec_id());
    let (columns, mut run, mut run_bytes) = (table.columns()?, Vec::new(), 0);
    for file in files.iter().filter(|file| file.live_rows() > 0) {
        let mut copier = RowCopier::open(table, file, &columns).await?;
        while let Some(arrays) = copier.next().await? {
            run_bytes += arrays.iter().map(|array| array.get_buffer_memory_size()).sum::<usize>();
            run.push(convert(arrays)?);
            // Rows are gathered first, since sorting and repartitioning work only within one call of `write`.
            if !regroups || run_bytes >= table.settings().row_group_bytes {
                writer.write(&join(&std::mem::take(&mut run))?, &[]).await?;
                run_bytes = 0;
            }
        }
    }
    if run.is_empty() { Ok(()) } else { writer.write(&join(&run)?, &[]).await }
}

/// One file with the live rows of `file`, and all the columns of `schema`.
pub async fn copy_alone(table: &Table, file: &LiveFile, schema: &SchemaRef) -> Result<NewFile> {
    let mut reader = file.open(table, &columns_of(schema)?).await?;
    let mut writer = FileWriter::for_copy(table, schema.clone()).await?;
    while let Some(arrays) = reader.next().await? {
        writer.write(&arrays).await?;
    }
    writer.close(table, 0, &Struct::empty(), |_| ()).await
}

/// New files with the live rows of `files`, which are merged where they share a partition.
pub async fn copy(table: &Table, files: &[&LiveFile]) -> Result<Vec<NewFile>> {
    let mut writer = TableWriter::new(table, table.schema().clone(), table.is_version_3())?;
    let mut by_partition = files.to_vec();
    let mut ranks = std::collections::HashMap::new();
    for (rank, file) in files.iter().enumerate() {
        ranks.entry(&file.entry.partition_key).or_insert(rank);
    }
    by_partition.sort_by_key(|file| ranks[&file.entry.partition_key]);
    copy_into(&mut writer, table, &by_partition, &Ok).await?;
    writer.into_files().await
}
