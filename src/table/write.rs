//! Writes rows as Parquet files, one partition at a time, so that memory does not grow with their number.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::datatypes::{DataType, Field, Float32Type, Float64Type};
use bytes::Bytes;
use iceberg::metadata_columns::{last_updated_sequence_number_field, row_id_field};
use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat, NestedField, Schema, SchemaRef, Struct, Type};
use parquet::file::properties::WriterPropertiesPtr;

use super::chunks::{EncodedFile, SharedRows};
use super::edit::NewFile;
use super::encoder::Encoder;
use super::encoding::writer_properties;
use super::{Table, partition, statistics};
use crate::change::schema::kind_of;
use crate::change::{FIELD_ID, Key};
use crate::clock;
use crate::error::{Error, Result};
use crate::storage::{CONCURRENT_FILES, Upload};

const SLICE_BYTES: usize = 1 << 20;

/// What a file has to do with another's column chunks.
#[derive(Clone, Default)]
pub enum Sharing {
    #[default]
    Nothing,
    /// A changelog's file is kept in memory, with these columns encoded as its main table would.
    Offers(Vec<String>),
    /// It takes rows through `write_shared`.
    Copies,
}

/// One Parquet file: data, or deletes.
pub struct FileWriter {
    path: String,
    schema: SchemaRef,
    content: DataContentType,
    /// Never contended: it only makes the writer `Sync`.
    writer: tokio::sync::Mutex<Encoder>,
    upload: Box<dyn Upload>,
    row_group_bytes: usize,
    nans: HashMap<i32, u64>,
    started_ms: i64,
    generation: u32,
    /// How it is encoded, while it offers its chunks and all its bytes are still in memory.
    kept: Option<WriterPropertiesPtr>,
}

impl FileWriter {
    pub async fn for_deletes(table: &Table, schema: SchemaRef, content: DataContentType) -> Result<Self> {
        Self::create(table, schema, content, table.new_data_path("-deletes.parquet"), &Sharing::Nothing).await
    }

    /// For rows that no snapshot is to list, and that are therefore not partitioned.
    pub async fn for_copy(table: &Table, schema: SchemaRef) -> Result<Self> {
        Self::create(table, schema, DataContentType::Data, table.new_data_path("-copy.parquet"), &Sharing::Nothing)
            .await
    }

    async fn create(
        table: &Table,
        schema: SchemaRef,
        content: DataContentType,
        path: String,
        sharing: &Sharing,
    ) -> Result<Self> {
        let fields: Vec<Field> =
            schema.as_struct().fields().iter().map(|field| arrow_field(field)).collect::<Result<_>>()?;
        let offered = if let Sharing::Offers(names) = sharing { Some(names) } else { None };
        let is_offered = |name: &str| offered.is_some_and(|names| names.iter().any(|own| own == name));
        let properties = writer_properties(table, &fields, content, is_offered);
        let kept = offered.map(|_| Arc::new(properties.clone()));
        let writer = Encoder::new(fields, properties, matches!(sharing, Sharing::Copies))?;
        let started_ms = clock::now_ms();
        Ok(Self {
            upload: table.store().create(&path).await?,
            path,
            schema,
            content,
            writer: writer.into(),
            row_group_bytes: table.row_group_bytes(),
            nans: HashMap::new(),
            started_ms,
            generation: table.generation(),
            kept,
        })
    }

    /// Checks the rows against the schema, and counts what Parquet's statistics leave out.
    fn inspect(&mut self, arrays: &[ArrayRef]) -> Result<()> {
        for (field, array) in self.schema.as_struct().fields().iter().zip(arrays) {
            if field.required && array.null_count() > 0 {
                return Err(Error::stop(format!("column {:?} is required, and a row has no value for it", field.name)));
            }
            let nans = match array.data_type() {
                DataType::Float32 => {
                    array.as_primitive::<Float32Type>().iter().flatten().filter(|value| value.is_nan()).count()
                }
                DataType::Float64 => {
                    array.as_primitive::<Float64Type>().iter().flatten().filter(|value| value.is_nan()).count()
                }
                _ => continue,
            };
            *self.nans.entry(field.id).or_default() += nans as u64;
        }
        Ok(())
    }

    pub async fn write(&mut self, arrays: &[ArrayRef]) -> Result<()> {
        self.inspect(arrays)?;
        let writer = self.writer.get_mut();
        writer.write(arrays)?;
        if writer.open_bytes() >= self.row_group_bytes {
            writer.end_row_group()?;
        }
        self.upload_output().await
    }

    async fn write_shared(&mut self, rows: &SharedRows<'_>) -> Result<()> {
        for arrays in rows.batches {
            self.inspect(arrays)?;
        }
        self.writer.get_mut().write_shared(rows)?;
        self.upload_output().await
    }

    async fn upload_output(&mut self) -> Result<()> {
        let output = self.writer.get_mut().output();
        if output.len() >= SLICE_BYTES {
            self.kept = None;
            self.upload.write(std::mem::take(output).into()).await?;
        }
        Ok(())
    }

