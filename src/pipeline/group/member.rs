//! One table of a group, and whether it takes part in the points yet.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::change::{Offset, Offsets, RecordFormat};
use crate::materialize::Materializer;
use crate::pipeline::channels::{Channels, Control};
use crate::pipeline::table_run::TableRun;
use crate::stored_state::points::{Newest, Row};
use crate::table::state::State;
use crate::transactions::Scan;

pub struct Member {
    pub run: Arc<TableRun>,
    pub channels: Arc<Channels>,
    pub ingested: CancellationToken,
    pub(super) materializer: Option<Materializer>,
    pub(super) standing: Standing,
}

pub(super) enum Standing {
    /// Its table or its changelog does not exist yet, or has not been looked at.
    Unknown,
    /// Its records are not Debezium's.
    Outside,
    /// Its own materializer runs, until the table is near Kafka's ends. `goal` is where those were at that time.
    CatchingUp {
        goal: Offsets,
        since: Instant,
    },
    In(Box<Part>),
}

pub(super) struct Part {
    pub scan: Scan,
    pub counted: Counted,
    /// Whether it has yet to be in a point.
    pub is_new: bool,
    /// Whether it has caught up by itself before that, so that nobody has counted its last events.
    pub went_alone: bool,
}

/// From where in the transaction topic the table has none of the transactions' events.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Counted {
    From(Offset),
    /// It went its own way until this time, and the topic's end a little later will tell.
    After {
        ms: i64,
    },
}

/// What a table's stored state says of its place in the group.
#[derive(Debug, PartialEq)]
pub(super) enum Footing {
    /// Its cut is that of a point with this offset.
    At(Offset),
    /// It has applied nothing, and its topics have lost nothing.
    Empty,
    Elsewhere,
    Outside,
}

/// `row` is the table's in the newest point. `starts` are the first offsets that its topics hold.
pub(super) fn footing(
    records: RecordFormat,
    state: &State,
    newest: &Newest,
    row: Option<&Row>,
    starts: &Offsets,
) -> Footing {
    let is_empty = state.offsets.iter().chain(starts.iter()).all(|(_, offset)| offset == 0);
    match state.point.filter(|mark| (newest.first_number..=newest.number + 1).contains(&mark.number)) {
        _ if records == RecordFormat::Plain => Footing::Outside,
        // A mark past the newest point is that of one which was not finished. A rollback takes the cut behind the row's.
        Some(mark) if row.map_or(mark.number > newest.number, |row| state.offsets.covers(&row.cut)) => {
            Footing::At(mark.offset.max(newest.offset))
        }
        None if is_empty && state.point.is_none() => Footing::Empty,
        _ => Footing::Elsewhere,
    }
}

impl Member {
    pub fn new(run: Arc<TableRun>, channels: Arc<Channels>, ingested: CancellationToken) -> Self {
        Self { run, channels, ingested, materializer: None, standing: Standing::Unknown }
    }

    pub(super) fn part(&self) -> Option<&Part> {
        if let Standing::In(part) = &self.standing { Some(part) } else { None }
    }

    pub(super) fn is_left_out(&self) -> bool {
        matches!(self.standing, Standing::Outside | Standing::CatchingUp { .. })
    }

    /// Whether its changelog gets nothing more, and its own materializer does nothing more.
    pub(super) fn has_ended(&self) -> bool {
        self.ingested.is_cancelled() && *self.channels.control.borrow() != Control::Own
    }

    pub(super) async fn ending(&self) {
        self.ingested.cancelled().await;
        let _ = self.channels.control.subscribe().wait_for(|control| *control != Control::Own).await;
    }

    /// Lets the table's own materializer run.
    pub(super) async fn release(&mut self, standing: Standing) {
        self.close().await;
        self.standing = standing;
        self.channels.control.send_replace(Control::Own);
    }

    /// Ends that materializer's work. It looks under the commit lock whether it may go on.
    pub(super) async fn hold(&mut self) {
        let _commit_guard = self.channels.commit_lock.lock().await;
        self.channels.control.send_replace(Control::Group);
        self.channels.has_changes.notify_one();
    }

    /// Gives up what is staged, and frees its memory.
    pub(super) async fn close(&mut self) {
        if let Some(mut materializer) = self.materializer.take() {
            materializer.unstage().await;
        }
        self.channels.file_cache.release(i64::MAX);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.channels.has_failed_in_group.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::TopicPartition;
    use crate::table::state::PointMark;

    #[test]
    fn only_a_cut_of_one_of_the_groups_points_is_trusted() {
        let at = |offset| Offsets::from_iter([(TopicPartition::new("t", 0), offset)]);
        let newest = Newest { number: 5, first_number: 3, offset: 50, ..Newest::default() };
        let row = Row { table: "t".into(), snapshot_id: 1, sequence: 1, cut: at(20) };
        for (about, cut, mark, row, start, expected) in [
            ("unchanged since an earlier point", 20, Some((4, 40)), Some(&row), 9, Footing::At(50)),
            ("in a point that was not finished", 30, Some((6, 60)), Some(&row), 0, Footing::At(60)),
            ("joined in such a point", 30, Some((6, 60)), None, 0, Footing::At(60)),
            ("rolled back", 10, Some((3, 30)), Some(&row), 0, Footing::Elsewhere),
            ("rebuilt", 30, None, Some(&row), 0, Footing::Elsewhere),
            ("left out of the last points", 20, Some((4, 40)), None, 0, Footing::Elsewhere),
            ("from before the transaction topic was lost", 20, Some((2, 90)), Some(&row), 0, Footing::Elsewhere),
            ("from before the points were dropped", 20, Some((9, 90)), None, 0, Footing::Elsewhere),
            ("new", 0, None, None, 0, Footing::Empty),
            ("new, on a topic that has lost its start", 0, None, None, 9, Footing::Elsewhere),
        ] {
            let point = mark.map(|(number, offset)| PointMark { number, offset });
            let state = State { offsets: at(cut), point, ..State::default() };
            assert_eq!(footing(RecordFormat::Envelope, &state, &newest, row, &at(start)), expected, "{about}");
        }
    }
}
