//! All tables' statuses, from the catalog, Kafka and the workers' reports.

use std::sync::Arc;

use serde::Serialize;

use super::groups::{GroupStatus, group_statuses};
use super::lookup::{Unloadable, load_all};
use super::status::{Digest, TableStatus};
use crate::catalog::{self, Access};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{GroupStates, Health, Report, TableStates};
use crate::publish::Publications;
use crate::source::{Cluster, View};
use crate::stored_state::points;
use crate::table::Table;
use crate::table::profile::Profile;

#[derive(Serialize)]
pub struct Overview {
    pub tables: Vec<TableStatus>,
    /// The reports on tables that are in trouble before they exist.
    pub not_created: Vec<Report>,
    pub unloadable: Vec<Unloadable>,
    pub transactions: Vec<GroupStatus>,
    /// Why the workers' reports are unknown.
    #[serde(skip)]
    unread: Option<Error>,
}

impl Overview {
    pub fn verdict(&self) -> Result<()> {
        let stopped = self.tables.iter().filter(|table| table.state == Some(Health::Stopped)).map(|table| &table.name);
        let not_created = self.not_created.iter().filter(|report| report.state == Health::Stopped);
        let troubled =
            stopped.chain(not_created.map(|report| &report.table)).chain(self.unloadable.iter().map(|own| &own.table));
        match troubled.map(String::as_str).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => self.unread.clone().map_or(Ok(()), Err),
            names => Err(Error::stop(format!("these tables have stopped or cannot be loaded: {names}"))),
        }
    }
}

async fn ask_kafka(config: Arc<Config>, topics: Vec<String>) -> Option<View> {
    config.kafka.brokers.as_ref()?;
    let asked = tokio::task::spawn_blocking(move || {
        Cluster::connect(&config)?.topics(|topic| topics.iter().any(|wanted| wanted == topic))
    })
    .await;
    let topics =
        asked.map_err(Error::from).flatten().inspect_err(|error| tracing::warn!("the lag is unknown: {error}")).ok()?;
    Some(View { topics, ..View::default() })
}

pub async fn gather(config: &Arc<Config>) -> Result<Overview> {
    let summarize = async |table: Table, profile: Profile| {
        let mut digest = Digest::of(&table, &profile, config.commit_interval);
        digest.stored.publications = Some(Publications::read(config, &table).await);
        digest
    };
    let catalog = catalog::connect(config, Access::Existing).await?;
    let (digests, mut unloadable) = load_all(config, &catalog, summarize).await?;
    let mut transactions = match group_statuses(config, &catalog).await {
        // Credentials that are only for some tables need not reach that one.
        Err(error) if error.kind == ErrorKind::Denied && config.transactions.topics.is_empty() => Vec::new(),
        Err(error) => {
            unloadable.push(Unloadable { table: points::name().to_string(), error: error.to_string() });
            Vec::new()
        }
        Ok(groups) => groups,
    };
    for group in &mut transactions {
        group.take_report(GroupStates::saved(&config.state_dir, &group.group));
    }
    let kafka = ask_kafka(config.clone(), digests.iter().flat_map(|own| own.stored.topics.clone()).collect()).await;
    let mut statuses: Vec<TableStatus> = digests.iter().map(|digest| digest.status(kafka.as_ref())).collect();
    let reports = TableStates::reports(&config.state_dir);
    let (unread, mut without_table) = (reports.as_ref().err().cloned(), reports.unwrap_or_default());
    for status in &mut statuses {
        if let Some(report) = without_table.extract_if(.., |report| report.table == status.name).next() {
            // A state that cannot be read stops the table, whatever a worker last said.
            if status.state.is_none() || report.state == Health::Stopped {
                (status.state, status.last_error, status.cause) = (Some(report.state), report.error, report.cause);
            }
        }
    }
    without_table.retain(|report| report.error.is_some() && unloadable.iter().all(|own| own.table != report.table));
    Ok(Overview { tables: statuses, not_created: without_table, unloadable, transactions, unread })
}
