//! The three kinds of delete file, written and read.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::Int64Type;
use iceberg::metadata_columns::{RESERVED_FIELD_ID_POS, delete_file_path_field, delete_file_pos_field};
use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, Schema, Struct};
use roaring::{RoaringBitmap, RoaringTreemap};
use serde_json::json;

use super::Table;
use super::edit::NewFile;
use super::manifests::Entry;
use super::read::{FileReader, Selection};
use super::write::FileWriter;
use crate::change::Column;
use crate::change::schema::column_of;
use crate::clock;
use crate::error::{Error, Result};

const PUFFIN_MAGIC: &[u8] = b"PFA1";
const VECTOR_MAGIC: [u8; 4] = [0xD1, 0xD3, 0x39, 0x64];

/// Positions to delete in one data file.
pub type Positions<'a> = (&'a Entry, &'a RoaringBitmap);

/// One file for data files of one partition, sorted by path and position as the specification demands.
pub async fn write_positions(table: &Table, mut deletes: Vec<Positions<'_>>) -> Result<Option<NewFile>> {
    deletes.sort_by_key(|(data, _)| data.path());
    let Some(&(first, _)) = deletes.first() else { return Ok(None) };
    let schema =
        Schema::builder().with_fields([delete_file_path_field().clone(), delete_file_pos_field().clone()]).build()?;
    let mut writer = FileWriter::for_deletes(table, Arc::new(schema), DataContentType::PositionDeletes).await?;
    for (data, positions) in &deletes {
        let positions: Vec<i64> = positions.iter().map(i64::from).collect();
        let paths = StringArray::from_iter_values(std::iter::repeat_n(data.path(), positions.len().min(4096)));
        for chunk in positions.chunks(4096) {
            writer.write(&[Arc::new(paths.slice(0, chunk.len())), Arc::new(Int64Array::from(chunk.to_vec()))]).await?;
        }
    }
    let target = (deletes.len() == 1).then(|| first.path().to_owned());
    writer
        .close(table, first.partition_key.spec_id, first.file.partition(), |file| _ = file.referenced_data_file(target))
        .await
        .map(Some)
}

pub async fn open_positions(table: &Table, entry: &Entry) -> Result<FileReader> {
    let columns = [column_of(delete_file_path_field())?, column_of(delete_file_pos_field())?];
    FileReader::open(table, entry, &columns, Selection::All).await
}

pub async fn read_positions(mut reader: FileReader, mut found: impl FnMut(&str, u32)) -> Result<()> {
    while let Some(arrays) = reader.next().await? {
        for (path, position) in arrays[0].as_string::<i32>().iter().zip(arrays[1].as_primitive::<Int64Type>()) {
            if let Some((path, position)) = path.zip(position.and_then(|position| position.try_into().ok())) {
                found(path, position);
            }
        }
    }
    Ok(())
}

/// An equality delete file for `partition`, or for the whole table under an unpartitioned spec.
pub async fn write_keys(
    table: &Table,
    key: &[Column],
    arrays: &[ArrayRef],
    spec_id: i32,
    partition: &Struct,
) -> Result<NewFile> {
    let ids: Vec<i32> = key.iter().filter_map(|column| column.id).collect();
    let schema =
        Schema::builder().with_fields(ids.iter().filter_map(|id| table.schema().field_by_id(*id).cloned())).build()?;
    let mut writer = FileWriter::for_deletes(table, Arc::new(schema), DataContentType::EqualityDeletes).await?;
    writer.write(arrays).await?;
    writer.close(table, spec_id, partition, |file| _ = file.equality_ids(Some(ids))).await
}

/// A vector as Puffin and Delta Lake both frame it: its length, a magic number, the bitmap and a checksum.
pub fn frame_vector(positions: &RoaringBitmap) -> Result<Vec<u8>> {
    let mut compact = positions.clone();
    compact.optimize();
    let mut body = VECTOR_MAGIC.to_vec();
    RoaringTreemap::from_bitmaps([(0, compact)]).serialize_into(&mut body).map_err(Error::stop)?;
    Ok([&(body.len() as u32).to_be_bytes(), &body[..], &crc32fast::hash(&body).to_be_bytes()].concat())
}

