"""Follows the tables of the embedded catalog by their metadata files, cheaply enough to time commits."""

import contextlib
import json
import sqlite3
from pathlib import Path
from typing import Any

from bed.frazil import Frazil


def offsets_in(metadata: dict[str, Any]) -> int:
    """The sum of the offsets that the current snapshot records."""
    for snapshot in metadata.get("snapshots", []):
        if snapshot["snapshot-id"] == metadata["current-snapshot-id"]:
            state = json.loads(snapshot["summary"].get("frazil.state", "{}"))
            return sum(sum(partitions.values()) for partitions in state.get("offsets", {}).values())
    return 0


class Watch:
    """After `refresh`, `locations` and `offsets` describe each table, changelogs included."""

    def __init__(self, frazil: Frazil) -> None:
        self._database = Path(f"{frazil.warehouse}/catalog.db")
        self.locations: dict[str, str] = {}
        self.offsets: dict[str, int] = {}

    def refresh(self) -> None:
        for table, location in self._entries():
            if location != self.locations.get(table):
                # Later commits may have removed the file already; the next refresh finds theirs.
                with contextlib.suppress(FileNotFoundError):
                    self.offsets[table] = offsets_in(json.loads(Path(location.removeprefix("file://")).read_bytes()))
                    self.locations[table] = location

    def reached(self, wanted: dict[str, int]) -> bool:
        self.refresh()
        return all(self.offsets.get(table, 0) >= offsets for table, offsets in wanted.items())

    def _entries(self) -> list[tuple[str, str]]:
        if not self._database.exists():
            return []
        with contextlib.closing(sqlite3.connect(self._database, 60)) as catalog:
            if not catalog.execute("SELECT 1 FROM sqlite_master WHERE name = 'iceberg_tables'").fetchall():
                return []
            query = "SELECT table_namespace || '.' || table_name, metadata_location FROM iceberg_tables"
            return catalog.execute(query).fetchall()
