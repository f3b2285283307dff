//! Frazil's settings: read from TOML, overridden, validated and typed. docs/configuration.md lists them.
//!
//! It reads local files and environment variables, and never the network. An unknown key is an error. `Config` and the
//! services' settings do not derive `Debug`, so that no secret reaches a log by accident.

mod access;
mod api;
mod catalog_properties;
mod document;
mod exclude;
mod layout;
mod maintenance;
mod memory;
mod mirrors;
mod naming;
mod partition;
mod publish;
mod readers;
mod registry;
mod routing;
mod rules;
mod secrets;
mod section;
mod services;
mod start;
mod table;
mod takeover;
#[cfg(test)]
mod tests;
mod text;
mod transactions;
mod types;
mod unfed;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use regex::Regex;
use toml::{Table, Value};

pub use self::access::Access;
pub use self::api::{ApiSettings, Listen};
pub use self::catalog_properties::{
    CatalogKind, Encryption, OBEYED_PROPERTIES, PropertyUse, check_property_value, property_use,
};
pub use self::document::{Document, merge};
pub use self::exclude::Exclusions;
pub use self::layout::{
    AddedColumn, Fact, NewFields, OnDelete, Rewrite, RowSource, SinkLayout, rewritten, whole_match,
};
pub use self::maintenance::MaintenanceSettings;
pub use self::memory::{SMALLEST_KEPT_LIMIT, Shares};
pub use self::mirrors::MirrorSettings;
use self::naming::Naming;
pub use self::naming::{INTERNAL_NAMESPACE, TableName, portable};
pub use self::partition::{PartitionTerm, parse_partition_term};
pub use self::publish::PublishFormat;
pub use self::readers::{DeleteFormat, READERS, Support, unable_to_read};
use self::registry::read_registry;
pub use self::registry::{ApicurioId, Framing, KeyStoreFile, RegistryLogin, RegistrySettings};
pub use self::routing::Routing;
pub use self::rules::Rules;
pub use self::secrets::{names_a_secret, secrets_in};
use self::section::Section;
pub use self::section::{choose, nearest, parse_duration, split_list};
pub use self::services::{CatalogSettings, KafkaSettings, thrift_addresses};
use self::services::{read_catalog, read_kafka};
pub use self::start::{Start, parse_time_ms};
pub use self::table::{DELETED_COLUMN, MetadataColumn, Mode, Resnapshot, SOURCE_TABLE_COLUMN, TableSettings};
pub use self::takeover::TakeoverSettings;
pub use self::text::{Properties, expand, has_reference, look_up, parse_properties, read_text};
pub use self::transactions::{TransactionSettings, prefix_of};
pub use self::types::{TypeOverride, TypeSettings};
use crate::error::{Error, Result};

// This must not derive Debug, since it holds secrets.
#[derive(Clone)]
pub struct Config {
    pub name: Option<String>,
    pub warehouse: PathBuf,
    pub state_dir: PathBuf,
    pub api: ApiSettings,
    pub kafka: KafkaSettings,
    pub registry: Option<RegistrySettings>,
    pub catalog: CatalogSettings,
    pub mirrors: Vec<MirrorSettings>,
    pub commit_interval: Duration,
    pub commit_size: usize,
    pub concurrency: usize,
    pub memory_limit: usize,
    /// Where bad records go; without it they stop their table.
    pub dead_letters: Option<DeadLetterTarget>,
    /// The configured target, even if `errors.tolerance` is off by now: earlier dead letters may be there.
    pub dead_letter_target: DeadLetterTarget,
    /// Whether the user named a file of settings.
    pub is_from_file: bool,
    /// The keys as they were written, where the settings came from a Kafka Connect connector.
    pub connector: Option<Properties>,
    pub takeover: Option<TakeoverSettings>,
    pub routing: Option<Routing>,
    pub transactions: TransactionSettings,
    naming: Naming,
    defaults: Arc<TableSettings>,
    pub tables: BTreeMap<TableName, Arc<TableSettings>>,
}

#[derive(Clone)]
pub enum DeadLetterTarget {
    Table(TableName),
    Topic(String),
}

