//! Hudi: a copy-on-write table in which each data file is a file group of its own.
//!
//! A file whose name has the instant of its snapshot is shared as it is; `table::hudi_names` gives those names. Any
//! other is copied to such a name, and the Iceberg table then adopts the copy.

pub mod archive;
pub mod describe;
pub mod plan;
pub mod stored;

use std::collections::BTreeSet;
use std::sync::Arc;

use iceberg::spec::FormatVersion;

use self::plan::{DataFile, Plan, View, instant_for};
use self::stored::{Listing, base_files, plan_uri, read_plan, timeline_uri};
use super::target::{PublishedSnapshot, Target, descends_from};
use crate::clock;
use crate::error::{Error, Result};
use crate::table::hudi_names::{BaseFile, instant_text, open_instant_ms};
use crate::table::{Contents, Edit, Entry, Table};

const CONCURRENT_COPIES: usize = 4;

#[derive(Default)]
pub struct Timeline {
    last: Option<(u64, Plan)>,
    view: View,
    /// The names of the instants that are known to be Frazil's.
    instants: BTreeSet<String>,
    /// Files that were ahead of the timeline when it was opened. Their claims are gone if `.hoodie` was deleted.
    ahead: Vec<BaseFile>,
}

pub fn data_file<'a>(directory: &str, entry: &'a Entry) -> DataFile<'a> {
    let name = entry.path().strip_prefix(directory).and_then(|rest| BaseFile::parse(rest.strip_prefix('/')?));
    DataFile { path: entry.path(), name, rows: entry.rows(), bytes: entry.bytes() }
}

/// Writes the instant of a stored plan to the timeline. Any process may do so, and more than once.
async fn carry_out(table: &Table, number: u64, plan: &Plan, has_properties: bool) -> Result<()> {
    let (store, directory) = (table.store(), table.hudi_directory());
    let copies: Vec<(String, String, u64)> = plan
        .changes
        .added
        .iter()
        .filter_map(|added| Some((added.source.clone()?, format!("{directory}/{}", added.name), added.bytes)))
        .collect();
    for batch in copies.chunks(CONCURRENT_COPIES) {
        let copying: Vec<_> = batch.iter().map(|(from, to, bytes)| store.copy(from, to, *bytes)).collect();
        futures::future::try_join_all(copying).await?;
    }
    if !has_properties {
        let partition = format!("commitTime={}\npartitionDepth=0\n", instant_text(plan.instant_ms));
        store.write_if_absent(&format!("{directory}/.hoodie_partition_metadata"), partition.into()).await?;
        store
            .write_if_absent(&timeline_uri(table, "hoodie.properties"), describe::properties(&table.name).into())
            .await?;
    }
    let uri = timeline_uri(table, &plan.commit_name());
    store.write_if_absent(&uri, describe::commit(plan).into()).await?;
    // It was archived while this process was stalled, and must not come back.
    if read_plan(table, number).await?.is_none_or(|stored| stored.id != plan.id) {
        store.delete(&uri).await?;
        return Err(Error::stale("its Hudi timeline has moved on"));
    }
    Ok(())
}

impl Timeline {
    /// Also finishes an instant whose plan was stored just before a crash.
    pub async fn open(table: &Table) -> Result<Self> {
        let listing = Listing::read(table).await?;
        let mut chain = listing.chain(table, usize::MAX).await?;
        let instants: BTreeSet<String> = chain.iter().map(|(_, plan)| plan.commit_name()).collect();
        let last = chain.last().map(|(_, plan)| plan);
        if let Some(problem) = listing.problem(table, last, &instants).await? {
            return Err(problem);
        }
        if let Some((number, plan)) = chain.last().filter(|(_, plan)| !listing.instants.contains(&plan.commit_name())) {
            carry_out(table, *number, plan, listing.has_properties).await?;
        }
        // Listed after the plans were read, so it has the masks of any that were archived meanwhile.
        let mut listed = base_files(table).await?;
        let last_ms = last.map_or(0, |plan| plan.instant_ms);
        let view = View::of(&listed, last_ms, &chain.iter().flat_map(|(_, plan)| plan.changes.struck_out()).collect());
        listed.retain(|file| file.instant_ms > last_ms);
        Ok(Self { last: chain.pop(), view, instants, ahead: listed })
    }

    pub fn published(&self) -> Option<&PublishedSnapshot> {
        self.last.as_ref().map(|(_, plan)| &plan.published)
    }

    /// Whether readers see a copy of the file.
    pub fn shows(&self, path: &str) -> bool {
        self.view.showing(&DataFile { path, name: None, rows: 0, bytes: 0 }).is_some()
    }

    fn ends(&self, listing: &Listing) -> bool {
        listing.plans.last() == self.last.as_ref().map(|(number, _)| number)
    }

