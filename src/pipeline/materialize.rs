//! When a table is materialized during a run.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::channels::{Channels, Control};
use super::signal;
use super::table_run::{FINAL_TIMEOUT, TableRun};
use crate::catalog::Catalog;
use crate::change::Offsets;
use crate::error::{Error, Result};
use crate::materialize::{Materializer, StepOutcome};
use crate::observe::{Activity, Dropped, metrics};
use crate::retry::Retries;
use crate::table::Table;

/// After a signal, no new cut is begun later than this; the changelog keeps the rest.
pub const DRAIN_TIME: Duration = Duration::from_secs(20);
/// A table whose cut waits longer than this, and a few commit intervals, for one partition is reported as stuck.
const LAGGING_PARTITION_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a connector may take to bring to one partition what it has brought to another.
pub const PRODUCER_DELAY: Duration = Duration::from_secs(3);

pub struct MaterializeStage {
    pub run: Arc<TableRun>,
    pub channels: Arc<Channels>,
    pub catalog: Arc<dyn Catalog>,
}

impl MaterializeStage {
    /// Ends once ingestion has, and the changelog is applied. In a group it works only while that lets it.
    pub async fn run_until(self, ingested: CancellationToken, group_ended: Option<CancellationToken>) {
        let Some(group_ended) = group_ended else { return self.run_alone(ingested).await };
        let mut control = self.channels.control.subscribe();
        while group_ended
            .run_until_cancelled(async { control.wait_for(|own| *own == Control::Own).await.is_ok() })
            .await
            == Some(true)
        {
            self.run_alone(ingested.clone()).await;
            let has_ended = ingested.is_cancelled() || self.run.stop.is_cancelled();
            self.channels
                .control
                .send_if_modified(|own| (has_ended && *own == Control::Own).then(|| *own = Control::Ended).is_some());
        }
    }

    fn is_held(&self) -> bool {
        *self.channels.control.borrow() == Control::Group
    }

    async fn run_alone(&self, ingested: CancellationToken) {
        let mut materializer = None;
        self.work(&mut materializer, ingested).await;
        if let Some(materializer) = &mut materializer {
            let _ = tokio::time::timeout(FINAL_TIMEOUT, materializer.unstage()).await;
        }
    }

    async fn work(&self, materializer: &mut Option<Materializer>, ingested: CancellationToken) {
        let (run, channels, process) = (&self.run, &self.channels, &self.run.process);
        let (mut retries, mut backoff) = (Retries::new(run.targets.is_some()), Retries::for_conflicts());
        let mut ends = EndsHistory::default();
        let (mut conflicts, mut signalled, mut held_since) = (0, None, None);
        while !self.is_held() {
            let (is_last, flushes) = (ingested.is_cancelled(), channels.flush_count());
            if process.shutdown.is_cancelled() && signalled.get_or_insert_with(Instant::now).elapsed() >= DRAIN_TIME {
                return;
            }
            let waits_for = self.awaited_offsets(&mut ends, is_last);
            let is_ours = run.is_ours() || (is_last && run.targets.is_some());
            materializer.take_if(|_| !is_ours);
            channels.is_materializing.send_replace(is_ours);
            let step = if is_ours { self.step(materializer, &waits_for).await } else { Ok(StepOutcome::Idle) };
            if !step.as_ref().is_ok_and(StepOutcome::leaves_work) {
                channels.is_materializing.send_replace(false);
                if let Some(materializer) = materializer {
                    materializer.release_history(process.snapshot_bytes());
                }
            }
            // Other tables can use the memory of one that is done, has failed or has moved away.
            let is_done = matches!(step, Ok(StepOutcome::Idle)) && channels.flush_count() == flushes
                || matches!(step, Ok(StepOutcome::Waiting(_) | StepOutcome::Undecided));
            if !is_ours || step.is_err() || is_done {
                channels.file_cache.release(i64::MAX);
            }
            match step {
                Ok(StepOutcome::Conflict) => {
                    run.count_conflict(Activity::Materialize, &mut conflicts);
                    backoff.wait().await;
                }
                Ok(outcome) => {
                    conflicts = 0;
                    retries.succeeded();
                    self.report(&outcome, &mut held_since);
                    if outcome.leaves_work() {
                        backoff.succeeded();
                    } else if is_last {
                        return;
                    } else {
                        // Other workers' commits to the changelog wake nobody here, so it is polled too.
                        let poll = process.config.commit_interval.max(Duration::from_millis(200));
                        ingested.run_until_cancelled(tokio::time::timeout(poll, channels.has_changes.notified())).await;
                    }
                }
                Err(error) => {
                    if !run.recover(Activity::Materialize, &mut retries, error).await {
                        return;
                    }
                }
            }
        }
    }

    /// A partition whose changelog ends before these offsets holds the cut back.
    fn awaited_offsets(&self, ends: &mut EndsHistory, has_ingest_ended: bool) -> Offsets {
        let (run, process) = (&self.run, &self.run.process);
        // A stopped table will get no more, nor will one that is about to skip a gap, so nothing is waited for.
        if (has_ingest_ended && !process.shutdown.is_cancelled()) || self.channels.skips_gap.load(Relaxed) {
            return Offsets::default();
        }
        let earlier_ends =
            || ends.before_last_flush(process.view().ends(&run.topics()), process.config.commit_interval);
        run.targets.clone().unwrap_or_else(earlier_ends)
    }

