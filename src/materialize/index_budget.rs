//! The memory that all of a process's key indexes share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub struct IndexBudget {
    pub bytes: usize,
    /// Where the indexes keep their runs.
    pub state_dir: PathBuf,
    used: AtomicUsize,
    indexes: AtomicUsize,
}

impl IndexBudget {
    pub fn new(bytes: usize, state_dir: PathBuf) -> Self {
        Self { bytes, state_dir, used: AtomicUsize::new(0), indexes: AtomicUsize::new(0) }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Whether an index's hash tables may grow. An eighth is split evenly, so that no index is left with nothing. The
    /// rest goes to whichever asks first.
    pub(super) fn allows(&self, held: usize, more: usize) -> bool {
        let indexes = self.indexes.load(Relaxed).max(1);
        held + more <= self.bytes / 8 / indexes || self.used() + more <= self.bytes - self.bytes / 8
    }

    /// What is left for sorting runs and for caching them. They never take the hash tables' last quarter.
    pub(super) fn spare(&self) -> usize {
        (self.bytes - self.bytes / 4).saturating_sub(self.used())
    }
}

/// One index's use of the budget, which ends when this is dropped.
pub struct Charge {
    pub budget: Arc<IndexBudget>,
    bytes: usize,
}

impl Charge {
    pub fn new(budget: &Arc<IndexBudget>) -> Self {
        budget.indexes.fetch_add(1, Relaxed);
        Self { budget: budget.clone(), bytes: 0 }
    }

    pub fn set(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_sub(std::mem::replace(&mut self.bytes, bytes), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
        self.budget.indexes.fetch_sub(1, Relaxed);
    }
}
