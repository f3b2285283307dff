"""Watching tables takes no memory for their histories."""

import contextlib
import json
import sqlite3
from pathlib import Path

from bed.jobs.feed import follow
from bed.process import Process
from bed.usage import MIB, peak_bytes, peak_bytes_at_exit

TABLES = 60
SNAPSHOTS = 1000
# The snapshots of all the tables, parsed, take about twice this.
ALLOWED_GROWTH = 48 * MIB


def lengthen_history(frazil, location):
    """Gives a table many more snapshots, and many small files according to its summary."""
    metadata = json.loads(Path(location.removeprefix("file://")).read_text())
    first = metadata["snapshots"][0]
    metadata["snapshots"][-1]["summary"]["total-data-files"] = "500"
    metadata["snapshots"] += [first | {"snapshot-id": number} for number in range(1, SNAPSHOTS)]
    longer = location.replace(".metadata.json", "-long.metadata.json")
    Path(longer.removeprefix("file://")).write_text(json.dumps(metadata))
    with contextlib.closing(sqlite3.connect(frazil.warehouse / "catalog.db", timeout=60)) as catalog, catalog:
        catalog.execute(
            "UPDATE iceberg_tables SET metadata_location = ? WHERE metadata_location = ?", (longer, location)
        )


def test_many_long_histories_are_watched_in_little_memory(kafka, frazil, start):
    topics = [kafka.create_topic(f"watched.public.t{number}") for number in range(TABLES)]
    producer = kafka.producer()

    def send_one_each():
        for topic in topics:
            kafka.send(topic, [(None, b'{"id": 1}')], producer)

    def count(**fields):
        [connector] = worker.call("GET", "/status")["connectors"]
        return sum(fields.items() <= table.items() for table in connector["tables"])

    follow(frazil, kafka, "watched", topics=topics)
    send_one_each()
    worker = start("run")
    worker.process.wait_until(lambda: count(rows=1, file_warning=None) == TABLES, "the tables")
    worker.call("PUT", "/connectors/watched/pause")
    worker.wait_for_states("watched", "PAUSED", "PAUSED")
    before = peak_bytes(worker.process)

    for table in frazil.tables().values():
        lengthen_history(frazil, table["metadata_location"])
    send_one_each()
    worker.process.wait_until(lambda: count(lag=1, file_warning="many small files") == TABLES, "the new metadata")
    assert peak_bytes(worker.process) < before + ALLOWED_GROWTH

    with Process(frazil.command("status"), frazil.directory / "status.log") as status:
        assert peak_bytes_at_exit(status) < before + ALLOWED_GROWTH
        assert status.output().count(": many small files") == TABLES
