//! Whether Frazil may write to a table that exists. Pure.

use iceberg::spec::DataFileFormat;

use super::previous_sink;
use crate::change::{ChangeBatch, Op, SnapshotMark};
use crate::config::{Config, Mode, Start};
use crate::error::{Error, Result};
use crate::table::profile::Profile;
use crate::table::state::{SUMMARY_KEY, copy_key};
use crate::table::{Contents, Table};

fn is_filled(table: &Table) -> bool {
    table.metadata().snapshots().len() > 0
}

/// For a table that Frazil has not written. Its name alone does not show that it is meant for these topics.
pub fn check_consent(config: &Config, table: &Table) -> Result<()> {
    if table.is_translated() {
        return Err(Error::bad_setting(
            "its files are those of a Delta or Hudi table, and only `frazil translate` writes it; send the topic to \
             another table",
        ));
    }
    let takes_over = table.settings().start == Some(Start::Connect) && previous_sink::has_written(config, table);
    if !is_filled(table) || table.settings().adopt || takes_over {
        return Ok(());
    }
    if let Some(takeover) = config.takeover.as_ref().filter(|_| table.settings().start == Some(Start::Connect)) {
        return Err(Error::bad_setting(format!(
            "it exists and has rows, but none that a Kafka Connect sink with consumer group {} wrote. Check the connector's \
             name and `takeover.group`. If it is the topic's table all the same, set adopt = true for it, which lets Frazil \
             change and delete its rows, and upgrade it from format version 1",
            takeover.offsets_group
        )));
    }
    Err(Error::bad_setting(
        "it exists and has rows that Frazil did not write. If it is the topic's table, set adopt = true for it, which lets \
         Frazil change and delete its rows, and upgrade it from format version 1. Otherwise send the topic to another \
         table, with a table's `topics` or `naming.table`",
    ))
}

/// Asked before anything is changed, since the upgrade from format version 1 cannot be undone.
pub fn check_file_formats(contents: &Contents) -> Result<()> {
    match contents.files().any(|entry| entry.file.file_format() == DataFileFormat::Avro) {
        true => Err(Error::bad_setting(
            "it has Avro files, and Frazil reads only Parquet and ORC; set its write.format.default to parquet, and \
             rewrite all its files with an engine",
        )),
        false => Ok(()),
    }
}

/// Without a key, a record that the table already has would be added again. A snapshot is compared with them instead.
pub fn check_start(table: &Table, profile: &Profile, batches: &[ChangeBatch], has_start: bool) -> Result<()> {
    let first = batches.iter().flat_map(|batch| &batch.events).next();
    let is_snapshot = first.is_some_and(|event| event.op == Op::Read && event.snapshot != SnapshotMark::Incremental);
    if has_start || !is_filled(table) || (profile.mode == Mode::Upsert && (!profile.key.is_empty() || is_snapshot)) {
        return Ok(());
    }
    Err(Error::bad_setting(
        "it has rows, and no key by which to tell the records that it already has. Set its `start` to a time, \"group\" or \
         \"latest\"; or to \"earliest\" if it has none of them",
    ))
}

/// A command that was not told the branch must not replace the rows of `main`, which someone else may write.
pub fn check_branch(table: &Table) -> Result<()> {
    let (properties, prefix) = (table.metadata().properties(), format!("{SUMMARY_KEY}."));
    let written = properties.keys().filter_map(|name| name.strip_prefix(&prefix)).min();
    match written.filter(|_| table.settings().branch.is_none() && !properties.contains_key(&copy_key("main"))) {
        Some(branch) => Err(Error::bad_setting(format!(
            "Frazil has written only its branch {branch:?}; set its `branch` to that, or to \"main\""
        ))),
        None => Ok(()),
    }
}
