"""JSON without schemas: types are inferred, and grow when a value demands it, without losing any."""

import json
import math

import pytest

from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.schemas import STRING

# What a column holds over time, the type that it ends with, and the values then.
GROWTH = {
    "null_then_text": ([None, None, "a"], "string", [None, None, "a"]),
    "null_then_number": ([None, 5, None], "long", [None, 5, None]),
    "null_then_flag": ([None, None, True], "boolean", [None, None, True]),
    "small_then_large": ([1, 2**40, -(2**63)], "long", [1, 2**40, -(2**63)]),
    "whole_then_fraction": ([1, 2.5, 3], "double", [1.0, 2.5, 3.0]),
    "whole_then_infinite": ([1, "Infinity", "-Infinity"], "double", [1.0, math.inf, -math.inf]),
    "inexact_then_fraction": ([2**53 + 1, 0.5, 2], "string", [str(2**53 + 1), "0.5", "2"]),
    "fraction_then_inexact": ([0.5, 2**53 + 1, None], "string", ["0.5", str(2**53 + 1), None]),
    "beyond_long": ([1, 2**64 + 1, 2], "string", ["1", str(2**64 + 1), "2"]),
    "number_then_text": ([1, "n/a", 2], "string", ["1", "n/a", "2"]),
    "flag_then_text": ([True, "maybe", False], "string", ["true", "maybe", "false"]),
    "text_then_nan": (["a", "NaN", 1], "string", ["a", "NaN", "1"]),
    "empty_then_list": ([[], None, [1]], "list<long>", [[], None, [1]]),
    "list_of_whole_then_fraction": ([[1], [2.5], []], "list<double>", [[1.0], [2.5], []]),
}


def feed_steps(sink, records, together):
    for step in [records] if together else records:
        sink.feed(step)


@pytest.mark.parametrize("together", [True, False], ids=["one run", "a run each"])
@pytest.mark.parametrize("mode", ["upsert", "append"])
def test_a_column_grows_with_its_values(sink, mode, together):
    sink.set(mode=mode)
    table = Table(dict.fromkeys(GROWTH, STRING), schemas=False)
    feed_steps(sink, [table.insert(id=n, **{name: c[0][n] for name, c in GROWTH.items()}) for n in range(3)], together)
    types, rows = sink.types(), sink.rows()
    got = {name: (types[name], [row[name] for row in rows]) for name in GROWTH}
    assert got == {name: column[1:] for name, column in GROWTH.items()}


def test_a_rewritten_column_gets_a_new_field_id_and_keeps_deletes(sink, each_format):
    table = Table(schemas=False)
    sink.feed([table.insert(id=n, v=n) for n in range(4)])
    sink.feed(table.delete(id=0), table.update(id=1, v=10))
    old_id = sink.table().schema().find_field("v").field_id
    sink.feed(table.update(id=2, v="NaN"), table.insert(id=4, v=0.5))
    values = sink.column("v")
    assert math.isnan(values.pop(2))
    assert values == {1: 10.0, 3: 3.0, 4: 0.5}
    assert sink.table().schema().find_field("v").field_id != old_id


def test_nan_may_come_before_the_first_number(sink):
    table = Table(schemas=False)
    sink.feed(table.insert(id=1, v="NaN"))
    sink.feed(table.insert(id=2, v=1.5))
    assert {key: str(value).lower() for key, value in sink.column("v").items()} == {1: "nan", 2: "1.5"}


def test_digits_that_a_double_would_lose_are_kept(sink):
    sink.feed(Record("shop.public.items", None, b'{"id": 1, "v": 0.12345678901234567890123, "huge": 1e400}'))
    [row] = sink.rows()
    assert row["v"] == "0.12345678901234567890123"
    assert row["huge"].lower() == "1e400"


def test_a_key_that_outgrows_its_type_still_finds_its_row(sink, each_format):
    table = Table(schemas=False)
    sink.feed(table.insert(id=1, v="a"), table.insert(id=2, v="a"), table.insert(id=3, v="a"))
    sink.feed(table.delete(id=3))
    sink.feed(table.insert(id="x", v="b"), table.update(id=1, v="c"))
    assert sink.column("v") == {"1": "c", "2": "a", "x": "b"}


@pytest.mark.parametrize("together", [True, False], ids=["one run", "a run each"])
def test_objects_gain_fields(sink, together):
    values = [{"id": 1, "o": {"a": 1}}, {"o": {"b": "x", "a": 2.5}, "id": 2, "more": True}, {"id": 3, "o": {}}]
    feed_steps(sink, [Record("shop.public.items", None, value) for value in values], together)
    assert sink.column("o") == {1: {"a": 1.0, "b": None}, 2: {"a": 2.5, "b": "x"}, 3: {"a": None, "b": None}}
    assert sink.column("more") == {1: None, 2: True, 3: None}


@pytest.mark.parametrize("together", [True, False], ids=["one run", "a run each"])
def test_a_column_of_mixed_shapes_keeps_them_as_json_text(sink, together):
    values = [{"a": 1}, [1, "x"], 7]
    feed_steps(sink, [Record("shop.public.items", None, {"id": n, "v": v}) for n, v in enumerate(values)], together)
    assert [json.loads(text) for text in sink.column("v").values()] == values


def test_columns_named_like_the_converters_wrapper_are_columns(sink):
    sink.feed(Record("shop.public.items", None, {"id": 1, "schema": "public", "payload": "text", "op": "x"}))
    assert sink.rows() == [{"id": 1, "schema": "public", "payload": "text", "op": "x"}]
