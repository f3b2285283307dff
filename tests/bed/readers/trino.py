"""Trino, from conda-forge."""

from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from bed import install
from bed.process import HOST, Process, free_port
from bed.servers.web import Request, forward

TRINO = "434"


class Trino:
    """One node with only the Iceberg connector, which is shown tables by their metadata files."""

    PLUGIN = "iceberg"
    CATALOG = (
        "connector.name=iceberg\niceberg.catalog.type=TESTING_FILE_METASTORE\n"
        "iceberg.register-table-procedure.enabled=true\n"
    )

    def __init__(self, directory: Path) -> None:
        prefix = install.conda("trino-server", TRINO)
        home = prefix / "opt" / "trino-server"
        for folder in ("plugin", "etc/catalog", "metastore"):
            (directory / folder).mkdir(parents=True)
        (directory / "plugin" / self.PLUGIN).symlink_to(home / "plugin" / self.PLUGIN)
        port = free_port()
        self._url = f"http://{HOST}:{port}"
        (directory / "etc" / "catalog" / "lake.properties").write_text(
            f"{self.CATALOG}hive.metastore.catalog.dir=file://{directory}/metastore\n"
        )
        (directory / "etc" / "config.properties").write_text(
            f"node.environment=bed\nnode.bind-ip={HOST}\nnode.internal-address={HOST}\n"
            f"http-server.http.port={port}\ndiscovery.uri={self._url}\nplugin.dir=plugin\n"
        )
        # This release runs only on the JDK that comes with it.
        command = [prefix / "bin" / "java", "-Xmx1500m", "-XX:TieredStopAtLevel=1", "-XX:+UseG1GC"]
        command += ["-Djdk.attach.allowAttachSelf=true", "-Dconfig=etc/config.properties", "-cp", home / "lib" / "*"]
        self.process = Process([*command, "io.trino.server.TrinoServer"], directory / "trino.log", cwd=directory)
        self.process.wait_until(lambda: "SERVER STARTED" in self.process.output(), "Trino's start", 600)
        self.query("CREATE SCHEMA lake.bed")
        self.process.wait_until(self._has_a_node, "Trino's node to announce the catalog")
        self._tables = 0

    def _has_a_node(self) -> bool:
        try:
            self.query("CREATE TABLE IF NOT EXISTS lake.bed.probe AS SELECT 1 AS id")
            return bool(self.query("SELECT id FROM lake.bed.probe"))
        except RuntimeError as error:
            if "No nodes available" not in str(error):
                raise
            return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def read(self, location: str, schema: pa.Schema) -> pa.Table:
        """Trino's protocol sends decimals, dates and times as text, so `schema` says what to make of them."""
        self._tables += 1
        name = f"bed.t{self._tables}"
        self.register(name, location)
        return pa.Table.from_pylist(self.query(f"SELECT * FROM lake.{name}")).cast(schema)

    def register(self, name: str, location: str) -> None:
        (namespace, table), (root, _, file) = name.split("."), location.rpartition("/metadata/")
        self.query(f"CREATE SCHEMA IF NOT EXISTS lake.{namespace}")
        self.query(f"CALL lake.system.register_table('{namespace}', '{table}', '{root}', '{file}')")

    def query(self, statement: str) -> list[dict[str, Any]]:
        headers = {"x-trino-user": "bed", "x-trino-client-capabilities": "PARAMETRIC_DATETIME"}
        request, rows = Request("POST", "/v1/statement", headers, statement.encode()), []
        while True:
            page = forward(self._url)(request).json()
            if "error" in page:
                raise RuntimeError(page["error"]["message"] + _causes(page["error"].get("failureInfo")))
            for values in page.get("data", []):
                cells = zip(page["columns"], values, strict=True)
                rows.append({column["name"]: _plain(column["type"], value) for column, value in cells})
            if "nextUri" not in page:
                return rows
            request = Request("GET", page["nextUri"].removeprefix(self._url), headers)


def _plain(kind: str, value: Any) -> Any:
    return value.replace(" UTC", "Z") if value and kind.endswith("with time zone") else value


def _causes(failure: dict[str, Any] | None) -> str:
    return f": {failure.get('message')}{_causes(failure.get('cause'))}" if failure else ""
