//! Publishes Delta Lake and Hudi metadata over an Iceberg table's own files, and lists the table in mirror catalogs.
//!
//! It writes to the table's storage and to the mirror catalogs. Its only commit to the Iceberg table replaces data
//! files by the copies that were made for Hudi.
//!
//! Iceberg stays the source of truth. Each published version names the snapshot that it equals and is written only if
//! absent, so any number of processes may publish a table, and crash at any point. Frazil does not expire the snapshot
//! of the newest published version.

#[cfg(test)]
pub mod audit;
mod convert;
mod delta;
mod fit;
mod hudi;
mod log_position;
mod mirror;
mod publisher;
mod report;
mod retain;
mod target;

#[cfg(feature = "sql")]
pub use self::delta::replay::KERNEL_EXECUTOR;
pub use self::hudi::archive::{spare_copies, spare_from_orphans};
#[cfg(feature = "sql")]
pub use self::hudi::describe::TABLE_UUID as HUDI_TABLE_UUID;
pub use self::log_position::LogPosition;
pub use self::mirror::Mirrors;
pub use self::publisher::{Progress, Publisher};
pub use self::report::Publications;
pub use self::retain::{after_expiry, before_expiry};
use crate::clock;
use crate::config::PublishFormat;
use crate::error::Result;
use crate::table::Table;
use crate::table::state::ancestry;

/// Where readers of `format` open the table.
pub fn location(table: &Table, format: PublishFormat) -> String {
    match format {
        PublishFormat::Delta => delta::log::root(table).to_owned(),
        PublishFormat::Hudi => table.hudi_directory(),
    }
}

/// The files of the table's published versions, in the steps in which to delete them. The file that shows whose a log
/// is comes last. `is_alone` says that no other table has files in the same location.
pub async fn files_to_drop(table: &Table, is_alone: bool) -> Result<Vec<Vec<String>>> {
    let mut steps = delta::log::files_to_drop(table).await?;
    steps.extend(hudi::stored::files_to_drop(table, is_alone).await?);
    Ok(steps)
}

impl LogPosition {
    pub async fn read(table: &Table, format: PublishFormat) -> Result<Self> {
        match format {
            PublishFormat::Delta => delta::log::log_position(table).await,
            PublishFormat::Hudi => hudi::stored::log_position(table).await,
        }
    }

    pub fn snapshot_id(&self) -> Option<i64> {
        self.visible.as_ref().map(|published| published.snapshot_id)
    }

    /// How many snapshots wait, and for how many seconds the oldest of them has.
    pub fn lag(&self, table: &Table) -> (usize, u64) {
        let waiting: Vec<i64> = ancestry(table.metadata(), table.head())
            .take_while(|snapshot| Some(snapshot.snapshot_id()) != self.snapshot_id())
            .map(|snapshot| snapshot.timestamp_ms())
            .collect();
        (waiting.len(), waiting.last().map_or(0, |since_ms| (clock::now_ms() - since_ms).max(0).unsigned_abs() / 1000))
    }
}
