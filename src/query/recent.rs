//! A table's last commits and schema changes, small enough to be held for every table.

use std::collections::BTreeMap;

use iceberg::spec::{Schema, SnapshotRef, Type};
use serde::Serialize;

use super::status::{row_count, total};
use crate::change::time::format_millis;
use crate::table::Table;
use crate::table::state::ancestry;

const MAX_COMMITS: usize = 10;
const MAX_SCHEMA_CHANGES: usize = 10;

/// Both lists have the newest first.
#[derive(Default, Serialize)]
pub struct Recent {
    commits: Vec<Commit>,
    schema_changes: Vec<SchemaChange>,
}

#[derive(Serialize)]
struct Commit {
    /// Text, since JavaScript would round the number.
    snapshot_id: String,
    time: String,
    operation: String,
    added_rows: u64,
    added_deletes: u64,
    rows: Option<u64>,
}

#[derive(Serialize)]
struct SchemaChange {
    schema_id: i32,
    /// Of the oldest retained snapshot with this schema. Iceberg does not store when a schema was made.
    first_commit: Option<String>,
    changes: Vec<String>,
}

impl Recent {
    pub fn of(table: &Table) -> Self {
        let snapshots: Vec<&SnapshotRef> = ancestry(table.metadata(), table.head()).collect();
        let mut schemas: Vec<_> = table.metadata().schemas_iter().collect();
        schemas.sort_by_key(|schema| schema.schema_id());
        let mut schema_changes = Vec::new();
        for pair in schemas.windows(2).rev().take(MAX_SCHEMA_CHANGES) {
            let schema_id = pair[1].schema_id();
            let first = snapshots.iter().rfind(|snapshot| snapshot.schema_id() == Some(schema_id));
            schema_changes.push(SchemaChange {
                schema_id,
                first_commit: first.map(|snapshot| format_millis(snapshot.timestamp_ms())),
                changes: differences(&fields_of(pair[0]), &fields_of(pair[1])),
            });
        }
        Self { commits: snapshots.iter().copied().take(MAX_COMMITS).map(commit_of).collect(), schema_changes }
    }
}

fn commit_of(snapshot: &SnapshotRef) -> Commit {
    let figure = |name: &str| total(Some(snapshot), name);
    Commit {
        snapshot_id: snapshot.snapshot_id().to_string(),
        time: format_millis(snapshot.timestamp_ms()),
        operation: snapshot.summary().operation.as_str().to_owned(),
        added_rows: figure("added-records"),
        added_deletes: figure("added-position-deletes").saturating_add(figure("added-equality-deletes")),
        rows: row_count(Some(snapshot)),
    }
}

/// Each field's full name, its type and whether it is required, by its id.
type Fields = BTreeMap<i32, (String, String, bool)>;

fn fields_of(schema: &Schema) -> Fields {
    let mut fields = Fields::new();
    for (id, name) in schema.field_id_to_name_map() {
        let Some(field) = schema.field_by_id(*id) else { continue };
        // The fields of a struct are listed on their own.
        let kind = match field.field_type.as_ref() {
            Type::Struct(_) => "struct".to_owned(),
            other => other.to_string(),
        };
        fields.insert(*id, (name.clone(), kind, field.required));
    }
    fields
}

fn differences(before: &Fields, after: &Fields) -> Vec<String> {
    let dropped = before.iter().filter(|(id, _)| !after.contains_key(*id));
    let mut changes: Vec<String> = dropped.map(|(_, (name, _, _))| format!("dropped {name}")).collect();
    for (id, (name, kind, is_required)) in after {
        let Some((old_name, old_kind, was_required)) = before.get(id) else {
            changes.push(format!("added {name} ({kind})"));
            continue;
        };
        if old_name != name {
            changes.push(format!("renamed {old_name} to {name}"));
        }
        if old_kind != kind {
            changes.push(format!("changed {name} from {old_kind} to {kind}"));
        }
        if was_required != is_required {
            changes.push(format!("made {name} {}", if *is_required { "required" } else { "optional" }));
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(list: &[(i32, &str, &str, bool)]) -> Fields {
        list.iter().map(|&(id, name, kind, required)| (id, (name.to_owned(), kind.to_owned(), required))).collect()
    }

    #[test]
    fn fields_are_matched_by_their_ids() {
        let before = fields(&[(1, "id", "int", true), (2, "note", "string", true), (3, "old", "date", false)]);
        let after = fields(&[(1, "id", "long", true), (2, "text", "string", false), (4, "old", "string", false)]);
        let expected = [
            "dropped old",
            "changed id from int to long",
            "renamed note to text",
            "made text optional",
            "added old (string)",
        ];
        assert_eq!(differences(&before, &after), expected);
        assert!(differences(&after, &after).is_empty());
    }
}
