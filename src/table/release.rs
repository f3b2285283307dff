//! Drops older snapshots from an idle table's metadata in memory, since those of hundreds of tables would not fit.

use std::collections::HashSet;
use std::sync::Arc;

use iceberg::spec::TableMetadata;

use super::Table;
use super::state::{SUMMARY_KEY, ancestry};
use crate::error::Result;

/// About how much memory a parsed snapshot takes, with its summary.
const SNAPSHOT_BYTES: usize = 2500;

impl Table {
    /// Keeps only the snapshots back to the newest one with Frazil's state, if all of them take more than
    /// `allowed_bytes`.
    pub fn release_history(&mut self, allowed_bytes: usize) {
        if self.is_history_released || self.metadata().snapshots().len() * SNAPSHOT_BYTES <= allowed_bytes {
            return;
        }
        if let Some(metadata) = self.recent_metadata() {
            (self.loaded.metadata, self.is_history_released) = (Arc::new(metadata), true);
        }
    }

    /// Loads the full metadata again after `release_history`.
    pub async fn reload_history(&mut self) -> Result<()> {
        if self.is_history_released { self.refresh().await } else { Ok(()) }
    }

    fn recent_metadata(&self) -> Option<TableMetadata> {
        let (metadata, ancestors) = (self.metadata(), || ancestry(self.metadata(), self.head()));
        let with_state = ancestors().position(|own| own.summary().additional_properties.contains_key(SUMMARY_KEY))?;
        let kept: HashSet<i64> = ancestors()
            .take(with_state + 1)
            .map(|own| own.snapshot_id())
            .chain(metadata.current_snapshot_id())
            .collect();
        let others: Vec<i64> =
            metadata.snapshots().map(|own| own.snapshot_id()).filter(|id| !kept.contains(id)).collect();
        let short_log = [("write.metadata.previous-versions-max".to_owned(), "1".to_owned())].into();
        let builder = metadata.clone().into_builder(None).remove_snapshots(&others).set_properties(short_log).ok()?;
        // Through JSON, since its maps and lists keep the capacity of all that was removed.
        serde_json::from_slice(&serde_json::to_vec(&builder.build().ok()?.metadata).ok()?).ok()
    }
}
