//! Logs, metrics, progress, and the state of each table.

mod board;
mod log;
pub mod metrics;

pub use self::board::{Activity, Board, Health, Report};
pub use self::log::{escape_controls, hide, init_logging, keep_secret, progress_line, safe_line};
