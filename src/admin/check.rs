//! Tries each service, and works out what a run would make. It leaves nothing behind.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use arrow::array::AsArray;

use super::check_group::check_group;
use super::finding::Findings;
use super::sample::Sample;
use crate::catalog::{self, Access, Catalog};
use crate::clock;
use crate::config::{CatalogKind, Config, Mode, TableName};
use crate::connect::try_takeover;
use crate::coordinator::{Coordinator, exclusion, setup, shaping};
use crate::dead_letters::check_has_removed_letters;
use crate::error::{Error, ErrorKind, Result};
use crate::pipeline::{ExclusionCheck, Storing, awaited_tables, route_topics};
use crate::source::{Cluster, DumpSource, Registry, Sampler, Source, Topics, find_topics};
use crate::storage::Store;
use crate::stored_state::routes;
use crate::table::state::State;
use crate::transform::Shaper;

enum Input {
    Kafka(Arc<Cluster>),
    Dump(Arc<DumpSource>),
}

impl Input {
    async fn open(
        config: &Arc<Config>,
        dump: Option<&Path>,
        findings: &mut Findings,
    ) -> Result<Option<(Self, Topics)>> {
        if let Some(path) = dump {
            let dump = Arc::new(DumpSource::open(path, config)?);
            let topics = dump.view().borrow().topics.clone();
            findings.tried("dump", dump.flaw.clone().map_or(Ok(((), format!("{} topics", topics.len()))), Err))?;
            return Ok(Some((Self::Dump(dump), topics)));
        }
        let cluster = Arc::new(Cluster::connect(config)?);
        let found = find_topics(config, &cluster).await.map(|found| (found, cluster.client.brokers.clone()));
        let found = found.map_err(|error| {
            if error.kind == ErrorKind::Outage {
                Error::outage(format!("{error}; check `kafka.brokers` and security.protocol"))
            } else {
                error
            }
        });
        let Some((topics, problem)) = findings.tried("brokers", found)? else { return Ok(None) };
        findings.tried(
            "topics",
            problem.map_or(Ok(((), format!("{} found", topics.len()))), |problem| Err(Error::stop(problem))),
        )?;
        let (asked, known) = (cluster.clone(), topics.clone());
        let allowed = tokio::task::spawn_blocking(move || asked.check_group(&known)).await?;
        if allowed.is_err() {
            findings.tried("group", allowed.map(|()| ((), String::new())))?;
        }
        Ok(Some((Self::Kafka(cluster), topics)))
    }

    fn sampler(&self) -> Arc<dyn Sampler> {
        match self {
            Self::Kafka(cluster) => Arc::new(cluster.clone()),
            Self::Dump(dump) => dump.clone(),
        }
    }
}

struct Checker {
    config: Arc<Config>,
    catalog: Arc<dyn Catalog>,
    registry: Option<Registry>,
    input: Input,
    topics: Topics,
    exclusions: ExclusionCheck,
}

impl Checker {
    /// None where a run would take over from no Kafka Connect sink.
    async fn takeover(&self, name: &TableName, topics: &BTreeSet<Arc<str>>) -> Option<Result<((), String)>> {
        let Input::Kafka(cluster) = &self.input else { return None };
        // The table's own check reports why it does not load.
        let coordinator = Coordinator::inspect(&self.config, &self.catalog, name, topics).await.ok()?;
        let tried = try_takeover(&coordinator.to_take_over()?, cluster.clone()).await;
        Some(tried.map(|text| ((), text)))
    }

    /// For the table of routes, it also returns the tables that it lists or would list.
    async fn table(&self, name: &TableName, topics: &BTreeSet<Arc<str>>) -> Result<(BTreeSet<TableName>, String)> {
        let mut coordinator = Coordinator::inspect(&self.config, &self.catalog, name, topics).await?;
        let (settings, from, mut batches) = (
            &coordinator.settings().clone(),
            topics.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(", "),
            Vec::new(),
        );
        let mut seen = BTreeSet::new();
        let sample = Sample {
            sampler: self.input.sampler(),
            registry: self.registry.as_ref(),
            skips_bad_records: false,
            is_from_end: false,
        };
        for topic in topics {
            let mut decoder = sample.decode(&coordinator, topic, &self.topics[topic]).await?;
            if decoder.is_control() {
                return Ok((BTreeSet::new(), format!("none; {from} is one of Debezium's own topics")));
            }
            batches.extend(decoder.take()?.0);
            seen.extend(decoder.source_columns().iter().cloned());
        }
        if let Some(main) = coordinator.main() {
            exclusion::examine(main).await?.check(main)?;
            shaping::check(main).await?;
            check_has_removed_letters(main)?;
        }
        let storing = Storing { name, settings, batches: &batches, seen, checked: coordinator.checked_names() };
        self.exclusions.check(&storing, &self.topics).await?;
        let batches = coordinator.prepare_sample(batches)?;
        if self.config.routes_table() == Some(name) {
            Shaper::new(self.config.default_settings())?;
            let found = batches.iter().flat_map(|batch| batch.arrays[0].as_string::<i32>()).flatten();
            let mut names: BTreeSet<TableName> = found.filter_map(|name| TableName::parse(name).ok()).collect();
            if let Some(main) = coordinator.main() {
                names.extend(routes::read(main, topics).await?.into_keys());
            }
            let text =
                format!("lists the tables that are made on demand from {from}, of which {} are known", names.len());
            return Ok((names, text));
        }
        let Some((profile, columns)) = coordinator.plan(&batches).await? else {
            return Ok((BTreeSet::new(), format!("{from} has no rows yet; its first one makes the table")));
        };
        let verb = match (coordinator.main(), &coordinator.profile) {
            (None, _) => {
                setup::new_table(settings, &profile, &columns, &State::default()).map(|_| "would be created")?
            }
            (Some(_), None) => "exists, and would be adopted",
            (Some(_), Some(_)) => "exists",
        };
        let columns: Vec<String> = columns.iter().map(|column| format!("{} {}", column.name, column.kind)).collect();
        let reason = settings
            .deletes_reason
            .as_ref()
            .filter(|_| profile.mode == Mode::Upsert)
            .map(|reason| format!(", since {reason}"))
            .unwrap_or_default();
        Ok((
            BTreeSet::new(),
            format!("{verb}, from {from}; {}{reason}; columns {}", profile.describe(), columns.join(", ")),
        ))
    }
}

