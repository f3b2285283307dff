"""The states that a lake of the bank's tables has had, on three catalogs. A state is a PyIceberg scan of each table."""

import contextlib
import json
import sqlite3
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from pyiceberg.table import DataScan

from bed import readers
from bed.frazil import Frazil
from bed.process import repeating
from bed.servers.hive import Hive
from bed.servers.nessie import Nessie
from bed.servers.s3 import S3

State = dict[str, DataScan]


class SqlLake:
    """One query of the catalog sees all tables at one moment."""

    def __init__(self, frazil: Frazil, namespace: str) -> None:
        self._database, self._namespace = frazil.local_warehouse() / "catalog.db", namespace
        self._seen: dict[tuple[tuple[str, int], ...], None] = {}

    def _locations(self) -> list[tuple[str, str]]:
        query = "SELECT table_name, metadata_location FROM iceberg_tables WHERE table_namespace = ? ORDER BY 1"
        with contextlib.closing(sqlite3.connect(f"file:{self._database}?mode=ro", 60, uri=True)) as catalog:
            return catalog.execute(query, [self._namespace]).fetchall()

    def _look(self) -> None:
        # The catalog may not exist yet, and a metadata file may be gone already.
        with contextlib.suppress(sqlite3.OperationalError, FileNotFoundError):
            files = [(name, Path(location.removeprefix("file://"))) for name, location in self._locations()]
            heads = [(name, json.loads(path.read_bytes()).get("current-snapshot-id", -1)) for name, path in files]
            self._seen[tuple(head for head in heads if head[1] not in (None, -1))] = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with repeating(self._look, 0.1):
            yield

    def states(self) -> Iterator[State]:
        self._look()
        tables = {name: readers.load(location) for name, location in self._locations()}
        for heads in self._seen:
            yield {name: tables[name].scan(snapshot_id=id) for name, id in heads}


class NessieLake:
    """Each of Nessie's commits is a state of all tables."""

    def __init__(self, frazil: Frazil, namespace: str, nessie: Nessie, s3: S3) -> None:
        frazil.warehouse = None
        frazil.configure(catalog={"type": "rest", "uri": nessie.url, "properties": s3.properties()})
        self._namespace, self._nessie = namespace, nessie

    def watched(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def states(self) -> Iterator[State]:
        history = self._nessie.url.replace("/iceberg/main", "/api/v2/trees/main/history?fetch=ALL&max-records=250")
        commits, page = [], {"token": "", "hasMore": True}
        while page["hasMore"]:
            with urllib.request.urlopen(history + (page["token"] and f"&page-token={page['token']}")) as answer:
                page = json.load(answer)
            commits += page["logEntries"]
        names: set[str] = set()
        for commit in reversed(commits):
            keys = [operation["key"]["elements"] for operation in commit.get("operations") or []]
            if changed := {key[1] for key in keys if key[0] == self._namespace and len(key) == 2}:
                names |= changed
                client = self._nessie.client(commit["commitMeta"]["hash"])
                yield {name: client.load_table((self._namespace, name)).scan() for name in names}


class HiveLake:
    """Its tables move one after another, so only the recorded points are states."""

    def __init__(self, frazil: Frazil, hive: Hive) -> None:
        self._frazil, self._root = frazil, frazil.directory / "lake"
        frazil.warehouse = None
        frazil.configure(catalog={"type": "hive", "uri": hive.uri, "warehouse": self._root.as_uri()})
        # Locks are slow on Derby, and those of a killed process last for two minutes. The commits stay conditional.
        frazil.configure(catalog={"properties": {"iceberg.engine.hive.lock-enabled": "false"}})

    def watched(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def states(self) -> Iterator[State]:
        tables = {name: readers.load(table["metadata_location"]) for name, table in self._frazil.tables().items()}
        newest = max(self._root.glob("frazil_internal*/points/metadata/*.metadata.json"))
        points: dict[int, State] = {}
        for row in readers.rows(readers.read_pyiceberg(str(newest)), "point"):
            scan = tables[row["table"]].scan(snapshot_id=row["snapshot_id"])
            points.setdefault(row["point"], {})[row["table"].partition(".")[2]] = scan
        yield from points.values()
