//! S3, GCS and Azure, set up from Iceberg's property names.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::azure::{AzureCredential, MicrosoftAzureBuilder};
use object_store::buffered::BufWriter;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::path::Path;
use object_store::{Certificate, ClientOptions, CredentialProvider, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

use super::aws;
use super::store::{Listed, Store, Upload};
use crate::config::{Access, Properties};
use crate::error::{Error, ErrorKind, Result, with_causes};

/// The smallest part that S3 accepts in a multipart upload.
const PART_BYTES: usize = 5 << 20;

/// Credentials that a catalog hands out for one table.
#[async_trait]
pub trait VendedCredentials: Send + Sync {
    /// Storage properties that are valid now.
    async fn current(&self) -> Result<Properties>;
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Bucket {
    S3(String),
    Gcs(String),
    Azure { container: String, account: String },
}

impl fmt::Display for Bucket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3(bucket) => write!(out, "s3:{bucket}"),
            Self::Gcs(bucket) => write!(out, "gs:{bucket}"),
            Self::Azure { container, account } => write!(out, "az:{container}@{account}"),
        }
    }
}

pub fn split(uri: &str) -> Result<(Bucket, &str)> {
    let unknown = || Error::bad_setting(format!("{uri}: locations start with file://, s3://, gs:// or abfss://"));
    let (scheme, rest) = uri.split_once("://").ok_or_else(unknown)?;
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let bucket = match scheme.to_lowercase().as_str() {
        "s3" | "s3a" | "s3n" => Bucket::S3(authority.to_owned()),
        "gs" | "gcs" => Bucket::Gcs(authority.to_owned()),
        "abfs" | "abfss" | "wasb" | "wasbs" | "az" => {
            let (container, host) = authority.split_once('@').unwrap_or((authority, ""));
            Bucket::Azure {
                container: container.to_owned(),
                account: host.split('.').next().unwrap_or_default().to_owned(),
            }
        }
        _ => return Err(unknown()),
    };
    Ok((bucket, path))
}

pub struct CloudStore {
    properties: Properties,
    vended: Option<Arc<dyn VendedCredentials>>,
    access: Access,
    clients: Mutex<HashMap<Bucket, Arc<dyn ObjectStore>>>,
}

impl CloudStore {
    pub fn new(properties: Properties, vended: Option<Arc<dyn VendedCredentials>>, access: Access) -> Self {
        Self { properties, vended, access, clients: Mutex::default() }
    }

    async fn locate(&self, uri: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
        let (bucket, path) = split(uri)?;
        let path = Path::parse(path).map_err(|error| Error::stop(format!("{uri}: {error}")))?;
        let mut clients = self.clients.lock().await;
        if let Some(client) = clients.get(&bucket) {
            return Ok((client.clone(), path));
        }
        let client = self.connect(&bucket).await.map_err(|error| error.at(uri))?;
        clients.insert(bucket, client.clone());
        Ok((client, path))
    }

    async fn connect(&self, bucket: &Bucket) -> Result<Arc<dyn ObjectStore>> {
        let mut properties = self.properties.clone();
        let vended = match &self.vended {
            Some(source) => source.current().await?,
            None => Properties::new(),
        };
        properties.extend(vended.clone());
        let get = |name: &str| properties.get(name).cloned();
        let mut options = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(120));
        if let Some(path) = get("ssl.ca-file") {
            // A REST catalog may have set it.
            self.access.check_path(std::path::Path::new(&path)).map_err(Error::bad_setting)?;
            let certificates =
                Certificate::from_pem_bundle(&crate::http::read_ca_file(&path)?).map_err(Error::bad_setting)?;
            options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        // Short, so that a longer outage is reported as a stuck table, which then retries by itself.
        let retry = RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(20), ..RetryConfig::default() };
        Ok(match bucket {
            Bucket::S3(name) => {
                let mut builder = s3_builder(name, &properties).with_client_options(options).with_retry(retry);
                builder = match self.provider(&vended, s3_credential) {
                    Some(provider) => builder.with_credentials(provider),
                    None => aws::with_credentials(builder, &properties, &["s3"], &self.access)?,
                };
                Arc::new(builder.build().map_err(Error::bad_setting)?)
            }
            Bucket::Gcs(name) => {
                let own_identity = self.access.check_identity("GOOGLE_*");
                let blank = if own_identity.is_ok() {
                    GoogleCloudStorageBuilder::from_env()
                } else {
                    GoogleCloudStorageBuilder::new()
                };
                let mut builder = blank.with_bucket_name(name).with_client_options(options).with_retry(retry);
                if let Some(host) = get("gcs.service.host") {
                    builder = builder.with_base_url(&host);
                }
                if get("gcs.no-auth").is_some_and(|value| value == "true") {
                    properties.insert("gcs.oauth2.token".into(), String::new());
                }
                if let Some(provider) =
                    self.provider(&vended, gcs_credential).or_else(|| fixed(gcs_credential(&properties)))
                {
                    builder = builder.with_credentials(provider);
                } else {
                    own_identity.map_err(Error::bad_setting)?;
                }
                Arc::new(builder.build().map_err(Error::bad_setting)?)
            }
            Bucket::Azure { container, account } => {
                let own_identity = self.access.check_identity("AZURE_*");
                let blank =
                    if own_identity.is_ok() { MicrosoftAzureBuilder::from_env() } else { MicrosoftAzureBuilder::new() };
                let mut builder = azure_builder(blank, container, account, &properties)
                    .with_client_options(options)
                    .with_retry(retry);
                if let Some(provider) =
                    self.provider(&vended, azure_credential).or_else(|| fixed(azure_credential(&properties)))
                {
                    builder = builder.with_credentials(provider);
                } else if !has_azure_secret(&properties) {
                    own_identity.map_err(Error::bad_setting)?;
                }
                Arc::new(builder.build().map_err(Error::bad_setting)?)
            }
        })
    }

    fn provider<C: fmt::Debug + Send + Sync + 'static>(
        &self,
        vended: &Properties,
        extract: fn(&Properties) -> Option<C>,
    ) -> Option<Provider<C>> {
        extract(vended)?;
        Some(Arc::new(Renewing { source: self.vended.clone()?, extract }))
    }
}

