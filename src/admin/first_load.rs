//! Creates an empty table from its topics' first records, for shards that then load it.

use std::path::Path;
use std::sync::Arc;

use super::sample::Sample;
use crate::catalog::{self, Access};
use crate::config::{Config, TableName};
use crate::coordinator::Coordinator;
use crate::error::{Error, Result};
use crate::pipeline::route_topics;
use crate::source::{Input, Registry};

/// It does nothing where the table exists, or where none of the configured topics leads to it.
pub async fn create_if_missing(config: &Config, text: &str, dump: Option<&Path>) -> Result<()> {
    let has_topics = dump.is_some() || config.filters_topics() || !config.listed_topics().is_empty();
    let Some(name) = TableName::parse(text).ok().filter(|_| has_topics) else { return Ok(()) };
    let catalog = catalog::connect(config, Access::Create).await?;
    if catalog.load(&name, None).await?.is_some() {
        return Ok(());
    }
    let mut config = config.clone();
    config.kafka.joins_group = false;
    let config = Arc::new(config);
    let input = Input::open(&config, dump, true).await?;
    let (source, registry) = (input.source(), config.registry.as_ref().map(Registry::new).transpose()?);
    let view = source.view().borrow().clone();
    let Some(topics) = route_topics(&config, view.topics.keys()).remove(&name) else { return input.close().await };
    let mut coordinator = Coordinator::inspect(&config, &catalog, &name, &topics).await?;
    coordinator.open(&*source, None, None).await?;
    let skips_bad_records = config.dead_letters.is_some();
    let (sample, mut batches) =
        (Sample { sampler: source, registry: registry.as_ref(), skips_bad_records, is_from_end: false }, Vec::new());
    for topic in &topics {
        let mut decoder = sample.decode(&coordinator, topic, &view.topics[topic]).await?;
        batches.extend(decoder.take()?.0);
    }
    let batches = coordinator.prepare_sample(batches)?;
    coordinator.establish(&batches).await?;
    if coordinator.main().is_none() {
        return Err(Error::stop(format!(
            "table {name} does not exist, and its topic's first records have no row to make it from"
        )));
    }
    input.close().await
}
