//! Expires snapshots, and deletes the files that only they used.

use std::collections::{BTreeMap, BTreeSet};

use iceberg::spec::{ManifestFile, SnapshotRef, SnapshotReference, SnapshotRetention};
use iceberg::{TableRequirement, TableUpdate};
use tokio::sync::Mutex;

use super::retention;
use super::work::Work;
use crate::config::MaintenanceSettings;
use crate::error::{ErrorKind, Result};
use crate::storage::canonical_uri;
use crate::table::state::ancestry;
use crate::table::{Change, Table};
use crate::{clock, publish};

fn ref_is(name: &str, snapshot_id: Option<i64>) -> TableRequirement {
    TableRequirement::RefSnapshotIdMatch { r#ref: name.to_owned(), snapshot_id }
}

fn daily_tag_change(table: &Table, days: usize) -> (Vec<TableRequirement>, Vec<TableUpdate>) {
    let (set, removed) =
        retention::daily_tags(table.metadata(), &table.loaded().refs, table.branch(), days, clock::now_ms());
    let requirements = set.keys().map(|name| ref_is(name, None)).chain([table.head_unchanged()]).collect();
    let tag = |(ref_name, id)| TableUpdate::SetSnapshotRef {
        ref_name,
        reference: SnapshotReference::new(id, SnapshotRetention::Tag { max_ref_age_ms: None }),
    };
    let removals = removed.into_iter().map(|ref_name| TableUpdate::RemoveSnapshotRef { ref_name });
    (requirements, set.into_iter().map(tag).chain(removals).collect())
}

fn outlived_ref_change(table: &Table, pinned: Option<i64>) -> (Vec<TableRequirement>, Vec<TableUpdate>) {
    let mut refs = retention::outlived_refs(table.metadata(), &table.loaded().refs, table.branch(), clock::now_ms());
    refs.extend(retention::tags_of_old_points(table.metadata(), &table.loaded().refs, pinned));
    let removal = |(name, reference): (String, SnapshotReference)| {
        (ref_is(&name, Some(reference.snapshot_id)), TableUpdate::RemoveSnapshotRef { ref_name: name })
    };
    refs.into_iter().map(removal).unzip()
}

pub enum RefChange {
    /// Keeps one tag for each of this many days.
    DailyTags(usize),
    /// Points need the snapshots from the sequence number `pinned` on.
    RemoveOutlived { pinned: Option<i64> },
}

/// Returns how many branches and tags changed, or in a dry run would.
pub async fn change_refs(
    table: &mut Table,
    change: RefChange,
    commit_lock: &Mutex<()>,
    dry_run: bool,
) -> Result<usize> {
    let plan = |table: &Table| match change {
        RefChange::DailyTags(days) => daily_tag_change(table, days),
        RefChange::RemoveOutlived { pinned } => outlived_ref_change(table, pinned),
    };
    let count = plan(table).1.len();
    if count > 0 && !dry_run {
        let _guard = commit_lock.lock().await;
        table.refresh().await?;
        let stage = |table: &Table| {
            let (requirements, updates) = plan(table);
            Ok(Change::metadata(requirements, updates))
        };
        table.commit_metadata(stage).await?;
    }
    Ok(count)
}

pub fn due(table: &Table, settings: &MaintenanceSettings, pinned: Option<i64>) -> BTreeSet<i64> {
    let mut due = retention::expired(table.metadata(), &table.loaded().refs, table.branch(), settings, clock::now_ms());
    let sequence = |id: &i64| table.metadata().snapshot_by_id(*id).map(|snapshot| snapshot.sequence_number());
    due.retain(|id| pinned.is_none() || sequence(id) < pinned);
    due
}

/// Expires the snapshots that `due` picks and no published version needs, and deletes the files that only they used.
pub async fn expire(
    table: &mut Table,
    due: &(dyn Fn(&Table) -> BTreeSet<i64> + Sync),
    commit_lock: &Mutex<()>,
    work: &mut Work,
) -> Result<()> {
    let released = publish::before_expiry(table, due(table)).await?;
    let lock = commit_lock.lock().await;
    table.refresh().await?;
    let (mut expired, mut statistics): (Vec<SnapshotRef>, Vec<String>) = Default::default();
    let stage = |table: &Table| {
        let (ids, metadata) = (released.among(table, &due(table)), table.metadata());
        // An attempt that was refused may have landed all the same.
        expired.retain(|snapshot| metadata.snapshot_by_id(snapshot.snapshot_id()).is_none());
        expired.extend(ids.iter().filter_map(|id| metadata.snapshot_by_id(*id).cloned()));
        Ok((!ids.is_empty()).then(|| removal(table, &ids, &mut statistics)))
    };
    table.commit_metadata(stage).await?;
    drop(lock);
    if expired.is_empty() {
        return Ok(());
    }
    let ids = || expired.iter().map(|snapshot| snapshot.snapshot_id()).collect::<Vec<_>>();
    tracing::debug!(table = %table.name, "table {}: expired snapshots {:?}", table.name, ids());
    work.expired_snapshots += expired.len();
    work.deleted_files += match delete_files(table, &expired, statistics).await {
        // Someone else is deleting the same files. What is left is an orphan, and goes later.
        Err(error) if error.kind == ErrorKind::Stale => 0,
        deleted => deleted?,
    };
    publish::after_expiry(table, &expired).await
}

/// The change that takes the snapshots out of the metadata. Their statistics files are added to `statistics`.
fn removal(table: &Table, ids: &BTreeSet<i64>, statistics: &mut Vec<String>) -> Change {
    let (metadata, mut updates) = (table.metadata(), Vec::new());
    for &snapshot_id in ids {
        if let Some(file) = metadata.statistics_for_snapshot(snapshot_id) {
            statistics.push(file.statistics_path.clone());
            updates.push(TableUpdate::RemoveStatistics { snapshot_id });
        }
        if let Some(file) = metadata.partition_statistics_for_snapshot(snapshot_id) {
            statistics.push(file.statistics_path.clone());
            updates.push(TableUpdate::RemovePartitionStatistics { snapshot_id });
        }
    }
    updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: ids.iter().copied().collect() });
    let requirements = table.loaded().refs.iter().map(|(name, reference)| ref_is(name, Some(reference.snapshot_id)));
    Change::Metadata { requirements: requirements.collect(), updates }
}

