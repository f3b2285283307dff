//! A source table, its log of changes, and the topic that a connector sends them to.
//!
//! Each event remembers the row that it leaves, so the table at any cut follows from which events the cut has passed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::pick;
use crate::change::{Offset, Offsets, TopicPartition};
use crate::clock;

pub const TOPIC: &str = "db.public.t";
const KEYS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    /// Plain records for an append-only table, where one that is stored twice shows.
    Plain,
    /// Each key has one partition, and updates can have TOAST placeholders.
    Keyed,
    /// Keys move to other partitions, as they do when a topic gets more.
    MovingKeys,
    /// Records without a key, on any partition, with whole old rows.
    Keyless,
}

/// One entry of the source's log.
struct Event {
    partition: usize,
    key: Option<String>,
    value: String,
    /// The key, or without one a number for each row that was ever inserted. None for a truncate.
    id: Option<usize>,
    /// None for a delete.
    row: Option<Value>,
}

pub struct Message {
    pub offset: Offset,
    pub key: Option<String>,
    pub value: Option<String>,
    /// The run of the connector that sent it, which Debezium puts in a header. Plain records have none.
    pub run: Option<String>,
    pub timestamp_ms: Option<i64>,
    /// Its index in the log.
    pub event: usize,
}

impl Message {
    pub fn new(key: Option<String>, value: Option<String>, timestamp_ms: i64) -> Self {
        Self { offset: 0, key, value, run: None, timestamp_ms: Some(timestamp_ms), event: 0 }
    }
}

pub struct Model {
    pub stream: Stream,
    pub partitions: Vec<Vec<Message>>,
    log: Vec<Event>,
    rows: BTreeMap<usize, Value>,
    lsn: usize,
    run: usize,
    /// Added to a key to give its partition.
    shift: usize,
    /// A partition whose records the connector cannot deliver for now, and the events that wait for it, with their runs.
    delayed: Option<(usize, Vec<(usize, usize)>)>,
}

/// What a table must hold at one cut.
pub struct Expected {
    pub rows: Vec<Value>,
    /// The keys that a replay has gone back on, and not brought up to date yet.
    pub replaying: BTreeSet<usize>,
}

impl Model {
    pub fn new(partitions: usize, stream: Stream) -> Self {
        let partitions = (0..partitions).map(|_| Vec::new()).collect();
        Self { stream, partitions, log: Vec::new(), rows: BTreeMap::new(), lsn: 0, run: 0, shift: 0, delayed: None }
    }

    pub fn end(&self, partition: usize) -> Offset {
        self.partitions[partition].last().map_or(0, |last| last.offset + 1)
    }

    fn send(&mut self, index: usize, run: usize) {
        let event = &self.log[index];
        if let Some((_, waiting)) = self.delayed.as_mut().filter(|(partition, _)| *partition == event.partition) {
            return waiting.push((index, run));
        }
        let tombstone = (event.key.is_some() && event.row.is_none()).then_some(None);
        for value in [Some(event.value.clone())].into_iter().chain(tombstone) {
            let end = self.end(event.partition);
            // Offsets have gaps, as after compaction or transaction markers.
            let offset = end + i64::from(pick(5) == 0 && end > 0);
            self.partitions[event.partition].push(Message {
                offset,
                key: event.key.clone(),
                value,
                run: (self.stream != Stream::Plain).then(|| run.to_string()),
                timestamp_ms: None,
                event: index,
            });
        }
    }

    fn record(&mut self, id: Option<usize>, op: &str, before: Option<&Value>, after: Option<&Value>) {
        let source = json!({"ts_ms": clock::now_ms(), "lsn": self.lsn});
        let value = match self.stream {
            Stream::Plain => json!(after),
            _ => json!({"op": op, "before": before, "after": after, "source": source}),
        };
        let key = id.filter(|_| self.stream != Stream::Keyless);
        let partition = match (id, key) {
            (_, Some(key)) => (key + self.shift) % self.partitions.len(),
            (Some(_), None) => pick(self.partitions.len()),
            (None, None) => 0,
        };
        let (key, row) = (key.map(|id| json!({"id": id}).to_string()), id.and_then(|id| self.rows.get(&id).cloned()));
        self.log.push(Event { partition, key, value: value.to_string(), id, row });
        self.send(self.log.len() - 1, self.run);
    }

    pub fn change(&mut self) {
        self.lsn += 1;
        if self.stream != Stream::Plain && !self.rows.is_empty() && pick(60) == 0 {
            self.rows.clear();
            return self.record(None, "t", None, None);
        }
        if self.stream == Stream::Keyless { self.change_without_key() } else { self.change_by_key() }
    }

