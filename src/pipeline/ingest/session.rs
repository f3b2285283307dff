//! One table's ingestion: records are decoded as they come, and flushed on the interval or on size.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::context::IngestContext;
use crate::change::{ChangeBatch, Offset, Record, TopicPartition};
use crate::coordinator::{Coordinator, Span, Spans};
use crate::dead_letters::{BadRecords, check_has_removed_letters};
use crate::decode::{Decoder, Fault};
use crate::error::{Error, Result};
use crate::observe::Activity;
use crate::source::{Chunk, Delivery, Inbox};

/// How often a table looks whether someone has rolled it back, rebuilt it or dropped it.
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A run that is meant to end waits this long for other workers to make a table, and then reads their partitions too.
const WAIT_FOR_OTHERS: Duration = Duration::from_secs(5);
/// For how long a schema that the registry lacked is taken to be missing, at most.
const MISS_HOLDS: Duration = Duration::from_secs(1);

pub enum End {
    /// All that was asked for is stored.
    Finished,
    /// What was read no longer fits what is stored: start again from the stored offsets.
    Restart,
}

/// One session of reading. It starts at the stored offsets, and ends when it fails or someone else changes them.
pub struct Ingest<'a> {
    pub context: &'a Arc<IngestContext>,
    pub topics: BTreeSet<Arc<str>>,
    pub coordinator: Coordinator,
    pub inbox: Inbox,
    pub decoders: BTreeMap<Arc<str>, Decoder>,
    pub spans: Spans,
    /// As they were before the first record was read.
    pub topic_ids: BTreeMap<Arc<str>, String>,
    /// Prepared batches that wait until a record shows the table's columns and key.
    pub waiting: Vec<ChangeBatch>,
    pub bad_records: BadRecords,
    /// How many dead letters it has stored while there was no table.
    pub early_letters: usize,
    /// When the decoders last forgot which schemas the registry lacks.
    pub misses_forgotten: Instant,
    /// Why reading has ended. The spans end at the record that caused it.
    pub refusal: Option<Error>,
    /// The bytes of this table that count against the process's limit.
    pub charged: usize,
    pub reads_all: bool,
    /// How many more deliveries are decoded on this thread alone.
    pub parallel_pause: usize,
}

impl<'a> Ingest<'a> {
    pub async fn open(context: &'a Arc<IngestContext>) -> Result<Self> {
        let (process, topics) = (&context.run.process, context.run.topics());
        let _loading = context.run.wait_for_permit(Activity::Ingest, process.budget.loads.acquire()).await;
        let mut coordinator =
            Coordinator::inspect(&process.config, &context.services.catalog, &context.run.name, &topics).await?;
        coordinator.main().map(check_has_removed_letters).transpose()?;
        coordinator
            .open(
                &*process.source,
                context.services.previous_sink.as_deref(),
                process.router.start_of(&context.run.name),
            )
            .await?;
        context.channels.is_open.store(true, Relaxed);
        coordinator.check_log(&*process.source).await?;
        coordinator.release_history(process.snapshot_bytes());
        let decoders = topics
            .iter()
            .map(|topic| Ok((topic.clone(), Decoder::new(coordinator.decoder_options()?))))
            .collect::<Result<_>>()?;
        let inbox_count = process.view().topics.len().max(process.router.table_count());
        let inbox = Inbox::among(&process.budget.inboxes, process.budget.inbox_bytes(inbox_count));
        Ok(Self {
            context,
            topics,
            coordinator,
            inbox,
            decoders,
            spans: Spans::new(),
            topic_ids: BTreeMap::new(),
            waiting: Vec::new(),
            bad_records: BadRecords::default(),
            early_letters: 0,
            misses_forgotten: Instant::now(),
            refusal: None,
            charged: 0,
            reads_all: false,
            parallel_pause: 0,
        })
    }

