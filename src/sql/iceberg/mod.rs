//! Iceberg tables as relations: their rows, their changes and their metadata.

mod changes;
mod difference;
mod metadata;
mod rows;
mod statistics;
mod version;

pub use self::changes::changes;
pub use self::metadata::{files, snapshots};
pub use self::rows::Rows;
pub use self::version::Version;
