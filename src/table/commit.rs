//! The commit path of every writer: one attempt, behind the fence.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use iceberg::spec::{DataFile, Schema, Snapshot, SnapshotReference, SnapshotRetention, TableMetadataBuilder};
use iceberg::{TableRequirement, TableUpdate};

use super::catalog::Outcome;
use super::manifest_writer::ManifestWriter;
use super::state::{SUMMARY_KEY, State, copy_key};
use super::summary::summarize;
use super::{Contents, Entry, Table};
use crate::clock;
use crate::error::{Error, Result};
use crate::observe::metrics;
use crate::safeguard::Safeguard;

#[derive(Clone)]
pub struct NewFile {
    pub file: DataFile,
    pub spec_id: i32,
    pub started_ms: i64,
    /// The data sequence number, where it is not the commit's own.
    pub sequence: Option<i64>,
}

impl NewFile {
    /// For deletes that are committed together with the file.
    pub fn as_entry(&self) -> Entry {
        Entry {
            file: self.file.clone(),
            scope: super::Scope::new(self.spec_id, self.file.partition()),
            sequence: 0,
            file_sequence: 0,
            snapshot_id: 0,
            first_row_id: None,
        }
    }
}

/// What one snapshot changes.
#[derive(Default)]
pub struct Edit {
    pub added: Vec<NewFile>,
    pub removed: Vec<Arc<Entry>>,
    pub state: State,
    /// The table has the same rows afterwards, so readers of changes can skip the snapshot.
    pub keeps_rows: bool,
    /// A schema that takes effect with the snapshot.
    pub schema: Option<Schema>,
}

