//! One round of a group: it folds each table up to the next point, and has that committed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::identity::Group;
use super::member::{Counted, Member, Standing};
use super::plan::Plan;
use super::session::Session;
use crate::change::TopicPartition;
use crate::error::{ErrorKind, Result};
use crate::materialize::{StepOutcome, Target};
use crate::observe::{Activity, Awaited, WaitingFor, metrics};
use crate::pipeline::materialize::{report_outcome, step};
use crate::table::state::PointMark;

/// A run that is meant to end waits for `transactions.timeout` only if that is this short.
pub const MAX_FINAL_WAIT: Duration = Duration::from_secs(30);

/// What one round did.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// The next should follow at once.
    More,
    Point,
    /// With whether a later round may do more although no record arrives.
    None {
        awaits_time: bool,
    },
    /// Someone else has changed a table, so all is read again.
    Conflict,
}

enum Folded {
    /// For each table, whether it has an edit to commit.
    All(Vec<bool>),
    Blocked(WaitingFor),
    Conflict,
}

impl Group {
    pub(super) async fn round(
        self: &Arc<Self>,
        members: &mut [Member],
        session: &mut Option<Session>,
        is_last: bool,
    ) -> Result<Progress> {
        for member in members.iter().filter(|member| !member.is_left_out()) {
            member.channels.is_materializing.send_replace(true);
        }
        let session = match session {
            Some(session) => session,
            none => none.insert(Session::open(self, members).await?),
        };
        if !session.refresh(members).await? {
            return Ok(Progress::Conflict);
        }
        let progress = session.advance(members).await;
        for materializer in members.iter_mut().filter_map(|member| member.materializer.as_mut()) {
            materializer.drop_prepared().await;
            materializer.release_history(self.process.snapshot_bytes());
        }
        let progress = progress?;
        session.waits_since = session.waiting_for.as_ref().map(|_| session.waits_since.unwrap_or_else(Instant::now));
        session.report(members);
        if progress != Progress::Conflict {
            session.tag(members, is_last && matches!(progress, Progress::None { .. })).await?;
        }
        let has_started_one = is_last && !members.iter().all(Member::has_ended);
        Ok(if has_started_one && progress != Progress::Conflict { Progress::More } else { progress })
    }
}

impl Session {
    async fn advance(&mut self, members: &mut [Member]) -> Result<Progress> {
        let (plan, has_more) = self.plan(members);
        let Some(mut plan) = plan.filter(|plan| self.is_news(members, plan)) else {
            let timeout = self.group.process.config.transactions.timeout;
            let may_time_out = timeout < MAX_FINAL_WAIT && self.waiting_for.as_ref().is_some_and(|own| !own.overdue);
            return Ok(Progress::None { awaits_time: may_time_out || !self.is_read() });
        };
        if plan.cuts.iter().all(Option::is_none) {
            // No table takes part yet, so these transactions are only to be remembered.
            self.pass(plan.transactions);
            return Ok(if self.is_read() { Progress::None { awaits_time: false } } else { Progress::More });
        }
        let mut guards = Vec::new();
        for (member, _) in members.iter().zip(&plan.cuts).filter(|(_, cut)| cut.is_some()) {
            guards.push(member.channels.commit_lock.clone().lock_owned().await);
        }
        let has_edit = match self.fold(members, &plan).await? {
            Folded::All(has_edit) => has_edit,
            Folded::Conflict => return Ok(Progress::Conflict),
            Folded::Blocked(_) if has_more => return Ok(Progress::More),
            Folded::Blocked(mut waiting_for) => {
                let is_full = |member: &Member| member.part().is_some_and(|part| part.scan.is_full);
                if members.iter().any(is_full) || self.shared.is_full(&self.group) {
                    waiting_for.message +=
                        ", and no later transaction fits in memory.limit; raise that, or rebuild the table";
                }
                self.waiting_for = Some(waiting_for);
                return Ok(Progress::None { awaits_time: !self.is_read() });
            }
        };
        if let Some(lacks) = &plan.lacks {
            tracing::warn!("point {} of {} is incomplete: {lacks}", plan.point.number, self.group.topic);
        }
        if !self.commit(members, &mut plan, &has_edit).await? {
            return Ok(Progress::Conflict);
        }
        (self.blocked, self.waits_since) = (None, None);
        for member in members.iter().filter(|member| plan.lacks.is_some() && member.part().is_some()) {
            self.group.process.states.warn(&member.run.name, "a point was recorded as incomplete", 1);
        }
        for (member, cut) in members.iter_mut().zip(plan.cuts) {
            if let (Standing::In(part), Some(cut)) = (&mut member.standing, cut) {
                part.scan.pass(cut);
                (part.counted, part.is_new) = (Counted::From(plan.point.offset), false);
            }
        }
        let was_full = !self.is_at_end();
        self.pass(plan.transactions);
        self.newest = plan.point;
        self.tidy(members, &has_edit).await;
        Ok(if has_more || was_full { Progress::More } else { Progress::Point })
    }

