//! What a worker's properties say without any connector: how to reach Kafka.

use super::kafka;
use super::keys::Keys;
use super::providers::Providers;
use crate::config::{Access, Document, Properties, merge};
use crate::error::{Error, Result};

/// The worker's brokers and security, under the operator's own settings.
pub fn worker_document(worker: &Properties, base: &Document) -> Result<Document> {
    let providers = Providers::new(worker, &Properties::new());
    let mut keys = Keys::new(worker, &providers, Some(&Access::All));
    kafka::read(&mut keys, kafka::OF_WORKER);
    if let Some(problem) = keys.problems.first() {
        return Err(Error::bad_setting(format!("the worker's {}: {}", problem.key, problem.message)));
    }
    let mut document = keys.document;
    document.root.remove("takeover");
    merge(&mut document.root, base.root.clone());
    Ok(document)
}
