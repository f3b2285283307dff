//! AWS Glue's own API. A commit is conditional on the table's `VersionId`.

mod mirror;

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};
use serde_json::{Map, Value, json};

use super::interface::{Catalog, Loaded, NewTable, Outcome, Response};
use super::listing::{self, Comments, ListedColumn};
use super::metadata_file::{self, Staged, table_location};
use crate::config::{CatalogSettings, TableName, portable};
use crate::error::{Error, ErrorKind, Result};
use crate::http;
use crate::storage::{AnyStore, AwsSigner, RecentFiles, Store, aws_endpoint, directory_uri};

pub struct GlueCatalog {
    http: reqwest::Client,
    endpoint: String,
    identity: String,
    signer: AwsSigner,
    catalog_id: Option<String>,
    warehouse: Option<String>,
    store: Arc<dyn Store>,
}

/// Glue's answer, or one of the refusals that the caller expects.
enum Reply {
    Done(Value),
    NotFound,
    Conflict,
}

impl GlueCatalog {
    pub async fn new(settings: &CatalogSettings) -> Result<Self> {
        let properties = &settings.properties;
        let signer = AwsSigner::new(properties, "glue", "glue", &settings.access).await?;
        let named = properties.get("glue.endpoint").or(settings.uri.as_ref()).cloned();
        let regional = format!("https://glue.{}.amazonaws.com", signer.region);
        let endpoint = named.clone().or(aws_endpoint(properties, "glue").await?).unwrap_or_else(|| regional.clone());
        let catalog_id = properties.get("glue.id").cloned();
        Ok(Self {
            http: http::client(properties.get("ssl.ca-file").map(String::as_str))?,
            // An endpoint from the environment, such as a private one, leads to the region's own catalog.
            identity: super::identity::of_address(settings, &named.unwrap_or(regional), catalog_id.as_deref()),
            endpoint,
            signer,
            catalog_id,
            warehouse: settings.warehouse.as_deref().map(directory_uri),
            store: Arc::new(AnyStore::new(
                properties.clone(),
                None,
                &settings.access,
                RecentFiles::new(settings.recent_bytes),
            )),
        })
    }

    async fn call(&self, action: &str, mut body: Value) -> Result<Reply> {
        if let Some(id) = &self.catalog_id {
            body["CatalogId"] = id.as_str().into();
        }
        let send = || async {
            let request = self
                .http
                .post(&self.endpoint)
                .header("content-type", "application/x-amz-json-1.1")
                .header("x-amz-target", format!("AWSGlue.{action}"));
            let mut request = http::build(request.body(body.to_string()))?;
            self.signer.sign(&mut request).await?;
            http::send(&self.http, request).await
        };
        let answer = if action.starts_with("Get") { http::with_retries(send).await } else { send().await }?;
        if answer.status.is_success() {
            return Ok(Reply::Done(answer.json()));
        }
        let (exception, kind) = answer.aws_exception().unwrap_or((String::new(), answer.error().kind));
        match exception.trim_end_matches("Exception") {
            "EntityNotFound" => Ok(Reply::NotFound),
            "AlreadyExists" | "ConcurrentModification" | "VersionMismatch" => Ok(Reply::Conflict),
            _ => Err(Error::new(kind, format!("Glue's {action}: {exception} {}", answer.error()))),
        }
    }

    async fn get_table(&self, name: &TableName) -> Result<Option<Value>> {
        match self.call("GetTable", json!({"DatabaseName": name.namespace, "Name": name.table})).await? {
            Reply::Done(mut answer) => Ok(Some(answer["Table"].take())),
            _ => Ok(None),
        }
    }

    async fn swap(&self, action: &str, body: Value, staged: Staged) -> Result<Response> {
        let swap = match self.call(action, body).await {
            Ok(Reply::Done(_)) => Outcome::Committed(()),
            Ok(_) => Outcome::Conflict,
            Err(error) if error.kind == ErrorKind::Outage => Outcome::Unknown(error),
            Err(error) => return Err(error),
        };
        Ok(staged.after_swap(swap).await)
    }

    async fn pages(&self, action: &str, mut body: Value, member: &str) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        while let Reply::Done(page) = self.call(action, body.clone()).await? {
            items.extend(page[member].as_array().into_iter().flatten().cloned());
            let Some(token) = page["NextToken"].as_str().filter(|token| !token.is_empty()) else { break };
            body["NextToken"] = token.into();
        }
        Ok(items)
    }

    async fn tables(&self, needs_all: bool) -> Result<Vec<TableName>> {
        let mut tables = Vec::new();
        for database in self.pages("GetDatabases", json!({}), "DatabaseList").await? {
            let namespace = database["Name"].as_str().unwrap_or_default();
            let found = match self.pages("GetTables", json!({"DatabaseName": namespace}), "TableList").await {
                Err(error) if error.kind == ErrorKind::Denied && !needs_all => continue,
                found => found?,
            };
            tables.extend(
                found
                    .iter()
                    .filter(|table| metadata_location(table).is_some())
                    .filter_map(|table| Some(TableName::new(namespace, table["Name"].as_str()?))),
            );
        }
        Ok(tables)
    }

    async fn location(&self, name: &TableName) -> Result<String> {
        if let Reply::Done(answer) = self.call("GetDatabase", json!({"Name": name.namespace})).await?
            && let Some(root) = answer["Database"]["LocationUri"].as_str().filter(|root| !root.is_empty())
        {
            return Ok(format!("{}/{}", directory_uri(root), portable(&name.table)));
        }
        let warehouse = self.warehouse.as_ref().ok_or_else(|| {
            Error::bad_setting("Glue needs `catalog.warehouse`, such as \"s3://bucket/lake\", to place new tables")
        })?;
        Ok(table_location(warehouse, name))
    }
}

