"""Two tables of one database, fed from a dump to a sink that waits for whole transactions."""

import itertools
import json
from typing import Any

from bed.jobs.sink import Sink
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.schemas import Row
from bed.stream.transactions import TOPIC, transaction

ORDERS, LINES, POINTS = "shop_public.orders", "shop_public.lines", "frazil_internal.points"


class Shop:
    def __init__(self, sink: Sink, schemas: bool = True) -> None:
        self.sink, self._schemas, self._ids = sink, schemas, itertools.count(700)
        self.orders, self.lines = (Table(name=name, schemas=schemas) for name in ("orders", "lines"))
        sink.configure(transactions={"topics": [TOPIC]})

    def table(self, table: Table) -> Table:
        """Both tables have one log, so this brings the table to the other's place in it."""
        table.position = max(self.orders.position, self.lines.position, table.position, key=lambda own: own.lsn)
        return table

    def commit(self, *records: Record | list[Record]) -> list[Record]:
        return transaction(next(self._ids), *records, schemas=self._schemas)

    def order(self, id: int) -> list[Record]:
        """A BEGIN, the order, its two lines, and an END."""
        order = self.table(self.orders).insert(id % 2, id=id, v="new")
        return self.commit(order, [self.table(self.lines).insert(n, id=10 * id + n, v="new") for n in range(2)])

    def ids(self) -> tuple[list[int], ...]:
        names = self.sink.names()
        return tuple([row["id"] for row in self.sink.rows(name)] if name in names else [] for name in (ORDERS, LINES))

    def status(self) -> dict[str, Any]:
        [group] = json.loads(self.sink.frazil.call("status", "--json", status=None).stdout)["transactions"]
        return dict(group)

    def newest_point(self) -> dict[str, Row]:
        rows = self.sink.rows(POINTS, "point")
        return {row["table"]: row for row in rows if row["point"] == rows[-1]["point"]}


def whole(*orders: int) -> tuple[list[int], ...]:
    return list(orders), [10 * id + n for id in orders for n in range(2)]
