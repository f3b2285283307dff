//! One table's ingestion: records are decoded as they come, and flushed on the interval or on size.

mod flush;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::table::TableTask;
use crate::change::{ChangeBatch, Record, TopicPartition};
use crate::coordinator::{Coordinator, Span, Spans};
use crate::decode::{Decoder, Fault};
use crate::error::{Error, Result};
use crate::observe::Activity;
use crate::source::{Chunk, Delivery, Inbox, Letters};

/// How often a table looks whether someone has rolled it back, rebuilt it or dropped it.
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A run that is meant to end waits this long for other workers to make a table, and then reads their partitions too.
const WAIT_FOR_OTHERS: Duration = Duration::from_secs(5);

pub enum End {
    /// All that was asked for is stored.
    Finished,
    /// What was read no longer fits what is stored: start again from the stored offsets.
    Restart,
}

/// Lives from one load of the stored offsets until they stop being the ones that it read from.
pub struct Ingest<'a> {
    task: &'a Arc<TableTask>,
    topics: BTreeSet<Arc<str>>,
    coordinator: Coordinator,
    inbox: Inbox,
    decoders: BTreeMap<Arc<str>, Decoder>,
    spans: Spans,
    /// As they were before the first record was read.
    topic_ids: BTreeMap<Arc<str>, String>,
    /// Decoded, and waiting for a record that says what the table is.
    waiting: Vec<ChangeBatch>,
    letters: Letters,
    /// Why reading has ended. The spans end at the record that caused it.
    refusal: Option<Error>,
    /// The bytes of this table that count against the process's limit.
    charged: usize,
    reads_all: bool,
}

impl<'a> Ingest<'a> {
    pub async fn open(task: &'a Arc<TableTask>) -> Result<Self> {
        let (shared, topics) = (&task.shared, task.topics());
        let _loading = task.wait_for_turn(Activity::Ingest, shared.loads.acquire()).await;
        let mut coordinator =
            Coordinator::open(&shared.config, &shared.catalog, &*shared.source, &task.name, &topics).await?;
        task.is_open.store(true, Relaxed);
        coordinator.check_log(&*shared.source).await?;
        coordinator.rest(shared.snapshot_bytes());
        let decoders = topics
            .iter()
            .map(|topic| Ok((topic.clone(), Decoder::new(coordinator.decoder_options()?))))
            .collect::<Result<_>>()?;
        let inbox = Inbox::among(&shared.budget.inboxes, shared.budget.inbox_bytes(shared.view().topics.len()));
        Ok(Self {
            task,
            topics,
            coordinator,
            inbox,
            decoders,
            spans: Spans::new(),
            topic_ids: BTreeMap::new(),
            waiting: Vec::new(),
            letters: Letters::default(),
            refusal: None,
            charged: 0,
            reads_all: false,
        })
    }

    pub async fn run(&mut self) -> Result<End> {
        let (task, shared) = (self.task, &self.task.shared);
        let (mut view, started) = (shared.source.view(), Instant::now());
        // Tables flush at different moments, so that they do not all ask for memory and the catalog at once.
        let first_flush = shared.config.commit_interval.mul_f64(0.5 + (crate::clock::random() % 500) as f64 / 1000.0);
        let (mut flush_at, mut checked) = (started + first_flush, started);
        task.opened(self.coordinator.main());
        if !self.follow_view().await? {
            return Ok(End::Restart);
        }
        loop {
            // What came before a bad record is stored, so the table stops exactly there.
            if let Some(refusal) = self.refusal.take() {
                return if self.flush().await? { Err(refusal) } else { Ok(End::Restart) };
            }
            let is_read = self.has_read_targets();
            if is_read
                || Instant::now() >= flush_at
                || shared.budget.must_flush(self.charged)
                || task.stop.is_cancelled()
            {
                let is_idle =
                    self.spans.values().all(|span| span.from == span.to) || self.coordinator.profile.is_none();
                if (is_idle && is_read) || checked.elapsed() >= CHECK_EVERY {
                    checked = Instant::now();
                    if !self.still_fits().await? {
                        return Ok(End::Restart);
                    }
                }
                let is_catching_up = shared.budget.must_flush(self.charged);
                // A run that is about to end will be maintained thoroughly then.
                task.is_catching_up.store(is_catching_up || is_read, Relaxed);
                flush_at = Instant::now() + shared.config.commit_interval;
                let reads_on = is_catching_up && !is_read && !task.stop.is_cancelled();
                if !self.flush_and(reads_on).await? {
                    return Ok(End::Restart);
                }
                // Records that came during the flush may have brought the end, or filled the next one.
                if reads_on {
                    let has_changed = self.refusal.is_none() && view.borrow_and_update().has_changed();
                    if has_changed && !self.follow_view().await? {
                        return Ok(End::Restart);
                    }
                    continue;
                }
                if task.stop.is_cancelled() || (is_read && self.is_finished()?) {
                    return Ok(End::Finished);
                }
                if is_read
                    && self.coordinator.profile.is_none()
                    && started.elapsed() >= WAIT_FOR_OTHERS
                    && !std::mem::replace(&mut self.reads_all, true)
                {
                    view.mark_changed();
                }
            }
            // While the store is behind, more decoding would only take memory.
            let is_held_up = shared.budget.is_spent() && shared.flushes.available_permits() == 0;
            let pause = if is_read { Some(200) } else { is_held_up.then_some(20) };
            let wake_at = pause.map_or(flush_at, |ms| Instant::now() + Duration::from_millis(ms));
            tokio::select! {
                biased;
                () = task.stop.cancelled() => {}
                Ok(()) = view.changed() => if !self.follow_view().await? { return Ok(End::Restart) },
                delivery = self.inbox.receive(), if !is_held_up => self.refusal = self.receive(delivery).await.err(),
                () = tokio::time::sleep_until(wake_at) => {}
            }
        }
    }

