"""A Kafka topic of changing orders, and a Frazil that is set up to follow it."""

import json
import random
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from bed.frazil import Frazil
from bed.process import Process
from bed.servers.kafka import Kafka
from bed.sources.orders import Encoder, Event, Orders

COMMIT_INTERVAL = 0.3


def follow(frazil: Frazil, kafka: Kafka, group: str, **subscription: object) -> None:
    """Commits often, and has a killed worker leave its group soon."""
    properties = {"session.timeout.ms": "2000", "heartbeat.interval.ms": "300"}
    properties["topic.metadata.refresh.interval.ms"] = "1000"
    frazil.configure(
        name=group,
        kafka={"brokers": kafka.brokers, "properties": properties, **subscription},
        commit={"interval": f"{round(COMMIT_INTERVAL * 1000)}ms"},
    )


def kill_after_progress(frazil: Frazil, meanwhile: Callable[[], object] = lambda: None) -> None:
    """Starts a worker, lets it commit, and kills it at some point of a later commit's cycle."""

    def progress() -> dict[str, Any]:
        return {name: table["offsets"] for name, table in frazil.tables().items() if table["offsets"]}

    def moved() -> bool:
        meanwhile()
        return progress() != before

    before = progress()
    with frazil.start() as worker:
        worker.wait_until(moved, "a commit")
        meanwhile()
        time.sleep(random.uniform(0, 2 * COMMIT_INTERVAL))
        assert worker.running(), worker.output()


class Feed:
    """Names are unique, since all tests share one broker."""

    def __init__(self, kafka: Kafka, frazil: Frazil, partitions: int = 3) -> None:
        self._kafka, self._frazil = kafka, frazil
        self.group = f"t{uuid.uuid4().hex[:8]}"
        self.topic = kafka.create_topic(f"{self.group}.public.orders", partitions)
        self.table = f"{self.group}_public.orders"
        self.orders = Orders()
        self.encoder = Encoder()
        self._producer = kafka.producer()
        follow(frazil, kafka, self.group, topics=[self.topic])

    def send(self, events: Iterable[Event], **options: Any) -> None:
        self._kafka.send(self.topic, self.encoder.records(events), **{"producer": self._producer, **options})

    def change(self, count: int) -> None:
        self.send(self.orders.changes(count))

    def ends(self) -> dict[int, int]:
        """The end of each partition that is not empty."""
        return {partition: end for partition, end in self._kafka.end_offsets(self.topic).items() if end}

    def stored(self) -> dict[int, int]:
        return self._frazil.offsets(self.table, self.topic)

    def wait_for_table(self, worker: Process) -> None:
        worker.wait_until(lambda: self.stored() == self.ends(), f"{self.table} to catch up")

    def events(self) -> list[tuple[int, int, dict[str, Any]]]:
        """The partition, offset and envelope of each record in the topic, tombstones aside."""
        return [
            (message.partition() or 0, message.offset() or 0, json.loads(value)["payload"])
            for message in self._kafka.read(self.topic)
            if (value := message.value())
        ]
