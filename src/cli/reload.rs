//! Reads the settings again, on SIGHUP and when their files change, and gives them to the running connectors.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Instant;

use super::settings::{Contents, Resolved};
use crate::config::Config;
use crate::connect::{Connector, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::pipeline::check_reloaded;

const READ_EVERY: Duration = Duration::from_secs(1);
/// For settings that could not be checked, or whose new credentials do not work yet.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// From here on, SIGHUP no longer ends the process.
pub fn hangups() -> Result<Signal> {
    signal(SignalKind::hangup()).map_err(|error| Error::stop(format!("cannot listen for signals: {error}")))
}

pub struct Reloader {
    /// The one that the settings describe. Those of `frazil serve` may describe none.
    pub connector: Option<Arc<Connector>>,
    /// That of `frazil serve`, which has the posted connectors.
    pub worker: Option<Arc<Worker>>,
    /// The token that the API asks for, if there is an API.
    pub token: Option<watch::Sender<String>>,
    /// The settings that the process started with.
    pub first: Arc<Config>,
    pub files: Vec<PathBuf>,
    /// Reads the files, and those that they refer to. It blocks.
    pub read: Arc<dyn Fn() -> Result<Resolved> + Send + Sync>,
}

fn is_empty(file: &Path) -> bool {
    file.metadata().is_ok_and(|about| about.len() == 0)
}

impl Reloader {
    /// Runs until it is dropped. `first` is what the files held when the process started.
    pub async fn run(mut self, first: Contents, mut hangups: Signal) {
        self.files.retain(|file| !is_empty(file));
        let mut handled: Result<Contents, String> = Ok(first);
        let (mut current, mut previous, mut retry_at) = (self.first.clone(), handled.clone(), None::<Instant>);
        loop {
            let is_asked = tokio::time::timeout(READ_EVERY, hangups.recv()).await.is_ok();
            let read = self.read_files().await;
            let contents = read.as_ref().map(Resolved::contents).map_err(ToString::to_string);
            // Half of a file can be valid, and lack a table's masks. So a change counts once it is read twice.
            let is_steady = std::mem::replace(&mut previous, contents.clone()) == contents;
            let is_due = contents != handled || retry_at.is_some_and(|at| Instant::now() >= at);
            if !(is_asked || (is_steady && is_due)) {
                continue;
            }
            (handled, retry_at) = (contents, None);
            let problem = match self.apply(read, &current, is_asked).await {
                Ok(config) => {
                    current = config;
                    let of_api = self.first.written.changes_to(&current.written).of_api;
                    (!of_api.is_empty()).then(|| format!("{}; the other settings are reloaded", needs_restart(&of_api)))
                }
                Err(cause) => {
                    retry_at = (cause.kind != ErrorKind::BadSetting).then(|| Instant::now() + RETRY_AFTER);
                    Some(format!("the settings are not reloaded, and the old ones stay: {cause}"))
                }
            };
            match &problem {
                Some(problem) => tracing::error!("{problem}"),
                None => tracing::info!("the settings are reloaded"),
            }
            if let Some(connector) = &self.connector {
                connector.set_reload_error(problem);
            } else if let Some(worker) = &self.worker {
                worker.set_reload_error(problem);
            }
        }
    }

    async fn read_files(&self) -> Result<Resolved> {
        let (read, files) = (self.read.clone(), self.files.clone());
        // A shell empties a file before the command that is to fill it starts, and flags can make that valid.
        let reading = tokio::task::spawn_blocking(move || match files.iter().find(|file| is_empty(file)) {
            Some(file) => Err(Error::bad_setting(format!("{} is empty", file.display()))),
            None => (*read)(),
        });
        reading.await?
    }

    /// Returns the settings that have taken the place of the `current` ones. With `is_asked` the operator has sent
    /// SIGHUP, and so the files are complete.
    async fn apply(&self, read: Result<Resolved>, current: &Config, is_asked: bool) -> Result<Arc<Config>> {
        let mut read = read?;
        let (under_posted, config) = (read.under_posted.take(), read.into_config()?);
        let of_process = self.first.written.changes_to(&config.written).of_process;
        // The rest of the file may count on these, such as new tables on another catalog.
        if !of_process.is_empty() {
            return Err(Error::bad_setting(needs_restart(&of_process)));
        }
        if !is_asked {
            current.written.check_keeps_secrets(&config.written)?;
        }
        let hides_like = (!is_asked).then_some(current);
        let reloaded = if self.connector.is_some() {
            Some(check_reloaded(config.clone(), hides_like).await?)
        } else if config.has_topics() {
            return Err(Error::bad_setting("a connector in the worker's file needs a `name`, and a restart"));
        } else {
            hides_like.map_or(Ok(()), |old| config.check_still_hides(old, &[]))?;
            None
        };
        let of_clients = current.written.changes_to(&config.written).of_clients;
        if !of_clients.is_empty() {
            if let Some(worker) = self.worker.clone() {
                let config = config.clone();
                tokio::task::spawn_blocking(move || worker.reconnect(&config)).await??;
            }
            tracing::info!("all tables commit and connect again, for the change of {}", quoted(&of_clients));
        }
        if let Some((connector, reloaded)) = self.connector.as_ref().zip(reloaded) {
            connector.reload(reloaded, !of_clients.is_empty());
        }
        if let Some((worker, settings)) = self.worker.as_ref().zip(under_posted) {
            worker.reload(settings);
        }
        if let (Some(token), Some(_), Some(new)) = (&self.token, &self.first.api.token, &config.api.token) {
            token.send_replace(new.clone());
        }
        Ok(config)
    }
}

fn needs_restart(settings: &[String]) -> String {
    format!("a change of {} needs a restart", quoted(settings))
}

fn quoted(settings: &[String]) -> String {
    settings.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
