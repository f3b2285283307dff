//! The files of a snapshot, read through a cache of manifests.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{
    DataContentType, DataFile, DataFileFormat, Literal, Manifest, ManifestEntry, ManifestFile, ManifestList,
    PrimitiveLiteral, SnapshotRef, Struct,
};

use super::Table;
use crate::config::DeleteFormat;
use crate::error::{Error, Result};

/// A partition, in a form that widening its source column does not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    pub spec_id: i32,
    pub values: Struct,
}

impl Scope {
    pub fn new(spec_id: i32, partition: &Struct) -> Self {
        let widened = |value: Option<&Literal>| match value? {
            Literal::Primitive(PrimitiveLiteral::Int(value)) => Some(Literal::long(*value)),
            Literal::Primitive(PrimitiveLiteral::Float(value)) => Some(Literal::double(value.0)),
            other => Some(other.clone()),
        };
        Self { spec_id, values: partition.iter().map(widened).collect() }
    }
}

/// A live data or delete file, with what it inherits from its manifest.
#[derive(Debug)]
pub struct Entry {
    pub file: DataFile,
    pub scope: Scope,
    pub sequence: i64,
    pub file_sequence: i64,
    pub snapshot_id: i64,
    pub first_row_id: Option<i64>,
}

/// Vectors share a path, so it takes the offset too to name one.
pub type FileId<'a> = (&'a str, Option<i64>);

impl Entry {
    pub fn path(&self) -> &str {
        self.file.file_path()
    }

    pub fn id(&self) -> FileId<'_> {
        (self.path(), self.file.content_offset())
    }

    pub fn rows(&self) -> u64 {
        self.file.record_count()
    }

    pub fn bytes(&self) -> u64 {
        self.file.file_size_in_bytes()
    }

    /// None for a data file.
    pub fn delete_format(&self) -> Option<DeleteFormat> {
        delete_format(&self.file)
    }

    /// The one data file that a delete file applies to, if it says so.
    pub fn target(&self) -> Option<String> {
        let id = iceberg::metadata_columns::RESERVED_FIELD_ID_DELETE_FILE_PATH;
        self.file.referenced_data_file().or_else(|| {
            match (self.file.lower_bounds().get(&id)?.literal(), self.file.upper_bounds().get(&id)?.literal()) {
                (PrimitiveLiteral::String(lower), PrimitiveLiteral::String(upper)) if lower == upper => {
                    Some(lower.clone())
                }
                _ => None,
            }
        })
    }

    /// The bounds of a column of whole numbers or times.
    pub fn integer_bounds(&self, field_id: i32) -> Option<(i64, i64)> {
        let integer = |datum: &iceberg::spec::Datum| match datum.literal() {
            PrimitiveLiteral::Int(value) => Some(i64::from(*value)),
            PrimitiveLiteral::Long(value) => Some(*value),
            _ => None,
        };
        integer(self.file.lower_bounds().get(&field_id)?).zip(integer(self.file.upper_bounds().get(&field_id)?))
    }
}

pub fn delete_format(file: &DataFile) -> Option<DeleteFormat> {
    match file.content_type() {
        DataContentType::Data => None,
        DataContentType::EqualityDeletes => Some(DeleteFormat::Equality),
        DataContentType::PositionDeletes if file.file_format() == DataFileFormat::Puffin => Some(DeleteFormat::Vector),
        DataContentType::PositionDeletes => Some(DeleteFormat::Position),
    }
}

pub type Entries = Arc<[Arc<Entry>]>;

/// The live files of one snapshot.
#[derive(Clone, Default)]
pub struct Contents {
    pub manifests: Vec<(ManifestFile, Entries)>,
}

impl Contents {
    pub fn files(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.manifests.iter().flat_map(|(_, entries)| entries.iter())
    }

    pub fn has_all<'a>(&self, files: impl IntoIterator<Item = &'a Arc<Entry>>) -> bool {
        let present: std::collections::HashSet<FileId<'_>> = self.files().map(|entry| entry.id()).collect();
        files.into_iter().all(|entry| present.contains(&entry.id()))
    }

    pub fn data(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.files().filter(|entry| entry.delete_format().is_none())
    }

    pub fn deletes(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.files().filter(|entry| entry.delete_format().is_some())
    }
}

