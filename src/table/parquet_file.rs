//! Reads a Parquet file's footer, and then its columns by their places.

use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::datatypes::Fields;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelection};
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use roaring::RoaringBitmap;

use super::encoder::MAX_OPEN_COLUMNS;
use super::field_mapping::with_int96_as_micros;
use super::stored_file::StoredFile;
use crate::error::{Error, Result};

const BATCH_BYTES: usize = 1 << 20;
/// An open column holds a decompressor of about this size.
const READER_BYTES_PER_COLUMN: usize = 128 << 10;

pub struct ParquetFile {
    source: StoredFile,
    pub metadata: ArrowReaderMetadata,
}

/// About how much memory a row group's columns take as Arrow.
fn decoded_bytes(group: &RowGroupMetaData, mask: &ProjectionMask) -> usize {
    let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
    let size = |chunk: &ColumnChunkMetaData| {
        8 * chunk.num_values() + chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size() / 2)
    };
    chunks.map(|(_, chunk)| size(chunk).unsigned_abs() as usize).sum()
}

/// Reads each row group whole, a few columns at a time. For a wide file that takes less memory than all its open
/// columns.
fn read_by_columns(
    source: StoredFile,
    metadata: ArrowReaderMetadata,
    roots: Vec<usize>,
    mut selection: Option<RowSelection>,
    batch_rows: usize,
) -> impl Stream<Item = Result<RecordBatch, ParquetError>> {
    let sizes: Vec<usize> = metadata.metadata().row_groups().iter().map(|group| group.num_rows() as usize).collect();
    let read = move |(group, rows): (usize, usize)| {
        let (source, metadata, roots) = (source.clone(), metadata.clone(), roots.clone());
        let selection = selection.as_mut().map(|rest| rest.split_off(rows));
        async move {
            let mut columns = Vec::new();
            for roots in
                roots.chunks(MAX_OPEN_COLUMNS).filter(|_| selection.as_ref().is_none_or(RowSelection::selects_any))
            {
                let mask = ProjectionMask::roots(metadata.parquet_schema(), roots.iter().copied());
                let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(source.clone(), metadata.clone());
                let builder = builder.with_row_groups(vec![group]).with_projection(mask).with_batch_size(rows.max(1));
                let mut stream =
                    selection.iter().cloned().fold(builder, |builder, own| builder.with_row_selection(own)).build()?;
                let schema = stream.schema().clone();
                let mut parts = Vec::new();
                while let Some(part) = stream.try_next().await? {
                    parts.push(part);
                }
                columns.extend(
                    arrow::compute::concat_batches(&schema, &parts)?.columns().iter().map(|array| ("", array.clone())),
                );
            }
            let count = columns.first().map_or(0, |(_, array)| array.len());
            // Copies, since a slice would keep the whole row group in memory, and count as all of it.
            let batch = move |first: usize| {
                let rows = UInt32Array::from_iter_values(first as u32..count.min(first + batch_rows) as u32);
                let arrays = columns.iter().map(|(name, array)| Ok((*name, arrow::compute::take(array, &rows, None)?)));
                Ok(RecordBatch::try_from_iter(arrays.collect::<Result<Vec<_>, ParquetError>>()?)?)
            };
            Ok::<_, ParquetError>(futures::stream::iter((0..count).step_by(batch_rows).map(batch)))
        }
    };
    futures::stream::iter(sizes.into_iter().enumerate()).then(read).try_flatten()
}

async fn load_metadata(source: &mut StoredFile) -> Result<ArrowReaderMetadata, ParquetError> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let metadata = ArrowReaderMetadata::load_async(source, options.clone()).await?;
    let mut is_int96 =
        metadata.parquet_schema().columns().iter().map(|leaf| leaf.physical_type() == parquet::basic::Type::INT96);
    if !is_int96.clone().any(|is_int96| is_int96) {
        return Ok(metadata);
    }
    let fields: Vec<_> =
        metadata.schema().fields().iter().map(|field| with_int96_as_micros(field, &mut is_int96)).collect();
    ArrowReaderMetadata::try_new(
        metadata.metadata().clone(),
        options.with_schema(arrow::datatypes::Schema::new(fields).into()),
    )
}

fn row_selection(positions: &RoaringBitmap, rows: usize) -> RowSelection {
    let mut positions = positions.iter();
    let runs = std::iter::from_fn(|| positions.next_range());
    let ranges = runs.map(|run| *run.start() as usize..rows.min(*run.end() as usize + 1));
    RowSelection::from_consecutive_ranges(ranges.take_while(|range| range.start < rows), rows)
}

impl ParquetFile {
    pub async fn open(mut source: StoredFile) -> Result<Self> {
        let metadata = load_metadata(&mut source).await.map_err(|error| Error::from(error).at(&source.path))?;
        Ok(Self { source, metadata })
    }

    pub fn fields(&self) -> &Fields {
        self.metadata.schema().fields()
    }

    /// The positions of each one's rows.
    pub fn row_groups(&self) -> Vec<Range<u32>> {
        let sizes = self.metadata.metadata().row_groups().iter().map(|group| group.num_rows() as u32);
        sizes.scan(0_u32, |next, rows| Some(std::mem::replace(next, next.saturating_add(rows))..*next)).collect()
    }

    pub fn rows(&self) -> u32 {
        self.row_groups().last().map_or(0, |group| group.end)
    }

    /// About how much memory a row takes.
    pub fn row_bytes(&self, mask: &ProjectionMask) -> usize {
        let groups = self.metadata.metadata().row_groups().iter();
        groups.map(|group| decoded_bytes(group, mask)).sum::<usize>() / self.rows().max(1) as usize + 1
    }

    /// `roots` are places among `fields`, in rising order.
    pub fn read(
        self,
        roots: Vec<usize>,
        positions: Option<&RoaringBitmap>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), roots.clone());
        let batch_rows = (BATCH_BYTES / self.row_bytes(&mask)).clamp(1, 16_384);
        let selection = positions.map(|own| row_selection(own, self.rows() as usize));
        let Self { source, metadata } = self;
        let leaves = (0..metadata.parquet_schema().num_columns()).filter(|leaf| mask.leaf_included(*leaf)).count();
        let fits = |group: &RowGroupMetaData| decoded_bytes(group, &mask) <= leaves * READER_BYTES_PER_COLUMN;
        if leaves > MAX_OPEN_COLUMNS && metadata.metadata().row_groups().iter().all(fits) {
            return Ok(read_by_columns(source, metadata, roots, selection, batch_rows).err_into().boxed());
        }
        let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(source, metadata);
        let builder = builder.with_projection(mask).with_batch_size(batch_rows);
        let builder = selection.into_iter().fold(builder, |builder, selection| builder.with_row_selection(selection));
        Ok(builder.build()?.err_into().boxed())
    }
}
