//! Runs one table's stages side by side, and ends them in the order in which data flows.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio_util::sync::CancellationToken;

use super::channels::Channels;
use super::ingest::{IngestContext, IngestServices, ingest};
use super::maintain::MaintainStage;
use super::materialize::MaterializeStage;
use super::publish::PublishStage;
use super::table_run::TableRun;
use crate::catalog::Catalog;
use crate::cpu;
use crate::error::Result;
use crate::publish::Mirrors;

/// The clients of a process, which its tables' stages share out.
pub struct Clients {
    pub ingest: Arc<IngestServices>,
    pub catalog: Arc<dyn Catalog>,
    pub mirrors: Arc<Mirrors>,
    pub has_new_dead_letters: Arc<AtomicBool>,
}

/// What a table shares with its group.
#[derive(Default)]
pub struct Signals {
    pub channels: Arc<Channels>,
    pub ingested: CancellationToken,
    /// None for a table in no group.
    pub group_ended: Option<CancellationToken>,
}

pub async fn run_table(run: Arc<TableRun>, clients: Arc<Clients>, signals: Signals) -> Result<()> {
    let Signals { channels, ingested, group_ended } = signals;
    let ingestion = IngestContext { run: run.clone(), channels: channels.clone(), services: clients.ingest.clone() };
    let materializer =
        MaterializeStage { run: run.clone(), channels: channels.clone(), catalog: clients.catalog.clone() };
    let maintainer = MaintainStage {
        run: run.clone(),
        channels: channels.clone(),
        catalog: clients.catalog.clone(),
        has_new_dead_letters: clients.has_new_dead_letters.clone(),
    };
    let publisher = PublishStage { run: run.clone(), channels: channels.clone(), mirrors: clients.mirrors.clone() };

    let materialized = CancellationToken::new();
    let materializing = cpu::spawn(materializer.run_until(ingested.clone(), group_ended));
    let maintaining = cpu::spawn(maintainer.clone().run_until(ingested.clone()));
    let publishing = cpu::spawn(publisher.clone().run_until(materialized.clone()));
    let ingesting = cpu::spawn(ingest(Arc::new(ingestion))).await;
    ingested.cancel();
    materializing.await?;

    let (name, states) = (&run.name, &run.process.states);
    let reaches_targets = || run.targets.is_some() && !run.stop.is_cancelled();
    if let Some(cause) = run.process.source.held_back(&run.topics()) {
        states.fail(name, &cause);
    } else if reaches_targets()
        && channels.main.borrow().is_some()
        && states.stopped().iter().all(|(own, _)| own != name)
    {
        tracing::info!(table = %name, "table {name}: it has caught up");
    }
    materialized.cancel();
    let mut logs = publishing.await?;
    maintaining.await?;
    let mut published = publisher.finish(&mut logs).await;
    if reaches_targets() {
        if let Err(cause) = maintainer.finish().await {
            states.fail(name, &cause.at("its rows are complete, but maintenance failed"));
        }
        published = publisher.finish(&mut logs).await;
    }
    if let Err(cause) = published {
        states.fail(name, &cause.at("its rows are in Iceberg, but publishing failed"));
    }
    maintainer.update_owner().await;
    Ok(ingesting?)
}
