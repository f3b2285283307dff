//! Files by their URI, on local disk or in an object store.

mod aws;
mod cloud;
mod local;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::aws::AwsSigner;
use self::cloud::CloudStore;
pub use self::cloud::VendedCredentials;
use self::local::LocalStore;
use crate::config::Properties;
use crate::config::connect::Access;
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct Listed {
    pub uri: String,
    pub modified_ms: i64,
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

    /// Writes a whole file at once, unless there is one. Returns false if there is, which an earlier try may have written.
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

/// Picks the store by a URI's scheme.
pub struct AnyStore {
    cloud: CloudStore,
    access: Access,
}

impl AnyStore {
    pub fn new(properties: Properties, vended: Option<Arc<dyn VendedCredentials>>, access: &Access) -> Self {
        Self { cloud: CloudStore::new(properties, vended, access.clone()), access: access.clone() }
    }

    /// Any of a table's files can name any other, so each path is checked where it is used.
    fn store(&self, uri: &str) -> Result<&dyn Store> {
        let Some(path) = local::path_of(uri) else { return Ok(&self.cloud) };
        self.access.check_path(Path::new(path)).map_err(Error::usage)?;
        Ok(&LocalStore)
    }
}

#[async_trait]
impl Store for AnyStore {
    async fn read(&self, uri: &str) -> Result<Bytes> {
        self.store(uri)?.read(uri).await
    }

    async fn read_ranges(&self, uri: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.store(uri)?.read_ranges(uri, ranges).await
    }

    async fn create(&self, uri: &str) -> Result<Box<dyn Upload>> {
        self.store(uri)?.create(uri).await
    }

    async fn delete(&self, uri: &str) -> Result<()> {
        self.store(uri)?.delete(uri).await
    }

    async fn list(&self, directory: &str) -> Result<Vec<Listed>> {
        self.store(directory)?.list(directory).await
    }

    async fn write_if_absent(&self, uri: &str, bytes: Bytes) -> Result<bool> {
        self.store(uri)?.write_if_absent(uri, bytes).await
    }

    async fn replace(&self, uri: &str, bytes: Bytes) -> Result<()> {
        self.store(uri)?.replace(uri, bytes).await
    }

    async fn copy(&self, from: &str, to: &str, size: u64) -> Result<()> {
        if local::path_of(from).is_some() == local::path_of(to).is_some() {
            self.store(from)?;
            return self.store(to)?.copy(from, to, size).await;
        }
        copy_through(self, from, to, size).await
    }
}

/// Copies by way of this process, a part at a time.
async fn copy_through<S: Store + ?Sized>(store: &S, from: &str, to: &str, size: u64) -> Result<()> {
    const STEP_BYTES: u64 = 8 << 20;
    let mut upload = store.create(to).await?;
    for step in 0..size.div_ceil(STEP_BYTES) {
        let span = step * STEP_BYTES..size.min((step + 1) * STEP_BYTES);
        let part = store.read_ranges(from, &[span]).await?.pop().unwrap_or_default();
        upload.write(part).await?;
    }
    upload.finish().await
}

/// The URI of a directory that a user may have given as a path.
pub fn directory_uri(location: &str) -> String {
    let location = if location.contains("://") || location.starts_with("file:") {
        location.to_owned()
    } else {
        let absolute = std::fs::canonicalize(location).or_else(|_| std::path::absolute(location));
        format!("file://{}", absolute.map_or_else(|_| location.to_owned(), |path| path.display().to_string()))
    };
    location.trim_end_matches('/').to_owned()
}

/// One spelling for each file, whether it is written `s3://` or `s3a://`, `file:/` or `file:///`.
pub fn canonical_uri(uri: &str) -> String {
    let (bucket, path) = match (local::path_of(uri), cloud::split(uri)) {
        (Some(path), _) => ("file".to_owned(), path),
        (None, Ok((bucket, path))) => (bucket.to_string(), path),
        (None, Err(_)) => return uri.to_owned(),
    };
    path.split('/').filter(|step| !matches!(*step, "" | ".")).fold(bucket, |whole, step| whole + "/" + step)
}

pub fn is_under(uri: &str, directory: &str) -> bool {
    let inside = canonical_uri(uri).strip_prefix(&canonical_uri(directory)).map(String::from);
    inside.is_some_and(|inside| inside.starts_with('/') && !inside.contains("/../"))
}
