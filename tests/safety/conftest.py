import pytest

from bed.stream.debezium import Table
from bed.stream.schemas import STRING


@pytest.fixture
def people():
    """Like `source`, with a column to hide."""
    return Table({"email": STRING, "v": STRING})
