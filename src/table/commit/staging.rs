//! The usual ways to stage a change, for writers that need no type of their own.

use std::collections::HashMap;

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};

use super::attempt::Landed;
use super::{Change, StagedChange, Writer, publish};
use crate::error::Result;
use crate::table::Table;
use crate::table::edit::{Edit, NewFile};
use crate::table::manifests::Contents;

struct FromMetadata<F>(F);

#[async_trait]
impl<F: FnMut(&Table) -> Result<Option<Change>> + Send> Writer for FromMetadata<F> {
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>> {
        (self.0)(table)
    }
}

struct WithFiles<'a, F>(&'a [NewFile], F);

#[async_trait]
impl<F: FnMut(&Table, &Contents) -> Result<Option<Edit>> + Send> Writer for WithFiles<'_, F> {
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>> {
        let contents = table.contents().await?;
        Ok((self.1)(table, &contents)?.map(Change::from))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.0.iter().collect()
    }
}

impl Table {
    pub async fn commit(&mut self, writer: &mut dyn Writer) -> Result<Option<Landed>> {
        publish(vec![StagedChange { table: self, writer }]).await.pop().unwrap_or(Ok(None))
    }

    /// Commits the edit that `stage` builds from the head's contents. `files` must be newly written: the driver deletes
    /// those that no commit can name.
    pub async fn commit_snapshot(
        &mut self,
        files: &[NewFile],
        stage: impl FnMut(&Table, &Contents) -> Result<Option<Edit>> + Send,
    ) -> Result<Option<Landed>> {
        self.commit(&mut WithFiles(files, stage)).await
    }

    /// Commits `edit` only if the table's head and schema are still as loaded. Otherwise it gives none, and its added
    /// files are discarded.
    pub async fn commit_on_head(&mut self, edit: Edit) -> Result<Option<Landed>> {
        let base = self.version();
        self.commit_snapshot(&edit.added, |table, _| Ok((table.version() == base).then(|| edit.clone()))).await
    }

    /// Changes the metadata as `stage` says, which must give none once the table has the change.
    pub async fn commit_metadata(
        &mut self,
        stage: impl FnMut(&Table) -> Result<Option<Change>> + Send,
    ) -> Result<bool> {
        Ok(self.commit(&mut FromMetadata(stage)).await?.is_some())
    }

    /// Stores those of the properties that differ.
    pub async fn set_properties(&mut self, properties: HashMap<String, String>) -> Result<()> {
        let stage = |table: &Table| {
            let mut updates = properties.clone();
            updates.retain(|name, value| table.metadata().properties().get(name) != Some(value));
            let updates = Vec::from_iter((!updates.is_empty()).then_some(TableUpdate::SetProperties { updates }));
            Ok(Change::metadata(Vec::new(), updates))
        };
        self.commit_metadata(stage).await.map(drop)
    }

    /// Holds if nobody has committed to the branch since the table was loaded.
    pub fn head_unchanged(&self) -> TableRequirement {
        let snapshot_id = self.metadata().snapshot_for_ref(self.branch()).map(|head| head.snapshot_id());
        TableRequirement::RefSnapshotIdMatch { r#ref: self.branch().to_owned(), snapshot_id }
    }

    /// Changes with every snapshot, rollback, schema and upgrade.
    pub fn version(&self) -> impl PartialEq + Send + Sync + use<> {
        let (metadata, head) = (self.metadata(), self.head().map(|head| head.snapshot_id()));
        (head, metadata.last_sequence_number(), metadata.current_schema_id(), metadata.format_version())
    }

    /// For files that no snapshot names. It tries them all, even if one delete fails.
    pub async fn delete_files(&self, paths: Vec<String>) -> Result<()> {
        use futures::StreamExt;
        let paths: std::collections::BTreeSet<String> = paths.into_iter().collect();
        let deletes = futures::stream::iter(paths).map(|path| async move { self.store().delete(&path).await });
        deletes.buffer_unordered(8).fold(Ok(()), |outcome, deleted| async move { outcome.and(deleted) }).await
    }
}
