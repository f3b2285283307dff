//! Delta Lake tables as relations.

mod changes;
mod commit;
mod filters;
mod metadata;
mod rows;

pub use self::changes::Changes;
pub use self::metadata::{files, snapshots};
pub use self::rows::Rows;
