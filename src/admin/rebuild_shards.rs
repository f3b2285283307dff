//! A rebuild that several processes share. Each folds its own keys up to one cut, and writes their files. `finish` then
//! commits them all.

use std::collections::HashMap;

use super::first_load::create_if_missing;
use super::rebuild::{RebuildRequest, Rebuilding, Rebuilt, Refolded};
use super::refold::{Refold, check_can_split, row_shard};
use super::swap::{Swap, SwapKind, epoch_of, key_property};
use super::verify::missing_files;
use crate::change::schema::columns_of;
use crate::change::time::format_millis;
use crate::change::{Offsets, Shard};
use crate::clock;
use crate::config::{Config, Mode, Rules};
use crate::error::{Error, Result};
use crate::retry::Retries;
use crate::source::View;
use crate::stored_state::rebuild::{Part, Plan, Rebuild};
use crate::table::profile::{self, Profile};
use crate::table::state::State;
use crate::table::{FileList, Table};

/// Why the plan's files can no longer be committed to `main`.
fn outdated(plan: &Plan, main: &Table, profile: &Profile) -> Option<&'static str> {
    if plan.epoch != epoch_of(main) {
        Some("the table was rebuilt, or skipped a gap, since they began")
    } else if plan.rules != main.settings().rules.0 {
        Some("they ran under other table settings than this command")
    } else if plan.key != profile.key || main.metadata().schema_by_id(plan.schema_id).is_none() {
        Some("the table's key or schemas have changed since they began")
    } else if clock::now_ms() - plan.created_ms > clock::millis(main.settings().maintenance.orphan_grace / 2) {
        Some("they began more than half of `maintenance.orphan_grace` ago, so their files may have been cleaned up")
    } else {
        None
    }
}

/// The stored plan, if this shard can follow it. Otherwise a new one takes its place.
async fn agree_on_plan(own: &Rebuilding, view: &View, shards: u16) -> Result<(Plan, Rebuild)> {
    let (main, settings, mut retries) = (&own.main, own.main.settings(), Retries::for_conflicts());
    let new = Plan {
        id: clock::new_uuid(),
        created_ms: clock::now_ms(),
        shards,
        cut: view.all_ends(),
        topic_ids: view.topic_ids(),
        schema_id: main.schema().schema_id(),
        key: own.profile.key.clone(),
        epoch: epoch_of(main),
        rules: settings.rules.0.clone(),
        answers: serde_json::to_string(&(&settings.accept, settings.resnapshot))?,
    };
    loop {
        let stored = Rebuild::load_or_create(main).await?;
        // Another shard may have made it a moment after this one looked at the table.
        let mut main = main.clone();
        main.refresh().await?;
        let fits = |plan: &Plan| {
            (plan.shards, &plan.topic_ids, &plan.answers) == (shards, &new.topic_ids, &new.answers)
                && plan.cut.covers(&view.all_starts())
                && outdated(plan, &main, &own.profile).is_none()
        };
        if let Some(plan) = stored.plan.clone().filter(fits) {
            return Ok((plan, stored));
        }
        if let Some(why) = outdated(&new, &main, &own.profile) {
            return Err(Error::stop(format!("the shards cannot begin: {why}")));
        }
        if !stored.replace(Some(&new)).await? {
            retries.after_conflict().await?;
        }
    }
}

/// Refreshes `main`, and fails unless the plan still stands. `rules` are those that the table stored at the start.
async fn still_planned(main: &mut Table, plan: &Plan, rules: Option<&Rules>) -> Result<Rebuild> {
    main.refresh().await?;
    let stored = Rebuild::load_or_create(main).await?;
    let change = if profile::rules(main.metadata())?.as_ref() != rules {
        "the table's settings have changed"
    } else if stored.plan.as_ref().is_none_or(|now| now.id != plan.id) || plan.epoch != epoch_of(main) {
        "another shard has given up, or another rebuild has begun or finished"
    } else {
        return Ok(stored);
    };
    Err(Error::stop(format!("{change} meanwhile, so this shard's rows are not used; run all shards again")))
}

