//! What every catalog offers, and the answers that it gives.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use iceberg::spec::{FormatVersion, Schema, SnapshotReference, TableMetadata, UnboundPartitionSpec};
use iceberg::{TableRequirement, TableUpdate};
use serde::Deserialize;
use serde_json::Value;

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
            .or_else(|error| with_sources_for_void_fields(json).ok_or(error).and_then(serde_json::from_value))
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

/// Format version 1 keeps a dropped partition field as `void`, whose source can then be dropped too. The iceberg crate
/// refuses that. A void field is null whatever its source, so each such field gets a column that no void field has.
fn with_sources_for_void_fields(json: &[u8]) -> Option<Value> {
    let mut metadata: Value = serde_json::from_slice(json).ok()?;
    let current = metadata["schemas"].as_array().into_iter().flatten();
    let current = current.into_iter().find(|schema| schema["schema-id"] == metadata["current-schema-id"]);
    let schema: Schema = serde_json::from_value(current.unwrap_or(&metadata["schema"]).clone()).ok()?;
    let spec_id = metadata["default-spec-id"].clone();
    let spec = metadata["partition-specs"].as_array_mut()?.iter_mut().find(|spec| spec["spec-id"] == spec_id)?;
    let source_of = |field: &Value| field["source-id"].as_i64().and_then(|id| i32::try_from(id).ok());
    let mut voids: Vec<&mut Value> =
        spec["fields"].as_array_mut()?.iter_mut().filter(|field| field["transform"] == "void").collect();
    let taken: Vec<i32> = voids.iter().filter_map(|field| source_of(field)).collect();
    let mut free =
        schema.as_struct().fields().iter().filter(|own| own.field_type.is_primitive() && !taken.contains(&own.id));
    voids.retain(|field| source_of(field).is_some_and(|id| schema.field_by_id(id).is_none()));
    for field in voids {
        field["source-id"] = free.next()?.id.into();
    }
    Some(metadata)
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
    /// What the catalog said of a conflict.
    pub refusal: Option<Error>,
}

impl From<Outcome<Loaded>> for Response {
    fn from(outcome: Outcome<Loaded>) -> Self {
        Self { outcome, metadata_file: None, refusal: None }
    }
}

/// One table's part in a commit to several.
pub struct TableCommit<'a> {
    pub name: &'a TableName,
    pub base: &'a Loaded,
    pub requirements: Vec<TableRequirement>,
    pub updates: Vec<TableUpdate>,
}

/// The tables as they are afterwards, and the metadata files that were written. A catalog gives all of either, or none.
pub type JointResponse = (Outcome<Vec<Loaded>>, Vec<String>);

#[async_trait]
pub trait Catalog: Send + Sync {
    /// Tells this catalog from a copy of it.
    fn identity(&self) -> String;
    /// Why it cannot hold tables of format version 3, if that is known.
    fn lacks_version_3(&self) -> Option<&'static str> {
        None
    }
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
    /// Whether it has `commit_together`.
    fn is_atomic(&self) -> bool {
        false
    }
    /// One attempt, in which all tables change or none.
    async fn commit_together(&self, _commits: Vec<TableCommit<'_>>) -> Result<JointResponse> {
        Err(Error::stop("the catalog cannot commit to several tables at once"))
    }
    /// Whether it stores tags, and they hinder no maintenance of its own.
    fn takes_tags(&self) -> bool {
        true
    }
    /// Passes over the namespaces that the credentials may not list.
    async fn list(&self) -> Result<Vec<TableName>>;
    /// Fails where `list` would pass over a namespace.
    async fn list_all(&self) -> Result<Vec<TableName>> {
        self.list().await
    }
    /// Leaves the table's files. A table that is not there counts as dropped.
    async fn drop_table(&self, name: &TableName) -> Result<()> {
        Err(Error::bad_setting(format!("Frazil does not drop tables of this catalog; drop {name} with an engine")))
    }
    /// Whether it alone may delete its tables' files. It then has `purge_table` in place of `drop_table`.
    fn owns_files(&self) -> bool {
        false
    }
    /// Drops the table, and has the catalog delete its files. A table that is not there counts as dropped.
    async fn purge_table(&self, name: &TableName) -> Result<()> {
        Err(Error::stop(format!("the catalog cannot delete the files of {name}")))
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