    /// In a run that is meant to end: whether our partitions are read as far as it goes.
    fn has_read_targets(&self) -> bool {
        let Some(targets) = &self.task.targets else { return false };
        self.is_control() || self.spans.iter().all(|(at, span)| span.to >= targets.get(at))
    }

    fn is_control(&self) -> bool {
        self.decoders.values().all(Decoder::is_control)
    }

    fn is_finished(&self) -> Result<bool> {
        let mut reached = self.coordinator.stored()?.offsets;
        if self.coordinator.profile.is_none() {
            self.spans.iter().filter_map(|(at, span)| Some((at, span.to?))).for_each(|(at, to)| reached.raise(at, to));
        }
        Ok(self.is_control() || self.task.targets.as_ref().is_some_and(|targets| reached.covers(targets)))
    }

    async fn still_fits(&mut self) -> Result<bool> {
        if self.is_control() {
            return Ok(true);
        }
        let epoch = self.coordinator.stored()?.epoch;
        let loading = self.task.wait_for_turn(Activity::Ingest, self.task.shared.loads.acquire()).await;
        let fits = self.coordinator.refresh().await?;
        self.coordinator.rest(self.task.shared.snapshot_bytes());
        drop(loading);
        let stored = self.coordinator.stored()?;
        Ok(fits && stored.epoch == epoch && self.spans.iter().all(|(at, span)| stored.offsets.get(at) == span.from))
    }

    /// Follows the group's assignment. Returns false where the table must start again.
    async fn follow_view(&mut self) -> Result<bool> {
        let (shared, view) = (&self.task.shared, self.task.shared.view());
        match &view.trouble {
            Some(cause) => shared.board.stuck(&self.task.name, Activity::Consume, cause),
            None => shared.board.working(&self.task.name, Activity::Consume),
        }
        for (name, id) in self.topics.iter().filter_map(|name| Some((name, view.topics.get(name)?.id.as_ref()?))) {
            self.topic_ids.entry(name.clone()).or_insert_with(|| id.clone());
        }
        let epoch = self.coordinator.stored()?.epoch;
        self.coordinator.check_log(&*shared.source).await?;
        if self.task.topics() != self.topics || self.coordinator.stored()?.epoch != epoch {
            return self.flush().await.map(|_| false);
        }
        let ours: BTreeSet<TopicPartition> = view
            .partitions(&self.topics)
            .map(|(at, _)| at)
            .filter(|at| self.reads_all || view.owned.contains(at))
            .collect();
        // A revoked partition is flushed: its new owner then either starts after that, or meets the fence.
        if self.spans.keys().any(|at| !ours.contains(at)) && !self.flush().await? {
            return Ok(false);
        }
        self.spans.extract_if(.., |at, _| !ours.contains(at)).for_each(|(at, _)| shared.source.stop(&at));
        if self.waiting.iter().flat_map(|batch| &batch.events).any(|event| !ours.contains(&event.at)) {
            return Ok(false);
        }
        let new: Vec<TopicPartition> = ours.into_iter().filter(|at| !self.spans.contains_key(at)).collect();
        if !new.is_empty() && !self.still_fits().await? {
            return Ok(false);
        }
        let stored = self.coordinator.stored()?.offsets;
        if self.coordinator.profile.is_some() {
            // A crash may have come between the last commit and its acknowledgement.
            shared.source.acknowledge(stored.iter().filter(|(at, _)| new.contains(at)).collect());
        }
        for at in new {
            let (from, held) =
                (stored.get(&at), view.topics.get(&at.topic).and_then(|topic| topic.partitions.get(&at.partition)));
            // An empty partition gets an offset too: without one, records that came and expired there would go unnoticed.
            let to = from.or(held.filter(|held| held.is_empty()).map(|held| held.end));
            shared.source.read(&at, to, &self.inbox.outbox);
            self.task.has_read(&at, to.or(held.map(|held| held.start)).unwrap_or(0));
            self.spans.insert(at, Span { from, to });
        }
        Ok(true)
    }

