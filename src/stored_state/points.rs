//! The table `frazil_internal.points`, which all groups share. docs/format.md describes the stored form.
//!
//! Readers use its rows. A table property for each group has the newest point, and which snapshots the others need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int64Array, StringArray, TimestampMicrosecondArray, new_empty_array,
};
use arrow::compute::filter;
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use serde::{Deserialize, Serialize};

use super::internal_table;
use crate::catalog::Catalog;
use crate::change::{Column, ColumnType, Offset, Offsets, SourceOrder, concat};
use crate::config::{INTERNAL_NAMESPACE, TableName, TableSettings};
use crate::error::{Error, Result};
use crate::table::{Edit, FileReader, Selection, Table, TableWriter};

const PROPERTY_PREFIX: &str = "frazil.point.";
/// The tag of point 7 is `frazil-point-7`.
pub const POINT_TAG: &str = "frazil-point-";
/// With this many files the rows are merged into one, and old points are left out.
const MAX_FILES: usize = if cfg!(test) { 3 } else { 16 };
/// A main table's metadata file has room for about twice as many snapshots.
const MAX_POINTS: usize = 300;
const MAX_ROWS: usize = 20_000;
const MIN_POINTS: usize = 10;

/// A group's newest point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Newest {
    pub number: i64,
    /// The first point whose `offset` counts in the same transaction topic.
    pub first_number: i64,
    pub topic_id: Option<String>,
    /// The offset in that topic after the point's last END.
    pub offset: Offset,
    /// That END's id, and the time of its commit.
    pub transaction: Option<String>,
    pub source_ms: Option<i64>,
    /// The newest change that the point has.
    pub position: Option<SourceOrder>,
    pub is_complete: bool,
    pub recorded_ms: i64,
    /// From then on, only this point's snapshots are kept.
    pub retained_until_ms: i64,
    /// For each table, the sequence numbers of the oldest point's snapshot and of this one's.
    pub sequences: BTreeMap<String, [i64; 2]>,
}

/// One table's part in a point.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub table: String,
    pub snapshot_id: i64,
    pub sequence: i64,
    pub cut: Offsets,
}

pub fn name() -> TableName {
    TableName::new(INTERNAL_NAMESPACE, "points")
}

fn columns() -> [Column; 10] {
    [
        ("point", ColumnType::Long),
        ("table", ColumnType::String),
        ("snapshot_id", ColumnType::Long),
        ("cut", ColumnType::String),
        ("group", ColumnType::String),
        ("complete", ColumnType::Boolean),
        ("sequence_number", ColumnType::Long),
        ("recorded_at", ColumnType::TIMESTAMPTZ),
        ("source_position", ColumnType::String),
        ("source_time", ColumnType::TIMESTAMPTZ),
    ]
    .map(|(name, kind)| Column::new(name, kind))
}

/// `settings` are any table's.
pub async fn load(catalog: &Arc<dyn Catalog>, settings: &TableSettings) -> Result<Option<Table>> {
    Table::load(catalog, &name(), &settings.for_internal_table()).await
}

pub async fn load_or_create(member: &Table) -> Result<Table> {
    internal_table::load_or_create(member, &name(), &columns(), "point").await
}

/// By each group's transaction topic.
pub fn newest_of_all(points: &Table) -> Result<BTreeMap<String, Newest>> {
    let parse = |(name, json): (&String, &String)| {
        let group = name.strip_prefix(PROPERTY_PREFIX).filter(|_| !json.is_empty())?.to_owned();
        let unreadable = |error| Error::stop(format!("the property {name} of {} cannot be read: {error}", points.name));
        Some(serde_json::from_str(json).map(|newest| (group, newest)).map_err(unreadable))
    };
    points.metadata().properties().iter().filter_map(parse).collect()
}

pub fn newest(points: &Table, group: &str) -> Result<Option<Newest>> {
    Ok(newest_of_all(points)?.remove(group))
}

