//! Which base file and which log files hold each file group's rows at an instant. Pure.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::properties::{Properties, unsupported};
use super::timeline::Timeline;
use crate::error::{Error, Result};
use crate::publish::HUDI_TABLE_UUID;

#[derive(Clone, Debug)]
pub struct DataFile {
    /// From the table's directory.
    pub path: String,
    /// The commit that wrote it. For a log file before table version 8, that of its base file.
    pub instant: String,
    pub bytes: u64,
    pub rows: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Slice {
    pub partition: String,
    pub base: Option<DataFile>,
    /// In the order in which they are merged.
    pub logs: Vec<DataFile>,
}

/// `<id>_<token>_<instant>.parquet`, or `.<id>_<instant>.log.<number>_<token>`.
struct FileName<'a> {
    partition: &'a str,
    id: &'a str,
    instant: &'a str,
    log_number: Option<u64>,
}

impl<'a> FileName<'a> {
    fn parse(path: &'a str) -> Option<Self> {
        let (partition, name) = path.rsplit_once('/').unwrap_or(("", path));
        let (id, instant, log_number) = match name.strip_prefix('.') {
            Some(log) => {
                let (stem, rest) = log.split_once(".log.").filter(|(_, rest)| !rest.contains('.'))?;
                let (id, instant) = stem.rsplit_once('_')?;
                (id, instant, Some(rest.split('_').next()?.parse().ok()?))
            }
            None => (name.split_once('_')?.0, name.rsplit_once('.')?.0.rsplit_once('_')?.1, None),
        };
        instant.bytes().all(|byte| byte.is_ascii_digit()).then_some(Self { partition, id, instant, log_number })
    }
}

/// The earliest commit of a log file, whose time of completion may have to come from the archive.
pub fn oldest_log(listed: &HashMap<String, u64>) -> Option<&str> {
    let logs = listed.keys().filter_map(|path| FileName::parse(path)).filter(|name| name.log_number.is_some());
    logs.map(|name| name.instant).min()
}

fn cleaned(instant: &str, what: &str) -> Error {
    Error::stop(format!("instant {instant} needs {what}, which is gone; the cleaner may have removed it"))
}

/// A later commit shows which groups there were, also where their own commits are archived.
fn check_groups(timeline: &Timeline, instant: &str, present: &HashSet<(&str, &str)>) -> Result<()> {
    let mut made_later = HashSet::new();
    for (_, commit) in timeline.commits.iter().filter(|(own, _)| own.as_str() > instant) {
        let written = commit.written().filter_map(|(partition, stat)| {
            let was_there = stat.prev_commit.as_deref().is_some_and(|own| !own.is_empty() && own <= instant);
            Some(((partition, stat.file_id.as_deref()?), was_there))
        });
        // Frazil's own replace commits also hide files that never were in the table.
        let replaced = commit.replaced().filter(|_| commit.extra(HUDI_TABLE_UUID).is_none());
        let replaced: Vec<_> = replaced.map(|group| (group, !made_later.contains(&group))).collect();
        for (group, was_there) in replaced.into_iter().chain(written) {
            if was_there && !present.contains(&group) {
                return Err(cleaned(instant, &format!("file group {}", group.1)));
            }
            made_later.insert(group);
        }
    }
    Ok(())
}

