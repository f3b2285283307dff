"""The main job, ready to be pointed at any service: changes go in, and the table is compared with their result."""

import functools
import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot
from sqlalchemy.exc import OperationalError

from bed.encoding import Encoder
from bed.frazil import Frazil
from bed.kafka import Kafka
from bed.orders import Event, Orders, assert_same_rows
from bed.process import Process
from bed.readers import live_entries

PARTITIONS = 2


class Shop:
    """A source table with a topic of its own: in a dump, or on a broker once `publish_to` was called."""

    def __init__(self, frazil: Frazil) -> None:
        self.frazil = frazil
        self.name = f"shop{secrets.token_hex(4)}"
        self.topic = f"{self.name}.public.orders"
        self.table = f"{self.name}_public.orders"
        self.orders = Orders()
        self.events: list[list[Event]] = [[] for _ in range(PARTITIONS)]  # By partition, then by offset.
        self.dump = frazil.directory / "dump.jsonl"
        self._kafka: Kafka | None = None
        # Compaction would remove the delete files that the readers are meant to meet.
        frazil.configure(commit={"interval": "200ms"}, maintenance={"compact": False})

    def publish_to(self, kafka: Kafka, encoder: Encoder | None = None) -> None:
        self._kafka, self._encoder, self._producer = kafka, encoder or Encoder(), kafka.producer()
        kafka.create_topic(self.topic, PARTITIONS)
        self.frazil.configure(name=self.name, kafka={"brokers": kafka.brokers, "topics": [self.topic]})

    def change(self, count: int = 40) -> None:
        """The first call takes a snapshot; later ones insert, update and delete."""
        self.send(self.orders.changes(count) if any(self.events) else self.orders.snapshot(100))

    def send(self, events: Iterable[Event]) -> None:
        events = list(events)
        for partition, log in enumerate(self.events):
            own = [event for event in events if event[0]["id"] % PARTITIONS == partition]
            if self._kafka:
                self._kafka.send(self.topic, self._encoder.records(own), self._producer, partition=partition)
            else:
                self._write(own, partition, len(log))
            log.extend(own)

    def _write(self, events: list[Event], partition: int, first_offset: int) -> None:
        with self.dump.open("a") as file:
            for offset, (key, value) in enumerate(Encoder().records(events), first_offset):
                texts = {"key": key and key.decode(), "payload": value and value.decode()}
                print(json.dumps({"topic": self.topic, "partition": partition, "offset": offset, **texts}), file=file)

    def run(self, status: int = 0) -> str:
        """Runs Frazil up to the last change, and returns its log."""
        source = ["--until-idle"] if self._kafka else ["--from-file", self.dump]
        return self.frazil.run(*source, status=status, timeout=180).stderr

    def sync(self, rounds: int = 1, status: int = 0) -> str:
        """Changes the source and runs Frazil, `rounds` times over."""
        logs = []
        for _ in range(rounds):
            self.change()
            logs.append(self.run(status))
        return "".join(logs)

    def wait_for(self, worker: Process) -> None:
        """Waits until a running worker has committed every change."""
        ends = self.ends()

        def arrived() -> bool:
            snapshot = self.catalog.table_exists(self.table) and self.load().current_snapshot()
            return self.cut(snapshot) == ends if snapshot else False

        worker.wait_until(arrived, f"offsets {ends} in {self.table}")

    def ends(self) -> dict[int, int]:
        return {partition: len(log) for partition, log in enumerate(self.events)}

    def cut(self, snapshot: Snapshot) -> dict[int, int]:
        assert snapshot.summary
        offsets = json.loads(snapshot.summary["frazil.state"] or "")["offsets"].get(self.topic, {})
        return {int(partition): offset for partition, offset in offsets.items()}

    def versions(self, end: Mapping[int, int], start: Mapping[int, int] | None = None) -> list[tuple[int, str]]:
        """The id and `updated_at` of each row that a range of events leaves. Each event has its own time."""
        latest = {}
        for partition, log in enumerate(self.events):
            for key, envelope in log[(start or {}).get(partition, 0) : end.get(partition, 0)]:
                latest[key["id"]] = envelope and envelope["after"]
        return sorted((order, row["updated_at"]) for order, row in latest.items() if row)

    @functools.cached_property
    def catalog(self) -> Catalog:
        """PyIceberg's own way to the table. It is the embedded catalog, unless a test assigns another."""
        assert self.frazil.warehouse
        self.frazil.warehouse.mkdir(exist_ok=True)
        uri = f"sqlite:///{self.frazil.warehouse}/catalog.db"
        while True:
            try:
                return SqlCatalog("frazil", uri=uri, warehouse=self.frazil.warehouse.as_uri())
            except OperationalError as error:
                # PyIceberg looks for its tables and then creates them, and a starting worker can come in between.
                if "already exists" not in str(error):
                    raise

    def use(self, catalog: Catalog, **settings: object) -> None:
        """Gives Frazil `settings` as its `[catalog]` section, and reads the results through `catalog`."""
        self.catalog = catalog
        self.frazil.warehouse = None
        self.frazil.configure(catalog=settings)

    def load(self) -> Table:
        return self.catalog.load_table(self.table)

    def assert_exact(self) -> None:
        assert_same_rows(self.load().scan().to_arrow(), self.orders.table())

    def assert_logged_once(self) -> None:
        """An upsert would hide an event that was committed twice; the changelog does not."""
        [name] = self.catalog.list_tables("frazil_internal")
        rows = self.catalog.load_table(name).scan(selected_fields=("_frazil_partition", "_frazil_offset")).to_arrow()
        places = [(row["_frazil_partition"], row["_frazil_offset"]) for row in rows.to_pylist()]
        assert len(places) == len(set(places)) > 0


def versions_in(rows: Any) -> list[tuple[int, str]]:
    """What `Shop.versions` says of an Arrow table."""
    pairs = zip(rows["id"].to_pylist(), rows["updated_at"].to_pylist(), strict=True)
    return sorted((order, f"{time:%Y-%m-%dT%H:%M:%S.%f}Z") for order, time in pairs)


def current_format(table: Table) -> str:
    """The formats of the current snapshot's delete files, joined by `+`; `rewrite` if it has none."""
    names = {DataFileContent.POSITION_DELETES: "position", DataFileContent.EQUALITY_DELETES: "equality"}
    files = [entry.data_file for entry in live_entries(table) if entry.data_file.content in names]
    formats = {"vector" if file.file_format == FileFormat.PUFFIN else names[file.content] for file in files}
    return "+".join(sorted(formats)) or "rewrite"