    /// The estimate for rows in memory can be far above their compressed size, so they are written out before it
    /// counts.
    fn is_full(&mut self, target_bytes: u64) -> Result<bool> {
        let writer = self.writer.get_mut();
        if ((writer.bytes_written() + writer.open_bytes()) as u64) < target_bytes {
            return Ok(false);
        }
        writer.end_row_group()?;
        Ok(writer.bytes_written() as u64 >= target_bytes / 5 * 4)
    }

    /// `describe` adds what only the caller knows about the file.
    pub async fn close(
        self,
        table: &Table,
        spec_id: i32,
        partition: &Struct,
        describe: impl FnOnce(&mut DataFileBuilder),
    ) -> Result<NewFile> {
        let (new, mut upload, _) = self.write_footer(table, spec_id, partition, describe).await?;
        upload.finish().await.map(|()| new)
    }

    /// The file exists once its upload is finished.
    async fn write_footer(
        mut self,
        table: &Table,
        spec_id: i32,
        partition: &Struct,
        describe: impl FnOnce(&mut DataFileBuilder),
    ) -> Result<(NewFile, Box<dyn Upload>, Option<EncodedFile>)> {
        let mut writer = self.writer.into_inner();
        let footer = writer.finish()?;
        let bytes = Bytes::from(std::mem::take(writer.output()));
        self.upload.write(bytes.clone()).await?;
        let mut file = DataFileBuilder::default();
        file.content(self.content)
            .file_path(self.path)
            .file_format(DataFileFormat::Parquet)
            .partition(partition.clone())
            .partition_spec_id(spec_id);
        file.record_count(footer.file_metadata().num_rows().unsigned_abs())
            .file_size_in_bytes(writer.bytes_written() as u64);
        let modes = (self.content != DataContentType::PositionDeletes).then(|| table.metadata().properties());
        statistics::describe(&mut file, (&footer, &statistics::stored_ids(&footer)), &self.schema, &self.nans, modes);
        describe(&mut file);
        let file = file.build().map_err(Error::stop)?;
        let encoded = self.kept.and_then(|properties| EncodedFile::new(bytes, footer, properties));
        Ok((
            NewFile { file, spec_id, started_ms: self.started_ms, generation: self.generation, sequence: None },
            self.upload,
            encoded,
        ))
    }
}

/// The in-memory type, with the field ids that the file must carry.
fn arrow_field(field: &NestedField) -> Result<Field> {
    let part = |field: &NestedField| arrow_field(field).map(|part| part.with_nullable(true));
    let data_type = match &*field.field_type {
        Type::Struct(fields) => {
            DataType::Struct(fields.fields().iter().map(|field| part(field)).collect::<Result<_>>()?)
        }
        Type::List(list) => DataType::List(Arc::new(part(&list.element_field)?)),
        Type::Map(map) => DataType::Map(
            Arc::new(Field::new_struct(
                "key_value",
                vec![arrow_field(&map.key_field)?, part(&map.value_field)?],
                false,
            )),
            false,
        ),
        primitive => kind_of(primitive)?.arrow_type(),
    };
    let mut metadata = HashMap::from([(FIELD_ID.to_owned(), field.id.to_string())]);
    if *field.field_type == Type::Primitive(iceberg::spec::PrimitiveType::Uuid) {
        metadata.insert("ARROW:extension:name".into(), "arrow.uuid".into());
    }
    Ok(Field::new(&field.name, data_type, !field.required).with_metadata(metadata))
}

/// A data file, with the keys of its rows if they were given.
pub struct Written {
    pub new: NewFile,
    pub keys: Vec<Key>,
    /// Only under `Sharing::Offers`.
    pub encoded: Option<EncodedFile>,
}

struct OpenFile {
    writer: FileWriter,
    partition: Struct,
    keys: Vec<Key>,
    /// The call of `write` that opened it: rows are sorted only within one.
    sorted_in: Option<u64>,
}

/// Writes data files under the table's spec, sort order and target size.
pub struct TableWriter {
    table: Table,
    schema: SchemaRef,
    file_schema: SchemaRef,
    keeps_order: bool,
    is_unordered: bool,
    sharing: Sharing,
    open: Option<OpenFile>,
    calls: u64,
    done: Vec<Written>,
    /// The uploads of the last of those, which are finished together, and their sizes.
    unfinished: Vec<(Box<dyn Upload>, u64)>,
}

impl TableWriter {
    /// With `lineage`, rows end with two more columns: their row id and the sequence number of their last update.
    pub fn new(table: &Table, schema: SchemaRef, lineage: bool) -> Result<Self> {
        table.check_unencrypted()?;
        let extra = [row_id_field(), last_updated_sequence_number_field()].into_iter().filter(|_| lineage);
        let extra = extra.map(|field| Arc::new(NestedField { required: false, ..NestedField::clone(field) }));
        let file_schema =
            Arc::new(Schema::builder().with_fields(schema.as_struct().fields().iter().cloned().chain(extra)).build()?);
        Ok(Self {
            table: table.clone(),
            schema,
            file_schema,
            keeps_order: false,
            is_unordered: false,
            sharing: Sharing::Nothing,
            open: None,
            calls: 0,
            done: Vec::new(),
            unfinished: Vec::new(),
        })
    }

