//! Folds a table's topics again from their earliest offsets, and swaps the result in with one commit.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use iceberg::spec::Schema;
use tokio_util::sync::CancellationToken;

use super::completeness::{Held, holds_a_snapshot, holds_whole_history};
use super::forget::{check_can_forget, forget_unmasked};
use super::letters::remove_rebuilt;
use super::refold::Refold;
use super::swap::{Swap, SwapKind, epoch_of, key_property, write_rows};
use super::target::find_table_to_rewrite;
use crate::change::{Cause, Offsets};
use crate::config::{Config, Mode, Rules};
use crate::coordinator::{exclusion, shaping};
use crate::dead_letters::{DeadLetters, Failures, Place, check_are_stored, read_stored};
use crate::error::{Error, Result};
use crate::maintain::Work;
use crate::observe::TableStates;
use crate::source::{Input, View};
use crate::table::profile::{self, Profile};
use crate::table::state::State;
use crate::table::{NewFile, Table, Writer};
use crate::{changelog, stored_state, transform};

pub struct RebuildRequest<'a> {
    pub table: &'a str,
    pub dump: Option<&'a Path>,
    pub accept_loss: bool,
    pub shutdown: CancellationToken,
}

pub struct Rebuilt {
    pub table: Table,
    pub rows: u64,
    /// How many records are still dead letters, so that the table lacks their changes.
    pub bad_records: usize,
}

pub enum Refolded {
    /// The copy, which may take the table's place.
    Accepted(Box<Table>),
    /// The copy would lose rows that the user has not given up.
    Refused(Error),
}

/// A table that may be rebuilt.
pub struct Rebuilding {
    pub main: Table,
    pub profile: Profile,
    /// Those that the table stored at the start.
    pub rules: Option<Rules>,
    /// What the table stores of its excluded columns from then on.
    exclusions: HashMap<String, String>,
    /// The parts of its shaping that differ from those that its rows were made under.
    pub outdated: Vec<String>,
    /// The table's at the start. An erasure raises it.
    generation: u32,
    /// The table's at the start.
    epoch: u32,
    pub dead_letters: Option<DeadLetters>,
    /// The bad records that the fold has met.
    pub failures: Failures,
    /// Whether the fold has met a whole snapshot, which replaces all earlier changes.
    has_met_snapshot: bool,
}

impl Rebuilding {
    pub async fn open(config: &Config, name: &str) -> Result<Self> {
        let (mut main, profile) = find_table_to_rewrite(config, name).await?;
        // Without a route in the settings, the stored one holds.
        let routed =
            config.settings_for(&main.name, &profile.topics.iter().map(|topic| topic.as_str().into()).collect())?;
        if routed.shaping.route.is_some() {
            main = main.with_settings(&routed)?;
        }
        let exclusions = exclusion::examine(&main).await?;
        if let Err(error) = exclusions.check(&main) {
            return main.set_properties(exclusions.properties).await.and(Err(error));
        }
        let dead_letters = DeadLetters::new(config, main.catalog())?;
        let rules = profile::rules(main.metadata())?;
        let (outdated, generation) = (shaping::outdated_parts(&main).await?, main.generation());
        if transform::has_new_mask(&outdated, &transform::record(main.settings())?) {
            check_can_forget(&main).map_err(|error| error.at(format_args!("{} is unchanged", main.name)))?;
        }
        let (exclusions, failures) = (exclusions.properties, Failures::new());
        Ok(Self {
            epoch: epoch_of(&main),
            main,
            profile,
            rules,
            exclusions,
            outdated,
            generation,
            dead_letters,
            failures,
            has_met_snapshot: false,
        })
    }

