"""Batches that need a writer for each of many partitions or columns stay within `memory.limit`."""

import random

import pytest

from bed.readers import read_duckdb
from bed.stream.debezium import terse_event
from bed.stream.dump import Record, append_to
from bed.usage import MIB, peak_bytes_at_exit

pytestmark = pytest.mark.full
LIMIT_MIB = 256
TOPIC, TABLE = "wide.public.rows", "wide_public.rows"


def write_dump(path, ops_and_rows):
    path.unlink(missing_ok=True)
    events = enumerate(ops_and_rows)
    append_to(
        path,
        (
            Record(TOPIC, {"id": row["id"]}, terse_event(op, row, n), timestamp=None, offset=n)
            for n, (op, row) in events
        ),
    )


@pytest.mark.parametrize("deletes", ["position", "rewrite"])
@pytest.mark.parametrize(
    ("count", "columns", "partitions"), [(15_000, 6, 5000), (8000, 300, 20)], ids=["5000 partitions", "300 columns"]
)
def test_peak_memory(frazil, count, columns, partitions, deletes):
    noise = random.Random(0)

    def row(number, moved=0):
        values = {f"c{column}": noise.getrandbits(60) for column in range(0, columns - 2, 2)}
        values |= {f"c{column}": noise.randbytes(8).hex() for column in range(1, columns - 2, 2)}
        return {"id": number, "part": (number + moved) % partitions, **values}

    inserts = [("c", row(number)) for number in range(count)]
    updates = [("u", row(number, moved=1)) for number in range(0, count, 3)]
    settings = {"deletes": deletes, "partition_by": ["part"]}
    frazil.configure(memory={"limit": f"{LIMIT_MIB}MiB"}, commit={"interval": "10min"}, defaults=settings)
    for events in (inserts, inserts + updates):
        write_dump(frazil.directory / "dump.jsonl", events)
        peak = peak_bytes_at_exit(frazil.start("--from-file", "dump.jsonl")) / MIB
        print(f"peak: {peak:.0f} MiB")
        assert 0 < peak <= LIMIT_MIB

    expected = {row["id"]: row for _, row in inserts + updates}
    assert read_duckdb(frazil.location(TABLE)).sort_by("id").to_pylist() == list(expected.values())
