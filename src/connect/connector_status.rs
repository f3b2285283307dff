//! A connector's status at one moment, from its tables, its pipeline, Kafka and the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::trend::Point;
use crate::error::Error;
use crate::observe::{Dropped, Health, LatestError, Report, safe_line};
use crate::query::status::TableStatus;
use crate::query::{ExpectedTable, GroupStatus, PartitionLag, Recent};

#[derive(Clone, Serialize)]
pub struct ObservedTable {
    #[serde(flatten)]
    pub status: TableStatus,
    /// For how long the oldest record that the table lacks has been seen in Kafka.
    pub lag_seconds: Option<u64>,
    pub behind: bool,
    pub history: Arc<[Point]>,
    /// Only the table's own view has these two.
    #[serde(skip)]
    pub partitions: Arc<[PartitionLag]>,
    #[serde(skip)]
    pub recent: Arc<Recent>,
}

/// What Kafka and the catalog last said.
#[derive(Clone, Default)]
pub struct Observation {
    pub tables: Vec<ObservedTable>,
    pub expected: Vec<ExpectedTable>,
    pub missing_topics: Vec<String>,
    pub groups: Vec<GroupStatus>,
    pub topics: Vec<Arc<str>>,
    pub cluster_id: Option<String>,
    pub memory_limit: usize,
    /// Why one of them cannot be asked.
    pub trouble: Option<String>,
}

pub struct ConnectorStatus {
    pub name: String,
    pub phase: Phase,
    pub observed: Observation,
    /// Tables that are in trouble before they exist.
    pub not_created: Vec<Report>,
    /// Each table's counted warnings in this run.
    pub warnings: BTreeMap<String, BTreeMap<String, u64>>,
    pub dropped: BTreeMap<String, Dropped>,
    pub latest_errors: BTreeMap<String, LatestError>,
    /// Why its settings are not those in its file.
    pub reload_error: Option<String>,
    is_starting: bool,
}

impl ConnectorStatus {
    pub fn new(name: &str, phase: Phase, observed: Option<Observation>, mut reports: Vec<Report>) -> Self {
        let is_running = matches!(phase, Phase::Running);
        let has_begun = observed.as_ref().is_some_and(|observed| observed.topics.is_empty() || !reports.is_empty());
        let is_starting = matches!(phase, Phase::Unassigned) || (is_running && !has_begun);
        let mut observed = observed.unwrap_or_default();
        let warnings =
            reports.iter_mut().map(|report| (report.table.clone(), std::mem::take(&mut report.warnings))).collect();
        let dropped = reports.iter().map(|report| (report.table.clone(), report.dropped)).collect();
        let latest_errors =
            reports.iter_mut().filter_map(|report| Some((report.table.clone(), report.latest_error.take()?))).collect();
        observed.expected.retain(|table| !reports.iter().any(|report| report.is_control && report.table == table.name));
        reports.retain(|report| is_running || report.state == Health::Stopped);
        for ObservedTable { status, .. } in &mut observed.tables {
            if let Some(at) = reports.iter().position(|report| report.table == status.name) {
                let report = reports.remove(at);
                status.state = Some(report.state);
                (status.last_error, status.cause) = (report.error, report.cause);
            }
        }
        for table in &mut observed.expected {
            table.state = reports.iter().find(|report| report.table == table.name).map(|report| report.state);
        }
        reports.retain(|report| report.error.is_some());
        Self {
            name: name.to_owned(),
            phase,
            observed,
            not_created: reports,
            warnings,
            dropped,
            latest_errors,
            reload_error: None,
            is_starting,
        }
    }

    /// Each table's name, state and error, whether or not it exists yet.
    pub fn states(&self) -> impl Iterator<Item = (&str, Option<Health>, Option<&str>)> {
        let tables = self.observed.tables.iter().map(|table| &table.status);
        let created = tables.map(|status| (status.name.as_str(), status.state, status.last_error.as_deref()));
        let failing =
            self.not_created.iter().map(|report| (report.table.as_str(), Some(report.state), report.error.as_deref()));
        let paused = self.observed.expected.iter().filter(|table| table.state == Some(Health::Paused));
        created.chain(failing).chain(paused.map(|table| (table.name.as_str(), table.state, None)))
    }

