//! Requests to a REST catalog: its configuration, its authentication, and its status codes.

use std::collections::HashMap;

use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use url::Url;

use super::auth::{self, Authorization};
use crate::config::{CatalogSettings, Properties, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::http::{self, Answer};
use crate::storage::{AwsSigner, asks_for_remote_signing};

pub struct RestClient {
    http: Client,
    root: Url,
    /// Up to and including the prefix.
    base: Url,
    pub properties: Properties,
    /// The routes that it says it has. Older servers do not say.
    pub endpoints: Option<Vec<String>>,
    authorization: Authorization,
    /// Whether the user asks for remote signing. Polaris refuses a request that only offers it.
    wants_signing: bool,
    signer: Option<AwsSigner>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct TableAnswer {
    pub metadata_location: Option<String>,
    pub metadata: Box<RawValue>,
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
    pub async fn connect(settings: &CatalogSettings) -> Result<Self> {
        let parse =
            |uri: &str| Url::parse(uri).map_err(|error| Error::bad_setting(format!("setting `catalog.uri`: {error}")));
        let root = parse(settings.uri.as_deref().unwrap_or_default())?;
        let properties = settings.properties.clone();
        let http = http::client(properties.get("ssl.ca-file").map(String::as_str))?;
        let mut client = Self {
            authorization: Authorization::new(&http, &root, settings)?,
            signer: auth::signer(settings).await?,
            wants_signing: asks_for_remote_signing(&properties),
            http,
            base: http::join(&root, ["v1"]),
            root: root.clone(),
            properties,
            endpoints: None,
        };

        let mut url = client.url(&["config"]);
        if let Some(warehouse) = settings.warehouse.as_ref().or(client.properties.get("warehouse")) {
            url.query_pairs_mut().append_pair("warehouse", warehouse);
        }
        let config: HashMap<String, Value> =
            client.call(Method::GET, url, None).await?.parse().map_err(|error| match error.kind {
                ErrorKind::Stale | ErrorKind::Stop => Error::bad_setting(format!(
                    "{error}; check `catalog.uri` (it ends before /v1) and `catalog.warehouse`"
                )),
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
        client.root = root;
        client.endpoints = config.get("endpoints").and_then(|list| Vec::deserialize(list).ok());
        Ok(client)
    }

    pub fn url(&self, segments: &[&str]) -> Url {
        http::join(&self.base, segments.iter().copied())
    }

    pub fn namespace(&self, dotted: &str) -> String {
        dotted.replace('.', &decoded(self.properties.get("namespace-separator").map_or("%1F", String::as_str)))
    }

    pub fn table_url(&self, name: &TableName) -> Url {
        self.url(&["namespaces", &self.namespace(&name.namespace), "tables", &name.table])
    }

    pub async fn call(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Answer> {
        let send = || self.send(method.clone(), url.clone(), body);
        if method == Method::GET { http::with_retries(send).await } else { send().await }
    }

    async fn send(&self, method: Method, url: Url, body: Option<&Value>) -> Result<Answer> {
        let answer = http::send(&self.http, self.request(method.clone(), url.clone(), body).await?).await?;
        match &self.authorization {
            // A refused request had no effect, so even a commit can be sent again.
            Authorization::OAuth(tokens) if matches!(answer.status.as_u16(), 401 | 419) => {
                tokens.forget().await;
                http::send(&self.http, self.request(method, url, body).await?).await
            }
            _ => Ok(answer),
        }
    }

    async fn request(&self, method: Method, url: Url, body: Option<&Value>) -> Result<reqwest::Request> {
        let mut request = self.http.request(method, url);
        let headers: Vec<_> = auth::headers(&self.properties).collect();
        if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("x-iceberg-access-delegation")) {
            let delegation = if self.wants_signing { "remote-signing" } else { "vended-credentials" };
            request = request.header("x-iceberg-access-delegation", delegation);
        }
        request = headers
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .fold(request, |request, (name, value)| request.header(name, value));
        if let Some(value) = self.authorization.header().await? {
            request =
                request.header(if self.signer.is_some() { "original-authorization" } else { "authorization" }, value);
        }
        let mut request = http::build(body.iter().fold(request, |request, body| request.json(body)))?;
        if let Some(signer) = &self.signer {
            signer.sign(&mut request).await?;
        }
        Ok(request)
    }

    /// `table` holds the properties that came with the table whose files the request is about.
    pub async fn sign_remotely(&self, table: &Properties, request: &Value) -> Result<Value> {
        let names = |part: &str| [format!("signer.{part}"), format!("s3.signer.{part}")];
        let get = |part: &str| {
            [table, &self.properties].into_iter().find_map(|own| names(part).iter().find_map(|name| own.get(name)))
        };
        let (root, endpoint) = (get("uri").map_or(self.root.as_str(), String::as_str), get("endpoint"));
        let url = match endpoint.map_or("v1/aws/s3/sign", String::as_str) {
            whole if whole.contains("://") => Url::parse(whole),
            path => Url::parse(&format!("{}/{}", root.trim_end_matches('/'), path.trim_start_matches('/'))),
        };
        let url = url.map_err(|error| Error::bad_setting(format!("s3.signer.uri: {error}")))?;
        match table.get("token") {
            Some(token) => {
                let request = http::build(self.http.post(url).bearer_auth(token).json(request))?;
                http::send(&self.http, request).await?.parse()
            }
            None => self.call(Method::POST, url, Some(request)).await?.parse(),
        }
    }

    pub async fn load_table(&self, name: &TableName) -> Result<Option<TableAnswer>> {
        let answer = self.call(Method::GET, self.table_url(name), None).await?;
        if answer.status == StatusCode::NOT_FOUND { Ok(None) } else { answer.parse().map(Some) }
    }

    /// The items under `member`, from all pages.
    pub async fn pages(&self, url: Url, member: &str) -> Result<Vec<Value>> {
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
