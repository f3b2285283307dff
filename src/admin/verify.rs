//! Checks a table's files, offsets, keys and rows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use futures::{StreamExt, TryStreamExt};
use roaring::RoaringTreemap;
use tokio_util::sync::CancellationToken;

use super::compare::{Comparison, Reference, Side};
use super::completeness::began_empty;
use super::finding::Findings;
use super::refold::{Refold, row_shard};
use crate::change::{Offsets, Op, RowShard, Shard, TopicPartition};
use crate::changelog::{self, Projection};
use crate::config::Config;
use crate::dead_letters::check_has_removed_letters;
use crate::error::{Error, ErrorKind, Result};
use crate::materialize::identity;
use crate::query::{find_own_table, snapshot_by_id};
use crate::table::profile::{self, Profile};
use crate::table::state::{State, ancestry};
use crate::table::{Selection, Table};

/// What is wrong with these files, which are given with their sizes.
pub async fn missing_files(table: &Table, files: BTreeMap<String, u64>) -> Result<Vec<String>> {
    let last_byte = |(path, size): (String, u64)| async move {
        match table.store().read_ranges(&path, std::slice::from_ref(&(size.saturating_sub(1)..size))).await {
            Err(error) if error.kind == ErrorKind::Stale => {
                Ok(Some(format!("{path} is missing, or shorter than its manifest says")))
            }
            read => read.map(|_| None),
        }
    };
    Ok(futures::stream::iter(files)
        .map(last_byte)
        .buffered(16)
        .try_collect::<Vec<_>>()
        .await?
        .into_iter()
        .flatten()
        .collect())
}

/// Kafka's own offsets have gaps, so a hole shows as offsets that go back, as a changelog that starts past the cut,
/// or as a changelog whose files were taken out without its start moving.
async fn offset_holes(main: &Table, log: Option<&Table>) -> Result<Vec<String>> {
    let mut holes = Vec::new();
    for table in [main].into_iter().chain(log) {
        let line: Vec<_> = ancestry(table.metadata(), table.head())
            .map(|snapshot| Ok((snapshot, State::in_summary(snapshot)?)))
            .collect::<Result<_>>()?;
        let states: Vec<_> =
            line.iter().filter_map(|(snapshot, state)| Some((snapshot.snapshot_id(), state.as_ref()?))).collect();
        let goes_back = |pair: &&[(i64, &State)]| {
            pair[0].1.epoch == pair[1].1.epoch
                && pair[0].1.start == pair[1].1.start
                && !pair[0].1.offsets.covers(&pair[1].1.offsets)
        };
        holes.extend(
            states.windows(2).filter(goes_back).map(|pair| {
                format!("snapshot {} of {} has lower offsets than the one before it", pair[0].0, table.name)
            }),
        );
        let is_foreign_change = |(snapshot, state): &&(&iceberg::spec::SnapshotRef, Option<State>)| {
            state.is_none() && snapshot.summary().operation != iceberg::spec::Operation::Replace
        };
        holes.extend(line.iter().filter(|_| table.name != main.name).filter(is_foreign_change).map(|(snapshot, _)| {
            format!("someone else changed the changelog's rows in snapshot {}", snapshot.snapshot_id())
        }));
    }
    let Some(log) = log else { return Ok(holes) };
    let (range, projection, mut seen) =
        (log.state()?, Projection::new(log, &[])?, BTreeMap::<TopicPartition, RoaringTreemap>::new());
    if !changelog::continues(&range, &main.state()?) {
        holes.push(
            "the table's offsets lie outside its changelog's range; the next run starts a new changelog from them"
                .into(),
        );
    }
    for file in changelog::files_in_order(log).await? {
        let mut reader = projection.open(log, &file, Selection::All).await?;
        while let Some((events, _)) = projection.next(&mut reader).await? {
            let mut stray = events.iter().filter(|event| event.op != Op::Before);
            let stray = stray.find(|event| {
                !seen.entry(event.at.clone()).or_default().insert(event.offset.cast_unsigned())
                    || !range.offsets.passed(&event.at, event.offset)
            });
            holes.extend(stray.map(|event| {
                format!("the changelog holds {} offset {} twice, or past its end", event.at, event.offset)
            }));
        }
    }
    Ok(holes)
}

