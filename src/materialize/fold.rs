//! Folds events into one change for each key. Pure: it says where each value is, and reads none.

use std::collections::VecDeque;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::change::{Event, Key, Op, Position, SourceOrder};

/// Where a value that an event lacks may be found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Event(usize),
    /// The key's row in the table.
    Stored(Key),
    /// The row that a delete at this source position removed in an earlier cut: the other half of a key change.
    Departed(Position),
}

/// A row: an event's, with some columns taken from the first of their sources that has a value.
#[derive(Clone, Debug, PartialEq)]
pub struct Version {
    pub event: usize,
    pub fills: Vec<(usize, Vec<Source>)>,
}

/// What a key's row was at some moment.
#[derive(Clone, Debug, PartialEq)]
pub enum Prior {
    Absent,
    Stored(Key),
    Version(Version),
}

impl Prior {
    pub fn sources(&self, column: usize) -> Vec<Source> {
        match self {
            Self::Absent => Vec::new(),
            Self::Stored(key) => vec![Source::Stored(*key)],
            Self::Version(version) => version
                .fills
                .iter()
                .find(|(filled, _)| *filled == column)
                .map_or_else(|| vec![Source::Event(version.event)], |(_, sources)| sources.clone()),
        }
    }
}

pub struct Change {
    pub key: Key,
    /// The last event that counted.
    pub event: usize,
    pub row: Prior,
    /// The key was deleted on the way, so a row that it has now is a new one.
    pub reborn: bool,
}

/// Values of the `order_by` column, as bytes that compare like them.
pub struct Ranks {
    pub events: Vec<Option<Vec<u8>>>,
    pub stored: HashMap<Key, Vec<u8>>,
}

pub struct Rules<'a> {
    pub columns: &'a HashMap<&'a str, usize>,
    /// The table has been emptied, so no stored row counts.
    pub cleared: bool,
    /// With soft deletes, the columns that a deleted row keeps from before.
    pub kept_by_deletes: Option<&'a [usize]>,
    pub ranks: Option<&'a mut Ranks>,
    /// Deletes that the connector has sent before, in ascending order.
    pub replayed_deletes: &'a [usize],
    /// Whether to note each deleted row, which only a key change needs.
    pub notes_departures: bool,
}

#[derive(Default)]
pub struct Folded {
    pub changes: Vec<Change>,
    /// Rows as they were when deleted, by the delete's source position, and whether that delete was a replay. Of the
    /// deletes without a position only the last is kept.
    pub departed: HashMap<Option<Position>, (Prior, bool)>,
}

impl Folded {
    /// The places to look for a column that an event lacks, best first.
    fn sources(&self, event: &Event, previous: &Prior, column: usize) -> Vec<Source> {
        let own = previous.sources(column);
        if event.op != Op::Create {
            return own;
        }
        // An insert lacks a value only when it is half of a key change.
        let earlier = event.position.map(Source::Departed).into_iter();
        match self.departed.get(&event.position) {
            Some((row, false)) => row.sources(column).into_iter().chain(own).collect(),
            // By now the old key may belong to another row.
            Some((row, true)) => earlier.chain(own).chain(row.sources(column)).collect(),
            None => earlier.chain(own).collect(),
        }
    }
}

