//! A flush: it stores dead letters, batches and offsets. During a backlog the next records are decoded meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::IngestContext;
use super::session::Ingest;
use crate::change::ChangeBatch;
use crate::config::DeadLetterTarget;
use crate::coordinator::{Coordinator, Flushed, Spans};
use crate::dead_letters::{BadRecords, Place, read_stored};
use crate::error::{Error, Result};
use crate::observe::{Activity, Dropped, metrics};
use crate::pipeline::exclusions::Storing;

/// One flush's work, which shares nothing with the decoding that goes on.
struct Flush {
    context: Arc<IngestContext>,
    coordinator: Coordinator,
    spans: Spans,
    topic_ids: BTreeMap<Arc<str>, String>,
    charged: usize,
    found_names: BTreeSet<String>,
    /// Prepared for an earlier flush.
    waiting: Vec<ChangeBatch>,
    early_letters: usize,
    /// Reading has failed, so to store what came before does not show that the table works.
    precedes_failure: bool,
}

impl Flush {
    /// librdkafka goes on at its old offset in a recreated topic, and the view may not have noticed yet.
    async fn check_topic_ids(&self) -> Result<()> {
        let process = &self.context.run.process;
        for (topic, id) in &self.topic_ids {
            // Hundreds of tables must not each wait for a broker that is known to be away.
            if let Some(cause) = &process.view().trouble {
                return Err(cause.clone());
            }
            match process.source.topic_id(topic).await {
                Some(now) if now == *id => {}
                Some(_) => return Err(Error::outage(format!("topic {topic} changed its id while it was being read"))),
                None => return Err(Error::outage(format!("Kafka does not confirm that topic {topic} still exists"))),
            }
        }
        Ok(())
    }

    /// How many different ones of these records the spans hold.
    fn count_passed(&self, places: impl Iterator<Item = Place>) -> usize {
        let is_passed = |(at, offset): &Place| {
            self.spans.get(at).is_some_and(|span| (span.from.unwrap_or(0)..span.to.unwrap_or(0)).contains(offset))
        };
        places.filter(is_passed).collect::<BTreeSet<_>>().len()
    }

    /// A command with other settings does not know of a table that is not created yet, and may have removed its letters.
    /// These batches must then not create it, since its offsets would be past changes that it lacks.
    async fn would_pass_removed_letters(&self, batches: &[ChangeBatch]) -> Result<bool> {
        let config = &self.context.run.process.config;
        let is_table = matches!(config.dead_letter_target, DeadLetterTarget::Table(_));
        if !is_table || self.coordinator.plan(batches).await?.is_none() {
            return Ok(false);
        }
        let stored = read_stored(config, &self.context.services.catalog).await?;
        Ok(self.count_passed(stored.into_iter().map(|letter| letter.place)) < self.early_letters)
    }

    async fn store_dead_letters(&self, bad_records: BadRecords) -> Result<()> {
        let (name, process, count) = (&self.context.run.name, &self.context.run.process, bad_records.len() as u64);
        let Some(dead_letters) = self.context.services.dead_letters.as_ref().filter(|_| count > 0) else {
            return Ok(());
        };
        dead_letters.store(bad_records).await?;
        metrics::dead_letters(name, count);
        self.context.services.has_new_dead_letters.store(true, Relaxed);
        process.states.warn(
            name,
            &format!("bad records went to the dead letters, in {}", dead_letters.destination()),
            count,
        );
        Ok(())
    }

