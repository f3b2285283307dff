//! The wall clock and random numbers, which the simulation replaces with a paused clock and a seed.
//!
//! It touches only the system's clock and random source. Every time and id that is written to a table must come from
//! here, so that a seed repeats a run.

use std::time::Duration;

use uuid::Uuid;

pub fn now_ms() -> i64 {
    #[cfg(test)]
    if let Some(now) = seeded::now_ms() {
        return now;
    }
    chrono::Utc::now().timestamp_millis()
}

pub fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

pub fn random() -> u64 {
    #[cfg(test)]
    if let Some(number) = seeded::random() {
        return number;
    }
    rand::random()
}

pub fn new_uuid() -> Uuid {
    uuid::Builder::from_random_bytes((u128::from(random()) << 64 | u128::from(random())).to_le_bytes()).into_uuid()
}

#[cfg(test)]
pub mod seeded {
    use std::cell::RefCell;

    use rand::{Rng, SeedableRng, rngs::StdRng};
    use tokio::time::Instant;

    thread_local! {
        static WORLD: RefCell<Option<(StdRng, Instant, i64)>> = const { RefCell::new(None) };
    }

    /// From now on this thread follows Tokio's paused clock and the seed.
    pub fn install(seed: u64) {
        // In 2020: the iceberg crate refuses snapshots from the future.
        let start = 1_600_000_000_000;
        WORLD.set(Some((StdRng::seed_from_u64(seed), Instant::now(), start)));
    }

    pub fn now_ms() -> Option<i64> {
        WORLD.with_borrow(|world| world.as_ref().map(|(_, since, start)| start + super::millis(since.elapsed())))
    }

    pub fn random() -> Option<u64> {
        WORLD.with_borrow_mut(|world| world.as_mut().map(|(rng, ..)| rng.random()))
    }
}
