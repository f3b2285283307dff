//! What the stream has not decided so far. While anything is in doubt, changes are staged and not committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::deletes::Touched;
use super::location::Location;
use super::sources::Memories;
use crate::change::{Cause, Event, FoldMemory, Offset, SourceOrder, TopicPartition};
use crate::table::LiveRows;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Doubt {
    pub cause: Cause,
    /// The name of its source table's memory.
    pub source: Arc<str>,
    /// The column whose values are in doubt, if it is only one.
    pub column: Option<String>,
    /// What happened, for the user. It names no value of a row.
    pub what: String,
}

impl Doubt {
    pub fn new(cause: Cause, source: &Arc<str>, what: impl Into<String>) -> Self {
        Self { cause, source: source.clone(), column: None, what: what.into() }
    }

    pub fn in_column(self, name: &str) -> Self {
        Self { column: Some(name.to_owned()), ..self }
    }
}

/// What must happen for a doubt to end.
enum Extent {
    /// Each of these rows is replaced or deleted.
    Rows(Touched),
    /// The source table is truncated or snapshotted after this. The number is how often the cause was met.
    Since(SourceOrder, u64),
    /// The same for each of these events, or it is folded again and then has what it lacked.
    Events(BTreeMap<(TopicPartition, Offset), SourceOrder>),
}

impl Extent {
    fn count(&self) -> u64 {
        match self {
            Self::Rows(rows) => count(rows),
            Self::Since(_, count) => *count,
            Self::Events(events) => events.len() as u64,
        }
    }
}

pub fn count(rows: &Touched) -> u64 {
    rows.values().map(|positions| positions.len()).sum()
}

pub fn add_to(rows: &mut Touched, more: &Touched) {
    for (slot, positions) in more.iter().filter(|(_, positions)| !positions.is_empty()) {
        *rows.entry(*slot).or_default() |= positions;
    }
}

/// Takes those of `rows` out that are among `others`, and returns them.
pub fn split_off(rows: &mut Touched, others: &Touched) -> Touched {
    let mut shared = Touched::new();
    for (slot, own) in rows.iter_mut() {
        let Some(theirs) = others.get(slot).filter(|theirs| !own.is_disjoint(theirs)) else { continue };
        shared.insert(*slot, &*own & theirs);
        *own -= theirs;
    }
    rows.retain(|_, positions| !positions.is_empty());
    shared
}

/// Whether the source table has been truncated or snapshotted since.
pub fn is_decided(since: SourceOrder, memory: &FoldMemory) -> bool {
    let is_after = |later: SourceOrder| since.is_older_than(&later) || since.ts_ms < later.ts_ms;
    memory.truncate.is_some_and(|truncate| truncate == since || is_after(truncate))
        || memory.snapshot.is_some_and(|snapshot| {
            let is_compared = snapshot.latest.is_some() && snapshot.is_repeat && !snapshot.is_pending;
            (snapshot.end_ms().is_some() || is_compared)
                && !snapshot.has_broken_off()
                && is_after(snapshot.source_order)
        })
}

/// Each doubt with the moment at which it arose.
#[derive(Default)]
pub struct Doubts(BTreeMap<Doubt, (Extent, Instant)>);

impl Doubts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In the order of their causes, each with its count.
    pub fn iter(&self) -> impl Iterator<Item = (&Doubt, u64, Instant)> {
        self.0.iter().map(|(doubt, (extent, since))| (doubt, extent.count(), *since))
    }

    pub fn add_rows(&mut self, doubt: Doubt, more: &Touched) {
        if count(more) > 0
            && let (Extent::Rows(rows), _) =
                self.0.entry(doubt).or_insert((Extent::Rows(Touched::new()), Instant::now()))
        {
            add_to(rows, more);
        }
    }

    pub fn add_since(&mut self, doubt: Doubt, since: SourceOrder, more: u64) {
        if let (Extent::Since(own, count), _) = self.0.entry(doubt).or_insert((Extent::Since(since, 0), Instant::now()))
        {
            (*own, *count) = (own.newer_of(since), *count + more);
        }
    }

    pub fn add_event(&mut self, doubt: Doubt, event: &Event) {
        if let (Extent::Events(events), _) =
            self.0.entry(doubt).or_insert((Extent::Events(BTreeMap::new()), Instant::now()))
        {
            events.insert((event.at.clone(), event.offset), event.source_order());
        }
    }

    /// Returns whether there was a doubt about it. `lift` drops the doubts that are left without an event.
    pub fn forget_event(&mut self, event: &Event) -> bool {
        let mut was_doubted = false;
        for (extent, _) in self.0.values_mut() {
            if let Extent::Events(events) = extent {
                was_doubted |= events.remove(&(event.at.clone(), event.offset)).is_some();
            }
        }
        was_doubted
    }

    /// Returns the moment at which the first of them arose.
    pub fn remove(&mut self, is_over: impl Fn(&Doubt) -> bool) -> Option<Instant> {
        self.0.extract_if(.., |doubt, _| is_over(doubt)).map(|(_, (_, since))| since).min()
    }

    pub fn forget_rows(&mut self, gone: &Touched) {
        for (extent, _) in self.0.values_mut() {
            if let Extent::Rows(rows) = extent {
                split_off(rows, gone);
            }
        }
    }

    pub fn backdate(&mut self, doubt: &Doubt, since: Instant) {
        self.0.entry(doubt.clone()).and_modify(|(_, own)| *own = since);
    }

    /// The doubts about single rows.
    pub fn of_rows(&self) -> impl Iterator<Item = (&Doubt, &Touched)> {
        self.0
            .iter()
            .filter_map(|(doubt, (extent, _))| if let Extent::Rows(rows) = extent { Some((doubt, rows)) } else { None })
    }

    /// The doubt about one value, which passes to a row that takes that value.
    pub fn of_value(&self, location: Location, column: &str) -> Option<&Doubt> {
        let has_row = |rows: &Touched| rows.get(&location.slot).is_some_and(|rows| rows.contains(location.position));
        self.of_rows()
            .find(|(doubt, rows)| doubt.column.as_deref() == Some(column) && has_row(rows))
            .map(|(doubt, _)| doubt)
    }

    /// Forgets what later events have decided.
    pub fn lift(&mut self, live: Option<&LiveRows>, memories: &Memories) {
        self.0.retain(|doubt, (extent, _)| match extent {
            Extent::Rows(rows) => {
                rows.retain(|slot, positions| {
                    live.and_then(|live| live.files.get(slot)).inspect(|file| *positions -= &file.deleted);
                    !positions.is_empty()
                });
                !rows.is_empty()
            }
            Extent::Since(since, _) => !memories.get(&doubt.source).is_some_and(|memory| is_decided(*since, memory)),
            Extent::Events(events) => {
                events.retain(|_, since| !memories.get(&doubt.source).is_some_and(|memory| is_decided(*since, memory)));
                !events.is_empty()
            }
        });
    }
}
