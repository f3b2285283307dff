//! `frazil rebuild`: folds a table's topics again from their earliest offsets, and swaps the result in with one commit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use async_trait::async_trait;
use iceberg::spec::SchemaRef;
use tokio_util::sync::CancellationToken;

use super::output::print;
use super::scratch::Scratch;
use super::tables::find_table_to_rewrite;
use crate::change::{Op, SnapshotMark, Stamp, TopicPartition, conform};
use crate::changelog::{self, Projection};
use crate::config::{Config, Mode, TableSettings};
use crate::coordinator::exclusion;
use crate::error::{Error, Result};
use crate::observe::Board;
use crate::source::{DeadLetters, Topic, View};
use crate::stored_state;
use crate::table::evolve::Evolution;
use crate::table::state::State;
use crate::table::{Altered, Change, Edit, LiveRows, NewFile, Selection, Table, TableWriter, Writer, profile, rewrite};

/// Whether the table was made from these very topics, from their first record, and they have lost nothing since.
pub fn holds_whole_history(main: &Table, view: &View) -> Result<bool> {
    let state = main.state()?;
    let is_same = |(name, topic): (&std::sync::Arc<str>, &Topic)| {
        topic.id.is_some()
            && state.topic_ids.get(name) == topic.id.as_ref()
            && topic.partitions.values().all(|held| held.start == 0)
    };
    Ok(began_empty(main)? && view.topics.iter().all(is_same))
}

pub fn began_empty(main: &Table) -> Result<bool> {
    Ok(main.property(profile::CREATED) == Some(true)
        && main.state()?.epoch == 0
        && profile::origin(main.metadata())?.offsets.is_empty())
}

/// The newest moment from which one topic's events say everything about its table, as far as they have been seen.
#[derive(Default)]
struct Evidence {
    /// Each partition's first event, and whether that begins a snapshot.
    firsts: BTreeMap<i32, (Stamp, bool)>,
    snapshot_starts: Vec<Stamp>,
    snapshot_ends: Vec<Stamp>,
    truncates: Vec<Stamp>,
}

impl Evidence {
    /// A snapshot or truncate counts only if no partition may have lost what came after it.
    fn is_complete(&self, topic: &Topic) -> bool {
        let reaches_back = |partition: &i32, moment: &Stamp| {
            self.firsts
                .get(partition)
                .is_some_and(|(first, begins)| first.is_older_than(moment) || (*begins && first == moment))
        };
        let covers = |moment: &Stamp| {
            topic.partitions.iter().all(|(partition, held)| held.start == 0 || reaches_back(partition, moment))
        };
        let begins = |end: &Stamp| self.snapshot_starts.iter().rfind(|start| start.position == end.position).copied();
        self.truncates.iter().any(covers) || self.snapshot_ends.iter().any(|end| covers(&begins(end).unwrap_or(*end)))
    }
}

async fn holds_a_snapshot(scratch: &Table, view: &View) -> Result<bool> {
    let Some(log) = changelog::load(scratch).await? else { return Ok(false) };
    let (projection, mut topics) = (Projection::new(&log, &[])?, BTreeMap::<_, Evidence>::new());
    for file in changelog::files_in_order(&log).await? {
        let mut reader = projection.open(&log, &file, Selection::All).await?;
        while let Some((events, _)) = projection.next(&mut reader).await? {
            for event in events {
                let (evidence, stamp) = (topics.entry(event.at.topic.clone()).or_default(), event.stamp());
                evidence.firsts.entry(event.at.partition).or_insert((stamp, event.snapshot == SnapshotMark::First));
                match (event.op, event.snapshot) {
                    (Op::Truncate, _) => evidence.truncates.push(stamp),
                    (Op::Read, SnapshotMark::First) => evidence.snapshot_starts.push(stamp),
                    (Op::Read, SnapshotMark::Last) => evidence.snapshot_ends.push(stamp),
                    _ => {}
                }
            }
        }
    }
    Ok(view.topics.iter().all(|(name, topic)| topics.get(name).is_some_and(|evidence| evidence.is_complete(topic))))
}

