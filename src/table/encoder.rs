//! Encodes rows as the bytes of one Parquet file.
//!
//! Each open column holds a compressor and a dictionary, some 200 KiB together. So a wide table's row group is gathered
//! first, and then encoded a few columns at a time. So is that of a file which copies column chunks from another.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{Field, Schema};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;

use super::chunks::SharedRows;
use crate::error::{Error, Result};

/// A file with more leaf columns than this is wide. It is also how many are open at once, in writing and in reading.
pub const MAX_OPEN_COLUMNS: usize = 64;
/// Rows take about this many times their encoded size while they are gathered.
pub const GATHERED_PER_ENCODED: usize = 2;

pub enum Encoder {
    Narrow(Box<ArrowWriter<Vec<u8>>>),
    Wide(Box<WideEncoder>),
}

pub struct WideEncoder {
    file: SerializedFileWriter<Vec<u8>>,
    fields: Vec<Field>,
    gathered: Vec<Vec<ArrayRef>>,
    gathered_bytes: usize,
}

fn arrow_writer<W: std::io::Write + Send>(
    out: W,
    fields: &[Field],
    properties: WriterProperties,
) -> Result<ArrowWriter<W>> {
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(out, Arc::new(Schema::new(fields.to_vec())), options)?)
}

impl WideEncoder {
    fn flush(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.gathered);
        self.gathered_bytes = 0;
        if batches.is_empty() { Ok(()) } else { self.write_row_group(&batches, None) }
    }

    fn write_row_group(&mut self, batches: &[Vec<ArrayRef>], shared: Option<&SharedRows<'_>>) -> Result<()> {
        let properties = self.file.properties().clone();
        let mut row_group = self.file.next_row_group()?;
        for (at, field) in self.fields.iter().enumerate() {
            // The crate makes writers for all the columns of a schema at once, so it is given a schema of one field.
            let schema = Arc::new(Schema::new(vec![field.clone()]));
            let converter = parquet::arrow::ArrowSchemaConverter::new().with_coerce_types(properties.coerce_types());
            let leaves = converter.convert(&schema)?;
            if let Some(shared) = shared.filter(|_| !field.data_type().is_nested())
                && let Some(id) = shared.field_ids[at]
                && let Some(chunk) = shared.file.chunk_as(id, &leaves.column(0), &properties)?
            {
                row_group.append_column(&shared.file.bytes, chunk)?;
                continue;
            }
            let sink = SerializedFileWriter::new(std::io::sink(), leaves.root_schema_ptr(), properties.clone())?;
            let mut writers = ArrowRowGroupWriterFactory::new(&sink, schema).create_column_writers(0)?;
            for batch in batches {
                for (writer, leaf) in writers.iter_mut().zip(compute_leaves(field, &batch[at])?) {
                    writer.write(&leaf)?;
                }
            }
            for writer in writers {
                writer.close()?.append_to_row_group(&mut row_group)?;
            }
        }
        row_group.close()?;
        Ok(())
    }
}

impl Encoder {
    pub fn new(fields: Vec<Field>, properties: WriterProperties, copies_chunks: bool) -> Result<Self> {
        let is_leaf = |field: &&Field| !field.data_type().is_nested();
        let leaves = Schema::new(fields.clone()).flattened_fields().into_iter().filter(is_leaf).count();
        let writer = arrow_writer(Vec::new(), &fields, properties)?;
        if leaves <= MAX_OPEN_COLUMNS && !copies_chunks {
            return Ok(Self::Narrow(Box::new(writer)));
        }
        let (file, _) = writer.into_serialized_writer()?;
        Ok(Self::Wide(Box::new(WideEncoder { file, fields, gathered: Vec::new(), gathered_bytes: 0 })))
    }

    pub fn write(&mut self, arrays: &[ArrayRef]) -> Result<()> {
        match self {
            Self::Narrow(writer) => {
                writer.write(&RecordBatch::try_from_iter(arrays.iter().map(|array| ("", array.clone())))?)?
            }
            Self::Wide(wide) => {
                // An array's own header counts, since there can be thousands of short ones.
                let size = |array: &ArrayRef| 200 + array.to_data().get_slice_memory_size().unwrap_or(0);
                wide.gathered_bytes += arrays.iter().map(size).sum::<usize>();
                wide.gathered.push(arrays.to_vec());
            }
        }
        Ok(())
    }

    /// Adds the rows as a row group of their own.
    pub fn write_shared(&mut self, rows: &SharedRows<'_>) -> Result<()> {
        let Self::Wide(wide) = self else { return Err(Error::stop("the file was not opened for copied chunks")) };
        wide.flush()?;
        wide.write_row_group(rows.batches, Some(rows))
    }

    /// The encoded size of the open row group, about.
    pub fn open_bytes(&self) -> usize {
        match self {
            Self::Narrow(writer) => writer.in_progress_size(),
            Self::Wide(wide) => wide.gathered_bytes / GATHERED_PER_ENCODED,
        }
    }

    pub fn end_row_group(&mut self) -> Result<()> {
        match self {
            Self::Narrow(writer) => Ok(writer.flush()?),
            Self::Wide(wide) => wide.flush(),
        }
    }

    pub fn bytes_written(&self) -> usize {
        match self {
            Self::Narrow(writer) => writer.bytes_written(),
            Self::Wide(wide) => wide.file.bytes_written(),
        }
    }

    /// The bytes that are encoded and not taken yet.
    pub fn output(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Narrow(writer) => writer.inner_mut(),
            Self::Wide(wide) => wide.file.inner_mut(),
        }
    }

    pub fn finish(&mut self) -> Result<ParquetMetaData> {
        self.end_row_group()?;
        Ok(match self {
            Self::Narrow(writer) => writer.finish()?,
            Self::Wide(wide) => wide.file.finish()?,
        })
    }
}
