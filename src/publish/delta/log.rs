//! The files of a Delta log: finding them, replaying them, and removing old ones.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::actions::{State, Vector};
use super::checkpoint;
use super::replay::replay;
use crate::error::{Error, ErrorKind, Result};
use crate::publish::log_position::{LogPosition, another_writer};
use crate::publish::target::PublishedSnapshot;
use crate::table::Table;

/// Trino takes only letters and digits here.
pub const VECTORS: &str = "deltavectors";
/// Where logs that were written in stored formats 1 and 2 may have their vectors.
const EARLIER_VECTORS: &str = "_delta_vectors";
/// How many commits of other writers are looked past for Frazil's newest.
const MAX_FOREIGN: usize = 20;

pub fn root(table: &Table) -> &str {
    table.metadata().location().trim_end_matches('/')
}

fn directory(table: &Table) -> String {
    format!("{}/_delta_log", root(table))
}

pub fn commit_uri(table: &Table, version: u64) -> String {
    format!("{}/{version:020}.json", directory(table))
}

fn checkpoint_uri(table: &Table, version: u64) -> String {
    format!("{}/{version:020}.checkpoint.parquet", directory(table))
}

/// The first half of a vector file's id is the version that it was written for.
pub fn vectors_uri(table: &Table, id: Uuid) -> String {
    format!("{}/{VECTORS}/deletion_vector_{id}.bin", root(table))
}

pub fn vectors_id(vector: &Vector) -> Option<Uuid> {
    let path = &vector.path_or_inline_dv;
    Uuid::from_slice(&z85::decode(path.strip_prefix(VECTORS).or(path.strip_prefix(EARLIER_VECTORS))?).ok()?).ok()
}

/// The ids of the vector files that every reader can find.
pub async fn readable_vectors(table: &Table) -> Result<BTreeSet<Uuid>> {
    let listed = table.store().list(&format!("{}/{VECTORS}", root(table))).await?;
    Ok(listed.iter().filter_map(|file| id_in(&file.uri)).collect())
}

#[derive(Default)]
pub struct Listing {
    /// The consecutive versions that end with the newest. A stalled process may have written one before them.
    pub commits: Vec<u64>,
    checkpoints: BTreeSet<u64>,
    /// Checksums and the like too, which other tools add.
    files: BTreeMap<u64, Vec<String>>,
}

impl Listing {
    pub async fn read(table: &Table) -> Result<Self> {
        Ok(Self::of(table.store().list(&directory(table)).await?.into_iter().map(|file| file.uri).collect()))
    }

    fn of(uris: Vec<String>) -> Self {
        let (mut listing, mut commits) = (Self::default(), BTreeSet::<u64>::new());
        for uri in uris {
            let name = uri.rsplit_once("/_delta_log/").and_then(|(_, name)| name.split_once('.'));
            let Some((Ok(version), ending)) = name.map(|(number, ending)| (number.parse::<u64>(), ending)) else {
                continue;
            };
            commits.extend((ending == "json").then_some(version));
            listing.checkpoints.extend((ending == "checkpoint.parquet").then_some(version));
            listing.files.entry(version).or_default().push(uri);
        }
        let below = |version: &u64| version.checked_sub(1).filter(|lower| commits.contains(lower));
        listing.commits = std::iter::successors(commits.last().copied(), below).collect();
        listing.commits.reverse();
        listing
    }

    /// The oldest version that can be read. Any but the first needs a checkpoint to start from.
    pub fn start(&self) -> Option<u64> {
        let oldest = *self.commits.first()?;
        Some(if oldest == 0 { 0 } else { self.checkpoints.range(oldest..).next().copied().unwrap_or(oldest) })
    }

    pub async fn replay(&self, table: &Table, version: u64) -> Result<State> {
        let base = self.checkpoints.range(..=version).next_back().copied();
        let commits = (base.map_or(0, |base| base + 1)..=version).map(|next| commit_uri(table, next));
        let mut files = Vec::new();
        for uri in base.map(|base| checkpoint_uri(table, base)).into_iter().chain(commits).collect::<Vec<_>>() {
            files.push((uri.rsplit('/').next().unwrap_or_default().to_owned(), table.store().read(&uri).await?));
        }
        replay(files).await.map_err(|error| error.at(format!("version {version} in {}", directory(table))))
    }
}

/// None for a version that Frazil did not publish from this table.
pub async fn snapshot_of(table: &Table, version: u64) -> Result<Option<PublishedSnapshot>> {
    #[derive(Deserialize)]
    struct FirstLine {
        #[serde(rename = "commitInfo")]
        published: PublishedSnapshot,
    }
    let lines = table.store().read(&commit_uri(table, version)).await?;
    let first = lines.split(|byte| *byte == b'\n').next().unwrap_or_default();
    Ok(serde_json::from_slice::<FirstLine>(first)
        .ok()
        .map(|line| line.published)
        .filter(|published| published.is_of(table)))
}

/// Whether `version` is still in the log, and still names the `published` snapshot.
pub async fn holds(table: &Table, version: u64, published: &PublishedSnapshot) -> Result<bool> {
    match snapshot_of(table, version).await {
        Err(error) if error.kind == ErrorKind::Stale => Ok(false),
        found => Ok(found?.as_ref() == Some(published)),
    }
}