impl Config {
    pub fn from_document(document: Document) -> Result<Self> {
        let mut root = Section::new("", document.root);
        let memory_limit = root.section("memory", read_memory_limit)?;
        let (interval, size) =
            root.section("commit", |commit| Ok((commit.duration("interval")?, commit.size("size")?)))?;
        let shares = Shares::of(memory_limit);
        let (mut defaults, mut tables) = read_tables(&mut root)?;
        for settings in tables.values_mut().chain([&mut defaults]) {
            Arc::make_mut(settings).row_group_bytes = shares.row_group;
        }
        let warehouse = PathBuf::from(root.text("warehouse")?.unwrap_or_else(|| "warehouse".into()));
        let name = root.text("name")?;
        let rewrites = defaults.layout.as_ref().map(|layout| layout.topic_rewrites.clone()).unwrap_or_default();
        let (tolerates_errors, dead_letter_target) = root.section("errors", read_errors)?;
        let config = Self {
            connector: None,
            takeover: root.section("takeover", |section| TakeoverSettings::read(section, name.as_deref()))?,
            routing: root.section("routing", |section| Routing::read(section, &rewrites))?,
            transactions: root.section("transactions", TransactionSettings::read)?,
            name,
            state_dir: root.text("state_dir")?.map_or_else(|| warehouse.join(".state"), PathBuf::from),
            warehouse,
            api: root.section("api", api::read_api)?,
            kafka: root.section("kafka", read_kafka)?,
            registry: root.section("schema_registry", read_registry)?,
            catalog: CatalogSettings { recent_bytes: shares.recent_files, ..root.section("catalog", read_catalog)? },
            mirrors: mirrors::read_mirrors(&mut root)?,
            commit_interval: interval.unwrap_or(Duration::from_secs(10)).max(Duration::from_millis(10)),
            commit_size: size.unwrap_or(shares.flush).min(shares.batches),
            concurrency: root.section("materialize", |section| section.count("concurrency", 1))?.unwrap_or(4),
            memory_limit,
            dead_letters: tolerates_errors.then(|| dead_letter_target.clone()),
            dead_letter_target,
            is_from_file: document.is_from_file,
            naming: root.section("naming", |section| section.parsed("table", Naming::parse))?.unwrap_or_default(),
            defaults,
            tables,
        };
        root.finish()?;
        config.check_routes().map(|()| config)
    }

    /// A topic that is asked for by name must lead to a table.
    fn check_routes(&self) -> Result<()> {
        if let Some(topic) = self.listed_topics().iter().find(|topic| self.kafka.excludes(topic)) {
            return Err(Error::bad_setting(format!(
                "topic {topic} is listed, and `kafka.exclude_topics_regex` leaves it out; change one of the two"
            )));
        }
        let Some(routing) = &self.routing else { return Ok(()) };
        let has_table = |topic: &String| self.tables.values().any(|settings| settings.topics.contains(topic));
        for topic in self.kafka.topics.iter().filter(|topic| !has_table(topic)) {
            routing
                .table_for(topic)
                .map_err(|problem| Error::bad_setting(format!("routing topic {topic}: {problem}")))?;
        }
        Ok(())
    }

    pub fn table_for(&self, topic: &str) -> TableName {
        let routed = self.tables.iter().find(|(_, settings)| settings.topics.iter().any(|name| name == topic));
        let routed = routed.map(|(name, _)| name.clone()).or_else(|| self.routing.as_ref()?.table_for(topic).ok());
        routed.unwrap_or_else(|| self.naming.table_for(topic))
    }

    /// The transaction topic of the group that has this topic's table.
    pub fn group_of_topic(&self, topic: &str) -> Option<&Arc<str>> {
        let may_be_in_one = !self.transactions.topics.is_empty() && !self.transactions.has_topic(topic);
        may_be_in_one.then(|| self.transactions.group_of(&self.table_for(topic), topic)).flatten()
    }

