"""`mode = "scd2"` keeps a row for each version. A source's first event is at the time 1, its second at 2."""

import dataclasses
import random

import pytest

from bed import readers
from bed.frazil import FORMATS
from bed.jobs.sink import ITEMS, assert_mentions, rebuild
from bed.stream.debezium import PLACEHOLDER, START_MS, Position, Table
from bed.stream.dump import Record
from bed.stream.schemas import DOUBLE, STRING, array
from bed.tables.stored import COMPACT, DATA
from shaping.checks import (
    MASKING_SECRET,
    TOPIC,
    assert_refused,
    assert_verifies,
    hashed,
    instant,
    rebuild_past_rows,
    versions,
)


@pytest.fixture(autouse=True)
def scd2(sink):
    sink.set(mode="scd2")


def change_at(source, op, tick, **row):
    """The source's next event in the order of its log, at any time."""
    position = source.advance()
    return source.event(op, after=row, at=Position(position.lsn, START_MS + tick, position.last_commit))


@pytest.mark.parametrize("deletes", FORMATS)
def test_every_version_is_kept_however_many_fall_into_a_commit(sink, source, steps, deletes):
    sink.set(deletes=deletes)
    steps(
        [source.insert(id=1, v="a"), source.insert(id=2, v="x")],
        [source.update(id=1, v="b"), source.update(id=1, v="a")],
        [source.delete(id=2), source.insert(id=2, v="x")],
    )
    assert versions(sink) == [(1, "a", 1, 3), (1, "b", 3, 4), (1, "a", 4, None), (2, "x", 2, 5), (2, "x", 6, None)]
    assert readers.delete_formats(sink.locations()[ITEMS]) <= {deletes} - {"equality"}
    assert_verifies(sink, ITEMS)


def test_other_engines_find_the_row_of_any_time(sink, source, duckdb, java):
    sink.feed(change_at(source, "c", 10, id=1, v="a"))
    sink.feed(change_at(source, "u", 20, id=1, v="b"))
    added = {"_valid_from": "timestamptz", "_valid_to": "timestamptz", "_is_current": "boolean"}
    assert sink.types() == {"id": "int", "v": "string"} | added
    # Engines take identifier fields for unique, which the key of a history is not.
    assert sink.table().schema().identifier_field_names() != {"id"}

    location = sink.locations()[ITEMS]
    for tick, want in {9: [], 10: [("a",)], 19: [("a",)], 20: [("b",)]}.items():
        time = f"TIMESTAMPTZ '{instant(START_MS + tick).isoformat()}'"
        query = (
            f"SELECT v FROM iceberg_scan(?) WHERE _valid_from <= {time} AND (_valid_to IS NULL OR _valid_to > {time})"
        )
        assert duckdb.execute(query, [location]).fetchall() == want
    assert readers.rows(java.read(location), "_valid_from") == sink.rows(by="_valid_from")


def test_a_change_outside_track_updates_the_current_version_in_place(sink, regional, steps):
    sink.set(track=["v"])
    rows = [("a", 1), ("a", 2), (None, 3), (None, 4), ("b", 4), ("b", 5)]
    first, *rest = [
        regional.event("u" if n else "c", after={"id": 1, "v": v, "n": own}) for n, (v, own) in enumerate(rows)
    ]
    steps(first, rest[:2], rest[2:])
    assert versions(sink, columns="v n") == [(1, "a", 2, 1, 3), (1, None, 4, 3, 5), (1, "b", 5, 5, None)]
    assert_verifies(sink, ITEMS)


def test_a_change_of_nothing_but_metadata_columns_makes_no_version(sink, steps):
    table = Table({"v": STRING, "score": DOUBLE, "tags": array(STRING)})
    sink.set(metadata_columns=["op", "offset", "source_ts"])
    row = {"id": 1, "v": None, "score": "NaN", "tags": ["a"]}
    steps(table.insert(**row), table.update(**row), table.update(**row | {"tags": ["a", "b"]}))
    assert versions(sink, columns="tags") == [(1, ["a"], 1, 3), (1, ["a", "b"], 3, None)]