    /// The copy follows the rules of the start. It could bring back a column that has been purged since.
    pub async fn check_rules(&mut self) -> Result<()> {
        self.main.refresh().await?;
        if profile::rules(self.main.metadata())? != self.rules {
            return Err(Error::stop(format!(
                "{} is unchanged: the table's settings have changed meanwhile; run `frazil rebuild` again",
                self.main.name
            )));
        }
        if self.main.generation() != self.generation {
            return Err(Error::stop(format!(
                "{} is unchanged: rows were erased meanwhile; run `frazil rebuild` again",
                self.main.name
            )));
        }
        Ok(())
    }

    /// The copy's rows as files of the table. An erasure since the start keeps them from being committed.
    pub async fn write_rows(&mut self, config: &Config, copy: &Table) -> Result<(Vec<NewFile>, Option<Schema>)> {
        let reshaped = transform::changed_columns(&self.outdated);
        let (files, schema) = write_rows(&mut self.main, copy, &reshaped, config.memory_limit / 16).await?;
        Ok((files.into_iter().map(|new| NewFile { generation: self.generation, ..new }).collect(), schema))
    }

    /// Writes all of the copy's rows, to take the place of the table's.
    pub async fn swap_for(&mut self, config: &Config, copy: &Table, view: &View) -> Result<Swap> {
        let has_whole_history = holds_whole_history(&self.main, view).unwrap_or(false);
        self.check_rules().await?;
        let (files, schema) = self.write_rows(config, copy).await?;
        Ok(Swap {
            files,
            schema,
            state: Self::state_of(copy, view).await?,
            written_with: vec![self.main.schema().clone()],
            properties: HashMap::from_iter(key_property(copy).map(|key| (profile::KEY.to_owned(), key.clone()))),
            planned_in: self.epoch,
            has_whole_history,
            kind: SwapKind::Rebuild,
        })
    }

    /// Folds the topics into a new copy of the table, and judges whether that has all of its rows.
    pub async fn fold(
        &mut self,
        refold: &Refold,
        input: Input,
        view: &View,
        limit: Option<Offsets>,
        request: &RebuildRequest<'_>,
    ) -> Result<Refolded> {
        let (main, profile) = (&self.main, &self.profile);
        let mut copy =
            refold.create(main, profile, &State::default(), &transform::changed_columns(&self.outdated)).await?;
        let may_be_compacted = input.may_be_compacted().await?;
        // Each shard stores them, since a registry may lack a schema while only one of them runs.
        let dead_letters = self.dead_letters.take();
        self.failures = refold.fold_source(&mut copy, input, limit, dead_letters, &request.shutdown).await?;
        // A copy never waits, and counts what the topic leaves undecided.
        let mut undecided = copy.state()?.losses;
        let was_answered = |cause: Cause| {
            cause == Cause::MissingRows
                && (main.settings().resnapshot.is_some()
                    || main.state().is_ok_and(|own| own.losses.contains_key(&cause)))
        };
        undecided.retain(|cause, _| !main.settings().accepts(*cause) && !was_answered(*cause));
        let held = Held {
            whole_history: holds_whole_history(main, view).unwrap_or(false),
            snapshot: holds_a_snapshot(&copy, view).await?,
            // A table that was never written has nothing to lose to compaction.
            may_be_compacted: may_be_compacted && main.head().is_some(),
            lacks_values: copy.state()?.losses.contains_key(&Cause::UnavailableValue),
            may_lack_snapshot_rows: !self.failures.is_empty() && view.all_starts().iter().any(|(_, start)| start > 0),
        };
        self.has_met_snapshot = held.snapshot;
        let keeps_history = profile.mode == Mode::Append || profile.keeps_versions || main.settings().soft_deletes;
        if let Some(loss) = held.loss(keeps_history).filter(|_| !request.accept_loss) {
            return Ok(Refolded::Refused(Error::stop(format!("{} is unchanged: {loss}", main.name))));
        }
        if let Some((cause, count)) = undecided.first_key_value().filter(|_| !request.accept_loss) {
            let remedy = match cause {
                Cause::DuplicateKey => "Set the table's `key` to unique columns, or key = []".to_owned(),
                _ if !cause.is_healed_by_snapshot() => format!("Set accept = [\"{cause}\"]"),
                _ => "Have Debezium take a new snapshot, and rebuild with resnapshot = \"replace\"".to_owned(),
            };
            let refusal = Error::stop(format!(
                "{} is unchanged: its topic does not decide its rows ({count} times {cause}). {remedy}; or pass --accept-loss",
                main.name
            ));
            return Ok(Refolded::Refused(refusal));
        }
        Ok(Refolded::Accepted(Box::new(copy)))
    }

