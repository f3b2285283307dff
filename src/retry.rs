//! The one retry policy: which failures are tried again, how often, and after how long.
//!
//! It touches only the clock. A bad setting and an error that needs an operator are never retried. An outage is retried
//! until the deadline, or for ever without one. Stale reads and refused credentials are retried a few times in a
//! bounded run, and for ever in a service.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::clock;
use crate::error::{Error, ErrorKind, Result};

/// About twenty seconds of waiting.
const CONFLICT_TRIES: u32 = 18;
/// One reload is enough for outdated metadata, so a stale error that lasts has another cause, such as a missing file.
const STALE_TRIES: u32 = 6;
const DENIED_TRIES: u32 = 3;

pub struct Retries {
    /// Whether the run is meant to end. It then gives up on errors that waiting is unlikely to fix.
    is_bounded: bool,
    /// When to give up on an outage.
    deadline: Option<Instant>,
    failures: u32,
    first_delay: Duration,
    max_delay: Duration,
    delays: Option<ExponentialBackoff>,
}

impl Retries {
    /// For errors of any kind. `is_bounded` is for a command or a run that is meant to end.
    pub fn new(is_bounded: bool) -> Self {
        let (first_delay, max_delay) = (Duration::from_millis(130), Duration::from_secs(10));
        Self { is_bounded, deadline: None, failures: 0, first_delay, max_delay, delays: None }
    }

    /// For races with other writers, which a short wait ends.
    pub fn for_conflicts() -> Self {
        Self { first_delay: Duration::from_millis(7), max_delay: Duration::from_millis(1300), ..Self::new(true) }
    }

    /// For a bounded run that waits out an outage only for this long.
    pub fn within(limit: Duration) -> Self {
        Self { deadline: Some(Instant::now() + limit), ..Self::new(true) }
    }

    pub fn succeeded(&mut self) {
        (self.failures, self.delays) = (0, None);
    }

    /// Counts the failure, and says whether to try again. Outages are not counted.
    pub fn allow(&mut self, error: &Error) -> bool {
        self.failures += u32::from(error.kind != ErrorKind::Outage);
        match error.kind {
            ErrorKind::Outage => self.deadline.is_none_or(|deadline| Instant::now() < deadline),
            ErrorKind::Stale => !self.is_bounded || self.failures < STALE_TRIES,
            ErrorKind::Denied => !self.is_bounded || self.failures < DENIED_TRIES,
            ErrorKind::BadSetting | ErrorKind::Stop => false,
        }
    }

    /// Another writer getting in first once or twice is ordinary.
    pub fn is_worth_reporting(&self, error: &Error) -> bool {
        error.kind != ErrorKind::Stale || self.failures > 2
    }

    /// Each wait is twice the last, up to a ceiling. Jitter adds up to as much again, so that competing writers drift
    /// apart.
    pub async fn wait(&mut self) {
        let delays = self.delays.get_or_insert_with(|| {
            let doubling = ExponentialBuilder::new().with_min_delay(self.first_delay).with_max_delay(self.max_delay);
            doubling.without_max_times().with_jitter().with_jitter_seed(clock::random()).build()
        });
        tokio::time::sleep(delays.next().unwrap_or(self.max_delay)).await;
    }

    /// Waits for the next try, or gives the error back if there is to be none.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        if !self.allow(&error) {
            return Err(error);
        }
        self.wait().await;
        Ok(())
    }

    /// Waits for the next try after a commit conflict, or fails if there have been too many.
    pub async fn after_conflict(&mut self) -> Result<()> {
        self.failures += 1;
        if self.failures >= CONFLICT_TRIES {
            return Err(Error::endless_conflicts());
        }
        self.wait().await;
        Ok(())
    }
}
