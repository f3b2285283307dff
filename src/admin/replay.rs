//! Brings dead letters back, by folding their topics again under today's settings.
//!
//! Each record is read at its own offset, so it takes its place among the changes around it, and a second replay gives
//! the same rows. A letter is removed only after the commit that has its change, so a kill costs only time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::completeness::holds_whole_history;
use super::letters::{LetterGroup, Readers, find_letters, group_by_cause};
use super::patch;
use super::publish::follow;
use super::rebuild::{RebuildRequest, Rebuilding, Refolded};
use super::refold::Refold;
use super::swap::{Swap, epoch_of, key_property};
use crate::change::{Cause, Offsets};
use crate::config::{Config, TableName};
use crate::dead_letters::{DeadLetter, Failures, Place, read_stored, remove_stored};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Input, View};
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

/// The letters whose changes a table still lacks, each with the reason.
type Left = BTreeMap<Place, String>;

const REMEDY: &str = "Have Debezium take a new snapshot, and run `frazil rebuild`";

/// Fails unless these are the topics that the table has read, and they hold the cut.
fn check_holds_cut(view: &View, state: &State, cut: &Offsets) -> Result<()> {
    let is_recreated =
        view.topic_ids().iter().any(|(name, id)| state.topic_ids.get(name).is_some_and(|stored| stored != id));
    if is_recreated || !view.all_ends().covers(cut) || !cut.covers(&view.all_starts()) {
        return Err(Error::stop("its topic no longer has the table's offsets"));
    }
    Ok(())
}

/// The changelog is about to start anew. As at a trim, the keys table takes over, so that late events still lose.
async fn store_positions(config: &Config, main: &Table) -> Result<()> {
    let Some(log) = changelog::load(main).await? else { return Ok(()) };
    if log.state()?.epoch == epoch_of(main) {
        let files = changelog::files_in_order(&log).await?;
        stored_state::positions::store(main, &log, files, config.memory_limit / 32).await?;
    }
    Ok(())
}

/// One table's replay.
struct Replay<'a> {
    config: &'a Config,
    own: Rebuilding,
    refold: Refold,
    request: RebuildRequest<'a>,
    /// The letters of its topics, as they were after the table's offsets were read.
    letters: BTreeSet<Place>,
}

