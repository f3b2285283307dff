//! Keeps a shard's copy of a table to that shard's keys.

use super::round::Round;
use crate::change::{Event, Op};
use crate::changelog::Window;
use crate::error::{Error, Result};

/// For an event whose row may depend on a row of another shard.
pub fn cannot_split(event: &Event, what: &str) -> Error {
    let cause = format!("{what}, so the table's rows cannot be split by key; run the command without --shard");
    event.at.locate(Error::stop(cause), event.offset)
}

impl Round<'_> {
    /// Takes other shards' events out of `order`.
    pub fn keep_own_keys(&self, window: &Window, order: &mut Vec<usize>) -> Result<()> {
        let Some(shard) = &self.settings.shard else { return Ok(()) };
        let is_own = window.per_event(0, |arrays| shard.takes(self.columns, arrays, arrays[0].len()))?;
        order.retain(|at| is_own[*at]);
        let events = &window.events;
        let has_moved = |at: usize| {
            let old_row = at.checked_sub(1).filter(|before| events[*before].op == Op::Before);
            events[at].op == Op::Create || old_row.is_some_and(|before| !is_own[before])
        };
        match order.iter().find(|at| !events[**at].unavailable().is_empty() && has_moved(**at)) {
            Some(at) => Err(cannot_split(&events[*at], "a row changes its key, and leaves a TOAST value out")),
            None => Ok(()),
        }
    }
}
