//! Avro schemas from a Confluent-compatible or Apicurio registry.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::change::{SchemaId, SchemaText};
use crate::config::RegistrySettings;
use crate::error::{Error, ErrorKind, Result};
use crate::http::{self, Answer};

const MAX_REFERENCES: usize = 1000;

pub struct Registry {
    settings: RegistrySettings,
    http: reqwest::Client,
}

/// The inner error is the record's fault: the registry has no Avro schema for it.
pub type Found<T> = Result<Result<T, String>>;

impl Registry {
    pub fn new(settings: &RegistrySettings) -> Result<Self> {
        Ok(Self { http: http::client(settings.ca_file.as_deref())?, settings: settings.clone() })
    }

    async fn get(&self, path: &[&str]) -> Result<Answer> {
        let request = self.http.get(http::join(&self.settings.url, path.iter().copied()));
        let request = match (&self.settings.token, &self.settings.username) {
            (Some(token), _) => request.bearer_auth(token),
            (None, Some(username)) => request.basic_auth(username, self.settings.password.as_ref()),
            (None, None) => request,
        };
        http::send(&self.http, http::build(request)?).await.map_err(|error| {
            Error::new(error.kind, format!("the schema registry: {error}; check `schema_registry.url`"))
        })
    }

    /// Only the registry's own error body counts as "not found". A 404 from a proxy or a wrong URL would otherwise turn
    /// every record into a dead letter.
    async fn document(&self, path: &[&str]) -> Result<Option<Value>> {
        let answer = self.get(path).await?;
        let json = answer.json();
        let is_own_word = matches!(json["error_code"].as_i64(), Some(40_401..=40_403))
            || json["name"]
                .as_str()
                .is_some_and(|name| name.ends_with("NotFoundException") && name != "NotFoundException");
        match answer.parse() {
            Err(_) if answer.status == 404 && is_own_word => Ok(None),
            Err(error) if error.kind == ErrorKind::Stale => {
                Err(Error::outage(format!("the schema registry: {error}; check `schema_registry.url`")))
            }
            parsed => parsed.map(Some).map_err(|error| error.at("the schema registry")),
        }
    }

    /// Tries the URL and the credentials.
    pub async fn ping(&self) -> Result<()> {
        let path: &[&str] = if self.settings.apicurio { &["system", "info"] } else { &["subjects"] };
        self.document(path).await.map(drop)
    }

    pub async fn fetch(&self, id: SchemaId) -> Found<SchemaText> {
        let root = match id {
            SchemaId::Confluent(id) => ["schemas", "ids", &id.to_string()].map(String::from).to_vec(),
            SchemaId::ApicurioGlobal(id) => ["ids", "globalIds", &id.to_string()].map(String::from).to_vec(),
            SchemaId::ApicurioContent(id) => ["ids", "contentIds", &id.to_string()].map(String::from).to_vec(),
        };
        let (mut seen, mut pending, mut texts) = (BTreeSet::from([root.clone()]), vec![root], Vec::new());
        while let Some(path) = pending.pop() {
            let path: Vec<&str> = path.iter().map(String::as_str).collect();
            let found = if matches!(id, SchemaId::Confluent(_)) {
                self.confluent(&path).await?
            } else {
                self.apicurio(&path).await?
            };
            let (text, references) = match found {
                Ok(found) if seen.len() <= MAX_REFERENCES => found,
                Ok(_) => return Ok(Err(format!("it has more than {MAX_REFERENCES} references"))),
                Err(cause) => return Ok(Err(cause)),
            };
            pending.extend(references.into_iter().filter(|reference| seen.insert(reference.clone())));
            texts.push(text);
        }
        Ok(Ok(SchemaText { text: texts.remove(0), references: texts }))
    }

    async fn confluent(&self, path: &[&str]) -> Found<(String, Vec<Vec<String>>)> {
        let Some(answer) = self.document(path).await? else { return Ok(Err(not_found(path))) };
        if let Some(other) = answer["schemaType"].as_str().filter(|kind| *kind != "AVRO") {
            return Ok(Err(format!("it is a {other} schema, and Frazil reads only Avro from a registry")));
        }
        let text = answer["schema"].as_str().ok_or_else(|| {
            Error::outage("the schema registry's answer holds no schema; check `schema_registry.url`")
        })?;
        let path = |reference: &Value| {
            vec!["subjects".into(), scalar(&reference["subject"]), "versions".into(), scalar(&reference["version"])]
        };
        Ok(Ok((text.to_owned(), answer["references"].as_array().into_iter().flatten().map(path).collect())))
    }

    async fn apicurio(&self, path: &[&str]) -> Found<(String, Vec<Vec<String>>)> {
        // Version 3 moved an artifact's text one level down.
        let is_moved = path[0] == "groups" && !self.settings.url.path().contains("/v2");
        let content: Vec<&str> = path.iter().copied().chain(is_moved.then_some("content")).collect();
        let Some(schema) = self.document(&content).await? else { return Ok(Err(not_found(path))) };
        let listed = self.get(&[path, &["references"]].concat()).await?;
        let references: Vec<Value> = if listed.status == 404 { Vec::new() } else { listed.parse()? };
        let path = |reference: &Value| {
            let group = reference["groupId"].as_str().unwrap_or("default");
            vec![
                "groups".into(),
                group.into(),
                "artifacts".into(),
                scalar(&reference["artifactId"]),
                "versions".into(),
                scalar(&reference["version"]),
            ]
        };
        Ok(Ok((schema.to_string(), references.iter().map(path).collect())))
    }
}

fn not_found(path: &[&str]) -> String {
    format!("the schema registry does not have {}", path.join("/"))
}

fn scalar(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
