//! Kafka Connect's files on the command line: running them, and `frazil convert`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::args::{Common, Job, JobFlags, finish, validate};
use super::output;
use crate::config::connect::{self, Access, Problem, Properties, read_properties};
use crate::config::{Config, Document, has_reference};
use crate::error::{Error, Result};
use crate::observe::safe_line;

struct Converted {
    connector: Properties,
    document: Document,
    /// A line for each reason why keys have no meaning here.
    notes: Vec<String>,
}

fn note_lines(whose: &str, notes: &[Problem]) -> Vec<String> {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    notes.iter().for_each(|note| by_reason.entry(note.message.as_str()).or_default().push(note.key.as_str()));
    by_reason.iter().map(|(why, keys)| format!("no meaning here: {whose}{} ({why})", keys.join(", "))).collect()
}

fn converted(common: &Common, path: &Path, flags: &JobFlags, access: Option<&Access>) -> Result<Converted> {
    let connector = read_properties(path)?;
    let worker = common.worker.as_deref().map(read_properties).transpose()?.unwrap_or_default();
    let mut base = common.under_connector()?;
    if access.is_some() {
        base.resolve()?;
    }
    let translation = connect::translate(&connector, &worker, &base, access).map_err(|problems| {
        let lines: Vec<String> =
            problems.iter().map(|problem| format!("`{}`: {}", problem.key, problem.message)).collect();
        Error::usage(lines.join(". ")).at(path.display())
    })?;
    let notes = [note_lines("", &translation.notes), note_lines("the worker's ", &translation.worker_notes)].concat();
    Ok(Converted { connector, document: common.with_flags(translation.document, flags)?, notes })
}

pub fn config_of_connector(common: &Common, path: &Path, flags: &JobFlags) -> Result<Arc<Config>> {
    let Converted { connector, mut document, notes } = converted(common, path, flags, Some(&Access::All))?;
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    // The file's references are filled in by now, and what they gave must not be taken for another reference.
    let mut overrides = common.with_flags(Document::default(), flags)?;
    overrides.resolve()?;
    document.overlay(overrides);
    let mut config = validate(document)?;
    Arc::make_mut(&mut config).connector = Some(connector);
    Ok(config)
}

/// No provider is asked, and a secret that the file spells out is printed as a reference.
pub fn convert(common: &Common, job: &Job) -> Result<()> {
    let path = common
        .connector_file(job.file.as_deref())
        .ok_or_else(|| Error::usage("name a connector's file, which ends in .json or .properties"))?;
    let Converted { mut document, mut notes, .. } = converted(common, path, &job.flags, None)?;
    // With references the settings can only be checked where they run.
    if !has_reference(&document.to_toml()?) {
        finish(document.clone())?;
    }
    let variables = document.refer_to_secrets();
    if !variables.is_empty() {
        notes.push(format!("secrets are left out; set these environment variables: {}", variables.join(", ")));
    }
    let toml = document.to_toml()?;
    let comments: String = notes.iter().map(|note| ["# ", &safe_line(note), "\n"].concat()).collect();
    output::print(format!("{comments}\n{toml}").trim())
}
