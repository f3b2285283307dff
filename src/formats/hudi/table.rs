//! Opens a Hudi table: it reads the timeline and lists the files once, and then has every version that those hold.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use futures::{StreamExt, TryStreamExt};

use super::properties::Properties;
use super::schema::{History, columns_at};
use super::slices::{Slice, oldest_log, slices_at};
use super::timeline::{CommitMetadata, InstantName, Timeline};
use crate::change::time::{Unit, format_millis};
use crate::change::{Column, ColumnType, cast};
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::storage::{Listed, Store, canonical_uri};
use crate::table::hudi_names::{instant_text, parse_instant};
use crate::table::{FieldMapping, Footer, Format, ParquetFile, Selection, StoredFile};

const CONCURRENT_READS: usize = 16;
/// Time zones differ by at least this much.
const ZONE_STEP_MS: i64 = 15 * 60_000;

pub struct HudiTable {
    pub location: String,
    pub store: Arc<dyn Store>,
    pub properties: Properties,
    pub timeline: Timeline,
    pub history: History,
    /// The size of each file outside `.hoodie`, by its path from the table's directory.
    files: HashMap<String, u64>,
    /// The newest commit's instant is not the time in UTC at which its file was written.
    seems_in_another_zone: bool,
}

pub struct HudiVersion {
    pub table: Arc<HudiTable>,
    /// Empty before the first commit.
    pub instant: String,
    pub columns: Vec<Column>,
    pub slices: Vec<Slice>,
}

/// Each with its path from `directory`.
async fn list(store: &dyn Store, directory: &str) -> Result<Vec<(String, Listed)>> {
    let prefix = format!("{}/", canonical_uri(directory));
    let relative = |file: Listed| Some((canonical_uri(&file.uri).strip_prefix(&prefix)?.to_owned(), file));
    Ok(store.list(directory).await?.into_iter().filter_map(relative).collect())
}

fn instants_in<'a>(listed: &'a [(String, Listed)], directory: &str) -> Vec<(InstantName<'a>, &'a Listed)> {
    let named = |(path, file): &'a (String, Listed)| {
        Some((InstantName::parse(path.strip_prefix(directory).filter(|name| !name.contains('/'))?)?, file))
    };
    listed.iter().filter_map(named).collect()
}

async fn read_commit(store: &dyn Store, instant: &str, uri: &str) -> Result<(String, CommitMetadata)> {
    Ok((instant.to_owned(), CommitMetadata::parse(&store.read(uri).await?).map_err(|error| error.at(uri))?))
}

