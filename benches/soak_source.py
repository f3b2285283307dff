"""A source table of steady size whose rows and columns change, and the topic that carries its changes."""

import itertools
import random
import time

import pyarrow as pa

from bed.servers.kafka import Kafka
from bed.stream.debezium import Position, Table
from bed.stream.dump import Record, wire
from bed.stream.schemas import INT, LONG, STRING, Row


class Source:
    """Ids come from a fixed range, since Frazil remembers every key that it has seen."""

    def __init__(self, kafka: Kafka, name: str, rows: int) -> None:
        self._kafka, self._producer = kafka, kafka.producer({"compression.type": "lz4", "linger.ms": 50})
        self._random = random.Random(name)
        self._events = Table({"amount": INT, "note": STRING}, name)
        self._events.position = Position(1000, time.time_ns() // 10**6)
        self._numbers = itertools.count(1)
        self._ids = rows + rows // 8
        self._rows = {key: self._row(key) for key in range(rows)}
        self.topic, self.table = kafka.create_topic(self._events.topic, 3), f"shop_public.{name}"
        self._send(self._events.read_all(*self._rows.values()))

    def change(self, count: int) -> None:
        records: list[Record] = []
        last = self._events.position
        self._events.position = Position(last.lsn, max(last.ts_ms, time.time_ns() // 10**6 - count))
        for _ in range(count):
            key = self._random.randrange(self._ids)
            if key in self._rows and self._random.random() < 1 / 8:
                del self._rows[key]
                records += self._events.delete(id=key)
                continue
            op = "u" if key in self._rows else "c"
            self._rows[key] = self._row(key)
            records.append(self._events.event(op, after=self._rows[key]))
        self._send(records)

    def alter(self) -> str:
        """Adds, drops or widens a column, and says which."""
        columns, dice = self._events.columns, self._random.random()
        added = [name for name in columns if name.startswith("extra")]
        if dice < 0.25 and columns["amount"] == INT:
            columns["amount"], done = LONG, "widens amount"
        elif added and (dice < 0.6 or len(added) > 2):
            name = self._random.choice(added)
            del columns[name]
            for row in self._rows.values():
                row.pop(name, None)
            done = f"drops {name}"
        else:
            name = f"extra{next(self._numbers):04}"
            columns[name], done = STRING, f"adds {name}"
        # Without an event between them, a drop and an add would look like a rename.
        self.change(10)
        return done

    def ends(self) -> dict[str, int]:
        return {str(partition): end for partition, end in self._kafka.end_offsets(self.topic).items()}

    def difference(self, table: pa.Table) -> str | None:
        """A dropped column stays in the table, where it must be null."""
        if missing := set(self._events.columns) - set(table.column_names):
            return f"the columns {sorted(missing)} are missing"
        got = [{name: v for name, v in row.items() if v is not None} for row in table.sort_by("id").to_pylist()]
        for found, expected in itertools.zip_longest(got, (self._rows[key] for key in sorted(self._rows))):
            if found != expected:
                return f"{len(got)} rows for {len(self._rows)}; the first difference is {found} for {expected}"
        return None

    def _row(self, key: int) -> Row:
        columns = self._events.columns
        texts = {name: f"{self._random.getrandbits(64):x}" for name, kind in columns.items() if kind == STRING}
        return {"id": key, "amount": self._random.getrandbits(40 if columns["amount"] == LONG else 30), **texts}

    def _send(self, records: list[Record]) -> None:
        self._kafka.send(self.topic, [(wire(record.key), wire(record.value)) for record in records], self._producer)
