//! How much maintenance is asked for, and how much was done.

use super::plan::Thresholds;
use crate::table::Edit;

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Beside a running sink: a bounded amount of work, and small tasks only once they have added up.
    Background,
    /// Beside a sink that works off a backlog, where rows that are copied now may well be deleted in a moment.
    Busy,
    Thorough,
    DryRun,
}

impl Effort {
    pub fn is_bounded(self) -> bool {
        matches!(self, Self::Background | Self::Busy)
    }

    pub fn thresholds(self) -> Thresholds {
        if self == Self::Busy { Thresholds::BUSY } else { Thresholds::USUAL }
    }
}

/// What was done, or in a dry run what would be.
#[derive(Default, PartialEq)]
pub struct Work {
    pub compacted_files: usize,
    pub removed_delete_files: usize,
    pub changed_tags: usize,
    pub removed_refs: usize,
    pub expired_snapshots: usize,
    pub deleted_files: usize,
    pub trimmed_files: usize,
    pub orphans: Vec<String>,
}

impl Work {
    /// Counts a commit that replaced files.
    pub fn count(&mut self, edit: &Edit) {
        let deletes = edit.removed.iter().filter(|entry| entry.delete_format().is_some()).count();
        self.compacted_files += edit.removed.len() - deletes;
        self.removed_delete_files += deletes;
    }
}
