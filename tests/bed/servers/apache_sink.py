"""Apache Iceberg's sink on a Kafka Connect worker, and connector files that it and Frazil both run."""

import contextlib
import http.client
import json
from pathlib import Path
from typing import Any, Self

from bed import maven
from bed.process import HOST, Process, free_port
from bed.readers import ICEBERG, JAVA_ARTIFACTS
from bed.servers import kafka
from bed.stream.debezium import DEBEZIUM

APACHE = "org.apache.iceberg.connect.IcebergSinkConnector"
TABULAR = "io.tabular.iceberg.connect.IcebergSinkConnector"
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
# The sink needs a class that Kafka 4.4 no longer has.
CONNECT = "4.1.0"
ARTIFACTS = (
    f"org.apache.kafka:kafka-clients:{CONNECT}",
    f"org.apache.kafka:connect-runtime:{CONNECT}",
    f"org.apache.kafka:connect-json:{CONNECT}",
    f"org.apache.kafka:connect-transforms:{CONNECT}",
    "org.slf4j:slf4j-api:1.7.36",
    kafka.LOGGING,
    f"org.apache.iceberg:iceberg-kafka-connect:{ICEBERG}",
    f"org.apache.iceberg:iceberg-kafka-connect-transforms:{ICEBERG}",
    f"io.debezium:debezium-connector-postgres:{DEBEZIUM}",
    *JAVA_ARTIFACTS,
)
TRANSFORMS = {
    "debezium": "org.apache.iceberg.connect.transforms.DebeziumTransform",
    "metadata": "org.apache.iceberg.connect.transforms.KafkaMetadataTransform",
    "unwrap": "io.debezium.transforms.ExtractNewRecordState",
    "router": "org.apache.kafka.connect.transforms.RegexRouter",
    "insert": "org.apache.kafka.connect.transforms.InsertField$Value",
}
Keys = dict[str, str]


def transforms(**options: Keys) -> Keys:
    """The keys of a chain of TRANSFORMS, in the order of the arguments."""
    keys = {"transforms": ",".join(options)}
    for name, own in options.items():
        keys |= {f"transforms.{name}.{option}": value for option, value in {"type": TRANSFORMS[name], **own}.items()}
    return keys


def chain(*steps: tuple[str, Keys]) -> Keys:
    """The keys of a chain of Kafka's and Iceberg's transforms, each a class without its package and its options."""
    keys = {"transforms": ",".join(f"t{number}" for number in range(len(steps)))}
    for number, (name, own) in enumerate(steps):
        project = "iceberg" if name == "CopyValue" or name.endswith("Transform") else "kafka"
        options = {"type": f"org.apache.{project}.connect.transforms.{name}", **own}
        keys |= {f"transforms.t{number}.{option}": value for option, value in options.items()}
    return keys


def connector(name: str, directory: Path, topic: str, more: Keys) -> Keys:
    """A connector with a SQLite catalog in `directory`. It writes `lake.orders`, unless `more` routes."""
    directory.mkdir(parents=True, exist_ok=True)
    return {
        "name": name,
        "connector.class": APACHE,
        "topics": topic,
        **({} if "iceberg.tables.route-field" in more else {"iceberg.tables": "lake.orders"}),
        "iceberg.tables.auto-create-enabled": "true",
        "iceberg.catalog.catalog-impl": "org.apache.iceberg.jdbc.JdbcCatalog",
        "iceberg.catalog.uri": f"jdbc:sqlite:{directory / 'catalog.db'}",
        "iceberg.catalog.warehouse": f"file://{directory}",
        **more,
    }


def write_connector(path: Path, keys: Keys) -> Path:
    """As the body of Connect's POST /connectors."""
    path.write_text(json.dumps({"name": keys["name"], "config": keys}))
    return path


class SinkWorker:
    """A standalone worker whose converters read JSON with schemas."""

    def __init__(self, directory: Path, broker: kafka.Kafka) -> None:
        self._port = free_port()
        settings = {
            "bootstrap.servers": broker.brokers,
            "listeners": f"http://{HOST}:{self._port}",
            "offset.storage.file.filename": directory / "offsets",
            "plugin.discovery": "only_scan",
            "key.converter": JSON_CONVERTER,
            "value.converter": JSON_CONVERTER,
            # A task answers its coordinator only between polls, and this is how long an idle poll lasts.
            "offset.flush.interval.ms": 200,
        }
        self.properties = kafka.write_properties(directory / "worker.properties", settings)
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        command = maven.java(maven.classpath(*ARTIFACTS), main, self.properties, heap="1g")
        self.process = Process(command, directory / "connect.log")
        self.process.wait_until(lambda: "Kafka Connect started" in self.process.output(), "Kafka Connect's start", 600)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def create(self, file: Path) -> None:
        self._call("POST", "/connectors", file.read_bytes())

    def stop(self, name: str) -> None:
        self._call("PUT", f"/connectors/{name}/stop")

    def resume(self, name: str) -> None:
        self._call("PUT", f"/connectors/{name}/resume")

    def delete(self, name: str) -> None:
        self._call("DELETE", f"/connectors/{name}")

    def check(self, name: str) -> None:
        """Raises if a task of the connector has failed."""
        for task in self._call("GET", f"/connectors/{name}/status")["tasks"]:
            if task["state"] == "FAILED":
                raise RuntimeError(f"the sink failed: {task['trace']}")

    def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=120)) as connection:
            connection.request(method, path, body=body, headers={"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        if response.status >= 300:
            raise RuntimeError(f"Kafka Connect answered {method} {path} with {response.status}: {answer!r}")
        return json.loads(answer) if answer else None
