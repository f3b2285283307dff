"""Where Kafka's key is not the row's key: it shifts, is shared, is masked, or the user has named another."""

import pytest

from bed.frazil import FORMATS
from bed.jobs.sink import assert_mentions
from bed.stream.debezium import Position, Table
from bed.stream.schemas import INT, STRING, required, temporal, text


def shift(table, values, partitions=1):
    """`SET id = id + 1` under a deferrable key, where each row moves before the next has left."""
    start, events = table.advance(), []
    for id, v in enumerate(values, 1):
        table.position = Position(table.position.lsn, start.ts_ms)
        events.append(table.change_key({"id": id, "v": v}, (id % partitions, (id + 1) % partitions), id=id + 1, v=v))
    return events


@pytest.mark.parametrize("partitions", [1, 3])
def test_shifted_keys_outlast_a_cut_in_the_statement_and_a_replay(sink, source, partitions):
    sink.feed([source.insert(id % partitions, id=id, v=v) for id, v in enumerate("abc", 1)])
    events = shift(source, "abc", partitions)
    sink.feed(events[0], status=None)
    sink.feed(events[1:])
    assert sink.column("v") == {2: "a", 3: "b", 4: "c"}
    for replayed in events:
        sink.feed(replayed)
    assert sink.column("v") == {2: "a", 3: "b", 4: "c"}


def test_shifted_keys_may_be_replayed_in_the_same_cut(sink, source):
    inserts, events = [source.insert(id=id, v=v) for id, v in enumerate("abc", 1)], shift(source, "abc")
    sink.feed(inserts, events, events)
    assert sink.column("v") == {2: "a", 3: "b", 4: "c"}


@pytest.mark.parametrize("old", [None, ""], ids=["null", "made up"])
@pytest.mark.parametrize(
    "settings", [{}, {"soft_deletes": True}, {"metadata_columns": ["op"]}, {"compute": {"w": "coalesce(v, 'none')"}}]
)
def test_a_key_may_change_twice_in_a_filtered_table_in_one_transaction(sink, source, settings, old):
    sink.set(where="v = 'a'", **settings)
    sink.feed(source.insert(id=1, v="a"))
    start = source.advance()
    for id in 1, 2:
        source.position = Position(source.position.lsn, start.ts_ms)
        sink.write(source.change_key({"id": id, "v": old}, id=id + 1, v="a"))
    sink.feed()
    assert [row["id"] for row in sink.rows() if not row.get("_deleted")] == [3]


def test_a_key_may_shift_onto_that_of_a_row_that_a_filter_leaves_out(sink, source):
    sink.set(where="v <> 'b'")
    sink.feed([source.insert(id=id, v=v) for id, v in enumerate("abc", 1)])
    sink.feed(shift(source, "abc"))
    assert sink.column("v") == {2: "a", 4: "c"}


def test_a_shared_key_shows_also_across_a_commit_inside_the_snapshot(sink, source, each_format):
    first, *rest = source.read_all({"id": 1, "v": "a"}, {"id": 1, "v": "b"}, {"id": 2, "v": "c"})
    sink.feed(first)
    sink.wait("duplicate_key", rest)


def test_a_snapshots_row_that_kafka_got_twice_is_no_shared_key(sink, source, feed):
    first, second, last = source.read_all(*({"id": id, "v": "a"} for id in (1, 2, 3)))
    feed([first, second], [second, last])
    assert sink.column("v") == {1: "a", 2: "a", 3: "a"}


def test_shards_whose_keys_overlap_wait(sink):
    east, west = (Table(name=name, topic="shop.public.items") for name in ("east", "west"))
    sink.wait("duplicate_key", east.read_all({"id": 1, "v": "a"}), west.read_all({"id": 1, "v": "b"}))


def test_two_inserts_of_one_key_in_one_transaction_wait(sink, source):
    first = source.insert(id=1, v="a")
    at = Position(source.position.lsn + 1, source.position.ts_ms, source.position.last_commit)
    sink.wait("missing_changes", first, source.event("c", after={"id": 1, "v": "b"}, at=at))


