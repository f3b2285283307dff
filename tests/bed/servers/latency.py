"""A layer that delays the requests of Frazil to a store or a catalog, and shows which of them waited for each other."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from bed.servers.web import Handler, Request, Response


class Timed(NamedTuple):
    start: float
    end: float
    method: str
    path: str


class Latency:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._requests: list[Timed] = []

    def __call__(self, request: Request, onward: Handler) -> Response:
        # A test's own reader uses the same address.
        if not request.headers.get("user-agent", "").startswith(("object_store", "frazil")):
            return onward(request)
        start = time.monotonic()
        time.sleep(self._seconds)
        response = onward(request)
        self._requests.append(Timed(start, time.monotonic(), request.method, request.path))
        return response

    def take(self) -> list[Timed]:
        """The requests since the last call, in the order of their ends."""
        taken, self._requests = self._requests, []
        return sorted(taken, key=lambda request: request.end)


def until_commit(requests: list[Timed]) -> list[Timed]:
    """Those up to a main table's first metadata file, or its first commit to a REST catalog."""

    def is_commit(own: Timed) -> bool:
        return (own.method == "PUT" and own.path.endswith(".json")) or (own.method == "POST" and "/tables/" in own.path)

    ends = (is_commit(own) and "_internal" not in own.path for own in requests)
    return requests[: list(ends).index(True) + 1]


def round_trips(requests: Iterable[Timed]) -> int:
    """The most requests of which each began after the one before had ended. They come in the order of their ends."""
    count, free_from = 0, 0.0
    for request in requests:
        if request.start >= free_from:
            count, free_from = count + 1, request.end
    return count
