//! Decodes a table's backlog on several threads.

use std::collections::BTreeMap;

use super::session::Ingest;
use crate::decode::Fork;
use crate::error::Result;
use crate::pipeline::budget::DECODE_PART_BYTES;
use crate::source::{Chunk, Delivery};

/// After a part had to be decoded again, this many deliveries are decoded in order, which bounds the wasted work.
const PAUSE_DELIVERIES: usize = 64;

fn chunks(part: &[Delivery]) -> impl Iterator<Item = &Chunk> {
    part.iter().filter_map(|delivery| if let Delivery::Chunk(chunk) = delivery { Some(chunk) } else { None })
}

impl Ingest<'_> {
    /// Decodes `first`, and during a backlog more from the inbox. After an error, the spans end at the record that caused
    /// it, and the session must end.
    pub async fn receive(&mut self, first: Delivery) -> Result<()> {
        self.decode(&first).await?;
        self.parallel_pause = self.parallel_pause.saturating_sub(1);
        // The tables of a shared chunk already decode side by side.
        let is_shared = matches!(&first, Delivery::Chunk(chunk) if chunk.decoded.is_some());
        let count = self.context.run.process.budget.decode_threads.min(self.inbox.bytes() / DECODE_PART_BYTES);
        if count < 2 || self.parallel_pause > 0 || is_shared {
            return Ok(());
        }
        let mut jobs = Vec::new();
        for _ in 0..count {
            let part = self.inbox.take(DECODE_PART_BYTES);
            let fork = self.fork_for(&part)?;
            jobs.push(crate::cpu::spawn(async move {
                let decode = |fork| chunks(&part).try_fold(fork, |fork: Fork, own| fork.decode(&own.at, &own.records));
                (fork.and_then(decode), part)
            }));
        }
        for job in jobs {
            let (fork, part) = job.await?;
            if !self.join(fork, &part)? {
                self.parallel_pause = PAUSE_DELIVERIES;
                for delivery in &part {
                    self.decode(delivery).await?;
                }
            }
        }
        Ok(())
    }

    /// None unless the part has only records of one topic, all of which are to be read.
    fn fork_for(&mut self, part: &[Delivery]) -> Result<Option<Fork>> {
        let Some(topic) = chunks(part).next().map(|chunk| &chunk.at.topic) else { return Ok(None) };
        let usual = chunks(part).filter(|chunk| chunk.at.topic == *topic && self.end_of(chunk) == chunk.to).count();
        self.decoders.get_mut(topic).filter(|_| usual == part.len()).map_or(Ok(None), |decoder| decoder.fork())
    }

    /// Takes the fork's rows, if they are what decoding the part now would give.
    fn join(&mut self, fork: Option<Fork>, part: &[Delivery]) -> Result<bool> {
        let mut reached = BTreeMap::new();
        let continues = chunks(part).all(|chunk| {
            let to = reached.insert(&chunk.at, Some(chunk.to)).or(self.spans.get(&chunk.at).map(|span| span.to));
            to == Some(chunk.from)
        });
        let decoder = chunks(part).next().and_then(|chunk| self.decoders.get_mut(&chunk.at.topic));
        let Some((decoder, fork)) = decoder.zip(fork).filter(|_| continues) else { return Ok(false) };
        if !decoder.join(fork)? {
            return Ok(false);
        }
        chunks(part).for_each(|chunk| self.note_read(chunk, chunk.to));
        Ok(true)
    }
}
