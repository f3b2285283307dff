//! Compares a table with a fresh fold of its changes, key by key, in as many passes as memory demands.

use std::collections::BTreeMap;

use arrow::array::ArrayRef;
use hashbrown::{HashMap, HashSet};

use crate::change::{Column, Event, Key, Offsets, Op, Shard, conform, hash_keys, hash_rows, render};
use crate::changelog;
use crate::config::VALID_TO;
use crate::error::{Result, excerpt};
use crate::materialize::Identity;
use crate::stored_state::positions;
use crate::table::{LiveRows, Table};

const NAMED_KEYS: usize = 20;
const BYTES_PER_KEY: u64 = 200;

pub struct Side<'a> {
    pub table: &'a Table,
    pub live: LiveRows,
}

impl<'a> Side<'a> {
    pub async fn of(table: &'a Table) -> Result<Self> {
        Ok(Self { table, live: LiveRows::load(table, &table.contents().await?).await? })
    }

    async fn scan(&self, columns: &[Column], mut visit: impl FnMut(&[ArrayRef])) -> Result<()> {
        let mut own = self.table.columns()?;
        own.retain(|own| columns.iter().any(|column| column.name == own.name));
        for file in self.live.files.values() {
            let mut reader = file.open(self.table, &own).await?;
            while let Some(arrays) = reader.next().await? {
                visit(&conform(&own, &arrays, columns, arrays[0].len())?);
            }
        }
        Ok(())
    }
}

/// What a table should hold.
pub struct Reference<'a> {
    pub rows: Side<'a>,
    /// Whether it was folded from the table's whole history. If not, it speaks only for the keys that it has seen.
    pub is_complete: bool,
    /// The changes that it was folded from, and how far.
    pub changelog: Option<(&'a Table, &'a Offsets)>,
    /// Whether every column can come from a row before the changes, as under `soft_deletes` or `order_by`.
    pub leans_on_old_rows: bool,
    pub ignores_values: bool,
}

#[derive(Default)]
struct Tally {
    held: u32,
    expected: u32,
    is_mentioned: bool,
    differs: bool,
    /// The reference's row: one hash of the columns that it knows for sure, and a hash of each other value that is not
    /// null.
    row: Option<(Key, Vec<Option<u64>>)>,
}

pub struct Comparison<'a> {
    pub main: Side<'a>,
    pub reference: Option<Reference<'a>>,
    pub columns: &'a [Column],
    pub identity: &'a Identity,
    /// Only its keys are compared.
    pub shard: Shard,
}

