//! What the fold of a topic remembers from one commit of the main table to the next.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::event::SourceOrder;
use super::key::Key;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct FoldMemory {
    pub partitions: BTreeMap<i32, PartitionMark>,
    /// The newest truncate: older events are dropped when they arrive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncate: Option<SourceOrder>,
    /// Without a key: the newest full Debezium snapshot, which replaced the table's rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotMemory>,
    /// Without a key: deletes that came before their rows, which another partition may still bring.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub early_deletes: Vec<EarlyDelete>,
}

/// A row's hash, the source order of its delete, and the ids of the fields in which a substitute for it was null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlyDelete(pub Key, pub SourceOrder, #[serde(default, skip_serializing_if = "Vec::is_empty")] pub Vec<i32>);

impl EarlyDelete {
    /// Whether it has taken a row that differs from its own only by nulls in added columns.
    pub fn has_substitute(&self) -> bool {
        !self.2.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SnapshotMemory {
    #[serde(rename = "stamp")]
    pub source_order: SourceOrder,
    /// Whether its first row has been seen; a second first row begins another snapshot.
    pub begun: bool,
    /// Whether it shares its position with the one before, so that only the time tells their rows apart.
    pub restarted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PartitionMark {
    pub newest: SourceOrder,
    /// The key that the partition's last event deleted, whose tombstone then adds nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted: Option<Key>,
    /// Without a key: how many events had the newest position.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub ties: u64,
    /// Without a key: how many of `ties` a replay under way has repeated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeated: Option<u64>,
    /// Without a key: which run of the connector sent the last event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<i64>,
    /// Without a key: whether the last event ended a Debezium snapshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub snapshot_ended: bool,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl PartitionMark {
    pub fn new(newest: SourceOrder) -> Self {
        Self { newest, deleted: None, ties: 0, repeated: None, run: None, snapshot_ended: false }
    }
}
