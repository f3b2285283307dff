//! Workers that move a group of tables by whole transactions. Each point must be a state that the source had.

use std::sync::Arc;
use std::time::Duration;

use super::bank::{Bank, GROUP};
use super::model::{Model, Stream};
use super::pick;
use super::scenario::{Report, SECONDS_TO_CATCH_UP, STEPS, WORKERS, Worker, disturb, rebalance, thaw};
use super::world::World;
use crate::clock::seeded;
use crate::config::{Config, Document};

fn config(seed: u64, state_dir: &std::path::Path) -> Config {
    let format = ["position", "vector", "equality", "rewrite"][seed as usize / 2 % 4];
    let text = format!(
        "kafka.topics_regex = 'db.public.(accounts|orders|history)'\ncommit.interval = '2s'\nchangelog.retention = '15s'\n\
         maintenance.orphan_grace = '60s'\nhistory = {{ min_age = '8s', max_snapshots = 3 }}\n\
         transactions = {{ topics = ['{GROUP}'], retention = '20s' }}\ndefaults.deletes = '{format}'\n\
         tables.db_public.history.mode = 'append'"
    );
    let mut config = Config::from_document(Document::parse(&text).unwrap()).unwrap();
    // With next to no memory, each transaction takes several cuts.
    if pick(3) == 0 {
        config.memory_limit = 2048;
    }
    config.state_dir = state_dir.to_owned();
    config
}

pub async fn simulate(seed: u64) -> Result<Report, String> {
    seeded::install(seed);
    let state_dir = tempfile::tempdir().unwrap();
    let world = World::new(config(seed, state_dir.path()), Model::new(0, Stream::Keyed));
    world.with(|shared| shared.bank = Some(Bank::new(seed.is_multiple_of(2))));
    let report = play(world.clone()).await;
    if report.is_err() {
        world.log_records();
    }
    world.dissolve();
    report
}

fn disturb_source(bank: &mut Bank) {
    for _ in 0..pick(4) {
        bank.commit();
    }
    match pick(20) {
        0..3 => bank.restart(),
        3..7 => bank.delay_a_partition(),
        7..11 => bank.end_delay(),
        _ => {}
    }
    bank.send(pick(30));
}

async fn play(world: Arc<World>) -> Result<Report, String> {
    let mut workers: Vec<_> = (0..WORKERS).map(|_| Worker::start(&world)).collect();
    rebalance(&world, &workers);
    for _ in 0..STEPS {
        world.with_bank(disturb_source);
        let seconds = disturb(&world, &mut workers).await;
        workers.iter().for_each(|worker| worker.link.deliver());
        tokio::time::sleep(Duration::from_millis((1000 * seconds + 500 + pick(4000)) as u64)).await;
        world.verdict()?;
    }
    let faults = world.end_faults();
    world.with_bank(|bank| {
        bank.end_delay();
        bank.send(usize::MAX);
    });
    thaw(&workers);
    rebalance(&world, &workers);
    for _ in 0..SECONDS_TO_CATCH_UP {
        workers.iter().for_each(|worker| worker.link.deliver());
        tokio::time::sleep(Duration::from_secs(1)).await;
        world.verdict()?;
        let reached = world.check_group().await.map_err(|error| error.to_string())?;
        if reached.is_some_and(|(transaction, _)| transaction + 1 == world.with_bank(|bank| bank.states.len())) {
            return Ok(Report { snapshots: world.with(|shared| shared.snapshots.clone()), faults, has_stopped: false });
        }
    }
    let errors = Vec::from_iter(workers.iter().flat_map(|own| own.states.current()).filter_map(|own| own.error));
    let waits =
        Vec::from_iter(workers.iter().filter_map(|own| own.states.groups.current().get(GROUP)?.waiting_for.clone()));
    Err(format!("the group did not catch up once the faults had ended: {errors:?} {waits:?}"))
}
