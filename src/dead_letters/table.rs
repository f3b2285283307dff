//! Dead letters in an Iceberg table. A record that is sent twice is stored once.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryArray, Int32Array, Int64Array, ListArray, StringArray, StructArray,
    TimestampMicrosecondArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Int32Type, Int64Type, TimestampMicrosecondType};
use async_trait::async_trait;
use iceberg::spec::{FormatVersion, UnboundPartitionSpec};

use super::records::{BadRecord, BadRecords};
use crate::catalog::{Catalog, NewTable};
use crate::change::schema::SchemaBuilder;
use crate::change::{Column, ColumnType, Record, TopicPartition, conform};
use crate::config::{TableName, TableSettings};
use crate::error::{Error, Result};
use crate::table::{Change, Edit, LiveRows, NewFile, Table, TableWriter, Writer, profile};

fn header_columns() -> Vec<Column> {
    vec![Column::new("key", ColumnType::String), Column::new("value", ColumnType::Binary)]
}

/// The first four identify a record.
fn columns() -> Vec<Column> {
    let headers = ColumnType::List(Box::new(ColumnType::Struct(header_columns())));
    let kinds = [
        ("topic", ColumnType::String),
        ("partition", ColumnType::Int),
        ("offset", ColumnType::Long),
        ("timestamp", ColumnType::TIMESTAMPTZ),
        ("key", ColumnType::Binary),
        ("value", ColumnType::Binary),
        ("headers", headers),
        ("cause", ColumnType::String),
    ];
    kinds.into_iter().map(|(name, kind)| Column::new(name, kind)).collect()
}

fn micros(record: &Record<'_>) -> Option<i64> {
    record.timestamp_ms?.checked_mul(1000)
}

fn arrays(bad_records: &[BadRecord<'_>]) -> Result<Vec<ArrayRef>> {
    let records = || bad_records.iter().map(|(record, _)| record);
    let headers: Vec<_> = records().flat_map(Record::headers).collect();
    let names: ArrayRef =
        Arc::new(StringArray::from_iter_values(headers.iter().map(|(name, _)| String::from_utf8_lossy(name))));
    let pairs = StructArray::try_new(
        ColumnType::struct_fields(&header_columns()),
        vec![names, Arc::new(headers.iter().map(|(_, value)| *value).collect::<BinaryArray>())],
        None,
    )?;
    let lengths = OffsetBuffer::from_lengths(records().map(|record| record.headers().count()));
    Ok(vec![
        Arc::new(StringArray::from_iter_values(bad_records.iter().map(|(_, (at, _))| &at.topic))),
        Arc::new(Int32Array::from_iter_values(bad_records.iter().map(|(_, (at, _))| at.partition))),
        Arc::new(Int64Array::from_iter_values(records().map(|record| record.offset))),
        Arc::new(records().map(micros).collect::<TimestampMicrosecondArray>().with_timezone("+00:00")),
        Arc::new(records().map(|record| record.key).collect::<BinaryArray>()),
        Arc::new(records().map(|record| record.value).collect::<BinaryArray>()),
        Arc::new(ListArray::try_new(
            ColumnType::Struct(header_columns()).element_field(),
            lengths,
            Arc::new(pairs),
            None,
        )?),
        Arc::new(StringArray::from_iter_values(bad_records.iter().map(|(_, (_, cause))| cause))),
    ])
}

/// From the first four columns.
fn identities(arrays: &[ArrayRef]) -> impl Iterator<Item = (TopicPartition, i64, Option<i64>)> {
    let (topics, partitions, offsets) =
        (arrays[0].as_string::<i32>(), arrays[1].as_primitive::<Int32Type>(), arrays[2].as_primitive::<Int64Type>());
    arrays[3].as_primitive::<TimestampMicrosecondType>().iter().enumerate().map(move |(row, timestamp)| {
        (TopicPartition::new(topics.value(row), partitions.value(row)), offsets.value(row), timestamp)
    })
}

/// A crash between this commit and the table's own brings the same records again; those are left out.
async fn not_stored_yet<'a>(table: &Table, bad_records: &'a BadRecords) -> Result<Vec<BadRecord<'a>>> {
    let stored_columns = table.columns()?;
    let identity = columns()[..4]
        .iter()
        .map(|wanted| {
            stored_columns.iter().find(|column| column.name == wanted.name && column.kind == wanted.kind).cloned()
        })
        .collect::<Option<Vec<_>>>();
    let identity = identity
        .filter(|_| columns().iter().all(|wanted| stored_columns.iter().any(|column| column.name == wanted.name)));
    let identity = identity.ok_or_else(|| {
        Error::bad_setting("it does not have the columns of dead letters; name another in `errors.table`")
    })?;
    let reached = table.state()?.offsets;
    let mut fresh: HashMap<_, BadRecord<'a>> = bad_records
        .iter()
        .map(|bad_record @ (record, (at, _))| ((at.clone(), record.offset, micros(&record)), bad_record))
        .collect();
    let repeated: BTreeSet<i64> =
        fresh.keys().filter(|(at, offset, _)| reached.passed(at, *offset)).map(|(_, offset, _)| *offset).collect();
    // A letter that an engine has deleted is stored again.
    let live =
        if repeated.is_empty() { LiveRows::default() } else { LiveRows::load(table, &table.contents().await?).await? };
    for file in live.files.values().filter(|file| {
        let bounds = identity[2].id.and_then(|id| file.entry.integer_bounds(id));
        bounds.is_none_or(|(low, high)| repeated.range(low..=high).next().is_some())
    }) {
        let mut reader = file.open(table, &identity).await?;
        while let Some(arrays) = reader.next().await? {
            for letter in identities(&arrays) {
                fresh.remove(&letter);
            }
        }
    }
    Ok(bad_records
        .iter()
        .filter(|(record, (at, _))| fresh.contains_key(&(at.clone(), record.offset, micros(record))))
        .collect())
}

