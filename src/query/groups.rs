//! The status of each group of tables that moves by whole transactions.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use crate::catalog::Catalog;
use crate::change::time::format_millis;
use crate::config::Config;
use crate::error::Result;
use crate::observe::{GroupReport, WaitingFor};
use crate::stored_state::points;

#[derive(Clone, Serialize)]
pub struct GroupStatus {
    /// Its transaction topic.
    pub group: String,
    pub point: Option<i64>,
    pub complete: Option<bool>,
    /// The id of the point's last transaction, as its END has it.
    pub source_position: Option<String>,
    pub source_time: Option<String>,
    pub recorded_at: Option<String>,
    pub tables: Vec<String>,
    /// Whether the catalog moves them in one commit.
    pub atomic: bool,
    pub waiting_for: Option<WaitingFor>,
    #[serde(skip)]
    pub source_ms: Option<i64>,
}

impl GroupStatus {
    /// A worker's report counts only if it is about the point that the catalog has, or a later one.
    pub fn take_report(&mut self, report: Option<GroupReport>) {
        self.waiting_for = report.filter(|own| own.point >= self.point.unwrap_or(0)).and_then(|own| own.waiting_for);
    }

    pub fn line(&self) -> String {
        let mut line = match (self.point, &self.source_time) {
            (None, _) => format!("{}: no point yet", self.group),
            (Some(point), None) => format!("{}: point {point}", self.group),
            (Some(point), Some(time)) => format!("{}: point {point}, the source as of {time}", self.group),
        };
        line += if self.complete == Some(false) { " (incomplete)" } else { "" };
        self.waiting_for.iter().fold(line, |line, waiting| format!("{line}; waiting: {}", waiting.message))
    }
}

/// The groups that the settings name, and those that have points.
pub async fn group_statuses(config: &Config, catalog: &Arc<dyn Catalog>) -> Result<Vec<GroupStatus>> {
    let table = points::load(catalog, &config.settings_of(&points::name())).await?;
    let stored = table.as_ref().map(points::newest_of_all).transpose()?.unwrap_or_default();
    let named = config.transactions.topics.iter().map(ToString::to_string);
    let status = |group: String| {
        let newest = stored.get(&group);
        let source_ms = newest.and_then(|own| own.source_ms.or(own.position.map(|position| position.ts_ms)));
        GroupStatus {
            group,
            point: newest.map(|own| own.number),
            complete: newest.map(|own| own.is_complete),
            source_position: newest.and_then(|own| own.transaction.clone()),
            source_time: source_ms.map(format_millis),
            recorded_at: newest.map(|own| format_millis(own.recorded_ms)),
            tables: newest.iter().flat_map(|own| own.sequences.keys().cloned()).collect(),
            atomic: catalog.is_atomic(),
            waiting_for: None,
            source_ms,
        }
    };
    Ok(named.chain(stored.keys().cloned()).collect::<BTreeSet<_>>().into_iter().map(status).collect())
}
