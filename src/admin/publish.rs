//! Publishes a table once, outside a run.

use std::sync::Arc;

use crate::config::{Config, PublishFormat};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::Maintainer;
use crate::publish::{self, Mirrors, Progress, Publisher};
use crate::query::find_table;
use crate::retry::Retries;
use crate::table::Table;
use crate::table::profile::Profile;

async fn catch_up(config: &Config, publisher: &mut Publisher, table: &mut Table) -> Result<()> {
    let Progress::Misfits(files) = publisher.catch_up(table).await? else { return Ok(()) };
    if Profile::of(table.metadata())?.is_none() {
        return Err(Error::stop(format!(
            "{} of its files, such as {}, have columns under other names or types than the table has now, or lack one \
             that Iceberg fills in; rewrite {} files with an engine",
            files.len(),
            files.first().map_or("", |entry| entry.path()),
            if table.is_translated() { "the original table's" } else { "its" }
        )));
    }
    let mut maintainer = Maintainer::new(table.clone(), Arc::default());
    maintainer.conform(&files, config.memory_limit / 8).await?;
    Err(Error::stale("its files from before a change of columns could not all be rewritten"))
}

async fn publish_once(config: &Config, table: &mut Table, format: PublishFormat) -> Result<()> {
    let mut publisher = Publisher::new(format);
    catch_up(config, &mut publisher, table).await?;
    if publisher.adopt_copies(table).await? > 0 {
        catch_up(config, &mut publisher, table).await?;
    }
    // Versions whose snapshots others have expired go now.
    publish::before_expiry(table, Default::default()).await?;
    publish::after_expiry(table, &[]).await
}

pub async fn publish_as(config: &Config, table: &mut Table, format: PublishFormat) -> Result<()> {
    let mut retries = Retries::new(true);
    while let Err(error) = publish_once(config, table, format).await {
        if error.kind != ErrorKind::Stale || !retries.allow(&error) {
            return Err(error.at(format!("table {} cannot be published as {format}", table.name)));
        }
        retries.wait().await;
    }
    Ok(())
}

pub async fn find_table_to_publish(config: &Config, name: &str) -> Result<Table> {
    let mut table = find_table(config, name).await?;
    if table.branch() != "main" {
        return Err(Error::bad_setting("only the branch \"main\" can be published"));
    }
    table.check_owner().await.map_err(|error| error.at(format_args!("table {}", table.name)))?;
    if table.head().is_none() {
        return Err(Error::stop(format!("table {} has no snapshot to publish yet", table.name)));
    }
    Ok(table)
}

/// Publishes and mirrors one of Frazil's tables as its settings say, after a command has committed to it.
///
/// One format that fails does not hold back the other, nor the mirrors.
pub async fn follow(config: &Config, table: &mut Table) -> Result<()> {
    let mut outcome = Ok(());
    for format in table.settings().publish.clone().into_iter().rev() {
        outcome = outcome.and(publish_as(config, table, format).await);
    }
    let mirrored = Mirrors::new(Arc::new(config.clone())).update(table).await;
    outcome.and(mirrored).and(table.update_owner().await)
}