    /// Whether nobody has published since. If someone has, the copies that are known here may be gone.
    pub async fn is_current(&self, table: &Table) -> Result<bool> {
        Ok(self.ends(&Listing::read(table).await?))
    }

    pub fn would_begin_with_copies(&self, table: &Table, target: &Target) -> bool {
        let directory = table.hudi_directory();
        self.last.is_none() && target.contents.data().any(|entry| data_file(&directory, entry).name.is_none())
    }

    /// `table` must have been loaded before the call: every claim that the instant passes is then in the listing.
    pub async fn append(&mut self, table: &Table, target: &Target) -> Result<bool> {
        let listing = Listing::read(table).await?;
        if !self.ends(&listing) {
            return Ok(false);
        }
        if let Some(problem) = listing.problem(table, None, &self.instants).await? {
            return Err(problem);
        }
        let plan = self.plan(table, target, &listing)?;
        let number = self.last.as_ref().map_or(0, |(number, _)| number + 1);
        if !table.store().write_if_absent(&plan_uri(table, number), serde_json::to_vec(&plan)?.into()).await? {
            return Ok(false);
        }
        // Plans are archived oldest first. If the one before is still there, this number was never used and archived.
        let is_next = match number.checked_sub(1) {
            Some(before) => read_plan(table, before).await?.map(|before| before.id) == plan.follows,
            None => Listing::read(table).await?.plans.last() == Some(&0),
        };
        if !is_next {
            return Ok(false);
        }
        carry_out(table, number, &plan, listing.has_properties).await?;
        let finished: Vec<String> = listing
            .claims
            .iter()
            .filter(|claim| claim.instant_ms <= plan.instant_ms)
            .map(|claim| table.claim_uri(claim))
            .collect();
        // A claim that stays is deleted with the next instant.
        let _ = table.delete_files(finished).await;
        self.view.apply(&plan.changes);
        self.ahead.retain(|file| file.instant_ms > plan.instant_ms);
        self.instants = listing.instants;
        self.instants.insert(plan.commit_name());
        self.last = Some((number, plan));
        Ok(true)
    }

    fn plan(&self, table: &Table, target: &Target, listing: &Listing) -> Result<Plan> {
        let (metadata, directory) = (table.metadata(), table.hudi_directory());
        let last = self.last.as_ref().map(|(_, plan)| plan);
        let last_ms = last.map_or(0, |plan| plan.instant_ms);
        let files: Vec<DataFile<'_>> = target.contents.data().map(|entry| data_file(&directory, entry)).collect();
        // Where writers use no instant, all that they have used lie before the last update.
        let open_ms = open_instant_ms(metadata).unwrap_or(metadata.last_updated_ms());
        // An early instant leaves room for a change of schema that comes without a snapshot.
        let parent = target.snapshot.parent_snapshot_id().and_then(|id| metadata.snapshot_by_id(id));
        let preferred_ms = parent.map_or(target.published.timestamp_ms - 1000, |parent| parent.timestamp_ms());
        let instant_ms = instant_for(&files, last_ms, open_ms, preferred_ms)
            .ok_or_else(|| Error::stop("no Hudi instant is free until the table's next snapshot"))?;
        let waiting: Vec<BaseFile> =
            listing.claims.iter().chain(&self.ahead).filter(|file| file.instant_ms > last_ms).cloned().collect();
        let mut changes = self.view.changes(&files, instant_ms, &waiting);
        for source in changes.added.iter_mut().filter_map(|added| added.source.as_mut()) {
            *source = target.converted.get(source).unwrap_or(source).clone();
        }
        Ok(Plan {
            id: clock::random(),
            follows: last.map(|plan| plan.id),
            instant_ms,
            published: target.published.clone(),
            schema: describe::avro_schema(&target.columns),
            changes,
        })
    }

    /// The commit that puts Hudi's copies in the place of their originals, if there are any.
    pub fn adoption(&self, table: &Table, contents: &Contents) -> Result<Option<Edit>> {
        // Frazil commits to no table of version 1, and deletes name their files' paths.
        if table.metadata().format_version() == FormatVersion::V1 || contents.deletes().next().is_some() {
            return Ok(None);
        }
        if table.is_translated() {
            return Ok(None);
        }
        // A rollback is published first.
        if !self.published().is_some_and(|published| descends_from(table, published.snapshot_id)) {
            return Ok(None);
        }
        let (directory, mut edit) = (table.hudi_directory(), Edit { keeps_rows: true, ..Edit::default() });
        for entry in contents.data() {
            let file = data_file(&directory, entry);
            if let Some(copy) = self.view.showing(&file).filter(|shown| file.name.as_ref() != Some(*shown)) {
                edit.added.push(entry.copied_to(table, &format!("{directory}/{copy}"))?);
                edit.removed.push(Arc::clone(entry));
            }
        }
        if edit.added.is_empty() {
            return Ok(None);
        }
        edit.state = table.state()?;
        Ok(Some(edit))
    }
}
