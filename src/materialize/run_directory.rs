//! The directory of one table's sorted runs: which runs to use, to merge and to delete.
//!
//! Several processes may use it at once. Each reads the runs that it has opened, also after another has deleted them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use uuid::Uuid;

use super::run::{Entry, Held, Run};
use crate::change::Key;
use crate::table::LiveRows;

const ALL_TABLES: &str = "index";
/// A file that serves no data file may still be being written, or wait for the commit of a compaction.
const UNUSED_RUN_AGE: Duration = Duration::from_secs(10 * 60);
/// Nothing tells a worker that a table was dropped.
const UNUSED_TABLE_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
pub const RUNS_PER_MERGE: usize = 4;

pub struct RunDirectory {
    pub state_dir: PathBuf,
    table: Uuid,
    /// Stands for the table and the columns that are hashed.
    pub scope: Key,
}

pub fn directory_of(state_dir: &Path, table: Uuid) -> PathBuf {
    state_dir.join(ALL_TABLES).join(table.to_string())
}

fn list(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn is_older(path: &Path, age: Duration) -> bool {
    fs::metadata(path).and_then(|facts| facts.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|own| own > age))
}

/// What cannot be deleted takes space, and does no other harm.
fn delete(path: &Path) {
    let _ = fs::remove_file(path);
}

/// The state directory may be shared, so only runs go, and only from a directory that is named after a table.
fn delete_directory(directory: &Path) {
    if directory.file_name().is_some_and(|name| Uuid::try_parse_ascii(name.as_encoded_bytes()).is_ok()) {
        list(directory).iter().filter(|path| is_run(path) || is_partial(path)).for_each(|path| delete(path));
        let _ = fs::remove_dir(directory);
    }
}

fn is_run(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "arrow")
}

fn is_partial(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "partial")
}

/// Deletes the runs whose data files have all left the table.
pub fn prune(runs: &mut Vec<Run>, live: &LiveRows) {
    runs.extract_if(.., |run| !run.names_a_file_of(live)).for_each(|run| delete(&run.path));
}

impl RunDirectory {
    pub fn new(state_dir: PathBuf, table: Uuid, scope: Key) -> Self {
        Self { state_dir, table, scope }
    }

    /// The runs for files of `live`, other than those that are open. It deletes what is damaged or has long been of no
    /// use.
    pub fn open_others(&self, is_open: impl Fn(&Path) -> bool, live: &LiveRows) -> Vec<(Run, Held)> {
        let mut runs = Vec::new();
        for path in list(&directory_of(&self.state_dir, self.table)).into_iter().filter(|path| !is_open(path)) {
            match is_run(&path).then(|| Run::open(path.clone(), self.scope, live)) {
                Some(Ok((run, held))) if !held.is_empty() => runs.push((run, held)),
                Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                    tracing::warn!("the key index does without {}: {error}", path.display());
                    delete(&path);
                }
                _ if is_older(&path, UNUSED_RUN_AGE) => delete(&path),
                _ => {}
            }
        }
        runs
    }

    /// The entries come in the order of their keys.
    pub fn write(&self, live: &LiveRows, chunks: impl Iterator<Item = io::Result<Vec<Entry>>>) -> io::Result<Run> {
        let all = crate::state_dir::subdirectory(&self.state_dir, ALL_TABLES)?;
        let own = crate::state_dir::subdirectory(&all, &self.table.to_string())?;
        for unused in list(&all).into_iter().filter(|other| *other != own && is_older(other, UNUSED_TABLE_AGE)) {
            delete_directory(&unused);
        }
        Run::write(&own, self.scope, live, chunks)
    }

    /// Merges runs of like size, so that there are logarithmically many.
    pub fn merge_alike(&self, runs: &mut Vec<Run>, live: &LiveRows) -> io::Result<()> {
        runs.sort_by_key(|run| Reverse(run.len));
        let (mut first, mut len) = (runs.len(), 0);
        while first > 0 && (len == 0 || runs[first - 1].len <= 2 * len) {
            (first, len) = (first - 1, len + runs[first - 1].len);
        }
        if runs.len() - first >= RUNS_PER_MERGE { self.merge_from(first, runs, live) } else { Ok(()) }
    }

    /// Replaces the runs from `first` on by one. After an error they are as they were.
    pub fn merge_from(&self, first: usize, runs: &mut Vec<Run>, live: &LiveRows) -> io::Result<()> {
        if runs.len() - first < 2 {
            return Ok(());
        }
        let (mut readers, mut heads): (Vec<_>, _) =
            (runs[first..].iter().map(Run::entries).collect(), BinaryHeap::new());
        for (run, reader) in readers.iter_mut().enumerate() {
            heads.extend(reader.next().transpose()?.map(|entry| Reverse((entry, run))));
        }
        let mut entries = std::iter::from_fn(move || {
            let mut head = heads.peek_mut()?;
            let Reverse((entry, run)) = *head;
            match readers[run].next() {
                Some(Ok(next)) => *head = Reverse((next, run)),
                Some(Err(error)) => return Some(Err(error)),
                None => _ = PeekMut::pop(head),
            }
            Some(Ok(entry))
        });
        let chunks = std::iter::repeat_with(move || entries.by_ref().take(4096).collect::<io::Result<Vec<_>>>());
        let merged = self.write(live, chunks.take_while(|chunk| !chunk.as_ref().is_ok_and(Vec::is_empty)))?;
        runs.splice(first.., [merged]).for_each(|run| delete(&run.path));
        Ok(())
    }
}
