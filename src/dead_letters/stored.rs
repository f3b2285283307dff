//! Reads the dead letters' table, and takes out the letters that have been replayed.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::datatypes::{Int32Type, Int64Type, TimestampMicrosecondType};

use crate::catalog::Catalog;
use crate::change::{Column, Offset, TopicPartition};
use crate::config::{Config, DeadLetterTarget};
use crate::error::{Error, Result};
use crate::retry::Retries;
use crate::table::{Edit, LiveRows, Table, TableWriter};

/// Where a record is in Kafka.
pub type Place = (TopicPartition, Offset);

pub struct DeadLetter {
    pub place: Place,
    /// The record's. It tells the letter from a record at its place in a recreated topic.
    pub timestamp_ms: Option<i64>,
    /// None once a purge or an erasure has blanked it.
    pub cause: Option<String>,
}

const READ_COLUMNS: [&str; 5] = ["topic", "partition", "offset", "timestamp", "cause"];

pub fn letters_in(columns: &[Column], arrays: &[ArrayRef]) -> Result<Vec<DeadLetter>> {
    let [topics, partitions, offsets, times, causes] =
        READ_COLUMNS.map(|name| columns.iter().position(|column| column.name == name).and_then(|at| arrays.get(at)));
    let (Some(topics), Some(partitions), Some(offsets), Some(times), Some(causes)) = (
        topics.and_then(|array| array.as_string_opt::<i32>()),
        partitions.and_then(|array| array.as_primitive_opt::<Int32Type>()),
        offsets.and_then(|array| array.as_primitive_opt::<Int64Type>()),
        times.and_then(|array| array.as_primitive_opt::<TimestampMicrosecondType>()),
        causes.and_then(|array| array.as_string_opt::<i32>()),
    ) else {
        return Err(Error::bad_setting(
            "the table in `errors.table` does not have the columns of dead letters; name another",
        ));
    };
    let letter = |row: usize| DeadLetter {
        place: (TopicPartition::new(topics.value(row), partitions.value(row)), offsets.value(row)),
        timestamp_ms: times.is_valid(row).then(|| times.value(row) / 1000),
        cause: causes.is_valid(row).then(|| causes.value(row).to_owned()),
    };
    Ok((0..topics.len()).map(letter).collect())
}

/// None if there has never been a dead letter, or if they go to a topic.
pub async fn load(config: &Config, catalog: &Arc<dyn Catalog>) -> Result<Option<Table>> {
    let DeadLetterTarget::Table(name) = &config.dead_letter_target else { return Ok(None) };
    Table::load(catalog, name, &config.settings_of(name).for_internal_table()).await
}

/// The letters in the dead letters' table, in the order of their places.
pub async fn read_stored(config: &Config, catalog: &Arc<dyn Catalog>) -> Result<Vec<DeadLetter>> {
    let Some(table) = load(config, catalog).await? else { return Ok(Vec::new()) };
    let (mut columns, mut letters) = (table.columns()?, Vec::new());
    columns.retain(|column| READ_COLUMNS.contains(&column.name.as_str()));
    let live = LiveRows::load(&table, &table.contents().await?).await?;
    for file in live.files.values() {
        let mut reader = file.open(&table, &columns).await?;
        while let Some(arrays) = reader.next().await? {
            letters.extend(letters_in(&columns, &arrays)?);
        }
    }
    letters.sort_by(|one, other| one.place.cmp(&other.place));
    Ok(letters)
}

/// Writes the table again without those letters. It commits only on the head that it has read, so it neither loses a
/// new letter nor brings back a blanked record.
pub async fn remove_stored(config: &Config, catalog: &Arc<dyn Catalog>, places: &BTreeSet<Place>) -> Result<()> {
    if places.is_empty() {
        return Ok(());
    }
    let Some(mut table) = load(config, catalog).await? else { return Ok(()) };
    table.check_owner().await?;
    let mut retries = Retries::for_conflicts();
    loop {
        let (columns, contents) = (table.columns()?, table.contents().await?);
        let live = LiveRows::load(&table, &contents).await?;
        let mut writer = TableWriter::new(&table, table.schema().clone(), false)?;
        for file in live.files.values() {
            let mut reader = file.open(&table, &columns).await?;
            while let Some(arrays) = reader.next().await? {
                let stays: BooleanArray =
                    letters_in(&columns, &arrays)?.iter().map(|letter| Some(!places.contains(&letter.place))).collect();
                if stays.true_count() > 0 {
                    let kept: Vec<ArrayRef> =
                        arrays.iter().map(|array| arrow::compute::filter(array, &stays)).collect::<Result<_, _>>()?;
                    writer.write(&kept, &[]).await?;
                }
            }
        }
        let (added, removed) = (writer.into_files().await?, contents.files().cloned().collect());
        let edit = Edit { added, removed, state: table.state()?, ..Edit::default() };
        if table.commit_on_head(edit).await?.is_some() {
            return Ok(());
        }
        retries.after_conflict().await?;
        table.refresh().await?;
    }
}
