//! The settings of one table.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex::Regex;

use super::exclude::Exclusions;
use super::layout::{Creation, Fact, SinkLayout, whole_match};
use super::maintenance::{MaintenanceSettings, read_maintenance};
use super::partition::{PartitionTerm, parse_partition_term};
use super::publish::PublishFormat;
use super::readers::{DeleteFormat, Reader, pick_format, unable_to_read};
use super::route::ROUTE;
use super::rules::Rules;
use super::section::{Section, choose};
use super::shaping::{Secret, Shaping};
use super::start::{Start, parse_start};
use super::types::{TypeOverride, TypeSettings, read_column_types, read_types};
use crate::change::{Cause, ErasedKeys, RowShard};
use crate::error::{Error, Result};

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
/// Added when a topic turns out to carry several source tables.
pub const SOURCE_TABLE_COLUMN: &str = "_source_table";

/// The mode that upserts versions of rows, and the columns that it adds.
pub const SCD2: &str = "scd2";
pub const VALID_FROM: &str = "_valid_from";
pub const VALID_TO: &str = "_valid_to";
pub const IS_CURRENT: &str = "_is_current";
pub const VERSION_COLUMNS: [&str; 3] = [VALID_FROM, VALID_TO, IS_CURRENT];

/// What becomes of the rows that a new snapshot of the source lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resnapshot {
    /// They are deleted.
    Replace,
    /// They stay.
    Merge,
}

#[derive(Clone, Debug)]
pub struct TableSettings {
    /// What the user wrote for those of these settings that the table stores.
    pub rules: Rules,
    pub topics: Vec<String>,
    pub topics_regex: Option<Regex>,
    pub deletes: Option<DeleteFormat>,
    /// Why `readers` led to `deletes`.
    pub deletes_reason: Option<String>,
    pub publish: Vec<PublishFormat>,
    pub readers: Vec<Reader>,
    pub mode: Option<Mode>,
    /// Whether an upsert keeps the row's earlier versions, as `scd2` asks.
    pub keeps_versions: bool,
    /// The columns whose change makes a version. None for all.
    pub track: Option<Vec<String>>,
    pub shaping: Shaping,
    pub secret: Option<Secret>,
    pub key: Option<Vec<String>>,
    pub partition_by: Option<Vec<PartitionTerm>>,
    pub sort_by: Vec<String>,
    pub zorder_by: Vec<String>,
    pub start: Option<Start>,
    /// Whether Frazil may write to a table that someone else has filled.
    pub adopt: bool,
    pub accept_gap: bool,
    /// The causes for which the table takes the loss, and does not wait.
    pub accept: Vec<Cause>,
    pub resnapshot: Option<Resnapshot>,
    /// The Kafka topic from which the table's connector takes signals.
    pub signal_topic: Option<String>,
    /// Whether the table is a private copy, for `verify` or `rebuild`. It never waits, and counts what stays undecided.
    pub is_copy: bool,
    /// For a copy: whether another table of its topics hides values, which its dead letters must then lack too.
    pub has_hiding_sibling: bool,
    /// For a copy that holds only one shard's rows.
    pub shard: Option<RowShard>,
    /// For a copy: what was erased from the table itself.
    pub erased: Arc<ErasedKeys>,
    /// None where the user named none.
    pub branch: Option<String>,
    pub properties: BTreeMap<String, String>,
    pub include: Option<Vec<String>>,
    pub exclude: Exclusions,
    pub metadata_columns: Vec<MetadataColumn>,
    pub soft_deletes: bool,
    pub order_by: Option<String>,
    pub column_types: BTreeMap<String, TypeOverride>,
    /// From a column's old name to its new one.
    pub renamed: BTreeMap<String, String>,
    pub types: TypeSettings,
    pub maintenance: MaintenanceSettings,
    pub layout: Option<SinkLayout>,
    pub creation: Creation,
    /// The largest row group that `memory.limit` allows.
    pub row_group_bytes: usize,
}

impl TableSettings {
    /// `path` is where errors say that the values stand.
    pub fn parse(path: String, values: toml::Table) -> Result<Self> {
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
        self.under(rules).map_err(|error| error.at("with the rules that it stores"))
    }

