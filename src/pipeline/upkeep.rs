//! When a table is maintained during a run.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::publishing::LAST_PATIENCE;
use super::table::TableTask;
use crate::config::DeadLetterTarget;
use crate::error::Result;
use crate::maintain::{Effort, Maintainer};
use crate::observe::Activity;
use crate::retry::Retries;
use crate::table::Table;

/// A table that gets no changes still has snapshots and a changelog that age.
const IDLE_PAUSE: Duration = Duration::from_secs(60);

impl TableTask {
    pub async fn maintain_in_background(self: Arc<Self>, ingested: CancellationToken) {
        let (mut maintainer, mut retries, mut commits) = (None, Retries::new(false), self.commits.subscribe());
        let idle_pause = || {
            let stored = self.main.borrow().as_ref().map(|main| main.settings().clone());
            let settings = &stored.unwrap_or_else(|| self.shared.config.settings_of(&self.name)).maintenance;
            IDLE_PAUSE.min(settings.changelog_retention).min(settings.min_age).max(self.shared.config.commit_interval)
        };
        while ingested.run_until_cancelled(tokio::time::timeout(idle_pause(), commits.changed())).await.is_some() {
            if !self.is_ours() {
                maintainer = None;
                continue;
            }
            let effort = if self.is_catching_up.load(Relaxed) { Effort::Busy } else { Effort::Background };
            // A signal does not wait for a long compaction, whose files become orphans.
            match self.shared.shutdown.run_until_cancelled(self.maintain(&mut maintainer, effort)).await {
                Some(Err(error)) => {
                    maintainer = None;
                    // Failed upkeep costs speed and space, never rows, so it stops nothing.
                    if !retries.allow(&error) || retries.is_worth_reporting(&error) {
                        self.shared.board.stuck(&self.name, Activity::Maintain, &error.at("maintenance"));
                    }
                    ingested.run_until_cancelled(retries.wait()).await;
                }
                _ => {
                    retries.succeeded();
                    self.shared.board.working(&self.name, Activity::Maintain);
                }
            }
        }
    }

    pub async fn maintain_at_end(&self) -> Result<()> {
        let mut retries = Retries::within(LAST_PATIENCE);
        let attempts = async {
            while let Err(error) = self.maintain(&mut None, Effort::Thorough).await {
                retries.after(error).await?;
            }
            Ok(())
        };
        self.shared.shutdown.run_until_cancelled(attempts).await.unwrap_or(Ok(()))
    }

    /// The last commits would otherwise be missing from the owner file. Maintenance reports what keeps it from that.
    pub async fn update_owner_at_end(&self) {
        let Some(mut main) = self.own_table().filter(|_| self.flushes.load(Relaxed) > 0) else { return };
        let update = async {
            let _loading = self.shared.loads.acquire().await;
            main.refresh().await?;
            main.update_owner().await
        };
        if let Ok(Err(error)) = tokio::time::timeout(LAST_PATIENCE / 2, update).await {
            tracing::debug!("table {}: its owner file is not current: {error}", self.name);
        }
    }

    async fn maintain(&self, maintainer: &mut Option<Maintainer>, effort: Effort) -> Result<()> {
        let (shared, config) = (&self.shared, &self.shared.config);
        if maintainer.is_none() {
            *maintainer = self.own_table().map(|main| Maintainer::new(main, self.commit_turn.clone()));
        }
        let (_turn, budget_bytes) = shared.budget.maintenance_turn(shared.table_count()).await;
        if let Some(maintainer) = maintainer {
            maintainer.run(effort, budget_bytes).await?;
            maintainer.rest(shared.snapshot_bytes());
        }
        if let Some(DeadLetterTarget::Table(name)) =
            config.dead_letters.as_ref().filter(|_| shared.has_new_letters.swap(false, Relaxed))
        {
            let settings = config.settings_of(name);
            if let Some(table) = Table::load(&shared.catalog, name, &settings.for_internal_table()).await? {
                Maintainer::new(table, Arc::default()).run(effort, budget_bytes).await?;
            }
        }
        Ok(())
    }
}
