//! Makes sure, before a table stores rows, that no misspelt name has let an excluded or masked column through, or
//! given an expression nulls.
//!
//! A name may be right although the records in hand lack it: the column may be another table's, or a later one. So
//! what is missing there is looked for at both ends of the topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::catalog::Catalog;
use crate::change::{ChangeBatch, Offset, RecordFormat, TopicPartition};
use crate::config::{Config, TableName, TableSettings, nearest};
use crate::decode::{Decoder, Fault, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Registry, Sampler, Topic, Topics};

/// At each end of a partition.
const SAMPLE_RECORDS: usize = 500;
const SAMPLE_LIFE: Duration = Duration::from_secs(10);

struct Sample {
    at: Instant,
    topic: Topic,
    columns: BTreeSet<String>,
}

pub struct ExclusionCheck {
    config: Arc<Config>,
    sampler: Arc<dyn Sampler>,
    registry: Option<Registry>,
    /// Tables that have settings, and that only a topic which does not exist yet could feed.
    awaited: Vec<TableName>,
    /// The kind of error to give where a later topic or record could still show that the name is right.
    undecided: ErrorKind,
    samples: Mutex<BTreeMap<Arc<str>, Sample>>,
}

/// A table that is about to store `batches`.
pub struct Storing<'a> {
    pub name: &'a TableName,
    pub settings: &'a Arc<TableSettings>,
    pub batches: &'a [ChangeBatch],
    /// The columns that its records have had.
    pub seen: BTreeSet<String>,
    /// The names that were found before.
    pub checked: BTreeSet<String>,
}

/// A column that a setting names.
struct Named<'a> {
    setting: &'static str,
    name: &'a str,
    /// Whether it must be this table's, and not just some table's.
    is_own: bool,
}

fn named_columns(settings: &TableSettings) -> Vec<Named<'_>> {
    let (excluded, shaping, mut named) = (&settings.exclude, &settings.shaping, Vec::new());
    for (names, is_own) in [(&excluded.of_table, true), (&excluded.of_defaults, false)] {
        named.extend(names.iter().map(|name| Named { setting: "exclude", name, is_own }));
    }
    for name in shaping.masks.keys().filter(|name| !shaping.computed.contains_key(*name)) {
        let is_default = |own: &String| settings.renamed.get(own).unwrap_or(own) == name;
        named.push(Named { setting: "mask", name, is_own: !excluded.masks_of_defaults.iter().any(is_default) });
    }
    let of_filter = shaping.filter.iter().map(|filter| ("where", filter));
    for (setting, expression) in of_filter.chain(shaping.computed.values().map(|own| ("compute", own))) {
        named.extend(expression.columns.iter().map(|name| Named { setting, name, is_own: true }));
    }
    // A layout's steps can make the field, and a Kafka Connect sink passes over records without it.
    let route = shaping.route.as_ref().filter(|_| settings.layout.is_none());
    named.extend(route.map(|route| Named { setting: "routing.field", name: route.column(), is_own: true }));
    named
}

fn loosely(name: &str) -> String {
    name.to_lowercase().replace(['_', '-', ' '], "")
}

