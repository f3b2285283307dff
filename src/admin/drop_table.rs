//! Drops a table, with all that Frazil keeps for it.
//!
//! The main table's catalog entry goes last, so the command can be repeated after a kill.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::abandoned::STATE_SUFFIXES;
use crate::config::{Config, INTERNAL_NAMESPACE, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::forget::{check_may_delete, foreign_refs};
use crate::maintain::{Work, purge, remove};
use crate::observe::{Health, Report, TableStates};
use crate::publish::Mirrors;
use crate::query::{find_own_table, load_all};
use crate::retry::Retries;
use crate::stored_state::points;
use crate::table::Table;
use crate::table::profile::{self, Profile};
use crate::{changelog, clock, dead_letters};

/// A worker writes its reports more often than this.
const REPORT_AGE_MS: i64 = 60_000;

/// What dropping a table would remove.
pub struct DropPlan {
    pub main: Table,
    pub internal: Vec<Table>,
    /// Its topics that feed no other table. Their dead letters go.
    pub own_topics: BTreeSet<String>,
    /// The others.
    pub shared_topics: BTreeSet<String>,
    /// A topic from which a run with these settings would make the table again.
    pub remade_from: Option<String>,
    pub keeps_files: bool,
    /// Whether another writer made the table.
    pub is_adopted: bool,
    /// The branches and tags that are not Frazil's.
    pub foreign_refs: Vec<String>,
    pub has_erased_keys: bool,
}

/// A table that waits counts as stopped, but its worker still writes its changelog.
fn shows_a_worker(report: &Report, now_ms: i64) -> bool {
    (report.state != Health::Stopped || report.cause.is_some()) && now_ms - report.written_ms < REPORT_AGE_MS
}

fn check_no_worker(config: &Config, name: &TableName) -> Result<()> {
    let (text, now_ms) = (name.to_string(), clock::now_ms());
    let reports = TableStates::reports(&config.state_dir)?;
    if reports.iter().any(|report| report.table == text && shows_a_worker(report, now_ms)) {
        return Err(Error::stop(format!(
            "a worker is running table {name}, or was within the last minute; take the table out of its settings, or stop it"
        )));
    }
    Ok(())
}

/// Each branch has its own.
async fn internal_tables(main: &Table) -> Result<Vec<Table>> {
    let branches = main.loaded().refs.iter().filter(|(_, own)| own.is_branch()).map(|(name, _)| name.as_str());
    let mut names = BTreeSet::new();
    for branch in branches.chain(["main", main.branch()]) {
        names.insert(changelog::internal_name(main, branch, ""));
        names.extend(STATE_SUFFIXES.map(|suffix| changelog::internal_name(main, branch, suffix)));
    }
    let (settings, mut tables) = (main.settings().for_internal_table(), Vec::new());
    for name in &names {
        tables.extend(Table::load(main.catalog(), name, &settings).await?);
    }
    Ok(tables)
}

/// Fails if another name in the catalog stands for one of these tables, and would be left without files.
async fn check_no_second_name(main: &Table, internal: &[Table]) -> Result<()> {
    let catalog = main.catalog();
    let names = catalog.list().await?;
    for names in names.chunks(8) {
        let loaded = futures::future::join_all(names.iter().map(|name| catalog.load(name, None))).await;
        for (name, loaded) in names.iter().zip(loaded) {
            let uuid = match loaded {
                Ok(Some(other)) => other.metadata.uuid(),
                Err(error) if error.kind == ErrorKind::Outage => return Err(error),
                // A shared catalog has tables that are not ours to read.
                _ => continue,
            };
            let mut tables = internal.iter().chain([main]);
            if let Some(table) = tables.find(|own| own.metadata().uuid() == uuid && own.name != *name) {
                return Err(Error::stop(format!(
                    "table {} is also registered as {name}, with the same files; drop one entry with an engine, without purging",
                    table.name
                )));
            }
        }
    }
    Ok(())
}

/// Those of its topics that another table has, or may have.
async fn shared_topics(config: &Config, main: &Table, topics: &BTreeSet<String>) -> Result<BTreeSet<String>> {
    let topics_of = async |table: Table, own: Profile| (table.name.clone(), own.topics);
    let (tables, unloadable) = load_all(config, main.catalog(), topics_of).await?;
    let is_shared = |topic: &&String| {
        // A routed record may name a table that does not exist yet.
        main.settings().shaping.route.is_some()
            || !unloadable.is_empty()
            || config.tables_fed_by(topic).iter().any(|name| *name != main.name)
            || tables.iter().any(|(name, topics)| *name != main.name && topics.contains(*topic))
    };
    Ok(topics.iter().filter(is_shared).cloned().collect())
}

fn remade_from(config: &Config, name: &TableName, profile: &Profile) -> Option<String> {
    let leads_here = |topic: &String| {
        // The table of routes goes on listing a table that was made on demand.
        let is_route = |own: &TableName| config.routes_table() == Some(own) && profile.topics.contains(topic);
        config.wants(topic) && config.tables_for(topic).iter().any(|own| own == name || is_route(own))
    };
    profile.topics.iter().cloned().chain(config.listed_topics()).find(leads_here)
}

/// Changes nothing, and fails for a table that may not be dropped.
pub async fn plan_drop(config: &Config, text: &str) -> Result<DropPlan> {
    let (mut main, profile) = find_own_table(config, text).await?;
    let name = main.name.clone();
    if name.namespace == INTERNAL_NAMESPACE {
        return Err(Error::bad_setting(format!("{name} is an internal table; name a main table")));
    }
    if !remove::has_begun(&main) {
        main.check_owner().await.map_err(|error| error.at(format_args!("table {name}")))?;
    }
    check_no_worker(config, &name)?;
    let (internal, shared_topics) =
        (internal_tables(&main).await?, shared_topics(config, &main, &profile.topics).await?);
    check_no_second_name(&main, &internal).await?;
    Ok(DropPlan {
        own_topics: &profile.topics - &shared_topics,
        remade_from: remade_from(config, &name, &profile),
        keeps_files: check_may_delete(&main).is_err(),
        is_adopted: main.property(profile::CREATED) != Some(true),
        foreign_refs: foreign_refs(&main).map(|(name, _)| name.clone()).collect(),
        has_erased_keys: main.property::<i64>(profile::ERASURES).is_some(),
        main,
        internal,
        shared_topics,
    })
}

/// A worker with another state directory shows only by its commits.
async fn check_unchanged(plan: &DropPlan) -> Result<()> {
    for table in plan.internal.iter().chain([&plan.main]) {
        let mut now = table.clone();
        now.refresh().await?;
        if now.loaded().location != table.loaded().location {
            return Err(Error::stop(format!("something has just written to {}; stop that first", table.name)));
        }
    }
    Ok(())
}

/// Takes the table out of those that it shares with others, which their workers go on writing.
async fn leave_shared_tables(config: &Config, plan: &DropPlan) -> Result<()> {
    let catalog = plan.main.catalog();
    if let Some(mut table) = points::load(catalog, &config.settings_of(&points::name())).await? {
        points::forget_table(&mut table, &plan.main.name).await?;
    }
    if !plan.own_topics.is_empty()
        && let Some(mut table) = dead_letters::load_table(config, catalog).await?
    {
        let name = &table.name.clone();
        table.check_owner().await.map_err(|error| error.at(name))?;
        let deleted = purge::delete_dead_letters(&mut table, &plan.own_topics, &mut Work::default()).await;
        deleted.map_err(|error| error.at(name))?;
    }
    Ok(())
}

async fn remove_all(config: &Arc<Config>, plan: &mut DropPlan) -> Result<()> {
    let mut retries = Retries::for_conflicts();
    while let Err(error) = leave_shared_tables(config, plan).await {
        if error.kind != ErrorKind::Stale {
            return Err(error);
        }
        retries.after_conflict().await.map_err(|endless| endless.because(Some(error)))?;
    }
    for table in &mut plan.internal {
        remove::remove_table(table).await?;
    }
    let main = &mut plan.main;
    remove::delete_contents(main).await?;
    let _ = std::fs::remove_dir_all(crate::materialize::index_directory(&config.state_dir, main.metadata().uuid()));
    TableStates::new(Some(&config.state_dir)).forget(&main.name);
    // This comes late, since a mirror may be the table's own catalog.
    Mirrors::new(config.clone()).remove(main).await?;
    remove::drop_entry(main).await
}

pub async fn drop_table(config: &Arc<Config>, plan: &mut DropPlan) -> Result<()> {
    let name = plan.main.name.clone();
    // The user may have taken long to answer.
    check_no_worker(config, &name)?;
    check_unchanged(plan).await?;
    plan.own_topics = &plan.own_topics - &shared_topics(config, &plan.main, &plan.own_topics).await?;
    if !remove::has_begun(&plan.main) {
        for table in &mut plan.internal {
            let name = table.name.clone();
            remove::check(table).await.map_err(|error| error.at(format_args!("table {name}")))?;
        }
    }
    remove::begin(&mut plan.main).await.map_err(|error| error.at(format_args!("table {name}")))?;
    let removed = remove_all(config, plan).await;
    removed.map_err(|error| error.at(format_args!("table {name} is only partly dropped, so repeat the command")))
}
