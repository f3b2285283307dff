//! A snapshot's summary: what it added and removed, and the totals after it.

use std::collections::{HashMap, HashSet};

use iceberg::spec::{DataFile, Operation, Summary};

use super::edit::Edit;
use super::manifests::{Contents, PartitionKey, delete_format};
use crate::config::DeleteFormat;

#[derive(Default)]
struct Counts {
    data_files: u64,
    records: u64,
    bytes: u64,
    position_files: u64,
    vectors: u64,
    equality_files: u64,
    position_deletes: u64,
    equality_deletes: u64,
}

impl Counts {
    fn of<'a>(files: impl Iterator<Item = &'a DataFile>) -> Self {
        let mut counts = Self::default();
        for file in files {
            let (files, rows) = match delete_format(file) {
                None => (&mut counts.data_files, &mut counts.records),
                Some(DeleteFormat::Equality) => (&mut counts.equality_files, &mut counts.equality_deletes),
                Some(DeleteFormat::Vector) => (&mut counts.vectors, &mut counts.position_deletes),
                Some(_) => (&mut counts.position_files, &mut counts.position_deletes),
            };
            *files += 1;
            *rows += file.record_count();
            // A deletion vector counts with its own size, not that of its Puffin file.
            counts.bytes += file.content_size_in_bytes().map_or(file.file_size_in_bytes(), i64::unsigned_abs);
        }
        counts
    }

    fn delete_files(&self) -> u64 {
        self.position_files + self.vectors + self.equality_files
    }

    /// `data_verb` is for data files and records, which the specification calls deleted, not removed.
    fn named(&self, verb: &str, data_verb: &str) -> [(String, u64); 6] {
        [
            (format!("{data_verb}-data-files"), self.data_files),
            (format!("{data_verb}-records"), self.records),
            (format!("{verb}-files-size"), self.bytes),
            (format!("{verb}-delete-files"), self.delete_files()),
            (format!("{verb}-position-deletes"), self.position_deletes),
            (format!("{verb}-equality-deletes"), self.equality_deletes),
        ]
    }

    fn changes(&self, verb: &str, data_verb: &str) -> impl Iterator<Item = (String, u64)> + use<> {
        let by_format = [
            ("position-delete-files", self.position_files),
            ("dvs", self.vectors),
            ("equality-delete-files", self.equality_files),
        ];
        self.named(verb, data_verb)
            .into_iter()
            .chain(by_format.map(|(name, count)| (format!("{verb}-{name}"), count)))
            .filter(|(_, count)| *count > 0)
    }
}

pub fn summarize(edit: &Edit, after: &Contents) -> Summary {
    let added = Counts::of(edit.added.iter().map(|new| &new.file));
    let removed = Counts::of(edit.removed.iter().map(|entry| &entry.file));
    let operation = match (added.data_files > 0, added.delete_files() + removed.data_files + removed.delete_files() > 0)
    {
        _ if edit.keeps_rows => Operation::Replace,
        (_, false) => Operation::Append,
        (false, true) => Operation::Delete,
        (true, true) => Operation::Overwrite,
    };
    let partitions: HashSet<PartitionKey> = edit
        .added
        .iter()
        .map(|new| PartitionKey::new(new.spec_id, new.file.partition()))
        .chain(edit.removed.iter().map(|entry| entry.partition_key.clone()))
        .collect();
    let totals = Counts::of(after.files().map(|entry| &entry.file)).named("total", "total");
    let counts = added
        .changes("added", "added")
        .chain(removed.changes("removed", "deleted"))
        .chain(totals)
        .chain([("changed-partition-count".into(), partitions.len() as u64)]);
    let mut properties: HashMap<String, String> = counts.map(|(name, count)| (name, count.to_string())).collect();
    properties
        .extend([("engine-name".into(), "frazil".into()), ("engine-version".into(), env!("CARGO_PKG_VERSION").into())]);
    properties.extend(edit.summary.clone());
    Summary { operation, additional_properties: properties }
}