/// Holds the contents of the branch's head, whose manifests the next snapshot mostly shares.
#[derive(Default)]
pub struct ManifestCache(Mutex<(String, Contents)>);

impl ManifestCache {
    fn lock(&self) -> MutexGuard<'_, (String, Contents)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keep(&self, manifest_list: &str, contents: &Contents) {
        *self.lock() = (manifest_list.to_owned(), contents.clone());
    }
}

/// Fills in what a manifest's entries leave to inheritance, and drops those of deleted files.
pub fn inherit(manifest: &ManifestFile, entries: impl IntoIterator<Item = ManifestEntry>) -> Entries {
    let mut next_row_id = manifest.first_row_id.map(u64::cast_signed);
    let inherited = entries.into_iter().filter(ManifestEntry::is_alive).map(|entry| {
        let file = entry.data_file;
        let first_row_id = file
            .first_row_id()
            .or_else(|| next_row_id.inspect(|id| next_row_id = Some(id + file.record_count().cast_signed())));
        Arc::new(Entry {
            scope: Scope::new(manifest.partition_spec_id, file.partition()),
            sequence: entry.sequence_number.unwrap_or(manifest.sequence_number),
            file_sequence: entry.file_sequence_number.unwrap_or(manifest.sequence_number),
            snapshot_id: entry.snapshot_id.unwrap_or(manifest.added_snapshot_id),
            first_row_id,
            file,
        })
    });
    inherited.collect()
}

impl Table {
    pub async fn contents(&self) -> Result<Contents> {
        let contents = self.contents_of(self.head()).await?;
        if let Some(head) = self.head() {
            self.manifests.keep(head.manifest_list(), &contents);
        }
        Ok(contents)
    }

    pub async fn contents_of(&self, snapshot: Option<&SnapshotRef>) -> Result<Contents> {
        let Some(snapshot) = snapshot else { return Ok(Contents::default()) };
        let (cached_list, cached) = self.manifests.lock().clone();
        if cached_list == snapshot.manifest_list() {
            return Ok(cached);
        }
        let known: HashMap<_, _> = cached
            .manifests
            .into_iter()
            .map(|(manifest, entries)| ((manifest.manifest_path, manifest.first_row_id), entries))
            .collect();
        let known = &known;
        let load = |manifest: ManifestFile| async move {
            let entries = match known.get(&(manifest.manifest_path.clone(), manifest.first_row_id)) {
                Some(entries) => entries.clone(),
                None => inherit(&manifest, self.manifest_entries(&manifest).await?),
            };
            Ok::<_, Error>((manifest, entries))
        };
        let manifests =
            futures::stream::iter(self.manifest_list(snapshot).await?).map(load).buffered(8).try_collect().await?;
        Ok(Contents { manifests })
    }

    pub async fn manifest_list(&self, snapshot: &SnapshotRef) -> Result<Vec<ManifestFile>> {
        let bytes = self.store().read(snapshot.manifest_list()).await?;
        // The crate's reader of version 1 knows the counts only by the names that old Java releases gave them.
        let version = self.metadata().format_version().max(iceberg::spec::FormatVersion::V2);
        let list = ManifestList::parse_with_version(&bytes, version)
            .map_err(|error| Error::from(error).at(snapshot.manifest_list()))?;
        Ok(list.consume_entries().into_iter().collect())
    }

    pub async fn live_paths(&self, manifest: &ManifestFile) -> Result<Vec<String>> {
        let cached = self
            .manifests
            .lock()
            .1
            .manifests
            .iter()
            .find(|(known, _)| known.manifest_path == manifest.manifest_path)
            .map(|(_, entries)| entries.clone());
        let entries = match cached {
            Some(entries) => entries,
            None => inherit(manifest, self.manifest_entries(manifest).await?),
        };
        Ok(entries.iter().map(|entry| entry.path().to_owned()).collect())
    }

    /// Every entry, those of deleted files too.
    pub async fn manifest_entries(&self, manifest: &ManifestFile) -> Result<Vec<ManifestEntry>> {
        let bytes = self.store().read(&manifest.manifest_path).await?;
        let parsed = Manifest::parse_avro(&super::avro_names::manifest_to_read(&bytes))
            .map_err(|error| Error::from(error).at(&manifest.manifest_path))?;
        Ok(parsed.into_parts().0.into_iter().map(Arc::unwrap_or_clone).collect())
    }
}