def test_a_row_that_leaves_the_filter_has_a_gap_in_its_history(sink, regional, steps):
    sink.set(where="region = 'EU'", track=["v"])
    steps(
        regional.insert(id=1, region="EU", v="a"),
        [regional.update(id=1, region="US", v="a"), regional.update(id=1, region="US", v="b")],
        regional.update(id=1, region="EU", v="a"),
    )
    assert versions(sink, columns="region v") == [(1, "EU", "a", 1, 2), (1, "EU", "a", 4, None)]


def test_a_truncate_closes_all_current_versions(sink, source, steps):
    steps(
        [source.insert(id=1, v="a"), source.insert(id=2, v="x", partition=1), source.update(id=1, v="b")],
        source.truncate(),
        source.insert(id=1, v="b"),
    )
    assert versions(sink) == [(1, "a", 1, 3), (1, "b", 3, 4), (1, "b", 5, None), (2, "x", 2, 4)]
    assert_verifies(sink, ITEMS)


def test_a_key_change_closes_one_history_and_opens_another(sink, source, steps):
    insert, (*old_key, new_key) = source.insert(id=1, v="large"), source.change_key({"id": 1}, id=2, v=PLACEHOLDER)
    steps(insert, old_key, new_key)
    assert versions(sink) == [(1, "large", 1, 2), (2, "large", 2, None)]


def test_a_placeholder_is_no_change_and_has_the_value_of_its_time(sink, regional, steps):
    sink.set(compute={"loud": "upper(v)"})
    steps(
        regional.insert(id=1, n=1, v="a"),
        [regional.update(id=1, n=1, v=PLACEHOLDER), regional.update(id=1, n=2, v=PLACEHOLDER)],
        [regional.update(id=1, n=2, v="b"), regional.update(id=1, n=3, v=PLACEHOLDER)],
    )
    assert versions(sink, columns="n v loud") == [
        (1, 1, "a", "A", 1, 3),
        (1, 2, "a", "A", 3, 4),
        (1, 2, "b", "B", 4, 5),
        (1, 3, "b", "B", 5, None),
    ]


@pytest.mark.parametrize("partition", [0, 1], ids=["the same partition", "another partition"])
def test_a_replay_adds_no_version(sink, source, partition):
    def events(partition):
        source.position = Position(1000, START_MS)
        return [
            source.insert(partition, id=1, v="a"),
            source.update(partition=partition, id=1, v="b"),
            source.delete(partition, id=1),
            source.insert(partition, id=1, v="c"),
        ]

    want = [(1, "a", 1, 2), (1, "b", 2, 3), (1, "c", 4, None)]
    sink.feed(events(0), events(partition))
    assert versions(sink) == want
    sink.drop_caches()
    for event in events(partition):
        sink.feed(event)
        assert versions(sink) == want


@pytest.mark.parametrize(
    ("values", "want"),
    [
        ("abc", [(1, "a", 1, 2), (1, "b", 2, 3), (1, "c", 3, None)]),
        ("abb", [(1, "a", 1, 2), (1, "b", 2, None)]),
        ("aba", [(1, "a", 1, 2), (1, "b", 2, 3), (1, "a", 3, None)]),
        ("aab", [(1, "a", 1, 3), (1, "b", 3, None)]),
    ],
    ids=["splits a version", "moves a version's start", "makes a change of a later event", "changes nothing"],
)
def test_a_late_event_takes_its_place(sink, source, values, want):
    first, late = source.insert(id=1, v=values[0]), source.update(id=1, v=values[1])
    sink.feed(first, source.update(partition=1, id=1, v=values[2]))
    sink.drop_caches()
    sink.feed(late)
    assert versions(sink) == want
    assert_verifies(sink, ITEMS)


