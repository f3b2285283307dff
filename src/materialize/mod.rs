//! The materializer: it folds a changelog's events into the rows of its main table.
//!
//! A cut is an offset for each partition. To fold is to reduce the events before a cut to the rows that they leave.
//! This module uses the catalog and the storage, and keeps the key index in the state directory. It never contacts
//! Kafka.
//!
//! Rows, deletes and the cut are committed in one snapshot, and only on the head that they were computed from. Events
//! apply by offset within a partition, and in the source database's order across partitions. Where the stream does not
//! decide a row, the folds go on and are staged, and all are committed together once nothing is in doubt. The key index,
//! the staged changes and the cached changelog files are only caches: losing them costs time and changes no result.

mod advance;
pub mod answers;
mod append;
mod assemble;
mod backlog;
mod buckets;
mod commit;
mod conclude;
mod cut;
pub mod deletes;
mod doubts;
mod entries;
#[cfg(test)]
mod examples;
mod expired;
mod fold;
mod follow_up;
mod history;
mod index;
mod index_budget;
mod key_bounds;
mod key_history;
mod keyed;
mod keyless;
mod late;
mod late_versions;
mod lineage;
mod location;
mod migrate;
mod needed;
mod order;
mod outcome;
mod parent_table;
mod progress;
mod ranks;
mod replays;
mod resnapshot;
mod round;
mod run;
mod run_directory;
mod schema_diff;
mod shard;
mod shared_keys;
mod shared_rows;
mod shifted_keys;
mod snapshots;
mod sources;
mod stored_rows;
mod substitutes;
mod transitions;
mod unexplained;
mod version_events;
mod versioned;
mod versions;
mod wait;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use self::backlog::{Backlog, Limits};
use self::follow_up::FollowUp;
use self::index::KeyIndex;
pub use self::index::{Identity, identity, index_before_commit};
pub use self::index_budget::IndexBudget;
use self::lineage::RowIds;
pub use self::outcome::StepOutcome;
use self::progress::{Inputs, Progress};
pub use self::run_directory::directory_of as index_directory;
pub use self::wait::Wait;
use crate::change::schema::can_identify;
use crate::change::{Offsets, TypeSource};
use crate::changelog::{self, FileCache};
use crate::config::{DeleteFormat, Mode, TableSettings};
use crate::coordinator::setup::check_settings;
use crate::error::Result;
use crate::stored_state;
use crate::table::evolve::Evolution;
use crate::table::profile::Profile;
use crate::table::state::{PointMark, State};
use crate::table::{Altered, Edit, LiveRows, Table, fits_no_type};

const MAX_REFOLDS: u32 = 3;

/// A table's part in its group's next point.
pub struct Target {
    pub cut: Offsets,
    pub mark: PointMark,
}

pub struct Materializer {
    pub main: Table,
    changelog: Option<Table>,
    until: Option<Offsets>,
    original: Option<Table>,
    /// With one, it folds exactly that far, and leaves the commit to the caller.
    pub target: Option<Target>,
    /// The edit for that commit, until the caller takes it.
    prepared: Option<(Option<Edit>, FollowUp)>,
    /// Whether the table has a changelog even in append mode.
    is_in_group: bool,
    settings: Arc<TableSettings>,
    index: Option<KeyIndex>,
    index_budget: Arc<IndexBudget>,
    row_ids: RowIds,
    backlog: Backlog,
    /// The last committed state with its fold memory filled in, so that the state table need not be read again.
    expanded: Option<State>,
    /// How far the folds have got beyond the last commit.
    progress: Option<Progress>,
    /// How often that was begun again since then, for a provisional doubt.
    refolds: u32,
    /// How long a doubt may wait for events that are on their way, before it counts as a wait.
    patience: Duration,
    /// Whether partitions may have events that the source does not show, as those of a dump may.
    is_partial: bool,
    /// Whether unexplained events or a snapshot without an end may be remembered, which only the expanded state shows.
    may_have_open_questions: bool,
    /// Inferred columns for which the main table holds an integer that a double cannot represent exactly.
    inexact: BTreeSet<String>,
}

/// The delete format that is written, which differs from the configured one where the table cannot use that.
pub fn effective_format(table: &Table, profile: &Profile) -> Result<DeleteFormat> {
    let fits_equality = !profile.key.is_empty()
        && !profile.keeps_versions
        && table.columns()?.iter().all(|column| !profile.key.contains(&column.name) || can_identify(&column.kind));
    Ok(match profile.deletes {
        // An equality delete cannot remove one of two equal rows or of a key's versions, nor name a float.
        DeleteFormat::Equality if !fits_equality => DeleteFormat::Rewrite,
        // Someone has upgraded the table meanwhile.
        DeleteFormat::Position if table.is_version_3() => DeleteFormat::Vector,
        format => format,
    })
}

impl Materializer {
    pub fn new(main: Table, index_budget: Arc<IndexBudget>) -> Self {
        Self {
            settings: main.settings().clone(),
            main,
            changelog: None,
            until: None,
            original: None,
            target: None,
            prepared: None,
            is_in_group: false,
            index: None,
            index_budget,
            row_ids: RowIds::default(),
            backlog: Backlog::default(),
            expanded: None,
            progress: None,
            refolds: 0,
            patience: Duration::ZERO,
            is_partial: false,
            may_have_open_questions: true,
            inexact: BTreeSet::new(),
        }
    }

