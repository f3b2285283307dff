"""A busy PostgreSQL database, with the changes that are hard to follow: TOAST values, key changes and truncates."""

import concurrent.futures
import random
import threading
from collections.abc import Sequence
from typing import Any, Self

from psycopg import Connection
from psycopg.rows import DictRow

from bed.servers.postgres import Postgres

CLIENTS = 2
IDS = 120

# A body is stored out of line, so the log leaves it out of any update that does not change it.
CREATE = """
    CREATE TABLE {table} (
        region text, id int, name text NOT NULL, price numeric(12, 2), stock bigint, sizes int[], photo bytea,
        released date, seen timestamptz, body text, PRIMARY KEY (id, region));
    ALTER TABLE {table} ALTER body SET STORAGE EXTERNAL
"""
INSERT = """
    INSERT INTO {table}
    SELECT %(region)s, id, 'Größe ' || %(number)s, (%(number)s - 5000) / 100.0, NULL, ARRAY[id, %(number)s],
           sha256(int4send(id)), date '2025-01-01' + id, clock_timestamp(), repeat(md5(id || ' ' || %(number)s), 80)
    FROM generate_series(%(id)s::int, %(id)s::int + %(more)s) id ON CONFLICT DO NOTHING
"""
ONE_ROW = "WHERE region = %(region)s AND id = %(id)s"
CHANGES = {
    INSERT: 4,
    f"UPDATE {{table}} SET stock = %(number)s, seen = clock_timestamp() {ONE_ROW}": 5,
    "UPDATE {table} SET price = price + 1, sizes = NULL WHERE region = %(region)s AND id / 8 = %(id)s / 8": 1,
    f"UPDATE {{table}} SET body = repeat(md5(body), 90) {ONE_ROW}": 1,
    f"UPDATE {{table}} SET body = NULL {ONE_ROW} AND id %% 4 = 0": 1,
    f"UPDATE {{table}} SET id = %(other)s {ONE_ROW}"
    " AND NOT EXISTS (SELECT FROM {table} WHERE region = %(region)s AND id = %(other)s)": 4,
    f"DELETE FROM {{table}} {ONE_ROW}": 3,
}


class Workload:
    """Creates and fills the tables. Inside a `with` block, clients change them in transactions that interleave."""

    def __init__(self, server: Postgres, database: str, tables: Sequence[str]) -> None:
        self._server, self._database, self._tables = server, database, tables
        self._stopping = threading.Event()
        self._clients: list[concurrent.futures.Future[None]] = []
        with server.connect(database) as connection:
            for table in tables:
                connection.execute(CREATE.format(table=table))
                self._fill(connection, table)

    def __enter__(self) -> Self:
        pool = concurrent.futures.ThreadPoolExecutor(CLIENTS)
        self._clients = [pool.submit(self._change, client) for client in range(CLIENTS)]
        pool.shutdown(wait=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for client in self._clients:
            client.result()

    def truncate_and_refill(self, table: str) -> None:
        with self._server.connect(self._database) as connection, connection.transaction():
            connection.execute(f"TRUNCATE {table}")
            self._fill(connection, table)

    def rows(self, table: str) -> list[dict[str, Any]]:
        with self._server.connect(self._database) as connection:
            return connection.execute(f"SELECT * FROM {table} ORDER BY region, id").fetchall()

    def _fill(self, connection: Connection[DictRow], table: str) -> None:
        for client in range(CLIENTS):
            values = {"region": f"r{client}", "id": 0, "more": IDS // 2, "number": 0}
            connection.execute(INSERT.format(table=table), values)

    def _change(self, client: int) -> None:
        """Each client keeps to its own region and each transaction to one table, so nothing deadlocks."""
        dice = random.Random(client)
        with self._server.connect(self._database) as connection:
            while not self._stopping.is_set():
                table = dice.choice(self._tables)
                with connection.transaction(force_rollback=dice.random() < 0.05):
                    for change in dice.choices(list(CHANGES), list(CHANGES.values()), k=dice.randint(1, 8)):
                        values = {"id": dice.randrange(IDS), "other": dice.randrange(IDS), "more": 0}
                        values["number"] = dice.randrange(10_000)
                        connection.execute(change.format(table=table), {"region": f"r{client}", **values})
                        self._stopping.wait(0.01)
