//! Checks each key's events against those before them, for signs that the stream is not what it seems.

use std::collections::BTreeSet;

use hashbrown::{HashMap, HashSet};

use super::fold::Change;
use super::index::identity;
use super::location::Location;
use super::round::Round;
use super::{doubts, sources};
use crate::change::{Cause, Event, Flag, Key, Op, Overwrite, RecordFormat, SnapshotMark, SourceOrder};
use crate::changelog::Window;
use crate::config::SOURCE_TABLE_COLUMN;
use crate::error::Result;
use crate::stored_state::positions;
use crate::table::profile;

/// A row's own insert was committed before a snapshot sent the row. This allows for the two clocks to differ.
const SNAPSHOT_OVERLAP_MS: i64 = 60_000;

const MAX_OVERWRITES: usize = 16;

/// Whether a row that `last` wrote must have been removed, unseen, before `insert`.
fn proves_loss(last: &Event, insert: &Event) -> bool {
    let (then, now) = (last.source_order(), insert.source_order());
    let is_later = match last.is_streamed() {
        // Within one statement a row may move to a key that another has yet to leave.
        true if then.ts_ms == now.ts_ms => {
            then.is_older_than(&now) && !insert.has(Flag::KeyChange) && last.at == insert.at
        }
        true => then.ts_ms < now.ts_ms && (then.is_older_than(&now) || last.source != insert.source),
        false => last.timestamp_ms.unwrap_or(i64::MIN).max(then.ts_ms).saturating_add(SNAPSHOT_OVERLAP_MS) < now.ts_ms,
    };
    insert.op == Op::Create && insert.is_streamed() && last.op.writes_row() && is_later
}

fn is_between(delete: SourceOrder, row: SourceOrder, insert: SourceOrder) -> bool {
    !delete.is_older_than(&row) && !insert.is_older_than(&delete)
}

/// Whether two rows with one key were read by one snapshot.
fn is_same_snapshot(first: &Event, second: &Event) -> bool {
    [first, second].iter().all(|event| event.is_in_full_snapshot() && event.position.is_some())
        && first.source_order() == second.source_order()
        && (first.source != second.source
            || (first.snapshot != SnapshotMark::Last && second.snapshot != SnapshotMark::First))
        && first.schema.as_ref().is_some_and(|schema| !schema.is_mongodb())
}

/// A tombstone without its delete before it deletes the key, since compaction leaves just that. PartitionRouting,
/// though, sends it to another partition than its delete, where it says nothing of which row it means.
fn is_routed_apart(tombstone: &Event, other: &Event, follows_gap: bool) -> bool {
    other.at != tombstone.at && (!follows_gap || other.op == Op::Delete || other.timestamp_ms >= tombstone.timestamp_ms)
}

