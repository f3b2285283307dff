//! Hands data files that are not committed yet from one process to another, in manifests that no snapshot names.

use serde::{Deserialize, Serialize};

use super::Table;
use super::edit::{Edit, NewFile};
use super::manifest_writer::ManifestWriter;
use super::manifests::Contents;
use crate::clock;
use crate::error::Result;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct FileList {
    /// Each with the id of its partition spec.
    manifests: Vec<(String, i32)>,
    /// When the oldest of the files was begun.
    started_ms: i64,
    #[serde(default)]
    generation: u32,
}

impl FileList {
    pub async fn write(table: &Table, files: Vec<NewFile>) -> Result<Self> {
        let started_ms = files.iter().map(|new| new.started_ms).min().unwrap_or_else(clock::now_ms);
        let generation = files.iter().map(|new| new.generation).min().unwrap_or(u32::MAX);
        let (schema, sequence) = (table.schema().clone(), table.metadata().next_sequence_number());
        let writer = ManifestWriter { table, schema, snapshot_id: (clock::random() >> 1).cast_signed(), sequence };
        let written = writer.write(&Contents::default(), &Edit { added: files, ..Edit::default() }).await?;
        // What is left is an orphan.
        let _ = table.delete_files(vec![written.manifest_list]).await;
        let manifests =
            written.contents.manifests.into_iter().map(|(own, _)| (own.manifest_path, own.partition_spec_id));
        Ok(Self { manifests: manifests.collect(), started_ms, generation })
    }

    /// Whether the table has started a new generation since, so that the files can never be committed.
    pub fn is_outdated(&self, table: &Table) -> bool {
        self.generation < table.generation()
    }

    pub async fn read(&self, table: &Table) -> Result<Vec<NewFile>> {
        let (mut files, started_ms) = (Vec::new(), self.started_ms);
        for (path, spec_id) in &self.manifests {
            let entries = table.manifest_entries(path).await?.into_iter();
            files.extend(entries.map(|own| NewFile {
                file: own.data_file,
                spec_id: *spec_id,
                started_ms,
                generation: self.generation,
                sequence: None,
            }));
        }
        Ok(files)
    }

    pub fn paths(&self) -> impl Iterator<Item = String> {
        self.manifests.iter().map(|(path, _)| path.clone())
    }
}
