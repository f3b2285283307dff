//! The keys that were erased from a table, and which events are from before that.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::event::{Event, SourceOrder};
use super::key::Key;
use super::offsets::Offsets;

#[derive(Clone, Debug, Default)]
pub struct ErasedKeys {
    /// What the hashes are keyed by: the table's UUID.
    pub salt: [u8; 16],
    /// Each hash with its newest erasure.
    pub lists: BTreeMap<KeyColumns, HashMap<Key, Arc<Cutoff>>>,
}

/// What a list's hashes were made from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyColumns {
    pub names: Vec<String>,
    /// Those that were masked, each with what the table's state records of its mask.
    pub masks: BTreeMap<String, String>,
}

/// How far the topics and the source had got at an erasure.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cutoff {
    /// Rises with each erasure of the table.
    pub number: i64,
    pub offsets: Offsets,
    pub topic_ids: BTreeMap<Arc<str>, String>,
    pub newest: Option<SourceOrder>,
}

impl Cutoff {
    /// Whether the event was sent before the erasure, or repeats one that was. `topic_ids` are those of its reading.
    pub fn covers(&self, event: &Event, topic_ids: &BTreeMap<Arc<str>, String>) -> bool {
        let ids = self.topic_ids.get(&event.at.topic).zip(topic_ids.get(&event.at.topic));
        let is_replay = |newest: SourceOrder| {
            let own = event.source_order();
            let is_tied = own.ts_ms == newest.ts_ms && own.position.zip(newest.position).is_none_or(|(a, b)| a == b);
            own.ts_ms < newest.ts_ms || is_tied || own.is_older_than(&newest)
        };
        (self.offsets.passed(&event.at, event.offset) && ids.is_none_or(|(then, now)| then == now))
            || (event.source_ts_ms.is_some() && self.newest.is_some_and(is_replay))
    }

    pub fn reach(&mut self, order: SourceOrder) {
        self.newest = Some(self.newest.map_or(order, |newest| newest.max(order)));
    }
}