    fn has_stopped_table(&self) -> bool {
        self.states().any(|(_, state, _)| state == Some(Health::Stopped))
    }

    pub fn has_failed(&self) -> bool {
        match self.phase {
            Phase::Refused(_) | Phase::Failed(_) => true,
            Phase::Running => self.has_stopped_table(),
            Phase::Unassigned | Phase::Paused | Phase::Stopped => false,
        }
    }

    /// In Connect's words.
    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Unassigned => "UNASSIGNED",
            Phase::Paused => "PAUSED",
            Phase::Stopped => "STOPPED",
            _ if self.has_failed() => "FAILED",
            _ => "RUNNING",
        }
    }

    /// What is wrong with the connector as a whole.
    pub fn error(&self) -> Option<String> {
        match &self.phase {
            Phase::Refused(cause) => Some(safe_line(&cause.to_string())),
            // A pipeline that its tables ended only points at their errors.
            Phase::Failed(cause) if !self.has_stopped_table() => Some(safe_line(&cause.to_string())),
            _ => self.observed.trouble.clone(),
        }
    }

    /// All that is wrong, a line each. A connector that was paused or stopped on request has no errors.
    pub fn errors(&self) -> Vec<String> {
        if matches!(self.phase, Phase::Paused | Phase::Stopped) {
            return Vec::new();
        }
        let of_tables = self.states().filter_map(|(name, state, error)| {
            let verb = if state == Some(Health::Stopped) { "stopped" } else { "is stuck" };
            error.map(|error| safe_line(&format!("table {name} {verb}: {error}")))
        });
        self.error().into_iter().chain(of_tables).collect()
    }

    /// Why it is not doing what it was told to.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = self.errors();
        if problems.is_empty() && self.is_starting {
            problems.push("it is starting".to_owned());
        }
        problems.iter().map(|problem| format!("connector {}: {problem}", self.name)).collect()
    }
}

#[derive(Clone, Default)]
pub enum Phase {
    #[default]
    Unassigned,
    Running,
    Paused,
    Stopped,
    /// Its configuration does not load in this worker.
    Refused(Error),
    /// Its pipeline has ended by itself.
    Failed(Error),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    fn status(phase: Phase, table: Option<Health>) -> ConnectorStatus {
        let report = |state: Health| Report {
            cause: None,
            table: "a.b".into(),
            state,
            error: (state != Health::Running).then(|| "why".into()),
            written_ms: 0,
            warnings: BTreeMap::new(),
            dropped: Dropped::default(),
            latest_error: None,
            is_control: false,
        };
        let observed = Observation { topics: vec!["a.b".into()], ..Observation::default() };
        ConnectorStatus::new("shop", phase, Some(observed), table.map(report).into_iter().collect())
    }

    #[test]
    fn it_is_ready_only_once_its_tables_work() {
        assert_eq!(status(Phase::Running, None).problems(), ["connector shop: it is starting"]);
        assert!(status(Phase::Running, Some(Health::Running)).problems().is_empty());
        assert!(status(Phase::Paused, None).problems().is_empty());
    }

    #[test]
    fn a_stuck_table_is_told_and_a_stopped_one_is_a_failure() {
        let stuck = status(Phase::Running, Some(Health::Stuck));
        assert_eq!(stuck.state(), "RUNNING");
        assert_eq!(stuck.errors(), ["table a.b is stuck: why"]);
        for phase in [Phase::Running, Phase::Failed(Error::stop("see above"))] {
            let stopped = status(phase, Some(Health::Stopped));
            assert_eq!(stopped.state(), "FAILED");
            assert_eq!(stopped.errors(), ["table a.b stopped: why"]);
        }
        assert_eq!(status(Phase::Failed(Error::stop("denied")), None).errors(), ["denied"]);
    }
}