def test_an_insert_minutes_after_the_snapshot_read_its_key_shows_a_skipped_truncate(sink, source):
    sink.feed(source.read_all({"id": 1, "v": "a"}, {"id": 2, "v": "b"}))
    source.position = Position(source.position.lsn, source.position.ts_ms + 300_000)
    sink.wait("missing_changes", source.insert(id=1, v="new"))


def test_a_late_insert_whose_delete_is_applied_already_shows_no_missing_change(sink, source):
    late = [source.insert(partition=2, id=2, v="other")]
    applied = [source.insert(partition=0, id=1, v="first"), source.delete(partition=1, id=1)]
    late.append(source.insert(partition=2, id=1, v="second"))
    sink.feed(applied, source.update(partition=1, id=1, v="third"))
    sink.feed(late, [source.insert(partition=n, id=10 + n, v="later") for n in range(3)])
    assert sink.column("v") == {1: "third", 2: "other", 10: "later", 11: "later", 12: "later"}


@pytest.mark.parametrize("deletes", FORMATS)
def test_rows_are_replaced_while_an_insert_awaits_its_delete_from_another_partition(sink, source, deletes):
    sink.set(deletes=deletes)
    first = [source.insert(partition=0, id=1, v="first"), source.insert(partition=1, id=2, v="old")]
    first.append(source.insert(partition=1, id=3, v="gone"))
    late = source.delete(partition=1, id=1)
    sink.feed(first, source.insert(partition=0, id=1, v="second"))
    sink.feed(source.update(partition=0, id=2, v="new"), source.delete(partition=0, id=3))
    assert sink.column("v") == {1: "second", 2: "new"}
    sink.feed(late)
    assert sink.column("v") == {1: "second", 2: "new"}


@pytest.mark.parametrize("schemas", [True, False], ids=["schemas", "schemaless"])
@pytest.mark.parametrize(
    ("kind", "real", "invented"),
    [
        (INT | {"default": 5}, 1, 5),
        (text("Json"), "1", "{}"),
        (temporal("ZonedTimestamp"), "2026-01-01T00:00:00Z", "1970-01-01T00:00:00.000000Z"),
    ],
    ids=["a default", "jsonb", "timestamptz"],
)
def test_a_delete_of_invented_values_removes_no_other_row(sink, schemas, kind, real, invented):
    sink.set(key=["slot"])
    table = Table({"slot": required(INT), "x": required(kind)}, schemas=schemas)
    sink.feed(table.insert(id=1, slot=0, x=real), table.insert(id=2, slot=7, x=real))
    sink.wait("unidentified_row", table.delete(id=2, slot=0, x=invented))


@pytest.mark.parametrize(("slot", "added"), [(0, {"__deleted": "true"}), (8, {"__op": "u"})], ids=["delete", "update"])
def test_a_flattened_change_lacks_the_old_value_of_the_users_key_too(sink, slot, added):
    sink.set(key=["slot"])
    table = Table({"slot": required(INT)})
    sink.feed(table.flattened({"id": id, "slot": own}, {"__op": "c"}) for id, own in ((1, 0), (2, 7)))
    sink.wait("unidentified_row", table.flattened({"id": 2, "slot": slot}, added))


def test_a_flattened_table_may_lose_its_key(sink, source, feed):
    first = source.flattened({"id": 1, "v": "a"}, {"__op": "c"})
    source.key = ()
    feed(first, source.flattened({"id": 1, "v": "b"}, {"__op": "c"}))
    assert [row["v"] for row in sink.rows(by="v")] == ["a", "b"]


def test_flattened_rows_with_a_masked_key_need_their_deletes_as_rows(sink):
    def masked(topic, id, **added):
        record = Table({"id": STRING}, name=topic).flattened({"id": f"hash {id}"}, {"__op": "c"} | added)
        record.key["payload"]["id"] = id
        return record

    assert_mentions(sink.feed(masked("items", "a"), status=1), "delete.tombstone.handling.mode to rewrite")
    changes = [("a", "false"), ("b", "false"), ("a", "true")]
    sink.feed((masked("other", id, __deleted=deleted) for id, deleted in changes), status=1)
    assert sink.rows("shop_public.other") == [{"id": "hash b"}]