    /// Folds another table's changelog up to `until`, and changes nothing in it.
    pub fn replaying(self, original: Table, changelog: Table, until: Offsets) -> Self {
        Self { original: Some(original), changelog: Some(changelog), until: Some(until), ..self }
    }

    /// Takes the events that this process has just flushed from memory, and not from their files.
    pub fn fed_by(self, file_cache: Arc<FileCache>) -> Self {
        Self { backlog: Backlog::new(file_cache), ..self }
    }

    /// `is_partial` says that a partition which is read to its end may still lack older events.
    pub fn with_patience(self, patience: Duration, is_partial: bool) -> Self {
        Self { patience, is_partial, ..self }
    }

    pub fn in_group(self, is_in_group: bool) -> Self {
        Self { is_in_group, ..self }
    }

    fn may_commit_at(&self, cut: &Offsets) -> bool {
        self.target.as_ref().is_none_or(|target| cut.covers(&target.cut))
    }

    /// Gives the staged changes up, and deletes their files.
    pub async fn unstage(&mut self) {
        self.drop_prepared().await;
        let Some(progress) = self.progress.take() else { return };
        self.index.take_if(|_| progress.staged.is_in_index);
        // What is left is an orphan.
        let _ = self
            .main
            .delete_files(progress.staged.added.iter().map(|new| new.file.file_path().to_owned()).collect())
            .await;
    }

    pub fn release_history(&mut self, allowed_bytes: usize) {
        for table in self.changelog.iter_mut().chain([&mut self.main]) {
            table.release_history(allowed_bytes);
        }
    }

    /// Loads the main table again, and returns its changelog if it has one.
    pub async fn refresh(&mut self) -> Result<Option<Table>> {
        self.main.refresh().await?;
        self.refresh_changelog().await.inspect(|changelog| self.changelog.clone_from(changelog))
    }

    async fn refresh_changelog(&mut self) -> Result<Option<Table>> {
        match self.changelog.take() {
            Some(changelog) if self.until.is_some() => Ok(Some(changelog)),
            Some(mut changelog) => changelog.refresh().await.map(|()| Some(changelog)),
            None => changelog::load(&self.main).await,
        }
    }

    /// Makes at most one commit. A partition holds the cut back while its changelog ends before `kafka_ends`.
    pub async fn step(&mut self, kafka_ends: &Offsets, budget_bytes: usize) -> Result<StepOutcome> {
        let outcome = match self.prepare().await {
            Ok(Ok((changelog, profile))) => self.fold(changelog, profile, kafka_ends, budget_bytes).await,
            Ok(Err(outcome)) => Ok(outcome),
            Err(error) => return Err(error),
        };
        // A fold that failed may have changed the staged rows halfway.
        if matches!(outcome, Err(_) | Ok(StepOutcome::Conflict)) {
            self.unstage().await;
        }
        outcome
    }

    /// Brings the table's columns and delete files in line. Where that takes a commit, or there is no changelog to
    /// fold, the step ends with that outcome.
    async fn prepare(&mut self) -> Result<Result<(Table, Profile), StepOutcome>> {
        self.main.refresh().await?;
        self.settings = self.main.settings().clone();
        let has_changelog = |profile: &Profile| profile.mode == Mode::Upsert || self.is_in_group;
        let Some(mut profile) = Profile::of(self.main.metadata())?.filter(has_changelog) else {
            return Ok(Err(StepOutcome::Idle));
        };
        profile.key = profile.renamed_key(&self.settings);
        let Some(mut changelog) = self.refresh_changelog().await? else { return Ok(Err(StepOutcome::Idle)) };
        // The changelog's columns are found by name, so they must be renamed before the main table's are.
        if self.until.is_none()
            && self.settings.renamed.keys().any(|old| changelog.schema().field_by_name(old).is_some())
        {
            let renamed = Evolution::new(changelog.columns()?, &self.settings.renamed);
            return match changelog.alter(&renamed, &self.settings, &|_| false).await? {
                Altered::Inexact(column) => Err(fits_no_type(&column)),
                altered => Ok(Err(altered.into())),
            };
        }
        self.changelog = Some(changelog.clone());
        // Starting a new changelog is the coordinator's job.
        if !changelog.state().is_ok_and(|log| self.main.state().is_ok_and(|main| changelog::continues(&log, &main))) {
            return self.main.state().map(|_| Err(StepOutcome::Idle));
        }
        if let Some(step) = self.follow_schema(&changelog, &profile.key).await? {
            return Ok(Err(step));
        }
        let format = effective_format(&self.main, &profile)?;
        if self.settings.deletes.is_some()
            && profile.mode == Mode::Upsert
            && self.main.contents().await?.deletes().any(|delete| delete.delete_format() != Some(format))
        {
            return self.convert(format).await.map(Err);
        }
        Ok(Ok((changelog, profile)))
    }

