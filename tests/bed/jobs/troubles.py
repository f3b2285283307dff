"""Troubles that give no error by themselves."""

import contextlib
import threading
import uuid
from collections.abc import Iterable, Iterator

from bed.servers.kafka import Kafka, Record
from bed.servers.web import HANG_UP, Handler, Request, Response, Server


@contextlib.contextmanager
def open_transaction(kafka: Kafka, topic: str, records: Iterable[Record]) -> Iterator[None]:
    """Sends the records in a transaction, which is committed when the block ends."""
    producer = kafka.producer({"transactional.id": uuid.uuid4().hex, "transaction.timeout.ms": 600_000})
    producer.init_transactions()
    producer.begin_transaction()
    kafka.send(topic, records, producer)
    try:
        yield
    finally:
        producer.commit_transaction()


def delete_topic(kafka: Kafka, topic: str) -> None:
    kafka.admin.delete_topics([topic])[topic].result()


@contextlib.contextmanager
def silence(gate: Server, method: str | None = None) -> Iterator[None]:
    """Inside the block the gate accepts requests and answers none, or none of this `method`."""
    ended = threading.Event()

    def hold(request: Request, onward: Handler) -> Response:
        if method not in (None, request.method):
            return onward(request)
        ended.wait()
        return HANG_UP

    gate.layers.insert(0, hold)
    try:
        yield
    finally:
        gate.layers.remove(hold)
        ended.set()