def test_a_late_event_may_be_older_than_a_delete(sink, source):
    first, late = source.insert(id=1, v="a"), source.update(id=1, v="b")
    sink.feed(first, source.delete(partition=1, id=1))
    sink.feed(late)
    assert versions(sink) == [(1, "a", 1, 2), (1, "b", 2, 3)]


@pytest.mark.parametrize("late", [0, 1], ids=["the truncate", "the other partition"])
def test_a_truncate_closes_exactly_the_older_versions_whatever_comes_late(sink, source, late):
    sink.feed(source.insert(id=1, v="a"), source.insert(id=2, v="x", partition=1))
    older, truncate = source.update(partition=1, id=2, v="y"), source.truncate()
    partitions = [[truncate], [older, source.insert(id=3, v="new", partition=1)]]
    sink.feed(partitions[1 - late])
    sink.feed(partitions[late])
    assert versions(sink) == [(1, "a", 1, 4), (2, "x", 2, 3), (2, "y", 3, 4), (3, "new", 5, None)]


def test_a_late_event_stops_the_table_once_the_newer_ones_are_trimmed(sink, source, items):
    first, late = source.insert(id=1, v="a"), source.update(id=1, v="b")
    sink.feed(first, source.update(partition=1, id=1, v="c"))
    items.maintain("--set=changelog.retention=0s")
    assert_mentions(sink.feed(late, status=1), "changelog.retention", "rebuild")
    assert versions(sink) == [(1, "a", 1, 3), (1, "c", 3, None)]
    rebuild_past_rows(sink)
    sink.feed()
    assert versions(sink) == [(1, "a", 1, 2), (1, "b", 2, 3), (1, "c", 3, None)]


def test_a_history_goes_on_after_compaction_and_trimming(sink, source, items):
    sink.configure(maintenance={"compact": False})
    sink.feed(source.insert(id=1, v="0"))
    for number in range(1, 7):
        sink.feed(source.update(id=1, v=str(number)))
    files = items.paths(DATA)
    items.maintain(COMPACT, "--set=changelog.retention=0s")
    assert items.paths(DATA) != files
    sink.drop_caches()
    sink.feed(source.update(id=1, v="7"), source.update(id=1, v=PLACEHOLDER))
    assert versions(sink) == [*((1, str(n), n + 1, n + 2) for n in range(7)), (1, "7", 8, None)]
    assert_verifies(sink, ITEMS)


def test_a_repeated_snapshot_makes_versions_only_of_what_differs(sink, source, steps):
    sink.set(resnapshot="replace")
    steps(
        source.read_all({"id": 1, "v": "same"}, {"id": 2, "v": "old"}, {"id": 3, "v": "gone"}),
        source.read_all({"id": 1, "v": "same"}, {"id": 2, "v": "new"}, {"id": 4, "v": "came"}),
        source.insert(id=5, v="later"),
    )
    assert versions(sink) == [
        (1, "same", 1, None),
        (2, "old", 1, 2),
        (2, "new", 2, None),
        (3, "gone", 1, 2),
        (4, "came", 2, None),
        (5, "later", 3, None),
    ]


def test_a_version_that_is_replaced_within_a_millisecond_has_no_length(sink, source, steps):
    steps(change_at(source, "c", 10, id=1, v="a"), *(change_at(source, "u", 10, id=1, v=v) for v in "bab"))
    assert versions(sink) == [(1, "a", 10, 10), (1, "a", 10, 10), (1, "b", 10, 10), (1, "b", 10, None)]
    assert_verifies(sink, ITEMS)


def test_when_the_clock_goes_back_a_version_begins_where_the_last_began(sink, source, steps):
    steps(*(change_at(source, op, tick, id=1, v=v) for op, tick, v in [("c", 10, "a"), ("u", 5, "b"), ("u", 20, "c")]))
    assert versions(sink) == [(1, "a", 10, 10), (1, "b", 10, 20), (1, "c", 20, None)]


