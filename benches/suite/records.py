"""Events as the Kafka records of Debezium's PostgreSQL connector, encoded a column at a time.

The schemas are those of `bed.sources.orders`. The values are made here in SQL, since `bed.stream` makes one event at
a time, which is too slow for the tens of millions of a full run.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bed.servers.registry import Registry
from bed.sources.orders import COLUMNS, ENVELOPE, KEY, START_MS
from bed.stream.avro import avro_schema
from bed.stream.debezium import DEBEZIUM
from bed.stream.schemas import Schema
from bed.stream.transactions import BOUNDARY, BOUNDARY_KEY
from suite.events import FIRST_CHANGE, PARTITIONS, ROW, Events

BATCH_ROWS = 20_000


def records(
    sql: duckdb.DuckDBPyConnection, events: Events, encoding: str, registry: Registry
) -> Iterator[pa.RecordBatch]:
    """Batches of `partition`, `key` and `value`, in order. A tombstone follows each delete."""
    for batch in sql.execute(_envelopes(sql, events, encoding)).to_arrow_reader(BATCH_ROWS):
        key, value = (
            _framed(batch["key"], KEY, encoding, registry),
            _framed(batch["value"], ENVELOPE, encoding, registry),
        )
        yield pa.record_batch({"partition": batch["partition"], "key": key, "value": value})


def boundaries(
    sql: duckdb.DuckDBPyConnection, events: Events, encoding: str, registry: Registry
) -> Iterator[pa.RecordBatch]:
    """The transaction topic's records: a BEGIN and an END for each transaction."""
    size, text = events.transaction, "" if encoding == "avro" else "to_json"
    query = f"""
        WITH ends AS (
            SELECT first, status,
                concat(700 + first, ':', 20000000 + 256 * if(status = 'END', first + {size}, first)) AS id
            FROM range({FIRST_CHANGE}, {FIRST_CHANGE + events.changes}, {size}) AS firsts(first),
                unnest(['BEGIN', 'END']) AS statuses(status))
        SELECT 0 AS partition, {text}({{id: id}}) AS key, {text}({{
            status: status, id: id, event_count: if(status = 'END', {size}, NULL),
            data_collections: if(status = 'END', [{{data_collection: 'public.orders', event_count: {size}}}], NULL),
            ts_ms: micros(first) // 1000}}) AS value
        FROM ends ORDER BY first, status"""
    for batch in sql.execute(query).to_arrow_reader(BATCH_ROWS):
        key = _framed(batch["key"], BOUNDARY_KEY, encoding, registry)
        value = _framed(batch["value"], BOUNDARY, encoding, registry)
        yield pa.record_batch({"partition": batch["partition"], "key": key, "value": value})


def write_dump(path: Path, topic: str, batches: Iterator[pa.RecordBatch]) -> None:
    """Writes JSON records as `kcat -J` prints them."""
    ends = [0] * PARTITIONS
    with path.open("wb") as file:
        for batch in batches:
            partitions = batch["partition"].to_numpy()
            offsets = np.empty_like(partitions)
            for partition in range(PARTITIONS):
                [places] = np.nonzero(partitions == partition)
                offsets[places] = ends[partition] + np.arange(len(places))
                ends[partition] += len(places)
            lines = _join(
                b'{"topic":"%b","partition":' % topic.encode(),
                _digits(partitions),
                b',"offset":',
                _digits(offsets),
                b',"tstype":"create","ts":',
                _digits(START_MS + offsets),
                b',"broker":1,"key":',
                _quoted(batch["key"]),
                b',"payload":',
                _quoted(batch["value"]),
                b"}\n",
            )
            file.writelines(lines.to_pylist())


