//! Finds the keys whose rows a fold of only the end of a topic decides, for a replay of dead letters.
//!
//! A change carries its whole row. So if Kafka has a dead letter's record and every later change, the fold has the
//! right row for its key, or rightly none, whatever has expired before.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::admin::swap::key_property;
use crate::change::{Cause, Event, FoldMemory, Key, Offsets, Op, Position, RecordFormat, SourceOrder};
use crate::changelog;
use crate::config::Mode;
use crate::dead_letters::{Failures, Place};
use crate::error::{Error, Result};
use crate::materialize::identity;
use crate::table::Table;
use crate::table::profile::Profile;
use crate::table::state::State;

pub const REMEDY: &str = "Have Debezium take a new snapshot, and run `frazil rebuild`";

/// Why the table's rows cannot be replaced key by key, as the end of a sentence.
pub fn unfit(main: &Table, profile: &Profile) -> Option<&'static str> {
    let settings = main.settings();
    if profile.mode == Mode::Append || profile.keeps_versions || settings.soft_deletes {
        Some("the table keeps past rows")
    } else if profile.key.is_empty() {
        Some("the table has no key")
    } else if settings.order_by.is_some() {
        Some("under `order_by` an expired change may be the newest")
    } else if profile.records != RecordFormat::Envelope || settings.layout.is_some() {
        Some("its records do not show their order in the source")
    } else if profile.topics.len() != 1 {
        Some("the table has several topics")
    } else {
        None
    }
}

/// Fails unless single rows of the copy can go into the table. `state` and `folded` are their expanded states.
pub fn check_folds(main: &Table, state: &State, copy: &Table, folded: &State) -> Result<()> {
    // Values that are lacking are judged key by key.
    let is_open = |cause: &&Cause| **cause != Cause::UnavailableValue && !main.settings().accepts(**cause);
    if let Some(cause) = folded.losses.keys().find(is_open) {
        return Err(Error::stop(format!("the records that are left do not decide its rows ({cause}). {REMEDY}")));
    }
    if state.snapshot_ms.is_some() || folded.snapshot_ms.is_some() {
        return Err(Error::stop("a snapshot of the source is still to be compared with its rows; replay after that"));
    }
    if state.fold.len() > 1 || folded.fold.len() > 1 || key_property(copy) != key_property(main) {
        return Err(Error::stop(format!("it has several source tables, or its key has changed. {REMEDY}")));
    }
    Ok(())
}

/// What is known of the topic around the letters.
struct Surroundings<'a> {
    /// The main table's.
    memory: &'a FoldMemory,
    starts: &'a Offsets,
    /// Each partition's first change that Kafka has.
    firsts: BTreeMap<i32, SourceOrder>,
}

impl Surroundings<'_> {
    /// Why the fold may not have the last word on the event's key.
    fn objection(&self, event: &Event) -> Option<&'static str> {
        let order = event.source_order();
        let may_have_lost_newer = self.starts.iter().any(|(at, start)| {
            let applied = self.memory.partitions.get(&at.partition).map(|mark| &mark.newest);
            let mut evidence = self.firsts.get(&at.partition).into_iter().chain(applied);
            start > 0 && at != event.at && !evidence.any(|other| other.is_older_than(&order))
        });
        // Any other schema than that of its time, or the next, would have changed the other rows too.
        let versions = &self.memory.schemas;
        let next = versions.iter().rposition(|own| !order.is_older_than(&own.since)).map_or(0, |at| at + 1);
        let mut expected = versions.iter().take(next + 1).skip(next.saturating_sub(1));
        let has_new_schema = event
            .schema
            .as_ref()
            .is_some_and(|own| !own.columns.is_empty() && !expected.any(|known| known.id == own.id));
        if event.op == Op::Truncate || event.is_in_full_snapshot() {
            Some("it is a truncate or part of a snapshot, which needs the topic's whole history")
        } else if may_have_lost_newer {
            Some("another partition may have lost a newer change of its row")
        } else if has_new_schema {
            Some("the table has not followed its source schema; replay again after a change with it, or rebuild")
        } else if self.memory.key.as_ref().is_some_and(|(_, since)| order.is_older_than(since)) {
            Some("it is older than the table's present key")
        } else {
            None
        }
    }
}

