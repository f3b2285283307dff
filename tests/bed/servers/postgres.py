"""A throwaway PostgreSQL server with logical replication on."""

import os
import pwd
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.rows import DictRow, dict_row

from bed.cache import install_package
from bed.process import HOST, Process, free_port

USER = "postgres"


class Postgres:
    """Trusts every connection from loopback. Only the logs go to `directory`."""

    def __init__(self, directory: Path) -> None:
        bin_directory = programs()
        self.port = free_port()
        # PostgreSQL refuses to run as root, and another user cannot enter root's directories.
        self._data = Path(tempfile.mkdtemp(prefix="frazil-postgres-"))
        owner: dict[str, Any] = {"cwd": self._data}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._data, nobody.pw_uid, nobody.pw_gid)
            owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

        options = [f"--username={USER}", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb = Process([bin_directory / "initdb", "-D", self._data, *options], directory / "initdb.log", **owner)
        if initdb.wait() != 0:
            raise RuntimeError(f"initdb failed:\n{initdb.output()}")
        settings = [f"--listen_addresses={HOST}", f"--port={self.port}", "--unix_socket_directories="]
        settings += ["--wal_level=logical", "--fsync=off", "--timezone=UTC"]
        self.process = Process(
            [bin_directory / "postgres", "-D", self._data, *settings], directory / "postgres.log", **owner
        )
        self.process.wait_until(lambda: "ready to accept connections" in self.process.output(), "PostgreSQL's start")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop(signal.SIGQUIT)
        shutil.rmtree(self._data)

    def uri(self, database: str) -> str:
        return f"postgres://{USER}@{HOST}:{self.port}/{database}"

    def connect(self, database: str) -> psycopg.Connection[DictRow]:
        return psycopg.connect(self.uri(database), autocommit=True, row_factory=dict_row)

    def create_database(self, database: str) -> str:
        with self.connect("postgres") as connection:
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(database)))
        return database


def programs() -> Path:
    if not _installed():
        install_package("postgresql")
    return _installed()[0].parent


def _installed() -> list[Path]:
    # Debian keeps the server's programs off PATH.
    on_path = shutil.which("initdb")
    return sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True) + ([Path(on_path)] if on_path else [])
