//! Rewrites data files while others keep committing, and carries over the deletes that land meanwhile.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use iceberg::spec::DataFileFormat;
use roaring::RoaringBitmap;

use super::cluster::row_order;
use super::plan::{self, FileFacts};
use super::shard;
use super::work::Effort;
use crate::change::{Column, Key, Shard};
use crate::config::{DeleteFormat, TableSettings};
use crate::error::Result;
use crate::materialize::deletes::{needless, remove_rows};
use crate::table::delete_files::{write_positions, write_vectors};
use crate::table::rewrite::{RowCopier, join};
use crate::table::{
    Change, Edit, Entry, LiveFile, LiveRows, NewFile, PartitionKey, Slot, Table, TableWriter, Writer, Written,
};

/// New files that wait for their commit.
pub struct Compaction {
    live: LiveRows,
    /// The files as they were read.
    inputs: BTreeMap<Slot, LiveFile>,
    /// Where rows were regrouped, each one's "key" is the slot and position that it came from.
    outputs: Vec<Written>,
    /// Elsewhere they kept their order: each input's first output file, and how many rows went there before its own.
    places: BTreeMap<Slot, (usize, u64)>,
    written_with: iceberg::spec::SchemaRef,
    sequence: i64,
    format: DeleteFormat,
    /// The delete files that the attempts to commit have written.
    delete_files: Vec<NewFile>,
}

/// Which files' deletes must be read. A file of position deletes can span its partition, whose other files then need
/// theirs again.
fn is_involved(
    entry: &Entry,
    inputs: &HashSet<&str>,
    partitions: &HashSet<&PartitionKey>,
    format: DeleteFormat,
) -> bool {
    inputs.contains(entry.path())
        || (matches!(format, DeleteFormat::Position | DeleteFormat::Vector)
            && partitions.contains(&entry.partition_key))
}

/// Whether a partition's rows change their order on the way, so that each one's origin must be remembered.
fn regroups(table: &Table, settings: &TableSettings, partition_key: &PartitionKey) -> bool {
    let metadata = table.metadata();
    !settings.sort_by.is_empty()
        || !settings.zorder_by.is_empty()
        || !metadata.default_sort_order().is_unsorted()
        || partition_key.spec_id != metadata.default_partition_spec_id()
}

impl Compaction {
    /// Each group is one partition's files, which become one file or, at the target size, more.
    pub async fn prepare(
        table: &Table,
        settings: &TableSettings,
        format: DeleteFormat,
        groups: &[Vec<Arc<Entry>>],
        budget_bytes: usize,
    ) -> Result<Self> {
        let (paths, partitions) = groups.iter().flatten().map(|entry| (entry.path(), &entry.partition_key)).unzip();
        let mut live = LiveRows::default();
        live.advance_some(table, &table.contents().await?, &|entry| is_involved(entry, &paths, &partitions, format))
            .await?;
        let columns = table.columns()?;
        let has_own_order = !settings.sort_by.is_empty() || !settings.zorder_by.is_empty();
        let mut writer =
            TableWriter::new(table, table.schema().clone(), table.is_version_3())?.keeping_order(has_own_order);
        let (mut inputs, mut places) = (BTreeMap::new(), BTreeMap::new());
        for group in groups {
            let regroups = regroups(table, settings, &group[0].partition_key);
            let (mut run, mut place) = (Run::default(), (writer.closed_files(), 0));
            for slot in group.iter().filter_map(|entry| live.slot_of(entry.path())) {
                let file = &live.files[&slot];
                let (mut copier, mut positions) =
                    (RowCopier::open(table, file, &columns).await?, file.live_positions().into_iter());
                while let Some(arrays) = copier.next().await? {
                    run.origins.extend(
                        positions
                            .by_ref()
                            .take(if regroups { arrays[0].len() } else { 0 })
                            .map(|position| Key(slot.0.into(), position.into())),
                    );
                    run.bytes += arrays.iter().map(|array| array.get_buffer_memory_size()).sum::<usize>();
                    run.batches.push(arrays);
                    // Sorting holds the run about three times.
                    if !regroups || run.bytes >= budget_bytes / 3 {
                        std::mem::take(&mut run).write(&mut writer, settings, &columns).await?;
                    }
                }
                inputs.insert(slot, file.clone());
                places.extend((!regroups).then_some((slot, place)));
                place.1 += file.live_rows();
            }
            run.write(&mut writer, settings, &columns).await?;
            writer.close_file().await?;
        }
        let written_with = table.schema().clone();
        Ok(Self {
            live,
            inputs,
            outputs: writer.finish().await?,
            places,
            written_with,
            sequence: table.head().map_or(0, |head| head.sequence_number()),
            format,
            delete_files: Vec::new(),
        })
    }

