//! Finds the rows to erase, and takes them out of a table's and a changelog's current files.

mod events;
mod find;
mod rows;

pub use self::events::{has_applied_later_rows, remove_events};
pub use self::find::Search;
pub use self::rows::Holders;
