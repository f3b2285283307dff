//! Iceberg's REST catalog protocol.

mod mirror;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};
use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use url::Url;

use super::vended::Vended;
use super::{Catalog, Loaded, NewTable, Outcome, Response};
use crate::config::connect::Access;
use crate::config::{CatalogSettings, Properties, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::table::http::{self, Answer, TokenSource};
use crate::table::storage::{AnyStore, AwsSigner, Store};

pub struct RestClient {
    http: Client,
    /// Up to and including the prefix.
    base: Url,
    properties: Properties,
    tokens: Option<TokenSource>,
    signer: Option<AwsSigner>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct TableAnswer {
    metadata_location: Option<String>,
    metadata: Box<RawValue>,
    config: Option<Properties>,
    storage_credentials: Option<Vec<StorageCredential>>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: Properties,
}

impl TableAnswer {
    /// The table's own settings, overlaid with the credentials of the longest prefix that fits its location.
    pub fn storage_properties(&self) -> Properties {
        let location = self.metadata_location.as_deref();
        let fitting = self
            .storage_credentials
            .iter()
            .flatten()
            .filter(|credential| location.is_none_or(|location| location.starts_with(&credential.prefix)));
        let best = fitting.max_by_key(|credential| credential.prefix.len()).or(self
            .storage_credentials
            .iter()
            .flatten()
            .next());
        self.config
            .iter()
            .chain(best.map(|credential| &credential.config))
            .flatten()
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }
}

fn decoded(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl RestClient {
    async fn connect(settings: &CatalogSettings) -> Result<Self> {
        let parse =
            |uri: &str| Url::parse(uri).map_err(|error| Error::usage(format!("setting `catalog.uri`: {error}")));
        let root = parse(settings.uri.as_deref().unwrap_or_default())?;
        let properties = settings.properties.clone();
        let http = http::client(properties.get("ssl.ca-file").map(String::as_str))?;
        let signs = properties.get("rest.sigv4-enabled").is_some_and(|value| value.eq_ignore_ascii_case("true"))
            || properties.get("rest.auth.type").is_some_and(|value| value == "sigv4");
        let signer = signs
            .then(|| {
                AwsSigner::new(
                    &properties,
                    "rest",
                    properties.get("rest.signing-name").map_or("execute-api", String::as_str),
                    &settings.access,
                )
            })
            .transpose()?;
        let mut client = Self {
            tokens: token_source(&http, &root, &properties),
            http,
            base: http::join(&root, ["v1"]),
            properties,
            signer,
        };

        let mut url = client.url(&["config"]);
        if let Some(warehouse) = settings.warehouse.as_ref().or(client.properties.get("warehouse")) {
            url.query_pairs_mut().append_pair("warehouse", warehouse);
        }
        let config: HashMap<String, Value> =
            client.call(Method::GET, url, None).await?.parse().map_err(|error| match error.kind {
                ErrorKind::Stale | ErrorKind::Stop => {
                    Error::usage(format!("{error}; check `catalog.uri` (it ends before /v1) and `catalog.warehouse`"))
                }
                _ => error,
            })?;
        let part = |name: &str| {
            config
                .get(name)
                .and_then(Value::as_object)
                .into_iter()
                .flatten()
                .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
        };
        client.properties = part("defaults").chain(client.properties.clone()).chain(part("overrides")).collect();
        let root = part("overrides").find(|(name, _)| name == "uri").map_or(Ok(root), |(_, uri)| parse(&uri))?;
        // The prefix comes ready for the path: it may hold slashes, and escapes.
        let prefix =
            client.properties.get("prefix").map(|prefix| format!("/{}", prefix.trim_matches('/'))).unwrap_or_default();
        client.base = parse(&format!("{}{prefix}", http::join(&root, ["v1"])))?;
        Ok(client)
    }

    fn url(&self, segments: &[&str]) -> Url {
        http::join(&self.base, segments.iter().copied())
    }

    fn namespace(&self, dotted: &str) -> String {
        dotted.replace('.', &decoded(self.properties.get("namespace-separator").map_or("%1F", String::as_str)))
    }

    fn table_url(&self, name: &TableName) -> Url {
        self.url(&["namespaces", &self.namespace(&name.namespace), "tables", &name.table])
    }

    async fn call(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Answer> {
        let send = || self.send(method.clone(), url.clone(), body);
        if method == Method::GET { http::with_retries(send).await } else { send().await }
    }

    async fn send(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Answer> {
        let answer = http::send(&self.http, self.request(method.clone(), url.clone(), body).await?).await?;
        match &self.tokens {
            // A refused request had no effect, so even a commit can be sent again.
            Some(tokens) if matches!(answer.status.as_u16(), 401 | 419) => {
                tokens.forget().await;
                http::send(&self.http, self.request(method, url, body).await?).await
            }
            _ => Ok(answer),
        }
    }

    async fn request(&self, method: Method, url: Url, body: Option<&Value>) -> Result<reqwest::Request> {
        let mut request = self.http.request(method, url);
        let headers: Vec<_> =
            self.properties.iter().filter_map(|(name, value)| Some((name.strip_prefix("header.")?, value))).collect();
        if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("x-iceberg-access-delegation")) {
            request = request.header("x-iceberg-access-delegation", "vended-credentials");
        }
        request = headers
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .fold(request, |request, (name, value)| request.header(name, value));
        let token = match &self.tokens {
            Some(tokens) => Some(tokens.token().await?.text),
            None => self.properties.get("token").cloned(),
        };
        if let Some(token) = token {
            request = request.header(
                if self.signer.is_some() { "original-authorization" } else { "authorization" },
                format!("Bearer {token}"),
            );
        }
        let mut request = http::build(body.iter().fold(request, |request, body| request.json(body)))?;
        if let Some(signer) = &self.signer {
            signer.sign(&mut request).await?;
        }
        Ok(request)
    }

    pub async fn load_table(&self, name: &TableName) -> Result<Option<TableAnswer>> {
        let answer = self.call(Method::GET, self.table_url(name), None).await?;
        if answer.status == StatusCode::NOT_FOUND { Ok(None) } else { answer.parse().map(Some) }
    }

    /// The items under `member`, from all pages.
    async fn pages(&self, url: Url, member: &str) -> Result<Vec<Value>> {
        let (mut items, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut url = url.clone();
            if let Some(token) = &token {
                url.query_pairs_mut().append_pair("pageToken", token);
            }
            let page: Value = self.call(Method::GET, url, None).await?.parse()?;
            items.extend(page[member].as_array().into_iter().flatten().cloned());
            match page["next-page-token"].as_str().filter(|next| !next.is_empty() && Some(*next) != token.as_deref()) {
                Some(next) => token = Some(next.to_owned()),
                None => return Ok(items),
            }
        }
    }
}

fn token_source(http: &Client, root: &Url, properties: &Properties) -> Option<TokenSource> {
    let credential = properties.get("credential")?;
    let (id, secret) =
        credential.split_once(':').map_or((None, credential.as_str()), |(id, secret)| (Some(id), secret));
    let get = |name: &str| properties.get(name).map(String::as_str);
    let fields = [
        ("client_id", id),
        ("client_secret", Some(secret)),
        ("scope", get("scope").or(Some("catalog"))),
        ("audience", get("audience")),
        ("resource", get("resource")),
    ];
    let form = fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned()))).collect();
    let url = get("oauth2-server-uri").map_or_else(|| http::join(root, ["v1", "oauth", "tokens"]).into(), String::from);
    Some(TokenSource::new(http.clone(), url, form, None))
}

type TableStore = (Arc<Vended>, Arc<dyn Store>);

pub struct RestCatalog {
    client: Arc<RestClient>,
    /// For tables that come with no storage settings of their own.
    shared_store: Arc<dyn Store>,
    stores: Mutex<HashMap<TableName, TableStore>>,
    access: Access,
}

impl RestCatalog {
    pub async fn connect(settings: &CatalogSettings) -> Result<Self> {
        let client = Arc::new(RestClient::connect(settings).await?);
        Ok(Self {
            shared_store: Arc::new(AnyStore::new(client.properties.clone(), None, &settings.access)),
            client,
            stores: Mutex::default(),
            access: settings.access.clone(),
        })
    }

    fn store_for(&self, name: &TableName, answer: &TableAnswer) -> Arc<dyn Store> {
        let properties = answer.storage_properties();
        if !properties
            .keys()
            .any(|name| ["s3.", "gcs.", "adls.", "client."].iter().any(|prefix| name.starts_with(prefix)))
        {
            return self.shared_store.clone();
        }
        let mut stores = self.stores.lock().unwrap_or_else(PoisonError::into_inner);
        let (vended, store) = stores.entry(name.clone()).or_insert_with(|| {
            let vended = Arc::new(Vended::new(self.client.clone(), name.clone()));
            (vended.clone(), Arc::new(AnyStore::new(self.client.properties.clone(), Some(vended), &self.access)))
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
fn outcome(answer: Result<Answer>, store: impl FnOnce(&TableAnswer) -> Arc<dyn Store>) -> Result<Outcome<Loaded>> {
    let answer = match answer {
        Err(error) if error.kind == ErrorKind::Outage => return Ok(Outcome::Unknown(error)),
        answer => answer?,
    };
    match answer.status.as_u16() {
        409 => Ok(Outcome::Conflict),
        408 | 500.. => Ok(Outcome::Unknown(answer.error())),
        200..300 => {
            let loaded = answer.parse().and_then(|table: TableAnswer| {
                Loaded::parse(
                    table.metadata.get().as_bytes(),
                    table.metadata_location.clone().unwrap_or_default(),
                    store(&table),
                )
            });
            Ok(loaded.map_or_else(Outcome::Unknown, Outcome::Committed))
        }
        _ => Err(answer.error()),
    }
}

#[async_trait]
impl Catalog for RestCatalog {
    fn identity(&self) -> String {
        "a REST catalog".into()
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
        // Glue's endpoint, for one, wants the client to choose.
        if let Some(root) = self.client.properties.get("location-root") {
            body["location"] = super::metadata_file::table_location(root.trim_end_matches('/'), name).into();
        }
        outcome(self.post_table(name, &body).await, |answer| self.store_for(name, answer)).map(Response::from)
    }

    async fn commit(
        &self,
        name: &TableName,
        base: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response> {
        let identifier = json!({"namespace": name.namespace.split('.').collect::<Vec<_>>(), "name": name.table});
        let body = json!({"identifier": identifier, "requirements": requirements, "updates": updates});
        outcome(self.client.call(Method::POST, self.client.table_url(name), Some(&body)).await, |_| base.store.clone())
            .map(Response::from)
    }

    async fn list(&self) -> Result<Vec<TableName>> {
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
                Err(error) if error.kind != ErrorKind::Outage => continue,
                Err(error) => return Err(error),
            }
            let mut url = self.client.url(&["namespaces"]);
            url.query_pairs_mut().append_pair("parent", &encoded);
            // Catalogs without nested namespaces refuse this, or ignore the parent.
            let children = self.client.pages(url, "namespaces").await.unwrap_or_default();
            pending.extend(children.iter().map(dotted).filter(|child| child.starts_with(&format!("{namespace}."))));
        }
        Ok(tables)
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
                (super::metadata_file::table_location(root.trim_end_matches('/'), name), self.shared_store.clone())
            }));
        };
        let metadata: Value = serde_json::from_str(answer.metadata.get())?;
        Ok(metadata["location"].as_str().map(|location| (location.to_owned(), self.store_for(name, &answer))))
    }
}
