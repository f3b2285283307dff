//! One sorted run of index entries, as an Arrow IPC file on local disk.
//!
//! A run says where keys are in data files, which never change, so it can be incomplete but never outdated. Its footer
//! names those files and the positions that it holds, and has a checksum for each block. The file is named after the
//! checksum of its footer.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{AsArray, FixedSizeBinaryArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::reader::{FileDecoder, read_footer_length};
use arrow::ipc::writer::FileWriter;
use arrow::ipc::{Block, MetadataVersion};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hashbrown::HashMap;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::location::Location;
use crate::change::Key;
use crate::table::{LiveFile, LiveRows, Slot};

pub const ENTRY_BYTES: usize = 24;
/// A lookup reads and checks a whole block, which is one record batch.
const BLOCK_ENTRIES: usize = 256;
const BLOCK_BYTES: usize = BLOCK_ENTRIES * ENTRY_BYTES;
/// With its header in the file, and its buffer's.
const CACHED_BLOCK_BYTES: usize = BLOCK_BYTES + 400;
const BLOCKS_PER_READ: usize = 32;
/// A merge holds this many of each run at once.
const BLOCKS_PER_STEP: usize = 4;
/// The footer's length, and Arrow's magic bytes.
const TRAILER_BYTES: usize = 10;
const PROPERTY: &str = "frazil.run";

pub type Entry = (Key, Location);
/// For each data file, the positions that a run has an entry for.
pub type Held = Vec<(Slot, RoaringBitmap)>;

#[derive(Serialize, Deserialize)]
struct Description {
    /// Gives two runs with the same entries different names.
    id: u128,
    scope: Key,
    len: usize,
    files: Vec<DataFile>,
    /// For each block, the first half of its first key and its checksum, in base64.
    blocks: String,
}

#[derive(Serialize, Deserialize)]
struct DataFile {
    /// What the entries call it.
    number: u32,
    path: String,
    bytes: u64,
    rows: u64,
    /// Tells an imported file from a later one of the same path. A file that is not committed has a name of Frazil's.
    sequence: Option<i64>,
    /// A Roaring bitmap, in base64.
    held: String,
}

/// A bit for each position of a data file, which is set while its row is live and has no entry in the run. Entries come
/// in no order of position, and a Roaring bitmap would be several times slower.
struct Positions(Vec<u8>);

impl Positions {
    fn new(file: Option<&LiveFile>) -> Self {
        let Some(file) = file else { return Self(Vec::new()) };
        let mut positions = Self(vec![u8::MAX; file.entry.rows().div_ceil(8) as usize]);
        file.deleted.iter().for_each(|position| _ = positions.hold(position));
        positions
    }

    /// False if the row is deleted, or has an entry already.
    fn hold(&mut self, position: u32) -> bool {
        let bit = 1 << (position % 8);
        self.0.get_mut(position as usize / 8).is_some_and(|byte| std::mem::replace(byte, *byte & !bit) & bit != 0)
    }
}

impl DataFile {
    fn new(slot: Slot, file: &LiveFile, positions: &Positions) -> io::Result<Self> {
        let mut bitmap = file.live_positions() - RoaringBitmap::from_lsb0_bytes(0, &positions.0);
        let (mut bytes, entry) = (Vec::new(), &file.entry);
        bitmap.optimize();
        bitmap.serialize_into(&mut bytes)?;
        Ok(Self {
            number: slot.0,
            path: entry.path().to_owned(),
            bytes: entry.bytes(),
            rows: entry.rows(),
            sequence: file.is_committed().then_some(entry.sequence),
            held: BASE64_STANDARD.encode(bytes),
        })
    }

    fn slot_in(&self, live: &LiveRows) -> Option<Slot> {
        live.slot_of(&self.path).filter(|slot| {
            let entry = &live.files[slot].entry;
            (entry.bytes(), entry.rows()) == (self.bytes, self.rows)
                && self.sequence.is_none_or(|sequence| sequence == entry.sequence)
        })
    }
}

