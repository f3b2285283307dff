//! Iceberg tables: reading and writing their files and manifests, evolving their schemas, and committing to them.
//!
//! It touches the catalog and the table's storage, and never Kafka. Every change to an existing table goes through the
//! driver in `commit`. Frazil's offsets are stored in the snapshot that holds their rows, so the two move atomically. A
//! `Table` shows the metadata as last loaded: other writers' commits appear only after a refresh or a commit.

mod alter;
mod avro_names;
mod chunks;
mod commit;
mod contents;
pub mod delete_files;
mod edit;
mod encoder;
mod encoding;
mod equality;
pub mod evolve;
mod field_mapping;
mod file_list;
pub mod hudi_names;
mod live;
mod manifest_writer;
mod manifests;
mod orc_file;
mod owner;
mod parquet_file;
pub mod partition;
pub mod profile;
mod read;
mod release;
pub mod rewrite;
pub mod state;
pub mod statistics;
mod stored_file;
mod summary;
mod type_rewrite;
mod write;

use std::str::FromStr;
use std::sync::Arc;

use iceberg::spec::{FormatVersion, SchemaRef, SnapshotRef, TableMetadata};

pub use self::alter::{AlterAttempts, Altered, check_version, fits_no_type};
pub use self::chunks::{EncodedFile, SharedRows};
pub use self::commit::{Change, Landed, Recorder, Writer, commit_together};
use self::commit::{Fate, fate_of_metadata_file};
pub use self::edit::{Edit, NewFile};
#[cfg(feature = "floor")]
pub use self::encoding::usual_properties;
pub use self::equality::equality_columns;
pub use self::field_mapping::NAME_MAPPING;
pub use self::file_list::FileList;
pub use self::live::{LiveFile, LiveRows, Slot};
use self::manifests::ManifestCache;
pub use self::manifests::{Contents, Entry, PartitionKey};
pub use self::read::{FileReader, Selection, runs_to_open, stored_fields};
use self::state::State;
pub use self::write::{Sharing, TableWriter, Written};
#[cfg(feature = "sql")]
pub use self::{
    field_mapping::FieldMapping,
    parquet_file::ParquetFile,
    read::{Footer, Format},
    stored_file::StoredFile,
};
use crate::catalog::metadata_file::{directory, metadata_directory};
use crate::catalog::{Catalog, Loaded, NewTable};
use crate::change::{Column, schema};
use crate::config::{TableName, TableSettings};
use crate::error::{Error, Result};
use crate::storage::{self, Store};

/// A table as last loaded, and the branch that Frazil works on.
#[derive(Clone)]
pub struct Table {
    pub name: TableName,
    /// The settings that this process was given for the table.
    given: Arc<TableSettings>,
    /// `given`, completed with the rules that the table stores.
    settings: Arc<TableSettings>,
    loaded: Loaded,
    catalog: Arc<dyn Catalog>,
    manifests: Arc<ManifestCache>,
    /// Older snapshots were dropped from `loaded` to save memory, so a commit needs a refresh first.
    is_history_released: bool,
    /// The snapshot that stands in for the branch's head, in a table that is only read.
    pinned: Option<i64>,
}

impl Table {
    fn new(catalog: &Arc<dyn Catalog>, name: &TableName, given: &Arc<TableSettings>, loaded: Loaded) -> Result<Self> {
        Ok(Self {
            name: name.clone(),
            given: given.clone(),
            settings: given.with_stored(&profile::rules(&loaded.metadata)?.unwrap_or_default())?,
            loaded,
            catalog: catalog.clone(),
            manifests: Arc::default(),
            is_history_released: false,
            pinned: None,
        })
    }

    pub async fn load(
        catalog: &Arc<dyn Catalog>,
        name: &TableName,
        given: &Arc<TableSettings>,
    ) -> Result<Option<Self>> {
        catalog.load(name, None).await?.map(|loaded| Self::new(catalog, name, given, loaded)).transpose()
    }

    /// The loser of a race to create a table gets the winner's.
    pub async fn create(
        catalog: &Arc<dyn Catalog>,
        name: &TableName,
        given: &Arc<TableSettings>,
        table: NewTable,
    ) -> Result<Self> {
        let response = catalog.create(name, table).await?;
        if let Some(loaded) = response.outcome.landed()? {
            return Self::new(catalog, name, given, loaded);
        }
        let winner = Self::load(catalog, name, given).await?.ok_or_else(|| {
            Error::stale(format!("the catalog neither creates nor finds {name}; is there a view of that name?"))
                .because(response.refusal)
        })?;
        let lost =
            response.metadata_file.filter(|file| fate_of_metadata_file(file, &winner.metadata_history()) == Fate::Lost);
        let _ = winner.delete_files(Vec::from_iter(lost)).await;
        Ok(winner)
    }

    pub async fn refresh(&mut self) -> Result<()> {
        match self.catalog.load(&self.name, (!self.is_history_released).then_some(&self.loaded)).await? {
            Some(loaded) if loaded.metadata.uuid() == self.metadata().uuid() => self.set_loaded(loaded)?,
            _ => return Err(Error::stale(format!("table {} was dropped", self.name))),
        }
        self.is_history_released = false;
        Ok(())
    }

