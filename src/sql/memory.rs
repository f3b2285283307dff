//! Shares `memory.limit` among a query's operators.
//!
//! In one pool, the merge of a sort's spill files takes all that is free, and the sorts beside it then fail. So each
//! kind of operator has a part of its own. What is left is for the files that are being read, and what nobody counts.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};

#[derive(Debug)]
pub struct Shares {
    spilling: FairSpillPool,
    /// For those that cannot spill, such as a hash join.
    fixed: GreedyMemoryPool,
    merging: UnboundedMemoryPool,
    /// It is split evenly among the merges.
    merging_bytes: usize,
    merges: AtomicUsize,
}

fn is_merge(consumer: &MemoryConsumer) -> bool {
    consumer.name().starts_with("ExternalSorterMerge")
}

impl Shares {
    pub fn new(limit: usize) -> Self {
        let (spilling, fixed) = (FairSpillPool::new(limit / 5), GreedyMemoryPool::new(limit / 4));
        Self { spilling, fixed, merging: Default::default(), merging_bytes: limit / 5, merges: AtomicUsize::new(0) }
    }

    fn pool(&self, consumer: &MemoryConsumer) -> &dyn MemoryPool {
        match (is_merge(consumer), consumer.can_spill()) {
            (true, _) => &self.merging,
            (false, true) => &self.spilling,
            (false, false) => &self.fixed,
        }
    }
}

impl fmt::Display for Shares {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl MemoryPool for Shares {
    fn name(&self) -> &str {
        "shares"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.merges.fetch_add(is_merge(consumer).into(), Ordering::Relaxed);
        self.pool(consumer).register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.merges.fetch_sub(is_merge(consumer).into(), Ordering::Relaxed);
        self.pool(consumer).unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.pool(reservation.consumer()).grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.pool(reservation.consumer()).shrink(reservation, shrink);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let share = self.merging_bytes / self.merges.load(Ordering::Relaxed).max(1);
        if is_merge(reservation.consumer()) && reservation.size() + additional > share {
            return Err(DataFusionError::ResourcesExhausted(format!("a merge needs more than {share} bytes")));
        }
        self.pool(reservation.consumer()).try_grow(reservation, additional)
    }

    fn reserved(&self) -> usize {
        self.spilling.reserved() + self.fixed.reserved() + self.merging.reserved()
    }
}
