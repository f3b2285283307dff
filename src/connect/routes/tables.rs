//! Pausing and resuming one table, which Kafka Connect has no route for.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::config::TableName;
use crate::connect::answer::{Answer, Failure};
use crate::connect::worker::Worker;

type Accepted = Answer<(StatusCode, Json<Value>)>;

pub async fn pause(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Accepted {
    set_paused(&worker, &name, true)
}

pub async fn resume(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Accepted {
    set_paused(&worker, &name, false)
}

fn set_paused(worker: &Worker, name: &str, is_paused: bool) -> Accepted {
    let unknown = || Failure::new(StatusCode::NOT_FOUND, format!("this worker runs no table {name}"));
    let table = TableName::parse(name).map_err(|_| unknown())?;
    let connectors = worker.connectors()?;
    let changed = connectors.values().flat_map(|connector| connector.controls.set_paused(&table, is_paused));
    let tables: Vec<String> = changed.map(|table| table.to_string()).collect();
    if tables.is_empty() {
        return Err(unknown());
    }
    Ok((StatusCode::ACCEPTED, Json(json!({"tables": tables}))))
}