/// The retained snapshots that can share a file with an expired one.
///
/// A file is live in one unbroken range of snapshots. So where the history is linear, only the oldest and newest
/// retained snapshots and the tagged ones need to be read.
fn neighbours(table: &Table) -> Vec<&SnapshotRef> {
    let metadata = table.metadata();
    let line: Vec<_> = ancestry(metadata, table.head()).collect();
    let inner: BTreeSet<i64> = line
        .get(1..line.len().saturating_sub(1))
        .unwrap_or_default()
        .iter()
        .map(|snapshot| snapshot.snapshot_id())
        .collect();
    let is_tagged =
        |id: i64| table.loaded().refs.values().any(|reference| reference.snapshot_id == id && !reference.is_branch());
    let is_one_line = metadata.snapshots().all(|snapshot| {
        line.iter().any(|own| own.snapshot_id() == snapshot.snapshot_id()) || is_tagged(snapshot.snapshot_id())
    });
    metadata.snapshots().filter(|snapshot| !is_one_line || !inner.contains(&snapshot.snapshot_id())).collect()
}

/// Returns how many files it deleted. `expired` must be out of the table's metadata already.
async fn delete_files(table: &Table, expired: &[SnapshotRef], mut paths: Vec<String>) -> Result<usize> {
    let metadata = table.metadata();
    paths.retain(|path| {
        metadata.statistics_iter().all(|kept| kept.statistics_path != *path)
            && metadata.partition_statistics_iter().all(|kept| kept.statistics_path != *path)
    });
    let mut manifests: BTreeMap<String, ManifestFile> = BTreeMap::new();
    for snapshot in expired {
        manifests.extend(
            table
                .manifest_list(snapshot)
                .await?
                .into_iter()
                .map(|manifest| (canonical_uri(&manifest.manifest_path), manifest)),
        );
        paths.push(snapshot.manifest_list().to_owned());
    }
    let mut retained: BTreeMap<String, ManifestFile> = BTreeMap::new();
    // A snapshot that was rolled back shares files with the middle of the line that it forked from.
    let oldest = ancestry(metadata, table.head()).last().map(|snapshot| snapshot.sequence_number());
    let forked = expired.iter().any(|snapshot| Some(snapshot.sequence_number()) > oldest);
    let mut sharing = if forked { metadata.snapshots().collect() } else { neighbours(table) };
    // The metadata has them in no order, and a simulation's seed must repeat its requests.
    sharing.sort_by_key(|snapshot| snapshot.sequence_number());
    for snapshot in sharing {
        retained.extend(
            table
                .manifest_list(snapshot)
                .await?
                .into_iter()
                .map(|manifest| (canonical_uri(&manifest.manifest_path), manifest)),
        );
    }
    manifests.retain(|path, _| !retained.contains_key(path));
    let mut files: BTreeMap<String, String> = BTreeMap::new();
    for manifest in manifests.values() {
        files.extend(table.live_paths(manifest).await?.into_iter().map(|path| (canonical_uri(&path), path)));
    }
    let hudi_directory = canonical_uri(&table.hudi_directory());
    for manifest in retained.values() {
        if files.is_empty() {
            break;
        }
        for path in table.live_paths(manifest).await? {
            files.remove(&canonical_uri(&path));
            crate::publish::spare_copies(&hudi_directory, &path, &mut files);
        }
    }
    paths.extend(files.into_values().chain(manifests.into_values().map(|manifest| manifest.manifest_path)));
    paths.retain(|path| table.encloses(path));
    let count = paths.len();
    table.delete_files(paths).await.map(|()| count)
}
