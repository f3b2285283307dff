//! Creates the state directory, which holds the API's token and copies of rows.
//!
//! It touches only local disk. A state directory that it creates, and every subdirectory, is readable by its owner
//! alone.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

const OWNER_ONLY: u32 = 0o700;

/// Leaves the permissions of the parent, which may be the warehouse, and of an existing directory, which may be shared.
pub fn create(state_dir: &Path) -> io::Result<()> {
    state_dir.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(state_dir)
}

pub fn subdirectory(state_dir: &Path, name: &str) -> io::Result<PathBuf> {
    let path = state_dir.join(name);
    create(state_dir)?;
    fs::create_dir_all(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(OWNER_ONLY)).map(|()| path)
}