impl ExclusionCheck {
    /// With `can_wait`, a name that is not found yet gives an error that is retried, and does not stop the table.
    pub fn new(
        config: &Arc<Config>,
        sampler: Arc<dyn Sampler>,
        awaited: Vec<TableName>,
        can_wait: bool,
    ) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            sampler,
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            awaited,
            undecided: if can_wait { ErrorKind::Outage } else { ErrorKind::BadSetting },
            samples: Mutex::default(),
        })
    }

    /// Returns the names that it has newly found among the source's columns.
    pub async fn check(&self, table: &Storing<'_>, topics: &Topics) -> Result<BTreeSet<String>> {
        let columns = table.batches.iter().flat_map(|batch| &batch.columns).map(|column| column.name.as_str());
        let columns = Vec::from_iter(columns.collect::<BTreeSet<_>>());
        self.check_awaited(table.name, &columns, topics)?;
        let mut found = BTreeSet::new();
        for Named { setting, name, is_own } in named_columns(table.settings) {
            let is_seen = table.seen.contains(name) || (setting != "exclude" && columns.contains(&name));
            let (mend, otherwise) = match setting {
                "exclude" => (
                    format!("exclude that, or move {name:?} to `exclude_if_present` to keep it"),
                    ", or move it to `exclude_if_present` if the column may be missing",
                ),
                _ => ("names are case-sensitive".to_owned(), ""),
            };
            if let Some(column) = columns.iter().find(|column| !is_seen && loosely(column) == loosely(name)) {
                return Err(Error::bad_setting(format!(
                    "`{setting}` names {name:?}, and its column is spelt {column:?}; {mend}"
                )));
            }
            // Tombstones and truncates say nothing of the row's columns.
            if table.checked.contains(name)
                || !table.batches.iter().any(|batch| batch.record_format != RecordFormat::Unknown)
            {
                continue;
            }
            if !is_seen && !self.is_in_samples(name, table, is_own, topics).await? {
                let hint = nearest(name, columns.iter().copied()).map(|near| format!(" (did you mean {near:?}?)"));
                let place = if is_own { "its records" } else { "any topic" };
                let message = format!(
                    "`{setting}` names {name:?}, which is no top-level column of {place}{}; mend the name{otherwise}",
                    hint.unwrap_or_default()
                );
                return Err(Error::new(self.undecided, message));
            }
            found.insert(name.to_owned());
        }
        Ok(found)
    }

    fn check_awaited(&self, table: &TableName, columns: &[&str], topics: &Topics) -> Result<()> {
        let is_fed = |name: &TableName| topics.keys().any(|topic| self.config.tables_for(topic).contains(name));
        let is_suspect = |name: &&TableName| self.config.may_be_meant_for(name, table, columns) && !is_fed(name);
        let Some(unfed) = self.awaited.iter().find(is_suspect) else { return Ok(()) };
        let cause = self.config.unfed_error(unfed, std::slice::from_ref(table));
        Err(Error::new(self.undecided, format!("it may be the table that other settings were meant for: {cause}")))
    }

    async fn is_in_samples(&self, column: &str, table: &Storing<'_>, is_own: bool, topics: &Topics) -> Result<bool> {
        let mut samples = self.samples.lock().await;
        for (name, topic) in topics {
            let targets = self.config.tables_for(name);
            let is_on_demand = table.settings.shaping.route.is_some() && self.config.routes_table() == targets.first();
            let feeds_it = targets.contains(table.name) || is_on_demand;
            if is_own && !feeds_it {
                continue;
            }
            let is_current = |sample: &Sample| {
                sample.columns.contains(column) || sample.topic == *topic || sample.at.elapsed() < SAMPLE_LIFE
            };
            if !samples.get(name).is_some_and(is_current) {
                let settings = if feeds_it { table.settings.clone() } else { self.config.settings_of(&targets[0]) };
                let columns = self.columns_of(name, topic, settings).await?;
                samples.insert(name.clone(), Sample { at: Instant::now(), topic: topic.clone(), columns });
            }
            if samples[name].columns.contains(column) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn columns_of(
        &self,
        name: &Arc<str>,
        topic: &Topic,
        settings: Arc<TableSettings>,
    ) -> Result<BTreeSet<String>> {
        let framing = self.config.registry.as_ref().map(|registry| registry.framing);
        let mut decoder = Decoder::new(Options::without_table(settings, framing));
        for (&partition, held) in topic.partitions.iter().filter(|(_, held)| !held.is_empty()) {
            let at = TopicPartition { topic: name.clone(), partition };
            let tail = Some(held.end - SAMPLE_RECORDS as Offset).filter(|tail| *tail > held.start);
            for from in [held.start].into_iter().chain(tail) {
                for record in self.sampler.sample(&at, from, SAMPLE_RECORDS).await?.iter() {
                    // A bad record is for the pipeline to report.
                    while let (Err(Fault::NeedsSchema(request)), Some(registry)) =
                        (decoder.decode(&at, &record), &self.registry)
                    {
                        decoder
                            .learn(request, registry.fetch(request, &at.topic).await?.as_ref().map_err(String::as_str));
                    }
                }
                decoder.take()?;
            }
        }
        Ok(decoder.source_columns().clone())
    }
}

/// Refuses settings for a table that does not exist and that no topic can feed. Returns those that a new topic could.
pub async fn awaited_tables(
    config: &Config,
    catalog: &dyn Catalog,
    topics: &Topics,
    reads_dump: bool,
) -> Result<Vec<TableName>> {
    let fed: Vec<TableName> = super::routes::route_topics(config, topics.keys()).into_keys().collect();
    let mut awaited = Vec::new();
    for name in config.unfed_tables(&fed) {
        match catalog.load(&name, None).await {
            Err(error) if error.kind == ErrorKind::Outage => return Err(error),
            Ok(Some(_)) => {}
            _ if config.may_feed(&name, reads_dump) => awaited.push(name),
            _ => return Err(config.unfed_error(&name, &fed)),
        }
    }
    Ok(awaited)
}
