//! The settings of one table.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use iceberg::spec::Transform;

use super::exclude::Exclusions;
use super::layout::{Creation, Fact, SinkLayout};
use super::publish::{PublishFormat, read_formats, settle_deletes};
use super::readers::{DeleteFormat, Reader, pick_format, unable_to_read};
use super::rules::Rules;
use super::section::{Section, choose};
use crate::change::{Kind, Unit};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Upsert,
    Append,
}

impl Mode {
    pub const NAMES: [(&str, Self); 2] = [("upsert", Self::Upsert), ("append", Self::Append)];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// Where a table with no stored offsets begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    Group,
    /// Where a stopped Kafka Connect sink left off.
    Connect,
    TimeMs(i64),
}

/// A fact about an event that a table can hold as a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetadataColumn {
    Op,
    SourceTs,
    Topic,
    Partition,
    Offset,
    Timestamp,
}

impl MetadataColumn {
    const NAMES: [(&str, Self); 6] = [
        ("_op", Self::Op),
        ("_source_ts", Self::SourceTs),
        ("_topic", Self::Topic),
        ("_partition", Self::Partition),
        ("_offset", Self::Offset),
        ("_timestamp", Self::Timestamp),
    ];

    pub fn column_name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

pub const DELETED_COLUMN: &str = "_deleted";

/// A column's type as the user states it. The unit says what a bare number counts.
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnType {
    pub kind: Kind,
    pub unit: Unit,
    /// Whether a decimal's strings are base64, where the user says so.
    pub base64: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PartitionTerm {
    pub column: String,
    pub transform: Transform,
}

#[derive(Clone, Debug)]
pub struct MaintenanceSettings {
    pub compact: bool,
    /// Unset means: only on tables that Frazil created.
    pub expire: Option<bool>,
    pub orphans: Option<bool>,
    pub trim: bool,
    pub orphan_grace: Duration,
    pub changelog_retention: Duration,
    pub min_age: Duration,
    pub max_age: Duration,
    pub max_snapshots: usize,
    pub daily_tags: usize,
    /// Whether snapshots expire early to keep the metadata file small. They do unless the user has set their retention.
    pub yields_to_size: bool,
}

#[derive(Clone, Debug)]
pub struct TypeSettings {
    pub time: bool,
    pub uuid: bool,
    pub nanoseconds: bool,
    pub placeholder: String,
    /// The types that Kafka Connect's sinks choose, in place of ours.
    pub like_connect: bool,
}

#[derive(Clone, Debug)]
pub struct TableSettings {
    /// What the user wrote for those of these settings that the table stores.
    pub rules: Rules,
    pub topics: Vec<String>,
    pub deletes: Option<DeleteFormat>,
    /// Why `readers` led to `deletes`.
    pub deletes_reason: Option<String>,
    pub publish: Vec<PublishFormat>,
    pub readers: Vec<Reader>,
    pub mode: Option<Mode>,
    pub key: Option<Vec<String>>,
    pub partition_by: Option<Vec<PartitionTerm>>,
    pub sort_by: Vec<String>,
    pub zorder_by: Vec<String>,
    pub start: Option<Start>,
    /// Whether Frazil may write to a table that someone else has filled.
    pub adopt: bool,
    pub accept_gap: bool,
    /// None where the user named none.
    pub branch: Option<String>,
    pub properties: BTreeMap<String, String>,
    pub include: Option<Vec<String>>,
    pub exclude: Exclusions,
    pub metadata_columns: Vec<MetadataColumn>,
    pub soft_deletes: bool,
    pub order_by: Option<String>,
    pub column_types: BTreeMap<String, ColumnType>,
    /// From a column's old name to its new one.
    pub renamed: BTreeMap<String, String>,
    pub types: TypeSettings,
    pub maintenance: MaintenanceSettings,
    pub layout: Option<SinkLayout>,
    pub creation: Creation,
    /// The most that `memory.limit` allows.
    pub row_group_bytes: usize,
}

impl TableSettings {
    /// `path` is where errors say that the values stand.
    pub(super) fn parse(path: String, values: toml::Table) -> Result<Self> {
        let (rules, mut section) = (Rules::among(&values), Section::new(path, values));
        let settings = Self::read(&mut section, rules)?;
        section.finish().map(|()| settings)
    }

    /// These settings, with the table's `stored` rules where the user gave no value.
    pub fn with_stored(self: &Arc<Self>, stored: &Rules) -> Result<Arc<Self>> {
        let rules = stored.updated(&self.rules);
        if rules == self.rules {
            return Ok(self.clone());
        }
        let ruled = Self::parse(String::new(), rules.0).map_err(|error| error.at("with the rules that it stores"))?;
        Ok(Arc::new(Self {
            rules: ruled.rules,
            mode: ruled.mode,
            key: ruled.key,
            include: ruled.include,
            exclude: ruled.exclude,
            metadata_columns: ruled.metadata_columns,
            soft_deletes: ruled.soft_deletes,
            order_by: ruled.order_by,
            column_types: ruled.column_types,
            renamed: ruled.renamed,
            layout: ruled.layout,
            sort_by: ruled.sort_by,
            zorder_by: ruled.zorder_by,
            types: ruled.types,
            maintenance: MaintenanceSettings { compact: self.maintenance.compact, ..ruled.maintenance },
            ..Self::clone(self)
        }))
    }

    /// For a changelog or the dead letters, which have one branch and are not published.
    pub fn for_internal_table(&self) -> Arc<Self> {
        Arc::new(Self { branch: None, publish: Vec::new(), ..self.clone() })
    }

    pub fn branch(&self) -> &str {
        self.branch.as_deref().unwrap_or(iceberg::spec::MAIN_BRANCH)
    }

    /// Whether some of a record's values must be stored nowhere.
    pub fn leaves_columns_out(&self) -> bool {
        self.include.is_some() || !self.exclude.is_empty()
    }

    fn read(section: &mut Section, rules: Rules) -> Result<Self> {
        // `*` takes back a list that the table stores.
        let unless_star = |list: Option<Vec<String>>| list.filter(|names| names != &["*"]);
        let renamed = section.pairs("renamed")?;
        let readers = section.parsed_list("readers", Reader::parse)?.unwrap_or_default();
        let (deletes, deletes_reason) = read_deletes(section, &readers)?;
        let metadata_names = MetadataColumn::NAMES.map(|(name, column)| (&name[1..], column));
        let mut settings = Self {
            rules,
            topics: section.list("topics")?.unwrap_or_default(),
            deletes,
            deletes_reason,
            publish: read_formats(section, &readers)?,
            readers,
            mode: section.choice("mode", &Mode::NAMES)?,
            key: unless_star(section.list("key")?),
            partition_by: section.parsed_list("partition_by", parse_partition_term)?,
            sort_by: section.list("sort_by")?.unwrap_or_default(),
            zorder_by: section.list("zorder_by")?.unwrap_or_default(),
            start: section.parsed("start", parse_start)?,
            adopt: section.flag("adopt")?.unwrap_or(false),
            accept_gap: section.flag("accept_gap")?.unwrap_or(false),
            branch: section.text("branch")?,
            properties: section.pairs("properties")?,
            include: unless_star(section.list("include")?),
            exclude: Exclusions::read(section, &renamed)?,
            metadata_columns: section
                .parsed_list("metadata_columns", |text| choose(text.trim_start_matches('_'), &metadata_names))?
                .unwrap_or_default(),
            soft_deletes: section.flag("soft_deletes")?.unwrap_or(false),
            order_by: section.text("order_by")?.filter(|column| !column.is_empty()),
            column_types: read_column_types(section)?,
            renamed,
            types: section.section("types", read_types)?,
            maintenance: read_maintenance(section)?,
            layout: section.section("layout", SinkLayout::read)?,
            creation: section.section("create", Creation::read)?,
            row_group_bytes: 0,
        };
        settings.mode = settings.mode.or(settings.key.as_ref().map(|_| Mode::Upsert));
        if settings.keyed_by_topic() && !settings.metadata_columns.contains(&MetadataColumn::Topic) {
            settings.metadata_columns.push(MetadataColumn::Topic);
        }
        settle_deletes(&mut settings, section)?;
        settings.check(section)?;
        Ok(settings)
    }

    fn check(&self, section: &Section) -> Result<()> {
        if self.topics.len() > 1 && !self.may_share() {
            return Err(section
                .invalid("topics", "topics share a table only with mode = \"append\", or with \"_topic\" in `key`"));
        }
        if !self.sort_by.is_empty() && !self.zorder_by.is_empty() {
            return Err(section.invalid("zorder_by", "set either `sort_by` or `zorder_by`"));
        }
        let added = self.metadata_columns.iter().map(|column| column.column_name());
        let named = self.key.iter().flatten().chain(&self.order_by).map(String::as_str);
        let mut needed = named.chain(added).chain(self.soft_deletes.then_some(DELETED_COLUMN));
        if let Some(column) = needed.find(|column| self.exclude.contains(column)) {
            let problem = format!("`{column}` is needed by `key`, `order_by`, `metadata_columns` or `soft_deletes`");
            return Err(section.invalid("exclude", problem));
        }
        for added in self.layout.iter().flat_map(|layout| &layout.added) {
            let copies = match &added.fact {
                Fact::Field(path) => path.split('.').any(|step| self.exclude.contains(step)),
                Fact::KeyText => !self.exclude.is_empty(),
                _ => false,
            };
            if copies || self.exclude.contains(added.parent.as_ref().unwrap_or(&added.name)) {
                let problem = format!("`layout.added` or a transform may store it as `{}`; remove that", added.name);
                return Err(section.invalid("exclude", problem));
            }
        }
        if let Some(name) = self.renamed.values().find(|name| self.renamed.contains_key(*name)) {
            return Err(section.invalid(
                "renamed",
                format!("`{name}` is both an old and a new name; map each old name to the latest one"),
            ));
        }
        Ok(())
    }

    pub fn keyed_by_topic(&self) -> bool {
        self.key.iter().flatten().any(|column| column == MetadataColumn::Topic.column_name())
    }

    /// Whether several topics may feed this table.
    pub fn may_share(&self) -> bool {
        self.mode == Some(Mode::Append) || self.keyed_by_topic()
    }
}

fn read_deletes(section: &mut Section, readers: &[Reader]) -> Result<(Option<DeleteFormat>, Option<String>)> {
    let (picked, reason) = pick_format(readers);
    match section.parsed("deletes", DeleteFormat::parse)? {
        None if readers.is_empty() => Ok((None, None)),
        None => Ok((Some(picked), Some(reason))),
        Some(format) => match unable_to_read(readers, format) {
            None => Ok((Some(format), None)),
            Some(unable) => Err(section.invalid(
                "deletes",
                format!("{unable} cannot read {format} deletes; use \"{picked}\", or leave `deletes` out"),
            )),
        },
    }
}

fn read_types(section: &mut Section) -> Result<TypeSettings> {
    let not_empty =
        |text: &str| if text.is_empty() { Err("it cannot be empty".to_owned()) } else { Ok(text.to_owned()) };
    Ok(TypeSettings {
        time: section.flag("time")?.unwrap_or(false),
        uuid: section.flag("uuid")?.unwrap_or(false),
        nanoseconds: section.flag("nanoseconds")?.unwrap_or(false),
        placeholder: section.parsed("placeholder", not_empty)?.unwrap_or_else(|| "__debezium_unavailable_value".into()),
        like_connect: section.choice("mapping", &[("frazil", false), ("connect", true)])?.unwrap_or(false),
    })
}

fn read_maintenance(section: &mut Section) -> Result<MaintenanceSettings> {
    const HOUR: Duration = Duration::from_secs(3600);
    let changelog_retention =
        section.section("changelog", |changelog| changelog.duration("retention"))?.unwrap_or(24 * HOUR);
    let (min_age, max_age, max_snapshots, daily_tags) = section.section("history", |history| {
        Ok((
            history.duration("min_age")?,
            history.duration("max_age")?,
            history.count("max_snapshots", 1)?,
            history.count("daily_tags", 0)?,
        ))
    })?;
    section.section("maintenance", |maintenance| {
        Ok(MaintenanceSettings {
            compact: maintenance.flag("compact")?.unwrap_or(true),
            expire: maintenance.flag("expire")?,
            orphans: maintenance.flag("orphans")?,
            trim: maintenance.flag("trim")?.unwrap_or(true),
            orphan_grace: maintenance.duration("orphan_grace")?.unwrap_or(72 * HOUR),
            changelog_retention,
            min_age: min_age.unwrap_or(HOUR),
            max_age: max_age.unwrap_or(120 * HOUR),
            max_snapshots: max_snapshots.unwrap_or(1000),
            daily_tags: daily_tags.unwrap_or(0),
            yields_to_size: min_age.is_none() && max_age.is_none() && max_snapshots.is_none(),
        })
    })
}

fn read_column_types(section: &mut Section) -> Result<BTreeMap<String, ColumnType>> {
    let pairs = section.pairs("column_types")?;
    let parse = |(column, text): (String, String)| match parse_column_type(&text) {
        Ok(parsed) => Ok((column, parsed)),
        Err(problem) => Err(section.invalid(&format!("column_types.{column}"), problem)),
    };
    pairs.into_iter().map(parse).collect()
}

fn parse_column_type(text: &str) -> Result<ColumnType, String> {
    let text = text.to_lowercase().replace(' ', "");
    if let Some(arguments) = text.strip_prefix("decimal") {
        let encodings = [("_base64", true), ("_text", false)].into_iter();
        let encoded =
            encodings.filter_map(|(suffix, base64)| Some((arguments.strip_prefix(suffix)?, Some(base64)))).next();
        let (arguments, base64) = encoded.unwrap_or((arguments, None));
        let numbers = arguments.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')?.split_once(','));
        return match numbers.and_then(|(precision, scale)| Some((precision.parse().ok()?, scale.parse().ok()?))) {
            Some((precision @ 1..=38, scale)) if scale <= precision => {
                Ok(ColumnType { kind: Kind::Decimal { precision, scale }, unit: Unit::Micros, base64 })
            }
            _ => Err("write a decimal as decimal(precision, scale), with at most 38 digits".into()),
        };
    }
    let (name, unit) = match text.rsplit_once('_') {
        Some((name, unit)) if name.starts_with("time") => (
            name,
            choose(unit, &[("s", Unit::Seconds), ("ms", Unit::Millis), ("us", Unit::Micros), ("ns", Unit::Nanos)])?,
        ),
        _ => (text.as_str(), Unit::Micros),
    };
    let kinds = [
        Kind::String,
        Kind::Boolean,
        Kind::Int,
        Kind::Long,
        Kind::Float,
        Kind::Double,
        Kind::Binary,
        Kind::Date,
        Kind::Time,
        Kind::Uuid,
        Kind::TIMESTAMP,
        Kind::TIMESTAMPTZ,
    ];
    let names = kinds.each_ref().map(Kind::to_string);
    let choices: Vec<(&str, &Kind)> = names.iter().map(String::as_str).zip(&kinds).collect();
    Ok(ColumnType { kind: choose(name, &choices)?.clone(), unit, base64: None })
}

fn parse_start(text: &str) -> Result<Start, String> {
    let named = choose(
        text,
        &[
            ("earliest", Start::Earliest),
            ("latest", Start::Latest),
            ("group", Start::Group),
            ("connect", Start::Connect),
        ],
    );
    named.or_else(|problem| {
        parse_time_ms(text).map(Start::TimeMs).ok_or(format!("{problem}, or a time such as 2026-01-31T12:00:00Z"))
    })
}

/// A date, a time (UTC unless it has an offset), or milliseconds since 1970.
pub fn parse_time_ms(text: &str) -> Option<i64> {
    if let Ok(millis) = text.parse::<i64>() {
        // A smaller number is a year or a count of seconds, which would silently mean 1970.
        return (millis >= 100_000_000_000).then_some(millis);
    }
    i64::try_from(crate::change::time::parse_timestamp_nanos(text)?.div_euclid(1_000_000)).ok()
}

pub(super) fn parse_partition_term(text: &str) -> Result<PartitionTerm, String> {
    let Some((function, arguments)) = text.strip_suffix(')').and_then(|call| call.split_once('(')) else {
        return Ok(PartitionTerm { column: text.to_owned(), transform: Transform::Identity });
    };
    let function = function.trim().to_lowercase();
    let sized = |transform: fn(u32) -> Transform| {
        // Spark puts the number first, Trino and Kafka Connect last.
        let size = |text: &str| text.trim().parse::<i32>().ok().filter(|size| *size > 0).map(i32::unsigned_abs);
        let found = arguments.split_once(',').and_then(|(a, b)| size(a).map(|n| (b, n)).or(size(b).map(|n| (a, n))));
        found.map(|(column, size)| (column, transform(size))).ok_or(format!("write `{text}` as {function}(16, column)"))
    };
    let (column, transform) = match function.as_str() {
        "bucket" => sized(Transform::Bucket)?,
        "truncate" => sized(Transform::Truncate)?,
        other => {
            let plain = [
                ("identity", Transform::Identity),
                ("year", Transform::Year),
                ("month", Transform::Month),
                ("day", Transform::Day),
                ("hour", Transform::Hour),
            ];
            (
                arguments,
                choose(other.trim_end_matches('s'), &plain)
                    .map_err(|problem| format!("{problem} (or bucket, truncate)"))?,
            )
        }
    };
    Ok(PartitionTerm { column: column.trim().to_owned(), transform })
}
