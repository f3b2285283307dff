//! For topics that upsert one table by the same key, as the shards of a database do under a Kafka Connect sink.

use hashbrown::HashMap;

use super::order::Selected;
use super::round::Round;
use super::sources;
use crate::change::{Event, Key, Op};
use crate::changelog::Window;
use crate::error::{Error, Result};

impl Round<'_> {
    /// Nothing in such a table says which topic a row is from.
    pub fn shares_keys(&self) -> bool {
        self.settings.layout.is_some() && !self.settings.keyed_by_topic() && self.profile.topics.len() > 1
    }

    pub fn refuse_shared_truncate(&self, topic: &str, selected: &Selected) -> Result<()> {
        if selected.barriers.is_empty() || !self.shares_keys() {
            return Ok(());
        }
        Err(Error::stop(format!(
            "topic {topic} has a truncate, and the table does not say which of its rows are that topic's; write to a new table \
             with \"_topic\" in its `key`"
        )))
    }

    /// Topics take a cut each, in no order of time. This drops the events whose key has a later one in another topic.
    pub async fn drop_outdated_by_other_topics(
        &self,
        window: &Window,
        keys: &[Key],
        topic: &str,
        order: &mut Vec<usize>,
    ) -> Result<()> {
        let time_ms = |at: &usize| window.events[*at].source_order().ts_ms;
        let Some(since_ms) = order.iter().map(time_ms).min().filter(|_| self.shares_keys()) else { return Ok(()) };
        let mut latest: HashMap<Key, (i64, bool)> = order.iter().map(|at| (keys[*at], (i64::MIN, false))).collect();
        for other in self.profile.topics.iter().filter(|other| *other != topic) {
            let mut marks = sources::of_topic(self.memory, other).flat_map(|(_, memory)| memory.partitions.values());
            if marks.any(|mark| mark.newest.ts_ms >= since_ms) {
                let note = |event: &Event, key: Option<Key>, _| {
                    if let Some(known) = key.filter(|_| event.op != Op::Truncate).and_then(|key| latest.get_mut(&key)) {
                        *known = (event.source_order().ts_ms, event.leaves_row()).max(*known);
                    }
                };
                self.history(other).scan(since_ms, note).await?;
            }
        }
        // A row that moves between topics at one time is deleted first.
        order.retain(|at| (time_ms(at), window.events[*at].leaves_row()) >= latest[&keys[*at]]);
        Ok(())
    }
}
