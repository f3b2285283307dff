//! One table's work: ingestion beside materialization and maintenance, each retrying by itself.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::ingest::{End, Ingest};
use crate::change::{Offset, Offsets, TopicPartition};
use crate::changelog::{FreshFile, HandOver};
use crate::retry::Retries;

use crate::config::TableName;
use crate::error::{Error, Result};
use crate::materialize::{Materializer, Step};
use crate::observe::Activity;
use crate::table::Table;
use crate::table::profile::Profile;

/// After a signal, no new cut is begun later than this; the changelog keeps the rest.
const DRAIN_TIME: Duration = Duration::from_secs(20);

/// How long a flush waits for the materializer to make room for it in memory, rather than leave it to be read back.
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(3);
const TURN_PATIENCE: Duration = Duration::from_secs(60);
/// Losing a race now and then is ordinary, and this many in a row is not.
const LOSSES_WORTH_REPORTING: u32 = 12;
const HOLD_PATIENCE: Duration = Duration::from_secs(30);

pub struct TableTask {
    pub shared: Arc<Shared>,
    pub name: TableName,
    /// In a run that is meant to end: how far the table must get.
    pub targets: Option<Offsets>,
    /// Cancelled by a signal, or when the table stops.
    pub stop: CancellationToken,
    pub flushes: AtomicU64,
    /// How far this process has read.
    progress: Mutex<Offsets>,
    /// The main table, once it exists.
    pub main: watch::Sender<Option<Table>>,
    /// Held for a commit to the main table, so that our own writers do not make each other start over.
    pub commit_turn: Arc<tokio::sync::Mutex<()>>,
    /// Changes with each commit of this process, which may make maintenance due.
    pub commits: watch::Sender<()>,
    /// The last flush came on size, not on the interval.
    pub is_catching_up: AtomicBool,
    fresh: Arc<HandOver>,
    is_materializing: watch::Sender<bool>,
    skips_gap: AtomicBool,
    /// Whether the table has passed the checks that allow writing to it.
    pub is_open: AtomicBool,
    wake: Notify,
}

impl TableTask {
    pub fn new(shared: Arc<Shared>, name: TableName, ends: bool, stop: CancellationToken) -> Self {
        let mut task = Self {
            shared,
            name,
            targets: None,
            stop,
            flushes: AtomicU64::new(0),
            progress: Mutex::default(),
            main: watch::Sender::new(None),
            commit_turn: Arc::default(),
            commits: watch::Sender::new(()),
            is_catching_up: AtomicBool::new(false),
            fresh: Arc::default(),
            is_materializing: watch::Sender::new(false),
            skips_gap: AtomicBool::new(false),
            is_open: AtomicBool::new(false),
            wake: Notify::new(),
        };
        task.targets = task.shared.limit.clone().or_else(|| ends.then(|| task.shared.view().ends(&task.topics())));
        task
    }

    pub fn topics(&self) -> BTreeSet<Arc<str>> {
        self.shared.topics_of(&self.name)
    }

    /// The main table, once Frazil has created or adopted it.
    pub fn own_table(&self) -> Option<Table> {
        self.main.borrow().clone().filter(|main| Profile::of(main.metadata()).is_ok_and(|profile| profile.is_some()))
    }

    pub fn opened(&self, main: Option<&Table>) {
        self.skips_gap.store(false, Relaxed);
        self.main.send_replace(main.cloned());
        self.wake.notify_one();
    }

    /// `is_main`: the offsets went straight to the main table.
    pub fn stored(&self, main: Option<&Table>, is_main: bool, offsets: Offsets) {
        self.shared.source.acknowledge(offsets);
        if is_main {
            self.commits.send_replace(());
        }
        self.opened(main);
    }

    pub async fn hand_over(&self, file: FreshFile) {
        if !self.is_ours() {
            return;
        }
        let mut is_materializing = self.is_materializing.subscribe();
        let room = tokio::select! {
            biased;
            room = self.shared.budget.hand_over.reserve(file.memory_size()) => room,
            _ = tokio::time::timeout(HAND_OVER_PATIENCE, is_materializing.wait_for(|is_busy| !is_busy)) => None,
        };
        if let Some(room) = room {
            self.fresh.offer(file, room);
        }
    }

    /// How many offsets of our partitions are not read yet.
    pub fn lag(&self) -> u64 {
        let view = self.shared.view();
        let ends = self.targets.clone().unwrap_or_else(|| view.ends(&self.topics()));
        let ours = ends.iter().filter(|(at, _)| view.owned.contains(at) && !self.stop.is_cancelled()).collect();
        self.progress.lock().unwrap_or_else(PoisonError::into_inner).lag_behind(&ours)
    }