async fn swap_in(
    main: &mut Table,
    scratch: &Table,
    settings: &TableSettings,
    view: &View,
    run_bytes: usize,
) -> Result<u64> {
    let (columns, mut evolution) = (scratch.columns()?, Evolution::new(main.columns()?, &settings.renamed));
    evolution.admit(&columns, &BTreeSet::new())?;
    let key = profile::identifier_names(main.metadata());
    let Altered::Done = main.alter(&evolution, settings, &|name| !key.iter().any(|own| own == name)).await? else {
        return Err(Error::stop("the table's columns changed meanwhile; run `frazil rebuild` again"));
    };
    let (own, written_with, mut writer) =
        (main.columns()?, main.schema().clone(), TableWriter::new(main, main.schema().clone(), false)?);
    let (live, mut run) =
        (LiveRows::load(scratch, &scratch.contents().await?).await?, Vec::<Vec<arrow::array::ArrayRef>>::new());
    for file in live.files.values() {
        let mut reader = file.open(scratch, &columns).await?;
        while let Some(arrays) = reader.next().await? {
            run.push(conform(&columns, &arrays, &own, arrays[0].len())?);
            if run.iter().flatten().map(|array| array.get_buffer_memory_size()).sum::<usize>() >= run_bytes {
                writer.write(&rewrite::join(&std::mem::take(&mut run))?, &[]).await?;
            }
        }
    }
    if !run.is_empty() {
        writer.write(&rewrite::join(&run)?, &[]).await?;
    }
    let mut state = State { applied: None, fold_id: None, ..stored_state::expand(scratch, scratch.state()?).await? };
    state.topic_ids = view.topics.iter().filter_map(|(name, topic)| Some((name.clone(), topic.id.clone()?))).collect();
    let starts = view.topics.iter().flat_map(|(name, topic)| {
        topic
            .partitions
            .iter()
            .map(|(&partition, held)| (TopicPartition { topic: name.clone(), partition }, held.start))
    });
    state.offsets.raise_to(&starts.collect());
    let mut swap = Swap { files: writer.into_files().await?, state, written_with };
    main.refresh().await?;
    main.commit(&mut swap).await?;
    Ok(live.files.values().map(|file| file.live_rows()).sum())
}

/// Replaces all of a table's files, whatever it has by then.
struct Swap {
    files: Vec<NewFile>,
    state: State,
    written_with: SchemaRef,
}

#[async_trait]
impl Writer for Swap {
    async fn stage(&mut self, main: &Table) -> Result<Option<Change>> {
        if !main.has_fields_of(&self.written_with) {
            return Err(Error::stop("the table's columns changed meanwhile; run `frazil rebuild` again"));
        }
        // A new epoch tells running workers that their offsets, and the changelog, no longer count.
        let changelog_epoch =
            changelog::load(main).await?.and_then(|log| log.state().ok()).map_or(0, |state| state.epoch);
        let epoch = main.state().map_or(0, |state| state.epoch).max(changelog_epoch) + 1;
        let state = stored_state::bound(main, State { epoch, ..self.state.clone() }).await?;
        let removed = main.contents().await?.files().cloned().collect();
        Ok(Some(Edit { added: self.files.clone(), removed, state, ..Edit::default() }.into()))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.files.iter().collect()
    }
}

pub async fn rebuild(
    config: &Config,
    name: &str,
    dump: Option<&Path>,
    accept_loss: bool,
    shutdown: CancellationToken,
) -> Result<()> {
    let (mut main, profile) = find_table_to_rewrite(config, name).await?;
    let exclusions = exclusion::examine(&main).await?;
    if let Err(error) = exclusions.check(&main) {
        return main.set_properties(exclusions.properties).await.and(Err(error));
    }
    let scratch = Scratch::new(config, &main, &profile)?;
    let (input, view) = scratch.open_source(dump).await?;
    let mut copy = scratch.create(&main, &profile, &State::default()).await?;
    scratch.fold_source(&mut copy, input, None, DeadLetters::new(config, main.catalog())?, &shutdown).await?;
    if !accept_loss && !holds_whole_history(&main, &view).unwrap_or(false) && !holds_a_snapshot(&copy, &view).await? {
        return Err(Error::stop(format!(
            "the topic does not hold a complete snapshot of the source, so a rebuild of {} would lose rows; it is unchanged. \
             Have Debezium take a new snapshot and then rebuild, or pass --accept-loss",
            main.name
        )));
    }
    let settings = main.settings().clone();
    main.set_properties(exclusions.properties).await?;
    let rows = swap_in(&mut main, &copy, &settings, &view, config.memory_limit / 16).await?;
    if profile.mode == Mode::Upsert {
        changelog::open(&mut main).await?;
    }
    Board::new(Some(&config.state_dir)).forget(&main.name);
    print(format!("{} is rebuilt, with {rows} rows", main.name))?;
    super::publish::follow(config, &mut main).await
}
