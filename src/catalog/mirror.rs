//! Catalogs that list a table for reading, while another one takes its commits.

use std::sync::Arc;

use async_trait::async_trait;

use super::interface::{Access, Catalog, Loaded, Outcome};
use super::{glue, hive, rest, sql};
use crate::change::Column;
use crate::config::{CatalogKind, CatalogSettings, Config, PublishFormat, TableName};
use crate::error::{Error, Result};

#[async_trait]
pub trait Mirror: Catalog {
    /// The metadata file that its entry points to, if it has an entry.
    async fn pointer(&self, name: &TableName) -> Result<Option<String>>;
    /// A conflict means that the entry no longer points to `from`.
    async fn point(&self, name: &TableName, from: Option<&str>, to: &Loaded) -> Result<Outcome<()>>;
    /// Lists a table of another format, whose readers find its current version by themselves.
    async fn describe(&self, name: &TableName, format: PublishFormat, _uri: &str, _columns: &[Column]) -> Result<()> {
        Err(Error::bad_setting(format!("this catalog cannot list {name} as a {format} table")))
    }
    /// The location of an entry that is not an Iceberg table.
    async fn described(&self, _name: &TableName) -> Result<Option<String>> {
        Ok(None)
    }
}

pub async fn connect(config: &Config, settings: &CatalogSettings) -> Result<Arc<dyn Mirror>> {
    Ok(match settings.kind {
        CatalogKind::Sql => {
            let mut own = config.clone();
            own.catalog = settings.clone();
            Arc::new(sql::SqlCatalog::connect(&own, Access::Create).await?)
        }
        CatalogKind::Rest => Arc::new(rest::RestCatalog::connect(settings).await?),
        CatalogKind::Glue => Arc::new(glue::GlueCatalog::new(settings).await?),
        CatalogKind::Hive => Arc::new(hive::HiveCatalog::new(settings)?),
    })
}
