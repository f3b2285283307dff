//! Folds events into one change for each key. Pure: it says where each value is, and reads none.

use std::collections::VecDeque;

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

use crate::change::{EarlyDelete, Event, Key, Op, Position, SourceOrder};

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
    /// The first event that counted, and the last.
    pub first: usize,
    pub event: usize,
    pub row: Prior,
    /// The key was deleted on the way, so a row that it has now is a new one.
    pub reborn: bool,
    /// Its row is the stored one marked as deleted, and has no values of its own.
    pub marks_stored_row: bool,
}

impl Change {
    pub fn of_event(key: Key, event: usize, row: Prior) -> Self {
        Self { key, first: event, event, reborn: row == Prior::Absent, row, marks_stored_row: false }
    }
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
    /// The table has only some of the source's rows, so a soft delete must not bring one that it lacks.
    pub picks_rows: bool,
    pub ranks: Option<&'a mut Ranks>,
    /// Deletes that the connector has sent before, in ascending order.
    pub replayed_deletes: &'a [usize],
    /// Whether to note each deleted row, which only a key change needs.
    pub notes_departures: bool,
    /// The events from this index on are in the table already, and are folded again because of a late one.
    pub first_applied: usize,
    /// The keys whose last change went to the dead letters. The fold keeps this up to date.
    pub skipped: &'a mut HashSet<Key>,
}

/// A row as it was when it was deleted.
pub struct Departure {
    pub row: Prior,
    is_replay: bool,
    /// The row's key, if the table has moved past the delete. What it stores under that key is then another row.
    passed: Option<Key>,
}

impl Departure {
    fn sources(&self, column: usize) -> impl Iterator<Item = Source> {
        self.row.sources(column).into_iter().filter(|source| Some(*source) != self.passed.map(Source::Stored))
    }
}

#[derive(Default)]
pub struct Folded {
    pub changes: Vec<Change>,
    /// By the delete's source position. Of the deletes without a position only the last is kept.
    pub departed: HashMap<Option<Position>, Departure>,
    /// Each new insert or snapshot row whose key had a row from an event of this fold, after that event.
    pub overwrites: Vec<(usize, usize)>,
}

impl Folded {
    /// The places to look for a column that an event lacks, best first. `applied` is its key, if the table has the event.
    fn sources(&self, event: &Event, applied: Option<Key>, previous: &Prior, column: usize) -> Vec<Source> {
        let own = previous.sources(column);
        if event.op != Op::Create {
            return own;
        }
        // An insert lacks a value only when it is half of a key change.
        let earlier = applied.map(Source::Stored).into_iter().chain(event.position.map(Source::Departed));
        let Some(departure) = self.departed.get(&event.position) else { return earlier.chain(own).collect() };
        let old = departure.sources(column);
        match departure {
            // By now the old key may belong to another row.
            Departure { is_replay: true, .. } => earlier.chain(own).chain(old).collect(),
            Departure { passed: Some(_), .. } => old.chain(earlier).chain(own).collect(),
            Departure { passed: None, .. } => old.chain(own).collect(),
        }
    }
}

