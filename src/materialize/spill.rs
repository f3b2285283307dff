//! Sorted runs of index entries on local disk. The files have no names, so none outlives the process or goes stale.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::location::Location;
use crate::change::Key;
use crate::table::Slot;

const ENTRY_BYTES: usize = 24;
/// About one page of the file system.
const BLOCK_ENTRIES: usize = 170;
const BLOCKS_PER_READ: usize = 64;

pub type Entry = (Key, Location);

pub struct Run {
    file: File,
    pub len: usize,
    /// The first key of each block.
    firsts: Vec<Key>,
}

fn parse(bytes: &[u8; ENTRY_BYTES]) -> Entry {
    let word = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
    (Key(word(0), word(1)), Location { slot: Slot((word(2) >> 32) as u32), position: word(2) as u32 })
}

impl Run {
    /// `entries` come in the order of their keys.
    pub fn write(directory: &Path, entries: impl Iterator<Item = io::Result<Entry>>) -> io::Result<Self> {
        let (mut out, mut firsts, mut len) =
            (BufWriter::with_capacity(256 << 10, tempfile::tempfile_in(directory)?), Vec::new(), 0);
        for entry in entries {
            let (key, Location { slot, position }) = entry?;
            firsts.extend((len % BLOCK_ENTRIES == 0).then_some(key));
            out.write_all(
                [key.0, key.1, u64::from(slot.0) << 32 | u64::from(position)].map(u64::to_le_bytes).as_flattened(),
            )?;
            len += 1;
        }
        Ok(Self { file: out.into_inner()?, len, firsts })
    }

    fn read(&self, blocks: std::ops::Range<usize>, buffer: &mut Vec<[u8; ENTRY_BYTES]>) -> io::Result<()> {
        let first = blocks.start * BLOCK_ENTRIES;
        buffer.resize((blocks.end * BLOCK_ENTRIES).min(self.len) - first, [0; ENTRY_BYTES]);
        self.file.read_exact_at(buffer.as_flattened_mut(), (first * ENTRY_BYTES) as u64)
    }

    /// `wanted` is sorted by key. Neighbouring blocks are read together, so many keys cost one pass over the file.
    pub fn find(&self, wanted: &[(Key, usize)], mut found: impl FnMut(usize, Location)) -> io::Result<()> {
        let blocks_of = |key: &Key| {
            self.firsts.partition_point(|first| first < key).saturating_sub(1)
                ..self.firsts.partition_point(|first| first <= key)
        };
        let (mut buffer, mut rest) = (Vec::new(), wanted);
        while let Some((first, _)) = rest.first() {
            let (mut blocks, mut count) = (blocks_of(first), 1);
            while let Some(next) = rest
                .get(count)
                .map(|(key, _)| blocks_of(key))
                .filter(|next| next.start <= blocks.end + 1 && next.end <= blocks.start + BLOCKS_PER_READ)
            {
                (blocks.end, count) = (next.end, count + 1);
            }
            self.read(blocks, &mut buffer)?;
            for (key, asked) in &rest[..count] {
                let from = buffer.partition_point(|bytes| parse(bytes).0 < *key);
                for (_, location) in buffer[from..].iter().map(parse).take_while(|(own, _)| own == key) {
                    found(*asked, location);
                }
            }
            rest = &rest[count..];
        }
        Ok(())
    }

    fn entries(&self) -> impl Iterator<Item = io::Result<Entry>> {
        (0..self.firsts.len()).step_by(BLOCKS_PER_READ).flat_map(|block| {
            let mut buffer = Vec::new();
            let failure = self.read(block..block + BLOCKS_PER_READ, &mut buffer).err();
            failure.map(Err).into_iter().chain(buffer.into_iter().map(|bytes| Ok(parse(&bytes))))
        })
    }

    /// One run with those entries of `runs` that `keep` picks.
    pub fn merge(directory: &Path, runs: &[Self], keep: impl Fn(Location) -> bool) -> io::Result<Self> {
        let mut readers: Vec<_> = runs.iter().map(Self::entries).collect();
        let mut heads = BinaryHeap::new();
        for (run, reader) in readers.iter_mut().enumerate() {
            heads.extend(reader.next().transpose()?.map(|entry| Reverse((entry, run))));
        }
        let merged = std::iter::from_fn(|| {
            let Reverse((entry, run)) = heads.pop()?;
            Some(
                readers[run]
                    .next()
                    .transpose()
                    .map(|next| heads.extend(next.map(|entry| Reverse((entry, run)))))
                    .map(|()| entry),
            )
        });
        Self::write(directory, merged.filter(|entry| entry.as_ref().map_or(true, |(_, location)| keep(*location))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_every_copy_across_blocks_and_merges() {
        let directory = tempfile::tempdir().unwrap();
        // Key 7 fills several blocks by itself.
        let keys = || {
            (0..20_000_u32)
                .map(|position| (Key(if (7..700).contains(&position) { 7 } else { position.into() }, 0), position))
        };
        let run = |slot| {
            Run::write(
                directory.path(),
                keys().map(|(key, position)| Ok((key, Location { slot: Slot(slot), position }))),
            )
            .unwrap()
        };
        let merged =
            Run::merge(directory.path(), &[run(1), run(2), run(3)], |location| location.slot != Slot(2)).unwrap();
        let mut counts = [0; 5];
        merged
            .find(
                &[0, 7, 8, 19_999, 20_000].into_iter().map(|key| Key(key, 0)).zip(0..).collect::<Vec<_>>(),
                |asked, _| counts[asked] += 1,
            )
            .unwrap();
        assert_eq!(counts, [2, 2 * 693, 0, 2, 0]);
    }
}
