//! A group, as its task, its tables and the process see it.

use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use super::member::Member;
use crate::catalog::Catalog;
use crate::pipeline::ingest::IngestServices;
use crate::pipeline::process::Process;
use crate::source::Topics;

pub struct Group {
    /// Its transaction topic.
    pub topic: Arc<str>,
    pub process: Arc<Process>,
    pub catalog: Arc<dyn Catalog>,
    pub(super) services: Arc<IngestServices>,
    /// In a run that is meant to end: the topics as they were at its start.
    pub targets: Option<Topics>,
    /// The tables that have started since the last round.
    pub arrivals: Mutex<Vec<Member>>,
    pub has_ended: CancellationToken,
}

impl Group {
    pub fn new(topic: Arc<str>, process: Arc<Process>, services: Arc<IngestServices>, targets: Option<Topics>) -> Self {
        let (catalog, (arrivals, has_ended)) = (services.catalog.clone(), Default::default());
        Self { topic, process, catalog, services, targets, arrivals, has_ended }
    }

    pub(super) fn is_ours(&self) -> bool {
        self.process.owns_group(&self.topic)
    }
}
