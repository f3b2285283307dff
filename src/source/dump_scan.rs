//! Finds a dump's lines and their partitions, on several threads.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::dump_line::{Place, describe};
use crate::change::{Offset, TopicPartition};

/// Enough for the largest message, with its escapes.
const MAX_LINE_BYTES: usize = 160 << 20;
const REGION_BYTES: u64 = 4 << 20;
const MAX_THREADS: usize = 8;

/// Reads on from a position of its own, so that several readers can share a file.
pub struct Positioned<'a>(pub &'a File, pub u64);

impl Read for Positioned<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

/// A line that holds a record.
pub struct Found {
    pub at: TopicPartition,
    pub offset: Offset,
    pub timestamp_ms: Option<i64>,
    pub bytes: Range<u64>,
}

/// The lines that begin in one stretch of the file, up to the first that is no record.
#[derive(Default)]
struct Region {
    /// Each with its number, counted from 1 in the region.
    found: Vec<(u64, Found)>,
    lines: u64,
    /// What is wrong with the last of `lines`.
    problem: Option<String>,
}

/// Shows `visit` each record in order. Returns what is wrong with the first line that is none, or that `visit` refuses.
pub fn scan(file: &File, mut visit: impl FnMut(Found) -> io::Result<Option<String>>) -> io::Result<Option<String>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let (starts, mut lines) = (Vec::from_iter((0..file.metadata()?.len()).step_by(REGION_BYTES as usize)), 0);
    for starts in starts.chunks(threads) {
        let regions: Vec<_> = std::thread::scope(|scope| {
            let others: Vec<_> = starts[1..].iter().map(|start| scope.spawn(|| scan_region(file, *start))).collect();
            let joined = others.into_iter().map(|other| other.join().unwrap_or(Err(io::ErrorKind::Other.into())));
            [scan_region(file, starts[0])].into_iter().chain(joined).collect()
        });
        for region in regions {
            let region = region?;
            for (number, found) in region.found {
                if let Some(problem) = visit(found)? {
                    return Ok(Some(format!("line {}: {problem}", lines + number)));
                }
            }
            lines += region.lines;
            if let Some(problem) = region.problem {
                return Ok(Some(format!("line {lines}: {problem}")));
            }
        }
    }
    Ok(None)
}

fn scan_region(file: &File, start: u64) -> io::Result<Region> {
    let (mut region, mut buffer, mut topic) = (Region::default(), Vec::new(), Arc::<str>::from(""));
    let mut position = start.saturating_sub(1);
    let mut reader = BufReader::with_capacity(128 << 10, Positioned(file, position));
    if start > 0 {
        // The line that the byte before the region belongs to is an earlier region's.
        position += reader.by_ref().take(REGION_BYTES + 1).skip_until(b'\n')? as u64;
    }
    while position < start + REGION_BYTES && region.problem.is_none() {
        let buffered = memchr::memchr(b'\n', reader.fill_buf()?).map(|at| at + 1);
        if buffered.is_none() {
            buffer.clear();
            reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut buffer)?;
        }
        let whole = buffered.map_or(buffer.as_slice(), |length| &reader.buffer()[..length]);
        if whole.is_empty() {
            break;
        }
        (position, region.lines) = (position + whole.len() as u64, region.lines + 1);
        let line = whole.strip_prefix("\u{feff}".as_bytes()).unwrap_or(whole).trim_ascii_start();
        match place_of(line, whole.len()) {
            Ok(None) => {}
            Ok(Some(place)) => {
                if *topic != *place.topic {
                    topic = place.topic.into();
                }
                let (at, bytes) = (
                    TopicPartition { topic: topic.clone(), partition: place.partition },
                    position - line.len() as u64..position,
                );
                region.found.push((region.lines, Found { at, offset: place.offset, timestamp_ms: place.ts, bytes }));
            }
            Err(problem) => region.problem = Some(problem),
        }
        reader.consume(buffered.unwrap_or(0));
    }
    Ok(region)
}

/// None for an empty line. `length` counts the white space before it too.
fn place_of(line: &[u8], length: usize) -> Result<Option<Place<'_>>, String> {
    if length == MAX_LINE_BYTES {
        return Err(format!("it is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20));
    }
    match Place::glance(line) {
        _ if line.is_empty() => Ok(None),
        Ok(place) => Ok(Some(place)),
        Err(_) if line.starts_with(&[0xFF, 0xFE]) || line.starts_with(&[0xFE, 0xFF]) => {
            Err("the file is UTF-16; save it as UTF-8".into())
        }
        Err(error) if error.is_eof() && !line.ends_with(b"\n") => {
            Err("the last line is half-written (truncated); finish the dump and run again".into())
        }
        Err(error) => Err(describe(&error)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn each_line_is_found_once_wherever_a_region_ends() {
        let line = |offset: usize, length: u64| {
            let start = format!(r#"{{"topic":"t","partition":0,"offset":{offset},"payload":""#);
            format!("{start}{}\"}}\n", "x".repeat(length as usize - start.len() - 3))
        };
        for first in [REGION_BYTES - 1, REGION_BYTES, REGION_BYTES + 1, 2 * REGION_BYTES, 2 * REGION_BYTES + 7] {
            let mut file = tempfile::tempfile().unwrap();
            write!(file, "{}{}\n{}junk\n{}", line(0, first), line(1, 99), line(2, REGION_BYTES), line(3, 99)).unwrap();
            let mut found = Vec::new();
            let note = |own: Found| {
                found.push((own.offset, own.bytes.start));
                Ok(None)
            };
            let problem = scan(&file, note).unwrap();
            assert_eq!(found, [(0, 0), (1, first), (2, first + 100)]);
            assert!(problem.unwrap().starts_with("line 5: "));
        }
    }
}