/// Returns the table, and how many rows the shard has written. None if it had done so before.
pub async fn rebuild_shard(
    config: &Config,
    request: &RebuildRequest<'_>,
    shard: Shard,
) -> Result<(Table, Option<u64>)> {
    create_if_missing(config, request.table, request.dump).await?;
    let mut own = Rebuilding::open(config, request.table).await?;
    // A shard that cannot run must not store a plan.
    check_can_split(shard, &own.main, &own.profile)?;
    if let Some(part) = own.outdated.first() {
        return Err(Error::bad_setting(format!(
            "table {} has another `{part}` now; run the command without --shard",
            own.main.name
        )));
    }
    let rules = own.rules.clone();
    let mut refold = Refold::new(config, &own.main, &own.profile).await?;
    let (mut input, mut view) = refold.open_source(request.dump).await?;
    let (plan, stored) = agree_on_plan(&own, &view, shard.count).await?;
    if stored.parts.contains_key(&shard.index) {
        return input.close().await.map(|()| (own.main, None));
    }
    if !view.all_ends().covers(&plan.cut) {
        input.close().await?;
        (input, view) = refold.open_source(request.dump).await?;
    }
    if !view.all_ends().covers(&plan.cut) {
        return Err(Error::stop("its topic ends before the cut of the other shards; give them all the same input"));
    }
    own.main.refresh().await?;
    let schema = own.main.metadata().schema_by_id(plan.schema_id).ok_or_else(|| Error::stale("its schema is gone"))?;
    let mut rows = row_shard(shard, &columns_of(schema)?, &own.main, &own.profile)?;
    if let Some(rows) = rows.as_mut().filter(|_| own.profile.mode == Mode::Append) {
        rows.columns.clear();
    }
    refold.keep_to(&own.main.name, rows);
    tracing::info!(table = %own.main.name, "table {}: shard {shard} reads its topics as they were at {}", own.main.name, format_millis(plan.created_ms));
    let copy = match own.fold(&refold, input, &view, Some(plan.cut.clone()), request).await? {
        Refolded::Accepted(copy) => copy,
        Refolded::Refused(refusal) => {
            // Most remedies add to the topic, so the next attempt must take a new cut.
            let mut retries = Retries::for_conflicts();
            while let Ok(stored) = still_planned(&mut own.main, &plan, rules.as_ref()).await
                && !stored.replace(None).await.map_err(|error| refusal.clone().at(error))?
            {
                retries.after_conflict().await.map_err(|error| refusal.clone().at(error))?;
            }
            return Err(refusal.at("all shards must run again"));
        }
    };
    let state = Rebuilding::state_of(&copy, &view).await?;
    if !state.offsets.covers(&plan.cut) {
        return Err(Error::stop("the shard has not reached the cut of the others"));
    }
    still_planned(&mut own.main, &plan, rules.as_ref()).await?;
    let (files, _) = own.write_rows(config, &copy).await?;
    let (rows, schema_id) = (files.iter().map(|new| new.file.record_count()).sum(), own.main.schema().schema_id());
    let paths: Vec<String> = files.iter().map(|new| new.file.file_path().to_owned()).collect();
    let files = FileList::write(&own.main, files).await?;
    let stored = match still_planned(&mut own.main, &plan, rules.as_ref()).await {
        Ok(stored) => stored,
        // They may hold a column that was purged meanwhile.
        Err(error) => return own.main.delete_files(files.paths().chain(paths).collect()).await.and(Err(error)),
    };
    let bad_records = own.failures.len();
    stored.add(&Part { plan: plan.id, shard: shard.index, files, schema_id, state, bad_records }).await?;
    Ok((own.main, Some(rows)))
}