    fn set_loaded(&mut self, loaded: Loaded) -> Result<()> {
        if loaded.metadata.properties().get(profile::RULES) != self.metadata().properties().get(profile::RULES) {
            self.settings = self.given.with_stored(&profile::rules(&loaded.metadata)?.unwrap_or_default())?;
        }
        self.loaded = loaded;
        Ok(())
    }

    /// The same table under other settings.
    pub fn with_settings(&self, given: &Arc<TableSettings>) -> Result<Self> {
        Ok(Self {
            is_history_released: self.is_history_released,
            ..Self::new(&self.catalog, &self.name, given, self.loaded.clone())?
        })
    }

    /// For reading an earlier snapshot as if it were the head.
    pub fn pinned_to(self, snapshot_id: i64) -> Self {
        Self { pinned: Some(snapshot_id), ..self }
    }

    /// Frazil would add plaintext files to an encrypted table.
    pub fn check_unencrypted(&self) -> Result<()> {
        profile::check_unencrypted(self.metadata().properties())
    }

    pub fn settings(&self) -> &Arc<TableSettings> {
        &self.settings
    }

    pub fn branch(&self) -> &str {
        self.settings.branch()
    }

    pub fn catalog(&self) -> &Arc<dyn Catalog> {
        &self.catalog
    }

    pub fn loaded(&self) -> &Loaded {
        &self.loaded
    }

    pub fn metadata(&self) -> &TableMetadata {
        &self.loaded.metadata
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.loaded.store
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata().current_schema()
    }

    pub fn columns(&self) -> Result<Vec<Column>> {
        schema::columns_of(self.schema())
    }

    /// Whether writing splits rows into partitions or sorts them, which works better on many at once.
    pub fn arranges_rows(&self) -> bool {
        !self.metadata().default_partition_spec().is_unpartitioned()
            || !self.metadata().default_sort_order().is_unsorted()
    }

    /// Whether its files can have a changelog file's rows in the order in which they came.
    pub fn may_copy_chunks(&self) -> bool {
        self.metadata().default_partition_spec().fields().is_empty() && !self.arranges_rows()
    }

    /// Whether files written with `schema` still read whole: a column that took a new id since would be null in them.
    pub fn has_fields_of(&self, schema: &SchemaRef) -> bool {
        schema.field_id_to_name_map().keys().all(|id| self.schema().field_by_id(*id).is_some())
    }

    /// Whether its data files are those of a Delta or Hudi table, which Frazil must leave as they are.
    pub fn is_translated(&self) -> bool {
        self.metadata().properties().contains_key(profile::TRANSLATED_FROM)
    }

    pub fn is_version_3(&self) -> bool {
        self.metadata().format_version() >= FormatVersion::V3
    }

    /// A branch that does not exist yet starts from the main one.
    pub fn head(&self) -> Option<&SnapshotRef> {
        if let Some(id) = self.pinned {
            return self.metadata().snapshot_by_id(id);
        }
        self.metadata().snapshot_for_ref(self.branch()).or(self.metadata().current_snapshot())
    }

    pub fn state(&self) -> Result<State> {
        self.state_at(self.head())
    }

    pub fn state_at(&self, snapshot: Option<&SnapshotRef>) -> Result<State> {
        state::find(self.metadata(), snapshot, self.branch())?.map_or_else(|| profile::origin(self.metadata()), Ok)
    }

    pub fn property<T: FromStr>(&self, name: &str) -> Option<T> {
        self.metadata().properties().get(name)?.trim().to_lowercase().parse().ok()
    }

    /// A file is committed only in the generation in which it was begun. So once that has risen, no file from before
    /// can still land, and all orphans may be deleted at once.
    pub fn generation(&self) -> u32 {
        self.property(profile::GENERATION).unwrap_or(0)
    }

    /// An edit that changes no file, and starts the next generation.
    pub fn next_generation(&self) -> Result<Edit> {
        let properties = [(profile::GENERATION.to_owned(), (self.generation() + 1).to_string())].into();
        Ok(Edit { state: self.state()?, keeps_rows: true, properties, ..Edit::default() })
    }

    pub fn row_group_bytes(&self) -> usize {
        self.property("write.parquet.row-group-size-bytes").unwrap_or(usize::MAX).min(self.settings.row_group_bytes)
    }

    pub fn target_file_bytes(&self) -> u64 {
        self.property("write.target-file-size-bytes").unwrap_or(512 << 20).max(1)
    }

    /// Partition values stay out of paths: manifests hold them, and no value can then make a bad one.
    fn new_data_path(&self, suffix: &str) -> String {
        format!("{}/{}{suffix}", self.data_directory(), crate::clock::new_uuid())
    }

    pub fn data_directory(&self) -> String {
        directory(self.metadata(), "write.data.path", "data")
    }

    pub fn metadata_directory(&self) -> String {
        metadata_directory(self.metadata())
    }

    /// Whether a file lies in the table's own directories. One that was imported from elsewhere may have other users.
    pub fn encloses(&self, uri: &str) -> bool {
        let directories = [self.metadata().location().to_owned(), self.data_directory(), self.metadata_directory()];
        // A translated table's source may lie wherever those properties point to.
        let own = if self.is_translated() { &directories[..1] } else { &directories };
        own.iter().any(|directory| storage::is_under(uri, directory))
    }
}
