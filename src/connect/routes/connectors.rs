//! Connect's routes that show connectors, and that pause, resume and restart them.
//! A connector has one task: its pipeline in the worker that is asked.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};

use crate::connect::answer::{Answer, Failure};
use crate::connect::config_state::Change;
use crate::connect::connector::{Connector, Target};
use crate::connect::connector_status::{ConnectorStatus, Phase};
use crate::connect::posted::masked;
use crate::connect::worker::{Worker, change_connector};

/// A name may come more than once.
type Parameters = Query<Vec<(String, String)>>;

fn has_task(status: &ConnectorStatus) -> bool {
    !matches!(status.phase, Phase::Stopped | Phase::Refused(_))
}

fn task_ids(connector: &Connector) -> Vec<Value> {
    has_task(&connector.status()).then(|| json!({"connector": connector.name, "task": 0})).into_iter().collect()
}

pub fn info_of(connector: &Connector) -> Value {
    let config = masked(&connector.desired().properties);
    json!({"name": connector.name, "config": config, "tasks": task_ids(connector), "type": "sink"})
}

fn state_of(worker: &Worker, state: &str, errors: &[String]) -> Value {
    let mut state = json!({"state": state, "worker_id": worker.worker_id, "version": env!("CARGO_PKG_VERSION")});
    if !errors.is_empty() {
        state["trace"] = json!(errors.join("\n"));
    }
    state
}

fn task_of(worker: &Worker, status: &ConnectorStatus, is_restarting: bool) -> Option<Value> {
    let mut task = if is_restarting {
        state_of(worker, "RESTARTING", &[])
    } else {
        state_of(worker, status.state(), &status.errors())
    };
    task["id"] = json!(0);
    has_task(status).then_some(task)
}

fn status_of(worker: &Worker, status: &ConnectorStatus, is_restarting: bool) -> Value {
    let connector = match status.phase {
        _ if is_restarting => state_of(worker, "RESTARTING", &[]),
        Phase::Refused(_) => state_of(worker, "FAILED", &status.errors()),
        // As in Connect, what goes wrong with the records is the task's failure.
        Phase::Running | Phase::Failed(_) => state_of(worker, "RUNNING", &[]),
        _ => state_of(worker, status.state(), &[]),
    };
    let tasks: Vec<Value> = task_of(worker, status, is_restarting).into_iter().collect();
    json!({"name": status.name, "connector": connector, "tasks": tasks, "type": "sink"})
}

pub async fn list(State(worker): State<Arc<Worker>>, Query(parameters): Parameters) -> Answer<Json<Value>> {
    let connectors = worker.connectors()?;
    let parts: Vec<&str> =
        parameters.iter().filter(|(key, _)| key == "expand").map(|(_, part)| part.as_str()).collect();
    if parts.is_empty() {
        return Ok(Json(json!(connectors.keys().collect::<Vec<_>>())));
    }
    let mut all = Map::new();
    for (name, connector) in connectors {
        let mut expanded = Map::new();
        if parts.contains(&"status") {
            expanded.insert("status".into(), status_of(&worker, &connector.status(), false));
        }
        if parts.contains(&"info") {
            expanded.insert("info".into(), info_of(&connector));
        }
        all.insert(name, Value::Object(expanded));
    }
    Ok(Json(Value::Object(all)))
}

pub async fn info(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<Json<Value>> {
    worker.connector(&name).map(|connector| Json(info_of(&connector)))
}

pub async fn config(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<Json<Value>> {
    worker.connector(&name).map(|connector| Json(json!(masked(&connector.desired().properties))))
}

pub async fn status(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<Json<Value>> {
    worker.connector(&name).map(|connector| Json(status_of(&worker, &connector.status(), false)))
}

pub async fn tasks(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<Json<Vec<Value>>> {
    let connector = worker.connector(&name)?;
    let config = masked(&connector.desired().properties);
    Ok(Json(task_ids(&connector).iter().map(|id| json!({"id": id, "config": config})).collect()))
}

fn find_task(worker: &Worker, name: &str, task: &str) -> Answer<Value> {
    let found = task_of(worker, &worker.connector(name)?.status(), false).filter(|_| task == "0");
    found.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, format!("Task {name}-{task} not found")))
}

pub async fn task_status(
    State(worker): State<Arc<Worker>>,
    Path((name, task)): Path<(String, String)>,
) -> Answer<Json<Value>> {
    find_task(&worker, &name, &task).map(Json)
}

pub async fn restart_task(
    State(worker): State<Arc<Worker>>,
    Path((name, task)): Path<(String, String)>,
) -> Answer<StatusCode> {
    find_task(&worker, &name, &task)?;
    change_connector(worker, name, Change::Restart { only_failed: false }).await.map(|()| StatusCode::NO_CONTENT)
}

pub async fn restart(
    State(worker): State<Arc<Worker>>,
    Path(name): Path<String>,
    Query(parameters): Parameters,
) -> Answer<Response> {
    let is_set = |flag: &str| parameters.iter().any(|(key, value)| key == flag && value.eq_ignore_ascii_case("true"));
    let (with_tasks, only_failed) = (is_set("includeTasks"), is_set("onlyFailed"));
    let status = worker.connector(&name)?.status();
    let status = status_of(&worker, &status, !only_failed || status.has_failed());
    change_connector(worker, name, Change::Restart { only_failed }).await?;
    Ok(if with_tasks || only_failed {
        (StatusCode::ACCEPTED, Json(status)).into_response()
    } else {
        StatusCode::NO_CONTENT.into_response()
    })
}

pub async fn pause(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<StatusCode> {
    change_connector(worker, name, Change::SetTarget(Target::Paused)).await.map(|()| StatusCode::ACCEPTED)
}

pub async fn resume(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<StatusCode> {
    change_connector(worker, name, Change::SetTarget(Target::Running)).await.map(|()| StatusCode::ACCEPTED)
}

pub async fn stop(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<StatusCode> {
    change_connector(worker, name, Change::SetTarget(Target::Stopped)).await.map(|()| StatusCode::NO_CONTENT)
}

/// Connect has an empty list for a connector that it does not know.
pub async fn topics(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<Json<Value>> {
    let topics =
        worker.connectors()?.get(&name).map(|connector| connector.status().observed.topics).unwrap_or_default();
    Ok(Json(Value::Object(Map::from_iter([(name, json!({"topics": topics}))]))))
}

/// The list is always of the topics that are read now, so it has nothing to forget.
pub async fn reset_topics() -> StatusCode {
    StatusCode::ACCEPTED
}

pub async fn offsets(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<Json<Value>> {
    let tables = worker.connector(&name)?.status().observed.tables;
    let mut offsets = Vec::new();
    for (at, offset) in tables.iter().flat_map(|table| table.status.offsets.iter()) {
        let partition = json!({"kafka_partition": at.partition, "kafka_topic": at.topic});
        offsets.push(json!({"partition": partition, "offset": {"kafka_offset": offset}}));
    }
    Ok(Json(json!({"offsets": offsets})))
}

pub async fn alter_offsets(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<StatusCode> {
    worker.connector(&name)?;
    Err(Failure::bad_request(
        "the offsets are stored in the tables, and move only with their rows; \
         roll a table back, or run `frazil rebuild TABLE` to read its topic again",
    ))
}
