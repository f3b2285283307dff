"""A table follows its source's schema with no restart, and stops alone where Iceberg cannot."""

from datetime import datetime
from decimal import Decimal

import pytest

from bed.jobs.sink import assert_mentions
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.schemas import DOUBLE, FLOAT, INT, LONG, STRING, array, decimal, required, struct, temporal, unscaled


@pytest.fixture(params=["one run", "a run each"])
def feed(sink, request):
    def steps(*groups):
        for group in [groups] if request.param == "one run" else groups:
            sink.feed(group)

    return steps


def field_id(sink, name):
    return sink.table().schema().find_field(name).field_id


@pytest.mark.usefixtures("each_encoding")
def test_every_compatible_change_and_then_a_replay_of_the_old_schema(sink, feed):
    old = {
        "n": INT,
        "f": FLOAT,
        "d": decimal(5, 2),
        "at": temporal("Timestamp"),
        "must": required(STRING),
        "gone": STRING,
    }
    table = Table(old)
    row = {"n": 1, "f": 0.5, "d": unscaled("1.50"), "at": 1000, "must": "m", "gone": "g"}
    first = [table.insert(id=n, **row) for n in (1, 2, 3)]
    table.columns = {"new": STRING, "id": LONG, "must": STRING, "at": temporal("MicroTimestamp")}
    table.columns |= {"d": decimal(20, 2), "f": DOUBLE, "n": LONG}
    wide = {"n": 2**40, "f": 0.1, "d": unscaled("123456789012.25"), "at": 1000, "new": "x"}
    feed(first, [table.update(id=1, **wide), table.insert(id=2**40, **wide)], first[2])

    kinds = {"id": "long", "n": "long", "f": "double", "d": "decimal(20, 2)", "at": "timestamp"}
    assert sink.types() == kinds | dict.fromkeys(["must", "gone", "new"], "string")
    before = row | {"d": Decimal("1.5"), "at": datetime(1970, 1, 1, 0, 0, 1), "new": None}
    after = wide | {
        "d": Decimal("123456789012.25"),
        "at": datetime(1970, 1, 1, 0, 0, 0, 1000),
        "must": None,
        "gone": None,
    }
    assert sink.rows() == [{"id": 1} | after, {"id": 2} | before, {"id": 3} | before, {"id": 2**40} | after]


def test_a_widened_key_finds_rows_written_under_the_narrow_one(sink, each_format):
    table = Table({"part": decimal(4, 2), "v": STRING}, key=("id", "part"))
    part = unscaled("1.50")
    sink.feed([table.insert(id=n, part=part, v="old") for n in (-1, 1, 2, 3)])
    sink.feed(table.delete(id=3, part=part))
    table.columns |= {"id": LONG, "part": decimal(30, 2)}
    sink.feed(table.update(id=-1, part=part, v="new"), table.delete(id=2, part=part))
    assert sink.column("v") == {-1: "new", 1: "old"}


def test_nested_types_grow_too(sink, feed):
    table = Table({"o": struct({"a": INT, "gone": INT}), "list": array(INT)})
    first = table.insert(id=1, o={"a": 1, "gone": 2}, list=[1])
    table.columns |= {"o": struct({"b": STRING, "a": LONG}), "list": array(LONG)}
    feed(first, table.insert(id=2, o={"a": 2**40, "b": "x"}, list=[2**40]))
    assert sink.column("o") == {1: {"a": 1, "gone": 2, "b": None}, 2: {"a": 2**40, "gone": None, "b": "x"}}
    assert sink.column("list") == {1: [1], 2: [2**40]}


