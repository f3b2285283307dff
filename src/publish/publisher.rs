//! Brings one format's log up to a table's current snapshot.

use std::sync::Arc;

use async_trait::async_trait;

use super::convert::convert;
use super::delta::DeltaLog;
use super::fit::{self, Fitness};
use super::hudi::Timeline;
use super::target::{PublishedSnapshot, Target, pending};
use crate::config::PublishFormat;
use crate::error::{Error, Result};
use crate::retry::Retries;
use crate::table::{Change, Entry, Table, Writer};

pub enum Progress {
    Current,
    /// The current snapshot has to wait until these files are written again with the table's schema.
    Misfits(Vec<Arc<Entry>>),
}

enum Log {
    Delta(Box<DeltaLog>),
    Hudi(Box<Timeline>),
}

impl Log {
    async fn open(table: &Table, format: PublishFormat) -> Result<Self> {
        Ok(match format {
            PublishFormat::Delta => Self::Delta(Box::new(DeltaLog::open(table).await?)),
            PublishFormat::Hudi => Self::Hudi(Box::new(Timeline::open(table).await?)),
        })
    }

    fn published(&self) -> Option<&PublishedSnapshot> {
        match self {
            Self::Delta(log) => log.published(),
            Self::Hudi(timeline) => timeline.published(),
        }
    }

    /// Returns false where the log was not as it is known here. After that, or an error, it must be opened again.
    async fn append(&mut self, table: &Table, target: &Target) -> Result<bool> {
        match self {
            Self::Delta(log) => log.append(table, target).await,
            Self::Hudi(timeline) => timeline.append(table, target).await,
        }
    }
}

async fn append_converted(table: &Table, timeline: &mut Timeline, mut target: Target) -> Result<bool> {
    fit::check_columns(PublishFormat::Hudi, &target.columns).map_err(Error::stop)?;
    convert(table, timeline, &mut target).await?;
    let is_appended = timeline.append(table, &target).await?;
    // Otherwise a stored plan may still need them, and orphan removal gets them.
    if is_appended {
        let _ = table.delete_files(target.converted.into_values().collect()).await;
    }
    Ok(is_appended)
}

pub struct Publisher {
    pub format: PublishFormat,
    log: Option<Log>,
    fitness: Fitness,
}

impl Publisher {
    pub fn new(format: PublishFormat) -> Self {
        Self { format, log: None, fitness: Fitness::default() }
    }

    /// `table` must have been refreshed since the last call.
    pub async fn catch_up(&mut self, table: &mut Table) -> Result<Progress> {
        let mut retries = Retries::for_conflicts();
        loop {
            let mut log = match self.log.take() {
                Some(log) => log,
                None => self.open(table).await?,
            };
            if let Some(progress) = self.append_pending(table, &mut log).await? {
                self.log = Some(log);
                return Ok(progress);
            }
            retries.after_conflict().await?;
        }
    }

    async fn open(&mut self, table: &mut Table) -> Result<Log> {
        let log = Log::open(table, self.format).await?;
        // A table that was loaded before the log may be behind it, which would look like a rollback.
        table.refresh().await?;
        // This fills the cache of manifests, most of which the earlier snapshots share.
        table.contents().await?;
        if let Some(published) = log.published()
            && let Some(snapshot) = table.metadata().snapshot_by_id(published.snapshot_id)
        {
            self.fitness = Fitness::proven(published.schema_id, &table.contents_of(Some(snapshot)).await?);
        }
        Ok(log)
    }

    /// None after a conflict. An earlier snapshot that cannot be published gets no version.
    async fn append_pending(&mut self, table: &Table, log: &mut Log) -> Result<Option<Progress>> {
        let due = pending(table, log.published(), table.settings().publish.contains(&self.format))?;
        let count = due.len();
        for (at, (snapshot, schema)) in due.into_iter().enumerate() {
            let (target, is_head) = (Target::load(table, snapshot, schema).await?, at + 1 == count);
            if let Log::Hudi(timeline) = log
                && table.is_translated()
            {
                // The files of earlier snapshots may be gone, since their own table removes them.
                if is_head && !append_converted(table, timeline, target).await? {
                    return Ok(None);
                }
                continue;
            }
            match fit::refusal(self.format, &target) {
                Some(refusal) if is_head => return Err(refusal),
                Some(_) => continue,
                None => {}
            }
            // History from before Hudi was turned on is not worth copies of its files.
            if !is_head && matches!(&*log, Log::Hudi(timeline) if timeline.would_begin_with_copies(table, &target)) {
                continue;
            }
            let misfits = self.fitness.misfits(table, &target).await?;
            if is_head && !misfits.is_empty() {
                return Ok(Some(Progress::Misfits(misfits)));
            }
            if misfits.is_empty() && !log.append(table, &target).await? {
                return Ok(None);
            }
        }
        Ok(Some(Progress::Current))
    }

    pub async fn has_copies_to_adopt(&self, table: &Table) -> Result<bool> {
        let Some(Log::Hudi(timeline)) = &self.log else { return Ok(false) };
        Ok(timeline.adoption(table, &table.contents().await?)?.is_some())
    }

    /// Makes Hudi's copies the Iceberg table's own files, so that the originals expire. Returns how many there were.
    pub async fn adopt_copies(&mut self, table: &mut Table) -> Result<usize> {
        let Some(Log::Hudi(timeline)) = &self.log else { return Ok(0) };
        let mut adoption = CopyAdoption { timeline, is_outdated: false };
        let landed = table.commit(&mut adoption).await?;
        if adoption.is_outdated {
            self.log = None;
        }
        Ok(landed.map_or(0, |landed| landed.edit.added.len()))
    }
}

/// The copies stay Hudi's whatever becomes of the commit, so the driver is given no file to discard.
struct CopyAdoption<'a> {
    timeline: &'a Timeline,
    is_outdated: bool,
}

#[async_trait]
impl Writer for CopyAdoption<'_> {
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>> {
        let Some(edit) = self.timeline.adoption(table, &table.contents().await?)? else { return Ok(None) };
        self.is_outdated = !self.timeline.is_current(table).await?;
        Ok((!self.is_outdated).then(|| edit.into()))
    }
}
