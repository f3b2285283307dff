//! The connectors of this process: the one of `frazil run`, or those that the topic of `frazil serve` lists.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio_util::sync::CancellationToken;

use super::answer::{Answer, Failure};
use super::ledger::{Change, Ledger};
use super::picture::Picture;
use super::{Connector, Loader, Order, Token};
use crate::config::ApiSettings;
use crate::error::{Error, Result};
use crate::observe::{metrics, safe_line};
use crate::source::ConfigTopic;

#[derive(Default)]
struct Roster {
    connectors: BTreeMap<String, Arc<Connector>>,
    /// Those that nobody runs yet.
    arrivals: Vec<Arc<Connector>>,
    is_loaded: bool,
    cluster_id: Option<String>,
    /// Why the topic cannot be read.
    trouble: Option<String>,
}

struct Store {
    topic: ConfigTopic,
    ledger: Ledger,
}

pub struct Host {
    pub settings: ApiSettings,
    pub token: Token,
    pub address: SocketAddr,
    pub worker_id: String,
    pub metrics: PrometheusHandle,
    /// Only `frazil serve` has these two.
    loader: Option<Loader>,
    store: Option<Mutex<Store>>,
    roster: Mutex<Roster>,
    shutdown: CancellationToken,
}

impl Host {
    fn new(settings: &ApiSettings, token: Token, address: SocketAddr, shutdown: &CancellationToken) -> Result<Self> {
        let machine = std::env::var("HOSTNAME").ok().filter(|_| address.ip().is_unspecified());
        Ok(Self {
            settings: settings.clone(),
            token,
            address,
            worker_id: machine.map_or_else(|| address.to_string(), |machine| format!("{machine}:{}", address.port())),
            metrics: metrics::install()?,
            loader: None,
            store: None,
            roster: Mutex::default(),
            shutdown: shutdown.clone(),
        })
    }

    pub fn of_one(
        settings: &ApiSettings,
        token: Token,
        address: SocketAddr,
        connector: &Arc<Connector>,
    ) -> Result<Self> {
        let connectors = BTreeMap::from([(connector.name.clone(), connector.clone())]);
        let roster = Mutex::new(Roster { connectors, is_loaded: true, ..Roster::default() });
        Ok(Self { roster, ..Self::new(settings, token, address, &connector.ended)? })
    }

    pub fn of_topic(
        settings: &ApiSettings,
        token: Token,
        address: SocketAddr,
        topic: ConfigTopic,
        loader: Loader,
        shutdown: &CancellationToken,
    ) -> Result<Self> {
        let store = Mutex::new(Store { topic, ledger: Ledger::default() });
        Ok(Self { loader: Some(loader), store: Some(store), ..Self::new(settings, token, address, shutdown)? })
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn store(&self) -> Option<MutexGuard<'_, Store>> {
        self.store.as_ref().map(|store| store.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn loader(&self) -> Answer<&Loader> {
        self.loader.as_ref().ok_or_else(|| {
            Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "`frazil run` takes its one connector from its file; `frazil serve` takes them from this API",
            )
        })
    }

    /// An empty list before the topic is read would tell tools that the connectors are gone.
    pub(super) fn connectors(&self) -> Answer<BTreeMap<String, Arc<Connector>>> {
        let roster = self.roster();
        if roster.is_loaded {
            return Ok(roster.connectors.clone());
        }
        let cause = roster.trouble.as_deref().unwrap_or("this worker is starting");
        Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, format!("the connectors are not known yet: {cause}")))
    }

    pub(super) fn connector(&self, name: &str) -> Answer<Arc<Connector>> {
        self.connectors()?.remove(name).ok_or_else(|| Failure::no_connector(name))
    }

    pub(super) fn pictures(&self) -> Vec<Picture> {
        self.connectors().unwrap_or_default().values().map(|connector| connector.picture()).collect()
    }

    pub(super) fn cluster_id(&self) -> Option<String> {
        let own = self.roster().cluster_id.clone();
        own.or_else(|| self.pictures().into_iter().find_map(|picture| picture.survey.cluster_id))
    }

    /// What is wrong with the worker itself.
    pub(super) fn problem(&self) -> Option<String> {
        let roster = self.roster();
        if self.shutdown.is_cancelled() {
            return Some("this worker is shutting down".to_owned());
        }
        roster.trouble.clone().or_else(|| (!roster.is_loaded).then(|| "this worker is starting".to_owned()))
    }

    /// Why it is not ready.
    pub(super) fn problems(&self, pictures: &[Picture]) -> Vec<String> {
        self.problem().into_iter().chain(pictures.iter().flat_map(Picture::problems)).collect()
    }

    /// The connectors that have appeared since the last call.
    pub fn take_arrivals(&self) -> Vec<Arc<Connector>> {
        std::mem::take(&mut self.roster().arrivals)
    }

    /// Follows the topic to its end. It blocks.
    pub fn catch_up(&self) -> Result<()> {
        self.store().map_or(Ok(()), |mut store| self.follow(&mut store))
    }

    fn follow(&self, store: &mut Store) -> Result<()> {
        let read = store.topic.read_on();
        self.roster().trouble = read.as_ref().err().map(|cause| safe_line(&cause.to_string()));
        let (notes, is_loaded) = (read?, self.roster().is_loaded);
        if notes.is_empty() && is_loaded {
            return Ok(());
        }
        for (offset, note) in notes {
            store.ledger.enter(offset, note);
        }
        let (orders, cluster_id) = (store.ledger.orders(), store.topic.cluster_id());
        let mut roster = self.roster();
        for (_, deleted) in roster.connectors.extract_if(.., |name, _| !orders.contains_key(name)) {
            deleted.ended.cancel();
        }
        for (name, order) in orders {
            if let Some(connector) = roster.connectors.get(&name) {
                connector.obey(|own| *own = order);
                continue;
            }
            let connector = Arc::new(Connector::new(name.clone(), order, &self.shutdown));
            roster.arrivals.push(connector.clone());
            roster.connectors.insert(name, connector);
        }
        roster.is_loaded = true;
        roster.cluster_id = cluster_id;
        Ok(())
    }

    /// Stores what `decide` makes of the connector's newest order. Returns whether there was one. It blocks.
    pub(super) fn write(&self, name: &str, decide: impl FnOnce(Option<Order>) -> Answer<Vec<Change>>) -> Answer<bool> {
        let Some(mut store) = self.store() else {
            let connector = self.connector(name)?;
            for change in decide(Some(connector.order()))? {
                connector.obey(|order| change.apply(order));
            }
            return Ok(true);
        };
        self.follow(&mut store)?;
        let known = store.ledger.order(name);
        let existed = known.is_some();
        let notes: Vec<_> = decide(known)?.iter().flat_map(|change| change.notes(name)).collect();
        store.topic.write(&notes)?;
        self.follow(&mut store)?;
        Ok(existed)
    }
}

/// Runs a part of a request that waits for Kafka or reads files.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Answer<T> + Send + 'static) -> Answer<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::from)?
}

/// Makes one change to a connector that exists.
pub async fn steer(host: Arc<Host>, name: String, change: Change) -> Answer<()> {
    blocking(move || {
        let decide = |known: Option<Order>| match known {
            Some(_) => Ok(vec![change]),
            None => Err(Failure::no_connector(&name)),
        };
        host.write(&name, decide).map(|_| ())
    })
    .await
}
