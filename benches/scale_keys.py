"""A table whose key index is far larger than `memory.limit` takes updates of keys that are picked evenly."""

import array
import bisect
import random
import statistics
import sys
import time
from typing import Any

import duckdb
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.frazil import Frazil
from bed.process import wait_until
from bed.stream.debezium import terse_template
from bed.tables.watch import Watch
from bed.usage import MIB, cpu_seconds, open_bytes, peak_bytes
from scale_stage import PATIENCE_SECONDS, Result, Stage, stop

TOPIC, TABLE = "{}.public.accounts", "{}_public.accounts"
SMALL_KEYS = 1_000_000
RESTARTS = 3
SCHEMA = pa.schema(
    [pa.field("id", pa.int64(), False), ("version", pa.int64()), ("balance", pa.int64()), ("owner", pa.string())]
)
# A row follows from its id and version, here and in `Updates.send`.
ROW = "id, version, (id * 7919 + version) % 1000003 AS balance, 'owner ' || (id + version) % 99991 AS owner"
UPDATE = terse_template("u", id="%d", version="%d", balance="%d", owner="owner %d")


def write_table(frazil: Frazil, name: str, keys: int, file_rows: int = 2_000_000) -> None:
    """PyIceberg writes the rows and Frazil adopts the table, which is much quicker than a snapshot through Kafka."""
    assert frazil.warehouse
    frazil.warehouse.mkdir()
    catalog = SqlCatalog("frazil", uri=f"sqlite:///{frazil.warehouse}/catalog.db", warehouse=frazil.warehouse.as_uri())
    frazil.configure(defaults={"adopt": True})
    catalog.create_namespace(TABLE.format(name).split(".")[0])
    table = catalog.create_table(TABLE.format(name), SCHEMA)
    query = f"SELECT {ROW} FROM (SELECT range AS id, 0 AS version FROM range(?, ?))"
    for first in range(0, keys, file_rows):
        table.append(duckdb.execute(query, [first, min(first + file_rows, keys)]).to_arrow_table().cast(SCHEMA))


class Updates:
    """The update at offset n gives the row `ids[n]` version n + 1."""

    def __init__(self, stage: Stage, name: str, keys: int) -> None:
        self.table, self._topic = TABLE.format(name), TOPIC.format(name)
        self.ids = array.array("q")
        self._keys, self._dice = keys, random.Random(0)
        self._producer = stage.kafka.producer()
        self._batches: list[tuple[int, float]] = []
        stage.kafka.create_topic(self._topic)

    def send(self, count: int) -> None:
        self._batches.append((len(self.ids) + count, time.monotonic()))
        for version in range(len(self.ids) + 1, len(self.ids) + count + 1):
            key = self._dice.randrange(self._keys)
            self.ids.append(key)
            row = key, version, (key * 7919 + version) % 1_000_003, (key + version) % 99_991
            self._producer.produce(self._topic, UPDATE % (*row, version, version), b'{"id":%d}' % key)
        if self._producer.flush(300):
            sys.exit("not all records reached Kafka")

    def sent_at(self, offset: int) -> float:
        return self._batches[bisect.bisect_right(self._batches, offset, key=lambda batch: batch[0])][1]

    def check(self, location: str) -> None:
        """Compares the count of the rows and the sum of their hashes."""
        digest = "SELECT count(*), sum(hash(id, version, balance, owner)) FROM"
        updates = pa.table({"id": pa.array(self.ids), "version": pa.array(range(1, len(self.ids) + 1))})
        newest = "SELECT id, max(version) AS newest FROM updates GROUP BY id"
        versions = f"SELECT id, coalesce(newest, 0) AS version FROM range(?) keys(id) LEFT JOIN ({newest}) USING (id)"
        with readers.connect_duckdb() as connection:
            connection.register("updates", updates)
            expected = connection.execute(f"{digest} (SELECT {ROW} FROM ({versions}))", [self._keys]).fetchone()
            got = connection.execute(f"{digest} iceberg_scan(?)", [location]).fetchone()
        if got != expected:
            sys.exit(f"the table is wrong: its rows and their digest are {got}, and should be {expected}")


