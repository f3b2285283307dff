//! Tells a Delta table from a Hudi table.

use crate::config::PublishFormat;
use crate::error::{ErrorKind, Result};
use crate::storage::Store;

/// Tools that convert between formats leave several in one directory.
pub async fn detect(store: &dyn Store, location: &str) -> Result<Vec<PublishFormat>> {
    let mut found = Vec::new();
    if !store.list(&format!("{location}/_delta_log")).await?.is_empty() {
        found.push(PublishFormat::Delta);
    }
    match store.read(&format!("{location}/.hoodie/hoodie.properties")).await {
        Ok(_) => found.push(PublishFormat::Hudi),
        Err(error) if error.kind == ErrorKind::Stale => {}
        Err(error) => return Err(error),
    }
    Ok(found)
}
