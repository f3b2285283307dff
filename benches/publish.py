"""Measures what publishing adds to a run's CPU time, and whether a commit costs more on a larger table."""

import argparse
import dataclasses
import resource
import statistics
import tempfile
from pathlib import Path

from bed import readers
from bed.frazil import Frazil
from bed.jobs.shop import Shop

CASES = (("position", "delta"), ("vector", "delta"), ("rewrite", "delta"), ("rewrite", "hudi"))
LOGS = ("_delta_log", "_delta_vectors", "hudi/.hoodie")
ROWS_PER_FILE = 50


@dataclasses.dataclass
class Workload:
    """Two dumps of one topic: the rows that the table starts with, and the events that are measured."""

    rows: Path
    events: Path
    commit_size: str


@dataclasses.dataclass
class Cost:
    cpu_seconds: float
    commits: int
    files: int
    log_bytes: int


def write_workload(directory: Path, rows: int, events: int, appends: bool) -> Workload:
    workload = Workload(directory / "rows.jsonl", directory / "events.jsonl", "64KiB" if appends else "4MiB")
    shop = Shop(Frazil(directory))
    shop.dump = workload.rows
    shop.send(shop.orders.snapshot(rows))
    shop.dump = workload.events
    shop.send(shop.orders.snapshot(events) if appends else shop.orders.changes(events))
    return workload


def totals(frazil: Frazil, publish: list[str]) -> Cost:
    [status] = frazil.tables().values()
    if [name for name, lag in status["publish_lag"].items() if lag["snapshots"] == 0] != publish:
        raise RuntimeError(f"{publish} did not catch up: {status['publish_lag']}")
    table = readers.load(status["metadata_location"])
    root = Path(table.location().removeprefix("file://"))
    log_bytes = sum(path.stat().st_size for log in LOGS for path in (root / log).rglob("*") if path.is_file())
    return Cost(0, len(table.snapshots()), status["data_files"], log_bytes)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(workload: Workload, settings: dict[str, object], publish: list[str]) -> Cost:
    """Loads the rows, and then measures one process that takes the events, and publishes each commit."""
    with tempfile.TemporaryDirectory() as directory, Frazil(Path(directory)) as frazil:
        frazil.configure(defaults={**settings, "publish": publish}, commit={"interval": "1h"})
        frazil.configure(maintenance={"compact": settings.get("mode") != "append"})
        frazil.run("--from-file", workload.rows)
        before = totals(frazil, publish)
        frazil.configure(commit={"size": workload.commit_size})
        started = cpu_seconds()
        frazil.run("--from-file", workload.events)
        spent = cpu_seconds() - started
        after = totals(frazil, publish)
        return Cost(spent, after.commits - before.commits, before.files, after.log_bytes - before.log_bytes)


def compare(name: str, workload: Workload, settings: dict[str, object], format: str, repeats: int) -> None:
    """Runs without and with publishing take turns, so that both meet the same machine."""
    runs = [[measure(workload, settings, publish) for publish in ([], [format])] for _ in range(repeats)]
    ratio = statistics.median(on.cpu_seconds / off.cpu_seconds for off, on in runs)
    extra_ms = statistics.median(1000 * (on.cpu_seconds - off.cpu_seconds) / on.commits for off, on in runs)
    last = runs[-1][1]
    cells = [name, format, last.files, last.commits, f"{ratio:.2f}", f"{extra_ms:.1f}", last.log_bytes // last.commits]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="rows that the table starts with")
    parser.add_argument("--events", type=int, default=50_000, help="changes in the measured run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Table | Format | Data files before | Commits | CPU ratio | Extra CPU ms a commit | Log bytes a commit |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        workload = write_workload(Path(directory, "changes"), options.rows, options.events, appends=False)
        for deletes, format in CASES:
            compare(deletes, workload, {"deletes": deletes}, format, options.repeats)
        # Ids rise, so commits of one size add the same number of files to a table of few and to one of many.
        settings: dict[str, object] = {"mode": "append", "partition_by": [f"truncate({ROWS_PER_FILE}, id)"]}
        for rows in (options.rows // 20, options.rows):
            workload = write_workload(Path(directory, str(rows)), rows, options.events // 10, appends=True)
            for format in ("delta", "hudi"):
                compare("append", workload, settings, format, options.repeats)


if __name__ == "__main__":
    main()
