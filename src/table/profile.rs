//! The table properties in which Frazil records a table's mode, topics, key, delete format and rules.

use std::collections::{BTreeSet, HashMap};

use iceberg::spec::TableMetadata;

use super::state::State;
use crate::change::RecordFormat;
use crate::config::{DeleteFormat, Mode, Rules, SCD2, TableSettings};
use crate::error::{Error, Result};

const MODE: &str = "frazil.mode";
const RECORDS: &str = "frazil.records";
const TOPICS: &str = "frazil.topics";
pub const KEY: &str = "frazil.key";
const DELETES: &str = "frazil.deletes";
/// The state of a table that has no snapshot of Frazil's yet.
pub const ORIGIN: &str = "frazil.origin";
pub const CHANGELOG_OF: &str = "frazil.changelog-of";
/// Marks tables that Frazil created, whose history and files it may clean up unasked.
pub const CREATED: &str = "frazil.created";
/// A time at which the table existed. No older file under its location can be proven to be its own.
pub const SINCE: &str = "frazil.since-ms";
pub const RULES: &str = "frazil.rules";
/// The excluded names that are known to be columns of the source, and to have no values in the table.
pub const EXCLUDED: &str = "frazil.excluded";

/// The names in masks and expressions that are known to be columns of the source.
pub const FOUND: &str = "frazil.found-columns";
/// Says that a rebuild has masked a column, and older snapshots still show it.
pub const PURGE_DUE: &str = "frazil.purge-due";
/// The number of the table's last erasure, and of the first that has not ended. That is 0 where all have.
pub const ERASURES: &str = "frazil.erasures";
pub const ERASING: &str = "frazil.erasing";
/// The location of the Delta or Hudi table whose files it lists.
pub const TRANSLATED_FROM: &str = "frazil.translated-from";
/// The entry of such a table's snapshot summaries that names the source's version.
pub const TRANSLATED_VERSION: &str = "frazil.translated-version";
/// Says that the table is being dropped, so some of its files may be gone.
pub const DROPPING: &str = "frazil.dropping";
/// On a changelog: when its main table was first found to be gone.
pub const MISSED: &str = "frazil.table-missed-ms";
/// The epoch from which the table has the changes of dead letters that are gone.
pub const LETTERS_EPOCH: &str = "frazil.letters-epoch";
/// See [`super::Table::generation`].
pub const GENERATION: &str = "frazil.generation";

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub mode: Mode,
    /// Whether its upserts keep earlier versions.
    pub keeps_versions: bool,
    pub records: RecordFormat,
    pub topics: BTreeSet<String>,
    /// Empty for a table without a key.
    pub key: Vec<String>,
    pub deletes: DeleteFormat,
}

impl Profile {
    /// None for a table that Frazil does not write.
    pub fn of(metadata: &TableMetadata) -> Result<Option<Self>> {
        let get = |name: &str| metadata.properties().get(name).map_or("", String::as_str);
        let modes = Mode::NAMES.into_iter().chain([(SCD2, Mode::Upsert)]);
        let Some((name, mode)) = { modes }.find(|(name, _)| *name == get(MODE)) else { return Ok(None) };
        let invalid = |name: &str| Error::stop(format!("its property {name} is not valid"));
        let stored: Vec<String> = serde_json::from_str(get(KEY)).map_err(|_| invalid(KEY))?;
        let schema = metadata.current_schema();
        // Identifier fields follow a rename by any engine, which the property cannot.
        let renamed = stored.iter().any(|name| schema.field_by_name(name).is_none())
            && schema.identifier_field_ids().len() == stored.len();
        Ok(Some(Self {
            mode,
            keeps_versions: name == SCD2,
            records: RecordFormat::from_name(get(RECORDS)),
            topics: get(TOPICS).split(',').filter(|topic| !topic.is_empty()).map(String::from).collect(),
            key: if renamed { identifier_names(metadata) } else { stored },
            deletes: DeleteFormat::parse(get(DELETES)).map_err(|_| invalid(DELETES))?,
        }))
    }