def _envelopes(sql: duckdb.DuckDBPyConnection, events: Events, encoding: str) -> str:
    # Sorted before the envelopes are built, which then stream.
    sql.execute(f"""CREATE OR REPLACE TEMP TABLE ordered AS
        WITH events AS ({events.sql()})
        FROM events UNION ALL SELECT version, id, 'tombstone' FROM events WHERE op = 'd' ORDER BY version, op""")
    text = "" if encoding == "avro" else "to_json"
    price = "unscaled" if encoding == "avro" else "to_base64(unscaled)"
    nulls = ", ".join(f"{name}: NULL" for name in COLUMNS.names[1:])
    first = f"step - (step - {FIRST_CHANGE}) % {events.transaction}" if events.transaction else "step"
    order = "1 + step - first"
    block = f"{{id: concat(700 + first, ':', lsn), total_order: {order}, data_collection_order: {order}}}"
    return f"""
        WITH rows AS (SELECT version, op, {ROW} FROM ordered),
        facts AS (
            SELECT *, hex((price * 100)::BIGINT) AS digits,
                -- Whole bytes, with room for a sign bit.
                (length(digits)::INTEGER + (digits[1] >= '8')::INTEGER + 1) // 2 AS width,
                unhex(lpad(digits, 2 * width, '0')) AS unscaled,
                -- The rows of a snapshot share a position.
                CASE WHEN op = 'r' THEN 0 ELSE version END AS step,
                20000000 + step * 256 + noise(step, 14) % 16 * 8 AS lsn,
                {first} AS first,
                20000000 + first * 256 AS last_commit,
                micros(first) AS committed,
                micros(version) + 300000 + noise(version, 15) % 100 AS seen
            FROM rows)
        SELECT noise(id, 15) % {PARTITIONS} AS partition, {text}({{id: id}}) AS key,
            CASE WHEN op <> 'tombstone' THEN {text}({{
                before: CASE WHEN op = 'd' THEN {{id: id, {nulls}}} END,
                after: CASE WHEN op <> 'd' THEN {{
                    id: id, customer_id: customer_id, status: status, sku: sku, quantity: quantity, price: {price},
                    weight: weight, gift: gift, note: note, due: due - DATE '1970-01-01',
                    created_at: epoch_us(created_at),
                    updated_at: strftime(make_timestamp(epoch_us(updated_at)), '%Y-%m-%dT%H:%M:%S.%fZ')}} END,
                source: {{
                    version: '{DEBEZIUM}', connector: 'postgresql', name: 'shop', ts_ms: committed // 1000,
                    snapshot: (op = 'r')::VARCHAR, db: 'shop',
                    sequence: concat('[', if(op = 'r', 'null', '"' || last_commit || '"'), ',"', lsn, '"]'),
                    ts_us: committed, ts_ns: committed * 1000, schema: 'public', "table": 'orders',
                    txId: 700 + first, lsn: lsn, xmin: NULL}},
                transaction: {block if events.transaction else "NULL"}, op: op,
                ts_ms: seen // 1000, ts_us: seen, ts_ns: seen * 1000 + noise(version, 15) % 997
            }}) END AS value
        FROM facts"""


def _framed(payloads: pa.Array, schema: Schema, encoding: str, registry: Registry) -> pa.Array:
    if encoding == "avro":
        frame = b"\0" + registry.register(schema["name"], avro_schema(schema)).to_bytes(4)
        return pc.if_else(payloads.is_valid(), _join(frame, _avro(payloads, schema)), None)
    if encoding == "schemaless":
        return payloads.cast(pa.binary())
    opening = b'{"schema":%b,"payload":' % json.dumps(schema, separators=(",", ":")).encode()
    return _join(opening, payloads.cast(pa.binary()), b"}")


def _avro(values: pa.Array, schema: Schema) -> pa.Array | bytes:
    if not schema["optional"]:
        return _avro_present(values, schema)
    null, present = (b"\2", b"\0") if "default" in schema else (b"\0", b"\2")
    if values.null_count == len(values):
        return null
    return pc.if_else(values.is_valid(), _join(present, _avro_present(values, schema)), null)


def _avro_present(values: pa.Array, schema: Schema) -> pa.Array:
    match schema["type"]:
        case "struct":
            return _join(*(_avro(pc.struct_field(values, field["field"]), field) for field in schema["fields"]))
        case "array":
            # Each has one item, or is null.
            return _join(b"\2", _avro(pc.list_element(values, 0), schema["items"]), b"\0")
        case "int32" | "int64":
            return _varints(values)
        case "string" | "bytes":
            return _join(_varints(pc.binary_length(values)), values.cast(pa.binary()))
        case "boolean":
            return pc.if_else(values, b"\1", b"\0")
        case "double":
            content = values.fill_null(0).to_numpy().astype("<f8")
            return _binaries(content, np.full(len(values), 8))
    raise ValueError(f"no Avro encoding for {schema['type']}")


def _varints(values: pa.Array) -> pa.Array:
    """None of the numbers is negative, so zigzag only doubles them."""
    numbers = values.fill_null(0).to_numpy().astype(np.uint64) * 2
    width = max(1, -(-int(numbers.max()).bit_length() // 7))
    rests = numbers[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
    groups = rests.astype(np.uint8) & 127 | (rests > 127).view(np.uint8) << 7
    used = rests > 0
    used[:, 0] = True
    return _binaries(groups[used], used.sum(axis=1))


def _binaries(content: np.ndarray, lengths: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(content)])


def _digits(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.string()).cast(pa.binary())


def _quoted(texts: pa.Array) -> pa.Array:
    escaped = pc.replace_substring(pc.replace_substring(texts, "\\", "\\\\"), '"', '\\"')
    return _join(b'"', escaped, b'"').fill_null(b"null")


def _join(*pieces: pa.Array | bytes) -> pa.Array:
    return pc.binary_join_element_wise(*pieces, b"")
