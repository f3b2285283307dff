"""Debezium's envelopes and their schemas.

`Table` makes one event at a time, of any connector and with any columns. `postgresql_event` has every field that the
PostgreSQL connector sends, and `terse_event` only those that Frazil needs.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bed.stream.dump import Record, flatten
from bed.stream.encoding import compact_json
from bed.stream.schemas import INT, LONG, STRING, Row, Schema, required, struct, text, with_schema

Columns = Mapping[str, Schema]
DEBEZIUM = "3.7.1.Final"
PLACEHOLDER = "__debezium_unavailable_value"
START_MS = 1_700_000_000_000
NUMERIC_SOURCE_FIELDS = {"ts_ms", "lsn", "txId", "pos", "row", "event_serial_no"}


def envelope(op: str, before: Row | None, after: Row | None, source: Row, **rest: object) -> Row:
    return {"before": before, "after": after, "source": source, **rest, "op": op}


@dataclass(frozen=True)
class Layout:
    """What a connector's envelopes hold beside the rows, and so the schemas of its records."""

    connector: str
    source: Columns
    transaction: Columns
    times: tuple[str, ...]
    versioned: bool

    def key_schema(self, topic: str, columns: Columns) -> Schema:
        return required(self._struct({name: required(kind) for name, kind in columns.items()}, f"{topic}.Key"))

    def row_schema(self, topic: str, columns: Columns, key: Sequence[str]) -> Schema:
        fields = {name: required(kind) if name in key else kind for name, kind in columns.items()}
        return self._struct(fields, f"{topic}.Value")

    def envelope_schema(self, topic: str, columns: Columns, key: Sequence[str]) -> Schema:
        row = self.row_schema(topic, columns, key)
        fields = {
            "before": row,
            "after": row,
            "source": required(self._struct(self.source, f"io.debezium.connector.{self.connector}.Source")),
            "transaction": self._struct(self.transaction, "event.block"),
            "op": required(STRING),
            **dict.fromkeys(self.times, LONG),
        }
        return required(self._struct(fields, f"{topic}.Envelope"))

    def _struct(self, fields: Columns, name: str) -> Schema:
        if self.versioned:
            return struct(fields, name)
        return {"type": "struct", "fields": struct(fields)["fields"], "optional": True, "name": name}


TRANSACTION = {"id": required(STRING), "total_order": required(LONG), "data_collection_order": required(LONG)}
POSTGRESQL = Layout(
    "postgresql",
    source={
        **dict.fromkeys(("version", "connector", "name"), required(STRING)),
        "ts_ms": required(LONG),
        "snapshot": text("Enum") | {"default": "false"},
        "db": required(STRING),
        "sequence": STRING,
        **dict.fromkeys(("ts_us", "ts_ns"), LONG),
        **dict.fromkeys(("schema", "table"), required(STRING)),
        **dict.fromkeys(("txId", "lsn", "xmin"), LONG),
    },
    transaction=TRANSACTION,
    times=("ts_ms", "ts_us", "ts_ns"),
    versioned=False,
)


def postgresql_event(table: str, op: str, before: Row | None, after: Row | None, step: int, ms: int) -> Row:
    """An envelope in the layout POSTGRESQL, from the transaction numbered `step`."""
    lsn = 20_000_000 + 256 * step
    times = {"ts_ms": ms, "ts_us": ms * 1000, "ts_ns": ms * 1_000_000}
    source = {
        "version": DEBEZIUM,
        "connector": "postgresql",
        "name": "shop",
        "ts_ms": ms,
        "snapshot": "true" if op == "r" else "false",
        "db": "shop",
        "sequence": f'[null,"{lsn}"]' if op == "r" else f'["{lsn - 128}","{lsn}"]',
        **times,
        "schema": "public",
        "table": table,
        "txId": 700 + step,
        "lsn": lsn,
        "xmin": None,
    }
    return envelope(op, before, after, source, transaction=None) | times


def terse_event(op: str, after: Row, position: object) -> Row:
    return envelope(op, None, after, {"connector": "postgresql", "ts_ms": position, "sequence": f'[null,"{position}"]'})


def terse_template(op: str, **columns: str) -> bytes:
    """`terse_event` as a `%` format, for events by the million. It takes the columns' values, then the position twice.

    A column is a format such as "%b", which gives a string, or else "%d", which gives a number.
    """
    return compact_json(terse_event(op, columns, "%d")).replace('"%d"', "%d").encode()


@dataclass(frozen=True)
class Position:
    """A place in the database's log. `last_commit` is that of the transaction before, unknown after a start."""

    lsn: int
    ts_ms: int
    last_commit: int | None = None

    def fields(self, connector: str) -> Row:
        begin = self.last_commit or self.lsn
        match connector:
            case "postgresql":
                pair = [self.last_commit and str(self.last_commit), str(self.lsn)]
                return {"sequence": json.dumps(pair, separators=(",", ":")), "txId": 700, "lsn": self.lsn}
            case "mysql":
                # A transaction never spans binlog files, and the rows of one statement share `pos`.
                file, pos = divmod(begin, 500)
                return {"sequence": None, "file": f"binlog.{file:06}", "pos": pos + 4, "row": self.lsn - begin}
            case "sqlserver":
                lsn = f"00000027:{self.lsn:08x}:0003"
                return {"sequence": None, "change_lsn": lsn, "commit_lsn": lsn, "event_serial_no": 1}
            case "oracle":
                return {"sequence": None, "scn": str(self.lsn), "commit_scn": str(self.lsn)}
        raise ValueError(f"no such connector: {connector}")


