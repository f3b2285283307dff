//! Bad records, kept with their cause in an Iceberg table or a Kafka topic.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{
    ArrayRef, AsArray, BinaryArray, Int32Array, Int64Array, ListArray, StringArray, StructArray,
    TimestampMicrosecondArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Int32Type, Int64Type, TimestampMicrosecondType};
use iceberg::spec::{FormatVersion, UnboundPartitionSpec};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tokio::sync::Mutex;

use super::kafka_client::classify;
use super::{Context, KafkaClient};
use crate::change::{Column, Kind, Record, Records, TopicPartition, conform};
use crate::config::{Config, DeadLetterTarget, TableName, TableSettings};
use crate::error::{Error, Result};
use crate::retry::Retries;
use crate::table::catalog::{Catalog, NewTable};
use crate::table::schema::SchemaBuilder;
use crate::table::{Edit, FileReader, Selection, Table, TableWriter, profile};

#[derive(Default)]
pub struct Letters {
    records: Records,
    about: Vec<(TopicPartition, String)>,
}

type Letter<'a> = (Record<'a>, &'a (TopicPartition, String));

impl Letters {
    /// Columns cannot be taken out of bytes that do not decode, so a table that leaves any out keeps none of the record.
    pub fn push(&mut self, at: &TopicPartition, record: &Record<'_>, cause: String, settings: &TableSettings) {
        if settings.leaves_columns_out() {
            self.records.push(record.offset, record.timestamp_ms, None, None, []);
        } else {
            self.records.push_copy(record);
        }
        self.about.push((at.clone(), cause));
    }

    pub fn len(&self) -> usize {
        self.about.len()
    }

    pub fn memory_size(&self) -> usize {
        self.records.memory_size() + 200 * self.len()
    }

    fn iter(&self) -> impl Iterator<Item = Letter<'_>> {
        self.records.iter().zip(&self.about)
    }
}

pub enum DeadLetters {
    Table { catalog: Arc<dyn Catalog>, name: TableName, settings: Arc<TableSettings>, turn: Mutex<()> },
    Topic { producer: Arc<Mutex<BaseProducer<Context>>>, topic: String, connector: String },
}

impl DeadLetters {
    pub fn new(config: &Config, catalog: &Arc<dyn Catalog>) -> Result<Option<Self>> {
        Ok(match &config.dead_letters {
            None => None,
            Some(DeadLetterTarget::Table(name)) => Some(Self::Table {
                catalog: catalog.clone(),
                name: name.clone(),
                settings: config.settings_of(name).for_internal_table(),
                turn: Mutex::default(),
            }),
            Some(DeadLetterTarget::Topic(topic)) => {
                let forced = [
                    ("enable.idempotence", "true"),
                    ("message.timeout.ms", "30000"),
                    ("message.max.bytes", "1000000000"),
                    ("queue.buffering.max.messages", "0"),
                ];
                let producer = KafkaClient::new(&config.kafka)?.create(&[], &forced)?;
                Some(Self::Topic {
                    producer: Arc::new(Mutex::new(producer)),
                    topic: topic.clone(),
                    connector: config.group(),
                })
            }
        })
    }

    pub fn destination(&self) -> String {
        match self {
            Self::Table { name, .. } => format!("table {name}"),
            Self::Topic { topic, .. } => format!("topic {topic}"),
        }
    }

    /// Returns once the letters are safe.
    pub async fn store(&self, letters: Letters) -> Result<()> {
        let stored = match self {
            Self::Table { catalog, name, settings, turn } => {
                let _turn = turn.lock().await;
                append(catalog, name, settings, &letters).await
            }
            Self::Topic { producer, topic, connector } => {
                let (producer, topic, connector) =
                    (producer.clone().lock_owned().await, topic.clone(), connector.clone());
                tokio::task::spawn_blocking(move || produce(&producer, &topic, &connector, &letters)).await?
            }
        };
        stored.map_err(|error| error.at(format!("the dead letters' {}", self.destination())))
    }
}

fn produce(producer: &BaseProducer<Context>, topic: &str, connector: &str, letters: &Letters) -> Result<()> {
    let failure = |error: rdkafka::error::KafkaError| classify(&error, &error.to_string());
    for (record, (at, cause)) in letters.iter() {
        let own = record.headers().fold(OwnedHeaders::new(), |headers, (name, value)| {
            headers.insert(Header { key: &String::from_utf8_lossy(name), value })
        });
        let (partition, offset) = (at.partition.to_string(), record.offset.to_string());
        let context = [
            ("topic", &*at.topic),
            ("partition", &partition),
            ("offset", &offset),
            ("connector.name", connector),
            ("task.id", "0"),
            ("stage", if cause.starts_with("its key") { "KEY_CONVERTER" } else { "VALUE_CONVERTER" }),
            ("class.name", "frazil"),
            ("exception.class.name", "org.apache.kafka.connect.errors.DataException"),
            ("exception.message", cause),
        ];
        let headers = context.into_iter().fold(own, |headers, (name, value)| {
            headers.insert(Header { key: &format!("__connect.errors.{name}"), value: Some(value) })
        });
        let letter = BaseRecord::<[u8], [u8]> {
            key: record.key,
            payload: record.value,
            timestamp: record.timestamp_ms,
            headers: Some(headers),
            ..BaseRecord::to(topic)
        };
        producer.send(letter).map_err(|(error, _)| failure(error))?;
    }
    producer.flush(Duration::from_secs(40)).map_err(failure)?;
    producer.context().undelivered().map_or(Ok(()), |error| Err(failure(error)))
}

