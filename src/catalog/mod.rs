//! The SQL, REST, Glue and Hive catalogs, which find a table's current metadata and replace it atomically.
//!
//! It touches the catalog's database or service, and reads and writes metadata files. A commit is one attempt that
//! never rebases. Its answer is passed on as committed, conflict or unknown, and the commit driver finds out what
//! really happened. The only files deleted here are metadata files that have left the log after a confirmed commit.

mod glue;
mod hive;
mod identity;
mod interface;
mod listing;
pub mod metadata_file;
pub mod mirror;
#[cfg(feature = "sql")]
mod one_table;
mod rest;
mod sql;

use std::sync::Arc;

pub use self::interface::{Access, Catalog, Loaded, NewTable, Outcome, Response, TableCommit};
#[cfg(feature = "sql")]
pub use self::one_table::of_one_table;
pub use self::sql::sqlite_identity;
use crate::config::{CatalogKind, Config};
use crate::error::Result;

pub async fn connect(config: &Config, access: Access) -> Result<Arc<dyn Catalog>> {
    Ok(match config.catalog.kind {
        CatalogKind::Sql => Arc::new(sql::SqlCatalog::connect(config, access).await?),
        CatalogKind::Rest => Arc::new(rest::RestCatalog::connect(&config.catalog).await?),
        CatalogKind::Glue => Arc::new(glue::GlueCatalog::new(&config.catalog).await?),
        CatalogKind::Hive => Arc::new(hive::HiveCatalog::new(&config.catalog)?),
    })
}
