//! Removes a whole table. Its files go before its catalog entry, so that what a kill leaves can be found again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use iceberg::spec::SnapshotRef;

use super::forget::check_may_delete;
use super::orphans;
use crate::catalog::metadata_file;
use crate::error::{ErrorKind, Result};
use crate::publish;
use crate::storage::{canonical_uri, is_unfinished};
use crate::table::{Table, profile};

pub fn has_begun(table: &Table) -> bool {
    table.property(profile::DROPPING) == Some(true)
}

/// Whether it is for Frazil to delete the table's files.
pub fn deletes_files(table: &Table) -> bool {
    check_may_delete(table).is_ok() && !table.catalog().owns_files()
}

/// Fails for a table that is another catalog's, or whose removal would get no further than its mark.
pub async fn check(table: &mut Table) -> Result<()> {
    if has_begun(table) {
        return Ok(());
    }
    table.check_owner().await?;
    if table.catalog().owns_files() {
        return check_may_delete(table).map_err(|error| error.at("its catalog would delete its files"));
    }
    if deletes_files(table) {
        let directory = table.metadata_directory();
        table.store().list(&directory).await?;
        // Deleting a file that is not there takes the same right.
        table.store().delete(&format!("{directory}/frazil-{}.absent", table.metadata().uuid())).await?;
    }
    Ok(())
}

/// Marks the table, so that Frazil writes no more to it while some of its files are gone.
pub async fn begin(table: &mut Table) -> Result<()> {
    if has_begun(table) {
        return Ok(());
    }
    check(table).await?;
    table.set_properties([(profile::DROPPING.to_owned(), "true".to_owned())].into()).await
}

/// An earlier attempt may have deleted the file that was to be read.
fn unless_gone<T>(read: Result<Vec<T>>) -> Result<Vec<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::Stale => Ok(Vec::new()),
        read => read,
    }
}

/// The data and delete files of `snapshots`, their manifests, and their manifest lists.
async fn files_of(table: &Table, snapshots: &[SnapshotRef]) -> Result<[BTreeSet<String>; 3]> {
    let (mut files, mut manifests, mut lists) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for snapshot in snapshots {
        if !lists.insert(snapshot.manifest_list().to_owned()) {
            continue;
        }
        for manifest in unless_gone(table.manifest_list(snapshot).await)? {
            if manifests.insert(manifest.manifest_path.clone()) {
                files.extend(unless_gone(table.live_paths(&manifest).await)?);
            }
        }
    }
    Ok([files, manifests, lists])
}

async fn list_location(table: &Table) -> Result<Vec<String>> {
    Ok(table.store().list(table.metadata().location()).await?.into_iter().map(|file| file.uri).collect())
}

/// The snapshots of the other Iceberg tables in or below the table's location. None if there is no such table. One
/// without a snapshot counts too, since the files of its first commit look like orphans.
async fn snapshots_of_neighbours(table: &Table) -> Result<Option<Vec<SnapshotRef>>> {
    let history: BTreeSet<String> = table.metadata_history().into_iter().map(canonical_uri).collect();
    let mut snapshots: Option<BTreeMap<String, SnapshotRef>> = None;
    for uri in list_location(table).await? {
        if !uri.contains(".metadata.json") || history.contains(&canonical_uri(&uri)) {
            continue;
        }
        match metadata_file::read(table.store(), uri, None).await {
            Ok(other) if other.metadata.uuid() != table.metadata().uuid() => {
                let by_list = other.metadata.snapshots().map(|own| (own.manifest_list().to_owned(), own.clone()));
                snapshots.get_or_insert_default().extend(by_list);
            }
            Err(error) if matches!(error.kind, ErrorKind::Outage | ErrorKind::Denied) => return Err(error),
            // It is the table's own, gone or half-written.
            _ => {}
        }
    }
    Ok(snapshots.map(|by_list| by_list.into_values().collect()))
}

/// A file that was imported from elsewhere may have other users, and stays.
async fn delete_own(table: &Table, mut files: Vec<String>) -> Result<()> {
    files.retain(|uri| table.encloses(uri));
    table.delete_files(files).await
}

/// Deletes the table's published versions, its orphans and the files of its snapshots. Each file goes before the one that
/// names it.
pub async fn delete_contents(table: &mut Table) -> Result<()> {
    if !deletes_files(table) {
        return Ok(());
    }
    // These are listed before the neighbours, so that none is of a table that is made here meanwhile.
    let mut unnamed = unless_gone(orphans::find(table, Duration::ZERO).await)?;
    unnamed.extend(list_location(table).await?.into_iter().filter(|uri| is_unfinished(uri)));
    let neighbours = snapshots_of_neighbours(table).await?;
    let is_alone = neighbours.is_none();
    let theirs = files_of(table, &neighbours.unwrap_or_default()).await?;
    let theirs: BTreeSet<String> = theirs.iter().flatten().map(|uri| canonical_uri(uri)).collect();
    for files in publish::files_to_drop(table, is_alone).await? {
        delete_own(table, files).await?;
    }
    if is_alone {
        delete_own(table, unnamed).await?;
    }

    let metadata = table.metadata();
    let snapshots: Vec<SnapshotRef> = metadata.snapshots().cloned().collect();
    let [mut files, manifests, lists] = files_of(table, &snapshots).await?;
    // A log that is left is another writer's. The table may have been made from its files, in place.
    if list_location(table).await?.iter().any(|uri| uri.contains("/_delta_log/") || uri.contains("/.hoodie/")) {
        files.retain(|uri| orphans::has_own_name(table, &canonical_uri(uri)));
    }
    files.extend(metadata.statistics_iter().map(|file| file.statistics_path.clone()));
    files.extend(metadata.partition_statistics_iter().map(|file| file.statistics_path.clone()));
    for step in [files, manifests, lists] {
        delete_own(table, step.into_iter().filter(|uri| !theirs.contains(&canonical_uri(uri))).collect()).await?;
    }
    Ok(())
}

/// Takes the table out of its catalog, and deletes its metadata files.
pub async fn drop_entry(table: &Table) -> Result<()> {
    if check_may_delete(table).is_err() {
        return table.catalog().drop_table(&table.name).await;
    }
    if table.catalog().owns_files() {
        return table.catalog().purge_table(&table.name).await;
    }
    let logged = table.metadata().metadata_log().iter().map(|log| log.metadata_file.clone());
    delete_own(table, logged.chain([table.owner_uri()]).collect()).await?;
    table.catalog().drop_table(&table.name).await?;
    // Credentials that the catalog gave out may have ended with the entry.
    let current = table.loaded().location.clone();
    if let Err(error) = delete_own(table, vec![current.clone()]).await {
        tracing::warn!(table = %table.name, "table {} is dropped, but {current} stays: {error}", table.name);
    }
    Ok(())
}

pub async fn remove_table(table: &mut Table) -> Result<()> {
    let name = table.name.clone();
    delete_contents(table).await.map_err(|error| error.at(&name))?;
    drop_entry(table).await.map_err(|error| error.at(&name))
}
