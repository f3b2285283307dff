//! The choice of a point, on streams that are spelt out.

use std::collections::VecDeque;

use super::*;
use crate::change::{Boundary, Event, Op, Position, TopicPartition, TransactionBlock, TransactionId};

const TIMEOUT_MS: i64 = 100;

/// `ends` is a transaction topic: `B1` begins transaction 1, and `E1:aab` ends it with two changes of `a` and one of `b`.
/// A partition is its table's name and its events: `1.2` is the second change of transaction 1, `t1` a truncate after
/// that transaction, `u1` a change without a block there, and `r` a snapshot's row. `?` says that Kafka has more.
struct Case {
    ends: &'static str,
    partitions: &'static [&'static str],
    /// The last point's newest change.
    position: &'static str,
    now_ms: i64,
    proceeds: bool,
    budget_bytes: usize,
}

const USUAL: Case = Case { ends: "", partitions: &[], position: "0.1", now_ms: 0, proceeds: false, budget_bytes: 1000 };

fn event(word: &str, offset: usize) -> Event {
    let number = |text: &str| text.parse::<u32>().unwrap();
    let (op, lsn, block) = match (word.split_once('.'), word.split_at(1)) {
        (Some((id, order)), _) => (Op::Update, 10 * number(id), Some((number(id), number(order)))),
        (_, ("t", after)) => (Op::Truncate, 10 * number(after) + 5, None),
        (_, ("u", after)) => (Op::Update, 10 * number(after) + 5, None),
        _ => (Op::Read, 0, None),
    };
    Event {
        position: Some(Position([lsn.into(), 0, 1])),
        transaction: block
            .map(|(id, order)| TransactionBlock { id: TransactionId(id.into()), order: order.try_into().unwrap() }),
        ..Event::new(op, TopicPartition::new("t", 0), offset as i64)
    }
}

/// How many transactions the point has, with `!` if it is incomplete, each partition's cut, and what it waits for.
fn outcome(case: Case) -> String {
    let (mut log, mut tables) = (Log::default(), SourceTables::default());
    for (offset, word) in (0..).zip(case.ends.split_whitespace()) {
        let (id, changed) = word[1..].split_once(':').unwrap_or((&word[1..], ""));
        let count = |name: &'static str| (name.into(), changed.matches(name).count() as u64);
        let counts = ["a", "b", "z"].into_iter().map(count).filter(|(_, count)| *count > 0).collect();
        let boundary = Boundary { is_end: word.starts_with('E'), id: id.into(), ts_ms: None, counts };
        log.add(offset, &boundary, (None, 0), &mut tables);
    }
    let read = |text: &&str| {
        let (table, mut runs) = (tables.find_or_add(&text[..1]), VecDeque::new());
        let words = Vec::from_iter(text[1..].split_whitespace().filter(|word| *word != "?"));
        for (offset, word) in words.iter().enumerate() {
            assert!(runs::add(&mut runs, &event(word, offset), table, (0, 10), usize::MAX));
        }
        (runs, words.len() as i64, text.ends_with('?'))
    };
    let partitions: Vec<_> = case.partitions.iter().map(read).collect();
    let is_idle = partitions.iter().all(|(.., lags)| !lags);
    let facts = Facts {
        log: &log,
        partitions: Vec::from_iter(partitions.iter().map(|(runs, end, lags)| Partition {
            runs,
            whole_at_ms: if *lags { i64::MIN } else { i64::MAX },
            is_new: false,
            is_counted: true,
            idle_before: is_idle.then_some(*end),
        })),
        counted_from: tables.names.iter().map(|name| (**name != *"z").then_some(0)).collect(),
        floor: 0,
        position: Some(event(case.position, 0).source_order()),
        now_ms: case.now_ms,
        timeout_ms: TIMEOUT_MS,
        producer_delay_ms: 0,
        proceeds: case.proceeds,
        has_all_ends: true,
        budget_bytes: case.budget_bytes,
    };
    let choice = choose(&facts);
    let point = choice.point.unwrap();
    let cut = partitions
        .iter()
        .zip(&point.runs)
        .map(|((runs, end, _), taken)| runs.get(*taken).map_or(*end, |run| run.first));
    let waiting = match choice.obstacle {
        Some(Obstacle::Events { table, expected, arrived, .. }) => {
            format!(" {} of {}", expected - arrived, tables.names[table.0])
        }
        Some(Obstacle::Partition { partition, .. }) => format!(" partition {partition}"),
        Some(Obstacle::End { offset, .. }) => format!(" end of {offset}"),
        Some(Obstacle::Floor) => " floor".into(),
        None => if choice.has_more { " more" } else { "" }.into(),
    };
    format!("{}{} {:?}{waiting}", point.transactions, if point.lacks.is_none() { "" } else { "!" }, Vec::from_iter(cut))
}

