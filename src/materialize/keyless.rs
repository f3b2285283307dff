//! Applies one cut to a table without a key, which is a multiset of whole rows.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::ArrayRef;
use hashbrown::{HashMap, HashSet};

use super::deletes::remove_rows;
use super::fold::{Bag, fold_bag};
use super::order::{self, Selected};
use super::round::{Draft, Round};
use super::substitutes;
use crate::change::{EarlyDelete, Event, FoldMemory, Key, Op, PartitionMark, Position, SourceOrder, hash_keys};
use crate::changelog::Window;
use crate::error::{Error, Result};
use crate::table::TableWriter;

/// The hash of each value that is not null.
type Cells = Vec<Option<Key>>;

/// Finds the replays among applied events again. It must see each partition's events in the order of their offsets.
#[derive(Default)]
struct Replays(BTreeMap<i32, PartitionMark>);

impl Replays {
    fn include(&mut self, event: &Event) -> bool {
        let unmarked = PartitionMark::new(SourceOrder { ts_ms: i64::MIN, position: None });
        order::is_replay(event, self.0.entry(event.at.partition).or_insert(unmarked))
    }
}

impl Round<'_> {
    pub async fn apply_keyless(&mut self, window: &mut Window) -> Result<Draft> {
        // Only a key can tell the rows of several topics apart, so the cut has one topic at most.
        let Some((topic, events)) = window.by_topic().pop_first() else { return Ok(Draft::default()) };
        let mut before = self.memory.remove(&topic).unwrap_or_default();
        let mut early = std::mem::take(&mut before.early_deletes);
        let selected = order::select(&window.events, events, None, &before);
        let (order, mut rows) = self.events_to_apply(window, &topic, &before, &selected).await?;
        let cleared = !selected.barriers.is_empty();
        early.retain(|_| !cleared);
        substitutes::restore(window, &mut rows, &order, &mut early, self.identity)?;
        let (mut substituted, mut early): (Vec<_>, Vec<_>) = early.into_iter().partition(EarlyDelete::has_substitute);
        let mut draft = self.draft(cleared);

        let newest = before.partitions.values().map(|mark| mark.newest).max();
        let applied = newest.filter(|_| !cleared && selected.memory.partitions.len() > 1);
        let mut bag = fold_bag(&window.events, &rows, &order, &mut early, applied);
        if !cleared && !bag.deletes.is_empty() {
            self.take_equal_rows(&rows, &mut bag, &mut draft).await?;
        }
        let early_delete =
            |at: usize, null_fields| EarlyDelete(rows[at], window.events[at].source_order(), null_fields);
        // A row that has the delete's own value in an added column comes before one that has none there.
        for takes_nulls in [false, true] {
            let taken = self.take_rows_of_other_schemas(window, &mut bag, &mut draft, takes_nulls).await?;
            substituted.extend(taken.into_iter().map(|(at, null_fields)| early_delete(at, null_fields)));
        }
        if !draft.deleted.is_empty() {
            let (table, format) = (self.table, self.format);
            remove_rows(table, &self.index().await?.live, &draft.deleted, format, &mut draft.edit).await?;
        }
        if !bag.deletes.is_empty() {
            draft.warnings.push((
                "deletes or updates found no equal row; unless another partition still brings it, the table lacked it"
                    .into(),
                bag.deletes.len() as u64,
            ));
        }
        early.extend(bag.deletes.iter().map(|at| early_delete(*at, Vec::new())));
        early.extend(substituted.into_iter().filter(|delete| substitutes::is_open(delete.1, &selected.memory)));
        self.memory.insert(topic, FoldMemory { early_deletes: early, ..selected.memory });

        let mut writer = TableWriter::new(self.table, self.table.schema().clone(), false)?;
        if !bag.inserts.is_empty() {
            let arrays: Vec<_> = (0..self.columns.len())
                .map(|column| window.gather(column, bag.inserts.iter().copied()))
                .collect::<Result<_>>()?;
            writer.write(&arrays, &bag.inserts.iter().map(|at| rows[*at]).collect::<Vec<_>>()).await?;
        }
        for column in bag.inserts.iter().flat_map(|at| window.events[*at].unavailable()) {
            draft.warn_of_placeholders(column, 1);
        }
        draft.add_rows(writer.finish().await?);
        Ok(draft)
    }

    /// The events to apply, and the hash of each event's row. They are the selected events that are not replays, and
    /// the applied ones that are newer than a late truncate or source snapshot.
    async fn events_to_apply(
        &self,
        window: &mut Window,
        topic: &str,
        before: &FoldMemory,
        selected: &Selected,
    ) -> Result<(Vec<usize>, Vec<Key>)> {
        // A replay may show only by the events that it begins with, so those that no longer count are looked at too.
        let mut replays = Replays::default();
        let mut counts = |event: &Event| {
            !replays.include(event)
                && event.op != Op::Truncate
                && order::survives(event, &selected.barriers, &selected.memory)
        };
        let is_reached = |event: &&Event| {
            event.op != Op::Read
                && before
                    .partitions
                    .iter()
                    .any(|(partition, mark)| *partition != event.at.partition && event.source_order() <= mark.newest)
        };
        let since_ms = selected
            .events
            .iter()
            .map(|at| &window.events[*at])
            .filter(is_reached)
            .map(|event| event.source_order().ts_ms)
            .min();
        let (mut order, mut earlier) = (selected.events.clone(), Vec::new());
        if !selected.barriers.is_empty() {
            let (new, found) = (window.events.len(), self.survivors(topic, before, &selected.barriers, counts).await?);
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
            let (new, found) = (window.events.len(), self.history(topic).search(since_ms, may_be_original).await?);
            self.load(window, &found).await?;
            earlier = order::merge(&window.events, new..window.events.len());
        }
        let rows = window.per_event(0, |arrays| Ok(self.identity.hash_row(arrays)))?;
        if selected.memory.partitions.len() > 1 {
            order::drop_repeats_across_partitions(&window.events, &rows, &earlier, &mut order);
        }
        Ok((order, rows))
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
        draft.gone = wanted;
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
                insert.source_order() < delete.source_order()
                    || (insert.at == delete.at && insert.offset < delete.offset)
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
