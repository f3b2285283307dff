//! Finds the applied events that a late one, or a replay, must not undo in a table with a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::history::{Found, LateEvents};
use super::needed::Deletes;
use super::order::{self, Barrier, Selected};
use super::round::Round;
use super::sources;
use crate::change::{Event, Key, Op, RecordFormat};
use crate::changelog::Window;
use crate::config::TableSettings;
use crate::error::Result;
use crate::safeguard::Safeguard;
use crate::stored_state::positions;

/// None without `late` events.
fn summarize(events: &[Event], keys: &[Key], late: &[usize]) -> Option<LateEvents> {
    let late_events = || late.iter().map(|at| &events[*at]);
    let moves = events.iter().filter(|event| event.op == Op::Create && event.unavailable.is_some());
    Some(LateEvents {
        since_ms: late_events().map(|event| event.source_order().ts_ms).min()?,
        keys: late.iter().map(|at| keys[*at]).collect(),
        delete_positions: late_events()
            .filter(|event| event.op == Op::Delete)
            .filter_map(|event| event.position)
            .collect(),
        move_positions: moves.filter_map(|event| event.position).collect(),
    })
}

impl Round<'_> {
    /// The selected events in order, merged with the applied ones that a late event or a late truncate must not undo.
    pub async fn with_overtaking_events(
        &self,
        window: &mut Window,
        keys: &mut Vec<Key>,
        topic: &str,
        selected: &BTreeMap<Arc<str>, Selected>,
    ) -> Result<Vec<usize>> {
        let mut late: Vec<usize> = selected.values().flat_map(|own| own.late(&window.events)).collect();
        // A delete may be of the row that an applied insert has displaced.
        for own in selected.values().filter(|own| !own.before.overwrites.is_empty()) {
            let is_of_displaced = |at: &&usize| {
                window.events[**at].op == Op::Delete
                    && own.before.overwrites.iter().any(|other| other.key == keys[**at])
            };
            late.extend(own.events.iter().filter(is_of_displaced));
        }
        let deletes = match self.settings {
            TableSettings { order_by: Some(_), .. } => Deletes::ByVersion,
            TableSettings { soft_deletes: true, .. } => Deletes::KeepValues,
            _ => Deletes::RemoveRows,
        };
        // An envelope's tombstone has no place in the source's order, and its delete has done its work.
        let counts = |event: &Event| {
            !matches!(event.op, Op::Truncate | Op::Skipped)
                && (event.op != Op::Tombstone || self.profile.records != RecordFormat::Envelope)
        };
        let selection_of = |event: &Event| selected.get(&sources::name_of(self.memory, event));
        let (new, mut order) = (window.events.len(), order::join(&window.events, selected.values()));
        // The events of source tables that this cut does not truncate, unless something earlier has removed their rows.
        let is_kept = |event: &Event| {
            let is_gone = || {
                let memory = self.memory.get(&sources::name_of(self.memory, event));
                memory.is_some_and(|memory| order::is_superseded(event, memory, true))
            };
            counts(event)
                && selection_of(event).map_or_else(|| !is_gone(), |own| own.barriers.is_empty() && own.survives(event))
        };
        let (mut found, has_several) = (Vec::new(), sources::has_several(self.memory, topic));
        for own in selected.values() {
            let survives = |event: &Event| {
                counts(event)
                    && selection_of(event).is_some_and(|other| std::ptr::eq(own, other))
                    && own.survives(event)
            };
            found.extend(self.survivors(topic, own, survives).await?);
            // Another source table's later events may have lost to a row that the truncate removes.
            let is_late =
                |barrier: &&Barrier| sources::of_topic(self.memory, topic).any(|(_, other)| barrier.is_late(other));
            if let Some(barrier) =
                own.barriers.last().filter(|_| has_several && deletes == Deletes::ByVersion).filter(is_late)
            {
                let is_later = |event: &Event| {
                    !event.source_order().is_older_than(&barrier.source_order)
                        && !barrier.removes(event)
                        && is_kept(event)
                };
                found.extend(self.applied_since(topic, barrier, is_later).await?);
            }
        }
        self.load_with_keys(window, keys, &found).await?;
        // A survivor's key may since have gone to another source table.
        let survivors = (new..window.events.len()).filter(|_| has_several);
        let summary = summarize(&window.events, keys, &Vec::from_iter(late.iter().copied().chain(survivors)));
        if let Some(late) = summary.filter(|_| has_several || selected.values().all(|own| own.barriers.is_empty())) {
            let found = self.history(topic).of_keys(late, deletes, is_kept).await?;
            self.load_with_keys(window, keys, &found).await?;
        }
        let loaded = new..window.events.len();
        if !loaded.is_empty() {
            order = order::merge(&window.events, order.into_iter().chain(loaded.clone()));
        }
        if deletes != Deletes::ByVersion {
            // An applied event may be a replay that lost to a trimmed one, and must lose again.
            let suspects: Vec<usize> = late.into_iter().chain(loaded).collect();
            self.drop_older_than_trimmed(window, keys, &suspects, &mut order).await?;
        }
        Ok(order)
    }

    async fn load_with_keys(&self, window: &mut Window, keys: &mut Vec<Key>, found: &Found) -> Result<()> {
        self.load(window, found).await?;
        keys.extend(window.per_event(keys.len(), |arrays| Ok(self.identity.hash_row(arrays)))?);
        Ok(())
    }

    /// Takes out of `order` the events whose key has a newer one that the changelog has trimmed.
    async fn drop_older_than_trimmed(
        &self,
        window: &Window,
        keys: &[Key],
        suspects: &[usize],
        order: &mut Vec<usize>,
    ) -> Result<()> {
        let trimmed_ms = self.changelog.state()?.trimmed_ms.filter(|_| Safeguard::LastPositions.holds());
        // A copy does not know how far each partition had got, so any old event may be a late one.
        let suspects = if self.original.is_some() { order.as_slice() } else { suspects };
        let time_ms = |at: &usize| window.events[*at].source_order().ts_ms;
        let suspects = || suspects.iter().filter(|at| Some(time_ms(at)) <= trimmed_ms);
        let Some(since_ms) = suspects().map(time_ms).min() else { return Ok(()) };
        let wanted = suspects().map(|at| keys[*at]).collect();
        let trimmed = positions::last_events(self.original.unwrap_or(self.table), &wanted, since_ms, self.cut).await?;
        order.retain(|at| !trimmed.get(&keys[*at]).is_some_and(|last| last.beats(&window.events[*at])));
        Ok(())
    }
}
