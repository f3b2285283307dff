//! Watches a connector's topics and tables with clients of its own, so that it also sees a paused or failed one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::connector::{Connector, Target};
use super::connector_status::{Observation, ObservedTable};
use super::trend::Trend;
use crate::catalog::{self, Access, Catalog};
use crate::clock;
use crate::config::{Config, TableName};
use crate::error::{Error, Result};
use crate::observe::safe_line;
use crate::pipeline::route_topics;
use crate::query::status::Digest;
use crate::query::{
    DeadLetterCounts, ExpectedTable, GroupStatus, Recent, Staleness, group_statuses, is_behind, missing_topics,
    partition_lags,
};
use crate::source::{Cluster, View};
use crate::stored_state::routes;
use crate::table::Table;
use crate::table::profile::Profile;

/// A table that has all of its topics' records changes only by maintenance.
const IDLE_RELOAD: Duration = Duration::from_secs(60);
const IDLE_RELOAD_A_SNAPSHOT: Duration = Duration::from_millis(300);
/// Reading metadata costs by the snapshot, and watching must not take the pipeline's time.
const SNAPSHOTS_A_SECOND: f64 = 4000.0;
/// Each holds a table's whole metadata for a moment.
const CONCURRENT_LOADS: usize = 4;
/// A round begins no load later than this, so that a slow catalog does not hold up the lags.
const LOADING_TIME: Duration = Duration::from_secs(5);
const DEAD_LETTERS_RELOAD: Duration = Duration::from_secs(5);
const CATALOG_TIMEOUT: Duration = Duration::from_secs(30);

/// Outlives pauses and restarts, and so does the history that it holds.
#[derive(Default)]
pub struct Monitor {
    trends: BTreeMap<TableName, Trend>,
}

struct LoadedDigest {
    at: Instant,
    /// None for a table that does not exist, or is not Frazil's.
    digest: Option<Digest>,
    recent: Arc<Recent>,
    error: Option<Error>,
}

impl LoadedDigest {
    fn trusted(&self) -> Option<&Digest> {
        self.digest.as_ref().filter(|_| self.error.is_none())
    }

    /// Its age over the age at which it is due again.
    fn overdue(&self, view: &View, busy_reload: Duration) -> f64 {
        let idle = self.trusted().filter(|digest| digest.stored.offsets.covers(&view.ends(&digest.topics)));
        let idle_reload =
            |digest: &Digest| IDLE_RELOAD.max(IDLE_RELOAD_A_SNAPSHOT.mul_f64(digest.snapshot_count as f64));
        self.at.elapsed().div_duration_f64(idle.map_or(busy_reload, idle_reload))
    }
}

/// The clients for one configuration, and their last answers.
#[derive(Default)]
struct Clients {
    cluster: Option<Arc<Cluster>>,
    cluster_id: Option<String>,
    view: View,
    catalog: Option<Arc<dyn Catalog>>,
    tables: BTreeMap<TableName, LoadedDigest>,
    groups: Vec<GroupStatus>,
    on_demand: Vec<TableName>,
    dead_letters: DeadLetterCounts,
    dead_letters_at: Option<Instant>,
    staleness: Staleness,
}

impl Monitor {
    /// Follows the settings through reloads. Runs until it is dropped.
    pub async fn watch(&mut self, connector: &Connector, first: &Arc<Config>) {
        let (mut reloads, mut clients) = (connector.controls.reloaded.subscribe(), Clients::default());
        loop {
            let config = connector.controls.config().unwrap_or_else(|| first.clone());
            clients = clients.renewed_for(&config);
            tokio::select! {
                _ = reloads.changed() => {}
                () = self.watch_with(&mut clients, connector, &config) => {}
            }
        }
    }

    async fn watch_with(&mut self, clients: &mut Clients, connector: &Connector, config: &Arc<Config>) {
        loop {
            clients.view.trouble = clients.ask_kafka(config).await.err();
            let trouble = clients.ask_catalog(config).await.err();
            clients.measure_staleness(config).await;
            clients.count_dead_letters(config).await;
            self.trends.retain(|name, _| clients.view.trouble.is_some() || clients.tables.contains_key(name));
            let digests = clients.tables.iter().filter_map(|(name, seen)| Some((name, seen.digest.as_ref()?)));
            let mut tables: Vec<ObservedTable> =
                digests.map(|(name, digest)| self.sample(name, digest, clients, config)).collect();
            let missing = missing_topics(config, &clients.view);
            if connector.desired().target == Target::Running {
                for table in &mut tables {
                    table.status.note_deleted_topic(&missing);
                }
            }
            connector.record(Observation {
                tables,
                expected: clients.expected(config),
                missing_topics: missing,
                groups: clients.groups.clone(),
                topics: clients.view.topics.keys().cloned().collect(),
                cluster_id: clients.cluster_id.clone(),
                memory_limit: config.memory_limit,
                trouble: clients.view.trouble.clone().or(trouble).map(|cause| safe_line(&cause.to_string())),
            });
            tokio::time::sleep(round(config)).await;
        }
    }

