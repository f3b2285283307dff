//! Folds a table's topics again from their earliest offsets, and swaps the result in with one commit.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use async_trait::async_trait;
use iceberg::spec::SchemaRef;
use tokio_util::sync::CancellationToken;

use super::completeness::{Held, holds_a_snapshot, holds_whole_history};
use super::refold::Refold;
use super::target::find_table_to_rewrite;
use crate::change::{Cause, TopicPartition, conform};
use crate::config::{Config, Mode, TableSettings};
use crate::coordinator::exclusion;
use crate::dead_letters::DeadLetters;
use crate::error::{Error, Result};
use crate::observe::TableStates;
use crate::source::View;
use crate::table::evolve::Evolution;
use crate::table::state::State;
use crate::table::{Altered, Change, Edit, LiveRows, NewFile, Table, TableWriter, Writer, profile, rewrite};
use crate::{changelog, stored_state};

async fn swap_in(
    main: &mut Table,
    refold: &Table,
    settings: &TableSettings,
    view: &View,
    run_bytes: usize,
) -> Result<u64> {
    let (columns, mut evolution) = (refold.columns()?, Evolution::new(main.columns()?, &settings.renamed));
    evolution.widen_for(&columns, &BTreeSet::new())?;
    let key_of = |table: &Table| table.metadata().properties().get(profile::KEY).cloned();
    let properties = HashMap::from_iter(key_of(refold).map(|key| (profile::KEY.to_owned(), key)));
    let mut key = profile::identifier_names(main.metadata());
    key.retain(|_| key_of(refold) == key_of(main));
    let Altered::Done = main.alter(&evolution, settings, &|name| !key.iter().any(|own| own == name)).await? else {
        return Err(Error::stop("the table's columns changed meanwhile; run `frazil rebuild` again"));
    };
    let (own, written_with, mut writer) =
        (main.columns()?, main.schema().clone(), TableWriter::new(main, main.schema().clone(), false)?);
    let (live, mut run) =
        (LiveRows::load(refold, &refold.contents().await?).await?, Vec::<Vec<arrow::array::ArrayRef>>::new());
    for file in live.files.values() {
        let mut reader = file.open(refold, &columns).await?;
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
    let mut state = State { applied: None, fold_id: None, ..stored_state::expand(refold, refold.state()?).await? };
    state.topic_ids = view.topics.iter().filter_map(|(name, topic)| Some((name.clone(), topic.id.clone()?))).collect();
    let starts = view.topics.iter().flat_map(|(name, topic)| {
        topic
            .partitions
            .iter()
            .map(|(&partition, held)| (TopicPartition { topic: name.clone(), partition }, held.start))
    });
    state.offsets.raise_to(&starts.collect());
    let mut swap = Swap { files: writer.into_files().await?, state, written_with, properties };
    main.refresh().await?;
    main.commit(&mut swap).await?;
    Ok(live.files.values().map(|file| file.live_rows()).sum())
}

/// Replaces all of a table's files, whatever it has by then.
struct Swap {
    files: Vec<NewFile>,
    state: State,
    written_with: SchemaRef,
    properties: HashMap<String, String>,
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
        Ok(Some(
            Edit { added: self.files.clone(), removed, state, properties: self.properties.clone(), ..Edit::default() }
                .into(),
        ))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.files.iter().collect()
    }
}

/// Returns the table, and how many rows it has now.
pub async fn rebuild_table(
    config: &Config,
    name: &str,
    dump: Option<&Path>,
    accept_loss: bool,
    shutdown: CancellationToken,
) -> Result<(Table, u64)> {
    let (mut main, profile) = find_table_to_rewrite(config, name).await?;
    let exclusions = exclusion::examine(&main).await?;
    if let Err(error) = exclusions.check(&main) {
        return main.set_properties(exclusions.properties).await.and(Err(error));
    }
    let refold = Refold::new(config, &main, &profile)?;
    let (input, view) = refold.open_source(dump).await?;
    let mut copy = refold.create(&main, &profile, &State::default()).await?;
    let may_be_compacted = input.may_be_compacted().await?;
    refold.fold_source(&mut copy, input, None, DeadLetters::new(config, main.catalog())?, &shutdown).await?;
    // A copy never waits, and counts what the topic leaves undecided.
    let mut undecided = copy.state()?.losses;
    let was_answered = |cause: Cause| {
        cause == Cause::MissingRows
            && (main.settings().resnapshot.is_some() || main.state().is_ok_and(|own| own.losses.contains_key(&cause)))
    };
    undecided.retain(|cause, _| !main.settings().accepts(*cause) && !was_answered(*cause));
    let held = Held {
        whole_history: holds_whole_history(&main, &view).unwrap_or(false),
        snapshot: holds_a_snapshot(&copy, &view).await?,
        may_be_compacted,
        lacks_values: copy.state()?.losses.contains_key(&Cause::UnavailableValue),
    };
    let keeps_history = profile.mode == Mode::Append || main.settings().soft_deletes;
    if let Some(loss) = held.loss(keeps_history).filter(|_| !accept_loss) {
        return Err(Error::stop(format!("{} is unchanged: {loss}", main.name)));
    }
    if let Some((cause, count)) = undecided.first_key_value().filter(|_| !accept_loss) {
        let remedy = match cause {
            Cause::DuplicateKey => "Set the table's `key` to unique columns, or key = []".to_owned(),
            _ if !cause.is_healed_by_snapshot() => format!("Set accept = [\"{cause}\"]"),
            _ => "Have Debezium take a new snapshot, and rebuild with resnapshot = \"replace\"".to_owned(),
        };
        return Err(Error::stop(format!(
            "{} is unchanged: its topic does not decide its rows ({count} times {cause}). {remedy}; or pass --accept-loss",
            main.name
        )));
    }
    let settings = main.settings().clone();
    main.set_properties(exclusions.properties).await?;
    let rows = swap_in(&mut main, &copy, &settings, &view, config.memory_limit / 16).await?;
    if profile.mode == Mode::Upsert {
        let loaded = changelog::load(&main).await?;
        changelog::open(&mut main, loaded).await?;
    }
    TableStates::new(Some(&config.state_dir)).forget(&main.name);
    Ok((main, rows))
}
