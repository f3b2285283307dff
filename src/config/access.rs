//! What a connector that was posted to the API may read of its worker.

use std::path::{Component, Path, PathBuf};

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

    /// For the credentials that the process has by itself. A role has no variable, so `family`, like `AWS_*`, stands
    /// for all.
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
