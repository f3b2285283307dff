//! What one step of the materializer did.

use super::wait::Wait;
use crate::change::{Cause, TopicPartition};
use crate::table::Altered;

#[derive(Debug, PartialEq)]
pub enum StepOutcome {
    /// Rows, deletes and the cut were committed. With the losses that the user has accepted in them, and the number
    /// of changes that were dropped as replays.
    CutApplied { losses: Vec<(Cause, u64)>, replayed: u64 },
    /// The edit that takes the table to its group's point is ready, and the group is to commit it.
    Prepared,
    /// Changes were worked out and not committed yet.
    Staged,
    /// The changelog is folded, and events that are about to arrive may decide what it leaves open.
    Undecided,
    /// The changelog is folded, and does not decide the table's rows.
    Waiting(Wait),
    /// The table or its changelog took the columns that the next cut needs.
    SchemaChanged,
    /// The table's delete files were replaced by those of another format.
    DeletesConverted,
    /// A column's stored values do not fit the type that was tried. Nothing was committed, and the next step tries
    /// another.
    TypeRejected,
    /// Someone else committed first.
    Conflict,
    /// Changes wait for this partition to catch up.
    Held(TopicPartition),
    /// The changelog is applied.
    Idle,
}

impl StepOutcome {
    pub fn has_committed(&self) -> bool {
        matches!(self, Self::CutApplied { .. } | Self::SchemaChanged | Self::DeletesConverted)
    }

    /// Whether another step should follow at once.
    pub fn leaves_work(&self) -> bool {
        !matches!(self, Self::Held(_) | Self::Idle | Self::Prepared | Self::Undecided | Self::Waiting(_))
    }
}

impl From<Altered> for StepOutcome {
    fn from(altered: Altered) -> Self {
        match altered {
            Altered::Done => Self::SchemaChanged,
            Altered::Inexact(_) => Self::TypeRejected,
            Altered::Conflict => Self::Conflict,
        }
    }
}
