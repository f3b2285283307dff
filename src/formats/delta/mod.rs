//! Delta Lake tables. The kernel interprets the log and reads deletion vectors.
//!
//! Data files are read as Iceberg's are. The kernel's own reader takes Spark's INT96 timestamps as nanoseconds, which
//! wrap around outside the years 1677 to 2262, and it compares a widened column with a file's bounds as they are stored.

mod layout;
mod table;

pub use self::layout::Layout;
pub use self::table::{DataFile, DeltaTable};