    pub fn has_read(&self, at: &TopicPartition, offset: Offset) {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner).set(at, offset);
    }

    /// One partition of each table, chosen by its name so that tables spread evenly, carries the duty to materialize it.
    pub fn is_ours(&self) -> bool {
        let (view, topics) = (self.shared.view(), self.topics());
        let partitions: Vec<_> = view.partitions(&topics).map(|(at, _)| at).collect();
        let choice = xxhash_rust::xxh3::xxh3_64(self.name.to_string().as_bytes()) as usize;
        partitions.get(choice % partitions.len().max(1)).is_some_and(|at| view.owned.contains(at))
    }

    /// Tables whose services hang keep their turns, and the others must not pass for healthy meanwhile.
    pub async fn wait_for_turn<T>(&self, activity: Activity, turn: impl Future<Output = T>) -> T {
        let mut turn = std::pin::pin!(turn);
        if let Ok(turn) = tokio::time::timeout(TURN_PATIENCE, &mut turn).await {
            return turn;
        }
        self.shared.board.stuck(
            &self.name,
            activity,
            &Error::outage("it waits for its turn behind tables that are slow or stuck"),
        );
        turn.await
    }

    fn note_loss(&self, activity: Activity, losses: &mut u32) {
        *losses += 1;
        if *losses >= LOSSES_WORTH_REPORTING {
            self.shared.board.stuck(&self.name, activity, &Error::endless_conflicts());
        }
    }

    /// Reports the error, and waits. Returns false where the work is not to be tried again.
    pub async fn recover(&self, activity: Activity, retries: &mut Retries, error: Error) -> bool {
        if !retries.allow(&error) || self.shared.shutdown.is_cancelled() {
            self.shared.board.stop(&self.name, error);
            self.stop.cancel();
            return false;
        }
        if retries.is_worth_reporting(&error) {
            self.shared.board.stuck(&self.name, activity, &error);
        }
        self.shared.shutdown.run_until_cancelled(retries.wait()).await;
        true
    }

    pub async fn run(self: Arc<Self>) -> Result<()> {
        let ingested = CancellationToken::new();
        let materializing = crate::cpu::spawn(self.clone().materialize(ingested.clone()));
        let maintaining = crate::cpu::spawn(self.clone().maintain_in_background(ingested.clone()));
        let written = CancellationToken::new();
        let publishing = crate::cpu::spawn(self.clone().publish_in_background(written.clone()));
        let ingesting = crate::cpu::spawn(self.clone().ingest()).await;
        ingested.cancel();
        materializing.await?;
        if let Some(cause) = self.shared.source.held_back(&self.topics()) {
            self.shared.board.fail(&self.name, &cause);
        } else if self.targets.is_some() && !self.stop.is_cancelled() && self.main.borrow().is_some() {
            tracing::info!("table {}: it has caught up", self.name);
        }
        written.cancel();
        let mut publishing = publishing.await?;
        maintaining.await?;
        let mut published = self.publish_at_end(&mut publishing).await;
        if self.targets.is_some() && !self.stop.is_cancelled() {
            if let Err(cause) = self.maintain_at_end().await {
                self.shared.board.fail(&self.name, &cause.at("its rows are complete, but maintenance failed"));
            }
            published = self.publish_at_end(&mut publishing).await;
        }
        if let Err(cause) = published {
            self.shared.board.fail(&self.name, &cause.at("its rows are in Iceberg, but publishing failed"));
        }
        self.update_owner_at_end().await;
        Ok(ingesting?)
    }

    async fn ingest(self: Arc<Self>) {
        let (mut retries, mut restarts) = (Retries::new(self.targets.is_some()), Retries::for_conflicts());
        let mut losses = 0;
        loop {
            let flushes = self.flushes.load(Relaxed);
            let ended = async { Ingest::open(&self).await?.run().await }.await;
            if self.flushes.load(Relaxed) > flushes {
                losses = 0;
            }
            if self.flushes.load(Relaxed) > flushes + 1 {
                retries.succeeded();
                restarts.succeeded();
            }
            self.skips_gap.store(ended.is_err() && self.shared.config.settings_of(&self.name).accept_gap, Relaxed);
            match ended {
                Ok(End::Finished) => return self.shared.board.working(&self.name, Activity::Ingest),
                Ok(End::Restart) => {
                    self.note_loss(Activity::Ingest, &mut losses);
                    restarts.wait().await;
                }
                Err(error) if self.recover(Activity::Ingest, &mut retries, error.clone()).await => {}
                Err(_) => return,
            }
        }
    }

    async fn materialize(self: Arc<Self>, ingested: CancellationToken) {
        let shared = &self.shared;
        let (mut retries, mut conflicts) = (Retries::new(self.targets.is_some()), Retries::for_conflicts());
        let mut losses = 0;
        let (mut materializer, mut ends, mut signalled, mut held_since) = (None, EndsHistory::default(), None, None);
        loop {
            let (is_last, flushes) = (ingested.is_cancelled(), self.flushes.load(Relaxed));
            if shared.shutdown.is_cancelled() && signalled.get_or_insert_with(Instant::now).elapsed() >= DRAIN_TIME {
                return;
            }
            // A stopped table will get no more, nor will one that is about to skip a gap, so nothing is waited for.
            let has_stopped = (is_last && !shared.shutdown.is_cancelled()) || self.skips_gap.load(Relaxed);
            let waits_for = match &self.targets {
                _ if has_stopped => Offsets::default(),
                Some(targets) => targets.clone(),
                None => ends.settled(shared.view().ends(&self.topics()), shared.config.commit_interval),
            };
            let is_ours = self.is_ours() || (is_last && self.targets.is_some());
            materializer = materializer.filter(|_| is_ours);
            self.is_materializing.send_replace(is_ours);
            let step = if is_ours { self.step(&mut materializer, &waits_for).await } else { Ok(Step::Idle) };
            if !matches!(step, Ok(Step::Committed(_) | Step::Conflict)) {
                self.is_materializing.send_replace(false);
                materializer.iter_mut().for_each(|own| own.rest(shared.snapshot_bytes()));
            }
            // Other tables can use the room of one that has failed or moved away.
            if !is_ours
                || step.is_err()
                || (step.as_ref().is_ok_and(|step| *step == Step::Idle) && self.flushes.load(Relaxed) == flushes)
            {
                self.fresh.release(i64::MAX);
            }
            match step {
                Ok(Step::Conflict) => {
                    self.note_loss(Activity::Materialize, &mut losses);
                    conflicts.wait().await;
                }
                Ok(step) => {
                    losses = 0;
                    retries.succeeded();
                    held_since = held_since.or(Some(Instant::now())).filter(|_| matches!(step, Step::Held(_)));
                    match (&step, held_since) {
                        (Step::Held(at), Some(since))
                            if since.elapsed() > HOLD_PATIENCE + 3 * shared.config.commit_interval =>
                        {
                            let cause = Error::outage(format!(
                                "its changes wait for {at}, which is behind; see the worker that reads that partition"
                            ));
                            shared.board.stuck(&self.name, Activity::Materialize, &cause);
                        }
                        _ => shared.board.working(&self.name, Activity::Materialize),
                    }
                    if let Step::Committed(warnings) = step {
                        warnings.iter().for_each(|(warning, count)| shared.board.warn(&self.name, warning, *count));
                        conflicts.succeeded();
                        self.commits.send_replace(());
                    } else if is_last {
                        return;
                    } else {
                        // Other workers' commits to the changelog wake nobody here, so it is polled too.
                        let poll = shared.config.commit_interval.max(Duration::from_millis(200));
                        ingested.run_until_cancelled(tokio::time::timeout(poll, self.wake.notified())).await;
                    }
                }
                Err(error) => {
                    if !self.recover(Activity::Materialize, &mut retries, error).await {
                        return;
                    }
                }
            }
        }
    }

    async fn step(&self, materializer: &mut Option<Materializer>, waits_for: &Offsets) -> Result<Step> {
        let shared = &self.shared;
        let settings = shared.config.settings_of(&self.name);
        let known = self.main.borrow().clone();
        let own = match materializer
            .take()
            .filter(|own| known.as_ref().is_none_or(|known| known.metadata().uuid() == own.main.metadata().uuid()))
        {
            Some(own) => own,
            None => match (known, self.is_open.load(Relaxed)) {
                (Some(main), _) => Materializer::new(main, shared.budget.indexes.clone()).fed_by(self.fresh.clone()),
                (None, false) => return Ok(Step::Idle),
                (None, true) => match Table::load(&shared.catalog, &self.name, &settings).await? {
                    Some(main) => Materializer::new(main, shared.budget.indexes.clone()).fed_by(self.fresh.clone()),
                    None => return Ok(Step::Idle),
                },
            },
        };
        let own = materializer.insert(own);
        own.rest(shared.snapshot_bytes());
        let _commit_turn = self.commit_turn.lock().await;
        let (_turn, budget_bytes) =
            self.wait_for_turn(Activity::Materialize, shared.budget.turn(shared.table_count())).await;
        let started = Instant::now();
        let step = own.step(waits_for, budget_bytes).await;
        crate::observe::metrics::materialized(&self.name, started.elapsed(), matches!(step, Ok(Step::Committed(_))));
        if matches!(step, Ok(Step::Committed(_))) {
            // Maintenance meets the same failure, and reports it.
            let _ = crate::maintain::bound_metadata(&mut own.main).await;
        }
        step
    }
}

/// Kafka's ends are always a little ahead of the last flush. A partition lags only if it is behind where they were before that.
#[derive(Default)]
struct EndsHistory(VecDeque<(Instant, Offsets)>);

impl EndsHistory {
    fn settled(&mut self, now: Offsets, interval: Duration) -> Offsets {
        self.0.push_back((Instant::now(), now));
        while self.0.get(1).is_some_and(|(seen, _)| seen.elapsed() >= interval) {
            self.0.pop_front();
        }
        self.0[0].1.clone()
    }
}
