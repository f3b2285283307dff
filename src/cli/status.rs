//! `frazil status`: from the catalog alone, with live fields where Kafka or a worker's state directory can be asked.

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use super::output::{is_closed, print, print_table, safe_json};
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::observe::{Report, TableStates, safe_line};
use crate::query::status::{TableStatus, offsets_text};
use crate::query::{Overview, Unloadable, gather};

const WATCH_EVERY: Duration = Duration::from_secs(2);
const WATCHED_ROUNDS: usize = 20;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Each table's lag and rate in the last rounds of `--watch`.
type Trends = BTreeMap<String, VecDeque<(f64, f64)>>;

pub async fn status(config: Arc<Config>, json: bool, watches: bool, max_staleness: Option<Duration>) -> Result<()> {
    let mut trends = Trends::new();
    loop {
        let gathered = gather(&config).await;
        if watches && !json && std::io::stdout().is_terminal() {
            print("\x1b[H\x1b[2J")?;
        }
        match gathered {
            Err(error) if watches && error.kind == ErrorKind::Outage => tracing::warn!("retrying: {error}"),
            Err(error) => return show_reports(&config, json).and(Err(error)),
            Ok(overview) => {
                if watches {
                    extend_trends(&mut trends, &overview.tables);
                }
                match (json, watches) {
                    (true, true) => print(safe_json(serde_json::to_string(&overview)?))?,
                    (true, false) => print(safe_json(serde_json::to_string_pretty(&overview)?))?,
                    (false, _) => show(&overview, &trends)?,
                }
                if !watches || is_closed() {
                    overview.verdict()?;
                    return max_staleness.map_or(Ok(()), |limit| overview.check_staleness(limit));
                }
            }
        }
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

/// Without the catalog, what the workers have reported is all that is known, and it matters most then.
fn show_reports(config: &Config, json: bool) -> Result<()> {
    let reports = TableStates::reports(&config.state_dir).unwrap_or_default();
    if json && !reports.is_empty() {
        return print(safe_json(format!("{:#}", serde_json::json!({"reports": reports}))));
    }
    let line = |report: &Report| {
        let state = format!("{:?}", report.state).to_lowercase();
        safe_line(&format!("{} is {state}: {}", report.table, report.error.as_deref().unwrap_or("no error so far")))
    };
    reports.iter().map(line).try_for_each(print)
}

fn extend_trends(trends: &mut Trends, statuses: &[TableStatus]) {
    for status in statuses {
        let trend = trends.entry(status.name.clone()).or_default();
        trend.push_back((status.lag.unwrap_or(0) as f64, status.records_per_second));
        if trend.len() > WATCHED_ROUNDS {
            trend.pop_front();
        }
    }
}

/// Ends with a space, unless there are no values.
fn sparkline(values: &[f64]) -> String {
    let top = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let bars = values.iter().map(|value| BARS[((value / top * 7.0).ceil() as usize).min(7)]);
    bars.chain((!values.is_empty()).then_some(' ')).collect()
}

fn show(overview: &Overview, trends: &Trends) -> Result<()> {
    let Overview { tables: statuses, not_created: without_table, unloadable, .. } = overview;
    if statuses.is_empty() && without_table.is_empty() && unloadable.is_empty() {
        print("No tables yet. `frazil run` makes them; --warehouse or --config says where they are.")?;
    } else if !statuses.is_empty() {
        print_table(
            &[
                "table",
                "deletes",
                "rows",
                "offsets",
                "lag",
                "records/s",
                "staleness",
                "last commit",
                "size",
                "data files",
                "delete files",
                "state",
            ],
            statuses.iter().map(|status| row(status, trends)),
        )?;
    }
    statuses
        .iter()
        .flat_map(|status| status.publications.iter().flat_map(|own| own.lines(&status.name)))
        .try_for_each(print)?;
    overview.transactions.iter().try_for_each(|group| print(safe_line(&group.line())))?;
    if statuses.iter().any(|status| status.state.is_none()) {
        print(
            "A state of \"-\" is unknown: no worker that runs, or has stopped the table, reports to this --state-dir.",
        )?;
    }
    for Unloadable { table, error } in unloadable {
        print(safe_line(&format!("{table} cannot be loaded: {error}")))?;
    }
    for status in statuses.iter().filter(|status| !status.losses.is_empty()) {
        let losses: Vec<String> = status.losses.iter().map(|(cause, count)| format!("{count} {cause}")).collect();
        print(safe_line(&format!("{}: accepted losses: {}", status.name, losses.join(", "))))?;
    }
    let notes = statuses
        .iter()
        .flat_map(|status| [(&status.name, &status.file_warning), (&status.name, &status.last_error)])
        .chain(without_table.iter().map(|report| (&report.table, &report.error)));
    notes
        .filter_map(|(name, note)| Some((name, note.as_ref()?)))
        .try_for_each(|(name, note)| print(safe_line(&format!("{name}: {note}"))))
}

fn row(status: &TableStatus, trends: &Trends) -> Vec<String> {
    let (lags, rates): (Vec<f64>, Vec<f64>) = trends.get(&status.name).into_iter().flatten().copied().unzip();
    let known = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    vec![
        status.name.clone(),
        if status.changelog.is_some() { status.deletes.clone() } else { "(append)".into() },
        known(status.rows.map(|rows| rows.to_string())),
        offsets_text(&status.offsets),
        known(status.lag.map(|lag| format!("{}{lag}", sparkline(&lags)))),
        format!("{}{}", sparkline(&rates), status.records_per_second),
        known(status.staleness_seconds.map(|age| humantime::format_duration(Duration::from_secs(age)).to_string())),
        known(
            status.freshness_seconds.map(|age| format!("{} ago", humantime::format_duration(Duration::from_secs(age)))),
        ),
        bytesize::ByteSize(status.bytes).to_string(),
        status.data_files.to_string(),
        status.delete_files.to_string(),
        known(status.state.map(|state| format!("{state:?}").to_lowercase())),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_zero_gets_the_lowest_bar() {
        assert_eq!(sparkline(&[0.0, 1.0, 1000.0]), "▁▂█ ");
        assert_eq!(sparkline(&[0.0]), "▁ ");
        assert_eq!(sparkline(&[]), "");
    }
}
