//! Decides what becomes of the staged changes: they are committed once nothing is in doubt, and otherwise the table waits.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::answers::{self, Answer, Request};
use super::doubts::Doubt;
use super::progress::{Inputs, Progress};
use super::sources::have_all_passed;
use super::wait::{self, Wait};
use super::{Materializer, StepOutcome, sources};
use crate::change::{Cause, FoldMemory, Offsets};
use crate::config::Resnapshot;
use crate::error::{Error, Result};

/// A waiting table spends about a tenth of its time on comparing itself with a snapshot again.
const COMPARISON_PAUSE: u32 = 10;

/// How much of a snapshot is known to have been read.
#[derive(PartialEq)]
enum Arrival {
    Whole,
    /// It has ended, and a partition may still bring rows of it.
    SomePartitions,
    /// Its end is not marked, and no change has followed. Its rows are committed as they come.
    Unknown,
}

impl Materializer {
    /// `has_advanced` says that this step has folded a cut.
    pub(super) async fn conclude(
        &mut self,
        inputs: &Inputs,
        progress: &mut Progress,
        ends: &Offsets,
        kafka_ends: &Offsets,
        has_advanced: bool,
    ) -> Result<StepOutcome> {
        let lagging = kafka_ends.iter().find(|(at, end)| ends.get(at) < Some(*end)).map(|(at, _)| at);
        progress.has_caught_up = progress.state.offsets.covers(ends) && lagging.is_none();
        let awaits_partitions = self.compare_snapshots(inputs, progress, ends).await?;
        self.check_unexplained(progress, ends);
        if self.settings.is_copy && progress.has_caught_up {
            let doubts = std::mem::take(&mut progress.staged.doubts);
            progress.staged.losses.extend(doubts.iter().map(|(doubt, count, _)| (doubt.cause, count)));
        }
        let Some((doubt, count, _)) = progress.staged.doubts.iter().next() else {
            return Ok(match lagging {
                _ if progress.has_changed && !awaits_partitions && self.may_commit_at(&progress.state.offsets) => {
                    return self.commit_staged(inputs, progress).await;
                }
                _ if has_advanced && !progress.has_caught_up => StepOutcome::Staged,
                Some(at) if !progress.state.offsets.covers(ends) || awaits_partitions => StepOutcome::Held(at),
                _ if awaits_partitions => StepOutcome::Undecided,
                _ => StepOutcome::Idle,
            });
        };
        if !progress.has_caught_up {
            return Ok(if has_advanced {
                StepOutcome::Staged
            } else {
                lagging.map_or(StepOutcome::Undecided, StepOutcome::Held)
            });
        }
        if awaits_partitions || progress.staged.doubts.iter().all(|(.., since)| since.elapsed() < self.patience) {
            return Ok(StepOutcome::Undecided);
        }
        let healed = progress.staged.doubts.iter().filter(|(own, ..)| own.cause.is_healed_by_snapshot());
        let needs_snapshot_of = Vec::from_iter(healed.map(|(own, ..)| own.source.clone()).collect::<BTreeSet<_>>());
        Ok(StepOutcome::Waiting(Wait {
            cause: doubt.cause,
            message: wait::message(doubt, count, &self.main.name, inputs.profile.records),
            needs_snapshot_of,
        }))
    }