    fn sample(&mut self, name: &TableName, digest: &Digest, clients: &Clients, config: &Config) -> ObservedTable {
        let view = &clients.view;
        let mut status = digest.status(view.trouble.is_none().then_some(view));
        status.staleness_seconds = clients.staleness.seconds(&status.name);
        status.dead_letters = clients.dead_letters.of_topics(&status.topics);
        let (trend, now_ms) = (self.trends.entry(name.clone()).or_default(), clock::now_ms());
        let lag_seconds = trend.lag_seconds(now_ms, &view.ends(&digest.topics), &status.offsets);
        ObservedTable {
            lag_seconds: status.lag.is_some().then_some(lag_seconds),
            behind: status.lag > Some(0) && is_behind(lag_seconds, config.commit_interval),
            history: trend.add((now_ms, status.lag, status.records_per_second, status.staleness_seconds)),
            partitions: partition_lags(view, &digest.topics, &status.offsets),
            recent: clients.tables.get(name).map(|seen| seen.recent.clone()).unwrap_or_default(),
            status,
        }
    }
}

fn round(config: &Config) -> Duration {
    config.commit_interval.clamp(Duration::from_secs(1), Duration::from_secs(5))
}

impl Clients {
    /// Keeps only the tables whose topics were deleted and are still wanted, since nothing else leads to them.
    fn renewed_for(mut self, config: &Config) -> Self {
        let is_kept =
            |own: &Digest| self.view.partitions(&own.topics).next().is_none() && config.wants_any(&own.topics);
        self.tables.retain(|_, seen| seen.digest.as_ref().is_some_and(is_kept));
        Self { tables: self.tables, staleness: self.staleness.without_reader(), ..Self::default() }
    }

    async fn ask_kafka(&mut self, config: &Arc<Config>) -> Result<()> {
        let cluster = match self.cluster.clone() {
            Some(cluster) => cluster,
            // It never subscribes, so it is no member of the group.
            None => Arc::new(Cluster::connect(config)?),
        };
        self.cluster = Some(cluster.clone());
        let config = config.clone();
        let ask = move || cluster.topics(|topic| config.wants(topic)).map(|topics| (topics, cluster.id()));
        let (topics, cluster_id) = tokio::task::spawn_blocking(ask).await??;
        self.view.topics = topics;
        self.cluster_id = cluster_id;
        Ok(())
    }

    /// After a failure the last measurement stays, and ages.
    async fn measure_staleness(&mut self, config: &Config) {
        let Some(cluster) = self.cluster.clone().filter(|_| self.view.trouble.is_none()) else { return };
        let digests: Vec<&Digest> = self.tables.values().filter_map(|seen| seen.digest.as_ref()).collect();
        if let Err(error) = self.staleness.measure(config, cluster, digests, LOADING_TIME).await {
            tracing::debug!("the staleness was not measured: {error}");
        }
    }

    /// A failure only leaves the counts unknown, since no table depends on them.
    async fn count_dead_letters(&mut self, config: &Config) {
        let reload = if config.dead_letters.is_some() { DEAD_LETTERS_RELOAD } else { IDLE_RELOAD };
        if let Some(catalog) = self.catalog.clone()
            && self.dead_letters_at.is_none_or(|at| at.elapsed() >= reload)
        {
            let _ = tokio::time::timeout(LOADING_TIME, self.dead_letters.refresh(config, &catalog)).await;
            self.dead_letters_at = Some(Instant::now());
        }
    }

    /// The tables that topics lead to, and that the catalog was found to lack.
    fn expected(&self, config: &Config) -> Vec<ExpectedTable> {
        let mut routes = route_topics(config, self.view.topics.keys());
        routes
            .retain(|name, _| self.tables.get(name).is_some_and(|seen| seen.digest.is_none() && seen.error.is_none()));
        routes.iter().map(|(name, topics)| ExpectedTable::new(name, topics, &self.view, &self.dead_letters)).collect()
    }

