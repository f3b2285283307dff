//! The commit driver. Every writer stages its change, and only this module commits one.
//!
//! It touches the catalog and the table's storage. It reads the catalog's answer, finds out whether a commit landed,
//! retries after a conflict, and deletes staged files. A staged file is deleted only when the table proves that no
//! commit which names it can land. A change is staged again only when the table shows that no earlier attempt has
//! landed. The driver never rebases a change: the writer stages it anew on the newer parent, or gives it up.

mod attempt;
mod decide;
mod snapshot;
mod staging;
mod together;

use std::collections::BTreeSet;
use std::time::Duration;

use async_trait::async_trait;
use iceberg::{TableRequirement, TableUpdate};
use tokio::time::Instant;

use self::attempt::Attempt;
pub use self::attempt::Landed;
pub use self::decide::{Fate, fate_of_metadata_file};
pub use self::together::{Recorder, commit_together};
use super::Table;
use super::edit::{Edit, NewFile};
use crate::catalog::{Outcome, Response};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::metrics;
use crate::retry::Retries;
use crate::safeguard::Safeguard;

/// After staging for this long, the table is reloaded before anything is sent. Had it moved far meanwhile, it might no
/// longer show that the attempt lost, and the writer's files could not be used again.
const SLOW_STAGING: Duration = Duration::from_millis(500);

pub enum Change {
    Snapshot(Box<Edit>),
    Metadata { requirements: Vec<TableRequirement>, updates: Vec<TableUpdate> },
}

impl From<Edit> for Change {
    fn from(edit: Edit) -> Self {
        Self::Snapshot(Box::new(edit))
    }
}

impl Change {
    /// None where there is nothing to update.
    pub fn metadata(requirements: Vec<TableRequirement>, updates: Vec<TableUpdate>) -> Option<Self> {
        (!updates.is_empty()).then_some(Self::Metadata { requirements, updates })
    }
}

#[async_trait]
pub trait Writer: Send {
    /// The change on top of `table`. It is called again after each conflict, with the table reloaded. None means that
    /// nothing is left to do, or that the work no longer fits the table.
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>>;

    /// The files that it has written. The driver deletes those that no commit can name.
    fn files(&self) -> Vec<&NewFile> {
        Vec::new()
    }
}

pub struct StagedChange<'a> {
    pub table: &'a mut Table,
    pub writer: &'a mut dyn Writer,
}

/// Publishes the changes one after another, each with its own outcome. That is none where its writer had nothing to
/// commit, or gave up.
pub async fn publish(changes: Vec<StagedChange<'_>>) -> Vec<Result<Option<Landed>>> {
    let mut outcomes = Vec::new();
    for StagedChange { table, writer } in changes {
        let mut driver = Driver {
            table,
            unresolved: Vec::new(),
            unneeded: BTreeSet::new(),
            committed: BTreeSet::new(),
            refusal: None,
        };
        let outcome = driver.drive(writer).await;
        let landed = outcome.as_ref().ok().and_then(Option::as_ref);
        if let Some(snapshot) = landed.map(|landed| landed.snapshot_id).filter(|id| *id != 0) {
            let table = &driver.table.name;
            tracing::debug!(%table, snapshot, "table {table}: committed snapshot {snapshot}");
        }
        driver.discard(writer, landed).await;
        outcomes.push(outcome);
    }
    outcomes
}

struct Driver<'a> {
    table: &'a mut Table,
    /// The attempts that may have landed, or still may.
    unresolved: Vec<Attempt>,
    /// The manifests and metadata files of attempts that can never land.
    unneeded: BTreeSet<String>,
    /// The files that landed attempts have added. With a rollback in between, more than one can land.
    committed: BTreeSet<String>,
    /// What the catalog said of the last conflict.
    refusal: Option<Error>,
}

