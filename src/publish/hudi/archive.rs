//! Takes old instants off the active timeline.
//!
//! Readers take every file from before the timeline's start as committed. So a file that an archived instant replaced,
//! and that is still there or may yet arrive, first gets a mask: a newer, empty file with its id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;

use super::plan::{Plan, copy_prefix, is_copy};
use super::stored::{Listing, base_files, plan_uri, read_plan, timeline_uri};
use crate::clock;
use crate::error::Result;
use crate::storage::canonical_uri;
use crate::table::Table;
use crate::table::hudi_names::{BaseFile, Role, instant_text};

/// A mask stays at least this long, since a stalled process may still finish writing the file that it hides.
const MASK_MS: i64 = 3 * 86_400_000;

/// It has none of the table's columns, whose types may change while it is there.
fn empty_file() -> Result<Bytes> {
    let schema = Schema::new(vec![Field::new("_frazil_mask", DataType::Boolean, true)]);
    Ok(ArrowWriter::try_new(Vec::<u8>::new(), Arc::new(schema), None)?.into_inner()?.into())
}

/// Archives the instants of snapshots from before `horizon_ms`, the newest instant apart.
pub async fn archive(table: &Table, horizon_ms: i64) -> Result<()> {
    let listing = Listing::read(table).await?;
    let numbers: Vec<u64> = listing.plans.iter().copied().collect();
    let (mut spent, mut first_kept) = (Vec::<(u64, Plan)>::new(), None::<Plan>);
    for number in numbers {
        // Another process is archiving.
        let Some(plan) = read_plan(table, number).await? else { return Ok(()) };
        let is_newest = listing.plans.last() == Some(&number);
        if is_newest || (plan.published.timestamp_ms >= horizon_ms && listing.instants.contains(&plan.commit_name())) {
            first_kept = Some(plan);
            break;
        }
        spent.push((number, plan));
    }
    let Some(first_kept) = first_kept.filter(|plan| listing.instants.contains(&plan.commit_name())) else {
        return Ok(());
    };
    let kept_from = instant_text(first_kept.instant_ms);
    let (archived, kept): (BTreeSet<String>, BTreeSet<String>) =
        listing.instants.iter().cloned().partition(|name| *name < kept_from);
    if (spent.is_empty() && archived.is_empty()) || !first_kept.published.is_of(table) {
        return Ok(());
    }
    let (mut known, mut replaced, mut to_mask) = (kept, BTreeSet::<String>::new(), BTreeSet::<String>::new());
    let mut expected = first_kept.follows;
    for (_, plan) in spent.iter().rev() {
        // A plan that none follows never took effect.
        if expected != Some(plan.id) {
            continue;
        }
        expected = plan.follows;
        known.insert(plan.commit_name());
        replaced.extend(plan.changes.replaced.iter().cloned());
        to_mask.extend(plan.changes.abandoned.iter().cloned());
    }
    // Several processes may have been making one copy.
    to_mask.extend(replaced.iter().filter(|id| is_copy(id)).cloned());
    if listing.problem(table, Some(&first_kept), &known).await?.is_some() {
        return Ok(());
    }
    let present = base_files(table).await?;
    to_mask.extend(present.into_iter().map(|file| file.id).filter(|id| replaced.contains(id)));
    let empty = empty_file()?;
    for id in to_mask {
        let mask = BaseFile { id, role: Role::Mask, instant_ms: first_kept.instant_ms };
        table.store().write_if_absent(&format!("{}/{mask}", table.hudi_directory()), empty.clone()).await?;
    }
    // Oldest first: to some readers, a gap in the timeline makes the files of the missing instant uncommitted.
    for name in archived {
        table.store().delete(&timeline_uri(table, &name)).await?;
    }
    for (number, _) in spent {
        table.store().delete(&plan_uri(table, number)).await?;
    }
    Ok(())
}

/// Takes the copies of a data file that stays out of those that are `expiring`, by their canonical URIs. Hudi may still
/// show one: the snapshot that adopted it can have been rolled back, or never have been published.
pub fn spare_copies(directory: &str, original: &str, expiring: &mut BTreeMap<String, String>) {
    let prefix = format!("{directory}/{}", copy_prefix(original));
    let copies: Vec<String> = expiring
        .range(prefix.clone()..)
        .map(|(uri, _)| uri.clone())
        .take_while(|uri| uri.starts_with(&prefix))
        .collect();
    for uri in copies {
        expiring.remove(&uri);
    }
}

/// Takes out of `listed`, which has all the table's files by their canonical URIs, those that only Hudi needs.
pub fn spare_from_orphans<T>(table: &Table, listed: &mut BTreeMap<String, T>) {
    spare(&format!("{}/", canonical_uri(&table.hudi_directory())), clock::now_ms() - MASK_MS, listed);
}

/// A copy is needed until it has a mask, and a mask as long as it hides a file.
fn spare<T>(directory: &str, before_ms: i64, listed: &mut BTreeMap<String, T>) {
    let parse = |uri: &str| BaseFile::parse(uri.strip_prefix(directory)?);
    let present: BTreeSet<(String, bool)> =
        listed.keys().filter_map(|uri| parse(uri)).map(|file| (file.id, file.role == Role::Mask)).collect();
    listed.retain(|uri, _| match parse(uri) {
        Some(BaseFile { id, role: Role::Copy, .. }) => present.contains(&(id, true)),
        Some(BaseFile { id, role: Role::Mask, instant_ms }) => {
            instant_ms < before_ms && !present.contains(&(id, false))
        }
        _ => true,
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_outlives_its_file_and_a_live_copy_stays() {
        let uri = |id: &str, role| format!("t/hudi/{}", BaseFile { id: id.into(), role, instant_ms: 1 });
        let spared = [uri("live", Role::Copy), uri("old", Role::Mask), uri("lost", Role::Mask)];
        let others =
            [uri("old", Role::Copy), uri("lost", Role::Written), uri("gone", Role::Mask), "t/data/a".to_owned()];
        let mut listed: BTreeMap<String, bool> = spared.iter().chain(&others).map(|uri| (uri.clone(), true)).collect();
        let mut early = listed.clone();
        spare("t/hudi/", 1, &mut early);
        assert!(!early.contains_key(&uri("gone", Role::Mask)));
        spare("t/hudi/", 2, &mut listed);
        assert_eq!(listed.into_keys().collect::<BTreeSet<_>>(), BTreeSet::from(others));
    }

    #[test]
    fn a_copy_stays_as_long_as_its_original() {
        let copy = |original: &str| format!("t/hudi/{}7_0-1-0_7.parquet", copy_prefix(original));
        let mut expiring = BTreeMap::from([(copy("stays"), String::new()), (copy("goes"), String::new())]);
        spare_copies("t/hudi", "stays", &mut expiring);
        assert_eq!(expiring.into_keys().collect::<Vec<_>>(), [copy("goes")]);
    }
}
