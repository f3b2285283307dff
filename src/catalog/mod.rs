//! Catalogs: where a table's current metadata is found, and swapped.

mod glue;
mod interface;
pub mod metadata_file;
pub mod mirror;
mod rest;
mod sql;

use std::sync::Arc;

pub use self::interface::{Access, Catalog, Loaded, NewTable, Outcome, Response};
pub use self::sql::sqlite_identity;
use crate::config::{CatalogKind, Config};
use crate::error::Result;

pub async fn connect(config: &Config, access: Access) -> Result<Arc<dyn Catalog>> {
    Ok(match config.catalog.kind {
        CatalogKind::Sql => Arc::new(sql::SqlCatalog::connect(config, access).await?),
        CatalogKind::Rest => Arc::new(rest::RestCatalog::connect(&config.catalog).await?),
        CatalogKind::Glue => Arc::new(glue::GlueCatalog::new(&config.catalog)?),
    })
}