/// The sequence number from which `main` must keep its snapshots for the points. None for a table in no group.
pub async fn first_needed(main: &Table, now_ms: i64) -> Result<Option<i64>> {
    if !main.state().is_ok_and(|state| state.point.is_some()) {
        return Ok(None);
    }
    let Some(points) = load(main.catalog(), main.settings()).await? else { return Ok(None) };
    let needed = |newest: &Newest| {
        Some(newest.sequences.get(&main.name.to_string())?[usize::from(now_ms >= newest.retained_until_ms)])
    };
    Ok(newest_of_all(&points)?.values().filter_map(needed).min())
}

/// All rows, as the arrays of `columns`.
struct Stored(Vec<ArrayRef>);

impl Stored {
    async fn read(points: &Table) -> Result<Self> {
        let own = points.columns()?;
        if !own.iter().map(|own| (&own.name, &own.kind)).eq(columns().iter().map(|own| (&own.name, &own.kind))) {
            return Err(Error::stop(format!("{} no longer has its own columns; drop it", points.name)));
        }
        let mut batches = vec![own.iter().map(|column| new_empty_array(&column.kind.arrow_type())).collect()];
        for file in points.contents().await?.data() {
            batches.push(FileReader::open(points, file, &own, Selection::All).await?.collect().await?);
        }
        concat(own.iter().map(|column| &column.kind), &batches).map(Self)
    }

    fn only(&self, kept: Vec<bool>) -> Result<Vec<ArrayRef>> {
        let kept = BooleanArray::from(kept);
        Ok(self.0.iter().map(|array| filter(array, &kept)).collect::<Result<_, _>>()?)
    }

    fn long(&self, column: usize, row: usize) -> i64 {
        self.0[column].as_primitive::<Int64Type>().value(row)
    }

    fn text(&self, column: usize, row: usize) -> &str {
        self.0[column].as_string::<i32>().value(row)
    }

    fn rows_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = usize> + 'a {
        (0..self.0[0].len()).filter(move |row| self.text(4, *row) == group)
    }

    /// The group's oldest point that is still to be kept, once there is a newer one than all of these.
    fn oldest_kept(&self, group: &str, count: usize, since_ms: i64) -> i64 {
        let recorded_ms = |row| self.0[7].as_primitive::<TimestampMicrosecondType>().value(row) / 1000;
        let points: BTreeSet<(i64, i64)> =
            self.rows_of(group).map(|row| (self.long(0, row), recorded_ms(row))).collect();
        let mut oldest = i64::MAX;
        for (number, recorded_ms) in points.into_iter().rev().take(count) {
            oldest = number;
            // The one before it was replaced at that time.
            if recorded_ms <= since_ms {
                break;
            }
        }
        oldest
    }
}

pub async fn rows_of(points: &Table, group: &str, number: i64) -> Result<Vec<Row>> {
    let stored = Stored::read(points).await?;
    let row = |at: usize| {
        let (table, cut) = (stored.text(1, at).to_owned(), serde_json::from_str(stored.text(3, at))?);
        Ok(Row { table, snapshot_id: stored.long(2, at), sequence: stored.long(6, at), cut })
    };
    stored.rows_of(group).filter(|at| stored.long(0, *at) == number).map(row).collect()
}

fn to_arrays(group: &str, point: &Newest, rows: &[Row]) -> Result<Vec<ArrayRef>> {
    let longs =
        |value: &dyn Fn(&Row) -> i64| Arc::new(Int64Array::from_iter_values(rows.iter().map(value))) as ArrayRef;
    let texts = |text: Option<&str>| Arc::new(StringArray::from(vec![text; rows.len()])) as ArrayRef;
    let times = |ms: Option<i64>| {
        let micros = ms.and_then(|ms| ms.checked_mul(1000));
        Arc::new(TimestampMicrosecondArray::from(vec![micros; rows.len()]).with_timezone("+00:00")) as ArrayRef
    };
    let cuts: Vec<String> = rows.iter().map(|row| serde_json::to_string(&row.cut)).collect::<Result<_, _>>()?;
    Ok(vec![
        longs(&|_| point.number),
        Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.table))),
        longs(&|row| row.snapshot_id),
        Arc::new(StringArray::from(cuts)),
        texts(Some(group)),
        Arc::new(BooleanArray::from(vec![point.is_complete; rows.len()])),
        longs(&|row| row.sequence),
        times(Some(point.recorded_ms)),
        texts(point.transaction.as_deref()),
        times(point.source_ms),
    ])
}