impl Comparison<'_> {
    /// Calls `visit` with each change and its key.
    async fn scan_changes(&self, mut visit: impl FnMut(Key, &Event)) -> Result<()> {
        let Some((log, cut)) =
            self.reference.as_ref().and_then(|reference| reference.changelog).filter(|_| self.identity.is_key)
        else {
            return Ok(());
        };
        let mut reader = changelog::read(log, &self.identity.columns).await?;
        while let Some(changelog::Batch { events, arrays, .. }) = reader.next().await? {
            for (event, key) in
                events.iter().zip(self.identity.hash(&arrays)).filter(|(event, _)| cut.passed(&event.at, event.offset))
            {
                visit(key, event);
            }
        }
        Ok(())
    }

    /// A line for each of the first keys that are wrong, and how many there are in all.
    pub async fn differences(&self, memory_bytes: usize) -> Result<(Vec<String>, usize)> {
        let is_partial = self.reference.as_ref().is_some_and(|reference| !reference.is_complete);
        // A partial fold has null where a value came from before its first change.
        let mut is_loose = vec![
            is_partial
                && self.reference.as_ref().is_some_and(|reference| reference.leans_on_old_rows);
            self.columns.len()
        ];
        if is_partial {
            self.scan_changes(|_, event| {
                for at in (0..is_loose.len()).filter(|at| event.unavailable().contains(&self.columns[*at].name)) {
                    is_loose[at] = true;
                }
            })
            .await?;
        }
        let describe = |arrays: &[ArrayRef]| {
            let pick = |loose: bool| {
                arrays.iter().zip(&is_loose).filter(move |(_, own)| **own == loose).map(|(array, _)| array.clone())
            };
            let (rows, loose): (_, Vec<ArrayRef>) = (arrays[0].len(), pick(true).collect());
            let cells: Vec<Vec<Key>> = loose.iter().map(|array| hash_keys(std::slice::from_ref(array), rows)).collect();
            let firm = hash_rows(&pick(false).collect::<Vec<_>>(), rows);
            (0..rows).map(move |row| {
                (
                    firm[row],
                    loose
                        .iter()
                        .zip(&cells)
                        .map(|(array, cells)| array.is_valid(row).then_some(cells[row].0))
                        .collect::<Vec<_>>(),
                )
            })
        };
        let rows: u64 = self.main.live.files.values().map(|file| file.live_rows()).sum();
        let passes = rows / u64::from(self.shard.count) * BYTES_PER_KEY / memory_bytes as u64 + 1;
        let has_versions = self.identity.is_key && self.main.table.settings().keeps_versions;
        let ends = self.columns.iter().position(|column| has_versions && column.name == VALID_TO);
        let (mut wrong, mut count) = (BTreeMap::new(), 0);
        for pass in 0..passes {
            let mut tallies: HashMap<Key, Tally> = HashMap::new();
            let is_due = |key: Key| key.1 % passes == pass && self.shard.takes_key(key);
            let keys = |arrays: &[ArrayRef]| {
                // Of a key's versions only the current one must be unique.
                let is_past = |row: usize| ends.is_some_and(|at| arrays[at].is_valid(row));
                self.identity
                    .hash_row(arrays)
                    .into_iter()
                    .zip(describe(arrays))
                    .enumerate()
                    .filter_map(|(row, own)| (is_due(own.0) && !is_past(row)).then_some(own))
                    .collect::<Vec<_>>()
            };
            if let Some(reference) = &self.reference {
                reference
                    .rows
                    .scan(self.columns, |arrays| {
                        for (key, row) in keys(arrays) {
                            let tally = tallies.entry(key).or_default();
                            (tally.expected, tally.row) = (
                                tally.expected + 1,
                                (self.identity.is_key && !reference.ignores_values).then_some(row),
                            );
                        }
                    })
                    .await?;
            }
            if is_partial {
                self.scan_changes(|key, _| {
                    if is_due(key) {
                        tallies.entry(key).or_default().is_mentioned = true
                    }
                })
                .await?;
            }
            self.main
                .scan(self.columns, |arrays| {
                    for (key, (firm, loose)) in keys(arrays) {
                        let tally = tallies.entry(key).or_default();
                        tally.held += 1;
                        tally.differs |= tally.row.as_ref().is_some_and(|row| {
                            row.0 != firm
                                || row
                                    .1
                                    .iter()
                                    .zip(&loose)
                                    .any(|(expected, held)| expected.is_some() && expected != held)
                        });
                    }
                })
                .await?;
            if is_partial {
                self.excuse_late_changes(&mut tallies).await?;
            }
            for (key, problem) in tallies.iter().filter_map(|(key, tally)| Some((*key, self.verdict(tally)?))) {
                count += 1;
                wrong.extend((wrong.len() < NAMED_KEYS).then_some((key, problem)));
            }
        }
        Ok((self.name(wrong).await?, count))
    }

    /// A partial fold says nothing of a key whose changes all lost to one that the changelog has trimmed.
    async fn excuse_late_changes(&self, tallies: &mut HashMap<Key, Tally>) -> Result<()> {
        let surplus = tallies.iter().filter(|(_, tally)| tally.is_mentioned && tally.held > tally.expected);
        let keys: HashSet<Key> = surplus.map(|(key, _)| *key).collect();
        if keys.is_empty() {
            return Ok(());
        }
        let main = self.main.table;
        let mut trimmed = positions::last_events(main, &keys, i64::MIN, &main.state()?.offsets).await?;
        self.scan_changes(|key, event| {
            if event.op != Op::Tombstone && trimmed.get(&key).is_some_and(|last| !last.beats(event)) {
                trimmed.remove(&key);
            }
        })
        .await?;
        for (key, _) in trimmed.into_iter().filter(|(_, last)| !last.is_deleted) {
            tallies.entry(key).or_default().is_mentioned = false;
        }
        Ok(())
    }

    fn verdict(&self, tally: &Tally) -> Option<&'static str> {
        let knows_all_copies = self
            .reference
            .as_ref()
            .is_some_and(|reference| reference.is_complete || (tally.is_mentioned && !reference.ignores_values));
        match tally {
            Tally { held: 2.., .. } if self.identity.is_key => {
                Some("a duplicate: the table has this key more than once")
            }
            _ if tally.held < tally.expected => Some("missing from the table"),
            _ if tally.held > tally.expected && knows_all_copies => {
                Some("in the table, where the changes leave no such row")
            }
            Tally { differs: true, .. } => Some("its values differ from what the changes give"),
            _ => None,
        }
    }

    async fn name(&self, mut wrong: BTreeMap<Key, &str>) -> Result<Vec<String>> {
        let (columns, mut lines) = (&self.identity.columns, Vec::new());
        for side in [&self.main].into_iter().chain(self.reference.as_ref().map(|reference| &reference.rows)) {
            if wrong.is_empty() {
                break;
            }
            side.scan(columns, |arrays| {
                for (row, key) in self.identity.hash(arrays).into_iter().enumerate() {
                    let cells = || {
                        columns
                            .iter()
                            .zip(arrays)
                            .map(|(column, array)| {
                                format!("{}={}", column.name, excerpt(&render::json(array, &column.kind, row), 60))
                            })
                            .collect::<Vec<_>>()
                    };
                    lines.extend(wrong.remove(&key).map(|problem| format!("{}: {problem}", cells().join(", "))));
                }
            })
            .await?;
        }
        lines.sort();
        Ok(lines)
    }
}
