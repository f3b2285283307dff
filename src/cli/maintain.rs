//! `frazil maintain`.

use std::sync::Arc;

use super::output::print;
use super::tables::{Unloadable, find_table, knows_rules, load_all};
use crate::config::{Config, DeadLetterTarget, TableSettings};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::{Effort, Maintainer, Work};
use crate::observe::safe_line;
use crate::retry::Retries;
use crate::table::Table;
use crate::table::catalog::{self, Access};
use crate::table::profile::Profile;

pub fn describe(work: &Work, dry_run: bool) -> String {
    let parts = [
        (work.compacted_files, ["compacted", "compact"], "data files"),
        (work.removed_delete_files, ["folded or dropped", "fold or drop"], "delete files"),
        (work.trimmed_files, ["trimmed", "trim"], "changelog files"),
        (work.changed_tags, ["set or removed", "set or remove"], "daily tags"),
        (work.removed_refs, ["removed", "remove"], "outlived branches and tags"),
        (work.expired_snapshots, ["expired", "expire"], "snapshots"),
        (work.deleted_files, ["deleted", "delete"], "files that only those used"),
        (work.orphans.len(), ["removed", "remove"], "orphan files"),
    ];
    let done: Vec<String> = parts
        .iter()
        .filter(|(count, ..)| *count > 0)
        .map(|(count, verb, what)| format!("{} {count} {what}", verb[usize::from(dry_run)]))
        .collect();
    if done.is_empty() {
        "nothing to do".into()
    } else {
        format!("{}{}", if dry_run { "would " } else { "" }, done.join(", "))
    }
}

async fn all_tables(config: &Config) -> Result<(Vec<Table>, Vec<Unloadable>)> {
    let catalog = catalog::connect(config, Access::Existing).await?;
    let rested = async |mut table: Table, _| {
        table.rest(0);
        table
    };
    let (mut tables, unloadable) = load_all(config, &catalog, rested).await?;
    if let Some(DeadLetterTarget::Table(name)) = &config.dead_letters {
        tables.extend(Table::load(&catalog, name, &config.settings_of(name).for_internal_table()).await?);
    }
    Ok((tables, unloadable))
}

async fn maintain_one(config: &Config, mut table: Table, dry_run: bool) -> Result<()> {
    let (name, mut retries, mut note) = (table.name.clone(), Retries::new(true), "");
    if !knows_rules(config, &table)? {
        let mut settings = TableSettings::clone(table.settings());
        let own = &mut settings.maintenance;
        (own.expire, own.orphans, own.trim) = (Some(false), Some(false), false);
        table = table.with_settings(&Arc::new(settings))?;
        note = "; nothing expires, since it does not store its retention yet: pass the sink's --config, or run the sink once";
    }
    let mut maintainer = Maintainer::new(table, Arc::default());
    let work = loop {
        match maintainer.run(if dry_run { Effort::DryRun } else { Effort::Thorough }, config.memory_limit / 8).await {
            // A running sink can delete or replace a file under it.
            Err(error) if error.kind == ErrorKind::Stale && retries.allow(&error) => retries.wait().await,
            work => break work?,
        }
    };
    print(safe_line(&format!("{name}: {}{note}", describe(&work, dry_run))))?;
    if dry_run {
        return work.orphans.iter().try_for_each(|orphan| print(safe_line(&format!("  orphan {orphan}"))));
    }
    if Profile::of(maintainer.table.metadata())?.is_some() {
        super::publish::follow(config, &mut maintainer.table).await?;
    }
    Ok(())
}

pub async fn maintain(config: &Config, name: Option<&str>, dry_run: bool) -> Result<()> {
    let (tables, unloadable) = match name {
        Some(name) => (vec![find_table(config, name).await?], Vec::new()),
        None => all_tables(config).await?,
    };
    let mut failed = Vec::new();
    for Unloadable { table, error } in unloadable {
        tracing::error!("table {table} cannot be loaded: {error}");
        failed.push(ErrorKind::Stop);
    }
    for table in tables {
        let name = table.name.clone();
        if let Err(error) = maintain_one(config, table, dry_run).await {
            tracing::error!("table {name}: {error}");
            failed.push(error.kind);
        }
    }
    failed.first().map_or(Ok(()), |kind| {
        Err(Error::new(*kind, format!("maintenance failed for {} of the tables, as the log says", failed.len())))
    })
}
