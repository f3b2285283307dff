"""A table in the embedded catalog as its files show it, and ways to change it behind Frazil's back."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fastavro
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.table import Table

from bed.frazil import Frazil
from bed.process import Process

Json = dict[str, Any]
HOUR = 3600
DAY = 24 * HOUR
DATA, POSITION_DELETES, EQUALITY_DELETES = range(3)
DELETED = 2
COMPACT = "--set=maintenance.compact=true"
# Removes the orphans of any age.
SWEEP = ("--set=maintenance.orphan_grace=0s", "--set=maintenance.compact=false")


def local(location: str) -> Path:
    return Path(location.removeprefix("file:"))


def read_avro(location: str) -> list[Any]:
    with local(location).open("rb") as file:
        return list(fastavro.reader(file))


def cut(snapshot: Json) -> dict[str, dict[str, int]]:
    return json.loads(snapshot["summary"]["frazil.state"])["offsets"]


def plant(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("named by no table")
    return path


def suspend_without_locks(process: Process, catalog: sqlite3.Connection) -> None:
    """Suspends a process that waits for the write lock, which `catalog` holds and gives up."""
    catalog.execute("PRAGMA busy_timeout = 0")
    while True:
        process.popen.send_signal(signal.SIGSTOP)
        # Until the signal has reached every thread, one of them could take the lock.
        os.waitid(os.P_PID, process.popen.pid, os.WSTOPPED)
        catalog.execute("ROLLBACK")
        try:
            catalog.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            # It was reading, and would keep every writer out while suspended.
            catalog.execute("BEGIN IMMEDIATE")
            process.popen.send_signal(signal.SIGCONT)
            time.sleep(0.01)
        else:
            catalog.execute("ROLLBACK")
            return


class Stored:
    """Works on the JSON and Avro themselves, since PyIceberg neither writes version 3 nor shows all of it."""

    def __init__(self, frazil: Frazil, name: str) -> None:
        self.frazil, self.name = frazil, name

    def maintain(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        return self.frazil.call("maintain", self.name, *arguments)

    def changelog(self) -> "Stored":
        return Stored(self.frazil, self.frazil.tables()[self.name]["changelog"])

    def drop(self) -> None:
        with self._catalog() as catalog, catalog:
            catalog.execute("DELETE FROM iceberg_tables WHERE table_namespace || '.' || table_name = ?", [self.name])

    def location(self) -> str:
        with self._catalog() as catalog:
            query = "SELECT metadata_location FROM iceberg_tables WHERE table_namespace || '.' || table_name = ?"
            [[location]] = catalog.execute(query, [self.name])
        return location

    def metadata(self) -> Json:
        return json.loads(local(self.location()).read_text())

    def root(self) -> Path:
        return local(self.metadata()["location"])

    def snapshots(self) -> list[Json]:
        """Oldest first."""
        return sorted(self.metadata()["snapshots"], key=lambda snapshot: snapshot["sequence-number"])

    def ids(self) -> list[int]:
        return [snapshot["snapshot-id"] for snapshot in self.snapshots()]

    def current(self) -> Json:
        metadata = self.metadata()
        [snapshot] = [s for s in metadata["snapshots"] if s["snapshot-id"] == metadata["current-snapshot-id"]]
        return snapshot

    def manifests(self, snapshot: Json | None = None) -> list[str]:
        return [manifest["manifest_path"] for manifest in read_avro((snapshot or self.current())["manifest-list"])]

    def files(self, *contents: int, snapshot: Json | None = None) -> list[Json]:
        """The live files of a snapshot: those of the given contents, or all."""
        entries = [entry for manifest in self.manifests(snapshot) for entry in read_avro(manifest)]
        files = [entry["data_file"] for entry in entries if entry["status"] != DELETED]
        return [file for file in files if not contents or file["content"] in contents]

    def paths(self, *contents: int) -> set[Path]:
        return {local(file["file_path"]) for file in self.files(*contents)}

    def named(self) -> set[Path]:
        """Every file that the table's metadata leads to."""
        locations = [self.location(), *(entry["metadata-file"] for entry in self.metadata().get("metadata-log", []))]
        for snapshot in self.snapshots():
            locations += [snapshot["manifest-list"], *self.manifests(snapshot)]
            locations += [file["file_path"] for file in self.files(snapshot=snapshot)]
        return set(map(local, locations))

    def owner_file(self) -> Path:
        return self.root() / f"metadata/frazil-{self.metadata()['table-uuid']}.owner"

    def on_disk(self) -> set[Path]:
        """Every file under the table's location but the owner file."""
        return {path for path in self.root().rglob("*") if path.is_file()} - {self.owner_file()}

    def new_data_file(self) -> Path:
        """A path of the kind that Frazil gives its data files."""
        return self.root() / f"data/{uuid.uuid4()}.parquet"

    def assert_one_vector_a_file(self) -> None:
        for snapshot in self.snapshots():
            vectors = [file for file in self.files(snapshot=snapshot) if file["file_format"].upper() == "PUFFIN"]
            counts = Counter(vector["referenced_data_file"] for vector in vectors)
            assert set(counts.values()) <= {1}, snapshot

    def pyiceberg(self) -> Table:
        warehouse = self.frazil.local_warehouse()
        catalog = SqlCatalog("frazil", uri=f"sqlite:///{warehouse}/catalog.db", warehouse=warehouse.as_uri())
        return catalog.load_table(self.name)

    def write(self, rows: list[Json], replacing: str | None = None) -> None:
        """Has PyIceberg append rows, in place of those that match a filter if one is given."""
        table = self.pyiceberg()
        rows = pa.Table.from_pylist(rows, schema_to_pyarrow(table.schema()))
        if replacing:
            table.overwrite(rows, replacing)
        else:
            table.append(rows)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Json]:
        """Commits the metadata as the block leaves it. No other writer may be at work."""
        old, metadata = self.location(), self.metadata()
        metadata.setdefault("metadata-log", []).append(
            {"metadata-file": old, "timestamp-ms": metadata["last-updated-ms"]}
        )
        metadata["last-updated-ms"] = int(time.time() * 1000)
        yield metadata
        folder, _, name = old.rpartition("/")
        new = f"{folder}/{int(name.partition('-')[0]) + 1:05}-{uuid.uuid4()}.metadata.json"
        local(new).write_text(json.dumps(metadata))
        with self._catalog() as catalog:
            catalog.execute("UPDATE iceberg_tables SET metadata_location = ? WHERE metadata_location = ?", [new, old])

    def set_properties(self, properties: Mapping[str, object]) -> None:
        with self.editing() as metadata:
            metadata["properties"] |= {name: str(value) for name, value in properties.items()}

    def set_ref(self, name: str, kind: str, snapshot_id: int, retention: Json | None = None) -> None:
        with self.editing() as metadata:
            metadata["refs"][name] = {"type": kind, "snapshot-id": snapshot_id, **(retention or {})}

    def roll_back(self, snapshot_id: int) -> None:
        with self.editing() as metadata:
            metadata["current-snapshot-id"] = metadata["refs"]["main"]["snapshot-id"] = snapshot_id
            metadata["snapshot-log"].append({"snapshot-id": snapshot_id, "timestamp-ms": metadata["last-updated-ms"]})

    def set_ages(self, *seconds: float) -> None:
        """Makes the snapshots, oldest first, look as if they were committed so long ago."""
        times = {id: int((time.time() - age) * 1000) for id, age in zip(self.ids(), seconds, strict=True)}
        with self.editing() as metadata:
            for entry in metadata["snapshots"] + metadata.get("snapshot-log", []):
                entry["timestamp-ms"] = times[entry["snapshot-id"]]

    @contextlib.contextmanager
    def frozen_before_commit(self, *arguments: object) -> Iterator[set[Path]]:
        """Runs a command until it has written a data file, and suspends it for the block, which gets its files."""
        before, log = self.on_disk(), self.frazil.directory / "frozen.log"

        def written() -> set[Path]:
            return {path for path in self.on_disk() - before if path.suffix == ".parquet"}

        with self.locked_catalog() as catalog, Process(self.frazil.command(*arguments), log) as process:
            process.wait_until(written, "a new data file")
            suspend_without_locks(process, catalog)
            yield written()
            assert process.stop(signal.SIGCONT) == 0, process.output()

    @contextlib.contextmanager
    def locked_catalog(self) -> Iterator[sqlite3.Connection]:
        """Commands can read the catalog, but not commit."""
        with self._catalog() as catalog:
            catalog.execute("BEGIN IMMEDIATE")
            yield catalog

    def _catalog(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return contextlib.closing(
            sqlite3.connect(self.frazil.local_warehouse() / "catalog.db", 60, isolation_level=None)
        )
