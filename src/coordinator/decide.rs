//! What to commit and where to resume. Pure: facts in, a decision out.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::change::{Cause, ChangeBatch, Offset, Offsets, TopicPartition};
use crate::error::Error;
use crate::safeguard::Safeguard;
use crate::source::{Topic, Topics};
use crate::table::state::State;
use crate::transform::RouteStart;

/// How far a partition has been read since its offset was last stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub from: Option<Offset>,
    pub to: Option<Offset>,
}

pub type Spans = BTreeMap<TopicPartition, Span>;

#[derive(Debug, PartialEq)]
pub enum Fence {
    /// The offsets to store.
    Open(Offsets),
    NothingMoved,
    /// Someone else stored other offsets: drop the work, and read from theirs.
    Moved,
}

pub fn fence(stored: &Offsets, spans: &Spans) -> Fence {
    let mut advanced = stored.clone();
    for (at, span) in spans {
        let Some(to) = span.to.filter(|_| span.to != span.from) else { continue };
        if stored.get(at) != span.from && Safeguard::Fence.holds() {
            return Fence::Moved;
        }
        advanced.set(at, to);
    }
    if advanced == *stored { Fence::NothingMoved } else { Fence::Open(advanced) }
}

/// Ends each span before the first record of `dropped`.
pub fn stop_before(spans: &mut Spans, dropped: &[ChangeBatch]) {
    for event in dropped.iter().flat_map(|batch| &batch.events) {
        spans.entry(event.at.clone()).and_modify(|span| span.to = span.to.min(Some(event.offset)));
    }
}

/// Why a table cannot go on from its stored offsets.
#[derive(Debug, PartialEq)]
pub enum Loss {
    Recreated,
    /// Kafka's log now starts after the stored offset.
    Expired(TopicPartition, Offset, Offset),
    /// Kafka's log now ends before it.
    Shortened(TopicPartition, Offset, Offset),
    /// A dump begins after it.
    NotInDump(TopicPartition, Offset, Offset),
}

pub fn find_loss(state: &State, name: &Arc<str>, topic: &Topic) -> Option<Loss> {
    if state.topic_ids.get(name).zip(topic.id.as_ref()).is_some_and(|(stored, now)| stored != now) {
        return Some(Loss::Recreated);
    }
    state.offsets.iter().filter(|(at, _)| at.topic == *name).find_map(|(at, stored)| {
        match topic.partitions.get(&at.partition) {
            None => Some(Loss::Recreated),
            Some(held) if stored < held.start => Some(Loss::Expired(at, stored, held.start)),
            Some(held) if stored > held.end => Some(Loss::Shortened(at, stored, held.end)),
            Some(_) => None,
        }
    })
}

/// Where a table that is made on demand begins to apply changes. Partitions that are left out begin at their earliest.
pub fn start_on_demand(found: &RouteStart, topics: &Topics, is_dump: bool) -> Offsets {
    let start_in = |(at, start): (TopicPartition, Offset)| {
        let topic = topics.get(&at.topic);
        let first = topic.and_then(|topic| topic.partitions.get(&at.partition)).map_or(0, |held| held.start);
        // Nothing overtakes a row in the only partition, but a dump need not show them all.
        let is_in_order = !is_dump && topic.is_some_and(|topic| topic.partitions.len() == 1);
        // An offset that has expired is kept, so that the table reports the loss.
        let offset =
            if is_in_order || start < first { start } else { found.earliest.get(&at).filter(|own| *own >= first)? };
        Some((at, offset))
    };
    found.start.iter().filter_map(start_in).collect()
}

/// A dump need not have every partition, nor reach the stored offsets. It must not begin past them.
pub fn find_gap_before_dump(state: &State, name: &Arc<str>, dump: &Topic) -> Option<Loss> {
    state.offsets.iter().filter(|(at, _)| at.topic == *name).find_map(|(at, stored)| {
        let first = dump.partitions.get(&at.partition)?.start;
        (stored < first).then_some(Loss::NotInDump(at, stored, first))
    })
}