@pytest.mark.parametrize(
    ("old", "new", "values", "named", "setting", "result"),
    [
        (INT, STRING, (1, "one"), ("int", "string"), "string", {1: "1", 2: "one"}),
        (
            decimal(6, 2),
            decimal(8, 4),
            (unscaled("1.50"), unscaled("0.1234")),
            ("decimal(6,2)", "decimal(8,4)"),
            "decimal(8,4)",
            {1: Decimal("1.5"), 2: Decimal("0.1234")},
        ),
    ],
    ids=["int to text", "another scale"],
)
def test_an_incompatible_change_stops_one_table_until_column_types_is_set(
    sink, old, new, values, named, setting, result
):
    items, other = Table({"amount": old}), Table(name="other")
    sink.feed(items.insert(id=1, amount=values[0]), other.insert(id=1, v="a"))
    items.columns["amount"] = new
    log = sink.feed(items.insert(id=2, amount=values[1]), other.insert(id=2, v="b"), status=1)
    assert_mentions(log.replace(", ", ","), "shop_public.items", "amount", "column_types", *named)
    assert sink.offsets() == {0: 1}
    assert sink.column("v", "shop_public.other") == {1: "a", 2: "b"}

    sink.set(column_types={"amount": setting})
    sink.feed()
    assert sink.column("amount") == result


def test_an_incompatible_change_inside_a_batch_keeps_what_came_before(sink):
    """It is no fault of one record, so dead letters would swallow the whole topic from there on."""
    sink.configure(errors={"tolerance": "all"})
    table = Table({"amount": INT})
    first = table.insert(id=1, amount=1)
    table.columns["amount"] = STRING
    assert_mentions(sink.feed(first, table.insert(id=2, amount="one"), status=1), "amount", "column_types")
    assert sink.column("amount") == {1: 1}
    assert sink.offsets() == {0: 1}


def test_column_types_rewrites_a_live_column(sink, each_format):
    table = Table({"v": INT})
    sink.feed([table.insert(id=n, v=n) for n in range(3)])
    sink.feed(table.delete(id=0))
    sink.set(column_types={"v": "string"})
    sink.feed(table.update(id=1, v=10))
    assert sink.column("v") == {1: "10", 2: "2"}


def test_other_key_columns_stop_the_table(sink):
    table = Table({"region": STRING})
    sink.feed(table.insert(id=1, region="a"))
    table.key = ("id", "region")
    assert_mentions(sink.feed(table.insert(id=1, region="b"), status=1), "shop_public.items", "key", "region")
    assert sink.column("region") == {1: "a"}


def renaming():
    table = Table({"note": STRING})
    before = [table.insert(id=n, note=f"old {n}") for n in (1, 2, 3)]
    table.columns = {"id": INT, "remark": STRING}
    return table, before


def test_renamed_keeps_the_field_id_and_the_old_values(sink, each_format):
    table, before = renaming()
    sink.feed(before)
    old_id = field_id(sink, "note")
    sink.set(renamed={"note": "remark"})
    sink.feed(table.update(id=1, remark="new"), table.update(id=2, remark=PLACEHOLDER), before[2])
    assert sink.rows() == [{"id": 1, "remark": "new"}, {"id": 2, "remark": "old 2"}, {"id": 3, "remark": "old 3"}]
    assert field_id(sink, "remark") == old_id


def test_renamed_set_from_the_start(sink, feed):
    table, before = renaming()
    sink.set(renamed={"note": "remark"})
    feed(before[:2], table.update(id=1, remark="new"))
    assert sink.rows() == [{"id": 1, "remark": "new"}, {"id": 2, "remark": "old 2"}]


def test_renamed_set_after_the_rename_has_flowed_merges_the_columns(sink, each_format):
    table, before = renaming()
    sink.feed(before)
    sink.feed(table.update(id=1, remark="new"), table.update(id=2, remark=None))
    assert sink.types().keys() == {"id", "note", "remark"}
    sink.set(renamed={"note": "remark"})
    sink.feed(table.insert(id=4, remark="later"))
    assert sink.types().keys() == {"id", "remark"}
    assert sink.column("remark") == {1: "new", 2: None, 3: "old 3", 4: "later"}


def test_renamed_applies_to_a_key_column(sink):
    table = Table()
    sink.feed(table.insert(id=1, v="a"), table.insert(id=2, v="a"))
    table.columns, table.key = {"item_id": INT, "v": STRING}, ("item_id",)
    sink.set(renamed={"id": "item_id"})
    sink.feed(table.update(item_id=1, v="b"))
    assert sink.column("v", by="item_id") == {1: "b", 2: "a"}
