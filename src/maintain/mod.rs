//! Maintains a table and its internal tables: compaction, snapshot expiry, changelog trimming and orphan removal.
//!
//! It commits through the catalog, and writes and deletes files in the storage. It never contacts Kafka.
//!
//! It is safe beside other writers. A main table keeps its rows and its cut, except that `purge` and `erase` remove
//! values on request. Only changelog files that the main table has applied are trimmed. A file is deleted only if it lies in the
//! table's own directories and no retained snapshot names it.

mod clean;
mod cluster;
mod compact;
mod conform;
pub mod erase;
mod expire;
pub mod forget;
mod merge_log;
mod orphans;
mod plan;
pub mod purge;
pub mod remove;
mod retention;
mod shard;
mod tidy;
mod trim;
mod work;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::Mutex;

pub use self::clean::{bound_metadata, bound_state_metadata, clean_points};
use self::clean::{clean, internal_retention};
use self::compact::Compaction;
use self::plan::Thresholds;
pub use self::retention::DAILY_TAG;
pub use self::work::{Effort, Work};
use crate::change::Shard;
use crate::config::{DeleteFormat, Mode};
use crate::coordinator::setup;
use crate::error::Result;
use crate::materialize::{IndexBudget, effective_format, identity, index_before_commit, index_directory};
use crate::table::profile::{self, Profile};
use crate::table::{Contents, Edit, Entry, LiveRows, Table};
use crate::{changelog, clock, stored_state};

const OWNER_PAUSE_MS: i64 = 50_000;

pub struct Maintainer {
    pub table: Table,
    changelog: Option<Table>,
    /// Shared with the materializer of this process, if there is one.
    commit_lock: Arc<Mutex<()>>,
    /// The snapshot at which there was nothing left to compact.
    compacted_at: Option<(Option<i64>, Effort)>,
    orphans_ms: Option<i64>,
    /// When the owner file was last brought up to date, and to which metadata file.
    owner: Option<(i64, String)>,
    /// Where the table's key index may be saved.
    state_dir: Option<PathBuf>,
    shard: Shard,
}

impl Maintainer {
    pub fn new(table: Table, commit_lock: Arc<Mutex<()>>) -> Self {
        let (changelog, compacted_at, orphans_ms, owner, state_dir) = Default::default();
        Self { table, changelog, commit_lock, compacted_at, orphans_ms, owner, state_dir, shard: Shard::WHOLE }
    }

    /// Adds the files that it compacts to the key index that is saved there, if there is one.
    pub fn with_state_dir(self, state_dir: &Path) -> Self {
        Self { state_dir: Some(state_dir.to_owned()), ..self }
    }

    pub fn with_shard(self, shard: Shard) -> Self {
        Self { shard, ..self }
    }

    pub fn release_history(&mut self, allowed_bytes: usize) {
        for table in self.changelog.iter_mut().chain([&mut self.table]) {
            table.release_history(allowed_bytes);
        }
    }

