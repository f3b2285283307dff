//! `GET /tables/NAME`: all that the worker knows of one table.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::connect::{Answer, ConnectorStatus, Failure, Worker};
use crate::observe::{Dropped, LatestError};
use crate::query::{PartitionLag, Recent};

#[derive(Deserialize)]
pub struct Choice {
    /// Connectors with different catalogs may each have a table of the name.
    connector: Option<String>,
}

#[derive(Serialize)]
struct TableView<'a> {
    connector: &'a str,
    created: bool,
    #[serde(flatten)]
    status: Value,
    partitions: &'a [PartitionLag],
    warnings: BTreeMap<String, u64>,
    dropped: Dropped,
    latest_error: Option<&'a LatestError>,
    #[serde(flatten)]
    recent: Option<&'a Recent>,
}

fn view_of<'a>(connector: &'a ConnectorStatus, name: &str) -> Option<TableView<'a>> {
    let mut view = TableView {
        connector: &connector.name,
        created: false,
        status: json!({"name": name}),
        partitions: &[],
        warnings: connector.warnings.get(name).cloned().unwrap_or_default(),
        dropped: connector.dropped.get(name).copied().unwrap_or_default(),
        latest_error: connector.latest_errors.get(name),
        recent: None,
    };
    if let Some(table) = connector.observed.tables.iter().find(|table| table.status.name == name) {
        let recent = Some(table.recent.as_ref());
        return Some(TableView { created: true, status: json!(table), partitions: &table.partitions, recent, ..view });
    }
    let expected = connector.observed.expected.iter().find(|table| table.name == name);
    let report = connector.not_created.iter().find(|report| report.table == name);
    if let Some(table) = expected {
        view.status = json!(table);
        view.partitions = &table.partitions;
    }
    if let Some(report) = report {
        view.status["state"] = json!(report.state);
        view.status["last_error"] = json!(report.error);
    }
    (expected.is_some() || report.is_some()).then_some(view)
}

pub async fn show(
    State(worker): State<Arc<Worker>>,
    Path(name): Path<String>,
    Query(choice): Query<Choice>,
) -> Answer<Response> {
    let statuses: Vec<ConnectorStatus> = match &choice.connector {
        Some(connector) => vec![worker.connector(connector)?.status()],
        None => worker.connectors()?.values().map(|connector| connector.status()).collect(),
    };
    let views: Vec<TableView<'_>> = statuses.iter().filter_map(|status| view_of(status, &name)).collect();
    match views.as_slice() {
        [] => Err(Failure::new(StatusCode::NOT_FOUND, format!("this worker knows no table {name}"))),
        [view] => Ok(Json(view).into_response()),
        several => {
            let connectors = several.iter().map(|view| view.connector).collect::<Vec<_>>().join(", ");
            let message = format!("connectors {connectors} each have a table {name}; add ?connector=NAME");
            Err(Failure::new(StatusCode::CONFLICT, message))
        }
    }
}