struct Verifier<'a> {
    config: &'a Config,
    main: &'a Table,
    profile: &'a Profile,
    findings: Findings,
    shard: Option<RowShard>,
}

impl Verifier<'_> {
    async fn refold(&self) -> Result<Refold> {
        let mut refold = Refold::new(self.config, self.main, self.profile).await?;
        refold.keep_to(&self.main.name, self.shard.clone());
        Ok(refold)
    }

    /// Returns whether the files are there, and whether the offsets have no hole.
    async fn check_storage(&mut self, log: Option<&Table>) -> Result<(bool, bool)> {
        let mut missing = Vec::new();
        for table in [self.main].into_iter().chain(log) {
            let files = table.contents().await?.files().map(|entry| (entry.path().to_owned(), entry.bytes())).collect();
            missing.extend(missing_files(table, files).await?);
        }
        self.findings.claim("every file exists", &missing[..missing.len().min(20)], missing.len())?;
        if !missing.is_empty() {
            return Ok((false, false));
        }
        let holes = offset_holes(self.main, log).await?;
        self.findings.claim("the offsets have no hole", &holes, holes.len())?;
        Ok((true, holes.is_empty()))
    }

    /// `fold` is the table folded again, the changelog of that fold, and whether it had the whole history.
    async fn compare(&mut self, claim: &str, fold: Option<(&Table, Option<&Table>, bool)>) -> Result<()> {
        let (settings, columns, cut) = (self.main.settings(), self.main.columns()?, self.main.state()?.offsets);
        if self.profile.keeps_versions && fold.is_some_and(|(.., is_complete)| !is_complete) {
            return self.findings.claim(
                "its versions are not compared with changes that lack the start of their history",
                &[],
                0,
            );
        }
        let reference = match fold {
            Some((table, log, is_complete)) => Some(Reference {
                rows: Side::of(table).await?,
                is_complete,
                changelog: log.map(|log| (log, &cut)),
                leans_on_old_rows: settings.soft_deletes,
                // An event that wins in a partial fold may have lost to a row from before it.
                ignores_values: !is_complete && settings.order_by.is_some(),
            }),
            None => None,
        };
        let identity = match (self.profile.keeps_versions, &reference) {
            // Versions of one key can end in the same millisecond, so whole rows are compared.
            (true, Some(_)) => identity(&columns, &[], settings),
            _ => identity(&columns, &self.profile.key, settings),
        };
        let shard = self.shard.as_ref().map_or(Shard::WHOLE, |own| own.shard);
        let comparison =
            Comparison { main: Side::of(self.main).await?, reference, columns: &columns, identity: &identity, shard };
        let (problems, count) = comparison.differences(self.config.memory_limit / 2).await?;
        let claim = if shard == Shard::WHOLE { claim.to_owned() } else { format!("shard {shard}: {claim}") };
        self.findings.claim(&claim, &problems, count)
    }

    async fn against_changelog(&mut self, log: &Table) -> Result<()> {
        let (range, cut) = (log.state()?, self.main.state()?.offsets);
        let refold = self.refold().await?;
        let origin = State { offsets: range.start.clone(), epoch: range.epoch, ..State::default() };
        let copy = refold.create_for_changelog(self.main, self.profile, &origin).await?;
        let copy = refold.fold_changelog(copy, self.main.clone(), log.clone(), cut).await?;
        let is_complete = began_empty(self.main)? && range.start.is_empty();
        let claim = if is_complete {
            "the table agrees with its changelog"
        } else {
            "the table agrees with its changelog, for the keys that the retained part has"
        };
        self.compare(claim, Some((&copy, Some(log), is_complete))).await
    }

    async fn against_source(&mut self, dump: Option<&Path>, shutdown: &CancellationToken) -> Result<()> {
        let (refold, state) = (self.refold().await?, self.main.state()?);
        let (input, view) = refold.open_source(dump).await?;
        let (starts, ends) = (view.all_starts(), view.all_ends());
        let is_recreated = view.topics.iter().any(|(name, topic)| {
            topic.id.as_ref().zip(state.topic_ids.get(name)).is_some_and(|(now, stored)| now != stored)
        });
        if is_recreated || !ends.covers(&state.offsets) {
            return self.findings.claim(
                "the topic still has the table's offsets",
                &["it ends before them, or was recreated".into()],
                1,
            );
        }
        let behind = state.offsets.lag_behind(&ends);
        let mut origin = State {
            offsets: if state.is_unbroken() {
                profile::origin(self.main.metadata())?.offsets
            } else {
                Offsets::default()
            },
            ..State::default()
        };
        let is_complete =
            self.main.property(profile::CREATED) == Some(true) && state.is_unbroken() && origin.offsets.covers(&starts);
        origin.offsets.raise_to(&starts);
        let mut copy = refold.create(self.main, self.profile, &origin, &BTreeSet::new()).await?;
        refold.fold_source(&mut copy, input, Some(state.offsets), None, shutdown).await?;
        let claim = if is_complete {
            "the table agrees with its topic"
        } else {
            "the table agrees with its topic, for the keys that Kafka still has"
        };
        let claim = match behind {
            0 => claim.to_owned(),
            _ => format!("{claim}, up to its offsets; it has not applied the {behind} after them"),
        };
        self.compare(&claim, Some((&copy, changelog::load(&copy).await?.as_ref(), is_complete))).await
    }
}

