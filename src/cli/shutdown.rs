//! The signals that end a command, and the limit on how long that takes.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

/// Below the minute that the shipped deployments allow before they kill the process.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(45);

/// Whatever holds a shutdown up, this ends it. It has a thread of its own, in case the runtime's are all blocked.
fn exit_at_the_limit() {
    std::thread::spawn(|| {
        std::thread::sleep(SHUTDOWN_LIMIT);
        tracing::error!(
            "the shutdown has not ended within {} seconds; Kafka, the catalog or the store may not be answering. The \
             next run goes on from what is stored",
            SHUTDOWN_LIMIT.as_secs()
        );
        std::process::exit(1);
    });
}

/// The first SIGINT or SIGTERM cancels the token; a second one exits at once, which is safe too.
pub fn on_signal() -> Result<CancellationToken> {
    let listen = |kind| signal(kind).map_err(|error| Error::stop(format!("cannot listen for signals: {error}")));
    let (mut interrupts, mut terminations, token) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?, CancellationToken::new());
    let shutdown = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
            if shutdown.is_cancelled() {
                std::process::exit(1);
            }
            tracing::info!("flushing and committing before exit; signal again to exit at once");
            shutdown.cancel();
            exit_at_the_limit();
        }
    });
    Ok(token)
}
