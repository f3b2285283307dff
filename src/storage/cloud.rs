//! Files in S3, GCS and Azure.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{
    Certificate, ClientOptions, OBJECT_STORE_COALESCE_DEFAULT, ObjectStore, ObjectStoreExt, RetryConfig,
    coalesce_ranges,
};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

use super::bucket::{Bucket, split};
use super::failure::failure;
use super::recent::RecentFiles;
use super::store::{Listed, Store, Upload};
use super::vended::{Grant, VendedCredentials};
use super::watchdog::Watchdog;
use super::{azure, google, s3};
use crate::config::{Access, Properties};
use crate::error::{Error, Result};

/// The smallest part that S3 accepts in a multipart upload.
const PART_BYTES: usize = 5 << 20;

pub struct CloudStore {
    properties: Properties,
    vended: Option<Arc<dyn VendedCredentials>>,
    access: Access,
    recent: Arc<RecentFiles>,
    clients: Mutex<HashMap<Bucket, Arc<dyn ObjectStore>>>,
}

impl CloudStore {
    pub fn new(
        properties: Properties,
        vended: Option<Arc<dyn VendedCredentials>>,
        access: Access,
        recent: Arc<RecentFiles>,
    ) -> Self {
        Self { properties, vended, access, recent, clients: Mutex::default() }
    }

    pub async fn locate(&self, uri: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
        let (bucket, path) = split(uri)?;
        // Other engines keep the empty step in the object's key, which this client cannot name.
        if path.contains("//") {
            return Err(Error::stop(format!("{uri}: Frazil cannot use a location with // in its path")));
        }
        let path = Path::parse(path).map_err(|error| Error::stop(format!("{uri}: {error}")))?;
        let mut clients = self.clients.lock().await;
        if let Some(client) = clients.get(&bucket) {
            return Ok((client.clone(), path));
        }
        let client = self.connect(&bucket).await.map_err(|error| error.at(uri))?;
        clients.insert(bucket, client.clone());
        Ok((client, path))
    }

    async fn watchdog(&self, uri: &str) -> Result<Watchdog> {
        let (client, path) = self.locate(uri).await?;
        let endpoint = self.properties.get("s3.endpoint").map_or("", String::as_str);
        Ok(Watchdog { client, path, uri: uri.to_owned(), store: format!("{} {endpoint}", split(uri)?.0) })
    }

    async fn connect(&self, bucket: &Bucket) -> Result<Arc<dyn ObjectStore>> {
        let (grant, access) = (Grant::new(&self.properties, self.vended.clone()).await?, &self.access);
        let mut options = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(120));
        if let Some(path) = grant.get("ssl.ca-file") {
            // A REST catalog may have set it.
            access.check_path(std::path::Path::new(path)).map_err(Error::bad_setting)?;
            let certificates =
                Certificate::from_pem_bundle(&crate::http::read_ca_file(path)?).map_err(Error::bad_setting)?;
            options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        // Short, so that a longer outage is reported as a stuck table, which then retries by itself.
        let retry = RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(20), ..RetryConfig::default() };
        Ok(match bucket {
            Bucket::S3(name) => {
                let builder = s3::builder(name, &grant, access).await?;
                Arc::new(builder.with_client_options(options).with_retry(retry).build().map_err(Error::bad_setting)?)
            }
            Bucket::Gcs(name) => {
                let builder = google::builder(name, &grant, access)?;
                Arc::new(builder.with_client_options(options).with_retry(retry).build().map_err(Error::bad_setting)?)
            }
            Bucket::Azure { container, host } => {
                let builder = azure::builder(container, host, &grant, access)?;
                Arc::new(builder.with_client_options(options).with_retry(retry).build().map_err(Error::bad_setting)?)
            }
        })
    }
}

#[async_trait]
impl Store for CloudStore {
    async fn write_if_absent(&self, uri: &str, bytes: Bytes) -> Result<bool> {
        let (file, size) = (self.watchdog(uri).await?, bytes.len());
        let put = file.client.put_opts(&file.path, bytes.into(), object_store::PutMode::Create.into());
        match file.watch_upload(size, put).await? {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => Ok(false),
            Err(error) => Err(failure(uri, &error)),
        }
    }

    async fn copy(&self, from: &str, to: &str, size: u64) -> Result<()> {
        // S3 copies up to 5 GB by itself.
        if size > 5_000_000_000 || split(from)?.0 != split(to)?.0 {
            return super::store::copy_through(self, from, to, size).await;
        }
        let file = self.watchdog(from).await?;
        let (_, target) = self.locate(to).await?;
        file.watch(file.client.copy(&file.path, &target)).await?.map_err(|error| failure(from, &error))
    }

    async fn write(&self, uri: &str, bytes: Bytes) -> Result<()> {
        let mut upload = self.create(uri).await?;
        upload.write(bytes.clone()).await?;
        upload.finish().await?;
        self.recent.keep(uri, &bytes);
        Ok(())
    }

    async fn read(&self, uri: &str) -> Result<Bytes> {
        if let Some(bytes) = self.recent.get(uri) {
            return Ok(bytes);
        }
        let file = self.watchdog(uri).await?;
        file.watch(file.download(None)).await?
    }

    async fn read_ranges(&self, uri: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let file = self.watchdog(uri).await?;
        let download = |range: Range<u64>| file.download(Some(range));
        file.watch(coalesce_ranges(ranges, download, OBJECT_STORE_COALESCE_DEFAULT)).await?
    }

    async fn create(&self, uri: &str) -> Result<Box<dyn Upload>> {
        // The client would drop that slash, and other engines would not find the file.
        if split(uri)?.1.starts_with('/') {
            return Err(Error::stop(format!("{uri}: Frazil cannot use a location with // in its path")));
        }
        let file = self.watchdog(uri).await?;
        let writer =
            BufWriter::with_capacity(file.client.clone(), file.path.clone(), PART_BYTES).with_max_concurrency(2);
        Ok(Box::new(CloudUpload { file, size: 0, writer: Mutex::new(writer) }))
    }

    async fn delete(&self, uri: &str) -> Result<()> {
        self.recent.forget(uri);
        let file = self.watchdog(uri).await?;
        match file.watch(file.client.delete(&file.path)).await? {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(failure(uri, &error)),
        }
    }

    async fn list(&self, directory: &str) -> Result<Vec<Listed>> {
        let file = self.watchdog(directory).await?;
        let root = directory[..directory.len() - split(directory)?.1.len()].trim_end_matches('/');
        let listed = file.client.list(Some(&file.path)).map_ok(|object| Listed {
            uri: format!("{root}/{}", object.location),
            modified_ms: object.last_modified.timestamp_millis(),
            bytes: object.size,
        });
        file.watch(listed.try_collect::<Vec<Listed>>()).await?.map_err(|error| failure(directory, &error))
    }
}

struct CloudUpload {
    file: Watchdog,
    size: usize,
    /// Never contended: it only makes the upload `Sync`.
    writer: Mutex<BufWriter>,
}

#[async_trait]
impl Upload for CloudUpload {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.size += bytes.len();
        self.file.watch(self.writer.get_mut().put(bytes)).await?.map_err(|error| failure(&self.file.uri, &error))
    }

    async fn finish(&mut self) -> Result<()> {
        let finished = self.file.watch_upload(self.size, self.writer.get_mut().shutdown()).await?;
        finished.map_err(|error| match error.downcast::<object_store::Error>() {
            Ok(inner) => failure(&self.file.uri, &inner),
            Err(error) => Error::outage(format!("{}: {error}", self.file.uri)),
        })
    }
}
