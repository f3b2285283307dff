//! Lets tables of one topic take each other's batches, where their decoders would have made the same.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use super::Decoder;
use crate::change::ChangeBatch;
use crate::error::Result;

/// The point from which a decoder's batches are offered to others.
pub struct Mark {
    pub fingerprint: u64,
    version: (u64, usize),
    sealed: usize,
    warnings: u64,
}

impl Decoder {
    /// Equal for decoders that give the same rows, as long as no record changes either of them.
    fn fingerprint(&mut self) -> Option<u64> {
        let (version, (_, plan)) = (self.version(), self.current.as_ref().filter(|_| self.has_decoded())?);
        if self.fingerprint.is_none_or(|(known, _)| known != version) {
            let mut hasher = Xxh3::new();
            // Only of such records is it checked that they copy no masked value.
            let may_copy = plan.has_whole_values() || self.reshaper.is_some();
            let hidden: Vec<&str> = self.options.settings.exclude.hidden().filter(|_| may_copy).collect();
            (self.options.description(), plan.description(), hidden).hash(&mut hasher);
            self.fingerprint = Some((version, hasher.finish()));
        }
        self.fingerprint.map(|(_, fingerprint)| fingerprint)
    }

    /// Ends the open batch. None before the topic's first row.
    pub fn mark(&mut self) -> Result<Option<Mark>> {
        let Some(fingerprint) = self.fingerprint() else { return Ok(None) };
        self.seal()?;
        Ok(Some(Mark {
            fingerprint,
            version: self.version(),
            sealed: self.sealed.len(),
            warnings: self.warnings.values().sum(),
        }))
    }

    /// The batches since the mark. None if a record has changed the decoder, which the others must then see too.
    pub fn offer(&mut self, mark: &Mark) -> Result<Option<Vec<ChangeBatch>>> {
        self.seal()?;
        let is_same = mark.version == self.version() && mark.warnings == self.warnings.values().sum::<u64>();
        Ok(is_same.then(|| self.sealed[mark.sealed..].to_vec()))
    }

    /// Adds batches that a decoder with the fingerprint of its last mark has offered.
    pub fn adopt(&mut self, batches: Vec<ChangeBatch>) {
        self.sealed_bytes += batches.iter().map(ChangeBatch::memory_size).sum::<usize>();
        self.sealed.extend(batches);
    }
}
