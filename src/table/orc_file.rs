//! Reads an ORC file's footer, and then its columns by their places.

use std::io::Read;
use std::panic::AssertUnwindSafe;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Fields, Schema};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use orc_rust::ArrowReaderBuilder;
use orc_rust::compression::Decompressor;
use orc_rust::projection::ProjectionMask;
use orc_rust::proto::{Footer, PostScript, Type};
use prost::Message;
use roaring::RoaringBitmap;

use super::stored_file::StoredFile;
use crate::change::FIELD_ID;
use crate::error::{Error, Result};

const BATCH_BYTES: usize = 1 << 20;
/// About how much larger rows are in memory than in the file.
const EXPANSION: u64 = 8;

pub struct OrcFile {
    builder: ArrowReaderBuilder<StoredFile>,
    size: u64,
    /// With their field ids, if Iceberg wrote the file.
    pub fields: Fields,
}

fn damaged() -> Error {
    Error::stop("it is not a valid ORC file")
}

/// Storage errors travel through the ORC reader, and keep their kind.
fn failure(error: impl std::error::Error + 'static) -> Error {
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let ours = causes.find_map(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref::<Error>());
    ours.cloned().unwrap_or_else(|| Error::stop(&error))
}

/// The library leaves the types' attributes out, and Iceberg keeps its field ids there.
async fn stored_types(source: &StoredFile, builder: &ArrowReaderBuilder<StoredFile>) -> Result<Vec<Type>> {
    // The last byte is the length of the postscript before it, which has that of the footer before that.
    let tail = source.range(source.size.saturating_sub(256)..source.size).await?;
    let (length, tail) = tail.split_last().ok_or_else(damaged)?;
    let postscript = PostScript::decode(&tail[tail.len().saturating_sub((*length).into())..]).map_err(|_| damaged())?;
    let end = source.size.saturating_sub(1 + u64::from(*length));
    let (stored, mut footer) = (source.range(end.saturating_sub(postscript.footer_length())..end).await?, Vec::new());
    Decompressor::new(stored, builder.file_metadata().compression(), Vec::new())
        .read_to_end(&mut footer)
        .map_err(|_| damaged())?;
    Ok(Footer::decode(footer.as_slice()).map_err(|_| damaged())?.types)
}

/// `types` lists a type before those inside it.
fn with_attributes(field: &Field, types: &mut dyn Iterator<Item = Type>) -> Field {
    let own = types.next().unwrap_or_default();
    let mut children = |fields: &Fields| fields.iter().map(|child| with_attributes(child, types)).collect();
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(children(fields)),
        DataType::List(element) => DataType::List(with_attributes(element, types).into()),
        DataType::Map(entries, sorted) => match entries.data_type() {
            DataType::Struct(pair) => {
                DataType::Map(Field::clone(entries).with_data_type(DataType::Struct(children(pair))).into(), *sorted)
            }
            _ => field.data_type().clone(),
        },
        // Only this holds every year, and every nanosecond.
        DataType::Timestamp(..) => DataType::Decimal128(38, 9),
        other => other.clone(),
    };
    let id = own.attributes.iter().find(|pair| pair.key() == "iceberg.id");
    let id = id.map(|pair| (FIELD_ID.to_owned(), pair.value().to_owned()));
    field.clone().with_data_type(data_type).with_metadata(id.into_iter().collect())
}

impl OrcFile {
    pub async fn open(source: StoredFile) -> Result<Self> {
        let opening = async {
            let builder = ArrowReaderBuilder::try_new_async(source.clone()).await.map_err(failure)?;
            let mut types = stored_types(&source, &builder).await?.into_iter().skip(1);
            let fields = builder.schema().fields().iter().map(|field| with_attributes(field, &mut types)).collect();
            Ok(Self { builder, size: source.size, fields })
        };
        // The library asserts what a damaged file can break.
        AssertUnwindSafe(opening).catch_unwind().await.map_err(|_| damaged())?
    }

    pub fn rows(&self) -> u32 {
        self.builder.file_metadata().number_of_rows() as u32
    }

    /// About how much memory a row takes.
    pub fn row_bytes(&self) -> usize {
        (self.size * EXPANSION / u64::from(self.rows().max(1))) as usize + 8 * self.fields.len()
    }

    /// `roots` are places among `fields`, in rising order.
    pub fn read(
        self,
        roots: &[usize],
        positions: Option<RoaringBitmap>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (root, batch_rows) =
            (self.builder.file_metadata().root_data_type(), (BATCH_BYTES / self.row_bytes().max(1)).clamp(1, 8192));
        let mask = ProjectionMask::roots(root, roots.iter().map(|at| root.children()[*at].data_type().column_index()));
        let schema = Schema::new(self.fields).project(roots)?;
        let stream = self.builder.with_projection(mask).with_schema(schema.into()).with_batch_size(batch_rows);
        let mut next = 0;
        let select = move |batch: std::thread::Result<Result<RecordBatch, _>>| {
            let batch = batch.map_err(|_| damaged())?.map_err(failure)?;
            let Some(positions) = &positions else { return Ok(batch) };
            let own = next..next + batch.num_rows() as u32;
            next = own.end;
            Ok(filter_record_batch(&batch, &own.map(|at| Some(positions.contains(at))).collect::<BooleanArray>())?)
        };
        let batches = AssertUnwindSafe(stream.build_async()).catch_unwind().map(select);
        Ok(batches.filter(|batch| std::future::ready(!batch.as_ref().is_ok_and(|own| own.num_rows() == 0))).boxed())
    }
}
