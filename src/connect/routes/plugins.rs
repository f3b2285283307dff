//! Connect's routes about plugins: the sinks that Frazil stands in for, their keys, and validation.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::config::Properties;
use crate::connect::answer::{Answer, Failure};
use crate::connect::posted::{masked, overlay};
use crate::connect::settings::{CLASSES, Problem, known_keys};
use crate::connect::worker::{Worker, blocking};
use crate::observe::safe_line;

const GROUP: &str = "Connector";
const REQUIRED: [&str; 2] = ["name", "connector.class"];

/// Connect knows a class by its full name, its simple name, or that without "Connector".
fn is_named(class: &str, name: &str) -> bool {
    let simple = class.rsplit('.').next().unwrap_or(class);
    name == class || name == simple || simple.strip_suffix("Connector") == Some(name)
}

fn require_plugin(name: &str, status: StatusCode) -> Answer<()> {
    if CLASSES.iter().any(|class| is_named(class, name)) {
        return Ok(());
    }
    Err(Failure::new(status, format!("there is no plugin {name}; Frazil runs {}", CLASSES.join(" and "))))
}

fn definition(name: &str) -> Value {
    let place = known_keys().iter().position(|key| key.name == name);
    let known = place.and_then(|place| known_keys().get(place));
    let is_required = REQUIRED.contains(&name);
    let importance = if is_required { "HIGH" } else { "MEDIUM" };
    json!({
        "name": name,
        "type": known.map_or("STRING", |key| key.kind),
        "required": is_required,
        "default_value": known.and_then(|key| key.default),
        "importance": importance,
        "documentation": known.map_or("", |key| key.documentation),
        "group": GROUP,
        "width": "NONE",
        "display_name": name,
        "dependents": [],
        "order_in_group": place.unwrap_or(known_keys().len()) + 1,
    })
}

pub async fn list() -> Json<Vec<Value>> {
    let plugin = |class: &str| json!({"class": class, "type": "sink", "version": env!("CARGO_PKG_VERSION")});
    Json(CLASSES.iter().copied().map(plugin).collect())
}

pub async fn keys(Path(plugin): Path<String>) -> Answer<Json<Vec<Value>>> {
    require_plugin(&plugin, StatusCode::NOT_FOUND)?;
    Ok(Json(known_keys().iter().map(|key| definition(key.name)).collect()))
}

fn verdict(class: &str, properties: &Properties, problems: &[Problem]) -> Value {
    let shown = masked(properties);
    let mut names: BTreeSet<&str> = properties.keys().map(String::as_str).collect();
    names.extend(problems.iter().map(|problem| problem.key.as_str()));
    names.extend(known_keys().iter().map(|key| key.name));
    let entry = |name: &str| {
        let own = problems.iter().filter(|problem| problem.key == name);
        let errors: Vec<String> = own.map(|problem| safe_line(&problem.message)).collect();
        let value = json!({
            "name": name,
            "value": shown.get(name),
            "recommended_values": [],
            "errors": errors,
            "visible": true,
        });
        json!({"definition": definition(name), "value": value})
    };
    let configs: Vec<Value> = names.into_iter().map(entry).collect();
    json!({"name": class, "error_count": problems.len(), "groups": [GROUP], "configs": configs})
}

pub async fn validate(
    State(worker): State<Arc<Worker>>,
    Path(plugin): Path<String>,
    Json(body): Json<Value>,
) -> Answer<Json<Value>> {
    let loader = worker.loader()?.clone();
    let stored = body["name"].as_str().and_then(|name| worker.connector(name).ok()).map(|own| own.desired().properties);
    let properties = overlay(Properties::new(), &body, stored.as_ref())?;
    let class = properties.get("connector.class").cloned();
    let class = class.ok_or_else(|| Failure::bad_request("the configuration has no `connector.class`"))?;
    require_plugin(&plugin, StatusCode::BAD_REQUEST)?;
    if !CLASSES.iter().any(|known| is_named(known, &plugin) && is_named(known, &class)) {
        return Err(Failure::bad_request(format!("`connector.class` is {class}, but the path names {plugin}")));
    }
    blocking(move || Ok(Json(verdict(&class, &properties, &loader.problems(&properties))))).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_three_names() {
        let class = "org.example.IcebergSinkConnector";
        assert!([class, "IcebergSinkConnector", "IcebergSink"].iter().all(|name| is_named(class, name)));
        assert!(!is_named(class, "Iceberg"));
    }

    #[test]
    fn a_misspelt_key_gets_an_entry_for_its_error() {
        let problem = Problem { key: "topcs".into(), message: "unknown".into() };
        let verdict = verdict("c", &Properties::new(), &[problem]);
        let entry = verdict["configs"].as_array().unwrap().iter().find(|entry| entry["value"]["name"] == "topcs");
        assert_eq!(entry.unwrap()["value"]["errors"], json!(["unknown"]));
        assert_eq!(verdict["error_count"], 1);
    }
}
