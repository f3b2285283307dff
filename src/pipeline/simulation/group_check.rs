//! Compares a group's newest point with the state that the source had after the point's last transaction.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;

use super::bank::{GROUP, TABLES, Tables};
use crate::catalog::Catalog;
use crate::config::{Config, TableName};
use crate::error::{Error, Result};
use crate::stored_state::points;
use crate::table::{LiveRows, Table};

/// A replay repeats the rows of an append-only table, so they are compared as a set.
async fn rows_at(table: &Table, snapshot_id: Option<i64>) -> Result<BTreeSet<(u64, u64)>> {
    let snapshot = snapshot_id
        .map(|id| table.metadata().snapshot_by_id(id).ok_or_else(|| Error::stop("its snapshot has expired")));
    let (mut columns, mut rows, mut count) = (table.columns()?, BTreeSet::new(), 0);
    columns.retain(|column| column.name == "id" || column.name == "n");
    for file in LiveRows::load(table, &table.contents_of(snapshot.transpose()?).await?).await?.files.values() {
        let arrays = file.open(table, &columns).await?.collect().await?;
        let [ids, numbers] = [0, 1].map(|at| arrays[at].as_primitive::<Int64Type>().values().to_vec());
        count += ids.len();
        rows.extend(ids.into_iter().zip(numbers).map(|(id, n)| (id as u64, n as u64)));
    }
    if count > rows.len() && table.name.table != "history" { Err(Error::stop("it has a row twice")) } else { Ok(rows) }
}

/// Returns the number of the newest point's last transaction, and the point's own.
pub async fn check(
    catalog: Arc<dyn Catalog>,
    config: &Config,
    states: &[Tables],
    is_atomic: bool,
) -> Result<Option<(usize, i64)>> {
    let stored = points::load(&catalog, &config.settings_of(&points::name())).await?;
    let newest = stored.as_ref().map(|table| points::newest(table, GROUP)).transpose()?.flatten();
    let rows = match stored.as_ref().zip(newest.as_ref()) {
        Some((table, newest)) => points::rows_of(table, GROUP, newest.number).await?,
        None => Vec::new(),
    };
    let number = |text: &str| text.split(':').next()?.parse().ok();
    let transaction = newest.as_ref().and_then(|own| number(own.transaction.as_deref()?)).unwrap_or(0);
    let (mut pinned, mut heads) = (Tables::default(), Tables::default());
    for (at, name) in TABLES.map(|table| TableName::new("db_public", table)).iter().enumerate() {
        let Some(table) = Table::load(&catalog, name, &config.settings_of(name)).await? else { continue };
        let row = rows.iter().find(|row| row.table == name.to_string());
        pinned[at] = rows_at(&table, row.map(|row| row.snapshot_id)).await.map_err(|error| error.at(name))?;
        heads[at] = rows_at(&table, table.head().map(|head| head.snapshot_id())).await?;
    }
    let expected = &states[transaction];
    if newest.is_some() && pinned != *expected {
        return Err(Error::stop(format!(
            "the point after transaction {transaction} has {pinned:?}, and not {expected:?}"
        )));
    }
    if is_atomic && heads != pinned {
        return Err(Error::stop(format!("the tables have {heads:?}, and their point {pinned:?}")));
    }
    Ok(newest.map(|newest| (transaction, newest.number)))
}
