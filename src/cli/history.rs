//! `frazil history` and `frazil changes`.

use serde_json::json;

use super::output::{Format, RowPrinter, print, print_table, safe_json};
use crate::change::time::format_millis;
use crate::config::Config;
use crate::error::Result;
use crate::query::status::{offsets_text, row_count, total};
use crate::query::{ChangeFeed, find_own_table, find_table};
use crate::table::state::{State, ancestry};

pub async fn history(config: &Config, name: &str, as_json: bool) -> Result<()> {
    let table = find_table(config, name).await?;
    let mut snapshots: Vec<_> = table.metadata().snapshots().collect();
    snapshots.sort_by_key(|snapshot| (snapshot.sequence_number(), snapshot.timestamp_ms()));
    let current: Vec<i64> = ancestry(table.metadata(), table.head()).map(|snapshot| snapshot.snapshot_id()).collect();
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for snapshot in snapshots {
        let (id, time, operation) =
            (snapshot.snapshot_id(), format_millis(snapshot.timestamp_ms()), snapshot.summary().operation.as_str());
        let (offsets, count, added) = (
            State::in_summary(snapshot)?.map(|state| state.offsets),
            row_count(Some(snapshot)),
            total(Some(snapshot), "added-records"),
        );
        let refs: Vec<&str> = table
            .loaded()
            .refs
            .iter()
            .filter(|(_, reference)| reference.snapshot_id == id)
            .map(|(name, _)| name.as_str())
            .collect();
        let is_current = current.contains(&id);
        let note = if is_current || !refs.is_empty() { refs.join(" ") } else { "(not an ancestor)".into() };
        let known = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        rows.push(vec![
            id.to_string(),
            time.clone(),
            operation.into(),
            known(count.map(|count| count.to_string())),
            added.to_string(),
            known(offsets.as_ref().map(offsets_text)),
            note,
        ]);
        objects.push(json!({"snapshot_id": id, "time": time, "operation": operation, "rows": count, "added_rows": added, "offsets": offsets, "refs": refs, "is_ancestor": is_current}));
    }
    if as_json {
        return print(safe_json(serde_json::to_string_pretty(&json!({"snapshots": objects}))?));
    }
    print_table(&["snapshot", "time", "operation", "rows", "written", "offsets", "refs"], rows)
}

pub async fn changes(config: &Config, name: &str, since: &str, until: Option<&str>, format: Format) -> Result<()> {
    let (table, profile) = find_own_table(config, name).await?;
    let feed = ChangeFeed::open(&table, &profile, since, until).await?;
    let mut printer = RowPrinter::new(format, feed.columns())?;
    let mut reader = feed.reader().await?;
    while let Some(batch) = reader.next().await? {
        printer.rows(&feed.changes_in(batch)?)?;
    }
    printer.finish()
}
