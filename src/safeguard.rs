//! Switches for the rules that keep tables exact under faults. The simulation turns each off, to show that it would
//! notice a missing rule.
//!
//! It touches nothing. Outside tests every safeguard is always on.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// An append must begin at the stored offsets.
    Fence,
    /// The key index catches up with other writers' commits before it is used.
    IndexCatchUp,
    /// A commit that got no answer may have landed, or may still, so its files stay.
    UnknownOutcome,
    /// A commit that was answered with a conflict may have landed all the same, so the table is checked.
    RefusalIsNoProof,
    /// A late event is compared with those of its key that the changelog has trimmed.
    LastPositions,
    /// A table without a key drops the events that a connector sends again.
    ReplayDetection,
    /// An event that arrives after a newer truncate is dropped.
    TruncateMemory,
    /// A point has every event that its END records count.
    PointCountsEvents,
    /// A point waits until every partition is read past it, since no END counts a snapshot's rows.
    PointFollowsPartitions,
}

#[cfg(test)]
thread_local! {
    pub static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    #[cfg(test)]
    pub const ALL: [Self; 9] = [
        Self::Fence,
        Self::IndexCatchUp,
        Self::UnknownOutcome,
        Self::RefusalIsNoProof,
        Self::LastPositions,
        Self::ReplayDetection,
        Self::TruncateMemory,
        Self::PointCountsEvents,
        Self::PointFollowsPartitions,
    ];

    /// Always true, except in tests.
    pub fn holds(self) -> bool {
        #[cfg(test)]
        if REMOVED.get() == Some(self) {
            return false;
        }
        true
    }
}
