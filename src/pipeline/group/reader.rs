//! Reads a transaction topic in a task of its own, so that it goes on while the group commits.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::identity::Group;
use crate::change::{Offset, Record, TopicPartition};
use crate::clock;
use crate::config::Shares;
use crate::decode::{BoundaryDecoder, Fault};
use crate::error::{Error, Result};
use crate::source::{Delivery, Inbox, Outbox};
use crate::transactions::{Log, SourceTables};

/// A pending transaction with its id, its counts and its entry in a hash table.
const BYTES_PER_TRANSACTION: usize = 300;
const MIN_PENDING: usize = 1024;

/// Whoever needs both locks takes `log` first.
#[derive(Default)]
pub struct Shared {
    log: Mutex<Log>,
    pub tables: Mutex<SourceTables>,
    pub failure: Mutex<Option<Error>>,
    is_paused: AtomicBool,
    pub has_room: Notify,
    pub has_read: Notify,
}

impl Shared {
    /// Whether the log has half as many transactions as there is room for.
    pub fn has_plenty(&self, group: &Group) -> bool {
        self.log().pending.len() >= max_pending(group) / 2
    }

    /// Whether nothing more is read until a point has taken some.
    pub fn is_full(&self, group: &Group) -> bool {
        self.is_paused.load(Relaxed) && self.has_plenty(group)
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tables(&self) -> MutexGuard<'_, SourceTables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reading ends when this is dropped.
pub struct Reader {
    group: Arc<Group>,
    outbox: Outbox,
    task: JoinHandle<()>,
}

fn partition_of(group: &Group) -> TopicPartition {
    TopicPartition { topic: group.topic.clone(), partition: 0 }
}

fn max_pending(group: &Group) -> usize {
    let config = &group.process.config;
    let bytes = Shares::of(config.memory_limit).transactions / 2 / config.transactions.topics.len();
    (bytes / BYTES_PER_TRANSACTION).max(MIN_PENDING)
}

impl Reader {
    /// From the log's next offset, and in a run that is meant to end up to `end`.
    pub fn start(group: &Arc<Group>, shared: &Arc<Shared>, end: Option<Offset>) -> Self {
        let (own, shared) = (group.clone(), shared.clone());
        let inbox = Inbox::new(group.process.budget.inbox_bytes(group.process.view().topics.len()));
        let (from, outbox) = (shared.log().read, inbox.outbox.clone());
        group.process.source.read(&partition_of(group), Some(from), &inbox.outbox);
        let task = crate::cpu::spawn(async move {
            let outcome = read(&own, &shared, inbox, end.unwrap_or(Offset::MAX)).await;
            *shared.failure.lock().unwrap_or_else(PoisonError::into_inner) = outcome.err();
            shared.has_read.notify_one();
        });
        Self { group: group.clone(), outbox, task }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.task.abort();
        self.group.process.source.stop(&partition_of(&self.group), &self.outbox);
    }
}

async fn read(group: &Group, shared: &Shared, mut inbox: Inbox, end: Offset) -> Result<()> {
    let mut decoder = BoundaryDecoder::new(group.process.config.registry.as_ref().map(|registry| registry.framing));
    while shared.log().read < end {
        // Each pause throws away what was prefetched, so it goes on only once there is room for much.
        shared.is_paused.store(shared.log().pending.len() >= max_pending(group), Relaxed);
        while shared.is_full(group) {
            shared.has_room.notified().await;
        }
        shared.is_paused.store(false, Relaxed);
        let chunk = match inbox.receive().await {
            Delivery::Chunk(chunk) => chunk,
            Delivery::Failed { cause, .. } => return Err(cause),
        };
        let (mut records, now_ms) = (chunk.records.unpack(), clock::now_ms());
        while let Some(record) = records.next_record().filter(|record| record.offset < end) {
            while let Err(fault) = decoder.decode(&record, |boundary| {
                let mut log = shared.log();
                log.add(record.offset, boundary, (record.timestamp_ms, now_ms), &mut shared.tables());
            }) {
                fetch_schema(group, &mut decoder, &record, fault).await?;
            }
        }
        shared.log().read = chunk.to.min(end);
        shared.has_read.notify_one();
    }
    Ok(())
}

/// Any other fault stops the group, since a transaction that is passed over would be torn.
async fn fetch_schema(group: &Group, decoder: &mut BoundaryDecoder, record: &Record<'_>, fault: Fault) -> Result<()> {
    let cause = match (fault, &group.services.registry) {
        (Fault::NeedsSchema(request), Some(registry)) => {
            decoder.learn(request, registry.fetch(request, &group.topic).await?.as_ref().map_err(String::as_str));
            return Ok(());
        }
        (Fault::Bad(cause) | Fault::Refused(cause) | Fault::Undecided(cause), _) => cause,
        _ => "it looks like Avro or Protobuf, and no schema registry is set; pass --schema-registry URL".to_owned(),
    };
    Err(partition_of(group).locate(Error::stop(cause), record.offset))
}
