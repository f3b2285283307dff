//! Corrects a delete that took a substitute for its row, once another partition brings the row itself.
//!
//! In a table without a key, a delete that finds no equal row takes one that is null in added columns, since the source
//! may have given those a default. If its own row was only late, that row takes the substitute's place.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use arrow::array::BooleanArray;
use hashbrown::HashMap;

use super::index::Identity;
use crate::change::{EarlyDelete, Event, FoldMemory, Key, SourceOrder};
use crate::changelog::Window;
use crate::error::Result;

/// Whether a partition may still bring the row of a delete at this place in the source's order.
pub fn is_open(deleted: SourceOrder, memory: &FoldMemory) -> bool {
    // Partitions are numbered from 0, so a gap is one that has brought nothing yet.
    (0..).zip(&memory.partitions).any(|(next, (partition, mark))| *partition != next || mark.newest < deleted)
}

/// Pairs inserts with the deletes that took a substitute for them, as indexes into `events` and `early`. Pure.
fn pair(events: &[Event], rows: &[Key], order: &[usize], early: &[EarlyDelete]) -> Vec<(usize, usize)> {
    let mut waiting: HashMap<Key, (usize, Vec<usize>)> = HashMap::new();
    for (at, delete) in early.iter().enumerate().filter(|(_, delete)| delete.has_substitute()) {
        waiting.entry(delete.0).or_default().1.push(at);
    }
    // A delete that has taken nothing comes first, since a substitute may have been the right row.
    for delete in early.iter().filter(|delete| !delete.has_substitute()) {
        waiting.entry(delete.0).and_modify(|(unmatched, _)| *unmatched += 1);
    }
    let oldest_first = |(row, (unmatched, mut deletes)): (Key, (usize, Vec<usize>))| {
        deletes.sort_by_key(|at| early[*at].1);
        (row, (unmatched, VecDeque::from(deletes)))
    };
    let mut waiting: HashMap<_, _> = waiting.into_iter().map(oldest_first).collect();
    let delete_of = |insert: &usize| {
        let (unmatched, deletes) = waiting.get_mut(&rows[*insert])?;
        if *unmatched > 0 {
            *unmatched -= 1;
            return None;
        }
        let older = deletes.partition_point(|delete| early[*delete].1 <= events[*insert].source_order());
        deletes.drain(..older);
        Some((*insert, deletes.pop_front()?))
    };
    order.iter().filter(|at| events[**at].op.writes_row()).filter_map(delete_of).collect()
}

/// Turns each such late row into its substitute, and takes its delete out of `early`.
pub fn restore(
    window: &mut Window,
    rows: &mut Vec<Key>,
    order: &[usize],
    early: &mut Vec<EarlyDelete>,
    identity: &Identity,
) -> Result<()> {
    let pairs = pair(&window.events, rows, order, early);
    if pairs.is_empty() {
        return Ok(());
    }
    let mut nulls: BTreeMap<(usize, usize), BTreeSet<usize>> = BTreeMap::new();
    for (insert, delete) in &pairs {
        let (batch, row) = window.places[*insert];
        for (column, place) in identity.columns.iter().zip(&identity.places) {
            if column.id.is_some_and(|id| early[*delete].2.contains(&id)) {
                nulls.entry((batch, *place)).or_default().insert(row);
            }
        }
    }
    for ((batch, place), chosen) in nulls {
        let array = &mut window.batches[batch][place];
        let mask: BooleanArray = (0..array.len()).map(|row| Some(chosen.contains(&row))).collect();
        *array = arrow::compute::nullif(array, &mask)?;
    }
    *rows = window.per_event(0, |arrays| Ok(identity.hash_row(arrays)))?;
    let (paired, mut indexes): (BTreeSet<usize>, _) = (pairs.into_iter().map(|(_, delete)| delete).collect(), 0..);
    early.retain(|_| indexes.next().is_some_and(|at| !paired.contains(&at)));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::materialize::examples::{events, key};

    fn pairs(lines: &[&str], null_fields: &[&[i32]]) -> Vec<(usize, usize)> {
        let deleted = events(&["1 d a 5"]).0[0].source_order();
        let early: Vec<_> = null_fields.iter().map(|ids| EarlyDelete(key("a"), deleted, ids.to_vec())).collect();
        let (events, rows) = events(lines);
        pair(&events, &rows, &Vec::from_iter(0..lines.len()), &early)
    }

    #[test]
    fn only_one_equal_row_that_is_older_than_the_delete_replaces_its_substitute() {
        assert_eq!(pairs(&["0 c b 2", "0 c a 3", "0 c a 4"], &[&[7]]), [(1, 0)]);
        assert_eq!(pairs(&["0 c a 6"], &[&[7]]), []);
    }

    #[test]
    fn a_delete_that_took_nothing_gets_the_first_row() {
        assert_eq!(pairs(&["0 c a 3", "0 c a 4"], &[&[7], &[]]), [(1, 0)]);
    }
}
