"""Shows whether a table of steady size, and the process that writes it, level off over thousands of commits."""

import argparse
import contextlib
import dataclasses
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bed import readers
from bed.cache import CACHE
from bed.frazil import FORMATS, Frazil, binary
from bed.process import Process, wait_until
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from bed.sources.orders import Encoder, Event, Orders, assert_same_rows
from output import hardware, print_row

TOPIC, TABLE = "soak.public.orders", "soak_public.orders"
PERIODS = 10
SCANS = 5
SETTINGS = {
    "commit": {"interval": "20ms"},
    "history": {"min_age": "5s", "max_snapshots": 100},
    "changelog": {"retention": "10s"},
    "maintenance": {"orphan_grace": "2m"},
}
HEADINGS = ["Commits", "Live files", "Most live files", "Snapshots", "Metadata KiB", "Stored MiB"]
HEADINGS += ["Commit ms", "Slowest ms", "Memory MiB", "Scan ratio"]


class SteadyOrders(Orders):
    def churn(self, count: int) -> Iterator[Event]:
        """Of ten events, eight update a row, one deletes a row and one inserts another."""
        for number in range(count - count // 10):
            place = self._random.randrange(len(self._ids))
            if number % 9 < 8:
                yield self._event("u", self._ids[place])
                continue
            order = self._ids.pop(place)
            yield self._event("d", order)
            yield {"id": order}, None
            yield self._insert("c")


@dataclasses.dataclass
class Commit:
    seconds: float
    live_files: int
    snapshots: int
    metadata_bytes: int


class Watcher:
    """Follows the main table through the catalog, as a reader would."""

    def __init__(self, frazil: Frazil, worker: Process) -> None:
        self._worker = worker
        self._catalog = sqlite3.connect(f"{frazil.warehouse}/catalog.db", 60)
        self._snapshot: dict[str, Any] = {}
        self._snapshots = self._bytes = 0
        self.location = ""

    def wait_for(self, offset: int) -> Commit:
        start = time.monotonic()
        wait_until(lambda: self._applied() >= offset, f"offset {offset}; see {self._worker.log}", 600, pause=0.002)
        files = sum(int(self._snapshot[f"total-{kind}-files"]) for kind in ("data", "delete"))
        return Commit(time.monotonic() - start, files, self._snapshots, self._bytes)

    def _applied(self) -> int:
        if not self._worker.running():
            sys.exit(f"Frazil ended:\n{self._worker.output()[-3000:]}")
        query = "SELECT metadata_location FROM iceberg_tables WHERE table_namespace || '.' || table_name = ?"
        [[location]] = self._catalog.execute(query, [TABLE])
        if location != self.location:
            text = Path(location.removeprefix("file://")).read_bytes()
            metadata = json.loads(text)
            summaries = {snapshot["snapshot-id"]: snapshot["summary"] for snapshot in metadata["snapshots"]}
            self._snapshot = summaries[metadata["current-snapshot-id"]]
            self.location, self._snapshots, self._bytes = location, len(summaries), len(text)
        return sum(json.loads(self._snapshot["frazil.state"])["offsets"][TOPIC].values())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/soak", description=__doc__)
    parser.add_argument("--commits", type=int, default=2000, help="how many (%(default)s)")
    parser.add_argument("--rows", type=int, default=200_000, help="the table's size (%(default)s)")
    parser.add_argument("--events", type=int, default=100, help="in each commit (%(default)s)")
    parser.add_argument("--deletes", choices=FORMATS, default="position")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Frazil")
    options = parser.parse_args()
    if min(options.commits, options.rows, options.events) < PERIODS:
        parser.error(f"--commits, --rows and --events must be at least {PERIODS}")
    return options


def stored_bytes(directory: Path) -> int:
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(folder, name))
    return total


def resident_bytes(worker: Process) -> int:
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(worker.popen.pid)]))


def scan_ratio(soaked: str, fresh: str) -> float:
    """The two are scanned in turns, so that a busy moment slows both."""
    seconds: dict[str, list[float]] = {soaked: [], fresh: []}
    with readers.connect_duckdb() as duckdb:
        for location in [soaked, fresh] * SCANS:
            start = time.monotonic()
            duckdb.execute("SELECT * FROM iceberg_scan(?)", [location]).to_arrow_table()
            seconds[location].append(time.monotonic() - start)
    return min(seconds[soaked]) / min(seconds[fresh])


def cells(commits: list[Commit], stored: list[int], memory: list[int]) -> list[str]:
    return [
        f"{statistics.mean(commit.live_files for commit in commits):.0f}",
        f"{max(commit.live_files for commit in commits)}",
        f"{statistics.mean(commit.snapshots for commit in commits):.0f}",
        f"{statistics.mean(commit.metadata_bytes for commit in commits) / 2**10:.0f}",
        f"{statistics.mean(stored) / 2**20:.1f}",
        f"{statistics.median(commit.seconds for commit in commits) * 1000:.0f}",
        f"{max(commit.seconds for commit in commits) * 1000:.0f}",
        f"{max(memory) / 2**20:.0f}",
    ]


def soak(directory: Path, kafka: Kafka, registry: Registry, options: argparse.Namespace) -> None:
    orders, encoder, producer = SteadyOrders(), Encoder("avro", registry), kafka.producer({"linger.ms": 1000})
    kafka.send(kafka.create_topic(TOPIC), encoder.records(orders.snapshot(options.rows)), producer)
    frazil, fresh = Frazil(directory / "soaked"), Frazil(directory / "fresh")
    arguments = ["--brokers", kafka.brokers, "--topics", TOPIC, "--schema-registry", registry.url]
    arguments += ["--deletes", options.deletes, *(f"--set={setting}" for setting in options.set)]
    for installation in (frazil, fresh):
        installation.run("--until-idle", *arguments)

    worker = frazil.configure(**SETTINGS).start(*arguments)
    watcher, end, baseline = Watcher(frazil, worker), options.rows, fresh.location(TABLE)

    def commit() -> Commit:
        nonlocal end
        records = list(encoder.records(orders.churn(options.events)))
        kafka.send(TOPIC, records, producer)
        end += len(records)
        return watcher.wait_for(end)

    commit()  # Joining the consumer group is no part of a commit.
    print_row(HEADINGS)
    print_row(["---:"] * len(HEADINGS))
    length = options.commits // PERIODS
    for period in range(1, PERIODS + 1):
        commits, stored, memory = [], [], []
        for number in range(length):
            commits.append(commit())
            if number % 20 == 0:
                stored.append(stored_bytes(directory / "soaked" / "warehouse"))
                memory.append(resident_bytes(worker))
        ratio = scan_ratio(watcher.location, baseline)
        print_row([f"{period * length:,}", *cells(commits, stored, memory), f"{ratio:.2f}"])

    if worker.stop() != 0:
        sys.exit(f"Frazil failed:\n{worker.output()[-3000:]}")
    assert_same_rows(readers.read_duckdb(frazil.location(TABLE)), orders.table())


def main() -> None:
    options = parse_options()
    version = subprocess.check_output([binary(), "--version"], text=True).strip()
    shape = f"{options.rows:,} rows, {options.events:,} events a commit, `{options.deletes}` deletes"
    print(f"{version}; {shape}; {hardware()}\n", flush=True)
    # Not the system's temporary directory, which may live in memory.
    with tempfile.TemporaryDirectory(dir=CACHE) as name, Kafka(Path(name) / "kafka") as kafka, Registry() as registry:
        soak(Path(name), kafka, registry, options)


if __name__ == "__main__":
    main()
