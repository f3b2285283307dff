"""Runs one worker for hours under kills, reloads and schema changes, and checks its rows and whether it levels off."""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from bed import readers
from bed.frazil import FORMATS, Frazil, binary
from bed.process import Process
from bed.servers.kafka import Kafka
from output import hardware, print_row
from soak_source import Source

# These are shares of the run. No kill falls into the long life, and the trend compares two parts of it.
LONG_LIFE, LAST_NEW_TABLE, EARLIER, LATER = (0.2, 0.85), 0.3, (0.35, 0.6), (0.6, 0.85)
FLAT = 1.15
# Retention takes this many seconds to level off, with room to spare.
LEAST_FOR_A_TREND = 1800
# Only a guard against a hang, so that a busy machine fails nothing.
PATIENCE = 600
SETTINGS = {
    "commit": {"interval": "3s"},
    "memory": {"limit": "512MiB"},
    "history": {"min_age": "2m", "max_snapshots": 60},
    "changelog": {"retention": "3m"},
    "maintenance": {"orphan_grace": "10m"},
}
FIGURES = {
    "memory_mib": "Memory MiB",
    "descriptors": "Open files",
    "live_files": "Live files",
    "stored_files": "Stored files",
    "stored_mib": "Stored MiB",
    "state_mib": "State MiB",
    "snapshots": "Snapshots",
    "metadata_kib": "Metadata KiB",
}


def seconds(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d*)([smh])", text)):
        raise argparse.ArgumentTypeError("give a number and a unit, as in 90s, 30m or 2h")
    return int(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/soak faults", description=__doc__)
    parser.add_argument("directory", type=Path, help="a new one, for the samples, the logs and the warehouse")
    parser.add_argument("--duration", type=seconds, default="2h", help="how long (%(default)s)")
    parser.add_argument("--rows", type=int, default=5000, help="each table's size (%(default)s)")
    parser.add_argument("--rate", type=int, default=20, help="each table's changes a second (%(default)s)")
    parser.add_argument("--no-reloads", action="store_true", help="change the settings only between two processes")
    options = parser.parse_args()
    if options.rows < 2 or options.rate < 1:
        parser.error("--rows must be at least 2, and --rate at least 1")
    if options.directory.exists():
        parser.error(f"{options.directory} exists already")
    options.directory = options.directory.resolve()
    return options


def file_sizes(directory: Path) -> list[int]:
    sizes = []
    for folder, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.path.getsize(os.path.join(folder, name)))
    return sizes


