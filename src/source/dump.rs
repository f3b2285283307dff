//! A `kcat -J` dump in place of Kafka. It is read once to learn its partitions, and again for their records.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use hashbrown::HashMap;
use roaring::RoaringTreemap;
use tokio::sync::watch;

use super::dump_line::{Place, describe, push_record};
use super::dump_scan::{Found, Positioned, scan};
use super::fetch::Command;
use super::inbox::Outbox;
use super::readings::Readings;
use super::usual_line::{Head, Unescaper};
use super::view::{Topic, View};
use super::{MAX_SAMPLE_BYTES, Sampler, Source};
use crate::change::{Offset, Offsets, PackedRecords, Records, TopicPartition};
use crate::config::{Config, Start, TableName, nearest};
use crate::error::{Error, Result};

/// One record's line in the file.
#[derive(Clone, Copy)]
struct Line {
    start: u64,
    length: u32,
    partition: u32,
    offset: Offset,
    timestamp_ms: Option<i64>,
}

/// Where the lines are, kept in a temporary file so that memory does not grow with the dump.
struct Lines(File);

impl Line {
    fn to_bytes(self) -> [[u8; 8]; 4] {
        [
            self.start,
            u64::from(self.length) << 32 | u64::from(self.partition),
            self.offset.cast_unsigned(),
            self.timestamp_ms.unwrap_or(-1).cast_unsigned(),
        ]
        .map(u64::to_le_bytes)
    }

    fn from_bytes(bytes: [[u8; 8]; 4]) -> Self {
        let [start, pair, offset, timestamp] = bytes.map(u64::from_le_bytes);
        Self {
            start,
            length: (pair >> 32) as u32,
            partition: pair as u32,
            offset: offset.cast_signed(),
            timestamp_ms: Some(timestamp.cast_signed()).filter(|ms| *ms >= 0),
        }
    }
}

impl Lines {
    fn iter(&self) -> impl Iterator<Item = std::io::Result<Line>> {
        let mut reader = BufReader::with_capacity(64 << 10, Positioned(&self.0, 0));
        std::iter::from_fn(move || {
            let mut bytes = [[0; 8]; 4];
            match reader.read_exact(bytes.as_flattened_mut()) {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => None,
                read => Some(read.map(|()| Line::from_bytes(bytes))),
            }
        })
    }
}

/// The dump, and where each partition's records are in it.
struct Indexed {
    file: File,
    lines: Lines,
    numbers: BTreeMap<TopicPartition, u32>,
}

pub struct DumpSource {
    indexed: Arc<Indexed>,
    view: watch::Sender<Arc<View>>,
    commands: mpsc::Sender<Command>,
    /// The first offsets at or after each time that a table's `start` names.
    timed_starts: BTreeMap<i64, Offsets>,
    /// Why the dump was not read to its end. The lines before that are delivered.
    pub flaw: Option<Error>,
}

type Numbers = HashMap<i32, u32>;

#[derive(Default)]
struct FirstPass {
    /// The times at which its tables start, and each partition's number in `partitions`; none for a topic that is not wanted.
    numbers: HashMap<String, Option<(Vec<i64>, Numbers)>>,
    /// Each with the range of its offsets, and those that it has.
    partitions: Vec<(TopicPartition, Range<Offset>, RoaringTreemap)>,
    timed_starts: BTreeMap<i64, Offsets>,
}

impl FirstPass {
    /// The partition's number, unless the line is to be passed over.
    fn note(&mut self, found: &Found, config: &Config) -> Result<Option<u32>, String> {
        let (topic, offset) = (&*found.at.topic, found.offset);
        if !self.numbers.contains_key(topic) {
            config.report_missing_route(topic);
            let time_ms = |table: &TableName| match config.settings_of(table).start {
                Some(Start::TimeMs(ms)) => Some(ms),
                _ => None,
            };
            let times = config.tables_for(topic).iter().filter_map(time_ms).collect();
            self.numbers.insert(topic.to_owned(), config.wants_from_dump(topic).then(|| (times, HashMap::new())));
        }
        let Some(Some((times, numbers))) = self.numbers.get_mut(topic) else { return Ok(None) };
        let number = *numbers.entry(found.at.partition).or_insert_with(|| {
            self.partitions.push((found.at.clone(), offset..offset, RoaringTreemap::new()));
            self.partitions.len() as u32 - 1
        });
        let (at, held, seen) = &mut self.partitions[number as usize];
        if offset < held.end {
            // Dumps that overlap can be joined; a record out of order would be lost.
            return if seen.contains(offset.cast_unsigned()) {
                Ok(None)
            } else {
                Err(format!("offset {offset} of {at} comes after a higher one; sort the dump by offset"))
            };
        }
        seen.insert(offset.cast_unsigned());
        held.end = offset + 1;
        for ms in times.iter().filter(|ms| found.timestamp_ms >= Some(**ms)) {
            let starts = self.timed_starts.entry(*ms).or_default();
            starts.set(at, starts.get(at).unwrap_or(offset));
        }
        Ok(Some(number))
    }

