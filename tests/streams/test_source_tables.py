"""Several source tables on one topic: shards, or the partitions of a PostgreSQL table."""

import pytest

from bed.jobs.sink import assert_mentions, rebuild
from bed.stream.debezium import Table
from bed.stream.schemas import INT, STRING


@pytest.fixture(params=[("id",), ()], ids=["keyed", "keyless"])
def key(request):
    return request.param


class Shards:
    """Tables of one database, so each event is later than all before it."""

    def __init__(self, key, *names):
        columns = {"id": INT, "v": STRING}
        self._tables = {name: Table(columns, name, key, topic="shop.public.items") for name in names}
        self._last = self._tables[names[0]]

    def __getitem__(self, name):
        self._tables[name].position, self._last = self._last.position, self._tables[name]
        return self._last


def test_the_second_source_table_adds_a_column_and_a_truncate_takes_only_its_own_rows(sink, key, each_format):
    shards = Shards(key, "east", "west")
    sink.feed(shards["east"].insert(id=1), shards["east"].insert(id=2))
    assert "_source_table" not in sink.types()
    sink.feed(shards["west"].insert(id=3))
    assert sink.column("_source_table") == {1: "shop.public.east", 2: "shop.public.east", 3: "shop.public.west"}
    sink.feed(shards["east"].delete(id=2), shards["east"].truncate(), shards["east"].insert(id=4))
    assert sink.column("_source_table") == {3: "shop.public.west", 4: "shop.public.east"}


def test_a_late_truncate_spares_its_own_newer_rows_and_those_of_others(sink, key):
    shards = Shards(key, "east", "west")
    old = [shards["east"].insert(id=1, partition=1), shards["west"].insert(id=2, partition=1)]
    truncate = shards["east"].truncate()
    sink.feed(old, shards["east"].insert(id=3, partition=1))
    sink.feed(truncate)
    assert sink.column("v").keys() == {2, 3}


def test_a_late_truncate_spares_a_key_that_has_since_gone_to_another_table(sink, each_format):
    shards = Shards(("id",), "east", "west")
    old = [shards["east"].insert(id=1, partition=1), shards["west"].insert(id=2, partition=1)]
    truncate = shards["east"].truncate()
    moved = [shards["east"].insert(id=3, partition=1), shards["east"].delete(id=3, partition=1)]
    sink.feed(old, moved, shards["west"].insert(id=3, v="moved", partition=1))
    sink.feed(truncate)
    assert sink.column("v") == {2: None, 3: "moved"}


@pytest.mark.parametrize("late", ["truncate", "changes"])
def test_late_events_bring_back_no_row_that_another_table_has_truncated(sink, late):
    shards = Shards(("id",), "east", "west")
    old = [shards["east"].insert(id=1, partition=1), shards["west"].insert(id=2, partition=1)]
    truncate, partition = shards["east"].truncate(), int(late == "truncate")
    changes = [shards["east"].insert(id=3, partition=partition), shards["east"].delete(id=3, partition=partition)]
    newer = [shards["west"].insert(id=3, partition=1), shards["west"].truncate(partition=1)]
    newer.append(shards["east"].insert(id=4, partition=1))
    sink.feed(old, changes if late == "truncate" else truncate, newer)
    sink.feed(truncate if late == "truncate" else changes)
    assert sink.column("v").keys() == {4}


def test_a_late_truncate_lets_in_the_later_row_that_its_own_had_outranked(sink):
    sink.set(order_by="v")
    shards = Shards(("id",), "east", "west")
    old = [shards["east"].insert(id=1, v="9", partition=1), shards["west"].insert(id=2, v="5", partition=1)]
    truncate = shards["east"].truncate()
    sink.feed(old, shards["west"].insert(id=1, v="1", partition=1))
    sink.feed(truncate)
    assert sink.column("v") == {1: "1", 2: "5"}