type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;

fn fixed<C: fmt::Debug + Send + Sync + 'static>(credential: Option<C>) -> Option<Provider<C>> {
    Some(Arc::new(object_store::StaticCredentialProvider::new(credential?)))
}

fn s3_builder(bucket: &str, properties: &Properties) -> AmazonS3Builder {
    let mut builder =
        AmazonS3Builder::new().with_bucket_name(bucket).with_region(aws::region(properties, &["s3", "glue", "rest"]));
    let endpoint = properties
        .get("s3.endpoint")
        .cloned()
        .or_else(|| ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].iter().find_map(|name| std::env::var(name).ok()));
    let virtual_hosted = properties
        .get("s3.path-style-access")
        .map_or(endpoint.is_none() && !bucket.contains('.'), |value| value.eq_ignore_ascii_case("false"));
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(if virtual_hosted {
            endpoint.replacen("://", &format!("://{bucket}."), 1)
        } else {
            endpoint
        });
    }
    builder = match (properties.get("s3.sse.type").map(String::as_str), properties.get("s3.sse.key")) {
        (Some("kms"), Some(key)) => builder.with_sse_kms_encryption(key),
        (Some("dsse-kms"), Some(key)) => builder.with_dsse_kms_encryption(key),
        (Some("custom"), Some(key)) => builder.with_ssec_encryption(key),
        _ => builder,
    };
    builder.with_virtual_hosted_style_request(virtual_hosted)
}

fn has_azure_secret(properties: &Properties) -> bool {
    let has = |name: &str| properties.contains_key(name);
    has("adls.account-key")
        || has("adls.auth.shared-key.account.key")
        || (has("adls.tenant-id") && has("adls.client-id") && has("adls.client-secret"))
}

fn azure_builder(
    blank: MicrosoftAzureBuilder,
    container: &str,
    account: &str,
    properties: &Properties,
) -> MicrosoftAzureBuilder {
    let mut builder = blank.with_container_name(container);
    if !account.is_empty() {
        builder = builder.with_account(account);
    }
    for (name, value) in properties {
        builder = match name.as_str() {
            "adls.account-name" | "adls.auth.shared-key.account.name" if account.is_empty() => {
                builder.with_account(value)
            }
            "adls.account-key" | "adls.auth.shared-key.account.key" => builder.with_access_key(value),
            "adls.endpoint" => builder.with_endpoint(value.clone()),
            "adls.tenant-id" => builder.with_tenant_id(value),
            "adls.client-id" => builder.with_client_id(value),
            "adls.client-secret" => builder.with_client_secret(value),
            _ => builder,
        };
    }
    builder
}

fn s3_credential(properties: &Properties) -> Option<AwsCredential> {
    let get = |name: &str| properties.get(name).cloned();
    Some(AwsCredential {
        key_id: get("s3.access-key-id")?,
        secret_key: get("s3.secret-access-key")?,
        token: get("s3.session-token"),
    })
}