    /// For the copy of a changelog's file whose rows are not in Frazil's order, which its name must go on showing.
    pub fn unordered(self, is_unordered: bool) -> Self {
        Self { is_unordered, ..self }
    }

    /// For rows that the caller has put in an order of its own.
    pub fn keeping_order(self, keeps_order: bool) -> Self {
        Self { keeps_order, ..self }
    }

    pub fn sharing(self, sharing: Sharing) -> Self {
        Self { sharing, ..self }
    }

    /// Under `Sharing::Copies`, for a table that `may_copy_chunks`.
    pub async fn write_shared(&mut self, rows: &SharedRows<'_>, keys: &[Key]) -> Result<()> {
        let file = self.file_for(&Struct::empty(), false).await?;
        file.keys.extend(keys);
        file.writer.write_shared(rows).await
    }

    /// `keys` is empty, or has one for each row.
    pub async fn write(&mut self, arrays: &[ArrayRef], keys: &[Key]) -> Result<()> {
        let metadata = self.table.loaded().metadata.clone();
        let total = arrays.first().map_or(0, |array| array.len());
        let order = Some(metadata.default_sort_order()).filter(|order| !order.is_unsorted() && !self.keeps_order);
        let sort_keys = order.map(|order| partition::sort_keys(order, &self.schema, arrays)).transpose()?;
        let bytes: usize = arrays.iter().map(|array| array.to_data().get_slice_memory_size().unwrap_or(0)).sum();
        let slice_rows =
            (SLICE_BYTES.min(self.table.target_file_bytes() as usize) * total / bytes.max(1)).clamp(1, 16_384);
        self.calls += 1;
        for (partition, mut rows) in partition::split(metadata.default_partition_spec(), &self.schema, arrays)? {
            if let Some(sort_keys) = &sort_keys {
                rows.sort_by_key(|row| sort_keys.row(*row as usize));
            }
            let is_untouched = sort_keys.is_none() && rows.len() == total;
            for slice in rows.chunks(slice_rows) {
                let part = match is_untouched {
                    true => arrays.iter().map(|array| array.slice(slice[0] as usize, slice.len())).collect(),
                    false => arrow::compute::take_arrays(arrays, &UInt32Array::from(slice.to_vec()), None)?,
                };
                let file = self.file_for(&partition, order.is_some()).await?;
                file.keys.extend(slice.iter().filter_map(|row| keys.get(*row as usize)));
                file.writer.write(&part).await?;
            }
        }
        Ok(())
    }

    async fn file_for(&mut self, partition: &Struct, sorted: bool) -> Result<&mut OpenFile> {
        let target = self.table.target_file_bytes();
        if let Some(open) = &mut self.open
            && (open.partition != *partition || open.writer.is_full(target)?)
        {
            self.close_file().await?;
        }
        let mut open = match self.open.take() {
            Some(open) => open,
            None => {
                let path = match self.is_unordered {
                    true => self.table.new_data_path("-unordered.parquet"),
                    false => self.table.path_for_rows().await,
                };
                let writer = FileWriter::create(
                    &self.table,
                    self.file_schema.clone(),
                    DataContentType::Data,
                    path,
                    &self.sharing,
                )
                .await?;
                OpenFile {
                    writer,
                    partition: partition.clone(),
                    keys: Vec::new(),
                    sorted_in: sorted.then_some(self.calls),
                }
            }
        };
        open.sorted_in = open.sorted_in.filter(|call| *call == self.calls);
        Ok(self.open.insert(open))
    }

    pub async fn close_file(&mut self) -> Result<()> {
        let Some(open) = self.open.take() else { return Ok(()) };
        let metadata = self.table.metadata();
        let order_id = open.sorted_in.map_or(0, |_| metadata.default_sort_order_id() as i32);
        let (new, upload, encoded) = open
            .writer
            .write_footer(&self.table, metadata.default_partition_spec_id(), &open.partition, |file| {
                _ = file.sort_order_id(order_id)
            })
            .await?;
        self.unfinished.push((upload, new.file.file_size_in_bytes()));
        self.done.push(Written { new, keys: open.keys, encoded });
        let bytes: u64 = self.unfinished.iter().map(|(_, bytes)| bytes).sum();
        if self.unfinished.len() >= CONCURRENT_FILES || bytes >= self.table.settings().row_group_bytes as u64 {
            self.finish_uploads().await?;
        }
        Ok(())
    }

    async fn finish_uploads(&mut self) -> Result<()> {
        let mut uploads = std::mem::take(&mut self.unfinished);
        let finished: Vec<_> = uploads.iter_mut().map(|(upload, _)| upload.finish()).collect();
        futures::future::try_join_all(finished).await.map(drop)
    }

    pub fn closed_files(&self) -> usize {
        self.done.len()
    }

    pub async fn finish(mut self) -> Result<Vec<Written>> {
        self.close_file().await?;
        self.finish_uploads().await.map(|()| self.done)
    }

    pub async fn into_files(self) -> Result<Vec<NewFile>> {
        Ok(self.finish().await?.into_iter().map(|written| written.new).collect())
    }
}
