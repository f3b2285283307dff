//! The queue from a source's thread to a table. Sending never blocks: the source stops reading while it is full.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Mutex, mpsc};

use crate::change::{ChangeBatch, Offset, PackedRecords, TopicPartition};
use crate::error::Error;

/// A source sends a partition's records in pieces of about this size.
pub const CHUNK_BYTES: usize = 256 << 10;

/// Batches, each list with the fingerprint of the decoder that made it.
pub type Decodings = Vec<(u64, Vec<ChangeBatch>)>;

/// All records of a partition from `from` up to `to`. A table that has since asked for another offset drops it.
pub struct Chunk {
    pub at: TopicPartition,
    pub from: Option<Offset>,
    pub to: Offset,
    pub records: Arc<PackedRecords>,
    /// For a chunk that several tables get: what they have decoded it to.
    pub decoded: Option<Arc<Mutex<Decodings>>>,
}

pub enum Delivery {
    Chunk(Chunk),
    /// The partition cannot be read from `from`.
    Failed {
        at: TopicPartition,
        from: Option<Offset>,
        cause: Error,
    },
}

impl Delivery {
    fn bytes(&self) -> usize {
        if let Self::Chunk(chunk) = self { chunk.records.memory_size() } else { 0 }
    }
}

/// The bytes in a group of inboxes.
pub struct Queued {
    bytes: AtomicUsize,
    limit: usize,
}

impl Queued {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicUsize::new(0), limit })
    }

    fn is_full(&self) -> bool {
        self.bytes.load(Relaxed) >= self.limit
    }
}

/// A delivery counts against its own inbox and against all of them, until it is received or dropped.
struct Charge(usize, [Arc<Queued>; 2]);

impl Drop for Charge {
    fn drop(&mut self) {
        for queued in self.1.iter() {
            queued.bytes.fetch_sub(self.0, Relaxed);
        }
    }
}

#[derive(Clone)]
pub struct Outbox {
    sender: mpsc::UnboundedSender<(Delivery, Charge)>,
    own: Arc<Queued>,
    all: Arc<Queued>,
}

pub struct Inbox {
    receiver: mpsc::UnboundedReceiver<(Delivery, Charge)>,
    pub outbox: Outbox,
}

impl PartialEq for Outbox {
    fn eq(&self, other: &Self) -> bool {
        self.sender.same_channel(&other.sender)
    }
}

impl Outbox {
    pub fn send(&self, delivery: Delivery) {
        let charge = Charge(delivery.bytes(), [self.own.clone(), self.all.clone()]);
        for queued in charge.1.iter() {
            queued.bytes.fetch_add(charge.0, Relaxed);
        }
        // A table that has stopped reads nothing more.
        let _ = self.sender.send((delivery, charge));
    }

    pub fn is_full(&self) -> bool {
        self.own.is_full() && !self.sender.is_closed()
    }

    /// Whether the process's inboxes together are full, so that nothing at all is to be read.
    pub fn are_all_full(&self) -> bool {
        self.all.is_full()
    }
}

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self::among(&Queued::new(usize::MAX), limit)
    }

    pub fn among(all: &Arc<Queued>, limit: usize) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { receiver, outbox: Outbox { sender, own: Queued::new(limit), all: all.clone() } }
    }

    pub fn bytes(&self) -> usize {
        self.outbox.own.bytes.load(Relaxed)
    }

    /// The deliveries that are waiting, up to about `bytes`.
    pub fn take(&mut self, bytes: usize) -> Vec<Delivery> {
        let (mut deliveries, mut taken) = (Vec::new(), 0);
        while taken < bytes
            && let Ok((delivery, _)) = self.receiver.try_recv()
        {
            taken += delivery.bytes();
            deliveries.push(delivery);
        }
        deliveries
    }

    pub async fn receive(&mut self) -> Delivery {
        // The inbox holds a sender itself, so the channel never closes.
        let Some((delivery, _)) = self.receiver.recv().await else { return std::future::pending().await };
        delivery
    }
}
