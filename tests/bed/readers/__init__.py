"""Iceberg readers that share no code with Frazil. Each takes a metadata file's location and returns an Arrow table."""

import importlib
import json
import subprocess
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestEntry
from pyiceberg.table import StaticTable, Table
from pyiceberg.table.snapshots import Snapshot

from bed import maven
from bed.process import Process

ICEBERG = "1.12.0"
JAVA_ARTIFACTS = (
    *(f"org.apache.iceberg:iceberg-{module}:{ICEBERG}" for module in ("core", "data", "parquet", "orc")),
    "org.apache.hadoop:hadoop-client-api:3.4.2",
    "org.apache.hadoop:hadoop-client-runtime:3.4.2",
    "org.xerial:sqlite-jdbc:3.50.3.0",
)


def load(location: str, properties: dict[str, str] | None = None) -> Table:
    return StaticTable.from_metadata(location, properties or {})


def read_pyiceberg(location: str, snapshot: int | None = None, properties: dict[str, str] | None = None) -> pa.Table:
    """PyIceberg refuses equality deletes."""
    return load(location, properties).scan(snapshot_id=snapshot).to_arrow()


def connect_duckdb(*more_extensions: str) -> duckdb.DuckDBPyConnection:
    """A connection that reads Iceberg, with extensions from their wheels and none downloaded."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    for extension in ("avro", "iceberg", *more_extensions):
        [wheel] = importlib.import_module(f"duckdb_extension_{extension}").__path__
        [library] = Path(wheel).rglob("*.duckdb_extension")
        connection.load_extension(str(library))
    connection.execute("SET TimeZone = 'UTC'")
    return connection


def read_duckdb(location: str) -> pa.Table:
    """DuckDB applies a partition's equality deletes to other partitions too; use Java for such tables."""
    with connect_duckdb() as connection:
        return connection.execute("SELECT * FROM iceberg_scan(?)", [location]).to_arrow_table()


class JavaReader:
    """Iceberg's reference implementation, in one JVM that answers a request per line. Local files only."""

    def __init__(self, directory: Path) -> None:
        self._rows = directory / "rows.parquet"
        jars = maven.compiled([Path(__file__).parent / "java" / "Reader.java"], maven.classpath(*JAVA_ARTIFACTS))
        command = maven.java(jars, "Reader", heap="1g")
        self._jvm = Process(command, directory / "reader.log", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read(
        self, location: str, snapshot: int | None = None, lineage: bool = False, where: dict[str, Any] | None = None
    ) -> pa.Table:
        """`lineage` adds `_row_id` and `_last_updated_sequence_number`; `where` holds values that columns equal."""
        return self._ask(location=location, snapshot=snapshot, lineage=lineage, where=where)

    def read_from_catalog(self, database: Path, catalog: str, table: str) -> pa.Table:
        """Finds the table through a JdbcCatalog on a SQLite file."""
        return self._ask(uri=f"jdbc:sqlite:{database}", catalog=catalog, table=table)

    def close(self) -> None:
        self._jvm.kill()

    def _ask(self, **request: object) -> pa.Table:
        requests, answers = self._jvm.popen.stdin, self._jvm.popen.stdout
        assert requests
        assert answers
        given = {name: value for name, value in request.items() if value is not None}
        self._rows.unlink(missing_ok=True)
        print(json.dumps({**given, "output": str(self._rows)}), file=requests, flush=True)
        answer = answers.readline()
        if not answer:
            raise RuntimeError(f"the Java reader ended:\n{self._jvm.output()[-3000:]}")
        if error := json.loads(answer).get("error"):
            raise RuntimeError(f"the Java reader failed: {error}")
        # Iceberg writes no file for no rows.
        return pq.read_table(self._rows) if self._rows.exists() else pa.table({})


def rows(table: pa.Table, *key: str) -> list[dict[str, Any]]:
    """The rows as dictionaries, sorted by the key columns."""
    return sorted(table.to_pylist(), key=lambda row: [row[column] for column in key])


def live_entries(table: Table, snapshot: Snapshot | None = None) -> list[ManifestEntry]:
    """The data and delete files of a snapshot, by default the current one."""
    snapshot = snapshot or table.current_snapshot()
    manifests = snapshot.manifests(table.io) if snapshot else []
    return [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)]


def delete_formats(location: str, properties: dict[str, str] | None = None) -> set[str]:
    """Which of position, vector and equality occur in any snapshot that the table still has."""
    table = load(location, properties)
    files = [entry.data_file for snapshot in table.snapshots() for entry in live_entries(table, snapshot)]
    names = {DataFileContent.POSITION_DELETES: "position", DataFileContent.EQUALITY_DELETES: "equality"}
    return {"vector" if f.file_format == FileFormat.PUFFIN else names[f.content] for f in files if f.content in names}


def current_format(table: Table) -> str:
    """The formats of the current snapshot's delete files, joined by `+`; `rewrite` if it has none."""
    names = {DataFileContent.POSITION_DELETES: "position", DataFileContent.EQUALITY_DELETES: "equality"}
    files = [entry.data_file for entry in live_entries(table) if entry.data_file.content in names]
    formats = {"vector" if file.file_format == FileFormat.PUFFIN else names[file.content] for file in files}
    return "+".join(sorted(formats)) or "rewrite"