async fn try_storage(config: &Config, catalog: &Arc<dyn Catalog>, names: &[TableName]) -> Result<((), String)> {
    let mut place: Option<(String, Arc<dyn Store>)> = None;
    for name in names {
        place =
            place.or(catalog.load(name, None).await?.map(|table| (table.metadata.location().to_owned(), table.store)));
    }
    let name = names.first().cloned().unwrap_or_else(|| TableName::new("default", "check"));
    if place.is_none() {
        place = match catalog.planned_location(&name).await {
            // No run would create the made-up table, so the permission to create it is not needed.
            Err(error) if names.is_empty() && error.kind == ErrorKind::Denied => None,
            planned => planned?,
        };
    }
    let Some((location, store)) = place else {
        return Ok(((), format!("not tried: the catalog names no location for table {name} before it exists")));
    };
    let is_s3_tables = config.catalog.properties.get("rest.signing-name").is_some_and(|name| name == "s3tables");
    if is_s3_tables {
        return Ok(((), "not tried: S3 Tables would let no file be deleted again".into()));
    }
    // On disk the probe goes into the nearest directory that exists, so that none has to be made.
    let existing = location
        .strip_prefix("file://")
        .and_then(|path| Path::new(path).ancestors().find(|directory| directory.exists()));
    let probe = format!(
        "{}/frazil-check-{}",
        existing.map_or(location.clone(), |directory| format!("file://{}", directory.display())),
        clock::new_uuid()
    );
    let tried = async {
        store.write(&probe, "check".into()).await?;
        store.read(&probe).await.and(store.delete(&probe).await)
    };
    let remedy =
        if config.catalog.kind == CatalogKind::Rest { "the catalog's warehouse" } else { "`catalog.warehouse`" };
    tried.await.map_err(|error| {
        Error::stop(format!("{error}; check {remedy}, and the storage settings in `catalog.properties`"))
    })?;
    Ok(((), format!("wrote, read and deleted a file for {location}")))
}

pub async fn run_checks(config: Arc<Config>, dump: Option<&Path>, mut findings: Findings) -> Result<()> {
    let source = Input::open(&config, dump, &mut findings).await?;
    let registry = config.registry.as_ref().map(Registry::new).transpose()?;
    if let Some(registry) = &registry {
        findings.tried("schema registry", registry.ping().await.map(|()| ((), "it answers".into())))?;
    }
    let connected = async {
        let catalog = catalog::connect(&config, Access::Existing).await?;
        catalog.list().await.map(|tables| (catalog, format!("{} tables", tables.len())))
    };
    let connected = connected.await.map_err(|error| {
        if error.kind == ErrorKind::Outage { Error::outage(format!("{error}; check `catalog.uri`")) } else { error }
    });
    if let Some(catalog) = findings.tried("catalog", connected)? {
        let routes = route_topics(&config, source.iter().flat_map(|(_, topics)| topics.keys()));
        findings.tried(
            "storage",
            try_storage(&config, &catalog, &routes.keys().take(8).cloned().collect::<Vec<_>>()).await,
        )?;
        if let Some((input, topics)) = source {
            let awaited = match awaited_tables(&config, &*catalog, &topics, dump.is_some()).await {
                Ok(awaited) => awaited,
                Err(error) => findings.tried("settings", Err(error))?.unwrap_or_default(),
            };
            let exclusions = ExclusionCheck::new(&config, input.sampler(), awaited, false)?;
            let checker = Checker { config, catalog, registry, input, topics, exclusions };
            for (name, topics) in &routes {
                let listed = findings.tried(&format!("table {name}"), checker.table(name, topics).await)?;
                for name in listed.iter().flatten() {
                    findings.tried(&format!("table {name}"), checker.table(name, topics).await)?;
                }
                if let Some(tried) = checker.takeover(name, topics).await {
                    findings.tried(&format!("takeover of {name}"), tried)?;
                }
            }
            let Checker { config, catalog, registry, input, topics, .. } = &checker;
            let sample = Sample {
                sampler: input.sampler(),
                registry: registry.as_ref(),
                skips_bad_records: true,
                is_from_end: true,
            };
            for group in &config.transactions.topics {
                findings.tried(
                    &format!("transactions of {group}"),
                    check_group(config, catalog, group, topics, &sample).await,
                )?;
            }
        }
    }
    if findings.failures == 0 {
        Ok(())
    } else {
        Err(Error::stop(format!("{} of the checks failed", findings.failures)))
    }
}
