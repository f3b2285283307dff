"""What a Debezium connector leaves in Kafka, with real times: changes, and heartbeats under their default name."""

import contextlib
import time
import uuid
from collections.abc import Iterator

from bed.process import repeating
from bed.servers.kafka import Kafka
from bed.servers.registry import Registry
from bed.stream.debezium import Position, Table
from bed.stream.dump import wire
from bed.stream.encoding import Converter

BEAT_SECONDS = 0.3


def now_ms() -> int:
    return round(time.time() * 1000)


class Connector:
    """It captures one table. Names are unique, since all tests share one broker."""

    def __init__(self, kafka: Kafka, prefix: str | None = None, name: str = "items") -> None:
        """With another's `prefix`, it stands for a second table of that connector."""
        self._kafka, self._producer, self._rows = kafka, kafka.producer(), 0
        self.prefix = prefix or f"t{uuid.uuid4().hex[:8]}"
        self.topic = kafka.create_topic(f"{self.prefix}.public.{name}")
        self.table = f"{self.prefix}_public.{name}"
        self._source = Table(topic=self.topic)
        self._heartbeats: str | None = None
        # With one, changes are sent as Avro.
        self.registry: Registry | None = None

    def record(self, age: float = 0) -> tuple[bytes | None, bytes | None]:
        """The key and value of an insert that the source made `age` seconds ago."""
        self._rows += 1
        lsn = self._source.position.lsn
        self._source.position = Position(lsn, now_ms() - round(age * 1000), lsn)
        record = self._source.insert(id=self._rows, v="a")
        if self.registry:
            record = Converter(self.registry)(record)
        return wire(record.key), wire(record.value)

    def insert(self, age: float = 0, sent_ago: float = 0) -> None:
        self._kafka.send(self.topic, [self.record(age)], self._producer, timestamp=now_ms() - round(sent_ago * 1000))

    def beat(self) -> None:
        self._heartbeats = self._heartbeats or self._kafka.create_topic(f"__debezium-heartbeat.{self.prefix}")
        heartbeat = wire({"serverName": self.prefix}), wire({"ts_ms": now_ms()})
        self._kafka.send(self._heartbeats, [heartbeat], self._producer)

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """The connector runs inside the block, and has stopped after it."""
        self.beat()
        with repeating(self.beat, BEAT_SECONDS):
            yield
