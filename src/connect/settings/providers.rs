//! Kafka Connect's config providers, and what they may read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use crate::config::{Access, Properties, expand, look_up};

/// The keys that declare providers start with this.
pub const KEYS: &str = "config.providers";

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