    async fn store(&mut self, batches: Vec<ChangeBatch>, mut bad_records: BadRecords) -> Result<Flushed> {
        let context = self.context.clone();
        let writing = context.run.wait_for_permit(Activity::Ingest, context.run.process.budget.flushes.acquire()).await;
        self.check_topic_ids().await?;
        if context.must_discard() {
            return Ok(Flushed::Fenced);
        }
        // No commit fences the dead letters, and an erasure or a mask may have come since they were read.
        if bad_records.len() > 0 && self.coordinator.profile.is_some() && !self.coordinator.clone().refresh().await? {
            return Ok(Flushed::Fenced);
        }
        let prepared = self.coordinator.prepare(batches, &mut self.spans, &self.topic_ids)?;
        for (event, cause) in prepared.bad_records {
            bad_records.push_place(&event.at, event.offset, event.timestamp_ms, cause);
        }
        let has_early_letters = self.coordinator.profile.is_none() && self.early_letters > 0;
        if self.coordinator.profile.is_none() {
            self.early_letters +=
                self.count_passed(bad_records.iter().map(|(record, (at, _))| (at.clone(), record.offset)));
        }
        self.store_dead_letters(bad_records).await?;
        let batches: Vec<_> = std::mem::take(&mut self.waiting).into_iter().chain(prepared.batches).collect();
        if has_early_letters && self.would_pass_removed_letters(&batches).await? {
            return Ok(Flushed::Fenced);
        }
        let mut flushed = self.coordinator.flush(batches, prepared.losses, &mut self.spans, &self.topic_ids).await?;
        self.coordinator.record_names(std::mem::take(&mut self.found_names)).await?;
        if let (Flushed::Stored(_), Some(target)) = (&flushed, self.coordinator.target_mut()) {
            // A failure is ignored here, since maintenance meets it too and reports it.
            let _ = crate::maintain::bound_metadata(target).await;
        }
        self.coordinator.release_history(context.run.process.snapshot_bytes());
        drop(writing);
        if !self.precedes_failure {
            context.run.report_working(Activity::Ingest);
        }
        if matches!(flushed, Flushed::Stored(_) | Flushed::Waiting(_)) {
            let dropped = Dropped { filtered: prepared.filtered, replayed: 0 };
            context.run.process.states.count_dropped(&context.run.name, dropped);
        }
        let cached = match &mut flushed {
            Flushed::Fenced => return Ok(flushed),
            Flushed::Waiting(_) => return Ok(prepared.refusal.map_or(flushed, Flushed::Refused)),
            Flushed::Stored(cached) => cached.take(),
            Flushed::Refused(_) => None,
        };
        context.channels.flushes.fetch_add(1, Relaxed);
        if let Some(cached) = cached {
            context.cache_file(cached).await;
        }
        let appends = self.coordinator.profile.is_some() && !self.coordinator.has_changelog();
        let offsets = self.spans.iter().filter_map(|(at, span)| Some((at.clone(), span.from?))).collect();
        context.stored(self.coordinator.main(), appends, offsets);
        Ok(prepared.refusal.filter(|_| matches!(flushed, Flushed::Stored(_))).map_or(flushed, Flushed::Refused))
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        self.context.run.process.budget.charge(&mut self.charged, 0);
    }
}

impl Ingest<'_> {
    /// Stores all that was read. Returns false if it was dropped, because the stored offsets or the table have changed.
    pub async fn flush(&mut self) -> Result<bool> {
        self.flush_and(false).await
    }

    /// With `reads_on`, more is decoded meanwhile, and a bad record among it is left in `refusal`.
    pub async fn flush_and(&mut self, reads_on: bool) -> Result<bool> {
        let (context, process) = (self.context, &self.context.run.process);
        let mut batches = Vec::new();
        for decoder in self.decoders.values_mut() {
            let (decoded, warnings) = decoder.take()?;
            batches.extend(decoded);
            for (warning, count) in warnings.iter() {
                process.states.warn(&context.run.name, warning, *count);
            }
        }
        process.states.set_control(&context.run.name, !self.decoders.is_empty() && self.is_control());
        let moved = self.spans.values().any(|span| span.from != span.to);
        if self.is_control() || (!moved && batches.is_empty() && self.waiting.is_empty()) {
            // The commit that failed last may have landed after all, and left nothing to do.
            if context.run.lag() == 0 && self.refusal.is_none() {
                context.run.report_working(Activity::Ingest);
            }
            return Ok(true);
        }
        let storing = Storing {
            name: &context.run.name,
            settings: self.coordinator.settings(),
            batches: &batches,
            seen: self.decoders.values().flat_map(|decoder| decoder.source_columns()).cloned().collect(),
            checked: self.coordinator.checked_names(),
        };
        let found_names = self.context.services.exclusions.check(&storing, &process.view().topics).await?;
        let mut flush = Flush {
            found_names,
            precedes_failure: self.refusal.is_some(),
            waiting: std::mem::take(&mut self.waiting),
            early_letters: self.early_letters,
            context: context.clone(),
            coordinator: self.coordinator.clone(),
            spans: self.spans.clone(),
            topic_ids: self.topic_ids.clone(),
            charged: std::mem::take(&mut self.charged),
        };
        let bad_records = std::mem::take(&mut self.bad_records);
        let mut job =
            crate::cpu::spawn(async move { flush.store(batches, bad_records).await.map(|flushed| (flush, flushed)) });
        let (flush, flushed) = loop {
            let has_space = reads_on && self.refusal.is_none() && process.budget.may_read_ahead(self.charged);
            tokio::select! {
                biased;
                done = &mut job => break done??,
                delivery = self.inbox.receive(), if has_space => self.refusal = self.receive(delivery).await.err(),
            }
        };
        (self.coordinator, self.early_letters) = (flush.coordinator.clone(), flush.early_letters);
        for (own, stored) in self.spans.values_mut().zip(flush.spans.values()) {
            own.from = stored.from;
        }
        match flushed {
            Flushed::Fenced => Ok(false),
            Flushed::Refused(refusal) => Err(refusal),
            Flushed::Stored(_) => Ok(true),
            Flushed::Waiting(batches) => {
                self.waiting = batches;
                Ok(true)
            }
        }
    }
}
