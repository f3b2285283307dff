//! Drops a history table's replays, and finds the versions that a late event makes wrong.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, new_null_array};
use arrow::datatypes::TimestampMicrosecondType;
use hashbrown::{HashMap, HashSet};

use super::location::Location;
use super::order::{self, Selected};
use super::replays::count_changes;
use super::round::Round;
use super::version_events::{Suspect, drop_replays, is_late_for, is_overtaken, key_of, new_events, suspects};
use crate::change::{Event, Key, Op, Position, RecordFormat, SourceOrder, hash_rows};
use crate::changelog::Window;
use crate::config::{VALID_FROM, VALID_TO};
use crate::error::{Error, Result};
use crate::stored_state::positions;

/// An event with a higher position is newer even where its time is earlier, as a statement's can be.
const CLOCK_SLACK_MS: i64 = 3_600_000;

#[derive(Clone, Copy)]
pub struct StoredVersion {
    pub location: Location,
    pub from_ms: i64,
    pub to_ms: Option<i64>,
}

/// A key whose versions are worked out again from `since_ms` on.
pub struct Refold {
    pub since_ms: i64,
    /// All that the table has, oldest first.
    pub versions: Vec<StoredVersion>,
}

/// The window's events, each with a hash of its key and of its row.
pub struct Hashed<'a> {
    pub window: &'a mut Window,
    pub keys: Vec<Key>,
    pub rows: Vec<Key>,
}

fn too_late() -> Error {
    Error::stop(
        "an event arrived after newer changes of its row that the changelog no longer holds, so its place in the history is \
         unknown; run `frazil rebuild`, and raise `changelog.retention` above the longest lag of a partition",
    )
}