    pub async fn run(&mut self, effort: Effort, budget_bytes: usize) -> Result<Work> {
        self.table.refresh().await?;
        let (mut work, settings) = (Work::default(), self.table.settings().maintenance.clone());
        if self.owner.is_none() {
            self.table.check_owner().await?;
        }
        let profile = Profile::of(self.table.metadata())?;
        let is_version_1 = self.table.metadata().format_version() == iceberg::spec::FormatVersion::V1;
        if settings.compact && !is_version_1 && !self.table.is_translated() {
            self.compact(profile.as_ref(), effort, budget_bytes, &mut work).await?;
        }
        if !self.shard.is_first() {
            return self.update_owner(effort).await.map(|()| work);
        }
        let now = clock::now_ms();
        let seeks_orphans = !effort.is_bounded()
            || self.orphans_ms.is_none_or(|last| now - last >= clock::millis(settings.orphan_grace / 3));
        clean(&mut self.table, &settings, &self.commit_lock, effort, seeks_orphans, &mut work).await?;
        let changelog = match self.changelog.take() {
            Some(mut changelog) => changelog.refresh().await.map(|()| Some(changelog))?,
            None if profile.is_some_and(|own| {
                own.mode == Mode::Upsert || self.table.state().is_ok_and(|state| state.point.is_some())
            }) =>
            {
                changelog::load(&self.table).await?
            }
            None => None,
        };
        if let Some(mut changelog) = changelog {
            self.trim(&mut changelog, effort, budget_bytes, &mut work).await?;
            if settings.compact && effort != Effort::DryRun {
                merge_log::merge(&mut changelog, &self.table.state()?, settings.changelog_retention).await?;
            }
            let settings = internal_retention(&settings);
            clean(&mut changelog, &settings, &Mutex::default(), effort, seeks_orphans, &mut work).await?;
            // The state tables change only with a trim, or with a commit whose state is too large for its summary.
            let may_have_grown = work.trimmed_files > 0 || self.table.state()?.fold_id.is_some();
            if effort != Effort::DryRun && (seeks_orphans || may_have_grown) {
                for mut table in stored_state::maintain(&self.table).await? {
                    clean(&mut table, &settings, &Mutex::default(), effort, seeks_orphans, &mut work).await?;
                }
            }
            self.changelog = Some(changelog);
        }
        self.orphans_ms = if seeks_orphans { Some(now) } else { self.orphans_ms };
        self.update_owner(effort).await.map(|()| work)
    }

    /// Updates the owner file, but not after each commit, which would cost a request. Orphan removal recognises two
    /// commits in a row as another catalog's even without it.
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