def test_records_without_a_source_time_use_kafkas(sink, steps):
    def put(tick, v):
        return Record(TOPIC, {"id": 1}, v and {"id": 1, "v": v}, timestamp=START_MS + tick)

    steps([put(10, "a"), put(20, "b")], [put(30, "a"), put(40, "a")], put(50, None))
    assert versions(sink) == [(1, "a", 10, 20), (1, "b", 20, 30), (1, "a", 30, 50)]


def test_a_masked_key_has_a_history(sink, source):
    sink.configure(masking={"secret": MASKING_SECRET})
    sink.set(mask={"id": "hash", "v": "hash"})
    sink.feed(source.insert(id=1, v="a"))
    sink.feed(source.update(id=1, v="b"), source.delete(id=1))
    assert versions(sink) == [(hashed(1), hashed("a"), 1, 2), (hashed(1), hashed("b"), 2, 3)]


def test_versions_keep_the_values_of_a_dropped_column(sink, regional, steps):
    inserts = [regional.insert(id=id, region="EU", v="a") for id in (1, 2)]
    del regional.columns["region"]
    steps(inserts, regional.update(id=1, v="b"))
    assert versions(sink, columns="region v") == [
        (1, "EU", "a", 1, 3),
        (1, None, "b", 3, None),
        (2, "EU", "a", 2, None),
    ]


def test_a_new_columns_default_fills_only_the_current_versions(sink, source, steps):
    before = [source.insert(id=1, v="a"), source.update(id=1, v="b")]
    source.columns["plan"] = STRING | {"default": "free"}
    steps(before, source.insert(id=2, v="x", plan="paid"), source.update(id=1, v="b", plan="free"))
    assert versions(sink, columns="v plan") == [
        (1, "a", None, 1, 2),
        (1, "b", "free", 2, None),
        (2, "x", "paid", 3, None),
    ]


@pytest.mark.parametrize("setting", [{"key": []}, {"soft_deletes": True}, {"order_by": "v"}], ids=str)
def test_a_setting_that_does_not_go_with_a_history_is_refused(sink, source, setting):
    sink.set(**setting)
    assert_refused(sink, source.insert(id=1, v="a"), "scd2", *setting)


def test_a_source_without_a_key_is_refused(sink):
    assert_refused(sink, Table(key=()).insert(v="a"), "scd2", "key", statuses=(1, 2))


@pytest.mark.parametrize(("old", "new"), [("upsert", "scd2"), ("scd2", "upsert"), ("scd2", "append")])
def test_a_table_cannot_change_its_mode(sink, source, old, new):
    sink.set(mode=old)
    sink.feed(source.insert(id=1, v="a"))
    before = sink.rows()
    sink.set(mode=new)
    done = sink.frazil.run("--from-file", sink.write(source.update(id=1, v="b")), status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stderr, "mode", old)
    assert sink.rows() == before


def test_a_changed_track_applies_to_later_events_and_to_all_after_a_rebuild(sink, regional):
    sink.set(track=["v"])
    sink.feed(regional.insert(id=1, n=1, v="a"), regional.update(id=1, n=2, v="a"))
    sink.set(track=["v", "n"])
    sink.feed(regional.update(id=1, n=3, v="a"))
    assert versions(sink, columns="n") == [(1, 2, 1, 3), (1, 3, 3, None)]
    rebuild_past_rows(sink)
    assert versions(sink, columns="n") == [(1, 1, 1, 2), (1, 2, 2, 3), (1, 3, 3, None)]


def test_no_snapshot_makes_up_for_lost_versions_in_a_rebuild(sink, source):
    sink.feed(source.insert(id=1, v="a"), source.read_all({"id": 1, "v": "b"}, {"id": 2, "v": "x"}))
    latest = [(1, "b", 2, None), (2, "x", 2, None)]
    assert_mentions(rebuild(sink, lost=1, status=1), "--accept-loss")
    assert versions(sink) == [(1, "a", 1, 2), *latest]
    rebuild(sink, "--accept-loss", lost=1)
    assert versions(sink) == latest