pub struct Run {
    pub path: PathBuf,
    pub len: usize,
    /// How many entries lookups have read, with those that only share a block with a wanted one.
    entries_read: usize,
    /// The first blocks, checked and decoded.
    cached: Vec<Buffer>,
    file: File,
    decoder: FileDecoder,
    blocks: Vec<Block>,
    firsts: Vec<u64>,
    checksums: Vec<u64>,
    /// The data files that the table has, by their numbers in the run.
    slots: HashMap<u32, Slot>,
}

fn schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("entry", DataType::FixedSizeBinary(ENTRY_BYTES as i32), false)]))
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[at])
}

fn key_of(entry: &[u8; ENTRY_BYTES]) -> Key {
    Key(word(entry, 0), word(entry, 1))
}

fn file_name(footer: &[u8]) -> String {
    format!("{:016x}.arrow", xxh3_64(footer))
}

/// The footer at the end of `file`, and the name that goes with it.
fn read_footer(file: &File) -> io::Result<(Vec<u8>, String)> {
    let before = |end: u64, bytes: usize| end.checked_sub(bytes as u64).ok_or(io::ErrorKind::UnexpectedEof);
    let (end, mut trailer) = (before(file.metadata()?.len(), TRAILER_BYTES)?, [0; TRAILER_BYTES]);
    file.read_exact_at(&mut trailer, end)?;
    let length = read_footer_length(trailer).map_err(io::Error::other)?;
    let (start, mut footer) = (before(end, length)?, vec![0; length]);
    file.read_exact_at(&mut footer, start)?;
    let name = file_name(&footer);
    Ok((footer, name))
}

impl Run {
    /// Writes those entries whose rows are live. They come in the order of their keys, in `chunks` of any size. `scope`
    /// stands for the table and the columns that were hashed.
    pub fn write(
        directory: &Path,
        scope: Key,
        live: &LiveRows,
        chunks: impl Iterator<Item = io::Result<Vec<Entry>>>,
    ) -> io::Result<Self> {
        let mut out =
            BufWriter::with_capacity(256 << 10, tempfile::NamedTempFile::with_suffix_in(".partial", directory)?);
        let schema = schema();
        let mut writer = FileWriter::try_new(Vec::new(), &schema).map_err(io::Error::other)?;
        out.write_all(&std::mem::take(writer.get_mut()))?;
        let (mut files, mut blocks, mut len) = (HashMap::<Slot, Positions>::new(), Vec::new(), 0);
        let mut write_block = |block: Vec<u8>| {
            len += block.len() / ENTRY_BYTES;
            blocks.extend(word(&block, 0).to_le_bytes());
            let column = Arc::new(FixedSizeBinaryArray::new(ENTRY_BYTES as i32, block.into(), None));
            RecordBatch::try_new(schema.clone(), vec![column])
                .and_then(|batch| writer.write(&batch))
                .map_err(io::Error::other)?;
            blocks.extend(xxh3_64(writer.get_ref()).to_le_bytes());
            out.write_all(writer.get_ref()).map(|()| writer.get_mut().clear())
        };
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        for chunk in chunks {
            for (key, Location { slot, position }) in chunk? {
                if files.entry(slot).or_insert_with(|| Positions::new(live.files.get(&slot))).hold(position) {
                    let words = [key.0, key.1, u64::from(slot.0) << 32 | u64::from(position)];
                    words.into_iter().for_each(|word| block.extend_from_slice(&word.to_le_bytes()));
                }
                if block.len() == BLOCK_BYTES {
                    write_block(std::mem::replace(&mut block, Vec::with_capacity(BLOCK_BYTES)))?;
                }
            }
        }
        if !block.is_empty() {
            write_block(block)?;
        }
        let files = files.iter().filter_map(|(slot, own)| Some(DataFile::new(*slot, live.files.get(slot)?, own)));
        let description = Description {
            id: uuid::Uuid::new_v4().as_u128(),
            scope,
            len,
            files: files.collect::<io::Result<_>>()?,
            blocks: BASE64_STANDARD.encode(blocks),
        };
        writer.write_metadata(PROPERTY, serde_json::to_string(&description)?);
        out.write_all(&writer.into_inner().map_err(io::Error::other)?)?;
        // The checksums show what a power cut has lost, so the file needs no sync.
        let temporary = out.into_inner()?;
        let (footer, name) = read_footer(temporary.as_file())?;
        let path = directory.join(name);
        Self::parse(temporary.persist(&path)?, path, &footer, scope, live).map(|(run, _)| run)
    }

