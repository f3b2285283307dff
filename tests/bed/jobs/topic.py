"""A topic of orders whose every event is remembered, so that the rows at any cut are known."""

import abc
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pyiceberg.table.snapshots import Snapshot

from bed.sources.orders import Encoder, Event, Orders


class OrdersTopic(abc.ABC):
    """`events` holds what was sent, by partition and then by offset. `changes` is the size of a usual `change`."""

    def __init__(self, topic: str, partitions: int, changes: int, seed: int = 0) -> None:
        self.topic, self.table = topic, topic.replace(".", "_", 1)
        self.orders = Orders(seed)
        self.encoder = Encoder()
        self.events: list[list[Event]] = [[] for _ in range(partitions)]
        self._changes = changes

    @abc.abstractmethod
    def send(self, events: Iterable[Event]) -> None:
        """Sends each event to its `partition_of`, and adds it to `events`."""

    def partition_of(self, event: Event) -> int:
        return event[0]["id"] % len(self.events)

    def change(self, count: int | None = None) -> None:
        """The first call takes a snapshot; later ones insert, update and delete."""
        count = self._changes if count is None else count
        self.send(self.orders.changes(count) if any(self.events) else self.orders.snapshot(100))

    def ends(self) -> dict[int, int]:
        return {partition: len(log) for partition, log in enumerate(self.events)}

    def cut(self, snapshot: Snapshot) -> dict[int, int]:
        assert snapshot.summary
        offsets = json.loads(snapshot.summary["frazil.state"] or "").get("offsets", {}).get(self.topic, {})
        return {int(partition): offset for partition, offset in offsets.items()}

    def versions(self, end: Mapping[int, int], start: Mapping[int, int] | None = None) -> list[tuple[int, str]]:
        """The id and `updated_at` of each row that a range of events leaves. Each event has its own time."""
        latest = {}
        for partition, log in enumerate(self.events):
            for key, envelope in log[(start or {}).get(partition, 0) : end.get(partition, 0)]:
                latest[key["id"]] = envelope and envelope["after"]
        return sorted((order, row["updated_at"]) for order, row in latest.items() if row)


def versions_in(rows: Any) -> list[tuple[int, str]]:
    """What `OrdersTopic.versions` says of an Arrow table."""
    pairs = zip(rows["id"].to_pylist(), rows["updated_at"].to_pylist(), strict=True)
    return sorted((order, f"{time:%Y-%m-%dT%H:%M:%S.%f}Z") for order, time in pairs)
