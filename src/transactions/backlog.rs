//! Finds the next point of a backlog from its first runs alone. Pure.
//!
//! A backlog takes many points, and to rank all its runs for each would take time by the square of its length.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::choose::{Choice, Facts, Partition, choose_among};

/// A partition's runs are taken in about this many steps.
const STEPS: usize = 256;

pub fn choose(facts: &Facts<'_>) -> Choice {
    let all = Vec::from_iter(facts.partitions.iter().map(|partition| partition.runs.len()));
    let first = earliest_runs(&facts.partitions, facts.budget_bytes.saturating_add(facts.budget_bytes / 2));
    let early = (first != all).then(|| choose_among(&as_if_read_to(facts, &first), &first));
    early.filter(|choice| choice.has_more).unwrap_or_else(|| choose_among(facts, &all))
}

/// How many runs of each partition are the earliest `bytes`, and one more, which shows that it has no earlier one.
fn earliest_runs(partitions: &[Partition<'_>], bytes: usize) -> Vec<usize> {
    let head = |at: usize, taken: usize| Some(Reverse((partitions[at].runs.get(taken)?.newest, at)));
    let mut heads: BinaryHeap<_> = (0..partitions.len()).filter_map(|at| head(at, 0)).collect();
    let (mut counts, mut total) = (vec![0; partitions.len()], 0_usize);
    while let Some(Reverse((_, at))) = heads.pop().filter(|_| total < bytes) {
        let runs = partitions[at].runs;
        let end = runs.len().min(counts[at] + runs.len().div_ceil(STEPS));
        total = total.saturating_add(runs.range(counts[at]..end).map(|run| run.bytes).sum());
        counts[at] = end;
        heads.extend(head(at, end));
    }
    partitions.iter().zip(counts).map(|(partition, count)| partition.runs.len().min(count + 1)).collect()
}

/// The facts as they would be had the later runs not arrived. Nothing that lacks may then be given up.
fn as_if_read_to<'a>(facts: &Facts<'a>, counts: &[usize]) -> Facts<'a> {
    let shortened = |(partition, count): (&Partition<'a>, &usize)| Partition {
        whole_at_ms: if *count < partition.runs.len() { i64::MIN } else { partition.whole_at_ms },
        idle_before: None,
        ..*partition
    };
    Facts {
        partitions: facts.partitions.iter().zip(counts).map(shortened).collect(),
        counted_from: facts.counted_from.clone(),
        proceeds: false,
        ..*facts
    }
}
