//! A source database whose transactions span three tables, and the topics that its connector sends them to.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::model::Message;
use super::pick;
use crate::change::TopicPartition;
use crate::clock;

pub const GROUP: &str = "db.transaction";
/// The last is in append mode. The source has one more, which the sink does not read.
pub const TABLES: [&str; 3] = ["accounts", "orders", "history"];
const SOURCE_TABLES: [&str; 4] = ["accounts", "orders", "history", "unread"];
const KEYS: usize = 9;

/// Each table's pairs of `id` and `n`.
pub type Tables = [BTreeSet<(u64, u64)>; 3];

#[derive(Clone)]
enum Entry {
    Begin,
    /// A change without its transaction block.
    Change {
        table: usize,
        id: u64,
        value: Value,
    },
    End,
}

pub struct Bank {
    pub is_atomic: bool,
    pub topics: BTreeMap<TopicPartition, Vec<Message>>,
    /// The tables after the snapshot, and after each transaction.
    pub states: Vec<Tables>,
    rows: [BTreeMap<u64, u64>; 4],
    /// What the connector has to send, each with its transaction's number.
    log: Vec<(usize, Entry)>,
    sent: usize,
    /// The changes of each table that this run of the connector has counted in the open transaction.
    counts: [u64; 4],
    /// A partition whose records do not arrive for now, the place in the log from which on, and those records.
    delayed: Option<(TopicPartition, usize, Vec<Message>)>,
    /// Until this place in the log, a delay would go unnoticed: the connector's counts leave changes out.
    uncounted_until: usize,
}

fn topic(table: usize) -> String {
    format!("db.public.{}", SOURCE_TABLES[table])
}

impl Bank {
    pub fn new(is_atomic: bool) -> Self {
        let counts = [1 + pick(3), 1 + pick(3), 1 + pick(2)];
        let partitions =
            (0..3).flat_map(|table| (0..counts[table] as i32).map(move |own| TopicPartition::new(&topic(table), own)));
        let topics = partitions.chain([TopicPartition::new(GROUP, 0)]).map(|at| (at, Vec::new())).collect();
        let (states, rows, log, sent, counts, delayed, uncounted_until) = Default::default();
        let mut bank = Self { is_atomic, topics, states, rows, log, sent, counts, delayed, uncounted_until };
        for (table, id) in (0..2).flat_map(|table| (0..4).map(move |id| (table, id))) {
            bank.rows[table].insert(id, 0);
            let mark = ["first_in_data_collection", "true", "true", "last_in_data_collection"][id as usize];
            let value = bank.envelope(table, "r", json!({"id": id, "n": 0}), mark);
            bank.produce(table, id, Some(value));
        }
        bank.note_state();
        bank
    }

    fn note_state(&mut self) {
        self.states.push([0, 1, 2].map(|table| self.rows[table].clone().into_iter().collect()));
    }

    fn envelope(&self, table: usize, op: &str, row: Value, snapshot: &str) -> Value {
        let lsn = self.log.len() + 1;
        let source = json!({"name": "db", "schema": "public", "table": SOURCE_TABLES[table], "ts_ms": clock::now_ms(), "lsn": lsn, "snapshot": snapshot});
        let (before, after) = if op == "d" { (row, Value::Null) } else { (Value::Null, row) };
        json!({"op": op, "before": before, "after": after, "source": source})
    }

    pub fn commit(&mut self) {
        let number = self.states.len();
        self.log.push((number, Entry::Begin));
        for _ in 0..[1, 3, 4, 12][pick(4)] {
            let (table, n) = (pick(4), self.log.len() as u64);
            let id = if table == 2 { n } else { pick(KEYS) as u64 };
            let op = match self.rows[table].insert(id, n) {
                Some(_) if pick(4) == 0 => self.rows[table].remove(&id).map_or("d", |_| "d"),
                Some(_) => "u",
                None => "c",
            };
            let value = self.envelope(table, op, json!({"id": id, "n": n}), "false");
            self.log.push((number, Entry::Change { table, id, value }));
        }
        self.log.push((number, Entry::End));
        self.note_state();
    }

    fn append(&mut self, at: TopicPartition, key: Option<String>, value: Option<Value>) {
        let message = Message::new(key, value.map(|value| value.to_string()), clock::now_ms());
        match (&mut self.delayed, self.topics.get_mut(&at)) {
            (Some((delayed, _, waiting)), _) if *delayed == at => waiting.push(message),
            (_, Some(messages)) => messages.push(Message { offset: messages.len() as i64, ..message }),
            _ => {}
        }
    }

    fn produce(&mut self, table: usize, id: u64, value: Option<Value>) {
        let count = self.topics.keys().filter(|at| *at.topic == topic(table)).count().max(1);
        self.append(
            TopicPartition::new(&topic(table), (id % count as u64) as i32),
            Some(json!({"id": id}).to_string()),
            value,
        );
    }

    fn send_boundary(&mut self, number: usize, is_end: bool) {
        let counts =
            SOURCE_TABLES.iter().zip(std::mem::take(&mut self.counts)).filter(|(_, count)| is_end && *count > 0);
        let counts = Vec::from_iter(
            counts.map(|(name, count)| json!({"data_collection": format!("public.{name}"), "event_count": count})),
        );
        let (status, total) = (
            if is_end { "END" } else { "BEGIN" },
            counts.iter().map(|own| own["event_count"].as_u64()).sum::<Option<u64>>(),
        );
        let value = json!({"status": status, "id": format!("{number}:{}", self.sent), "event_count": total, "data_collections": counts});
        self.append(TopicPartition::new(GROUP, 0), None, Some(value));
    }

    /// The connector sends up to this many more entries, so it may pause within a transaction.
    pub fn send(&mut self, entries: usize) {
        for _ in 0..entries.min(self.log.len() - self.sent) {
            match self.log[self.sent].clone() {
                (number, Entry::Change { table, id, mut value }) => {
                    self.counts[table] += 1;
                    value["transaction"] =
                        json!({"id": format!("{number}:{}", self.sent), "data_collection_order": self.counts[table]});
                    let is_delete = value["op"] == "d";
                    self.produce(table, id, Some(value));
                    if is_delete {
                        self.produce(table, id, None);
                    }
                }
                (number, entry) => self.send_boundary(number, matches!(entry, Entry::End)),
            }
            self.sent += 1;
        }
    }

    /// It goes on from a stored offset. Within a transaction it sends the BEGIN again, and counts from one.
    pub fn restart(&mut self) {
        let lost_from = self.delayed.take().map_or(self.sent, |(_, from, _)| from);
        self.sent = lost_from.min(self.sent.saturating_sub(pick(30)));
        self.counts = [0; 4];
        if let Some((number, Entry::Change { .. } | Entry::End)) = self.log.get(self.sent).cloned() {
            self.send_boundary(number, false);
            self.uncounted_until = self.log.partition_point(|(own, _)| *own <= number);
            self.send(self.uncounted_until - self.sent);
        }
    }

    /// One partition gets no records for a while, and nothing in Kafka shows that it is behind.
    pub fn delay_a_partition(&mut self) {
        if self.delayed.is_none() && self.sent >= self.uncounted_until {
            self.delayed =
                self.topics.keys().nth(pick(self.topics.len())).map(|at| (at.clone(), self.sent, Vec::new()));
        }
    }

    pub fn end_delay(&mut self) {
        let Some((at, _, waiting)) = self.delayed.take() else { return };
        let messages = self.topics.entry(at).or_default();
        for message in waiting {
            messages.push(Message { offset: messages.len() as i64, ..message });
        }
    }
}
