//! Column chunks that a second Parquet file takes as they are, so that their values are encoded once.

use arrow::array::ArrayRef;
use bytes::Bytes;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::properties::{WriterProperties, WriterPropertiesPtr};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use crate::error::Result;

/// A file of one row group, as it was just written.
pub struct EncodedFile {
    pub(super) bytes: Bytes,
    footer: Box<ParquetMetaData>,
    properties: WriterPropertiesPtr,
}

/// All the rows of an encoded file, in its order, as the columns of another table.
pub struct SharedRows<'a> {
    pub file: &'a EncodedFile,
    pub batches: &'a [Vec<ArrayRef>],
    /// For each of those columns, the id of the file's field that has exactly its values.
    pub field_ids: Vec<Option<i32>>,
}

/// Whether a value has the same bytes in a page of either column. A required column's pages have no levels.
fn stores_alike(own: &ColumnDescriptor, other: &ColumnDescriptor) -> bool {
    let layout = |column: &ColumnDescriptor| {
        let levels = (column.max_def_level(), column.max_rep_level());
        (column.physical_type(), column.type_length(), column.logical_type_ref().cloned(), levels)
    };
    layout(own) == layout(other)
}

impl EncodedFile {
    /// None for a file of several row groups.
    pub(super) fn new(bytes: Bytes, footer: ParquetMetaData, properties: WriterPropertiesPtr) -> Option<Self> {
        (footer.num_row_groups() == 1).then(|| Self { bytes, footer: footer.into(), properties })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// A field's chunk as one of `target`. None unless a writer with `properties` would have encoded it in that way.
    pub(super) fn chunk_as(
        &self,
        field_id: i32,
        target: &ColumnDescPtr,
        properties: &WriterProperties,
    ) -> Result<Option<ColumnCloseResult>> {
        let group = self.footer.row_group(0);
        let is_field = |chunk: &ColumnChunkMetaData| chunk.column_descr().self_type().get_basic_info().id() == field_id;
        let Some(leaf) = group.columns().iter().position(is_field) else { return Ok(None) };
        let chunk = group.column(leaf);
        let encoding = |properties: &WriterProperties, path| {
            let has_bloom_filter = properties.bloom_filter_properties(path).is_some();
            let pages = (properties.encoding(path), properties.compression(path), properties.data_page_size_limit());
            (pages, properties.statistics_enabled(path), has_bloom_filter)
        };
        if !stores_alike(chunk.column_descr(), target)
            || encoding(&self.properties, chunk.column_path()) != encoding(properties, target.path())
            || chunk.bloom_filter_offset().is_some()
        {
            return Ok(None);
        }
        let mut metadata = ColumnChunkMetaData::builder(target.clone())
            .set_compression(chunk.compression())
            .set_encodings_mask(*chunk.encodings_mask())
            .set_total_compressed_size(chunk.compressed_size())
            .set_total_uncompressed_size(chunk.uncompressed_size())
            .set_num_values(chunk.num_values())
            .set_data_page_offset(chunk.data_page_offset())
            .set_dictionary_page_offset(chunk.dictionary_page_offset())
            .set_unencoded_byte_array_data_bytes(chunk.unencoded_byte_array_data_bytes())
            .set_definition_level_histogram(chunk.definition_level_histogram().cloned());
        if let Some(statistics) = chunk.statistics() {
            metadata = metadata.set_statistics(statistics.clone());
        }
        if let Some(pages) = chunk.page_encoding_stats() {
            metadata = metadata.set_page_encoding_stats(pages.clone());
        }
        Ok(Some(ColumnCloseResult {
            bytes_written: chunk.compressed_size().unsigned_abs(),
            rows_written: group.num_rows().unsigned_abs(),
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: self.footer.offset_index().map(|groups| groups[0][leaf].clone()),
        }))
    }
}
