//! Finds the partitions in which an open transaction holds records back.
//!
//! A reader of committed records sees such a partition end where the transaction begins, and so sees no lag.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::BaseConsumer;

use super::cluster::{Cluster, observer};
use super::kafka_client::Context;
use super::view::{Topics, View};
use crate::change::{Offset, Offsets, TopicPartition};
use crate::error::Result;

/// A transaction that is open for less than this is ordinary.
const OPEN_TOO_LONG: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct OpenTransactions {
    /// It sees uncommitted records too.
    consumer: Option<Arc<BaseConsumer<Context>>>,
    /// The offset at which each begins, and when it was first seen.
    seen: BTreeMap<TopicPartition, (Offset, Instant)>,
}

impl OpenTransactions {
    /// Where the transactions begin that have been open for too long. It blocks.
    pub fn find(&mut self, cluster: &Cluster, topics: &Topics) -> Result<Offsets> {
        let consumer = match self.consumer.clone() {
            Some(consumer) => consumer,
            None => observer(cluster, &cluster.group, "read_uncommitted")?,
        };
        self.consumer = Some(consumer.clone());
        let committed = View { topics: topics.clone(), ..View::default() }.all_ends();
        let partitions: Vec<TopicPartition> = committed.iter().map(|(at, _)| at).collect();
        let written = cluster.ends_seen_by(&consumer, &partitions)?;
        Ok(self.note(&committed, &written, Instant::now()))
    }

    fn note(&mut self, committed: &Offsets, written: &Offsets, now: Instant) -> Offsets {
        let before = std::mem::take(&mut self.seen);
        for (at, end) in committed.iter().filter(|(at, end)| written.get(at) > Some(*end)) {
            let same = before.get(&at).copied().filter(|(begins, _)| *begins == end);
            self.seen.insert(at, same.unwrap_or((end, now)));
        }
        let overdue = self.seen.iter().filter(|(_, (_, since))| now.duration_since(*since) >= OPEN_TOO_LONG);
        overdue.map(|(at, (begins, _))| (at.clone(), *begins)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: Offset) -> Offsets {
        [(TopicPartition::new("t", 0), offset)].into_iter().collect()
    }

    #[test]
    fn only_a_transaction_that_stays_open_is_reported() {
        let (mut open, start) = (OpenTransactions::default(), Instant::now());
        let mut note =
            |second, committed, written| open.note(&at(committed), &at(written), start + Duration::from_secs(second));
        assert!(note(0, 10, 12).is_empty());
        assert!(note(20, 13, 15).is_empty());
        assert!(note(30, 13, 16).is_empty());
        assert_eq!(note(35, 13, 16), at(13));
        assert!(note(40, 17, 17).is_empty());
        assert!(note(90, 17, 17).is_empty());
    }
}
