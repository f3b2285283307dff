//! Metadata files, for catalogs that store only a pointer to them.

use std::io::Read;
use std::sync::Arc;

use iceberg::spec::{SortOrder, TableMetadata, TableMetadataBuilder};
use iceberg::{TableRequirement, TableUpdate};

use super::interface::{Loaded, NewTable, Outcome, Response};
use crate::clock;
use crate::config::{TableName, portable};
use crate::error::{Error, Result};
use crate::storage::{Store, is_under};

/// Names are reduced to letters, digits and `_`, so that none can lead outside the warehouse.
pub fn table_location(warehouse: &str, name: &TableName) -> String {
    format!("{warehouse}/{}/{}", portable(&name.namespace), portable(&name.table))
}

/// The number at the start of a metadata file's name, which each commit raises by one.
pub fn version_of(uri: &str) -> Option<u64> {
    uri.rsplit('/').next()?.split('-').next()?.parse().ok()
}

pub async fn read(store: &Arc<dyn Store>, location: String, known: Option<&Loaded>) -> Result<Loaded> {
    if let Some(known) = known.filter(|known| known.location == location) {
        return Ok(known.clone());
    }
    let mut json = store.read(&location).await?;
    if json.starts_with(&[0x1F, 0x8B]) {
        let mut plain = Vec::new();
        flate2::read::GzDecoder::new(&json[..])
            .read_to_end(&mut plain)
            .map_err(|error| Error::stop(format!("{location}: {error}")))?;
        json = plain.into();
    }
    Loaded::parse(&json, location, store.clone())
}

/// A metadata file that is written, and that the catalog does not point to yet.
pub struct Staged {
    pub loaded: Loaded,
    superseded: Vec<String>,
}

async fn write(
    store: &Arc<dyn Store>,
    metadata: TableMetadata,
    version: u64,
    superseded: Vec<String>,
) -> Result<Staged> {
    let location = format!("{}/{version:05}-{}.metadata.json", metadata_directory(&metadata), clock::new_uuid());
    let json = bytes::Bytes::from(serde_json::to_vec(&metadata)?);
    store.write(&location, json.clone()).await?;
    Ok(Staged { loaded: Loaded::with_metadata(metadata, &json, location, store.clone())?, superseded })
}

pub async fn stage_first(store: &Arc<dyn Store>, location: String, table: NewTable) -> Result<Staged> {
    let builder = TableMetadataBuilder::new(
        table.schema,
        table.spec,
        SortOrder::unsorted_order(),
        location,
        table.version,
        table.properties,
    )?;
    write(store, builder.assign_uuid(clock::new_uuid()).build()?.metadata, 0, Vec::new()).await
}

/// `None` where a requirement fails.
pub async fn stage_next(
    base: &Loaded,
    requirements: &[TableRequirement],
    updates: Vec<TableUpdate>,
) -> Result<Option<Staged>> {
    if requirements.iter().any(|requirement| requirement.check(Some(&base.metadata)).is_err()) {
        return Ok(None);
    }
    let builder = TableMetadata::clone(&base.metadata).into_builder(Some(base.location.clone()));
    let built = updates.into_iter().try_fold(builder, |builder, update| update.apply(builder))?.build()?;
    let deletes_old = built
        .metadata
        .properties()
        .get("write.metadata.delete-after-commit.enabled")
        .is_some_and(|value| value.eq_ignore_ascii_case("true"));
    // A table that was registered from elsewhere has its first metadata files there, and they may still be in use.
    let directory = metadata_directory(&built.metadata);
    let expired = built.expired_metadata_logs.into_iter().map(|log| log.metadata_file);
    let superseded = expired.filter(|uri| deletes_old && is_under(uri, &directory)).collect();
    write(
        &base.store,
        built.metadata,
        version_of(&base.location).map_or(0, |version| version.saturating_add(1)),
        superseded,
    )
    .await
    .map(Some)
}

impl Staged {
    /// Deletes the metadata files that have left the log. One that stays is an orphan.
    pub async fn has_landed(self) -> Loaded {
        for location in &self.superseded {
            let _ = self.loaded.store.delete(location).await;
        }
        self.loaded
    }

    pub async fn after_swap(self, swap: Outcome<()>) -> Response {
        let metadata_file = Some(self.loaded.location.clone());
        let outcome = match swap {
            Outcome::Committed(()) => Outcome::Committed(self.has_landed().await),
            Outcome::Conflict => Outcome::Conflict,
            Outcome::Unknown(cause) => Outcome::Unknown(cause),
        };
        Response { outcome, metadata_file, refusal: None }
    }
}

pub fn directory(metadata: &TableMetadata, property: &str, default: &str) -> String {
    let configured = metadata.properties().get(property).map(|path| path.trim_end_matches('/').to_owned());
    configured.unwrap_or_else(|| format!("{}/{default}", metadata.location().trim_end_matches('/')))
}

pub fn metadata_directory(metadata: &TableMetadata) -> String {
    directory(metadata, "write.metadata.path", "metadata")
}
