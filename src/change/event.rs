//! What is known about a change apart from its row.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cause::Cause;
use super::offsets::{Offset, TopicPartition};
use super::source_schema::SourceSchema;
use super::transaction::TransactionBlock;

/// How long a statement may have run before its commit, where events have the statement's time.
const LONGEST_TRANSACTION_MS: i64 = 3_600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    Create,
    Update,
    Delete,
    Truncate,
    Tombstone,
    /// The old row of an update to a table without a key. It shares the update's offset.
    Before,
    /// A change that went to the dead letters. Only its key is known.
    Skipped,
}

impl Op {
    const CODES: [(&str, Self); 8] = [
        ("r", Self::Read),
        ("c", Self::Create),
        ("u", Self::Update),
        ("d", Self::Delete),
        ("t", Self::Truncate),
        ("tombstone", Self::Tombstone),
        ("before", Self::Before),
        ("skipped", Self::Skipped),
    ];

    pub fn code(self) -> &'static str {
        Self::CODES[self as usize].0
    }

    pub fn from_code(code: &str) -> Option<Self> {
        Self::CODES.iter().find(|(known, _)| *known == code).map(|(_, op)| *op)
    }

    pub fn writes_row(self) -> bool {
        matches!(self, Self::Read | Self::Create | Self::Update)
    }
}

/// A place in the source's log, most significant part first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position(pub [u64; 3]);

impl Position {
    /// As the last part, says that inserts may share this position, as the rows of one PostgreSQL `COPY` do.
    pub const INSERTS_TIE: u64 = 0;
    /// As the last part, says that any changes may share this position, as in Oracle.
    pub const ALL_TIE: u64 = u64::MAX;
    /// SQL Server's last part has a file's number in its upper bits, and so is larger.
    const MAX_BINLOG_ROW: u64 = 1 << 32;

    /// Whether another change than this one, itself with `op`, can have the same position.
    pub fn may_tie(self, op: Op) -> bool {
        self.0[2] == Self::ALL_TIE || (self.0[2] == Self::INSERTS_TIE && op == Op::Create)
    }

    /// Whether both are in one binlog event or one Oracle commit, where positions need not rise.
    pub fn shares_group(self, other: Self) -> bool {
        let parts = match self.0[2] {
            Self::INSERTS_TIE => return false,
            Self::ALL_TIE => 1,
            _ => 2,
        };
        self.0[..parts] == other.0[..parts]
    }

    /// Whether both are rows of one binlog event. A compressed one holds a whole transaction, each of whose statements
    /// numbers its rows from the start.
    pub fn shares_binlog_event(self, other: Self) -> bool {
        self.0[2] < Self::MAX_BINLOG_ROW && self.shares_group(other)
    }

    pub fn to_bytes(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        bytes.copy_from_slice(self.0.map(u64::to_be_bytes).as_flattened());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes.as_chunks() {
            ([a, b, c], []) => Some(Self([*a, *b, *c].map(u64::from_be_bytes))),
            _ => None,
        }
    }
}

/// When a change happened. It sorts by time and then by position.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SourceOrder {
    pub ts_ms: i64,
    pub position: Option<Position>,
    /// See [`Event::log`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<u32>,
}

impl SourceOrder {
    pub const EARLIEST: Self = Self { ts_ms: i64::MIN, position: None, log: None };
    pub const LATEST: Self = Self { ts_ms: i64::MAX, position: Some(Position([u64::MAX; 3])), log: None };

    /// Position and time must both agree, since positions restart after a failover and times can be equal.
    pub fn is_older_than(&self, other: &Self) -> bool {
        match (self.position, other.position) {
            (Some(own), Some(theirs)) => {
                // A newer time several binlog files back means that the binlog was reset.
                let is_near = own.0[2] == Position::ALL_TIE || own.0[0].saturating_add(1) >= theirs.0[0];
                let slack_ms =
                    if self.log.is_some() && self.log == other.log && is_near { LONGEST_TRANSACTION_MS } else { 0 };
                own < theirs && self.ts_ms <= other.ts_ms.saturating_add(slack_ms)
            }
            _ => self.ts_ms < other.ts_ms,
        }
    }

    pub fn newer_of(self, other: Self) -> Self {
        match (self.is_older_than(&other), other.is_older_than(&self)) {
            (true, _) => other,
            (_, true) => self,
            _ => self.max(other),
        }
    }
}

impl Ord for SourceOrder {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.ts_ms, self.position).cmp(&(other.ts_ms, other.position))
    }
}