@pytest.mark.parametrize("command", ["rebuild", "verify"])
def test_a_history_is_not_split_into_shards(sink, source, command):
    sink.feed(source.insert(id=1, v="a"))
    done = sink.frazil.call(command, ITEMS, "--from-file", sink.dump, "--shard", "0/2", status=None)
    assert done.returncode in (1, 2)
    assert_mentions(done.stdout + done.stderr, "shard")


def test_verify_finds_a_closed_version_that_is_missing(sink, source, items):
    sink.feed(source.insert(id=70_000_001, v="old"), source.update(id=70_000_001, v="new"))
    items.pyiceberg().delete("v = 'old'")
    for against in [], ["--from-file", sink.dump]:
        done = sink.frazil.call("verify", ITEMS, *against, status=1)
        assert_mentions(done.stdout + done.stderr, 70_000_001)


def test_a_late_row_gets_the_default_of_a_column_that_was_added_since(sink, source):
    first, late = source.insert(id=1, v="a"), source.insert(partition=1, id=2, v="x")
    source.columns["plan"] = STRING | {"default": "free"}
    sink.feed(first, source.insert(id=3, v="y", plan="paid"))
    sink.feed(late)
    assert sink.column("plan") == {1: "free", 2: "free", 3: "paid"}


def test_a_late_event_keeps_a_version_from_when_the_clock_went_back(sink, source):
    changes = [("c", 10, "a"), ("u", 5, "b"), ("u", 15, "late"), ("u", 20, "c")]
    *first, late, last = (change_at(source, op, tick, id=1, v=v) for op, tick, v in changes)
    sink.feed(first, dataclasses.replace(last, partition=1))
    sink.feed(late)
    assert versions(sink) == [(1, "a", 10, 10), (1, "b", 10, 15), (1, "late", 15, 20), (1, "c", 20, None)]


def test_a_late_value_follows_a_key_change(sink, source):
    first, late = source.insert(id=1, v="a"), source.update(id=1, v="b")
    sink.feed(first, source.change_key({"id": 1}, (1, 1), id=2, v=PLACEHOLDER))
    sink.feed(late)
    assert versions(sink) == [(1, "a", 1, 2), (1, "b", 2, 3), (2, "b", 3, None)]


def test_a_late_truncate_closes_what_a_later_one_had(sink, source):
    first, late = source.insert(id=1, v="a"), source.truncate(partition=1)
    sink.feed(first, source.truncate())
    sink.feed(late)
    assert versions(sink) == [(1, "a", 1, 2)]


def test_a_snapshot_under_a_new_key_closes_the_old_keys_versions(sink, source):
    sink.set(resnapshot="replace")
    sink.feed(source.insert(id=1, v="a"))
    source.columns["tenant"], source.key = STRING, ("id", "tenant")
    sink.feed(source.read_all({"id": 1, "tenant": "t", "v": "a"}, {"id": 2, "tenant": "t", "v": "x"}))
    assert versions(sink, columns="tenant") == [(1, None, 1, 2), (1, "t", 2, None), (2, "t", 2, None)]


def test_small_events_of_wide_rows_are_applied_in_several_commits(sink, source, items):
    rng = random.Random(0)
    sink.configure(maintenance={"compact": False})
    sink.feed(source.insert(id=id, v=rng.randbytes(10_000).hex()) for id in range(1000))
    before = len(items.ids())
    sink.configure(memory={"limit": "64MiB"})
    sink.feed(source.delete(id=id) for id in range(1000))
    assert sink.arrow()["_is_current"].to_pylist() == [False] * 1000
    assert len(items.ids()) - before > 2
