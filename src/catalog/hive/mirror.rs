//! Hive Metastore as a mirror, which can list Delta Lake and Hudi tables too.

use async_trait::async_trait;

use super::HiveCatalog;
use crate::catalog::interface::{Loaded, Outcome};
use crate::catalog::mirror::Mirror;
use crate::change::Column;
use crate::config::{PublishFormat, TableName};
use crate::error::{Error, Result};
use crate::storage::canonical_uri;

#[async_trait]
impl Mirror for HiveCatalog {
    async fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        Ok(self.entry(name).await?.map(|entry| entry.pointer().unwrap_or_default()))
    }

    async fn point(&self, name: &TableName, from: Option<&str>, to: &Loaded) -> Result<Outcome<()>> {
        match from {
            Some(from) => self.swap_pointer(name, from, to).await,
            None => self.add(name, self.new_entry(name, None).pointing_to(to)?).await,
        }
    }

    async fn described(&self, name: &TableName) -> Result<Option<String>> {
        Ok(self.entry(name).await?.filter(|entry| entry.pointer().is_none()).map(|entry| entry.location()))
    }

    async fn describe(&self, name: &TableName, format: PublishFormat, uri: &str, columns: &[Column]) -> Result<()> {
        let wanted = self.new_entry(name, Some(format)).describing(format, uri, columns);
        let outcome = match self.entry(name).await? {
            None => self.add(name, wanted).await?,
            Some(entry) if canonical_uri(&entry.location()) != canonical_uri(uri) || entry.pointer().is_some() => {
                return Err(Error::stop(format!("its entry {name} is another table; drop or rename that entry")));
            }
            Some(entry) if entry.columns() == wanted.columns() => return Ok(()),
            Some(_) => {
                let (name, uri, columns) = (name.clone(), uri.to_owned(), columns.to_vec());
                self.ask(move |hive| hive.replace(&name, None, false, |own| Ok(own.describing(format, &uri, &columns))))
                    .await?
            }
        };
        outcome.landed()?.ok_or_else(|| Error::stale(format!("its entry {name} changed meanwhile")))
    }
}