class Soak:
    def __init__(self, frazil: Frazil, kafka: Kafka, options: argparse.Namespace) -> None:
        self._frazil, self._kafka, self._options = frazil, kafka, options
        self._random = random.Random(0)
        self._sources: list[Source] = []
        self._versions = itertools.count(1)
        self._start = time.monotonic()
        self.samples: list[dict[str, float]] = []
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        connection = {"brokers": kafka.brokers, "properties": {"session.timeout.ms": "10000"}}
        frazil.configure(name="soak", kafka=connection, **SETTINGS)
        for _ in range(3):
            self._add_table()
        self._worker = self._start_worker()

    def run(self) -> None:
        duration = self._options.duration
        # The periods share no rhythm, so each fault meets the others in any order.
        periods: dict[Callable[[], None], float] = {
            self._sample: min(duration / 40, 10),
            self._alter: max(duration / 47, 7),
            self._reload: max(duration / 37, 13),
            self._kill: max(duration / 83, 9),
            self._check: max(duration / 23, 25),
        }
        due = dict(periods)
        self._start = time.monotonic()
        while self._elapsed() < duration:
            self._tick()
            for action, period in periods.items():
                if self._elapsed() >= due[action]:
                    action()
                    due[action] = self._elapsed() + period
        self._check()
        if status := self._worker.stop(timeout=PATIENCE):
            self._problem(f"SIGTERM ended the worker with {status}; see {self._worker.log}")

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _share(self) -> float:
        return float(self._elapsed() / self._options.duration)

    def _note(self, kind: str, detail: str) -> None:
        self.counts[kind] += 1
        print(f"{self._elapsed():6.0f} s  {kind}: {detail}", file=sys.stderr, flush=True)

    def _problem(self, text: str) -> None:
        self.problems.append(f"At {self._elapsed():.0f} s, {text}")
        self._note("problems", text)

    def _start_worker(self) -> Process:
        return self._frazil.start("--listen", "127.0.0.1:0")

    def _tick(self, changes: bool = True) -> None:
        """One second of the source's life."""
        if not self._worker.running():
            self._problem(f"the worker ended by itself with {self._worker.popen.returncode}; see {self._worker.log}")
            time.sleep(10)
            self._worker = self._start_worker()
        if changes:
            for source in self._sources:
                source.change(self._options.rate)
                self.counts["changes"] += self._options.rate
        time.sleep(1)

    def _wait(self, condition: Callable[[], bool], what: str, changes: bool) -> bool:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                self._problem(f"{what} did not come within {PATIENCE} s; see {self._worker.log}")
                return False
            self._tick(changes)
        return True

    def _locations(self) -> dict[str, str]:
        """Every table's metadata file, read from the catalog as another engine would."""
        query = "SELECT table_namespace || '.' || table_name, metadata_location FROM iceberg_tables"
        uri = f"file:{self._frazil.warehouse}/catalog.db?mode=ro"
        # The catalog is not there before the worker's first start.
        with (
            contextlib.suppress(sqlite3.OperationalError),
            contextlib.closing(sqlite3.connect(uri, 60, uri=True)) as db,
        ):
            return dict(db.execute(query))
        return {}

    def _metadata(self) -> dict[str, bytes]:
        for _ in range(PATIENCE):
            # A newer commit may have deleted the file since the catalog named it.
            with contextlib.suppress(FileNotFoundError):
                return {name: Path(at.removeprefix("file://")).read_bytes() for name, at in self._locations().items()}
            time.sleep(1)
        raise RuntimeError("the catalog names a metadata file that does not exist")

    def _add_table(self) -> Source:
        number = len(self._sources)
        source = Source(self._kafka, f"t{number}", self._options.rows)
        self._sources.append(source)
        settings = {"topics": [source.topic], "deletes": FORMATS[number % len(FORMATS)]}
        self._frazil.configure(tables={source.table: settings})
        return source

    def _change_settings(self) -> tuple[str, Callable[[], bool]]:
        """Rewrites the file. Returns what has changed, and a test of whether the worker has taken it."""
        if self._share() < LAST_NEW_TABLE and len(self._sources) < 8 and self._random.random() < 0.6:
            added = self._add_table().table
            return f"the new table {added}", lambda: added in self._locations()
        table, version = self._random.choice(self._sources).table, next(self._versions)
        settings = {"properties": {"soak.version": str(version)}, "history": {"max_snapshots": 60 + version % 2}}
        self._frazil.configure(tables={table: settings})

        def stored() -> bool:
            properties = json.loads(self._metadata().get(table, b"{}")).get("properties", {})
            return bool(properties.get("soak.version") == str(version))

        return f"version {version} of the settings of {table}", stored

    def _reload(self) -> None:
        if self._options.no_reloads:
            return
        began, hang_up = time.monotonic(), self._random.random() < 0.5
        # A process that has only just started has no handler yet.
        self._wait(lambda: "status page at" in self._worker.output(), "the worker's start", changes=True)
        change, taken = self._change_settings()
        if hang_up:
            self._worker.popen.send_signal(signal.SIGHUP)
        if self._wait(taken, change, changes=True):
            kind = "reloads with SIGHUP" if hang_up else "reloads without a signal"
            self._note(kind, f"{change}, after {time.monotonic() - began:.0f} s")

    def _kill(self) -> None:
        if LONG_LIFE[0] <= self._share() < LONG_LIFE[1]:
            return
        time.sleep(self._random.uniform(0, 3))
        self._worker.kill()
        self._note("kills", self._worker.log.name)
        change, taken = self._change_settings() if self._options.no_reloads else ("", lambda: True)
        self._worker = self._start_worker()
        self._wait(taken, change, changes=True)

    def _alter(self) -> None:
        source = self._random.choice(self._sources)
        self._note("schema changes", f"{source.table} {source.alter()}")

    def _check(self) -> None:
        """The source stands still meanwhile."""
        ends = {source.table: source.ends() for source in self._sources}

        def caught_up() -> bool:
            tables = self._frazil.tables()
            return all(
                tables.get(source.table, {}).get("offsets", {}).get(source.topic) == ends[source.table]
                for source in self._sources
            )

        if not self._wait(caught_up, "the end of every topic", changes=False):
            return
        for source in self._sources:
            location = self._locations()[source.table]
            if not (difference := source.difference(readers.read_duckdb(location))):
                continue
            # DuckDB 1.5.5 misreads some snapshots with deletion vectors, so Iceberg's own reader decides.
            if not (confirmed := source.difference(self._read_with_java(location))):
                self._note("tables that only DuckDB read wrongly", f"{location}: {difference}")
                continue
            # Expiry would soon delete the evidence.
            kept = self._options.directory / f"wrong-{self._elapsed():.0f}-{source.table}"
            with contextlib.suppress(shutil.Error):
                shutil.copytree(self._frazil.local_warehouse(), kept)
            self._problem(f"{location} has wrong rows: {confirmed}. A copy of the warehouse is in {kept}")
        self._note("checks", f"{len(self._sources)} tables")

    def _read_with_java(self, location: str) -> pa.Table:
        with contextlib.closing(readers.JavaReader(self._options.directory)) as java:
            return java.read(location)

    def _sample(self) -> None:
        process = Path(f"/proc/{self._worker.popen.pid}")
        if not (resident := re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())):
            return  # It has just ended, which the next tick reports.
        texts = self._metadata().values()
        tables = [json.loads(text) for text in texts]
        snapshots = [(table, snapshot) for table in tables for snapshot in table.get("snapshots", [])]
        heads = [each["summary"] for table, each in snapshots if each["snapshot-id"] == table["current-snapshot-id"]]
        stored = file_sizes(self._frazil.local_warehouse())
        ticks = sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13]))
        sample = {
            "seconds": round(self._elapsed(), 1),
            "pid": self._worker.popen.pid,
            "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"),
            "tables": len(self._sources),
            "memory_mib": int(resident[1]) / 2**10,
            "descriptors": len(os.listdir(process / "fd")),
            "live_files": sum(int(head.get(f"total-{kind}-files", 0)) for head in heads for kind in ("data", "delete")),
            "stored_files": len(stored),
            "stored_mib": sum(stored) / 2**20,
            "state_mib": sum(file_sizes(self._frazil.state_dir)) / 2**20,
            "snapshots": len(snapshots),
            "metadata_kib": sum(map(len, texts)) / 2**10,
        }
        self.samples.append(sample)
        with (self._options.directory / "samples.jsonl").open("a") as file:
            print(json.dumps(sample), file=file)


