//! Kafka Connect's config providers, and what they may read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::Properties;
use crate::config::text::{expand, look_up};

/// The keys that declare providers start with this.
pub const KEYS: &str = "config.providers";

/// The variables and the local files that a connector may use.
#[derive(Clone, Debug)]
pub enum Access {
    All,
    /// A variable may end in `*`. A path allows all that is under it.
    Only {
        variables: Vec<String>,
        paths: Vec<PathBuf>,
    },
}

impl Access {
    pub fn check_variable(&self, name: &str) -> Result<(), String> {
        let allows =
            |allowed: &String| allowed.strip_suffix('*').map_or(allowed == name, |start| name.starts_with(start));
        match self {
            Self::Only { variables, .. } if !variables.iter().any(allows) => {
                Err(format!("the operator has not allowed connectors to read the variable {name}"))
            }
            _ => Ok(()),
        }
    }

    /// For the credentials that the process has by itself. A role has no variable, so `family`, like `AWS_*`, stands for all.
    pub fn check_identity(&self, family: &str) -> Result<(), String> {
        self.check_variable(family).map_err(|_| {
            format!(
                "the connector gives no credentials, and the operator has not allowed connectors to use the worker's \
                 own ({family} in `api.allow_env`)"
            )
        })
    }

    pub fn check_path(&self, path: &Path) -> Result<(), String> {
        let Self::Only { paths, .. } = self else { return Ok(()) };
        let is_allowed = resolved(path)
            .is_some_and(|path| paths.iter().filter_map(|root| resolved(root)).any(|root| path.starts_with(root)));
        if is_allowed {
            Ok(())
        } else {
            Err(format!("the operator has not allowed connectors to use {}", path.display()))
        }
    }
}

/// The path without links and `..`. Its end need not exist yet.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let rest = path.strip_prefix(existing).ok()?;
    let is_plain = rest.components().all(|step| matches!(step, Component::Normal(_)));
    existing.canonicalize().ok().filter(|_| is_plain).map(|root| root.join(rest))
}

pub struct Providers {
    /// From each provider's name to its class, without the package.
    classes: BTreeMap<String, String>,
    provided: RefCell<Vec<String>>,
}

impl Providers {
    /// The usual names work without being declared, so that a connector needs no worker's file.
    pub fn new(worker: &Properties, connector: &Properties) -> Self {
        let usual = [
            ("env", "EnvVarConfigProvider"),
            ("file", "FileConfigProvider"),
            ("dir", "DirectoryConfigProvider"),
            ("directory", "DirectoryConfigProvider"),
        ];
        let declared = worker.iter().chain(connector).filter_map(|(key, class)| {
            let name = key.strip_prefix(KEYS)?.strip_prefix('.')?.strip_suffix(".class")?;
            Some((name, class.trim().rsplit('.').next()?))
        });
        let classes = usual.into_iter().chain(declared).map(|(name, class)| (name.to_owned(), class.to_owned()));
        Self { classes: classes.collect(), provided: RefCell::default() }
    }

    pub fn provided(&self) -> Vec<String> {
        self.provided.borrow().clone()
    }

    /// Frazil's own provider and argument for Connect's `${NAME:[PATH:]KEY}`.
    fn native(&self, name: &str, rest: &str) -> Result<(&'static str, String), String> {
        match (self.classes.get(name).map(String::as_str), rest.split_once(':')) {
            (Some("EnvVarConfigProvider"), parts) => Ok(("env", parts.map_or(rest, |(_, variable)| variable).into())),
            (Some("FileConfigProvider"), Some(_)) => Ok(("properties", rest.into())),
            (Some("FileConfigProvider"), None) => Ok(("file", rest.into())),
            (Some("DirectoryConfigProvider"), Some((directory, file))) => Ok(("file", format!("{directory}/{file}"))),
            _ => Err(format!(
                "Frazil cannot ask the provider `{name}` for this; it has Kafka's for variables, files and directories"
            )),
        }
    }

    /// Without `access`, the references are only spelt as Frazil's own.
    pub fn fill(&self, text: &str, access: Option<&Access>) -> Result<String, String> {
        expand(text, |name, path_and_key| {
            let (provider, argument) = self.native(name, path_and_key)?;
            match access {
                Some(access) => self.ask(provider, &argument, access),
                None => Ok(Some(format!("${{{provider}:{argument}}}"))),
            }
        })
    }

    fn ask(&self, provider: &str, argument: &str, access: &Access) -> Result<Option<String>, String> {
        match (provider, argument.split_once(':')) {
            ("env", _) => access.check_variable(argument)?,
            ("properties", Some((path, _))) => access.check_path(Path::new(path))?,
            _ => access.check_path(Path::new(argument))?,
        }
        look_up(provider, argument).inspect(|value| self.provided.borrow_mut().extend(value.clone()))
    }
}
