//! Connects to the source and the catalog, and runs a pipeline on them.

use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::controls::Controls;
use super::exclusions::awaited_tables;
use super::tables::Pipeline;
use crate::catalog::{self, Access, Catalog};
use crate::config::{Config, SMALLEST_KEPT_LIMIT, TableName};
use crate::coordinator::PreviousSink;
use crate::dead_letters::DeadLetters;
use crate::error::Result;
use crate::observe::{Health, TableStates};
use crate::source::{Input, first_contact};

/// A table that stopped before it was made would be reported for ever, once no topic leads to it.
async fn forget_unmade_tables(states: &TableStates, config: &Config, catalog: &dyn Catalog) {
    let reports = TableStates::reports(&config.state_dir).unwrap_or_default();
    for name in reports.iter().filter(|own| own.state == Health::Stopped).flat_map(|own| TableName::parse(&own.table)) {
        if matches!(catalog.load(&name, None).await, Ok(None)) {
            states.forget(&name);
        }
    }
}

/// The tables' states go to `states`. A run that is meant to end ignores `controls`.
pub async fn run(
    states: TableStates,
    config: Arc<Config>,
    dump: Option<&Path>,
    until_idle: bool,
    previous_sink: Arc<dyn PreviousSink>,
    controls: &Controls,
    shutdown: CancellationToken,
) -> Result<()> {
    let until_idle = until_idle || dump.is_some();
    if config.memory_limit < SMALLEST_KEPT_LIMIT {
        tracing::warn!(
            "`memory.limit` is below {}MiB, so the process may pass it: the program itself needs some",
            SMALLEST_KEPT_LIMIT >> 20
        );
    }
    let connect = async {
        let input = Input::open(&config, dump, until_idle).await?;
        let topics = input.source().view().borrow().topics.clone();
        let open_catalog = async || {
            let catalog = catalog::connect(&config, Access::Create).await?;
            forget_unmade_tables(&states, &config, &*catalog).await;
            awaited_tables(&config, &*catalog, &topics, dump.is_some()).await.map(|awaited| (catalog, awaited))
        };
        first_contact(until_idle, open_catalog).await.map(|opened| (input, opened))
    };
    let Some((input, (catalog, awaited))) = shutdown.run_until_cancelled(connect).await.transpose()? else {
        return Ok(());
    };
    let (source, dead_letters) = (input.source(), DeadLetters::new(&config, &catalog)?);
    let outcome = Pipeline {
        config,
        catalog,
        source,
        dead_letters,
        letter_check: None,
        previous_sink: Some(previous_sink),
        awaited,
        states,
        until_idle,
        limit: None,
        shutdown,
    }
    .run_under((!until_idle).then_some(controls))
    .await;
    let closed = input.close().await;
    if let (Err(_), Err(flaw)) = (&outcome, &closed) {
        tracing::error!("{flaw}");
    }
    outcome.and(closed)
}
