"""A bad record stops its table or becomes a dead letter, and names from the stream stay data."""

import dataclasses
import json
import re
from datetime import UTC, datetime

import pytest

from bed.jobs.sink import DEAD_LETTERS, ITEMS, assert_mentions
from bed.stream.debezium import Table
from bed.stream.dump import Record, wire
from bed.stream.schemas import BYTES, INT, STRING, decimal, temporal, unscaled

TOPIC = "shop.public.items"
COLUMNS = {"qty": INT, "raw": BYTES, "price": decimal(4, 2), "at": temporal("ZonedTimestamp"), "v": STRING}
CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def spoiled(table):
    """Records that are wrong in one way each, with a word that the cause must hold."""
    good = table.insert(id=9, v="text")

    def with_value(value):
        return dataclasses.replace(good, value=value)

    return [
        (table.insert(id=9, qty="many"), "qty"),
        (table.insert(id=9, qty=2**31), "qty"),
        (table.insert(id=9, qty=1.5), "qty"),
        (table.insert(id=9, raw="not base64!"), "raw"),
        (table.insert(id=9, price=unscaled("100.00")), "price"),
        (table.insert(id=9, at="yesterday"), "at"),
        (table.insert(id=None), "id"),
        (table.event("x", after={"id": 9}), "op"),
        (dataclasses.replace(table.event("c"), key=good.key), "after"),
        (with_value(wire(good.value)[:-20]), "JSON"),
        (with_value(wire(good.value) + b"}"), "JSON"),
        (with_value(wire(good.value).replace(b"text", b"te\xff\xfe")), "UTF-8"),
        (with_value(b"\xde\xad\xbe\xef"), "JSON"),
    ]


def test_a_bad_record_stops_only_its_table_and_exactly_there(sink):
    items, other = Table(COLUMNS), Table(name="other")
    records = [
        items.insert(id=1, partition=4),
        items.insert(id=2, qty="many", partition=4),
        items.insert(id=3, partition=4),
    ]
    records[0].offset = 70
    sink.write(other.insert(id=1), records, other.insert(id=2))
    for _ in range(2):
        assert_mentions(sink.feed(status=1), TOPIC, "partition 4", "offset 71", "qty", "errors.tolerance")
        assert sink.column("qty") == {1: None}
        assert sink.offsets() == {4: 71}
    assert len(sink.rows("shop_public.other")) == 2

    sink.configure(errors={"tolerance": "all"})
    sink.feed()
    assert sink.column("qty") == {1: None, 3: None}
    assert sink.column("partition", DEAD_LETTERS, by="offset") == {71: 4}


def test_dead_letters_hold_each_bad_record_byte_for_byte_and_once(sink):
    sink.configure(errors={"tolerance": "all"})
    table = Table(COLUMNS)
    bad = spoiled(table)
    for number, (record, _) in enumerate(bad):
        record.headers, record.timestamp = [("trace", "é"), ("trace", "2")], 1000
        sink.write(record, table.insert(id=100 + number, qty=number))
    sink.feed()
    sink.feed()
    assert sink.column("qty") == {100 + number: number for number in range(len(bad))}
    letters = sink.rows(DEAD_LETTERS, "offset")
    assert [letter["offset"] for letter in letters] == list(range(0, 2 * len(bad), 2))
    for letter, (record, word) in zip(letters, bad, strict=True):
        assert_mentions(letter["cause"], word)
        assert (letter["key"], letter["value"]) == (wire(record.key), wire(record.value))
        assert (letter["topic"], letter["partition"]) == (TOPIC, 0)
        assert letter["timestamp"] == datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
        assert letter["headers"] == [{"key": "trace", "value": "é".encode()}, {"key": "trace", "value": b"2"}]


def test_a_topic_may_begin_and_end_with_dead_letters(sink):
    sink.configure(errors={"tolerance": "all", "table": "ops.rejects"})
    table = Table()
    sink.feed(Record(TOPIC, None, b"garbage"))
    sink.feed(table.insert(id=1, v="a"), table.update(id=1, v="b"), Record(TOPIC, None, b"garbage"))
    assert sink.column("v") == {1: "b"}
    assert sink.offsets() == {0: 4}
    assert {row["offset"] for row in sink.rows("ops.rejects", "offset")} == {0, 3}


def test_a_dead_letter_leaves_no_mark_on_the_schema(sink):
    sink.configure(errors={"tolerance": "all"})
    sink.feed(Record(TOPIC, None, value) for value in ({"id": 1}, b'{"id": "x", "junk": 1, ', {"id": 2}))
    assert sink.rows() == [{"id": 1}, {"id": 2}]


