//! The metrics that describe this moment. Each scrape has its own recorder, so a deleted connector leaves none.

use metrics::{Label, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::change::Cause;
use crate::connect::{ConnectorStatus, ObservedTable};
use crate::observe::Health;
use crate::observe::metrics::resident_bytes;
use crate::query::GroupStatus;

const CONNECTOR_STATES: [&str; 5] = ["unassigned", "running", "paused", "stopped", "failed"];
const TABLE_STATES: [(&str, Health); 4] =
    [("running", Health::Running), ("stuck", Health::Stuck), ("stopped", Health::Stopped), ("paused", Health::Paused)];

pub fn render(statuses: &[ConnectorStatus], is_ready: bool) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        set("frazil_info", "Always 1.", &[("version", env!("CARGO_PKG_VERSION"))], Some(1));
        set("frazil_ready", "1 while /readyz says so.", &[], Some(u64::from(is_ready)));
        set("frazil_memory_resident_bytes", "Resident memory of the process.", &[], resident_bytes());
        statuses.iter().for_each(of_connector);
    });
    recorder.handle().render()
}

/// What is unknown is left out, since a zero would pass for good news.
fn set(name: &'static str, help: &'static str, labels: &[(&'static str, &str)], value: Option<u64>) {
    let Some(value) = value else { return };
    let labels: Vec<Label> = labels.iter().map(|&(key, text)| Label::new(key, text.to_owned())).collect();
    describe_gauge!(name, help);
    gauge!(name, labels).set(value as f64);
}

fn of_connector(status: &ConnectorStatus) {
    let connector = ("connector", status.name.as_str());
    let limit = (status.observed.memory_limit > 0).then_some(status.observed.memory_limit as u64);
    set("frazil_memory_limit_bytes", "The connector's memory.limit.", &[connector], limit);
    let has_failed = Some(u64::from(status.reload_error.is_some()));
    set("frazil_config_reload_failed", "1 while the settings in the file are not in force.", &[connector], has_failed);
    let is_known = limit.is_some() && status.observed.trouble.is_none();
    let missing = is_known.then_some(status.observed.missing_topics.len() as u64);
    set(
        "frazil_missing_topics",
        "Listed topics that Kafka lacks, and patterns that match none.",
        &[connector],
        missing,
    );
    for state in CONNECTOR_STATES {
        let is_so = Some(u64::from(status.state().eq_ignore_ascii_case(state)));
        set(
            "frazil_connector_state",
            "1 for the state that the connector is in.",
            &[connector, ("state", state)],
            is_so,
        );
    }
    for (table, own, _) in status.states() {
        for (state, health) in TABLE_STATES {
            let labels = [connector, ("table", table), ("state", state)];
            let is_so = Some(u64::from(own == Some(health)));
            set("frazil_table_state", "1 for the state that the table is in.", &labels, is_so);
        }
    }
    for table in &status.observed.tables {
        of_table(&[connector, ("table", table.status.name.as_str())], table);
    }
    for group in &status.observed.groups {
        of_group(&[connector, ("group", group.group.as_str())], group);
    }
}

fn of_group(labels: &[(&'static str, &str)], group: &GroupStatus) {
    let waiting = group.waiting_for.as_ref();
    let gauges = [
        ("frazil_point", "The number of the group's newest point.", group.point.map(i64::unsigned_abs)),
        ("frazil_point_complete", "0 if that point may lack a part of a transaction.", group.complete.map(u64::from)),
        (
            "frazil_point_source_time_seconds",
            "When the source committed its last transaction.",
            group.source_ms.and_then(|ms| (ms / 1000).try_into().ok()),
        ),
        (
            "frazil_group_overdue",
            "1 while the group has waited longer than transactions.timeout.",
            Some(waiting.is_some_and(|own| own.overdue).into()),
        ),
    ];
    for (name, help, value) in gauges {
        set(name, help, labels, value);
    }
    if let Some(waiting) = waiting {
        let labels = [labels, &[("table", waiting.table.as_deref().unwrap_or_default())]].concat();
        set("frazil_group_waiting", "1 while the group waits for this table.", &labels, Some(1));
        set("frazil_group_missing_events", "Its changes that the next transaction lacks.", &labels, waiting.missing);
    }
}

fn of_table(labels: &[(&'static str, &str)], table: &ObservedTable) {
    let status = &table.status;
    let gauges = [
        ("frazil_lag_records", "Offsets in Kafka beyond the main table's last commit.", status.lag),
        ("frazil_lag_seconds", "How long the oldest of those has been seen to wait.", table.lag_seconds),
        ("frazil_freshness_seconds", "Time since the main table's last commit.", status.freshness_seconds),
        ("frazil_table_staleness_seconds", "How far the table is behind its source.", status.staleness_seconds),
        ("frazil_table_rows", "Live rows.", status.rows),
        ("frazil_table_bytes", "Size of the live data and delete files.", Some(status.bytes)),
        ("frazil_data_files", "Live data files.", Some(status.data_files)),
        ("frazil_delete_files", "Live delete files and deletion vectors.", Some(status.delete_files)),
    ];
    for (name, help, value) in gauges {
        set(name, help, labels, value);
    }
    for (name, cause) in Cause::NAMES {
        let labels = [labels, &[("cause", name)]].concat();
        set(
            "frazil_table_waiting",
            "1 while the main table waits for this cause.",
            &labels,
            (status.cause == Some(cause)).then_some(1),
        );
        set(
            "frazil_accepted_losses",
            "Losses that the table's settings have accepted.",
            &labels,
            status.losses.get(&cause).copied(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connect::Phase;

    #[test]
    fn a_scrape_holds_only_the_connectors_of_its_moment() {
        let text = render(&[ConnectorStatus::new("a \"b\"", Phase::Paused, None, Vec::new())], true);
        assert!(text.contains(r#"frazil_connector_state{connector="a \"b\"",state="paused"} 1"#), "{text}");
        assert!(!render(&[], true).contains("frazil_connector_state"));
    }
}
