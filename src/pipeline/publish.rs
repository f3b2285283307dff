//! When a table is published and mirrored during a run.
//!
//! A failure here never holds up rows, but one that lasts to the end fails the run.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::channels::Channels;
use super::table_run::{FINAL_TIMEOUT, TableRun};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::Maintainer;
use crate::observe::Activity;
use crate::publish::{Mirrors, Progress, Publisher};
use crate::retry::Retries;
use crate::table::Table;

/// Adopting Hudi's copies is a commit. It closes the instant of files still being written, which then need copies too.
const ADOPTION_PAUSE: Duration = Duration::from_secs(60);
/// The wait after a failure that only an operator can fix.
const STOPPED_PAUSE: Duration = Duration::from_secs(60);
const REWRITE_TRIES: usize = 3;

pub struct Publishing {
    table: Table,
    publishers: Vec<Publisher>,
    adopted: Option<Instant>,
}

#[derive(Clone)]
pub struct PublishStage {
    pub run: Arc<TableRun>,
    pub channels: Arc<Channels>,
    pub mirrors: Arc<Mirrors>,
}

impl PublishStage {
    fn publishes(&self) -> bool {
        !self.run.process.config.settings_of(&self.run.name).publish.is_empty() || self.mirrors.lists(&self.run.name)
    }

    /// Returns the publishers' state, for `finish` to reuse.
    pub async fn run_until(self, written: CancellationToken) -> Option<Publishing> {
        if !self.publishes() {
            return None;
        }
        let (mut publishing, mut retries, mut commits) =
            (None, Retries::new(false), self.channels.publishing_is_due.subscribe());
        // Maintenance and other processes wake nobody here.
        let poll = self.run.process.config.commit_interval.max(Duration::from_secs(1));
        while written.run_until_cancelled(tokio::time::timeout(poll, commits.changed())).await.is_some() {
            if !self.run.is_ours() {
                publishing = None;
                continue;
            }
            // Cancelling is as safe as a crash, and keeps a store that hangs from holding up the run's end.
            match written.run_until_cancelled(self.publish(&mut publishing, ADOPTION_PAUSE)).await {
                Some(Err(error)) => {
                    if !retries.allow(&error) || retries.is_worth_reporting(&error) {
                        self.run.process.states.stuck(&self.run.name, Activity::Publish, &error);
                    }
                    if matches!(error.kind, ErrorKind::Stop | ErrorKind::BadSetting) {
                        written.run_until_cancelled(tokio::time::sleep(STOPPED_PAUSE)).await;
                    } else {
                        written.run_until_cancelled(retries.wait()).await;
                    }
                }
                Some(Ok(())) => {
                    retries.succeeded();
                    self.run.report_working(Activity::Publish);
                }
                None => {}
            }
        }
        publishing
    }

    pub async fn finish(&self, publishing: &mut Option<Publishing>) -> Result<()> {
        if !self.publishes() || !(self.run.is_ours() || self.run.targets.is_some()) {
            return Ok(());
        }
        let mut retries = Retries::within(FINAL_TIMEOUT);
        let attempts = async {
            while let Err(error) = self.publish(publishing, Duration::ZERO).await {
                retries.after(error).await?;
            }
            Ok(())
        };
        let deadline = async {
            self.run.process.shutdown.cancelled().await;
            tokio::time::sleep(FINAL_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            outcome = attempts => outcome,
            () = deadline => Err(Error::outage("publishing was interrupted")),
        }
    }

    /// One format that fails does not hold back the other, nor the mirrors.
    async fn publish(&self, publishing: &mut Option<Publishing>, adoption_pause: Duration) -> Result<()> {
        let Some(main) = self.channels.own_table() else { return Ok(()) };
        publishing.take_if(|known| known.table.metadata().uuid() != main.metadata().uuid());
        let Publishing { table, publishers, adopted } = publishing.get_or_insert_with(|| Publishing {
            publishers: main.settings().publish.iter().copied().map(Publisher::new).collect(),
            table: main,
            adopted: None,
        });
        table.refresh().await.map_err(|error| error.at("publishing"))?;
        let adopts = adopted.is_none_or(|last| last.elapsed() >= adoption_pause);
        let mut outcome = Ok(());
        // Hudi goes first, since its adoptions are snapshots that Delta Lake has to follow.
        for publisher in publishers.iter_mut().rev() {
            let place = format!("publishing as {}", publisher.format);
            let published = self.publish_one(publisher, table, adopts).await;
            if matches!(published, Ok(true)) {
                *adopted = Some(Instant::now());
            }
            outcome = outcome.and(published.map(drop).map_err(|error| error.at(place)));
        }
        let mirrored = self.mirrors.update(table).await;
        table.release_history(self.run.process.snapshot_bytes());
        outcome.and(mirrored)
    }

    /// Returns whether the table adopted copies.
    async fn publish_one(&self, publisher: &mut Publisher, table: &mut Table, adopts: bool) -> Result<bool> {
        let mut rewrites = 0;
        while let Progress::Misfits(files) = publisher.catch_up(table).await? {
            rewrites += 1;
            if rewrites > REWRITE_TRIES {
                return Err(Error::stop(format!("{} files from before a change of columns are left", files.len())));
            }
            let (_permit, budget_bytes) =
                self.run.process.budget.maintenance_permit(self.run.process.router.table_count()).await;
            Maintainer::new(table.clone(), self.channels.commit_lock.clone()).conform(&files, budget_bytes).await?;
            table.refresh().await?;
        }
        if !adopts || !publisher.has_copies_to_adopt(table).await? {
            return Ok(false);
        }
        let lock = self.channels.commit_lock.lock().await;
        table.refresh().await?;
        publisher.adopt_copies(table).await?;
        drop(lock);
        publisher.catch_up(table).await.map(|_| true)
    }
}