def test_a_truncated_row_outranks_no_later_one(sink, feed):
    sink.set(order_by="v")
    shards = Shards(("id",), "east", "west")
    old = [shards["east"].insert(id=1, v="5"), shards["west"].insert(id=2, v="5")]
    feed(old, [shards["east"].truncate(), shards["east"].insert(id=1, v="1"), shards["west"].update(id=2, v="1")])
    assert sink.column("v") == {1: "1", 2: "5"}


def test_a_snapshot_is_compared_with_its_own_tables_rows(sink, key):
    shards = Shards(key, "east", "west")
    sink.set(resnapshot="replace")
    sink.feed(shards["east"].read_all({"id": 1}, {"id": 2}), shards["west"].read_all({"id": 3}))
    sink.feed(shards["east"].read_all({"id": 2}))
    assert sink.column("v").keys() == {2, 3}


def test_each_is_altered_in_its_own_time(sink, key):
    shards = Shards(key, "east", "west")
    sink.feed(shards["east"].insert(id=1, v="a"), shards["west"].insert(id=2, v="b"))
    del shards["west"].columns["v"]
    sink.feed(shards["west"].insert(id=3), shards["east"].insert(id=4, v="d"))
    assert sink.column("v") == {1: "a", 2: None, 3: None, 4: "d"}


@pytest.mark.parametrize("partitions", [1, 2])
def test_keyless_rows_that_a_snapshot_read_in_a_parent_and_its_partition_wait_for_accept(sink, partitions):
    shards, rows = Shards((), "logs", "logs_1"), [{"id": 1}, {"id": 2}, {"id": 2}]
    reads = [shards[name].read_all(*rows, partitions=partitions) for name in ("logs", "logs_1")]
    assert_mentions(sink.wait("overlapping_sources", reads), 'accept = ["overlapping_sources"]')
    sink.set(accept=["overlapping_sources"])
    sink.feed(shards["logs_1"].delete(id=1))
    assert ([row["id"] for row in sink.rows()], sink.losses()) == ([2, 2], {"overlapping_sources": 3})


@pytest.mark.parametrize("accepts", [False, True], ids=["rebuild", "accept"])
def test_rows_from_before_any_event_named_its_table_are_not_taken_for_the_first_ones(sink, accepts):
    shards = Shards(("id",), "east", "west")
    [old] = shards["west"].read_all({"id": 1})
    old.value = old.value["payload"]
    old.value["source"]["hidden"] = old.value["source"].pop("table")
    sink.feed(old)
    new = [shards["east"].insert(id=2), shards["west"].insert(id=3)]
    assert_mentions(sink.wait("unknown_source", new), "frazil rebuild")
    if accepts:
        sink.set(accept=["unknown_source"])
        sink.feed()
    else:
        # As if the topic had named the table all along, and an earlier release had not stored that.
        first, *rest = sink.dump.read_bytes().splitlines(keepends=True)
        sink.dump.write_bytes(b"".join([first.replace(b"hidden", b"table"), *rest]))
        rebuild(sink)
    first = "shop.public.east" if accepts else "shop.public.west"
    assert sink.column("_source_table") == {1: first, 2: "shop.public.east", 3: "shop.public.west"}


def test_a_source_column_of_that_name_stops_until_it_is_renamed(sink):
    shards = Shards(("id",), "east", "west")
    for name in ("east", "west"):
        shards[name].columns["_source_table"] = STRING
    events = [shards["east"].insert(id=1, _source_table="a"), shards["west"].insert(id=2, _source_table="b")]
    assert_mentions(sink.feed(events, status=2), "`renamed`")
    sink.set(renamed={"_source_table": "own"})
    sink.feed()
    assert sink.column("own") == {1: "a", 2: "b"}
    assert sink.column("_source_table") == {1: "shop.public.east", 2: "shop.public.west"}


def test_a_replay_does_not_take_a_row_back_to_its_former_partition(sink, feed):
    old, new = (Table(name=name, topic="shop.public.items") for name in ("old", "new"))
    insert, delete = old.insert(id=1, v="old"), old.delete(id=1)
    new.position = old.position
    feed([insert, delete, new.insert(id=1, v="new")], insert)
    assert sink.column("v") == {1: "new"}
