use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use iceberg::spec::{DataContentType, DataFileBuilder, DataFileFormat};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use roaring::RoaringBitmap;

use super::*;
use crate::materialize::run_directory::directory_of;
use crate::table::NewFile;

const SCOPE: Key = Key(1, 1);

fn key(number: u32) -> Key {
    Key::of(&number.to_le_bytes())
}

fn add_file(live: &mut LiveRows, path: &str, rows: usize) -> Slot {
    let mut file = DataFileBuilder::default();
    file.content(DataContentType::Data).file_path(path.into()).file_format(DataFileFormat::Parquet);
    let file = file.record_count(rows as u64).file_size_in_bytes(1).build().unwrap();
    live.add_uncommitted(&NewFile { file, spec_id: 0, started_ms: 0, generation: 0, sequence: None })
}

fn rows_of(slot: Slot, keys: impl IntoIterator<Item = u32>) -> Vec<(Key, Location)> {
    keys.into_iter().zip(0..).map(|(number, position)| (key(number), Location { slot, position })).collect()
}

fn entries_in(state_dir: &Path, bytes: usize, scope: Key) -> Entries {
    Entries::new(&Arc::new(IndexBudget::new(bytes, state_dir.to_owned())), Uuid::nil(), scope)
}

/// A table of one file, whose keys are in one run.
fn saved_table(state_dir: &Path, rows: u32) -> (LiveRows, PathBuf) {
    let (mut live, mut entries) = (LiveRows::default(), entries_in(state_dir, 1 << 30, SCOPE));
    let slot = add_file(&mut live, "a", rows as usize);
    entries.insert_all(rows_of(slot, 0..rows).into_iter(), &live).unwrap();
    entries.spill(&live).unwrap();
    (live, entries.runs[0].path.clone())
}

#[test]
fn an_index_spills_nowhere_but_to_the_state_directory() {
    let (file, mut live) = (tempfile::NamedTempFile::new().unwrap(), LiveRows::default());
    let rows = rows_of(add_file(&mut live, "a", 10_000), 0..10_000);
    let error = entries_in(&file.path().join("state"), 1 << 10, SCOPE).insert_all(rows.into_iter(), &live).unwrap_err();
    assert!(error.to_string().contains("the key index cannot spill"));
}

#[test]
fn indexes_stay_within_their_share_and_lose_no_row() {
    let (directory, mut live) = (tempfile::tempdir().unwrap(), LiveRows::default());
    let budget = Arc::new(IndexBudget::new(64 << 10, directory.path().to_owned()));
    let mut indexes = [1, 2, 3].map(|table| Entries::new(&budget, Uuid::from_u128(table), SCOPE));
    // Key 7 fills several blocks by itself.
    let number = |position: u32| if position >= 10_000 { 7 } else { position % 9000 };
    let rows = rows_of(add_file(&mut live, "a", 11_000), (0..11_000).map(number));
    for entries in &mut indexes {
        for row in rows.chunks(1) {
            entries.insert_all(row.iter().copied(), &live).unwrap();
            assert!(budget.used() <= 65 << 10);
        }
    }
    let expected = [7, 9007].into_iter().chain(10_000..11_000).map(|position| (0, position)).chain([(1, 8999)]);
    for entries in &mut indexes {
        let found = entries.find(&[key(7), key(8999), Key(0, 0)], &live).unwrap();
        assert!(found.iter().map(|(asked, location)| (*asked, location.position)).eq(expected.clone()));
    }
    drop(indexes);
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_run_is_an_arrow_file() {
    let directory = tempfile::tempdir().unwrap();
    let file = std::fs::File::open(saved_table(directory.path(), 1000).1).unwrap();
    let batches = arrow::ipc::reader::FileReader::try_new(file, None).unwrap();
    assert_eq!(batches.map(|batch| batch.unwrap().num_rows()).sum::<usize>(), 1000);
}

#[test]
fn a_run_serves_only_its_own_scope_and_files() {
    let directory = tempfile::tempdir().unwrap();
    let (live, _) = saved_table(directory.path(), 100);
    let held = |scope, live: &LiveRows| entries_in(directory.path(), 1 << 30, scope).adopt(live, |_| true).len();
    let table_of = |path, rows| {
        let mut live = LiveRows::default();
        add_file(&mut live, path, rows);
        live
    };
    assert_eq!([held(Key(2, 2), &live), held(SCOPE, &table_of("b", 100)), held(SCOPE, &table_of("a", 99))], [0; 3]);
    assert_eq!(held(SCOPE, &live), 1);
}

#[test]
fn no_changed_byte_of_a_run_gives_another_answer() {
    let directory = tempfile::tempdir().unwrap();
    let (live, path) = saved_table(directory.path(), 40);
    let (whole, keys): (_, Vec<Key>) = (std::fs::read(&path).unwrap(), (0..40).map(key).collect());
    let expected: Vec<_> = (0..40).map(|position| (position as usize, Location { slot: Slot(1), position })).collect();
    let mut refusals = 0;
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        for bytes in [&flipped, &whole[..at]] {
            std::fs::write(&path, bytes).unwrap();
            let mut entries = entries_in(directory.path(), 1 << 30, SCOPE);
            match (!entries.adopt(&live, |_| true).is_empty()).then(|| entries.find(&keys, &live)) {
                Some(Ok(found)) => assert_eq!(found, expected),
                _ => refusals += usize::from(!path.exists()),
            }
        }
    }
    assert!(refusals > whole.len() + 40 * 24);
}