    /// Refuses topics that land on one table by accident. `earlier` are those that the table has had before.
    pub fn check_sharing(
        table: &TableName,
        settings: &TableSettings,
        topics: Vec<&str>,
        earlier: Vec<&str>,
    ) -> Result<()> {
        let is_routed = |topic: &str| settings.topics.iter().any(|listed| listed == topic);
        let default_name = |topic: &str| Naming::default().table_for(topic);
        for topic in &topics {
            // A topic that is routed here by name may take the place of an earlier one.
            let others =
                topics.iter().chain(earlier.iter().filter(|_| !is_routed(topic))).filter(|other| *other != topic);
            for other in others {
                let is_deliberate = is_routed(topic) || is_routed(other) || default_name(topic) != default_name(other);
                if !is_deliberate || !settings.may_share() {
                    return Err(Error::bad_setting(format!(
                        "topics {other} and {topic} both land on table {table}; route one elsewhere with a table's `topics`, or change `naming.table`. \
                         To share the table, list both in its `topics`, with mode = \"append\" or with \"_topic\" in its `key`"
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn settings_of(&self, table: &TableName) -> Arc<TableSettings> {
        self.tables.get(table).unwrap_or(&self.defaults).clone()
    }

    /// The settings for folding one table again, in a private warehouse under `directory`.
    pub fn for_refold(&self, table: &TableName, own: &TableSettings, topics: Vec<String>, directory: &Path) -> Self {
        let maintenance = MaintenanceSettings {
            compact: false,
            trim: false,
            expire: Some(false),
            orphans: Some(false),
            daily_tags: 0,
            ..own.maintenance.clone()
        };
        let (deletes, deletes_reason, readers, partition_by, properties) = Default::default();
        let own = TableSettings {
            topics: topics.clone(),
            start: None,
            signal_topic: None,
            is_copy: true,
            branch: None,
            creation: layout::Creation::default(),
            deletes,
            deletes_reason,
            readers,
            publish: Vec::new(),
            partition_by,
            properties,
            maintenance,
            ..own.clone()
        };
        Self {
            name: Some(self.group()),
            warehouse: directory.to_owned(),
            state_dir: directory.to_owned(),
            kafka: KafkaSettings { topics, topics_regex: None, joins_group: false, ..self.kafka.clone() },
            catalog: CatalogSettings {
                recent_bytes: 0,
                kind: CatalogKind::Sql,
                uri: None,
                name: "frazil".into(),
                warehouse: None,
                known_as: None,
                properties: Properties::new(),
                access: access::Access::All,
            },
            mirrors: Vec::new(),
            transactions: TransactionSettings::default(),
            dead_letters: self
                .dead_letters
                .as_ref()
                .map(|_| DeadLetterTarget::Table(TableName::new(INTERNAL_NAMESPACE, "dead_letters"))),
            tables: [(table.clone(), Arc::new(own))].into(),
            ..self.clone()
        }
    }

    /// Topics named one by one, under `[kafka]` or under a table.
    pub fn listed_topics(&self) -> Vec<String> {
        let routed = self.tables.values().flat_map(|settings| &settings.topics);
        let topics: std::collections::BTreeSet<_> = self.kafka.topics.iter().chain(routed).cloned().collect();
        topics.into_iter().collect()
    }

    /// Whether the settings ask for `topic`.
    pub fn wants(&self, topic: &str) -> bool {
        self.takes(topic, self.kafka.topics_regex.as_ref().is_some_and(|pattern| pattern.is_match(topic)))
    }

    /// With neither a list nor a pattern, the settings ask for every topic of a dump.
    pub fn wants_from_dump(&self, topic: &str) -> bool {
        self.wants(topic) || self.takes(topic, !self.filters_topics())
    }

    /// Logs, once, a topic that `topics_regex` matches and that is not read because no table's route does.
    pub fn report_missing_route(&self, topic: &str) {
        let matches =
            self.kafka.topics_regex.as_ref().map_or(!self.filters_topics(), |pattern| pattern.is_match(topic));
        let matches = matches && !self.kafka.excludes(topic);
        if let Some(routing) =
            self.routing.as_ref().filter(|routing| matches && routing.drops(topic) && !self.takes(topic, false))
        {
            routing.report_dropped(topic);
        }
    }

    pub fn filters_topics(&self) -> bool {
        !self.kafka.topics.is_empty() || self.kafka.topics_regex.is_some()
    }

    fn takes(&self, topic: &str, matches: bool) -> bool {
        let is_dead_letters = matches!(&self.dead_letters, Some(DeadLetterTarget::Topic(name)) if name == topic);
        let matches = matches
            && !self.kafka.excludes(topic)
            && !self.routing.as_ref().is_some_and(|routing| routing.drops(topic));
        let mut all_settings = self.tables.values().chain([&self.defaults]);
        let is_signals = all_settings.any(|settings| settings.signal_topic.as_deref() == Some(topic));
        // The connectors of `frazil serve` are stored with their secrets, which must not reach a table.
        !is_dead_letters
            && !is_signals
            && topic != self.api.config_topic
            && (matches || self.transactions.has_topic(topic) || self.listed_topics().iter().any(|name| name == topic))
    }

    /// The consumer group. The default differs between sinks that write different tables or read different topics.
    pub fn group(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            let local = std::path::absolute(&self.warehouse).unwrap_or_default().display().to_string();
            let catalog = match (&self.catalog.uri, self.catalog.kind) {
                (None, CatalogKind::Sql) => local,
                (uri, _) => format!(
                    "{} {:?}",
                    uri.as_deref().and_then(|uri| uri.rsplit('@').next()).unwrap_or_default(),
                    self.catalog.warehouse
                ),
            };
            let mut pattern = self.kafka.topics_regex.as_ref().map_or("", Regex::as_str).to_owned();
            pattern.extend(self.kafka.exclude_topics_regex.iter().flat_map(|excluded| [" ", excluded.as_str()]));
            let identity = format!("{catalog} {} {} {pattern}", self.catalog.name, self.listed_topics().join(","));
            format!("frazil-{:016x}", xxhash_rust::xxh3::xxh3_64(identity.as_bytes()))
        })
    }
}

fn read_memory_limit(section: &mut Section) -> Result<usize> {
    match section.size("limit")?.unwrap_or(1 << 30) {
        limit if limit < 16 << 20 => {
            Err(section.invalid("limit", "it must be 16MiB or more; write it with a unit, like \"1GiB\""))
        }
        limit => Ok(limit),
    }
}

fn read_errors(section: &mut Section) -> Result<(bool, DeadLetterTarget)> {
    let tolerate = section.choice("tolerance", &[("none", false), ("all", true)])?.unwrap_or(false);
    let target = match (section.parsed("table", TableName::parse)?, section.text("topic")?) {
        (Some(_), Some(_)) => return Err(section.invalid("topic", "set either `table` or `topic`")),
        (None, Some(topic)) => DeadLetterTarget::Topic(topic),
        (table, None) => {
            DeadLetterTarget::Table(table.unwrap_or_else(|| TableName::new(INTERNAL_NAMESPACE, "dead_letters")))
        }
    };
    Ok((tolerate, target))
}

type Tables = BTreeMap<TableName, Arc<TableSettings>>;

fn read_tables(root: &mut Section) -> Result<(Arc<TableSettings>, Tables)> {
    let mut defaults = Table::new();
    for name in ["maintenance", "changelog", "history", "types"] {
        // Checked under their own names first, so that an error names the place where they were written.
        let values = root.table(name)?;
        let section = Table::from_iter((!values.is_empty()).then(|| (name.to_owned(), values.into())));
        read_table(String::new(), section.clone())?;
        merge(&mut defaults, section);
    }
    merge(&mut defaults, root.table("defaults")?);
    if defaults.contains_key("topics") {
        return Err(root.invalid("defaults.topics", "list topics under [kafka], or under one table"));
    }
    read_table("defaults".into(), defaults.clone())?;
    let lists: Table =
        exclude::LISTS.iter().filter_map(|list| Some((list.to_string(), defaults.remove(*list)?))).collect();
    defaults.extend((!lists.is_empty()).then(|| (rules::DEFAULT_LISTS.to_owned(), lists.into())));
    let default_settings = read_table("defaults".into(), defaults.clone())?;
    let mut tables = Tables::new();
    for (name, own) in group_by_table(root.table("tables")?)? {
        let mut values = defaults.clone();
        // A table's own readers outrank the default format, which they may be unable to read.
        if own.contains_key("readers") {
            values.remove("deletes");
        }
        merge(&mut values, own);
        let settings = read_table(format!("tables.\"{name}\""), values)?;
        if let Some((other, _)) =
            tables.iter().find(|(_, other)| other.topics.iter().any(|topic| settings.topics.contains(topic)))
        {
            return Err(Error::bad_setting(format!(
                "tables {other} and {name} list the same topic; a topic feeds one table"
            )));
        }
        tables.insert(name, settings);
    }
    Ok((default_settings, tables))
}

fn read_table(path: String, values: Table) -> Result<Arc<TableSettings>> {
    TableSettings::parse(path, values).map(Arc::new)
}

/// Accepts `[tables.shop.orders]` beside `[tables."shop.orders"]`, since a shell strips the quotes.
fn group_by_table(tables: Table) -> Result<BTreeMap<TableName, Table>> {
    let (quoted, unquoted): (Vec<_>, Vec<_>) = tables.into_iter().partition(|(name, _)| name.contains('.'));
    let split = unquoted.into_iter().flat_map(|(namespace, inner)| match inner {
        Value::Table(inner) if inner.values().all(Value::is_table) => {
            inner.into_iter().map(|(table, own)| (format!("{namespace}.{table}"), own)).collect()
        }
        other => vec![(namespace, other)],
    });
    let mut grouped = BTreeMap::new();
    for (name, own) in quoted.into_iter().chain(split) {
        let name =
            TableName::parse(&name).map_err(|problem| Error::bad_setting(format!("under [tables]: {problem}")))?;
        let Value::Table(own) = own else {
            return Err(Error::bad_setting(format!("setting `tables.\"{name}\"`: expected a table of settings")));
        };
        merge(grouped.entry(name).or_default(), own);
    }
    Ok(grouped)
}