    pub async fn run(&mut self) -> Result<End> {
        let (context, process) = (self.context, &self.context.run.process);
        let (mut view, started) = (process.source.view(), Instant::now());
        // Tables flush at different moments, so that they do not all ask for memory and the catalog at once.
        let first_flush = process.config.commit_interval.mul_f64(0.5 + (crate::clock::random() % 500) as f64 / 1000.0);
        let (mut flush_at, mut checked) = (started + first_flush, started);
        context.channels.announce(self.coordinator.main());
        if !self.follow_view().await? {
            return Ok(End::Restart);
        }
        loop {
            // What came before a bad record is stored, so the table stops exactly there.
            if let Some(refusal) = self.refusal.clone() {
                return if self.flush().await? { Err(refusal) } else { Ok(End::Restart) };
            }
            let is_read = self.has_read_targets();
            if is_read
                || Instant::now() >= flush_at
                || process.budget.must_flush(self.charged)
                || context.run.stop.is_cancelled()
            {
                let is_idle =
                    self.spans.values().all(|span| span.from == span.to) || self.coordinator.profile.is_none();
                if (is_idle && is_read) || checked.elapsed() >= CHECK_EVERY {
                    checked = Instant::now();
                    if !self.still_fits().await? {
                        return Ok(End::Restart);
                    }
                }
                let is_catching_up = process.budget.must_flush(self.charged);
                // A run that is about to end will be maintained thoroughly then.
                context.channels.is_catching_up.store(is_catching_up || is_read, Relaxed);
                flush_at = Instant::now() + process.config.commit_interval;
                let reads_on = is_catching_up && !is_read && !context.run.stop.is_cancelled();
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
                if context.run.stop.is_cancelled() || (is_read && self.is_finished()?) {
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
            let is_held_up = process.budget.is_spent() && process.budget.flushes.available_permits() == 0;
            let pause = if is_read { Some(200) } else { is_held_up.then_some(20) };
            let wake_at = pause.map_or(flush_at, |ms| Instant::now() + Duration::from_millis(ms));
            tokio::select! {
                biased;
                () = context.run.stop.cancelled() => {}
                Ok(()) = view.changed() => if !self.follow_view().await? { return Ok(End::Restart) },
                delivery = self.inbox.receive(), if !is_held_up => self.refusal = self.receive(delivery).await.err(),
                () = tokio::time::sleep_until(wake_at) => {}
            }
        }
    }

    /// In a run that is meant to end: whether our partitions are read as far as it goes.
    fn has_read_targets(&self) -> bool {
        let Some(targets) = &self.context.run.targets else { return false };
        self.is_control() || self.spans.iter().all(|(at, span)| span.to >= targets.get(at))
    }

    pub fn is_control(&self) -> bool {
        self.decoders.values().all(Decoder::is_control)
    }

    fn is_finished(&self) -> Result<bool> {
        let mut reached = self.coordinator.stored()?.offsets;
        if self.coordinator.profile.is_none() {
            for (at, to) in self.spans.iter().filter_map(|(at, span)| Some((at, span.to?))) {
                reached.raise(at, to);
            }
        }
        Ok(self.is_control() || self.context.run.targets.as_ref().is_some_and(|targets| reached.covers(targets)))
    }

    async fn still_fits(&mut self) -> Result<bool> {
        if self.is_control() {
            return Ok(true);
        }
        let epoch = self.coordinator.stored()?.epoch;
        let loading =
            self.context.run.wait_for_permit(Activity::Ingest, self.context.run.process.budget.loads.acquire()).await;
        let fits = self.coordinator.refresh().await?;
        self.coordinator.release_history(self.context.run.process.snapshot_bytes());
        drop(loading);
        let stored = self.coordinator.stored()?;
        Ok(fits && stored.epoch == epoch && self.spans.iter().all(|(at, span)| stored.offsets.get(at) == span.from))
    }

    /// Its topics, and for a worker also the listed ones that it has read before and that were gone at the start.
    async fn expected_topics(&self) -> BTreeSet<Arc<str>> {
        let (run, mut gone) = (&self.context.run, BTreeSet::<Arc<str>>::new());
        let earlier = self.coordinator.profile.iter().flat_map(|profile| &profile.topics);
        for topic in earlier.filter(|topic| run.targets.is_none() && !self.topics.contains(topic.as_str())) {
            if run.process.config.listed_topics().contains(topic) {
                gone.insert(topic.as_str().into());
            }
        }
        // For a moment after a reload, the view lacks the topics that the new settings add.
        let asked = gone.clone();
        if !gone.is_empty()
            && let Ok(now) = run.process.source.current_topics(Arc::new(move |topic| asked.contains(topic))).await
        {
            gone.retain(|topic| !now.contains_key(topic));
        }
        &self.topics | &gone
    }

    /// Follows the group's assignment. Returns false where the table must start again.
    async fn follow_view(&mut self) -> Result<bool> {
        let (process, view) = (&self.context.run.process, self.context.run.process.view());
        let trouble = match &view.trouble {
            None => view.stall(&self.expected_topics().await).filter(|_| !self.is_control()),
            trouble => trouble.clone(),
        };
        if let Some(cause) = &trouble {
            process.states.stuck(&self.context.run.name, Activity::Consume, cause);
        }
        for (name, id) in self.topics.iter().filter_map(|name| Some((name, view.topics.get(name)?.id.as_ref()?))) {
            self.topic_ids.entry(name.clone()).or_insert_with(|| id.clone());
        }
        let epoch = self.coordinator.stored()?.epoch;
        self.coordinator.check_log(&*process.source).await?;
        // This follows the check, since a topic that is back may be another one.
        if trouble.is_none() {
            self.context.run.report_working(Activity::Consume);
        }
        if self.context.run.topics() != self.topics || self.coordinator.stored()?.epoch != epoch {
            return self.flush().await.map(|_| false);
        }
        let ours: BTreeSet<TopicPartition> = view
            .partitions(&self.topics)
            .map(|(at, _)| at)
            .filter(|at| self.reads_all || view.owned.contains(at))
            .collect();
        // A revoked partition is flushed. Its new owner either starts after that commit, or fails the offset check and
        // starts again.
        if self.spans.keys().any(|at| !ours.contains(at)) && !self.flush().await? {
            return Ok(false);
        }
        for (at, _) in self.spans.extract_if(.., |at, _| !ours.contains(at)) {
            process.source.stop(&at, &self.inbox.outbox);
        }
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
            self.context.run.acknowledge(&stored.iter().filter(|(at, _)| new.contains(at)).collect());
        }
        for at in new {
            let (from, held) =
                (stored.get(&at), view.topics.get(&at.topic).and_then(|topic| topic.partitions.get(&at.partition)));
            // An empty partition gets an offset too: without one, records that came and expired there would go
            // unnoticed.
            let to = from.or(held.filter(|held| held.is_empty()).map(|held| held.end));
            process.source.read(&at, to, &self.inbox.outbox);
            self.context.run.has_read(&at, to.or(held.map(|held| held.start)).unwrap_or(0));
            self.spans.insert(at, Span { from, to });
        }
        Ok(true)
    }

    /// After an error, the spans end at the record that caused it.
    pub async fn decode(&mut self, delivery: &Delivery) -> Result<()> {
        if self.misses_forgotten.elapsed() >= MISS_HOLDS {
            self.decoders.values_mut().for_each(Decoder::forget_missing_schemas);
            self.misses_forgotten = Instant::now();
        }
        let expects = |at: &TopicPartition, from| self.spans.get(at).is_some_and(|span| span.to == from);
        match delivery {
            Delivery::Chunk(chunk) if expects(&chunk.at, chunk.from) => self.decode_or_share(chunk).await,
            Delivery::Failed { at, from, cause } if expects(at, *from) => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    /// The offset up to which the chunk's records are wanted.
    pub fn end_of(&self, chunk: &Chunk) -> Offset {
        self.context.services.limit.as_ref().map_or(chunk.to, |limit| limit.get(&chunk.at).unwrap_or(0).min(chunk.to))
    }

    pub async fn decode_chunk(&mut self, chunk: &Chunk) -> Result<()> {
        self.decode_chunk_from(chunk, 0).await
    }

    /// The first `done` records are decoded already.
    pub async fn decode_chunk_from(&mut self, chunk: &Chunk, done: usize) -> Result<()> {
        let (process, end) = (&self.context.run.process, self.end_of(chunk));
        let (mut reached, mut outcome) = (end.max(chunk.from.unwrap_or(0)), Ok(()));
        if end < chunk.to {
            process.source.stop(&chunk.at, &self.inbox.outbox);
        }
        let mut records = chunk.records.unpack();
        for _ in 0..done {
            records.next_record();
        }
        while let Some(record) = records.next_record().filter(|record| record.offset < end) {
            let Some(decoder) = self.decoders.get_mut(&chunk.at.topic) else { break };
            let fault = match decoder.decode(&chunk.at, &record) {
                Ok(()) => continue,
                Err(fault) => fault,
            };
            let refusal = match self.handle_fault(&chunk.at, &record, fault).await {
                Ok(()) => continue,
                Err(refusal) => refusal,
            };
            (reached, outcome) = (record.offset, Err(chunk.at.locate(refusal, record.offset)));
            break;
        }
        self.note_read(chunk, reached);
        outcome
    }

    pub fn note_read(&mut self, chunk: &Chunk, reached: Offset) {
        self.spans.entry(chunk.at.clone()).and_modify(|span| span.to = Some(reached));
        self.context.run.has_read(&chunk.at, reached);
        if let Some(check) = &self.context.services.letter_check {
            check.compare(&chunk.at, (chunk.from.unwrap_or(0), reached), &chunk.records);
        }
        self.context.services.records.fetch_add(chunk.records.len() as u64, Relaxed);
        crate::observe::metrics::read(&self.context.run.name, &chunk.records);
        let buffered = self.decoders.values().map(Decoder::memory_size).sum::<usize>() + self.bad_records.memory_size();
        self.context.run.process.budget.charge(&mut self.charged, buffered);
    }

    /// Deals with a record that did not decode at once: by fetching its schemas, or as a dead letter.
    async fn handle_fault(&mut self, at: &TopicPartition, record: &Record<'_>, mut fault: Fault) -> Result<()> {
        let Some(decoder) = self.decoders.get_mut(&at.topic) else { return Ok(()) };
        while let Fault::NeedsSchema(request) = fault {
            let Some(registry) = &self.context.services.registry else {
                // On a topic that has been JSON so far this is junk; otherwise the setting is missing, and no record is
                // at fault.
                if decoder.has_decoded() {
                    break;
                }
                return Err(Error::bad_setting(format!(
                    "it looks like Avro or Protobuf with {}, and no schema registry is set; pass --schema-registry URL",
                    request.id
                )));
            };
            decoder.learn(request, registry.fetch(request, &at.topic).await?.as_ref().map_err(String::as_str));
            match decoder.decode(at, record) {
                Ok(()) => return Ok(()),
                Err(next) => fault = next,
            }
        }
        let cause = match fault {
            Fault::Bad(cause) => cause,
            Fault::Undecided(cause) => return Err(Error::stop(cause)),
            Fault::Refused(cause) => return Err(Error::bad_setting(cause)),
            _ => "it is not JSON; if it is Avro, pass --schema-registry URL".to_owned(),
        };
        if self.context.services.dead_letters.is_none() {
            return Err(Error::stop(format!(
                "{cause}. With errors.tolerance = \"all\" such records go to the dead letters, and the table goes on"
            )));
        }
        while let Some((request, registry)) = decoder.skip(at, record).zip(self.context.services.registry.as_ref()) {
            decoder.learn(request, registry.fetch(request, &at.topic).await?.as_ref().map_err(String::as_str));
        }
        let hides_values = self.coordinator.settings().hides_values() || self.coordinator.has_erasures();
        match hides_values || self.context.run.process.config.hides_values_of(&at.topic) {
            true => self.bad_records.push_place(at, record.offset, record.timestamp_ms, cause),
            false => self.bad_records.push(at, record, cause),
        }
        Ok(())
    }
}

impl Drop for Ingest<'_> {
    fn drop(&mut self) {
        for at in self.spans.keys() {
            self.context.run.process.source.stop(at, &self.inbox.outbox);
        }
        self.context.run.process.budget.charge(&mut self.charged, 0);
    }
}
