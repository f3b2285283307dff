//! What every catalog offers, and the answers that it gives.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use iceberg::spec::{FormatVersion, Schema, SnapshotReference, TableMetadata, UnboundPartitionSpec};
use iceberg::{TableRequirement, TableUpdate};
use serde::Deserialize;

use crate::config::TableName;
use crate::error::{Error, Result};
use crate::storage::Store;

/// A table as the catalog had it at one moment.
#[derive(Clone)]
pub struct Loaded {
    pub metadata: Arc<TableMetadata>,
    /// Branches and tags, which `TableMetadata` does not give out.
    pub refs: Arc<BTreeMap<String, SnapshotReference>>,
    pub location: String,
    pub store: Arc<dyn Store>,
}

impl Loaded {
    pub fn parse(json: &[u8], location: String, store: Arc<dyn Store>) -> Result<Self> {
        let metadata = serde_json::from_slice(json)
            .map_err(|error| Error::stop(format!("{location} is not table metadata that Frazil can read: {error}")))?;
        Self::with_metadata(metadata, json, location, store)
    }

    pub fn with_metadata(
        metadata: TableMetadata,
        json: &[u8],
        location: String,
        store: Arc<dyn Store>,
    ) -> Result<Self> {
        #[derive(Deserialize)]
        struct Refs {
            refs: Option<BTreeMap<String, SnapshotReference>>,
        }
        let refs = serde_json::from_slice::<Refs>(json)?.refs.unwrap_or_default();
        Ok(Self { metadata: Arc::new(metadata), refs: Arc::new(refs), location, store })
    }
}

pub struct NewTable {
    pub schema: Schema,
    pub spec: UnboundPartitionSpec,
    pub version: FormatVersion,
    pub properties: HashMap<String, String>,
}

/// A catalog's answer to one attempt. A conflict or an error does not prove failure: a proxy may have repeated a
/// request that succeeded.
#[must_use]
pub enum Outcome<T> {
    Committed(T),
    Conflict,
    /// It may have landed, or may still: only a reload tells.
    Unknown(Error),
}

impl<T> Outcome<T> {
    /// `None` after a conflict. An unknown outcome becomes an outage, after which the caller starts from the stored
    /// state.
    pub fn landed(self) -> Result<Option<T>> {
        match self {
            Self::Committed(value) => Ok(Some(value)),
            Self::Conflict => Ok(None),
            Self::Unknown(cause) => Err(Error::outage(format!("a commit's outcome is unknown: {cause}"))),
        }
    }
}

/// A catalog's answer to a create or a commit. Only the `table` module draws conclusions from it.
pub struct Response {
    pub outcome: Outcome<Loaded>,
    /// The metadata file that was written for it, by a catalog that stores only pointers.
    pub metadata_file: Option<String>,
}

impl From<Outcome<Loaded>> for Response {
    fn from(outcome: Outcome<Loaded>) -> Self {
        Self { outcome, metadata_file: None }
    }
}

#[async_trait]
pub trait Catalog: Send + Sync {
    /// Tells this catalog from a copy of it.
    fn identity(&self) -> String;
    /// `known` is returned as it is where the table has not changed since.
    async fn load(&self, name: &TableName, known: Option<&Loaded>) -> Result<Option<Loaded>>;
    /// Creates the namespace too. A conflict means that someone else created the table.
    async fn create(&self, name: &TableName, table: NewTable) -> Result<Response>;
    /// One attempt, which never rebases.
    async fn commit(
        &self,
        name: &TableName,
        base: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response>;
    async fn list(&self) -> Result<Vec<TableName>>;
    /// Leaves the table's files. Only the demo drops tables, and only in a SQL catalog.
    async fn drop_table(&self, name: &TableName) -> Result<()> {
        Err(Error::bad_setting(format!("Frazil does not drop tables of this catalog; drop {name} with an engine")))
    }
    /// Where a new table of this name would be stored, if that can be told without creating anything.
    async fn planned_location(&self, name: &TableName) -> Result<Option<(String, Arc<dyn Store>)>>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Sets up a SQL catalog that does not exist yet.
    Create,
    Existing,
}
