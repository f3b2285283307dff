//! Creates or adopts a main table, and brings its format version, key and partition spec in line with its settings.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use iceberg::spec::{FormatVersion, TableMetadataBuilder};
use iceberg::{TableRequirement, TableUpdate};

use super::extras::version_columns;
use crate::catalog::{Catalog, NewTable};
use crate::change::schema::{SchemaBuilder, can_identify};
use crate::change::{ChangeBatch, Column};
use crate::config::{DeleteFormat, Mode, PartitionTerm, SCD2, TableSettings, unable_to_read};
use crate::decode::default_mode;
use crate::error::{Error, Result};
use crate::table::partition::{no_such_column, spec_for};
use crate::table::profile::{self, Profile};
use crate::table::state::State;
use crate::table::{Change, Table, check_version};

/// Iceberg numbers partition fields from 1000.
const BEFORE_FIRST_PARTITION_FIELD: i32 = 999;

/// The profile that a topic's first batch and the settings call for.
pub fn first_profile(
    settings: &TableSettings,
    topics: &BTreeSet<Arc<str>>,
    first: &ChangeBatch,
    existing_key: Vec<String>,
) -> Profile {
    let mode = settings.mode.unwrap_or(default_mode(first.record_format));
    let key = settings.key.clone().unwrap_or(if first.key.is_empty() { existing_key } else { first.key.clone() });
    Profile {
        mode,
        keeps_versions: settings.keeps_versions,
        records: first.record_format,
        topics: topics.iter().map(ToString::to_string).collect(),
        key: if mode == Mode::Upsert { key } else { Vec::new() },
        deletes: settings.deletes.unwrap_or(DeleteFormat::Position),
    }
}

pub fn check_key_is_stored(settings: &TableSettings, key: &[String]) -> Result<()> {
    match key.iter().find(|name| settings.exclude.contains(name)) {
        Some(name) => Err(Error::bad_setting(format!("`exclude` names the column {name:?}, which is part of the key"))),
        None => Ok(()),
    }
}

/// Refuses settings that name a column which is not there, or that the table's kind cannot honour.
pub fn check_settings(settings: &TableSettings, profile: &Profile, columns: &[Column]) -> Result<()> {
    check_key_is_stored(settings, &profile.key)?;
    let named = [
        ("key", profile.key.as_slice()),
        ("order_by", settings.order_by.as_slice()),
        ("track", settings.track.as_deref().unwrap_or_default()),
        ("sort_by", &settings.sort_by),
        ("zorder_by", &settings.zorder_by),
    ];
    for (setting, name) in named.into_iter().flat_map(|(setting, names)| names.iter().map(move |name| (setting, name)))
    {
        if !columns.iter().any(|column| column.name == *name) {
            return Err(no_such_column(setting, name, columns.iter().map(|column| column.name.as_str())));
        }
    }

    if profile.mode == Mode::Upsert && profile.key.is_empty() && (settings.soft_deletes || settings.order_by.is_some())
    {
        return Err(Error::bad_setting(
            "`soft_deletes` and `order_by` need a key, and the topic has none; set the table's `key`",
        ));
    }
    if settings.track.is_some() && !profile.keeps_versions {
        return Err(Error::bad_setting(format!("`track` needs mode = \"{SCD2}\"")));
    }
    if profile.keeps_versions && profile.key.is_empty() {
        return Err(Error::bad_setting(format!(
            "mode = \"{SCD2}\" needs a key, and the topic has none; set the table's `key`"
        )));
    }
    let lacks = |wanted: &Column| !columns.iter().any(|own| own.name == wanted.name && own.kind == wanted.kind);
    if let Some(column) = version_columns().into_iter().find(|own| profile.keeps_versions && lacks(own)) {
        return Err(Error::bad_setting(format!(
            "mode = \"{SCD2}\" needs the column {} {}; write to a new table",
            column.name, column.kind
        )));
    }
    if profile.mode == Mode::Upsert && profile.key.is_empty() && settings.layout.is_some() {
        return Err(Error::bad_setting(
            "upserts under a `layout` need a key; set the table's `key`, or the connector's id columns",
        ));
    }
    Ok(())
}

