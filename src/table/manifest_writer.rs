//! Writes a new snapshot's manifest list and manifests, merging small and changed manifests into the new ones.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use iceberg::io::FileIO;
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, Datum, Literal, ManifestContentType, ManifestEntry, ManifestFile,
    ManifestList, ManifestListWriter, ManifestStatus, ManifestWriterBuilder, PrimitiveLiteral, PrimitiveType,
    SchemaRef, Struct, StructType, UNASSIGNED_SEQUENCE_NUMBER,
};

use super::Table;
use super::edit::{Edit, NewFile};
use super::manifests::{Contents, Entries, Entry, FileId, inherit};
use crate::catalog::metadata_file::metadata_directory;
use crate::clock;
use crate::error::{Error, Result};

const MAX_ENTRIES: usize = 1000;
/// How many manifests of one kind a snapshot has before the small ones merge.
const MERGE_AT: usize = 6;
/// How many encoded manifests wait to be written together.
const MAX_UNSENT: usize = 16;

pub struct SnapshotFiles {
    pub manifest_list: String,
    pub contents: Contents,
    /// On version 3: how many row ids the snapshot used up.
    pub assigned_rows: u64,
    /// Everything that was written, with the manifest list last.
    pub written: Vec<String>,
}

/// Which of these manifests, given by their entry counts, to merge with `fresh` entries.
/// Only one of about the size reached so far joins, so an entry is copied a logarithmic number of times.
fn to_merge(sizes: &[usize], mut fresh: usize) -> Vec<usize> {
    let mut small: Vec<usize> = (0..sizes.len()).filter(|&at| sizes[at] < MAX_ENTRIES / 2).collect();
    if small.len() < MERGE_AT {
        return Vec::new();
    }
    small.sort_by_key(|&at| sizes[at]);
    let mut joined = 0;
    small.retain(|&at| {
        let joins = joined < 2 || sizes[at] <= 2 * fresh;
        (fresh, joined) = if joins { (fresh + sizes[at], joined + 1) } else { (fresh, joined) };
        joins
    });
    small
}

#[derive(Default)]
struct Group<'a> {
    kept: Vec<&'a (ManifestFile, Entries)>,
    rewritten: Vec<&'a Arc<Entry>>,
    added: Vec<&'a NewFile>,
}

enum Listing<'a> {
    New(&'a NewFile),
    Old(&'a Entry, ManifestStatus),
}

pub struct ManifestWriter<'a> {
    pub table: &'a Table,
    pub schema: SchemaRef,
    pub snapshot_id: i64,
    pub sequence: i64,
}