/// What one process would have remembered. Every shard has seen the events that concern the whole table.
fn merged(states: impl Iterator<Item = State>, cut: &Offsets) -> State {
    let mut all = State { offsets: cut.clone(), ..State::default() };
    for state in states {
        state.losses.into_iter().for_each(|(cause, count)| all.count_loss(cause, count));
        for (name, mut memory) in state.fold {
            let Some(known) = all.fold.get_mut(&name) else {
                all.fold.insert(name, memory);
                continue;
            };
            for (partition, mark) in memory.partitions {
                let own = known.partitions.entry(partition).or_insert(mark);
                own.newest = own.newest.newer_of(mark.newest);
            }
            // These follow from a comparison with the shard's own rows.
            if let Some((own, other)) = known.snapshot.as_mut().zip(memory.snapshot) {
                own.keeps_older &= other.keeps_older;
                own.is_pending |= other.is_pending;
            }
            known.overwrites.append(&mut memory.overwrites);
            known.skipped.append(&mut memory.skipped);
        }
    }
    all
}

pub async fn finish_rebuild(config: &Config, name: &str) -> Result<Rebuilt> {
    let own = Rebuilding::open(config, name).await?;
    let (main, stored) = (&own.main, Rebuild::load(&own.main).await?);
    let refusal = |why: String| Error::stop(format!("{} is unchanged: {why}", main.name));
    let Some((plan, stored)) = stored.and_then(|stored| Some((stored.plan.clone()?, stored))) else {
        return Err(refusal("no rebuild in shards is under way; begin one with --shard I/N".into()));
    };
    if let Some(why) = outdated(&plan, main, &own.profile) {
        return Err(refusal(format!("its shards must run again, since {why}")));
    }
    let missing = (0..plan.shards).filter(|index| !stored.parts.contains_key(index));
    let missing: Vec<String> = missing.map(|index| Shard { index, count: plan.shards }.to_string()).collect();
    if !missing.is_empty() {
        let named = missing[..missing.len().min(20)].join(", ");
        return Err(refusal(format!(
            "{} of its shards have not finished, or wrote a column that has since been rewritten; run --shard for {named}",
            missing.len()
        )));
    }
    if !own.outdated.is_empty() || stored.parts.values().any(|part| part.files.is_outdated(main)) {
        stored.replace(None).await?;
        return Err(refusal(
            "rows were erased or `masking.secret` has changed since its shards ran; run them all again".into(),
        ));
    }
    let (mut files, mut written_with) = (Vec::new(), Vec::new());
    for part in stored.parts.values() {
        files.extend(part.files.read(main).await?);
        written_with.extend(main.metadata().schema_by_id(part.schema_id).cloned());
    }
    let sizes = files.iter().map(|new| (new.file.file_path().to_owned(), new.file.file_size_in_bytes()));
    if let Some(problem) = missing_files(main, sizes.collect()).await?.first() {
        stored.replace(None).await?;
        return Err(refusal(format!("{problem}; run all shards again")));
    }
    // All shards meet the same bad records.
    let bad_records = stored.parts.values().map(|part| part.bad_records).max().unwrap_or(0);
    let state =
        State { topic_ids: plan.topic_ids, ..merged(stored.parts.values().map(|own| own.state.clone()), &plan.cut) };
    // A running sink may change the key before the commit, which must then restore the one that the shards folded by.
    let properties = HashMap::from_iter(key_property(main).map(|key| (profile::KEY.to_owned(), key.clone())));
    let swap = Swap {
        files,
        state,
        written_with,
        schema: None,
        properties,
        planned_in: plan.epoch,
        has_whole_history: false,
        kind: SwapKind::Shards,
    };
    let (table, rows) = own.commit(config, swap).await?;
    // The table's new epoch has ended the plan already, and what is left of it is orphans.
    let manifests = stored.parts.values().flat_map(|part| part.files.paths()).collect();
    if stored.replace(None).await.is_ok() {
        let _ = table.delete_files(manifests).await;
    }
    Ok(Rebuilt { table, rows, bad_records })
}
