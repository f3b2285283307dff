"""Layers that make any HTTP service fail, or make its client lose a race."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import pyarrow as pa

from bed.jobs.shop import Shop
from bed.servers.web import Handler, Layer, Request, Response
from bed.sources.orders import COLUMNS


def first_attempts(matches: Callable[[Request], bool], fault: Response, lands: bool = False) -> Layer:
    """Answers every other matching request for a target with `fault`. With `lands`, it is still carried out."""
    turns: dict[tuple[str, str], Iterator[bool]] = defaultdict(lambda: itertools.cycle((True, False)))

    def layer(request: Request, onward: Handler) -> Response:
        if not (matches(request) and next(turns[request.method, request.target])):
            return onward(request)
        if lands:
            onward(request)
        return fault

    return layer


def always(matches: Callable[[Request], bool], fault: Response) -> Layer:
    return lambda request, onward: fault if matches(request) else onward(request)


class Rival:
    """Holds the first matching request back while PyIceberg adds a row to the shop's table."""

    def __init__(self, shop: Shop, matches: Callable[[Request], bool]) -> None:
        self._shop = shop
        self._matches = matches
        self._row = pa.Table.from_pylist([{"id": -1, "note": "from another writer"}], COLUMNS)
        self._done = False

    def __call__(self, request: Request, onward: Handler) -> Response:
        if self._matches(request) and not self._done:
            self._done = True
            self._shop.load().append(self._row.cast(COLUMNS.set(0, COLUMNS.field("id").with_nullable(False))))
        return onward(request)

    def expected(self) -> pa.Table:
        return pa.concat_tables([self._row, self._shop.orders.table()])
