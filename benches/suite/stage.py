"""What all contenders share: the broker and its topics, the dumps, and the table that a run starts from."""

import contextlib
import itertools
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from confluent_kafka import Producer
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from bed.sources.orders import COLUMNS
from suite import records
from suite.check import Checker
from suite.events import MACROS, PARTITIONS, Base, Events

CATALOG, NAMESPACE, TABLE = "frazil", "bench", "orders"
DUMP_TOPIC = "shop.public.orders"
# About the sizes that Frazil's own files and row groups reach.
FILE_ROWS, GROUP_ROWS = 2_500_000, 400_000
TABLE_PROPERTIES = {
    "write.target-file-size-bytes": str(128 << 20),
    "write.merge.mode": "merge-on-read",
    "write.parquet.compression-codec": "zstd",
    "write.parquet.compression-level": "1",
}


class Stage:
    """Makes each topic, dump and table on first use."""

    def __init__(self, directory: Path, kafka: Kafka, registry: Registry, compression: str) -> None:
        self.directory, self.kafka, self.registry = directory, kafka, registry
        # Iceberg's paths are absolute, so every run has this one directory.
        self.warehouse = directory / "warehouse"
        self.sql = readers.connect_duckdb()
        self.sql.execute(MACROS)
        self.sql.execute("SET enable_progress_bar = false; SET temp_directory = ?", [str(directory / "duckdb")])
        self.check = Checker(self.sql)
        self._compression = compression
        self._topics: dict[tuple[Events, str], str] = {}
        self._numbers = itertools.count(1)

    def unique(self, name: str) -> str:
        return f"{name}{next(self._numbers)}"

    def new_topic(self, encoding: str) -> str:
        return self.kafka.create_topic(f"{self.unique(encoding)}.public.{TABLE}", PARTITIONS)

    def records(self, events: Events, encoding: str) -> Iterator[pa.RecordBatch]:
        return records.records(self.sql, events, encoding, self.registry)

    def producer(self, linger_ms: int) -> Producer:
        return self.kafka.producer({"compression.type": self._compression, "linger.ms": linger_ms})

    def topic(self, events: Events, encoding: str) -> str:
        if (events, encoding) not in self._topics:
            topic = self._topics[events, encoding] = self.new_topic(encoding)
            self._fill(topic, self.records(events, encoding))
            if events.transaction:
                boundaries = records.boundaries(self.sql, events, encoding, self.registry)
                self._fill(self.kafka.create_topic(transaction_topic(topic), 1), boundaries)
        return self._topics[events, encoding]

    def _fill(self, topic: str, batches: Iterator[pa.RecordBatch]) -> None:
        producer, sent = self.producer(linger_ms=100), 0
        for batch in batches:
            send(producer, topic, batch)
            sent += len(batch)
        producer.flush(300)
        if (stored := sum(self.kafka.end_offsets(topic).values())) != sent:
            raise RuntimeError(f"{topic} has {stored} of {sent} records")

    def dump(self, events: Events, encoding: str) -> Path:
        path = self.directory / f"{encoding}-{len(events)}.jsonl"
        if not path.exists():
            records.write_dump(path, DUMP_TOPIC, self.records(events, encoding))
        return path

    def template(self, base: Base) -> Path:
        """A warehouse that holds the table, and that is valid only as `self.warehouse`."""
        template = self.directory / f"base-{base.rows}-{base.stride}"
        if not template.exists():
            self.reset(None)
            self._write(base)
            self.warehouse.rename(template)
        return template

    def reset(self, base: Base | None) -> None:
        """Leaves the warehouse empty, or with the table as it was written."""
        template = self.template(base) if base else None
        shutil.rmtree(self.warehouse, ignore_errors=True)
        if template:
            shutil.copytree(template, self.warehouse, copy_function=_link_unless_mutable)
        else:
            self.warehouse.mkdir()
        # Or the kernel would write the last run's files during the next.
        os.sync()

    def location(self, table: str = TABLE) -> str | None:
        """A main table's metadata file, once it exists."""
        query = "SELECT metadata_location FROM iceberg_tables WHERE table_namespace = ? AND table_name = ?"
        database = self.warehouse / "catalog.db"
        if not database.exists():
            return None
        with contextlib.closing(sqlite3.connect(database, timeout=60)) as catalog:
            created = catalog.execute("SELECT 1 FROM sqlite_master WHERE name = 'iceberg_tables'").fetchall()
            found = created and catalog.execute(query, [NAMESPACE, table]).fetchall()
        return found[0][0] if found else None

    def create_catalog(self) -> SqlCatalog:
        catalog = SqlCatalog(CATALOG, uri=f"sqlite:///{self.warehouse}/catalog.db", warehouse=self.warehouse.as_uri())
        catalog.create_namespace(NAMESPACE)
        return catalog

    def _write(self, base: Base) -> None:
        catalog = self.create_catalog()
        columns = COLUMNS.set(0, COLUMNS.field("id").with_nullable(False))
        # PyIceberg takes the target for a size in memory, so it would split these files.
        sizes = {"write.target-file-size-bytes": str(1 << 40), "write.parquet.row-group-limit": str(GROUP_ROWS)}
        table = catalog.create_table((NAMESPACE, TABLE), columns, properties=sizes)
        with table.update_schema() as schema:
            schema.set_identifier_fields("id")
        for batch in self.sql.execute(base.sql()).to_arrow_reader(FILE_ROWS):
            table.append(pa.Table.from_batches([batch]).cast(columns))
        table.transaction().set_properties(TABLE_PROPERTIES).commit_transaction()
        catalog.close()


def transaction_topic(topic: str) -> str:
    return f"{topic.partition('.')[0]}.transaction"


def send(producer: Producer, topic: str, batch: pa.RecordBatch | pa.Table) -> None:
    for partition, key, value in zip(*(column.to_pylist() for column in batch.columns), strict=True):
        while True:
            try:
                producer.produce(topic, value, key, partition)
                break
            except BufferError:
                producer.poll(0.01)
    producer.poll(0)


def snapshots(location: str | None) -> list[dict[str, Any]]:
    """The summaries of a table's snapshots, oldest first."""
    if not location:
        return []
    metadata = json.loads(Path(location.removeprefix("file:")).read_text())
    ordered = sorted(metadata.get("snapshots", []), key=lambda snapshot: snapshot["sequence-number"])
    return [snapshot["summary"] for snapshot in ordered]


def _link_unless_mutable(source: str, target: str) -> None:
    if Path(source).name.startswith("catalog.db"):
        shutil.copy(source, target)
    else:
        os.link(source, target)
