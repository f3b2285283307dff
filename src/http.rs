//! The HTTP client and OAuth2 tokens that catalogs, the schema registry and Kafka's OAUTHBEARER share.
//!
//! It touches the network, and reads CA files. It never follows a redirect, and its errors leave out a URL's
//! credentials and query. Only `with_retries` sends a request twice.

use std::time::Duration;

use bytes::Bytes;
use reqwest::{Client, Request, RequestBuilder, StatusCode};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::clock;
use crate::config::KeyStoreFile;
use crate::error::{Error, ErrorKind, Result, excerpt, with_causes};
use crate::key_store::{self, Identity};
use crate::retry::Retries;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

pub fn read_ca_file(path: &str) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| Error::bad_setting(format!("cannot read the CA file {path}: {error}")))
}

pub fn client(ca_file: Option<&str>) -> Result<Client> {
    let truststore = ca_file.map(|path| KeyStoreFile { path: path.to_owned(), password: None, key_password: None });
    client_with_stores(truststore.as_ref(), None)
}

pub fn client_with_stores(truststore: Option<&KeyStoreFile>, keystore: Option<&KeyStoreFile>) -> Result<Client> {
    let unfit = |error: reqwest::Error| Error::bad_setting(with_causes(&error));
    // A redirect would carry custom headers, which may be secret, to another host.
    let mut builder = Client::builder()
        .user_agent(concat!("frazil/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(10))
        .timeout(ANSWER_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none());
    if let Some(file) = truststore {
        let trusted = reqwest::Certificate::from_pem_bundle(key_store::trusted_pem(file)?.as_bytes()).map_err(unfit)?;
        builder = trusted.into_iter().fold(builder, reqwest::ClientBuilder::add_root_certificate);
    }
    if let Some(file) = keystore {
        let Identity { key_pem, chain_pem } = key_store::identity(file)?;
        builder = builder.identity(reqwest::Identity::from_pem((key_pem + &chain_pem).as_bytes()).map_err(unfit)?);
    }
    builder.build().map_err(unfit)
}

/// `base` with `segments` added, each of them escaped.
pub fn join<'a>(base: &url::Url, segments: impl IntoIterator<Item = &'a str>) -> url::Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
    place: String,
}

pub fn build(request: RequestBuilder) -> Result<Request> {
    request.build().map_err(|error| {
        Error::bad_setting(format!(
            "a URL, token or header is not valid in HTTP: {}",
            with_causes(&error.without_url())
        ))
    })
}

pub async fn send(client: &Client, request: Request) -> Result<Answer> {
    let url = request.url();
    let place = format!("{} {}{}", request.method(), url.origin().ascii_serialization(), url.path());
    let failure = |error: reqwest::Error| {
        let cause = with_causes(&error.without_url());
        match cause.contains("invalid peer certificate") {
            true => Error::new(
                ErrorKind::Denied,
                format!("{place}: {cause}; name a private CA in `ssl.ca-file` (catalog) or `ca_file` (registry)"),
            ),
            false => Error::outage(format!("{place}: {cause}")),
        }
    };
    let response = client.execute(request).await.map_err(failure)?;
    let status = response.status();
    let pause = response.headers().get("retry-after").and_then(|seconds| seconds.to_str().ok()?.parse::<u64>().ok());
    let body = response.bytes().await.map_err(failure)?;
    if let Some(seconds) = pause.filter(|_| matches!(status.as_u16(), 429 | 503)) {
        tokio::time::sleep(Duration::from_secs(seconds.min(60))).await;
    }
    Ok(Answer { status, body, place })
}

