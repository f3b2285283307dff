//! The routes about the worker as a whole: its identity, probes, metrics, and the status page.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::{Extension, Json};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::gauges;
use super::guard::MayRead;
use crate::clock;
use crate::connect::{ConnectorStatus, ObservedTable, Worker};
use crate::observe::Report;
use crate::observe::metrics::resident_bytes;
use crate::query::{ExpectedTable, GroupStatus};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of Connect whose API this is. Tools read the first two numbers to learn which routes there are.
const CONNECT_VERSION: &str = "4.1.0";
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub async fn root(State(worker): State<Arc<Worker>>, headers: HeaderMap) -> Response {
    // Java's clients accept text/html by default, but only browsers name XHTML.
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if accepted.contains("application/xhtml+xml") {
        return Redirect::temporary("ui").into_response();
    }
    let identity = json!({
        "version": format!("{CONNECT_VERSION}-frazil"),
        "commit": format!("frazil-{VERSION}"),
        "kafka_cluster_id": worker.cluster_id(),
    });
    Json(identity).into_response()
}

fn told(problem: String, MayRead(may_read): MayRead) -> String {
    if may_read { problem } else { "not ready; a request with the token is told why".to_owned() }
}

/// Connect's route, which is about the worker and not about its connectors.
pub async fn health(
    State(worker): State<Arc<Worker>>,
    Extension(may_read): Extension<MayRead>,
) -> (StatusCode, Json<Value>) {
    let (code, status, message) = match worker.problem().map(|problem| told(problem, may_read)) {
        None => (StatusCode::OK, "healthy", "the worker is ready for requests".to_owned()),
        Some(problem) if worker.connectors().is_err() => (StatusCode::SERVICE_UNAVAILABLE, "starting", problem),
        Some(problem) => (StatusCode::INTERNAL_SERVER_ERROR, "unhealthy", problem),
    };
    (code, Json(json!({"status": status, "message": message})))
}

/// A restart mends no outage, so this asks only whether the process answers.
pub async fn alive() -> &'static str {
    "ok\n"
}

pub async fn ready(State(worker): State<Arc<Worker>>, Extension(may_read): Extension<MayRead>) -> (StatusCode, String) {
    let problems = worker.problems(&worker.statuses());
    if problems.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", told(problems.join("\n"), may_read)))
    }
}

pub async fn metrics(State(worker): State<Arc<Worker>>, Extension(counters): Extension<PrometheusHandle>) -> Response {
    let statuses = worker.statuses();
    let gauges = gauges::render(&statuses, worker.problems(&statuses).is_empty());
    let text = format!("{}{gauges}", counters.render());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}

/// Written straight from what is held: as a tree of JSON values, the charts of hundreds of tables would be huge.
#[derive(Serialize)]
struct Overview<'a> {
    version: &'static str,
    worker: &'a str,
    now_ms: i64,
    memory_bytes: Option<u64>,
    ready: bool,
    error: Option<String>,
    connectors: Vec<ConnectorOverview<'a>>,
}

#[derive(Serialize)]
struct ConnectorOverview<'a> {
    name: &'a str,
    state: String,
    error: Option<String>,
    reload_error: Option<&'a str>,
    topics: &'a [Arc<str>],
    tables: &'a [ObservedTable],
    not_created: &'a [Report],
    expected_tables: &'a [ExpectedTable],
    missing_topics: &'a [String],
    transactions: &'a [GroupStatus],
}

fn overview_of(status: &ConnectorStatus) -> ConnectorOverview<'_> {
    ConnectorOverview {
        name: &status.name,
        state: status.state().to_lowercase(),
        error: status.error(),
        reload_error: status.reload_error.as_deref(),
        topics: &status.observed.topics,
        tables: &status.observed.tables,
        not_created: &status.not_created,
        expected_tables: &status.observed.expected,
        missing_topics: &status.observed.missing_topics,
        transactions: &status.observed.groups,
    }
}

#[derive(Deserialize)]
pub struct Extent {
    /// How many of each table's newest points to send. They are most of the answer.
    points: Option<usize>,
}

/// All that the page's list shows.
pub async fn overview(State(worker): State<Arc<Worker>>, Query(extent): Query<Extent>) -> Response {
    let mut statuses = worker.statuses();
    if let Some(points) = extent.points {
        for table in statuses.iter_mut().flat_map(|status| &mut status.observed.tables) {
            table.history = Arc::from(&table.history[table.history.len().saturating_sub(points)..]);
        }
    }
    let overview = Overview {
        version: VERSION,
        worker: &worker.worker_id,
        now_ms: clock::now_ms(),
        memory_bytes: resident_bytes(),
        ready: worker.problems(&statuses).is_empty(),
        error: worker.problem(),
        connectors: statuses.iter().map(overview_of).collect(),
    };
    Json(overview).into_response()
}

pub async fn page() -> Html<&'static str> {
    Html(include_str!("page/index.html"))
}

/// The page's links are relative, so that it works under a proxy's prefix. They need the address without the slash.
pub async fn to_page() -> Redirect {
    Redirect::temporary("../ui")
}

pub async fn asset(Path(file): Path<String>) -> Response {
    let (kind, text) = match file.as_str() {
        "page.css" => ("text/css; charset=utf-8", include_str!("page/page.css")),
        "page.js" => (SCRIPT, include_str!("page/page.js")),
        "dom.js" => (SCRIPT, include_str!("page/dom.js")),
        "figures.js" => (SCRIPT, include_str!("page/figures.js")),
        "health.js" => (SCRIPT, include_str!("page/health.js")),
        "list.js" => (SCRIPT, include_str!("page/list.js")),
        "table.js" => (SCRIPT, include_str!("page/table.js")),
        "icon.svg" => ("image/svg+xml", include_str!("page/icon.svg")),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}
