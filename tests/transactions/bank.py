"""pgbench's bank: each transaction adds one amount to an account, a teller, a branch and the history."""

import contextlib
import random
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bed.process import HOST, Process
from bed.servers import mysql, postgres

AMOUNTS = {"accounts": "abalance", "tellers": "tbalance", "branches": "bbalance", "history": "delta"}
TRANSACTIONS_A_SECOND = 100


class PostgresBank:
    connector = "postgres"

    def __init__(self, server: postgres.Postgres, name: str, directory: Path) -> None:
        self.name, self.namespace, self._server, self._log = name, "public", server, directory / "pgbench.log"
        self._pgbench = [postgres.programs() / "pgbench", server.uri(server.create_database(name))]
        subprocess.run([*self._pgbench, "--initialize"], check=True, capture_output=True)

    def settings(self) -> dict[str, Any]:
        return {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.port": self._server.port,
            "database.user": postgres.USER,
            "database.dbname": self.name,
            "plugin.name": "pgoutput",
            "slot.name": self.name,
        }

    @contextlib.contextmanager
    def trading(self) -> Iterator[None]:
        options = ["--no-vacuum", "--client=3", "--time=3600", f"--rate={TRANSACTIONS_A_SECOND}"]
        with Process([*self._pgbench, *options], self._log) as pgbench:
            yield
            assert pgbench.running(), pgbench.output()

    def history(self) -> tuple[int, int]:
        """Its rows, and the sum of their amounts."""
        with self._server.connect(self.name) as connection:
            [row] = connection.execute("SELECT count(*) AS rows, sum(delta) AS total FROM pgbench_history")
        return row["rows"], row["total"]


class MySQLBank:
    """The same tables and statements, with fewer accounts."""

    connector = "mysql"

    def __init__(self, server: mysql.MySQL, name: str, directory: Path) -> None:
        self.name = self.namespace = server.create_database(name)
        self._server, self._history = server, directory / "schema-history.jsonl"
        with server.connect(name) as connection:
            connection.query("CREATE TABLE pgbench_history (tid int, bid int, aid int, delta int)")
            for table, count in (("accounts", 5000), ("tellers", 10), ("branches", 1)):
                connection.query(f"CREATE TABLE pgbench_{table} (id int PRIMARY KEY, {AMOUNTS[table]} int)")
                connection.query(f"INSERT INTO pgbench_{table} VALUES {', '.join(f'({id}, 0)' for id in range(count))}")

    def settings(self) -> dict[str, Any]:
        return {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.port": self._server.port,
            "database.user": mysql.USER,
            "database.ssl.mode": "disabled",
            "database.server.id": 1000,
            "database.include.list": self.name,
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": str(self._history),
        }

    @contextlib.contextmanager
    def trading(self) -> Iterator[None]:
        stop, dice = threading.Event(), random.Random(0)

        def trade() -> None:
            with self._server.connect(self.name) as connection:
                while not stop.wait(1 / TRANSACTIONS_A_SECOND):
                    ids = {"accounts": dice.randrange(5000), "tellers": dice.randrange(10), "branches": 0}
                    delta = dice.randint(1, 5000)
                    connection.begin()
                    for table, id in ids.items():
                        column = AMOUNTS[table]
                        connection.query(f"UPDATE pgbench_{table} SET {column} = {column} + {delta} WHERE id = {id}")
                    connection.query(f"INSERT INTO pgbench_history VALUES (0, 0, {ids['accounts']}, {delta})")
                    connection.commit()

        thread = threading.Thread(target=trade)
        thread.start()
        try:
            yield
            assert thread.is_alive()
        finally:
            stop.set()
            thread.join()

    def history(self) -> tuple[int, int]:
        with self._server.connect(self.name) as connection, connection.cursor() as cursor:
            cursor.execute("SELECT count(*) AS count, sum(delta) AS total FROM pgbench_history")
            [row] = cursor
        return row["count"], int(row["total"])


def connector_settings(bank: PostgresBank | MySQLBank) -> dict[str, Any]:
    return {
        **bank.settings(),
        "database.hostname": HOST,
        "topic.prefix": bank.name,
        "provide.transaction.metadata": True,
        "poll.interval.ms": 20,
        "topic.creation.default.partitions": 3,
        "topic.creation.default.replication.factor": 1,
    }
