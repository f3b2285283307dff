//! What `frazil status` says of publishing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::location;
use super::log_position::LogPosition;
use crate::config::{CatalogKind, Config, PublishFormat};
use crate::observe::safe_line;
use crate::table::Table;

#[derive(Clone, Default, Serialize)]
pub struct Lag {
    snapshots: Option<usize>,
    seconds: Option<u64>,
    error: Option<String>,
}

/// By format: those that the settings ask for, and those that anyone has published.
#[derive(Clone, Default, Serialize)]
pub struct Publications {
    published: BTreeMap<&'static str, String>,
    publish_lag: BTreeMap<&'static str, Lag>,
}

impl Publications {
    pub async fn read(config: &Config, table: &Table) -> Self {
        let mut found = Self::default();
        // With a REST catalog, whoever asks may have no access to the storage.
        if table.settings().publish.is_empty() && config.catalog.kind == CatalogKind::Rest {
            return found;
        }
        for format in PublishFormat::ALL {
            let log_position = LogPosition::read(table, format).await;
            if log_position.as_ref().is_ok_and(|log_position| log_position.snapshot_id().is_some()) {
                found.published.insert(format.name(), location(table, format));
            } else if !table.settings().publish.contains(&format) {
                continue;
            }
            let lag = match log_position {
                Ok(log_position) => {
                    let (snapshots, seconds) = log_position.lag(table);
                    let error = log_position.problem.map(|problem| problem.to_string());
                    Lag { snapshots: Some(snapshots), seconds: Some(seconds), error }
                }
                Err(error) => Lag { error: Some(safe_line(&error.to_string())), ..Lag::default() },
            };
            found.publish_lag.insert(format.name(), lag);
        }
        found
    }

    pub fn lines(&self, table: &str) -> Vec<String> {
        let line = |(format, lag): (&&str, &Lag)| {
            let place = self.published.get(format).map_or("not published yet", String::as_str);
            let state = match (&lag.error, lag.snapshots) {
                (Some(error), _) => error.clone(),
                (None, Some(behind @ 1..)) => format!("{behind} snapshots behind"),
                (None, _) => "current".to_owned(),
            };
            safe_line(&format!("{table} as {format}: {place}, {state}"))
        };
        self.publish_lag.iter().map(line).collect()
    }
}