/// Refuses format version 3 on a catalog that lacks it, before anything is made there.
pub fn check_catalog(catalog: &dyn Catalog, settings: &TableSettings, table: Option<&Table>) -> Result<()> {
    let Some(lack) = catalog.lacks_version_3().filter(|_| !table.is_some_and(Table::is_version_3)) else {
        return Ok(());
    };
    let remedy = match (settings.deletes, &settings.deletes_reason) {
        (Some(DeleteFormat::Vector), Some(_)) => "`readers` has chosen deletion vectors; set deletes = \"rewrite\"",
        (Some(DeleteFormat::Vector), None) => "deletion vectors need it; set `deletes` to another format",
        _ if settings.creation.version_3 && table.is_none() => "the settings ask for it in format-version",
        _ => return Ok(()),
    };
    Err(Error::bad_setting(format!("{lack}, and {remedy}")))
}

fn identifiers(key: &[String], columns: &[Column]) -> Vec<String> {
    let fit = columns.iter().all(|column| !key.contains(&column.name) || can_identify(&column.kind));
    if fit { key.to_vec() } else { Vec::new() }
}

pub fn new_table(settings: &TableSettings, profile: &Profile, columns: &[Column], origin: &State) -> Result<NewTable> {
    let creation = &settings.creation;
    if creation.is_forbidden {
        return Err(Error::bad_setting(
            "it does not exist; create it, or allow that with `create.enabled` or a connector's iceberg.tables.auto-create-enabled",
        ));
    }
    check_settings(settings, profile, columns)?;
    let version = if profile.deletes == DeleteFormat::Vector || creation.version_3 {
        FormatVersion::V3
    } else {
        FormatVersion::V2
    };
    check_version(columns, version == FormatVersion::V3)?;
    // A key's versions share it.
    let unique = if profile.keeps_versions { &[][..] } else { &profile.key };
    let schema = SchemaBuilder::new(None, 0).build(columns, &profile.key, &identifiers(unique, columns))?;
    let spec = spec_for(
        settings.partition_by.as_ref().unwrap_or(&creation.partition_by),
        &schema,
        &[],
        BEFORE_FIRST_PARTITION_FIELD,
    )?;
    let mut properties = profile::defaults();
    properties.extend(creation.properties.clone());
    properties.extend(settings.properties.clone());
    properties.extend(profile.properties()?);
    properties.insert(profile::RULES.into(), settings.rules.to_json()?);
    if *origin != State::default() {
        properties.insert(profile::ORIGIN.into(), origin.to_json(None)?);
    }
    Ok(NewTable { schema, spec, version, properties })
}

/// The delete format that a table of someone else's has, or that its properties ask for.
pub async fn existing_format(table: &Table) -> Result<DeleteFormat> {
    let held: Vec<DeleteFormat> = table.contents().await?.deletes().filter_map(|entry| entry.delete_format()).collect();
    let copies_on_write = ["delete", "update", "merge"].iter().any(|action| {
        table.property::<String>(&format!("write.{action}.mode")).is_some_and(|mode| mode == "copy-on-write")
    });
    Ok(match table.metadata().format_version() {
        _ if held.contains(&DeleteFormat::Equality)
            || (held.is_empty() && table.property("write.upsert.enabled") == Some(true)) =>
        {
            DeleteFormat::Equality
        }
        version if version == FormatVersion::V1 || (held.is_empty() && copies_on_write) => DeleteFormat::Rewrite,
        FormatVersion::V3 => DeleteFormat::Vector,
        _ => DeleteFormat::Position,
    })
}

