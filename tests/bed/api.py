"""A client of Kafka Connect's REST API, and a Frazil process that serves it."""

import json
import re
import uuid
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from bed.frazil import Frazil
from bed.process import HOST, Process
from bed.servers.web import Request, Response, forward

SINK = "org.apache.iceberg.connect.IcebergSinkConnector"
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
# Where the image listens. To Frazil it is beyond loopback, whoever asks.
EVERY_ADDRESS = "0.0.0.0"
ANNOUNCEMENT = re.compile(r"status page at http://[\d.]+:(\d+)\D")


def sink_config(topic: str, table: str, directory: Path) -> dict[str, str]:
    """Appends a topic of JSON without schemas to a table, in the catalog that `--warehouse directory` reads."""
    return {
        "connector.class": SINK,
        "tasks.max": "1",
        "topics": topic,
        "key.converter": JSON_CONVERTER,
        "key.converter.schemas.enable": "false",
        "value.converter": JSON_CONVERTER,
        "value.converter.schemas.enable": "false",
        "iceberg.tables": table,
        "iceberg.tables.auto-create-enabled": "true",
        "iceberg.control.commit.interval-ms": "300",
        "iceberg.catalog": "frazil",
        "iceberg.catalog.catalog-impl": "org.apache.iceberg.jdbc.JdbcCatalog",
        "iceberg.catalog.uri": f"jdbc:sqlite:{directory}/catalog.db",
        "iceberg.catalog.warehouse": f"file://{directory}",
    }


def announced_port(process: Process) -> int:
    """The port on which a Frazil process says that it serves the API."""
    return int(process.wait_until(lambda: ANNOUNCEMENT.search(process.output()), "the API's address")[1])


class Server:
    """Any process that serves the API on `port`."""

    def __init__(self, process: Process, port: int) -> None:
        self.process = process
        self.url = f"http://{HOST}:{port}"
        process.wait_for_port(port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        assert "internal error" not in self.process.output(), self.process.output()

    def token(self) -> str | None:
        return None

    def ask(self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None) -> Response:
        """As the operator, who has the token."""
        token = self.token()
        credentials = {"authorization": f"Bearer {token}"} if token else {}
        return self.ask_without_token(method, path, body, credentials | (headers or {}))

    def ask_without_token(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Response:
        """A body is sent as JSON, unless it is bytes."""
        content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        kind = {"content-type": "application/json"} if content else {}
        return forward(self.url)(Request(method, path, kind | (headers or {}), content))

    def call(self, method: str, path: str, body: object = None) -> Any:
        response = self.ask(method, path, body)
        assert response.status < 300, f"{method} {path}: {response.status} {response.body!r}"
        return response.json() if response.body else None

    def states(self, connector: str) -> list[str]:
        """The connector's state and its tasks'; none if the connector is unknown."""
        response = self.ask("GET", f"/connectors/{connector}/status")
        parts = [response.json()["connector"], *response.json()["tasks"]] if response.status == 200 else []
        return [part["state"] for part in parts]

    def wait_for_states(self, connector: str, *states: str) -> None:
        self.process.wait_until(lambda: self.states(connector) == list(states), f"{connector} to be {states}")

    def wait_for_answer(self, path: str, status: int = 200) -> None:
        self.process.wait_until(lambda: self.ask("GET", path).status == status, f"{path} to answer {status}", 300)

    def offsets(self, connector: str) -> dict[int, int]:
        """By partition, for a connector of one topic. Those at zero are left out."""
        entries = self.call("GET", f"/connectors/{connector}/offsets")["offsets"]
        offsets = {entry["partition"]["kafka_partition"]: entry["offset"]["kafka_offset"] for entry in entries}
        return {partition: offset for partition, offset in offsets.items() if offset}

    def wait_for_offsets(self, connector: str, offsets: dict[int, int]) -> None:
        self.process.wait_until(lambda: self.offsets(connector) == offsets, f"{connector} to reach {offsets}")


class Worker(Server):
    """`frazil run` or `frazil serve`. It picks its own port, so no other process can be mistaken for it.

    It listens on `host`, and is always asked through loopback. `token` is for one that `frazil.settings` lacks.
    """

    def __init__(self, frazil: Frazil, *arguments: object, host: str = HOST, token: str | None = None) -> None:
        self._token = token or frazil.settings.get("api", {}).get("token")
        self.token_file = frazil.state_dir / "api-token"
        command = frazil.command(*arguments, "--listen", f"{host}:0")
        log = frazil.directory / f"api-{uuid.uuid4().hex[:8]}.log"
        process = Process(command, log, frazil.env, cwd=frazil.directory)
        super().__init__(process, announced_port(process))

    def token(self) -> str | None:
        return self._token or (self.token_file.read_text().strip() if self.token_file.is_file() else None)

    def samples(self) -> list[Any]:
        families = text_string_to_metric_families(self.ask_without_token("GET", "/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float | None:
        """The sum of the samples that have these labels."""
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        return float(sum(values)) if values else None

    def wait_for_metric(self, name: str, value: float, **labels: str) -> None:
        self.process.wait_until(lambda: self.metric(name, **labels) == value, f"{name}{labels} to be {value}")
