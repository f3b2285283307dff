import pytest

from streams.conftest import avro, duckdb, each_encoding, each_format  # noqa: F401
from streams.connect import STRING
from streams.debezium import Table
from upkeep.conftest import items, orders, shop, sink, source  # noqa: F401


@pytest.fixture
def people():
    """Like `source`, with a column to hide."""
    return Table({"email": STRING, "v": STRING})
