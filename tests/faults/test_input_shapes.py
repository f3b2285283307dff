"""Memory holds on inputs of odd shapes, and each ends with its rows or with a refusal that names a limit."""

import contextlib
import itertools
import re
import time

import pytest

from bed.jobs.sink import ITEMS
from bed.stream.debezium import Table
from bed.stream.dump import Record, line
from bed.stream.schemas import LONG, STRING
from bed.usage import MIB, peak_bytes

TOPIC = "shop.public.items"
SMALL, DEFAULT = 128 * MIB, 1024 * MIB
HANG_SECONDS = 120
HOT_EVENTS, REPLAYED = 130_000, 20_000
WIDE_ROWS, WIDE_COLUMNS, NARROW_ROWS = 15_000, 500, 200_000


def hot_key_replay():
    """Ten keys change on three partitions. The connector sends the first events again, and then a new one for each."""
    table = Table({"n": LONG, "body": STRING}, schemas=False)

    def update(n):
        return table.update(id=n % 10, n=n, body=f"{n:010}" * 200, partition=n % 10 % 3)

    replayed = [update(n) for n in range(REPLAYED)]
    yield from replayed
    yield from map(update, range(REPLAYED, HOT_EVENTS - 10))
    yield from replayed
    yield from map(update, range(HOT_EVENTS - 10, HOT_EVENTS))


def wide_row(id):
    return {"id": id} | {f"c{n}": f"{id * 7919 + n:x}" if n % 2 else id * n for n in range(WIDE_COLUMNS - 1)}


def wide_snapshot(rows=WIDE_ROWS):
    table = Table({f"c{n}": STRING if n % 2 else LONG for n in range(WIDE_COLUMNS - 1)}, schemas=False)
    return (table.read(**wide_row(id)) for id in range(rows))


def a_new_field_each(count):
    """A JSON object used as a map."""
    return (Record(TOPIC, None, {"id": id, "seen": {f"user{id}": id}}) for id in range(count))


def one_wide_record():
    yield from (Record(TOPIC, None, {"id": id}) for id in range(NARROW_ROWS))
    yield Record(TOPIC, None, {"id": NARROW_ROWS} | {f"f{n}": n for n in range(8999)})


def write(path, records):
    """Holds no record in memory, unlike `Sink.write`."""
    ends = {}
    with path.open("wb") as file:
        for record in records:
            ends[record.partition] = ends.get(record.partition, -1) + 1
            file.write(line(record, ends[record.partition]))
    return path


def run_within(sink, records, limit=SMALL):
    """Returns the exit status and the log. A process that passes the bound is ended at once."""
    if limit != DEFAULT:
        sink.configure(memory={"limit": f"{limit // MIB} MiB"})
    process = sink.frazil.start("--from-file", write(sink.dump, records))
    peak, deadline = 0, time.monotonic() + HANG_SECONDS
    while process.running():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            peak = max(peak, peak_bytes(process))
        assert peak <= 1.25 * limit, f"{peak // MIB} MiB under a limit of {limit // MIB} MiB"
        assert time.monotonic() < deadline, f"still running:\n{process.output()[-2000:]}"
        time.sleep(0.02)
    print(f"peak: {peak // MIB} MiB, in {time.monotonic() - deadline + HANG_SECONDS:.1f} s")
    return process.wait(), process.output()


def assert_refused_by_a_limit(status, log):
    assert status == 1, log[-2000:]
    assert re.search(r"\d.* (columns|fields)|memory\.limit", log), log[-2000:]
    assert re.search(r"limit|at most|more than", log), log[-2000:]


def test_a_replay_of_hot_keys(sink):
    status, log = run_within(sink, hot_key_replay())
    assert status == 0, log
    assert sink.column("n") == {n % 10: n for n in range(HOT_EVENTS - 10, HOT_EVENTS)}


def test_equal_rows_without_a_key_come_and_go(sink):
    table = Table(key=(), schemas=False)
    pairs = ((table.insert(v="same"), table.event("d", {"v": "same"})) for _ in range(100_000))
    status, log = run_within(sink, itertools.chain(*pairs, [table.insert(v="same")]), DEFAULT)
    assert status == 0, log
    assert sink.arrow()["v"].to_pylist() == ["same"]


def test_a_late_row_without_a_key(sink):
    """Everything that was applied since is searched for its original, and none of it is held."""
    table = Table({"n": LONG, "body": STRING}, key=(), schemas=False)
    late = table.insert(n=-1, body="late", partition=1)
    applied = [table.insert(n=n, body=f"{n:010}" * 200) for n in range(100_000)]
    for records in applied, [*applied, late]:
        status, log = run_within(sink, records)
        assert status == 0, log
    assert sorted(sink.table(ITEMS).scan(selected_fields=("n",)).to_arrow()["n"].to_pylist()) == [*range(-1, 100_000)]


def test_a_snapshot_of_a_wide_table(sink):
    status, log = run_within(sink, wide_snapshot())
    assert status == 0, log
    rows = sink.arrow().sort_by("id")
    assert rows["id"].to_pylist() == list(range(WIDE_ROWS))
    sample = range(0, WIDE_ROWS, 499)
    assert rows.take(list(sample)).to_pylist() == [wide_row(id) for id in sample]


@pytest.mark.parametrize(("count", "limit"), [(1000, SMALL), (20_000, DEFAULT)], ids=["1,000", "20,000"])
def test_records_that_each_bring_a_new_field(sink, count, limit):
    status, log = run_within(sink, a_new_field_each(count), limit)
    if status:
        assert_refused_by_a_limit(status, log)
        return
    rows = sink.arrow().sort_by("id")
    assert rows["id"].to_pylist() == list(range(count))
    for id in range(0, count, 97):
        assert {name: v for name, v in rows["seen"][id].as_py().items() if v is not None} == {f"user{id}": id}


def test_one_wide_record_after_many_narrow_ones(sink):
    status, log = run_within(sink, one_wide_record())
    if status:
        assert_refused_by_a_limit(status, log)
    # Reading all columns would take the reader gigabytes.
    ids = sink.table(ITEMS).scan(selected_fields=("id",)).to_arrow()["id"].to_pylist()
    assert sorted(ids) == list(range(NARROW_ROWS + (status == 0)))
    if status == 0:
        last = sink.table(ITEMS).scan(f"id = {NARROW_ROWS}", ("f0", "f8998")).to_arrow()
        assert last.to_pylist() == [{"f0": 0, "f8998": 8998}]
