//! Keeps a table's entries in the mirror catalogs current.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::location;
use super::log_position::LogPosition;
use crate::catalog::metadata_file;
use crate::catalog::mirror::{self, Mirror};
use crate::config::{Config, MirrorSettings, PublishFormat, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::canonical_uri;
use crate::table::Table;

/// One connection to each mirror, made when a table first needs it.
pub struct Mirrors {
    config: Arc<Config>,
    connections: Vec<OnceCell<Arc<dyn Mirror>>>,
}

impl Mirrors {
    pub fn new(config: Arc<Config>) -> Self {
        Self { connections: config.mirrors.iter().map(|_| OnceCell::new()).collect(), config }
    }

    pub fn lists(&self, table: &TableName) -> bool {
        self.config.mirrors.iter().any(|settings| settings.lists(table))
    }

    /// One mirror that fails does not hold back the others.
    pub async fn update(&self, table: &mut Table) -> Result<()> {
        let mut outcome = Ok(());
        for (settings, connection) in self.config.mirrors.iter().zip(&self.connections) {
            if !settings.lists(&table.name) {
                continue;
            }
            let updated = match self.connect(settings, connection).await {
                Ok(mirror) => update(&*mirror, settings, table).await,
                Err(error) => Err(error),
            };
            outcome = outcome.and(updated.map_err(|error| error.at(format!("mirror catalog {}", settings.name))));
        }
        outcome
    }

    /// Removes the entries that are this table's, and leaves any other of the same name.
    pub async fn remove(&self, table: &Table) -> Result<()> {
        for (settings, connection) in self.config.mirrors.iter().zip(&self.connections) {
            if settings.lists(&table.name) {
                let removed = async { remove(&*self.connect(settings, connection).await?, settings, table).await };
                removed.await.map_err(|error| error.at(format!("mirror catalog {}", settings.name)))?;
            }
        }
        Ok(())
    }

    async fn connect(&self, settings: &MirrorSettings, known: &OnceCell<Arc<dyn Mirror>>) -> Result<Arc<dyn Mirror>> {
        if let Some(mirror) = known.get() {
            return Ok(mirror.clone());
        }
        let mirror = mirror::connect(&self.config, &settings.catalog).await?;
        // Another table may have connected meanwhile, and either connection will do.
        let _ = known.set(mirror.clone());
        Ok(mirror)
    }
}

async fn update(mirror: &dyn Mirror, settings: &MirrorSettings, table: &mut Table) -> Result<()> {
    if settings.iceberg {
        point(mirror, table).await?;
    }
    for &format in &settings.published {
        if table.settings().publish.contains(&format) || LogPosition::read(table, format).await?.visible.is_some() {
            let name = published_name(table, format);
            mirror.describe(&name, format, &location(table, format), &table.columns()?).await?;
        }
    }
    Ok(())
}

async fn remove(mirror: &dyn Mirror, settings: &MirrorSettings, table: &Table) -> Result<()> {
    for &format in &settings.published {
        let (name, own) = (published_name(table, format), canonical_uri(&location(table, format)));
        if mirror.described(&name).await?.is_some_and(|uri| canonical_uri(&uri) == own) {
            mirror.drop_table(&name).await?;
        }
    }
    if settings.iceberg
        && let Some(uri) = mirror.pointer(&table.name).await?
        && is_earlier_version(table, &uri).await?
    {
        mirror.drop_table(&table.name).await?;
    }
    Ok(())
}

fn published_name(table: &Table, format: PublishFormat) -> TableName {
    TableName::new(&table.name.namespace, &format!("{}_{}", table.name.table, format.name()))
}

fn directory_of(uri: &str) -> Option<String> {
    uri.rsplit_once('/').map(|(directory, _)| canonical_uri(directory))
}

/// Whether the metadata file is one that the table has had.
async fn is_earlier_version(table: &Table, uri: &str) -> Result<bool> {
    let history = table.metadata_history();
    if history.iter().any(|own| canonical_uri(own) == canonical_uri(uri)) {
        return Ok(true);
    }
    if directory_of(uri) != directory_of(&table.loaded().location) {
        return Ok(false);
    }
    match metadata_file::read(table.store(), uri.to_owned(), None).await {
        // The table deletes its old ones.
        Err(error) if error.kind == ErrorKind::Stale => Ok(true),
        other => {
            let (other, own) = (other?.metadata, table.metadata());
            let oldest_ms = own.metadata_log().first().map_or(own.last_updated_ms(), |log| log.timestamp_ms);
            Ok(other.uuid() == own.uuid() && other.last_updated_ms() <= oldest_ms)
        }
    }
}

async fn point(mirror: &dyn Mirror, table: &mut Table) -> Result<()> {
    let from = mirror.pointer(&table.name).await?;
    if from.as_ref() == Some(&table.loaded().location) {
        return Ok(());
    }
    // Loaded after the entry was read, so the entry never goes back, even if the mirror is the table's own catalog.
    table.refresh().await?;
    let to = table.loaded();
    if to.location.is_empty() {
        return Err(Error::stop("the table's own catalog names no metadata file to point to"));
    }
    match from.as_deref() {
        Some(from) if from == to.location => Ok(()),
        Some(from) if !is_earlier_version(table, from).await? => Err(Error::stop(format!(
            "its entry {} is another table, or has commits of its own; drop or rename that entry",
            table.name
        ))),
        from => {
            let landed = mirror.point(&table.name, from, to).await?.landed()?;
            landed.ok_or_else(|| Error::stale("its entry changed meanwhile"))
        }
    }
}