/// Deletes a version that was written again after log cleanup had removed it. The one before it must be known to be
/// gone.
pub async fn withdraw_if_passed(table: &Table, version: u64) -> Result<()> {
    // A clean-up that stops at a version gives it a checkpoint before it removes the one before.
    let checkpoints = Listing::read(table).await?.checkpoints;
    if checkpoints.range(version..).next().is_none_or(|first| *first == version) {
        return Ok(());
    }
    // Nothing comes before version 0, so version 1 has to tell.
    match snapshot_of(table, version.checked_sub(1).unwrap_or(1)).await {
        Err(error) if error.kind == ErrorKind::Stale => table.store().delete(&commit_uri(table, version)).await,
        neighbour => neighbour.map(drop),
    }
}

pub fn foreign_version(table: &Table, version: u64) -> Error {
    another_writer(&format!("version {version} of its Delta log"), &directory(table))
}

pub async fn log_position(table: &Table) -> Result<LogPosition> {
    let (listing, mut log_position) = (Listing::read(table).await?, LogPosition::default());
    let newest: Vec<u64> = listing.commits.iter().rev().take(MAX_FOREIGN).copied().collect();
    for version in newest {
        log_position.visible = snapshot_of(table, version).await?;
        if log_position.visible.is_some() {
            break;
        }
        log_position.problem = Some(foreign_version(table, version));
    }
    Ok(log_position)
}

/// With `is_newest`, readers are pointed to it.
pub async fn write_checkpoint(table: &Table, version: u64, state: &State, is_newest: bool) -> Result<()> {
    table.store().write_if_absent(&checkpoint_uri(table, version), checkpoint::encode(state)?).await?;
    if !is_newest {
        return Ok(());
    }
    let pointer = json!({"version": version, "size": state.files.len() + 2}).to_string();
    table.store().replace(&format!("{}/_last_checkpoint", directory(table)), pointer.into()).await
}

/// Removes the versions of snapshots from before `horizon_ms`, the newest version apart, and the vectors that only they
/// use.
pub async fn forget(table: &Table, horizon_ms: i64) -> Result<()> {
    let listing = Listing::read(table).await?;
    let (Some(mut floor), Some(&newest)) = (listing.start(), listing.commits.last()) else { return Ok(()) };
    while floor < newest
        && snapshot_of(table, floor).await?.is_some_and(|published| published.timestamp_ms < horizon_ms)
    {
        floor += 1;
    }
    let spent: Vec<String> = listing.files.range(..floor).flat_map(|(_, uris)| uris.iter().cloned()).collect();
    if spent.is_empty() {
        return Ok(());
    }
    let state = listing.replay(table, floor).await?;
    match listing.checkpoints.last().copied().filter(|last| *last > floor) {
        None => write_checkpoint(table, floor, &state, true).await?,
        Some(last) => {
            write_checkpoint(table, floor, &state, false).await?;
            // A crash may have left the pointer at a checkpoint that is about to go.
            write_checkpoint(table, last, &listing.replay(table, last).await?, true).await?;
        }
    }
    // Oldest first: a publisher that finds its last version knows that the next one was never removed.
    for uri in spent {
        table.store().delete(&uri).await?;
    }
    let used: BTreeSet<Uuid> =
        state.files.values().filter_map(|add| vectors_id(add.deletion_vector.as_ref()?)).collect();
    let mut listed = table.store().list(&format!("{}/{VECTORS}", root(table))).await?;
    listed.extend(table.store().list(&format!("{}/{EARLIER_VECTORS}", root(table))).await?);
    let unused: Vec<String> = listed
        .into_iter()
        .map(|file| file.uri)
        .filter(|uri| id_in(uri).is_some_and(|id| id.as_u64_pair().0 <= floor && !used.contains(&id)))
        .collect();
    table.delete_files(unused).await
}

/// Nothing unless the newest version was published from this table.
pub async fn files_to_drop(table: &Table) -> Result<Vec<Vec<String>>> {
    let listing = Listing::read(table).await?;
    let Some(&version) = listing.commits.last() else { return Ok(Vec::new()) };
    if snapshot_of(table, version).await?.is_none() {
        return Ok(Vec::new());
    }
    let newest = format!("/{version:020}.json");
    let mut files: Vec<String> = listing.files.into_values().flatten().filter(|uri| !uri.ends_with(&newest)).collect();
    files.push(format!("{}/_last_checkpoint", directory(table)));
    for vectors in [VECTORS, EARLIER_VECTORS] {
        let listed = table.store().list(&format!("{}/{vectors}", root(table))).await?;
        files.extend(listed.into_iter().map(|file| file.uri).filter(|uri| id_in(uri).is_some()));
    }
    Ok(vec![files, vec![commit_uri(table, version)]])
}

fn id_in(vectors_uri: &str) -> Option<Uuid> {
    vectors_uri.rsplit_once("/deletion_vector_")?.1.strip_suffix(".bin")?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_the_unbroken_run_at_its_end() {
        let names = ["03.json", "07.json", "07.checkpoint.parquet", "08.json", "08.crc", "_last_checkpoint", ".tmp1"];
        let listing = Listing::of(names.map(|name| format!("s3://lake/t/_delta_log/{name}")).to_vec());
        assert_eq!(listing.commits, [7, 8]);
        assert_eq!(listing.start(), Some(7));
        assert_eq!(listing.checkpoints, BTreeSet::from([7]));
        assert_eq!(listing.files.keys().copied().collect::<Vec<_>>(), [3, 7, 8]);
    }
}
