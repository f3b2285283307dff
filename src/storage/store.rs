//! What every store offers: files by their URI, read whole or in ranges, and written in parts.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::Result;

#[derive(Clone, Debug)]
pub struct Listed {
    pub uri: String,
    pub modified_ms: i64,
    #[cfg_attr(not(feature = "sql"), expect(dead_code))]
    pub bytes: u64,
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn read(&self, uri: &str) -> Result<Bytes>;
    async fn read_ranges(&self, uri: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;
    async fn create(&self, uri: &str) -> Result<Box<dyn Upload>>;
    /// A file that is not there counts as deleted.
    async fn delete(&self, uri: &str) -> Result<()>;
    /// Every file under a directory, at any depth.
    async fn list(&self, directory: &str) -> Result<Vec<Listed>>;

    async fn write(&self, uri: &str, bytes: Bytes) -> Result<()> {
        let mut upload = self.create(uri).await?;
        upload.write(bytes).await?;
        upload.finish().await
    }

    /// Writes a whole file at once, unless there is one. Returns false if there is, which an earlier try may have
    /// written.
    async fn write_if_absent(&self, uri: &str, bytes: Bytes) -> Result<bool>;

    /// Readers see the old file or the new one, whole.
    async fn replace(&self, uri: &str, bytes: Bytes) -> Result<()> {
        self.write(uri, bytes).await
    }

    /// Gives a file of `size` bytes a second name. It can be repeated.
    async fn copy(&self, from: &str, to: &str, size: u64) -> Result<()> {
        copy_through(self, from, to, size).await
    }
}

#[async_trait]
pub trait Upload: Send + Sync {
    async fn write(&mut self, bytes: Bytes) -> Result<()>;
    /// Once this returns, the file survives a power cut.
    async fn finish(&mut self) -> Result<()>;
}

/// Copies by way of this process, a part at a time.
pub async fn copy_through<S: Store + ?Sized>(store: &S, from: &str, to: &str, size: u64) -> Result<()> {
    const STEP_BYTES: u64 = 8 << 20;
    let mut upload = store.create(to).await?;
    for step in 0..size.div_ceil(STEP_BYTES) {
        let span = step * STEP_BYTES..size.min((step + 1) * STEP_BYTES);
        let part = store.read_ranges(from, &[span]).await?.pop().unwrap_or_default();
        upload.write(part).await?;
    }
    upload.finish().await
}
