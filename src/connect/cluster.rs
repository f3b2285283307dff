//! Runs every connector that the config topic lists. Each connector's group spreads its work over the workers.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::connector::Connector;
use super::posted::Loader;
use super::supervise::{Ending, keep_running};
use super::worker::Worker;
use crate::config::{Config, Properties};
use crate::error::{Error, ErrorKind, Result};

const FOLLOW_EVERY: Duration = Duration::from_millis(250);
const READ_SECRETS_EVERY: Duration = Duration::from_secs(5);

/// Fails only on a wrong setting. While Kafka is unreachable, the connectors keep their last desired state.
pub async fn follow(worker: &Arc<Worker>, loader: &Loader, running: &mut JoinSet<Result<()>>) -> Result<()> {
    let mut has_failed = false;
    loop {
        let own = worker.clone();
        let caught_up = tokio::task::spawn_blocking(move || own.catch_up()).await?;
        match &caught_up {
            Err(cause) if cause.kind == ErrorKind::BadSetting => return Err(cause.clone()),
            Err(cause) if !has_failed => tracing::warn!("retrying: {cause}"),
            Ok(()) if has_failed => tracing::info!("the connectors' topic can be read again"),
            _ => {}
        }
        has_failed = caught_up.is_err();
        for connector in worker.take_arrivals() {
            let (loader, runtime) = (loader.clone(), Handle::current());
            // Closing a Kafka client blocks, which on a thread of its own holds up no other connector.
            running.spawn_blocking(move || runtime.block_on(run_connector(&connector, &loader)));
        }
        while let Some(ended) = running.try_join_next() {
            // These were deleted, and the log has how they ended.
            let _ = ended?;
        }
        tokio::time::sleep(if has_failed { 4 * FOLLOW_EVERY } else { FOLLOW_EVERY }).await;
    }
}

/// Starts the connector again when its secrets are rotated, or a reload of the worker's settings changes its own. Runs
/// until it is dropped.
async fn follow_settings(connector: &Connector, loader: &Loader, running: &Mutex<Option<Arc<Config>>>) {
    let (name, mut reloads) = (&connector.name, loader.worker.subscribe());
    loop {
        let is_reloaded = tokio::time::timeout(READ_SECRETS_EVERY, reloads.changed()).await.is_ok();
        let Some(config) = running.lock().unwrap_or_else(PoisonError::into_inner).clone() else {
            // It was refused, perhaps for the worker's settings.
            if is_reloaded {
                connector.reconnect();
            }
            continue;
        };
        let Some(properties) = &config.connector else { continue };
        let previewed = loader.preview(properties).and_then(|now| {
            if !is_reloaded {
                config.written.check_keeps_secrets(&now.written)?;
            }
            Ok(now)
        });
        match previewed {
            Ok(now) => {
                connector.set_reload_error(None);
                let has_new_secrets = !config.written.changes_to(&now.written).of_clients.is_empty();
                if has_new_secrets || (is_reloaded && config.written != now.written) {
                    tracing::info!("connector {name}: a file of its settings has changed, so it connects again");
                    connector.reconnect();
                }
            }
            Err(cause) => {
                let problem = format!("connector {name} keeps its old settings: {cause}");
                if is_reloaded {
                    tracing::error!("{problem}");
                }
                connector.set_reload_error(Some(problem));
            }
        }
    }
}

async fn run_connector(connector: &Connector, loader: &Loader) -> Result<()> {
    let name = &connector.name;
    tracing::info!("connector {name} begins in this worker");
    let running = Mutex::new(None);
    let load = |properties: &Properties| {
        let loaded = loader.load(name, properties);
        *running.lock().unwrap_or_else(PoisonError::into_inner) = loaded.as_ref().ok().cloned();
        loaded
    };
    let outcome = tokio::select! {
        outcome = keep_running(connector, Ending::AwaitRestart, load) => outcome,
        () = follow_settings(connector, loader, &running) => Ok(()),
    };
    match &outcome {
        Ok(()) => tracing::info!("connector {name} has ended in this worker"),
        Err(cause) => tracing::error!("connector {name} has ended in this worker: {cause}"),
    }
    outcome.map_err(|_| Error::stop(format!("connector {name} did not end cleanly, for the reason above")))
}