    pub fn data_files(&self) -> Vec<NewFile> {
        // The files keep the sequence number at which they were read, so later equality deletes still reach them.
        self.outputs.iter().map(|output| NewFile { sequence: Some(self.sequence), ..output.new.clone() }).collect()
    }

    /// The commit on top of the table's head. None where others have changed the files in a way that cannot be carried
    /// over.
    async fn edit(&mut self, table: &Table) -> Result<Option<Edit>> {
        let contents = table.contents().await?;
        let (paths, partitions) =
            self.inputs.values().map(|file| (file.entry.path(), &file.entry.partition_key)).unzip();
        self.live.advance_some(table, &contents, &|entry| is_involved(entry, &paths, &partitions, self.format)).await?;
        let is_rolled_back = table.head().is_none_or(|head| head.sequence_number() < self.sequence);
        if is_rolled_back
            || !self.inputs.keys().all(|slot| self.live.files.contains_key(slot))
            || !table.has_fields_of(&self.written_with)
        {
            return Ok(None);
        }
        let landed: BTreeMap<Slot, RoaringBitmap> = self
            .inputs
            .iter()
            .map(|(slot, then)| (*slot, &self.live.files[slot].deleted - &then.deleted))
            .filter(|(_, positions)| !positions.is_empty())
            .collect();
        let mut edit = Edit { added: self.data_files(), state: table.state()?, keeps_rows: true, ..Edit::default() };
        if matches!(self.format, DeleteFormat::Position | DeleteFormat::Vector) {
            let everything = self.inputs.keys().map(|slot| (*slot, self.live.files[slot].live_positions())).collect();
            remove_rows(table, &self.live, &everything, self.format, &mut edit).await?;
            edit.added.extend(self.carry_over(table, &landed).await?);
        } else if landed.is_empty() || self.equality_deletes_reach_outputs() {
            edit.removed.extend(self.inputs.keys().map(|slot| self.live.files[slot].entry.clone()));
            edit.removed.extend(needless(table, &self.live, &self.inputs.keys().copied().collect(), &BTreeSet::new()));
        } else {
            return Ok(None);
        }
        // Equality deletes that were committed since the files were read still apply to the new files.
        edit.removed
            .retain(|entry| entry.delete_format() != Some(DeleteFormat::Equality) || entry.sequence <= self.sequence);
        Ok(Some(edit))
    }

    fn equality_deletes_reach_outputs(&self) -> bool {
        let keeps_spec = self
            .outputs
            .iter()
            .all(|output| self.inputs.values().all(|input| input.entry.partition_key.spec_id == output.new.spec_id));
        keeps_spec
            && self.live.deletes.iter().all(|delete| {
                delete.file_sequence <= self.sequence
                    || (delete.sequence > self.sequence && delete.delete_format() == Some(DeleteFormat::Equality))
            })
    }

    async fn carry_over(&self, table: &Table, landed: &BTreeMap<Slot, RoaringBitmap>) -> Result<Vec<NewFile>> {
        let mut dead: Vec<RoaringBitmap> = vec![RoaringBitmap::new(); self.outputs.len()];
        let is_dead = |origin: &Key| {
            landed.get(&Slot(origin.0 as u32)).is_some_and(|positions| positions.contains(origin.1 as u32))
        };
        for (output, positions) in self.outputs.iter().zip(&mut dead).filter(|_| !landed.is_empty()) {
            positions
                .extend((0..).zip(&output.keys).filter(|(_, origin)| is_dead(origin)).map(|(position, _)| position));
        }
        for (slot, positions) in landed {
            let Some(&(first, before)) = self.places.get(slot) else { continue };
            for position in positions {
                let (mut output, mut row) =
                    (first, before + u64::from(position) - self.inputs[slot].deleted.rank(position));
                while let Some(rest) = row.checked_sub(self.outputs[output].new.file.record_count()) {
                    (output, row) = (output + 1, rest);
                }
                dead[output].insert(row as u32);
            }
        }
        let carried: Vec<(Entry, RoaringBitmap)> = self
            .outputs
            .iter()
            .zip(dead)
            .filter(|(_, positions)| !positions.is_empty())
            .map(|(output, positions)| (output.new.as_entry(), positions))
            .collect();
        let deletes: Vec<_> = carried.iter().map(|(entry, positions)| (entry, positions)).collect();
        if table.is_version_3() {
            return write_vectors(table, &deletes).await;
        }
        let mut files = Vec::new();
        for one in deletes {
            files.extend(write_positions(table, vec![one]).await?);
        }
        Ok(files)
    }
}

