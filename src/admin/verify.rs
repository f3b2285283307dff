//! Checks a table's files, offsets, keys and rows.

use std::collections::BTreeMap;
use std::path::Path;

use futures::{StreamExt, TryStreamExt};
use roaring::RoaringTreemap;
use tokio_util::sync::CancellationToken;

use super::compare::{Comparison, Reference, Side};
use super::completeness::began_empty;
use super::finding::Findings;
use super::refold::Refold;
use crate::change::{Offsets, Op, TopicPartition};
use crate::changelog::{self, Projection};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::materialize::identity;
use crate::query::find_own_table;
use crate::table::profile::{self, Profile};
use crate::table::state::{State, ancestry};
use crate::table::{Selection, Table};

async fn missing_files(table: &Table) -> Result<Vec<String>> {
    let files: BTreeMap<String, u64> =
        table.contents().await?.files().map(|entry| (entry.path().to_owned(), entry.bytes())).collect();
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
}

impl Verifier<'_> {
    /// `fold` is the table folded again, the changelog of that fold, and whether it had the whole history.
    async fn compare(&mut self, claim: &str, fold: Option<(&Table, Option<&Table>, bool)>) -> Result<()> {
        let (settings, columns, cut) = (self.main.settings(), self.main.columns()?, self.main.state()?.offsets);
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
        let identity = identity(&columns, &self.profile.key, settings);
        let comparison =
            Comparison { main: Side::of(self.main).await?, reference, columns: &columns, identity: &identity };
        let (problems, count) = comparison.differences(self.config.memory_limit / 2).await?;
        self.findings.claim(claim, &problems, count)
    }

    async fn against_changelog(&mut self, log: &Table) -> Result<()> {
        let (range, cut) = (log.state()?, self.main.state()?.offsets);
        let refold = Refold::new(self.config, self.main, self.profile)?;
        let copy = refold
            .create(
                self.main,
                self.profile,
                &State { offsets: range.start.clone(), epoch: range.epoch, ..State::default() },
            )
            .await?;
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
        let (refold, state) = (Refold::new(self.config, self.main, self.profile)?, self.main.state()?);
        let (input, view) = refold.open_source(dump).await?;
        let topics = view.topics.keys().cloned().collect();
        let starts: Offsets = view.partitions(&topics).map(|(at, held)| (at, held.start)).collect();
        let ends: Offsets = view.partitions(&topics).map(|(at, held)| (at, held.end)).collect();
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
            offsets: if state.epoch == 0 { profile::origin(self.main.metadata())?.offsets } else { Offsets::default() },
            ..State::default()
        };
        let is_complete =
            self.main.property(profile::CREATED) == Some(true) && state.epoch == 0 && origin.offsets.covers(&starts);
        origin.offsets.raise_to(&starts);
        let mut copy = refold.create(self.main, self.profile, &origin).await?;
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

pub async fn verify_table(
    config: &Config,
    name: &str,
    against_kafka: bool,
    dump: Option<&Path>,
    shutdown: CancellationToken,
    findings: Findings,
) -> Result<()> {
    let (main, profile) = find_own_table(config, name).await?;
    let log = changelog::load(&main).await?;
    let mut verifier = Verifier { config, main: &main, profile: &profile, findings };
    let mut missing = missing_files(&main).await?;
    if let Some(log) = &log {
        missing.extend(missing_files(log).await?);
    }
    verifier.findings.claim("every file exists", &missing[..missing.len().min(20)], missing.len())?;
    if missing.is_empty() {
        let holes = offset_holes(&main, log.as_ref()).await?;
        verifier.findings.claim("the offsets have no hole", &holes, holes.len())?;
        if !profile.key.is_empty() {
            verifier.compare("keys are unique", None).await?;
        }
        if let Some(log) = log.as_ref().filter(|_| holes.is_empty()) {
            verifier.against_changelog(log).await?;
        }
        if against_kafka || dump.is_some() {
            verifier.against_source(dump, &shutdown).await?;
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
