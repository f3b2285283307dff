//! Answers questions about tables: their rows now or in the past, their changes and their status.
//!
//! It reads the catalog, the storage and the workers' reports in the state directory, and asks Kafka for end offsets
//! and records' times, and the registry for their schemas. It commits nothing and joins no consumer group, so it is
//! safe beside a running sink. Results go to the caller, which prints them.

mod backlog;
mod changes;
mod dead_letter_counts;
mod groups;
mod lookup;
mod overview;
mod recent;
mod scan;
mod source_times;
mod staleness;
pub mod status;
mod time_travel;

pub use self::backlog::{ExpectedTable, PartitionLag, is_behind, missing_topics, partition_lags};
pub use self::changes::ChangeFeed;
pub use self::dead_letter_counts::DeadLetterCounts;
pub use self::groups::{GroupStatus, group_statuses};
pub use self::lookup::{Unloadable, find_own_table, find_table, load_all};
pub use self::overview::{Overview, gather};
pub use self::recent::Recent;
pub use self::scan::{AsOf, TableScan};
pub use self::staleness::Staleness;
pub use self::time_travel::snapshot_by_id;
#[cfg(feature = "sql")]
pub use self::time_travel::{parse_moment, snapshot_as_of, state_at};
