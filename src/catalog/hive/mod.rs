//! Hive Metastore over Thrift, with entries as Iceberg's HiveCatalog makes them.

mod connections;
mod entry;
mod lock;
mod metastore;
mod mirror;
mod structs;

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};

use self::connections::Connections;
use self::entry::Entry;
use self::metastore::Metastore;
use super::interface::{Catalog, Loaded, NewTable, Outcome, Response};
use super::metadata_file;
use crate::clock;
use crate::config::{CatalogSettings, PublishFormat, TableName, portable, thrift_addresses};
use crate::error::{Error, Result};
use crate::storage::{AnyStore, RecentFiles, Store, directory_uri};

pub struct HiveCatalog {
    metastore: Arc<Metastore>,
    identity: String,
    warehouse: Option<String>,
    /// Unless a table's own property says otherwise.
    takes_locks: bool,
    store: Arc<dyn Store>,
}

fn is_on(flag: &str) -> bool {
    !flag.eq_ignore_ascii_case("false")
}

impl HiveCatalog {
    pub fn new(settings: &CatalogSettings) -> Result<Self> {
        let addresses = thrift_addresses(settings.uri.as_deref().unwrap_or_default()).map_err(Error::bad_setting)?;
        // The order of the addresses makes no other catalog.
        let least = format!("thrift://{}", addresses.iter().min().map_or("", String::as_str));
        Ok(Self {
            identity: super::identity::of_address(settings, &least, None),
            metastore: Arc::new(Metastore(Connections::new(addresses, settings.properties.get("ugi")))),
            warehouse: settings.warehouse.as_deref().map(directory_uri),
            takes_locks: settings.properties.get("iceberg.engine.hive.lock-enabled").is_none_or(|flag| is_on(flag)),
            store: Arc::new(AnyStore::new(
                settings.properties.clone(),
                None,
                &settings.access,
                RecentFiles::new(settings.recent_bytes),
            )),
        })
    }

    /// The work goes on if the caller is cancelled, so a lock that it takes is released.
    async fn ask<T: Send + 'static>(&self, work: impl FnOnce(&Metastore) -> Result<T> + Send + 'static) -> Result<T> {
        let metastore = self.metastore.clone();
        tokio::task::spawn_blocking(move || work(&metastore)).await?
    }

    async fn entry(&self, name: &TableName) -> Result<Option<Entry>> {
        let name = name.clone();
        self.ask(move |hive| hive.entry(&name)).await
    }

    fn new_entry(&self, name: &TableName, format: Option<PublishFormat>) -> Entry {
        Entry::new(name, format, self.metastore.0.user(), clock::now_ms())
    }

    fn database_in_warehouse(&self, name: &TableName) -> Option<String> {
        self.warehouse.as_ref().map(|warehouse| format!("{warehouse}/{}.db", portable(&name.namespace)))
    }

    async fn add_database(&self, name: &TableName) -> Result<()> {
        let (database, location) = (name.namespace.clone(), self.database_in_warehouse(name));
        self.ask(move |hive| hive.create_database(&database, location.as_deref())).await
    }

    async fn add(&self, name: &TableName, entry: Entry) -> Result<Outcome<()>> {
        self.add_database(name).await?;
        let name = name.clone();
        self.ask(move |hive| hive.create(&name, entry)).await
    }

    async fn swap_pointer(&self, name: &TableName, from: &str, to: &Loaded) -> Result<Outcome<()>> {
        let takes_lock =
            to.metadata.properties().get("engine.hive.lock-enabled").map_or(self.takes_locks, |flag| is_on(flag));
        let (name, from, to) = (name.clone(), from.to_owned(), to.clone());
        self.ask(move |hive| hive.replace(&name, Some(&from), takes_lock, |entry| entry.pointing_to(&to))).await
    }

    /// `warehouse` comes first, since every database has a location, often one that only the metastore can reach.
    async fn location(&self, name: &TableName) -> Result<Option<String>> {
        let database = name.namespace.clone();
        let root = match self.database_in_warehouse(name) {
            None => self.ask(move |hive| hive.database_location(&database)).await?,
            root => root,
        };
        let root = root.filter(|root| !root.is_empty());
        Ok(root.map(|root| format!("{}/{}", directory_uri(&root), portable(&name.table))))
    }
}

#[async_trait]
impl Catalog for HiveCatalog {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    async fn load(&self, name: &TableName, known: Option<&Loaded>) -> Result<Option<Loaded>> {
        let Some(entry) = self.entry(name).await? else { return Ok(None) };
        let location =
            entry.pointer().ok_or_else(|| Error::stop(format!("Hive's table {name} is not an Iceberg table")))?;
        metadata_file::read(&self.store, location, known).await.map(Some)
    }

    async fn create(&self, name: &TableName, table: NewTable) -> Result<Response> {
        self.add_database(name).await?;
        let location = self.location(name).await?.ok_or_else(|| {
            Error::bad_setting(format!("Hive's database {} has no location; set `catalog.warehouse`", name.namespace))
        })?;
        let staged = metadata_file::stage_first(&self.store, location, table).await?;
        let added = self.add(name, self.new_entry(name, None).pointing_to(&staged.loaded)?).await?;
        Ok(staged.after_swap(added).await)
    }

    async fn commit(
        &self,
        name: &TableName,
        base: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response> {
        let Some(staged) = metadata_file::stage_next(base, &requirements, updates).await? else {
            return Ok(Outcome::Conflict.into());
        };
        let swap = self.swap_pointer(name, &base.location, &staged.loaded).await?;
        Ok(staged.after_swap(swap).await)
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        self.ask(|hive| hive.iceberg_tables(false)).await
    }

    async fn list_all(&self) -> Result<Vec<TableName>> {
        self.ask(|hive| hive.iceberg_tables(true)).await
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        let name = name.clone();
        self.ask(move |hive| hive.drop_table(&name)).await
    }

    async fn planned_location(&self, name: &TableName) -> Result<Option<(String, Arc<dyn Store>)>> {
        Ok(self.location(name).await?.map(|location| (location, self.store.clone())))
    }
}
