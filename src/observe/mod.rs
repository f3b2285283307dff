//! Logs, metrics, progress, and the state of each table.

mod log;
pub mod metrics;
mod table_states;

pub use self::log::{escape_controls, hide, init_logging, keep_secret, progress_line, safe_line};
pub use self::table_states::{Activity, Health, Report, TableStates};