def nested(depth):
    return b'{"id": 2, "v": ' + b'{"v": ' * depth + b"1" + b"}" * depth + b"}"


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        (lambda: b'{"id": 2, "v": "' + b"x" * (64 << 20) + b'"}', "64"),
        (lambda: nested(40), "32"),
        (lambda: b'{"id": 2, "v": ' + b"[" * 1_000_000, "32"),
        (lambda: {f"c{n}": n for n in range(10_001)}, "10000"),
        (lambda: {"schema": {"type": "struct", "fields": [], "doc": "x" * (8 << 20)}, "payload": {}}, "8 MiB"),
    ],
    ids=["size", "depth", "endless depth", "columns", "schema"],
)
def test_past_a_limit_a_record_is_refused(sink, value, limit):
    log = sink.feed(Record(TOPIC, None, {"id": 1}), Record(TOPIC, None, value()), status=1)
    assert_mentions(log.replace(",000", "000"), "offset 1", limit)
    assert len(log) < 5000
    assert sink.rows() == [{"id": 1}]


def test_real_use_stays_within_the_limits(sink):
    wide = {"id": 1, "text": "x" * (5 << 20)} | {f"c{n}": n for n in range(1600)}
    sink.feed(Record(TOPIC, None, wide), Record("a.deep", None, nested(20)))
    assert sink.rows() == [wide]
    assert sink.rows("a.deep") == [json.loads(nested(20))]


def test_topic_names_reach_neither_outside_the_warehouse_nor_into_sql(sink):
    sink.frazil.warehouse = sink.frazil.directory / "a" / "b" / "c" / "warehouse"
    topics = [
        "..",
        "../../up",
        f"{sink.frazil.directory}/absolute",
        "x.y.../../up",
        "x'; DROP TABLE iceberg_tables;--",
        "t" * 249,
    ]
    sink.feed([Table(topic=topic).insert(id=1) for topic in topics], Table().insert(id=1, v="a"), status=None)
    assert sink.column("v") == {1: "a"}
    assert all(re.fullmatch(r"[a-z0-9_]+\.[a-z0-9_]+", name) for name in sink.locations())
    files = [path for path in sink.frazil.directory.rglob("*") if path.is_file() and path != sink.dump]
    assert [path for path in files if not {sink.frazil.warehouse, sink.frazil.state_dir} & set(path.parents)] == []


def test_column_names_are_kept_as_they_are(sink, each_format):
    names = ["../x", 'a"b', "c'; --", "d\ne", "Name", "f.g", " "]
    table = Table(dict.fromkeys(names, STRING), key=(names[0],))
    sink.feed(table.insert(**dict.fromkeys(names, "old")), table.insert(**dict.fromkeys(names, "other")))
    sink.feed(table.update(**{name: name for name in names} | {"../x": "old"}), table.delete(**{"../x": "other"}))
    assert sink.arrow().to_pylist() == [{name: name for name in names} | {"../x": "old"}]


def test_control_characters_never_reach_the_terminal(sink):
    nasty = "\x1b[2J\x07\x9b31m\r"
    table = Table({f"n{nasty}": INT, "v": STRING})
    records = [
        table.insert(id=1, v=nasty),
        table.insert(id=2, **{f"n{nasty}": nasty}),
        Record(f"t{nasty}", None, nasty.encode()),
    ]
    log = sink.feed(records, status=1)
    for output in (log, sink.frazil.call("scan", ITEMS).stdout, sink.frazil.call("status", status=1).stdout):
        assert not CONTROL.search(output), repr(output)
    assert sink.column("v") == {1: nasty}


def test_log_lines_name_their_table_topic_partition_and_snapshot_in_fields(sink, source):
    dump = sink.write(source.insert(id=1, v="a", partition=2), Record(TOPIC, None, b"{", partition=2))
    log = sink.frazil.run("--from-file", dump, "--log", "debug", "--log-format", "json", status=1).stderr
    lines = [line for line in map(json.loads, log.splitlines()) if line.get("table") == ITEMS]
    assert {(line["topic"], line["partition"]) for line in lines if "partition" in line} == {(TOPIC, 2)}
    assert sink.table().current_snapshot().snapshot_id in [line.get("snapshot") for line in lines]


def test_an_error_in_a_rows_syntax_names_a_byte_of_the_whole_value(sink):
    table = Table(schemas=False)
    first, second = table.insert(id=1, v="a"), table.insert(id=2, v="b")
    value = wire(second.value).replace(b'"b"}', b'"b",}')
    log = sink.feed(first, dataclasses.replace(second, value=value), status=1)
    assert_mentions(log, "invalid JSON", f"at byte {value.index(b',}') + 1}")
