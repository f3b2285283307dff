//! Connect's routes that create, update and delete connectors, which only `frazil serve` has.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::connectors::info_of;
use crate::config::Properties;
use crate::connect::answer::{Answer, Failure};
use crate::connect::config_state::Change;
use crate::connect::connector::{DesiredState, Target};
use crate::connect::posted::{listed, overlay};
use crate::connect::worker::{Worker, blocking, change_connector};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

enum Edit {
    Create(Target),
    Replace,
    Patch,
}

fn decide(worker: &Worker, name: &str, edit: &Edit, body: &Value, known: Option<DesiredState>) -> Answer<Vec<Change>> {
    let stored = known.map(|desired| desired.properties);
    let base = match edit {
        Edit::Patch => stored.clone().ok_or_else(|| Failure::no_connector(name))?,
        Edit::Create(_) | Edit::Replace => Properties::new(),
    };
    let mut properties = overlay(base, body, stored.as_ref())?;
    if properties.insert("name".into(), name.to_owned()).is_some_and(|own| own != name) {
        return Err(Failure::bad_request(format!("the configuration's `name` is not the connector's, {name}")));
    }
    let problems = worker.loader()?.problems(&properties);
    if !problems.is_empty() {
        return Err(Failure::bad_request(format!(
            "Connector configuration is invalid and contains the following {} error(s):\n{}",
            problems.len(),
            listed(&problems, "\n")
        )));
    }
    // The state goes first, so that no worker starts a connector that is created paused.
    match (edit, stored.is_some()) {
        (Edit::Create(_), true) => Err(Failure::new(StatusCode::CONFLICT, format!("Connector {name} already exists"))),
        (Edit::Create(target), false) => Ok(vec![Change::SetTarget(*target), Change::Configure(properties)]),
        (_, false) => Ok(vec![Change::SetTarget(Target::Running), Change::Configure(properties)]),
        (_, true) => Ok(vec![Change::Configure(properties)]),
    }
}

async fn store(worker: Arc<Worker>, name: String, edit: Edit, body: Value) -> Answer<Response> {
    worker.loader()?;
    let location = format!("/connectors/{}", utf8_percent_encode(&name, RESERVED));
    let (existed, connector) = blocking(move || {
        let existed = worker.write(&name, |known| decide(&worker, &name, &edit, &body, known))?;
        worker.connector(&name).map(|connector| (existed, connector))
    })
    .await?;
    let info = Json(info_of(&connector));
    Ok(if existed {
        info.into_response()
    } else {
        (StatusCode::CREATED, [(header::LOCATION, location)], info).into_response()
    })
}

pub async fn create(State(worker): State<Arc<Worker>>, Json(body): Json<Value>) -> Answer<Response> {
    let target = match body["initial_state"].as_str().map(str::to_uppercase).as_deref() {
        None | Some("RUNNING") => Target::Running,
        Some("PAUSED") => Target::Paused,
        Some("STOPPED") => Target::Stopped,
        Some(_) => return Err(Failure::bad_request("`initial_state` is one of RUNNING, PAUSED and STOPPED")),
    };
    let name = body["name"].as_str().unwrap_or_default().trim().to_owned();
    store(worker, name, Edit::Create(target), body["config"].clone()).await
}

pub async fn replace(
    State(worker): State<Arc<Worker>>,
    Path(name): Path<String>,
    Json(body): Json<Value>,
) -> Answer<Response> {
    store(worker, name, Edit::Replace, body).await
}

pub async fn patch(
    State(worker): State<Arc<Worker>>,
    Path(name): Path<String>,
    Json(body): Json<Value>,
) -> Answer<Response> {
    store(worker, name, Edit::Patch, body).await
}

pub async fn delete(State(worker): State<Arc<Worker>>, Path(name): Path<String>) -> Answer<StatusCode> {
    worker.loader()?;
    change_connector(worker, name, Change::Delete).await.map(|()| StatusCode::NO_CONTENT)
}
