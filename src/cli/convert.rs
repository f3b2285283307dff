//! `frazil convert`: prints the TOML settings that equal a Kafka Connect connector's.

use super::args::{Common, Job};
use super::output;
use super::settings::{Converted, converted, finish};
use crate::config::has_reference;
use crate::error::{Error, Result};
use crate::observe::safe_line;

/// No provider is asked, and a secret that the file spells out is printed as a reference.
pub fn convert(common: &Common, job: &Job) -> Result<()> {
    let path = common
        .connector_file(job.file.as_deref())
        .ok_or_else(|| Error::bad_setting("name a connector's file, which ends in .json or .properties"))?;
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
