//! The connectors of this process: the one of `frazil run`, or those that the topic of `frazil serve` lists.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use tokio_util::sync::CancellationToken;

use super::answer::{Answer, Failure};
use super::config_state::{Change, ConfigState};
use super::config_topic::ConfigTopic;
use super::connector::{Connector, DesiredState};
use super::connector_status::ConnectorStatus;
use super::posted::{Loader, WorkerSettings};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::observe::safe_line;

#[derive(Default)]
struct Connectors {
    connectors: BTreeMap<String, Arc<Connector>>,
    /// Those that nobody runs yet.
    arrivals: Vec<Arc<Connector>>,
    is_loaded: bool,
    cluster_id: Option<String>,
    /// Why the topic cannot be read.
    trouble: Option<String>,
    /// Why the settings under the posted connectors are not those in the worker's file.
    reload_error: Option<String>,
}

struct Store {
    topic: ConfigTopic,
    state: ConfigState,
}

pub struct Worker {
    pub worker_id: String,
    /// Only `frazil serve` has these two.
    loader: Option<Loader>,
    store: Option<Mutex<Store>>,
    /// The name of the connector that its file describes, which the topic has no say in.
    of_file: Option<String>,
    listed: Mutex<Connectors>,
    shutdown: CancellationToken,
}

impl Worker {
    fn new(address: SocketAddr, shutdown: &CancellationToken) -> Self {
        let machine = std::env::var("HOSTNAME").ok().filter(|_| address.ip().is_unspecified());
        Self {
            worker_id: machine.map_or_else(|| address.to_string(), |machine| format!("{machine}:{}", address.port())),
            loader: None,
            store: None,
            of_file: None,
            listed: Mutex::default(),
            shutdown: shutdown.clone(),
        }
    }

    pub fn of_one(address: SocketAddr, connector: &Arc<Connector>) -> Self {
        let connectors = BTreeMap::from([(connector.name.clone(), connector.clone())]);
        let listed = Mutex::new(Connectors { connectors, is_loaded: true, ..Connectors::default() });
        Self { listed, ..Self::new(address, &connector.ended) }
    }

    pub fn of_topic(address: SocketAddr, topic: ConfigTopic, loader: Loader, shutdown: &CancellationToken) -> Self {
        let store = Mutex::new(Store { topic, state: ConfigState::default() });
        Self { loader: Some(loader), store: Some(store), ..Self::new(address, shutdown) }
    }

    /// Adds the connector that the file of `frazil serve` describes. The caller runs it.
    pub fn with_connector_of_file(self, connector: Option<&Arc<Connector>>) -> Self {
        self.listed().connectors.extend(connector.map(|own| (own.name.clone(), own.clone())));
        Self { of_file: connector.map(|own| own.name.clone()), ..self }
    }

    fn is_of_file(&self, name: &str) -> bool {
        self.of_file.as_deref() == Some(name)
    }

    fn listed(&self) -> MutexGuard<'_, Connectors> {
        self.listed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn store(&self) -> Option<MutexGuard<'_, Store>> {
        self.store.as_ref().map(|store| store.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn loader(&self) -> Answer<&Loader> {
        self.loader.as_ref().ok_or_else(|| {
            Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "`frazil run` takes its one connector from its file; `frazil serve` takes them from this API",
            )
        })
    }