#[derive(Default)]
pub struct Patch {
    /// The keys whose rows are to be the copy's, each with its letters.
    pub letters: HashMap<Key, Vec<Event>>,
}

/// Those of the keys that have an unchanged TOAST value which no earlier change in the copy's changelog gives, or
/// whose rows have moved to another key with such a value.
async fn lacking_values(copy: &Table, log: &Table, key: &[String], keys: &HashSet<Key>) -> Result<HashSet<Key>> {
    let identity = identity(&copy.columns()?, key, copy.settings());
    // The partition in which each key has had a whole row.
    let (mut bases, mut lacking) = (HashMap::<Key, i32>::new(), HashSet::new());
    let (mut deletes, mut moves) = (Vec::<(Position, Key)>::new(), HashSet::<Position>::new());
    let mut reader = changelog::read(log, &identity.columns).await?;
    while let Some(changelog::Batch { events, arrays, .. }) = reader.next().await? {
        // The two halves of a key change share a position.
        let is_move = |event: &&Event| event.unavailable.is_some() && (event.op == Op::Create || event.leaves_row());
        moves.extend(events.iter().filter(is_move).filter_map(|event| event.position));
        for (event, key) in events.iter().zip(identity.hash(&arrays)).filter(|(_, key)| keys.contains(key)) {
            if !event.leaves_row() {
                bases.remove(&key);
                deletes.extend(event.position.map(|position| (position, key)));
            } else if event.unavailable().is_empty() {
                bases.insert(key, event.at.partition);
            } else if event.op != Op::Update || bases.get(&key) != Some(&event.at.partition) {
                lacking.insert(key);
            }
        }
    }
    lacking.extend(deletes.into_iter().filter(|(position, _)| moves.contains(position)).map(|(_, key)| key));
    Ok(lacking)
}

/// `copy` is the fold of the topic from `starts`, and `memory` that of the main table at the same cut. Adds to
/// `undecided` the letters that the copy does not decide.
pub async fn plan(
    copy: &Table,
    key: &[String],
    memory: &FoldMemory,
    starts: &Offsets,
    letters: &BTreeSet<Place>,
    undecided: &mut Failures,
) -> Result<Patch> {
    let (mut around, mut patch) = (Surroundings { memory, starts, firsts: BTreeMap::new() }, Patch::default());
    let (mut found, mut lacking) = (BTreeMap::<Place, Vec<(Event, Key)>>::new(), HashSet::new());
    if let Some(log) = changelog::load(copy).await? {
        let identity = identity(&copy.columns()?, key, copy.settings());
        let mut reader = changelog::read(&log, &identity.columns).await?;
        while let Some(changelog::Batch { events, arrays, .. }) = reader.next().await? {
            for (event, hash) in events.into_iter().zip(identity.hash(&arrays)) {
                if !matches!(event.op, Op::Tombstone | Op::Skipped) {
                    around.firsts.entry(event.at.partition).or_insert(event.source_order());
                }
                let place = (event.at.clone(), event.offset);
                if letters.contains(&place) {
                    found.entry(place).or_default().push((event, hash));
                }
            }
        }
        let keys: HashSet<Key> = found.values().flatten().map(|(_, hash)| *hash).collect();
        lacking = lacking_values(copy, &log, key, &keys).await?;
    }
    for place in letters {
        let Some(events) = found.get(place) else {
            undecided.insert(place.clone(), "Kafka no longer has its record".to_owned());
            continue;
        };
        let objection = events.iter().find_map(|(event, hash)| {
            let lacks_value = lacking
                .contains(hash)
                .then_some("an unchanged TOAST value of its row is gone, or has moved to another key");
            around.objection(event).or(lacks_value)
        });
        if let Some(why) = objection {
            undecided.insert(place.clone(), why.to_owned());
            continue;
        }
        // An erased event has lost its key, and has nothing to apply.
        for (event, hash) in events.iter().filter(|(event, _)| !event.is_erased()) {
            patch.letters.entry(*hash).or_default().push(event.clone());
        }
    }
    Ok(patch)
}