    /// After an error, the spans end at the record that caused it.
    async fn receive(&mut self, delivery: Delivery) -> Result<()> {
        let expects = |at: &TopicPartition, from| self.spans.get(at).is_some_and(|span| span.to == from);
        match delivery {
            Delivery::Chunk(chunk) if expects(&chunk.at, chunk.from) => self.decode(&chunk).await,
            Delivery::Failed { at, from, cause } if expects(&at, from) => Err(cause),
            _ => Ok(()),
        }
    }

    async fn decode(&mut self, chunk: &Chunk) -> Result<()> {
        let shared = &self.task.shared;
        let end = shared.limit.as_ref().map_or(chunk.to, |limit| limit.get(&chunk.at).unwrap_or(0).min(chunk.to));
        let (mut reached, mut outcome) = (end.max(chunk.from.unwrap_or(0)), Ok(()));
        if end < chunk.to {
            shared.source.stop(&chunk.at);
        }
        let mut records = chunk.records.unpack();
        while let Some(record) = records.next_record().filter(|record| record.offset < end) {
            let Some(decoder) = self.decoders.get_mut(&chunk.at.topic) else { break };
            let fault = match decoder.decode(&chunk.at, &record) {
                Ok(()) => continue,
                Err(fault) => fault,
            };
            let refusal = match self.settle(&chunk.at, &record, fault).await {
                Ok(()) => continue,
                Err(refusal) => refusal,
            };
            (reached, outcome) = (record.offset, Err(refusal.at(format!("{} offset {}", chunk.at, record.offset))));
            break;
        }
        self.spans.entry(chunk.at.clone()).and_modify(|span| span.to = Some(reached));
        self.task.has_read(&chunk.at, reached);
        shared.records.fetch_add(chunk.records.len() as u64, Relaxed);
        crate::observe::metrics::read(&self.task.name, &chunk.records);
        let buffered = self.decoders.values().map(Decoder::memory_size).sum::<usize>() + self.letters.memory_size();
        shared.budget.charge(&mut self.charged, buffered);
        outcome
    }

    /// Deals with a record that did not decode at once: by fetching its schemas, or as a dead letter.
    async fn settle(&mut self, at: &TopicPartition, record: &Record<'_>, mut fault: Fault) -> Result<()> {
        let shared = &self.task.shared;
        let Some(decoder) = self.decoders.get_mut(&at.topic) else { return Ok(()) };
        while let Fault::NeedsSchema(id) = fault {
            let Some(registry) = &shared.registry else {
                // On a topic that has been JSON so far this is junk; otherwise the setting is missing, and no record is at fault.
                if decoder.has_decoded() {
                    break;
                }
                return Err(Error::usage(format!(
                    "it looks like Avro with {id}, and no schema registry is set; pass --schema-registry URL"
                )));
            };
            decoder.learn(id, registry.fetch(id).await?.as_ref().map_err(String::as_str));
            match decoder.decode(at, record) {
                Ok(()) => return Ok(()),
                Err(next) => fault = next,
            }
        }
        let cause = match fault {
            Fault::Bad(cause) => cause,
            Fault::Refused(cause) => return Err(Error::usage(cause)),
            _ => "it is not JSON; if it is Avro, pass --schema-registry URL".to_owned(),
        };
        if shared.dead_letters.is_none() {
            return Err(Error::stop(format!(
                "{cause}. With errors.tolerance = \"all\" such records go to the dead letters, and the table goes on"
            )));
        }
        self.letters.push(at, record, cause, self.coordinator.settings());
        Ok(())
    }
}

impl Drop for Ingest<'_> {
    fn drop(&mut self) {
        self.spans.keys().for_each(|at| self.task.shared.source.stop(at));
        self.task.shared.budget.charge(&mut self.charged, 0);
    }
}