impl ManifestWriter<'_> {
    pub async fn write(&self, parent: &Contents, edit: &Edit) -> Result<SnapshotFiles> {
        let removed: HashSet<FileId<'_>> = edit.removed.iter().map(|entry| entry.id()).collect();
        let mut groups: BTreeMap<(bool, i32), Group<'_>> = BTreeMap::new();
        for pair @ (manifest, entries) in parent.manifests.iter().filter(|(_, entries)| !entries.is_empty()) {
            let group = groups
                .entry((manifest.content == ManifestContentType::Deletes, manifest.partition_spec_id))
                .or_default();
            if edit.rewrites_manifests
                || (!removed.is_empty() && entries.iter().any(|entry| removed.contains(&entry.id())))
            {
                group.rewritten.extend(entries.iter());
            } else {
                group.kept.push(pair);
            }
        }
        if groups.values().flat_map(|group| &group.rewritten).filter(|entry| removed.contains(&entry.id())).count()
            < removed.len()
        {
            return Err(Error::stale("a file that the commit replaces is no longer in the table"));
        }
        for new in &edit.added {
            groups
                .entry((super::manifests::delete_format(&new.file).is_some(), new.spec_id))
                .or_default()
                .added
                .push(new);
        }
        let (mut fresh, mut kept, mut unsent) = (Vec::new(), Vec::new(), Vec::new());
        let merges = self.table.property("commit.manifest-merge.enabled") != Some(false);
        for ((deletes, spec_id), mut group) in groups {
            let sizes: Vec<usize> = group.kept.iter().map(|(_, entries)| entries.len()).collect();
            let merged = if merges { to_merge(&sizes, group.added.len() + group.rewritten.len()) } else { Vec::new() };
            for (at, pair) in group.kept.into_iter().enumerate() {
                if merged.contains(&at) { group.rewritten.extend(pair.1.iter()) } else { kept.push(pair) }
            }
            let spec = self
                .table
                .metadata()
                .partition_spec_by_id(spec_id)
                .ok_or_else(|| Error::stale(format!("partition spec {spec_id} is gone")))?;
            let schema = super::partition::schema_with_sources(self.table.metadata(), &self.schema, spec)?;
            let partition_type = spec.partition_type(&schema)?;
            let status = |entry: &Entry| {
                if removed.contains(&entry.id()) { ManifestStatus::Deleted } else { ManifestStatus::Existing }
            };
            let added = group.added.iter().map(|new| Listing::New(new));
            let files: Vec<Listing<'_>> =
                added.chain(group.rewritten.iter().map(|entry| Listing::Old(entry, status(entry)))).collect();
            for chunk in files.chunks(MAX_ENTRIES) {
                let entries: Vec<ManifestEntry> =
                    chunk.iter().map(|file| self.entry(file, &partition_type)).collect::<Result<_>>()?;
                let (manifest, bytes) = self.encode_manifest(&schema, spec, deletes, &entries).await?;
                unsent.push((manifest.manifest_path.clone(), bytes));
                fresh.push((manifest, entries));
                if unsent.len() >= MAX_UNSENT {
                    self.send(std::mem::take(&mut unsent)).await?;
                }
            }
        }
        self.write_list(fresh, &kept, unsent).await
    }

    /// Nothing reads these files before the commit, so their order does not matter.
    async fn send(&self, files: Vec<(String, Bytes)>) -> Result<()> {
        let writes: Vec<_> = files.iter().map(|(path, bytes)| self.table.store().write(path, bytes.clone())).collect();
        futures::future::try_join_all(writes).await.map(drop)
    }

    fn entry(&self, listing: &Listing<'_>, partition_type: &StructType) -> Result<ManifestEntry> {
        let (file, status, sequence_number, old) = match *listing {
            Listing::New(new) => (&new.file, ManifestStatus::Added, new.sequence, None),
            Listing::Old(old, status) => (&old.file, status, Some(old.sequence), Some(old)),
        };
        Ok(ManifestEntry {
            status,
            snapshot_id: Some(old.map_or(self.snapshot_id, |old| old.snapshot_id)),
            sequence_number,
            file_sequence_number: old.map(|old| old.file_sequence),
            data_file: restated(
                file,
                file.file_path(),
                status == ManifestStatus::Deleted && file.content_type() != DataContentType::PositionDeletes,
                typed_partition(file.partition(), partition_type),
                old.map_or(file.first_row_id(), |old| old.first_row_id),
            )?,
        })
    }

    async fn encode_manifest(
        &self,
        schema: &SchemaRef,
        spec: &iceberg::spec::PartitionSpec,
        deletes: bool,
        entries: &[ManifestEntry],
    ) -> Result<(ManifestFile, Bytes)> {
        // The crate's writers want its own kind of storage, so they write to memory and the bytes go to ours.
        let in_memory = FileIO::new_with_memory();
        let builder = ManifestWriterBuilder::new(
            in_memory.new_output("memory:/manifest")?,
            Some(self.snapshot_id),
            schema.clone(),
            super::avro_names::spec_to_write(spec)?,
        );
        let mut writer = match (self.table.is_version_3(), deletes) {
            (false, false) => builder.build_v2_data(),
            (false, true) => builder.build_v2_deletes(),
            (true, false) => builder.build_v3_data(),
            (true, true) => builder.build_v3_deletes(),
        };
        for entry in entries {
            let (file, sequence) =
                (entry.data_file.clone(), entry.sequence_number.unwrap_or(UNASSIGNED_SEQUENCE_NUMBER));
            match entry.status {
                ManifestStatus::Added => writer.add_file(file, sequence)?,
                ManifestStatus::Existing => writer.add_existing_file(
                    file,
                    entry.snapshot_id.unwrap_or_default(),
                    sequence,
                    entry.file_sequence_number,
                )?,
                ManifestStatus::Deleted => writer.add_delete_file(file, sequence, entry.file_sequence_number)?,
            }
        }
        let mut manifest = writer.write_manifest_file().await?;
        manifest.manifest_path = format!("{}/{}-m0.avro", metadata_directory(self.table.metadata()), clock::new_uuid());
        Ok((manifest, in_memory.new_input("memory:/manifest")?.read().await?))
    }

    async fn write_list(
        &self,
        fresh: Vec<(ManifestFile, Vec<ManifestEntry>)>,
        kept: &[&(ManifestFile, Entries)],
        mut unsent: Vec<(String, Bytes)>,
    ) -> Result<SnapshotFiles> {
        let (metadata, in_memory) = (self.table.metadata(), FileIO::new_with_memory());
        let (output, parent) =
            (in_memory.new_output("memory:/list")?.writer().await?, self.table.head().map(|head| head.snapshot_id()));
        let mut writer = match self.table.is_version_3() {
            true => {
                ManifestListWriter::v3(output, self.snapshot_id, parent, self.sequence, Some(metadata.next_row_id()))
            }
            false => ManifestListWriter::v2(output, self.snapshot_id, parent, self.sequence),
        };
        writer.add_manifests(
            fresh.iter().map(|(manifest, _)| manifest).chain(kept.iter().map(|(manifest, _)| manifest)).cloned(),
        )?;
        let assigned_rows = writer.next_row_id().map_or(0, |next| next - metadata.next_row_id());
        writer.close().await?;
        let bytes = in_memory.new_input("memory:/list")?.read().await?;
        let manifest_list =
            format!("{}/snap-{}-{}.avro", metadata_directory(metadata), self.snapshot_id, clock::new_uuid());
        unsent.push((manifest_list.clone(), bytes.clone()));
        self.send(unsent).await?;

        let written =
            fresh.iter().map(|(manifest, _)| manifest.manifest_path.clone()).chain([manifest_list.clone()]).collect();
        let mut listed =
            ManifestList::parse_with_version(&bytes, metadata.format_version())?.entries().to_vec().into_iter();
        let mut manifests: Vec<_> = fresh
            .into_iter()
            .zip(&mut listed)
            .map(|((_, entries), manifest)| (manifest.clone(), inherit(&manifest, entries)))
            .collect();
        for ((before, entries), manifest) in kept.iter().copied().zip(listed) {
            // The first commit after an upgrade to version 3 gives the old manifests their row ids.
            let entries = if before.first_row_id == manifest.first_row_id {
                entries.clone()
            } else {
                inherit(&manifest, self.table.manifest_entries(&manifest.manifest_path).await?)
            };
            manifests.push((manifest, entries));
        }
        Ok(SnapshotFiles { manifest_list, contents: Contents { manifests }, assigned_rows, written })
    }
}

