//! Finds points: prefixes of the source's commit order, all of whose events have arrived in every table of a group.
//!
//! `Log` holds the transactions that have ended, and `Scan` what one changelog has beyond its main table's cut. `choose`
//! works the next point out from those. Only `Scan` does I/O: it reads the changelog's files. Nothing here is stored, so
//! all is read again after a restart.

mod choose;
mod log;
mod runs;
mod scan;
#[cfg(test)]
mod tests;

pub use self::choose::{Facts, Obstacle, Partition, Point, choose};
pub use self::log::{Log, REMEMBERED_RECORDS, SourceTable, SourceTables};
pub use self::runs::{Contents, Run};
pub use self::scan::{Scan, ScanLimits};