def means(samples: list[dict[str, Any]], duration: int, shares: tuple[float, float]) -> dict[str, float]:
    """Empty if no sample was taken in that part of the run."""
    part = [sample for sample in samples if shares[0] <= sample["seconds"] / duration < shares[1]]
    return {name: statistics.mean(sample[name] for sample in part) for name in ("tables", *FIGURES) if part}


def report(soak: Soak, duration: int) -> list[str]:
    """Prints the figures, and returns the problems."""
    print_row(["Minutes", "Tables", *FIGURES.values()])
    print_row(["---:"] * (len(FIGURES) + 2))
    for tenth in range(1, 11):
        if figures := means(soak.samples, duration, ((tenth - 1) / 10, tenth / 10)):
            print_row([f"{duration * tenth / 600:.1f}", *(f"{value:.1f}" for value in figures.values())])
    print(f"\n{'; '.join(f'{kind}: {count:,}' for kind, count in sorted(soak.counts.items()))}\n")

    problems = list(soak.problems)
    earlier, later = (means(soak.samples, duration, shares) for shares in (EARLIER, LATER))
    if duration < LEAST_FOR_A_TREND:
        print(f"No trend: that takes a run of {LEAST_FOR_A_TREND // 60} minutes.")
    elif not earlier or not later:
        problems.append("a part of the long life has no samples")
    else:
        print_row(["Figure", *(f"Minutes {a * duration / 60:g} to {b * duration / 60:g}" for a, b in (EARLIER, LATER))])
        print_row(["---", "---:", "---:"])
        for name, heading in FIGURES.items():
            print_row([heading, f"{earlier[name]:.1f}", f"{later[name]:.1f}"])
            # One more unit is allowed, since a figure near zero has no meaningful ratio.
            if later[name] > FLAT * earlier[name] + 1:
                problems.append(f"{heading} is not flat")
    return problems


def main() -> None:
    options = parse_options()
    options.directory.mkdir(parents=True)
    # A build meanwhile must not change what a restart runs.
    os.environ["FRAZIL_BIN"] = str(shutil.copy(binary(), options.directory / "frazil"))
    version = subprocess.check_output([binary(), "--version"], text=True).strip()
    print(f"{version}; {options.rows:,} rows and {options.rate} changes a second a table; {hardware()}\n", flush=True)
    # A broker that gets no CPU for a while must not be fenced.
    patient = {"broker.session.timeout.ms": PATIENCE * 1000}
    with Kafka(options.directory / "kafka", patient) as kafka, Frazil(options.directory / "worker") as frazil:
        soak = Soak(frazil, kafka, options)
        try:
            soak.run()
        finally:
            problems = report(soak, options.duration)
    if problems:
        sys.exit("\n".join(problems))
    flat = ", and every figure is flat" if options.duration >= LEAST_FOR_A_TREND else ""
    print(f"\nEvery check found the rows right{flat}.")


if __name__ == "__main__":
    main()
