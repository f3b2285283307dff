//! One commit request, and how to look for it in the reloaded table.

use super::decide::{Evidence, Fate, SnapshotLink, fate_of_metadata_file, fate_of_snapshot};
use crate::table::Table;
use crate::table::edit::Edit;
use crate::table::manifests::Contents;
use crate::table::state::ancestry;

/// A commit that landed. For one that changed only metadata it is empty.
#[derive(Default)]
pub struct Landed {
    pub snapshot_id: i64,
    pub sequence: i64,
    pub contents: Contents,
    pub edit: Edit,
}

/// One request to the catalog.
#[derive(Default)]
pub struct Attempt {
    /// None for a change of metadata alone.
    pub snapshot: Option<SnapshotLink>,
    /// The head that it asserts; none for a branch that does not exist.
    pub asserted_head: Option<i64>,
    pub manifests: Vec<String>,
    pub metadata_file: Option<String>,
    /// What the driver returns if this attempt lands.
    pub landed: Landed,
}

impl Attempt {
    pub fn fate(&self, table: &Table) -> Fate {
        let by_file = self.metadata_file.as_ref().map(|file| fate_of_metadata_file(file, &table.metadata_history()));
        let Some(snapshot) = self.snapshot else {
            // A metadata change leaves no snapshot to look for. Its writer checks whether it is still needed.
            return by_file.filter(|fate| *fate != Fate::Unknown).unwrap_or(Fate::Pending);
        };
        let metadata = table.metadata();
        let link = |own: &iceberg::spec::SnapshotRef| SnapshotLink {
            id: own.snapshot_id(),
            parent: own.parent_snapshot_id(),
            sequence: own.sequence_number(),
        };
        let links: Vec<SnapshotLink> =
            ancestry(metadata, metadata.snapshot_for_ref(table.branch())).map(link).collect();
        let evidence = Evidence {
            has_snapshot: metadata.snapshot_by_id(snapshot.id).is_some(),
            is_unmoved: links.first().map(|head| head.id) == self.asserted_head,
            ancestry: &links,
        };
        // Where the catalog stores only a pointer, the metadata log shows which file won, so it is asked first.
        let by_file = by_file.filter(|fate| *fate != Fate::Unknown && !evidence.has_snapshot);
        by_file.unwrap_or_else(|| fate_of_snapshot(snapshot, &evidence))
    }
}
