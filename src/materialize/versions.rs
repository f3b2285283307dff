//! Folds events into the versions of their rows. Pure.

use arrow::array::ArrayRef;
use hashbrown::{HashMap, HashSet};

use super::assemble::{may_be_toasted, unchanged_value};
use super::location::Location;
use crate::change::{Column, Key, Op, Position, UnchangedValue, hash_rows};
use crate::changelog::{Place, Window};

/// A row's values: those at one place, with some columns from elsewhere. None stands for null.
#[derive(Clone)]
pub struct Values {
    pub row: Place,
    pub fills: Vec<(usize, Option<Place>)>,
}

impl Values {
    pub fn place_of(&self, column: usize) -> Option<Place> {
        self.fills.iter().find(|(filled, _)| *filled == column).map_or(Some(self.row), |(_, place)| *place)
    }
}

pub struct Version {
    pub values: Values,
    pub from_ms: i64,
    pub to_ms: Option<i64>,
    /// The table's row that it stands for.
    pub stored: Option<Location>,
    /// Whether it must be written.
    pub has_changed: bool,
    /// The last event that gave it values, if this fold has that.
    pub event: Option<usize>,
}

/// One key's versions, from the first that the fold may change.
#[derive(Default)]
pub struct Chain {
    pub versions: Vec<Version>,
    /// The table's row that it began with, and its place in the window.
    pub stored_row: Option<(Location, Place)>,
    /// Its first new event.
    pub first: Option<usize>,
    /// Where its applied events are folded again: the time from which they are.
    pub refolded_ms: Option<i64>,
    /// The times at which something other than an event closed a version, such as a snapshot that lacked the row.
    pub ends_ms: Vec<i64>,
    /// Of its events, for a topic with several source tables.
    pub source: Option<std::sync::Arc<str>>,
}

impl Chain {
    fn current(&mut self) -> Option<&mut Version> {
        self.versions.last_mut().filter(|version| version.to_ms.is_none())
    }

    /// Returns the values that the row had.
    fn close(&mut self, time_ms: i64) -> Option<Values> {
        let current = self.current()?;
        (current.to_ms, current.has_changed) = (Some(time_ms.max(current.from_ms)), true);
        Some(current.values.clone())
    }

    fn close_before(&mut self, time_ms: i64) {
        for end_ms in self.ends_ms.extract_if(.., |end_ms| *end_ms < time_ms).collect::<Vec<_>>() {
            self.close(end_ms);
        }
    }
}

/// Tells whether two rows agree in some columns.
pub struct Comparer {
    columns: Vec<usize>,
    /// For each batch and row.
    hashes: Vec<Vec<Key>>,
}

impl Comparer {
    pub fn new(columns: Vec<usize>, batches: &[Vec<ArrayRef>]) -> Self {
        let hash = |arrays: &Vec<ArrayRef>| {
            hash_rows(&Vec::from_iter(columns.iter().map(|at| arrays[*at].clone())), arrays[0].len())
        };
        Self { hashes: batches.iter().map(hash).collect(), columns }
    }

    fn hash(&self, values: &Values, batches: &[Vec<ArrayRef>]) -> Key {
        if values.fills.is_empty() {
            return self.hashes[values.row.0][values.row.1];
        }
        let cell = |column: &usize| match values.place_of(*column) {
            Some((batch, row)) => batches[batch][*column].slice(row, 1),
            None => arrow::array::new_null_array(batches[0][*column].data_type(), 1),
        };
        hash_rows(&self.columns.iter().map(cell).collect::<Vec<_>>(), 1)[0]
    }

    fn agree(&self, a: &Values, b: &Values, batches: &[Vec<ArrayRef>]) -> bool {
        self.hash(a, batches) == self.hash(b, batches)
    }
}

pub struct Rules<'a> {
    pub columns: &'a [Column],
    pub by_name: &'a HashMap<&'a str, usize>,
    /// Of all the source's columns, and of those in `track` where that is set.
    pub all: &'a Comparer,
    pub tracked: Option<&'a Comparer>,
    /// The events from this index on are in the table already.
    pub first_applied: usize,
    /// Whether a truncate is of only one of the topic's source tables.
    pub has_several_sources: bool,
    /// The keys whose last change went to the dead letters. The fold keeps this up to date.
    pub skipped: &'a mut HashSet<Key>,
}

#[derive(Default)]
pub struct Findings {
    /// Each event and column for which the stream does not give the value.
    pub unfilled: Vec<(usize, usize)>,
    /// Each new insert or snapshot row whose key had a row from an event of this fold, after that event.
    pub overwrites: Vec<(usize, usize)>,
}

