//! Keeps a table and its changelog healthy: compaction, expiry, trimming and orphan removal, through the one commit path.

mod cluster;
mod compact;
mod conform;
mod expire;
mod merge_log;
mod orphans;
mod plan;
pub mod purge;
mod retention;
mod tidy;
mod trim;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use self::compact::Compaction;
use self::plan::Thresholds;
pub use self::retention::DAILY_TAG;
use crate::clock::{self, Backoff};
use crate::config::{DeleteFormat, MaintenanceSettings, Mode};
use crate::error::Result;
use crate::materialize::{effective_format, identity};
use crate::table::profile::{self, Profile};
use crate::table::{Edit, LiveRows, Table};
use crate::{changelog, coordinator};

const COMMIT_TRIES: usize = 10;
const OWNER_PAUSE_MS: i64 = 50_000;
/// Nobody travels in a changelog's snapshots: they only have to outlast a read.
const CHANGELOG_HISTORY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Beside a running sink: a bounded amount, and small chores only once they have added up.
    Background,
    /// Beside a sink that works off a backlog, where rows that are copied now may well be deleted in a moment.
    Busy,
    Thorough,
    DryRun,
}

impl Effort {
    fn is_bounded(self) -> bool {
        matches!(self, Self::Background | Self::Busy)
    }

    fn thresholds(self) -> Thresholds {
        if self == Self::Busy { Thresholds::BUSY } else { Thresholds::USUAL }
    }
}

/// What was done, or in a dry run what would be.
#[derive(Default, PartialEq)]
pub struct Work {
    pub compacted_files: usize,
    pub removed_delete_files: usize,
    pub changed_tags: usize,
    pub removed_refs: usize,
    pub expired_snapshots: usize,
    pub deleted_files: usize,
    pub trimmed_files: usize,
    pub orphans: Vec<String>,
}

pub struct Maintainer {
    pub table: Table,
    changelog: Option<Table>,
    /// Shared with the materializer of this process, if there is one.
    commit_turn: Arc<Mutex<()>>,
    /// The snapshot at which there was nothing left to compact.
    settled: Option<(Option<i64>, Effort)>,
    orphans_ms: Option<i64>,
    /// When the owner file was last brought up to date, and to which metadata file.
    owner: Option<(i64, String)>,
}

impl Maintainer {
    pub fn new(table: Table, commit_turn: Arc<Mutex<()>>) -> Self {
        Self { table, changelog: None, commit_turn, settled: None, orphans_ms: None, owner: None }
    }

    pub fn rest(&mut self, allowed_bytes: usize) {
        self.changelog.iter_mut().chain([&mut self.table]).for_each(|table| table.rest(allowed_bytes));
    }

    pub async fn run(&mut self, effort: Effort, budget_bytes: usize) -> Result<Work> {
        self.table.refresh().await?;
        let (mut work, settings) = (Work::default(), self.table.settings().maintenance.clone());
        if self.owner.is_none() {
            self.table.check_owner().await?;
        }
        let profile = Profile::of(self.table.metadata())?;
        if settings.compact && self.table.metadata().format_version() > iceberg::spec::FormatVersion::V1 {
            self.compact(profile.as_ref(), effort, budget_bytes, &mut work).await?;
        }
        let now = clock::now_ms();
        let seeks_orphans = !effort.is_bounded()
            || self.orphans_ms.is_none_or(|last| now - last >= clock::millis(settings.orphan_grace / 3));
        clean(&mut self.table, &settings, &self.commit_turn, effort, seeks_orphans, &mut work).await?;
        let changelog = match self.changelog.take() {
            Some(mut changelog) => changelog.refresh().await.map(|()| Some(changelog))?,
            None if profile.is_some_and(|profile| profile.mode == Mode::Upsert) => changelog::load(&self.table).await?,
            None => None,
        };
        if let Some(mut changelog) = changelog {
            self.trim(&mut changelog, effort, &mut work).await?;
            if settings.compact && effort != Effort::DryRun {
                merge_log::merge(&mut changelog, &self.table.state()?, settings.changelog_retention).await?;
            }
            let history = settings.min_age.min(CHANGELOG_HISTORY);
            let settings =
                MaintenanceSettings { min_age: history, max_age: history, max_snapshots: 1, daily_tags: 0, ..settings };
            clean(&mut changelog, &settings, &Mutex::default(), effort, seeks_orphans, &mut work).await?;
            self.changelog = Some(changelog);
        }
        self.orphans_ms = if seeks_orphans { Some(now) } else { self.orphans_ms };
        self.update_owner(effort).await.map(|()| work)
    }