impl Round<'_> {
    /// The last applied event of each key.
    pub async fn last_events(&self, topic: &str, keys: &HashSet<Key>) -> Result<HashMap<Key, Event>> {
        let mut found = self.history(topic).last_of(keys).await?;
        let trimmed: HashSet<Key> = keys.iter().filter(|key| !found.contains_key(*key)).copied().collect();
        if !trimmed.is_empty() && self.original.is_none() && self.table.state()?.is_unbroken() {
            let stored = positions::last_events(self.table, &trimmed, i64::MIN, self.cut).await?;
            found.extend(stored.into_iter().map(|(key, last)| (key, last.to_event())));
        }
        Ok(found)
    }

    /// Takes the tombstones out of `chosen` that are in another partition than their key's events.
    pub async fn drop_routed_tombstones(
        &mut self,
        window: &Window,
        keys: &[Key],
        topic: &str,
        chosen: &mut Vec<usize>,
    ) -> Result<()> {
        let events = &window.events;
        let is_lone = |at: usize| {
            events[at].op == Op::Tombstone && (at == 0 || events[at - 1].op != Op::Delete || keys[at - 1] != keys[at])
        };
        let mut lone: HashSet<Key> = chosen.iter().filter(|at| is_lone(**at)).map(|at| keys[*at]).collect();
        let partitions = self.cut.iter().filter(|(at, _)| *at.topic == *topic).map(|(at, _)| at.partition);
        let is_spread =
            || partitions.chain(chosen.iter().map(|at| events[*at].at.partition)).any(|partition| partition != 0);
        if lone.is_empty() || self.profile.records != RecordFormat::Envelope || !is_spread() {
            return Ok(());
        }
        let mut others: HashMap<Key, Event> = HashMap::new();
        for at in chosen.iter().filter(|at| events[**at].op != Op::Tombstone && lone.contains(&keys[**at])) {
            if !others.get(&keys[*at]).is_some_and(|last| events[*at].loses_to(last)) {
                others.insert(keys[*at], events[*at].clone());
            }
        }
        lone.retain(|key| !others.contains_key(key));
        let unseen: Vec<Key> = lone.into_iter().collect();
        let live: HashSet<Key> =
            self.index_for(window).await?.find(&unseen)?.into_iter().map(|(asked, _)| unseen[asked]).collect();
        if !live.is_empty() {
            others.extend(self.last_events(topic, &live).await?);
        }
        let follows_gap = |at: usize| {
            let before = at.checked_sub(1).map(|before| &events[before]).filter(|before| before.at == events[at].at);
            before.map_or(self.cut.get(&events[at].at).unwrap_or(0), |before| before.offset + 1) < events[at].offset
        };
        // A key without a row has nothing to delete, and its tombstone must not outrank an insert that is still to come.
        let counts = |at: usize| {
            others.get(&keys[at]).map_or(live.contains(&keys[at]) || follows_gap(at), |other| {
                !is_routed_apart(&events[at], other, follows_gap(at))
            })
        };
        chosen.retain(|at| !is_lone(*at) || counts(*at));
        Ok(())
    }

    /// A late insert is folded only with those applied events that the row depends on. The delete before it may not be
    /// among them. Each of `pairs` is a row's event, the insert over that row, and their key.
    async fn drop_explained_by_applied_deletes(&self, pairs: &mut Vec<(&Event, &Event, Key)>) -> Result<()> {
        let Some(since_ms) = pairs.iter().map(|(last, ..)| last.source_order().ts_ms).min() else { return Ok(()) };
        let mut deletes: HashMap<Key, Vec<SourceOrder>> = pairs.iter().map(|(.., key)| (*key, Vec::new())).collect();
        for topic in pairs.iter().map(|(_, insert, _)| &*insert.at.topic).collect::<BTreeSet<_>>() {
            let note = |event: &Event, key: Option<Key>, _| {
                if let Some(own) = key.filter(|_| event.op == Op::Delete).and_then(|key| deletes.get_mut(&key)) {
                    own.push(event.source_order());
                }
            };
            self.history(topic).scan(since_ms, note).await?;
        }
        pairs.retain(|(last, insert, key)| {
            // A delete at the row's own position is the half of a key change that made room for it.
            let (row, insert) = (last.source_order(), insert.source_order());
            !deletes[key].iter().any(|delete| *delete != row && is_between(*delete, row, insert))
        });
        Ok(())
    }

    /// `overwrites` are the fold's, and `old_rows` say which of `changes` had a stored row.
    pub async fn check_overwrites(
        &mut self,
        window: &Window,
        keys: &[Key],
        overwrites: &[(usize, usize)],
        (changes, old_rows): (&[Change], &[(usize, Location)]),
        displacing: &HashSet<usize>,
    ) -> Result<()> {
        let events = &window.events;
        // A user who names the key, or a column to order by, expects rows to replace each other.
        if self.settings.key.is_some() || self.settings.order_by.is_some() || self.settings.layout.is_some() {
            return Ok(());
        }
        let is_suspect = |at: usize| {
            let insert = &events[at];
            insert.op == Op::Create
                && insert.is_streamed()
                && !displacing.contains(&at)
                && !self.cut.passed(&insert.at, insert.offset)
        };
        let stored: Vec<&Change> =
            old_rows.iter().map(|(change, _)| &changes[*change]).filter(|change| is_suspect(change.first)).collect();
        let mut before = match stored.first() {
            Some(first) => {
                self.last_events(&events[first.first].at.topic, &stored.iter().map(|change| change.key).collect())
                    .await?
            }
            None => HashMap::new(),
        };
        if !before.is_empty() && self.table.state()?.is_unbroken() {
            // A changelog that was dropped took events with it, so what the keys table has from before may not be the last.
            let origin = profile::origin(self.changelog.metadata())?.offsets;
            before.retain(|_, last| !origin.passed(&last.at, last.offset));
        }
        let in_cut = overwrites
            .iter()
            .filter(|(_, insert)| is_suspect(*insert))
            .map(|(last, insert)| (&events[*last], &events[*insert], keys[*insert]));
        let mut pairs: Vec<_> = stored
            .iter()
            .filter_map(|change| Some((before.get(&change.key)?, &events[change.first], change.key)))
            .chain(in_cut)
            .collect();
        pairs.retain(|(last, insert, _)| proves_loss(last, insert));
        self.drop_explained_by_applied_deletes(&mut pairs).await?;
        for (last, insert, key) in pairs {
            let memory = self.memory.entry(sources::name_of(self.memory, insert)).or_default();
            // A few are enough to tell.
            if memory.overwrites.len() < MAX_OVERWRITES || self.settings.accepts(Cause::MissingChanges) {
                memory.overwrites.push(Overwrite { key, row: last.source_order(), insert: insert.source_order() });
            }
            // The delete of the row that it displaced may be the next event.
            self.staged.is_provisional |= insert.has(Flag::KeyChange);
        }
        for memory in self.memory.values_mut().filter(|memory| !memory.overwrites.is_empty()) {
            let mut overwrites = std::mem::take(&mut memory.overwrites);
            for (event, key) in events.iter().zip(keys).filter(|(event, _)| event.op == Op::Delete) {
                overwrites.retain(|own| own.key != *key || !is_between(event.source_order(), own.row, own.insert));
            }
            let is_displacing = |own: &Overwrite| {
                displacing.iter().any(|at| keys[*at] == own.key && events[*at].source_order() == own.insert)
            };
            overwrites.retain(|own| !doubts::is_decided(own.row, memory) && !is_displacing(own));
            memory.overwrites = overwrites;
        }
        let replacing = old_rows.iter().map(|(change, _)| &changes[*change]);
        let read_before = replacing.filter(|change| events[change.first].is_in_full_snapshot());
        self.check_unique(window, overwrites, read_before.map(|change| (change.key, change.first)).collect()).await
    }

    /// Doubts the rows of a snapshot that differ from an earlier one of it with their key. `replacing` has the first
    /// event of each key that has a stored row, where that event is a snapshot's.
    async fn check_unique(
        &mut self,
        window: &Window,
        overwrites: &[(usize, usize)],
        mut replacing: HashMap<Key, usize>,
    ) -> Result<()> {
        let events = &window.events;
        // Each row of a repeated snapshot replaces one, and a search for them all would cost too much.
        replacing.retain(|_, at| {
            let snapshot = || self.memory.get(&sources::name_of(self.memory, &events[*at]))?.snapshot;
            snapshot().is_some_and(|own| !own.is_repeat)
        });
        let mut past = Window::default();
        if let Some(first) = replacing.values().map(|at| &events[*at]).min_by_key(|event| event.source_order()) {
            let is_earlier = |event: &Event, key: Option<Key>| {
                key.and_then(|key| replacing.get(&key)).is_some_and(|at| is_same_snapshot(event, &events[*at]))
            };
            let found = self.history(&first.at.topic).search(first.source_order().ts_ms, is_earlier).await?;
            self.load(&mut past, &found).await?;
        }
        let mut repeats =
            overwrites.iter().filter(|(first, second)| is_same_snapshot(&events[*first], &events[*second])).peekable();
        if repeats.peek().is_none() && past.events.is_empty() {
            return Ok(());
        }
        // A partitioned table's snapshot may read a row through the parent too.
        let mut whole_row = identity(self.columns, &[], self.settings);
        whole_row.places.retain(|at| self.columns[*at].name != SOURCE_TABLE_COLUMN);
        let rows = window.per_event(0, |arrays| Ok(whole_row.hash_row(arrays)))?;
        let past_keys = past.per_event(0, |arrays| Ok(self.identity.hash_row(arrays)))?;
        let past_rows = past.per_event(0, |arrays| Ok(whole_row.hash_row(arrays)))?;
        let earlier = past_keys.iter().zip(past_rows).filter_map(|(key, row)| Some((row, *replacing.get(key)?)));
        for (_, at) in
            repeats.map(|(first, second)| (rows[*first], *second)).chain(earlier).filter(|(row, at)| *row != rows[*at])
        {
            let what = "one snapshot has different rows with the same Kafka key, so that key is not unique";
            self.doubt_event(Cause::DuplicateKey, what, &events[at], events[at].source_order());
        }
        Ok(())
    }

    pub fn drop_unidentified_deletes(&mut self, window: &Window, events: &mut Vec<usize>) {
        for at in events.extract_if(.., |at| {
            window.events[*at].op == Op::Delete
                && window.events[*at].has(Flag::NoOldKey)
                && !window.events[*at].is_erased()
        }) {
            self.doubt_unidentified(&window.events[at]);
        }
    }

    /// For a delete, or an update of a key that has no row, whose event lacks the old value of the table's `key`.
    pub fn doubt_unidentified(&mut self, event: &Event) {
        let what = "`key` is not the source's replica identity, so a change does not say which row it replaces";
        self.doubt_event(Cause::UnidentifiedRow, what, event, event.source_order());
    }
}
