//! Delta Lake: each version is the difference between the log's last state and a snapshot, with deletion vectors for
//! Iceberg's vectors and position deletes.

pub mod actions;
mod checkpoint;
pub mod describe;
pub mod log;
pub mod replay;

use std::collections::{BTreeSet, HashMap};

use serde_json::json;
use uuid::Uuid;

use self::actions::{Action, Add, FileFormat, Metadata, Protocol, Remove, State, Strings, Vector, to_lines};
use self::log::{Listing, root};
use super::target::{PublishedSnapshot, Target};
use crate::change::{Column, ColumnType};
use crate::clock;
use crate::error::Result;
use crate::table::delete_files::frame_vector;
use crate::table::{LiveRows, Slot, Table};

/// A checkpoint costs as much as the table has files, so they come more seldom as it grows.
const CHECKPOINT_COMMITS: u64 = 10;
const MAX_CHECKPOINT_COMMITS: u64 = 100;
const FILES_PER_COMMIT: u64 = 100;

const DELETION_VECTORS: &str = "deletionVectors";
/// A file's tag with the hash of its vector, which tells after a restart whether its deletes have changed.
const VECTOR_TAG: &str = "frazil.vector";

#[derive(Default)]
pub struct DeltaLog {
    last: Option<(u64, PublishedSnapshot)>,
    state: State,
    live: LiveRows,
    /// Each file's path in the log, and how many deleted rows it has there. Within a slot, deleted rows never come
    /// back.
    published: HashMap<Slot, (String, u64)>,
    /// The files whose vectors must be written again: another tool took them for orphans, or they lie elsewhere.
    lost: BTreeSet<String>,
}

/// One file with the new vectors of a version.
struct Vectors {
    id: Uuid,
    bytes: Vec<u8>,
}

impl Vectors {
    fn new(version: u64) -> Self {
        // The file begins with its format's version.
        Self { id: Uuid::from_u64_pair(version, clock::random()), bytes: vec![1] }
    }

    fn push(&mut self, framed: &[u8], cardinality: u64) -> Vector {
        let offset = self.bytes.len();
        self.bytes.extend_from_slice(framed);
        Vector {
            storage_type: "u".into(),
            path_or_inline_dv: format!("{}{}", log::VECTORS, z85::encode(self.id.as_bytes())),
            offset,
            // Without the length before it and the checksum after it.
            size_in_bytes: framed.len() - 8,
            cardinality,
        }
    }
}

impl DeltaLog {
    pub async fn open(table: &Table) -> Result<Self> {
        let listing = Listing::read(table).await?;
        let Some(&version) = listing.commits.last() else { return Ok(Self::default()) };
        let published = log::snapshot_of(table, version).await?.ok_or_else(|| log::foreign_version(table, version))?;
        let (state, readable) = (listing.replay(table, version).await?, log::readable_vectors(table).await?);
        let is_lost = |add: &&Add| {
            add.deletion_vector
                .as_ref()
                .is_some_and(|own| log::vectors_id(own).is_none_or(|id| !readable.contains(&id)))
        };
        let lost = state.files.values().filter(is_lost).map(|add| add.path.clone()).collect();
        Ok(Self { last: Some((version, published)), state, lost, ..Self::default() })
    }

    pub fn published(&self) -> Option<&PublishedSnapshot> {
        self.last.as_ref().map(|(_, published)| published)
    }

    /// A version that is absent because it was cleaned up must not be written again.
    async fn is_intact(&self, table: &Table) -> Result<bool> {
        match &self.last {
            Some((version, published)) => log::holds(table, *version, published).await,
            None => Ok(Listing::read(table).await?.commits.last().is_none_or(|newest| *newest == 0)),
        }
    }

    pub async fn append(&mut self, table: &Table, target: &Target) -> Result<bool> {
        self.live.advance(table, &target.contents).await?;
        let version = self.last.as_ref().map_or(0, |(version, _)| version + 1);
        let mut vectors = Vectors::new(version);
        let actions = self.actions(table, target, &mut vectors)?;
        if vectors.bytes.len() > 1 {
            table.store().write(&log::vectors_uri(table, vectors.id), vectors.bytes.into()).await?;
        }
        let uri = log::commit_uri(table, version);
        if !self.is_intact(table).await? || !table.store().write_if_absent(&uri, to_lines(&actions)?.into()).await? {
            return Ok(false);
        }
        // Checked again, since this process may have stalled between the first check and its write.
        if !self.is_intact(table).await? {
            return log::withdraw_if_passed(table, version).await.map(|()| false);
        }
        let snapshot = target.published.snapshot_id;
        tracing::debug!(table = %table.name, snapshot, "table {}: Delta version {version} has snapshot {snapshot}", table.name);
        for action in actions {
            self.state.apply(action);
        }
        self.last = Some((version, target.published.clone()));
        let every =
            (self.state.files.len() as u64 / FILES_PER_COMMIT).clamp(CHECKPOINT_COMMITS, MAX_CHECKPOINT_COMMITS);
        if version > 0 && version.is_multiple_of(every) {
            log::write_checkpoint(table, version, &self.state, true).await?;
        }
        Ok(true)
    }

