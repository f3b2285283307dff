//! Erases rows physically, beside a running sink. Each step can be repeated after a kill.
//!
//! The keys are stored first, and each commit that follows starts a new generation. A writer that began earlier can
//! then commit nothing, and starts over with those keys left out.

use std::sync::Arc;

use iceberg::spec::Transform;
use iceberg::{TableRequirement, TableUpdate};

use super::erase_filter::{reach_ends, stored_cutoff, stored_filter};
use super::forget::forget_past;
use super::publish::follow;
use super::target::find_table_to_rewrite;
use crate::change::{Cutoff, ErasedKeys};
use crate::changelog;
use crate::config::{Config, DeadLetterTarget, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::erase::{Holders, Search, has_applied_later_rows, remove_events};
use crate::maintain::{Work, forget};
use crate::materialize::effective_format;
use crate::query::load_all;
use crate::retry::Retries;
use crate::stored_state::erased;
use crate::table::profile::{self, Profile};
use crate::table::{Change, Table};
use crate::transform::{Evaluator, key_columns};

/// A row that the source keeps changing is erased this often at most. Its next change brings it back whole.
const MAX_ROUNDS: usize = 3;

/// What an erasure did, or in a dry run would do.
#[derive(Default)]
pub struct Erasure {
    pub keys: usize,
    pub rows: u64,
    /// Data and delete files of any snapshot that had the rows.
    pub files: usize,
    pub events: u64,
    /// Keys that match only in an earlier version.
    pub spared: usize,
    pub tags: Vec<String>,
    pub keeps_history: bool,
    pub work: Work,
    /// Why the records that Kafka holds unread are not covered, if they are not.
    pub unread: Option<String>,
    /// Whether the filter needed rows' values, and the table lacked some changes.
    pub is_behind: bool,
    pub dead_letter_topic: Option<String>,
    /// The other tables that its topics feed.
    pub siblings: Vec<TableName>,
}

struct Eraser<'a> {
    config: &'a Config,
    main: Table,
    profile: Profile,
    filter: Evaluator,
    dry_run: bool,
    done: Erasure,
}

