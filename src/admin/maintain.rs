//! Maintains tables once, outside a run.

use std::sync::Arc;

use super::target::knows_rules;
use crate::catalog::{self, Access};
use crate::change::Shard;
use crate::config::{Config, DeadLetterTarget, TableName, TableSettings};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::{Effort, Maintainer, Work};
use crate::query::{Unloadable, find_table, load_all};
use crate::retry::Retries;
use crate::table::Table;
use crate::table::profile::Profile;

async fn all_tables(config: &Config) -> Result<(Vec<Table>, Vec<Unloadable>)> {
    let catalog = catalog::connect(config, Access::Existing).await?;
    let released = async |mut table: Table, _| {
        table.release_history(0);
        table
    };
    let (mut tables, unloadable) = load_all(config, &catalog, released).await?;
    if let Some(DeadLetterTarget::Table(name)) = &config.dead_letters {
        tables.extend(Table::load(&catalog, name, &config.settings_of(name).for_internal_table()).await?);
    }
    Ok((tables, unloadable))
}

pub struct Maintained {
    pub table: TableName,
    pub work: Work,
    /// Without its retention nothing may expire.
    pub knows_retention: bool,
}

type OnMaintained<'a> = &'a dyn Fn(&Maintained) -> Result<()>;

async fn maintain_one(
    config: &Config,
    mut table: Table,
    shard: Shard,
    dry_run: bool,
    report: OnMaintained<'_>,
) -> Result<()> {
    let (name, mut retries, knows_retention) = (table.name.clone(), Retries::new(true), knows_rules(config, &table)?);
    if !knows_retention {
        let mut settings = TableSettings::clone(table.settings());
        let own = &mut settings.maintenance;
        (own.expire, own.orphans, own.trim) = (Some(false), Some(false), false);
        table = table.with_settings(&Arc::new(settings))?;
    }
    let mut maintainer = Maintainer::new(table, Arc::default()).with_state_dir(&config.state_dir).with_shard(shard);
    let work = loop {
        match maintainer.run(if dry_run { Effort::DryRun } else { Effort::Thorough }, config.memory_limit / 8).await {
            // A running sink can delete or replace a file under it.
            Err(error) if error.kind == ErrorKind::Stale && retries.allow(&error) => retries.wait().await,
            work => break work?,
        }
    };
    report(&Maintained { table: name, work, knows_retention })?;
    if !dry_run && Profile::of(maintainer.table.metadata())?.is_some() {
        super::publish::follow(config, &mut maintainer.table).await?;
    }
    Ok(())
}

pub async fn maintain_tables(
    config: &Config,
    name: Option<&str>,
    shard: Shard,
    dry_run: bool,
    report: OnMaintained<'_>,
) -> Result<()> {
    let (tables, unloadable) = match name {
        Some(name) => (vec![find_table(config, name).await?], Vec::new()),
        None => all_tables(config).await?,
    };
    let mut failed = Vec::new();
    for Unloadable { table, error } in unloadable {
        tracing::error!(%table, "table {table} cannot be loaded: {error}");
        failed.push(ErrorKind::Stop);
    }
    for table in tables {
        let name = table.name.clone();
        if let Err(error) = maintain_one(config, table, shard, dry_run, report).await {
            tracing::error!(table = %name, "table {name}: {error}");
            failed.push(error.kind);
        }
    }
    failed.first().map_or(Ok(()), |kind| {
        Err(Error::new(*kind, format!("maintenance failed for {} of the tables, as the log says", failed.len())))
    })
}