impl Replay<'_> {
    /// The letters that fail again or lie past the cut. Fails if a record that the table has applied is bad now, since
    /// the copy then lacks a change that the table has.
    fn left_by(&self, copy: &Table, failures: &Failures, cut: &Offsets) -> Result<Left> {
        if !copy.state()?.offsets.covers(cut) {
            return Err(Error::stop("the replay has not reached the table's offsets"));
        }
        if let Some(((at, offset), cause)) = failures.iter().find(|(place, _)| !self.letters.contains(*place)) {
            return Err(Error::stop(format!("{at} offset {offset} is no dead letter, but is bad now: {cause}")));
        }
        let mut left = failures.clone();
        for place in self.letters.iter().filter(|(at, offset)| !cut.passed(at, *offset)) {
            left.insert(place.clone(), "the table has not reached it yet; run the sink, and replay again".to_owned());
        }
        Ok(left)
    }

    /// Replaces all rows with those of the topics' whole history up to `cut`.
    async fn fold_all(mut self, input: Input, view: &View, cut: Offsets) -> Result<(Left, Option<Table>)> {
        let epoch = epoch_of(&self.own.main);
        let copy = match self.own.fold(&self.refold, input, view, Some(cut.clone()), &self.request).await? {
            Refolded::Accepted(copy) => copy,
            Refolded::Refused(refusal) => return Err(refusal.at("`frazil rebuild` would refuse it too")),
        };
        let left = self.left_by(&copy, &self.own.failures, &cut)?;
        if left.len() == self.letters.len() {
            return Ok((left, None));
        }
        store_positions(self.config, &self.own.main).await?;
        let swap = Swap { planned_in: Some(epoch), ..self.own.swap_for(self.config, &copy, view).await? };
        Ok((left, Some(self.own.commit(self.config, swap).await?.0)))
    }

    /// Replaces only the rows of the letters' keys. The table goes on from the cut that it had at the start, which is
    /// `state`'s. Its changelog ends at `read`.
    async fn fold_end(
        mut self,
        input: Input,
        view: &View,
        state: State,
        read: &Offsets,
    ) -> Result<(Left, Option<Table>)> {
        let (base, starts, cut) = (self.own.main.clone(), view.all_starts(), state.offsets.clone());
        let mut state = stored_state::expand(&base, state).await?;
        let origin = State { offsets: starts.clone(), ..State::default() };
        let mut copy = self.refold.create(&base, &self.own.profile, &origin, &BTreeSet::new()).await?;
        let failures =
            self.refold.fold_source(&mut copy, input, Some(cut.clone()), None, &self.request.shutdown).await?;
        let mut left = self.left_by(&copy, &failures, &cut)?;
        let folded = stored_state::expand(&copy, copy.state()?).await?;
        // Values that are lacking are judged key by key.
        let is_open = |cause: &&Cause| **cause != Cause::UnavailableValue && !base.settings().accepts(**cause);
        if let Some(cause) = folded.losses.keys().find(is_open) {
            return Err(Error::stop(format!("what Kafka still has does not decide its rows ({cause}). {REMEDY}")));
        }
        if state.snapshot_ms.is_some() || folded.snapshot_ms.is_some() {
            return Err(Error::stop(
                "a snapshot of the source is still to be compared with its rows; replay after that",
            ));
        }
        if state.fold.len() > 1 || folded.fold.len() > 1 || key_property(&copy) != key_property(&base) {
            return Err(Error::stop(format!("it has several source tables, or its key has changed. {REMEDY}")));
        }
        let wanted: BTreeSet<Place> = self.letters.iter().filter(|place| !left.contains_key(*place)).cloned().collect();
        let memory = state.fold.values().next().cloned().unwrap_or_default();
        let patch = patch::plan(&copy, &self.own.profile.key, &memory, &starts, &wanted).await?;
        // A table may be waiting for a letter past its cut. The new epoch has the sink read that record again.
        let must_read_again =
            self.letters.iter().any(|(at, offset)| !cut.passed(at, *offset) && read.passed(at, *offset));
        left.extend(patch.undecided.into_iter().map(|(place, why)| (place, why.to_owned())));
        if patch.keys.is_empty() && !must_read_again {
            return Ok((left, None));
        }
        for memory in state.fold.values_mut() {
            let still_skipped = folded.fold.values().flat_map(|own| &own.skipped);
            memory.skipped.retain(|key| !patch.keys.contains(key));
            memory.skipped.extend(still_skipped.filter(|key| patch.keys.contains(*key)).copied());
            memory.overwrites.retain(|overwrite| !patch.keys.contains(&overwrite.key));
        }
        store_positions(self.config, &base).await?;
        let files = self.own.write_patched(self.config, &base, &copy, &patch.keys).await?;
        let swap = Swap {
            files,
            planned_in: Some(state.epoch),
            state: State { applied: None, fold_id: None, ..state },
            written_with: vec![self.own.main.schema().clone()],
            schema: None,
            properties: HashMap::from_iter(key_property(&base).map(|key| (profile::KEY.to_owned(), key.clone()))),
            has_whole_history: false,
        };
        Ok((left, Some(self.own.commit(self.config, swap).await?.0)))
    }
}