#[test]
fn a_run_is_cached_once_it_is_busy_and_as_far_as_it_fits() {
    let directory = tempfile::tempdir().unwrap();
    let (live, _) = saved_table(directory.path(), 10_000);
    let keys: Vec<Key> = (0..10_000).map(key).collect();
    for (bytes, cached) in [(1 << 30, 240_000..300_000), (64 << 10, 32 << 10..48 << 10)] {
        let mut entries = entries_in(directory.path(), bytes, SCOPE);
        entries.adopt(&live, |_| true);
        assert_eq!((entries.find(&keys[..1], &live).unwrap().len(), entries.charge.budget.used()), (1, 0));
        assert_eq!(entries.find(&keys, &live).unwrap().len(), keys.len());
        assert!(cached.contains(&entries.charge.budget.used()));
    }
}

/// Each file's keys, and its deleted positions.
type Model = BTreeMap<String, (Vec<u32>, RoaringBitmap)>;

/// A new process numbers the files anew, and reads the keys that no run holds.
fn restart(state_dir: &Path, model: &Model, dice: &mut StdRng) -> (LiveRows, Entries) {
    let bytes = [16 << 10, 64 << 10, 1 << 30][dice.random_range(0..3)];
    let (mut live, mut entries) = (LiveRows::default(), entries_in(state_dir, bytes, SCOPE));
    for (path, (keys, deleted)) in model {
        let slot = add_file(&mut live, path, keys.len());
        live.files.get_mut(&slot).unwrap().deleted = deleted.clone();
    }
    let held = entries.adopt(&live, |_| true);
    for (path, (keys, _)) in model {
        let mut rows = rows_of(live.slot_of(path).unwrap(), keys.iter().copied());
        let is_held = |row: &Location| held.iter().any(|(slot, own)| *slot == row.slot && own.contains(row.position));
        rows.retain(|(_, row)| row.is_live_in(&live) && !is_held(row));
        entries.insert_all(rows.into_iter(), &live).unwrap();
    }
    (live, entries)
}

#[test]
fn lookups_equal_a_model_through_saves_restarts_rollbacks_and_lost_runs() {
    const KEYS: u32 = 1500;
    let keys: Vec<Key> = (0..KEYS).map(key).collect();
    for seed in 0..20 {
        let (directory, mut dice, mut model) =
            (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed), Model::new());
        let (mut live, mut entries) = restart(directory.path(), &model, &mut dice);
        for _ in 0..60 {
            match dice.random_range(0..10) {
                0..4 => {
                    let path = dice.random::<u64>().to_string();
                    let own: Vec<u32> = (0..dice.random_range(1..400)).map(|_| dice.random_range(0..KEYS)).collect();
                    let slot = add_file(&mut live, &path, own.len());
                    let mut rows = Buckets::with_capacity(own.len());
                    rows.extend(rows_of(slot, own.iter().copied()).into_iter());
                    match dice.random() {
                        true => entries.insert_all(rows.iter(), &live).unwrap(),
                        false => entries.add_run(&rows, &live).unwrap(),
                    }
                    model.insert(path, (own, RoaringBitmap::new()));
                }
                4 => {
                    for (path, (own, deleted)) in &mut model {
                        deleted.extend((0..own.len() as u32).filter(|_| dice.random_ratio(1, 4)));
                        let slot = live.slot_of(path).unwrap();
                        live.files.get_mut(&slot).unwrap().deleted = deleted.clone();
                    }
                    keys.iter().for_each(|key| entries.remove_if_deleted(key, &live));
                }
                5 | 6 => entries.spill(&live).unwrap(),
                7 => {
                    for run in std::fs::read_dir(directory_of(directory.path(), Uuid::nil())).into_iter().flatten() {
                        let run = run.unwrap();
                        if run.metadata().unwrap().len() % 3 == 0 {
                            std::fs::remove_file(run.path()).unwrap();
                        }
                    }
                }
                _ => {
                    model.retain(|_, _| dice.random_ratio(9, 10));
                    model.values_mut().filter(|_| dice.random_ratio(1, 5)).for_each(|(_, deleted)| deleted.clear());
                    (live, entries) = restart(directory.path(), &model, &mut dice);
                }
            }
            let mut expected = Vec::new();
            for (path, (own, deleted)) in &model {
                let slot = live.slot_of(path).unwrap();
                let rows = own.iter().zip(0..).filter(|(_, position)| !deleted.contains(*position));
                expected.extend(rows.map(|(number, position)| (*number as usize, Location { slot, position })));
            }
            expected.sort_unstable();
            assert!(entries.find(&keys, &live).unwrap() == expected, "seed {seed}");
        }
    }
}

#[test]
fn of_the_directories_that_have_long_been_unused_only_those_of_tables_go() {
    let state_dir = tempfile::tempdir().unwrap();
    let unused = [directory_of(state_dir.path(), Uuid::max()), state_dir.path().join("index/notes")];
    for directory in &unused {
        std::fs::create_dir_all(directory).unwrap();
        std::fs::write(directory.join("1.arrow"), "").unwrap();
        std::fs::File::open(directory).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    saved_table(state_dir.path(), 1);
    assert!(!unused[0].exists() && unused[1].join("1.arrow").exists());
}
