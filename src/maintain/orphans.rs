//! Finds the files that Frazil wrote for a table, and that no commit names.
//!
//! A file counts as such only on proof: it has a name and a place that Frazil gives, it is younger than the table, no
//! other table shares the location, and no metadata file that any catalog may point to names it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::LazyLock;
use std::time::Duration;

use iceberg::spec::SnapshotRef;
use regex::Regex;

use crate::catalog::metadata_file::{self, version_of};
use crate::clock;
use crate::error::{ErrorKind, Result};
use crate::storage::{Listed, canonical_uri, is_under};
use crate::table::hudi_names::BaseFile;
use crate::table::{Table, profile, state};

/// By canonical URI.
type Files = BTreeMap<String, Listed>;

/// Whether Frazil gives such a name to a data or delete file, a manifest or a manifest list of this table.
pub(super) fn has_own_name(table: &Table, uri: &str) -> bool {
    const UUID: &str = "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}";
    static NAMES: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [
            format!(r"^{UUID}(\.parquet|-unordered\.parquet|-copy\.parquet|-deletes\.parquet|-deletes\.puffin)$"),
            format!(r"^({UUID}-m0|snap-\d+-{UUID})\.avro$"),
        ]
        .map(|pattern| Regex::new(&pattern).expect("the pattern is valid"))
    });
    let Some((directory, name)) = uri.rsplit_once('/') else { return false };
    (NAMES[0].is_match(name) && directory == canonical_uri(&table.data_directory()))
        || (NAMES[1].is_match(name) && directory == canonical_uri(&table.metadata_directory()))
        || (BaseFile::parse(name).is_some() && directory == canonical_uri(&table.hudi_directory()))
}

/// A metadata file of this table.
struct Version {
    parent: Option<String>,
    /// Whether Frazil wrote it when the table had an owner file, which would have told of its commit.
    is_own_commit: bool,
}

/// Of the metadata files in `versions` that the catalog does not name, those that nobody needs. Pure.
///
/// Those are the ancestors of the named `history`, and single commits that lost their place to another. Two in a row
/// show a commit that landed in another catalog.
fn spent_versions(versions: &HashMap<String, Version>, history: &[String]) -> HashSet<String> {
    let parent = |uri: &&String| versions.get(*uri)?.parent.as_ref();
    let ancestors: HashSet<&String> = std::iter::successors(history.first(), parent).take(versions.len() + 1).collect();
    let is_stray = |uri: &String| versions.contains_key(uri) && !ancestors.contains(uri) && !history.contains(uri);
    let parents: HashSet<&String> = versions.values().filter_map(|version| version.parent.as_ref()).collect();
    let current = history.last().and_then(|uri| version_of(uri));
    let has_lost = |uri: &String, version: &Version| {
        let is_single = !parents.contains(uri) && !version.parent.as_ref().is_some_and(is_stray);
        version.is_own_commit && is_single && version_of(uri).is_some_and(|own| Some(own) <= current)
    };
    let spent = versions.iter().filter(|(uri, version)| ancestors.contains(uri) || has_lost(uri, version));
    spent.map(|(uri, _)| uri.clone()).filter(|uri| !history.contains(uri)).collect()
}

/// Reads the listed metadata files that the catalog does not name. None if another table has files here.
async fn read_versions(table: &Table, listed: &Files, history: &[String]) -> Result<Option<HashMap<String, Version>>> {
    let mut versions = HashMap::new();
    for (uri, file) in listed.iter().filter(|(uri, _)| uri.contains(".metadata.json") && !history[1..].contains(uri)) {
        let metadata = match metadata_file::read(table.store(), file.uri.clone(), None).await {
            Ok(loaded) => loaded.metadata,
            Err(error) if matches!(error.kind, ErrorKind::Outage | ErrorKind::Denied) => return Err(error),
            // It is gone, or half-written. It stays, since it cannot be shown to be this table's.
            Err(_) => continue,
        };
        if metadata.uuid() == table.metadata().uuid() {
            let previous = metadata.metadata_log().last();
            let mut added =
                metadata.snapshots().filter(|own| previous.is_none_or(|log| own.timestamp_ms() > log.timestamp_ms));
            let is_own_commit = metadata.properties().contains_key(profile::SINCE)
                && added.all(|own| own.summary().additional_properties.contains_key(state::SUMMARY_KEY));
            let parent = previous.map(|log| canonical_uri(&log.metadata_file));
            versions.insert(uri.clone(), Version { parent, is_own_commit });
        } else if metadata.snapshots().len() > 0 && is_under(&table.data_directory(), metadata.location()) {
            tracing::warn!(table = %table.name, "table {}: no orphans are removed, since another table has its files there too", table.name);
            return Ok(None);
        }
    }
    Ok(Some(versions))
}

