//! The materializer: it folds a changelog's events into the rows of its main table.
//!
//! A cut is an offset for each partition. To fold is to reduce the events before a cut to the rows that they leave.
//! This module uses the catalog and the storage, and spills the key index to the state directory. It never contacts
//! Kafka.
//!
//! Rows, deletes and the cut are committed in one snapshot, and only on the head that they were computed from. Events
//! apply by offset within a partition, and in the source database's order across partitions. The key index and the
//! cached changelog files are only caches: losing them costs time and changes no result.

mod assemble;
mod backlog;
mod cut;
pub mod deletes;
mod entries;
#[cfg(test)]
mod examples;
mod fold;
mod history;
mod index;
mod keyed;
mod keyless;
mod lineage;
mod location;
mod needed;
mod order;
mod round;
mod spill;
mod substitutes;

use std::collections::BTreeSet;
use std::sync::Arc;

use self::backlog::{Backlog, Cut, Limits};
pub use self::entries::IndexBudget;
pub use self::index::Identity;
use self::index::KeyIndex;
use self::lineage::RowIds;
use self::round::Round;
pub use self::round::placeholder_warning;
use crate::change::schema::can_identify;
use crate::change::{Column, Offsets, TopicPartition, TypeSource};
use crate::changelog::{self, FileCache};
use crate::config::{DeleteFormat, Mode, TableSettings};
use crate::coordinator::setup::check_settings;
use crate::error::Result;
use crate::safeguard::Safeguard;
use crate::stored_state;
use crate::table::evolve::Evolution;
use crate::table::profile::Profile;
use crate::table::state::State;
use crate::table::{Altered, LiveRows, Table, fits_no_type};

/// What one step of the materializer did.
#[derive(Debug, PartialEq)]
pub enum StepOutcome {
    /// Rows, deletes and the cut were committed. Each warning comes with its count.
    CutApplied { warnings: Vec<(String, u64)> },
    /// The table or its changelog took the columns that the next cut needs.
    SchemaChanged,
    /// The table's delete files were replaced by those of another format.
    DeletesConverted,
    /// A column's stored values do not fit the type that was tried. Nothing was committed, and the next step tries
    /// another.
    TypeRejected,
    /// Someone else committed first.
    Conflict,
    /// Changes wait for this partition to catch up.
    Held(TopicPartition),
    /// The changelog is applied.
    Idle,
}

impl StepOutcome {
    pub fn has_committed(&self) -> bool {
        matches!(self, Self::CutApplied { .. } | Self::SchemaChanged | Self::DeletesConverted)
    }

    /// Whether another step should follow at once.
    pub fn leaves_work(&self) -> bool {
        !matches!(self, Self::Held(_) | Self::Idle)
    }
}

impl From<Altered> for StepOutcome {
    fn from(altered: Altered) -> Self {
        match altered {
            Altered::Done => Self::SchemaChanged,
            Altered::Inexact(_) => Self::TypeRejected,
            Altered::Conflict => Self::Conflict,
        }
    }
}

pub struct Materializer {
    pub main: Table,
    changelog: Option<Table>,
    until: Option<Offsets>,
    original: Option<Table>,
    settings: Arc<TableSettings>,
    index: Option<KeyIndex>,
    index_budget: Arc<IndexBudget>,
    row_ids: RowIds,
    backlog: Backlog,
    /// The last committed state with its fold memory filled in, so that the state table need not be read again.
    expanded: Option<State>,
    /// Inferred columns for which the main table holds an integer that a double cannot represent exactly.
    inexact: BTreeSet<String>,
}

/// The columns that identify a row: the key's, or all of the source's.
pub fn identity(columns: &[Column], key: &[String], settings: &TableSettings) -> Identity {
    let is_metadata = |column: &Column| settings.metadata_columns.iter().any(|fact| fact.column_name() == column.name);
    let places: Vec<usize> = (0..columns.len())
        .filter(|at| if key.is_empty() { !is_metadata(&columns[*at]) } else { key.contains(&columns[*at].name) })
        .collect();
    Identity { columns: places.iter().map(|at| columns[*at].clone()).collect(), places, is_key: !key.is_empty() }
}

