"""Debezium's transaction metadata: a block in each change, and BEGIN and END records in a topic of their own."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from bed.stream.debezium import START_MS
from bed.stream.dump import Record, flatten
from bed.stream.schemas import LONG, STRING, Row, required, struct, with_schema

TOPIC = "shop.transaction"
COUNT = struct({"data_collection": required(STRING), "event_count": required(LONG)}, "event.collection")
BOUNDARY_KEY = required(struct({"id": required(STRING)}, "io.debezium.connector.common.TransactionMetadataKey"))
BOUNDARY = required(
    struct(
        {
            "status": required(STRING),
            "id": required(STRING),
            "event_count": LONG,
            "data_collections": {"type": "array", "items": COUNT, "optional": True},
            "ts_ms": required(LONG),
        },
        "io.debezium.connector.common.TransactionMetadataValue",
    )
)


def boundary(transaction: str, ms: int, counts: Mapping[str, int] | None = None) -> Row:
    """An END, or without `counts` a BEGIN."""
    tables = [{"data_collection": table, "event_count": count} for table, count in (counts or {}).items()]
    return {
        "status": "BEGIN" if counts is None else "END",
        "id": transaction,
        "event_count": None if counts is None else sum(counts.values()),
        "data_collections": None if counts is None else tables,
        "ts_ms": ms,
    }


def transaction(txid: int, *records: Record | Iterable[Any], schemas: bool = True) -> list[Record]:
    """The records between a BEGIN and an END, with their blocks. As in PostgreSQL, each spells the id anew."""
    changes, counts = flatten(records), Counter[str]()
    for record in changes:
        if event := record.value and record.value.get("payload", record.value):
            table = f"{event['source']['schema']}.{event['source']['table']}"
            counts[table] += 1
            order = {"total_order": counts.total(), "data_collection_order": counts[table]}
            event["transaction"] = {"id": f"{txid}:{counts.total()}", **order}
    ms = max([record.timestamp or 0 for record in changes], default=START_MS)
    begin, end = boundary(f"{txid}:0", ms), boundary(f"{txid}:99", ms, counts)
    first, last = (Record(TOPIC, None, with_schema(BOUNDARY, own) if schemas else own, 0, ms) for own in (begin, end))
    return [first, *changes, last]
