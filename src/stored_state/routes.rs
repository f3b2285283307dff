//! Reads the table of routes: the tables that are made on demand, and where each starts.
//!
//! It is an append-only table like any other, so its offsets say how far the topics were searched for new names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::AsArray;

use crate::change::{ColumnType, Offsets};
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::table::{LiveRows, Table};
use crate::transform::{ROUTE_COLUMNS, RouteStart};

/// The tables that one of `topics` has had a row for.
pub async fn read(routes: &Table, topics: &BTreeSet<Arc<str>>) -> Result<BTreeMap<TableName, RouteStart>> {
    let columns = routes.columns()?;
    if !columns.iter().map(|own| (&*own.name, &own.kind)).eq(ROUTE_COLUMNS.map(|name| (name, &ColumnType::String))) {
        return Err(Error::stop(format!("{} no longer has its own columns", routes.name)));
    }
    let mut starts = BTreeMap::<TableName, RouteStart>::new();
    for file in LiveRows::load(routes, &routes.contents().await?).await?.files.values() {
        let arrays = file.open(routes, &columns).await?.collect().await?;
        let text = |column: usize, row: usize| arrays[column].as_string::<i32>().value(row);
        for row in (0..arrays[0].len()).filter(|row| topics.contains(text(1, *row))) {
            let name = TableName::parse(text(0, row)).map_err(Error::stop)?;
            let (mut start, mut earliest) = (serde_json::from_str(text(2, row))?, serde_json::from_str(text(3, row))?);
            // Two workers can find one name, and only the earlier start is before all of its rows.
            if let Some(known) = starts.get(&name) {
                (start, earliest) = (earlier(&start, &known.start), earlier(&earliest, &known.earliest));
            }
            starts.insert(name, RouteStart { start, earliest });
        }
    }
    Ok(starts)
}

fn earlier(one: &Offsets, other: &Offsets) -> Offsets {
    one.iter().filter_map(|(at, own)| Some((at.clone(), own.min(other.get(&at)?)))).collect()
}
