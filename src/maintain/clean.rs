//! Runs snapshot expiry and orphan removal.
//!
//! Both delete files for good, so on a table that Frazil did not create they run only on request.

use std::time::Duration;

use tokio::sync::Mutex;

use super::expire::{self, RefChange};
use super::work::{Effort, Work};
use super::{orphans, retention};
use crate::config::MaintenanceSettings;
use crate::error::Result;
use crate::stored_state::points;
use crate::table::{Table, profile};
use crate::{clock, stored_state};

/// Nobody uses time travel on internal tables, so their snapshots only have to outlast a read.
const INTERNAL_HISTORY: Duration = Duration::from_secs(600);

/// The retention of a changelog or a state table, whose main table has `settings`.
pub fn internal_retention(settings: &MaintenanceSettings) -> MaintenanceSettings {
    let history = settings.min_age.min(INTERNAL_HISTORY);
    MaintenanceSettings {
        min_age: history,
        max_age: history,
        max_snapshots: 1,
        daily_tags: 0,
        yields_to_size: true,
        ..settings.clone()
    }
}

/// Whether a setting that deletes files is on for this table.
fn allows(table: &Table, setting: Option<bool>) -> bool {
    // A translated table has that property for other engines, which would delete files outside its directories too.
    // A catalog that takes no tags does its own maintenance.
    let is_for_others = table.is_translated() && table.catalog().takes_tags();
    (is_for_others || table.property("gc.enabled") != Some(false))
        && setting.unwrap_or(table.property(profile::CREATED) == Some(true))
}

pub async fn clean(
    table: &mut Table,
    settings: &MaintenanceSettings,
    commit_lock: &Mutex<()>,
    effort: Effort,
    seeks_orphans: bool,
    work: &mut Work,
) -> Result<()> {
    let dry_run = effort == Effort::DryRun;
    work.changed_tags +=
        expire::change_refs(table, RefChange::DailyTags(settings.daily_tags), commit_lock, dry_run).await?;
    if allows(table, settings.expire) {
        let pinned = points::first_needed(table, clock::now_ms()).await?;
        work.removed_refs +=
            expire::change_refs(table, RefChange::RemoveOutlived { pinned }, commit_lock, dry_run).await?;
        let due = expire::due(table, settings, pinned).len();
        if dry_run {
            work.expired_snapshots += due;
        } else if due > if effort.is_bounded() { table.metadata().snapshots().len() / 20 } else { 0 } {
            table.check_owner().await?;
            expire::expire(table, &|table| expire::due(table, settings, pinned), commit_lock, work).await?;
        }
    }
    if seeks_orphans && allows(table, settings.orphans) {
        let orphans = orphans::find(table, settings.orphan_grace).await?;
        if !dry_run && !orphans.is_empty() {
            table.check_owner().await?;
            table.delete_files(orphans.clone()).await?;
        }
        work.orphans.extend(orphans);
    }
    Ok(())
}

/// Expires snapshots if the metadata file is about to outgrow its limit. Writers call it after a commit, since
/// maintenance may be busy with a long compaction, or run on another worker.
pub async fn bound_metadata(table: &mut Table) -> Result<()> {
    let own = &table.settings().maintenance;
    let is_changelog = table.metadata().properties().contains_key(profile::CHANGELOG_OF);
    let settings = if is_changelog { internal_retention(own) } else { own.clone() };
    expire_if_large(table, &settings).await
}

/// The same for the state tables of `main`, which this has to load.
pub async fn bound_state_metadata(main: &Table) -> Result<()> {
    for mut table in stored_state::tables_of(main).await? {
        expire_if_large(&mut table, &internal_retention(&main.settings().maintenance)).await?;
    }
    Ok(())
}

/// For the table of points, which belongs to no one main table.
pub async fn clean_points(points: &mut Table, seeks_orphans: bool) -> Result<()> {
    let settings = internal_retention(&points.settings().maintenance);
    clean(points, &settings, &Mutex::default(), Effort::Background, seeks_orphans, &mut Work::default()).await
}

async fn expire_if_large(table: &mut Table, settings: &MaintenanceSettings) -> Result<()> {
    let is_large = settings.yields_to_size && retention::is_overfull(table.metadata());
    if !is_large || !allows(table, settings.expire) {
        return Ok(());
    }
    let pinned = points::first_needed(table, clock::now_ms()).await?;
    if expire::due(table, settings, pinned).is_empty() {
        return Ok(());
    }
    table.check_owner().await?;
    expire::expire(table, &|table| expire::due(table, settings, pinned), &Mutex::default(), &mut Work::default()).await
}
