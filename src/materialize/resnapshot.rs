//! Compares a table with a repeated snapshot of its source, once that has ended.
//!
//! The rows that the snapshot lacks were deleted unseen, or the snapshot was filtered. The two look alike, so they stay
//! unless the user has said which it is, or Frazil has asked for the snapshot itself.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use hashbrown::HashMap;

use super::answers::{self, Answer, Request};
use super::deletes::Touched;
use super::doubts::{self, Doubt};
use super::replays::Replays;
use super::round::{Draft, Round};
use super::{snapshots, sources};
use crate::change::time::format_millis;
use crate::change::{Cause, Event, Flag, Key, Op, SnapshotMemory, TopicPartition};
use crate::changelog::{Batch, Projection, Reader, Window};
use crate::config::{DELETED_COLUMN, Resnapshot};
use crate::error::Result;
use crate::table::TableWriter;

/// How far back a snapshot's rows are sought, where its first one has not been seen.
const LONGEST_SNAPSHOT_MS: i64 = 86_400_000;

impl<'a> Round<'a> {
    /// Reads the changelog from a snapshot's time on.
    async fn scan(&self, name: &str, snapshot: &SnapshotMemory) -> Result<Reader<'a>> {
        let since_ms =
            snapshot.source_order.ts_ms.saturating_sub(if snapshot.begun { 60_000 } else { LONGEST_SNAPSHOT_MS });
        let files = self.history(sources::topic_of(name)).files_since(since_ms).await?;
        let columns = if self.identity.is_key { &self.identity.columns } else { self.columns };
        Reader::new(self.changelog, Projection::new(self.changelog, columns)?, files).await
    }

    /// A batch, with the index and the hash of each of its events that the source table has applied.
    async fn next_batch(&self, name: &str, scan: &mut Reader<'_>) -> Result<Option<(Window, Vec<(usize, Key)>)>> {
        let Some(Batch { events, arrays, .. }) = scan.next().await? else { return Ok(None) };
        let mut window = Window::of_batch(events, arrays);
        let hashes = if self.identity.is_key {
            self.identity.hash(&window.batches[0])
        } else {
            self.translate(&mut window, 0)?;
            self.identity.hash_row(&window.batches[0])
        };
        let history = self.history(sources::topic_of(name));
        let is_own = |event: &Event| history.has_applied(event) && *sources::name_of(self.memory, event) == *name;
        let own = hashes.into_iter().enumerate().filter(|(at, _)| is_own(&window.events[*at])).collect();
        Ok(Some((window, own)))
    }

    /// Takes one row of each of `hashes` out of `rows`. Returns the indexes of those that had none there.
    async fn confirm(&mut self, hashes: &[Key], rows: &mut Touched) -> Result<Vec<usize>> {
        let mut wanted: HashMap<Key, Vec<usize>> = HashMap::new();
        for (at, hash) in hashes.iter().enumerate() {
            wanted.entry(*hash).or_default().push(at);
        }
        let (distinct, takes_all): (Vec<Key>, _) = (wanted.keys().copied().collect(), self.identity.is_key);
        for (asked, location) in self.index().await?.find(&distinct)? {
            let Some(left) = wanted.get_mut(&distinct[asked]).filter(|left| takes_all || !left.is_empty()) else {
                continue;
            };
            if rows.get_mut(&location.slot).is_some_and(|positions| positions.remove(location.position)) {
                left.pop();
            }
        }
        let mut unmatched: Vec<usize> = wanted.into_values().flatten().collect();
        unmatched.sort_unstable();
        Ok(unmatched)
    }

    /// With a key, the snapshot's rows are in the table. Those are missing whose keys have had no event since it began.
    async fn missing_keys(&mut self, name: &str, snapshot: &SnapshotMemory) -> Result<Touched> {
        let (mut rows, mut scan) = (self.current_rows_of(name).await?, self.scan(name, snapshot).await?);
        let confirms = |event: &Event| {
            let is_its_row = event.is_in_full_snapshot() && event.source_order().ts_ms >= snapshot.source_order.ts_ms;
            event.leaves_row()
                && (is_its_row || snapshots::contains(snapshot, event) || snapshots::is_followed_by(snapshot, event))
        };
        while let Some((window, own)) = self.next_batch(name, &mut scan).await? {
            let keys: Vec<Key> =
                own.into_iter().filter(|(at, _)| confirms(&window.events[*at])).map(|(_, key)| key).collect();
            self.confirm(&keys, &mut rows).await?;
        }
        Ok(rows)
    }

    /// Without a key, the table should hold the snapshot's rows with the changes since. This stages those that it
    /// lacks, and returns those that it has beyond them.
    async fn missing_rows(&mut self, name: &Arc<str>, snapshot: &SnapshotMemory) -> Result<Touched> {
        let (mut since, mut replays) = (HashMap::<Key, i64>::new(), Replays::default());
        let mut scan = self.scan(name, snapshot).await?;
        while let Some((window, own)) = self.next_batch(name, &mut scan).await? {
            for (event, row) in own.into_iter().map(|(at, row)| (&window.events[at], row)) {
                let is_change = !event.is_in_full_snapshot()
                    && !matches!(event.op, Op::Read | Op::Truncate | Op::Tombstone | Op::Skipped);
                // A replay may show only by the events that a filter has left out.
                let counts = is_change && !replays.has_seen(event, row) && !event.has(Flag::LeftOut);
                if counts && snapshots::is_followed_by(snapshot, event) {
                    *since.entry(row).or_default() += if event.op.writes_row() { 1 } else { -1 };
                }
            }
        }
        let (mut rows, mut scan) = (self.rows_of(name).await?, self.scan(name, snapshot).await?);
        // These go first, since a row that was inserted since must not pass for an equal one of the snapshot.
        let inserted =
            since.iter().flat_map(|(row, count)| std::iter::repeat_n(*row, usize::try_from(*count).unwrap_or(0)));
        self.confirm(&inserted.collect::<Vec<_>>(), &mut rows).await?;
        let (mut confirmed, mut lacks_values) = (rows.clone(), false);
        let mut writer = TableWriter::new(self.table, self.table.schema().clone(), false)?;
        while let Some((window, mut own)) = self.next_batch(name, &mut scan).await? {
            let mut was_deleted =
                |row: &Key| since.get_mut(row).filter(|count| **count < 0).map(|count| *count += 1).is_some();
            let is_its_row = |event: &Event| event.leaves_row() && snapshots::contains(snapshot, event);
            own.retain(|(at, row)| is_its_row(&window.events[*at]) && !was_deleted(row));
            lacks_values |= own.iter().any(|(at, _)| !window.events[*at].unavailable().is_empty());
            let new = self.confirm(&own.iter().map(|(_, row)| *row).collect::<Vec<_>>(), &mut rows).await?;
            if !new.is_empty() {
                let gather = |column| window.gather(column, new.iter().map(|at| own[*at].0));
                writer.write(&(0..self.columns.len()).map(gather).collect::<Result<Vec<_>>>()?, &[]).await?;
            }
        }
        if lacks_values {
            let what = "a column changed after the snapshot had read its rows";
            self.doubt_since(Doubt::new(Cause::UnknownValues, name, what), snapshot.source_order, 1);
        } else {
            doubts::split_off(&mut confirmed, &rows);
            self.staged.doubts.forget_rows(&confirmed);
        }
        self.stage(Draft { written: writer.finish().await?, ..Draft::default() }).await?;
        if let Some(memory) = self.memory.get_mut(name) {
            memory.early_deletes.retain(|delete| {
                since.get_mut(&delete.0).filter(|count| **count < 0).map(|count| *count += 1).is_some()
            });
        }
        Ok(rows)
    }

    fn answer_for(&mut self, name: &Arc<str>, snapshot: &SnapshotMemory, is_needed: bool) -> Option<Resnapshot> {
        let given = [answers::stored_in(self.table), self.staged.answers.clone()].concat();
        if let Some(given) = given.iter().rfind(|answer| answer.source == *name && answer.end == snapshot.last_place())
        {
            return Some(given.answer);
        }
        let request = Request::stored_in(self.table).filter(|request| request.has_brought(name, snapshot, &given));
        let answer = match self.settings.resnapshot {
            _ if snapshot.is_retry => Resnapshot::Replace,
            standing if request.is_some() => standing.unwrap_or(Resnapshot::Replace),
            _ if !is_needed => return None,
            // The rest of its rows may be on their way.
            Some(Resnapshot::Replace) if snapshot.is_open_ended() => return None,
            standing => standing.or(self.settings.accepts(Cause::MissingRows).then_some(Resnapshot::Merge))?,
        };
        self.staged.answers.push(Answer {
            source: name.clone(),
            end: snapshot.last_place(),
            answer,
            request: request.map(|own| own.ms),
        });
        Some(answer)
    }

    async fn delete(&mut self, rows: Touched, snapshot: &SnapshotMemory) -> Result<()> {
        if self.profile.keeps_versions {
            return self.close_versions(rows, snapshot.source_order.ts_ms).await;
        }
        let Some(at) =
            self.columns.iter().position(|column| self.settings.soft_deletes && column.name == DELETED_COLUMN)
        else {
            return self.stage(Draft { deleted: rows, ..Draft::default() }).await.map(drop);
        };
        let mark = |mut arrays: Vec<ArrayRef>| {
            arrays[at] = Arc::new(BooleanArray::from(vec![true; arrays[at].len()]));
            Ok(arrays)
        };
        self.staged.doubts.forget_rows(&rows);
        self.rewrite(rows, &mark).await
    }

    /// The snapshot stays pending where it needs an answer.
    pub async fn compare_with_snapshot(&mut self, name: &Arc<str>) -> Result<()> {
        let Some(mut snapshot) = self.memory.get(name).and_then(|memory| memory.snapshot) else { return Ok(()) };
        let (start, time) = (self.changelog.state()?.start, format_millis(snapshot.source_order.ts_ms));
        let waiting_since =
            self.staged.doubts.remove(|doubt| doubt.cause == Cause::MissingRows && doubt.source == *name);
        let pending = snapshot;
        snapshot.is_pending = false;
        if snapshot.has_broken_off() || self.shares_keys() {
            snapshot.keeps_older = true;
        } else if snapshot.first.is_none_or(|(partition, offset, _)| {
            start.passed(&TopicPartition::new(sources::topic_of(name), partition), offset)
        }) {
            let what =
                format!("the changelog no longer has the snapshot of {time}, so the table cannot be compared with it");
            self.doubt_since(Doubt::new(Cause::MissingChanges, name, what), snapshot.source_order, 1);
        } else {
            let mut missing = match self.identity.is_key {
                true => self.missing_keys(name, &snapshot).await?,
                false => self.missing_rows(name, &snapshot).await?,
            };
            // No snapshot can have a row whose key is unknown, and this one has brought it under its key.
            let mut unnamed = Touched::new();
            for (_, rows) in self.staged.doubts.of_rows().filter(|(doubt, _)| doubt.cause == Cause::KeyChanged) {
                doubts::add_to(&mut unnamed, &doubts::split_off(&mut missing, rows));
            }
            match self.profile.keeps_versions {
                true => self.close_versions(unnamed, snapshot.source_order.ts_ms).await?,
                false => _ = self.stage(Draft { deleted: unnamed, ..Draft::default() }).await?,
            }
            let count = doubts::count(&missing);
            match self.answer_for(name, &pending, count > 0) {
                Some(Resnapshot::Replace) => {
                    tracing::info!(table = %self.table.name, "table {}: deleting what the snapshot of {time} lacks: {count} of its rows", self.table.name);
                    snapshot.keeps_older = false;
                    self.delete(missing, &snapshot).await?;
                }
                Some(Resnapshot::Merge) => self.staged.losses.push((Cause::MissingRows, count)),
                None if count > 0 => {
                    let caveat =
                        if snapshot.has_last_row() { "" } else { ", which marks no last row and may be unfinished," };
                    let doubt =
                        Doubt::new(Cause::MissingRows, name, format!("the source's snapshot of {time}{caveat}"));
                    snapshot.is_pending = true;
                    self.staged.doubts.add_since(doubt.clone(), snapshot.source_order, count);
                    waiting_since.inspect(|since| self.staged.doubts.backdate(&doubt, *since));
                }
                None => {}
            }
        }
        if let Some(memory) = self.memory.get_mut(name) {
            memory.snapshot = Some(snapshot);
            memory.early_deletes.retain(|_| !self.identity.is_key);
            let overwrites = std::mem::take(&mut memory.overwrites);
            memory.overwrites = overwrites.into_iter().filter(|own| !doubts::is_decided(own.row, memory)).collect();
        }
        self.staged.doubts.lift(self.index.as_ref().map(|index| &index.live), self.memory);
        Ok(())
    }
}
