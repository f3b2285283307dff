//! Copies a cut's rows to an append-only table. Only one that waits for whole transactions has a changelog.

use std::collections::BTreeMap;

use super::round::Staged;
use crate::change::{Cause, Flag};
use crate::changelog::Window;
use crate::error::Result;
use crate::table::{Table, TableWriter};

const CHUNK_ROWS: usize = 8192;

pub async fn stage(table: &Table, window: &Window, staged: &mut Staged) -> Result<()> {
    let mut writer = TableWriter::new(table, table.schema().clone(), false)?;
    let width = table.schema().as_struct().fields().len();
    let rows: Vec<usize> = (0..window.events.len()).filter(|at| !window.events[*at].has(Flag::LeftOut)).collect();
    for chunk in rows.chunks(if table.arranges_rows() { rows.len().max(1) } else { CHUNK_ROWS }) {
        let gather = |column| window.gather(column, chunk.iter().copied());
        writer.write(&(0..width).map(gather).collect::<Result<Vec<_>>>()?, &[]).await?;
    }
    staged.added.extend(writer.into_files().await?);
    // The decoder has stopped at a placeholder unless the user accepts a null for it.
    let mut losses: BTreeMap<Cause, u64> = BTreeMap::new();
    for event in window.events.iter().filter(|event| event.op.writes_row() && !event.unavailable().is_empty()) {
        *losses.entry(event.cause_of_unavailable()).or_default() += event.unavailable().len() as u64;
    }
    staged.losses.extend(losses);
    Ok(())
}