    pub fn properties(&self) -> Result<HashMap<String, String>> {
        let topics = self.topics.iter().map(String::as_str).collect::<Vec<_>>().join(",");
        let values = [
            (MODE, self.mode_name().into()),
            (RECORDS, self.records.name().into()),
            (TOPICS, topics),
            (KEY, serde_json::to_string(&self.key)?),
            (DELETES, self.deletes.to_string()),
        ];
        Ok(values.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    pub fn mode_name(&self) -> &'static str {
        if self.keeps_versions { SCD2 } else { self.mode.name() }
    }

    pub fn describe(&self) -> String {
        match self.mode {
            _ if self.keeps_versions => format!("{SCD2}, key {}, {} deletes", self.key.join(" and "), self.deletes),
            Mode::Append => "append mode".to_owned(),
            Mode::Upsert if self.key.is_empty() => format!("no key, {} deletes", self.deletes),
            Mode::Upsert => format!("key {}, {} deletes", self.key.join(" and "), self.deletes),
        }
    }

    /// The key under the names that `renamed` gives its columns.
    pub fn renamed_key(&self, settings: &TableSettings) -> Vec<String> {
        self.key.iter().map(|name| settings.renamed.get(name).unwrap_or(name).clone()).collect()
    }
}

pub fn identifier_names(metadata: &TableMetadata) -> Vec<String> {
    let schema = metadata.current_schema();
    let ids: Vec<i32> = schema.identifier_field_ids().collect();
    schema.as_struct().fields().iter().filter(|field| ids.contains(&field.id)).map(|field| field.name.clone()).collect()
}

pub fn origin(metadata: &TableMetadata) -> Result<State> {
    metadata.properties().get(ORIGIN).map_or(Ok(State::default()), |json| Ok(State::parse(json)?.0))
}

/// None for a table that is not Frazil's, or that no run has opened since Frazil began to store rules.
pub fn rules(metadata: &TableMetadata) -> Result<Option<Rules>> {
    let parse = |json: &String| Rules::parse(json).map_err(|error| error.at(format!("its property {RULES}")));
    metadata.properties().get(RULES).map(parse).transpose()
}

/// The names in [`EXCLUDED`].
pub fn checked_exclusions(metadata: &TableMetadata) -> BTreeSet<String> {
    names_in(metadata, EXCLUDED)
}

pub fn names_in(metadata: &TableMetadata, property: &str) -> BTreeSet<String> {
    metadata.properties().get(property).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// The time in [`SINCE`], or else the earliest that the metadata still knows of.
pub fn since_ms(metadata: &TableMetadata) -> i64 {
    let logged = metadata.metadata_log().iter().map(|log| log.timestamp_ms);
    let known = logged.chain(metadata.snapshots().map(|snapshot| snapshot.timestamp_ms()));
    let stored = metadata.properties().get(SINCE).and_then(|ms| ms.parse().ok());
    stored.unwrap_or_else(|| known.fold(metadata.last_updated_ms(), i64::min))
}

pub fn check_unencrypted(properties: &HashMap<String, String>) -> Result<()> {
    match properties.contains_key("encryption.key-id") {
        true => Err(Error::stop(
            "its property encryption.key-id asks for Iceberg's encryption, which Frazil cannot write; use a table without \
             it, and the store's own encryption (s3.sse.type)",
        )),
        false => Ok(()),
    }
}

/// The properties of every table that Frazil creates.
pub fn defaults() -> HashMap<String, String> {
    let values = [
        (CREATED, "true"),
        (SINCE, &crate::clock::now_ms().to_string()),
        ("write.parquet.compression-codec", "zstd"),
        ("write.target-file-size-bytes", "134217728"),
        ("write.metadata.delete-after-commit.enabled", "true"),
        ("write.metadata.previous-versions-max", "100"),
    ];
    values.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
