//! What is known about a change apart from its row.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::offsets::{Offset, TopicPartition};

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
}

impl Op {
    const CODES: [(&str, Self); 7] = [
        ("r", Self::Read),
        ("c", Self::Create),
        ("u", Self::Update),
        ("d", Self::Delete),
        ("t", Self::Truncate),
        ("tombstone", Self::Tombstone),
        ("before", Self::Before),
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

    /// Whether another change than this one, itself with `op`, can have the same position.
    pub fn may_tie(self, op: Op) -> bool {
        self.0[2] == Self::ALL_TIE || (self.0[2] == Self::INSERTS_TIE && op == Op::Create)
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

/// When a change happened. The derived order puts an older event before a newer one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SourceOrder {
    pub ts_ms: i64,
    pub position: Option<Position>,
}

impl SourceOrder {
    /// Position and time must both agree, since positions restart after a failover and times can be equal.
    pub fn is_older_than(&self, other: &Self) -> bool {
        match (self.position, other.position) {
            (Some(own), Some(theirs)) => own < theirs && self.ts_ms <= other.ts_ms,
            _ => self.ts_ms < other.ts_ms,
        }
    }
}

/// Debezium's `source.snapshot`, as far as it matters to a table without a key.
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
        }
    }

    pub fn source_order(&self) -> SourceOrder {
        SourceOrder { ts_ms: self.source_ts_ms.or(self.timestamp_ms).unwrap_or(0), position: self.position }
    }

    pub fn unavailable(&self) -> &[String] {
        self.unavailable.as_deref().unwrap_or_default()
    }
}
