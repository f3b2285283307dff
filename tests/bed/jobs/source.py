"""A source table on a topic of its own, and the checks that its Iceberg table must pass."""

from collections.abc import Iterable, Mapping

from confluent_kafka import KafkaError, Message, Producer
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import NoSuchTableError
from pyiceberg.table import Table

from bed.jobs.topic import OrdersTopic, versions_in
from bed.servers.s3 import S3
from bed.sources.orders import Event, assert_same_rows

SNAPSHOTS_CHECKED = 5


class Source(OrdersTopic):
    def __init__(self, topic: str, partitions: int, producer: Producer, catalog: Catalog, s3: S3, seed: int) -> None:
        super().__init__(topic, partitions, changes=20, seed=seed)
        self.name = topic.rpartition(".")[2]
        self._producer, self._catalog, self._s3 = producer, catalog, s3
        self._undelivered: list[KafkaError] = []

    def send(self, events: Iterable[Event]) -> None:
        """Does not wait, so that changes go on while the broker is away. The producer is idempotent."""
        events = list(events)
        for event, (key, value) in zip(events, self.encoder.records(events), strict=True):
            partition = self.partition_of(event)
            self._producer.produce(self.topic, value, key, partition=partition, on_delivery=self._delivered)
            self.events[partition].append(event)
        self._producer.poll(0)
        assert not self._undelivered

    def load(self) -> Table:
        return self._catalog.load_table(self.table)

    def changelog(self) -> str:
        return f"frazil_internal.{self.table.replace('.', '_')}_{str(self.load().metadata.table_uuid)[:8]}"

    def has_reached(self, ends: Mapping[int, int]) -> bool:
        try:
            snapshot = self.load().current_snapshot()
        except NoSuchTableError:
            return False
        cut = self.cut(snapshot) if snapshot else {}
        return all(cut.get(partition, 0) >= end for partition, end in ends.items())

    def assert_exact(self) -> None:
        """Checks the rows, some earlier snapshots against their cuts, and that no event was stored twice."""
        table = self.load()
        head = table.current_snapshot()
        assert head
        if table.properties["frazil.mode"] == "append":
            logs = enumerate(self.events)
            sent = [(partition, offset) for partition, log in logs for offset, event in enumerate(log) if event[1]]
            assert _places(table, "_partition", "_offset") == sent
            return
        assert_same_rows(self._s3.read(table, head.snapshot_id), self.orders.table())
        snapshots = table.snapshots()
        for snapshot in snapshots[:: max(len(snapshots) // SNAPSHOTS_CHECKED, 1)]:
            rows, cut = self._s3.read(table, snapshot.snapshot_id), self.cut(snapshot)
            assert versions_in(rows) == self.versions(cut), f"{self.table} at {cut}"
        # An upsert would hide an event that was stored twice; the changelog does not.
        logged = _places(self._catalog.load_table(self.changelog()), "_frazil_partition", "_frazil_offset")
        assert len(logged) == len(set(logged))

    def _delivered(self, error: KafkaError | None, _: Message) -> None:
        if error:
            self._undelivered.append(error)


def _places(table: Table, partition: str, offset: str) -> list[tuple[int, int]]:
    rows = table.scan(selected_fields=(partition, offset)).to_arrow().to_pylist()
    return sorted((row[partition], row[offset]) for row in rows)
