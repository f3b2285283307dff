"""Kills commands at chosen moments."""

import contextlib
import itertools
import sqlite3
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bed.frazil import Frazil
from bed.jobs.shop import REFUSAL
from bed.jobs.sink import Sink
from bed.process import Process
from erasure.traces import Logged

MOST_COMMITS = 60


def start(frazil: Frazil, *arguments: object) -> Process:
    """Any command in the background, with a log of its own. Its result, which may repeat a filter, is dropped."""
    logs = (frazil.directory / f"{arguments[0]}-{number}.log" for number in itertools.count())
    log = next(log for log in logs if not log.exists())
    return Process(frazil.command(*arguments), log, frazil.env, cwd=frazil.directory, stdout=subprocess.DEVNULL)


def kill_after_commits(frazil: Frazil, commits: int, *arguments: object) -> bool:
    """Lets a command commit so often, and kills it at its next attempt. Returns false if it needed no more."""
    with contextlib.closing(sqlite3.connect(frazil.warehouse / "catalog.db", 60, isolation_level=None)) as catalog:
        catalog.executescript(
            f"""CREATE TABLE allowed AS SELECT {commits} AS commits;
            CREATE TRIGGER refuse BEFORE UPDATE ON iceberg_tables BEGIN
                SELECT RAISE(ABORT, '{REFUSAL}') FROM allowed WHERE commits = 0;
                UPDATE allowed SET commits = commits - 1;
            END"""
        )
        with start(frazil, *arguments) as process:
            process.wait_until(lambda: REFUSAL in process.output() or not process.running(), "a commit that fails")
        catalog.executescript("DROP TRIGGER refuse; DROP TABLE allowed")
    was_refused = REFUSAL in process.output()
    assert "panicked at" not in process.output(), process.output()
    assert was_refused or process.popen.returncode == 0, process.output()
    return was_refused


def sink_for_each(directory: Path, first: int, step: int) -> Iterator[tuple[int, Sink]]:
    """Rising numbers of commits, each with a new installation. The caller stops at one that its command outlives."""
    for commits in range(first, MOST_COMMITS, step):
        with Logged(directory / f"after-{commits}-commits") as frazil:
            yield commits, Sink(frazil)
    raise AssertionError(f"the command needs more than {MOST_COMMITS} commits")
