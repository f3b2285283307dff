//! Expires snapshots, and deletes the files that only they used.

use std::collections::{BTreeMap, BTreeSet};

use iceberg::spec::{ManifestFile, SnapshotRef, SnapshotReference, SnapshotRetention};
use iceberg::{TableRequirement, TableUpdate};
use tokio::sync::Mutex;

use super::{COMMIT_TRIES, Work, retention};
use crate::clock;
use crate::config::MaintenanceSettings;
use crate::error::{Error, ErrorKind, Result};
use crate::publish;
use crate::table::Table;
use crate::table::state::ancestry;
use crate::table::storage::canonical_uri;

fn ref_is(name: &str, snapshot_id: Option<i64>) -> TableRequirement {
    TableRequirement::RefSnapshotIdMatch { r#ref: name.to_owned(), snapshot_id }
}

/// Returns how many tags changed, or would.
pub async fn tag_days(table: &mut Table, days: usize, dry_run: bool) -> Result<usize> {
    let (set, removed) =
        retention::daily_tags(table.metadata(), &table.loaded().refs, table.branch(), days, clock::now_ms());
    let requirements = set.keys().map(|name| ref_is(name, None)).chain([table.head_unchanged()]).collect();
    let tag = |(ref_name, id)| TableUpdate::SetSnapshotRef {
        ref_name,
        reference: SnapshotReference::new(id, SnapshotRetention::Tag { max_ref_age_ms: None }),
    };
    let updates: Vec<_> = set
        .into_iter()
        .map(tag)
        .chain(removed.into_iter().map(|ref_name| TableUpdate::RemoveSnapshotRef { ref_name }))
        .collect();
    let count = updates.len();
    Ok(if dry_run || count == 0 || table.update(requirements, updates).await?.landed()?.is_some() { count } else { 0 })
}

/// Returns how many branches and tags went, or would.
pub async fn remove_outlived_refs(table: &mut Table, dry_run: bool) -> Result<usize> {
    let refs = retention::outlived_refs(table.metadata(), &table.loaded().refs, table.branch(), clock::now_ms());
    let count = refs.len();
    let (requirements, updates) = refs
        .into_iter()
        .map(|(name, reference)| {
            (ref_is(&name, Some(reference.snapshot_id)), TableUpdate::RemoveSnapshotRef { ref_name: name })
        })
        .unzip();
    Ok(if dry_run || count == 0 || table.update(requirements, updates).await?.landed()?.is_some() { count } else { 0 })
}

pub fn due(table: &Table, settings: &MaintenanceSettings) -> BTreeSet<i64> {
    retention::expired(table.metadata(), &table.loaded().refs, table.branch(), settings, clock::now_ms())
}

/// Expires the snapshots that `due` picks and no published version needs, and deletes the files that only they used.
pub async fn expire(
    table: &mut Table,
    due: &(dyn Fn(&Table) -> BTreeSet<i64> + Sync),
    commit_turn: &Mutex<()>,
    work: &mut Work,
) -> Result<()> {
    let released = publish::before_expiry(table, due(table)).await?;
    let turn = commit_turn.lock().await;
    for _ in 0..COMMIT_TRIES {
        table.refresh().await?;
        let ids = released.among(table, &due(table));
        if ids.is_empty() {
            return Ok(());
        }
        let Some((snapshots, statistics)) = remove_snapshots(table, &ids).await? else { continue };
        drop(turn);
        work.expired_snapshots += snapshots.len();
        work.deleted_files += match delete_files(table, &snapshots, statistics).await {
            // Someone else is deleting the same files. What is left is an orphan, and goes later.
            Err(error) if error.kind == ErrorKind::Stale => 0,
            deleted => deleted?,
        };
        return publish::after_expiry(table, &snapshots).await;
    }
    Err(Error::stale("expiry keeps meeting conflicts"))
}

/// Takes the snapshots out of the metadata, and returns them with their statistics files. None after a conflict.
async fn remove_snapshots(table: &mut Table, ids: &BTreeSet<i64>) -> Result<Option<(Vec<SnapshotRef>, Vec<String>)>> {
    let metadata = table.metadata();
    let snapshots = ids.iter().filter_map(|id| metadata.snapshot_by_id(*id).cloned()).collect();
    let columns = ids.iter().filter_map(|&snapshot_id| {
        Some((
            metadata.statistics_for_snapshot(snapshot_id)?.statistics_path.clone(),
            TableUpdate::RemoveStatistics { snapshot_id },
        ))
    });
    let partitions = ids.iter().filter_map(|&snapshot_id| {
        Some((
            metadata.partition_statistics_for_snapshot(snapshot_id)?.statistics_path.clone(),
            TableUpdate::RemovePartitionStatistics { snapshot_id },
        ))
    });
    let (statistics, mut updates): (Vec<_>, Vec<_>) = columns.chain(partitions).unzip();
    updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: ids.iter().copied().collect() });
    let requirements =
        table.loaded().refs.iter().map(|(name, reference)| ref_is(name, Some(reference.snapshot_id))).collect();
    Ok(table.update(requirements, updates).await?.landed()?.map(|()| (snapshots, statistics)))
}

/// The retained snapshots that can share a file with an expired one.
///
/// A file's life is one stretch of history. Where that is a single line, only the ends of what is retained need a look.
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
    let mut found: Vec<_> =
        metadata.snapshots().filter(|snapshot| !is_one_line || !inner.contains(&snapshot.snapshot_id())).collect();
    found.sort_by_key(|snapshot| snapshot.sequence_number());
    found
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
    for snapshot in if forked { metadata.snapshots().collect() } else { neighbours(table) } {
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
