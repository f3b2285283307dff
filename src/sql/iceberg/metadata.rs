//! An Iceberg table's snapshots and files.

use std::collections::BTreeMap;

use iceberg::spec::{DataContentType, SnapshotRef};

use super::version::Version;
use crate::change::time::format_millis;
use crate::error::Result;
use crate::sql::listing::{File, Snapshot};
use crate::table::{Entry, LiveRows, Table};

pub fn snapshots(table: &Table) -> Vec<Snapshot> {
    let mut all: Vec<&SnapshotRef> = table.metadata().snapshots().collect();
    all.sort_by_key(|snapshot| (snapshot.sequence_number(), snapshot.timestamp_ms()));
    let describe = |snapshot: &SnapshotRef| {
        let refs = table.loaded().refs.iter().filter(|(_, own)| own.snapshot_id == snapshot.snapshot_id());
        Snapshot {
            snapshot_id: snapshot.snapshot_id(),
            parent_id: snapshot.parent_snapshot_id(),
            committed_at: format_millis(snapshot.timestamp_ms()),
            operation: Some(snapshot.summary().operation.as_str().to_owned()),
            summary: serde_json::to_string(&BTreeMap::from_iter(&snapshot.summary().additional_properties)).ok(),
            refs: refs.map(|(name, _)| name.clone()).collect(),
        }
    };
    all.into_iter().map(describe).collect()
}

/// As `name=value/…`. A field's source may have been dropped, so its type is sought in every schema.
fn partition_text(table: &Table, entry: &Entry) -> String {
    let (metadata, values) = (table.metadata(), entry.file.partition().iter());
    let fields = metadata.partition_spec_by_id(entry.partition_key.spec_id).into_iter().flat_map(|spec| spec.fields());
    let text = |(field, value): (&iceberg::spec::PartitionField, _)| {
        let mut schemas = [table.schema()].into_iter().chain(metadata.schemas_iter());
        let source = schemas.find_map(|schema| schema.field_by_id(field.source_id))?;
        let kind = field.transform.result_type(&source.field_type).ok()?;
        Some(format!("{}={}", field.name, field.transform.to_human_string(&kind, value)))
    };
    fields.zip(values).filter_map(text).collect::<Vec<_>>().join("/")
}

pub async fn files(Version { table, snapshot, .. }: &Version) -> Result<Vec<File>> {
    let contents = table.contents_of(snapshot.as_ref()).await?;
    let live = LiveRows::load(table, &contents).await?;
    let describe = |entry: &Entry| File {
        content: match entry.file.content_type() {
            DataContentType::Data => "data",
            DataContentType::PositionDeletes => "position deletes",
            DataContentType::EqualityDeletes => "equality deletes",
        },
        file_path: entry.path().to_owned(),
        partition: partition_text(table, entry),
        record_count: Some(entry.rows()),
        deleted_count: live.slot_of(entry.path()).map(|slot| live.files[&slot].deleted.len()),
        file_size_in_bytes: entry.bytes(),
    };
    Ok(contents.files().map(|entry| describe(entry)).collect())
}
