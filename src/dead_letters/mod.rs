//! Stores records that cannot be decoded, with their cause, in an Iceberg table or a Kafka topic.
//!
//! It touches the catalog and storage, or produces to Kafka. `store` returns only once the records are durable, so
//! their offsets may be committed after it. After a crash the table still has each record once, while the topic may get
//! it again. For a table that leaves columns out or masks them, no key, value or header is stored.

mod dump;
mod records;
mod recreated;
mod stored;
mod table;
mod topic;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rdkafka::producer::BaseProducer;
use tokio::sync::Mutex;

pub use self::dump::write_dump;
pub use self::records::BadRecords;
pub use self::recreated::LetterCheck;
pub use self::stored::{DeadLetter, Place, load as load_table, read_stored, remove_stored};
use self::table::append;
use self::topic::produce;
use crate::catalog::Catalog;
use crate::config::{Config, DeadLetterTarget, TableName, TableSettings};
use crate::error::{Error, Result};
use crate::source::{Context, KafkaClient};
use crate::table::{Table, profile};

/// Records whose changes a table lacks, each with the cause.
pub type Failures = BTreeMap<Place, String>;

/// Fails for a table that has gone back to before a replay or a rebuild which removed letters. Its offsets may be past
/// those records, so nothing would bring their changes again.
pub fn check_has_removed_letters(main: &Table) -> Result<()> {
    let Some(epoch) = main.property::<u32>(profile::LETTERS_EPOCH) else { return Ok(()) };
    if main.state()?.epoch >= epoch {
        return Ok(());
    }
    Err(Error::stop(format!(
        "it was rolled back to before a replay of dead letters, or that ran on another branch, so it may lack their \
         changes; roll it forward, or run `frazil rebuild`, or remove the table property {} to do without them",
        profile::LETTERS_EPOCH
    )))
}

/// Fails if the letter of one of these records is gone. A commit that lacks their changes must leave a way back.
pub async fn check_are_stored(config: &Config, catalog: &Arc<dyn Catalog>, lacking: &Failures) -> Result<()> {
    if lacking.is_empty() || matches!(config.dead_letter_target, DeadLetterTarget::Topic(_)) {
        return Ok(());
    }
    let stored: BTreeSet<Place> = read_stored(config, catalog).await?.into_iter().map(|letter| letter.place).collect();
    if lacking.keys().all(|place| stored.contains(place)) {
        return Ok(());
    }
    Err(Error::stop("some of its dead letters were removed meanwhile; run the command again"))
}

pub struct DeadLetters {
    destination: Destination,
    noted: Option<Arc<Mutex<Failures>>>,
}

enum Destination {
    Table { catalog: Arc<dyn Catalog>, name: TableName, settings: Arc<TableSettings>, lock: Mutex<()> },
    Topic { producer: Arc<Mutex<Arc<BaseProducer<Context>>>>, topic: String, connector: String },
}

impl DeadLetters {
    pub fn new(config: &Config, catalog: &Arc<dyn Catalog>) -> Result<Option<Self>> {
        let destination = match &config.dead_letters {
            None => None,
            Some(DeadLetterTarget::Table(name)) => Some(Destination::Table {
                catalog: catalog.clone(),
                name: name.clone(),
                settings: config.settings_of(name).for_internal_table(),
                lock: Mutex::default(),
            }),
            Some(DeadLetterTarget::Topic(topic)) => {
                let forced = [
                    ("enable.idempotence", "true"),
                    ("message.timeout.ms", "30000"),
                    ("message.max.bytes", "1000000000"),
                    ("queue.buffering.max.messages", "0"),
                ];
                let producer = KafkaClient::new(&config.kafka)?.create(&[], &forced)?;
                Some(Destination::Topic {
                    producer: Arc::new(Mutex::new(producer)),
                    topic: topic.clone(),
                    connector: config.group(),
                })
            }
        };
        Ok(destination.map(|destination| Self { destination, noted: None }))
    }

    /// Also notes each record in `failures`, even one that is stored already.
    pub fn noting_in(self, failures: &Arc<Mutex<Failures>>) -> Self {
        Self { noted: Some(failures.clone()), ..self }
    }

    pub fn destination(&self) -> String {
        match &self.destination {
            Destination::Table { name, .. } => format!("table {name}"),
            Destination::Topic { topic, .. } => format!("topic {topic}"),
        }
    }

    /// Returns once the records are durable.
    pub async fn store(&self, bad_records: BadRecords) -> Result<()> {
        if let Some(noted) = &self.noted {
            let mut noted = noted.lock().await;
            for (record, (at, cause)) in bad_records.iter() {
                noted.insert((at.clone(), record.offset), cause.clone());
            }
        }
        let stored = match &self.destination {
            Destination::Table { catalog, name, settings, lock } => {
                let _guard = lock.lock().await;
                append(catalog, name, settings, &bad_records).await
            }
            Destination::Topic { producer, topic, connector } => {
                let (producer, topic, connector) =
                    (producer.clone().lock_owned().await, topic.clone(), connector.clone());
                tokio::task::spawn_blocking(move || produce(&producer, &topic, &connector, &bad_records)).await?
            }
        };
        stored.map_err(|error| error.at(format!("the dead letters' {}", self.destination())))
    }
}
