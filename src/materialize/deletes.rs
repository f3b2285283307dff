//! Takes rows out of a table in one of the four formats.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use roaring::RoaringBitmap;

use crate::config::DeleteFormat;
use crate::error::Result;
use crate::storage::CONCURRENT_FILES;
use crate::table::delete_files::{Positions, write_positions, write_vectors};
use crate::table::{Edit, Entry, LiveFile, LiveRows, PartitionKey, Slot, Table, rewrite};

/// With more touched files than this, a file of position deletes for each would be mostly overhead.
const MAX_FILE_SCOPED: usize = 16;
/// Up to this many positions, all of a commit's delete files together take a few MiB.
const MAX_SMALL_POSITIONS: u64 = 500_000;
const ENCODER_BYTES: usize = 128 << 10;

pub type Touched = BTreeMap<Slot, RoaringBitmap>;

/// How many small delete files to write together.
pub fn small_files_at_once(table: &Table) -> usize {
    (table.settings().row_group_bytes / ENCODER_BYTES).clamp(4, CONCURRENT_FILES)
}

/// Adds to `edit` the files that delete the `touched` positions. Equality deletes cannot name positions, so in that
/// format the data files are rewritten.
pub async fn remove_rows(
    table: &Table,
    live: &LiveRows,
    touched: &Touched,
    format: DeleteFormat,
    edit: &mut Edit,
) -> Result<()> {
    let after = |(slot, positions): (&Slot, &RoaringBitmap)| {
        (*slot, LiveFile { entry: live.files[slot].entry.clone(), deleted: &live.files[slot].deleted | positions })
    };
    let rewrites = matches!(format, DeleteFormat::Rewrite | DeleteFormat::Equality);
    let is_dropped = |file: &LiveFile| file.live_rows() == 0 || (rewrites && !file.deleted.is_empty());
    let (dropped, mut kept): (BTreeMap<Slot, LiveFile>, BTreeMap<Slot, LiveFile>) =
        touched.iter().map(after).partition(|(_, file)| is_dropped(file));
    edit.added.extend(rewrite::copy(table, &dropped.values().collect::<Vec<_>>()).await?);
    edit.removed.extend(dropped.values().map(|file| file.entry.clone()));

    // A delete file that spans a dropped data file is folded, so that the table's totals count no row that is gone.
    let spanning = live.deletes.iter().filter(|delete| {
        !rewrites
            && !dropped.is_empty()
            && delete.delete_format() == Some(DeleteFormat::Position)
            && delete.target().is_none()
    });
    let entangled: BTreeSet<Slot> = spanning
        .map(|delete| live.targets(table, delete))
        .filter(|slots| slots.iter().any(|slot| dropped.contains_key(slot)))
        .flatten()
        .collect();
    for slot in entangled.iter().filter(|slot| !dropped.contains_key(slot)) {
        kept.entry(*slot).or_insert_with(|| live.files[slot].clone());
    }

    // Writing all of a file's deletes again must not dwarf the change itself.
    let new: u64 = kept.keys().filter_map(|slot| touched.get(slot)).map(RoaringBitmap::len).sum();
    let is_cheap =
        kept.len() <= MAX_FILE_SCOPED && kept.values().map(|file| file.deleted.len()).sum::<u64>() <= 2 * new + 20_000;
    let is_spanned = || {
        live.deletes
            .iter()
            .any(|delete| delete.delete_format() == Some(DeleteFormat::Position) && delete.target().is_none())
    };
    let replaces = format == DeleteFormat::Vector || new == 0 || !entangled.is_empty() || (is_cheap && !is_spanned());
    let positions =
        kept.iter().map(|(slot, file)| (&*file.entry, if replaces { &file.deleted } else { &touched[slot] }));
    let positions: Vec<Positions<'_>> = positions.filter(|(_, positions)| !positions.is_empty()).collect();
    if format == DeleteFormat::Vector {
        edit.added.extend(write_vectors(table, &positions).await?);
    } else {
        // A file that is large stays open while its parts are sent.
        let is_small = positions.iter().map(|(_, own)| own.len()).sum::<u64>() <= MAX_SMALL_POSITIONS;
        let at_once = if is_small { small_files_at_once(table) } else { 4 };
        let groups =
            if replaces { positions.into_iter().map(|one| vec![one]).collect() } else { by_partition(positions) };
        let writes: Vec<_> = groups.into_iter().map(|group| write_positions(table, group)).collect();
        edit.added.extend(
            futures::stream::iter(writes).buffered(at_once).try_collect::<Vec<_>>().await?.into_iter().flatten(),
        );
    }
    let replaced = kept.keys().filter(|_| replaces).copied().collect();
    edit.removed.extend(needless(table, live, &dropped.into_keys().collect(), &replaced));
    Ok(())
}

fn by_partition(positions: Vec<Positions<'_>>) -> Vec<Vec<Positions<'_>>> {
    let (mut places, mut groups): (HashMap<&PartitionKey, usize>, Vec<Vec<Positions<'_>>>) = Default::default();
    for one in positions {
        let place = *places.entry(&one.0.partition_key).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(one);
    }
    groups
}

/// The delete files that only apply to data files which are `dropped`, or whose positions are all written again.
pub fn needless(
    table: &Table,
    live: &LiveRows,
    dropped: &BTreeSet<Slot>,
    replaced: &BTreeSet<Slot>,
) -> Vec<Arc<Entry>> {
    let is_needless = |delete: &&Arc<Entry>| {
        live.targets(table, delete).iter().all(|slot| dropped.contains(slot) || replaced.contains(slot))
    };
    live.deletes.iter().filter(|_| !dropped.is_empty() || !replaced.is_empty()).filter(is_needless).cloned().collect()
}

/// The edit that leaves the table with the same rows, and with deletes of `format` only.
pub async fn convert(table: &Table, live: &LiveRows, format: DeleteFormat) -> Result<Edit> {
    let foreign: Vec<&Arc<Entry>> =
        live.deletes.iter().filter(|delete| delete.delete_format() != Some(format)).collect();
    let slots = foreign
        .iter()
        .flat_map(|delete| live.targets(table, delete))
        .filter(|slot| !live.files[slot].deleted.is_empty());
    let mut edit = Edit { keeps_rows: true, ..Edit::default() };
    remove_rows(table, live, &slots.map(|slot| (slot, RoaringBitmap::new())).collect(), format, &mut edit).await?;
    edit.removed.retain(|entry| entry.delete_format().is_none_or(|own| own == format));
    edit.removed.extend(foreign.into_iter().cloned());
    Ok(edit)
}
