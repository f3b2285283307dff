//! Brings dead letters back, by folding their topics again under today's settings.
//!
//! Each record is read at its own offset, so it takes its place among the changes around it, and a second replay gives
//! the same rows. A letter is removed only after the commit that has its change, so a kill costs only time.

mod applied;
mod expired;
mod in_place;
mod patch;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use hashbrown::HashSet;
use tokio_util::sync::CancellationToken;

use self::applied::Applied;
use self::expired::Expired;
use self::in_place::{Base, Replacements, replace_rows};
use super::completeness::holds_whole_history;
use super::letters::{LetterGroup, Readers, find_letters, group_by_cause};
use super::publish::follow;
use super::rebuild::{RebuildRequest, Rebuilding, Refolded};
use super::refold::Refold;
use super::swap::{Swap, SwapKind, check_not_past, epoch_of};
use crate::change::{Key, Offsets};
use crate::config::{Config, TableName};
use crate::dead_letters::{
    DeadLetter, Failures, LetterCheck, Place, check_has_removed_letters, read_stored, remove_stored,
};
use crate::error::{Error, ErrorKind, Result};
use crate::materialize::identity;
use crate::source::{Input, View};
use crate::stored_state::positions;
use crate::table::state::State;
use crate::table::{Table, profile};
use crate::{changelog, stored_state};

pub struct ReplayRequest<'a> {
    pub table: Option<&'a str>,
    pub dump: Option<&'a Path>,
    pub shutdown: CancellationToken,
}

pub struct Replayed {
    pub count: usize,
    /// The letters that stay, by today's reason.
    pub left: Vec<LetterGroup>,
}

/// Fails unless these are the topics that the table has read, and they hold the cut.
fn check_holds_cut(view: &View, state: &State, cut: &Offsets) -> Result<()> {
    let is_recreated =
        view.topic_ids().iter().any(|(name, id)| state.topic_ids.get(name).is_some_and(|stored| stored != id));
    if is_recreated || !view.all_ends().covers(cut) || !cut.covers(&view.all_starts()) {
        return Err(Error::stop("its topic no longer has the table's offsets"));
    }
    Ok(())
}

/// One table's replay.
struct Replay<'a> {
    config: &'a Config,
    own: Rebuilding,
    base: Base,
    refold: Refold,
    request: RebuildRequest<'a>,
    /// The letters of its topics, as they were after the table's offsets were read.
    letters: BTreeSet<Place>,
    check: Arc<LetterCheck>,
}

