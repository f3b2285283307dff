//! Where a row is in a table's data files.

use crate::table::Slot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub slot: Slot,
    pub position: u32,
}