pub fn fold(events: &[Event], keys: &[Key], order: &[usize], mut rules: Rules<'_>) -> Folded {
    let mut folded = Folded { changes: Vec::with_capacity(order.len()), ..Folded::default() };
    let mut places: HashMap<Key, usize> = HashMap::with_capacity(order.len());
    let is_one_partition = order.iter().all(|at| events[*at].at.partition == events[order[0]].at.partition);
    let mut moved_from: Option<(usize, Departure)> = None;
    // A look at past events may have kept only one of an update's two rows.
    let is_one_record = |a: usize, b: usize| events[a].offset == events[b].offset && events[a].at == events[b].at;
    let (first_applied, cleared) = (rules.first_applied, rules.cleared);
    let is_applied = |at: usize| at >= first_applied && !cleared;
    let applied_turns = order.iter().enumerate().filter(|(_, at)| is_applied(**at));
    let last_applied: HashMap<Key, usize> = applied_turns.map(|(turn, at)| (keys[*at], turn)).collect();
    for (turn, &at) in order.iter().enumerate() {
        let (event, key) = (&events[at], keys[at]);
        let old_keys_row = moved_from.take().filter(|(before, _)| is_one_record(*before, at)).map(|(_, row)| row);
        if event.is_erased() {
            continue;
        }
        if event.op == Op::Skipped {
            rules.skipped.insert(key);
            continue;
        }
        // A replay can hold a partition back in the merge, so the order alone does not make the older event lose.
        let known = places.entry(key);
        let last = match &known {
            Entry::Occupied(place) if rules.ranks.is_none() => Some(&events[folded.changes[*place.get()].event]),
            _ => None,
        };
        if last.is_some_and(|last| event.loses_to(last)) {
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
            folded.changes.push(Change::of_event(
                key,
                at,
                if rules.cleared { Prior::Absent } else { Prior::Stored(key) },
            ));
            folded.changes.len() - 1
        });
        let last = std::mem::replace(&mut folded.changes[place].event, at);
        let mut previous = std::mem::replace(&mut folded.changes[place].row, Prior::Absent);
        let follows_gap = !rules.skipped.is_empty() && at < first_applied && rules.skipped.remove(&key);
        if follows_gap && event.op.writes_row() {
            previous = Prior::Absent;
        }
        if matches!((event.op, &previous), (Op::Create | Op::Read, Prior::Version(_))) && at < first_applied {
            folded.overwrites.push((last, at));
        }
        let was_stored =
            std::mem::take(&mut folded.changes[place].marks_stored_row) || matches!(previous, Prior::Stored(_));
        if event.leaves_row() {
            let lacking = event.unavailable().iter().filter_map(|name| rules.columns.get(name.as_str()).copied());
            let applied = is_applied(at).then_some(key);
            let sources = |column: usize| match &old_keys_row {
                Some(departure) => departure.sources(column).chain(applied.map(Source::Stored)).collect(),
                None => folded.sources(event, applied, &previous, column),
            };
            let fills = lacking.map(|column| (column, sources(column))).collect();
            folded.changes[place].row = Prior::Version(Version { event: at, fills });
            continue;
        }
        let has_no_row = event.op.writes_row() || (rules.picks_rows && previous == Prior::Absent);
        match rules.kept_by_deletes.filter(|_| !has_no_row) {
            Some(kept) => {
                folded.changes[place].marks_stored_row = was_stored && rules.picks_rows;
                folded.changes[place].row = Prior::Version(Version {
                    event: at,
                    fills: kept.iter().map(|column| (*column, previous.sources(*column))).collect(),
                })
            }
            None => folded.changes[place].reborn = true,
        }
        // A key change must not take a value from before the dead letter either.
        let row = if follows_gap { Prior::Absent } else { previous };
        let passed = last_applied.get(&key).is_some_and(|last| *last >= turn).then_some(key);
        if event.op == Op::Before {
            moved_from = Some((at, Departure { row, is_replay: false, passed }));
        } else if rules.notes_departures && !event.op.writes_row() && (event.position.is_some() || is_one_partition) {
            let is_replay = rules.replayed_deletes.binary_search(&at).is_ok();
            // An applied delete may be a replay too, and the first at its position removed the row.
            let may_repeat = is_replay || (at >= first_applied && event.position.is_some());
            if !may_repeat || !folded.departed.contains_key(&event.position) {
                folded.departed.insert(event.position, Departure { row, is_replay, passed });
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
    early: &mut Vec<EarlyDelete>,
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
            let shares_group = event.position.zip(deleted.position).is_some_and(|(own, other)| own.shares_group(other));
            turn.is_some_and(|turn| event.precedes(&events[order[turn]]))
                || (shares_group && turn.is_none_or(|turn| event.at != events[order[turn]].at))
                || Some(event.source_order()) < applied.max(Some(deleted))
        };
        // The search ends at the first newer insert, so many equal rows take linear time.
        let copies = copies.get_mut(row)?;
        let mut candidates = copies.iter().take_while(|insert| Some(**insert) < turn || is_its_row(**insert));
        let found = candidates.position(|insert| is_its_row(*insert))?;
        cancelled[copies.remove(found)?] = true;
        Some(())
    };
    early.retain(|EarlyDelete(row, deleted, _)| cancel(row, *deleted, None).is_none());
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
        rows_after(lines, lines.len())
    }

    /// The same, where the table has the lines from `first_applied` on already.
    fn rows_after(lines: &[&str], first_applied: usize) -> Vec<Prior> {
        let ((events, keys), columns) = (events(lines), HashMap::from([("body", BODY)]));
        let rules = Rules {
            columns: &columns,
            cleared: false,
            picks_rows: false,
            kept_by_deletes: None,
            ranks: None,
            replayed_deletes: &[],
            notes_departures: true,
            first_applied,
            skipped: &mut HashSet::new(),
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
    fn an_older_event_loses_to_another_partition_and_as_a_replay() {
        assert_eq!(rows(&["0 u a 5", "1 u a 4"]), [whole(0)]);
        assert_eq!(rows(&["0 u a 5", "0 u a 4"]), [whole(0)]);
        assert_eq!(rows(&["0 r a 5", "0 u a 4"]), [whole(1)]);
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

    #[test]
    fn a_key_change_that_is_folded_again_takes_nothing_from_the_row_that_has_its_old_key_now() {
        let (own, deleted) = (Source::Stored(key("b")), Source::Departed(Position([5, 5, 1])));
        assert_eq!(rows_after(&["0 d a 5", "0 c b 5 ?", "0 c a 6"], 0), [whole(2), with_body(1, &[own, deleted, own])]);
    }

    #[test]
    fn applied_key_changes_without_positions_each_take_from_the_delete_before_them() {
        let rows = rows_after(&["0 c a -", "0 c c -", "0 d a -", "0 c b - ?", "0 d c -", "0 c d - ?"], 0);
        let first_source = |row: &Prior| row.sources(BODY)[0];
        assert_eq!(rows[2..].iter().map(first_source).collect::<Vec<_>>(), [Source::Event(0), Source::Event(1)]);
    }

    /// For a table without a key, where a line's key stands for its whole row: the inserts, and the deletes that are
    /// left.
    fn bag(lines: &[&str], early: &mut Vec<EarlyDelete>) -> (Vec<usize>, Vec<usize>) {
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
        let mut early = vec![EarlyDelete(key("a"), events(&["1 d a 5"]).0[0].source_order(), Vec::new())];
        assert_eq!(bag(&["0 c b 3", "0 c a 4"], &mut early), (vec![0], vec![]));
        assert!(early.is_empty());
    }
}
