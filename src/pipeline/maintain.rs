//! When a table is maintained during a run.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::channels::Channels;
use super::table_run::{FINAL_TIMEOUT, TableRun};
use crate::catalog::Catalog;
use crate::config::DeadLetterTarget;
use crate::error::Result;
use crate::maintain::{Effort, Maintainer};
use crate::observe::Activity;
use crate::retry::Retries;
use crate::table::Table;

/// A table that gets no changes still has snapshots and a changelog that age.
const IDLE_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct MaintainStage {
    pub run: Arc<TableRun>,
    pub channels: Arc<Channels>,
    pub catalog: Arc<dyn Catalog>,
    /// Set by any table's flush. The table that sees it first maintains the dead letters' table too.
    pub has_new_dead_letters: Arc<AtomicBool>,
}

impl MaintainStage {
    pub async fn run_until(self, ingested: CancellationToken) {
        let (mut maintainer, mut retries, mut commits) =
            (None, Retries::new(false), self.channels.maintenance_is_due.subscribe());
        let idle_pause = || {
            let stored = self.channels.main.borrow().as_ref().map(|main| main.settings().clone());
            let settings = &stored.unwrap_or_else(|| self.run.process.config.settings_of(&self.run.name)).maintenance;
            IDLE_PAUSE
                .min(settings.changelog_retention)
                .min(settings.min_age)
                .max(self.run.process.config.commit_interval)
        };
        while ingested.run_until_cancelled(tokio::time::timeout(idle_pause(), commits.changed())).await.is_some() {
            if !self.run.is_ours() {
                maintainer = None;
                continue;
            }
            let effort = if self.channels.is_catching_up.load(Relaxed) { Effort::Busy } else { Effort::Background };
            // A signal does not wait for a long compaction, whose files become orphans.
            match self.run.process.shutdown.run_until_cancelled(self.maintain(&mut maintainer, effort)).await {
                Some(Err(error)) => {
                    maintainer = None;
                    // Failed maintenance costs speed and space, never rows, so it stops nothing.
                    if !retries.allow(&error) || retries.is_worth_reporting(&error) {
                        self.run.process.states.stuck(&self.run.name, Activity::Maintain, &error.at("maintenance"));
                    }
                    ingested.run_until_cancelled(retries.wait()).await;
                }
                Some(Ok(())) => {
                    retries.succeeded();
                    self.run.report_working(Activity::Maintain);
                }
                None => {}
            }
        }
    }

    pub async fn finish(&self) -> Result<()> {
        let mut retries = Retries::within(FINAL_TIMEOUT);
        let attempts = async {
            while let Err(error) = self.maintain(&mut None, Effort::Thorough).await {
                retries.after(error).await?;
            }
            Ok(())
        };
        self.run.process.shutdown.run_until_cancelled(attempts).await.unwrap_or(Ok(()))
    }

    /// Records the run's last commit in the owner file. A failure is only logged, since maintenance reports its cause.
    pub async fn update_owner(&self) {
        let Some(mut main) = self.channels.own_table().filter(|_| self.channels.flush_count() > 0) else { return };
        let update = async {
            let _loading = self.run.process.budget.loads.acquire().await;
            main.refresh().await?;
            main.update_owner().await
        };
        if let Ok(Err(error)) = tokio::time::timeout(FINAL_TIMEOUT / 2, update).await {
            tracing::debug!(table = %self.run.name, "table {}: its owner file is not current: {error}", self.run.name);
        }
    }

    async fn maintain(&self, maintainer: &mut Option<Maintainer>, effort: Effort) -> Result<()> {
        let (process, config) = (&self.run.process, &self.run.process.config);
        if maintainer.is_none() {
            *maintainer = self
                .channels
                .own_table()
                .map(|main| Maintainer::new(main, self.channels.commit_lock.clone()).with_state_dir(&config.state_dir));
        }
        let (_permit, budget_bytes) = process.budget.maintenance_permit(process.router.table_count()).await;
        if let Some(maintainer) = maintainer {
            maintainer.run(effort, budget_bytes).await?;
            maintainer.release_history(process.snapshot_bytes());
        }
        if let Some(DeadLetterTarget::Table(name)) =
            config.dead_letters.as_ref().filter(|_| self.has_new_dead_letters.swap(false, Relaxed))
        {
            let settings = config.settings_of(name);
            if let Some(table) = Table::load(&self.catalog, name, &settings.for_internal_table()).await? {
                Maintainer::new(table, Arc::default()).run(effort, budget_bytes).await?;
            }
        }
        Ok(())
    }
}
