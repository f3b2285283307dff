//! Gathers what the choice of a point depends on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::member::{Counted, Member};
use super::session::Session;
use crate::change::{Offset, TopicPartition};
use crate::clock;
use crate::config::prefix_of;
use crate::transactions::{Contents, Facts, Log, Partition, Run, SourceTable};

static NO_RUNS: VecDeque<Run> = VecDeque::new();

/// A partition of `Facts`, with the index of its table. None for a topic that no table has started on yet.
pub type Owner = (TopicPartition, Option<usize>);

pub struct Gathered<'a> {
    pub facts: Facts<'a>,
    pub owners: Vec<Owner>,
    /// A table with rows of a snapshot that may not have ended.
    pub in_snapshot: Option<usize>,
}

impl Session {
    /// The topic that Debezium sends a source table to, unless a transform renames it.
    pub fn topic_of(&self, source_table: &str) -> String {
        let legal = |letter: char| if letter.is_ascii_alphanumeric() || "._-".contains(letter) { letter } else { '_' };
        format!("{}.{source_table}", prefix_of(&self.group.topic)).chars().map(legal).collect()
    }

    /// The tables that take a source table's events, as far as that is known.
    pub fn takers<'a>(&self, members: &'a [Member], table: SourceTable, name: &str) -> Vec<&'a Member> {
        let topic = Arc::<str>::from(self.topic_of(name));
        let has_had_it = |member: &&Member| member.part().is_some_and(|part| part.scan.tables.contains(&table));
        let takers: Vec<&Member> = members.iter().filter(has_had_it).collect();
        if takers.is_empty() {
            members.iter().filter(|own| own.run.topics().contains(&topic)).collect()
        } else {
            takers
        }
    }

    /// Whether the settings ask for a topic that is not there. A dump that is read whole need not have every table.
    pub fn awaits(&self, topic: &str) -> bool {
        let config = &self.group.process.config;
        let was_there = || self.rows.iter().any(|row| row.cut.iter().any(|(at, _)| *at.topic == *topic));
        config.groups_of_topic(topic).contains(&&self.group.topic)
            && (config.wants(topic) || (config.wants_from_dump(topic) && was_there()))
    }

    fn counted_from(&self, members: &[Member]) -> Vec<Option<Offset>> {
        let names = self.shared.tables().names.clone();
        let from = |(at, name): (usize, &Arc<str>)| {
            let takers = self.takers(members, SourceTable(at), name);
            if takers.is_empty() {
                return self.awaits(&self.topic_of(name)).then_some(0);
            }
            let from = |member: &&Member| match member.part().map(|part| part.counted) {
                Some(Counted::From(offset)) => Some(offset),
                _ => (!member.is_left_out()).then_some(0),
            };
            takers.iter().map(from).try_fold(0, |latest, own| Some(own?.max(latest)))
        };
        names.iter().enumerate().map(from).collect()
    }

    /// Whether the last row of the table's snapshot is still waited for.
    pub fn awaits_last_row(&self, member: &Member, now_ms: i64) -> bool {
        let settings = &self.group.process.config.transactions;
        has_open_snapshot(member)
            && quiet_snapshot_ms(member, now_ms)
                .is_some_and(|ms| ms < clock::millis(settings.timeout) || !settings.proceeds)
    }

    /// Debezium sends one table's rows after another's, and no change until the last. So a pause shows the end.
    fn table_in_snapshot(&self, members: &[Member], now_ms: i64) -> Option<usize> {
        let config = &self.group.process.config;
        let timeout_ms = clock::millis(config.transactions.timeout);
        let marks = || members.iter().filter_map(|member| Some(member.part()?.scan.snapshot));
        // The next table's query may take long. The last row of all may also be in a topic that is not read.
        let is_between_tables = marks().map(|own| own.last).max() > marks().map(|own| own.last_of_all_tables).max();
        let pause_ms = 2 * clock::millis(config.commit_interval) + self.producer_delay_ms();
        let pause_ms = if is_between_tables { pause_ms.max(timeout_ms) } else { pause_ms };
        members.iter().position(|member| {
            quiet_snapshot_ms(member, now_ms).is_some_and(|quiet_ms| match has_open_snapshot(member) {
                true => self.awaits_last_row(member, now_ms),
                false => quiet_ms < pause_ms && self.group.targets.is_none(),
            })
        })
    }

    pub fn gather<'a>(&self, members: &'a [Member], log: &'a Log, budget_bytes: usize) -> Gathered<'a> {
        let (settings, now_ms) = (&self.group.process.config.transactions, clock::now_ms());
        let mut by_topic: BTreeMap<Arc<str>, Vec<Option<usize>>> = BTreeMap::new();
        for (at, member) in members.iter().enumerate() {
            for topic in member.run.topics() {
                by_topic.entry(topic).or_default().extend((!member.is_left_out()).then_some(Some(at)));
            }
        }
        let mut known = self.ends.ends();
        for part in members.iter().filter_map(Member::part) {
            known.raise_to(&part.scan.ends);
        }
        let takers = |at: &TopicPartition| by_topic.get(&at.topic).map_or(&[None][..], Vec::as_slice);
        let owners: Vec<Owner> =
            known.iter().flat_map(|(at, _)| takers(&at).iter().map(move |own| (at.clone(), *own))).collect();
        let end = |at: &TopicPartition, member: Option<usize>| members[member?].part()?.scan.ends.get(at);
        let partition = |(at, member): &Owner| {
            let part = member.and_then(|member| members[member].part());
            let whole_at_ms = self.ends.whole_at_ms(at, part.and_then(|part| part.scan.ends.get(at)));
            let lacks_rows = member.is_some_and(|member| self.awaits_last_row(&members[member], now_ms));
            Partition {
                runs: part.and_then(|part| part.scan.runs.get(at)).unwrap_or(&NO_RUNS),
                whole_at_ms: if lacks_rows { i64::MIN } else { whole_at_ms },
                is_new: part.is_some_and(|part| part.is_new),
                idle_before: None,
                is_counted: takers(at).iter().min_by_key(|own| end(at, **own)) == Some(member),
            }
        };
        let mut partitions: Vec<Partition<'a>> = owners.iter().map(partition).collect();
        let in_snapshot = self.table_in_snapshot(members, now_ms);
        let whole_at_ms = partitions.iter().map(|own| own.whole_at_ms).min().unwrap_or(i64::MAX);
        if let Some(ends) = self.ends.without_open_ends(log.read, whole_at_ms, self.producer_delay_ms()) {
            // A table that is still being read may have the rest of a snapshot.
            let has_rows = |own: &Partition<'_>| own.runs.iter().any(|run| run.contents == Contents::Snapshot);
            let is_whole = !partitions.iter().any(has_rows) || (in_snapshot.is_none() && *ends == self.ends.ends());
            for (partition, (at, _)) in partitions.iter_mut().zip(&owners).filter(|_| is_whole) {
                partition.idle_before = Some(ends.get(at).unwrap_or(0));
            }
        }
        let floor = |member: &Member| match member.part()?.counted {
            Counted::From(offset) => Some(offset),
            Counted::After { .. } => Some(Offset::MAX),
        };
        let facts = Facts {
            log,
            partitions,
            counted_from: self.counted_from(members),
            floor: members.iter().filter_map(floor).filter(|floor| *floor > log.base).max().unwrap_or(0),
            position: self.newest.position,
            now_ms,
            timeout_ms: clock::millis(settings.timeout),
            producer_delay_ms: self.producer_delay_ms(),
            proceeds: settings.proceeds,
            has_all_ends: log.read >= self.ends.transactions_end(),
            budget_bytes,
        };
        Gathered { facts, owners, in_snapshot }
    }
}

/// How long ago the table's last row of a snapshot came. None if it has no such row after its cut.
pub fn quiet_snapshot_ms(member: &Member, now_ms: i64) -> Option<i64> {
    let scan = member.part().map(|part| &part.scan).filter(|scan| scan.snapshot.has_rows())?;
    let rows = scan.runs.values().flatten().filter(|run| run.contents == Contents::Snapshot);
    rows.map(|run| now_ms - run.seen_ms).min()
}

pub fn has_open_snapshot(member: &Member) -> bool {
    member.part().is_some_and(|part| part.scan.snapshot.is_open())
}
