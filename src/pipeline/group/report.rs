//! Says what a group waits for.

use super::facts::{Gathered, has_open_snapshot, quiet_snapshot_ms};
use super::member::Member;
use super::session::Session;
use crate::clock;
use crate::error::Error;
use crate::observe::{Activity, Awaited, GroupReport, WaitingFor};
use crate::transactions::Obstacle;

pub fn unfinished_snapshot(member: &Member, is_overdue: bool) -> WaitingFor {
    let name = &member.run.name;
    let message = match has_open_snapshot(member) {
        true => format!("the snapshot of table {name} has not ended"),
        false => format!("the snapshot may go on with another table after {name}"),
    };
    WaitingFor { table: Some(name.to_string()), ..WaitingFor::new(Awaited::Snapshot, message, is_overdue) }
}

impl Session {
    pub fn describe(
        &self,
        members: &[Member],
        gathered: &Gathered<'_>,
        obstacle: Option<Obstacle>,
    ) -> Option<WaitingFor> {
        let (group, config) = (&self.group.topic, &self.group.process.config);
        let table_of = |partition: usize| {
            let (at, member) = &gathered.owners[partition];
            Some(member.map_or_else(|| config.table_for(&at.topic), |own| members[own].run.name.clone()).to_string())
        };
        Some(match obstacle {
            Some(Obstacle::Events { transaction, table, expected, arrived, is_overdue }) => {
                let (id, source) =
                    (&gathered.facts.log.pending[transaction].name, self.shared.tables().names[table.0].clone());
                let taker = self.takers(members, table, &source).first().map(|member| member.run.name.clone());
                let (name, missing) =
                    (taker.unwrap_or_else(|| config.table_for(&self.topic_of(&source))), expected - arrived);
                let message =
                    format!("transaction {id} lacks {missing} of its {expected} changes of {source}, for table {name}");
                WaitingFor {
                    transaction: Some(id.to_string()),
                    table: Some(name.to_string()),
                    expected: Some(expected),
                    missing: Some(missing),
                    ..WaitingFor::new(Awaited::Events, message, is_overdue)
                }
            }
            Some(Obstacle::Partition { partition, is_overdue }) => {
                let member = gathered.owners[partition].1.map(|at| &members[at]);
                if let Some(member) = member.filter(|member| self.awaits_last_row(member, gathered.facts.now_ms)) {
                    return Some(unfinished_snapshot(member, is_overdue));
                }
                let message = format!("{} is not read far enough yet", gathered.owners[partition].0);
                WaitingFor { table: table_of(partition), ..WaitingFor::new(Awaited::Partition, message, is_overdue) }
            }
            Some(Obstacle::End { partition, offset, has_block, is_overdue }) => {
                let change = format!("the change at {} offset {offset}", gathered.owners[partition].0);
                let message = match has_block {
                    true => format!("topic {group} has no END for the transaction of {change}"),
                    false => format!(
                        "{change} has no transaction block; set the connector's provide.transaction.metadata to true"
                    ),
                };
                WaitingFor { table: table_of(partition), ..WaitingFor::new(Awaited::End, message, is_overdue) }
            }
            Some(Obstacle::Floor) => {
                let message =
                    format!("topic {group} has no END for a transaction that a joining table may have applied in part");
                WaitingFor::new(Awaited::End, message, self.has_timed_out())
            }
            None => {
                let member = &members[gathered.in_snapshot?];
                let quiet_ms = quiet_snapshot_ms(member, gathered.facts.now_ms)?;
                unfinished_snapshot(
                    member,
                    has_open_snapshot(member) && quiet_ms >= clock::millis(config.transactions.timeout),
                )
            }
        })
    }

    /// Whether the group has waited without a new point for longer than it may.
    pub fn has_timed_out(&self) -> bool {
        self.waits_since.is_some_and(|since| since.elapsed() >= self.group.process.config.transactions.timeout)
    }

    fn overdue(&self) -> Option<Error> {
        let waiting = self.waiting_for.as_ref().filter(|own| own.overdue)?;
        let remedy = match waiting.what {
            Awaited::Events | Awaited::End | Awaited::Snapshot if !self.group.process.config.transactions.proceeds => {
                "; if that will never come, set transactions.on_timeout = \"proceed\""
            }
            Awaited::Partition | Awaited::Table => "; see the state of that table",
            _ => "",
        };
        Some(Error::outage(format!("the group of {} cannot move on: {}{remedy}", self.group.topic, waiting.message)))
    }

    pub fn report(&self, members: &[Member]) {
        let (states, overdue) = (&self.group.process.states, self.overdue());
        states
            .groups
            .set(&self.group.topic, GroupReport { point: self.newest.number, waiting_for: self.waiting_for.clone() });
        for member in members {
            match overdue.as_ref().filter(|_| !member.is_left_out()) {
                Some(cause) => states.stuck(&member.run.name, Activity::Group, cause),
                None => member.run.report_working(Activity::Group),
            }
        }
    }

    /// At the end of a run. Changes of a transaction that has not ended yet are ordinary there, and no failure.
    pub fn conclude(&self, members: &[Member], is_stopping: bool) {
        let Some(waiting) = self.waiting_for.as_ref().filter(|_| !is_stopping) else { return };
        let Some((cause, first)) = self.overdue().zip(members.iter().find(|member| !member.is_left_out())) else {
            return tracing::warn!(
                "the group of {} stays at point {}: {}",
                self.group.topic,
                self.newest.number,
                waiting.message
            );
        };
        let named = members.iter().find(|member| waiting.table == Some(member.run.name.to_string()));
        self.group.process.states.fail(&named.unwrap_or(first).run.name, &cause);
    }
}