pub fn fold(events: &[Event], keys: &[Key], order: &[usize], mut rules: Rules<'_>) -> Folded {
    let mut folded = Folded { changes: Vec::with_capacity(order.len()), ..Folded::default() };
    let mut places: HashMap<Key, usize> = HashMap::with_capacity(order.len());
    let is_one_partition = order.iter().all(|at| events[*at].at.partition == events[order[0]].at.partition);
    let mut moved_from: Option<(usize, Prior)> = None;
    // A look at past events may have kept only one of an update's two rows.
    let is_one_record = |a: usize, b: usize| events[a].offset == events[b].offset && events[a].at == events[b].at;
    for &at in order {
        let (event, key) = (&events[at], keys[at]);
        let old_keys_row = moved_from.take().filter(|(before, _)| is_one_record(*before, at)).map(|(_, row)| row);
        // A replay can hold a partition back in the merge, so the order alone does not make the older event lose.
        let known = places.entry(key);
        let last = match &known {
            Entry::Occupied(place) if rules.ranks.is_none() => Some(&events[folded.changes[*place.get()].event]),
            _ => None,
        };
        if last.is_some_and(|last| {
            last.at.partition != event.at.partition && event.source_order().is_older_than(&last.source_order())
        }) {
            continue;
        }
        let keeps_key = event.op == Op::Before && keys.get(at + 1) == Some(&key) && is_one_record(at, at + 1);
        if keeps_key
            || rules
                .ranks
                .as_mut()
                .is_some_and(|ranks| !ranks.wins(key, at, event.op.writes_row() || rules.kept_by_deletes.is_some()))
        {
            continue;
        }
        let place = *known.or_insert_with(|| {
            folded.changes.push(Change {
                key,
                event: at,
                row: if rules.cleared { Prior::Absent } else { Prior::Stored(key) },
                reborn: rules.cleared,
            });
            folded.changes.len() - 1
        });
        folded.changes[place].event = at;
        let previous = std::mem::replace(&mut folded.changes[place].row, Prior::Absent);
        if event.op.writes_row() {
            let lacking = event.unavailable().iter().filter_map(|name| rules.columns.get(name.as_str()).copied());
            let fills = lacking
                .map(|column| (column, folded.sources(event, old_keys_row.as_ref().unwrap_or(&previous), column)))
                .collect();
            folded.changes[place].row = Prior::Version(Version { event: at, fills });
            continue;
        }
        match rules.kept_by_deletes {
            Some(kept) => {
                folded.changes[place].row = Prior::Version(Version {
                    event: at,
                    fills: kept.iter().map(|column| (*column, previous.sources(*column))).collect(),
                })
            }
            None => folded.changes[place].reborn = true,
        }
        if event.op == Op::Before {
            moved_from = Some((at, previous));
        } else if rules.notes_departures && (event.position.is_some() || is_one_partition) {
            let is_replay = rules.replayed_deletes.binary_search(&at).is_ok();
            if !is_replay || !folded.departed.contains_key(&event.position) {
                folded.departed.insert(event.position, (previous, is_replay));
            }
        }
    }
    folded
}

impl Ranks {
    /// Whether the event's version wins, which it does on a tie. A delete without a value always does.
    fn wins(&mut self, key: Key, event: usize, leaves_row: bool) -> bool {
        let rank = self.events[event].take();
        if rank.as_ref().zip(self.stored.get(&key)).is_some_and(|(own, current)| own < current) {
            return false;
        }
        match rank {
            _ if !leaves_row => drop(self.stored.remove(&key)),
            Some(rank) => drop(self.stored.insert(key, rank)),
            None => {}
        }
        true
    }
}

/// The changes to a table without a key, which is a multiset of rows.
#[derive(Default)]
pub struct Bag {
    pub inserts: Vec<usize>,
    /// Deletes of rows that these events did not insert.
    pub deletes: Vec<usize>,
}