impl Table {
    /// Changes the metadata alone, if the schema is still the one that was loaded.
    pub async fn update(
        &mut self,
        mut requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Outcome<()>> {
        if self.is_resting {
            return Ok(Outcome::Conflict);
        }
        let metadata = self.metadata();
        requirements.push(TableRequirement::UuidMatch { uuid: metadata.uuid() });
        requirements.push(TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() });
        if updates.iter().any(|update| matches!(update, TableUpdate::AddSchema { .. })) {
            requirements
                .push(TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() });
        }
        Ok(match self.catalog.commit(&self.name, &self.loaded, requirements, updates).await? {
            Outcome::Committed(loaded) => {
                self.set_loaded(loaded)?;
                Outcome::Committed(())
            }
            Outcome::Unknown(cause) if Safeguard::UnknownOutcome.holds() => Outcome::Unknown(cause),
            Outcome::Conflict | Outcome::Unknown(_) => Outcome::Conflict,
        })
    }

    /// Holds if nobody has committed to the branch since the table was loaded.
    pub fn head_unchanged(&self) -> TableRequirement {
        let snapshot_id = self.metadata().snapshot_for_ref(self.branch()).map(|head| head.snapshot_id());
        TableRequirement::RefSnapshotIdMatch { r#ref: self.branch().to_owned(), snapshot_id }
    }

    /// The updates that make `schema` the current one, and the schema with the id that it then has.
    pub(super) fn schema_updates(&self, schema: Schema) -> Result<(Schema, Vec<TableUpdate>)> {
        let same = |other: &Schema| {
            other.as_struct() == schema.as_struct()
                && other.identifier_field_ids().collect::<std::collections::BTreeSet<_>>()
                    == schema.identifier_field_ids().collect()
        };
        if let Some(known) = self
            .metadata()
            .schemas_iter()
            .filter(|known| same(known))
            .min_by_key(|known| known.schema_id() != self.schema().schema_id())
        {
            let switch = (known.schema_id() != self.schema().schema_id())
                .then(|| TableUpdate::SetCurrentSchema { schema_id: known.schema_id() });
            return Ok((Schema::clone(known), switch.into_iter().collect()));
        }
        let id = self.metadata().schemas_iter().map(|known| known.schema_id()).max().unwrap_or(0) + 1;
        let schema = schema.into_builder().with_schema_id(id).build()?;
        Ok((
            schema.clone(),
            vec![
                TableUpdate::AddSchema { schema },
                TableUpdate::SetCurrentSchema { schema_id: TableMetadataBuilder::LAST_ADDED },
            ],
        ))
    }

    /// Commits a snapshot on top of the head that was loaded, and returns its files.
    pub async fn commit(&mut self, edit: &Edit) -> Result<Outcome<Contents>> {
        let (now, started) = (clock::now_ms(), Instant::now());
        let max_age_ms = clock::millis(self.settings.maintenance.orphan_grace / 2);
        if edit.added.iter().any(|new| now - new.started_ms > max_age_ms) {
            return Err(Error::stale(
                "its files waited for more than half of `maintenance.orphan_grace`, so they may have been cleaned up",
            ));
        }
        let (schema, mut updates) = match &edit.schema {
            Some(schema) => self.schema_updates(schema.clone()).map(|(schema, updates)| (Arc::new(schema), updates))?,
            None => (self.schema().clone(), Vec::new()),
        };
        let (snapshot_id, sequence) = ((clock::random() >> 1).cast_signed(), self.metadata().next_sequence_number());
        let writer = ManifestWriter { table: self, schema: schema.clone(), snapshot_id, sequence };
        let files = writer.write(&self.contents().await?, edit).await?;

        let mut summary = summarize(edit, &files.contents);
        // Maintaining someone else's table must not give it offsets, which would outrank `start` when it is adopted.
        let has_state =
            edit.state != State::default() || self.metadata().properties().contains_key(&copy_key(self.branch()));
        if has_state {
            summary.additional_properties.insert(SUMMARY_KEY.into(), edit.state.to_json(None)?);
            updates.push(TableUpdate::SetProperties {
                updates: HashMap::from([(copy_key(self.branch()), edit.state.to_json(Some(sequence))?)]),
            });
        }
        let snapshot = Snapshot::builder()
            .with_snapshot_id(snapshot_id)
            .with_parent_snapshot_id(self.head().map(|head| head.snapshot_id()))
            .with_sequence_number(sequence)
            // Another worker's clock may be ahead, and time travel needs the order.
            .with_timestamp_ms(
                clock::now_ms()
                    .max(self.metadata().last_updated_ms())
                    .max(self.head().map_or(0, |head| head.timestamp_ms() + 1)),
            )
            .with_manifest_list(&files.manifest_list)
            .with_summary(summary)
            .with_schema_id(schema.schema_id());
        let snapshot = if self.has_lineage() {
            snapshot.with_row_range(self.metadata().next_row_id(), files.assigned_rows).build()
        } else {
            snapshot.build()
        };
        let retention = self
            .loaded
            .refs
            .get(self.branch())
            .map_or(SnapshotRetention::branch(None, None, None), |own| own.retention.clone());
        updates.extend([
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::SetSnapshotRef {
                ref_name: self.branch().to_owned(),
                reference: SnapshotReference::new(snapshot_id, retention),
            },
        ]);
        let outcome = self.update(vec![self.head_unchanged()], updates).await?;
        metrics::commit(&self.name, started.elapsed(), matches!(outcome, Outcome::Conflict));
        Ok(match outcome {
            Outcome::Committed(()) => {
                self.manifests.keep(&files.manifest_list, &files.contents);
                Outcome::Committed(files.contents)
            }
            Outcome::Conflict => {
                self.discard(files.written).await;
                Outcome::Conflict
            }
            // Only orphan cleaning may delete these files now.
            Outcome::Unknown(cause) => Outcome::Unknown(cause),
        })
    }

    /// Deletes files that no snapshot names. One that the store refuses does not keep the others.
    pub async fn delete_files(&self, paths: Vec<String>) -> Result<()> {
        use futures::StreamExt;
        let paths: std::collections::BTreeSet<String> = paths.into_iter().collect();
        let deletes = futures::stream::iter(paths).map(|path| async move { self.store().delete(&path).await });
        deletes.buffer_unordered(8).fold(Ok(()), |outcome, deleted| async move { outcome.and(deleted) }).await
    }

    /// For files that no snapshot ever named. One that stays behind is an orphan, and does no harm.
    pub async fn discard(&self, paths: Vec<String>) {
        let _ = self.delete_files(paths).await;
    }

    /// Stores those of the properties that differ.
    pub async fn set_properties(&mut self, mut properties: HashMap<String, String>) -> Result<()> {
        for _ in 0..10 {
            properties.retain(|name, value| self.metadata().properties().get(name) != Some(value));
            let updates = vec![TableUpdate::SetProperties { updates: properties.clone() }];
            if properties.is_empty() || self.update(Vec::new(), updates).await?.landed()?.is_some() {
                return Ok(());
            }
            self.refresh().await?;
        }
        Err(Error::endless_conflicts())
    }

    /// For the files of a commit that is known to have lost.
    pub async fn discard_files(&self, files: &[NewFile]) {
        self.discard(files.iter().map(|new| new.file.file_path().to_owned()).collect()).await;
    }
}