/// The delete format that is written, which differs from the configured one where the table cannot use that.
pub fn effective_format(table: &Table, profile: &Profile) -> Result<DeleteFormat> {
    let fits_equality = !profile.key.is_empty()
        && table.columns()?.iter().all(|column| !profile.key.contains(&column.name) || can_identify(&column.kind));
    Ok(match profile.deletes {
        // An equality delete cannot remove one of two equal rows, nor name a float.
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
            index: None,
            index_budget,
            row_ids: RowIds::default(),
            backlog: Backlog::default(),
            expanded: None,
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

    pub fn release_history(&mut self, allowed_bytes: usize) {
        for table in self.changelog.iter_mut().chain([&mut self.main]) {
            table.release_history(allowed_bytes);
        }
    }

    /// Makes at most one commit. A partition holds the cut back while its changelog ends before `kafka_ends`.
    pub async fn step(&mut self, kafka_ends: &Offsets, budget_bytes: usize) -> Result<StepOutcome> {
        self.main.refresh().await?;
        self.settings = self.main.settings().clone();
        let Some(mut profile) = Profile::of(self.main.metadata())?.filter(|profile| profile.mode == Mode::Upsert)
        else {
            return Ok(StepOutcome::Idle);
        };
        profile.key = profile.renamed_key(&self.settings);
        let changelog = match self.changelog.take() {
            Some(changelog) if self.until.is_some() => Some(changelog),
            Some(mut changelog) => changelog.refresh().await.map(|()| Some(changelog))?,
            None => changelog::load(&self.main).await?,
        };
        let Some(mut changelog) = changelog else { return Ok(StepOutcome::Idle) };
        // The changelog's columns are found by name, so they must be renamed before the main table's are.
        if self.until.is_none()
            && self.settings.renamed.keys().any(|old| changelog.schema().field_by_name(old).is_some())
        {
            let renamed = Evolution::new(changelog.columns()?, &self.settings.renamed);
            return match changelog.alter(&renamed, &self.settings, &|_| false).await? {
                Altered::Inexact(column) => Err(fits_no_type(&column)),
                altered => Ok(altered.into()),
            };
        }
        self.changelog = Some(changelog.clone());
        // Starting a new changelog is the coordinator's job.
        if !changelog.state().is_ok_and(|log| self.main.state().is_ok_and(|main| changelog::continues(&log, &main))) {
            return self.main.state().map(|_| StepOutcome::Idle);
        }
        if let Some(step) = self.follow_schema(&changelog, &profile.key).await? {
            return Ok(step);
        }
        let format = effective_format(&self.main, &profile)?;
        if self.settings.deletes.is_some()
            && self.main.contents().await?.deletes().any(|delete| delete.delete_format() != Some(format))
        {
            return self.convert(format).await;
        }
        let (state, columns) = (self.main.state()?, self.main.columns()?);
        let ends = self.until.clone().map_or_else(|| changelog.state().map(|log| log.offsets), Ok)?;
        if state.offsets.covers(&ends) {
            return Ok(StepOutcome::Idle);
        }
        check_settings(&self.settings, &profile, &columns)?;
        let state = match self.expanded.take().filter(|known| state.fold_id.is_some() && known.fold_id == state.fold_id)
        {
            Some(known) => State { fold: known.fold, ..state },
            None => stored_state::expand(&self.main, state).await?,
        };
        let limits =
            Limits { ends: &ends, kafka_ends, budget_bytes, topics_are_disjoint: self.settings.keyed_by_topic() };
        match self.backlog.next_cut(&changelog, &state, &columns, &limits).await? {
            Some(cut) => self.apply(&changelog, &profile, state, cut, budget_bytes).await,
            None => {
                self.expanded = Some(state);
                let lagging = kafka_ends.iter().find(|(at, end)| ends.get(at) < Some(*end));
                Ok(lagging.map_or(StepOutcome::Idle, |(at, _)| StepOutcome::Held(at)))
            }
        }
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

    /// Makes optional those required columns for which the events bring a null. None if there are none.
    async fn make_optional(&mut self, cut: &Cut, columns: &[Column], key: &[String]) -> Result<Option<Altered>> {
        let (window, fields) = (&cut.window, self.main.schema().as_struct().fields());
        let has_null = |column: usize| {
            let mut rows = window
                .events
                .iter()
                .zip(&window.places)
                .filter(|(event, _)| event.op.writes_row() || self.settings.soft_deletes);
            rows.any(|(_, (batch, row))| window.batches[*batch][column].is_null(*row))
        };
        let nullable: Vec<&str> = (0..columns.len())
            .filter(|at| fields[*at].required && !key.contains(&columns[*at].name) && has_null(*at))
            .map(|at| columns[at].name.as_str())
            .collect();
        if nullable.is_empty() {
            return Ok(None);
        }
        let evolution = Evolution { columns: columns.to_vec(), ..Evolution::default() };
        self.main.alter(&evolution, &self.settings, &|name| nullable.contains(&name)).await.map(Some)
    }

    async fn apply(
        &mut self,
        changelog: &Table,
        profile: &Profile,
        mut state: State,
        mut cut: Cut,
        budget_bytes: usize,
    ) -> Result<StepOutcome> {
        let (columns, contents) = (self.main.columns()?, self.main.contents().await?);
        if let Some(altered) = self.make_optional(&cut, &columns, &profile.key).await? {
            return Ok(altered.into());
        }
        let identity = identity(&columns, &profile.key, &self.settings);
        let format = effective_format(&self.main, profile)?;
        self.index.take_if(|index| !index.serves(&identity));
        if self.index.is_none() && contents.data().next().is_none() && format != DeleteFormat::Equality {
            self.index = Some(KeyIndex::new(identity.clone(), &self.index_budget));
        }
        if let Some(index) = &mut self.index {
            index.identity = identity.clone();
            if Safeguard::IndexCatchUp.holds() {
                index.catch_up(&self.main, &contents).await?;
            }
        }
        let mut round = Round {
            table: &self.main,
            changelog,
            original: self.original.as_ref(),
            contents: &contents,
            settings: &self.settings,
            profile,
            columns: &columns,
            identity: &identity,
            format,
            cut: &state.offsets,
            memory: &mut state.fold,
            index: &mut self.index,
            index_budget: &self.index_budget,
            row_ids: &mut self.row_ids,
            budget_bytes,
        };
        let mut draft = if identity.is_key {
            round.apply_keyed(&mut cut.window).await?
        } else {
            round.apply_keyless(&mut cut.window).await?
        };
        drop(cut.window);
        let (applied, topic_ids) = (Some((changelog.metadata().uuid(), cut.applied)), changelog.state()?.topic_ids);
        let state = State { offsets: cut.offsets, applied, topic_ids, ..state };
        draft.edit.state = stored_state::bound(&self.main, state.clone()).await?;
        let Some(landed) = self.main.commit_on_head(draft.edit).await? else { return Ok(StepOutcome::Conflict) };
        self.backlog.release(cut.applied);
        self.expanded = landed.edit.state.fold_id.clone().map(|id| State { fold_id: Some(id), ..state });
        if let Some(index) = &mut self.index {
            index.accept(&landed, &draft.deleted, draft.written, &draft.gone)?;
        }
        Ok(StepOutcome::CutApplied { warnings: draft.warnings })
    }
}
