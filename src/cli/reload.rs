//! Reads the settings again, on SIGHUP and when their files change, and gives them to the running connector.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::Instant;

use super::settings::Resolved;
use crate::config::Config;
use crate::connect::Connector;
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
    pub connector: Arc<Connector>,
    /// The settings that the process started with.
    pub first: Arc<Config>,
    /// Reads the files, and those that they refer to. It blocks.
    pub read: Arc<dyn Fn() -> Result<Resolved> + Send + Sync>,
}

/// What a reading is compared by.
type Contents = Result<toml::Table, String>;

fn contents_of(read: &Result<Resolved>) -> Contents {
    read.as_ref().map(|own| own.document.root.clone()).map_err(ToString::to_string)
}

impl Reloader {
    /// Runs until it is dropped. `first` is the document that the process started with.
    pub async fn run(self, first: toml::Table, mut hangups: Signal) {
        let mut handled: Contents = Ok(first);
        let (mut previous, mut retry_at) = (handled.clone(), None::<Instant>);
        loop {
            let is_asked = tokio::time::timeout(READ_EVERY, hangups.recv()).await.is_ok();
            let read = self.read.clone();
            let read = tokio::task::spawn_blocking(move || (*read)()).await.map_err(Error::from).flatten();
            let contents = contents_of(&read);
            // Half of a file can be valid, and lack a table's masks. So a change counts once it is read twice.
            let is_steady = std::mem::replace(&mut previous, contents.clone()) == contents;
            let is_due = contents != handled || retry_at.is_some_and(|at| Instant::now() >= at);
            if !(is_asked || (is_steady && is_due)) {
                continue;
            }
            (handled, retry_at) = (contents, None);
            let problem = match self.apply(read).await {
                Ok(of_api) if of_api.is_empty() => None,
                Ok(of_api) => Some(format!("{}; the other settings are reloaded", needs_restart(&of_api))),
                Err(cause) => {
                    retry_at = (cause.kind != ErrorKind::BadSetting).then(|| Instant::now() + RETRY_AFTER);
                    Some(format!("the settings are not reloaded, and the old ones stay: {cause}"))
                }
            };
            match &problem {
                Some(problem) => tracing::error!("{problem}"),
                None => tracing::info!("the settings are reloaded"),
            }
            self.connector.set_reload_error(problem);
        }
    }

    /// Returns the settings of the API that have changed, and stay as they were.
    async fn apply(&self, read: Result<Resolved>) -> Result<Vec<String>> {
        let config = read?.into_config()?;
        let since_start = self.first.written.changes_to(&config.written);
        // The rest of the file may count on these, such as new tables on another catalog.
        if !since_start.of_process.is_empty() {
            return Err(Error::bad_setting(needs_restart(&since_start.of_process)));
        }
        let current = self.connector.controls.config().unwrap_or_else(|| self.first.clone());
        let of_clients = current.written.changes_to(&config.written).of_clients;
        let reloaded = check_reloaded(config).await?;
        if !of_clients.is_empty() {
            tracing::info!("all tables commit and connect again, for the change of {}", quoted(&of_clients));
        }
        self.connector.reload(reloaded, !of_clients.is_empty());
        Ok(since_start.of_api)
    }
}

fn needs_restart(settings: &[String]) -> String {
    format!("a change of {} needs a restart", quoted(settings))
}

fn quoted(settings: &[String]) -> String {
    settings.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
