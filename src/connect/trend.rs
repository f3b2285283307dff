//! A table's lag and rate over time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::change::{Offset, Offsets, TopicPartition};

const MAX_POINTS: usize = 180;
const MAX_WAITING: usize = 64;

/// The time in milliseconds, the lag where it is known, the rate, and the staleness where it is known.
pub type Point = (i64, Option<u64>, f64, Option<u64>);

#[derive(Default)]
pub struct Trend {
    points: Arc<[Point]>,
    /// Kafka's end offsets that the table has not reached, each with the time when it was first seen.
    waiting: BTreeMap<TopicPartition, VecDeque<(i64, Offset)>>,
}

impl Trend {
    /// Returns the points so far, oldest first.
    pub fn add(&mut self, point: Point) -> Arc<[Point]> {
        let dropped = usize::from(self.points.len() == MAX_POINTS);
        self.points = self.points[dropped..].iter().copied().chain([point]).collect();
        self.points.clone()
    }

    /// For how long the oldest record beyond `cut` has been seen to wait.
    pub fn lag_seconds(&mut self, now_ms: i64, ends: &Offsets, cut: &Offsets) -> u64 {
        for (at, end) in ends.iter() {
            let waiting = self.waiting.entry(at).or_default();
            if waiting.back().is_some_and(|(_, last)| *last == end) {
                continue;
            }
            if waiting.len() == MAX_WAITING {
                // Two neighbours become one with the earlier time, so the answer errs towards too long.
                let pairs = waiting.iter().step_by(2).zip(waiting.iter().skip(1).step_by(2));
                *waiting = pairs.map(|(earlier, later)| (earlier.0, later.1)).collect();
            }
            waiting.push_back((now_ms, end));
        }
        self.waiting.retain(|at, waiting| {
            // Records that Kafka no longer has do not count as waiting.
            let (reached, newest) = (cut.get(at).unwrap_or(0), ends.get(at).unwrap_or(0));
            waiting.retain(|&(_, end)| reached < end && end <= newest);
            !waiting.is_empty()
        });
        let oldest_ms = self.waiting.values().filter_map(VecDeque::front).map(|&(seen_ms, _)| seen_ms).min();
        oldest_ms.map_or(0, |seen_ms| (now_ms - seen_ms).max(0).unsigned_abs() / 1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: i64) -> Offsets {
        [(TopicPartition::new("t", 0), offset)].into_iter().collect()
    }

    #[test]
    fn lag_in_seconds_is_the_age_of_the_oldest_record_that_waits() {
        let mut trend = Trend::default();
        assert_eq!(trend.lag_seconds(0, &at(10), &at(10)), 0);
        assert_eq!(trend.lag_seconds(60_000, &at(20), &at(10)), 0);
        assert_eq!(trend.lag_seconds(65_000, &at(30), &at(15)), 5);
        assert_eq!(trend.lag_seconds(67_000, &at(30), &at(20)), 2);
        assert_eq!(trend.lag_seconds(99_000, &at(30), &at(30)), 0);
    }

    #[test]
    fn records_that_kafka_no_longer_has_do_not_wait() {
        let mut trend = Trend::default();
        trend.lag_seconds(0, &at(20), &at(10));
        assert_eq!(trend.lag_seconds(9000, &at(20), &at(10)), 9);
        assert_eq!(trend.lag_seconds(10_000, &Offsets::default(), &at(10)), 0);
    }

    #[test]
    fn a_long_stall_takes_no_more_memory_and_keeps_its_start() {
        let mut trend = Trend::default();
        for second in 0..1000_i64 {
            assert_eq!(trend.lag_seconds(second * 1000, &at(second + 1), &at(0)), second.unsigned_abs());
            assert!(trend.add((second, None, 0.0, None)).len() <= MAX_POINTS);
            assert!(trend.waiting.values().all(|waiting| waiting.len() <= MAX_WAITING));
        }
    }
}
