//! A SQL catalog as a mirror.

use async_trait::async_trait;
use sqlx::Row;

use super::{SqlCatalog, failure};
use crate::catalog::interface::{Loaded, Outcome};
use crate::catalog::mirror::Mirror;
use crate::config::TableName;
use crate::error::Result;

#[async_trait]
impl Mirror for SqlCatalog {
    async fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        let condition = "AND table_namespace = $2 AND table_name = $3";
        let rows = self.select("metadata_location", condition, &[&name.namespace, &name.table]).await?;
        rows.first().map(|row| row.try_get::<String, _>(0).map_err(failure)).transpose()
    }

    async fn point(&self, name: &TableName, from: Option<&str>, to: &Loaded) -> Result<Outcome<()>> {
        match from {
            Some(from) => self.swap_pointer(name, from, &to.location).await,
            None => {
                self.add_namespace(name).await?;
                self.add_table(name, &to.location).await
            }
        }
    }
}