/// The edit that adds a point, whose `sequences` it fills in. None unless `point` directly follows the group's newest.
pub async fn stage(points: &Table, group: &str, point: &mut Newest, rows: &[Row]) -> Result<Option<Edit>> {
    let before = newest(points, group)?.unwrap_or_default();
    if before.number + 1 != point.number {
        return Ok(None);
    }
    let mut oldest: BTreeMap<String, i64> = before.sequences.into_iter().map(|(table, own)| (table, own[0])).collect();
    let (mut writer, mut edit) = (TableWriter::new(points, points.schema().clone(), false)?, Edit::default());
    let contents = points.contents().await?;
    if contents.data().count() >= MAX_FILES || point.recorded_ms >= before.retained_until_ms {
        let (stored, count) =
            (Stored::read(points).await?, (MAX_ROWS / rows.len().max(1)).clamp(MIN_POINTS, MAX_POINTS));
        let since_ms = point.recorded_ms - (point.retained_until_ms - point.recorded_ms);
        let (first, mut kept) = (stored.oldest_kept(group, count, since_ms), vec![true; stored.0[0].len()]);
        let has_lapsed = point.recorded_ms >= before.retained_until_ms;
        oldest.clear();
        for row in stored.rows_of(group) {
            kept[row] = stored.long(0, row) >= if has_lapsed { before.number } else { first };
            if kept[row] {
                let sequence = oldest.entry(stored.text(1, row).to_owned()).or_insert(i64::MAX);
                *sequence = stored.long(6, row).min(*sequence);
            }
        }
        writer.write(&stored.only(kept)?, &[]).await?;
        edit.removed = contents.files().cloned().collect();
    }
    let sequences =
        |row: &Row| [oldest.get(&row.table).map_or(row.sequence, |own| row.sequence.min(*own)), row.sequence];
    point.sequences = rows.iter().map(|row| (row.table.clone(), sequences(row))).collect();
    writer.write(&to_arrays(group, point, rows)?, &[]).await?;
    edit.added = writer.into_files().await?;
    edit.properties.insert(format!("{PROPERTY_PREFIX}{group}"), serde_json::to_string(point)?);
    Ok(Some(edit))
}

/// Removes a group's points, so that it can begin anew on other topics.
pub async fn forget(points: &mut Table, group: &str) -> Result<()> {
    let stored = Stored::read(points).await?;
    let mut kept = vec![true; stored.0[0].len()];
    stored.rows_of(group).for_each(|row| kept[row] = false);
    let properties = [(format!("{PROPERTY_PREFIX}{group}"), String::new())].into();
    replace_rows(points, &stored.only(kept)?, Edit { properties, ..Edit::default() }).await
}

/// Takes a table that is dropped out of all points. A group that has no other table begins anew.
pub async fn forget_table(points: &mut Table, table: &TableName) -> Result<()> {
    let (stored, table) = (Stored::read(points).await?, table.to_string());
    let mut kept: Vec<bool> = (0..stored.0[0].len()).map(|row| stored.text(1, row) != table).collect();
    if !kept.contains(&false) {
        return Ok(());
    }
    let mut edit = Edit::default();
    for (group, mut newest) in newest_of_all(points)? {
        if newest.sequences.remove(&table).is_some() {
            let json = if newest.sequences.is_empty() {
                for row in stored.rows_of(&group) {
                    kept[row] = false;
                }
                String::new()
            } else {
                serde_json::to_string(&newest)?
            };
            edit.properties.insert(format!("{PROPERTY_PREFIX}{group}"), json);
        }
    }
    replace_rows(points, &stored.only(kept)?, edit).await
}

/// Commits `edit`, with `rows` in place of all that the table has.
async fn replace_rows(points: &mut Table, rows: &[ArrayRef], mut edit: Edit) -> Result<()> {
    let mut writer = TableWriter::new(points, points.schema().clone(), false)?;
    writer.write(rows, &[]).await?;
    (edit.added, edit.removed) = (writer.into_files().await?, points.contents().await?.files().cloned().collect());
    let landed = points.commit_on_head(edit).await?;
    landed.map(drop).ok_or_else(|| Error::stale(format!("{} changed meanwhile", points.name)))
}