impl Replay<'_> {
    /// Fails if a record that the table has applied is bad now, since the copy then lacks a change that the table has.
    fn check_fold(&self, copy: &Table, failures: &Failures) -> Result<()> {
        if !copy.state()?.offsets.covers(&self.base.cut) {
            return Err(Error::stop("the replay has not reached the table's offsets"));
        }
        if let Some(((at, offset), cause)) = failures.iter().find(|(place, _)| !self.letters.contains(*place)) {
            return Err(Error::stop(format!(
                "{at} offset {offset} is no dead letter, but is bad now: {cause}. If its letter was deleted, `frazil rebuild` stores it again"
            )));
        }
        Ok(())
    }

    /// Complete once the fold has ended.
    fn of_recreated_topics(&self) -> Failures {
        let why = "its topic was recreated, and another record has its offset now";
        self.check.recreated().into_iter().map(|place| (place, why.to_owned())).collect()
    }

    fn past_the_cut(&self) -> Failures {
        let why = format!(
            "table {} has not reached it yet; run the sink, or drop a table that is given up, and replay again",
            self.own.main.name
        );
        let unreached = self.letters.iter().filter(|(at, offset)| !self.base.cut.passed(at, *offset));
        unreached.map(|place| (place.clone(), why.clone())).collect()
    }

    /// The rows that a fold from `starts` has for the letters from there on. Adds those that it does not decide to `left`.
    async fn plan(&self, copy: &Table, starts: &Offsets, left: &mut Failures) -> Result<Replacements> {
        let (key, folded) = (&self.own.profile.key, stored_state::expand(copy, copy.state()?).await?);
        patch::check_folds(&self.base.table, &self.base.state, copy, &folded)?;
        let mut wanted = self.letters.clone();
        wanted.retain(|place| !left.contains_key(place) && !starts.passed(&place.0, place.1));
        let memory = self.base.state.fold.values().next().cloned().unwrap_or_default();
        let patch = patch::plan(copy, key, &memory, starts, &wanted, left).await?;
        Replacements::new(copy.clone(), &folded, key, patch).await
    }

    /// For a fold of the whole history: the rows of the letters' keys, if no other row can differ from the table's.
    async fn plan_if_enough(&self, copy: &Table, left: &Failures) -> Result<Option<Replacements>> {
        let main = &self.own.main;
        // A table that is behind the fold may be waiting for a letter.
        if patch::unfit(main, &self.own.profile).is_some() || !main.state()?.offsets.covers(&self.base.cut) {
            return Ok(None);
        }
        let mut undecided = left.clone();
        match self.plan(copy, &Offsets::default(), &mut undecided).await {
            Ok(new) => Ok((undecided.len() == left.len()).then_some(new)),
            Err(error) if error.kind == ErrorKind::Stop => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Folds the topics' whole history.
    async fn fold_all(mut self, input: Input, view: &View) -> Result<(Failures, Option<Table>)> {
        let cut = self.base.cut.clone();
        let copy = match self.own.fold(&self.refold, input, view, Some(cut.clone()), &self.request).await? {
            Refolded::Accepted(copy) => *copy,
            Refolded::Refused(refusal) => return Err(refusal.at("`frazil rebuild` would refuse it too")),
        };
        self.check_fold(&copy, &self.own.failures)?;
        let mut left = self.past_the_cut();
        left.extend(self.own.failures.clone());
        left.extend(self.of_recreated_topics());
        if left.len() == self.letters.len() {
            return Ok((left, None));
        }
        self.own.check_rules().await?;
        if let Some(new) = self.plan_if_enough(&copy, &left).await? {
            let main = replace_rows(self.config, self.own, &self.base, vec![new], &mut left).await?;
            return Ok((left, Some(main)));
        }
        check_not_past(&self.own.main, &cut)?;
        // The changelog is about to start anew. As at a trim, the keys table takes over, so that late events still lose.
        positions::store_of_copy(&self.own.main, &copy, None, self.config.memory_limit / 32).await?;
        let swap = Swap { kind: SwapKind::Replay, ..self.own.swap_for(self.config, &copy, view).await? };
        Ok((left, Some(self.own.commit(self.config, swap).await?.0)))
    }

    /// The rows of the letters that Kafka has, where its topic begins at `starts`.
    async fn plan_from_kafka(&self, input: Input, starts: &Offsets, left: &mut Failures) -> Result<Replacements> {
        let (main, origin) = (&self.base.table, State { offsets: starts.clone(), ..State::default() });
        let mut copy = self.refold.create(main, &self.own.profile, &origin, &BTreeSet::new()).await?;
        let limit = Some(self.base.cut.clone());
        let failures = self.refold.fold_source(&mut copy, input, limit, None, &self.request.shutdown).await?;
        self.check_fold(&copy, &failures)?;
        left.extend(failures);
        left.extend(self.of_recreated_topics());
        let mut new = self.plan(&copy, starts, left).await?;
        // A letter may be a change that the connector has sent again, after a newer one that has expired since.
        let keys: HashSet<Key> = new.keys.keys().copied().collect();
        let identity = identity(&main.columns()?, &self.own.profile.key, main.settings());
        let applied = Applied::load(main, &identity, &keys).await?;
        new.keys.retain(|key, own| {
            let Some(change) = &own.change else { return true };
            !applied.last_changes(*key, change).iter().any(|last| change.loses_to(last))
        });
        Ok(new)
    }

    /// Folds what is left of the topic, and then the letters from before that. The table's changelog ends at `read`.
    async fn fold_end(self, input: Input, view: &View, read: &Offsets) -> Result<(Failures, Option<Table>)> {
        let (mut starts, mut left, mut all) = (view.all_starts(), self.past_the_cut(), Vec::<Replacements>::new());
        // A bad record from before the table's start is no letter of it, and would end the replay.
        if self.base.state.is_unbroken() {
            starts.raise_to(&profile::origin(self.base.table.metadata())?.offsets);
        }
        let mut letters = self.letters.clone();
        letters.retain(|(at, offset)| starts.passed(at, *offset));
        if letters.len() + left.len() < self.letters.len() {
            all.push(self.plan_from_kafka(input, &starts, &mut left).await?);
        } else {
            input.close().await?;
        }
        let (config, profile, shutdown) = (self.config, &self.own.profile, &self.request.shutdown);
        let mut refold = Refold::new(config, &self.base.table, profile).await?;
        refold.tolerate_bad_records();
        if !letters.is_empty() {
            let expired =
                Expired { config, base: &self.base, profile, letters: &letters, from_kafka: all.first(), shutdown };
            let planned = expired.plan(&refold, &mut left).await;
            match planned {
                Ok(new) => all.extend(new),
                Err(error) if error.kind == ErrorKind::Stop && !shutdown.is_cancelled() => {
                    let why = format!("Kafka no longer has its record, and {error}");
                    left.extend(letters.into_iter().map(|place| (place, why.clone())));
                }
                Err(error) => return Err(error),
            }
        }
        all.retain(|new| !new.keys.is_empty());
        // A table may be waiting for a letter past its cut. The new epoch has the sink read that record again.
        let must_read_again =
            self.letters.iter().any(|(at, offset)| !self.base.cut.passed(at, *offset) && read.passed(at, *offset));
        if all.is_empty() && !must_read_again {
            return Ok((left, None));
        }
        let main = replace_rows(config, self.own, &self.base, all, &mut left).await?;
        Ok((left, Some(main)))
    }
}

/// Returns the letters that it has looked at, those that the table still lacks, and the table if it has changed.
async fn replay_table(
    config: &Config,
    name: &str,
    request: &ReplayRequest<'_>,
) -> Result<(BTreeSet<Place>, Failures, Option<Table>)> {
    let mut own = Rebuilding::open(config, name).await?;
    // The fold stays within what the table has read, so it can find no new letter that would have to be stored.
    own.dead_letters = None;
    let state = own.main.state()?;
    check_has_removed_letters(&own.main)?;
    if own.main.property::<i64>(profile::ERASING).is_some_and(|first| first > 0) {
        return Err(Error::stop("an erasure has not ended; replay after `frazil erase` has"));
    }
    if let Some(part) = own.outdated.first() {
        return Err(Error::stop(format!("it has another `{part}` now; use `frazil rebuild`")));
    }
    let logged = changelog::load(&own.main).await?.map(|log| log.state()).transpose()?;
    let read = logged.filter(|log| changelog::continues(log, &state)).map_or(state.offsets.clone(), |log| log.offsets);
    // Letters are stored before the commit that passes them, so all before `read` are among these.
    let mut stored = read_stored(config, own.main.catalog()).await?;
    stored.retain(|letter| own.profile.topics.contains(&*letter.place.0.topic));
    let mut refold = Refold::new(config, &own.main, &own.profile).await?;
    let check = refold.compare_with(&stored);
    let letters: BTreeSet<Place> = stored.into_iter().map(|letter| letter.place).collect();
    refold.tolerate_bad_records();
    let (input, view) = refold.open_source(request.dump).await?;
    let is_whole = holds_whole_history(&own.main, &view)?;
    let cut = if is_whole { read.clone() } else { state.offsets.clone() };
    let checked = match patch::unfit(&own.main, &own.profile) {
        Some(why) if !is_whole => {
            Err(Error::stop(format!("Kafka may not have the table's whole history, and {why}; see `frazil rebuild`")))
        }
        _ => check_holds_cut(&view, &state, &cut),
    };
    if let Err(refusal) = checked {
        return input.close().await.and(Err(refusal));
    }
    let request =
        RebuildRequest { table: name, dump: request.dump, accept_loss: false, shutdown: request.shutdown.clone() };
    let state = stored_state::expand(&own.main, state).await?;
    let base = Base { table: own.main.clone(), state, cut, has_whole_history: is_whole };
    let replay = Replay { config, own, base, refold, request, letters: letters.clone(), check };
    let (left, changed) = match is_whole {
        true => replay.fold_all(input, &view).await?,
        false => replay.fold_end(input, &view, &read).await?,
    };
    Ok((letters, left, changed))
}

pub async fn replay_dead_letters(config: &Config, request: &ReplayRequest<'_>) -> Result<Replayed> {
    let (catalog, only, letters) = find_letters(config, request.table).await?;
    let readers = Readers::load(config, &catalog).await?;
    // The letters whose changes each table has, in the epoch that the replay has left it in.
    let (mut reasons, mut landed) = (Failures::new(), BTreeMap::<TableName, (u32, BTreeSet<Place>)>::new());
    for table in readers.tables.iter().filter(|table| only.as_ref().is_none_or(|name| *name == table.name)) {
        let own: Vec<&Place> =
            letters.iter().map(|letter| &letter.place).filter(|(at, _)| table.topics.contains(&*at.topic)).collect();
        if own.is_empty() {
            continue;
        }
        // The topic of a table that the settings have given up may be gone.
        let is_given_up = only.is_none() && config.has_topics() && !config.wants_any(&table.topics);
        let is_refusal =
            |error: &Error| error.kind == ErrorKind::Stop || (is_given_up && error.kind == ErrorKind::BadSetting);
        match replay_table(config, &table.name.to_string(), request).await {
            Ok((mut places, left, changed)) => {
                places.retain(|place| !left.contains_key(place));
                landed.insert(table.name.clone(), (changed.as_ref().map_or(table.epoch, epoch_of), places));
                reasons.extend(left);
                if let Some(mut main) = changed {
                    follow(config, &mut main).await?;
                }
            }
            // One table's refusal must not keep the others' letters back.
            Err(error) if is_refusal(&error) && !request.shutdown.is_cancelled() => {
                reasons.extend(own.into_iter().map(|place| (place.clone(), format!("table {}: {error}", table.name))));
            }
            Err(error) => return Err(error.at(format_args!("table {}", table.name))),
        }
    }
    // A table may have been created meanwhile.
    let readers = Readers::load(config, &catalog).await?;
    for table in &readers.tables {
        // That command may have found the records bad again, and have counted on their letters.
        if let Some((_, places)) = landed.get(&table.name).filter(|(epoch, _)| *epoch != table.epoch) {
            let why = format!("table {} was rebuilt, replayed or rolled back meanwhile; replay again", table.name);
            reasons.extend(places.iter().map(|place| (place.clone(), why.clone())));
        }
    }
    let (mut done, mut left) = (BTreeSet::new(), Vec::new());
    for DeadLetter { place, timestamp_ms, .. } in letters {
        let has_it = |name: &TableName| landed.get(name).is_some_and(|(_, places)| places.contains(&place));
        let cause = reasons.get(&place).cloned().or_else(|| readers.why_it_stays(&place.0.topic, has_it));
        if cause.is_some() {
            left.push(DeadLetter { place, timestamp_ms, cause });
        } else {
            done.insert(place);
        }
    }
    remove_stored(config, &catalog, &done).await?;
    Ok(Replayed { count: done.len(), left: group_by_cause(left) })
}