pub async fn append(
    catalog: &Arc<dyn Catalog>,
    name: &TableName,
    settings: &Arc<TableSettings>,
    bad_records: &BadRecords,
) -> Result<()> {
    let mut table = match Table::load(catalog, name, settings).await? {
        Some(table) => table,
        None => {
            let schema = SchemaBuilder::new(None, 0).build(&columns(), &[], &[])?;
            Table::create(
                catalog,
                name,
                settings,
                NewTable {
                    schema,
                    spec: UnboundPartitionSpec::default(),
                    version: FormatVersion::V2,
                    properties: profile::defaults(),
                },
            )
            .await?
        }
    };
    table.check_owner().await?;
    let rules = table.settings().rules.retention();
    if !rules.is_empty() {
        table.set_properties([(profile::RULES.to_owned(), rules.to_json()?)].into()).await?;
    }
    table.commit(&mut Append { bad_records, files: Vec::new(), written_rows: 0, current: 0 }).await.map(drop)
}

struct Append<'a> {
    bad_records: &'a BadRecords,
    /// All that were written. Those from `current` on hold the `written_rows` records that were not stored yet.
    files: Vec<NewFile>,
    written_rows: usize,
    current: usize,
}

#[async_trait]
impl Writer for Append<'_> {
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>> {
        let fresh = not_stored_yet(table, self.bad_records).await?;
        if fresh.is_empty() {
            return Ok(None);
        }
        let mut state = table.state()?;
        for (record, (at, _)) in fresh.iter() {
            state.offsets.raise(at, record.offset + 1);
        }
        // Another writer can only have stored some of them, so the same count means the same records.
        if fresh.len() != self.written_rows {
            let mut writer = TableWriter::new(table, table.schema().clone(), false)?;
            writer.write(&conform(&columns(), &arrays(&fresh)?, &table.columns()?, fresh.len())?, &[]).await?;
            (self.current, self.written_rows) = (self.files.len(), fresh.len());
            self.files.extend(writer.into_files().await?);
        }
        Ok(Some(Edit { added: self.files[self.current..].to_vec(), state, ..Edit::default() }.into()))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.files.iter().collect()
    }
}
