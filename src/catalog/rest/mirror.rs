//! A REST catalog as a mirror. The protocol cannot move a pointer, so the table is registered again each time.

use async_trait::async_trait;
use reqwest::Method;
use serde_json::json;

use super::RestCatalog;
use crate::catalog::interface::{Catalog, Loaded, Outcome};
use crate::catalog::mirror::Mirror;
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::http::Answer;

impl RestCatalog {
    async fn register(&self, name: &TableName, location: &str, overwrite: bool) -> Result<Answer> {
        let url = self.client.url(&["namespaces", &self.client.namespace(&name.namespace), "register"]);
        let mut body = json!({"name": name.table, "metadata-location": location});
        if overwrite {
            body["overwrite"] = true.into();
        }
        self.client.call(Method::POST, url, Some(&body)).await
    }
}

#[async_trait]
impl Mirror for RestCatalog {
    async fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        Ok(self.client.load_table(name).await?.map(|answer| answer.metadata_location.unwrap_or_default()))
    }

    async fn point(&self, name: &TableName, from: Option<&str>, to: &Loaded) -> Result<Outcome<()>> {
        if from.is_none() {
            self.create_namespace(&name.namespace).await?;
        } else if self.pointer(name).await?.as_deref() != from {
            return Ok(Outcome::Conflict);
        }
        let mut answer = self.register(name, &to.location, from.is_some()).await?;
        // Servers that do not know `overwrite` ignore it or refuse it.
        if from.is_some() && matches!(answer.status.as_u16(), 400 | 406 | 409 | 501) {
            self.drop_table(name).await?;
            answer = self.register(name, &to.location, false).await?;
        }
        match answer.status.as_u16() {
            200..300 => Ok(Outcome::Committed(())),
            409 => Err(Error::stale(format!("{}; if this lasts, drop that entry without purging", answer.error()))),
            _ => Err(answer.error()),
        }
    }
}
