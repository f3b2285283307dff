//! Turns an edit into a snapshot: it writes the manifests, and gives the updates that a catalog applies.

use std::sync::Arc;

use iceberg::spec::{Schema, Snapshot, SnapshotReference, SnapshotRetention, TableMetadataBuilder};
use iceberg::{TableRequirement, TableUpdate};

use super::attempt::{Attempt, Landed};
use super::decide::SnapshotLink;
use crate::clock;
use crate::error::{Error, Result};
use crate::table::Table;
use crate::table::edit::Edit;
use crate::table::manifest_writer::ManifestWriter;
use crate::table::state::{SUMMARY_KEY, State, copy_key};
use crate::table::summary::summarize;

impl Table {
    /// The updates that make `schema` the current one, and the schema with the id that it then has.
    pub fn schema_updates(&self, schema: Schema) -> Result<(Schema, Vec<TableUpdate>)> {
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

    /// What every commit asserts.
    pub(super) fn usual_requirements(&self, updates: &[TableUpdate]) -> Vec<TableRequirement> {
        let metadata = self.metadata();
        let mut requirements = vec![
            TableRequirement::UuidMatch { uuid: metadata.uuid() },
            TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
        ];
        if updates.iter().any(|update| matches!(update, TableUpdate::AddSchema { .. })) {
            requirements
                .push(TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() });
        }
        requirements
    }

    /// Writes a snapshot on top of the head that was loaded.
    pub async fn write_snapshot(&self, edit: Edit) -> Result<(Attempt, Vec<TableRequirement>, Vec<TableUpdate>)> {
        let now = clock::now_ms();
        let max_age_ms = clock::millis(self.settings.maintenance.orphan_grace / 2);
        if edit.added.iter().any(|new| now - new.started_ms > max_age_ms) {
            return Err(Error::stale(
                "its files waited for more than half of `maintenance.orphan_grace`, so they may have been cleaned up",
            ));
        }
        if edit.added.iter().any(|new| new.generation < self.generation()) {
            return Err(Error::stale("rows were erased while its files were being written"));
        }
        let (schema, mut updates) = match &edit.schema {
            Some(schema) => self.schema_updates(schema.clone()).map(|(schema, updates)| (Arc::new(schema), updates))?,
            None => (self.schema().clone(), Vec::new()),
        };
        let (snapshot_id, sequence) = ((clock::random() >> 1).cast_signed(), self.metadata().next_sequence_number());
        let writer = ManifestWriter { table: self, schema: schema.clone(), snapshot_id, sequence };
        let files = writer.write(&self.contents().await?, &edit).await?;

        let mut summary = summarize(&edit, &files.contents);
        // Maintaining another writer's table must not give it offsets, which would override `start` when it is adopted.
        let has_state =
            edit.state != State::default() || self.metadata().properties().contains_key(&copy_key(self.branch()));
        if has_state {
            summary.additional_properties.insert(SUMMARY_KEY.into(), edit.state.to_json(None)?);
            let copy = (copy_key(self.branch()), edit.state.to_json(Some(sequence))?);
            updates.push(TableUpdate::SetProperties {
                updates: edit.properties.clone().into_iter().chain([copy]).collect(),
            });
        } else if !edit.properties.is_empty() {
            updates.push(TableUpdate::SetProperties { updates: edit.properties.clone() });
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
        let snapshot = if self.is_version_3() {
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
        let attempt = Attempt {
            snapshot: Some(SnapshotLink {
                id: snapshot_id,
                parent: self.head().map(|head| head.snapshot_id()),
                sequence,
            }),
            asserted_head: self.metadata().snapshot_for_ref(self.branch()).map(|head| head.snapshot_id()),
            manifests: files.written,
            metadata_file: None,
            landed: Landed { snapshot_id, sequence, contents: files.contents, edit },
        };
        Ok((attempt, vec![self.head_unchanged()], updates))
    }
}