    fn actions(&mut self, table: &Table, target: &Target, vectors: &mut Vectors) -> Result<Vec<Action>> {
        let files: Vec<_> = target.contents.data().collect();
        let partitions = describe::partition_columns(table.metadata(), &target.columns, &files);
        let protocol = self.protocol(target);
        let metadata = self.metadata(target, &protocol, &partitions);
        let repartitions =
            self.state.metadata.as_ref().is_some_and(|old| old.partition_columns != metadata.partition_columns);
        let data_change = !target.keeps_rows_of(self.published());

        let mut info = serde_json::to_value(&target.published)?;
        info["timestamp"] = clock::now_ms().into();
        info["operation"] = (if data_change { "WRITE" } else { "OPTIMIZE" }).into();
        info["operationParameters"] = json!({});
        info["engineInfo"] = concat!("frazil/", env!("CARGO_PKG_VERSION")).into();
        let mut actions = vec![Action { commit_info: Some(info), ..Action::default() }];
        if self.state.protocol.as_ref() != Some(&protocol) {
            actions.push(Action { protocol: Some(protocol), ..Action::default() });
        }
        if self.state.metadata.as_ref() != Some(&metadata) {
            actions.push(Action { meta_data: Some(metadata), ..Action::default() });
        }
        let (removed, added) = self.changed_files(table, target, &partitions, repartitions, vectors)?;
        for old in removed.iter().filter_map(|path| self.state.files.get(path)) {
            let remove = Remove {
                path: old.path.clone(),
                deletion_timestamp: Some(clock::now_ms()),
                data_change,
                deletion_vector: old.deletion_vector.clone(),
            };
            actions.push(Action { remove: Some(remove), ..Action::default() });
        }
        for mut add in added {
            add.data_change &= data_change;
            actions.push(Action { add: Some(add), ..Action::default() });
        }
        Ok(actions)
    }

    fn protocol(&self, target: &Target) -> Protocol {
        let is_local_time = |kind: &ColumnType| *kind == ColumnType::TIMESTAMP;
        let features = [
            (DELETION_VECTORS, self.live.files.values().any(|file| !file.deleted.is_empty())),
            ("timestampNtz", target.columns.iter().any(|column| column.kind.contains(&is_local_time))),
        ];
        let needed: Vec<&str> = features.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name).collect();
        Protocol::with(self.state.protocol.as_ref(), &needed)
    }

    fn metadata(&self, target: &Target, protocol: &Protocol, partitions: &[Column]) -> Metadata {
        let (id, created_time) = match &self.state.metadata {
            Some(old) => (old.id.clone(), old.created_time),
            None => (clock::new_uuid().to_string(), Some(clock::now_ms())),
        };
        let mut configuration = Strings::new();
        if protocol.has(DELETION_VECTORS) {
            configuration.insert("delta.enableDeletionVectors".into(), Some("true".into()));
        }
        Metadata {
            id,
            format: FileFormat { provider: "parquet".into(), options: Some(Strings::new()) },
            schema_string: describe::struct_type(&target.columns).to_string(),
            partition_columns: partitions.iter().map(|column| column.name.clone()).collect(),
            configuration,
            created_time,
        }
    }

    /// The paths to remove, and the files to add. A file with a new vector is among both.
    fn changed_files(
        &mut self,
        table: &Table,
        target: &Target,
        partitions: &[Column],
        repartitions: bool,
        vectors: &mut Vectors,
    ) -> Result<(BTreeSet<String>, Vec<Add>)> {
        let (mut removed, mut added, live) = (BTreeSet::new(), Vec::new(), &self.live.files);
        if self.published.is_empty() {
            removed.extend(self.state.files.keys().cloned());
        }
        removed.extend(self.published.extract_if(|slot, _| !live.contains_key(slot)).map(|(_, (path, _))| path));
        for (slot, file) in live {
            let deleted = file.deleted.len();
            if !repartitions && self.published.get(slot).is_some_and(|(_, known)| *known == deleted) {
                continue;
            }
            let path = describe::path_in(root(table), file.entry.path());
            self.published.insert(*slot, (path.clone(), deleted));
            let framed = (deleted > 0).then(|| frame_vector(&file.deleted)).transpose()?;
            let hash = framed.as_ref().map(|framed| format!("{:032x}", xxhash_rust::xxh3::xxh3_128(framed)));
            let is_lost = self.lost.remove(&path);
            let same = self.state.files.get(&path).filter(|old| !is_lost && vector_hash(old) == hash.as_deref());
            if same.is_none() {
                removed.insert(path.clone());
            } else {
                removed.remove(&path);
                if !repartitions {
                    continue;
                }
            }
            added.push(Add {
                path,
                partition_values: describe::partition_values(table.metadata(), &file.entry, partitions),
                size: file.entry.bytes(),
                modification_time: target.published.timestamp_ms,
                data_change: same.is_none(),
                stats: Some(describe::stats(&file.entry.file, &target.columns, partitions, deleted > 0)),
                tags: hash.map(|hash| Strings::from([(VECTOR_TAG.to_owned(), Some(hash))])),
                deletion_vector: match same {
                    Some(old) => old.deletion_vector.clone(),
                    None => framed.map(|framed| vectors.push(&framed, deleted)),
                },
            });
        }
        Ok((removed, added))
    }
}

fn vector_hash(add: &Add) -> Option<&str> {
    let tag = add.tags.as_ref().and_then(|tags| tags.get(VECTOR_TAG)?.as_deref());
    // Another tool's checkpoint may have dropped the tags.
    add.deletion_vector.as_ref().map(|_| tag.unwrap_or("unknown"))
}
