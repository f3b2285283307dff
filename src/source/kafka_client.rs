//! librdkafka's settings and callbacks, the same for every client that Frazil makes.

use std::sync::{Arc, Mutex, PoisonError};

use rdkafka::client::OAuthToken;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use crate::config::{KafkaSettings, Properties};
use crate::error::{Error, ErrorKind, Result};
use crate::http::{self, TokenSource};

/// Exactly-once delivery depends on these, so no setting changes them.
const FIXED: [(&str, &str); 4] = [
    ("group.id", "`name` sets it"),
    ("enable.auto.commit", "offsets are stored in the tables"),
    ("auto.offset.reset", "a table's `start` sets it"),
    ("isolation.level", "it is always read_committed"),
];

#[derive(Clone)]
pub struct KafkaClient {
    pub brokers: String,
    properties: Properties,
    tokens: Option<Arc<TokenSource>>,
    runtime: tokio::runtime::Handle,
}

impl KafkaClient {
    pub fn new(settings: &KafkaSettings) -> Result<Self> {
        let mut properties = settings.properties.clone();
        let brokers = settings.brokers.clone().or(properties.remove("bootstrap.servers"));
        let brokers = brokers.ok_or_else(|| {
            Error::bad_setting(
                "no brokers: pass --brokers HOST:PORT or set `kafka.brokers`, or read a dump with --from-file",
            )
        })?;
        if let Some((name, why)) = FIXED.iter().find(|(name, _)| properties.contains_key(*name)) {
            return Err(Error::bad_setting(format!("setting `kafka.properties`: {name} cannot be set; {why}")));
        }
        // librdkafka's own OIDC client needs libcurl, so the token is fetched here.
        let ca_file = properties.remove("https.ca.location").or_else(|| properties.get("ssl.ca.location").cloned());
        let mut take = |name: &str| properties.remove(&format!("sasl.oauthbearer.{name}"));
        take("method");
        let tokens = match (take("token.endpoint.url"), take("client.id"), take("client.secret"), take("scope")) {
            (Some(url), Some(id), Some(secret), scope) => {
                let form = scope.map(|scope| ("scope".to_owned(), scope)).into_iter().collect();
                Some(Arc::new(TokenSource::new(http::client(ca_file.as_deref())?, url, form, Some((id, secret)))))
            }
            (None, None, None, None) => None,
            _ => {
                return Err(Error::bad_setting(
                    "setting `kafka.properties`: OAUTHBEARER needs sasl.oauthbearer.token.endpoint.url, .client.id and .client.secret",
                ));
            }
        };
        if take("extensions").is_some() {
            return Err(Error::bad_setting(
                "setting `kafka.properties`: sasl.oauthbearer.extensions is not supported; use an API key with SASL PLAIN",
            ));
        }
        Ok(Self { brokers, properties, tokens, runtime: tokio::runtime::Handle::current() })
    }

    /// The user's properties outrank `defaults`, and `forced` outranks both; an empty value there removes one.
    pub fn create<T: FromClientConfigAndContext<Context>>(
        &self,
        defaults: &[(&str, &str)],
        forced: &[(&str, &str)],
    ) -> Result<T> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("client.id", "frazil").set_log_level(RDKafkaLogLevel::Error);
        let own = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in defaults.iter().copied().chain(own).chain(forced.iter().copied()) {
            if value.is_empty() {
                config.remove(name)
            } else {
                config.set(name, value)
            };
        }
        let context = Context {
            tokens: self.tokens.clone(),
            runtime: self.runtime.clone(),
            last_error: Mutex::default(),
            undelivered: Mutex::default(),
        };
        config.create_with_context(context).map_err(|error| match error {
            // The error's own display quotes the value.
            KafkaError::ClientConfig(_, description, name, _) => {
                Error::bad_setting(format!("setting `kafka.properties`, {name}: {description}"))
            }
            other => Error::bad_setting(format!("setting `kafka.properties`: {other}")),
        })
    }
}

pub struct Context {
    tokens: Option<Arc<TokenSource>>,
    runtime: tokio::runtime::Handle,
    last_error: Mutex<Option<Error>>,
    undelivered: Mutex<Option<KafkaError>>,
}

impl Context {
    /// A call that fails says only that it timed out; the reason came earlier, through the error callback.
    pub fn explain(&self, what: &str, error: &KafkaError) -> Error {
        let cause = self.last_error.lock().unwrap_or_else(PoisonError::into_inner).take();
        cause.unwrap_or_else(|| classify(error, &error.to_string())).at(what)
    }

    pub fn undelivered(&self) -> Option<KafkaError> {
        self.undelivered.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

pub fn classify(error: &KafkaError, reason: &str) -> Error {
    use RDKafkaErrorCode::{
        Authentication, ClusterAuthorizationFailed, GroupAuthorizationFailed, MessageSizeTooLarge, SSL,
        SaslAuthenticationFailed, TopicAuthorizationFailed,
    };
    match error.rdkafka_error_code() {
        Some(
            Authentication
            | SaslAuthenticationFailed
            | SSL
            | TopicAuthorizationFailed
            | GroupAuthorizationFailed
            | ClusterAuthorizationFailed,
        ) => Error::new(
            ErrorKind::Denied,
            format!("{reason}; check the credentials and certificates in `kafka.properties`"),
        ),
        Some(MessageSizeTooLarge) => Error::stop(reason),
        _ => Error::outage(reason),
    }
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {reason}");
        let mut last = self.last_error.lock().unwrap_or_else(PoisonError::into_inner);
        let is_summary = matches!(
            error.rdkafka_error_code(),
            Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF)
        );
        if !is_summary && last.as_ref().is_none_or(|last| last.kind != ErrorKind::Denied) {
            *last = Some(classify(&error, reason));
        }
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        let tokens =
            self.tokens.clone().ok_or("set sasl.oauthbearer.token.endpoint.url, .client.id and .client.secret")?;
        // Callbacks come on whichever thread polls, which may be one of the runtime's own.
        let (sender, receiver) = std::sync::mpsc::channel();
        self.runtime.spawn(async move { sender.send(tokens.token().await) });
        let token = receiver.recv()??;
        Ok(OAuthToken { token: token.text, principal_name: "frazil".into(), lifetime_ms: token.expires_ms })
    }
}

impl ConsumerContext for Context {
    /// The group's member only holds partitions; another client fetches them.
    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(partitions) = rebalance {
            let _ = consumer.pause(partitions);
        }
    }
}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            *self.undelivered.lock().unwrap_or_else(PoisonError::into_inner) = Some(error.clone());
        }
    }
}
