//! The instants of the active timeline, and what each commit wrote. Pure.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result};

const COMMIT_ACTIONS: [&str; 3] = ["commit", "deltacommit", "replacecommit"];

/// The parts of a timeline file's name: `<instant>[_<completion>].<action>[.<state>]`.
pub struct InstantName<'a> {
    pub instant: &'a str,
    pub completion: Option<&'a str>,
    pub action: &'a str,
}

impl<'a> InstantName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (times, action) = name.split_once('.')?;
        let (instant, completion) = times.split_once('_').map_or((times, None), |(own, end)| (own, Some(end)));
        (!instant.is_empty() && instant.bytes().all(|byte| byte.is_ascii_digit())).then_some(Self {
            instant,
            completion,
            action,
        })
    }

    pub fn is_commit(&self) -> bool {
        COMMIT_ACTIONS.contains(&self.action)
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WriteStat {
    pub file_id: Option<String>,
    /// From the table's directory.
    pub path: Option<String>,
    /// The instant of the slice that it follows, or `null` as text.
    pub prev_commit: Option<String>,
    pub num_writes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommitMetadata {
    pub partition_to_write_stats: Option<HashMap<String, Vec<WriteStat>>>,
    pub partition_to_replace_file_ids: Option<HashMap<String, Vec<String>>>,
    pub extra_metadata: Option<HashMap<String, Option<String>>>,
    pub operation_type: Option<String>,
}

impl CommitMetadata {
    /// It is JSON before table version 8, and Avro since.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        if !bytes.starts_with(b"Obj\x01") {
            return Ok(serde_json::from_slice(bytes)?);
        }
        let record = apache_avro::Reader::new(bytes).map_err(Error::stop)?.next();
        let record = record.ok_or_else(|| Error::stop("it is empty"))?.and_then(Value::try_from);
        Ok(serde_json::from_value(record.map_err(Error::stop)?)?)
    }

    pub fn extra(&self, name: &str) -> Option<&str> {
        self.extra_metadata.as_ref()?.get(name)?.as_deref().filter(|text| !text.is_empty())
    }

    /// Each with its partition.
    pub fn written(&self) -> impl Iterator<Item = (&str, &WriteStat)> {
        let partitions = self.partition_to_write_stats.iter().flatten();
        partitions.flat_map(|(partition, stats)| stats.iter().map(|stat| (partition.as_str(), stat)))
    }

    /// Each file group as its partition and its id.
    pub fn replaced(&self) -> impl Iterator<Item = (&str, &str)> {
        let partitions = self.partition_to_replace_file_ids.iter().flatten();
        partitions.flat_map(|(partition, ids)| ids.iter().map(|id| (partition.as_str(), id.as_str())))
    }
}

#[derive(Default)]
pub struct Timeline {
    /// The completed ones, by their instants.
    pub commits: BTreeMap<String, CommitMetadata>,
    /// When commits completed, archived ones too. Table versions before 8 do not record it.
    pub completions: HashMap<String, String>,
    /// Every instant that has a file, completed or not.
    pub listed: BTreeSet<String>,
    pub savepoints: BTreeSet<String>,
}

impl Timeline {
    /// Earlier commits are archived. One with a savepoint stays behind while later ones go.
    pub fn start(&self) -> Option<&str> {
        let mut instants = self.commits.keys();
        instants.clone().find(|own| !self.savepoints.contains(*own)).or(instants.next_back()).map(String::as_str)
    }

    pub fn is_committed(&self, instant: &str) -> bool {
        self.commits.contains_key(instant)
            || (self.start().is_some_and(|start| instant < start) && !self.listed.contains(instant))
    }

    /// A commit can begin before another and complete after it.
    pub fn follows(&self, instant: &str, earlier: &str) -> bool {
        let completion = |own: &str| self.completions.get(own).map(String::as_str);
        instant > earlier || completion(instant).zip(completion(earlier)).is_some_and(|(own, other)| own > other)
    }

    /// Newest first.
    pub fn up_to<'a>(&'a self, instant: &'a str) -> impl Iterator<Item = &'a CommitMetadata> + Clone {
        self.commits.iter().rev().filter(move |(own, _)| own.as_str() <= instant).map(|(_, commit)| commit)
    }
}
