//! For the simulation: reads what is published as a reader would, and compares it with the snapshots that it names.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use iceberg::spec::SnapshotRef;
use roaring::RoaringBitmap;
use serde_json::Value;

use super::delta::actions::Add;
use super::delta::{describe, log};
use super::hudi::plan::View;
use super::hudi::{self, stored};
use super::log_position::LogPosition;
use crate::error::{Error, Result};
use crate::table::delete_files::parse_vector;
use crate::table::hudi_names::{BaseFile, instant_text};
use crate::table::{Contents, LiveRows, Table};

#[derive(Default)]
pub struct Audit {
    /// The Delta versions and Hudi instants so far, by URI.
    seen: BTreeMap<String, Bytes>,
    /// Delta's versions below this one have been cleaned up.
    start: u64,
}

fn snapshot_of<'a>(table: &'a Table, snapshot_id: i64, version: &str) -> Result<&'a SnapshotRef> {
    let snapshot = table.metadata().snapshot_by_id(snapshot_id);
    snapshot.ok_or_else(|| Error::stop(format!("{version} names snapshot {snapshot_id}, which has expired")))
}

async fn contents_at(table: &Table, snapshot_id: i64, version: &str) -> Result<Contents> {
    table.contents_of(Some(snapshot_of(table, snapshot_id, version)?)).await
}

async fn deleted_rows(table: &Table, add: &Add) -> Result<RoaringBitmap> {
    let Some(vector) = &add.deletion_vector else { return Ok(RoaringBitmap::new()) };
    let corrupt = || Error::stop(format!("the vector of {} is corrupt", add.path));
    let bytes = table.store().read(&log::vectors_uri(table, log::vectors_id(vector).ok_or_else(corrupt)?)).await?;
    let framed = bytes.get(vector.offset..vector.offset + vector.size_in_bytes + 8);
    framed.and_then(parse_vector).filter(|rows| rows.len() == vector.cardinality).ok_or_else(corrupt)
}

impl Audit {
    /// Call it whenever a log has changed, through a store that takes no time, so that no version escapes it.
    pub async fn check(&mut self, table: &Table) -> Result<()> {
        self.check_delta(table).await?;
        self.check_hudi(table).await
    }

    /// Whether each format of the table's settings has its current snapshot.
    pub async fn has_caught_up(table: &Table) -> Result<bool> {
        for format in table.settings().publish.clone() {
            if LogPosition::read(table, format).await?.snapshot_id() != table.head().map(|head| head.snapshot_id()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether it is new.
    fn note(&mut self, uri: String, bytes: Bytes) -> Result<bool> {
        match self.seen.insert(uri.clone(), bytes.clone()) {
            Some(before) if before != bytes => Err(Error::stop(format!("{uri} was written twice"))),
            before => Ok(before.is_none()),
        }
    }

    async fn check_delta(&mut self, table: &Table) -> Result<()> {
        let listing = log::Listing::read(table).await?;
        let Some(&version) = listing.commits.last() else { return Ok(()) };
        self.start = self.start.max(listing.start().unwrap_or_default());
        for older in self.start..version {
            let uri = log::commit_uri(table, older);
            let bytes = table.store().read(&uri).await?;
            self.note(uri.clone(), bytes)?;
            let published = log::snapshot_of(table, older).await?.ok_or_else(|| log::foreign_version(table, older))?;
            snapshot_of(table, published.snapshot_id, &uri)?;
        }
        let uri = log::commit_uri(table, version);
        let bytes = table.store().read(&uri).await?;
        let is_new = self.note(uri.clone(), bytes)?;
        let published = log::snapshot_of(table, version).await?.ok_or_else(|| log::foreign_version(table, version))?;
        let contents = contents_at(table, published.snapshot_id, &uri).await?;
        let (state, mut published) = (listing.replay(table, version).await?, BTreeMap::new());
        for (path, add) in state.files {
            table.store().read(&format!("{}/{path}", log::root(table))).await?;
            published.insert(path, deleted_rows(table, &add).await?);
        }
        if !is_new {
            return Ok(());
        }
        let files = LiveRows::load(table, &contents).await?.files.into_values();
        let expected: BTreeMap<String, RoaringBitmap> =
            files.map(|file| (describe::path_in(log::root(table), file.entry.path()), file.deleted)).collect();
        if published != expected {
            return Err(Error::stop(format!("{uri} has {published:?}, and its snapshot {expected:?}")));
        }
        Ok(())
    }

    /// It goes by Hudi's own files, not by the plans.
    async fn check_hudi(&mut self, table: &Table) -> Result<()> {
        let (mut struck_out, mut newest) = (Vec::new(), None);
        let instants = stored::Listing::read(table).await?.instants;
        for name in instants {
            let uri = stored::timeline_uri(table, &name);
            let bytes = table.store().read(&uri).await?;
            let commit: Value = serde_json::from_slice(&bytes)?;
            self.note(uri, bytes)?;
            let ids = commit["partitionToReplaceFileIds"][""].as_array().cloned().unwrap_or_default();
            struck_out.extend(ids.iter().filter_map(Value::as_str).map(String::from));
            let snapshot_id =
                commit["extraMetadata"]["iceberg.snapshot-id"].as_str().and_then(|id| id.parse::<i64>().ok());
            newest = Some((name, snapshot_id.unwrap_or_default()));
        }
        let Some((name, snapshot_id)) = newest else { return Ok(()) };
        let contents = contents_at(table, snapshot_id, &name).await?;
        let mut listed = stored::base_files(table).await?;
        listed.retain(|file| instant_text(file.instant_ms) < name);
        let view = View::of(&listed, i64::MAX, &struck_out.iter().collect::<BTreeSet<_>>());
        let directory = table.hudi_directory();
        let shown: Vec<Option<&BaseFile>> =
            contents.data().map(|entry| view.showing(&hudi::data_file(&directory, entry))).collect();
        if shown.contains(&None) || shown.len() != view.0.len() {
            return Err(Error::stop(format!("instant {name} shows {:?}, and its snapshot has {shown:?}", view.0)));
        }
        Ok(())
    }
}