    /// Not after each commit, which would cost a request. Two commits in a row give themselves away to orphan removal.
    async fn update_owner(&mut self, effort: Effort) -> Result<()> {
        let (now, location) = (clock::now_ms(), self.table.loaded().location.clone());
        let is_recent = |(at_ms, known): &(i64, String)| *known == location || now - at_ms < OWNER_PAUSE_MS;
        let is_frazils = self.table.metadata().properties().contains_key(profile::SINCE);
        if effort == Effort::DryRun
            || !is_frazils
            || (effort.is_bounded() && self.owner.as_ref().is_some_and(is_recent))
        {
            return Ok(());
        }
        self.table.update_owner().await?;
        self.owner = Some((now, location));
        Ok(())
    }

    async fn trim(&self, changelog: &mut Table, effort: Effort, work: &mut Work) -> Result<()> {
        let (settings, main) = (&self.table.settings().maintenance, self.table.state()?);
        let (now, retention) = (clock::now_ms(), clock::millis(settings.changelog_retention));
        let slack = if effort.is_bounded() { retention / 20 } else { 0 };
        if !settings.trim || trim::due(changelog, &main, now - retention - slack).await?.is_empty() {
            return Ok(());
        }
        let files = trim::due(changelog, &main, now - retention).await?;
        let count = files.len();
        work.trimmed_files += if effort == Effort::DryRun || trim::trim(changelog, files).await? { count } else { 0 };
        Ok(())
    }

    async fn compact(
        &mut self,
        profile: Option<&Profile>,
        effort: Effort,
        budget_bytes: usize,
        work: &mut Work,
    ) -> Result<()> {
        let format = match profile {
            Some(profile) => effective_format(&self.table, profile)?,
            None => coordinator::setup::existing_format(&self.table).await?,
        };
        let head = |table: &Table| table.head().map(|head| head.snapshot_id());
        let mut holds_turn = format == DeleteFormat::Rewrite;
        for _ in 0..if effort.is_bounded() { 4 } else { 1000 } {
            if self.settled == Some((head(&self.table), effort)) {
                break;
            }
            let mut live = LiveRows::outline(&self.table.contents().await?);
            let mut survey = tidy::survey(&self.table, &live, effort.thresholds());
            if survey.equality_is_due {
                live = LiveRows::load(&self.table, &self.table.contents().await?).await?;
                survey.dead = live.files.iter().map(|(slot, file)| (*slot, file.deleted.len())).collect();
            }
            let groups = compact::choose(
                &self.table,
                self.table.settings(),
                &live,
                &survey.dead,
                effort.thresholds(),
                budget_bytes,
            );
            if effort == Effort::DryRun {
                work.compacted_files += groups.iter().map(Vec::len).sum::<usize>();
                work.removed_delete_files += if survey.equality_is_due || !survey.scattered.is_empty() {
                    live.deletes.len()
                } else {
                    survey.dangling.len()
                };
                break;
            }
            if !groups.is_empty() {
                // One that others spoil is done again while this process's materializer waits, so that it cannot starve.
                holds_turn |= !self.rewrite(&groups, format, holds_turn, budget_bytes, work).await?;
            } else if survey.equality_is_due {
                let key = identity(
                    &self.table.columns()?,
                    profile.map_or(&[], |profile| &profile.key),
                    self.table.settings(),
                );
                let edit = tidy::fold_equality(
                    &self.table,
                    &live,
                    if key.is_key && format == DeleteFormat::Equality { &key.columns } else { &[] },
                )
                .await?;
                self.commit_unless_changed(edit, &live, work).await?;
            } else if !survey.scattered.is_empty() || !survey.dangling.is_empty() {
                self.fold_positions(format, effort.thresholds(), work).await?;
            } else {
                self.settled = Some((head(&self.table), effort));
            }
        }
        Ok(())
    }

    /// Returns whether it committed.
    async fn rewrite(
        &mut self,
        groups: &[Vec<Arc<crate::table::Entry>>],
        format: DeleteFormat,
        holds_turn: bool,
        budget_bytes: usize,
        work: &mut Work,
    ) -> Result<bool> {
        let turn = self.commit_turn.clone();
        let early = if holds_turn { Some(turn.lock().await) } else { None };
        if holds_turn {
            self.table.refresh().await?;
        }
        let mut compaction =
            Compaction::prepare(&self.table, self.table.settings(), format, groups, budget_bytes).await?;
        let _turn = match early {
            Some(held) => held,
            None => turn.lock().await,
        };
        let mut backoff = Backoff::for_conflicts();
        for _ in 0..COMMIT_TRIES {
            self.table.refresh().await?;
            let Some(edit) = compaction.edit(&self.table).await?.filter(|edit| !edit.removed.is_empty()) else { break };
            if self.commit(&edit, work).await? {
                return Ok(true);
            }
            self.table.discard_files(&edit.added[compaction.files().len()..]).await;
            backoff.wait().await;
        }
        self.table.discard_files(&compaction.files()).await;
        Ok(false)
    }

