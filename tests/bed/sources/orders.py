"""A seeded table of twelve columns, and the events in which Debezium's PostgreSQL connector would report it."""

import base64
import datetime
import itertools
import random
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from bed.servers.registry import Registry
from bed.stream.debezium import POSTGRESQL, postgresql_event
from bed.stream.dump import Record, append_to
from bed.stream.encoding import writer
from bed.stream.schemas import BOOLEAN, DOUBLE, INT, LONG, STRING, Row, decimal, python_value, temporal

Event = tuple[Row, Row | None]  # A key, and an envelope unless it is a tombstone.

START = datetime.datetime(2025, 1, 1)
START_MS = 1_735_689_600_000
STATUSES = ("new", "paid", "packed", "shipped", "returned")
COLUMNS = pa.schema(
    {
        "id": pa.int64(),
        "customer_id": pa.int32(),
        "status": pa.string(),
        "sku": pa.string(),
        "quantity": pa.int32(),
        "price": pa.decimal128(12, 2),
        "weight": pa.float64(),
        "gift": pa.bool_(),
        "note": pa.string(),
        "due": pa.date32(),
        "created_at": pa.timestamp("us"),
        "updated_at": pa.timestamp("us", "UTC"),
    }
)
# Without a schema, a decimal is base64 text and a date is a number.
SCHEMALESS_COLUMNS = [name for name in COLUMNS.names if name not in ("price", "due", "created_at", "updated_at")]


TOPIC = "shop.public.orders"
FIELDS = {
    "id": LONG,
    "customer_id": INT,
    "status": STRING,
    "sku": STRING,
    "quantity": INT,
    "price": decimal(12, 2),
    "weight": DOUBLE,
    "gift": BOOLEAN,
    "note": STRING,
    "due": temporal("Date"),
    "created_at": temporal("MicroTimestamp"),
    "updated_at": temporal("ZonedTimestamp"),
}
KEY = POSTGRESQL.key_schema(TOPIC, {"id": LONG})
ENVELOPE = POSTGRESQL.envelope_schema(TOPIC, FIELDS, ["id"])


class Orders:
    """A row follows from its id and the number of the event that wrote it, so the model stays small."""

    def __init__(self, seed: int = 0) -> None:
        self.written_by: dict[int, int] = {}
        self._ids: list[int] = []
        self._events = 0
        self._random = random.Random(seed)

    def snapshot(self, rows: int) -> Iterator[Event]:
        for _ in range(rows):
            yield self._insert("r")

    def inserts(self, count: int) -> Iterator[Event]:
        for _ in range(count):
            yield self._insert("c")

    def changes(self, count: int) -> Iterator[Event]:
        """Inserts, updates and deletes at 2 : 7 : 1, of rows picked evenly. A tombstone follows each delete."""
        for _ in range(count):
            dice = self._random.random()
            if dice < 0.2 or not self._ids:
                yield self._insert("c")
                continue
            place = self._random.randrange(len(self._ids))
            order = self._ids[place]
            if dice < 0.9:
                yield self._event("u", order)
            else:
                self._ids[place] = self._ids[-1]
                self._ids.pop()
                yield self._event("d", order)
                yield {"id": order}, None

    def table(self) -> pa.Table:
        """The rows as of the last event, by id."""
        orders = sorted(self.written_by.items())
        batches = (orders[start : start + 10_000] for start in range(0, len(orders), 10_000))
        return pa.concat_tables([COLUMNS.empty_table(), *(_typed([_row(*order) for order in b]) for b in batches)])

    def _insert(self, op: str) -> Event:
        self._ids.append(self._events + 1)
        return self._event(op, self._ids[-1])

    def _event(self, op: str, order: int) -> Event:
        self._events += 1
        before = after = None
        if op == "d":
            del self.written_by[order]
            before = {**dict.fromkeys(COLUMNS.names), "id": order}
        else:
            self.written_by[order] = self._events
            after = _row(order, self._events)
        step = 0 if op == "r" else self._events  # The rows of a snapshot share a position.
        return {"id": order}, postgresql_event("orders", op, before, after, step, START_MS + step)


class Encoder:
    """Turns events of orders into Kafka records, in one of `encoding.ENCODINGS`. Avro needs a registry."""

    def __init__(self, encoding: str = "json", registry: Registry | None = None) -> None:
        self._key, self._envelope = writer(KEY, encoding, registry), writer(ENVELOPE, encoding, registry)

    def records(self, events: Iterable[Event]) -> Iterator[tuple[bytes, bytes | None]]:
        for key, envelope in events:
            yield self._key(key), self._envelope(envelope) if envelope else None


class Dump:
    """A growing dump of one JSON topic of orders."""

    def __init__(self, path: Path, topic: str, partitions: int) -> None:
        self.path = path
        self._topic = topic
        self._offsets = [itertools.count() for _ in range(partitions)]

    def add(self, events: Iterable[Event]) -> None:
        append_to(self.path, itertools.starmap(self._record, Encoder().records(events)))

    def _record(self, key: bytes, value: bytes | None) -> Record:
        partition = zlib.crc32(key) % len(self._offsets)
        return Record(self._topic, key, value, partition, timestamp=None, offset=next(self._offsets[partition]))


def _row(order: int, event: int) -> Row:
    noise = pow(event + 2**40, 5, 2**61 - 1)
    cents = noise % 500_000
    return {
        "id": order,
        "customer_id": order * 7919 % 100_003,
        "status": STATUSES[noise % 5],
        "sku": f"SKU-{noise % 49_999:05}",
        "quantity": 1 + noise % 19,
        "price": base64.b64encode(cents.to_bytes(cents.bit_length() // 8 + 1)).decode(),
        "weight": noise % 100_003 / 100,
        "gift": noise % 7 == 0,
        "note": f"Leave at door {noise % 997}, code {noise:x}" if noise % 3 else None,
        "due": 20_089 + noise % 367,
        "created_at": (START_MS + order * 1000) * 1000,
        "updated_at": (START + datetime.timedelta(milliseconds=event)).isoformat(timespec="microseconds") + "Z",
    }


def _typed(rows: list[Row]) -> pa.Table:
    table = pa.Table.from_pylist([{**row, "price": python_value(FIELDS["price"], row["price"])} for row in rows])
    return table.set_column(table.column_names.index("due"), "due", table["due"].cast(pa.int32())).cast(COLUMNS)


def assert_same_rows(got: pa.Table, expected: pa.Table) -> None:
    """Compares with `Orders.table()`, or some of its columns. Readers differ in which Arrow type holds a string."""
    assert got.column_names == expected.column_names
    got = got.sort_by("id").cast(expected.schema)
    if not got.equals(expected):
        pairs = zip(got.to_pylist(), expected.to_pylist(), strict=False)
        first = next((pair for pair in pairs if pair[0] != pair[1]), None)
        raise AssertionError(f"{len(got)} rows, expected {len(expected)}; first difference (got, expected): {first}")