/// `profile` under the settings, or why they cannot apply to this table.
pub fn wanted_profile(
    table: &Table,
    settings: &TableSettings,
    topics: &BTreeSet<Arc<str>>,
    profile: &Profile,
) -> Result<Profile> {
    let asked = settings.mode.map(|mode| if settings.keeps_versions { SCD2 } else { mode.name() });
    if let Some(mode) = asked.filter(|mode| *mode != profile.mode_name()) {
        return Err(Error::bad_setting(format!(
            "it was made with mode = {:?}, and cannot change to {:?}; write to a new table",
            profile.mode_name(),
            mode
        )));
    }
    let deletes = match (settings.deletes.unwrap_or(profile.deletes), table.is_version_3()) {
        (DeleteFormat::Position, true) if settings.deletes.is_none() => DeleteFormat::Vector,
        // `readers` chose position deletes, which version 3 forbids. Rewriting is the only other format that they read.
        (DeleteFormat::Position, true) if settings.deletes_reason.is_some() => DeleteFormat::Rewrite,
        (DeleteFormat::Position, true) if profile.mode == Mode::Upsert => {
            return Err(Error::bad_setting(
                "it has format version 3, which forbids new position delete files and cannot be undone; set deletes to \"vector\", \"equality\" or \"rewrite\"",
            ));
        }
        (format, _) => format,
    };
    if let Some(unable) = unable_to_read(&settings.readers, DeleteFormat::Vector).filter(|_| table.is_version_3()) {
        tracing::warn!(table = %table.name, "table {}: it has format version 3, which {unable} may not read", table.name);
    }
    let key =
        settings.key.clone().filter(|_| profile.mode == Mode::Upsert).unwrap_or_else(|| profile.renamed_key(settings));
    check_key_is_stored(settings, &key)?;
    Ok(Profile {
        deletes,
        key,
        topics: profile.topics.iter().cloned().chain(topics.iter().map(ToString::to_string)).collect(),
        ..profile.clone()
    })
}

/// Stores the profile, and applies the settings that change the table's metadata. `adopted` is for a table that has
/// none yet.
pub async fn align(
    table: &mut Table,
    settings: &TableSettings,
    topics: &BTreeSet<Arc<str>>,
    adopted: Option<&Profile>,
    properties: &HashMap<String, String>,
) -> Result<Profile> {
    let mut aligned = None;
    let stage = |table: &Table| {
        let stored = Profile::of(table.metadata())?;
        let base = stored.as_ref().or(adopted).ok_or_else(|| Error::stale("its Frazil properties were removed"))?;
        let wanted = wanted_profile(table, settings, topics, base)?;
        let (mut requirements, mut updates) = (Vec::new(), Vec::new());
        updates.extend(upgrade(table, wanted.deletes));
        if stored.as_ref() != Some(&wanted) {
            updates.push(TableUpdate::SetProperties { updates: wanted.properties()? });
        }
        let changed: HashMap<String, String> = settings
            .properties
            .clone()
            .into_iter()
            .chain(properties.clone())
            .chain([(profile::SINCE.to_owned(), profile::since_ms(table.metadata()).to_string())])
            .filter(|(name, value)| table.metadata().properties().get(name) != Some(value))
            .collect();
        updates.extend((!changed.is_empty()).then_some(TableUpdate::SetProperties { updates: changed }));
        if settings.key.is_some() && base.renamed_key(settings) != wanted.key && !wanted.keeps_versions {
            updates.extend(table.identify_by(&wanted.key)?);
        }
        let before = updates.len();
        evolve_spec(table, settings, &mut requirements, &mut updates)?;
        if updates.len() == before {
            drop_void_fields(table, &mut requirements, &mut updates)?;
        }
        aligned = Some(wanted);
        Ok(Change::metadata(requirements, updates))
    };
    table.commit_metadata(stage).await?;
    aligned.ok_or_else(|| Error::stop("internal error: a table was not aligned"))
}