impl Loss {
    pub fn to_error(&self, topic: &str) -> Error {
        let what = match self {
            Self::NotInDump(at, stored, first) => {
                return Error::stop(format!(
                    "the dump has {at} from offset {first} on, past the stored offset {stored}, so changes may be missing. Dump it from offset {stored}; or set accept = [\"{}\"], if Kafka has no records in between or the table can do without them",
                    Cause::MissingChanges
                ));
            }
            Self::Recreated => format!(
                "topic {topic} was recreated, or is on another cluster, so the stored offsets mean nothing there"
            ),
            Self::Expired(at, stored, first) => format!(
                "{at} now starts at offset {first}, past the stored offset {stored}: retention removed records that the table never got"
            ),
            Self::Shortened(at, stored, end) => format!(
                "{at} ends at offset {end}, before the stored offset {stored}: the topic was recreated, or lost records"
            ),
        };
        Error::stop(format!(
            "{what}. Have Debezium take a new snapshot and then run `frazil rebuild`; or set the table's accept_gap = true, to go on from what Kafka has and live with the missing changes"
        ))
    }
}

/// The state from which a table goes on once the user has accepted a loss.
pub fn past_loss(mut state: State, name: &Arc<str>, topic: &Topic, loss: &Loss) -> State {
    let starts = topic
        .partitions
        .iter()
        .map(|(&partition, held)| (TopicPartition { topic: name.clone(), partition }, held.start));
    if matches!(loss, Loss::Expired(..) | Loss::NotInDump(..)) {
        state.offsets.raise_to(&starts.collect());
    } else {
        state.offsets = state.offsets.iter().filter(|(at, _)| at.topic != *name).chain(starts).collect();
        state.fold.retain(|own, _| own.split(' ').next() != Some(name));
    }
    state.topic_ids.remove(name);
    state.topic_ids.extend(topic.id.clone().map(|id| (name.clone(), id)));
    state.epoch += 1;
    state.count_loss(Cause::MissingChanges, 1);
    state
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(pairs: &[(i32, Offset)]) -> Offsets {
        pairs.iter().map(|(partition, offset)| (TopicPartition::new("t", *partition), *offset)).collect()
    }

    #[test]
    fn the_fence_looks_only_at_partitions_that_advance() {
        let spans = Spans::from([
            (TopicPartition::new("t", 0), Span { from: Some(5), to: Some(9) }),
            (TopicPartition::new("t", 1), Span { from: None, to: None }),
        ]);
        assert_eq!(fence(&offsets(&[(0, 5), (1, 7)]), &spans), Fence::Open(offsets(&[(0, 9), (1, 7)])));
        assert_eq!(fence(&offsets(&[(0, 6)]), &spans), Fence::Moved);
        assert_eq!(fence(&offsets(&[]), &spans), Fence::Moved);
        assert_eq!(fence(&offsets(&[(0, 5)]), &Spans::new()), Fence::NothingMoved);
    }

    #[test]
    fn a_table_made_on_demand_goes_back_only_where_partitions_can_overtake_each_other() {
        let found = RouteStart { start: offsets(&[(0, 50), (1, 50), (2, 50)]), earliest: offsets(&[(0, 20), (1, 20)]) };
        let start = |partitions: &[(i32, std::ops::Range<Offset>)]| {
            let topic = Topic { id: None, partitions: partitions.iter().cloned().collect() };
            start_on_demand(&found, &[("t".into(), topic)].into(), false)
        };
        assert_eq!(start(&[(0, 10..90)]), found.start);
        assert_eq!(start(&[(0, 10..90), (1, 30..90), (2, 60..90)]), offsets(&[(0, 20), (2, 50)]));
    }

    #[test]
    fn an_offset_outside_the_log_is_a_loss() {
        let topic = Topic { id: None, partitions: [(0, 10..20)].into() };
        let loss =
            |offset| find_loss(&State { offsets: offsets(&[(0, offset)]), ..State::default() }, &"t".into(), &topic);
        assert!(matches!(
            (loss(9), loss(10), loss(20), loss(21)),
            (Some(Loss::Expired(..)), None, None, Some(Loss::Shortened(..)))
        ));
    }
}
