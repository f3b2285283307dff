//! The state directory. It holds the API's token and copies of rows, so only its owner may read it.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

const OWNER_ONLY: u32 = 0o700;

/// Its parent may be the warehouse, which others read, and a directory that exists may be shared. Both stay as they are.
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
