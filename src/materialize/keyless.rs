//! Applies one cut to a table without a key, which is a multiset of whole rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::ArrayRef;
use hashbrown::{HashMap, HashSet};

use super::deletes::remove_rows;
use super::doubts::add_to;
use super::fold::{Bag, fold_bag};
use super::order::{self, Hashes, Selected};
use super::replays::{Replays, count_changes, drop_repeats_across_partitions};
use super::round::{Draft, Round, unavailable_value};
use super::{snapshots, sources, substitutes};
use crate::change::{Cause, EarlyDelete, Event, Flag, Key, Op, Position, SnapshotMark, hash_keys};
use crate::changelog::Window;
use crate::error::{Error, Result};
use crate::table::{Edit, TableWriter};

/// The hash of each value that is not null.
type Cells = Vec<Option<Key>>;

impl Round<'_> {
    pub async fn apply_keyless(&mut self, window: &mut Window) -> Result<Draft> {
        let (mut draft, mut inserts, mut reads) = (Draft::default(), Vec::new(), Vec::new());
        let mut rows = window.per_event(0, |arrays| Ok(self.identity.hash_row(arrays)))?;
        // Only a key can tell the rows of several topics apart, so the cut has one topic at most.
        let events = window.by_topic().pop_first().map(|(_, events)| events).unwrap_or_default();
        for (name, selected) in order::select(&window.events, events, Hashes::Rows(&rows), self.memory, self.has_rows())
        {
            reads.extend(
                selected
                    .events
                    .iter()
                    .filter(|at| window.events[**at].op == Op::Read && window.events[**at].leaves_row()),
            );
            inserts.extend(self.fold_source(window, &mut rows, &name, selected, &mut draft).await?);
        }
        self.drop_copies_of_parent(window, &rows, &reads, &mut inserts, &mut draft).await?;
        let mut writer = TableWriter::new(self.table, self.table.schema().clone(), false)?;
        if !inserts.is_empty() {
            let arrays: Vec<_> = (0..self.columns.len())
                .map(|column| window.gather(column, inserts.iter().copied()))
                .collect::<Result<_>>()?;
            writer.write(&arrays, &inserts.iter().map(|at| rows[*at]).collect::<Vec<_>>()).await?;
        }
        draft.written = writer.finish().await?;
        for (at, event) in inserts.iter().map(|at| (*at, &window.events[*at])) {
            let doubt = |column: &String| (unavailable_value(&sources::name_of(self.memory, event), column), rows[at]);
            draft.doubted.extend(event.unavailable().iter().map(doubt));
        }
        if self.may_commit(&mut draft) {
            let (table, format, edit) = (self.table, self.format, draft.deletes.insert(Edit::default()));
            if !draft.deleted.is_empty() {
                remove_rows(table, self.live().await?, &draft.deleted, format, edit).await?;
            }
        }
        Ok(draft)
    }

    /// Adds one source table's deletes to the draft, and returns the events whose rows it gains.
    async fn fold_source(
        &mut self,
        window: &mut Window,
        rows: &mut Vec<Key>,
        name: &Arc<str>,
        mut selected: Selected,
        draft: &mut Draft,
    ) -> Result<Vec<usize>> {
        let mut early = std::mem::take(&mut selected.memory.early_deletes);
        let (mut order, repeats) = self.events_to_apply(window, rows, name, &selected).await?;
        self.staged.replayed += selected.replayed + repeats;
        order.retain(|at| !window.events[*at].has(Flag::LeftOut));
        let cleared = !selected.barriers.is_empty();
        if cleared && sources::has_several(self.memory, sources::topic_of(name)) {
            add_to(&mut draft.deleted, &self.rows_of(name).await?);
        } else {
            draft.cleared |= cleared;
        }
        early.retain(|_| !cleared);
        substitutes::restore(window, rows, &order, &mut early, self.identity)?;
        let (mut substituted, mut early): (Vec<_>, Vec<_>) = early.into_iter().partition(EarlyDelete::has_substitute);

        let newest = selected.before.partitions.values().map(|mark| mark.newest).max();
        let applied = newest.filter(|_| !cleared && selected.memory.partitions.len() > 1);
        let mut bag = fold_bag(&window.events, rows, &order, &mut early, applied);
        if !cleared && !bag.deletes.is_empty() {
            self.take_equal_rows(rows, &mut bag, draft).await?;
        }
        let early_delete =
            |at: usize, null_fields| EarlyDelete(rows[at], window.events[at].source_order(), null_fields);
        // A row that has the delete's own value in an added column comes before one that has none there.
        for takes_nulls in [false, true] {
            let taken = self.take_rows_of_other_schemas(window, &mut bag, draft, takes_nulls).await?;
            substituted.extend(taken.into_iter().map(|(at, null_fields)| early_delete(at, null_fields)));
        }
        bag.deletes.retain(|at| !window.events[*at].has(Flag::Erased));
        early.extend(bag.deletes.iter().map(|at| early_delete(*at, Vec::new())));
        early.extend(substituted.into_iter().filter(|delete| substitutes::is_open(delete.1, &selected.memory)));
        if let Some(snapshot) = selected.memory.snapshot {
            let what = "a change was made while the connector paused for a snapshot, which may have it too; without a key nothing tells";
            for event in
                order.iter().map(|at| &window.events[*at]).filter(|event| snapshots::may_repeat(&snapshot, event))
            {
                self.doubt_event(Cause::MissingChanges, what, event, snapshot.source_order);
            }
        }
        let is_read_again = |event: &&Event| {
            let earlier = order.first().and_then(|at| window.events[*at].run);
            let mut runs = selected.before.partitions.values().filter_map(|mark| mark.run).chain(earlier);
            event.is_in_full_snapshot()
                && event.position.is_none()
                && !event.has(Flag::InSnapshot)
                && runs.any(|run| event.run.is_some_and(|own| own != run))
        };
        if let Some(event) = order.iter().map(|at| &window.events[*at]).find(is_read_again) {
            let what = "a new run of the connector has read rows again, and without a key or source.snapshot nothing tells which";
            self.doubt_event(Cause::MissingChanges, what, event, event.source_order());
        }
        selected.memory.early_deletes = early;
        self.memory.insert(name.clone(), selected.memory);
        self.drop_rows_read_again(&window.events, rows, &mut bag.inserts, draft).await?;
        Ok(bag.inserts)
    }

    /// An incremental snapshot needs a unique column, so a row of it that equals one in the table is that row.
    async fn drop_rows_read_again(
        &mut self,
        events: &[Event],
        rows: &[Key],
        inserts: &mut Vec<usize>,
        draft: &Draft,
    ) -> Result<()> {
        let is_incremental = |at: &usize| events[*at].snapshot == SnapshotMark::Incremental;
        let read: Vec<Key> = inserts.iter().filter(|at| is_incremental(at)).map(|at| rows[*at]).collect();
        if read.is_empty() {
            return Ok(());
        }
        let mut known: HashSet<Key> = inserts.iter().filter(|at| !is_incremental(at)).map(|at| rows[*at]).collect();
        let stored = self.index().await?.find(&read)?.into_iter();
        known.extend(stored.filter(|(_, location)| !draft.removes(*location)).map(|(asked, _)| read[asked]));
        inserts.retain(|at| !is_incremental(at) || known.insert(rows[*at]));
        Ok(())
    }

    /// The events to apply: the selected ones that are not replays, and the applied ones that are newer than a late
    /// truncate. It adds the hashes of those that it loads to `rows`. With them comes the number of changes that
    /// another partition has had.
    async fn events_to_apply(
        &self,
        window: &mut Window,
        rows: &mut Vec<Key>,
        name: &Arc<str>,
        selected: &Selected,
    ) -> Result<(Vec<usize>, u64)> {
        // A replay may show only by the events that it begins with, so those that no longer count are looked at too.
        let (topic, mut replays) = (sources::topic_of(name), Replays::default());
        let is_compared =
            |event: &Event| event.is_in_full_snapshot() && selected.memory.snapshot.is_some_and(|own| own.is_pending);
        let mut counts = |event: &Event| {
            sources::name_of(self.memory, event) == *name
                && !matches!(event.op, Op::Tombstone | Op::Skipped)
                && !replays.includes(event, None)
                && event.op != Op::Truncate
                && !is_compared(event)
                && selected.survives(event)
        };
        let is_reached = |event: &&Event| {
            let mut others =
                selected.before.partitions.iter().filter(|(partition, _)| **partition != event.at.partition);
            event.op != Op::Read
                && others.any(|(_, mark)| {
                    event.source_order() <= mark.newest || event.source_order().is_older_than(&mark.newest)
                })
        };
        let since_ms = selected
            .events
            .iter()
            .map(|at| &window.events[*at])
            .filter(is_reached)
            .map(|event| event.source_order().ts_ms)
            .min();
        let (new, mut order, mut earlier) = (window.events.len(), selected.events.clone(), Vec::new());
        if !selected.barriers.is_empty() {
            let found = self.survivors(topic, selected, counts).await?;
            self.load(window, &found).await?;
            order = order::merge(&window.events, order.into_iter().chain(new..window.events.len()));
        } else if let Some(since_ms) = since_ms {
            // Only an event at the same position can be the original of a new one, so no others are loaded.
            let positions: HashSet<Position> =
                selected.events.iter().filter_map(|at| window.events[*at].position).collect();
            let may_be_original = |event: &Event, _| {
                counts(event)
                    && event.op != Op::Read
                    && event.position.is_some_and(|position| positions.contains(&position))
            };
            let found = self.history(topic).search(since_ms, may_be_original).await?;
            self.load(window, &found).await?;
            earlier = order::merge(&window.events, new..window.events.len());
        }
        rows.extend(window.per_event(new, |arrays| Ok(self.identity.hash_row(arrays)))?);
        let changes = count_changes(&window.events, &order);
        if selected.memory.partitions.len() > 1 {
            drop_repeats_across_partitions(&window.events, rows, &earlier, &mut order);
        }
        let repeats = changes - count_changes(&window.events, &order);
        Ok((order, repeats))
    }

    async fn take_equal_rows(&mut self, rows: &[Key], bag: &mut Bag, draft: &mut Draft) -> Result<()> {
        let wanted: Vec<Key> = bag.deletes.iter().map(|at| rows[*at]).collect::<BTreeSet<_>>().into_iter().collect();
        let mut copies: HashMap<Key, Vec<_>> = HashMap::new();
        for (asked, location) in self.index().await?.find(&wanted)? {
            copies.entry(wanted[asked]).or_default().push(location);
        }
        bag.deletes.retain(|at| {
            let copy = copies.get_mut(&rows[*at]).and_then(Vec::pop);
            copy.map(|location| draft.deleted.entry(location.slot).or_default().insert(location.position)).is_none()
        });
        draft.gone.extend(wanted);
        Ok(())
    }

    /// After a schema change a row no longer equals its delete: it has a column that the source dropped, or lacks one
    /// that the source added with a default. Such a delete takes a row that agrees with it on all else. This scans the
    /// table. Returns the deletes whose rows were null in added columns, with the ids of those.
    async fn take_rows_of_other_schemas(
        &mut self,
        window: &Window,
        bag: &mut Bag,
        draft: &mut Draft,
        takes_nulls: bool,
    ) -> Result<Vec<(usize, Vec<i32>)>> {
        let (table, identity) = (self.table, self.identity);
        let oldest = table.metadata().schemas_iter().min_by_key(|schema| schema.schema_id()).filter(|_| takes_nulls);
        let is_added: Vec<bool> = identity
            .columns
            .iter()
            .map(|column| oldest.is_some_and(|schema| column.id.and_then(|id| schema.field_by_id(id)).is_none()))
            .collect();
        let is_dropped =
            |delete: usize, column: usize| window.events[delete].unavailable().contains(&identity.columns[column].name);
        let (loose, firm): (Vec<usize>, Vec<usize>) = (0..is_added.len())
            .partition(|column| is_added[*column] || bag.deletes.iter().any(|delete| is_dropped(*delete, *column)));
        if bag.deletes.is_empty() || loose.is_empty() {
            return Ok(Vec::new());
        }
        // A row becomes one hash of the columns that must match (`firm`), and a hash for each that may differ
        // (`loose`).
        let describe = |arrays: &[ArrayRef]| -> Vec<(Key, Cells)> {
            let rows = arrays[0].len();
            let cells: Vec<Vec<Key>> = loose.iter().map(|column| hash_keys(&arrays[*column..=*column], rows)).collect();
            let row_cells = |row: usize| {
                loose
                    .iter()
                    .zip(&cells)
                    .map(|(column, cells)| arrays[*column].is_valid(row).then(|| cells[row]))
                    .collect()
            };
            hash_keys(&firm.iter().map(|column| arrays[*column].clone()).collect::<Vec<_>>(), rows)
                .into_iter()
                .enumerate()
                .map(|(row, key)| (key, row_cells(row)))
                .collect()
        };
        let of_events = |events: &[usize]| {
            Ok::<_, Error>(describe(
                &identity
                    .places
                    .iter()
                    .map(|place| window.gather(*place, events.iter().copied()))
                    .collect::<Result<Vec<_>>>()?,
            ))
        };
        let mut waiting: HashMap<Key, Vec<(usize, Cells)>> = HashMap::new();
        for ((key, cells), delete) in of_events(&bag.deletes)?.into_iter().zip(&bag.deletes) {
            waiting.entry(key).or_default().push((*delete, cells));
        }
        let mut substituted = Vec::new();
        let mut claim = |(key, cells): &(Key, Cells), may_take: &dyn Fn(usize) -> bool| {
            let agrees = |(delete, wanted): &(usize, Cells)| {
                may_take(*delete)
                    && loose.iter().zip(cells.iter().zip(wanted)).all(|(column, (own, wanted))| {
                        own == wanted || is_dropped(*delete, *column) || (own.is_none() && is_added[*column])
                    })
            };
            let taken =
                waiting.get_mut(key).and_then(|deletes| deletes.iter().position(agrees).map(|at| deletes.remove(at)));
            let Some((delete, wanted)) = taken else { return false };
            let nulls = (0..loose.len()).filter(|at| cells[*at].is_none() && wanted[*at].is_some());
            let null_fields: Vec<i32> = nulls.filter_map(|at| identity.columns[loose[at]].id).collect();
            substituted.extend((!null_fields.is_empty()).then_some((delete, null_fields)));
            true
        };
        if !draft.cleared {
            for (slot, file) in &self.index().await?.live.files {
                let (mut reader, mut positions) =
                    (file.open(table, &identity.columns).await?, file.live_positions().into_iter());
                while let Some(arrays) = reader.next().await? {
                    for (row, position) in describe(&arrays).iter().zip(&mut positions) {
                        if !draft.deleted.get(slot).is_some_and(|taken| taken.contains(position))
                            && claim(row, &|_| true)
                        {
                            draft.deleted.entry(*slot).or_default().insert(position);
                        }
                    }
                }
            }
        }
        if !bag.inserts.is_empty() {
            let mut inserted = of_events(&bag.inserts)?.into_iter();
            let precedes = |insert: &Event, delete: &Event| {
                insert.source_order() < delete.source_order() || insert.precedes(delete)
            };
            bag.inserts.retain(|insert| {
                let may_take = |delete: usize| precedes(&window.events[*insert], &window.events[delete]);
                !inserted.next().is_some_and(|row| claim(&row, &may_take))
            });
        }
        bag.deletes = waiting.into_values().flatten().map(|(delete, _)| delete).collect();
        bag.deletes.sort_unstable();
        Ok(substituted)
    }
}