    /// The tables to load again, the most overdue first.
    fn due(&mut self, config: &Config) -> Vec<TableName> {
        // A listed topic that Kafka lacks may have had a table.
        let listed: Vec<Arc<str>> = config.listed_topics().into_iter().map(Arc::from).collect();
        let mut routes = route_topics(config, self.view.topics.keys().chain(&listed));
        routes.retain(|name, _| config.routes_table() != Some(name));
        routes.extend(self.on_demand.iter().map(|name| (name.clone(), Default::default())));
        // A table whose topics were deleted must not vanish from the page.
        for (name, seen) in &self.tables {
            if seen.digest.as_ref().is_some_and(|own| self.view.partitions(&own.topics).next().is_none()) {
                routes.entry(name.clone()).or_default();
            }
        }
        self.tables.retain(|name, _| routes.contains_key(name));
        let busy_reload = (config.commit_interval / 2).min(Duration::from_secs(15));
        let overdue = |name: &TableName| {
            self.tables.get(name).map_or(f64::INFINITY, |seen| seen.overdue(&self.view, busy_reload))
        };
        let mut due: Vec<(f64, TableName)> =
            routes.into_keys().map(|name| (overdue(&name), name)).filter(|(ratio, _)| *ratio >= 1.0).collect();
        due.sort_by(|one, other| other.0.total_cmp(&one.0));
        due.into_iter().map(|(_, name)| name).collect()
    }

    /// Loads as many tables as one round allows. One without a trusted digest does not count against the limit.
    async fn ask_catalog(&mut self, config: &Config) -> Result<()> {
        let catalog = match self.catalog.clone() {
            Some(catalog) => catalog,
            None => with_timeout(catalog::connect(config, Access::Create)).await?,
        };
        self.catalog = Some(catalog.clone());
        if !config.transactions.topics.is_empty() {
            self.groups = with_timeout(group_statuses(config, &catalog)).await?;
            self.groups.retain(|own| config.transactions.has_topic(&own.group));
        }
        if let Some(name) = config.routes_table()
            && let Some(table) = with_timeout(Table::load(&catalog, name, &config.settings_of(name))).await?
        {
            let topics = self.view.topics.keys().cloned().collect();
            self.on_demand = with_timeout(routes::read(&table, &topics)).await?.into_keys().collect();
        }
        let (due, started) = (self.due(config), Instant::now());
        let mut affordable = SNAPSHOTS_A_SECOND * round(config).as_secs_f64();
        for names in due.chunks(CONCURRENT_LOADS) {
            let loads = join_all(names.iter().map(|name| with_timeout(load(&catalog, config, name)))).await;
            for (name, loaded) in names.iter().zip(loads) {
                let before = self.tables.remove(name);
                affordable -=
                    before.as_ref().and_then(LoadedDigest::trusted).map_or(0, |own| own.snapshot_count) as f64;
                let (found, error) = match loaded {
                    Ok(found) => (found, None),
                    Err(error) => (before.and_then(|seen| Some((seen.digest?, seen.recent))), Some(error)),
                };
                let (digest, recent) = found.unzip();
                let recent = recent.unwrap_or_default();
                self.tables.insert(name.clone(), LoadedDigest { at: Instant::now(), digest, recent, error });
            }
            if affordable <= 0.0 || started.elapsed() >= LOADING_TIME {
                break;
            }
        }
        let failed = self.tables.iter().find_map(|(name, seen)| Some(seen.error.clone()?.at(format!("table {name}"))));
        failed.map_or(Ok(()), Err)
    }
}

async fn with_timeout<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(CATALOG_TIMEOUT, question).await;
    answer.unwrap_or_else(|_| Err(Error::outage("the catalog does not answer in time")))
}

async fn load(catalog: &Arc<dyn Catalog>, config: &Config, name: &TableName) -> Result<Option<(Digest, Arc<Recent>)>> {
    let Some(table) = Table::load(catalog, name, &config.settings_of(name)).await? else { return Ok(None) };
    let profile = Profile::of(table.metadata()).ok().flatten();
    Ok(profile.map(|profile| (Digest::of(&table, &profile, config.commit_interval), Arc::new(Recent::of(&table)))))
}
