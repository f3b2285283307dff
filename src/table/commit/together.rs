//! Commits snapshots to several tables in one atomic request.

use async_trait::async_trait;
use futures::future::try_join_all;
use tokio::time::Instant;

use super::attempt::{Attempt, Landed};
use super::decide::Fate;
use crate::catalog::{Outcome, TableCommit};
use crate::error::Result;
use crate::observe::metrics;
use crate::retry::Retries;
use crate::storage::CONCURRENT_FILES;
use crate::table::Table;
use crate::table::edit::Edit;

/// Writes to one more table, in the same commit, what it needs the others' new snapshots for.
#[async_trait]
pub trait Recorder: Send {
    /// It gets the id and the sequence number of each new snapshot. None gives the whole commit up.
    async fn stage(&mut self, table: &Table, snapshots: &[(i64, i64)]) -> Result<Option<Edit>>;
}

struct Driver<'a, 'b> {
    /// The recorder's table is the last.
    tables: Vec<&'b mut Table>,
    edits: &'a [Edit],
    /// The requests that may have landed, or still may, each with an attempt for every table.
    unresolved: Vec<Vec<Attempt>>,
    unneeded: Vec<(usize, String)>,
}

/// Commits each edit only if all those tables are still as loaded. Otherwise it gives none, and discards their files.
pub async fn commit_together(
    changes: Vec<(&mut Table, Edit)>,
    record: &mut Table,
    recorder: &mut dyn Recorder,
) -> Result<Option<Vec<Landed>>> {
    let (mut tables, edits): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
    tables.push(record);
    let mut driver = Driver { tables, edits: &edits, unresolved: Vec::new(), unneeded: Vec::new() };
    let outcome = driver.drive(recorder).await;
    if !matches!(outcome, Ok(Some(_))) && driver.unresolved.is_empty() {
        for (at, edit) in edits.iter().enumerate() {
            driver.unneeded.extend(edit.added.iter().map(|new| (at, new.file.file_path().to_owned())));
        }
    }
    for (at, table) in driver.tables.iter().enumerate() {
        let own = driver.unneeded.iter().filter(|(own, _)| *own == at).map(|(_, path)| path.clone());
        // What is left is an orphan.
        let _ = table.delete_files(own.collect()).await;
    }
    outcome
}

impl Driver<'_, '_> {
    async fn drive(&mut self, recorder: &mut dyn Recorder) -> Result<Option<Vec<Landed>>> {
        let bases: Vec<_> = self.tables[..self.edits.len()].iter().map(|table| table.version()).collect();
        let (mut retries, mut failure) = (Retries::for_conflicts(), None);
        loop {
            for tables in self.tables.chunks_mut(CONCURRENT_FILES) {
                let refreshed = try_join_all(Vec::from_iter(tables.iter_mut().map(|table| table.refresh()))).await;
                refreshed.map_err(|error| failure.clone().unwrap_or(error))?;
            }
            if let Some(landed) = self.resolve() {
                return Ok(Some(landed));
            }
            if self.tables.iter().zip(&bases).any(|(table, base)| table.version() != *base) {
                return Ok(None);
            }
            if let Some(error) = failure {
                return Err(error);
            }
            match self.send(recorder).await {
                Ok(None) => return Ok(None),
                Ok(Some(Outcome::Committed(landed))) => return Ok(Some(landed)),
                Ok(Some(Outcome::Conflict)) => failure = retries.after_conflict().await.err(),
                Ok(Some(unknown)) => failure = unknown.landed().err(),
                Err(error) => failure = Some(error),
            }
        }
    }

    /// Makes one attempt. Unless the catalog confirms it, it is added to `unresolved`.
    async fn send(&mut self, recorder: &mut dyn Recorder) -> Result<Option<Outcome<Vec<Landed>>>> {
        let (started, mut written) = (Instant::now(), Vec::new());
        for (tables, edits) in self.tables.chunks(CONCURRENT_FILES).zip(self.edits.chunks(CONCURRENT_FILES)) {
            tables.iter().try_for_each(|table| table.check_unencrypted())?;
            let writes = tables.iter().zip(edits).map(|(table, edit)| table.write_snapshot(edit.clone()));
            written.extend(try_join_all(Vec::from_iter(writes)).await?);
        }
        let record = &*self.tables[self.edits.len()];
        let snapshots = Vec::from_iter(written.iter().map(|(own, ..)| (own.landed.snapshot_id, own.landed.sequence)));
        let Some(edit) = recorder.stage(record, &snapshots).await? else {
            self.discard(written.into_iter().map(|(attempt, ..)| attempt).collect());
            return Ok(None);
        };
        written.push(record.write_snapshot(edit).await?);
        let (mut attempts, mut commits) = (Vec::new(), Vec::new());
        for (table, (attempt, mut requirements, updates)) in self.tables.iter().zip(written) {
            requirements.extend(table.usual_requirements(&updates));
            commits.push(TableCommit { name: &table.name, base: &table.loaded, requirements, updates });
            attempts.push(attempt);
        }
        let answer = record.catalog.commit_together(commits).await;
        let is_conflict = matches!(answer, Ok((Outcome::Conflict, _)));
        for table in &self.tables[..self.edits.len()] {
            metrics::commit(&table.name, started.elapsed(), is_conflict);
        }
        for (attempt, file) in attempts.iter_mut().zip(answer.iter().flat_map(|(_, files)| files)) {
            attempt.metadata_file = Some(file.clone());
        }
        self.unresolved.push(attempts);
        let loaded = match answer?.0 {
            Outcome::Committed(loaded) => loaded,
            Outcome::Conflict => return Ok(Some(Outcome::Conflict)),
            Outcome::Unknown(cause) => return Ok(Some(Outcome::Unknown(cause))),
        };
        let mut loaded = loaded.into_iter();
        for (table, attempt) in self.tables.iter_mut().zip(self.unresolved.last().into_iter().flatten()) {
            if let Some(list) = attempt.manifests.last() {
                table.manifests.keep(list, &attempt.landed.contents);
            }
            match loaded.next() {
                Some(loaded) => table.set_loaded(loaded)?,
                None => table.refresh().await?,
            }
        }
        let landed = self.unresolved.pop().into_iter().flatten().map(|attempt| attempt.landed).collect();
        self.resolve();
        Ok(Some(Outcome::Committed(landed)))
    }

    /// One table's evidence holds for all, since they land together. Returns the request that has landed.
    fn resolve(&mut self) -> Option<Vec<Landed>> {
        let mut landed = None;
        for attempts in std::mem::take(&mut self.unresolved) {
            let fates: Vec<Fate> = attempts.iter().zip(&self.tables).map(|(own, table)| own.fate(table)).collect();
            if fates.contains(&Fate::Landed) {
                landed = Some(attempts.into_iter().map(|attempt| attempt.landed).collect());
            } else if fates.contains(&Fate::Lost) {
                self.discard(attempts);
            } else {
                self.unresolved.push(attempts);
            }
        }
        landed
    }

    /// The recorder's files are written anew for each attempt, and the others' are not.
    fn discard(&mut self, attempts: Vec<Attempt>) {
        for (at, attempt) in attempts.into_iter().enumerate() {
            let added = attempt.landed.edit.added.iter().filter(|_| at == self.edits.len());
            let added: Vec<String> = added.map(|new| new.file.file_path().to_owned()).collect();
            let paths = attempt.manifests.into_iter().chain(attempt.metadata_file).chain(added);
            self.unneeded.extend(paths.map(|path| (at, path)));
        }
    }
}
