"""Which event wins: the later offset within a partition, the source's order across partitions."""

import dataclasses

import pytest

from bed.jobs.sink import assert_mentions, rebuild
from bed.stream.debezium import START_MS, Position, Table, in_run, tombstone
from bed.stream.schemas import INT, STRING

CONNECTORS = ["postgresql", "mysql", "sqlserver", "oracle"]


def values(sink):
    return sorted(sink.arrow()["v"].to_pylist())


def fail_over(table):
    table.position = Position(5, table.position.ts_ms + 60_000)


@pytest.mark.parametrize("connector", CONNECTORS)
def test_a_replay_never_shows_older_values(sink, connector):
    table = Table(connector=connector)
    events = [
        table.insert(id=1, v="old"),
        table.insert(id=2, v="gone"),
        table.update(id=1, v="new"),
        table.delete(id=2),
    ]
    sink.feed(events)
    for event in [*events, *events[:2]]:
        sink.feed(event)
        assert sink.column("v") == {1: "new"}


def test_the_first_transaction_follows_the_snapshot_although_its_position_is_lower(sink):
    table = Table()
    sink.feed(table.read("last", id=1, v="read"))
    sink.feed(table.event("u", after={"id": 1, "v": "new"}, at=Position(900, START_MS - 20)))
    assert sink.column("v") == {1: "new"}


def test_offsets_may_have_gaps_and_a_tombstone_may_stand_alone(sink):
    table = Table()
    records = [table.insert(id=1, v="a"), table.insert(id=2, v="b")]
    sink.feed(dataclasses.replace(record, offset=offset) for record, offset in zip(records, (70, 75), strict=True))
    sink.feed(dataclasses.replace(tombstone(records[0]), offset=2**33))
    assert sink.column("v") == {2: "b"}
    assert sink.offsets() == {0: 2**33 + 1}


@pytest.mark.parametrize("connector", CONNECTORS)
def test_when_a_key_has_moved_its_older_events_lose(sink, connector):
    table = Table(connector=connector)
    sink.feed([table.insert(id=n, v="first") for n in (1, 2, 3)])
    late = [table.update(id=1, v="late"), table.update(id=2, v="late"), table.delete(id=3)]
    sink.feed(
        table.update(id=1, v="new", partition=1),
        table.delete(id=2, partition=1),
        table.insert(id=3, v="new", partition=1),
    )
    sink.drop_caches()
    sink.feed(late)
    assert sink.column("v") == {1: "new", 3: "new"}


@pytest.mark.parametrize("connector", ["postgresql", "mysql"])
def test_a_replay_may_span_the_move_of_a_key(sink, connector):
    table = Table(connector=connector)
    sink.feed(table.insert(id=1, v="old", partition=1))
    events = [table.update(id=1, v="old", partition=1), table.delete(id=1, partition=1), table.insert(id=1, v="new")]
    sink.feed(events, table.insert(id=2, v="last", partition=1), events)
    assert sink.column("v") == {1: "new", 2: "last"}


def test_a_truncate_drops_older_events_that_come_after_it(sink, each_format):
    table = Table()
    sink.feed(table.insert(id=1, v="old", partition=1))
    late = table.insert(id=2, v="old", partition=1)
    sink.feed(table.truncate(), table.insert(id=3, v="new"))
    sink.drop_caches()
    sink.feed(late, table.insert(id=4, v="new", partition=1))
    assert sink.column("v") == {3: "new", 4: "new"}


def test_a_late_truncate_spares_newer_rows(sink, each_format):
    table = Table()
    old = [table.insert(id=1, v="old"), table.insert(id=2, v="old", partition=1)]
    truncate = table.truncate()
    sink.feed(old, table.insert(id=3, v="new", partition=1))
    sink.feed(table.insert(id=2, v="new", partition=1))
    sink.feed(truncate)
    assert sink.column("v") == {2: "new", 3: "new"}


def test_positions_may_restart_after_a_failover(sink):
    table = Table()
    sink.feed(table.truncate(), table.insert(id=1, v="before"), table.insert(id=2, v="before"))
    fail_over(table)
    sink.feed(table.update(id=1, v="after", partition=1), table.insert(id=3, v="after", partition=1))
    assert sink.column("v") == {1: "after", 2: "before", 3: "after"}
    sink.feed(table.truncate(), table.insert(id=4, v="after", partition=1))
    assert sink.column("v") == {4: "after"}


def test_keyless_rows_are_a_multiset(sink, each_format):
    table = Table(key=())
    sink.feed([table.insert(v=v) for v in "aaabb"])
    sink.feed(table.delete(v="a"), table.update({"v": "b"}, v="c"))
    sink.drop_caches()
    sink.feed(table.delete(v="a"))
    assert values(sink) == ["a", "b", "c"]


def test_a_keyless_replay_counts_the_rows_that_share_a_position(sink):
    table = Table(key=())
    first = table.insert(v="a")
    copied = [table.event("c", after={"v": "b"}, at=Position(2000, START_MS + 9, 1990))] * 4
    sink.feed(first, copied[:2])
    sink.feed(first, copied[:1])
    sink.feed(copied[1:])
    assert values(sink) == ["a", "b", "b", "b", "b"]


