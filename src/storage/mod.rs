//! Files by their URI, on local disk or in S3, GCS or Azure.
//!
//! It touches local disk, object stores and the cloud providers' credential sources, and knows nothing of tables. A
//! file is durable once its upload has finished. `AnyStore` checks every local path against the configured `Access`.

mod aws;
mod azure;
mod bucket;
mod cloud;
mod failure;
mod google;
mod local;
mod recent;
mod remote_signing;
mod s3;
mod store;
mod vended;
mod watchdog;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::aws::{AwsSigner, aws_endpoint};
use self::cloud::CloudStore;
pub use self::google::GoogleTokens;
use self::local::LocalStore;
pub use self::local::is_unfinished;
pub use self::recent::RecentFiles;
pub use self::remote_signing::asks_for_remote_signing;
use self::store::copy_through;
pub use self::store::{Listed, Store, Upload};
pub use self::vended::VendedCredentials;
use crate::config::{Access, Properties};
use crate::error::{Error, Result};

/// How many small files are read or written at once. A request to an object store takes some 30 ms, whatever its size.
pub const CONCURRENT_FILES: usize = 128;

/// Picks the store by a URI's scheme.
pub struct AnyStore {
    cloud: CloudStore,
    access: Access,
}

impl AnyStore {
    pub fn new(
        properties: Properties,
        vended: Option<Arc<dyn VendedCredentials>>,
        access: &Access,
        recent: Arc<RecentFiles>,
    ) -> Self {
        Self { cloud: CloudStore::new(properties, vended, access.clone(), recent), access: access.clone() }
    }

    /// A table's metadata can name any path, so each one is checked where it is used.
    fn store(&self, uri: &str) -> Result<&dyn Store> {
        let Some(path) = local::path_of(uri) else { return Ok(&self.cloud) };
        self.access.check_path(Path::new(path)).map_err(Error::bad_setting)?;
        Ok(&LocalStore)
    }

    /// For a library that reads a directory by itself: a client of its bucket, and its URL.
    #[cfg(feature = "sql")]
    pub async fn client_of(&self, directory: &str) -> Result<(Arc<dyn object_store::ObjectStore>, url::Url)> {
        let invalid = |()| Error::bad_setting(format!("{directory} is not a location"));
        self.store(directory)?;
        if let Some(path) = local::path_of(directory) {
            let url = url::Url::from_directory_path(path).map_err(invalid)?;
            return Ok((Arc::new(object_store::local::LocalFileSystem::new()), url));
        }
        let path = bucket::split(directory)?.1;
        let mut url = url::Url::parse(&directory[..directory.len() - path.len()]).map_err(|_| invalid(()))?;
        url.path_segments_mut().map_err(invalid)?.pop_if_empty().extend(path.split_terminator('/')).push("");
        Ok((self.cloud.locate(directory).await?.0, url))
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

    async fn write(&self, uri: &str, bytes: Bytes) -> Result<()> {
        self.store(uri)?.write(uri, bytes).await
    }

    async fn delete(&self, uri: &str) -> Result<()> {
        self.store(uri)?.delete(uri).await.map_err(|error| error.at("deleting a file"))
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

/// The URI of a directory that a user may have given as a path.
pub fn directory_uri(location: &str) -> String {
    let location = if location.contains("://") || location.starts_with("file:") {
        location.to_owned()
    } else {
        let absolute = std::fs::canonicalize(location).or_else(|_| std::path::absolute(location));
        format!("file://{}", absolute.map_or_else(|_| location.to_owned(), |path| path.display().to_string()))
    };
    match bucket::split(&location) {
        // An empty step would be part of each object's key for some readers, and not for others.
        Ok((_, path)) => {
            let root = location[..location.len() - path.len()].trim_end_matches('/').to_owned();
            path.split('/').filter(|step| !step.is_empty()).fold(root, |whole, step| whole + "/" + step)
        }
        Err(_) => location.trim_end_matches('/').to_owned(),
    }
}

/// One spelling for each file, whether it is written `s3://` or `s3a://`, `file:/` or `file:///`.
pub fn canonical_uri(uri: &str) -> String {
    let (bucket, path) = match (local::path_of(uri), bucket::split(uri)) {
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