    /// The copy's state, as the main table is to have it.
    pub async fn state_of(copy: &Table, view: &View) -> Result<State> {
        let expanded = stored_state::expand(copy, copy.state()?).await?;
        let mut state = State { applied: None, fold_id: None, topic_ids: view.topic_ids(), ..expanded };
        // The copy has been compared with each snapshot that has ended, and the new changelog will not have those.
        for snapshot in state.fold.values_mut().filter_map(|memory| memory.snapshot.as_mut()) {
            snapshot.is_pending &= !snapshot.awaits_comparison();
        }
        state.offsets.raise_to(&view.all_starts());
        Ok(state)
    }

    /// Returns the table, and how many rows it has now.
    pub async fn commit(mut self, config: &Config, mut swap: Swap) -> Result<(Table, u64)> {
        let checked = check_are_stored(config, self.main.catalog(), &self.failures).await;
        if let Err(error) = checked.and(self.check_rules().await) {
            self.main.delete_files(swap.files().iter().map(|new| new.file.file_path().to_owned()).collect()).await?;
            return Err(error);
        }
        let mut main = self.main;
        swap.state.shaping = transform::record(main.settings())?;
        if transform::has_new_mask(&self.outdated, &swap.state.shaping) {
            swap.properties.insert(profile::PURGE_DUE.into(), "true".into());
        }
        main.set_properties(self.exclusions).await?;
        main.refresh().await?;
        main.commit(&mut swap).await?;
        if self.profile.mode == Mode::Upsert {
            let loaded = changelog::load(&main).await?;
            changelog::open(&mut main, loaded).await?;
        }
        forget_unmasked(config, &mut main, &self.profile, &mut Work::default()).await?;
        TableStates::new(Some(&config.state_dir)).forget_stop(&main.name);
        Ok((main, swap.files.iter().map(|new| new.file.record_count()).sum()))
    }
}

pub async fn rebuild_table(config: &Config, request: &RebuildRequest<'_>) -> Result<Rebuilt> {
    let mut own = Rebuilding::open(config, request.table).await?;
    let mut refold = Refold::new(config, &own.main, &own.profile).await?;
    let check = read_stored(config, own.main.catalog()).await.map(|letters| refold.compare_with(&letters));
    let (input, view) = refold.open_source(request.dump).await?;
    let copy = match own.fold(&refold, input, &view, None, request).await? {
        Refolded::Accepted(copy) => copy,
        Refolded::Refused(refusal) => return Err(refusal),
    };
    let swap = own.swap_for(config, &copy, &view).await?;
    let (until, has_met_snapshot) = (swap.state.offsets.clone(), own.has_met_snapshot);
    let mut unsettled: BTreeSet<Place> = own.failures.keys().cloned().collect();
    let bad_records = unsettled.len();
    let (mut table, rows) = own.commit(config, swap).await?;
    // Where no loss was accepted, a snapshot has replaced the changes that Kafka no longer has.
    let from = if request.accept_loss { view.all_starts() } else { Offsets::default() };
    let removal = async {
        // Nothing but a snapshot settles a letter from before its topic was recreated.
        unsettled.extend(check?.recreated().into_iter().filter(|_| !has_met_snapshot));
        remove_rebuilt(config, &mut table, (&from, &until), &unsettled).await
    };
    let removed = removal.await;
    removed.map_err(|error| error.at(format_args!("{} is rebuilt, but its dead letters all stay", table.name)))?;
    Ok(Rebuilt { table, rows, bad_records })
}
