import pytest

from bed.stream.debezium import Table
from bed.stream.schemas import INT, STRING
from shaping.live import Live


@pytest.fixture
def regional():
    """Like `source`, with columns to filter and route by."""
    return Table({"region": STRING, "n": INT, "v": STRING})


@pytest.fixture(params=["one run", "a run each"])
def steps(sink, request):
    """Feeds groups of records, in one run or with a commit after each."""

    def feed(*groups):
        for group in [groups] if request.param == "one run" else groups:
            sink.feed(group)

    return feed


@pytest.fixture
def live(sink, kafka):
    return Live(sink.frazil, kafka)