class Run:
    """A worker, and each commit to the main table as a reader saw it."""

    def __init__(self, stage: Stage, frazil: Frazil, updates: Updates) -> None:
        self.worker, self.watch = stage.start(frazil), Watch(frazil)
        self.commits: list[dict[str, Any]] = []
        self._state_dir, self._updates = frazil.state_dir, updates
        self._applied = 0
        # From when the changelog has held updates that the main table lacks.
        self._due_since: float | None = None

    def phase(self, name: str, count: int, rate: float) -> dict[str, Any]:
        """Sends `count` updates, at most `rate` a second, and waits until the table has them."""
        start, first, cpu_before = time.monotonic(), len(self._updates.ids), cpu_seconds(self.worker)
        while self._applied < first + count:
            elapsed = time.monotonic() - start
            if not self.worker.running() or elapsed > count / rate + PATIENCE_SECONDS:
                sys.exit(f"Frazil did not get through:\n{self.worker.output()[-3000:]}")
            if due := min(first + int(min(elapsed * rate, count)) - len(self._updates.ids), 10_000):
                self._updates.send(due)
            if due < 10_000:
                time.sleep(0.05)
            self._observe(name)
        seconds = time.monotonic() - start
        commits = [commit for commit in self.commits if commit["phase"] == name]
        return {
            "Phase": name,
            "Updates": count,
            "Seconds": seconds,
            "Updates/s": round(count / seconds),
            "Updates a CPU-second": round(count / (cpu_seconds(self.worker) - cpu_before)),
            "Commits": len(commits),
            "Median commit s": statistics.median(commit["seconds"] for commit in commits),
            "Slowest commit s": max(commit["seconds"] for commit in commits),
            "Longest wait of an update s": max(commit["longest_wait_seconds"] for commit in commits),
            "Index on disk MiB": open_bytes(self.worker, self._state_dir) // MIB,
            "Peak RSS MiB": peak_bytes(self.worker) // MIB,
        }

    def _observe(self, phase: str) -> None:
        """A commit's time runs from the changelog's commit, or the end of the one before, to the main table's."""
        self.watch.refresh()
        now, applied = time.monotonic(), self.watch.offsets[self._updates.table]
        if applied > self._applied:
            commit = {"phase": phase, "updates": applied - self._applied, "seconds": now - (self._due_since or now)}
            self.commits.append({**commit, "longest_wait_seconds": now - self._updates.sent_at(self._applied)})
            self._applied, self._due_since = applied, None
        if max(self.watch.offsets.values()) > applied:
            self._due_since = self._due_since or now


def restart(stage: Stage, frazil: Frazil, updates: Updates) -> float:
    """The seconds from the start of a process until the main table has an update that was waiting."""
    updates.send(1)
    start, worker, watch = time.monotonic(), stage.start(frazil), Watch(frazil)
    wait_until(lambda: watch.reached({updates.table: len(updates.ids)}), "a commit", PATIENCE_SECONDS, pause=0.02)
    seconds = time.monotonic() - start
    stop(worker)
    return seconds


def measure_table(stage: Stage, name: str, keys: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The figures of each phase, and the commits."""
    options, updates = stage.options, Updates(stage, name, keys)
    with stage.install(name) as frazil:
        write_table(frazil, name, keys)
        run = Run(stage, frazil, updates)
        rows = [run.phase("Start without an index", 1, 1000), run.phase("Reading the other keys", 2000, 1e9)]
        if name == "large":
            rows.append(run.phase(f"{options.rate:,} a second", options.rate * options.seconds, options.rate))
        rows.append(run.phase("All at once", options.burst, 1e9))
        stop(run.worker)
        # The first commit would otherwise wait for the interval.
        frazil.configure(commit={"interval": "100ms"})
        seconds = statistics.median(restart(stage, frazil, updates) for _ in range(RESTARTS))
        rows.append({"Phase": "A restart", "Updates": 1, "Seconds": f"{seconds:.2f}"})
        updates.check(frazil.location(updates.table))
    return [{"Keys": keys, **row} for row in rows], run.commits


def measure(stage: Stage) -> Result:
    rows, commits = measure_table(stage, "large", stage.options.keys)
    return Result("Random updates", rows + measure_table(stage, "small", SMALL_KEYS)[0], commits)
