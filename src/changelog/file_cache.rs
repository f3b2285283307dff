//! Changelog files as they were in memory when they were written, which spares the materializer reading them back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow::array::ArrayRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::change::{Column, Event};
use crate::table::EncodedFile;

/// The memory that a process's tables share for such files, counted in KiB.
pub struct CacheBudget {
    kibibytes: Arc<Semaphore>,
    size: usize,
}

impl CacheBudget {
    pub fn new(bytes: usize) -> Self {
        Self { kibibytes: Arc::new(Semaphore::new(bytes >> 10)), size: bytes >> 10 }
    }

    /// Waits for the memory. None if `bytes` exceeds the whole budget.
    pub async fn reserve(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let wanted = Some(bytes.div_ceil(1 << 10)).filter(|wanted| *wanted <= self.size)?;
        self.kibibytes.clone().acquire_many_owned(wanted.try_into().ok()?).await.ok()
    }
}

/// All rows of one committed file, in its order.
pub struct CachedFile {
    pub path: String,
    pub sequence: i64,
    /// The source's columns, with their ids in the changelog.
    pub columns: Vec<Column>,
    pub batches: Vec<(Vec<Event>, Vec<ArrayRef>)>,
    /// Kept where the main table is likely to take all its rows as they are.
    pub encoded: Option<EncodedFile>,
}

impl CachedFile {
    fn arrays_size(&self) -> usize {
        self.batches.iter().flat_map(|(_, arrays)| arrays).map(|array| array.get_buffer_memory_size()).sum()
    }

    pub(super) fn rows(&self) -> usize {
        self.batches.iter().map(|(events, _)| events.len()).sum()
    }

    pub fn row_bytes(&self) -> usize {
        self.arrays_size() / self.rows().max(1)
    }

    pub fn memory_size(&self) -> usize {
        self.arrays_size() + self.rows() * size_of::<Event>() + self.encoded.as_ref().map_or(0, EncodedFile::size)
    }
}

type Files = BTreeMap<String, (Arc<CachedFile>, OwnedSemaphorePermit)>;

/// One table's files. It is a cache: whatever it lacks is read from the store.
#[derive(Default)]
pub struct FileCache(Mutex<Files>);

impl FileCache {
    fn files(&self) -> MutexGuard<'_, Files> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn offer(&self, file: CachedFile, permit: OwnedSemaphorePermit) {
        self.files().insert(file.path.clone(), (Arc::new(file), permit));
    }

    pub fn get(&self, path: &str) -> Option<Arc<CachedFile>> {
        self.files().get(path).map(|(file, _)| file.clone())
    }

    /// Drops the files up to this sequence number.
    pub fn release(&self, applied: i64) {
        let released: Vec<_> = self.files().extract_if(.., |_, (file, _)| file.sequence <= applied).collect();
        drop(released);
    }
}
