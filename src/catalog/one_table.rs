//! Stands in for the catalog of a table that is read by its metadata file.

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};

use super::interface::{Catalog, Loaded, NewTable, Response};
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::storage::Store;

struct OneTable(Loaded);

/// It gives that table for any name, and takes no commit.
pub fn of_one_table(loaded: Loaded) -> Arc<dyn Catalog> {
    Arc::new(OneTable(loaded))
}

#[async_trait]
impl Catalog for OneTable {
    fn identity(&self) -> String {
        self.0.location.clone()
    }

    async fn load(&self, _: &TableName, _: Option<&Loaded>) -> Result<Option<Loaded>> {
        Ok(Some(self.0.clone()))
    }

    async fn create(&self, name: &TableName, _: NewTable) -> Result<Response> {
        Err(Error::stop(format!("{name} cannot be created without a catalog")))
    }

    async fn commit(
        &self,
        name: &TableName,
        _: &Loaded,
        _: Vec<TableRequirement>,
        _: Vec<TableUpdate>,
    ) -> Result<Response> {
        Err(Error::stop(format!("{name} cannot be changed without its catalog")))
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        Ok(Vec::new())
    }

    async fn planned_location(&self, _: &TableName) -> Result<Option<(String, Arc<dyn Store>)>> {
        Ok(None)
    }
}
