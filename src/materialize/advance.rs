//! Takes the folds one cut further: it carries out a transition, or folds the events before the next one.

use super::backlog::Cut;
use super::index::KeyIndex;
use super::progress::{Inputs, Progress};
use super::round::Round;
use super::schema_diff::ColumnChange;
use super::transitions::{self, Transition};
use super::{Materializer, StepOutcome, append, fits_no_type, order, sources, versioned};
use crate::change::{Column, ColumnType, Event, Flag};
use crate::changelog::{self, Window};
use crate::config::{DeleteFormat, Mode, SOURCE_TABLE_COLUMN};
use crate::error::{Error, Result};
use crate::safeguard::Safeguard;
use crate::table::Altered;
use crate::table::evolve::Evolution;

impl Materializer {
    /// Also brings the key index up to date.
    pub(super) async fn round<'a>(&'a mut self, inputs: &'a Inputs, progress: &'a mut Progress) -> Result<Round<'a>> {
        let Inputs { changelog, profile, schemas, contents, columns, identity, format, budget_bytes } = inputs;
        if progress.staged.is_in_index {
            let index = self.index.as_mut().ok_or_else(|| Error::stale("its staged changes were lost"))?;
            index.rekey(&self.main, identity).await?;
        } else {
            self.index.take_if(|index| !index.serves(&self.main, identity));
            if self.index.is_none() && contents.data().next().is_none() && *format != DeleteFormat::Equality {
                self.index = Some(KeyIndex::new(&self.main, identity.clone(), &self.index_budget));
            }
            if let Some(index) = &mut self.index {
                index.identity = identity.clone();
                if Safeguard::IndexCatchUp.holds() {
                    index.catch_up(&self.main, contents).await?;
                }
            }
        }
        Ok(Round {
            table: &self.main,
            changelog,
            original: self.original.as_ref(),
            contents,
            settings: &self.settings,
            profile,
            schemas,
            columns,
            identity,
            format: *format,
            cut: &progress.state.offsets,
            memory: &mut progress.state.fold,
            staged: &mut progress.staged,
            index: &mut self.index,
            index_budget: &self.index_budget,
            row_ids: &mut self.row_ids,
            budget_bytes: *budget_bytes,
            must_stage: false,
        })
    }

    /// None where the cut was folded and staged, which leaves it open whether to commit.
    pub(super) async fn advance(
        &mut self,
        inputs: &Inputs,
        progress: &mut Progress,
        mut cut: Cut,
    ) -> Result<Option<StepOutcome>> {
        if let Some(outcome) = self.make_optional(&self.columns_with_nulls(&cut.window, inputs), inputs).await? {
            return Ok(Some(outcome));
        }
        progress.has_caught_up = false;
        if inputs.profile.mode == Mode::Append {
            append::stage(&self.main, &cut.window, &mut progress.staged).await?;
            progress.reach(cut.offsets, cut.applied, &inputs.changelog);
            return Ok(None);
        }
        if inputs.profile.keeps_versions {
            let most = versioned::most_events(&inputs.contents, inputs.budget_bytes);
            if let Some(events) = cut.window.by_topic().into_values().find(|events| events.len() > most) {
                let order = order::merge(&cut.window.events, events.into_iter());
                cut.end_before(&order[most..], &progress.state, &inputs.changelog);
            }
        }
        let context = transitions::Context {
            schemas: &inputs.schemas,
            settings: &self.settings.clone(),
            key: &inputs.profile.key,
        };
        let mut later = Vec::new();
        for mut events in cut.window.by_topic().into_values() {
            // A tombstone has only Kafka's later time, which would hold its partition back.
            events.retain(|at| !order::follows_delete(&cut.window.events, *at));
            let (count, topic) = (events.len(), &cut.window.events[events[0]].at.topic);
            let first = progress.state.fold.entry(topic.clone()).or_default();
            if first.source.is_none() && events.iter().any(|at| cut.window.events[*at].source.is_some()) {
                let may_be_its_own = !self.settings.keyed_by_topic() || !first.partitions.is_empty();
                first.has_older_rows = may_be_its_own && inputs.contents.data().next().is_some();
            }
            let Some((transition, rest)) = context.walk(&cut.window.events, events, &mut progress.state.fold) else {
                continue;
            };
            if rest.len() == count {
                return self.carry_out(transition, &cut.window.events[rest[0]], inputs, progress).await.map(Some);
            }
            later.extend(rest);
        }
        if !later.is_empty() {
            cut.end_before(&later, &progress.state, &inputs.changelog);
        }
        let (mut expired, is_dump) = (std::mem::take(&mut progress.state.expired), self.is_partial);
        let must_stage = !self.may_commit_at(&cut.offsets);
        let mut round = Round { must_stage, ..self.round(inputs, progress).await? };
        round.drop_unidentified(&mut cut.window)?;
        round.check_start(&cut.window, &mut expired, is_dump).await?;
        let mut draft = match inputs.identity.is_key {
            true if inputs.profile.keeps_versions => round.apply_versioned(&mut cut.window).await?,
            true => round.apply_keyed(&mut cut.window).await?,
            false => round.apply_keyless(&mut cut.window).await?,
        };
        drop(cut.window);
        let draft = match draft.deletes.take() {
            Some(deletes) => Some((draft, deletes)),
            None => round.stage(draft).await.map(|_| None)?,
        };
        progress.state.expired = expired;
        progress.reach(cut.offsets, cut.applied, &inputs.changelog);
        match draft {
            Some((draft, deletes)) => self.commit_draft(inputs, progress, draft, deletes).await.map(Some),
            None => Ok(None),
        }
    }

    /// The required columns for which the events bring a null.
    fn columns_with_nulls(&self, window: &Window, inputs: &Inputs) -> Vec<String> {
        let (columns, fields) = (&inputs.columns, self.main.schema().as_struct().fields());
        let has_null = |column: usize| {
            let rows = window.events.iter().zip(&window.places);
            let keeps_deletes = self.settings.soft_deletes || inputs.profile.mode == Mode::Append;
            let mut rows =
                rows.filter(|(event, _)| !event.has(Flag::LeftOut) && (event.op.writes_row() || keeps_deletes));
            rows.any(|(_, (batch, row))| window.batches[*batch][column].is_null(*row))
        };
        let is_checked = |at: &usize| fields[*at].required && !inputs.profile.key.contains(&columns[*at].name);
        (0..columns.len()).filter(is_checked).filter(|at| has_null(*at)).map(|at| columns[at].name.clone()).collect()
    }

    /// None if those columns are optional already.
    async fn make_optional(&mut self, names: &[String], inputs: &Inputs) -> Result<Option<StepOutcome>> {
        if !names.iter().any(|name| self.main.schema().field_by_name(name).is_some_and(|field| field.required)) {
            return Ok(None);
        }
        let evolution = Evolution { columns: inputs.columns.clone(), ..Evolution::default() };
        let is_nullable = |name: &str| names.iter().any(|own| own == name);
        Ok(Some(self.main.alter(&evolution, &self.settings, &is_nullable).await?.into()))
    }

    /// Without schemas, a renamed column has only the type of its values since. None if that holds the older ones too.
    async fn widen_for_renames(&mut self, changes: &[ColumnChange], inputs: &Inputs) -> Result<Option<StepOutcome>> {
        let moved = |change: &ColumnChange| match change {
            ColumnChange::Renamed { from, to } if self.main.schema().field_by_name(to).is_some() => {
                let old = inputs.columns.iter().find(|column| column.name == *from)?;
                Some(Column { name: to.clone(), ..old.clone() })
            }
            _ => None,
        };
        let mut evolution = Evolution { columns: inputs.columns.clone(), ..Evolution::default() };
        evolution.widen_for(&changes.iter().filter_map(moved).collect::<Vec<_>>(), &self.inexact)?;
        if evolution.columns.iter().zip(&inputs.columns).all(|(new, old)| new.kind == old.kind) {
            return Ok(None);
        }
        let schema_id = self.main.schema().schema_id();
        Ok(match self.main.alter(&evolution, &self.settings, &|_| false).await? {
            Altered::Done if self.main.schema().schema_id() == schema_id => None,
            Altered::Inexact(column) => return Err(fits_no_type(&column)),
            altered => Some(altered.into()),
        })
    }

    /// None if the table has the column already.
    async fn add_source_table(&mut self, inputs: &Inputs) -> Result<Option<StepOutcome>> {
        let has_it = |columns: &[Column]| columns.iter().any(|column| column.name == SOURCE_TABLE_COLUMN);
        if has_it(&changelog::row_columns(&inputs.changelog)?) {
            return Err(Error::bad_setting(format!(
                "the source has a column {SOURCE_TABLE_COLUMN:?}, which a topic with several source tables needs; give it another name with `renamed`"
            )));
        }
        if has_it(&inputs.columns) {
            return Ok(None);
        }
        let columns = [inputs.columns.clone(), vec![Column::new(SOURCE_TABLE_COLUMN, ColumnType::String)]].concat();
        Ok(Some(
            self.main.alter(&Evolution { columns, ..Evolution::default() }, &self.settings, &|_| false).await?.into(),
        ))
    }

    /// `event` is the first that needs the transition. Where the table's schema must change first, only that is done.
    async fn carry_out(
        &mut self,
        transition: Transition,
        event: &Event,
        inputs: &Inputs,
        progress: &mut Progress,
    ) -> Result<StepOutcome> {
        let (name, old_key) = (sources::name_of(&progress.state.fold, event), &inputs.profile.key);
        let altered = match &transition {
            Transition::NewSource => self.add_source_table(inputs).await?,
            Transition::Schema { key: Some(_), .. } if self.settings.shard.is_some() => {
                return Err(super::shard::cannot_split(event, "the Kafka key has other columns than the table's"));
            }
            Transition::Schema { changes, key } => {
                if let Some(outcome) = self.widen_for_renames(changes, inputs).await? {
                    return Ok(outcome);
                }
                let emptied = changes.iter().filter_map(|change| match change {
                    ColumnChange::Dropped(name) | ColumnChange::Renamed { from: name, .. } => Some(name),
                    _ => None,
                });
                let names: Vec<String> = emptied.chain(old_key.iter().filter(|_| key.is_some())).cloned().collect();
                self.make_optional(&names, inputs).await?
            }
            Transition::NextSnapshot | Transition::Truncate => None,
        };
        if let Some(outcome) = altered {
            return Ok(outcome);
        }
        progress.has_changed = true;
        let mut round = self.round(inputs, progress).await?;
        let log = |change: &dyn std::fmt::Display| {
            tracing::info!(table = %round.table.name, "table {}: at {} offset {}, {change}", round.table.name, event.at, event.offset);
        };
        match transition {
            Transition::NewSource => {
                round.name_first_source(&event.at.topic).await?;
                round.memory.entry(name).or_default().source.clone_from(&event.source);
            }
            Transition::Schema { changes, key } => {
                for change in &changes {
                    match change {
                        ColumnChange::Replaced { .. } => {
                            tracing::warn!(table = %round.table.name, "table {}: {change}", round.table.name)
                        }
                        _ => log(change),
                    }
                }
                key.as_ref().inspect(|key| log(&format_args!("the key changed from {old_key:?} to {key:?}")));
                round.migrate(&name, &changes).await?;
                if let Some(key) = &key {
                    round.check_new_key(&name, old_key, key).await?;
                }
                transitions::note(event, &name, key, round.memory);
            }
            Transition::Truncate => {}
            Transition::NextSnapshot => {
                round.compare_with_snapshot(&name).await?;
                // If it needs an answer, the next snapshot takes its place.
                if let Some(snapshot) = round.memory.get_mut(&name).and_then(|memory| memory.snapshot.as_mut()) {
                    snapshot.is_pending = false;
                }
            }
        }
        Ok(StepOutcome::Staged)
    }
}
