//! Follows rows whose keys shift onto each other.
//!
//! Under a deferrable key, `SET id = id + 1` moves a row to a key whose row has not moved yet. The delete that follows
//! is that row's, and must not remove the new one.

use hashbrown::{HashMap, HashSet};

use super::round::Round;
use crate::change::{Cause, Event, Flag, Key, Op, hash_rows};
use crate::changelog::Window;
use crate::error::Result;
use crate::table::profile;

/// What is known of a key's row in the source.
#[derive(Clone, Copy, PartialEq)]
enum Row {
    Absent,
    /// The table began after it may have been written, and has left it out if so.
    Unknown,
    /// From before this cut.
    Earlier,
    Written(usize),
}

impl Round<'_> {
    /// The row that each key had before its events in `by_key`.
    async fn rows_before(&mut self, window: &Window, by_key: &HashMap<Key, Vec<usize>>) -> Result<HashMap<Key, Row>> {
        let asked: Vec<Key> = by_key.keys().copied().collect();
        let began_later = !profile::origin(self.table.metadata())?.offsets.is_empty();
        let unseen = if began_later && self.settings.shaping.route.is_some() { Row::Unknown } else { Row::Absent };
        let mut rows: HashMap<Key, Row> = asked.iter().map(|key| (*key, unseen)).collect();
        rows.extend(self.index_for(window).await?.find(&asked)?.into_iter().map(|(at, _)| (asked[at], Row::Earlier)));
        if self.settings.shaping.picks_rows() {
            let mut unstored: HashMap<&str, HashSet<Key>> = HashMap::new();
            for (key, own) in by_key.iter().filter(|(key, _)| rows[*key] != Row::Earlier) {
                unstored.entry(&window.events[own[0]].at.topic).or_default().insert(*key);
            }
            for (topic, keys) in unstored {
                for (key, last) in self.last_events(topic, &keys).await? {
                    rows.insert(key, if last.op.writes_row() { Row::Earlier } else { Row::Absent });
                }
            }
        }
        Ok(rows)
    }

    /// Takes the deletes of displaced rows out of `order`. Returns the inserts that displaced them.
    pub async fn follow_shifted_keys(
        &mut self,
        window: &Window,
        keys: &[Key],
        order: &mut Vec<usize>,
    ) -> Result<HashSet<usize>> {
        let (events, mut displacing, mut dropped) = (&window.events, HashSet::new(), HashSet::<usize>::new());
        let moved: HashSet<Key> =
            order.iter().filter(|at| events[**at].has(Flag::KeyChange)).map(|at| keys[*at]).collect();
        let mut by_key: HashMap<Key, Vec<usize>> = HashMap::new();
        for at in order.iter().filter(|at| moved.contains(&keys[**at]) && events[**at].op != Op::Tombstone) {
            by_key.entry(keys[*at]).or_default().push(*at);
        }
        by_key.retain(|_, own| own.windows(2).any(|pair| events[pair[0]].may_displace(&events[pair[1]])));
        if by_key.is_empty() {
            return Ok(displacing);
        }
        let (before, mut values) = (self.rows_before(window, &by_key).await?, self.source_columns());
        values.retain(|at| {
            !self.identity.places.contains(at) && !self.settings.shaping.computed.contains_key(&self.columns[*at].name)
        });
        let columns = self.columns;
        // In the columns for which `one` has a value.
        let agree = |one: usize, other: usize| {
            let hash = |event: usize| {
                let (batch, row) = window.places[event];
                let sent = values.iter().filter(|at| !events[one].unavailable().contains(&columns[**at].name));
                hash_rows(&Vec::from_iter(sent.map(|at| window.batches[batch][*at].slice(row, 1))), 1)
            };
            hash(one) == hash(other)
        };
        for (key, own) in by_key {
            let (mut row, mut last) = (before[&key], None::<&Event>);
            for (turn, &at) in own.iter().enumerate() {
                let event = &events[at];
                if dropped.contains(&at) || last.is_some_and(|last| event.loses_to(last)) {
                    continue;
                }
                let is_repeat = last.is_some_and(|last| last.source_order() == event.source_order())
                    && matches!(row, Row::Written(own) if agree(at, own));
                // Only a whole old row says which of the two goes, and a deferrable key cannot be the replica identity.
                let is_of_other_row = |next: &usize| {
                    event.may_displace(&events[*next]) && window.has_values(*next, &values) && !agree(at, *next)
                };
                match own
                    .get(turn + 1)
                    .copied()
                    .filter(|next| row != Row::Absent && !is_repeat && is_of_other_row(next))
                {
                    Some(delete) => {
                        if row == Row::Unknown && event.leaves_row() {
                            let what = "a key change is followed at once by a delete of its new key, which may be of a row from before the table began";
                            self.doubt_event(Cause::UnidentifiedRow, what, event, event.source_order());
                        }
                        displacing.insert(at);
                        let is_same = |other: &&usize| {
                            events[**other].op == Op::Delete
                                && events[**other].source_order() == events[delete].source_order()
                                && agree(delete, **other)
                        };
                        // The connector may have sent it again.
                        dropped.extend(own[turn..].iter().filter(is_same));
                        row = Row::Written(at);
                    }
                    None => row = if event.op.writes_row() { Row::Written(at) } else { Row::Absent },
                }
                last = Some(event);
            }
        }
        order.retain(|at| !dropped.contains(at));
        Ok(displacing)
    }
}
