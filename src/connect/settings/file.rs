//! The files that hold a connector's or a worker's keys.

use std::path::Path;

use serde_json::{Map, Value};

use crate::config::{Properties, parse_properties, read_text};
use crate::error::{Error, Result};

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

pub fn is_connector_file(path: &Path) -> bool {
    has_extension(path, "json") || has_extension(path, "properties")
}

/// Reads Java's properties or, from a file that ends in .json, the body of Connect's REST call or a bare object.
pub fn read_properties(path: &Path) -> Result<Properties> {
    let text = read_text(path).map_err(Error::bad_setting)?;
    let parsed = if has_extension(path, "json") { parse_json(&text) } else { parse_properties(&text) };
    parsed.map_err(|problem| Error::bad_setting(problem).at(path.display()))
}

pub fn parse_json(text: &str) -> Result<Properties, String> {
    let Value::Object(mut body) = serde_json::from_str::<Value>(text).map_err(|error| error.to_string())? else {
        return Err("expected a JSON object".into());
    };
    let Some(config) = body.remove("config") else { return flat(body) };
    let Value::Object(config) = config else { return Err("`config` must be an object".into()) };
    let mut properties = flat(config)?;
    for (member, value) in body {
        match (member.as_str(), value) {
            ("name", Value::String(name)) => {
                if *properties.entry(member.clone()).or_insert_with(|| name.clone()) != name {
                    return Err("`name` differs from the name in `config`".into());
                }
            }
            // These come with Connect's answer to GET /connectors/NAME, and configure nothing.
            ("tasks" | "type", _) => {}
            ("initial_state", state) if state == "RUNNING" => {}
            _ => return Err(format!("`{member}` cannot stand beside `config`, or not with this value")),
        }
    }
    Ok(properties)
}

fn flat(object: Map<String, Value>) -> Result<Properties, String> {
    let text = |(key, value): (String, Value)| match value {
        Value::String(text) => Ok((key, text)),
        Value::Array(_) | Value::Object(_) => Err(format!("`{key}` needs a single value")),
        other => Ok((key, other.to_string())),
    };
    object.into_iter().filter(|(_, value)| !value.is_null()).map(text).collect()
}