#[test]
fn a_point_has_whole_transactions_in_the_order_of_their_ends() {
    for (about, ends, partitions, expected) in [
        ("all has come", "B1 E1:ab B2 E2:a", &["a 1.1 2.1", "b 1.1"][..], "2 [2, 1]"),
        ("a table lacks one", "B1 E1:a B2 E2:ab B3 E3:a", &["a 1.1 2.1 3.1", "b"], "1 [1, 0] 1 of b"),
        ("a partition lacks one", "B1 E1:aaa", &["a 1.1 1.3", "a"], "0 [0, 0] 1 of a"),
        ("no END yet", "B1 E1:a B2", &["a 1.1 2.1"], "1 [1] end of 1"),
        ("ids need not rise", "B2 E2:a B1 E1:ab", &["a 2.1 1.1", "b"], "1 [1, 0] 1 of b"),
        ("a table that is not read", "B1 E1:az", &["a 1.1"], "1 [1]"),
        ("a replay is not counted twice", "B1 E1:aa", &["a 1.1 1.1", "a"], "0 [0, 0] 1 of a"),
        ("nor is its END", "B1 E1:a B2 E2:a B1 E1:a B2 E2:a", &["a 1.1 2.1 1.1 2.1"], "2 [4]"),
        ("an event that only the replay has", "B1 E1:aa B2 E2:ab", &["a 1.1 2.1 1.2", "b"], "0 [0, 0] 1 of b"),
        ("a partition that is behind may have a snapshot", "B1 E1:a", &["a 1.1", "b r ?"], "0 [0, 0] partition 1"),
        ("unless it has a later transaction", "B1 E1:a B2 E2:bb", &["a 1.1", "b r 2.1 ?"], "1 [1, 1] 1 of b"),
        ("a resumed transaction counts anew", "B1 E1:aaa B1 E1:a", &["a 1.1 1.2 1.1"], "1 [3]"),
        ("a truncate has its place", "B1 E1:a B2 E2:aa", &["a 1.1 2.1", "b t1"], "1 [1, 0] 1 of a"),
        ("and goes with the next transaction", "B1 E1:a B2 E2:a", &["a 1.1 2.1", "b t1 t2"], "2 [2, 2]"),
        ("changes from before the metadata", "B1 E1:a", &["a u0 1.1", "b u0"], "1 [2, 1]"),
        ("a source without it", "", &["a r u0"], "0 [1] end of 1"),
    ] {
        assert_eq!(outcome(Case { ends, partitions, ..USUAL }), expected, "{about}");
    }
}

#[test]
fn only_proceed_goes_on_without_what_is_overdue() {
    for (ends, partitions, waits, proceeds) in [
        ("B1 E1:ab B2 E2:a", &["a 1.1 2.1", "b"][..], "0 [0, 0] 1 of b", "2! [2, 0]"),
        ("B1 E1:ab", &["a 1.1", "b ?"], "0 [0, 0] partition 1", "0 [0, 0] partition 1"),
        ("B1", &["a 1.1"], "0 [0] end of 0", "0! [1]"),
        ("B2 E2:a", &["a 1.1 2.1"], "0 [0] end of 0", "1! [2]"),
        ("B1 B2 E2:b", &["a 1.1", "a 1.2", "b 2.1"], "0 [0, 0, 0] end of 0", "1! [1, 1, 1]"),
    ] {
        let at = |now_ms, proceeds| outcome(Case { ends, partitions, now_ms, proceeds, ..USUAL });
        assert_eq!([at(TIMEOUT_MS, false), at(TIMEOUT_MS, true)], [waits, proceeds]);
        assert!(at(TIMEOUT_MS - 1, true).starts_with("0 "));
    }
}

#[test]
fn a_point_stays_within_its_budget_unless_one_transaction_is_larger() {
    let at = |budget_bytes| {
        outcome(Case { ends: "B1 E1:aa B2 E2:a", partitions: &["a 1.1 1.2 2.1"], budget_bytes, ..USUAL })
    };
    assert_eq!([at(1), at(29), at(30)], ["1 [2] more", "1 [2] more", "2 [3]"]);
}

#[test]
fn an_old_replay_that_fills_the_budget_does_not_hold_the_next_point_back() {
    let case = Case { ends: "B6 E6:a", partitions: &["a 3.1 6.1"], position: "5.1", budget_bytes: 15, ..USUAL };
    assert_eq!(outcome(case), "1 [2] more");
}
