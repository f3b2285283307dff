"""Settings that change what one table holds."""

from datetime import UTC, datetime, timedelta

import pytest

from bed.jobs.sink import ITEMS, assert_mentions
from bed.stream.debezium import PLACEHOLDER, START_MS, Table
from bed.stream.dump import Record
from bed.stream.schemas import INT, LONG, STRING, temporal


def instant(millis):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=millis)


@pytest.mark.usefixtures("each_encoding")
@pytest.mark.parametrize("setting", [{"include": ["id", "v"]}, {"exclude": ["secret"]}], ids=["include", "exclude"])
def test_a_column_left_out_is_stored_nowhere(sink, setting):
    sink.set(**setting)
    table = Table({"secret": STRING, "v": STRING})
    sink.feed(table.insert(id=1, secret="hidden", v="a"), table.update(id=1, secret=PLACEHOLDER, v="b"))
    assert sink.rows() == [{"id": 1, "v": "b"}]
    assert not [name for name in sink.locations() if "secret" in sink.types(name)]


def test_excluding_a_key_column_is_refused(sink):
    sink.set(exclude=["code"])
    log = sink.feed(Table({"code": STRING, "v": STRING}, key=("code",)).insert(code="a"), status=2)
    assert_mentions(log, "code", "exclude")


def test_an_excluded_column_may_change_in_any_way(sink):
    sink.set(exclude=["v"])
    table = Table({"v": INT})
    sink.feed(table.insert(id=1, v=1))
    table.columns["v"] = STRING
    sink.feed(table.insert(id=2, v="a"))
    assert sink.rows() == [{"id": 1}, {"id": 2}]


def test_metadata_columns_describe_the_last_event(sink):
    sink.set(metadata_columns=["op", "source_ts", "topic", "partition", "offset", "timestamp"])
    table = Table()
    sink.feed(table.insert(id=1, v="a", partition=2), table.update(id=1, v="b", partition=2))
    times = {"_source_ts": instant(START_MS + 2), "_timestamp": instant(START_MS + 9)}
    assert sink.rows() == [
        {"id": 1, "v": "b", "_op": "u", "_topic": table.topic, "_partition": 2, "_offset": 1} | times
    ]


def test_a_metadata_column_may_not_hide_one_of_the_source(sink):
    sink.set(metadata_columns=["op"])
    assert_mentions(sink.feed(Table({"_op": STRING}).insert(id=1, _op="mine"), status=2), "_op")


def test_source_columns_may_be_named_like_the_changelogs(sink):
    row = {"_frazil_op": "d", "_frazil_offset": "x", "_deleted": "y", "_topic": "z"}
    table = Table(dict.fromkeys(row, STRING))
    sink.feed(table.insert(id=1, **row))
    sink.feed(table.update(id=1, **row))
    assert sink.rows() == [{"id": 1} | row]


def test_a_soft_delete_keeps_the_last_values(sink, each_format):
    sink.set(soft_deletes=True)
    table = Table()
    sink.feed([table.insert(id=n, v=f"v{n}") for n in (1, 2, 3, 4)], table.delete(id=1, v=""))
    *second, its_tombstone = table.delete(id=2, v="")
    sink.feed(second, table.delete(id=3))
    sink.feed(its_tombstone, table.insert(id=3, v="back"))
    assert sink.column("v") == {1: "v1", 2: "v2", 3: "back", 4: "v4"}
    assert sink.column("_deleted") == {1: True, 2: True, 3: False, 4: False}


def test_a_lone_tombstone_is_a_soft_delete_too(sink):
    sink.set(mode="upsert", soft_deletes=True)
    sink.feed(Record("shop.public.items", {"id": 1}, {"id": 1, "v": "a"}))
    sink.feed(Record("shop.public.items", {"id": 1}, None))
    assert sink.rows() == [{"id": 1, "v": "a", "_deleted": True}]


def test_order_by_lets_the_greater_value_win(sink, each_format):
    sink.set(order_by="version")
    table = Table({"version": LONG, "v": STRING})

    def put(id, version, v):
        return table.update(id=id, version=version, v=v)

    sink.feed(
        put(1, 10, "kept"),
        put(1, 9, "stale"),
        put(2, 5, "kept"),
        put(3, 5, "tied"),
        put(4, 5, "old"),
        put(5, 9, "gone"),
    )
    sink.drop_caches()
    sink.feed(put(2, -1, "stale"), put(3, 5, "kept"), put(4, 6, "kept"), table.delete(id=5, version=9))
    sink.feed(put(5, 1, "kept"), put(1, None, "stale"))
    assert sink.column("v") == dict.fromkeys(range(1, 6), "kept")


def test_order_by_does_not_hold_back_a_delete_that_carries_only_the_key(sink):
    sink.set(order_by="at")
    table = Table({"at": temporal("MicroTimestamp")})
    sink.feed(table.insert(id=1, at=5), table.insert(id=2, at=5), table.insert(id=3, at=5))
    sink.feed(table.delete(id=1), table.delete(id=2, at=0))
    assert [row["id"] for row in sink.rows()] == [3]


def test_order_by_must_name_a_column(sink):
    sink.set(order_by="verison")
    assert_mentions(sink.feed(Table({"version": LONG}).insert(id=1, version=1), status=2), "order_by", "verison")


@pytest.mark.usefixtures("each_encoding")
def test_append_mode_keeps_the_history_once(sink):
    sink.set(mode="append")
    table = Table()
    sink.feed(table.read(id=1, v="a"), table.insert(id=2, v="b"))
    sink.feed(table.update(id=1, v="c"), table.delete(id=2), table.truncate())
    sink.feed()
    history = [(1, "a", "r"), (2, "b", "c"), (1, "c", "u"), (2, None, "d"), (None, None, "t")]
    want = [{"id": id, "v": v, "_op": op, "_source_ts": instant(START_MS + n)} for n, (id, v, op) in enumerate(history)]
    assert sink.rows(by="_source_ts") == want
    assert sink.locations().keys() == {ITEMS}


def test_a_tables_own_settings_override_the_defaults(sink):
    sink.configure(defaults={"include": ["id"], "deletes": "vector", "properties": {"owner": "data team"}})
    sink.set(include=["id", "v"], deletes="rewrite")
    sink.feed(Table().insert(id=1, v="a"), Table(name="other").insert(id=1, v="a"))
    assert (sink.rows(), sink.rows("shop_public.other")) == ([{"id": 1, "v": "a"}], [{"id": 1}])
    assert {name: table["deletes"] for name, table in sink.frazil.tables().items()} == {
        ITEMS: "rewrite",
        "shop_public.other": "vector",
    }
    assert sink.table().properties["owner"] == "data team"
