"""`partition_by`: rows lie in the partitions that Iceberg's transforms give, and changes find them there."""

import contextlib
import re
import time
import uuid
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from pyiceberg.manifest import DataFileContent

from bed import readers
from bed.jobs.sink import assert_mentions
from bed.stream.debezium import PLACEHOLDER, Table
from bed.stream.schemas import BOOLEAN, BYTES, INT, LONG, STRING, b64, decimal, temporal, text, unscaled

ODD = [None, "", "null", "a/b", "../../up", "k=v", "é 日本 🎉", "50%", "%2F", "a?b#c", "x" * 400]


def data_files(sink):
    files = [entry.data_file for entry in readers.live_entries(sink.table())]
    return [file for file in files if file.content == DataFileContent.DATA]


def test_every_transform_agrees_with_pyiceberg(sink):
    moments = [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2024, 2, 29, 13)]
    micros, token = [-1, 1_709_211_600_000_000], uuid.UUID(int=2**100)
    # Per kind: the schema, two values as sent, the same as Python has them, and the transforms to try.
    kinds = {
        "int": (INT, [-7, 34], [-7, 34], ["{}", "bucket(16, {})", "truncate(10, {})"]),
        "long": (LONG, [-(2**40), 1], [-(2**40), 1], ["bucket(16, {})", "truncate(10, {})"]),
        "text": (STRING, ["🎉é日本", ""], ["🎉é日本", ""], ["bucket(16, {})", "truncate(2, {})"]),
        "raw": (BYTES, [b64(b"\0\xff\1"), ""], [b"\0\xff\1", b""], ["{}", "bucket(16, {})", "truncate(2, {})"]),
        "flag": (BOOLEAN, [True, False], [True, False], ["identity({})"]),
        "price": (
            decimal(9, 2),
            [unscaled("-1.28"), unscaled("10.65")],
            [Decimal("-1.28"), Decimal("10.65")],
            ["{}", "bucket(16, {})", "truncate(50, {})"],
        ),
        "day": (
            temporal("Date"),
            [-1, 19782],
            [-1, 19782],
            ["{}", "year({})", "month({})", "day({})", "bucket(16, {})"],
        ),
        "at": (
            temporal("MicroTimestamp"),
            micros,
            micros,
            ["{}", "year({})", "month({})", "day({})", "hour({})", "bucket(16, {})"],
        ),
        "zoned": (
            temporal("ZonedTimestamp"),
            [m.replace(tzinfo=UTC).isoformat() for m in moments],
            micros,
            ["{}", "day({})", "hour({})"],
        ),
        "token": (text("Uuid"), [str(token)] * 2, [token] * 2, ["bucket(16, {})"]),
    }
    columns = {f"{name}{n}": (*kind[:3], form) for name, kind in kinds.items() for n, form in enumerate(kind[3])}
    sink.configure(types={"uuid": True})
    sink.set(partition_by=[column[3].format(name) for name, column in columns.items()])
    table = Table({name: column[0] for name, column in columns.items()})
    sink.feed(
        [table.insert(id=n, **{name: column[1][n] for name, column in columns.items()}) for n in (0, 1)],
        table.insert(id=2),
    )

    result = sink.table()
    fields = result.spec().fields
    assert [result.schema().find_column_name(field.source_id) for field in fields] == list(columns)
    transforms = [field.transform.transform(result.schema().find_type(field.source_id)) for field in fields]

    want = [
        tuple(apply(column[2][n]) for apply, column in zip(transforms, columns.values(), strict=True)) for n in (0, 1)
    ]
    got = [tuple(file.partition[n] for n in range(len(fields))) for file in data_files(sink)]
    assert Counter(got) == Counter([*want, (None,) * len(fields)])