impl Round<'_> {
    /// Hashes the events that the window has gained.
    pub fn hash_new_events(&self, hashed: &mut Hashed<'_>) -> Result<()> {
        let (first, columns) = (hashed.keys.len(), self.source_columns());
        let row = |arrays: &[_]| {
            Ok(hash_rows(
                &Vec::from_iter(columns.iter().map(|at| Arc::clone(&arrays[*at]))),
                arrays.first().map_or(0, |own: &arrow::array::ArrayRef| own.len()),
            ))
        };
        hashed.keys.extend(hashed.window.per_event(first, |arrays| Ok(self.identity.hash_row(arrays)))?);
        hashed.rows.extend(hashed.window.per_event(first, row)?);
        Ok(())
    }

    /// Loads the applied events from `since_ms` on that `pick` wants, and returns their indexes.
    async fn load_applied(
        &self,
        hashed: &mut Hashed<'_>,
        (topic, since_ms): (&str, i64),
        pick: impl Fn(&Event, Key) -> bool,
    ) -> Result<Vec<usize>> {
        // An envelope's tombstone has no place in the source's order, and its delete has done its work.
        let counts = |event: &Event| {
            let is_idle = event.op == Op::Tombstone && self.profile.records == RecordFormat::Envelope;
            !is_idle && event.op != Op::Skipped && !event.is_erased()
        };
        let is_wanted = |event: &Event, key: Option<Key>| counts(event) && key.is_some_and(|key| pick(event, key));
        let (found, first) = (self.history(topic).search(since_ms, is_wanted).await?, hashed.keys.len());
        self.load(hashed.window, &found).await?;
        self.hash_new_events(hashed)?;
        Ok((first..hashed.keys.len()).collect())
    }

    /// Takes the replays out of `order`. Returns the keys that have a late event, each with the time of its first.
    async fn find_late_keys(
        &mut self,
        hashed: &mut Hashed<'_>,
        topic: &str,
        order: &mut Vec<usize>,
        mut suspects: Vec<Suspect>,
    ) -> Result<HashMap<Key, i64>> {
        let trimmed_ms = self.changelog.state()?.trimmed_ms;
        let time_ms = |window: &Window, at: usize| window.events[at].source_order().ts_ms;
        // The changelog no longer shows what such an event repeats.
        let is_old_replay = |own: &mut Suspect| own.is_sent_again && Some(time_ms(hashed.window, own.at)) <= trimmed_ms;
        let replays: HashSet<usize> = suspects.extract_if(.., is_old_replay).map(|own| own.at).collect();
        order.retain(|at| !replays.contains(at));
        let mut earliest: HashMap<Key, SourceOrder> = HashMap::new();
        for (event, key) in suspects.iter().map(|own| (&hashed.window.events[own.at], hashed.keys[own.at])) {
            let known = earliest.entry(key_of(event, key)).or_insert(event.source_order());
            *known = event.source_order().min(*known);
        }
        let mut applied = Vec::new();
        if let Some(first) = earliest.values().min().copied() {
            let slack_ms = if first.log.is_some() { CLOCK_SLACK_MS } else { 0 };
            let is_since = |event: &Event, key| {
                earliest.get(&key_of(event, key)).is_some_and(|own| !event.source_order().is_older_than(own))
            };
            let pick = |event: &Event, key| event.op == Op::Truncate || is_since(event, key);
            applied = self.load_applied(hashed, (topic, first.ts_ms.saturating_sub(slack_ms)), pick).await?;
        }
        *order = new_events(&hashed.window.events, &hashed.keys, &hashed.rows, order, &applied);
        let mut by_key: HashMap<Key, Vec<usize>> = HashMap::new();
        for at in applied {
            by_key.entry(key_of(&hashed.window.events[at], hashed.keys[at])).or_default().push(at);
        }
        let kept: HashSet<usize> = order.iter().copied().collect();
        suspects.retain(|own| kept.contains(&own.at));

        let (events, mut late) = (&hashed.window.events, HashMap::<Key, i64>::new());
        let mut note =
            |key: Key, time_ms: i64| _ = late.entry(key).and_modify(|own| *own = time_ms.min(*own)).or_insert(time_ms);
        let truncates: Vec<&Event> =
            by_key.values().flatten().map(|at| &events[*at]).filter(|own| own.op == Op::Truncate).collect();
        for (event, key) in suspects.iter().map(|own| (&events[own.at], hashed.keys[own.at])) {
            if event.op == Op::Truncate {
                let is_newer = |other: &Event, key: Option<Key>, _| {
                    if let Some(key) =
                        key.filter(|_| other.op != Op::Truncate && !other.is_erased() && is_overtaken(event, other))
                    {
                        note(key, event.source_order().ts_ms);
                    }
                };
                let own_ms = event.source_order().ts_ms;
                self.history(topic).scan(own_ms.saturating_sub(CLOCK_SLACK_MS), is_newer).await?;
                // A later truncate or snapshot has closed these, with no event of their own.
                for key in self.stored_versions(|_, to_ms| to_ms > Some(own_ms)).await?.into_keys() {
                    note(key, own_ms);
                }
                continue;
            }
            let others = by_key.get(&key).into_iter().flatten().map(|at| &events[*at]);
            if others.chain(truncates.iter().copied()).any(|other| is_overtaken(event, other)) {
                note(key, event.source_order().ts_ms);
            }
        }
        let old: Vec<usize> =
            suspects.iter().map(|own| own.at).filter(|at| Some(time_ms(hashed.window, *at)) <= trimmed_ms).collect();
        self.check_not_overtaken_by_trimmed(hashed, &old).await?;
        Ok(late)
    }

    async fn check_not_overtaken_by_trimmed(&self, hashed: &Hashed<'_>, old: &[usize]) -> Result<()> {
        let events = &hashed.window.events;
        let Some(since_ms) = old.iter().map(|at| events[*at].source_order().ts_ms).min() else { return Ok(()) };
        let keys = old.iter().map(|at| hashed.keys[*at]).collect();
        let trimmed = positions::last_events(self.original.unwrap_or(self.table), &keys, since_ms, self.cut).await?;
        let is_beaten = |at: &usize| {
            let (event, memory) = (&events[*at], self.memory.get(&super::sources::name_of(self.memory, &events[*at])));
            event.op == Op::Truncate
                || memory
                    .and_then(|own| own.truncate)
                    .is_some_and(|truncate| event.source_order().is_older_than(&truncate))
                || trimmed.get(&hashed.keys[*at]).is_some_and(|last| last.beats(event))
        };
        if old.iter().any(is_beaten) { Err(too_late()) } else { Ok(()) }
    }

    /// The old keys of the key changes in `order` that lack a value, and whose deletes are applied and not in `order`.
    async fn find_departed_keys(&self, hashed: &Hashed<'_>, topic: &str, order: &[usize]) -> Result<HashMap<Key, i64>> {
        let events = || order.iter().map(|at| &hashed.window.events[*at]);
        let moves = || events().filter(|event| event.op == Op::Create && event.unavailable.is_some());
        let mut wanted: HashSet<Position> = moves().filter_map(|event| event.position).collect();
        for position in events().filter(|event| event.op == Op::Delete).filter_map(|event| event.position) {
            wanted.remove(&position);
        }
        let (mut found, trimmed_ms) = (HashMap::new(), self.changelog.state()?.trimmed_ms);
        if let Some(since_ms) = moves().map(|event| event.source_order().ts_ms).min().filter(|_| !wanted.is_empty()) {
            let note = |event: &Event, key: Option<Key>, _| {
                let is_wanted = event.op == Op::Delete && event.position.is_some_and(|own| wanted.contains(&own));
                let time_ms = event.source_order().ts_ms;
                found.extend(key.filter(|_| is_wanted && Some(time_ms) > trimmed_ms).map(|key| (key, time_ms)));
            };
            self.history(topic).scan(since_ms, note).await?;
        }
        Ok(found)
    }

    /// The new keys of the applied key changes that need values from the rows which deletes among `folded` remove.
    async fn find_arrived_keys(&self, window: &Window, topic: &str, folded: &[usize]) -> Result<HashMap<Key, i64>> {
        let deletes = || folded.iter().map(|at| &window.events[*at]).filter(|event| event.op == Op::Delete);
        let (wanted, mut found) =
            (HashSet::<Position>::from_iter(deletes().filter_map(|own| own.position)), HashMap::new());
        if let Some(since_ms) = deletes().map(|event| event.source_order().ts_ms).min().filter(|_| !wanted.is_empty()) {
            let note = |event: &Event, key: Option<Key>, _| {
                let is_wanted = event.op == Op::Create
                    && event.unavailable.is_some()
                    && event.position.is_some_and(|own| wanted.contains(&own));
                found.extend(key.filter(|_| is_wanted).map(|key| (key, event.source_order().ts_ms)));
            };
            self.history(topic).scan(since_ms, note).await?;
        }
        Ok(found)
    }

    /// Adds the keys whose versions a repeated snapshot may have closed before their events in `order` arrived.
    async fn add_keys_late_for_snapshots(
        &mut self,
        hashed: &Hashed<'_>,
        selected: &BTreeMap<Arc<str>, Selected>,
        order: &[usize],
        late: &mut HashMap<Key, i64>,
    ) -> Result<()> {
        let mut found = Vec::new();
        for (own, snapshot) in selected.values().filter_map(|own| Some((own, own.before.snapshot?))) {
            let is_late = |at: &&usize| is_late_for(&snapshot, &hashed.window.events[**at]);
            found.extend(own.events.iter().filter(is_late).map(|at| (*at, snapshot.source_order.ts_ms)));
        }
        let counted: HashSet<usize> = order.iter().copied().filter(|_| !found.is_empty()).collect();
        for (at, snapshot_ms) in found.into_iter().filter(|(at, _)| counted.contains(at)) {
            let event = &hashed.window.events[at];
            let time_ms = event.source_order().ts_ms.min(snapshot_ms);
            let keys = match event.op {
                Op::Truncate => self.stored_versions(|_, to_ms| to_ms > Some(time_ms)).await?.into_keys().collect(),
                _ => vec![hashed.keys[at]],
            };
            for key in keys {
                late.entry(key).and_modify(|own| *own = time_ms.min(*own)).or_insert(time_ms);
            }
        }
        Ok(())
    }

    /// The versions that `pick` wants by their key and end. The index has only current ones, so this reads the table.
    async fn stored_versions(
        &mut self,
        pick: impl Fn(&Key, Option<i64>) -> bool,
    ) -> Result<HashMap<Key, Vec<StoredVersion>>> {
        let (table, identity, mut found) = (self.table, self.identity, HashMap::<Key, Vec<StoredVersion>>::new());
        let from = self.columns.iter().filter(|column| column.name == VALID_FROM);
        let columns: Vec<_> = identity.columns.iter().chain(from).cloned().collect();
        let to = columns.iter().position(|column| column.name == VALID_TO).unwrap_or_default();
        for (&slot, file) in &self.live().await?.files {
            let (mut reader, mut positions) = (file.open(table, &columns).await?, file.live_positions().into_iter());
            while let Some(mut arrays) = reader.next().await? {
                let nulls = new_null_array(arrays[to].data_type(), arrays[to].len());
                let (ends, starts) = (std::mem::replace(&mut arrays[to], nulls), arrays.remove(columns.len() - 1));
                let times = starts
                    .as_primitive::<TimestampMicrosecondType>()
                    .iter()
                    .zip(ends.as_primitive::<TimestampMicrosecondType>());
                for ((key, (from, to)), position) in identity.hash(&arrays).into_iter().zip(times).zip(&mut positions) {
                    let (from_ms, to_ms) = (from.unwrap_or(0) / 1000, to.map(|micros| micros / 1000));
                    if pick(&key, to_ms) {
                        found.entry(key).or_default().push(StoredVersion {
                            location: Location { slot, position },
                            from_ms,
                            to_ms,
                        });
                    }
                }
            }
        }
        for versions in found.values_mut() {
            versions.sort_by_key(|version| (version.from_ms, version.to_ms.unwrap_or(i64::MAX)));
        }
        Ok(found)
    }

    /// The events to fold, in order: the new ones that are no replays, and the applied ones of the keys to refold.
    pub async fn order_versions(
        &mut self,
        hashed: &mut Hashed<'_>,
        topic: &str,
        selected: &BTreeMap<Arc<str>, Selected>,
    ) -> Result<(Vec<usize>, HashMap<Key, Refold>)> {
        let events = &hashed.window.events;
        let suspects: Vec<Suspect> =
            selected.values().flat_map(|own| suspects(events, &own.events, &own.before)).collect();
        let late_deletes: HashSet<usize> =
            suspects.iter().map(|own| own.at).filter(|at| events[*at].op == Op::Delete).collect();
        let mut order = order::join(events, selected.values());
        order.retain(|at| !events[*at].is_erased());
        let changes = count_changes(events, &order);
        let mut late = self.find_late_keys(hashed, topic, &mut order, suspects).await?;
        self.staged.replayed += changes.saturating_sub(count_changes(&hashed.window.events, &order));
        self.add_keys_late_for_snapshots(hashed, selected, &order, &mut late).await?;
        order = order::merge(&hashed.window.events, order.into_iter());
        let trimmed_ms = self.changelog.state()?.trimmed_ms;
        if late.values().any(|time_ms| Some(*time_ms) <= trimmed_ms) {
            return Err(too_late());
        }
        let (new, mut refolds, mut applied) = (order.clone(), HashMap::<Key, Refold>::new(), Vec::new());
        let late_deletes: Vec<usize> = new.iter().copied().filter(|at| late_deletes.contains(at)).collect();
        // A key change can take values from its old key's row, so either key is refolded with the other.
        loop {
            let mut is_settled = !refolds.is_empty() || late.is_empty();
            let arrived = self.find_arrived_keys(hashed.window, topic, &[&late_deletes[..], &applied].concat()).await?;
            for (key, time_ms) in self.find_departed_keys(hashed, topic, &order).await?.into_iter().chain(arrived) {
                if late.get(&key).is_none_or(|known| time_ms < *known) {
                    late.insert(key, time_ms);
                    is_settled = false;
                }
            }
            if is_settled {
                return Ok((order, refolds));
            }
            let mut stored = self.stored_versions(|key, _| late.contains_key(key)).await?;
            for (key, time_ms) in &late {
                let versions = stored.remove(key).unwrap_or_default();
                // The version before the event is made again too, since later events may have updated it in place.
                let begun_ms = versions.iter().map(|version| version.from_ms).rfind(|from_ms| from_ms < time_ms);
                let since_ms = begun_ms.unwrap_or(*time_ms).max(trimmed_ms.map_or(i64::MIN, |own| own + 1));
                refolds.insert(*key, Refold { since_ms, versions });
            }
            let since_ms = refolds.values().map(|own| own.since_ms).min().unwrap_or(i64::MAX);
            let pick = |event: &Event, key| event.op == Op::Truncate || refolds.contains_key(&key);
            applied = self.load_applied(hashed, (topic, since_ms.saturating_sub(CLOCK_SLACK_MS)), pick).await?;
            let (events, mut begun) = (&hashed.window.events, HashSet::new());
            applied = order::merge(events, applied.into_iter());
            drop_replays(events, &hashed.keys, &hashed.rows, &mut applied);
            // Where the clock went back, an event from before that time follows one that is folded again.
            applied.retain(|at| {
                let (key, time_ms) = (hashed.keys[*at], events[*at].source_order().ts_ms);
                if events[*at].op == Op::Truncate {
                    return time_ms >= since_ms;
                }
                begun.extend(refolds.get(&key).filter(|own| own.since_ms <= time_ms).map(|_| key));
                begun.contains(&key)
            });
            order = order::merge(events, applied.iter().chain(&new).copied());
        }
    }
}