async fn read_timeline(store: &dyn Store, instants: &[(InstantName<'_>, &Listed)]) -> Result<Timeline> {
    let (mut timeline, mut reads) = (Timeline::default(), Vec::new());
    for (name, file) in instants {
        timeline.listed.insert(name.instant.to_owned());
        timeline.savepoints.extend((name.action == "savepoint").then(|| name.instant.to_owned()));
        if name.is_commit() {
            timeline.completions.extend(name.completion.map(|own| (name.instant.to_owned(), own.to_owned())));
            reads.push(read_commit(store, name.instant, &file.uri));
        }
    }
    timeline.commits = futures::stream::iter(reads).buffered(CONCURRENT_READS).try_collect().await?;
    Ok(timeline)
}

/// Each instant in a file of the archived timeline, with its time of completion.
async fn archived_completions(store: &Arc<dyn Store>, file: &Listed) -> Result<Vec<(String, String)>> {
    let format = Format::Parquet(ParquetFile::open(StoredFile::new(store, &file.uri, file.bytes)).await?);
    let footer = Footer { path: file.uri.clone(), format, mapping: FieldMapping::by_names(HashMap::new()) };
    let columns = ["instantTime", "completionTime"].map(|name| Column::new(name, ColumnType::String));
    let lacking = |_: &_, own: &Column| Err(Error::stop(format!("{} has no column {}", file.uri, own.name)));
    let arrays = footer.read(&columns, Selection::All, lacking)?.collect().await?;
    let pairs = arrays[0].as_string::<i32>().iter().zip(arrays[1].as_string::<i32>());
    Ok(pairs.filter_map(|(instant, completion)| Some((instant?.to_owned(), completion?.to_owned()))).collect())
}

impl HudiTable {
    pub async fn open(store: Arc<dyn Store>, location: &str) -> Result<Arc<Self>> {
        Self::read(store, location)
            .await
            .map(Arc::new)
            .map_err(|error| error.at(format!("the Hudi table at {location}")))
    }

    async fn read(store: Arc<dyn Store>, location: &str) -> Result<Self> {
        let properties = Properties::parse(&store.read(&format!("{location}/.hoodie/hoodie.properties")).await?)?;
        let (own, directory) = (list(&*store, &format!("{location}/.hoodie")).await?, properties.timeline_directory());
        let instants = instants_in(&own, &directory);
        let mut timeline = read_timeline(&*store, &instants).await?;
        // Listed after the timeline, so it has every file that a commit there names.
        let files = list(&*store, location).await?.into_iter().filter(|(path, _)| !path.starts_with(".hoodie/"));
        let files: HashMap<String, u64> = files.map(|(path, file)| (path, file.bytes)).collect();

        let archive = format!("{directory}{}/", properties.get("timeline.history.path").unwrap_or("history"));
        let oldest = oldest_log(&files).filter(|_| properties.version() >= 8);
        // A file there is called `<first instant>_<last instant>_<level>.parquet`.
        let is_needed =
            |name: &InstantName<'_>| name.action == "parquet" && oldest.is_some() && name.completion >= oldest;
        let mut archived = instants_in(&own, &archive);
        archived.retain(|(name, _)| is_needed(name));
        for file in archived.into_iter().map(|(_, file)| file).collect::<Vec<_>>() {
            timeline.completions.extend(archived_completions(&store, file).await?);
        }
        let mut schemas = instants_in(&own, ".schema/");
        schemas.retain(|(name, _)| name.action == "schemacommit" && timeline.is_committed(name.instant));
        let history = match schemas.iter().max_by_key(|(name, _)| name.instant) {
            Some((_, file)) => History::parse(&store.read(&file.uri).await?).map_err(|error| error.at(&file.uri))?,
            None => History::default(),
        };
        let newest = instants.iter().filter(|(name, _)| name.is_commit()).max_by_key(|(name, _)| name.instant);
        let gap = newest
            .and_then(|(name, file)| Some(Self::time_of(name.completion.unwrap_or(name.instant))? - file.modified_ms));
        let seems_in_another_zone =
            !properties.has_instants_in_utc() && gap.is_some_and(|gap| gap.abs() >= ZONE_STEP_MS);
        Ok(Self { location: location.to_owned(), store, properties, timeline, history, files, seems_in_another_zone })
    }

    /// As if the instant were in UTC.
    pub fn time_of(instant: &str) -> Option<i64> {
        parse_instant(&format!("{instant:0<17}"))
    }

    pub fn error(&self, error: Error) -> Error {
        error.at(format!("the Hudi table at {}", self.location))
    }

    pub fn head(&self) -> &str {
        self.timeline.commits.keys().next_back().map_or("", String::as_str)
    }

    /// It need not be a commit's.
    pub fn instant_of(&self, as_of: &AsOf) -> Result<String> {
        match as_of {
            AsOf::Head => Ok(self.head().to_owned()),
            AsOf::Version(text) if text.bytes().all(|byte| byte.is_ascii_digit()) => Ok(text.clone()),
            AsOf::Version(text) => Err(self.error(Error::stop(format!("{text:?} is not an instant")))),
            AsOf::Time(at_ms) => {
                if self.seems_in_another_zone {
                    tracing::warn!(
                        "{} may have its instants in a local time zone; they are read as UTC",
                        self.location
                    );
                }
                Ok(instant_text(*at_ms))
            }
        }
    }

    pub fn at(self: &Arc<Self>, as_of: &AsOf) -> Result<HudiVersion> {
        let (wanted, commits) = (self.instant_of(as_of)?, &self.timeline.commits);
        // Before the timeline's start, nothing tells which files were the table's.
        let found = commits.range(..=wanted.clone()).next_back().map(|(own, _)| own.as_str());
        let found = found.filter(|own| Some(*own) >= self.timeline.start() || *own == wanted);
        let instant = match (as_of, found) {
            (AsOf::Head, _) => Ok(wanted.as_str()),
            (AsOf::Time(at_ms), _) => found.ok_or_else(|| format!("from {} or before", format_millis(*at_ms))),
            (AsOf::Version(_), _) => found.filter(|own| *own == wanted).ok_or_else(|| wanted.clone()),
        };
        let version = || {
            let instant = instant.map_err(|which| Error::stop(format!("its active timeline has no commit {which}")))?;
            let columns = columns_at(&self.properties, &self.timeline, &self.history, instant)?;
            let slices = slices_at(&self.properties, &self.timeline, &self.files, instant)?;
            Ok(HudiVersion { table: self.clone(), instant: instant.to_owned(), columns, slices })
        };
        version().map_err(|error| self.error(error))
    }

    pub fn uri(&self, path: &str) -> String {
        format!("{}/{path}", self.location)
    }

    /// Writers print the other types in different ways.
    pub fn reads_from_paths(kind: &ColumnType) -> bool {
        matches!(kind, ColumnType::Boolean | ColumnType::Date | ColumnType::Int | ColumnType::Long | ColumnType::String)
    }

    /// One row with the value that the slice's directory gives the column, if it gives it any.
    pub fn partition_value(&self, slice: &Slice, column: &Column) -> Option<ArrayRef> {
        let at = self.properties.partition_columns().iter().position(|name| *name == column.name)?;
        let text = self.properties.partition_values(&slice.partition)?.swap_remove(at);
        let text: ArrayRef = Arc::new(StringArray::from(vec![text]));
        cast(&text, &column.kind, Unit::Micros).ok().filter(|_| Self::reads_from_paths(&column.kind))
    }
}
