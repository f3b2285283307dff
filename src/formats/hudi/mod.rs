//! Hudi tables of versions 5 to 9, copy-on-write and merge-on-read.
//!
//! The timeline and a listing of the directory give each file group's slice: a base file, and the log files after it.
//! The metadata table only repeats those, and is not read.

mod log_file;
mod log_rows;
mod merge;
mod properties;
mod schema;
mod slice_reader;
mod slices;
mod table;
mod timeline;

pub use self::schema::COMMIT_TIME;
pub use self::slice_reader::SliceReader;
pub use self::slices::{DataFile, Slice};
pub use self::table::{HudiTable, HudiVersion};
