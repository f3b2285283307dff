//! Writes data files again with the table's current schema, for readers that find columns by name.

use std::collections::HashMap;
use std::sync::Arc;

use super::Maintainer;
use super::work::Work;
use crate::config::DeleteFormat;
use crate::error::Result;
use crate::materialize::effective_format;
use crate::table::profile::Profile;
use crate::table::{Entry, PartitionKey};

/// A commit takes this many files, and this many times the target size, so that the materializer never waits long.
const MAX_FILES: usize = 256;
const MAX_TARGET_SIZES: u64 = 4;

/// Splits files into commits, and those into partitions. Pure.
fn batches(files: &[Arc<Entry>], max_bytes: u64) -> Vec<Vec<Vec<Arc<Entry>>>> {
    let (mut batches, mut rest) = (Vec::new(), files);
    while !rest.is_empty() {
        let (mut groups, mut count, mut bytes) = (Vec::<Vec<Arc<Entry>>>::new(), 0_usize, 0_u64);
        let mut places = HashMap::<&PartitionKey, usize>::new();
        while let Some(entry) = rest.get(count).filter(|_| count < MAX_FILES && bytes < max_bytes) {
            let place = *places.entry(&entry.partition_key).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Vec::new);
            groups[place].push(entry.clone());
            (count, bytes) = (count + 1, bytes + entry.bytes());
        }
        batches.push(groups);
        rest = &rest[count..];
    }
    batches
}

impl Maintainer {
    /// Files that have left the table meanwhile are passed over.
    pub async fn conform(&mut self, files: &[Arc<Entry>], budget_bytes: usize) -> Result<()> {
        tracing::info!(table = %self.table.name, "table {}: rewriting {} files from before a change of columns", self.table.name, files.len());
        self.rewrite_files(files, budget_bytes).await
    }

    /// Their deleted rows are left out.
    pub async fn rewrite_files(&mut self, files: &[Arc<Entry>], budget_bytes: usize) -> Result<()> {
        let format = match Profile::of(self.table.metadata())? {
            Some(profile) => effective_format(&self.table, &profile)?,
            None => DeleteFormat::Rewrite,
        };
        let mut work = Work::default();
        for groups in batches(files, self.table.target_file_bytes().saturating_mul(MAX_TARGET_SIZES)) {
            if !self.rewrite(&groups, format, format == DeleteFormat::Rewrite, budget_bytes, &mut work).await? {
                self.rewrite(&groups, format, true, budget_bytes, &mut work).await?;
            }
        }
        Ok(())
    }
}