class Table:
    """Each event comes later in the database's log than the one made before it, in whatever order they are fed.

    The key is `id` unless given; assign to `columns` for a schema change. Columns missing from a row are null.
    """

    def __init__(
        self,
        columns: Columns | None = None,
        name: str = "items",
        key: Sequence[str] = ("id",),
        schemas: bool = True,
        connector: str = "postgresql",
        topic: str | None = None,
    ) -> None:
        self.columns = {"v": STRING} if columns is None else dict(columns)
        if "id" in key:
            self.columns = {"id": INT} | self.columns
        self.name, self.key, self.schemas, self.connector = name, key, schemas, connector
        self.topic = topic or f"shop.public.{name}"
        self.position = Position(1000, START_MS)

    def read(self, snapshot: str = "true", partition: int = 0, **row: object) -> Record:
        return self.event("r", after=row, at=self.position, partition=partition, snapshot=snapshot)

    def read_all(self, *rows: Row, partitions: int = 1) -> list[Record]:
        """A new full snapshot."""
        self.advance()
        marks = [*["first", *["true"] * len(rows)][: len(rows) - 1], "last"]
        return [self.read(mark, n % partitions, **row) for n, (mark, row) in enumerate(zip(marks, rows, strict=True))]

    def insert(self, partition: int = 0, **row: object) -> Record:
        return self.event("c", after=row, partition=partition)

    def update(self, before: Row | None = None, partition: int = 0, **row: object) -> Record:
        return self.event("u", before, row, partition=partition)

    def delete(self, partition: int = 0, **row: object) -> list[Record]:
        event = self.event("d", before=row, partition=partition)
        return [event, tombstone(event)]

    def truncate(self, partition: int = 0) -> Record:
        return self.event("t", partition=partition)

    def change_key(self, old: Row, partitions: tuple[int, int] = (0, 0), **row: object) -> list[Record]:
        *_, grave = gone = self.delete(partitions[0], **old)
        born = self.event("c", after=row, at=self.position, partition=partitions[1])
        gone[0].headers = grave.headers = [("__debezium.newkey", json.dumps({name: row[name] for name in self.key}))]
        born.headers = [("__debezium.oldkey", json.dumps(old))]
        return [*gone, born]

    def advance(self) -> Position:
        lsn = self.position.lsn + 10
        self.position = Position(lsn, self.position.ts_ms + 1, lsn)
        return self.position

    def event(
        self,
        op: str,
        before: Row | None = None,
        after: Row | None = None,
        at: Position | None = None,
        partition: int = 0,
        snapshot: str = "false",
    ) -> Record:
        at = at or self.advance()
        source = {"version": "3.6.3.Final", "connector": self.connector, "name": "shop", "ts_ms": at.ts_ms}
        source |= {"snapshot": snapshot, "db": "shop", "schema": "public", "table": self.name}
        source |= at.fields(self.connector)
        payload = envelope(op, self._whole(before), self._whole(after), source, transaction=None)
        schema = self._layout(source).envelope_schema(self.topic, self.columns, self.key)
        value = self._wrap(schema, payload | {"ts_ms": at.ts_ms + 5})
        return Record(self.topic, self.key_of(after or before), value, partition, at.ts_ms + 7)

    def key_of(self, row: Row | None) -> Row | None:
        if not self.key or row is None:
            return None
        schema = self._layout().key_schema(self.topic, {name: self.columns[name] for name in self.key})
        return self._wrap(schema, {name: row[name] for name in self.key})

    def flattened(self, row: Row, added: Row | None = None, headers: Iterable[tuple[str, str]] = ()) -> Record:
        """The record that ExtractNewRecordState leaves, with the fields that it was told to add."""
        added = added or {}
        fields = self.columns | {name: LONG if isinstance(v, int) else STRING for name, v in added.items()}
        value = self._wrap(
            required(self._layout().row_schema(self.topic, fields, self.key)), (self._whole(row) or {}) | added
        )
        return Record(self.topic, self.key_of(row), value, headers=list(headers))

    def _layout(self, source: Iterable[str] = ()) -> Layout:
        fields = {name: LONG if name in NUMERIC_SOURCE_FIELDS else STRING for name in source}
        return Layout(self.connector, fields, TRANSACTION, ("ts_ms",), versioned=True)

    def _whole(self, row: Row | None) -> Row | None:
        return row and {name: row.get(name) for name in self.columns}

    def _wrap(self, schema: Schema, payload: Row) -> Row:
        return with_schema(schema, payload) if self.schemas else payload


def tombstone(record: Record) -> Record:
    return Record(record.topic, record.key, None, record.partition, record.timestamp, record.headers)


def in_run(run: str | None, *records: Record | Iterable[Any]) -> list[Record]:
    """The records as that run of the connector sends them. None stands for a version that names no runs."""
    header = [("__debezium.context.runId", run)] if run else []
    return [replace(record, headers=record.headers + header) for record in flatten(records)]


def snapshot(source: Table, values: Mapping[int, str]) -> list[Record]:
    marks = ["first", *["true"] * (len(values) - 2), "last"]
    return [source.read(mark, id=id, v=v) for mark, (id, v) in zip(marks, values.items(), strict=True)]
