//! Glue as a mirror, which can list Delta Lake and Hudi tables too.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::{GlueCatalog, Reply, comments_in, entry, glue_columns, metadata_location, table_input};
use crate::catalog::interface::{Loaded, Outcome};
use crate::catalog::listing;
use crate::catalog::mirror::Mirror;
use crate::change::Column;
use crate::config::{PublishFormat, TableName};
use crate::error::{Error, Result};

impl GlueCatalog {
    /// Creates the entry, or updates the version of it that `current` is.
    async fn put_table(&self, name: &TableName, current: Option<&Value>, input: Value) -> Result<Outcome<()>> {
        let mut body = json!({"DatabaseName": name.namespace, "TableInput": input});
        if let Some(current) = current {
            body["VersionId"] = current["VersionId"].clone();
            body["SkipArchive"] = true.into();
        } else if let Reply::NotFound = self.call("GetDatabase", json!({"Name": name.namespace})).await? {
            self.call("CreateDatabase", json!({"DatabaseInput": {"Name": name.namespace}})).await?;
        }
        Ok(match self.call(if current.is_some() { "UpdateTable" } else { "CreateTable" }, body).await? {
            Reply::Done(_) => Outcome::Committed(()),
            Reply::NotFound | Reply::Conflict => Outcome::Conflict,
        })
    }
}

/// What Athena and Spark look for, over what others have set on the entry.
fn published_input(name: &TableName, current: &Value, format: PublishFormat, uri: &str, columns: &[Column]) -> Value {
    let columns = glue_columns(listing::listed(columns, &comments_in(current)));
    let mut storage = json!({"Location": uri, "Columns": columns, "SerdeInfo": {"Parameters": {"path": uri}}});
    let mut parameters = current["Parameters"].as_object().cloned().unwrap_or_default();
    parameters
        .extend(listing::published_parameters(format).into_iter().map(|(name, value)| (name.into(), value.into())));
    if format == PublishFormat::Hudi {
        storage["InputFormat"] = listing::HUDI_INPUT_FORMAT.into();
        storage["OutputFormat"] = listing::PARQUET_OUTPUT_FORMAT.into();
        storage["SerdeInfo"]["SerializationLibrary"] = listing::PARQUET_SERDE.into();
    }
    entry(name, current, parameters, storage)
}

/// Glue keeps names in lower case.
fn columns_in(table: &Value) -> Vec<String> {
    let columns = table["StorageDescriptor"]["Columns"].as_array().into_iter().flatten();
    columns.map(|column| format!("{} {}", column["Name"], column["Type"]).to_lowercase()).collect()
}

#[async_trait]
impl Mirror for GlueCatalog {
    async fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        Ok(self.get_table(name).await?.map(|table| metadata_location(&table).unwrap_or_default().to_owned()))
    }

    async fn point(&self, name: &TableName, from: Option<&str>, to: &Loaded) -> Result<Outcome<()>> {
        let current = self.get_table(name).await?;
        if current.as_ref().map(|table| metadata_location(table).unwrap_or_default()) != from {
            return Ok(Outcome::Conflict);
        }
        let input = table_input(name, &current.clone().unwrap_or_default(), to)?;
        self.put_table(name, current.as_ref(), input).await
    }

    async fn described(&self, name: &TableName) -> Result<Option<String>> {
        let entry = self.get_table(name).await?.filter(|table| metadata_location(table).is_none());
        Ok(entry.and_then(|table| table["StorageDescriptor"]["Location"].as_str().map(String::from)))
    }

    async fn describe(&self, name: &TableName, format: PublishFormat, uri: &str, columns: &[Column]) -> Result<()> {
        let current = self.get_table(name).await?;
        let input = published_input(name, &current.clone().unwrap_or_default(), format, uri, columns);
        if let Some(current) = &current {
            if current["StorageDescriptor"]["Location"] != uri || metadata_location(current).is_some() {
                return Err(Error::stop(format!("its entry {name} is another table; drop or rename that entry")));
            }
            if columns_in(current) == columns_in(&input) {
                return Ok(());
            }
        }
        let landed = self.put_table(name, current.as_ref(), input).await?.landed()?;
        landed.ok_or_else(|| Error::stale(format!("its entry {name} changed meanwhile")))
    }
}
