//! Lists a Delta Lake or Hudi table's files in an Iceberg table, a snapshot for each version.
//!
//! It only reads the source, and writes manifests and delete files in the Iceberg table's own directory. Each snapshot
//! is the difference between the table as it is and one whole version, so a run may be killed or repeated at any point.

mod delta;
mod file;
mod hudi;
mod plan;
mod schema;
mod source;
mod translator;
mod version;

pub use self::source::Source;
pub use self::translator::{Translated, Translator};
