//! Configurations that come through the API: reading them, loading them, and showing them without their secrets.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::watch;

use super::answer::{Answer, Failure};
use super::settings::{self, Problem};
use crate::config::{Access, Config, Document, Properties};
use crate::error::{Error, Result};

/// What Connect shows for a password.
const HIDDEN: &str = "[hidden]";
const MAX_NAME_BYTES: usize = 200;

/// What lies under every posted connector.
pub struct WorkerSettings {
    /// Those of `--worker`.
    pub properties: Properties,
    /// The TOML settings, with their references still in them.
    pub base: Document,
}

/// The operator's settings and access limits, which apply to every connector. Clones share the settings.
#[derive(Clone)]
pub struct Loader {
    pub worker: watch::Sender<Arc<WorkerSettings>>,
    pub access: Access,
}

impl Loader {
    fn translate(&self, properties: &Properties) -> Result<(Config, Vec<String>), Vec<Problem>> {
        let worker = self.worker.borrow().clone();
        settings::load(properties, &worker.properties, &worker.base, &self.access)
    }

    pub fn problems(&self, properties: &Properties) -> Vec<Problem> {
        let mut problems = self.translate(properties).err().unwrap_or_default();
        let name = properties.get("name").map_or("", String::as_str);
        // Two names that differ only in spaces at their ends would share a consumer group.
        let is_plain = name == name.trim() && !name.contains(char::is_control);
        let is_fit = (1..=MAX_NAME_BYTES).contains(&name.len()) && is_plain;
        if !is_fit && !problems.iter().any(|problem| problem.key == "name") {
            let message = format!(
                "a connector needs a name of 1 to {MAX_NAME_BYTES} bytes, without control characters or outer spaces"
            );
            problems.push(Problem { key: "name".into(), message });
        }
        problems
    }

    /// The settings that the connector would start with now.
    pub fn preview(&self, properties: &Properties) -> Result<Config> {
        self.translate(properties)
            .map(|(config, _)| config)
            .map_err(|problems| Error::bad_setting(listed(&problems, "; ")))
    }

    /// For a connector that is about to run. Its variables and files are read again each time.
    pub fn load(&self, name: &str, properties: &Properties) -> Result<Arc<Config>> {
        let (config, meaningless) =
            self.translate(properties).map_err(|problems| Error::bad_setting(listed(&problems, "; ")))?;
        if !meaningless.is_empty() {
            tracing::info!("connector {name}: these keys have no meaning here: {}", meaningless.join(", "));
        }
        Ok(Arc::new(config))
    }
}

pub fn listed(problems: &[Problem], separator: &str) -> String {
    problems.iter().map(|problem| format!("{}: {}", problem.key, problem.message)).collect::<Vec<_>>().join(separator)
}

pub fn masked(properties: &Properties) -> Properties {
    let shown =
        |key: &str, value: &str| if settings::is_secret(key, value) { HIDDEN.to_owned() } else { value.to_owned() };
    properties.iter().map(|(key, value)| (key.clone(), shown(key, value))).collect()
}

/// Lays a request's keys over `base`; a null removes one. Tools send back what they were shown, so a hidden value is
/// the `stored` one.
pub fn overlay(mut base: Properties, body: &Value, stored: Option<&Properties>) -> Answer<Properties> {
    let pairs = body.as_object().ok_or_else(|| Failure::bad_request("the configuration must be a JSON object"))?;
    for (key, value) in pairs {
        let refusal = |why: &str| Failure::bad_request(format!("{key}: {why}"));
        let text = match value {
            Value::Null => {
                base.remove(key);
                continue;
            }
            Value::String(text) if text == HIDDEN => {
                let secret = stored.and_then(|stored| stored.get(key)).cloned();
                secret.ok_or_else(|| refusal("this stands for a secret that is not stored; send the secret"))?
            }
            Value::String(text) => text.clone(),
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            Value::Array(_) | Value::Object(_) => return Err(refusal("expected a string")),
        };
        base.insert(key.clone(), text);
    }
    Ok(base)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_configuration_survives_being_shown_and_sent_back() {
        let body = json!({"iceberg.catalog.token": "hunter2", "tasks.max": 2});
        let stored = overlay(Properties::new(), &body, None).unwrap();
        let shown = json!(masked(&stored));
        assert_eq!(shown, json!({"iceberg.catalog.token": HIDDEN, "tasks.max": "2"}));
        assert_eq!(overlay(Properties::new(), &shown, Some(&stored)).unwrap(), stored);
        assert!(overlay(Properties::new(), &shown, None).is_err());
    }

    #[test]
    fn a_null_removes_a_key_and_a_list_is_refused() {
        let base = Properties::from([("a".to_owned(), "1".to_owned())]);
        assert!(overlay(base.clone(), &json!({"a": null}), None).unwrap().is_empty());
        assert!(overlay(base.clone(), &json!({"a": ["x"]}), None).is_err());
        assert!(overlay(base, &json!([]), None).is_err());
    }
}