def test_a_keyless_replay_may_land_on_other_partitions(sink):
    """A producer spreads records without a key as it likes, so a second copy need not follow the first."""
    table = Table(key=())
    events = [table.insert(v=v, partition=n) for n, v in enumerate("abc")]
    # Only the connector's run id tells these copies from equal rows of one COPY.
    first, second = ([("__debezium.context.runId", run)] for run in ("one", "two"))
    sink.feed(dataclasses.replace(event, headers=first) for event in events)
    sink.feed(dataclasses.replace(event, partition=0, headers=second) for event in events[1:])
    assert values(sink) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("connector", "op"), [("postgresql", "d"), ("postgresql", "u"), ("mysql", "c"), ("mysql", "d")]
)
def test_a_keyless_replay_of_only_the_newest_event(sink, connector, op):
    """Only PostgreSQL's inserts can share a position."""
    table = Table(key=(), connector=connector)
    first = [table.insert(v="a"), table.insert(v="a")]
    event = table.event(op, None if op == "c" else {"v": "a"}, None if op == "d" else {"v": "b"})
    sink.feed(first, event, event)
    assert values(sink) == {"d": ["a"], "u": ["a", "b"], "c": ["a", "a", "b"]}[op]


def test_keyless_deletes_of_equal_rows_may_overtake_each_other(sink):
    table = Table(key=())
    first = [table.insert(v="a"), table.insert(v="b")]
    late = [table.delete(v="b", partition=1), table.insert(v="b", partition=1)]
    sink.feed(first)
    sink.feed(table.delete(v="b"))
    sink.feed(late)
    assert values(sink) == ["a"]


@pytest.mark.parametrize("together", [True, False], ids=["one run", "a run each"])
def test_rows_of_one_copy_on_several_partitions_are_no_replay(sink, together):
    table = Table(key=())
    at = table.advance()
    first, second = (table.event("c", after={"v": "a"}, at=at, partition=partition) for partition in (0, 1))
    steps = [[first, table.insert(v="b")], [second]]
    for step in [steps] if together else steps:
        sink.feed(step)
    assert values(sink) == ["a", "a", "b"]


def test_a_keyless_delete_may_overtake_its_insert(sink):
    table = Table(key=())
    first, late = table.insert(v="a", partition=1), table.insert(v="b", partition=1)
    assert_mentions(sink.feed(first, table.delete(v="b")), "no equal row")
    sink.feed(late)
    assert values(sink) == ["a"]


@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
def test_a_keyless_row_is_found_after_its_columns_changed(sink, schemas):
    table = Table({"dropped": STRING, "v": STRING}, key=(), schemas=schemas)
    sink.feed(table.insert(v="a", dropped="x"), table.insert(v="b", dropped="x"))
    del table.columns["dropped"]
    gone = table.delete(v="a")
    table.columns["brief"] = STRING
    brief = table.insert(v="c", brief="x")
    del table.columns["brief"]
    sink.feed(gone, brief, table.delete(v="c"))
    assert values(sink) == ["b"]


@pytest.mark.parametrize("other", [1, 2], ids=["its partition has had events", "its partition has had none"])
@pytest.mark.parametrize("null_row", ["stays", "is deleted"])
def test_a_keyless_delete_before_its_insert_spares_a_row_that_lacks_an_added_column(sink, null_row, other):
    table = Table({"v": STRING}, key=())
    sink.feed(table.insert(v="twin"), table.insert(v="other", partition=other))
    table.columns["added"] = STRING
    late = table.insert(v="twin", added="x", partition=1)
    sink.feed(table.delete(v="twin", added="x"))
    sink.drop_caches()
    sink.feed(late, table.delete(v="twin", partition=1) if null_row == "is deleted" else [])
    want = [("other", None), ("twin", None)] if null_row == "stays" else [("other", None)]
    assert [(row["v"], row["added"]) for row in sink.rows(by="v")] == want


def test_a_late_truncate_does_not_bring_back_a_keyless_replay_that_began_before_it(sink):
    table = Table({"v": STRING}, key=())
    old, truncate, new = table.insert(v="old", partition=1), table.truncate(), table.insert(v="new", partition=1)
    sink.feed(old, new, old, new)
    sink.feed(truncate)
    assert values(sink) == ["new"]


def test_a_failover_is_no_keyless_replay(sink):
    table = Table(key=())
    sink.feed(table.insert(v="a"))
    fail_over(table)
    sink.feed(table.insert(v="b"))
    assert values(sink) == ["a", "b"]


def test_a_new_snapshot_may_replace_a_keyless_table(sink):
    sink.set(resnapshot="replace")
    table = Table(key=())
    sink.feed(table.read("first", v="a"), table.read("last", v="b"), table.insert(v="c"))
    table.advance()
    sink.feed(table.read("first", v="a"), table.read(v="a"))
    sink.feed(table.read("last", v="d"), table.insert(v="e"))
    assert values(sink) == ["a", "a", "d", "e"]