    /// An empty rule takes a stored route back.
    pub fn with_route(&self, rule: toml::Table) -> Result<Arc<Self>> {
        let mut rules = self.rules.clone();
        rules.0.insert(ROUTE.into(), rule.into());
        self.under(rules)
    }

    fn under(&self, rules: Rules) -> Result<Arc<Self>> {
        let ruled = Self::parse(String::new(), rules.0)?;
        Ok(Arc::new(Self {
            rules: ruled.rules,
            mode: ruled.mode,
            keeps_versions: ruled.keeps_versions,
            track: ruled.track,
            shaping: ruled.shaping,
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

    /// For the table of routes, which begins where the tables with these settings do, and has nothing else of them.
    pub(super) fn for_routes_table(&self) -> Arc<Self> {
        let own = Self::parse(String::new(), [("mode".to_owned(), "append".into())].into_iter().collect());
        let own = own.expect("these settings are valid");
        Arc::new(Self {
            start: self.start,
            accept_gap: self.skips_gaps(),
            row_group_bytes: self.row_group_bytes,
            ..own
        })
    }

    /// Whether a record touches only the table that its value names, as with a Kafka Connect sink. Such values tell
    /// kinds of records apart, whose keys may be equal. Only a column of a Debezium row makes that row move.
    pub fn routes_like_connect(&self, is_plain: bool) -> bool {
        let both = self.layout.as_ref().zip(self.shaping.route.as_ref());
        both.is_some_and(|(layout, route)| is_plain || layout.adds(&route.field))
    }

    pub fn asks_for(&self, topic: &str) -> bool {
        self.topics.iter().any(|listed| listed == topic)
            || self.topics_regex.as_ref().is_some_and(|own| own.is_match(topic))
    }

    /// None where no column is hashed.
    pub fn masking_secret(&self) -> Result<Option<&Secret>> {
        match &self.secret {
            _ if !self.shaping.hashes() => Ok(None),
            None => Err(Error::bad_setting("the mask \"hash\" needs the setting `masking.secret`")),
            secret => Ok(secret.as_ref()),
        }
    }

    pub fn branch(&self) -> &str {
        self.branch.as_deref().unwrap_or(iceberg::spec::MAIN_BRANCH)
    }

    /// Whether some of a record's values must be stored nowhere.
    pub fn hides_values(&self) -> bool {
        self.include.is_some()
            || self.has_hiding_sibling
            || self.exclude.hidden().next().is_some()
            || self.layout.as_ref().is_some_and(SinkLayout::hides_values)
    }

    fn read(section: &mut Section, rules: Rules) -> Result<Self> {
        // `*` clears a list that the table stores.
        let unless_star = |list: Option<Vec<String>>| list.filter(|names| names != &["*"]);
        let renamed = section.pairs("renamed")?;
        let readers = section.parsed_list("readers", Reader::parse)?.unwrap_or_default();
        let (deletes, deletes_reason) = read_deletes(section, &readers)?;
        let metadata_names = MetadataColumn::NAMES.map(|(name, column)| (&name[1..], column));
        let shaping = Shaping::read(section, &renamed)?;
        let modes =
            [("upsert", (Mode::Upsert, false)), ("append", (Mode::Append, false)), (SCD2, (Mode::Upsert, true))];
        let (mode, keeps_versions) = section.choice("mode", &modes)?.unzip();
        let mut settings = Self {
            rules,
            topics: section.list("topics")?.unwrap_or_default(),
            topics_regex: section.parsed("topics_regex", whole_match)?,
            deletes,
            deletes_reason,
            publish: read_formats(section, &readers)?,
            readers,
            mode,
            keeps_versions: keeps_versions == Some(true),
            track: unless_star(section.list("track")?),
            secret: None,
            key: unless_star(section.list("key")?),
            partition_by: section.parsed_list("partition_by", parse_partition_term)?,
            sort_by: section.list("sort_by")?.unwrap_or_default(),
            zorder_by: section.list("zorder_by")?.unwrap_or_default(),
            start: section.parsed("start", parse_start)?,
            adopt: section.flag("adopt")?.unwrap_or(false),
            accept_gap: section.flag("accept_gap")?.unwrap_or(false),
            accept: section.parsed_list("accept", |text| choose(text, &Cause::NAMES))?.unwrap_or_default(),
            resnapshot: section
                .choice("resnapshot", &[("replace", Resnapshot::Replace), ("merge", Resnapshot::Merge)])?,
            signal_topic: section.text("signal_topic")?.filter(|topic| !topic.is_empty()),
            is_copy: false,
            has_hiding_sibling: false,
            shard: None,
            erased: Arc::default(),
            branch: section.text("branch")?,
            properties: section.pairs("properties")?,
            include: unless_star(section.list("include")?),
            exclude: Exclusions::read(section, &renamed, &shaping)?,
            shaping,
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
        pick_deletes_for_publishing(&mut settings, section)?;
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
        let key = self.key.as_deref().unwrap_or_default();
        if let Some((setting, problem)) =
            self.shaping.problem(key, self.order_by.as_ref(), |own| self.exclude.contains(own))
        {
            return Err(section.invalid(setting, problem));
        }
        if self.keeps_versions && (self.soft_deletes || self.order_by.is_some()) {
            return Err(section.invalid("mode", "\"scd2\" takes neither `soft_deletes` nor `order_by`"));
        }
        for added in self.layout.iter().flat_map(|layout| &layout.added) {
            let copies = match &added.fact {
                Fact::Field(path) => path.split('.').any(|step| self.exclude.hides(step)),
                Fact::KeyText => self.exclude.hidden().next().is_some(),
                _ => false,
            };
            if copies || self.exclude.contains(added.parent.as_ref().unwrap_or(&added.name)) {
                let problem = format!("`layout.added` or a transform may store it as `{}`; remove that", added.name);
                return Err(section.invalid(if self.exclude.is_empty() { "mask" } else { "exclude" }, problem));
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

    pub fn accepts(&self, cause: Cause) -> bool {
        self.accept.contains(&cause)
    }

    /// Whether the table goes on where Kafka no longer has the records after its offsets.
    pub fn skips_gaps(&self) -> bool {
        self.accept_gap || self.accepts(Cause::MissingChanges)
    }

    pub fn keyed_by_topic(&self) -> bool {
        self.key.iter().flatten().any(|column| column == MetadataColumn::Topic.column_name())
    }

    /// Whether several topics may feed this table.
    pub fn may_share(&self) -> bool {
        self.mode == Some(Mode::Append) || self.keyed_by_topic() || (self.layout.is_some() && !self.keeps_versions)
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

/// The formats under `publish`, and those that the readers need.
pub fn read_formats(section: &mut Section, readers: &[Reader]) -> Result<Vec<PublishFormat>> {
    let mut formats = section.parsed_list("publish", PublishFormat::parse)?.unwrap_or_default();
    formats.extend(readers.iter().filter_map(|reader| reader.needs));
    formats.sort_unstable();
    formats.dedup();
    Ok(formats)
}

/// Picks the delete format that Hudi needs where the user has named none, and refuses what cannot be exact.
pub fn pick_deletes_for_publishing(settings: &mut TableSettings, section: &Section) -> Result<()> {
    if !settings.publish.is_empty() && settings.branch() != "main" {
        return Err(section.invalid("publish", "only the branch \"main\" can be published"));
    }
    let is_open = settings.deletes.is_none() || settings.deletes_reason.is_some();
    if is_open && settings.publish.contains(&PublishFormat::Hudi) && settings.deletes != Some(DeleteFormat::Rewrite) {
        (settings.deletes, settings.deletes_reason) = (Some(DeleteFormat::Rewrite), None);
    }
    let Some(deletes) = settings.deletes.filter(|_| settings.mode != Some(Mode::Append)) else { return Ok(()) };
    // Hudi sorts last and is the stricter, so its advice suits Delta Lake too.
    match settings.publish.iter().rfind(|format| !format.carries(deletes)) {
        Some(format) => {
            Err(section.invalid("publish", format!("{format} cannot carry {deletes} deletes; {}", format.advice())))
        }
        None => Ok(()),
    }
}