pub fn parse_vector(blob: &[u8]) -> Option<RoaringBitmap> {
    let (body, checksum) = blob.get(4..)?.split_last_chunk()?;
    let bitmap = body.strip_prefix(&VECTOR_MAGIC).filter(|_| crc32fast::hash(body) == u32::from_be_bytes(*checksum))?;
    let positions = RoaringTreemap::deserialize_from(bitmap).ok()?;
    Some(positions.bitmaps().find(|(high, _)| *high == 0).map(|(_, low)| low.clone()).unwrap_or_default())
}

/// One Puffin file, with a vector for each data file.
pub async fn write_vectors<'a>(table: &Table, deletes: &[Positions<'a>]) -> Result<Vec<NewFile>> {
    if deletes.is_empty() {
        return Ok(Vec::new());
    }
    let (path, started_ms) = (table.new_data_path("-deletes.puffin"), clock::now_ms());
    let frame = |own: &Positions<'a>| Ok((*own, frame_vector(own.1)?));
    let mut framed = deletes.iter().map(frame).collect::<Result<Vec<_>>>()?;
    // DuckDB 1.5 reads ahead by up to a vector's length, and applies that vector in place of any other that it got whole
    // this way. So each vector ends further than that behind the one before it.
    framed.sort_by_key(|(_, blob)| blob.len());
    let (mut bytes, mut spans, mut blobs) = (PUFFIN_MAGIC.to_vec(), Vec::new(), Vec::new());
    for ((data, positions), blob) in &framed {
        if spans.last().is_some_and(|(_, length)| *length == blob.len() as i64) {
            bytes.push(0);
        }
        let offset = bytes.len();
        let properties = json!({"referenced-data-file": data.path(), "cardinality": positions.len().to_string()});
        // The snapshot and its sequence number are inherited, which the specification writes as -1.
        blobs.push(json!({"type": "deletion-vector-v1", "fields": [RESERVED_FIELD_ID_POS], "snapshot-id": -1, "sequence-number": -1, "offset": offset, "length": blob.len(), "properties": properties}));
        spans.push((offset as i64, blob.len() as i64));
        bytes.extend(blob);
    }
    let footer = json!({"blobs": blobs, "properties": {"created-by": concat!("frazil ", env!("CARGO_PKG_VERSION"))}})
        .to_string();
    bytes.extend(
        [PUFFIN_MAGIC, footer.as_bytes(), &(footer.len() as u32).to_le_bytes(), &[0; 4], PUFFIN_MAGIC].concat(),
    );
    let size = bytes.len() as u64;
    table.store().write(&path, bytes.into()).await?;
    let describe = |((data, positions), (offset, length)): (&Positions<'_>, (i64, i64))| {
        let mut file = DataFileBuilder::default();
        file.content(DataContentType::PositionDeletes)
            .file_path(path.clone())
            .file_format(DataFileFormat::Puffin)
            .file_size_in_bytes(size)
            .record_count(positions.len());
        file.partition(data.file.partition().clone())
            .partition_spec_id(data.partition_key.spec_id)
            .referenced_data_file(Some(data.path().to_owned()));
        file.content_offset(Some(offset)).content_size_in_bytes(Some(length));
        Ok(NewFile {
            file: file.build().map_err(Error::stop)?,
            spec_id: data.partition_key.spec_id,
            started_ms,
            generation: table.generation(),
            sequence: None,
        })
    };
    framed.iter().map(|(own, _)| own).zip(spans).map(describe).collect()
}

pub async fn read_vector(table: &Table, entry: &Entry) -> Result<RoaringBitmap> {
    let start = entry.file.content_offset().unwrap_or(0).unsigned_abs();
    let span = start..start + entry.file.content_size_in_bytes().unwrap_or(0).unsigned_abs();
    let blob = table.store().read_ranges(entry.path(), &[span]).await?.pop().unwrap_or_default();
    parse_vector(&blob)
        .ok_or_else(|| Error::stop(format!("{}: the deletion vector at byte {start} is corrupt", entry.path())))
}
