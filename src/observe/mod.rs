//! Logs, metrics, the progress line, and the state of each table.
//!
//! It touches standard error and the state directory, and reads the process's memory use from /proc. Log lines and
//! table reports have known secrets and control characters taken out. A failure to write either never stops a table.

mod group_states;
mod log;
pub mod metrics;
mod table_states;

pub use self::group_states::{Awaited, GroupReport, GroupStates, WaitingFor};
pub use self::log::{escape_controls, hide, init_logging, keep_secret, progress_line, safe_line};
pub use self::table_states::{Activity, Dropped, Health, LatestError, Report, TableStates};
