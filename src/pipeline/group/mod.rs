//! Moves the tables of one Debezium connector together, from point to point.
//!
//! Each table ingests as it always does. One task for the group takes the place of their materializers: it reads the
//! transaction topic, scans the changelogs, chooses a point, has each table folded up to it, and commits them all.

mod ends;
mod facts;
mod identity;
mod member;
mod plan;
mod reader;
mod record;
mod report;
mod round;
mod session;

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

pub use self::identity::Group;
pub use self::member::Member;
use self::round::{MAX_FINAL_WAIT, Progress};
use self::session::Session;
use super::materialize::DRAIN_TIME;
use super::table_run::FINAL_TIMEOUT;
use crate::error::Error;
use crate::observe::Activity;
use crate::retry::Retries;

impl Group {
    /// Ends once every table's ingestion has, and no further point can be reached.
    pub async fn run(self: Arc<Self>) {
        let (_ended, mut members) = (self.has_ended.clone().drop_guard(), Vec::new());
        let outcome = AssertUnwindSafe(self.work(&mut members, &mut None)).catch_unwind().await;
        for member in members.iter().filter(|_| outcome.is_err()) {
            self.process
                .states
                .stop(&member.run.name, Error::stop("its group's task panicked; please report this as a bug"));
            member.run.stop.cancel();
        }
        for member in &mut members {
            let _ = tokio::time::timeout(FINAL_TIMEOUT, member.close()).await;
        }
    }

    async fn work(self: &Arc<Self>, members: &mut Vec<Member>, session: &mut Option<Session>) {
        let (process, interval) = (&self.process, self.process.config.commit_interval);
        let (mut retries, mut backoff) = (Retries::new(self.targets.is_some()), Retries::for_conflicts());
        let (mut conflicts, mut signalled, mut read_since) = (0, None, None);
        loop {
            members.append(&mut self.arrivals.lock().unwrap_or_else(PoisonError::into_inner));
            members.sort_by(|one, other| one.run.name.cmp(&other.run.name));
            let (is_read, started) = (members.iter().all(Member::has_ended), Instant::now());
            let is_stopping = process.shutdown.is_cancelled() || members.iter().all(|own| own.run.stop.is_cancelled());
            if is_stopping && signalled.get_or_insert(started).elapsed() >= DRAIN_TIME {
                return;
            }
            let is_ours = self.is_ours() || (is_read && self.targets.is_some());
            let progress = if is_ours {
                self.round(members, session, is_read).await
            } else {
                *session = None;
                for member in members.iter_mut() {
                    member.close().await;
                }
                Ok(Progress::None { awaits_time: false })
            };
            if !matches!(progress, Ok(Progress::More)) {
                members.iter().for_each(|member| _ = member.channels.is_materializing.send_replace(false));
            }
            let pause = match progress {
                Err(error) => {
                    *session = None;
                    if !self.recover(members, &mut retries, error).await {
                        return;
                    }
                    continue;
                }
                Ok(Progress::Conflict) => {
                    *session = None;
                    conflicts += 1;
                    members.iter().for_each(|member| member.run.count_conflict(Activity::Group, &mut (conflicts - 1)));
                    backoff.wait().await;
                    continue;
                }
                Ok(Progress::None { awaits_time }) if is_read => {
                    let may_wait = !is_stopping && read_since.get_or_insert(started).elapsed() < MAX_FINAL_WAIT;
                    if !(awaits_time && may_wait) {
                        return session.iter().for_each(|session| session.conclude(members, is_stopping));
                    }
                    Duration::from_millis(100)
                }
                Ok(Progress::More) => Duration::ZERO,
                Ok(Progress::Point) if is_read => Duration::ZERO,
                Ok(Progress::Point) => interval,
                Ok(Progress::None { .. }) => (interval / 2).max(Duration::from_millis(50)),
            };
            conflicts = 0;
            retries.succeeded();
            backoff.succeeded();
            if is_read {
                tokio::time::sleep(pause).await;
            } else if !pause.is_zero() {
                let _ = tokio::time::timeout_at(started + pause, urgent_change(members)).await;
            }
        }
    }

    /// Reports the error of every table, and waits. Returns false where the work is not to be tried again.
    async fn recover(&self, members: &[Member], retries: &mut Retries, error: Error) -> bool {
        let (states, may_retry) =
            (&self.process.states, retries.allow(&error) && !self.process.shutdown.is_cancelled());
        for Member { run, .. } in members {
            if !may_retry {
                states.stop(&run.name, error.clone());
                run.stop.cancel();
            } else if retries.is_worth_reporting(&error) {
                states.stuck(&run.name, Activity::Group, &error);
            }
        }
        if may_retry {
            self.process.shutdown.run_until_cancelled(retries.wait()).await;
        }
        may_retry
    }
}

/// Every table has ended, or one has flushed during a backlog and holds memory until its rows are applied.
async fn urgent_change(members: &[Member]) {
    let flushed = async |member: &Member| {
        loop {
            member.channels.has_changes_for_group.notified().await;
            if member.channels.is_catching_up.load(Relaxed) {
                return;
            }
        }
    };
    let ended = futures::future::join_all(members.iter().map(Member::ending)).map(drop).boxed();
    futures::future::select_all(members.iter().map(|member| flushed(member).boxed()).chain([ended])).await;
}
