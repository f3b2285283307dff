//! The clients and channels that a table's ingestion uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::change::Offsets;
use crate::changelog::CachedFile;
use crate::coordinator::PreviousSink;
use crate::dead_letters::{DeadLetters, LetterCheck};
use crate::pipeline::channels::Channels;
use crate::pipeline::controls::Reloaded;
use crate::pipeline::exclusions::ExclusionCheck;
use crate::pipeline::reload::may_hide_more;
use crate::pipeline::table_run::TableRun;
use crate::source::Registry;
use crate::table::Table;

/// How long a flush waits for the materializer to free memory for its rows, rather than leave them to be read back.
const FILE_CACHE_TIMEOUT: Duration = Duration::from_secs(3);

/// The clients that the ingestion of all tables shares.
pub struct IngestServices {
    pub catalog: Arc<dyn Catalog>,
    pub registry: Option<Registry>,
    pub dead_letters: Option<DeadLetters>,
    pub letter_check: Option<Arc<LetterCheck>>,
    pub has_new_dead_letters: Arc<AtomicBool>,
    pub exclusions: ExclusionCheck,
    pub previous_sink: Option<Arc<dyn PreviousSink>>,
    /// Nothing is read from these offsets on.
    pub limit: Option<Offsets>,
    /// How many were read, for the progress line.
    pub records: Arc<AtomicU64>,
    /// The newest settings, in a run that reloads them.
    pub reloaded: Option<watch::Receiver<Option<Reloaded>>>,
}

pub struct IngestContext {
    pub run: Arc<TableRun>,
    pub channels: Arc<Channels>,
    pub services: Arc<IngestServices>,
}

impl IngestContext {
    /// Whether what was read may hold values that newer settings hide. Those settings also end the table, and it reads
    /// the records again under them.
    pub fn must_discard(&self) -> bool {
        let newest = self.services.reloaded.as_ref().and_then(|own| Some(own.borrow().as_ref()?.config.clone()));
        newest.is_some_and(|new| may_hide_more(&self.run.process.config, &new, &self.run.name, &self.run.topics()))
    }

    /// After a flush. With `is_main` the offsets went straight to the main table.
    pub fn stored(&self, main: Option<&Table>, is_main: bool, offsets: Offsets) {
        self.run.acknowledge(&offsets);
        if is_main {
            self.channels.announce_commit();
        }
        self.channels.announce(main);
    }

    /// Keeps a flushed file's rows for the materializer, if it runs in this process and there is memory for them.
    pub async fn cache_file(&self, file: CachedFile) {
        if !self.run.is_ours() {
            return;
        }
        let mut is_materializing = self.channels.is_materializing.subscribe();
        let permit = tokio::select! {
            biased;
            permit = self.run.process.budget.file_cache.reserve(file.memory_size()) => permit,
            _ = tokio::time::timeout(FILE_CACHE_TIMEOUT, is_materializing.wait_for(|is_busy| !is_busy)) => None,
        };
        if let Some(permit) = permit {
            self.channels.file_cache.offer(file, permit);
        }
    }
}
