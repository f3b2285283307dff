"""Keyed rows that are cheap enough to send by the million, and as large as a test likes."""

import array
import functools
import random
import secrets

import pyarrow as pa

from bed.servers.kafka import Kafka
from bed.stream.debezium import terse_template

NOISE_BYTES = 32 << 20


@functools.cache
def _noise() -> bytes:
    return random.Random(0).randbytes(NOISE_BYTES // 2).hex().encode()


def new_group() -> str:
    return f"g{secrets.token_hex(4)}"


class Accounts:
    """A row's version is the number of the event that wrote it, and its text follows from that."""

    def __init__(self, kafka: Kafka, topic: str, text_bytes: int = 1, partitions: int = 1) -> None:
        self.topic = kafka.create_topic(topic, partitions, {"max.message.bytes": str(text_bytes + (2 << 20))})
        self.table = topic.replace(".", "_", 1)
        self.events = 0
        self._kafka, self._text_bytes = kafka, text_bytes
        self._versions = array.array("q")
        self._dice = random.Random(topic)
        self._start = self._dice.randrange(NOISE_BYTES)

    def insert(self, count: int) -> None:
        first = len(self._versions)
        self._versions.extend([0] * count)
        self._send(list(range(first, first + count)), "c")

    def update(self, count: int) -> None:
        self._send(self._dice.choices(range(len(self._versions)), k=count), "u")

    def assert_equal(self, rows: pa.Table) -> None:
        rows = rows.sort_by("id")
        assert len(rows) == len(self._versions)
        assert rows["id"].equals(pa.chunked_array([range(len(self._versions))], pa.int64()))
        assert rows["version"].equals(pa.chunked_array([self._versions], pa.int64()))
        texts = zip(rows["text"].cast(pa.large_binary()).to_pylist(), self._versions, strict=True)
        assert all(text == self._text(version) for text, version in texts)

    def _text(self, version: int) -> bytes:
        start = (self._start + version * 2_654_435_761) % (NOISE_BYTES - self._text_bytes)
        return _noise()[start : start + self._text_bytes]

    def _send(self, keys: list[int], op: str) -> None:
        event = terse_template(op, id="%d", version="%d", text="%b")

        def record(key: int) -> tuple[bytes, bytes]:
            self._versions[key] = version = self.events = self.events + 1
            return b'{"id":%d}' % key, event % (key, version, self._text(version), version, version)

        producer = self._kafka.producer({"message.max.bytes": self._text_bytes + (1 << 20)})
        self._kafka.send(self.topic, map(record, keys), producer)