/// Takes the files that `snapshots` name out of `files`. Those of another catalog may have lost their manifests.
async fn spare_named(table: &Table, snapshots: Vec<SnapshotRef>, files: &mut Files) -> Result<()> {
    let mut seen = HashSet::new();
    for snapshot in snapshots {
        files.remove(&canonical_uri(snapshot.manifest_list()));
        if files.is_empty() || !seen.insert(snapshot.manifest_list().to_owned()) {
            continue;
        }
        let is_foreign = table.metadata().snapshot_by_id(snapshot.snapshot_id()).is_none();
        let spared: Result<()> = async {
            for manifest in table.manifest_list(&snapshot).await? {
                if seen.insert(manifest.manifest_path.clone()) {
                    files.remove(&canonical_uri(&manifest.manifest_path));
                    match table.live_paths(&manifest).await {
                        Err(error) if is_foreign && error.kind == ErrorKind::Stale => {}
                        paths => paths?.iter().for_each(|path| _ = files.remove(&canonical_uri(path))),
                    }
                }
            }
            Ok(())
        }
        .await;
        spared.or_else(|error| if is_foreign && error.kind == ErrorKind::Stale { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}

/// The orphans that are older than `grace`. Nobody commits a file that is half as old, so none ever will be.
pub async fn find(table: &mut Table, grace: Duration) -> Result<Vec<String>> {
    let before_ms = clock::now_ms() - clock::millis(grace);
    let listed = table.store().list(table.metadata().location()).await?;
    let mut files: Files = listed.into_iter().map(|file| (canonical_uri(&file.uri), file)).collect();
    if files.values().all(|file| file.modified_ms >= before_ms) {
        return Ok(Vec::new());
    }
    // Loaded after the listing, so that it names whatever was committed before that.
    table.refresh().await?;
    let history: Vec<String> = table.metadata_history().into_iter().map(canonical_uri).collect();
    let Some(versions) = read_versions(table, &files, &history).await? else { return Ok(Vec::new()) };
    let spent = spent_versions(&versions, &history);
    let mut snapshots: Vec<SnapshotRef> = table.metadata().snapshots().cloned().collect();
    for uri in versions.keys().filter(|uri| !spent.contains(*uri) && !history.contains(uri)) {
        let other = metadata_file::read(table.store(), files[uri].uri.clone(), None).await?.metadata;
        let known: HashSet<i64> = snapshots.iter().map(|snapshot| snapshot.snapshot_id()).collect();
        snapshots.extend(other.snapshots().filter(|snapshot| !known.contains(&snapshot.snapshot_id())).cloned());
    }
    snapshots.sort_by_key(|snapshot| (snapshot.sequence_number(), snapshot.snapshot_id()));

    let (since_ms, directory) = (profile::since_ms(table.metadata()), table.metadata_directory());
    crate::publish::spare_from_orphans(table, &mut files);
    let statistics = table.metadata().statistics_iter().map(|file| &file.statistics_path);
    for path in statistics.chain(table.metadata().partition_statistics_iter().map(|file| &file.statistics_path)) {
        files.remove(&canonical_uri(path));
    }
    files.retain(|uri, file| {
        let is_own = spent.contains(uri) && is_under(uri, &directory);
        file.modified_ms < before_ms && (is_own || (file.modified_ms >= since_ms && has_own_name(table, uri)))
    });
    spare_named(table, snapshots, &mut files).await?;
    Ok(files.into_values().map(|file| file.uri).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ancestors_and_single_commits_that_lost_are_spent() {
        let history = ["3-a", "4-a", "5-a"].map(String::from);
        let versions = [
            ("1-a", None, false),
            ("2-a", Some("1-a"), false),
            ("3-a", Some("2-a"), true),
            ("4-lost", Some("3-a"), true),
            ("6-may-still-land", Some("5-a"), true),
            ("4-fork", Some("3-a"), true),
            ("5-fork", Some("4-fork"), true),
            ("2-before-owner-files", Some("1-a"), false),
        ]
        .map(|(uri, parent, is_own_commit)| {
            (uri.to_owned(), Version { parent: parent.map(String::from), is_own_commit })
        });
        assert_eq!(spent_versions(&versions.into(), &history), ["1-a", "2-a", "4-lost"].map(String::from).into());
    }
}
