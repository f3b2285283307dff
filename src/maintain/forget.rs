//! Removes all that a table keeps of its past: older snapshots, the manifests' entries of deleted files, and orphans.
//!
//! It is safe beside running writers, since a new generation lets none of their earlier files be committed.

use std::collections::BTreeSet;
use std::time::Duration;

use iceberg::TableUpdate;
use tokio::sync::Mutex;

use super::retention::is_own_tag;
use super::work::Work;
use super::{expire, orphans};
use crate::error::{Error, Result};
use crate::table::{Change, Contents, Edit, Table};

/// What a table had before a commit that started a new generation.
pub struct Past {
    /// That of the commit.
    sequence: i64,
    /// All its files. Expiry can turn more of them into orphans.
    files: BTreeSet<String>,
    /// Files that a write to local disk had begun. A writer that is still alive fails without its file, and tries again.
    unfinished: Vec<String>,
}

pub fn check_may_delete(table: &Table) -> Result<()> {
    match table.property("gc.enabled") {
        Some(false) => Err(Error::stop("its property gc.enabled is false, so none of its files may be deleted")),
        _ => Ok(()),
    }
}

/// The branches and tags that are neither the table's own branch nor Frazil's tags, with their snapshots.
pub fn foreign_refs(table: &Table) -> impl Iterator<Item = (&String, &iceberg::spec::SnapshotReference)> {
    table.loaded().refs.iter().filter(|(name, _)| *name != table.branch() && !is_own_tag(name))
}

/// Expires every snapshot that `is_due`, with Frazil's tags on them.
pub(super) async fn expire_all(
    table: &mut Table,
    is_due: &(dyn Fn(&Table, i64) -> bool + Sync),
    work: &mut Work,
) -> Result<()> {
    table.refresh().await?;
    let untag = |table: &Table| {
        let tags = table.loaded().refs.iter().filter(|(name, tag)| is_own_tag(name) && is_due(table, tag.snapshot_id));
        Ok(Change::metadata(
            Vec::new(),
            tags.map(|(name, _)| TableUpdate::RemoveSnapshotRef { ref_name: name.clone() }).collect(),
        ))
    };
    table.commit_metadata(untag).await?;
    let due = |table: &Table| {
        let is_named = |id: &i64| table.loaded().refs.values().any(|reference| reference.snapshot_id == *id);
        let ids = table.metadata().snapshots().map(|snapshot| snapshot.snapshot_id());
        ids.filter(|id| is_due(table, *id) && !is_named(id)).collect()
    };
    expire::expire(table, &due, &Mutex::default(), work).await
}

impl Past {
    pub async fn end(table: &mut Table) -> Result<Self> {
        let mut files: BTreeSet<String> = orphans::find(table, Duration::ZERO).await?.into_iter().collect();
        files.extend(table.store().list(table.metadata().location()).await?.into_iter().map(|file| file.uri));
        let unfinished = files.iter().filter(|uri| crate::storage::is_unfinished(uri)).cloned().collect();
        let stage =
            |table: &Table, _: &Contents| Ok(Some(Edit { rewrites_manifests: true, ..table.next_generation()? }));
        let landed = table.commit_snapshot(&[], stage).await?.ok_or_else(|| Error::stale("it changed meanwhile"))?;
        Ok(Self { sequence: landed.sequence, files, unfinished })
    }

    /// A published table must have been published since `end`. The snapshots of other branches and tags stay.
    pub async fn expire_snapshots(&self, table: &mut Table, work: &mut Work) -> Result<()> {
        let is_due = |table: &Table, id| {
            table.metadata().snapshot_by_id(id).is_some_and(|own| own.sequence_number() < self.sequence)
        };
        expire_all(table, &is_due, work).await?;
        let is_named = |id: i64| foreign_refs(table).any(|(_, reference)| reference.snapshot_id == id);
        match table.metadata().snapshots().map(|own| own.snapshot_id()).any(|id| is_due(table, id) && !is_named(id)) {
            true => Err(Error::stale("a published version still needs an older snapshot; see `frazil status`")),
            false => Ok(()),
        }
    }

    pub async fn delete_orphans(self, table: &mut Table, work: &mut Work) -> Result<()> {
        // Some may have been committed just before the new generation.
        let mut found = orphans::find(table, Duration::ZERO).await?;
        found.retain(|uri| self.files.contains(uri));
        found.extend(self.unfinished);
        table.delete_files(found.clone()).await?;
        work.orphans.extend(found);
        Ok(())
    }
}
