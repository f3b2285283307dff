//! Tells a store that has stopped answering from a transfer that is slow.
//!
//! The client shows no progress of an upload. So while a request takes long, the store is asked for the file's metadata,
//! and any answer to that, even a refusal, shows that it is alive. A download shows its progress, and must make some.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};
use tokio::time::{Instant, sleep, timeout};

use super::failure::failure;
use crate::error::{Error, Result};

const PROBE_EVERY: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// After a probe has failed, requests fail at once, so that neither a cleanup nor the next table waits all over again.
const FAIL_AT_ONCE: Duration = Duration::from_secs(5);
/// For this long after a store fell silent it gets less time, which keeps a shutdown short.
const SUSPECT_FOR: Duration = Duration::from_secs(60);
const SUSPECT_TIMEOUT: Duration = Duration::from_secs(2);
/// An upload of this size is not slow for its size, so it has a time limit even if the store answers other requests.
const SMALL_BYTES: usize = 64 << 10;
const SMALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a download may wait for its next bytes.
const DOWNLOAD_PAUSE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
struct Silence {
    began: Instant,
    confirmed: Instant,
}

/// By store. Each table has its own clients, and all are to learn what one has found.
static SILENCES: Mutex<BTreeMap<String, Silence>> = Mutex::new(BTreeMap::new());

fn silences() -> MutexGuard<'static, BTreeMap<String, Silence>> {
    SILENCES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Watches the requests for one file.
pub struct Watchdog {
    pub client: Arc<dyn ObjectStore>,
    pub path: Path,
    pub uri: String,
    /// The bucket and its endpoint.
    pub store: String,
}

impl Watchdog {
    /// Gives `request` up once the store no longer answers.
    pub async fn watch<T>(&self, request: impl Future<Output = T>) -> Result<T> {
        let known = silences().get(&self.store).copied();
        if known.is_some_and(|silence| silence.confirmed.elapsed() < FAIL_AT_ONCE) {
            return Err(self.silent());
        }
        let suspect_since = known.map(|silence| silence.began).filter(|began| began.elapsed() < SUSPECT_FOR);
        tokio::select! {
            biased;
            answer = request => Ok(answer),
            () = self.until_silent(suspect_since.is_some()) => {
                let confirmed = Instant::now();
                silences().insert(self.store.clone(), Silence { began: suspect_since.unwrap_or(confirmed), confirmed });
                Err(self.silent())
            }
        }
    }

    /// For the request that completes a file of `bytes`.
    pub async fn watch_upload<T>(&self, bytes: usize, request: impl Future<Output = T>) -> Result<T> {
        let watched = self.watch(request);
        if bytes > SMALL_BYTES {
            return watched.await;
        }
        timeout(SMALL_TIMEOUT, watched).await.unwrap_or_else(|_| Err(self.silent()))
    }

    /// Reads a range of the file, or all of it. It is to be watched like any request.
    pub async fn download(&self, range: Option<Range<u64>>) -> Result<Bytes> {
        let request = self.client.get_opts(&self.path, GetOptions::new().with_range(range));
        let answer = timeout(DOWNLOAD_PAUSE, request).await.map_err(|_| self.silent())?;
        let answer = answer.map_err(|error| failure(&self.uri, &error))?;
        let size = answer.range.end.saturating_sub(answer.range.start);
        let (mut body, mut bytes) = (answer.into_stream(), Vec::<u8>::new());
        // The size is the store's word, so a failure to reserve it must not end the process.
        let _ = bytes.try_reserve_exact(usize::try_from(size).unwrap_or(0));
        while let Some(part) = timeout(DOWNLOAD_PAUSE, body.next()).await.map_err(|_| self.silent())? {
            bytes.extend_from_slice(&part.map_err(|error| failure(&self.uri, &error))?);
        }
        Ok(bytes.into())
    }

    async fn until_silent(&self, is_suspect: bool) {
        if is_suspect && !self.answers_within(SUSPECT_TIMEOUT).await {
            return;
        }
        loop {
            sleep(PROBE_EVERY).await;
            if !self.answers_within(PROBE_TIMEOUT).await {
                return;
            }
        }
    }

    async fn answers_within(&self, limit: Duration) -> bool {
        let has_answered = timeout(limit, Box::pin(self.client.head(&self.path))).await.is_ok();
        if has_answered {
            silences().remove(&self.store);
        }
        has_answered
    }

    fn silent(&self) -> Error {
        Error::outage(format!("{}: the store does not answer; check it, and any proxy on the way to it", self.uri))
    }
}
