//! The settings of one table.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::exclude::Exclusions;
use super::layout::{Creation, Fact, SinkLayout};
use super::maintenance::{MaintenanceSettings, read_maintenance};
use super::partition::{PartitionTerm, parse_partition_term};
use super::publish::PublishFormat;
use super::readers::{DeleteFormat, Reader, pick_format, unable_to_read};
use super::rules::Rules;
use super::section::{Section, choose};
use super::start::{Start, parse_start};
use super::types::{TypeOverride, TypeSettings, read_column_types, read_types};
use crate::change::{Cause, RowShard};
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
    /// The causes for which the table takes the loss, and does not wait.
    pub accept: Vec<Cause>,
    pub resnapshot: Option<Resnapshot>,
    /// The Kafka topic from which the table's connector takes signals.
    pub signal_topic: Option<String>,
    /// Whether the table is a private copy, for `verify` or `rebuild`. It never waits, and counts what stays undecided.
    pub is_copy: bool,
    /// For a copy that holds only one shard's rows.
    pub shard: Option<RowShard>,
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
        // `*` clears a list that the table stores.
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
            accept: section.parsed_list("accept", |text| choose(text, &Cause::NAMES))?.unwrap_or_default(),
            resnapshot: section
                .choice("resnapshot", &[("replace", Resnapshot::Replace), ("merge", Resnapshot::Merge)])?,
            signal_topic: section.text("signal_topic")?.filter(|topic| !topic.is_empty()),
            is_copy: false,
            shard: None,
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