    /// A run of another scope holds nothing.
    pub fn open(path: PathBuf, scope: Key, live: &LiveRows) -> io::Result<(Self, Held)> {
        let file = File::open(&path)?;
        let (footer, name) = read_footer(&file)?;
        if !path.ends_with(name) {
            return Err(io::Error::other("its footer does not match its name"));
        }
        Self::parse(file, path, &footer, scope, live)
    }

    fn parse(file: File, path: PathBuf, footer: &[u8], scope: Key, live: &LiveRows) -> io::Result<(Self, Held)> {
        let footer = arrow::ipc::root_as_footer(footer).map_err(|error| io::Error::other(error.to_string()))?;
        let property = footer.custom_metadata().into_iter().flatten().find(|pair| pair.key() == Some(PROPERTY));
        let description: Description =
            serde_json::from_str(property.and_then(|pair| pair.value()).unwrap_or_default())?;
        let decode = |text: &str| BASE64_STANDARD.decode(text).map_err(io::Error::other);
        let (mut slots, mut held) = (HashMap::new(), Held::new());
        for file in description.files.iter().filter(|_| description.scope == scope) {
            if let Some(slot) = file.slot_in(live) {
                slots.insert(file.number, slot);
                held.push((slot, RoaringBitmap::deserialize_from(decode(&file.held)?.as_slice())?));
            }
        }
        let (firsts, checksums): (Vec<_>, _) =
            decode(&description.blocks)?.chunks_exact(16).map(|block| (word(block, 0), word(block, 1))).unzip();
        let blocks: Vec<Block> = footer.recordBatches().into_iter().flatten().copied().collect();
        if blocks.len() != firsts.len() {
            return Err(io::Error::other("its footer does not describe its blocks"));
        }
        let decoder = FileDecoder::new(schema(), MetadataVersion::V5);
        let (len, entries_read, cached) = (description.len, 0, Vec::new());
        Ok((Self { path, len, entries_read, cached, file, decoder, blocks, firsts, checksums, slots }, held))
    }

    pub fn names_a_file_of(&self, live: &LiveRows) -> bool {
        self.slots.values().any(|slot| live.files.contains_key(slot))
    }

    /// A run that cannot be read is deleted, and the error is `InvalidData`.
    fn read(&self, range: Range<usize>) -> io::Result<Vec<Buffer>> {
        self.decode(range).map_err(|error| match std::fs::remove_file(&self.path) {
            Err(kept) if kept.kind() != io::ErrorKind::NotFound => {
                io::Error::other(format!("{} is damaged, and cannot be deleted: {kept}", self.path.display()))
            }
            _ => io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {error}", self.path.display())),
        })
    }

    fn decode(&self, range: Range<usize>) -> io::Result<Vec<Buffer>> {
        let length = |block: &Block| block.metaDataLength() as usize + block.bodyLength() as usize;
        let (blocks, checksums) = (&self.blocks[range.clone()], &self.checksums[range]);
        let mut bytes = vec![0_u8; blocks.iter().map(length).sum()];
        self.file.read_exact_at(&mut bytes, blocks.first().map_or(0, |first| first.offset().cast_unsigned()))?;
        let (bytes, mut start) = (Buffer::from_vec(bytes), 0);
        let decode = |(block, checksum): (&Block, &u64)| {
            let own = bytes.slice_with_length(start, length(block));
            start += own.len();
            if xxh3_64(&own) != *checksum {
                return Err(io::Error::other("a block does not match its checksum"));
            }
            let batch = self.decoder.read_record_batch(block, &own).map_err(io::Error::other)?;
            let batch = batch.ok_or(io::ErrorKind::UnexpectedEof)?;
            Ok(batch.column(0).as_fixed_size_binary().values().clone())
        };
        blocks.iter().zip(checksums).map(decode).collect()
    }

    /// None if the table did not have the file when the run was opened.
    fn location_of(&self, entry: &[u8; ENTRY_BYTES]) -> Option<Location> {
        let both = word(entry, 2);
        Some(Location { slot: *self.slots.get(&((both >> 32) as u32))?, position: both as u32 })
    }

