//! Whether a table's topics still hold all that is needed to fold it again.

use std::collections::BTreeMap;

use crate::change::{Op, SnapshotMark, SourceOrder};
use crate::changelog::{self, Projection};
use crate::error::Result;
use crate::source::{Topic, View};
use crate::table::{Selection, Table, profile};

/// The table property with the epoch that a fold of the topics' whole history began.
pub const WHOLE_EPOCH: &str = "frazil.whole-epoch";

/// What the topics hold of a table's past.
pub struct Held {
    pub whole_history: bool,
    pub snapshot: bool,
    /// Compaction removes a key's earlier records, and leaves the topic's first offset as it is.
    pub may_be_compacted: bool,
    /// Whether the new fold met a TOAST placeholder with no earlier value.
    pub lacks_values: bool,
    /// Whether records are bad, in a topic that has lost its start. They may be rows of the snapshot.
    pub may_lack_snapshot_rows: bool,
}

impl Held {
    /// What a rebuild would lose, and what to do. A table that `keeps_history` has rows that the source no longer has.
    pub fn loss(&self, keeps_history: bool) -> Option<&'static str> {
        if keeps_history && (!self.whole_history || self.may_be_compacted) {
            Some(
                "it keeps past rows, which no snapshot brings back, and its topic has lost its start or may be compacted, \
                 so a rebuild could lose rows. Pass --accept-loss if the topic's records are all that it needs",
            )
        } else if !self.whole_history && !self.snapshot {
            Some(
                "the topic does not hold a complete snapshot of the source, so a rebuild would lose rows. Have Debezium \
                 take a new snapshot and then rebuild, or pass --accept-loss",
            )
        } else if self.may_lack_snapshot_rows {
            Some(
                "its topic has lost its start, and some records are still dead letters. They may be rows of the snapshot, \
                 which a rebuild would lose. Mend what `frazil dead-letters list` shows, or pass --accept-loss",
            )
        } else if self.may_be_compacted && self.lacks_values {
            Some(
                "the topic lacks the values behind some TOAST placeholders, so a rebuild could lose them. Have Debezium \
                 take a new snapshot, which brings them back, and then pass --accept-loss",
            )
        } else {
            None
        }
    }
}

/// Whether the table was made from these very topics, from their first record, and they have lost nothing since. A
/// table that was never written has no other topics.
pub fn holds_whole_history(main: &Table, view: &View) -> Result<bool> {
    let state = main.state()?;
    let is_same = |(name, topic): (&std::sync::Arc<str>, &Topic)| {
        let is_its_own = topic.id.is_some() && state.topic_ids.get(name) == topic.id.as_ref();
        (is_its_own || main.head().is_none()) && topic.partitions.values().all(|held| held.start == 0)
    };
    let was_refolded = main.property::<u32>(WHOLE_EPOCH) == Some(state.epoch);
    Ok((began_empty(main)? || was_refolded) && view.topics.iter().all(is_same))
}

pub fn began_empty(main: &Table) -> Result<bool> {
    Ok(main.property(profile::CREATED) == Some(true)
        && main.state()?.epoch == 0
        && profile::origin(main.metadata())?.offsets.is_empty())
}

/// The newest moment from which one topic's events say everything about its table, as far as they have been seen.
#[derive(Default)]
struct Evidence {
    /// Each partition's first event, and whether that begins a snapshot.
    firsts: BTreeMap<i32, (SourceOrder, bool)>,
    snapshot_starts: Vec<SourceOrder>,
    snapshot_ends: Vec<SourceOrder>,
    truncates: Vec<SourceOrder>,
}

impl Evidence {
    /// A snapshot or truncate counts only if no partition may have lost what came after it.
    fn is_complete(&self, topic: &Topic) -> bool {
        let reaches_back = |partition: &i32, moment: &SourceOrder| {
            self.firsts
                .get(partition)
                .is_some_and(|(first, begins)| first.is_older_than(moment) || (*begins && first == moment))
        };
        let covers = |moment: &SourceOrder| {
            topic.partitions.iter().all(|(partition, held)| held.start == 0 || reaches_back(partition, moment))
        };
        let begins =
            |end: &SourceOrder| self.snapshot_starts.iter().rfind(|start| start.position == end.position).copied();
        self.truncates.iter().any(covers) || self.snapshot_ends.iter().any(|end| covers(&begins(end).unwrap_or(*end)))
    }
}

pub async fn holds_a_snapshot(refold: &Table, view: &View) -> Result<bool> {
    let Some(log) = changelog::load(refold).await? else { return Ok(false) };
    let (projection, mut topics) = (Projection::new(&log, &[])?, BTreeMap::<_, Evidence>::new());
    for file in changelog::files_in_order(&log).await? {
        let mut reader = projection.open(&log, &file, Selection::All).await?;
        while let Some((events, _)) = projection.next(&mut reader).await? {
            for event in events {
                let (evidence, source_order) =
                    (topics.entry(event.at.topic.clone()).or_default(), event.source_order());
                evidence
                    .firsts
                    .entry(event.at.partition)
                    .or_insert((source_order, event.snapshot == SnapshotMark::First));
                match (event.op, event.snapshot) {
                    (Op::Truncate, _) => evidence.truncates.push(source_order),
                    (Op::Read, SnapshotMark::First) => evidence.snapshot_starts.push(source_order),
                    (Op::Read, SnapshotMark::Last) => evidence.snapshot_ends.push(source_order),
                    _ => {}
                }
            }
        }
    }
    Ok(view.topics.iter().all(|(name, topic)| topics.get(name).is_some_and(|evidence| evidence.is_complete(topic))))
}