impl Driver<'_> {
    async fn drive(&mut self, writer: &mut dyn Writer) -> Result<Option<Landed>> {
        let mut retries = Retries::for_conflicts();
        self.table.reload_history().await?;
        loop {
            self.table.check_unencrypted()?;
            let staging_started = Instant::now();
            let Some(change) = writer.stage(self.table).await? else { return Ok(None) };
            let is_outdated = staging_started.elapsed() > SLOW_STAGING && self.has_table_moved().await?;
            let (started, is_snapshot) = (Instant::now(), matches!(change, Change::Snapshot(_)));
            let outcome = if is_outdated { Ok(Outcome::Conflict) } else { self.send(change).await };
            if is_snapshot {
                metrics::commit(&self.table.name, started.elapsed(), matches!(outcome, Ok(Outcome::Conflict)));
            }
            let failure = match outcome {
                Ok(Outcome::Committed(landed)) => {
                    // Earlier attempts asserted the same head, so they can no longer land.
                    self.resolve_attempts();
                    return Ok(Some(landed));
                }
                Ok(Outcome::Conflict) => None,
                Ok(Outcome::Unknown(cause)) => Some(Error::outage(format!("a commit's outcome is unknown: {cause}"))),
                Err(error) => Some(error),
            };
            let safeguard = if failure.is_none() { Safeguard::RefusalIsNoProof } else { Safeguard::UnknownOutcome };
            if !safeguard.holds() {
                self.unresolved.clear();
            }
            let may_retry = if failure.is_none() { retries.after_conflict().await } else { Ok(()) };
            let has_moved = match self.has_table_moved().await {
                Ok(has_moved) => has_moved,
                Err(error) => return Err(failure.unwrap_or(error)),
            };
            let last = self.unresolved.last().map(|attempt| attempt.fate(self.table));
            if let Some(landed) = self.resolve_attempts() {
                if let Some(error) = failure {
                    // Nothing else would explain the wait for an answer that never came.
                    let (table, snapshot) = (&self.table.name, landed.snapshot_id);
                    tracing::info!(%table, snapshot, "table {table}: a commit landed despite this: {error}");
                }
                return Ok(Some(landed));
            }
            // Some catalogs refuse a commit that has lost a race, also to another branch, as a bad request. And only
            // its writer can tell whether a change of metadata has landed, by staging it again.
            let may_stage_again = |error: &Error| {
                last == Some(Fate::Lost) || (has_moved && (error.kind == ErrorKind::Stop || !is_snapshot))
            };
            match failure {
                Some(error) if may_stage_again(&error) => {
                    retries.after_conflict().await?;
                    self.table.refresh().await?;
                    if let Some(landed) = self.resolve_attempts() {
                        return Ok(Some(landed));
                    }
                }
                Some(error) => return Err(error),
                None => may_retry.map_err(|error| error.because(self.refusal.take()))?,
            }
            if self.unresolved.iter().any(|attempt| attempt.fate(self.table) == Fate::Unknown) {
                return Err(Error::stale("a commit met a conflict, and the table no longer shows whether it landed"));
            }
        }
    }

    async fn has_table_moved(&mut self) -> Result<bool> {
        let base = self.table.loaded.location.clone();
        self.table.refresh().await?;
        Ok(self.table.loaded.location != base)
    }

    /// Makes one attempt. Unless the catalog confirms it, it is added to `unresolved`.
    async fn send(&mut self, change: Change) -> Result<Outcome<Landed>> {
        let (mut attempt, mut requirements, updates) = match change {
            Change::Snapshot(edit) => self.table.write_snapshot(*edit).await?,
            Change::Metadata { requirements, updates } => (Attempt::default(), requirements, updates),
        };
        let table = &*self.table;
        requirements.extend(table.usual_requirements(&updates));
        let outcome = match table.catalog.commit(&table.name, &table.loaded, requirements, updates).await {
            Ok(Response { outcome: Outcome::Committed(loaded), .. }) => {
                if let Some(list) = attempt.manifests.last() {
                    table.manifests.keep(list, &attempt.landed.contents);
                }
                if let Err(error) = self.table.set_loaded(loaded) {
                    self.unresolved.push(attempt);
                    return Err(error);
                }
                return Ok(Outcome::Committed(attempt.landed));
            }
            Ok(Response { outcome, metadata_file, refusal }) => {
                (attempt.metadata_file, self.refusal) = (metadata_file, refusal);
                Ok(if let Outcome::Unknown(cause) = outcome { Outcome::Unknown(cause) } else { Outcome::Conflict })
            }
            Err(error) => Err(error),
        };
        self.unresolved.push(attempt);
        outcome
    }

    /// Takes out the attempts whose fate the table shows, and returns the one that landed.
    fn resolve_attempts(&mut self) -> Option<Landed> {
        let mut landed = None;
        for attempt in std::mem::take(&mut self.unresolved) {
            match attempt.fate(self.table) {
                Fate::Landed => {
                    self.committed.extend(attempt.landed.edit.added.iter().map(|new| new.file.file_path().to_owned()));
                    landed = Some(attempt.landed);
                }
                Fate::Lost => self.unneeded.extend(attempt.manifests.into_iter().chain(attempt.metadata_file)),
                Fate::Pending | Fate::Unknown => self.unresolved.push(attempt),
            }
        }
        landed
    }

    /// Deletes what no commit can name. A file that stays behind is an orphan, and does no harm.
    async fn discard(self, writer: &mut dyn Writer, landed: Option<&Landed>) {
        let mut unneeded = self.unneeded;
        unneeded.extend(writer.files().into_iter().map(|new| new.file.file_path().to_owned()));
        let edits = self.unresolved.iter().map(|attempt| &attempt.landed).chain(landed).map(|landed| &landed.edit);
        for new in edits.flat_map(|edit| &edit.added) {
            unneeded.remove(new.file.file_path());
        }
        let _ = self.table.delete_files(unneeded.difference(&self.committed).cloned().collect()).await;
    }
}