#[async_trait]
impl Writer for Compaction {
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>> {
        let Some(edit) = self.edit(table).await? else { return Ok(None) };
        self.delete_files.extend_from_slice(&edit.added[self.outputs.len()..]);
        Ok((!edit.removed.is_empty()).then(|| edit.into()))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.outputs.iter().map(|output| &output.new).chain(&self.delete_files).collect()
    }
}

#[derive(Default)]
struct Run {
    batches: Vec<Vec<ArrayRef>>,
    origins: Vec<Key>,
    bytes: usize,
}

impl Run {
    async fn write(self, writer: &mut TableWriter, settings: &TableSettings, columns: &[Column]) -> Result<()> {
        if self.batches.is_empty() {
            return Ok(());
        }
        let arrays = join(&self.batches)?;
        drop(self.batches);
        let Some(order) = row_order(settings, columns, &arrays)? else {
            return writer.write(&arrays, &self.origins).await;
        };
        let origins: Vec<Key> = order.values().iter().map(|row| self.origins[*row as usize]).collect();
        writer.write(&arrow::compute::take_arrays(&arrays, &order, None)?, &origins).await
    }
}

/// The groups to compact now. `dead` says how many of a file's rows are deleted.
pub fn choose(
    table: &Table,
    shard: Shard,
    outline: &LiveRows,
    dead: &HashMap<Slot, u64>,
    effort: Effort,
    budget_bytes: usize,
) -> Vec<Vec<Arc<Entry>>> {
    const MAX_GROUPS: usize = 256;
    let (mut rows_left, mut groups, mut seen) = ((budget_bytes / size_of::<Key>()) as u64, Vec::new(), HashSet::new());
    let partition_keys = outline.files.values().map(|file| &file.entry.partition_key);
    let partition_keys: Vec<&PartitionKey> = partition_keys.filter(|own| seen.insert(*own)).collect();
    for partition_key in &partition_keys {
        let mut slots = outline.in_partition(partition_key).to_vec();
        slots.retain(|slot| shard::takes(shard, &outline.files[slot].entry, partition_keys.len()));
        let facts = |slot: &Slot| FileFacts {
            rows: outline.files[slot].entry.rows(),
            dead: dead.get(slot).copied().unwrap_or(0),
            bytes: outline.files[slot].entry.bytes(),
        };
        let facts: Vec<_> = slots.iter().map(facts).collect();
        let max_rows = if regroups(table, table.settings(), partition_key) { rows_left } else { u32::MAX.into() };
        let mut chosen = plan::compaction(&facts, effort.thresholds(), table.target_file_bytes(), max_rows);
        if chosen.is_empty() && !effort.is_bounded() {
            let is_orc = |at: &usize| outline.files[&slots[*at]].entry.file.file_format() == DataFileFormat::Orc;
            chosen = plan::first_fitting(&facts, (0..slots.len()).filter(is_orc), table.target_file_bytes(), max_rows);
        }
        rows_left = rows_left.saturating_sub(chosen.iter().map(|at| facts[*at].live_rows()).sum());
        let mut group: Vec<Arc<Entry>> = chosen.into_iter().map(|at| outline.files[&slots[at]].entry.clone()).collect();
        // Oldest first, which keeps rows that came together next to each other.
        group.sort_by_key(|entry| entry.sequence);
        groups.extend((!group.is_empty()).then_some(group));
        if rows_left == 0 || groups.len() == MAX_GROUPS {
            break;
        }
    }
    groups
}