    /// Deletes are small and change with every commit, so they are folded while this process's materializer waits.
    async fn fold_positions(&mut self, format: DeleteFormat, thresholds: Thresholds, work: &mut Work) -> Result<()> {
        let turn = self.commit_turn.clone();
        let _turn = turn.lock().await;
        self.table.refresh().await?;
        let contents = self.table.contents().await?;
        let mut live = LiveRows::outline(&contents);
        let survey = tidy::survey(&self.table, &live, thresholds);
        let paths: std::collections::BTreeSet<String> =
            survey.scattered.iter().map(|slot| live.files[slot].entry.path().to_owned()).collect();
        live = LiveRows::default();
        live.advance_some(&self.table, &contents, &|entry| paths.contains(entry.path())).await?;
        let slots: Vec<_> = paths.iter().filter_map(|path| live.slot_of(path)).collect();
        let mut edit = tidy::fold_positions(&self.table, &live, slots.into_iter(), format).await?;
        if paths.is_empty() {
            edit.removed = survey.dangling;
        }
        edit.state = self.table.state()?;
        if !edit.removed.is_empty() && !self.commit(&edit, work).await? {
            self.table.discard_files(&edit.added).await;
        }
        Ok(())
    }

    /// Commits on top of whatever came since `then`, provided that it only added data files and equality deletes.
    async fn commit_unless_changed(&mut self, mut edit: Edit, then: &LiveRows, work: &mut Work) -> Result<()> {
        let (turn, schema_id) = (self.commit_turn.clone(), self.table.schema().schema_id());
        let _turn = turn.lock().await;
        let rewrites_rows = edit.removed.iter().any(|entry| entry.delete_format().is_none());
        for _ in 0..COMMIT_TRIES {
            self.table.refresh().await?;
            let now = self.table.contents().await?;
            let present: HashSet<_> = now.files().map(|entry| entry.id()).collect();
            let is_intact = then
                .files
                .values()
                .map(|file| &file.entry)
                .chain(&then.deletes)
                .all(|entry| present.contains(&entry.id()));
            if !is_intact
                || self.table.schema().schema_id() != schema_id
                || (rewrites_rows && now.deletes().count() != then.deletes.len())
            {
                break;
            }
            edit.state = self.table.state()?;
            if self.commit(&edit, work).await? {
                return Ok(());
            }
        }
        self.table.discard_files(&edit.added).await;
        Ok(())
    }

    async fn commit(&mut self, edit: &Edit, work: &mut Work) -> Result<bool> {
        let landed = self.table.commit(edit).await?.landed()?.is_some();
        let deletes = edit.removed.iter().filter(|entry| entry.delete_format().is_some()).count();
        if landed {
            work.compacted_files += edit.removed.len() - deletes;
            work.removed_delete_files += deletes;
        }
        Ok(landed)
    }
}

/// Expiry and orphan removal, which delete files for good: on a table that Frazil did not create, only on request.
async fn clean(
    table: &mut Table,
    settings: &MaintenanceSettings,
    commit_turn: &Mutex<()>,
    effort: Effort,
    seeks_orphans: bool,
    work: &mut Work,
) -> Result<()> {
    let (is_ours, may_delete) =
        (table.property(profile::CREATED) == Some(true), table.property("gc.enabled") != Some(false));
    if expire::tag_days(table, settings.daily_tags, true).await? > 0 {
        let _turn = commit_turn.lock().await;
        table.refresh().await?;
        work.changed_tags += expire::tag_days(table, settings.daily_tags, effort == Effort::DryRun).await?;
    }
    let expires = may_delete && settings.expire.unwrap_or(is_ours);
    if expires && expire::remove_outlived_refs(table, true).await? > 0 {
        let _turn = commit_turn.lock().await;
        table.refresh().await?;
        work.removed_refs += expire::remove_outlived_refs(table, effort == Effort::DryRun).await?;
    }
    let due = if expires { expire::due(table, settings).len() } else { 0 };
    if effort == Effort::DryRun {
        work.expired_snapshots += due;
    } else if due > if effort.is_bounded() { table.metadata().snapshots().len() / 20 } else { 0 } {
        table.check_owner().await?;
        expire::expire(table, &|table| expire::due(table, settings), commit_turn, work).await?;
    }
    if may_delete && seeks_orphans && settings.orphans.unwrap_or(is_ours) {
        let orphans = orphans::find(table, settings.orphan_grace).await?;
        if effort != Effort::DryRun && !orphans.is_empty() {
            table.check_owner().await?;
            table.delete_files(orphans.clone()).await?;
        }
        work.orphans.extend(orphans);
    }
    Ok(())
}