/// `early` are deletes from earlier cuts that found no row; those that find it here are taken out.
/// `applied` is the newest event of those cuts, where partitions can overtake each other.
pub fn fold_bag(
    events: &[Event],
    rows: &[Key],
    order: &[usize],
    early: &mut Vec<(Key, SourceOrder)>,
    applied: Option<SourceOrder>,
) -> Bag {
    let (inserts, deletes): (Vec<usize>, Vec<usize>) =
        (0..order.len()).partition(|turn| events[order[*turn]].op.writes_row());
    // Each row's inserts, as indexes into `order`.
    let mut copies: HashMap<Key, VecDeque<usize>> = HashMap::new();
    for turn in &inserts {
        copies.entry(rows[order[*turn]]).or_default().push_back(*turn);
    }
    let mut cancelled = vec![false; order.len()];
    // An insert that is newer than a delete is not its row, unless a still newer delete may have taken that one.
    let mut cancel = |row: &Key, deleted: SourceOrder, turn: Option<usize>| {
        let is_its_row = |insert: usize| {
            let event = &events[order[insert]];
            let precedes = |delete: &Event| event.at == delete.at && event.offset < delete.offset;
            turn.is_some_and(|turn| precedes(&events[order[turn]]))
                || Some(event.source_order()) < applied.max(Some(deleted))
        };
        // The search ends at the first newer insert, so many equal rows take linear time.
        let copies = copies.get_mut(row)?;
        let mut candidates = copies.iter().take_while(|insert| Some(**insert) < turn || is_its_row(**insert));
        let found = candidates.position(|insert| is_its_row(*insert))?;
        cancelled[copies.remove(found)?] = true;
        Some(())
    };
    early.retain(|(row, deleted)| cancel(row, *deleted, None).is_none());
    let finds_no_row =
        |turn: &usize| cancel(&rows[order[*turn]], events[order[*turn]].source_order(), Some(*turn)).is_none();
    let deletes = deletes.into_iter().filter(finds_no_row).map(|turn| order[turn]).collect();
    Bag { inserts: inserts.into_iter().filter(|turn| !cancelled[*turn]).map(|turn| order[turn]).collect(), deletes }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::materialize::examples::{events, key};

    const BODY: usize = 1;

    /// The row that each key ends with, where the lines apply in their order.
    fn rows(lines: &[&str]) -> Vec<Prior> {
        let ((events, keys), columns) = (events(lines), HashMap::from([("body", BODY)]));
        let rules = Rules {
            columns: &columns,
            cleared: false,
            kept_by_deletes: None,
            ranks: None,
            replayed_deletes: &[],
            notes_departures: true,
        };
        fold(&events, &keys, &Vec::from_iter(0..lines.len()), rules).changes.into_iter().map(|own| own.row).collect()
    }

    fn whole(event: usize) -> Prior {
        Prior::Version(Version { event, fills: Vec::new() })
    }

    fn with_body(event: usize, sources: &[Source]) -> Prior {
        Prior::Version(Version { event, fills: vec![(BODY, sources.to_vec())] })
    }

    #[test]
    fn the_last_event_of_each_key_decides() {
        assert_eq!(rows(&["0 c a 1", "0 c b 2", "0 u a 3", "0 d b 4"]), [whole(2), Prior::Absent]);
    }

    #[test]
    fn an_older_event_loses_only_to_another_partition() {
        assert_eq!(rows(&["0 u a 5", "1 u a 4"]), [whole(0)]);
        assert_eq!(rows(&["0 u a 5", "0 u a 4"]), [whole(1)]);
    }

    #[test]
    fn an_unavailable_value_comes_from_the_last_event_that_had_it_or_from_the_table() {
        assert_eq!(rows(&["0 u a 1", "0 u a 2 ?", "0 u a 3 ?"]), [with_body(2, &[Source::Event(0)])]);
        assert_eq!(rows(&["0 u a 1 ?"]), [with_body(0, &[Source::Stored(key("a"))])]);
    }

    #[test]
    fn a_key_change_takes_unavailable_values_from_the_old_key() {
        let moved = with_body(1, &[Source::Stored(key("a")), Source::Stored(key("b"))]);
        assert_eq!(rows(&["0 d a 5", "0 c b 5 ?"]), [Prior::Absent, moved]);
    }

    /// For a table without a key, where a line's key stands for its whole row: the inserts, and the deletes that are
    /// left.
    fn bag(lines: &[&str], early: &mut Vec<(Key, SourceOrder)>) -> (Vec<usize>, Vec<usize>) {
        let (events, rows) = events(lines);
        let bag = fold_bag(&events, &rows, &Vec::from_iter(0..lines.len()), early, None);
        (bag.inserts, bag.deletes)
    }

    #[test]
    fn without_a_key_a_delete_takes_one_of_equal_rows_that_are_older() {
        assert_eq!(bag(&["0 c a 1", "0 c a 2", "0 d a 3"], &mut Vec::new()), (vec![1], vec![]));
        assert_eq!(bag(&["0 d a 1", "0 c a 2"], &mut Vec::new()), (vec![1], vec![0]));
    }

    #[test]
    fn without_a_key_an_early_delete_waits_for_its_row() {
        let mut early = vec![(key("a"), events(&["1 d a 5"]).0[0].source_order())];
        assert_eq!(bag(&["0 c b 3", "0 c a 4"], &mut early), (vec![0], vec![]));
        assert!(early.is_empty());
    }
}