    fn report(&self, outcome: &StepOutcome, held_since: &mut Option<Instant>) {
        let (name, process) = (&self.run.name, &self.run.process);
        *held_since = held_since.or(Some(Instant::now())).filter(|_| matches!(outcome, StepOutcome::Held(_)));
        let timeout = LAGGING_PARTITION_TIMEOUT + 3 * process.config.commit_interval;
        match outcome {
            StepOutcome::Held(at) if held_since.is_some_and(|since| since.elapsed() > timeout) => {
                let cause =
                    format!("its changes wait for {at}, which is behind; see the worker that reads that partition");
                process.states.stuck(name, Activity::Materialize, &Error::outage(cause).about(&at.topic, at.partition));
            }
            _ => self.run.report_working(Activity::Materialize),
        }
        report_outcome(&self.run, &self.channels, outcome);
    }

    async fn step(&self, materializer: &mut Option<Materializer>, waits_for: &Offsets) -> Result<StepOutcome> {
        let uuid = self.channels.main.borrow().as_ref().map(|main| main.metadata().uuid());
        materializer.take_if(|own| uuid.is_some_and(|uuid| uuid != own.main.metadata().uuid()));
        if materializer.is_none() {
            *materializer = open_materializer(&self.run, &self.channels, &self.catalog).await?;
        }
        let Some(materializer) = materializer else { return Ok(StepOutcome::Idle) };
        materializer.release_history(self.run.process.snapshot_bytes());
        let _commit_guard = self.channels.commit_lock.lock().await;
        if self.is_held() {
            return Ok(StepOutcome::Idle);
        }
        step(&self.run, materializer, waits_for).await
    }
}

pub fn report_outcome(run: &TableRun, channels: &Channels, outcome: &StepOutcome) {
    let (name, states) = (&run.name, &run.process.states);
    match outcome {
        StepOutcome::Waiting(wait) => states.waiting(name, Some((wait.cause, wait.message.clone()))),
        StepOutcome::Idle => states.waiting(name, None),
        StepOutcome::CutApplied { losses, replayed } => {
            states.waiting(name, None);
            states.count_dropped(name, Dropped { filtered: 0, replayed: *replayed });
            for (cause, count) in losses {
                states.warn(name, &format!("it has gone on past the cause {cause}, as its settings allow"), *count);
            }
        }
        _ => {}
    }
    if outcome.has_committed() {
        channels.announce_commit();
    }
}

/// None while there is no main table, or it has not passed its checks.
pub async fn open_materializer(
    run: &TableRun,
    channels: &Channels,
    catalog: &Arc<dyn Catalog>,
) -> Result<Option<Materializer>> {
    let (name, process) = (&run.name, &run.process);
    let mut main = channels.main.borrow().clone();
    if main.is_none() && channels.is_open.load(Relaxed) {
        main = Table::load(catalog, name, &process.config.settings_of(name)).await?;
    }
    let materializer =
        main.map(|main| Materializer::new(main, process.budget.indexes.clone()).in_group(run.group.is_some()));
    // A run that is meant to end has read all that there is. In another, more is on its way at any moment.
    let patience =
        if run.targets.is_some() { Duration::ZERO } else { 2 * process.config.commit_interval + PRODUCER_DELAY };
    let is_dump = run.targets.is_some() && process.source.cluster().is_none();
    Ok(materializer.map(|own| own.fed_by(channels.file_cache.clone()).with_patience(patience, is_dump)))
}

/// The caller holds the table's commit lock.
pub async fn step(run: &TableRun, materializer: &mut Materializer, waits_for: &Offsets) -> Result<StepOutcome> {
    let permit = run.process.budget.cut_permit(run.process.router.table_count());
    let (_permit, budget_bytes) = run.wait_for_permit(Activity::Materialize, permit).await;
    let started = Instant::now();
    let mut outcome = materializer.step(waits_for, budget_bytes).await;
    if let Ok(StepOutcome::Waiting(wait)) = &mut outcome {
        signal::ask_for_snapshot(run, materializer, wait).await;
    }
    let has_committed = outcome.as_ref().is_ok_and(StepOutcome::has_committed);
    metrics::materialized(&run.name, started.elapsed(), has_committed);
    if has_committed {
        bound_metadata(&mut materializer.main).await;
    }
    outcome
}

/// After a commit. A failure is ignored here, since maintenance meets it too and reports it.
pub async fn bound_metadata(main: &mut Table) {
    let _ = crate::maintain::bound_metadata(main).await;
    // A state table's snapshots are small, so it is enough to look now and then.
    if main.metadata().last_sequence_number() % 32 == 0 && main.state().is_ok_and(|own| own.fold_id.is_some()) {
        let _ = crate::maintain::bound_state_metadata(main).await;
    }
}

/// Kafka's recent end offsets. They are always a little ahead of the last flush, so a partition lags only if it is
/// behind where they were one commit interval ago.
#[derive(Default)]
struct EndsHistory(VecDeque<(Instant, Offsets)>);

impl EndsHistory {
    fn before_last_flush(&mut self, now: Offsets, interval: Duration) -> Offsets {
        self.0.push_back((Instant::now(), now));
        while self.0.get(1).is_some_and(|(seen, _)| seen.elapsed() >= interval) {
            self.0.pop_front();
        }
        self.0[0].1.clone()
    }
}
