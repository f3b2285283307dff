"""A small database that changes at random, and the connector and topic that carry its changes."""

import dataclasses
import json
import os
import random
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pytest

from bed.frazil import FORMATS
from bed.stream.debezium import PLACEHOLDER, START_MS, Position, Table, tombstone
from bed.stream.dump import Record, wire
from bed.stream.schemas import DOUBLE, INT, LONG, STRING, Row


@dataclass
class Message:
    record: Record
    text: str
    ids: set[int] = field(default_factory=set)
    has_placeholder: bool = False
    position: Position | None = None
    run: int | None = None


class Database:
    """One table's rows, and the log of the messages that describe them."""

    def __init__(self, rng: random.Random, name: str, keyed: bool, connector: str, schemas: bool) -> None:
        self.rng, self.keyed = rng, keyed
        columns = {"id": INT, "n": INT, "body": STRING} | ({} if keyed else {"score": DOUBLE})
        self.table = Table(columns, name, ("id",) if keyed else (), schemas, connector)
        self.rows: list[Row] = []
        self.log: list[Message] = []
        # Where in the log a restarted connector may begin again.
        self.restart_points: list[int] = []
        self._serial, self._head, self._lsn, self._ts_ms = 0, 1000, 1000, START_MS
        self._last_commit: int | None = None
        for _ in range(rng.randint(1, 6)):
            self.rows.append(self._new_row())

    def snapshot(self) -> None:
        self._head += 10
        self._ts_ms += self.rng.randint(1, 3)
        self._last_commit, self.restart_points = None, []
        if not self.rows or not self.keyed:
            # Changes made while the connector was away. Only a table without a key can lose rows this way.
            self.rows = [*(row for row in self.rows if self.rng.random() < 0.7), self._new_row()]
        for number, row in enumerate(self.rows):
            mark = "last" if number == len(self.rows) - 1 else "true" if number else "first"
            self._emit("r", after=row, at=Position(self._head, self._ts_ms), snapshot=mark)

    def transaction(self) -> None:
        self.restart_points.append(len(self.log))
        self._ts_ms += self.rng.choice([0, 0, 1, 50])
        self._head += 1
        # A transaction that began before the last one committed has the lower LSNs.
        overlaps = self._last_commit and self.table.connector == "postgresql" and self.rng.random() < 0.3
        self._lsn = self._head - 150 if overlaps else self._head
        if self.table.connector == "mysql":
            self._last_commit = self._head
        special = self._change_key if self.keyed else self._copy
        actions = [self._insert, self._update, self._delete, special, self._truncate]
        for action in self.rng.choices(actions, [30, 35, 15, 15, 2], k=self.rng.randint(1, 4)):
            self._lsn += 1
            (action if self.rows else self._insert)()
        self._last_commit = self._head = self._head + 100

    def alter(self) -> None:
        columns = self.table.columns
        change = self.rng.choice(["add", "add", "drop", "widen"])
        added = [name for name in columns if name.startswith("extra")]
        if change == "widen":
            columns[self.rng.choice(["id", "n"])] = LONG
        elif change == "drop" and added:
            del columns[self.rng.choice(added)]
        else:
            self._serial += 1
            columns[f"extra{self._serial}"] = STRING

    def contents(self) -> Counter[tuple[Any, ...]]:
        return Counter(canonical(row, self.table.columns) for row in self.rows)

    def _new_row(self) -> Row:
        return {"id": self._free_id()} | self._values()

    def _free_id(self) -> int:
        # Few ids, so that they are often used again, and rows without a key often have twins.
        ids = [*range(12 if self.keyed else 3), *([2**40] if self.table.columns["id"] == LONG else [])]
        taken = {row["id"] for row in self.rows if self.keyed}
        return self.rng.choice([id for id in ids if id not in taken] or [max(taken - {2**40}, default=0) + 1])

    def _values(self) -> Row:
        self._serial += 1
        n = self._serial if self.keyed else self.rng.randrange(2)
        values = {
            "n": n + (2**35 if self.table.columns["n"] == LONG else 0),
            "score": self.rng.choice([0.5, "NaN", None]),
        }
        texts = [name for name, kind in self.table.columns.items() if kind == STRING]
        return values | {name: self.rng.choice([None, *[f"{name} {n}"] * 4]) for name in texts}

    def _insert(self) -> None:
        self.rows.append(self._new_row())
        self._emit("c", after=self.rows[-1])

    def _copy(self) -> None:
        """COPY gives all its rows one position."""
        for _ in range(self.rng.randint(2, 4)):
            self._insert()
            self._lsn += self.table.connector == "mysql"

    def _update(self) -> None:
        old = self._take()
        new, sent = self._rewritten(old, old["id"])
        self.rows.append(new)
        self._emit("u", None if self.keyed else old, sent)

    def _delete(self) -> None:
        old = self._take()
        self._emit("d", before={"id": old["id"]} if self.keyed else old)

    def _change_key(self) -> None:
        new_id = self._free_id()
        old = self._take()
        new, sent = self._rewritten(old, new_id)
        self.rows.append(new)
        self._emit("d", before={"id": old["id"]}, headers=[("__debezium.newkey", json.dumps({"id": new_id}))])
        self._emit("c", after=sent, headers=[("__debezium.oldkey", json.dumps({"id": old["id"]}))])
        self.log[-1].ids.add(old["id"])
        if self.log[-1].has_placeholder:
            # Replays of this are tested one by one, in test_placeholders.py.
            self.restart_points = []

    def _truncate(self) -> None:
        self.rows = []
        self._emit("t")

    def _take(self) -> Row:
        return self.rows.pop(self.rng.randrange(len(self.rows)))

    def _rewritten(self, old: Row, new_id: int) -> tuple[Row, Row]:
        """The row after an update, and the same as PostgreSQL sends it, without the large values that stayed."""
        toasts = self.keyed and self.table.connector == "postgresql"
        kept = {
            name: v
            for name, v in old.items()
            if toasts and name != "score" and isinstance(v, str) and self.rng.random() < 0.6
        }
        new = {"id": new_id} | self._values() | kept
        return new, new | dict.fromkeys(kept, PLACEHOLDER)

    def _emit(
        self,
        op: str,
        before: Row | None = None,
        after: Row | None = None,
        at: Position | None = None,
        snapshot: str = "false",
        headers: Iterable[tuple[str, str]] = (),
    ) -> None:
        at = at or Position(self._lsn, self._ts_ms, self._last_commit)
        record = self.table.event(op, before, after, at, snapshot=snapshot)
        record.headers = list(headers)
        images = [{name: row.get(name) for name in self.table.columns} for row in (before, after) if row]
        text = f"{op} [{at.last_commit},{at.lsn}] t={at.ts_ms - START_MS} {' -> '.join(map(str, images))}"
        ids: set[Any] = {row["id"] for row in images}
        self.log.append(Message(record, text, ids, any(PLACEHOLDER in row.values() for row in images), at))
        if op == "d":
            assert before
            self.log.append(Message(tombstone(record), f"tombstone {before['id']}", set(ids)))


