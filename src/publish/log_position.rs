//! The newest version in a Delta Lake log or a Hudi timeline, and what blocks the next one.

use super::target::PublishedSnapshot;
use crate::error::Error;

/// How far a format's log has got.
#[derive(Default)]
pub struct LogPosition {
    /// Frazil's newest version that readers can see,
    pub visible: Option<PublishedSnapshot>,
    /// and one that is decided, but not written yet.
    pub planned: Option<PublishedSnapshot>,
    /// Why no more can follow.
    pub problem: Option<Error>,
}

pub fn another_writer(commit: &str, directory: &str) -> Error {
    Error::stop(format!(
        "another writer made {commit}, so publishing has stopped; write only to the Iceberg table. If nobody \
         needs what that writer stored, delete {directory} to publish it anew"
    ))
}
