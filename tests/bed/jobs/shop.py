"""The main job, ready to be pointed at any service: changes go in, and the table is compared with their result."""

import contextlib
import functools
import secrets
import sqlite3
from collections.abc import Iterable, Iterator

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import Table
from sqlalchemy.exc import OperationalError

from bed.frazil import Frazil
from bed.jobs.topic import OrdersTopic
from bed.process import Process
from bed.servers.kafka import Kafka
from bed.sources.orders import Encoder, Event, assert_same_rows
from bed.stream.dump import Record, append_to

PARTITIONS = 2
REFUSAL = "no commits for now"


class Shop(OrdersTopic):
    """A source table with a topic of its own: in a dump, or on a broker once `publish_to` was called."""

    def __init__(self, frazil: Frazil) -> None:
        self.frazil = frazil
        self.name = f"shop{secrets.token_hex(4)}"
        super().__init__(f"{self.name}.public.orders", PARTITIONS, changes=40)
        self.dump = frazil.directory / "dump.jsonl"
        self._kafka: Kafka | None = None
        # Compaction would remove the delete files that the readers are meant to meet.
        frazil.configure(commit={"interval": "200ms"}, maintenance={"compact": False})

    def publish_to(self, kafka: Kafka, encoder: Encoder | None = None) -> None:
        self._kafka, self.encoder, self._producer = kafka, encoder or Encoder(), kafka.producer()
        kafka.create_topic(self.topic, PARTITIONS)
        self.frazil.configure(name=self.name, kafka={"brokers": kafka.brokers, "topics": [self.topic]})

    def send(self, events: Iterable[Event]) -> None:
        events = list(events)
        for partition, log in enumerate(self.events):
            own = [event for event in events if self.partition_of(event) == partition]
            if self._kafka:
                self._kafka.send(self.topic, self.encoder.records(own), self._producer, partition=partition)
            else:
                records = enumerate(self.encoder.records(own), len(log))
                append_to(
                    self.dump,
                    (Record(self.topic, key, value, partition, None, offset=n) for n, (key, value) in records),
                )
            log.extend(own)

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


@contextlib.contextmanager
def commits_fail(shop: Shop) -> Iterator[None]:
    """The catalog goes on taking the changelog's."""
    with contextlib.closing(
        sqlite3.connect(shop.frazil.local_warehouse() / "catalog.db", isolation_level=None)
    ) as catalog:
        catalog.execute(
            "CREATE TRIGGER refuse BEFORE UPDATE ON iceberg_tables WHEN old.table_namespace != 'frazil_internal' "
            f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
        )
        yield
        catalog.execute("DROP TRIGGER refuse")
