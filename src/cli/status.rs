//! `frazil status`: from the catalog alone, with live fields where Kafka or a worker's state directory can be asked.

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::output::{is_closed, print, print_table, safe_json};
use super::tables::{Unloadable, load_all};
use crate::api::tables::{Digest, TableStatus};
use crate::change::Offsets;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{Board, Health, Report, safe_line};
use crate::publish::Publications;
use crate::source::{Cluster, View};
use crate::table::Table;
use crate::table::catalog::{self, Access};
use crate::table::profile::Profile;

const WATCH_EVERY: Duration = Duration::from_secs(2);
const WATCHED_ROUNDS: usize = 20;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Each table's lag and rate in the last rounds of `--watch`.
type Trends = BTreeMap<String, VecDeque<(f64, f64)>>;

#[derive(Serialize)]
struct Overview {
    tables: Vec<TableStatus>,
    /// The reports on tables that are in trouble before they exist.
    not_created: Vec<Report>,
    unloadable: Vec<Unloadable>,
    /// Why the workers' reports are unknown.
    #[serde(skip)]
    unread: Option<Error>,
}

impl Overview {
    fn verdict(&self) -> Result<()> {
        let stopped = self.tables.iter().filter(|table| table.state == Some(Health::Stopped)).map(|table| &table.name);
        let not_created = self.not_created.iter().filter(|report| report.state == Health::Stopped);
        let troubled =
            stopped.chain(not_created.map(|report| &report.table)).chain(self.unloadable.iter().map(|own| &own.table));
        match troubled.map(String::as_str).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => self.unread.clone().map_or(Ok(()), Err),
            names => Err(Error::stop(format!("these tables have stopped or cannot be loaded: {names}"))),
        }
    }
}

async fn ask_kafka(config: Arc<Config>, topics: Vec<String>) -> Option<View> {
    config.kafka.brokers.as_ref()?;
    let asked = tokio::task::spawn_blocking(move || {
        Cluster::connect(&config)?.topics(|topic| topics.iter().any(|wanted| wanted == topic))
    })
    .await;
    let topics =
        asked.map_err(Error::from).flatten().inspect_err(|error| tracing::warn!("the lag is unknown: {error}")).ok()?;
    Some(View { topics, ..View::default() })
}

async fn gather(config: &Arc<Config>) -> Result<Overview> {
    let summarize = async |table: Table, profile: Profile| {
        let mut digest = Digest::of(&table, &profile, config.commit_interval);
        digest.stored.publications = Some(Publications::read(config, &table).await);
        digest
    };
    let (digests, unloadable) = load_all(config, &catalog::connect(config, Access::Existing).await?, summarize).await?;
    let kafka = ask_kafka(config.clone(), digests.iter().flat_map(|own| own.stored.topics.clone()).collect()).await;
    let mut statuses: Vec<TableStatus> = digests.iter().map(|digest| digest.status(kafka.as_ref())).collect();
    let reports = Board::reports(&config.state_dir);
    let (unread, mut without_table) = (reports.as_ref().err().cloned(), reports.unwrap_or_default());
    for status in &mut statuses {
        if let Some(report) = without_table.extract_if(.., |report| report.table == status.name).next() {
            // A state that cannot be read stops the table, whatever a worker last said.
            if status.state.is_none() || report.state == Health::Stopped {
                (status.state, status.last_error) = (Some(report.state), report.error);
            }
        }
    }
    without_table.retain(|report| report.error.is_some() && unloadable.iter().all(|own| own.table != report.table));
    Ok(Overview { tables: statuses, not_created: without_table, unloadable, unread })
}

pub async fn status(config: Arc<Config>, json: bool, watches: bool) -> Result<()> {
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
                    return overview.verdict();
                }
            }
        }
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

/// Without the catalog, what the workers have reported is all that is known, and it matters most then.
fn show_reports(config: &Config, json: bool) -> Result<()> {
    let reports = Board::reports(&config.state_dir).unwrap_or_default();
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
    for Unloadable { table, error } in unloadable {
        print(safe_line(&format!("{table} cannot be loaded: {error}")))?;
    }
    let notes = statuses
        .iter()
        .flat_map(|status| [(&status.name, &status.file_warning), (&status.name, &status.last_error)])
        .chain(without_table.iter().map(|report| (&report.table, &report.error)));
    notes
        .filter_map(|(name, note)| Some((name, note.as_ref()?)))
        .try_for_each(|(name, note)| print(safe_line(&format!("{name}: {note}"))))
}

/// Each partition's offset, or their sum where there are many.
pub fn offsets_text(offsets: &Offsets) -> String {
    let all: Vec<_> = offsets.iter().collect();
    if all.len() > 4 {
        return format!(
            "{} in {} partitions",
            all.iter().map(|(_, offset)| i128::from(*offset)).sum::<i128>(),
            all.len()
        );
    }
    all.iter().map(|(at, offset)| format!("{}:{offset}", at.partition)).collect::<Vec<_>>().join(" ")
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