fn header_columns() -> Vec<Column> {
    vec![Column::new("key", Kind::String), Column::new("value", Kind::Binary)]
}

/// The first four identify a record.
fn columns() -> Vec<Column> {
    let headers = Kind::List(Box::new(Kind::Struct(header_columns())));
    let kinds = [
        ("topic", Kind::String),
        ("partition", Kind::Int),
        ("offset", Kind::Long),
        ("timestamp", Kind::TIMESTAMPTZ),
        ("key", Kind::Binary),
        ("value", Kind::Binary),
        ("headers", headers),
        ("cause", Kind::String),
    ];
    kinds.into_iter().map(|(name, kind)| Column::new(name, kind)).collect()
}

fn micros(record: &Record<'_>) -> Option<i64> {
    record.timestamp_ms?.checked_mul(1000)
}

fn arrays(letters: &[Letter<'_>]) -> Result<Vec<ArrayRef>> {
    let records = || letters.iter().map(|(record, _)| record);
    let headers: Vec<_> = records().flat_map(Record::headers).collect();
    let names: ArrayRef =
        Arc::new(StringArray::from_iter_values(headers.iter().map(|(name, _)| String::from_utf8_lossy(name))));
    let pairs = StructArray::try_new(
        Kind::struct_fields(&header_columns()),
        vec![names, Arc::new(headers.iter().map(|(_, value)| *value).collect::<BinaryArray>())],
        None,
    )?;
    let lengths = OffsetBuffer::from_lengths(records().map(|record| record.headers().count()));
    Ok(vec![
        Arc::new(StringArray::from_iter_values(letters.iter().map(|(_, (at, _))| &at.topic))),
        Arc::new(Int32Array::from_iter_values(letters.iter().map(|(_, (at, _))| at.partition))),
        Arc::new(Int64Array::from_iter_values(records().map(|record| record.offset))),
        Arc::new(records().map(micros).collect::<TimestampMicrosecondArray>().with_timezone("+00:00")),
        Arc::new(records().map(|record| record.key).collect::<BinaryArray>()),
        Arc::new(records().map(|record| record.value).collect::<BinaryArray>()),
        Arc::new(ListArray::try_new(Kind::Struct(header_columns()).element_field(), lengths, Arc::new(pairs), None)?),
        Arc::new(StringArray::from_iter_values(letters.iter().map(|(_, (_, cause))| cause))),
    ])
}

/// A crash between this commit and the table's own brings the same records again; those are left out.
async fn not_stored_yet<'a>(table: &Table, letters: &'a Letters) -> Result<Vec<Letter<'a>>> {
    let stored_columns = table.columns()?;
    let identity = columns()[..4]
        .iter()
        .map(|wanted| {
            stored_columns.iter().find(|column| column.name == wanted.name && column.kind == wanted.kind).cloned()
        })
        .collect::<Option<Vec<_>>>();
    let identity = identity
        .filter(|_| columns().iter().all(|wanted| stored_columns.iter().any(|column| column.name == wanted.name)));
    let identity = identity
        .ok_or_else(|| Error::usage("it does not have the columns of dead letters; name another in `errors.table`"))?;
    let reached = table.state()?.offsets;
    let mut fresh: HashMap<_, Letter<'a>> = letters
        .iter()
        .map(|letter @ (record, (at, _))| ((at.clone(), record.offset, micros(&record)), letter))
        .collect();
    let repeated: BTreeSet<i64> =
        fresh.keys().filter(|(at, offset, _)| reached.passed(at, *offset)).map(|(_, offset, _)| *offset).collect();
    let contents = table.contents().await?;
    for entry in contents.data().filter(|entry| {
        !repeated.is_empty()
            && identity[2]
                .id
                .and_then(|id| entry.integer_bounds(id))
                .is_none_or(|(low, high)| repeated.range(low..=high).next().is_some())
    }) {
        let arrays = FileReader::open(table, entry, &identity, Selection::All).await?.collect().await?;
        let (topics, partitions, offsets) = (
            arrays[0].as_string::<i32>(),
            arrays[1].as_primitive::<Int32Type>(),
            arrays[2].as_primitive::<Int64Type>(),
        );
        for (row, timestamp) in arrays[3].as_primitive::<TimestampMicrosecondType>().iter().enumerate() {
            fresh.remove(&(
                TopicPartition::new(topics.value(row), partitions.value(row)),
                offsets.value(row),
                timestamp,
            ));
        }
    }
    Ok(letters
        .iter()
        .filter(|(record, (at, _))| fresh.contains_key(&(at.clone(), record.offset, micros(record))))
        .collect())
}

async fn append(
    catalog: &Arc<dyn Catalog>,
    name: &TableName,
    settings: &Arc<TableSettings>,
    letters: &Letters,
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
    let mut retries = Retries::for_conflicts();
    loop {
        let fresh = not_stored_yet(&table, letters).await?;
        if fresh.is_empty() {
            return Ok(());
        }
        let mut state = table.state()?;
        fresh.iter().for_each(|(record, (at, _))| state.offsets.raise(at, record.offset + 1));
        let mut writer = TableWriter::new(&table, table.schema().clone(), false)?;
        writer.write(&conform(&columns(), &arrays(&fresh)?, &table.columns()?, fresh.len())?, &[]).await?;
        let edit = Edit { added: writer.into_files().await?, state, ..Edit::default() };
        if table.commit_on_head(edit).await?.is_some() {
            return Ok(());
        }
        retries.after_conflict().await?;
        table.refresh().await?;
    }
}
