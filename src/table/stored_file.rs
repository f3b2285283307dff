//! A data or delete file in its store, as the Parquet and ORC readers fetch it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use orc_rust::reader::AsyncChunkReader;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};

use crate::error::{Error, Result};
use crate::storage::Store;

/// Up to this size a file is fetched in one request.
pub const SMALL_FILE_BYTES: u64 = 256 << 10;

#[derive(Clone)]
pub struct StoredFile {
    pub store: Arc<dyn Store>,
    pub path: String,
    pub size: u64,
    pub whole: Option<Bytes>,
    /// Whether to load Parquet's offset index, with which only the pages of the selected rows are fetched.
    pub by_page: bool,
}

impl StoredFile {
    pub fn new(store: &Arc<dyn Store>, path: &str, size: u64) -> Self {
        Self { store: store.clone(), path: path.to_owned(), size, whole: None, by_page: false }
    }

    pub async fn fetched_if_small(self) -> Result<Self> {
        let whole = if self.size <= SMALL_FILE_BYTES { Some(self.store.read(&self.path).await?) } else { None };
        Ok(Self { whole, ..self })
    }

    async fn ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let Some(whole) = &self.whole else { return self.store.read_ranges(&self.path, ranges).await };
        let slice =
            |range: &Range<u64>| whole.get(range.start as usize..range.end as usize).map(|part| whole.slice_ref(part));
        let slices: Option<_> = ranges.iter().map(slice).collect();
        slices.ok_or_else(|| Error::stop("the file is shorter than its metadata says"))
    }

    pub async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.ranges(&[range]).await?.pop().unwrap_or_default())
    }
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        async { self.range(range).await.map_err(|error| ParquetError::External(Box::new(error))) }.boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        async move { self.ranges(&ranges).await.map_err(|error| ParquetError::External(Box::new(error))) }.boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        let policy = if self.by_page { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
        let (reader, size) = (
            ParquetMetaDataReader::new().with_offset_index_policy(policy).with_prefetch_hint(Some(64 << 10)),
            self.size,
        );
        async move { reader.load_and_finish(self, size).await.map(Arc::new) }.boxed()
    }
}

impl AsyncChunkReader for StoredFile {
    fn len(&mut self) -> BoxFuture<'_, std::io::Result<u64>> {
        async { Ok(self.size) }.boxed()
    }

    fn get_bytes(&mut self, start: u64, length: u64) -> BoxFuture<'_, std::io::Result<Bytes>> {
        async move { self.range(start..start.saturating_add(length)).await.map_err(std::io::Error::other) }.boxed()
    }
}
