//! Which files one instant adds and replaces, and which files readers see. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::publish::target::PublishedSnapshot;
use crate::table::hudi_names::{BaseFile, Role, instant_text};

/// An instant's contents, stored before the instant itself. Two instants have different file names and so cannot
/// conflict, but their numbered plans can, and only one is written.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Plan {
    pub id: u64,
    /// The id of the plan before it.
    pub follows: Option<u64>,
    pub instant_ms: i64,
    pub published: PublishedSnapshot,
    /// In Avro's notation.
    pub schema: String,
    pub changes: Changes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    pub added: Vec<Added>,
    /// The ids of files that readers saw until now,
    pub replaced: BTreeSet<String>,
    /// and of files that they must never see, some of which may still be on their way.
    pub abandoned: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Added {
    pub name: String,
    pub rows: u64,
    pub bytes: u64,
    /// The data file that it is a copy of.
    pub source: Option<String>,
}

impl Changes {
    pub fn struck_out(&self) -> impl Iterator<Item = &String> {
        self.replaced.iter().chain(&self.abandoned)
    }
}

impl Plan {
    pub fn commit_name(&self) -> String {
        let action = if self.changes.struck_out().next().is_some() { "replacecommit" } else { "commit" };
        format!("{}.{action}", instant_text(self.instant_ms))
    }
}

/// A data file of the snapshot.
pub struct DataFile<'a> {
    pub path: &'a str,
    /// If it lies in Hudi's directory, under a name for Hudi.
    pub name: Option<BaseFile>,
    pub rows: u64,
    pub bytes: u64,
}

/// The files that readers see, by id.
#[derive(Default)]
pub struct View(pub BTreeMap<String, BaseFile>);

/// A copy's id begins with this, and ends with its instant, since Hudi never shows a replaced file id again.
pub fn copy_prefix(source: &str) -> String {
    format!("{:032x}-", xxhash_rust::xxh3::xxh3_128(source.as_bytes()))
}

pub fn is_copy(id: &str) -> bool {
    id.find('-') == Some(32)
}

impl View {
    /// What the least careful reader takes of a directory: each id's newest file up to the last instant.
    pub fn of(listed: &[BaseFile], last_ms: i64, struck_out: &BTreeSet<&String>) -> Self {
        let mut passed: Vec<&BaseFile> =
            listed.iter().filter(|file| file.instant_ms <= last_ms && !struck_out.contains(&file.id)).collect();
        passed.sort_by_key(|file| file.instant_ms);
        let mut newest = BTreeMap::new();
        newest.extend(passed.into_iter().map(|file| (file.id.clone(), file.clone())));
        newest.retain(|_, file: &mut BaseFile| file.role != Role::Mask);
        Self(newest)
    }

    /// The file itself or its copy, if readers see either.
    pub fn showing(&self, file: &DataFile<'_>) -> Option<&BaseFile> {
        file.name.as_ref().and_then(|name| self.0.get(&name.id)).or_else(|| {
            let prefix = copy_prefix(file.path);
            self.0.range(prefix.clone()..).next().map(|(_, copy)| copy).filter(|copy| copy.id.starts_with(&prefix))
        })
    }

    /// `waiting` are the files, written or only claimed, whose instants come after the last one.
    pub fn changes(&self, files: &[DataFile<'_>], instant_ms: i64, waiting: &[BaseFile]) -> Changes {
        let passed = waiting.iter().filter(|file| file.instant_ms <= instant_ms);
        let mut changes = Changes { abandoned: passed.map(|file| file.id.clone()).collect(), ..Changes::default() };
        let mut kept = BTreeSet::new();
        for file in files {
            if let Some(shown) = self.showing(file) {
                kept.insert(&shown.id);
                continue;
            }
            let own = file.name.clone().filter(|name| name.instant_ms == instant_ms);
            let source = own.is_none().then(|| file.path.to_owned());
            let name = own.unwrap_or_else(|| BaseFile {
                id: format!("{}{instant_ms}", copy_prefix(file.path)),
                role: Role::Copy,
                instant_ms,
            });
            changes.abandoned.remove(&name.id);
            changes.added.push(Added { name: name.to_string(), rows: file.rows, bytes: file.bytes, source });
        }
        changes.replaced = self.0.keys().filter(|id| !kept.contains(id)).cloned().collect();
        changes
    }

    pub fn apply(&mut self, changes: &Changes) {
        for id in &changes.replaced {
            self.0.remove(id);
        }
        let added = changes.added.iter().filter_map(|added| BaseFile::parse(&added.name));
        self.0.extend(added.map(|file| (file.id.clone(), file)));
    }
}

/// The instant in the names of the snapshot's newest files, or else `preferred_ms`. It must lie after the last one and
/// before the one that writers are using.
pub fn instant_for(files: &[DataFile<'_>], last_ms: i64, open_ms: i64, preferred_ms: i64) -> Option<i64> {
    let free = last_ms + 1..open_ms;
    let named =
        files.iter().filter_map(|file| Some(file.name.as_ref()?.instant_ms)).filter(|at| free.contains(at)).max();
    named.or(Some(preferred_ms.min(open_ms - 1).max(last_ms + 1))).filter(|at| free.contains(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(id: &str, instant_ms: i64) -> BaseFile {
        BaseFile { id: id.into(), role: Role::Written, instant_ms }
    }

    fn data(name: &BaseFile) -> DataFile<'_> {
        DataFile { path: &name.id, name: Some(name.clone()), rows: 1, bytes: 1 }
    }

    fn ids(names: &[&str]) -> BTreeSet<String> {
        names.iter().copied().map(String::from).collect()
    }

    #[test]
    fn a_loser_is_struck_out_and_a_later_file_waits() {
        let (old, winner) = (written("old", 10), written("winner", 20));
        let view = View::of(&[old], 10, &BTreeSet::new());
        let files = [data(&winner)];
        assert_eq!(instant_for(&files, 10, 30, 15), Some(20));
        let changes = view.changes(&files, 20, &[winner.clone(), written("loser", 20), written("later", 30)]);
        assert_eq!((changes.replaced, changes.abandoned), (ids(&["old"]), ids(&["loser"])));
        assert_eq!(changes.added[0].source, None);
    }

    #[test]
    fn a_file_that_was_overtaken_is_copied_once() {
        let (late, mut view) = (written("late", 10), View::default());
        let changes = view.changes(&[data(&late)], 20, &[]);
        assert_eq!(changes.added[0].source.as_deref(), Some("late"));
        view.apply(&changes);
        assert_eq!(view.changes(&[data(&late)], 30, &[]), Changes::default());
        // Nor does anything change when the Iceberg table takes the copy for its own.
        let copy = BaseFile::parse(&changes.added[0].name).unwrap();
        assert!(is_copy(&copy.id) && !is_copy(&uuid::Uuid::nil().to_string()));
        assert_eq!(view.changes(&[data(&copy)], 30, &[]), Changes::default());
    }

    #[test]
    fn a_mask_hides_a_file_once_its_instant_is_archived() {
        let listed = [written("a", 10), written("b", 10), BaseFile { role: Role::Mask, ..written("a", 20) }];
        assert_eq!(View::of(&listed, 20, &BTreeSet::new()).0.into_keys().collect::<Vec<_>>(), ["b"]);
    }

    #[test]
    fn the_open_instant_is_never_passed() {
        assert_eq!(instant_for(&[data(&written("a", 30))], 10, 30, 99), Some(29));
        assert_eq!(instant_for(&[], 29, 30, 5), None);
    }
}
