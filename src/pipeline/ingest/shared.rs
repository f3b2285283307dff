//! Decodes a chunk once for all the tables that get it.

use super::session::Ingest;
use crate::error::Result;
use crate::source::Chunk;

/// A shared chunk makes a batch of its own, which for fewer records costs more than decoding them again.
const MIN_SHARED_RECORDS: usize = 32;

impl Ingest<'_> {
    pub async fn decode_or_share(&mut self, chunk: &Chunk) -> Result<()> {
        let is_worth_it = chunk.records.len() >= MIN_SHARED_RECORDS && self.end_of(chunk) == chunk.to;
        let (Some(decoded), Some(decoder)) =
            (chunk.decoded.as_ref().filter(|_| is_worth_it), self.decoders.get_mut(&chunk.at.topic))
        else {
            return self.decode_chunk(chunk).await;
        };
        let Some(mark) = decoder.mark()? else { return self.decode_chunk(chunk).await };
        // It is held while the chunk is decoded, so that the other tables wait and do not do the same.
        let mut decoded = decoded.lock().await;
        if let Some((_, batches)) = decoded.iter().find(|(fingerprint, _)| *fingerprint == mark.fingerprint) {
            decoder.adopt(batches.clone());
            self.note_read(chunk, chunk.to);
            return Ok(());
        }
        // A bad record is each table's own to deal with, and may take a request to the registry.
        let (mut records, mut count) = (chunk.records.unpack(), 0);
        while let Some(record) = records.next_record() {
            if decoder.decode(&chunk.at, &record).is_err() {
                drop(decoded);
                return self.decode_chunk_from(chunk, count).await;
            }
            count += 1;
        }
        decoded.extend(decoder.offer(&mark)?.map(|batches| (mark.fingerprint, batches)));
        self.note_read(chunk, chunk.to);
        Ok(())
    }
}
