//! What happens in one run: its settings, and the changes, crashes and outages that follow each other.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::link::{Link, Power};
use super::model::{Model, Stream};
use super::pick;
use super::world::{Service, World};
use crate::clock::seeded;
use crate::config::{Config, Document};
use crate::observe::TableStates;
use crate::pipeline::tables::Pipeline;

pub const STEPS: usize = 24;
pub const WORKERS: usize = 3;
/// Several times the longest backoff.
pub const SECONDS_TO_CATCH_UP: usize = 180;

#[derive(Debug, PartialEq)]
pub struct Report {
    /// The id and the cut of each snapshot of the main table.
    pub snapshots: Vec<String>,
    pub faults: usize,
    /// The table stopped, and said why, at a truncate that came later than its changelog reaches back.
    pub has_stopped: bool,
}

pub fn stream_of(seed: u64) -> Stream {
    if seed % 5 == 4 { Stream::Plain } else { [Stream::Keyed, Stream::MovingKeys, Stream::Keyless][seed as usize % 3] }
}

/// The seed picks the format, so that any five neighbours cover all of them and append mode.
fn config(seed: u64, state_dir: &std::path::Path) -> Config {
    let format = ["position", "vector", "equality", "rewrite"].get(seed as usize % 5);
    let format = format.map_or_else(|| "mode = 'append'".into(), |format| format!("deletes = '{format}'"));
    let (partition_by, retention) = (["[]", "['bucket(2, n)']"][pick(2)], ["15s", "10h"][pick(2)]);
    let publish = ["['delta']", "['delta']", "[]", "['delta', 'hudi']", "['delta', 'hudi']"][seed as usize % 5];
    let publish = if seed / 5 % 2 == 1 { publish } else { "[]" };
    // A snapshot that was rolled back expires by its age alone.
    let max_age = if seed / 5 % 4 == 3 { ", max_age = '12s'" } else { "" };
    let text = format!(
        "kafka.topics_regex = '.*'\ncommit.interval = '2s'\nchangelog.retention = '{retention}'\n\
         maintenance.orphan_grace = '60s'\nhistory = {{ min_age = '8s', max_snapshots = 3{max_age} }}\n\
         defaults = {{ {format}, partition_by = {partition_by}, publish = {publish} }}"
    );
    let mut config = Config::from_document(Document::parse(&text).unwrap()).unwrap();
    // With next to no memory a dozen keys spill, cuts are a few events, and nothing is cached.
    if pick(3) == 0 {
        config.memory_limit = 2048;
    }
    config.state_dir = state_dir.to_owned();
    config
}

pub struct Worker {
    pub link: Arc<Link>,
    pub states: TableStates,
    shutdown: CancellationToken,
}

impl Worker {
    pub fn start(world: &Arc<World>) -> Self {
        let (link, states, shutdown) = (Link::new(world), TableStates::new(None), CancellationToken::new());
        let pipeline = Pipeline {
            config: world.config.clone(),
            catalog: link.clone(),
            source: link.clone(),
            states: states.clone(),
            until_idle: false,
            limit: None,
            dead_letters: None,
            letter_check: None,
            previous_sink: None,
            awaited: Vec::new(),
            shutdown: shutdown.clone(),
        };
        tokio::spawn(pipeline.run());
        Self { link, states, shutdown }
    }

    fn has_met_late_truncate(&self) -> bool {
        self.states
            .stopped()
            .iter()
            .any(|(_, cause)| cause.to_string().contains("a truncate arrived after newer changes"))
    }
}

/// A frozen worker keeps the partitions that it had, and believes in them when it thaws.
pub fn rebalance(world: &World, workers: &[Worker]) {
    let running: Vec<_> = workers.iter().filter(|worker| worker.link.power() == Power::Running).collect();
    let shift = pick(WORKERS);
    let all: Vec<_> = world.with(|shared| shared.partitions().into_iter().map(|(at, _)| at).collect());
    for (number, worker) in running.iter().enumerate() {
        let own = all.iter().enumerate().filter(|(partition, _)| (partition + shift) % running.len() == number);
        worker.link.assign(own.map(|(_, at)| at.clone()));
    }
}

pub fn thaw(workers: &[Worker]) {
    for worker in workers.iter() {
        worker.link.set_power(Power::Running);
    }
}

/// What happens to the connector, apart from what happens to the workers.
fn disturb_source(model: &mut Model) {
    match pick(20) {
        0..3 => model.replay(),
        3..5 => model.delay_a_partition(),
        5..8 => model.end_delay(),
        8..13 => model.move_keys(),
        _ => {}
    }
}

/// Returns for how many seconds nothing else is to happen.
pub async fn disturb(world: &Arc<World>, workers: &mut [Worker]) -> usize {
    let chosen = pick(workers.len());
    match pick(40) {
        0..4 => {
            workers[chosen].link.set_power(Power::Killed);
            workers[chosen] = Worker::start(world);
        }
        4..6 => std::mem::replace(&mut workers[chosen], Worker::start(world)).shutdown.cancel(),
        6..11 => workers[chosen].link.set_power(Power::Frozen),
        11..15 => {}
        15..23 => {
            thaw(workers);
            return 0;
        }
        23..26 => {
            let seconds = [5, 20, 180][pick(3)];
            world.take_away([Service::Catalog, Service::Store, Service::DiskSpace, Service::Broker][pick(4)], seconds);
            return pick(seconds);
        }
        26 => {
            world.drop_changelog();
            return 0;
        }
        27 => {
            world.roll_back().await;
            return 0;
        }
        // Longer than files and snapshots are kept, which a frozen worker may still count on.
        28 => return 90,
        _ => return 0,
    }
    world.count_fault();
    rebalance(world, workers);
    0
}

pub async fn simulate(seed: u64) -> Result<Report, String> {
    seeded::install(seed);
    let state_dir = tempfile::tempdir().unwrap();
    let world = World::new(config(seed, state_dir.path()), Model::new(1 + pick(4), stream_of(seed)));
    let report = play(world.clone()).await;
    if report.is_err() {
        world.log_records();
    }
    world.dissolve();
    report
}

async fn play(world: Arc<World>) -> Result<Report, String> {
    let mut workers: Vec<_> = (0..WORKERS).map(|_| Worker::start(&world)).collect();
    rebalance(&world, &workers);
    for _ in 0..STEPS {
        world.produce(1 + pick(12));
        world.with(|shared| disturb_source(&mut shared.model));
        let seconds = disturb(&world, &mut workers).await;
        for worker in workers.iter() {
            worker.link.deliver();
        }
        tokio::time::sleep(Duration::from_millis((1000 * seconds + 500 + pick(4000)) as u64)).await;
        world.audit().await;
        world.verdict()?;
    }
    let faults = world.end_faults();
    thaw(&workers);
    rebalance(&world, &workers);
    for _ in 0..SECONDS_TO_CATCH_UP {
        for worker in workers.iter() {
            worker.link.deliver();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        world.verdict()?;
        let has_stopped = workers.iter().any(Worker::has_met_late_truncate);
        if has_stopped || world.has_caught_up().await? {
            world.verdict()?;
            return world.check_history().await.map(|snapshots| Report { snapshots, faults, has_stopped });
        }
    }
    let errors: Vec<String> = workers.iter().flat_map(|own| own.states.current()).filter_map(|own| own.error).collect();
    Err(format!("the table did not catch up once the faults had ended: {errors:?}"))
}
