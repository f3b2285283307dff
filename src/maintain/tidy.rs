//! Merges a table's delete files into fewer that delete the same rows.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::plan::{Thresholds, folding_is_due};
use crate::change::Column;
use crate::config::DeleteFormat;
use crate::error::Result;
use crate::materialize::deletes::remove_rows;
use crate::table::delete_files::write_keys;
use crate::table::{Edit, Entry, FileReader, LiveRows, NewFile, Selection, Slot, Table};

/// What the manifests tell about a table's deletes, without reading any.
#[derive(Default)]
pub struct DeleteStats {
    /// Each data file's deleted rows, counting only the delete files that name that one data file.
    pub dead: HashMap<Slot, u64>,
    pub dangling: Vec<Arc<Entry>>,
    /// Data files whose positions are spread over enough files to fold them.
    pub scattered: BTreeSet<Slot>,
    pub equality_is_due: bool,
}

pub fn stats(table: &Table, outline: &LiveRows, thresholds: Thresholds) -> DeleteStats {
    let (mut stats, mut spare, mut position_rows, mut equality) = (DeleteStats::default(), Vec::new(), 0, Vec::new());
    let mut deletes: Vec<_> = outline.deletes.iter().collect();
    deletes.sort_by_key(|delete| delete.sequence);
    for delete in deletes {
        match (outline.targets(table, delete).as_slice(), delete.delete_format()) {
            ([], _) => stats.dangling.push(delete.clone()),
            (_, Some(DeleteFormat::Equality)) => equality.push(delete),
            (targets, _) => {
                position_rows += delete.rows();
                let only = targets.first().filter(|_| delete.target().is_some());
                if only.is_none_or(|slot| stats.dead.contains_key(slot)) {
                    spare.push((targets.to_vec(), delete.rows()));
                }
                only.inspect(|slot| *stats.dead.entry(**slot).or_default() += delete.rows());
            }
        }
    }
    let (rows, spare_rows) =
        (outline.files.values().map(|file| file.entry.rows()).sum(), spare.iter().map(|(_, rows)| rows).sum());
    if folding_is_due(spare.len(), spare_rows, position_rows)
        || (!spare.is_empty() && thresholds.is_mostly_dead(rows, spare_rows))
    {
        stats.scattered = spare.into_iter().flat_map(|(targets, _)| targets).collect();
    }
    // A file that `fold_equality` wrote has a data sequence number below its file sequence number.
    let fresh: Vec<_> = equality.iter().filter(|delete| delete.sequence == delete.file_sequence).collect();
    let (fresh_rows, all_rows) =
        (fresh.iter().map(|delete| delete.rows()).sum(), equality.iter().map(|delete| delete.rows()).sum());
    stats.equality_is_due = !fresh.is_empty()
        && (folding_is_due(fresh.len(), fresh_rows, all_rows) || thresholds.is_mostly_dead(rows, all_rows));
    stats
}

/// One file of position deletes, or one vector, for each of `slots`.
pub async fn fold_positions(
    table: &Table,
    live: &LiveRows,
    slots: impl Iterator<Item = Slot>,
    format: DeleteFormat,
) -> Result<Edit> {
    let mut edit = Edit { keeps_rows: true, ..Edit::default() };
    let touched = slots.map(|slot| (slot, RoaringBitmap::new())).collect();
    remove_rows(table, live, &touched, format, &mut edit).await.map(|()| edit)
}

/// Replaces all equality deletes by one file for each data file, with just the keys of its dead rows.
///
/// The new file takes the lowest sequence number that reaches its data file. The delete that it replaces had one at
/// least as high, so it removes no row that was live. Where other deletes are mixed in, the data files are rewritten
/// instead.
pub async fn fold_equality(table: &Table, live: &LiveRows, key: &[Column]) -> Result<Edit> {
    let ids: BTreeSet<i32> = key.iter().filter_map(|column| column.id).collect();
    let is_ours = |delete: &Arc<Entry>| {
        delete.file.equality_ids().is_some_and(|own| own.into_iter().collect::<BTreeSet<_>>() == ids)
    };
    let hit: Vec<_> = live.files.values().filter(|file| !file.deleted.is_empty()).collect();
    let mut edit = Edit { keeps_rows: true, removed: live.deletes.clone(), ..Edit::default() };
    if !live.deletes.iter().all(is_ours) {
        edit.added = crate::table::rewrite::copy(table, &hit).await?;
        // Equality deletes that land meanwhile must still reach these rows.
        for new in edit.added.iter_mut() {
            new.sequence = table.head().map(|head| head.sequence_number());
        }
        edit.removed.extend(hit.iter().map(|file| file.entry.clone()));
        return Ok(edit);
    }
    for file in hit {
        let keys = FileReader::open(table, &file.entry, key, Selection::Only(&file.deleted)).await?.collect().await?;
        let new = write_keys(table, key, &keys, file.entry.partition_key.spec_id, file.entry.file.partition()).await?;
        edit.added.push(NewFile { sequence: Some(file.entry.sequence + 1), ..new });
    }
    Ok(edit)
}
