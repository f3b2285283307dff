"""The settings of the contenders that filter, mask or feed two tables, and the rows that a filter and a mask leave."""

import hashlib

from suite.stage import NAMESPACE, TABLE

SECOND_TABLE = "orders_copy"
# A quantity is from 1 to 19, and each update draws a new one.
FILTER = "quantity > 1"
MASKED, SECRET = "sku", "the-masking-secret-of-the-benchmark"
FILTER_AND_MASK = [
    f"masking.secret={SECRET}",
    f'tables."{NAMESPACE}.{TABLE}".where={FILTER}',
    f'tables."{NAMESPACE}.{TABLE}".mask.{MASKED}=hash',
]


def two_tables(topic: str) -> list[str]:
    return [f'tables."{NAMESPACE}.{table}".topics={topic}' for table in (TABLE, SECOND_TABLE)]


def shaped(rows: str) -> str:
    """What FILTER_AND_MASK leaves of a query's rows. DuckDB has no HMAC, so this follows its definition in RFC 2104."""
    key = SECRET.encode().ljust(hashlib.sha256().block_size, b"\0")
    inner, outer = (bytes(byte ^ pad for byte in key).hex() for pad in (0x36, 0x5C))
    hmac = f"sha256(unhex('{outer}') || unhex(sha256(unhex('{inner}') || encode({MASKED}))))"
    return f"SELECT * REPLACE ({hmac} AS {MASKED}) FROM ({rows}) WHERE {FILTER}"