def test_rows_move_between_odd_partitions_and_deletes_find_them(sink, each_format):
    sink.set(partition_by=["v"])
    table = Table()
    ids = range(len(ODD))
    sink.feed([table.insert(id=n + start, v=ODD[n]) for n in ids for start in (0, 100, 200)])
    sink.drop_caches()
    sink.feed([[table.update(id=n, v=ODD[n - 1]), table.delete(id=n + 100, v="")] for n in ids])
    sink.feed([table.update(id=n + 200, v=ODD[n] and PLACEHOLDER) for n in ids])
    assert sink.column("v") == {n: ODD[n - 1] for n in ids} | {n + 200: ODD[n] for n in ids}
    assert {file.partition[0] for file in data_files(sink)} == set(ODD)
    home = urlsplit(sink.table().location()).path
    for file in data_files(sink):
        assert urlsplit(file.file_path).path.startswith(home)
        assert "/../" not in file.file_path


def test_a_key_column_partitions_too(sink, each_format):
    sink.set(partition_by=["bucket(4, id)"])
    table = Table()
    sink.feed([table.insert(id=n, v=f"v{n}") for n in range(8)])
    table.columns["id"] = LONG
    sink.feed(table.delete(id=0), table.update(id=1, v="new"), table.change_key({"id": 2}, id=2**40, v=PLACEHOLDER))
    assert sink.column("v") == {1: "new", 2**40: "v2"} | {n: f"v{n}" for n in range(3, 8)}


def test_changing_partition_by_rewrites_nothing_and_deletes_reach_old_rows(sink, each_format):
    table = Table({"v": STRING, "day": temporal("Date")})
    specs = [[], ["v"], ["month(day)", "bucket(2, id)"], []]
    for step, spec in enumerate(specs):
        before = {file.file_path for file in data_files(sink)} if step else set()
        sink.set(partition_by=spec)
        sink.feed([table.insert(id=step * 10 + n, v="old", day=40 * n) for n in range(3)])
        assert len(sink.table().spec().fields) == len(spec)
        assert before <= {file.file_path for file in data_files(sink)}
    sink.set(partition_by=["day"])
    sink.feed([[table.delete(id=start), table.update(id=start + 1, v="new", day=0)] for start in (0, 10, 20, 30)])
    assert sink.column("v") == {start + n: v for start in (0, 10, 20, 30) for n, v in [(1, "new"), (2, "old")]}


def test_an_append_only_table_is_partitioned_by_a_metadata_column(sink):
    sink.set(mode="append", partition_by=["day(_source_ts)", "_op"])
    table = Table()
    sink.feed(table.insert(id=1), table.insert(id=2), table.delete(id=1))
    assert {(file.partition[0], file.partition[1]): file.record_count for file in data_files(sink)} == {
        (19675, "c"): 2,
        (19675, "d"): 1,
    }


@pytest.mark.parametrize(("field", "word"), [("day(creatd)", "creatd"), ("hour(created)", "hour")])
def test_a_field_that_does_not_suit_the_columns_stops_the_table(sink, field, word):
    sink.set(partition_by=[field])
    log = sink.feed(Table({"created": temporal("Date")}).insert(id=1), Table(name="other").insert(id=1), status=2)
    assert_mentions(log, "partition_by", word)
    assert len(sink.rows("shop_public.other")) == 1


@pytest.mark.full
@pytest.mark.parametrize(("partitions", "columns"), [(5000, 1), (20, 300)])
def test_many_partitions_or_columns_stay_within_the_memory_limit(sink, partitions, columns):
    sink.configure(memory={"limit": "256MiB"})
    sink.set(partition_by=["c0"])
    table = Table({f"c{n}": STRING for n in range(columns)}, schemas=False)
    for make in (table.insert, table.update):
        dump = sink.write(
            [make(**dict.fromkeys(table.columns, f"v{n % partitions}") | {"id": n}) for n in range(10_000)]
        )
        assert peak_memory(sink.frazil.start("--from-file", dump)) < 256 << 20
    assert sink.arrow().num_rows == 10_000


def peak_memory(process):
    """Polls, since the peak that wait4 reports starts at that of the forking test process."""
    peak = 0
    while process.popen.poll() is None:
        with contextlib.suppress(OSError, TypeError):
            peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.popen.pid}/status").read_text())[1]) << 10
        time.sleep(0.02)
    assert process.popen.returncode == 0, process.output()
    assert peak
    return peak
