//! A commit of a Delta log, as far as the change feed and the list of versions need it.

use std::collections::{BTreeMap, HashMap};

use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::formats::delta::{DataFile, DeltaTable};
use crate::storage::Listed;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Vector {
    storage_type: String,
    path_or_inline_dv: String,
    offset: Option<i32>,
    size_in_bytes: i32,
    cardinality: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileAction {
    path: String,
    size: Option<u64>,
    partition_values: Option<HashMap<String, Option<String>>>,
    deletion_vector: Option<Vector>,
    pub data_change: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    commit_info: Option<Value>,
    pub add: Option<FileAction>,
    pub remove: Option<FileAction>,
    pub cdc: Option<FileAction>,
}

pub struct Commit {
    pub info: Value,
    /// Time travel goes by this too, and not by the writer's own `timestamp`.
    pub at_ms: i64,
    pub actions: Vec<Action>,
}

impl FileAction {
    pub fn file(self, table: &DeltaTable) -> Result<DataFile> {
        let (Some(bytes), Some(values)) = (self.size, self.partition_values) else {
            return Err(Error::stop(format!("its log lacks the size or the partition of {}", self.path)));
        };
        let vector = |own: Vector| {
            let Vector { storage_type, path_or_inline_dv: path, offset, size_in_bytes, cardinality } = own;
            DeletionVectorDescriptor::try_new(storage_type.parse()?, path, offset, size_in_bytes, cardinality)
        };
        let vector = self.deletion_vector.map(vector).transpose()?.map(Into::into).unwrap_or_default();
        let partition_values = values.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(DataFile { uri: table.uri_of(&self.path)?, bytes, rows: None, partition_values, vector })
    }
}

/// The commits that the log still has, up to the table's version.
pub async fn list(table: &DeltaTable) -> Result<BTreeMap<u64, Listed>> {
    let numbered = |file: Listed| {
        let version = file.uri.rsplit_once("/_delta_log/")?.1.strip_suffix(".json")?.parse::<u64>().ok()?;
        (version <= table.snapshot.version()).then_some((version, file))
    };
    Ok(table.store.list(&format!("{}/_delta_log", table.location)).await?.into_iter().filter_map(numbered).collect())
}

pub async fn read(table: &DeltaTable, file: &Listed) -> Result<Commit> {
    let lines = table.store.read(&file.uri).await?;
    let actions = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<Vec<Action>, _>>();
    let mut actions = actions.map_err(|error| Error::from(error).at(&file.uri))?;
    let info = actions.iter_mut().find_map(|action| action.commit_info.take()).unwrap_or_default();
    Ok(Commit { at_ms: info["inCommitTimestamp"].as_i64().unwrap_or(file.modified_ms), info, actions })
}