    fn read(
        &mut self,
        file: &File,
        config: &Config,
        mut lines: impl std::io::Write,
    ) -> std::io::Result<Option<String>> {
        let flaw = scan(file, |found| match self.note(&found, config) {
            Ok(Some(partition)) => {
                let Found { offset, timestamp_ms, bytes, .. } = found;
                let line = Line {
                    start: bytes.start,
                    length: (bytes.end - bytes.start) as u32,
                    partition,
                    offset,
                    timestamp_ms,
                };
                lines.write_all(line.to_bytes().as_flattened()).map(|()| None)
            }
            passed_over => Ok(passed_over.err()),
        })?;
        lines.flush().map(|()| flaw)
    }
}

/// A pipe cannot be read twice, so it is copied first.
fn open_seekable(path: &Path) -> std::io::Result<File> {
    let mut input: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => match File::open(path)? {
            file if file.metadata()?.is_file() => return Ok(file),
            pipe => Box::new(pipe),
        },
    };
    let mut copy = tempfile::tempfile()?;
    std::io::copy(&mut input, &mut copy).and_then(|_| copy.rewind()).map(|()| copy)
}

impl DumpSource {
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        let name = path.display().to_string();
        let unreadable = |error: std::io::Error| Error::bad_setting(format!("cannot read the dump {name}: {error}"));
        let (file, lines, mut first_pass) =
            (open_seekable(path).map_err(unreadable)?, tempfile::tempfile().map_err(unreadable)?, FirstPass::default());
        let flaw =
            first_pass.read(&file, config, std::io::BufWriter::with_capacity(64 << 10, &lines)).map_err(unreadable)?;
        let mut view = View::default();
        for (at, held, _) in &first_pass.partitions {
            view.topics.entry(at.topic.clone()).or_default().partitions.insert(at.partition, held.clone());
            view.owned.insert(at.clone());
        }
        let flaw = flaw.map(|flaw| Error::stop(format!("{name} {flaw}. The lines before it were read")));
        if flaw.is_none() {
            check_topics(config, &view, first_pass.numbers.keys())?;
        }
        let (commands, requests) = mpsc::channel();
        let numbers: BTreeMap<_, _> = first_pass.partitions.into_iter().map(|(at, ..)| at).zip(0..).collect();
        let replayer = Replayer { name, requests, numbers: numbers.clone(), readings: BTreeMap::new(), rewind: false };
        let indexed = Arc::new(Indexed { file, lines: Lines(lines), numbers });
        let shared = indexed.clone();
        std::thread::spawn(move || replayer.run(&shared.file, &shared.lines));
        Ok(Self {
            indexed,
            view: watch::Sender::new(Arc::new(view)),
            commands,
            timed_starts: first_pass.timed_starts,
            flaw,
        })
    }
}

/// `all` are the dump's topics, wanted or not.
fn check_topics<'a>(config: &Config, view: &View, all: impl Iterator<Item = &'a String>) -> Result<()> {
    if let Some(topic) = config.kafka.topics.iter().find(|topic| !view.topics.contains_key(topic.as_str())) {
        let hint = nearest(topic, all.map(String::as_str)).map(|near| format!("; did you mean {near}?"));
        return Err(Error::bad_setting(format!("the dump has no topic {topic}{}", hint.unwrap_or_default())));
    }
    if view.topics.is_empty() && config.kafka.exclude_topics_regex.is_some() {
        return Err(Error::bad_setting("the dump has no topic that is asked for and outside `exclude_topics_regex`"));
    }
    if view.topics.is_empty() && config.has_patterns() {
        return Err(Error::bad_setting("the dump has no topic whose whole name matches `topics_regex`"));
    }
    Ok(())
}

impl Indexed {
    fn sample(&self, at: &TopicPartition, from: Offset, count: usize) -> std::io::Result<Records> {
        let (mut records, mut buffer, number) = (PackedRecords::default(), Vec::new(), self.numbers.get(at));
        for line in self.lines.iter() {
            let line = line?;
            if records.len() == count || records.byte_count() >= MAX_SAMPLE_BYTES {
                break;
            }
            if Some(&line.partition) == number && line.offset >= from {
                buffer.resize(line.length as usize, 0);
                self.file.read_exact_at(&mut buffer, line.start)?;
                push_record(&buffer, line.offset, line.timestamp_ms, &mut records).map_err(|problem| {
                    std::io::Error::other(format!("the line of {at} offset {}: {problem}", line.offset))
                })?;
            }
        }
        Ok(records.unpack().into_records())
    }
}

#[async_trait]
impl Sampler for DumpSource {
    async fn sample(&self, at: &TopicPartition, from: Offset, count: usize) -> Result<Records> {
        let (indexed, at) = (self.indexed.clone(), at.clone());
        let sampled = tokio::task::spawn_blocking(move || indexed.sample(&at, from, count)).await?;
        sampled.map_err(|error| Error::stop(format!("the dump: {error}")))
    }
}

