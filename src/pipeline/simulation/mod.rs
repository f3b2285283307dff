//! The real pipeline on several workers, against a catalog, store and source that fail as one seed says.
//!
//! Every snapshot of the main table is compared with a model as it lands. `tests/simulate` runs other seeds.

mod bank;
mod group;
mod group_check;
mod link;
mod model;
mod scenario;
mod world;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use self::model::Stream;
use self::scenario::{Report, stream_of};
use crate::clock;
use crate::safeguard::{REMOVED, Safeguard};

/// The binary's allocator, which is also much faster for the simulation's many small files.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn pick(choices: usize) -> usize {
    clock::random() as usize % choices
}

#[derive(Clone, Copy)]
enum Subject {
    Table,
    Group,
}

fn run(subject: Subject, seed: u64, removed: Option<Safeguard>) -> Result<Report, String> {
    // A thread of its own, for the seeded clock and for the deep stacks of a debug build.
    let simulate = move || {
        REMOVED.set(removed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        match subject {
            Subject::Table => runtime.block_on(scenario::simulate(seed)),
            Subject::Group => runtime.block_on(group::simulate(seed)),
        }
    };
    let thread = std::thread::Builder::new().stack_size(64 << 20).spawn(simulate).unwrap();
    thread.join().unwrap_or_else(|_| Err("it panicked".into()))
}

/// FRAZIL_SEEDS is a range like `0..5000`, or one seed.
fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("FRAZIL_SEEDS") else { return usual };
    let number = |text: &str| text.parse::<u64>().expect("FRAZIL_SEEDS is a seed, or a range like 0..5000");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

#[test]
fn every_snapshot_equals_the_fold_up_to_its_cut() {
    run_all(Subject::Table, seeds(0..300));
}

#[test]
fn every_point_is_a_state_that_the_source_had() {
    run_all(Subject::Group, seeds(0..100));
}

fn run_all(subject: Subject, seeds: Range<u64>) {
    if seeds.end - seeds.start == 1 {
        crate::observe::init_logging(tracing::level_filters::LevelFilter::DEBUG, false);
    }
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let own = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| *seed < seeds.end);
        own.map(|seed| (seed, run(subject, seed, None))).collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let reports = || outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().ok());
    let snapshots: usize = reports().map(|report| report.snapshots.len()).sum();
    let faults: usize = reports().map(|report| report.faults).sum();
    let stops = reports().filter(|report| report.has_stopped).count();
    println!(
        "{} seeds, {snapshots} snapshots checked, {faults} faults, {stops} stops at a late truncate",
        outcomes.len()
    );
    let failures: Vec<String> = outcomes
        .iter()
        .filter_map(|(seed, outcome)| Some(format!("seed {seed}: {}", outcome.as_ref().err()?)))
        .collect();
    assert!(failures.is_empty(), "`tests/simulate SEED` replays one of these:\n{}", failures.join("\n"));
    assert!(snapshots >= outcomes.len() && faults >= outcomes.len() && stops <= 1 + outcomes.len() / 10);
}

#[test]
fn it_fails_without_any_one_safeguard() {
    for removed in Safeguard::ALL {
        // Few seeds need the last positions, and only those whose keys move.
        let can_fail = |seed: &u64| removed != Safeguard::LastPositions || stream_of(*seed) == Stream::MovingKeys;
        let is_of_points = matches!(removed, Safeguard::PointCountsEvents | Safeguard::PointFollowsPartitions);
        let subject = if is_of_points { Subject::Group } else { Subject::Table };
        let failure =
            (0..1000).filter(can_fail).find_map(|seed| Some((seed, run(subject, seed, Some(removed)).err()?)));
        let (seed, why) = failure.unwrap_or_else(|| panic!("no seed fails without {removed:?}"));
        println!("without {removed:?}, seed {seed} is the first to fail: {}", crate::error::excerpt(&why, 200));
        assert!(run(subject, seed, None).is_ok(), "seed {seed} fails with every safeguard too");
    }
}

#[test]
fn a_seed_replays() {
    // Those from 5 on publish too.
    for seed in 0..10 {
        for subject in [Subject::Table, Subject::Group] {
            assert_eq!(run(subject, seed, None), run(subject, seed, None), "seed {seed}");
        }
    }
}
