//! The live files of a snapshot, as its manifests list them, and the cache that holds them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use iceberg::spec::{
    DataContentType, DataFile, DataFileFormat, Literal, ManifestEntry, ManifestFile, PrimitiveLiteral, Struct,
};

use crate::config::DeleteFormat;

/// A partition, in a form that widening its source column does not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PartitionKey {
    pub spec_id: i32,
    pub values: Struct,
}

impl PartitionKey {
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
    pub partition_key: PartitionKey,
    pub sequence: i64,
    pub file_sequence: i64,
    pub snapshot_id: i64,
    pub first_row_id: Option<i64>,
}

/// Deletion vectors share a Puffin file, so it takes the path and the offset to identify one.
pub type FileId<'a> = (&'a str, Option<i64>);

impl Entry {
    pub fn path(&self) -> &str {
        self.file.file_path()
    }

    /// Whether Frazil wrote its rows in an order of its own. Other writers, and copies of their files, have other names.
    pub fn keeps_row_order(&self) -> bool {
        let stem = self.path().rsplit('/').next().and_then(|name| name.strip_suffix(".parquet"));
        stem.and_then(|stem| uuid::Uuid::try_parse(stem).ok()).is_some_and(|uuid| uuid.get_version_num() == 4)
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
        let only_path =
            || self.text_bounds(id).filter(|(lower, upper)| lower == upper).map(|(path, _)| path.to_owned());
        self.file.referenced_data_file().or_else(only_path)
    }

    /// The bounds of a column of text, which may be cut short.
    pub fn text_bounds(&self, field_id: i32) -> Option<(&str, &str)> {
        match (self.file.lower_bounds().get(&field_id)?.literal(), self.file.upper_bounds().get(&field_id)?.literal()) {
            (PrimitiveLiteral::String(lower), PrimitiveLiteral::String(upper)) => Some((lower, upper)),
            _ => None,
        }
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
    pub fn lock(&self) -> MutexGuard<'_, (String, Contents)> {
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
            partition_key: PartitionKey::new(manifest.partition_spec_id, file.partition()),
            sequence: entry.sequence_number.unwrap_or(manifest.sequence_number),
            file_sequence: entry.file_sequence_number.unwrap_or(manifest.sequence_number),
            snapshot_id: entry.snapshot_id.unwrap_or(manifest.added_snapshot_id),
            first_row_id,
            file,
        })
    });
    inherited.collect()
}