    async fn fold(
        &mut self,
        changelog: Table,
        profile: Profile,
        kafka_ends: &Offsets,
        budget_bytes: usize,
    ) -> Result<StepOutcome> {
        let mut ends = self.until.clone().map_or_else(|| changelog.state().map(|log| log.offsets), Ok)?;
        if let Some(target) = &self.target {
            // A changelog that has started anew lacks events that the point was chosen by.
            if !ends.covers(&target.cut) {
                return Ok(StepOutcome::Conflict);
            }
            ends = target.cut.clone();
        }
        let refolds =
            self.refolds < MAX_REFOLDS && self.progress.as_ref().is_some_and(|own| own.is_worth_refolding(&ends));
        self.refolds += u32::from(refolds);
        if refolds || self.progress.as_ref().is_some_and(|own| !own.still_holds(&self.main, &changelog, &ends)) {
            self.unstage().await;
        }
        if self.progress.is_none() {
            let state = self.main.state()?;
            if state.offsets.covers(&ends) && !self.may_have_open_questions {
                return Ok(StepOutcome::Idle);
            }
            let known = self.expanded.take().filter(|known| state.fold_id.is_some() && known.fold_id == state.fold_id);
            let state = match known {
                Some(known) => State { fold: known.fold, ..state },
                None => stored_state::expand(&self.main, state).await?,
            };
            self.progress = Some(Progress::new(state, &self.main, &changelog));
        }
        let Some(mut progress) = self.progress.take() else { return Ok(StepOutcome::Idle) };
        let outcome = async {
            let key = transitions::followed_key(&progress.state.fold, &self.settings).unwrap_or(profile.key.clone());
            let profile = Profile { key, ..profile };
            let format = effective_format(&self.main, &profile)?;
            let inputs = Inputs::load(&self.main, changelog, profile, format, budget_bytes).await?;
            if !progress.state.offsets.covers(&ends) {
                check_settings(&self.settings, &inputs.profile, &inputs.columns)?;
                let topics_are_disjoint = self.settings.keyed_by_topic();
                let limits = Limits { ends: &ends, kafka_ends, budget_bytes, topics_are_disjoint };
                if let Some(cut) =
                    self.backlog.next_cut(&inputs.changelog, &progress.state, &inputs.columns, &limits).await?
                {
                    match self.advance(&inputs, &mut progress, cut).await? {
                        Some(outcome) => return Ok(outcome),
                        None => return self.conclude(&inputs, &mut progress, &ends, kafka_ends, true).await,
                    }
                }
            }
            self.conclude(&inputs, &mut progress, &ends, kafka_ends, false).await
        }
        .await;
        progress.written_with = self.main.schema().clone();
        self.progress = Some(progress).filter(|progress| !progress.is_spent);
        outcome
    }

    /// Gives the main table the changelog's columns. None if it has them already.
    async fn follow_schema(&mut self, changelog: &Table, key: &[String]) -> Result<Option<StepOutcome>> {
        let mut incoming = Evolution::new(changelog::row_columns(changelog)?, &self.settings.renamed).columns;
        let own = self.main.columns()?;
        incoming.retain(|column| {
            !self.settings.exclude.contains(&column.name) || own.iter().any(|own| own.name == column.name)
        });
        for column in &mut incoming {
            if self.settings.column_types.get(&column.name).is_some_and(|setting| setting.kind == column.kind) {
                column.type_source = TypeSource::Configured;
            }
        }
        let mut evolution = Evolution::new(own, &self.settings.renamed);
        let key_kinds = |evolution: &Evolution| {
            evolution
                .columns
                .iter()
                .filter(|column| key.contains(&column.name))
                .map(|column| column.kind.clone())
                .collect::<Vec<_>>()
        };
        let before = key_kinds(&evolution);
        evolution.widen_for(&incoming, &self.inexact)?;
        // DuckDB fails on equality deletes whose key is narrower than the table's, so they go before the key widens.
        if key_kinds(&evolution) != before
            && self
                .main
                .contents()
                .await?
                .deletes()
                .any(|delete| delete.delete_format() == Some(DeleteFormat::Equality))
        {
            return self.convert(DeleteFormat::Rewrite).await.map(Some);
        }
        let schema_id = self.main.schema().schema_id();
        // An adopted table's required columns stay so until a null comes.
        match self.main.alter(&evolution, &self.settings, &|_| false).await? {
            Altered::Done if self.main.schema().schema_id() == schema_id => Ok(None),
            Altered::Inexact(column) if !self.inexact.insert(column.clone()) => Err(fits_no_type(&column)),
            altered => Ok(Some(altered.into())),
        }
    }

    async fn convert(&mut self, format: DeleteFormat) -> Result<StepOutcome> {
        tracing::info!(table = %self.main.name, "table {}: converting its deletes to {format}", self.main.name);
        let live = LiveRows::load(&self.main, &self.main.contents().await?).await?;
        let mut edit = deletes::convert(&self.main, &live, format).await?;
        edit.state = self.main.state()?;
        Ok(self.main.commit_on_head(edit).await?.map_or(StepOutcome::Conflict, |_| StepOutcome::DeletesConverted))
    }
}
