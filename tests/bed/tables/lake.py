"""One table in all its formats. Iceberg, as PyIceberg reads it, is what the others must equal."""

import json
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyiceberg.table import Table

from bed import readers
from bed.frazil import Frazil
from bed.readers import engines
from bed.servers.s3 import S3

# Nothing stays longer than it must.
FORGET = {"history": {"min_age": "0s", "max_snapshots": 1}, "maintenance": {"compact": True}}


def assert_same(got: pa.Table, expected: pa.Table, reader: str = "the reader") -> None:
    """Readers differ in which Arrow type holds a value, and Hudi's timestamps all have a zone."""
    assert len(got) == len(expected), reader
    if len(expected):
        assert got.column_names == expected.column_names, reader
        assert sorted(map(repr, got.cast(expected.schema).to_pylist())) == sorted(map(repr, expected.to_pylist())), (
            reader
        )


class Lake:
    def __init__(self, frazil: Frazil, name: str) -> None:
        self.frazil, self.name = frazil, name
        self.s3: S3 | None = None

    def set(self, **settings: object) -> None:
        self.frazil.configure(tables={self.name: settings})

    def status(self) -> dict[str, Any]:
        return self.frazil.tables()[self.name]

    def uri(self, format: str) -> str:
        return self.status()["published"][format]

    def iceberg(self) -> Table:
        return readers.load(self.status()["metadata_location"], self.s3.properties() if self.s3 else None)

    def root(self) -> Path:
        return engines.local(self.iceberg().location())

    def data_files(self) -> Set[str]:
        return {task.file.file_path for task in self.iceberg().scan().plan_files()}

    def assert_current(self, format: str) -> None:
        assert self.status()["publish_lag"][format] == {"snapshots": 0, "seconds": 0, "error": None}

    def assert_delta(self, *more_readers: Callable[[str, S3 | None], pa.Table]) -> None:
        self.assert_current("delta")
        uri, expected = self.uri("delta"), self.iceberg().scan().to_arrow()
        for read in more_readers or [engines.read_deltalake]:
            assert_same(read(uri, self.s3), expected, read.__name__)

    def assert_hudi(self) -> None:
        self.assert_current("hudi")
        assert_same(engines.read_hudi(self.uri("hudi"), self.s3), self.iceberg().scan().to_arrow())

    def hudi_files(self) -> Set[str]:
        """The files that hudi-rs reads rows from."""
        uri = self.uri("hudi")
        names = [piece.base_file_name for piece in engines.open_hudi(uri, self.s3).get_file_slices()]
        return {f"{uri}/{name}" for name in names if "_0-2-0_" not in name}

    def delta_log(self) -> dict[int, dict[str, list[Any]]]:
        """Each version's actions, by their kind."""
        log: dict[int, dict[str, list[Any]]] = {}
        for path in sorted((self.root() / "_delta_log").glob("*.json")):
            actions = log[int(path.stem)] = {}
            for line in path.read_text().splitlines():
                [(kind, action)] = json.loads(line).items()
                actions.setdefault(kind, []).append(action)
        return log

    def instants(self) -> dict[str, Any]:
        """Each commit of Hudi's active timeline, oldest first."""
        paths = sorted((self.root() / "hudi/.hoodie").glob("*commit"))
        return {path.stem: json.loads(path.read_text()) for path in paths}