struct Replayer {
    name: String,
    requests: mpsc::Receiver<Command>,
    numbers: BTreeMap<TopicPartition, u32>,
    readings: BTreeMap<u32, Readings>,
    /// A table asked for records that the current pass may already have passed.
    rewind: bool,
}

impl Replayer {
    fn obey(&mut self, command: Command) {
        match command {
            Command::Read(reading, _) => {
                if let Some(number) = self.numbers.get(&reading.at) {
                    self.readings.entry(*number).or_default().add(reading);
                    self.rewind = true;
                }
            }
            Command::Stop(at, outbox) => {
                if let Some(readings) = self.numbers.get(&at).and_then(|number| self.readings.get_mut(number)) {
                    readings.remove(&outbox);
                }
            }
            Command::Probed(..) => {}
        }
    }

    fn run(mut self, file: &File, lines: &Lines) {
        while let Ok(command) = self.requests.recv() {
            self.obey(command);
            while self.rewind {
                // Tables open one by one, and one pass should serve them all.
                while self.readings.len() < self.numbers.len()
                    && let Ok(command) = self.requests.recv_timeout(Duration::from_millis(50))
                {
                    self.obey(command);
                }
                self.rewind = false;
                if let Err(error) = self.pass(file, lines) {
                    let cause = Error::stop(format!("cannot read the dump {} again: {error}", self.name));
                    for readings in self.readings.values_mut() {
                        readings.fail_up_to(Some(Offset::MAX), &cause);
                    }
                }
                self.readings.values_mut().for_each(Readings::send);
            }
        }
    }

    fn pass(&mut self, file: &File, lines: &Lines) -> std::io::Result<()> {
        let (mut reader, mut buffer, mut position, mut unsent) =
            (BufReader::with_capacity(128 << 10, file), Vec::new(), 0, 0);
        reader.seek(SeekFrom::Start(0))?;
        let mut unescaper = Unescaper::default();
        for line in lines.iter() {
            let line = line?;
            loop {
                let is_full = self
                    .readings
                    .get(&line.partition)
                    .is_some_and(|readings| readings.is_full() || readings.are_all_full());
                let command = if is_full {
                    self.requests.recv_timeout(Duration::from_millis(1)).ok()
                } else {
                    self.requests.try_recv().ok()
                };
                match command {
                    Some(command) => self.obey(command),
                    None if !is_full => break,
                    None => {}
                }
            }
            if self.rewind {
                return Ok(());
            }
            let Some(readings) = self.readings.get_mut(&line.partition).filter(|readings| readings.wants(line.offset))
            else {
                continue;
            };
            reader.seek_relative((line.start - position).cast_signed())?;
            position = line.start;
            if reader.buffer().len() < line.length as usize {
                buffer.resize(line.length as usize, 0);
                reader.read_exact(&mut buffer)?;
                position += u64::from(line.length);
            }
            let text = if position == line.start { &reader.buffer()[..line.length as usize] } else { &buffer };
            let push = |records: &mut PackedRecords| match Head::parse(text).map(|head| unescaper.push(&head, records))
            {
                Some(Some(())) => Ok(()),
                Some(None) => Place::parse(text)
                    .map_err(|error| describe(&error))
                    .and_then(|_| push_record(text, line.offset, line.timestamp_ms, records)),
                None => push_record(text, line.offset, line.timestamp_ms, records),
            };
            if let Err(problem) = readings.offer(line.offset, push) {
                let at =
                    self.numbers.iter().find(|(_, number)| **number == line.partition).map(|(at, _)| at.to_string());
                let place = format!("the line of {} offset {}", at.unwrap_or_default(), line.offset);
                readings.fail_up_to(Some(line.offset), &Error::stop(format!("{}, {place}: {problem}", self.name)));
            }
            unsent += line.length as usize;
            if unsent >= 8 << 20 {
                self.readings.values_mut().for_each(Readings::send);
                unsent = 0;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Source for DumpSource {
    fn view(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    fn read(&self, at: &TopicPartition, from: Option<Offset>, outbox: &Outbox) {
        let _ = self.commands.send(Command::read(at, from, outbox));
    }

    fn stop(&self, at: &TopicPartition, outbox: &Outbox) {
        let _ = self.commands.send(Command::Stop(at.clone(), outbox.clone()));
    }

    fn acknowledge(&self, _: Offsets) {}

    async fn resolve_start(&self, topic: &Arc<str>, start: Start) -> Result<Offsets> {
        let ends = self.view.borrow().ends(&[topic.clone()].into());
        Ok(match start {
            Start::Earliest => Offsets::default(),
            Start::Group | Start::Connect => {
                return Err(Error::bad_setting("start = \"group\" needs Kafka; a dump has no consumer group"));
            }
            Start::Latest => ends,
            Start::TimeMs(ms) => {
                let first = |at: &TopicPartition| self.timed_starts.get(&ms)?.get(at);
                ends.iter().map(|(at, end)| (at.clone(), first(&at).unwrap_or(end))).collect()
            }
        })
    }

    async fn current(&self, _: &Arc<str>) -> Result<Option<Topic>> {
        Ok(None)
    }
}