    /// Returns whether a snapshot has ended whose rows some partition may not have brought yet.
    async fn compare_snapshots(&mut self, inputs: &Inputs, progress: &mut Progress, ends: &Offsets) -> Result<bool> {
        let ended = |(name, memory): (&Arc<str>, &FoldMemory)| {
            let snapshot = memory.snapshot.filter(|own| own.awaits_comparison() || own.is_open_ended())?;
            let Some(end_ms) = snapshot.end_ms() else { return Some((name.clone(), Arrival::Unknown)) };
            let is_alone = ends.iter().all(|(at, _)| *at.topic != *sources::topic_of(name) || at.partition == 0);
            let is_whole = is_alone || have_all_passed(name, memory, ends, |newest| newest.ts_ms > end_ms);
            Some((name.clone(), if is_whole { Arrival::Whole } else { Arrival::SomePartitions }))
        };
        let ended: Vec<(Arc<str>, Arrival)> = progress.state.fold.iter().filter_map(ended).collect();
        let latest = progress.state.fold.values().filter_map(|memory| Some(memory.snapshot?.latest?.2)).max();
        let known = progress.snapshot_ended.take().filter(|(known, _)| *known == latest);
        progress.snapshot_ended = (!ended.is_empty()).then(|| known.unwrap_or_else(|| (latest, Instant::now())));
        let has_waited = progress.has_caught_up
            && progress.snapshot_ended.is_some_and(|(_, since)| since.elapsed() >= self.patience);
        let (started, answers) = (Instant::now(), answers::stored_in(&self.main).len());
        let is_fresh = progress.compared.as_ref().is_some_and(|(offsets, known, next)| {
            let is_soon = !progress.has_caught_up || (started < *next && !self.patience.is_zero());
            *known == answers && (*offsets == progress.state.offsets || is_soon)
        });
        let mut awaits_partitions = false;
        for (name, arrival) in ended {
            let is_waiting =
                progress.staged.doubts.iter().any(|(own, ..)| own.cause == Cause::MissingRows && own.source == name);
            if arrival != Arrival::Whole && !has_waited {
                awaits_partitions |= arrival == Arrival::SomePartitions && !is_waiting;
            } else if !(is_waiting && is_fresh) {
                progress.has_changed = true;
                self.round(inputs, progress).await?.compare_with_snapshot(&name).await?;
                progress.compared =
                    Some((progress.state.offsets.clone(), answers, started + COMPARISON_PAUSE * started.elapsed()));
            }
        }
        Ok(awaits_partitions)
    }

    /// Stores the answer for each snapshot that the table waits at. Returns how many rows those lack.
    pub async fn answer(&mut self, answer: Resnapshot) -> Result<u64> {
        let progress = self.progress.as_ref().ok_or_else(|| Error::stale("it changed meanwhile"))?;
        let waits = progress.staged.doubts.iter().filter(|(doubt, ..)| doubt.cause == Cause::MissingRows);
        let answer_to = |(doubt, count, _): (&Doubt, u64, _)| {
            let end = progress.state.fold.get(&doubt.source)?.snapshot?.last_place();
            Some((Answer { source: doubt.source.clone(), end, answer, request: None }, count))
        };
        let (given, counts): (Vec<Answer>, Vec<u64>) = waits.filter_map(answer_to).unzip();
        self.main.set_properties([answers::property(&self.main, &given)?].into()).await?;
        Ok(counts.iter().sum())
    }

    /// The source tables to ask Debezium for, as in `Event::source`, and the request to store once that is done. None
    /// if Frazil has asked already.
    pub fn next_request(
        &self,
        wait: &Wait,
        kafka_ends: Offsets,
        now_ms: i64,
    ) -> Result<Option<(Vec<String>, Request)>> {
        let Some(progress) = self.progress.as_ref().filter(|_| !wait.needs_snapshot_of.is_empty()) else {
            return Ok(None);
        };
        let (cut, last) = (self.main.state()?.offsets, Request::stored_in(&self.main));
        let answers = [answers::stored_in(&self.main), progress.staged.answers.clone()].concat();
        if last.as_ref().is_some_and(|last| !last.allows_another(&cut, &answers, now_ms)) {
            return Ok(None);
        }
        let source = |name: &Arc<str>| match progress.state.fold.get(name).and_then(|memory| memory.source.as_deref()) {
            Some(source) if !source.starts_with('/') => source.to_owned(),
            // Debezium names a topic after its server and its table.
            _ => sources::topic_of(name).replacen('.', "/", 1),
        };
        let count = last.filter(|last| last.cut == cut).map_or(1, |last| last.count + 1);
        let request = Request { ms: now_ms, sources: wait.needs_snapshot_of.clone(), after: kafka_ends, cut, count };
        Ok(Some((request.sources.iter().map(source).collect(), request)))
    }
}
