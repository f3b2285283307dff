//! All tables' statuses, from the catalog, Kafka and the workers' reports.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::backlog::missing_topics;
use super::dead_letter_counts::DeadLetterCounts;
use super::groups::{GroupStatus, group_statuses};
use super::lookup::{Unloadable, load_all};
use super::staleness::{HEARTBEAT_PREFIX, Staleness};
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

/// For the schemas of all topics.
const REGISTRY_PATIENCE: Duration = Duration::from_secs(30);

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
    #[serde(skip)]
    topics_without_table: Vec<String>,
    /// The tables that the settings no longer feed, and that no worker reports.
    #[serde(skip)]
    given_up: BTreeSet<String>,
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

    /// Fails unless every table that is still fed is known to be no staler than `limit`.
    pub fn check_staleness(&self, limit: Duration) -> Result<()> {
        let mut stale: Vec<String> =
            self.not_created.iter().map(|own| format!("{} (not created)", own.table)).collect();
        stale.extend(self.topics_without_table.iter().map(|topic| format!("that of topic {topic} (not created)")));
        // Heartbeats would vouch for such a table, since Kafka has nothing more for it.
        for waiting in self.transactions.iter().filter_map(|group| group.waiting_for.as_ref()) {
            if let Some(table) = waiting.table.as_ref().filter(|_| waiting.overdue && waiting.missing.is_some()) {
                stale.push(format!("{table} (it lacks changes of a transaction)"));
            }
        }
        for table in self.tables.iter().filter(|table| !self.given_up.contains(&table.name)) {
            match table.staleness_seconds {
                Some(seconds) if seconds <= limit.as_secs() => {}
                Some(seconds) => stale.push(format!("{} ({seconds} s)", table.name)),
                None => stale.push(format!("{} (unknown)", table.name)),
            }
        }
        if !stale.is_empty() {
            let limit = humantime::format_duration(limit);
            return Err(Error::stop(format!(
                "these tables are not known to be within {limit} of their source: {}",
                stale.join(", ")
            )));
        }
        if self.tables.len() == self.given_up.len() {
            return Err(Error::stop("there are no tables that these settings feed, so none is known to be fresh"));
        }
        Ok(())
    }
}

/// The listed topics that no table has read, although they hold records or Kafka lacks them. A pattern also matches
/// Debezium's own topics, which never get a table.
fn topics_without_table(config: &Config, view: &View, digests: &[Digest]) -> Vec<String> {
    let mut topics = config.listed_topics();
    topics.retain(|topic| {
        let is_empty = view.topics.get(topic.as_str()).is_some_and(|own| own.partitions.values().all(Range::is_empty));
        let is_read = digests.iter().any(|digest| digest.topics.contains(topic.as_str()));
        let needs_none = topic.starts_with(HEARTBEAT_PREFIX)
            || config.transactions.has_topic(topic)
            || config.routes_table() == Some(&config.table_for(topic));
        !(is_empty || is_read || needs_none)
    });
    topics
}

async fn ask_kafka(config: Arc<Config>, topics: Vec<String>) -> Option<(Arc<Cluster>, View)> {
    config.kafka.brokers.as_ref()?;
    let asked = tokio::task::spawn_blocking(move || {
        let cluster = Arc::new(Cluster::connect(&config)?);
        let found = cluster.topics(|topic| topics.iter().any(|wanted| wanted == topic))?;
        Ok::<_, Error>((cluster, found))
    })
    .await;
    let (cluster, topics) =
        asked.map_err(Error::from).flatten().inspect_err(|error| tracing::warn!("the lag is unknown: {error}")).ok()?;
    Some((cluster, View { topics, ..View::default() }))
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
    let topics: Vec<String> =
        digests.iter().flat_map(|own| own.stored.topics.clone()).chain(config.listed_topics()).collect();
    let asked = ask_kafka(config.clone(), topics).await;
    let ((cluster, kafka), mut staleness) = (asked.unzip(), Staleness::default());
    if let Some(cluster) = cluster
        && let Err(error) = staleness.measure(config, cluster, digests.iter().collect(), REGISTRY_PATIENCE).await
    {
        tracing::warn!("the staleness is unknown: {error}");
    }
    let mut statuses: Vec<TableStatus> = digests.iter().map(|digest| digest.status(kafka.as_ref())).collect();
    let reports = TableStates::reports(&config.state_dir);
    let (unread, mut without_table) = (reports.as_ref().err().cloned(), reports.unwrap_or_default());
    let mut dead_letters = DeadLetterCounts::default();
    if let Err(error) = dead_letters.refresh(config, &catalog).await {
        tracing::debug!("the number of dead letters is unknown: {error}");
    }
    let missing = kafka.as_ref().map(|view| missing_topics(config, view)).unwrap_or_default();
    let topics_without_table =
        kafka.as_ref().map(|view| topics_without_table(config, view, &digests)).unwrap_or_default();
    for status in &mut statuses {
        status.dead_letters = dead_letters.of_topics(&status.topics);
        if !status.note_deleted_topic(&missing) {
            status.staleness_seconds = staleness.seconds(&status.name);
        }
        if let Some(report) = without_table.extract_if(.., |report| report.table == status.name).next() {
            // A state that cannot be read stops the table, whatever a worker last said.
            if status.state.is_none() || report.state == Health::Stopped {
                (status.state, status.last_error, status.cause) = (Some(report.state), report.error, report.cause);
            }
        }
    }
    without_table.retain(|report| report.error.is_some() && unloadable.iter().all(|own| own.table != report.table));
    let is_given_up =
        |table: &&TableStatus| config.has_topics() && table.state.is_none() && !config.wants_any(&table.topics);
    Ok(Overview {
        given_up: statuses.iter().filter(is_given_up).map(|table| table.name.clone()).collect(),
        tables: statuses,
        not_created: without_table,
        unloadable,
        transactions,
        unread,
        topics_without_table,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::{Awaited, WaitingFor};

    fn verdict_on(overdue: bool) -> String {
        let waiting = WaitingFor::new(Awaited::Events, String::new(), overdue);
        let group = GroupStatus {
            group: "shop.transaction".into(),
            point: None,
            complete: None,
            source_position: None,
            source_time: None,
            recorded_at: None,
            tables: Vec::new(),
            atomic: true,
            waiting_for: Some(WaitingFor { table: Some("shop.orders".into()), missing: Some(1), ..waiting }),
            source_ms: None,
        };
        let overview = Overview {
            tables: Vec::new(),
            not_created: Vec::new(),
            unloadable: Vec::new(),
            transactions: vec![group],
            unread: None,
            topics_without_table: Vec::new(),
            given_up: BTreeSet::new(),
        };
        overview.check_staleness(Duration::from_secs(60)).unwrap_err().to_string()
    }

    #[test]
    fn a_table_whose_changes_are_overdue_is_not_fresh() {
        assert!(verdict_on(true).contains("shop.orders (it lacks changes"));
        assert!(!verdict_on(false).contains("shop.orders"));
    }
}
