//! The token that the API asks for: the operator's, or one that is kept in the state directory.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use tokio::sync::watch;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::{observe, state_dir};

const FILE_NAME: &str = "api-token";
const RANDOM_BYTES: usize = 24;

pub struct Token {
    /// A reload replaces it.
    pub value: watch::Sender<String>,
    /// Where Frazil keeps one of its own making.
    pub file: Option<PathBuf>,
}

fn random_text() -> String {
    rand::random::<[u8; RANDOM_BYTES]>().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The token in the file, unless someone other than `owner` could have read or written it.
fn read_private(path: &Path, owner: u32) -> Option<String> {
    let file = File::open(path).ok()?;
    let is_private = file.metadata().is_ok_and(|about| about.uid() == owner && about.mode() & 0o077 == 0);
    let text = io::read_to_string(file).ok()?.trim().to_owned();
    (is_private && text.len() >= RANDOM_BYTES).then_some(text)
}

fn read_or_make(directory: &Path, path: &Path) -> io::Result<String> {
    state_dir::create(directory)?;
    // A temporary file is readable by its owner alone.
    let (mut fresh, value) = (NamedTempFile::new_in(directory)?, random_text());
    let owner = fresh.as_file().metadata()?.uid();
    if let Some(known) = read_private(path, owner) {
        return Ok(known);
    }
    writeln!(fresh, "{value}")?;
    // Workers that start together must end up with one token.
    let Err(taken) = fresh.persist_noclobber(path) else { return Ok(value) };
    read_private(path, owner).map_or_else(|| Ok(taken.file.persist(path).map(|_| value)?), Ok)
}

impl Token {
    pub fn of(config: &Config) -> Result<Self> {
        if let Some(value) = config.api.token.clone() {
            return Ok(Self { value: watch::Sender::new(value), file: None });
        }
        let path = config.state_dir.join(FILE_NAME);
        let value = read_or_make(&config.state_dir, &path).map_err(|error| {
            Error::bad_setting(format!("cannot keep the API's token in {}: {error}; set `api.token`", path.display()))
        })?;
        observe::keep_secret(&value);
        Ok(Self { value: watch::Sender::new(value), file: Some(std::path::absolute(&path).unwrap_or(path)) })
    }

    /// A random token that nobody is told, so every request that needs one is refused.
    pub fn unknown() -> Self {
        Self { value: watch::Sender::new(random_text()), file: None }
    }
}
