//! A flush: dead letters, batches and offsets go to the store. During a backlog the next records are decoded meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Ingest;
use crate::change::ChangeBatch;
use crate::config::Mode;
use crate::coordinator::{Coordinator, Flushed, Spans};
use crate::error::{Error, Result};
use crate::materialize::placeholder_warning;
use crate::observe::{Activity, metrics};
use crate::pipeline::Storing;
use crate::pipeline::table::TableTask;
use crate::source::Letters;

/// One flush's work, which shares nothing with the decoding that goes on.
struct Flush {
    task: Arc<TableTask>,
    coordinator: Coordinator,
    spans: Spans,
    topic_ids: BTreeMap<Arc<str>, String>,
    charged: usize,
    found_exclusions: BTreeSet<String>,
}

impl Flush {
    /// librdkafka goes on at its old offset in a recreated topic, and the view may not have noticed yet.
    async fn check_topic_ids(&self) -> Result<()> {
        let shared = &self.task.shared;
        for (topic, id) in &self.topic_ids {
            // Hundreds of tables must not each wait for a broker that is known to be away.
            if let Some(cause) = &shared.view().trouble {
                return Err(cause.clone());
            }
            match shared.source.topic_id(topic).await {
                Some(now) if now == *id => {}
                Some(_) => return Err(Error::outage(format!("topic {topic} changed its id while it was being read"))),
                None => return Err(Error::outage(format!("Kafka does not confirm that topic {topic} still exists"))),
            }
        }
        Ok(())
    }

    async fn store_letters(&self, letters: Letters) -> Result<()> {
        let (name, shared, count) = (&self.task.name, &self.task.shared, letters.len() as u64);
        let Some(dead_letters) = shared.dead_letters.as_ref().filter(|_| count > 0) else { return Ok(()) };
        dead_letters.store(letters).await?;
        metrics::dead_letters(name, count);
        shared.has_new_letters.store(true, Relaxed);
        shared.board.warn(
            name,
            &format!("bad records went to the dead letters, in {}", dead_letters.destination()),
            count,
        );
        Ok(())
    }

    async fn store(&mut self, batches: Vec<ChangeBatch>, letters: Letters) -> Result<Flushed> {
        let task = self.task.clone();
        let writing = task.wait_for_turn(Activity::Ingest, task.shared.flushes.acquire()).await;
        self.check_topic_ids().await?;
        self.store_letters(letters).await?;
        let mut placeholders: BTreeMap<String, u64> = BTreeMap::new();
        for column in batches.iter().flat_map(|batch| &batch.events).flat_map(|event| event.unavailable()) {
            *placeholders.entry(column.clone()).or_default() += 1;
        }
        let mut flushed = self.coordinator.flush(batches, &mut self.spans, &self.topic_ids).await?;
        self.coordinator.record_exclusions(std::mem::take(&mut self.found_exclusions)).await?;
        if let (Flushed::Stored(_), Some(target)) = (&flushed, self.coordinator.target_mut()) {
            // Maintenance meets the same failure, and reports it.
            let _ = crate::maintain::bound_metadata(target).await;
        }
        self.coordinator.rest(task.shared.snapshot_bytes());
        drop(writing);
        task.shared.board.working(&task.name, Activity::Ingest);
        let fresh = match &mut flushed {
            Flushed::Fenced | Flushed::Waiting(_) => return Ok(flushed),
            Flushed::Stored(fresh) => fresh.take(),
            Flushed::Refused(_) => None,
        };
        task.flushes.fetch_add(1, Relaxed);
        if let Some(fresh) = fresh {
            task.hand_over(fresh).await;
        }
        let appends = self.coordinator.profile.as_ref().is_some_and(|profile| profile.mode == Mode::Append);
        for (column, count) in placeholders.iter().filter(|_| appends) {
            task.shared.board.warn(&task.name, &placeholder_warning(column), *count);
        }
        let offsets = self.spans.iter().filter_map(|(at, span)| Some((at.clone(), span.from?))).collect();
        task.stored(self.coordinator.main(), appends, offsets);
        Ok(flushed)
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        self.task.shared.budget.charge(&mut self.charged, 0);
    }
}

impl Ingest<'_> {
    /// Stores all that was read. Returns false where the fence held the work back.
    pub(super) async fn flush(&mut self) -> Result<bool> {
        self.flush_and(false).await
    }

    /// With `reads_on`, more is decoded meanwhile, and a bad record among it is left in `refusal`.
    pub(super) async fn flush_and(&mut self, reads_on: bool) -> Result<bool> {
        let (task, shared) = (self.task, &self.task.shared);
        let mut batches = std::mem::take(&mut self.waiting);
        for decoder in self.decoders.values_mut() {
            let (decoded, warnings) = decoder.take()?;
            batches.extend(decoded);
            warnings.iter().for_each(|(warning, count)| shared.board.warn(&task.name, warning, *count));
        }
        let moved = self.spans.values().any(|span| span.from != span.to);
        if self.is_control() || (!moved && batches.is_empty()) {
            // The commit that failed last may have landed after all, and left nothing to do.
            if task.lag() == 0 {
                shared.board.working(&task.name, Activity::Ingest);
            }
            return Ok(true);
        }
        let storing = Storing {
            name: &task.name,
            settings: self.coordinator.settings(),
            batches: &batches,
            seen: self.decoders.values().flat_map(|decoder| decoder.source_columns()).cloned().collect(),
            checked: self.coordinator.checked_exclusions(),
        };
        let found_exclusions = shared.exclusions.check(&storing, &shared.view().topics).await?;
        let mut flush = Flush {
            found_exclusions,
            task: task.clone(),
            coordinator: self.coordinator.clone(),
            spans: self.spans.clone(),
            topic_ids: self.topic_ids.clone(),
            charged: std::mem::take(&mut self.charged),
        };
        let letters = std::mem::take(&mut self.letters);
        let mut job =
            crate::cpu::spawn(async move { flush.store(batches, letters).await.map(|flushed| (flush, flushed)) });
        let (flush, flushed) = loop {
            let has_room = reads_on && self.refusal.is_none() && shared.budget.may_read_ahead(self.charged);
            tokio::select! {
                biased;
                done = &mut job => break done??,
                delivery = self.inbox.receive(), if has_room => self.refusal = self.receive(delivery).await.err(),
            }
        };
        self.coordinator = flush.coordinator.clone();
        self.spans.values_mut().zip(flush.spans.values()).for_each(|(own, stored)| own.from = stored.from);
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