/// The event's values, with those that it lacks from `previous`.
fn values_of(window: &Window, at: usize, previous: Option<&Values>, rules: &Rules<'_>, found: &mut Findings) -> Values {
    let (event, mut fills) = (&window.events[at], Vec::new());
    for column in event.unavailable().iter().filter_map(|name| rules.by_name.get(name.as_str()).copied()) {
        let cell = |(batch, row): Place| (&window.batches[batch][column], row);
        let earlier = previous.and_then(|own| own.place_of(column)).filter(|place| cell(*place).0.is_valid(place.1));
        let (place, is_known) = match unchanged_value(event, &rules.columns[column].name) {
            Some(UnchangedValue::Null) => {
                (None, !earlier.map(cell).is_some_and(|(array, row)| may_be_toasted(array, row)))
            }
            Some(UnchangedValue::UnsetCell) => (earlier, true),
            _ => (earlier, earlier.is_some() && !event.schema.as_ref().is_some_and(|own| own.is_mongodb())),
        };
        found.unfilled.extend((!is_known).then_some((at, column)));
        fills.push((column, place));
    }
    Values { row: window.places[at], fills }
}

fn write(chain: &mut Chain, values: Values, (at, time_ms): (usize, i64), rules: &Rules<'_>, batches: &[Vec<ArrayRef>]) {
    match chain.current() {
        Some(current) if rules.all.agree(&current.values, &values, batches) => current.event = Some(at),
        Some(current) if rules.tracked.is_some_and(|tracked| tracked.agree(&current.values, &values, batches)) => {
            (current.values, current.has_changed, current.event) = (values, true, Some(at));
        }
        _ => {
            chain.close(time_ms);
            let from_ms =
                chain.versions.last().and_then(|last| last.to_ms).map_or(time_ms, |end_ms| end_ms.max(time_ms));
            chain.versions.push(Version {
                values,
                from_ms,
                to_ms: None,
                stored: None,
                has_changed: true,
                event: Some(at),
            });
        }
    }
}

/// `chains` has one for each key of `order`, with its stored version. The window's batches have those rows too.
pub fn fold(
    window: &Window,
    keys: &[Key],
    order: &[usize],
    chains: &mut HashMap<Key, Chain>,
    rules: &mut Rules<'_>,
) -> Findings {
    let (mut found, mut departed) = (Findings::default(), HashMap::<Option<Position>, (Option<Values>, bool)>::new());
    let mut moved_from: Option<(usize, Option<Values>)> = None;
    for &at in order {
        let (event, time_ms, is_new) =
            (&window.events[at], window.events[at].source_order().ts_ms, at < rules.first_applied);
        if event.op == Op::Truncate {
            let is_due = |chain: &&mut Chain| {
                (is_new || chain.refolded_ms.is_some_and(|since_ms| since_ms <= time_ms))
                    && (!rules.has_several_sources || chain.source == event.source)
            };
            for chain in chains.values_mut().filter(is_due) {
                chain.close_before(time_ms);
                chain.close(time_ms);
            }
            continue;
        }
        let Some(chain) = chains.get_mut(&keys[at]) else { continue };
        let is_one_record =
            |other: usize| window.events[other].offset == event.offset && window.events[other].at == event.at;
        let old_keys_row = moved_from.take().filter(|(before, _)| is_one_record(*before)).map(|(_, values)| values);
        chain.close_before(time_ms);
        chain.first = chain.first.or(is_new.then_some(at));
        // A deleted key keeps its mark, since the other half of a key change may come in a later cut.
        let is_marked = if is_new && event.leaves_row() {
            rules.skipped.remove(&keys[at])
        } else {
            rules.skipped.contains(&keys[at])
        };
        let follows_gap = is_new && is_marked;
        match event.op {
            Op::Skipped => _ = rules.skipped.insert(keys[at]),
            Op::Before if keys.get(at + 1) == Some(&keys[at]) && is_one_record(at + 1) => {}
            Op::Before => moved_from = Some((at, chain.close(time_ms).filter(|_| !follows_gap))),
            _ if !event.leaves_row() => {
                departed.insert(event.position, (chain.close(time_ms).filter(|_| !follows_gap), is_marked));
            }
            op => {
                let current = chain.current();
                let last = current.as_ref().and_then(|own| own.event).filter(|_| is_new && op != Op::Update);
                found.overwrites.extend(last.map(|last| (last, at)));
                // An insert lacks a value only when it is half of a key change.
                let deleted = departed.get(&event.position).filter(|_| op == Op::Create);
                let deleted = deleted.map(|(values, is_marked)| values.clone().filter(|_| !(is_new && *is_marked)));
                let moved = old_keys_row.or(deleted);
                let previous = moved.unwrap_or_else(|| current.filter(|_| !follows_gap).map(|own| own.values.clone()));
                let values = values_of(window, at, previous.as_ref(), rules, &mut found);
                write(chain, values, (at, time_ms), rules, &window.batches);
            }
        }
    }
    for chain in chains.values_mut() {
        chain.close_before(i64::MAX);
    }
    found
}