impl Eraser<'_> {
    /// The number of the first erasure that has not ended.
    fn unfinished(&self) -> Option<i64> {
        self.main.property(profile::ERASING).filter(|first| *first > 0)
    }

    /// The keys that the filter finds, and those of erasures that have not ended.
    async fn find_keys(&mut self, log: Option<&Table>, cutoff: &mut Cutoff) -> Result<ErasedKeys> {
        let names = match self.profile.key.is_empty() {
            true => self.filter.expression.columns.iter().cloned().collect(),
            false => self.profile.key.clone(),
        };
        let found = Search { main: &self.main, filter: &self.filter, key: &names }.run(log, cutoff).await?;
        let (mut keys, first) = (erased::load(&self.main).await?, self.unfinished().unwrap_or(i64::MAX));
        for list in keys.lists.values_mut() {
            list.retain(|_, own| own.number >= first);
        }
        let (list, own) =
            (keys.lists.entry(key_columns(names, &self.main.state()?.shaping)).or_default(), Arc::new(cutoff.clone()));
        list.extend(found.keys.into_iter().map(|key| (key, own.clone())));
        keys.lists.retain(|_, list| !list.is_empty());
        (self.done.keys, self.done.spared) = (keys.lists.values().map(|list| list.len()).sum(), found.spared);
        Ok(keys)
    }

    /// The tags whose snapshots have the rows, with those snapshots. Fails for such a branch.
    async fn tags_with(&self, holders: &Holders<'_>) -> Result<Vec<(String, i64)>> {
        let mut tags = Vec::new();
        for (name, reference) in forget::foreign_refs(&self.main) {
            let contents = self.main.contents_of(self.main.metadata().snapshot_by_id(reference.snapshot_id)).await?;
            match contents.files().any(|entry| holders.holds(entry)) {
                true if reference.is_branch() => {
                    return Err(Error::stop(format!(
                        "its branch {name:?} has those rows too; remove it with an engine"
                    )));
                }
                true => tags.push((name.clone(), reference.snapshot_id)),
                false => {}
            }
        }
        Ok(tags)
    }

    async fn remove_tags(&mut self, tags: &[(String, i64)]) -> Result<()> {
        let stage = |main: &Table| {
            let left = || tags.iter().filter(|(name, _)| main.loaded().refs.contains_key(name));
            let is_same = |(name, id): &(String, i64)| TableRequirement::RefSnapshotIdMatch {
                r#ref: name.clone(),
                snapshot_id: Some(*id),
            };
            let removals = left().map(|(name, _)| TableUpdate::RemoveSnapshotRef { ref_name: name.clone() });
            Ok(Change::metadata(left().map(is_same).collect(), removals.collect()))
        };
        self.main.commit_metadata(stage).await.map(drop)
    }

    /// Takes the rows out of the current files. Returns whether later changes of theirs were applied meanwhile.
    async fn remove_rows(&mut self) -> Result<bool> {
        self.main.refresh().await?;
        let mut log = changelog::load(&self.main).await?;
        let mut cutoff = stored_cutoff(&self.main, log.as_ref()).await?;
        let applied = self.main.state()?.offsets;
        self.done.unread = match self.config.kafka.brokers {
            Some(_) => reach_ends(self.config, &self.main, &self.profile, &mut cutoff)
                .await
                .err()
                .map(|error| error.to_string()),
            None => Some("no brokers are set".into()),
        };
        let is_on_key = self.filter.expression.columns.iter().all(|name| self.profile.key.contains(name));
        self.done.is_behind = !is_on_key && !self.profile.key.is_empty() && !applied.covers(&cutoff.offsets);
        let keys = self.find_keys(log.as_ref(), &mut cutoff).await?;
        let mut holders = Holders::find(&self.main, &keys, effective_format(&self.main, &self.profile)?).await?;
        let tags = self.tags_with(&holders).await?;
        self.done.tags.extend(tags.iter().map(|(name, _)| name.clone()));
        self.done.files = self.done.files.max(holders.file_count());
        if let Some(log) = log.as_mut().filter(|_| self.dry_run) {
            self.done.events = remove_events(&self.main, log, &keys, &cutoff, true).await?;
        }
        if self.dry_run || keys.lists.is_empty() {
            self.done.rows = holders.deleted_rows;
            return Ok(false);
        }
        let numbers =
            [(profile::ERASURES, cutoff.number), (profile::ERASING, self.unfinished().unwrap_or(cutoff.number))];
        self.main.set_properties(numbers.map(|(name, number)| (name.to_owned(), number.to_string())).into()).await?;
        erased::store(&self.main, &keys, &cutoff).await?;
        if let Some(log) = &mut log {
            log.commit_snapshot(&[], |log, _| log.next_generation().map(Some)).await?;
            self.done.events += remove_events(&self.main, log, &keys, &cutoff, false).await?;
        }
        self.main.refresh().await?;
        let landed = self.main.commit(&mut holders).await?.ok_or_else(|| Error::stale("it changed meanwhile"))?;
        self.done.rows += holders.deleted_rows;
        self.done.files = self.done.files.max(holders.file_count());
        holders.rewrite(&mut self.main, self.config.memory_limit / 8).await?;
        self.remove_tags(&tags).await?;
        let Some(log) = &mut log else { return Ok(false) };
        log.refresh().await?;
        has_applied_later_rows(&self.main, log, &keys, &cutoff, &landed.edit.state.offsets).await
    }

    /// `was_unfinished` says that a kill may have come after the rows left the snapshots, and before they left storage.
    async fn run(&mut self, was_unfinished: bool) -> Result<()> {
        for _ in 0..MAX_ROUNDS {
            if !self.remove_rows().await? {
                break;
            }
        }
        // Manifests keep the partition values of files that are gone.
        let shows_values = (self.main.metadata().partition_specs_iter().flat_map(|spec| spec.fields()))
            .any(|field| matches!(field.transform, Transform::Identity | Transform::Truncate(_)));
        self.done.keeps_history = self.done.files == 0 && !was_unfinished && !(shows_values && self.done.keys > 0);
        if self.dry_run {
            return Ok(());
        }
        forget_past(self.config, &mut self.main, &self.profile, self.done.keeps_history, &mut self.done.work).await?;
        let ended = self.unfinished().map(|_| (profile::ERASING.to_owned(), "0".to_owned()));
        self.main.set_properties(ended.into_iter().collect()).await
    }
}

async fn siblings(config: &Config, main: &Table, profile: &Profile) -> Result<Vec<TableName>> {
    let shares_topic =
        async |table: Table, own: Profile| (!own.topics.is_disjoint(&profile.topics)).then_some(table.name);
    let (names, _) = load_all(config, main.catalog(), shares_topic).await?;
    Ok(names.into_iter().flatten().filter(|name| *name != main.name).collect())
}

pub async fn erase_rows(config: &Config, name: &str, filter: &str, dry_run: bool) -> Result<(TableName, Erasure)> {
    let (main, profile) = find_table_to_rewrite(config, name).await?;
    let (name, filter) = (main.name.clone(), stored_filter(&main, &profile, filter).await?);
    let in_table = |error: Error| error.at(format_args!("table {name}"));
    forget::check_may_delete(&main).map_err(in_table)?;
    let dead_letter_topic = match &config.dead_letter_target {
        DeadLetterTarget::Topic(topic) => Some(topic.clone()),
        DeadLetterTarget::Table(_) => None,
    };
    let done = Erasure { siblings: siblings(config, &main, &profile).await?, dead_letter_topic, ..Erasure::default() };
    let (mut eraser, mut retries) = (Eraser { config, main, profile, filter, dry_run, done }, Retries::new(true));
    let was_unfinished = eraser.unfinished().is_some();
    // The sink's maintenance can take a file away at any moment.
    while let Err(error) = eraser.run(was_unfinished).await {
        if error.kind != ErrorKind::Stale || !retries.allow(&error) {
            return Err(in_table(error));
        }
        retries.wait().await;
    }
    if !dry_run {
        follow(config, &mut eraser.main).await?;
    }
    Ok((name, eraser.done))
}
