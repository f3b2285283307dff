//! Iceberg's REST catalog protocol.

mod auth;
mod client;
mod mirror;
mod vended;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use self::client::{RestClient, TableAnswer};
use self::vended::Vended;
use super::interface::{Catalog, JointResponse, Loaded, NewTable, Outcome, Response, TableCommit};
use crate::config::{Access, CatalogSettings, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::http::Answer;
use crate::storage::{AnyStore, RecentFiles, Store, asks_for_remote_signing, directory_uri};

type TableStore = (Arc<Vended>, Arc<dyn Store>);

pub struct RestCatalog {
    client: Arc<RestClient>,
    recent: Arc<RecentFiles>,
    /// For tables that come with no storage settings of their own.
    shared_store: Arc<dyn Store>,
    stores: Mutex<HashMap<TableName, TableStore>>,
    access: Access,
    identity: String,
    /// It turns false if a catalog that lists no routes refuses this one.
    has_transactions: AtomicBool,
}

/// The specification assumes the route of a server that lists none. AWS's endpoints and Unity lack it all the same.
fn offers_transactions(client: &RestClient) -> bool {
    let is_aws = client.properties.get("rest.signing-name").is_some_and(|name| name == "glue" || name == "s3tables");
    let is_unity = client.url(&[]).path().contains("unity-catalog");
    let lists_it = |routes: &Vec<String>| routes.iter().any(|route| route.ends_with("/transactions/commit"));
    client.endpoints.as_ref().filter(|routes| !routes.is_empty()).map_or(!is_aws && !is_unity, lists_it)
}

fn commit_body(TableCommit { name, base, requirements, updates }: TableCommit<'_>) -> Value {
    let identifier = json!({"namespace": name.namespace.split('.').collect::<Vec<_>>(), "name": name.table});
    let mut last_column_id = base.metadata.last_column_id();
    let to_json = |update: TableUpdate| {
        let mut json = json!(update);
        // The specification has made this field optional, and older servers still require it.
        if let TableUpdate::AddSchema { schema } = &update {
            last_column_id = last_column_id.max(schema.highest_field_id());
            json["last-column-id"] = last_column_id.into();
        }
        json
    };
    let updates = Vec::from_iter(updates.into_iter().flat_map(one_snapshot_each).map(to_json));
    json!({"identifier": identifier, "requirements": requirements, "updates": updates})
}

impl RestCatalog {
    fn is_nessie(&self) -> bool {
        self.client.properties.get("nessie.is-nessie-catalog").is_some_and(|value| value == "true")
    }

    pub async fn connect(settings: &CatalogSettings) -> Result<Self> {
        let client = Arc::new(RestClient::connect(settings).await?);
        let recent = RecentFiles::new(settings.recent_bytes);
        Ok(Self {
            shared_store: Arc::new(AnyStore::new(client.properties.clone(), None, &settings.access, recent.clone())),
            has_transactions: offers_transactions(&client).into(),
            client,
            recent,
            stores: Mutex::default(),
            access: settings.access.clone(),
            identity: super::identity::of_address(
                settings,
                settings.uri.as_deref().unwrap_or_default(),
                settings.warehouse.as_deref(),
            ),
        })
    }

    fn store_for(&self, name: &TableName, answer: &TableAnswer) -> Arc<dyn Store> {
        let properties = answer.storage_properties();
        let is_of_storage =
            |name: &String| ["s3.", "gcs.", "adls.", "client."].iter().any(|start| name.starts_with(start));
        if !properties.keys().any(is_of_storage) && !asks_for_remote_signing(&self.client.properties) {
            return self.shared_store.clone();
        }
        let mut stores = self.stores.lock().unwrap_or_else(PoisonError::into_inner);
        let (vended, store) = stores.entry(name.clone()).or_insert_with(|| {
            let vended = Arc::new(Vended::new(self.client.clone(), name.clone()));
            (
                vended.clone(),
                Arc::new(AnyStore::new(
                    self.client.properties.clone(),
                    Some(vended),
                    &self.access,
                    self.recent.clone(),
                )),
            )
        });
        vended.update(properties);
        store.clone()
    }

    async fn post_table(&self, name: &TableName, body: &Value) -> Result<Answer> {
        self.client
            .call(
                Method::POST,
                self.client.url(&["namespaces", &self.client.namespace(&name.namespace), "tables"]),
                Some(body),
            )
            .await
    }

    async fn delete_table(&self, name: &TableName, purges: bool) -> Result<()> {
        let mut url = self.client.table_url(name);
        // Some servers purge unless they are told not to.
        url.query_pairs_mut().append_pair("purgeRequested", if purges { "true" } else { "false" });
        let answer = self.client.call(Method::DELETE, url, None).await?;
        if answer.status.is_success() || answer.status == StatusCode::NOT_FOUND { Ok(()) } else { Err(answer.error()) }
    }

    async fn tables(&self, needs_all: bool) -> Result<Vec<TableName>> {
        let dotted = |levels: &Value| {
            levels.as_array().into_iter().flatten().filter_map(Value::as_str).collect::<Vec<_>>().join(".")
        };
        let mut pending: Vec<String> =
            self.client.pages(self.client.url(&["namespaces"]), "namespaces").await?.iter().map(dotted).collect();
        let mut tables = Vec::new();
        while let Some(namespace) = pending.pop() {
            let encoded = self.client.namespace(&namespace);
            match self.client.pages(self.client.url(&["namespaces", &encoded, "tables"]), "identifiers").await {
                Ok(found) => tables
                    .extend(found.iter().filter_map(|table| Some(TableName::new(&namespace, table["name"].as_str()?)))),
                // A shared catalog has namespaces that are not ours to see.
                Err(error) if error.kind != ErrorKind::Outage && !needs_all => continue,
                Err(error) => return Err(error),
            }
            let mut url = self.client.url(&["namespaces"]);
            url.query_pairs_mut().append_pair("parent", &encoded);
            // Catalogs without nested namespaces refuse this, or ignore the parent.
            let children = match self.client.pages(url, "namespaces").await {
                Err(error) if needs_all && matches!(error.kind, ErrorKind::Outage | ErrorKind::Denied) => {
                    return Err(error);
                }
                children => children.unwrap_or_default(),
            };
            pending.extend(children.iter().map(dotted).filter(|child| child.starts_with(&format!("{namespace}."))));
        }
        Ok(tables)
    }

    async fn create_namespace(&self, namespace: &str) -> Result<()> {
        let levels: Vec<&str> = namespace.split('.').collect();
        for depth in 1..=levels.len() {
            let known = self
                .client
                .call(
                    Method::GET,
                    self.client.url(&["namespaces", &self.client.namespace(&levels[..depth].join("."))]),
                    None,
                )
                .await?;
            if known.status != StatusCode::NOT_FOUND {
                continue;
            }
            let answer = self
                .client
                .call(
                    Method::POST,
                    self.client.url(&["namespaces"]),
                    Some(&json!({"namespace": levels[..depth], "properties": {}})),
                )
                .await?;
            if !answer.status.is_success() && answer.status != StatusCode::CONFLICT {
                return Err(answer.error());
            }
        }
        Ok(())
    }
}

/// What an answer to a create or a commit says about its outcome.
fn response(answer: Result<Answer>, store: impl FnOnce(&TableAnswer) -> Arc<dyn Store>) -> Result<Response> {
    let answer = match answer {
        Err(error) if error.kind == ErrorKind::Outage => return Ok(Outcome::Unknown(error).into()),
        answer => answer?,
    };
    match answer.status.as_u16() {
        409 => Ok(Response { refusal: Some(answer.error()), ..Outcome::Conflict.into() }),
        408 | 500.. if answer.error().kind == ErrorKind::Outage => Ok(Outcome::Unknown(answer.error()).into()),
        200..300 => {
            let loaded = answer.parse().and_then(|table: TableAnswer| {
                Loaded::parse(
                    table.metadata.get().as_bytes(),
                    table.metadata_location.clone().unwrap_or_default(),
                    store(&table),
                )
            });
            Ok(loaded.map_or_else(Outcome::Unknown, Outcome::Committed).into())
        }
        _ => Err(answer.error()),
    }
}

/// Takes out the properties that Unity names in its refusal, which it manages itself. Returns whether there were any.
/// One that the user has set is sent again later, and then stops the table.
fn remove_prohibited(body: &mut Value, answer: &Answer) -> bool {
    let json = answer.json();
    let listed = json["error"]["message"].as_str().and_then(|said| said.split_once("prohibited keys"));
    let (Some((_, listed)), Some(properties)) = (listed, body["properties"].as_object_mut()) else { return false };
    let names = listed.split(|letter: char| !letter.is_alphanumeric() && !".-_".contains(letter));
    names.filter(|name| !name.starts_with("frazil.")).filter_map(|name| properties.remove(name)).count() > 0
}

/// Servers before Iceberg 1.9 take one snapshot in an update.
fn one_snapshot_each(update: TableUpdate) -> Vec<TableUpdate> {
    match update {
        TableUpdate::RemoveSnapshots { snapshot_ids } => {
            snapshot_ids.into_iter().map(|id| TableUpdate::RemoveSnapshots { snapshot_ids: vec![id] }).collect()
        }
        other => vec![other],
    }
}

#[async_trait]
impl Catalog for RestCatalog {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn lacks_version_3(&self) -> Option<&'static str> {
        self.is_nessie().then_some("Nessie has no format version 3")
    }

    async fn load(&self, name: &TableName, known: Option<&Loaded>) -> Result<Option<Loaded>> {
        let Some(answer) = self.client.load_table(name).await? else { return Ok(None) };
        let store = self.store_for(name, &answer);
        match known.filter(|known| Some(&known.location) == answer.metadata_location.as_ref()) {
            Some(known) => Ok(Some(known.clone())),
            None => {
                Loaded::parse(answer.metadata.get().as_bytes(), answer.metadata_location.unwrap_or_default(), store)
                    .map(Some)
            }
        }
    }

    async fn create(&self, name: &TableName, mut table: NewTable) -> Result<Response> {
        self.create_namespace(&name.namespace).await?;
        table.properties.insert("format-version".into(), (table.version as u8).to_string());
        let spec = table.spec.bind(table.schema.clone())?;
        let mut body = json!({"name": name.table, "schema": table.schema, "partition-spec": spec, "properties": table.properties, "stage-create": false});
        // Some catalogs, such as Glue's REST endpoint, need the client to choose the location.
        if let Some(root) = self.client.properties.get("location-root") {
            body["location"] = super::metadata_file::table_location(&directory_uri(root), name).into();
        }
        loop {
            let answer = self.post_table(name, &body).await;
            if !answer.as_ref().is_ok_and(|answer| answer.status == 400 && remove_prohibited(&mut body, answer)) {
                return response(answer, |answer| self.store_for(name, answer));
            }
        }
    }

    async fn commit(
        &self,
        name: &TableName,
        base: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response> {
        let body = commit_body(TableCommit { name, base, requirements, updates });
        response(self.client.call(Method::POST, self.client.table_url(name), Some(&body)).await, |_| base.store.clone())
    }

    fn is_atomic(&self) -> bool {
        self.has_transactions.load(Relaxed)
    }

    async fn commit_together(&self, commits: Vec<TableCommit<'_>>) -> Result<JointResponse> {
        let changes = Vec::from_iter(commits.into_iter().map(commit_body));
        let (url, body) = (self.client.url(&["transactions", "commit"]), json!({"table-changes": changes}));
        let answer = match self.client.call(Method::POST, url, Some(&body)).await {
            Err(error) if error.kind == ErrorKind::Outage => return Ok((Outcome::Unknown(error), Vec::new())),
            answer => answer?,
        };
        let names_a_table = answer.json()["error"]["type"].as_str().is_some_and(|kind| kind.starts_with("NoSuch"));
        // Iceberg's own test server answers 400 to a route that it lacks.
        let is_about_the_route =
            !names_a_table && (answer.status != 400 || answer.error().to_string().contains("route"));
        let outcome = match answer.status.as_u16() {
            200..300 => Outcome::Committed(Vec::new()),
            409 => Outcome::Conflict,
            400 | 404..=406 | 501 if self.client.endpoints.is_none() && is_about_the_route => {
                self.has_transactions.store(false, Relaxed);
                tracing::warn!("the catalog has no transactions/commit, so a group's tables move one after another");
                return Err(Error::stale(answer.error()));
            }
            408 | 500.. if answer.error().kind == ErrorKind::Outage => Outcome::Unknown(answer.error()),
            _ => return Err(answer.error()),
        };
        Ok((outcome, Vec::new()))
    }

    /// Nessie has tags of its own kind, Unity has none, and one stops S3 Tables' expiry. Those two are not atomic.
    fn takes_tags(&self) -> bool {
        self.is_atomic() && !self.is_nessie()
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        self.tables(false).await
    }

    async fn list_all(&self) -> Result<Vec<TableName>> {
        self.tables(true).await
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        self.delete_table(name, false).await
    }

    /// S3 Tables lets no client list or delete a file, and refuses a drop without a purge.
    fn owns_files(&self) -> bool {
        self.client.properties.get("rest.signing-name").is_some_and(|name| name == "s3tables")
    }

    async fn purge_table(&self, name: &TableName) -> Result<()> {
        self.delete_table(name, true).await
    }

    async fn planned_location(&self, name: &TableName) -> Result<Option<(String, Arc<dyn Store>)>> {
        let schema = json!({"type": "struct", "fields": [{"id": 1, "name": "id", "required": false, "type": "long"}]});
        let staged =
            self.post_table(name, &json!({"name": name.table, "schema": schema, "stage-create": true})).await?;
        if matches!(staged.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Err(staged.error().at(format_args!("creating table {name}")));
        }
        let Ok(answer) = staged.parse::<TableAnswer>() else {
            let root = ["location-root", "warehouse"]
                .iter()
                .find_map(|name| self.client.properties.get(*name).filter(|root| root.contains("://")));
            return Ok(root.map(|root| {
                (super::metadata_file::table_location(&directory_uri(root), name), self.shared_store.clone())
            }));
        };
        let metadata: Value = serde_json::from_str(answer.metadata.get())?;
        Ok(metadata["location"].as_str().map(|location| (location.to_owned(), self.store_for(name, &answer))))
    }
}
