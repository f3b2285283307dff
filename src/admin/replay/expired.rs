//! Replays the letters whose records Kafka no longer has, from their stored bytes.
//!
//! The changes around them are gone too. So a letter lands only if the table's changelog and keys table show that its
//! row has had no newer change.

use std::collections::BTreeSet;

use hashbrown::HashSet;
use tokio_util::sync::CancellationToken;

use super::applied::{Applied, has_all_positions, is_newer, is_whole};
use super::in_place::{Base, Replacements};
use super::patch::{self, REMEDY};
use crate::admin::refold::Refold;
use crate::change::{Event, FoldMemory, Key, Offsets, SourceOrder};
use crate::config::Config;
use crate::dead_letters::{Failures, Place, write_dump};
use crate::error::{Error, Result};
use crate::materialize::identity;
use crate::stored_state;
use crate::table::profile::Profile;
use crate::table::state::State;

const MAY_DEPEND: &str = "Kafka no longer has its record, and a newer change of its row may depend on its TOAST values";

#[derive(Debug, PartialEq)]
enum Verdict {
    Lands,
    /// A newer change has left nothing of it.
    Replaced,
    Stays(&'static str),
}

fn is_truncated(letter: &Event, memory: &FoldMemory) -> bool {
    memory.truncate.is_some_and(|truncate| letter.source_order().is_older_than(&truncate))
}

/// `letter` is the newest of its key, and `applied` are the table's last changes of that key.
fn judge(letter: &Event, applied: &[Event], memory: &FoldMemory) -> Verdict {
    let order = letter.source_order();
    let follows = |other: SourceOrder| other.is_older_than(&order);
    // A replay that was killed may have stored the letter's own position.
    let is_older = |last: &Event| is_newer(letter, last) || (last.at == letter.at && last.offset == letter.offset);
    let has_present_schema = memory.schemas.split_last().is_none_or(|(present, earlier)| {
        letter.schema.as_ref().is_none_or(|own| own.columns.is_empty() || own.id == present.id)
            && earlier.iter().all(|version| follows(version.since))
    });
    if !memory.truncate.is_none_or(follows) || !memory.snapshot.is_none_or(|own| follows(own.source_order)) {
        Verdict::Stays("Kafka no longer has its record, and a snapshot or a truncate may be newer")
    } else if !applied.iter().all(is_older) {
        Verdict::Stays(MAY_DEPEND)
    } else if !is_whole(letter) {
        Verdict::Stays("Kafka no longer has its record, which lacks an unchanged TOAST value")
    } else if !has_present_schema {
        Verdict::Stays("Kafka no longer has its record, and the source table has been altered since")
    } else {
        Verdict::Lands
    }
}

pub struct Expired<'a> {
    pub config: &'a Config,
    pub base: &'a Base,
    pub profile: &'a Profile,
    pub letters: &'a BTreeSet<Place>,
    /// What the letters that Kafka has will replace.
    pub from_kafka: Option<&'a Replacements>,
    pub shutdown: &'a CancellationToken,
}

impl Expired<'_> {
    /// Adds the letters that stay to `left`. The copy that it returns lasts as long as `refold`.
    pub async fn plan(&self, refold: &Refold, left: &mut Failures) -> Result<Option<Replacements>> {
        let (main, key) = (&self.base.table, self.profile.key.as_slice());
        if !has_all_positions(main).await? {
            return Err(Error::stop(format!("its keys table may lack newer changes. {REMEDY}")));
        }
        let path = refold.path_of("letters.jsonl");
        let mut wanted = write_dump(self.config, main.catalog(), self.letters, &path).await?;
        let why = "Kafka no longer has its record, and the letter has none of its bytes";
        left.extend(self.letters.difference(&wanted).map(|place| (place.clone(), why.to_owned())));
        if wanted.is_empty() {
            return Ok(None);
        }
        let (input, view) = refold.open_source(Some(path.as_path())).await?;
        let origin = State { offsets: view.all_starts(), ..State::default() };
        let mut copy = refold.create(main, self.profile, &origin, &BTreeSet::new()).await?;
        left.extend(refold.fold_source(&mut copy, input, None, None, self.shutdown).await?);
        if !copy.state()?.offsets.covers(&view.all_ends()) {
            return Err(Error::stop("the replay has not reached the last letter"));
        }
        wanted.retain(|place| !left.contains_key(place));
        let folded = stored_state::expand(&copy, copy.state()?).await?;
        patch::check_folds(main, &self.base.state, &copy, &folded)?;
        let memory = self.base.state.fold.values().next().cloned().unwrap_or_default();
        let patch = patch::plan(&copy, key, &memory, &Offsets::default(), &wanted, left).await?;
        let mut new = Replacements::new(copy, &folded, key, patch).await?;
        let keys: HashSet<Key> = new.keys.keys().copied().collect();
        let identity = identity(&main.columns()?, key, main.settings());
        let applied = Applied::load(main, &identity, &keys).await?;
        // A letter that stays may be a later change of any key.
        let skipped: HashSet<Key> = memory.skipped.iter().filter(|_| !left.is_empty()).copied().collect();
        new.keys.retain(|key, own| {
            own.is_skipped |= skipped.contains(key);
            let rival = self.from_kafka.and_then(|others| others.keys.get(key));
            let verdict = match (&own.change, rival) {
                (None, _) => Verdict::Stays("Kafka no longer has its record, a tombstone without its delete"),
                (Some(letter), _) if is_truncated(letter, &memory) => Verdict::Replaced,
                _ if applied.may_have_spread(*key, &own.letters) => Verdict::Stays(MAY_DEPEND),
                (Some(letter), _) if applied.replaces(*key, letter) => Verdict::Replaced,
                (Some(letter), None) => judge(letter, &applied.last_changes(*key, letter), &memory),
                (Some(letter), Some(rival)) if rival.change.as_ref().is_some_and(|other| is_newer(other, letter)) => {
                    Verdict::Replaced
                }
                (Some(_), Some(_)) => Verdict::Stays("another letter of its row has gone first; replay again"),
            };
            if let Verdict::Stays(why) = verdict {
                left.extend(own.failures(why));
            }
            verdict == Verdict::Lands
        });
        Ok(Some(new))
    }
}
