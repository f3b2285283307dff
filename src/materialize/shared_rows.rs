//! Finds the changelog files whose rows a cut writes whole and unchanged, so that their column chunks can be copied.

use super::fold::Version;
use crate::change::Key;
use crate::changelog::Window;
use crate::table::{SharedRows, Table};

/// A copied file becomes a row group of its own, and many small ones would slow readers down.
const MIN_ROWS: usize = 16_384;

/// Takes such rows out of `rows`, which are in the order of their events. Returns them with their keys.
pub fn take_out<'a>(
    table: &Table,
    window: &'a Window,
    rows: &mut Vec<(usize, &Version)>,
    key_of: impl Fn(usize) -> Key,
) -> Vec<(SharedRows<'a>, Vec<Key>)> {
    let (total, mut taken) = (rows.len(), Vec::new());
    let max_bytes = table.row_group_bytes().min(table.target_file_bytes() as usize);
    for (first_batch, shared) in window.whole_files().filter(|(_, shared)| shared.file.size() <= max_bytes) {
        let places =
            (first_batch..).zip(shared.batches).flat_map(|(at, own)| (0..own[0].len()).map(move |row| (at, row)));
        let count: usize = shared.batches.iter().map(|arrays| arrays[0].len()).sum();
        let start = rows.partition_point(|(_, version)| window.places[version.event].0 < first_batch);
        let Some(own) = rows.get(start..start + count).filter(|_| count >= MIN_ROWS.min(total)) else { continue };
        if own.iter().zip(places).all(|((_, row), place)| row.fills.is_empty() && window.places[row.event] == place) {
            taken.push((shared, rows.drain(start..start + count).map(|(change, _)| key_of(change)).collect()));
        }
    }
    taken
}