@pytest.mark.parametrize("remedy", ["key", "snapshot"])
def test_a_keyless_update_needs_the_old_row(sink, remedy):
    table = Table({"id": INT, "v": STRING}, key=())
    log = sink.feed(table.read_all({"id": 1, "v": "a"}), table.update(id=1, v="b"), status=1)
    assert_mentions(log, "shop.public.items", "REPLICA IDENTITY FULL", "dead letters", "resnapshot", "rebuild")
    assert values(sink) == ["a"]
    if remedy == "key":
        sink.set(key=["id"])
        rebuild(sink)
    else:
        sink.configure(errors={"tolerance": "all"})
        sink.set(resnapshot="replace")
        sink.feed(table.read_all({"id": 1, "v": "b"}))
    assert values(sink) == ["b"]
    sink.feed(table.update({"id": 1, "v": "b"}, id=1, v="c"))
    assert values(sink) == ["c"]


@pytest.mark.parametrize("runs", [("one", "two"), (None, None)], ids=["run ids", "no run ids"])
@pytest.mark.parametrize("connector", ["mysql", "oracle"])
def test_keyless_changes_may_share_a_position_and_still_be_replayed(sink, connector, runs):
    """A compressed binlog numbers each statement's rows anew, and two Oracle transactions can commit at one SCN."""
    table = Table(key=(), connector=connector, schemas=False)
    events = [table.event("c", after={"v": v}, at=Position(2000, START_MS)) for v in "abcd"]
    for event, step in zip(events, (0, 1, 0, 1), strict=True):
        event.value["source"] |= {"row": step} if connector == "mysql" else {"scn": str(1990 + step)}
    sink.feed(in_run(runs[0], events[:3]))
    sink.feed(in_run(runs[1], events))
    assert values(sink) == ["a", "b", "c", "d"]


def test_an_incremental_snapshot_doubles_no_keyless_row(sink):
    table = Table(key=())
    sink.feed(table.insert(v="a"))
    sink.feed(table.insert(v="b"), [table.read("incremental", v=v) for v in "abc"])
    assert values(sink) == ["a", "b", "c"]


@pytest.mark.parametrize("together", [True, False], ids=["one run", "a run each"])
def test_a_tombstone_in_another_partition_than_its_row_deletes_nothing(sink, together):
    table = Table()
    old, (delete, grave) = table.insert(id=1, v="old", partition=1), table.delete(id=1, partition=1)
    steps = [[old, delete, table.insert(id=1, v="new", partition=1)], dataclasses.replace(grave, partition=0)]
    for step in [steps] if together else steps:
        sink.feed(step)
    assert values(sink) == ["new"]


def test_a_compressed_transaction_may_change_its_own_rows(sink, feed):
    def change(op, row, **images):
        event = table.event(op, at=Position(2000, START_MS), **images)
        event.value["source"]["row"] = row
        return event

    table = Table(connector="mysql", schemas=False)
    inserts = [change("c", row, after={"id": row, "v": "old"}) for row in range(3)]
    feed(inserts, change("u", 0, after={"id": 2, "v": "new"}), change("d", 0, before={"id": 1}))
    assert sink.column("v") == {0: "old", 2: "new"}


def test_equal_keyless_rows_of_a_compressed_transaction_may_go_to_several_partitions(sink, feed):
    table = Table(key=(), connector="mysql")
    events = [table.event("c", after={"v": "a"}, at=Position(2000, START_MS), partition=n) for n in (0, 1)]
    replay = [dataclasses.replace(event, partition=0) for event in events]
    feed(*in_run("one", events), in_run("two", replay))
    assert values(sink) == ["a", "a"]


def test_a_keyless_delete_finds_its_row_in_the_same_compressed_transaction_on_another_partition(sink):
    table, at = Table(key=(), connector="mysql"), Position(2000, START_MS)
    sink.feed(table.event("c", after={"v": "a"}, at=at), table.event("d", {"v": "a"}, at=at, partition=1))
    sink.feed([table.insert(partition, v="b") for partition in (0, 1)])
    assert values(sink) == ["b", "b"]


@pytest.mark.parametrize("key", [("id",), ()], ids=["keyed", "keyless"])
def test_a_binlog_that_was_reset_is_no_replay(sink, feed, key):
    def on_server(event):
        event.value["source"]["server_id"] = 1
        return event

    table = Table({"id": INT, "v": STRING}, key=key, connector="mysql", schemas=False)
    first = on_server(table.insert(id=1, v="old"))
    fail_over(table)
    feed(first, on_server(table.update({"id": 1, "v": "old"}, id=1, v="new")))
    assert values(sink) == ["new"]


def test_one_run_may_send_a_lower_lsn_later(sink):
    table = Table(key=())
    sink.set(mode="upsert")
    events = [table.flattened({"v": v}, {"__op": "c", "__lsn": lsn}) for v, lsn in (("a", 20), ("b", 10))]
    sink.feed(in_run("one", events), in_run("two", events))
    assert values(sink) == ["a", "b"]