pub struct VerifyRequest<'a> {
    pub table: &'a str,
    pub against_kafka: bool,
    pub dump: Option<&'a Path>,
    pub shard: Shard,
    /// The snapshot to check in place of the newest.
    pub snapshot: Option<i64>,
    pub shutdown: CancellationToken,
}

/// The changelog and the table's columns must still be as they were for that snapshot.
fn at_snapshot(main: Table, log: Option<&Table>, id: i64) -> Result<Table> {
    let snapshot = snapshot_by_id(&main, id)?;
    let state = main.state_at(Some(snapshot))?;
    let is_covered = log.map(Table::state).transpose()?.is_none_or(|range| changelog::continues(&range, &state));
    let is_head = main.head().is_some_and(|head| head.snapshot_id() == id);
    if !is_head && (!is_covered || snapshot.schema_id() != Some(main.schema().schema_id())) {
        return Err(Error::stop(format!(
            "snapshot {id} is from before the table's columns changed, or before its changelog begins; name a later one"
        )));
    }
    Ok(main.pinned_to(id))
}

pub async fn verify_table(config: &Config, request: &VerifyRequest<'_>, mut findings: Findings) -> Result<()> {
    let (mut main, profile) = find_own_table(config, request.table).await?;
    let (log, shard) = (changelog::load(&main).await?, row_shard(request.shard, &main.columns()?, &main, &profile)?);
    // Its changelog agrees with such a table, so no comparison with that would show it.
    if let Err(error) = check_has_removed_letters(&main) {
        findings.claim("the table has the changes of replayed dead letters", &[error.to_string()], 1)?;
    }
    if let Some(id) = request.snapshot {
        main = at_snapshot(main, log.as_ref(), id)?;
    }
    let mut verifier = Verifier { config, main: &main, profile: &profile, findings, shard };
    let (has_files, has_offsets) = match request.shard.is_first() {
        true => verifier.check_storage(log.as_ref()).await?,
        false => (true, true),
    };
    if has_files {
        if !profile.key.is_empty() {
            verifier.compare("keys are unique", None).await?;
        }
        if let Some(log) = log.as_ref().filter(|_| has_offsets) {
            verifier.against_changelog(log).await?;
        }
        if request.against_kafka || request.dump.is_some() {
            verifier.against_source(request.dump, &request.shutdown).await?;
        }
    }
    match verifier.findings.failures {
        0 => Ok(()),
        failed => Err(Error::stop(format!(
            "table {} failed {failed} of the checks; `frazil rebuild` folds it again from its topic",
            main.name
        ))),
    }
}
