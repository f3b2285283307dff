//! Turns the choice of a point into each table's cut, and the entry to record.

use std::collections::BTreeMap;

use super::facts::{Gathered, Owner, has_open_snapshot, quiet_snapshot_ms};
use super::member::Member;
use super::report::unfinished_snapshot;
use super::session::Session;
use crate::change::{Offsets, TopicPartition};
use crate::clock;
use crate::stored_state::points::Newest;
use crate::transactions::{Point, choose};

/// A point that is chosen and not committed.
pub struct Plan {
    pub point: Newest,
    pub transactions: usize,
    /// Why it is incomplete, unless only the point before it was.
    pub lacks: Option<String>,
    /// For each table. None for one that takes no part.
    pub cuts: Vec<Option<Offsets>>,
}

impl Session {
    /// Also returns whether a later point is within reach at once.
    pub fn plan(&mut self, members: &[Member]) -> (Option<Plan>, bool) {
        let (process, shared) = (&self.group.process, self.shared.clone());
        // A point that each table folds in one cut needs nothing staged.
        let budget_bytes = process.budget.bytes_per_permit(process.router.table_count()) / 4 * 3;
        // What decides a waiting table's rows may come any time later.
        let budget_bytes = if self.blocked.is_some() { usize::MAX } else { budget_bytes };
        let log = shared.log();
        let gathered = self.gather(members, &log, budget_bytes);
        let choice = choose(&gathered.facts);
        let waiting_for = self.describe(members, &gathered, choice.obstacle).filter(|_| !choice.has_more);
        let plan = choice.point.map(|point| {
            let taken: BTreeMap<(&TopicPartition, Option<usize>), usize> =
                gathered.owners.iter().map(|(at, member)| (at, *member)).zip(point.runs.iter().copied()).collect();
            let cut = |(own, member): (usize, &Member)| {
                Some(member.part()?.scan.cut_after(|at| taken.get(&(at, Some(own))).copied().unwrap_or(0)))
            };
            let (last, now_ms) = (point.transactions.checked_sub(1).map(|at| &log.pending[at]), clock::now_ms());
            let lacks = self.lacks(members, &gathered, &point);
            let newest = Newest {
                number: self.newest.number + 1,
                offset: last.map_or(log.base, |last| last.end),
                transaction: last.map(|last| last.name.to_string()).or(self.newest.transaction.clone()),
                source_ms: last.map_or(self.newest.source_ms, |last| last.source_ms),
                position: point.position,
                is_complete: lacks.is_none() && (last.is_some() || self.newest.is_complete || self.newest.number == 0),
                recorded_ms: now_ms,
                retained_until_ms: now_ms + clock::millis(process.config.transactions.retention),
                ..self.newest.clone()
            };
            Plan {
                point: newest,
                transactions: point.transactions,
                lacks,
                cuts: members.iter().enumerate().map(cut).collect(),
            }
        });
        self.waiting_for = waiting_for;
        (plan, choice.has_more)
    }

    fn lacks(&self, members: &[Member], gathered: &Gathered<'_>, point: &Point) -> Option<String> {
        let ends_in_snapshot = |(&(_, member), count): (&Owner, &usize)| {
            let member = members.get(member?).filter(|_| *count > 0)?;
            let is_given_up = has_open_snapshot(member) && quiet_snapshot_ms(member, gathered.facts.now_ms).is_some();
            is_given_up.then(|| unfinished_snapshot(member, true))
        };
        let given_up = match point.lacks {
            Some(_) => self.describe(members, gathered, point.lacks),
            None => gathered.owners.iter().zip(&point.runs).find_map(ends_in_snapshot),
        };
        // Such a run cannot wait for what a producer has delayed, and a dump may end anywhere.
        let is_unchecked = |member: &&Member| {
            self.group.targets.is_some() && member.part().is_some_and(|part| part.is_new && part.went_alone)
        };
        given_up.map(|own| own.message).or_else(|| {
            let name = &members.iter().find(is_unchecked)?.run.name;
            Some(format!("table {name} has caught up by itself, so its last changes were not counted"))
        })
    }

    /// Whether the plan has something that the newest point lacks. A compaction counts, so that readers get its files.
    pub fn is_news(&self, members: &[Member], plan: &Plan) -> bool {
        let is_changed = |(member, cut): (&Member, &Option<Offsets>)| {
            let (Some(part), Some(cut), Some(materializer)) = (member.part(), cut, &member.materializer) else {
                return false;
            };
            let (name, head) = (member.run.name.to_string(), materializer.main.head().map(|head| head.snapshot_id()));
            let is_recorded = self.rows.iter().any(|row| row.table == name && Some(row.snapshot_id) == head);
            // A new table that has nothing yet is no reason for a point, which would show it empty.
            let has_begun = !part.is_new || cut.iter().any(|(_, offset)| offset > 0);
            has_begun && (!is_recorded || *cut != part.scan.cut)
        };
        plan.transactions > 0 || members.iter().zip(&plan.cuts).any(is_changed)
    }
}