fn gcs_credential(properties: &Properties) -> Option<GcpCredential> {
    Some(GcpCredential { bearer: properties.get("gcs.oauth2.token")?.clone() })
}

fn azure_credential(properties: &Properties) -> Option<AzureCredential> {
    // A catalog names the token after the account: adls.sas-token.<account>.
    let sas = properties.iter().find(|(name, _)| *name == "adls.sas-token" || name.starts_with("adls.sas-token."));
    let sas = sas.map(|(_, token)| {
        AzureCredential::SASToken(
            url::form_urlencoded::parse(token.trim_start_matches('?').as_bytes()).into_owned().collect(),
        )
    });
    sas.or_else(|| properties.get("adls.token").cloned().map(AzureCredential::BearerToken))
}

/// Asks for the credentials at each request, so that even a long upload outlives them.
struct Renewing<C> {
    source: Arc<dyn VendedCredentials>,
    extract: fn(&Properties) -> Option<C>,
}

impl<C> fmt::Debug for Renewing<C> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("vended credentials")
    }
}

#[async_trait]
impl<C: Send + Sync> CredentialProvider for Renewing<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let credential = self.source.current().await.and_then(|properties| {
            (self.extract)(&properties).ok_or_else(|| Error::outage("the catalog stopped vending credentials"))
        });
        credential
            .map(Arc::new)
            .map_err(|error| object_store::Error::Generic { store: "catalog", source: Box::new(error) })
    }
}

fn failure(uri: &str, error: &object_store::Error) -> Error {
    let kind = match error {
        object_store::Error::NotFound { .. } => ErrorKind::Stale,
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => ErrorKind::Denied,
        _ => ErrorKind::Outage,
    };
    // The request's query can hold a SAS token, and S3 echoes a refused request in its answer.
    let cause = with_causes(error);
    let words: Vec<&str> = cause
        .split("</Message>")
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .map(|word| if word.starts_with("http") { word.split('?').next().unwrap_or(word) } else { word })
        .collect();
    Error::new(kind, format!("{uri}: {}", words.join(" ")))
}

#[async_trait]
impl Store for CloudStore {
    async fn write_if_absent(&self, uri: &str, bytes: Bytes) -> Result<bool> {
        let (client, path) = self.locate(uri).await?;
        match client.put_opts(&path, bytes.into(), object_store::PutMode::Create.into()).await {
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
        let (client, source) = self.locate(from).await?;
        let (_, target) = self.locate(to).await?;
        client.copy(&source, &target).await.map_err(|error| failure(from, &error))
    }

    async fn read(&self, uri: &str) -> Result<Bytes> {
        let (client, path) = self.locate(uri).await?;
        async { client.get(&path).await?.bytes().await }.await.map_err(|error| failure(uri, &error))
    }

    async fn read_ranges(&self, uri: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let (client, path) = self.locate(uri).await?;
        client.get_ranges(&path, ranges).await.map_err(|error| failure(uri, &error))
    }

    async fn create(&self, uri: &str) -> Result<Box<dyn Upload>> {
        let (client, path) = self.locate(uri).await?;
        let writer = BufWriter::with_capacity(client, path, PART_BYTES).with_max_concurrency(2);
        Ok(Box::new(CloudUpload { uri: uri.to_owned(), writer: Mutex::new(writer) }))
    }

    async fn delete(&self, uri: &str) -> Result<()> {
        let (client, path) = self.locate(uri).await?;
        match client.delete(&path).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(failure(uri, &error)),
        }
    }

    async fn list(&self, directory: &str) -> Result<Vec<Listed>> {
        let (client, path) = self.locate(directory).await?;
        let root = directory[..directory.len() - split(directory)?.1.len()].trim_end_matches('/');
        let listed = client.list(Some(&path)).map_ok(|object| Listed {
            uri: format!("{root}/{}", object.location),
            modified_ms: object.last_modified.timestamp_millis(),
        });
        listed.try_collect().await.map_err(|error| failure(directory, &error))
    }
}

struct CloudUpload {
    uri: String,
    /// Never contended: it only makes the upload `Sync`.
    writer: Mutex<BufWriter>,
}

#[async_trait]
impl Upload for CloudUpload {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.writer.get_mut().put(bytes).await.map_err(|error| failure(&self.uri, &error))
    }

    async fn finish(&mut self) -> Result<()> {
        self.writer.get_mut().shutdown().await.map_err(|error| match error.downcast::<object_store::Error>() {
            Ok(inner) => failure(&self.uri, &inner),
            Err(error) => Error::outage(format!("{}: {error}", self.uri)),
        })
    }
}
