//! Files on local disk. A new file is synced before its write returns, so that no commit names a file that a crash
//! loses.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use async_trait::async_trait;
use bytes::Bytes;
use tempfile::TempPath;

use super::store::{Listed, Store, Upload};
use crate::clock;
use crate::error::{Error, ErrorKind, Result};

pub struct LocalStore;

pub fn path_of(uri: &str) -> Option<&str> {
    let path = ["file://localhost", "file://", "file:", ""].iter().find_map(|scheme| uri.strip_prefix(scheme))?;
    path.starts_with('/').then_some(path)
}

async fn on_disk<T: Send + 'static>(
    uri: &str,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = PathBuf::from(path_of(uri).unwrap_or(uri));
    let done = tokio::task::spawn_blocking(move || work(&path)).await?;
    done.map_err(|error| {
        let kind = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => ErrorKind::Stale,
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorKind::Denied,
            io::ErrorKind::NotADirectory | io::ErrorKind::InvalidFilename | io::ErrorKind::AlreadyExists => {
                ErrorKind::Stop
            }
            // A full disk counts as an outage, since it ends when someone frees space.
            _ => ErrorKind::Outage,
        };
        Error::new(kind, format!("{uri}: {error}"))
    })
}

fn sync_directory_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

fn create_directory_of(path: &Path) -> io::Result<()> {
    let Some(directory) = path.parent().filter(|directory| !directory.is_dir()) else { return Ok(()) };
    create_directory_of(directory)?;
    fs::create_dir_all(directory)?;
    sync_directory_of(directory)
}

/// Whether the file is one that a write to local disk had begun, under the name that `tempfile` gives it.
pub fn is_unfinished(uri: &str) -> bool {
    let name = uri.strip_prefix("file://").and_then(|path| path.rsplit_once("/.tmp")).map(|(_, rest)| rest);
    name.is_some_and(|rest| rest.len() == 6 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// A synced file beside `path`, under a hidden name that goes when it is dropped.
fn stage(path: &Path, mut content: impl Read) -> io::Result<TempPath> {
    create_directory_of(path)?;
    let directory = path.parent().ok_or(io::ErrorKind::InvalidFilename)?;
    // Created like any other file, since a temporary one is readable by its owner alone.
    let mut staged = tempfile::Builder::new().make_in(directory, |name| File::create_new(name))?;
    io::copy(&mut content, staged.as_file_mut())?;
    staged.as_file().sync_all()?;
    Ok(staged.into_temp_path())
}

/// Returns false if `path` is taken.
fn link(source: &Path, path: &Path) -> io::Result<bool> {
    match fs::hard_link(source, path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        linked => linked.and_then(|()| sync_directory_of(path)).map(|()| true),
    }
}

#[async_trait]
impl Store for LocalStore {
    async fn write_if_absent(&self, uri: &str, bytes: Bytes) -> Result<bool> {
        on_disk(uri, move |path| link(&stage(path, &bytes[..])?, path)).await
    }

    async fn replace(&self, uri: &str, bytes: Bytes) -> Result<()> {
        on_disk(uri, move |path| stage(path, &bytes[..])?.persist(path).map_err(io::Error::from)).await
    }

    async fn copy(&self, from: &str, to: &str, _: u64) -> Result<()> {
        let source = PathBuf::from(path_of(from).unwrap_or(from));
        on_disk(to, move |path| {
            create_directory_of(path)?;
            // A link cannot cross file systems.
            link(&source, path).or_else(|_| link(&stage(path, File::open(&source)?)?, path)).map(drop)
        })
        .await
    }

    async fn read(&self, uri: &str) -> Result<Bytes> {
        on_disk(uri, |path| fs::read(path)).await.map(Bytes::from)
    }

    async fn read_ranges(&self, uri: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let ranges = ranges.to_vec();
        on_disk(uri, move |path| {
            let mut file = File::open(path)?;
            let size = file.metadata()?.len();
            let read = |range: Range<u64>| {
                let length = range
                    .end
                    .checked_sub(range.start)
                    .filter(|_| range.end <= size)
                    .ok_or(io::ErrorKind::UnexpectedEof)?;
                let mut bytes = Vec::with_capacity(length as usize);
                file.seek(SeekFrom::Start(range.start))?;
                (&file).take(length).read_to_end(&mut bytes).map(|_| Bytes::from(bytes))
            };
            ranges.into_iter().map(read).collect()
        })
        .await
    }

    async fn create(&self, uri: &str) -> Result<Box<dyn Upload>> {
        let file = on_disk(uri, |path| create_directory_of(path).and_then(|()| File::create_new(path))).await?;
        Ok(Box::new(LocalUpload { uri: uri.to_owned(), file: Arc::new(file), finished: false }))
    }

    async fn delete(&self, uri: &str) -> Result<()> {
        on_disk(uri, |path| {
            fs::remove_file(path)
                .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
        })
        .await
    }

    async fn list(&self, directory: &str) -> Result<Vec<Listed>> {
        on_disk(directory, |root| {
            let (mut pending, mut files) = (vec![root.to_owned()], Vec::new());
            while let Some(directory) = pending.pop() {
                if !directory.is_dir() {
                    continue;
                }
                for entry in fs::read_dir(directory)? {
                    let entry = entry?;
                    // Links are not followed, and another process may delete a file under the listing.
                    match entry.metadata() {
                        Ok(about) if about.is_dir() => pending.push(entry.path()),
                        Ok(about) if about.is_file() => {
                            let modified_ms =
                                clock::millis(about.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default());
                            let uri = format!("file://{}", entry.path().display());
                            files.push(Listed { uri, modified_ms, bytes: about.len() });
                        }
                        _ => {}
                    }
                }
            }
            Ok(files)
        })
        .await
    }
}

struct LocalUpload {
    uri: String,
    file: Arc<File>,
    finished: bool,
}

#[async_trait]
impl Upload for LocalUpload {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        let file = self.file.clone();
        on_disk(&self.uri, move |_| (&*file).write_all(&bytes)).await
    }

    async fn finish(&mut self) -> Result<()> {
        let file = self.file.clone();
        on_disk(&self.uri, move |path| file.sync_all().and_then(|()| sync_directory_of(path))).await?;
        self.finished = true;
        Ok(())
    }
}

impl Drop for LocalUpload {
    /// Retries on a full disk would otherwise keep it full with half-written files.
    fn drop(&mut self) {
        if let Some(path) = path_of(&self.uri).filter(|_| !self.finished) {
            let _ = fs::remove_file(path);
        }
    }
}
