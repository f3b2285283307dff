//! Follows the table of routes, and reports each table that it comes to list.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::channels::Channels;
use super::routes::Found;
use super::table_run::TableRun;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::observe::Activity;
use crate::retry::Retries;
use crate::stored_state::routes;
use crate::table::Table;

pub struct RouteWatcher {
    /// That of the table of routes.
    pub run: Arc<TableRun>,
    pub channels: Arc<Channels>,
    pub catalog: Arc<dyn Catalog>,
    pub found: mpsc::UnboundedSender<Vec<Found>>,
}

impl RouteWatcher {
    /// `rows` is how many the table had when it was last read. It only gains some.
    async fn look(&self, rows: &mut u64) -> Result<()> {
        let (name, config) = (&self.run.name, &self.run.process.config);
        let Some(table) = Table::load(&self.catalog, name, &config.settings_of(name)).await? else { return Ok(()) };
        let now = table.contents().await?.data().map(|file| file.rows()).sum();
        if now != *rows {
            let _ = self.found.send(routes::read(&table, &self.run.topics()).await?.into_iter().collect());
        }
        *rows = now;
        Ok(())
    }

    /// In a run that is meant to end, it ends after the last of this process's commits.
    pub async fn run_until(self, ingested: CancellationToken) -> Result<()> {
        let (process, mut retries, mut rows) = (&self.run.process, Retries::new(self.run.targets.is_some()), 0);
        while !process.shutdown.is_cancelled() {
            let is_last = ingested.is_cancelled();
            match self.look(&mut rows).await {
                Err(error) if retries.allow(&error) => {
                    process.states.stuck(&self.run.name, Activity::Group, &error);
                    process.shutdown.run_until_cancelled(retries.wait()).await;
                    continue;
                }
                outcome => outcome?,
            }
            retries.succeeded();
            self.run.report_working(Activity::Group);
            if is_last {
                break;
            }
            // Other workers' commits wake nobody here.
            let news =
                tokio::time::timeout(process.config.commit_interval, self.channels.has_changes_for_group.notified());
            ingested.run_until_cancelled(news).await;
        }
        Ok(())
    }
}