    pub fn cached_bytes(&self) -> usize {
        self.cached.len() * CACHED_BLOCK_BYTES
    }

    /// Caches up to `bytes` more, once lookups, with those of `keys` more, cost as much as reading the whole run.
    pub fn cache_if_busy(&mut self, keys: usize, bytes: usize) -> io::Result<()> {
        if self.entries_read + keys * BLOCK_ENTRIES < self.len {
            return Ok(());
        }
        let end = self.blocks.len().min(self.cached.len() + bytes / CACHED_BLOCK_BYTES);
        for first in (self.cached.len()..end).step_by(BLOCKS_PER_READ) {
            self.cached.extend(self.read(first..end.min(first + BLOCKS_PER_READ))?);
        }
        Ok(())
    }

    /// How many blocks begin below `key`, given that `known` do.
    fn blocks_below(&self, key: Key, known: usize) -> usize {
        const NEAR: usize = 8;
        let (rest, is_below) = (&self.firsts[known..], |first: &u64| *first < key.0);
        let near = rest.iter().take(NEAR).take_while(|first| is_below(first)).count();
        known + if near < NEAR { near } else { rest.partition_point(is_below) }
    }

    /// The blocks from `first` on that `wanted` needs one after another.
    fn neighbours(&self, first: usize, wanted: &[(Key, usize)]) -> Range<usize> {
        let mut end = first + 1;
        for (key, _) in wanted {
            match self.blocks_below(*key, end) {
                own if own > end + 1 || own > first + BLOCKS_PER_READ => break,
                own => end = own,
            }
        }
        first..end
    }

    /// Where the first entry at or after `key` is in a block. Hashes are spread evenly, so the search begins at a guess.
    fn place_in(&self, block: usize, entries: &[[u8; ENTRY_BYTES]], key: Key) -> usize {
        let (lower, upper) = (self.firsts[block], self.firsts.get(block + 1).copied().unwrap_or(u64::MAX));
        let share = (key.0 - lower) as f64 / (upper - lower).max(1) as f64;
        let guess = entries.len().min((share * entries.len() as f64) as usize);
        let back = entries[..guess].iter().rev().take_while(|entry| key_of(entry) >= key).count();
        guess - back + entries[guess - back..].iter().take_while(|entry| key_of(entry) < key).count()
    }

    /// `wanted` is sorted by key. Neighbouring blocks are read together, so many keys cost one pass over the file.
    pub fn find(&mut self, wanted: &[(Key, usize)], mut found: impl FnMut(usize, Location)) -> io::Result<()> {
        let (mut below, mut range, mut read) = (0, 0..0, Vec::new());
        for (at, (key, asked)) in wanted.iter().enumerate() {
            below = self.blocks_below(*key, below);
            let mut block = below.saturating_sub(1);
            while self.firsts.get(block).is_some_and(|first| *first <= key.0) {
                if block >= self.cached.len() && !range.contains(&block) {
                    range = self.neighbours(block, &wanted[at + 1..]);
                    read = self.read(range.clone())?;
                    self.entries_read += read.len() * BLOCK_ENTRIES;
                }
                let entries = self.cached.get(block).unwrap_or_else(|| &read[block - range.start]).as_chunks().0;
                let rest = entries[self.place_in(block, entries, *key)..].iter();
                let same = rest.take_while(|entry| key_of(entry) == *key);
                same.filter_map(|entry| self.location_of(entry)).for_each(|location| found(*asked, location));
                block += 1;
            }
        }
        Ok(())
    }

    /// In the order of their keys.
    pub fn entries(&self) -> impl Iterator<Item = io::Result<Entry>> {
        (0..self.blocks.len()).step_by(BLOCKS_PER_STEP).flat_map(|first| {
            let (entries, failure) = match self.read(first..self.blocks.len().min(first + BLOCKS_PER_STEP)) {
                Ok(blocks) => {
                    let entries = blocks.iter().flat_map(|block| block.as_chunks().0);
                    (entries.filter_map(|entry| Some((key_of(entry), self.location_of(entry)?))).collect(), None)
                }
                Err(error) => (Vec::new(), Some(Err(error))),
            };
            failure.into_iter().chain(entries.into_iter().map(Ok))
        })
    }
}