class Topic:
    """What the connector has produced from a database's log, and which run of Frazil first saw each message."""

    def __init__(self, rng: random.Random, database: Database, partitions: int) -> None:
        self.rng, self.database, self.partitions = rng, database, partitions
        self.messages: list[Message] = []
        self._sent = 0
        self._keyless_partition: dict[int, int] = {}

    def produce(self, crash: bool = False) -> None:
        """Sends the log's new messages. After a crash part of the way, it sends again from some earlier point."""
        log = self.database.log
        if crash and (points := self.database.restart_points[-4:]):
            start = self.rng.choice(points)
            end = self.rng.randint(max(start, self._sent), len(log))
            self._send(self._sent, end)
            self._sent = start if self.database.keyed or self._steps_back(start, end) else end
        self._send(self._sent, len(log))
        self._sent = len(log)

    def _steps_back(self, start: int, end: int) -> bool:
        """Keyless rows sent again at the partition's newest position look just like more rows of one COPY."""
        log = self.database.log
        places = {(self._keyless_partition[n], log[n].position) for n in range(start, end) if log[n].position}
        return 1 not in Counter(partition for partition, _ in places).values()

    def _send(self, start: int, end: int) -> None:
        for index in range(start, end):
            message = self.database.log[index]
            if (key := wire(message.record.key)) is None:
                # Frazil tells a replay of such events by its partition's newest position, so they keep their partition.
                partition = self._keyless_partition.setdefault(index, self.rng.randrange(self.partitions))
            else:
                # The hash covers the key's schema, so widening the key moves it, as adding partitions does.
                partition = zlib.crc32(key) % self.partitions
            record = dataclasses.replace(message.record, partition=partition)
            self.messages.append(dataclasses.replace(message, record=record))

    def deliver(self, run: int, everything: bool, lagging: int | None) -> list[Record]:
        """Returns the records that a run sees first: all that wait, or of each partition a random part."""
        waiting = [message for message in self.messages if message.run is None]
        reach = {p: len(waiting) if everything else self.rng.randint(0, len(waiting)) for p in range(self.partitions)}
        if lagging is not None and not everything:
            reach[lagging] = 0
        wanted_ids: set[int] = set()
        wanted_partitions = set()
        for number, message in reversed(list(enumerate(waiting))):
            partition = message.record.partition
            if number < reach[partition] or partition in wanted_partitions or message.ids & wanted_ids:
                message.run = run
                wanted_partitions.add(partition)
                # A placeholder becomes null if its value is still on the way, so what it stands for comes along.
                wanted_ids |= message.ids if message.has_placeholder else set()
        return [message.record for message in waiting if message.run == run]

    def history(self, ids: set[int]) -> str:
        offsets: Counter[int] = Counter()
        lines = []
        for message in self.messages:
            partition = message.record.partition
            if not message.ids or message.ids & ids:
                lines.append(f"run {message.run} partition {partition} offset {offsets[partition]}: {message.text}")
            offsets[partition] += 1
        return "\n".join(lines)


def canonical(row: Row, columns: Iterable[str]) -> tuple[Any, ...]:
    return tuple("NaN" if row.get(name) != row.get(name) else row.get(name) for name in columns)


def work(rng: random.Random, database: Database, topic: Topic) -> None:
    for _ in range(rng.randint(1, 8)):
        chance = rng.random()
        if chance < 0.12:
            database.alter()
        elif chance < 0.16:
            database.snapshot()
        elif chance < 0.2 and topic.partitions < 5:
            topic.partitions += 1
        database.transaction()
        topic.produce(crash=rng.random() < 0.12)


def seeds() -> list[Any]:
    """The seeds of a property test. STREAM_SEEDS=17 replays one, and STREAM_SEEDS=100-499 tries a range."""
    if chosen := os.environ.get("STREAM_SEEDS"):
        first, _, last = chosen.partition("-")
        return list(range(int(first), int(last or first) + 1))
    # A seed's remainder by 4 picks the format, and equality deletes need Java to read them.
    first_seeds = [pytest.param(n, marks=[pytest.mark.not_quick] * (FORMATS[n % 4] == "equality")) for n in range(8)]
    return [*first_seeds, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 120))]