impl PartialOrd for SourceOrder {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for SourceOrder {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for SourceOrder {}

/// A fact about an event, stored as one bit.
#[derive(Clone, Copy)]
pub enum Flag {
    /// PostgreSQL's first transaction after a snapshot. Its position can be lower than the snapshot's.
    FirstTransaction = 1,
    /// The insert of a key change, which has the header `__debezium.oldkey`.
    KeyChange = 2,
    /// The table's `key` is not the source's, and the event lacks its old value. In append mode: a delete lacks the
    /// old values that the table's filter needs.
    NoOldKey = 4,
    /// `source.snapshot` marks it as a full snapshot's row. Older connectors send those as inserts.
    InSnapshot = 8,
    /// A MongoDB update without its document.
    NoDocument = 16,
    /// The last row of all the tables that a snapshot reads.
    LastOfAllTables = 32,
    /// Its row is not the table's, and its values are gone, but for the key. It stays an event, since it still counts
    /// in its transaction and its snapshot, and in telling replays.
    LeftOut = 64,
    /// Its row was erased. With `LeftOut` its key is gone too; without, it is a delete that need not find its row.
    Erased = 128,
}

/// Debezium's `source.snapshot`, where it says more than the event's operation does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SnapshotMark {
    #[default]
    None,
    First,
    Last,
    Incremental,
}

impl SnapshotMark {
    pub fn from_code(code: &str) -> Self {
        match code {
            "first" | "first_in_data_collection" => Self::First,
            "last" | "last_in_data_collection" => Self::Last,
            "incremental" => Self::Incremental,
            _ => Self::None,
        }
    }

    pub fn code(self) -> Option<&'static str> {
        [None, Some("first"), Some("last"), Some("incremental")][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub op: Op,
    pub at: TopicPartition,
    pub offset: Offset,
    /// The Kafka record's own time.
    pub timestamp_ms: Option<i64>,
    pub source_ts_ms: Option<i64>,
    pub position: Option<Position>,
    pub snapshot: SnapshotMark,
    /// Tells one run of the connector from the next, where its headers say so.
    pub run: Option<i64>,
    /// Columns whose value the event does not carry. They are null in its row.
    pub unavailable: Option<Arc<[String]>>,
    /// The source table as `SERVER/COLLECTION`: Debezium's `topic.prefix`, and the name that its signals take.
    pub source: Option<Arc<str>>,
    pub schema: Option<Arc<SourceSchema>>,
    /// Names the database's log, where the event has its statement's time, which does not rise in commit order.
    pub log: Option<u32>,
    pub flags: u8,
    /// Read only where `[transactions]` is set.
    pub transaction: Option<TransactionBlock>,
}

impl Event {
    pub fn new(op: Op, at: TopicPartition, offset: Offset) -> Self {
        Self {
            op,
            at,
            offset,
            timestamp_ms: None,
            source_ts_ms: None,
            position: None,
            snapshot: SnapshotMark::None,
            run: None,
            unavailable: None,
            source: None,
            schema: None,
            log: None,
            flags: 0,
            transaction: None,
        }
    }

    pub fn source_order(&self) -> SourceOrder {
        let ts_ms = self.source_ts_ms.or(self.timestamp_ms).unwrap_or(0);
        SourceOrder { ts_ms, position: self.position, log: self.log }
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags & flag as u8 != 0
    }

    /// Whether the table has its row afterwards.
    pub fn leaves_row(&self) -> bool {
        self.op.writes_row() && !self.has(Flag::LeftOut)
    }

    /// Whether nothing is left of it to apply.
    pub fn is_erased(&self) -> bool {
        self.has(Flag::Erased) && self.has(Flag::LeftOut)
    }

    /// Whether it is a row of a snapshot that is not incremental.
    pub fn is_in_full_snapshot(&self) -> bool {
        (self.op == Op::Read || self.has(Flag::InSnapshot)) && self.snapshot != SnapshotMark::Incremental
    }

    /// Whether it comes from the database's log, and has its place in it.
    pub fn is_streamed(&self) -> bool {
        self.position.is_some() && self.op != Op::Read && !self.has(Flag::InSnapshot)
    }

    /// Whether it came earlier than `other` in the same partition.
    pub fn precedes(&self, other: &Self) -> bool {
        self.at == other.at && self.offset < other.offset
    }

    /// Whether this event changes nothing after `last`, an event of the same key that has been applied.
    pub fn loses_to(&self, last: &Self) -> bool {
        // Within a partition the offset decides, unless the connector is sending older changes again.
        let is_replay = || {
            let may_be_compressed =
                self.position.zip(last.position).is_some_and(|(own, last)| own.shares_binlog_event(last));
            self.is_streamed() && last.is_streamed() && self.server() == last.server() && !may_be_compressed
        };
        let follows_snapshot = self.has(Flag::FirstTransaction) && last.op == Op::Read;
        self.source_order().is_older_than(&last.source_order())
            && !follows_snapshot
            && (self.at.partition != last.at.partition || is_replay())
    }

    /// Positions compare only within one.
    pub fn server(&self) -> Option<&str> {
        self.source.as_deref()?.split('/').next()
    }

    /// Whether it inserts a row under its new key, and `delete` of that key may be of a row that has yet to move on.
    pub fn may_displace(&self, delete: &Self) -> bool {
        self.has(Flag::KeyChange)
            && delete.op == Op::Delete
            && self.source_ts_ms.is_some()
            && self.source_ts_ms == delete.source_ts_ms
            && !delete.source_order().is_older_than(&self.source_order())
    }

    /// What it means that the event lacks a value.
    pub fn cause_of_unavailable(&self) -> Cause {
        if self.has(Flag::NoDocument) { Cause::MissingDocument } else { Cause::UnavailableValue }
    }

    pub fn unavailable(&self) -> &[String] {
        self.unavailable.as_deref().unwrap_or_default()
    }
}
