//! Frazil's settings: read from TOML, overridden, validated and typed. docs/configuration.md lists them.
//!
//! It reads local files and environment variables, and never the network. An unknown key is an error. `Config` and the
//! services' settings do not derive `Debug`, so that no secret reaches a log by accident.

mod access;
mod api;
mod catalog_properties;
mod changes;
mod document;
mod exclude;
mod expression;
mod hiding;
mod layout;
mod maintenance;
mod memory;
mod mirrors;
mod naming;
mod partition;
mod publish;
mod readers;
mod registry;
mod route;
mod routing;
mod rules;
mod secrets;
mod section;
mod services;
mod shaping;
mod start;
mod table;
mod takeover;
#[cfg(test)]
mod tests;
mod text;
mod topics;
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
use self::changes::Written;
pub use self::changes::{KeyFiles, read_key_files};
pub use self::document::{Document, merge};
pub use self::exclude::Exclusions;
pub use self::expression::Expression;
pub use self::layout::{
    Action, AddedColumn, Arrays, CastType, Condition, Fact, NewFields, OnDelete, Rewrite, RowSource, SinkLayout, Step,
    TimeConversion, TimeFormat, TimeType, rewritten, whole_match,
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
pub use self::route::Route;
pub use self::routing::Routing;
pub use self::rules::Rules;
pub use self::secrets::{names_a_secret, secrets_in};
use self::section::Section;
pub use self::section::{choose, nearest, parse_duration, split_list};
pub use self::services::{CatalogSettings, KafkaSettings, thrift_addresses};
use self::services::{read_catalog, read_kafka};
pub use self::shaping::{Mask, Secret, Shaping};
pub use self::start::{Start, parse_time_ms};
pub use self::table::{
    DELETED_COLUMN, IS_CURRENT, MetadataColumn, Mode, Resnapshot, SCD2, SOURCE_TABLE_COLUMN, TableSettings, VALID_FROM,
    VALID_TO, VERSION_COLUMNS,
};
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
    /// What a reload compares.
    pub written: Arc<Written>,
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
        let given = document.root.clone();
        let mut root = Section::new("", document.root);
        let memory_limit = root.section("memory", read_memory_limit)?;
        let (interval, size) =
            root.section("commit", |commit| Ok((commit.duration("interval")?, commit.size("size")?)))?;
        let shares = Shares::of(memory_limit);
        let (mut defaults, mut tables) = read_tables(&mut root)?;
        let secret = root.section("masking", |section| section.text("secret"))?.filter(|secret| !secret.is_empty());
        for settings in tables.values_mut().chain([&mut defaults]).map(Arc::make_mut) {
            (settings.row_group_bytes, settings.secret) =
                (shares.row_group, secret.as_deref().map(|own| Secret(own.into())));
            settings.masking_secret()?;
        }
        let warehouse = PathBuf::from(root.text("warehouse")?.unwrap_or_else(|| "warehouse".into()));
        let name = root.text("name")?;
        let rewrites = defaults.layout.as_ref().map(|layout| layout.topic_rewrites.clone()).unwrap_or_default();
        let (tolerates_errors, dead_letter_target) = root.section("errors", read_errors)?;
        let sections = group_by_table(given.get("tables").and_then(Value::as_table).cloned().unwrap_or_default())?;
        let config = Self {
            written: Arc::new(Written::new(given, sections)),
            connector: None,
            takeover: root.section("takeover", |section| TakeoverSettings::read(section, name.as_deref()))?,
            routing: root.section("routing", |section| Routing::read(section, &rewrites, name.as_deref()))?,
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

    pub fn settings_of(&self, table: &TableName) -> Arc<TableSettings> {
        if self.routes_table() == Some(table) {
            return self.defaults.for_routes_table();
        }
        self.tables.get(table).unwrap_or(&self.defaults).clone()
    }

    /// Those of a table that has no section of its own.
    pub fn default_settings(&self) -> &Arc<TableSettings> {
        &self.defaults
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
            topics_regex: None,
            start: None,
            signal_topic: None,
            is_copy: true,
            has_hiding_sibling: topics.iter().any(|topic| self.hides_values_of(topic)),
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
            routing: None,
            transactions: TransactionSettings::default(),
            dead_letters: self
                .dead_letters
                .as_ref()
                .map(|_| DeadLetterTarget::Table(TableName::new(INTERNAL_NAMESPACE, "dead_letters"))),
            tables: [(table.clone(), Arc::new(own))].into(),
            ..self.clone()
        }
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
            let mut pattern = self.patterns().map(Regex::as_str).collect::<Vec<_>>().join(" ");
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
    if let Some(key) = ["topics", "topics_regex"].into_iter().find(|key| defaults.contains_key(*key)) {
        return Err(root.invalid(&format!("defaults.{key}"), "list topics under [kafka], or under one table"));
    }
    read_table("defaults".into(), defaults.clone())?;
    let mut lists: Table =
        exclude::LISTS.iter().filter_map(|list| Some((list.to_string(), defaults.remove(*list)?))).collect();
    if let Some(Value::Table(masks)) = defaults.get("mask").filter(|masks| **masks != Table::new().into()) {
        lists.insert("mask".into(), Vec::from_iter(masks.keys().cloned()).into());
    }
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