    fn change_by_key(&mut self) {
        let id = if self.stream == Stream::Plain { self.lsn } else { pick(KEYS) };
        let mut row = json!({"id": id, "n": pick(100), "body": format!("body {}", self.lsn)});
        if self.lsn > 40 {
            // Each partition brings a column of its own, so workers race to add different ones.
            row[format!("added_{}", id % self.partitions.len())] = self.lsn.into();
        }
        match (self.rows.get(&id).cloned(), pick(40)) {
            (Some(mut old), choice @ 0..12) => {
                self.rows.remove(&id);
                self.record(Some(id), "d", None, None);
                // A key change is a delete and an insert at one position.
                if let Some(new_id) = (0..KEYS).find(|new| choice < 4 && *new != id && !self.rows.contains_key(new)) {
                    old["id"] = new_id.into();
                    self.rows.insert(new_id, old.clone());
                    self.record(Some(new_id), "c", None, Some(&old));
                }
            }
            (old, choice) => {
                let mut sent = row.clone();
                if let Some(old) = old.as_ref().filter(|_| choice < 25 && self.stream == Stream::Keyed) {
                    (row["body"], sent["body"]) = (old["body"].clone(), "__debezium_unavailable_value".into());
                }
                self.rows.insert(id, row);
                self.record(Some(id), if old.is_some() { "u" } else { "c" }, None, Some(&sent));
            }
        }
    }

    fn change_without_key(&mut self) {
        // Which of two equal rows a delete took is decided only where their events are in one order.
        let number = if self.partitions.len() == 1 { pick(4) } else { self.lsn };
        let (row, old_id) = (json!({"id": number, "n": number % 3}), self.rows.keys().nth(pick(KEYS)).copied());
        let (id, old) = (old_id.unwrap_or(self.lsn), old_id.and_then(|id| self.rows.remove(&id)));
        if old.is_some() && pick(3) == 0 {
            return self.record(Some(id), "d", old.as_ref(), None);
        }
        self.rows.insert(id, row.clone());
        self.record(Some(id), if old.is_some() { "u" } else { "c" }, old.as_ref(), Some(&row));
    }

    /// The connector restarts, and sends its last events again.
    pub fn replay(&mut self) {
        if self.stream != Stream::Plain {
            self.run += 1;
            for index in self.log.len().saturating_sub(1 + pick(15))..self.log.len() {
                self.send(index, self.run);
            }
        }
    }

    /// One partition gets no records for a while, and nothing in Kafka shows that it is behind.
    pub fn delay_a_partition(&mut self) {
        if self.delayed.is_none() && self.partitions.len() > 1 && !self.log.is_empty() {
            self.delayed = Some((pick(self.partitions.len()), Vec::new()));
        }
    }

    pub fn end_delay(&mut self) {
        for (index, run) in self.delayed.take().into_iter().flat_map(|(_, waiting)| waiting) {
            self.send(index, run);
        }
    }

    pub fn move_keys(&mut self) {
        self.shift += usize::from(self.stream == Stream::MovingKeys);
    }

    pub fn expected_at(&self, cut: &Offsets) -> Expected {
        let (mut passed, mut last_in_partition) = (BTreeSet::new(), BTreeMap::new());
        for (partition, messages) in (0..).zip(&self.partitions) {
            let at = TopicPartition::new(TOPIC, partition);
            for message in messages.iter().filter(|message| cut.passed(&at, message.offset)) {
                passed.insert(message.event);
                last_in_partition.insert((self.log[message.event].id, partition as usize), message.event);
            }
        }
        let truncate = passed.iter().rfind(|index| self.log[**index].id.is_none()).map_or(0, |index| index + 1);
        let counting = passed.range(truncate..).copied();
        if self.stream == Stream::Keyless {
            // A row stays until the very next change of it is passed, whatever later ones are.
            let is_replaced = |index: usize| {
                let next = (index + 1..self.log.len()).find(|later| self.log[*later].id == self.log[index].id);
                next.is_some_and(|next| passed.contains(&next))
            };
            let rows = counting.filter(|index| !is_replaced(*index)).filter_map(|index| self.log[index].row.clone());
            return Expected { rows: rows.collect(), replaying: BTreeSet::new() };
        }
        let newest: BTreeMap<Option<usize>, usize> = counting.map(|index| (self.log[index].id, index)).collect();
        let (current, replaying): (Vec<usize>, Vec<usize>) = newest
            .into_values()
            .partition(|index| last_in_partition[&(self.log[*index].id, self.log[*index].partition)] == *index);
        Expected {
            rows: current.into_iter().filter_map(|index| self.log[index].row.clone()).collect(),
            replaying: replaying.into_iter().filter_map(|index| self.log[index].id).collect(),
        }
    }
}
