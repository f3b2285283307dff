//! Runs SQL over Iceberg, Delta Lake and Hudi tables. DataFusion plans and executes it, and this module gives it the tables.
//!
//! It reads the catalog and the storage, and spills to the system's temporary directory. It writes to no table.

mod decimals;
mod delta;
mod failure;
mod functions;
mod hudi;
mod iceberg;
mod listing;
mod locate;
mod memory;
mod numbers;
mod parse;
mod provider;
mod prune;
mod references;
mod refusals;
mod relation;
mod row_groups;
mod scan;
mod session;
mod simple_filter;

pub use self::parse::{MAX_TEXT_BYTES, is_finished, statements};
pub use self::session::{Answer, Session};
