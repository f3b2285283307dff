"""`frazil translate` into the table `lake.t`, and what other engines then read there."""

import sqlite3
from contextlib import closing
from pathlib import Path

from pyiceberg.manifest import DataFileContent

from bed import readers
from sql.shell import assert_same

TABLE = "lake.t"


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class Translation:
    def __init__(self, frazil, source):
        self.frazil, self.source = frazil, source

    def run(self, *arguments, status=0):
        """It must leave the source as it is."""
        before = files_in(self.source)
        done = self.frazil.call("translate", self.source, TABLE, *arguments, status=status)
        assert files_in(self.source) == before
        return done.stdout + done.stderr

    def refusal(self, status=1):
        """It must write nothing."""
        before = self.location(), set(self.frazil.warehouse.glob("lake*/**/*"))
        printed = self.run(status=status)
        assert (self.location(), set(self.frazil.warehouse.glob("lake*/**/*"))) == before
        return printed

    def location(self):
        if not (self.frazil.warehouse / "catalog.db").exists():
            return None
        with closing(sqlite3.connect(self.frazil.warehouse / "catalog.db")) as catalog:
            if not catalog.execute("SELECT 1 FROM sqlite_master WHERE name = 'iceberg_tables'").fetchone():
                return None
            query = "SELECT max(metadata_location) FROM iceberg_tables WHERE table_name = 't'"
            return catalog.execute(query).fetchone()[0]

    def table(self):
        return readers.load(self.location())

    def versions(self):
        snapshots = self.table().snapshots() if self.location() else []
        return [
            own.summary["frazil.translated-version"] for own in sorted(snapshots, key=lambda own: own.sequence_number)
        ]

    def assert_rows(self, expected):
        """DuckDB reads them from the source's own files."""
        assert_same(readers.read_duckdb(self.location()), expected)
        files = [entry.data_file for entry in readers.live_entries(self.table())]
        data = [Path(file.file_path.removeprefix("file://")) for file in files if file.content == DataFileContent.DATA]
        assert all(path.is_relative_to(self.source) for path in data)
        own = Path(self.table().location().removeprefix("file://"))
        assert all(path.name.endswith("-deletes.parquet") for path in own.glob("data/*"))
