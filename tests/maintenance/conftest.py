"""A registry that lacks schemas, so that records become dead letters."""

import pytest


@pytest.fixture
def lacking(sink, registry, avro):
    """The schemas that the registry denies. The key's has the id 1, and the value's 2."""
    sink.configure(errors={"tolerance": "all"})
    denied, answer = set(), registry.answer

    def deny(method, path, *rest):
        is_denied = any(path == f"/schemas/ids/{number}" for number in denied)
        return (404, {"error_code": 40403, "message": "Schema not found"}) if is_denied else answer(method, path, *rest)

    registry.answer = deny
    return denied


@pytest.fixture
def set_aside(sink, lacking):
    """Feeds records while the registry lacks their schema."""

    def feed(*records, to=sink):
        lacking.add(2)
        to.feed(*records)
        lacking.clear()

    return feed
