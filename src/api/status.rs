//! The routes about the worker as a whole: its identity, probes, metrics, and the status page.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::{Extension, Json};
use serde::Serialize;
use serde_json::{Value, json};

use super::guard::MayRead;
use super::picture::{Picture, Watched};
use super::{Host, gauges};
use crate::clock;
use crate::observe::Report;
use crate::observe::metrics::resident_bytes;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of Connect whose API this is. Tools read the first two numbers to learn which routes there are.
const CONNECT_VERSION: &str = "4.1.0";

pub async fn root(State(host): State<Arc<Host>>, headers: HeaderMap) -> Response {
    // Java's clients accept text/html by default, but only browsers name XHTML.
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if accepted.contains("application/xhtml+xml") {
        return Redirect::temporary("ui").into_response();
    }
    let identity = json!({
        "version": format!("{CONNECT_VERSION}-frazil"),
        "commit": format!("frazil-{VERSION}"),
        "kafka_cluster_id": host.cluster_id(),
    });
    Json(identity).into_response()
}

fn told(problem: String, MayRead(may_read): MayRead) -> String {
    if may_read { problem } else { "not ready; a request with the token is told why".to_owned() }
}

/// Connect's route, which is about the worker and not about its connectors.
pub async fn health(
    State(host): State<Arc<Host>>,
    Extension(may_read): Extension<MayRead>,
) -> (StatusCode, Json<Value>) {
    let (code, status, message) = match host.problem().map(|problem| told(problem, may_read)) {
        None => (StatusCode::OK, "healthy", "the worker is ready for requests".to_owned()),
        Some(problem) if host.connectors().is_err() => (StatusCode::SERVICE_UNAVAILABLE, "starting", problem),
        Some(problem) => (StatusCode::INTERNAL_SERVER_ERROR, "unhealthy", problem),
    };
    (code, Json(json!({"status": status, "message": message})))
}

/// A restart mends no outage, so this asks only whether the process answers.
pub async fn alive() -> &'static str {
    "ok\n"
}

pub async fn ready(State(host): State<Arc<Host>>, Extension(may_read): Extension<MayRead>) -> (StatusCode, String) {
    let problems = host.problems(&host.pictures());
    if problems.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", told(problems.join("\n"), may_read)))
    }
}

pub async fn metrics(State(host): State<Arc<Host>>) -> Response {
    let pictures = host.pictures();
    let gauges = gauges::render(&pictures, host.problems(&pictures).is_empty());
    let text = format!("{}{gauges}", host.metrics.render());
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
    topics: &'a [Arc<str>],
    tables: &'a [Watched],
    not_created: &'a [Report],
}

fn overview_of(picture: &Picture) -> ConnectorOverview<'_> {
    ConnectorOverview {
        name: &picture.name,
        state: picture.state().to_lowercase(),
        error: picture.error(),
        topics: &picture.survey.topics,
        tables: &picture.survey.tables,
        not_created: &picture.not_created,
    }
}

/// All that the page shows.
pub async fn overview(State(host): State<Arc<Host>>) -> Response {
    let pictures = host.pictures();
    let overview = Overview {
        version: VERSION,
        worker: &host.worker_id,
        now_ms: clock::now_ms(),
        memory_bytes: resident_bytes(),
        ready: host.problems(&pictures).is_empty(),
        error: host.problem(),
        connectors: pictures.iter().map(overview_of).collect(),
    };
    Json(overview).into_response()
}

pub async fn page() -> Html<&'static str> {
    Html(include_str!("page/index.html"))
}

pub async fn asset(Path(file): Path<String>) -> Response {
    let (kind, text) = match file.as_str() {
        "page.css" => ("text/css; charset=utf-8", include_str!("page/page.css")),
        "page.js" => ("text/javascript; charset=utf-8", include_str!("page/page.js")),
        "icon.svg" => ("image/svg+xml", include_str!("page/icon.svg")),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}
