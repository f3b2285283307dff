//! The newest changes that a table has applied to some keys, as its changelog and its keys table show them.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::admin::completeness::began_empty;
use crate::change::{Event, Key, Offsets, Op};
use crate::changelog::{self, Batch, Projection, Reader};
use crate::dead_letters::Place;
use crate::error::Result;
use crate::materialize::Identity;
use crate::stored_state::positions::{self, LastEvent};
use crate::table::{Entry, Table, profile};

pub fn place_of(event: &Event) -> Place {
    (event.at.clone(), event.offset)
}

/// Whether `event` is known to have happened after `other`, an event of the same key.
pub fn is_newer(event: &Event, other: &Event) -> bool {
    if event.at != other.at {
        other.source_order().is_older_than(&event.source_order())
    } else if other.precedes(event) {
        !event.loses_to(other)
    } else {
        other.loses_to(event)
    }
}

/// Whether the key's row depends on no earlier event.
pub fn is_whole(event: &Event) -> bool {
    !event.op.writes_row() || event.unavailable().is_empty()
}

/// One key's newest changes. Tombstones and dead letters are none.
#[derive(Default)]
pub struct Newest {
    pub change: Option<Event>,
    pub whole_change: Option<Event>,
    /// Whether a change may have been the first half of a key change.
    pub may_have_moved: bool,
    /// Its dead letters, where their key could be read.
    letters: BTreeSet<Place>,
}

impl Newest {
    fn note(&mut self, event: &Event) {
        if event.op == Op::Skipped {
            self.letters.insert(place_of(event));
        }
        if matches!(event.op, Op::Tombstone | Op::Skipped | Op::Truncate) || event.is_erased() {
            return;
        }
        self.may_have_moved |= matches!(event.op, Op::Delete | Op::Before);
        let wins = |last: &Option<Event>| !last.as_ref().is_some_and(|last| event.loses_to(last));
        if wins(&self.change) {
            self.change = Some(event.clone());
        }
        if is_whole(event) && wins(&self.whole_change) {
            self.whole_change = Some(event.clone());
        }
    }

    /// Whether nothing of `event` would be left in the row.
    pub fn replaces(&self, event: &Event) -> bool {
        self.whole_change.as_ref().is_some_and(|whole| is_newer(whole, event))
    }
}

/// Has an entry for each of `keys` with any event in `files` between the two offsets.
pub async fn newest_in(
    log: &Table,
    files: Vec<Arc<Entry>>,
    identity: &Identity,
    keys: &HashSet<Key>,
    from: &Offsets,
    until: &Offsets,
) -> Result<HashMap<Key, Newest>> {
    let mut found = HashMap::<Key, Newest>::new();
    let mut reader = Reader::new(log, Projection::new(log, &identity.columns)?, files).await?;
    while let Some(Batch { events, arrays, .. }) = reader.next().await? {
        for (event, key) in events.iter().zip(identity.hash(&arrays)) {
            if keys.contains(&key) && until.passed(&event.at, event.offset) && !from.passed(&event.at, event.offset) {
                found.entry(key).or_default().note(event);
            }
        }
    }
    Ok(found)
}

/// Like `newest_in`, for all that the table's changelog has up to its cut.
pub async fn newest_logged(table: &Table, identity: &Identity, keys: &HashSet<Key>) -> Result<HashMap<Key, Newest>> {
    let state = table.state()?;
    let Some(log) = changelog::load(table).await? else { return Ok(HashMap::new()) };
    if log.state()?.epoch != state.epoch {
        return Ok(HashMap::new());
    }
    let files = changelog::files_in_order(&log).await?;
    newest_in(&log, files, identity, keys, &Offsets::default(), &state.offsets).await
}

pub struct Applied {
    logged: HashMap<Key, Newest>,
    trimmed: HashMap<Key, LastEvent>,
}

impl Applied {
    pub async fn load(main: &Table, identity: &Identity, keys: &HashSet<Key>) -> Result<Self> {
        // A trim stores positions before it removes events, so this order misses none.
        let logged = newest_logged(main, identity, keys).await?;
        let cut = main.state()?.offsets;
        Ok(Self { logged, trimmed: positions::last_events(main, keys, i64::MIN, &cut).await? })
    }

    /// The key's last changes, ready to be compared with `event`. The keys table names no source.
    pub fn last_changes(&self, key: Key, event: &Event) -> Vec<Event> {
        let logged = self.logged.get(&key).and_then(|newest| newest.change.clone());
        let trimmed = self.trimmed.get(&key).map(|last| Event {
            source: event.source.clone(),
            log: event.log,
            ..last.to_event()
        });
        logged.into_iter().chain(trimmed).collect()
    }

    /// Whether nothing of `event` would be left in the key's row. The keys table does not say whether an update was whole.
    pub fn replaces(&self, key: Key, event: &Event) -> bool {
        self.logged.get(&key).is_some_and(|newest| newest.replaces(event))
            || self.last_changes(key, event).iter().any(|last| last.op == Op::Delete && is_newer(last, event))
    }

    /// Whether a key change may have taken a TOAST value from before one of the key's letters to another row. It cannot
    /// if the table knew that it lacked the update.
    pub fn may_have_spread(&self, key: Key, letters: &[Event]) -> bool {
        let was_noted =
            |letter: &Event| self.logged.get(&key).is_some_and(|own| own.letters.contains(&place_of(letter)));
        // A replay that was killed may have stored a letter's own position.
        let is_letter = |last: &Event| letters.iter().any(|letter| place_of(letter) == place_of(last));
        let mut updates = letters.iter().filter(|letter| letter.op == Op::Update && !was_noted(letter));
        updates
            .any(|letter| self.last_changes(key, letter).iter().any(|last| !is_newer(letter, last) && !is_letter(last)))
    }
}

/// Whether each change that the table ever applied is in its changelog, or has passed through its keys table.
pub async fn has_all_positions(main: &Table) -> Result<bool> {
    let state = main.state()?;
    let Some(log) = changelog::load(main).await? else { return Ok(false) };
    let is_unbroken = began_empty(main)? || state.positions_epoch == Some(state.epoch);
    // A changelog that was dropped and made again has a later origin.
    if !is_unbroken || !profile::origin(log.metadata())?.offsets.is_empty() {
        return Ok(false);
    }
    let (name, settings) = (positions::name_of(main), main.settings().for_internal_table());
    let is_trimmed = !log.state()?.start.is_empty();
    Ok(!is_trimmed || Table::load(main.catalog(), &name, &settings).await?.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Position, TopicPartition};

    fn update((partition, offset, position): (i32, i64, u32)) -> Event {
        Event {
            source_ts_ms: Some(position.into()),
            position: Some(Position([position.into(), 0, 1])),
            ..Event::new(Op::Update, TopicPartition::new("t", partition), offset)
        }
    }

    #[test]
    fn the_source_order_decides_which_change_is_newer() {
        for (about, one, other, expected) in [
            ("later in its partition", (0, 2, 20), (0, 1, 10), (true, false)),
            ("sent again by the connector", (0, 2, 10), (0, 1, 20), (false, true)),
            ("in another partition", (1, 0, 20), (0, 5, 10), (true, false)),
            ("at one position in two partitions", (1, 0, 10), (0, 5, 10), (false, false)),
            ("the same record", (0, 1, 10), (0, 1, 10), (false, false)),
        ] {
            let (one, other) = (update(one), update(other));
            assert_eq!((is_newer(&one, &other), is_newer(&other, &one)), expected, "{about}");
        }
    }
}
