//! Reads columns of a Parquet or ORC file by their field ids, at the types that they have now.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Fields;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use iceberg::spec::DataFileFormat;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use roaring::RoaringBitmap;

use super::Table;
use super::field_mapping::FieldMapping;
use super::manifests::Entry;
use super::orc_file::OrcFile;
use super::parquet_file::ParquetFile;
use super::stored_file::{SMALL_FILE_BYTES, StoredFile};
use crate::change::{Column, repeat};
use crate::error::{Error, Result};
use crate::storage::CONCURRENT_FILES;

/// For a file of a few row groups.
const FOOTER_BYTES_PER_COLUMN: usize = 4 << 10;

#[derive(Clone, Copy)]
pub enum Selection<'a> {
    All,
    Only(&'a RoaringBitmap),
    Except(&'a RoaringBitmap),
}

enum ColumnSource {
    /// The index among the columns that are read from the file.
    File(usize),
    /// A column that the file lacks: one value, or null, for every row.
    Constant(ArrayRef),
}

pub struct FileReader {
    path: String,
    /// Never contended: it only makes the reader `Sync`.
    batches: tokio::sync::Mutex<BoxStream<'static, Result<RecordBatch>>>,
    columns: Vec<(Column, ColumnSource)>,
    mapping: FieldMapping,
    /// About how much memory a row takes with all the file's columns.
    pub row_bytes: usize,
}

/// Splits files into runs that are opened together. An open file holds its footer, or all of it if it is small.
pub fn runs_to_open<'a, T>(table: &Table, files: &'a [T]) -> std::slice::Chunks<'a, T> {
    let footer_bytes = table.schema().highest_field_id().unsigned_abs() as usize * FOOTER_BYTES_PER_COLUMN;
    files.chunks(
        (table.settings().row_group_bytes / (footer_bytes + SMALL_FILE_BYTES as usize)).clamp(1, CONCURRENT_FILES),
    )
}

pub enum Format {
    Parquet(ParquetFile),
    Orc(Box<OrcFile>),
}

impl Format {
    pub fn fields(&self) -> &Fields {
        match self {
            Self::Parquet(file) => file.fields(),
            Self::Orc(file) => &file.fields,
        }
    }
}

/// A file whose metadata has been read.
pub struct Footer {
    pub path: String,
    pub format: Format,
    pub mapping: FieldMapping,
}

impl Footer {
    /// `by_page` is for reading few of its rows.
    pub async fn load(table: &Table, entry: &Entry, by_page: bool) -> Result<Self> {
        let (path, format) = (entry.path().to_owned(), entry.file.file_format());
        if !matches!(format, DataFileFormat::Parquet | DataFileFormat::Orc) || entry.rows() > u32::MAX.into() {
            return Err(Error::stop(format!(
                "{path}: Frazil reads only Parquet and ORC files of up to 2^32 rows; rewrite the table's files with an engine"
            )));
        }
        let source = StoredFile { by_page, ..StoredFile::new(table.store(), &path, entry.bytes()) };
        let format = match (format, source.fetched_if_small().await?) {
            (DataFileFormat::Orc, source) => {
                Format::Orc(Box::new(OrcFile::open(source).await.map_err(|error| error.at(&path))?))
            }
            (_, source) => Format::Parquet(ParquetFile::open(source).await?),
        };
        let mapping = FieldMapping::new(table, format.fields());
        // Early Hive went by the columns' order, which an Iceberg table does not record.
        if format.fields().first().is_some_and(|first| first.name() == "_col0" && mapping.lacks_name("_col0")) {
            return Err(Error::stop(format!(
                "{path}: its columns are called _col0, _col1 and so on; add those names to the table's name mapping"
            )));
        }
        Ok(Self { path, format, mapping })
    }

    /// `constant` gives the one value of a column that the file lacks.
    pub fn read(
        self,
        columns: &[Column],
        selection: Selection<'_>,
        constant: impl Fn(&FieldMapping, &Column) -> Result<ArrayRef>,
    ) -> Result<FileReader> {
        let Self { path, format, mapping } = self;
        let places: Vec<Option<usize>> =
            columns.iter().map(|column| mapping.place_of(format.fields(), column)).collect();
        let mut roots: Vec<usize> = places.iter().flatten().copied().collect();
        roots.sort_unstable();
        roots.dedup();
        let column_source = |(column, place): (&Column, Option<usize>)| match place
            .and_then(|place| roots.binary_search(&place).ok())
        {
            Some(at) => Ok((column.clone(), ColumnSource::File(at))),
            None => Ok((column.clone(), ColumnSource::Constant(constant(&mapping, column)?))),
        };
        let columns = columns.iter().zip(places).map(column_source).collect::<Result<_>>()?;
        let (rows, row_bytes) = match &format {
            Format::Parquet(file) => (file.rows(), file.row_bytes(&ProjectionMask::all())),
            Format::Orc(file) => (file.rows(), file.row_bytes()),
        };
        let positions = match selection {
            Selection::Only(positions) => Some(positions),
            Selection::Except(positions) if !positions.is_empty() => Some(&complement(positions, rows)),
            _ => None,
        };
        let batches = match format {
            Format::Parquet(file) => file.read(roots, positions)?,
            Format::Orc(file) => file.read(&roots, positions.cloned())?,
        };
        Ok(FileReader { batches: batches.into(), path, columns, mapping, row_bytes })
    }
}

impl FileReader {
    pub async fn open(table: &Table, entry: &Entry, columns: &[Column], selection: Selection<'_>) -> Result<Self> {
        let footer = Footer::load(table, entry, matches!(selection, Selection::Only(_))).await?;
        footer.read(columns, selection, |mapping, column| mapping.constant(table, entry, column))
    }

    /// Whether the file has none of the columns.
    pub fn reads_nothing(&self) -> bool {
        self.columns.iter().all(|(_, source)| matches!(source, ColumnSource::Constant(_)))
    }

    /// The next rows: one array for each column asked for.
    pub async fn next(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        let Some(batch) = self.batches.get_mut().try_next().await.map_err(|error| error.at(&self.path))? else {
            return Ok(None);
        };
        let array = |(column, source): &(Column, ColumnSource)| match source {
            ColumnSource::File(at) => self
                .mapping
                .read(batch.column(*at), &column.kind)
                .map_err(|error| error.at(format!("{}: column {:?}", self.path, column.name))),
            ColumnSource::Constant(value) => repeat(value, batch.num_rows()),
        };
        self.columns.iter().map(array).collect::<Result<_>>().map(Some)
    }

    /// All remaining rows at once.
    pub async fn collect(mut self) -> Result<Vec<ArrayRef>> {
        let mut batches = Vec::new();
        while let Some(arrays) = self.next().await? {
            batches.push(arrays);
        }
        crate::change::concat(self.columns.iter().map(|(column, _)| &column.kind), &batches)
    }
}

/// A data file's columns as its footer has them, with their field ids.
pub async fn stored_fields(table: &Table, entry: &Entry) -> Result<Fields> {
    let source = StoredFile::new(table.store(), entry.path(), entry.bytes());
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchStreamBuilder::new_with_options(source, options).await;
    Ok(builder.map_err(|error| Error::from(error).at(entry.path()))?.schema().fields().clone())
}

pub fn complement(positions: &RoaringBitmap, rows: u32) -> RoaringBitmap {
    let mut others = RoaringBitmap::new();
    others.insert_range(0..rows);
    others - positions
}