/// Keeps what others have set on the table, and shows the current columns to those who browse Glue.
fn table_input(name: &TableName, current: &Value, loaded: &Loaded) -> Result<Value> {
    let mut parameters = current["Parameters"].as_object().cloned().unwrap_or_default();
    if let Some(previous) = parameters.insert("metadata_location".into(), loaded.location.as_str().into()) {
        parameters.insert("previous_metadata_location".into(), previous);
    }
    parameters.insert("table_type".into(), "ICEBERG".into());
    let columns = glue_columns(listing::iceberg_columns(&loaded.metadata, comments_in(current))?);
    Ok(entry(name, current, parameters, json!({"Location": loaded.metadata.location(), "Columns": columns})))
}

fn entry(name: &TableName, current: &Value, parameters: Map<String, Value>, storage: Value) -> Value {
    let mut input = json!({"Name": name.table, "TableType": "EXTERNAL_TABLE", "Parameters": parameters, "StorageDescriptor": storage});
    for kept in ["Description", "Owner"].into_iter().filter(|kept| current[kept].is_string()) {
        input[kept] = current[kept].clone();
    }
    input
}

fn comments_in(table: &Value) -> Comments {
    let columns = table["StorageDescriptor"]["Columns"].as_array().into_iter().flatten();
    columns
        .filter_map(|own| Some((own["Name"].as_str()?.to_lowercase(), own["Comment"].as_str()?.to_owned())))
        .collect()
}

fn glue_columns(columns: Vec<ListedColumn>) -> Vec<Value> {
    let column = |column: ListedColumn| {
        let mut listed = json!({"Name": column.name, "Type": column.kind});
        if let Some(id) = column.id {
            listed["Parameters"] = json!({"iceberg.field.id": id.to_string(), "iceberg.field.current": "true"});
        }
        if let Some(comment) = column.comment {
            listed["Comment"] = comment.into();
        }
        listed
    };
    columns.into_iter().map(column).collect()
}

fn metadata_location(table: &Value) -> Option<&str> {
    table["Parameters"]["metadata_location"].as_str()
}

#[async_trait]
impl Catalog for GlueCatalog {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    async fn load(&self, name: &TableName, known: Option<&Loaded>) -> Result<Option<Loaded>> {
        let Some(table) = self.get_table(name).await? else { return Ok(None) };
        let location = metadata_location(&table)
            .ok_or_else(|| Error::stop(format!("Glue's table {name} is not an Iceberg table")))?;
        metadata_file::read(&self.store, location.to_owned(), known).await.map(Some)
    }

    async fn create(&self, name: &TableName, table: NewTable) -> Result<Response> {
        if let Reply::NotFound = self.call("GetDatabase", json!({"Name": name.namespace})).await? {
            self.call("CreateDatabase", json!({"DatabaseInput": {"Name": name.namespace}})).await?;
        }
        let staged = metadata_file::stage_first(&self.store, self.location(name).await?, table).await?;
        let body =
            json!({"DatabaseName": name.namespace, "TableInput": table_input(name, &Value::Null, &staged.loaded)?});
        self.swap("CreateTable", body, staged).await
    }

    async fn commit(
        &self,
        name: &TableName,
        base: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response> {
        let Some(staged) = metadata_file::stage_next(base, &requirements, updates).await? else {
            return Ok(Outcome::Conflict.into());
        };
        let Some(current) =
            self.get_table(name).await?.filter(|table| metadata_location(table) == Some(&base.location))
        else {
            return Ok(staged.after_swap(Outcome::Conflict).await);
        };
        let version = current["VersionId"]
            .as_str()
            .ok_or_else(|| Error::stop("Glue gave no VersionId, without which a commit is not safe"))?;
        // Glue keeps a limited number of archived versions, which a commit every few seconds would use up.
        let body = json!({"DatabaseName": name.namespace, "TableInput": table_input(name, &current, &staged.loaded)?, "VersionId": version, "SkipArchive": true});
        self.swap("UpdateTable", body, staged).await
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        self.tables(false).await
    }

    async fn list_all(&self) -> Result<Vec<TableName>> {
        self.tables(true).await
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        match self.call("DeleteTable", json!({"DatabaseName": name.namespace, "Name": name.table})).await? {
            Reply::Done(_) | Reply::NotFound => Ok(()),
            Reply::Conflict => Err(Error::stale(format!("Glue's table {name} changed meanwhile"))),
        }
    }

    async fn planned_location(&self, name: &TableName) -> Result<Option<(String, Arc<dyn Store>)>> {
        Ok(Some((self.location(name).await?, self.store.clone())))
    }
}