pub fn upgrade(table: &Table, deletes: DeleteFormat) -> Option<TableUpdate> {
    let format_version = if deletes == DeleteFormat::Vector { FormatVersion::V3 } else { FormatVersion::V2 };
    (table.metadata().format_version() < format_version).then(|| {
        tracing::warn!(table = %table.name, "table {}: upgrading it to format version {}. This is one-way: engines that read only older versions cannot read it any more", table.name, format_version as u8);
        TableUpdate::UpgradeFormatVersion { format_version }
    })
}

/// Format version 1 keeps a dropped partition field as `void`. Later versions need not, and the iceberg crate refuses
/// one in the current spec that has its source's name.
fn drop_void_fields(
    table: &Table,
    requirements: &mut Vec<TableRequirement>,
    updates: &mut Vec<TableUpdate>,
) -> Result<()> {
    let current = table.metadata().default_partition_spec();
    let kept: Vec<_> =
        current.fields().iter().filter(|field| field.transform != iceberg::spec::Transform::Void).collect();
    if kept.len() < current.fields().len() {
        let id = table.metadata().partition_specs_iter().map(|spec| spec.spec_id() + 1).max();
        let spec = serde_json::from_value(serde_json::json!({"spec-id": id, "fields": kept}))?;
        requirements.push(TableRequirement::DefaultSpecIdMatch { default_spec_id: current.spec_id() });
        updates.extend([
            TableUpdate::AddSpec { spec },
            TableUpdate::SetDefaultSpec { spec_id: TableMetadataBuilder::LAST_ADDED },
        ]);
    }
    Ok(())
}

fn evolve_spec(
    table: &Table,
    settings: &TableSettings,
    requirements: &mut Vec<TableRequirement>,
    updates: &mut Vec<TableUpdate>,
) -> Result<()> {
    let (Some(terms), metadata) = (&settings.partition_by, table.metadata()) else { return Ok(()) };
    // A column that is about to be renamed is still there under its old name.
    let old_name = |new: &String| {
        settings
            .renamed
            .iter()
            .find(|(old, to)| *to == new && table.schema().field_by_name(old).is_some())
            .map(|(old, _)| old.clone())
    };
    let terms: Vec<_> = terms
        .iter()
        .map(|term| PartitionTerm { column: old_name(&term.column).unwrap_or(term.column.clone()), ..term.clone() })
        .collect();
    let mut earlier: Vec<_> = metadata.partition_specs_iter().map(AsRef::as_ref).collect();
    earlier.sort_by_key(|spec| spec.spec_id());
    let spec =
        spec_for(&terms, table.schema(), &earlier, metadata.last_partition_id().max(BEFORE_FIRST_PARTITION_FIELD))?;
    let current = metadata
        .default_partition_spec()
        .fields()
        .iter()
        .filter(|field| field.transform != iceberg::spec::Transform::Void);
    if current
        .map(|field| (field.source_id, field.transform))
        .eq(spec.fields().iter().map(|field| (field.source_id, field.transform)))
    {
        return Ok(());
    }
    tracing::info!(table = %table.name, "table {}: new files follow the changed `partition_by`; existing ones stay as they are", table.name);
    requirements.push(TableRequirement::DefaultSpecIdMatch { default_spec_id: metadata.default_partition_spec_id() });
    requirements.push(TableRequirement::LastAssignedPartitionIdMatch {
        last_assigned_partition_id: metadata.last_partition_id(),
    });
    match earlier.iter().find(|known| (**known).clone().into_unbound().fields() == spec.fields()) {
        Some(known) => updates.push(TableUpdate::SetDefaultSpec { spec_id: known.spec_id() }),
        None => {
            let spec = spec.with_spec_id(earlier.last().map_or(0, |last| last.spec_id() + 1));
            updates.extend([
                TableUpdate::AddSpec { spec },
                TableUpdate::SetDefaultSpec { spec_id: TableMetadataBuilder::LAST_ADDED },
            ]);
        }
    }
    Ok(())
}
