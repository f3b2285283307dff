//! Reads a slice's rows: its base file as a stream, merged with its log files.

use arrow::array::{ArrayRef, new_null_array};
use roaring::RoaringBitmap;

use super::log_file::{Block, BlockKind, Header, blocks};
use super::log_rows::{Batch, LogRows};
use super::properties::unsupported;
use super::slices::Slice;
use super::table::{HudiTable, HudiVersion};
use crate::change::{Column, repeat};
use crate::error::{Error, Result};
use crate::table::{FieldMapping, FileReader, Footer, Format, ParquetFile, Selection, StoredFile};

pub struct SliceReader {
    /// For each column, the value that the slice's directory gives it. Hudi's readers prefer it to the stored one.
    from_path: Vec<Option<ArrayRef>>,
    base: Option<FileReader>,
    logs: Option<LogRows>,
    new_rows: Box<dyn Iterator<Item = Result<Vec<ArrayRef>>> + Send>,
}

fn mapping(table: &HudiTable, instant: &str) -> FieldMapping {
    FieldMapping::by_names(table.history.names_in(table.history.version_at(&table.timeline, instant)))
}

async fn footer(table: &HudiTable, source: StoredFile, instant: &str) -> Result<Footer> {
    let path = source.path.clone();
    Ok(Footer { path, format: Format::Parquet(ParquetFile::open(source).await?), mapping: mapping(table, instant) })
}

/// The value of a column that a file lacks.
fn constant(table: &HudiTable, slice: &Slice, column: &Column) -> Result<ArrayRef> {
    if !table.properties.dropped_columns().contains(&column.name.as_str()) {
        return Ok(new_null_array(&column.kind.arrow_type(), 1));
    }
    let value = table.partition_value(slice, column);
    value.ok_or_else(|| unsupported(format!("column {:?} from the directory {}", column.name, slice.partition)))
}

/// Each with its file, without those that were rolled back, are not committed or come later.
async fn valid_blocks(version: &HudiVersion, slice: &Slice) -> Result<Vec<(String, Block)>> {
    let (table, mut valid) = (&version.table, Vec::<(String, Block)>::new());
    for file in &slice.logs {
        let uri = table.uri(&file.path);
        for block in blocks(table.store.read(&uri).await?) {
            let counts = |own: &str| own <= version.instant.as_str() && table.timeline.is_committed(own);
            if block.kind == BlockKind::Rollback {
                valid.retain(|(_, own)| own.header(Header::Instant) != block.header(Header::TargetInstant));
            // A block that log compaction made repeats others, which are still there.
            } else if block.header(Header::Instant).is_none_or(counts)
                && block.header(Header::CompactedBlocks).is_none()
            {
                valid.push((uri.clone(), block));
            }
        }
    }
    Ok(valid)
}

async fn add_block(table: &HudiTable, slice: &Slice, uri: &str, block: Block, logs: &mut LogRows) -> Result<()> {
    let instant = block.header(Header::Instant).unwrap_or_default();
    let (mapping, is_partial) = (mapping(table, instant), block.header(Header::IsPartial) == Some("true"));
    let columns = logs.columns.clone();
    match block.kind {
        BlockKind::Deletes => logs.add_deletes(block.deletes()?)?,
        BlockKind::Avro => {
            for records in block.avro_records()? {
                let array = |column: &Column| match mapping.place_of(records.schema_ref().fields(), column) {
                    Some(at) => mapping.read(records.column(at), &column.kind).map(Some),
                    None if is_partial => Ok(None),
                    None => repeat(&constant(table, slice, column)?, records.num_rows()).map(Some),
                };
                logs.add_rows(columns.iter().map(array).collect::<Result<_>>()?, records.num_rows(), is_partial)?;
            }
        }
        BlockKind::Parquet => {
            let source = StoredFile::new(&table.store, uri, block.content.len() as u64);
            let footer = footer(table, StoredFile { whole: Some(block.content.clone()), ..source }, instant).await?;
            let has = |column: &Column| !is_partial || mapping.place_of(footer.format.fields(), column).is_some();
            let present: Vec<bool> = columns.iter().map(has).collect();
            let mut reader = footer.read(&columns, Selection::All, |_, column| constant(table, slice, column))?;
            while let Some(arrays) = reader.next().await? {
                let batch: Batch = arrays.iter().zip(&present).map(|(own, has)| has.then(|| own.clone())).collect();
                logs.add_rows(batch, arrays[0].len(), is_partial)?;
            }
        }
        BlockKind::Other(number) => return Err(unsupported(format!("log blocks of type {number}"))),
        BlockKind::Damaged | BlockKind::Rollback => return Err(Error::stop("a committed block is cut short")),
    }
    Ok(())
}

impl SliceReader {
    /// `skipped` gives the rows of a base file that are not needed. With log files all are, since a row can win over
    /// a later record.
    pub async fn open(
        version: &HudiVersion,
        slice: &Slice,
        columns: &[Column],
        skipped: impl Fn(&Footer) -> RoaringBitmap,
    ) -> Result<Self> {
        let (table, blocks, mut logs) = (&*version.table, valid_blocks(version, slice).await?, None);
        if !blocks.is_empty() {
            let logs = logs.insert(LogRows::new(&table.properties, &version.columns, columns)?);
            for (uri, block) in blocks {
                add_block(table, slice, &uri, block, logs).await.map_err(|error| error.at(&uri))?;
            }
        }
        let mut base = None;
        if let Some(file) = &slice.base {
            let source = StoredFile::new(&table.store, &table.uri(&file.path), file.bytes).fetched_if_small().await?;
            let footer = footer(table, source, &file.instant).await?;
            let (columns, skipped) = match &logs {
                Some(logs) => (logs.columns.as_slice(), RoaringBitmap::new()),
                None => (columns, skipped(&footer)),
            };
            base = Some(footer.read(columns, Selection::Except(&skipped), |_, own| constant(table, slice, own))?);
        }
        // An empty string lies in the directory of nulls too.
        let from_path = columns.iter().map(|own| table.partition_value(slice, own).filter(|value| value.is_valid(0)));
        Ok(Self { from_path: from_path.collect(), base, logs, new_rows: Box::new(std::iter::empty()) })
    }

    pub async fn next(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        let Some(arrays) = self.next_stored().await? else { return Ok(None) };
        let array = |(own, value): (ArrayRef, &Option<ArrayRef>)| match value {
            Some(value) => repeat(value, own.len()),
            None => Ok(own),
        };
        arrays.into_iter().zip(&self.from_path).map(array).collect::<Result<_>>().map(Some)
    }

    async fn next_stored(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        if let Some(base) = &mut self.base
            && let Some(arrays) = base.next().await?
        {
            return self.logs.iter_mut().try_fold(arrays, |arrays, logs| logs.merge_base(arrays)).map(Some);
        }
        self.base = None;
        if let Some(logs) = self.logs.take() {
            self.new_rows = Box::new(logs.into_new_rows());
        }
        self.new_rows.next().transpose()
    }
}