/// Partition values at the types that their source columns have now.
fn typed_partition(partition: &Struct, partition_type: &StructType) -> Struct {
    let typed = |(value, field): (Option<&Literal>, &iceberg::spec::NestedFieldRef)| match (
        value?,
        field.field_type.as_primitive_type(),
    ) {
        (Literal::Primitive(PrimitiveLiteral::Int(value)), Some(PrimitiveType::Long)) => Some(Literal::long(*value)),
        (Literal::Primitive(PrimitiveLiteral::Float(value)), Some(PrimitiveType::Double)) => {
            Some(Literal::double(value.0))
        }
        (other, _) => Some(other.clone()),
    };
    partition.iter().zip(partition_type.fields()).map(typed).collect()
}

impl Entry {
    /// A copy of this file at `path`, whose rows keep their lineage.
    pub fn copied_to(&self, table: &Table, path: &str) -> Result<NewFile> {
        let file = restated(&self.file, path, false, self.file.partition().clone(), self.first_row_id)?;
        Ok(NewFile {
            file,
            spec_id: self.partition_key.spec_id,
            started_ms: clock::now_ms(),
            generation: table.generation(),
            sequence: Some(self.sequence),
        })
    }
}

/// `DataFile` has no setters, and a file that moves to another manifest must state the row id that it inherited.
fn restated(
    file: &DataFile,
    path: &str,
    drops_bounds: bool,
    partition: Struct,
    first_row_id: Option<i64>,
) -> Result<DataFile> {
    // Bounds are column values, so the entry that records a file's removal must not keep them.
    let bounds = |all: &HashMap<i32, Datum>| if drops_bounds { HashMap::new() } else { all.clone() };
    let mut builder = DataFileBuilder::default();
    builder
        .content(file.content_type())
        .file_path(path.to_owned())
        .file_format(file.file_format())
        .partition(partition)
        .record_count(file.record_count())
        .file_size_in_bytes(file.file_size_in_bytes())
        .column_sizes(file.column_sizes().clone())
        .value_counts(file.value_counts().clone())
        .null_value_counts(file.null_value_counts().clone())
        .nan_value_counts(file.nan_value_counts().clone())
        .lower_bounds(bounds(file.lower_bounds()))
        .upper_bounds(bounds(file.upper_bounds()))
        .key_metadata(file.key_metadata().map(<[u8]>::to_vec))
        .split_offsets(file.split_offsets().map(<[i64]>::to_vec))
        .equality_ids(file.equality_ids())
        .first_row_id(first_row_id)
        .referenced_data_file(file.referenced_data_file())
        .content_offset(file.content_offset())
        .content_size_in_bytes(file.content_size_in_bytes());
    if let Some(order) = file.sort_order_id() {
        builder.sort_order_id(order);
    }
    builder.build().map_err(Error::stop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_manifests_few_and_copies_each_entry_seldom() {
        let (mut sizes, mut copied) = (Vec::new(), 0);
        for _ in 0..400 {
            let merged = to_merge(&sizes, 1);
            let moved: usize = merged.iter().map(|&at| sizes[at]).sum();
            sizes = (0..sizes.len()).filter(|at| !merged.contains(at)).map(|at| sizes[at]).chain([moved + 1]).collect();
            copied += moved;
            assert!(sizes.len() <= MERGE_AT);
        }
        assert!(copied < 400 * 20, "{copied}");
    }
}