/// `listed` has the size of each file in the table's directory, by its path from there.
pub fn slices_at(
    properties: &Properties,
    timeline: &Timeline,
    listed: &HashMap<String, u64>,
    instant: &str,
) -> Result<Vec<Slice>> {
    let stats = timeline.up_to(instant).flat_map(|commit| commit.written());
    let named: HashMap<&str, Option<u64>> =
        stats.filter_map(|(_, stat)| Some((stat.path.as_deref()?, stat.num_writes))).collect();
    let mut groups = BTreeMap::<(&str, &str), Vec<(FileName<'_>, &str)>>::new();
    let unnamed = listed.keys().map(String::as_str).filter(|path| !named.contains_key(path));
    for path in unnamed.chain(named.keys().copied()) {
        let name = match FileName::parse(path) {
            Some(name) => name,
            None if named.contains_key(path) => return Err(unsupported(format!("the file name {path}"))),
            None => continue,
        };
        let is_stray = name.log_number.is_none()
            && properties.has_file_index()
            && timeline.commits.contains_key(name.instant)
            && !named.contains_key(path);
        // Before version 8 a log file is shared by several commits, and each of its blocks names its own.
        let is_shared = name.log_number.is_some() && properties.version() < 8;
        if name.instant <= instant && !is_stray && (is_shared || timeline.is_committed(name.instant)) {
            groups.entry((name.partition, name.id)).or_default().push((name, path));
        }
    }
    let replaced: HashSet<_> = timeline.up_to(instant).flat_map(|commit| commit.replaced()).collect();
    check_groups(timeline, instant, &groups.keys().chain(&replaced).copied().collect())?;
    groups.retain(|group, _| !replaced.contains(group));

    let file = |(name, path): &(FileName<'_>, &str)| {
        let bytes = *listed.get(*path).ok_or_else(|| cleaned(instant, path))?;
        if name.log_number.is_none() && !path.ends_with(".parquet") {
            return Err(unsupported(format!("{path}, only Parquet files")));
        }
        let rows = named.get(path).copied().flatten();
        Ok(DataFile { path: (*path).to_owned(), instant: name.instant.to_owned(), bytes, rows })
    };
    let slice = |((partition, _), mut files): ((&str, &str), Vec<(FileName<'_>, &str)>)| {
        // Of the files that a task's attempts have left, the commit names one.
        files.sort_by_key(|(name, path)| {
            (name.instant.to_owned(), name.log_number, named.contains_key(path), path.to_owned())
        });
        let base = files.iter().rfind(|(name, _)| name.log_number.is_none());
        // A compaction takes in the log files that were complete when it was planned.
        let is_after_base = |log: &FileName<'_>| {
            let completion = timeline.completions.get(log.instant).map_or(log.instant, String::as_str);
            base.is_none_or(|(base, _)| completion >= base.instant)
        };
        let logs = files.iter().filter(|(name, _)| name.log_number.is_some() && is_after_base(name));
        let (base, logs) = (base.map(file).transpose()?, logs.map(file).collect::<Result<_>>()?);
        Ok(Slice { partition: partition.to_owned(), base, logs })
    };
    groups.into_iter().map(slice).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each commit is its instant, its completion, and the path and `prevCommit` of what it wrote.
    fn paths_at(commits: &[[&str; 4]], listed: &[&str], instant: &str) -> Result<Vec<String>> {
        let mut timeline = Timeline::default();
        for [own, completion, path, previous] in commits {
            let stats = json!({"partitionToWriteStats": {"": [{"fileId": "a", "path": path, "prevCommit": previous}]}});
            timeline.commits.insert(own.to_string(), serde_json::from_value(stats)?);
            timeline.completions.insert(own.to_string(), completion.to_string());
        }
        let listed = listed.iter().map(|path| (path.to_string(), 1)).collect();
        let slices = slices_at(&Properties::parse(b"hoodie.table.version=9")?, &timeline, &listed, instant)?;
        Ok(slices.into_iter().flat_map(|own| own.base.into_iter().chain(own.logs)).map(|file| file.path).collect())
    }

    #[test]
    fn a_log_that_completes_after_a_compaction_was_planned_follows_its_base_file() {
        let commits = [
            ["20", "21", ".a_20.log.1_0", "20"],
            ["30", "45", ".a_30.log.1_0", "30"],
            ["40", "50", "a_0_40.parquet", "10"],
        ];
        let listed = ["a_0_10.parquet", ".a_20.log.1_0", ".a_30.log.1_0", "a_0_40.parquet", ".a_35.log.1_0"];
        assert_eq!(paths_at(&commits, &listed, "30").unwrap(), listed[..3]);
        assert_eq!(paths_at(&commits, &listed, "40").unwrap(), [listed[3], listed[2]]);
    }

    #[test]
    fn an_instant_whose_files_were_cleaned_is_refused() {
        let commits = [["20", "21", "b_0_20.parquet", "null"], ["30", "31", "a_0_30.parquet", "10"]];
        assert!(paths_at(&commits, &["a_0_10.parquet", "b_0_20.parquet", "a_0_30.parquet"], "20").is_ok());
        for listed in [["a_0_10.parquet", "a_0_30.parquet"], ["b_0_20.parquet", "a_0_30.parquet"]] {
            assert!(paths_at(&commits, &listed, "20").unwrap_err().to_string().contains("is gone"));
        }
    }
}
