//! Which snapshots to publish next, and what a version records of its snapshot.

use std::collections::HashMap;

use iceberg::spec::{Operation, SchemaRef, SnapshotRef};
use serde::{Deserialize, Serialize};

use crate::change::{Column, schema};
use crate::error::Result;
use crate::table::state::ancestry;
use crate::table::{Contents, Table};

/// A log that is further behind skips to the current snapshot.
pub const MAX_CATCH_UP: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedSnapshot {
    #[serde(rename = "icebergTableUuid")]
    pub table_uuid: String,
    #[serde(rename = "icebergSnapshotId")]
    pub snapshot_id: i64,
    #[serde(rename = "icebergTimestampMs")]
    pub timestamp_ms: i64,
    #[serde(rename = "icebergSchemaId")]
    pub schema_id: i32,
}

impl PublishedSnapshot {
    /// A table that was dropped may have left its log at the same location.
    pub fn is_of(&self, table: &Table) -> bool {
        self.table_uuid == table.metadata().uuid().to_string()
    }
}

/// A snapshot, and the schema to publish it with.
pub struct Target {
    pub snapshot: SnapshotRef,
    pub schema: SchemaRef,
    pub columns: Vec<Column>,
    pub contents: Contents,
    pub published: PublishedSnapshot,
    /// Where `contents` has converted files: the stored file to copy for each.
    pub converted: HashMap<String, String>,
}

impl Target {
    pub async fn load(table: &Table, snapshot: SnapshotRef, schema: SchemaRef) -> Result<Self> {
        let is_head = table.head().is_some_and(|head| head.snapshot_id() == snapshot.snapshot_id());
        let contents = if is_head { table.contents().await? } else { table.contents_of(Some(&snapshot)).await? };
        let published = PublishedSnapshot {
            table_uuid: table.metadata().uuid().to_string(),
            snapshot_id: snapshot.snapshot_id(),
            timestamp_ms: snapshot.timestamp_ms(),
            schema_id: schema.schema_id(),
        };
        Ok(Self {
            columns: schema::columns_of(&schema)?,
            snapshot,
            schema,
            contents,
            published,
            converted: HashMap::new(),
        })
    }

    /// Whether it has the same rows as the version before it.
    pub fn keeps_rows_of(&self, previous: Option<&PublishedSnapshot>) -> bool {
        self.snapshot.summary().operation == Operation::Replace
            && previous.is_some_and(|published| self.snapshot.parent_snapshot_id() == Some(published.snapshot_id))
    }
}

pub fn descends_from(table: &Table, snapshot_id: i64) -> bool {
    ancestry(table.metadata(), table.head()).any(|snapshot| snapshot.snapshot_id() == snapshot_id)
}

/// How many snapshots of a line of history, given newest first by id and parent, become versions. Pure.
fn count_due(line: &[(i64, Option<i64>)], published: Option<i64>, follows: bool) -> usize {
    let next = line.iter().take(MAX_CATCH_UP).position(|(_, parent)| *parent == published);
    match next {
        _ if line.first().is_none_or(|(head, _)| Some(*head) == published) => 0,
        Some(behind) if follows => behind + 1,
        _ => 1,
    }
}

/// What to publish after `published`, oldest first. A log that `follows` the table gets a version for each snapshot.
pub fn pending(
    table: &Table,
    published: Option<&PublishedSnapshot>,
    follows: bool,
) -> Result<Vec<(SnapshotRef, SchemaRef)>> {
    let (metadata, current) = (table.metadata(), table.schema());
    let line: Vec<&SnapshotRef> = ancestry(metadata, table.head()).take(MAX_CATCH_UP).collect();
    let Some(&head) = line.first() else { return Ok(Vec::new()) };
    let own = head.schema(metadata)?;
    // An added column is published with its first values, which come soon. Any other schema change is published at
    // once, since no snapshot may follow for a long time.
    let can_wait = follows && current.as_struct().fields().starts_with(own.as_struct().fields());
    let schema = if can_wait { own } else { current.clone() };

    let ids: Vec<_> = line.iter().map(|snapshot| (snapshot.snapshot_id(), snapshot.parent_snapshot_id())).collect();
    let count = count_due(&ids, published.map(|published| published.snapshot_id), follows);
    let has_schema =
        |published: &PublishedSnapshot| [schema.schema_id(), current.schema_id()].contains(&published.schema_id);
    if count == 0 && published.is_some_and(has_schema) {
        return Ok(Vec::new());
    }
    let mut due = vec![(head.clone(), schema)];
    for &snapshot in line.iter().take(count).skip(1) {
        due.push((snapshot.clone(), snapshot.schema(metadata)?));
    }
    due.reverse();
    Ok(due)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(newest: i64) -> Vec<(i64, Option<i64>)> {
        (1..=newest).rev().map(|id| (id, (id > 1).then_some(id - 1))).collect()
    }

    #[test]
    fn a_following_log_takes_each_snapshot() {
        assert_eq!(count_due(&line(5), None, true), 5);
        assert_eq!(count_due(&line(5), Some(3), true), 2);
        assert_eq!(count_due(&line(5), Some(5), true), 0);
        assert_eq!(count_due(&[], None, true), 0);
    }

    #[test]
    fn any_other_takes_the_current_one() {
        assert_eq!(count_due(&line(5), Some(3), false), 1);
        // Rolled back; too far behind; new to a table whose first snapshots have expired.
        assert_eq!(count_due(&line(5), Some(9), true), 1);
        assert_eq!(count_due(&line(500), Some(3), true), 1);
        assert_eq!(count_due(&line(5)[..3], None, true), 1);
    }
}