/// Tries up to four times through an outage, so it is only for requests that change nothing. An operation takes several
/// requests, and would seldom finish if each passing failure restarted it.
pub async fn with_retries<F: Future<Output = Result<Answer>>>(send: impl Fn() -> F) -> Result<Answer> {
    let mut retries = Retries::new(true);
    for _ in 0..3 {
        let began = Instant::now();
        match send().await {
            Ok(answer) if answer.status.is_success() || answer.error().kind != ErrorKind::Outage => return Ok(answer),
            // More tries at a server that never answers would keep the cause hidden for minutes.
            Err(error) if error.kind != ErrorKind::Outage || began.elapsed() >= ANSWER_TIMEOUT => return Err(error),
            _ => retries.wait().await,
        }
    }
    send().await
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        if !self.status.is_success() {
            return Err(self.error());
        }
        // A proxy's maintenance page comes with status 200 too.
        serde_json::from_slice(&self.body).map_err(|error| {
            Error::stale(format!(
                "{}: unexpected answer at line {} column {}",
                self.place,
                error.line(),
                error.column()
            ))
        })
    }

    /// The name of the exception with which one of AWS's JSON APIs has answered, and its kind.
    pub fn aws_exception(&self) -> Option<(String, ErrorKind)> {
        let name = self.json()["__type"].as_str()?.rsplit('#').next()?.to_owned();
        let kind = match name.trim_end_matches("Exception") {
            "Throttling" | "OperationTimeout" | "InternalService" => ErrorKind::Outage,
            "AccessDenied" | "UnrecognizedClient" | "InvalidSignature" | "ExpiredToken" => ErrorKind::Denied,
            _ => self.error().kind,
        };
        Some((name, kind))
    }

    pub fn error(&self) -> Error {
        let json = self.json();
        let said =
            [&json["error"]["message"], &json["message"], &json["Message"], &json["error_description"], &json["error"]]
                .into_iter()
                .find_map(Value::as_str);
        let (kind, remedy) = match self.status.as_u16() {
            401 | 419 => (ErrorKind::Denied, "; check the credentials"),
            403 => (ErrorKind::Denied, "; check the credentials and their permissions"),
            // AWS throttles with this status.
            400 if json["__type"].as_str().is_some_and(|name| name.ends_with("ThrottlingException")) => {
                (ErrorKind::Outage, "")
            }
            // Nessie's answer to what it has not implemented.
            500.. if json["error"]["type"] == "UnsupportedOperationException" => (ErrorKind::Stop, ""),
            501 => (ErrorKind::Stop, ""),
            404 => (ErrorKind::Stale, ""),
            408 | 425 | 429 | 500.. => (ErrorKind::Outage, ""),
            300..=399 => (ErrorKind::Stop, "; redirects are not followed, so configure the final URL"),
            _ => (ErrorKind::Stop, ""),
        };
        let said = said.map(|text| format!(": {}", excerpt(&crate::observe::safe_line(text), 400))).unwrap_or_default();
        Error::new(kind, format!("{} answered {}{said}{remedy}", self.place, self.status))
    }
}

#[derive(Clone)]
pub struct Token {
    pub text: String,
    pub expires_ms: i64,
    renew_ms: i64,
}

/// OAuth2's client credentials grant.
pub struct TokenSource {
    client: Client,
    url: String,
    form: Vec<(String, String)>,
    basic: Option<(String, String)>,
    headers: Vec<(String, String)>,
    token: Mutex<Option<Token>>,
}

impl TokenSource {
    /// Iceberg's servers want the client's id and secret in `form`, Kafka's identity providers in `basic`.
    pub fn new(client: Client, url: String, mut form: Vec<(String, String)>, basic: Option<(String, String)>) -> Self {
        form.push(("grant_type".into(), "client_credentials".into()));
        Self { client, url, form, basic, headers: Vec::new(), token: Mutex::default() }
    }

    /// Those without a value are left out.
    pub fn with_headers<'a>(self, headers: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let filled = headers.filter(|(_, value)| !value.is_empty());
        Self { headers: filled.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(), ..self }
    }

    pub async fn forget(&self) {
        *self.token.lock().await = None;
    }

    pub async fn token(&self) -> Result<Token> {
        let mut cached = self.token.lock().await;
        let now = clock::now_ms();
        if let Some(token) = cached.as_ref().filter(|token| now < token.renew_ms) {
            return Ok(token.clone());
        }
        let request = self.client.post(&self.url).form(&self.form);
        let mut request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        if let Some((id, secret)) = &self.basic {
            request = request.basic_auth(id, Some(secret));
        }
        let answer = send(&self.client, build(request)?).await?;
        let json: Value = answer.parse().map_err(|error| {
            if error.kind == ErrorKind::Outage { error } else { Error::new(ErrorKind::Denied, error) }
        })?;
        let text = json["access_token"]
            .as_str()
            .ok_or_else(|| Error::new(ErrorKind::Denied, "the token endpoint sent no access_token"))?;
        crate::observe::keep_secret(text);
        let seconds = json["expires_in"].as_i64().or_else(|| json["expires_in"].as_str()?.parse().ok());
        let lifetime_ms = seconds.unwrap_or(3600).clamp(0, 365 * 86_400) * 1000;
        Ok(cached
            .insert(Token { text: text.to_owned(), expires_ms: now + lifetime_ms, renew_ms: now + lifetime_ms * 3 / 4 })
            .clone())
    }
}
