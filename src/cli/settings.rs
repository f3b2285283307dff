//! Builds the settings from the files, the environment and the flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::args::{Common, Job, JobFlags, Server};
use crate::config::{Access, Config, Document, KeyFiles, Properties, read_key_files};
use crate::connect::WorkerSettings;
use crate::connect::settings::{self, Problem, is_connector_file, read_properties};
use crate::error::{Error, Result};
use crate::observe;

impl Common {
    /// The flag stands for its setting, and `--set` still outranks it.
    pub fn listen_as(&mut self, server: &Server) {
        if let Some(address) = &server.listen {
            self.set.insert(0, format!("api.listen={address}"));
        }
    }

    /// The settings of the file, overridden by the environment, and then by the flags.
    pub fn document(&self, file: Option<&Path>, flags: &JobFlags) -> Result<Document> {
        self.with_flags(file.or(self.config.as_deref()).map(Document::read).transpose()?.unwrap_or_default(), flags)
    }

    pub fn connector_file<'a>(&'a self, file: Option<&'a Path>) -> Option<&'a Path> {
        file.or(self.config.as_deref()).filter(|path| is_connector_file(path))
    }

    /// The TOML file of `--config`, where the command's argument is a connector.
    pub fn under_connector(&self) -> Result<Document> {
        let file = self.config.as_deref().filter(|path| !is_connector_file(path));
        Ok(file.map(Document::read).transpose()?.unwrap_or_default())
    }

    pub fn with_flags(&self, mut document: Document, flags: &JobFlags) -> Result<Document> {
        if flags.topics.is_some() || flags.topics_regex.is_some() {
            for key in ["topics", "topics_regex"] {
                document.remove("kafka", key);
            }
        }
        let given: [(&[&str], _); 7] = [
            (&["warehouse"], &self.warehouse),
            (&["state_dir"], &self.state_dir),
            (&["kafka", "brokers"], &flags.brokers),
            (&["kafka", "topics"], &flags.topics),
            (&["kafka", "topics_regex"], &flags.topics_regex),
            (&["schema_registry", "url"], &flags.schema_registry),
            (&["defaults", "deletes"], &flags.deletes),
        ];
        for (path, value) in given.into_iter().filter_map(|(path, value)| Some((path, value.as_deref()?))) {
            document.set(path, value);
        }
        self.set.iter().try_for_each(|assignment| document.assign(assignment)).map(|()| document)
    }

    pub fn config(&self, job: &Job) -> Result<Arc<Config>> {
        self.config_with(job.file.as_deref(), &job.flags)
    }

    pub fn config_with(&self, file: Option<&Path>, flags: &JobFlags) -> Result<Arc<Config>> {
        self.resolved(file, flags)?.into_config()
    }

    /// The files that the settings come from. None if one is a pipe, which gives its text only once.
    pub fn files_to_reload(&self, file: Option<&Path>) -> Option<Vec<PathBuf>> {
        let paths = [file, self.config.as_deref(), self.worker.as_deref()].into_iter().flatten();
        paths.map(|path| path.is_file().then(|| path.to_owned())).collect()
    }

    /// Reads every file that the settings come from or refer to.
    pub fn resolved(&self, file: Option<&Path>, flags: &JobFlags) -> Result<Resolved> {
        // A TOML file can supply defaults for a connector's file. In any other pair, one file would be silently
        // ignored.
        if let (Some(file), Some(other)) = (file, self.config.as_deref())
            && file != other
            && (is_connector_file(other) || !is_connector_file(file))
        {
            let (file, other) = (file.display(), other.display());
            return Err(Error::bad_setting(format!(
                "both {file} and {other} (--config or FRAZIL_CONFIG) are given; name one"
            )));
        }
        match self.connector_file(file) {
            Some(connector) => resolved_connector(self, connector, flags),
            None => Resolved::of(self.document(file, flags)?),
        }
    }
}

/// Settings whose references are filled in, and that are not validated yet.
pub struct Resolved {
    document: Document,
    connector: Option<Properties>,
    notes: Vec<String>,
    /// Only `frazil serve` has these.
    pub under_posted: Option<Arc<WorkerSettings>>,
}

/// What two readings of the settings are compared by: the document, the certificates and keys that it names, and the
/// properties of `--worker` under `serve`.
pub type Contents = (toml::Table, KeyFiles, Option<Properties>);

impl Resolved {
    pub fn of(mut document: Document) -> Result<Self> {
        document.resolve()?;
        Ok(Self { document, connector: None, notes: Vec::new(), under_posted: None })
    }

    pub fn contents(&self) -> Contents {
        let root = &self.document.root;
        (root.clone(), read_key_files(root), self.under_posted.as_ref().map(|own| own.properties.clone()))
    }

    pub fn into_config(self) -> Result<Arc<Config>> {
        for note in self.notes.iter() {
            tracing::warn!("{note}");
        }
        let mut config = validate(self.document)?;
        Arc::make_mut(&mut config).connector = self.connector;
        Ok(config)
    }
}

pub fn finish(mut document: Document) -> Result<Arc<Config>> {
    document.resolve()?;
    validate(document)
}

/// For a document whose references are filled in.
pub fn validate(document: Document) -> Result<Arc<Config>> {
    for secret in document.secrets().iter() {
        observe::keep_secret(secret);
    }
    Config::from_document(document).map(Arc::new)
}

pub struct Converted {
    pub connector: Properties,
    pub document: Document,
    /// A line for each reason why keys have no meaning here.
    pub notes: Vec<String>,
}

fn note_lines(whose: &str, notes: &[Problem]) -> Vec<String> {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for note in notes.iter() {
        by_reason.entry(note.message.as_str()).or_default().push(note.key.as_str());
    }
    by_reason.iter().map(|(why, keys)| format!("no meaning here: {whose}{} ({why})", keys.join(", "))).collect()
}

pub fn converted(common: &Common, path: &Path, flags: &JobFlags, access: Option<&Access>) -> Result<Converted> {
    let connector = read_properties(path)?;
    let worker = common.worker.as_deref().map(read_properties).transpose()?.unwrap_or_default();
    let mut base = common.under_connector()?;
    if access.is_some() {
        base.resolve()?;
    }
    let translation = settings::translate(&connector, &worker, &base, access).map_err(|problems| {
        let lines: Vec<String> =
            problems.iter().map(|problem| format!("`{}`: {}", problem.key, problem.message)).collect();
        Error::bad_setting(lines.join(". ")).at(path.display())
    })?;
    let notes = [note_lines("", &translation.notes), note_lines("the worker's ", &translation.worker_notes)].concat();
    Ok(Converted { connector, document: common.with_flags(translation.document, flags)?, notes })
}

fn resolved_connector(common: &Common, path: &Path, flags: &JobFlags) -> Result<Resolved> {
    let Converted { connector, mut document, notes } = converted(common, path, flags, Some(&Access::All))?;
    // The file's references are filled in by now, and what they gave must not be taken for another reference.
    let mut overrides = common.with_flags(Document::default(), flags)?;
    overrides.resolve()?;
    document.overlay(overrides);
    Ok(Resolved { document, connector: Some(connector), notes, under_posted: None })
}