    /// An empty list before the topic is read would tell tools that the connectors are gone.
    pub fn connectors(&self) -> Answer<BTreeMap<String, Arc<Connector>>> {
        let listed = self.listed();
        if listed.is_loaded {
            return Ok(listed.connectors.clone());
        }
        let cause = listed.trouble.as_deref().unwrap_or("this worker is starting");
        Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, format!("the connectors are not known yet: {cause}")))
    }

    pub fn connector(&self, name: &str) -> Answer<Arc<Connector>> {
        self.connectors()?.remove(name).ok_or_else(|| Failure::no_connector(name))
    }

    pub fn statuses(&self) -> Vec<ConnectorStatus> {
        let reload_error = self.listed().reload_error.clone();
        let status_of = |connector: &Arc<Connector>| {
            let mut status = connector.status();
            status.reload_error = reload_error.clone().or(status.reload_error.take());
            status
        };
        self.connectors().unwrap_or_default().values().map(status_of).collect()
    }

    /// For a file that describes no connector. Every posted one then shows the problem.
    pub fn set_reload_error(&self, problem: Option<String>) {
        self.listed().reload_error = problem.as_deref().map(safe_line);
    }

    pub fn cluster_id(&self) -> Option<String> {
        let own = self.listed().cluster_id.clone();
        own.or_else(|| self.statuses().into_iter().find_map(|status| status.observed.cluster_id))
    }

    /// What is wrong with the worker itself.
    pub fn problem(&self) -> Option<String> {
        let listed = self.listed();
        if self.shutdown.is_cancelled() {
            return Some("this worker is shutting down".to_owned());
        }
        listed.trouble.clone().or_else(|| (!listed.is_loaded).then(|| "this worker is starting".to_owned()))
    }

    /// Why it is not ready.
    pub fn problems(&self, statuses: &[ConnectorStatus]) -> Vec<String> {
        self.problem().into_iter().chain(statuses.iter().flat_map(ConnectorStatus::problems)).collect()
    }

    /// The connectors that have appeared since the last call.
    pub fn take_arrivals(&self) -> Vec<Arc<Connector>> {
        std::mem::take(&mut self.listed().arrivals)
    }

    /// Gives the posted connectors new settings to lie on.
    pub fn reload(&self, settings: Arc<WorkerSettings>) {
        if let Some(loader) = &self.loader {
            loader.worker.send_replace(settings);
        }
    }

    /// Gives the topic new Kafka clients. It blocks.
    pub fn reconnect(&self, config: &Config) -> Result<()> {
        self.store().map_or(Ok(()), |mut store| store.topic.reconnect(config))
    }

    /// Follows the topic to its end. It blocks.
    pub fn catch_up(&self) -> Result<()> {
        self.store().map_or(Ok(()), |mut store| self.follow(&mut store))
    }

    fn follow(&self, store: &mut Store) -> Result<()> {
        let read = store.topic.read_on();
        self.listed().trouble = read.as_ref().err().map(|cause| safe_line(&cause.to_string()));
        let (notes, is_loaded) = (read?, self.listed().is_loaded);
        if notes.is_empty() && is_loaded {
            return Ok(());
        }
        for (offset, note) in notes {
            store.state.enter(offset, note);
        }
        let (desired_states, cluster_id) = (store.state.desired_states(), store.topic.cluster_id());
        let mut listed = self.listed();
        for (_, deleted) in
            listed.connectors.extract_if(.., |name, _| !desired_states.contains_key(name) && !self.is_of_file(name))
        {
            deleted.ended.cancel();
        }
        for (name, desired) in desired_states.into_iter().filter(|(name, _)| !self.is_of_file(name)) {
            if let Some(connector) = listed.connectors.get(&name) {
                connector.update_desired(|own| *own = desired);
                continue;
            }
            let connector = Arc::new(Connector::new(name.clone(), desired, &self.shutdown));
            listed.arrivals.push(connector.clone());
            listed.connectors.insert(name, connector);
        }
        listed.is_loaded = true;
        listed.cluster_id = cluster_id;
        Ok(())
    }

    /// Stores the changes that `decide` makes to the connector's newest desired state. Returns whether the connector
    /// existed. It blocks.
    pub fn write(&self, name: &str, decide: impl FnOnce(Option<DesiredState>) -> Answer<Vec<Change>>) -> Answer<bool> {
        let Some(mut store) = self.store().filter(|_| !self.is_of_file(name)) else {
            let connector = self.connector(name)?;
            for change in decide(Some(connector.desired()))? {
                if matches!(change, Change::Configure(_) | Change::Delete) {
                    let message = format!("connector {name} comes from this worker's file; change it there");
                    return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, message));
                }
                connector.update_desired(|desired| change.apply(desired));
            }
            return Ok(true);
        };
        self.follow(&mut store)?;
        let known = store.state.desired(name);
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
pub async fn change_connector(worker: Arc<Worker>, name: String, change: Change) -> Answer<()> {
    blocking(move || {
        let decide = |known: Option<DesiredState>| match known {
            Some(_) => Ok(vec![change]),
            None => Err(Failure::no_connector(&name)),
        };
        worker.write(&name, decide).map(|_| ())
    })
    .await
}