/// Returns the letters that it has looked at, those that the table still lacks, and the table if it has changed.
async fn replay_table(
    config: &Config,
    name: &str,
    request: &ReplayRequest<'_>,
) -> Result<(BTreeSet<Place>, Left, Option<Table>)> {
    let mut own = Rebuilding::open(config, name).await?;
    // The fold stays within what the table has read, so it can find no new letter that would have to be stored.
    own.dead_letters = None;
    let state = own.main.state()?;
    if state.point.is_some() {
        return Err(Error::stop("it is in a group, whose transactions a replay would split; use `frazil rebuild`"));
    }
    if own.main.property::<i64>(profile::ERASING).is_some_and(|first| first > 0) {
        return Err(Error::stop("an erasure has not ended; replay after `frazil erase` has"));
    }
    if let Some(part) = own.outdated.first() {
        return Err(Error::stop(format!("it has another `{part}` now; use `frazil rebuild`")));
    }
    let logged = changelog::load(&own.main).await?.map(|log| log.state()).transpose()?;
    let read = logged.filter(|log| changelog::continues(log, &state)).map_or(state.offsets.clone(), |log| log.offsets);
    // Letters are stored before the commit that passes them, so all before `read` are among these.
    let stored = read_stored(config, own.main.catalog()).await?;
    let letters: BTreeSet<Place> = stored
        .into_iter()
        .map(|letter| letter.place)
        .filter(|(at, _)| own.profile.topics.contains(&*at.topic))
        .collect();
    let mut refold = Refold::new(config, &own.main, &own.profile).await?;
    refold.tolerate_bad_records();
    let (input, view) = refold.open_source(request.dump).await?;
    let is_whole = holds_whole_history(&own.main, &view)?;
    let checked = match patch::unfit(&own.main, &own.profile) {
        Some(why) if !is_whole => {
            Err(Error::stop(format!("Kafka may not have the table's whole history, and {why}; see `frazil rebuild`")))
        }
        _ => check_holds_cut(&view, &state, if is_whole { &read } else { &state.offsets }),
    };
    if let Err(refusal) = checked {
        return input.close().await.and(Err(refusal));
    }
    let request =
        RebuildRequest { table: name, dump: request.dump, accept_loss: false, shutdown: request.shutdown.clone() };
    let replay = Replay { config, own, refold, request, letters: letters.clone() };
    let (left, changed) = match is_whole {
        true => replay.fold_all(input, &view, read).await?,
        false => replay.fold_end(input, &view, state, &read).await?,
    };
    Ok((letters, left, changed))
}

pub async fn replay_dead_letters(config: &Config, request: &ReplayRequest<'_>) -> Result<Replayed> {
    let (catalog, only, letters) = find_letters(config, request.table).await?;
    let readers = Readers::load(config, &catalog).await?;
    let (mut reasons, mut landed) = (Left::new(), BTreeMap::<TableName, BTreeSet<Place>>::new());
    for table in readers.tables.iter().filter(|table| only.as_ref().is_none_or(|name| *name == table.name)) {
        let own: Vec<&Place> =
            letters.iter().map(|letter| &letter.place).filter(|(at, _)| table.topics.contains(&*at.topic)).collect();
        if own.is_empty() {
            continue;
        }
        match replay_table(config, &table.name.to_string(), request).await {
            Ok((mut places, left, changed)) => {
                places.retain(|place| !left.contains_key(place));
                landed.insert(table.name.clone(), places);
                reasons.extend(left);
                if let Some(mut main) = changed {
                    follow(config, &mut main).await?;
                }
            }
            // One table's refusal must not keep the others' letters back.
            Err(error) if error.kind == ErrorKind::Stop && !request.shutdown.is_cancelled() => {
                reasons.extend(own.into_iter().map(|place| (place.clone(), format!("table {}: {error}", table.name))));
            }
            Err(error) => return Err(error.at(format_args!("table {}", table.name))),
        }
    }
    let (mut done, mut left) = (BTreeSet::new(), Vec::new());
    for DeadLetter { place, .. } in letters {
        let has_it = |name: &TableName| landed.get(name).is_some_and(|places| places.contains(&place));
        let cause = reasons.get(&place).cloned().or_else(|| readers.why_it_stays(&place.0.topic, has_it));
        if cause.is_some() {
            left.push(DeadLetter { place, cause });
        } else {
            done.insert(place);
        }
    }
    remove_stored(config, &catalog, &done).await?;
    Ok(Replayed { count: done.len(), left: group_by_cause(left) })
}