    async fn trim(&self, changelog: &mut Table, effort: Effort, budget_bytes: usize, work: &mut Work) -> Result<()> {
        let (settings, main) = (&self.table.settings().maintenance, self.table.state()?);
        let (now, retention) = (clock::now_ms(), clock::millis(settings.changelog_retention));
        let slack = if effort.is_bounded() { retention / 20 } else { 0 };
        if !settings.trim || trim::due(changelog, &main, now - retention - slack).await?.is_empty() {
            return Ok(());
        }
        let files = trim::due(changelog, &main, now - retention).await?;
        let count = files.len();
        work.trimmed_files +=
            if effort == Effort::DryRun || trim::trim(&self.table, changelog, files, budget_bytes).await? {
                count
            } else {
                0
            };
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
            None => setup::existing_format(&self.table).await?,
        };
        let head = |table: &Table| table.head().map(|head| head.snapshot_id());
        let mut holds_lock = format == DeleteFormat::Rewrite;
        for _ in 0..if effort.is_bounded() { 4 } else { 1000 } {
            if self.compacted_at == Some((head(&self.table), effort)) {
                break;
            }
            let mut live = LiveRows::outline(&self.table.contents().await?);
            let mut stats = tidy::stats(&self.table, &live, effort.thresholds());
            if stats.equality_is_due {
                live = LiveRows::load(&self.table, &self.table.contents().await?).await?;
                stats.dead = live.files.iter().map(|(slot, file)| (*slot, file.deleted.len())).collect();
            }
            let groups = compact::choose(&self.table, self.shard, &live, &stats.dead, effort, budget_bytes);
            if !self.shard.is_first() {
                stats = tidy::DeleteStats::default();
            }
            if effort == Effort::DryRun {
                work.compacted_files += groups.iter().map(Vec::len).sum::<usize>();
                work.removed_delete_files += if stats.equality_is_due || !stats.scattered.is_empty() {
                    live.deletes.len()
                } else {
                    stats.dangling.len()
                };
                break;
            }
            if !groups.is_empty() {
                // A compaction that loses to a commit is redone under the commit lock, so that it cannot starve.
                holds_lock |= !self.rewrite(&groups, format, holds_lock, budget_bytes, work).await?;
            } else if stats.equality_is_due {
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
            } else if !stats.scattered.is_empty() || !stats.dangling.is_empty() {
                self.fold_positions(format, effort.thresholds(), work).await?;
            } else {
                self.compacted_at = Some((head(&self.table), effort));
            }
        }
        Ok(())
    }

    /// Returns whether it committed.
    async fn rewrite(
        &mut self,
        groups: &[Vec<Arc<Entry>>],
        format: DeleteFormat,
        holds_lock: bool,
        budget_bytes: usize,
        work: &mut Work,
    ) -> Result<bool> {
        let lock = self.commit_lock.clone();
        let early = if holds_lock { Some(lock.lock().await) } else { None };
        if holds_lock {
            self.table.refresh().await?;
        }
        let mut compaction =
            Compaction::prepare(&self.table, self.table.settings(), format, groups, budget_bytes).await?;
        if let Err(error) = self.index(&compaction, budget_bytes).await {
            tracing::warn!(table = %self.table.name, "table {}: its compacted files are not indexed yet: {error}", self.table.name);
        }
        let _guard = match early {
            Some(held) => held,
            None => lock.lock().await,
        };
        self.table.refresh().await?;
        let landed = self.table.commit(&mut compaction).await?;
        Ok(landed.map(|landed| work.count(&landed.edit)).is_some())
    }

    /// The materializer would otherwise read the new files' keys, and its commits would wait for that.
    async fn index(&self, compaction: &Compaction, budget_bytes: usize) -> Result<()> {
        let table = &self.table;
        let state_dir = self.state_dir.as_ref().filter(|own| index_directory(own, table.metadata().uuid()).exists());
        let (Some(state_dir), Some(profile)) = (state_dir, Profile::of(table.metadata())?) else { return Ok(()) };
        let identity = identity(&table.columns()?, &profile.key, table.settings());
        // The rest is for reading the files, and for sorting and merging the runs.
        let budget = IndexBudget::new(budget_bytes / 4, state_dir.clone());
        index_before_commit(table, identity, &compaction.data_files(), budget).await
    }

    /// Deletes are small and change with every commit, so they are folded while this process's materializer waits.
    async fn fold_positions(&mut self, format: DeleteFormat, thresholds: Thresholds, work: &mut Work) -> Result<()> {
        let lock = self.commit_lock.clone();
        let _guard = lock.lock().await;
        self.table.refresh().await?;
        let contents = self.table.contents().await?;
        let mut live = LiveRows::outline(&contents);
        let stats = tidy::stats(&self.table, &live, thresholds);
        let paths: std::collections::BTreeSet<String> =
            stats.scattered.iter().map(|slot| live.files[slot].entry.path().to_owned()).collect();
        live = LiveRows::default();
        live.advance_some(&self.table, &contents, &|entry| paths.contains(entry.path())).await?;
        let slots: Vec<_> = paths.iter().filter_map(|path| live.slot_of(path)).collect();
        let mut edit = tidy::fold_positions(&self.table, &live, slots.into_iter(), format).await?;
        if paths.is_empty() {
            edit.removed = stats.dangling;
        }
        edit.state = self.table.state()?;
        if !edit.removed.is_empty()
            && let Some(landed) = self.table.commit_on_head(edit).await?
        {
            work.count(&landed.edit);
        }
        Ok(())
    }

    /// Commits on top of whatever came since `then`, provided that it only added data files and equality deletes.
    async fn commit_unless_changed(&mut self, edit: Edit, then: &LiveRows, work: &mut Work) -> Result<()> {
        let (lock, schema_id) = (self.commit_lock.clone(), self.table.schema().schema_id());
        let _guard = lock.lock().await;
        let rewrites_rows = edit.removed.iter().any(|entry| entry.delete_format().is_none());
        let stage = |table: &Table, now: &Contents| {
            let fits = now.has_all(then.files.values().map(|file| &file.entry).chain(&then.deletes))
                && table.schema().schema_id() == schema_id
                && (!rewrites_rows || now.deletes().count() == then.deletes.len());
            fits.then(|| Ok(Edit { state: table.state()?, ..edit.clone() })).transpose()
        };
        self.table.refresh().await?;
        if let Some(landed) = self.table.commit_snapshot(&edit.added, stage).await? {
            work.count(&landed.edit);
        }
        Ok(())
    }
}
