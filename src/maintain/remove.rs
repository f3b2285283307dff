//! Removes a whole table. Its files go before its catalog entry, so that what a kill leaves can be found again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::forget::check_may_delete;
use super::orphans;
use crate::error::{ErrorKind, Result};
use crate::table::{Table, profile};
use crate::{publish, storage};

pub fn has_begun(table: &Table) -> bool {
    table.property(profile::DROPPING) == Some(true)
}

/// Marks the table, so that Frazil writes no more to it while some of its files are gone.
pub async fn begin(table: &mut Table) -> Result<()> {
    if has_begun(table) {
        return Ok(());
    }
    table.check_owner().await?;
    table.set_properties([(profile::DROPPING.to_owned(), "true".to_owned())].into()).await
}

/// An earlier attempt may have deleted the file that was to be read.
fn unless_gone<T>(read: Result<Vec<T>>) -> Result<Vec<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::Stale => Ok(Vec::new()),
        read => read,
    }
}

/// The files of all snapshots, in steps. Each file comes before the one that names it.
async fn snapshot_files(table: &Table) -> Result<[Vec<String>; 3]> {
    let (mut files, mut manifests, mut lists) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for snapshot in table.metadata().snapshots() {
        for manifest in unless_gone(table.manifest_list(snapshot).await)? {
            if manifests.insert(manifest.manifest_path.clone()) {
                files.extend(unless_gone(table.live_paths(&manifest).await)?);
            }
        }
        lists.push(snapshot.manifest_list().to_owned());
    }
    files.extend(table.metadata().statistics_iter().map(|file| file.statistics_path.clone()));
    files.extend(table.metadata().partition_statistics_iter().map(|file| file.statistics_path.clone()));
    Ok([Vec::from_iter(files), Vec::from_iter(manifests), lists])
}

/// A file that was imported from elsewhere may have other users, and stays.
async fn delete_own(table: &Table, mut files: Vec<String>) -> Result<()> {
    files.retain(|uri| table.encloses(uri));
    table.delete_files(files).await
}

/// Deletes the table's published versions, its orphans and the files of its snapshots.
pub async fn delete_contents(table: &mut Table) -> Result<()> {
    if check_may_delete(table).is_err() {
        return Ok(());
    }
    let orphans = unless_gone(orphans::find(table, Duration::ZERO).await)?;
    let is_alone = orphans::is_alone(table).await?;
    let mut steps = publish::files_to_drop(table, is_alone).await?;
    steps.push(orphans);
    if is_alone {
        let listed = table.store().list(table.metadata().location()).await?;
        steps.push(listed.into_iter().map(|file| file.uri).filter(|uri| storage::is_unfinished(uri)).collect());
    }
    steps.extend(snapshot_files(table).await?);
    for files in steps {
        delete_own(table, files).await?;
    }
    Ok(())
}

/// Takes the table out of its catalog, and deletes its metadata files.
pub async fn drop_entry(table: &Table) -> Result<()> {
    if check_may_delete(table).is_err() {
        return table.catalog().drop_table(&table.name).await;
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
