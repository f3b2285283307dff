//! Row ids on version 3: an updated row keeps the id of the row that it replaces.

use std::collections::{BTreeMap, HashMap};

use arrow::array::{Array, AsArray, Int64Array};
use arrow::datatypes::Int64Type;
use futures::future::try_join_all;
use iceberg::metadata_columns::row_id_field;
use roaring::RoaringBitmap;

use super::location::Location;
use crate::change::schema::column_of;
use crate::error::Result;
use crate::table::{Entry, FileReader, LiveRows, Selection, Slot, Table, runs_to_open};

/// The ids that files store, since fetching them for each commit would make its cost follow the table's size.
#[derive(Default)]
pub struct RowIds {
    /// None for a file whose rows all inherit theirs.
    by_path: HashMap<String, Option<Int64Array>>,
}

/// Those at the positions `among`, or all. None for a file that stores none.
async fn read_ids(table: &Table, file: &Entry, among: Option<&RoaringBitmap>) -> Result<Option<Int64Array>> {
    let selection = among.map_or(Selection::All, Selection::Only);
    let reader = FileReader::open(table, file, &[column_of(row_id_field())?], selection).await?;
    if reader.reads_nothing() {
        return Ok(None);
    }
    Ok(Some(reader.collect().await?[0].as_primitive::<Int64Type>().clone()))
}

impl RowIds {
    pub async fn of(
        &mut self,
        table: &Table,
        live: &LiveRows,
        locations: &[Option<Location>],
        budget_bytes: usize,
    ) -> Result<Int64Array> {
        self.by_path.retain(|path, _| live.slot_of(path).is_some());
        let mut free_bytes =
            budget_bytes.saturating_sub(self.by_path.values().flatten().map(|ids| 8 * ids.len()).sum());
        let mut wanted: BTreeMap<Slot, RoaringBitmap> = BTreeMap::new();
        for location in locations.iter().flatten() {
            wanted.entry(location.slot).or_default().insert(location.position);
        }
        // For each file its stored ids, and the positions that they are limited to.
        let mut stored: HashMap<Slot, (Option<Int64Array>, Option<&RoaringBitmap>)> = HashMap::new();
        let mut unread = Vec::new();
        for (slot, positions) in &wanted {
            let entry = &live.files[slot].entry;
            if let Some(ids) = self.by_path.get(entry.path()) {
                stored.insert(*slot, (ids.clone(), None));
                continue;
            }
            let rest = free_bytes.checked_sub(8 * entry.rows() as usize);
            free_bytes = rest.unwrap_or(free_bytes);
            unread.push((*slot, &**entry, rest.is_none().then_some(positions)));
        }
        for files in runs_to_open(table, &unread) {
            let reads: Vec<_> = files.iter().map(|(_, entry, among)| read_ids(table, entry, *among)).collect();
            for ((slot, entry, among), ids) in files.iter().zip(try_join_all(reads).await?) {
                if among.is_none() || ids.is_none() {
                    self.by_path.insert(entry.path().to_owned(), ids.clone());
                }
                stored.insert(*slot, (ids, *among));
            }
        }
        let id = |location: Location| {
            let (ids, among) = &stored[&location.slot];
            let row =
                among.map_or(location.position as usize, |positions| positions.rank(location.position) as usize - 1);
            let own = ids.as_ref().filter(|ids| ids.is_valid(row)).map(|ids| ids.value(row));
            own.or_else(|| Some(live.files[&location.slot].entry.first_row_id? + i64::from(location.position)))
        };
        Ok(locations.iter().map(|location| id((*location)?)).collect())
    }
}