    fn is_at_end(&self) -> bool {
        self.shared.log().read >= self.ends.transactions_end()
    }

    fn pass(&self, transactions: usize) {
        let mut log = self.shared.log();
        log.pass(transactions);
        let at = TopicPartition { topic: self.group.topic.clone(), partition: 0 };
        self.group.process.source.acknowledge([(at, log.base)].into_iter().filter(|_| transactions > 0).collect());
        self.shared.has_room.notify_one();
    }

    /// The table that blocked the last round goes first, which spares the others work that would be thrown away.
    async fn fold(&mut self, members: &mut [Member], plan: &Plan) -> Result<Folded> {
        let (mut has_edit, mark) =
            (vec![false; members.len()], PointMark { number: plan.point.number, offset: plan.point.offset });
        let mut order = Vec::from_iter(0..members.len());
        order.sort_by_key(|at| Some(*at) != self.blocked);
        for at in order {
            let (member, Some(cut)) = (&mut members[at], &plan.cuts[at]) else { continue };
            let is_moved = member.part().is_some_and(|part| part.scan.cut != *cut);
            let has_timed_out = self.has_timed_out();
            let blocked = |why: &str| {
                let message = format!("table {} {why}", member.run.name);
                WaitingFor {
                    table: Some(member.run.name.to_string()),
                    ..WaitingFor::new(Awaited::Table, message, why != UNDECIDED || has_timed_out)
                }
            };
            let (stopped, undecided, waits) = (blocked("has stopped"), blocked(UNDECIDED), blocked("waits"));
            let outcome = match member.has_failed() {
                true => (!is_moved).then_some(StepOutcome::Idle),
                false => fold_to(member, Target { cut: cut.clone(), mark }).await?,
            };
            let is_there = || {
                member
                    .materializer
                    .as_ref()
                    .is_some_and(|own| own.main.state().is_ok_and(|state| state.offsets == *cut))
            };
            let waiting_for = match outcome {
                Some(StepOutcome::Prepared) => {
                    has_edit[at] = true;
                    continue;
                }
                Some(StepOutcome::Idle) if is_there() => continue,
                Some(StepOutcome::Undecided | StepOutcome::Held(_)) => undecided,
                Some(StepOutcome::Waiting(_)) => waits,
                Some(_) => return Ok(Folded::Conflict),
                None => stopped,
            };
            self.blocked = Some(at);
            return Ok(Folded::Blocked(waiting_for));
        }
        Ok(Folded::All(has_edit))
    }
}

const UNDECIDED: &str = "has changes that the next events may decide";

/// None if the table has stopped. The others then go on as far as they can without it.
async fn fold_to(member: &mut Member, target: Target) -> Result<Option<StepOutcome>> {
    let (run, cut, started) = (&member.run, target.cut.clone(), Instant::now());
    let Some(materializer) = &mut member.materializer else { return Ok(Some(StepOutcome::Conflict)) };
    materializer.target = Some(target);
    loop {
        match step(run, materializer, &cut).await {
            Ok(outcome) => {
                report_outcome(run, &member.channels, &outcome);
                run.report_working(Activity::Materialize);
                if outcome == StepOutcome::Conflict || !outcome.leaves_work() {
                    metrics::materialized(&run.name, started.elapsed(), outcome == StepOutcome::Prepared);
                    return Ok(Some(outcome));
                }
            }
            Err(error) if matches!(error.kind, ErrorKind::Stop | ErrorKind::BadSetting) => {
                run.process.states.stop(&run.name, error);
                run.stop.cancel();
                member.channels.has_failed_in_group.store(true, Relaxed);
                return Ok(None);
            }
            Err(error) => return Err(error.at(format_args!("table {}", run.name))),
        }
    }
}
