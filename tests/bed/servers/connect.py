"""A Kafka Connect worker that runs Debezium's PostgreSQL connector."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from bed import maven
from bed.process import HOST, Process, free_port
from bed.servers import kafka, postgres
from bed.stream.debezium import DEBEZIUM

ARTIFACTS = (
    f"org.apache.kafka:connect-runtime:{kafka.VERSION}",
    f"org.apache.kafka:connect-json:{kafka.VERSION}",
    kafka.LOGGING,
    f"io.debezium:debezium-connector-postgres:{DEBEZIUM}",
)


class Connect:
    """A standalone worker that writes JSON with schemas."""

    def __init__(self, directory: Path, broker: kafka.Kafka) -> None:
        self._port = free_port()
        settings = {
            "bootstrap.servers": broker.brokers,
            "listeners": f"http://{HOST}:{self._port}",
            "offset.storage.file.filename": directory / "offsets",
            "plugin.discovery": "service_load",
        }
        for part in ("key", "value"):
            settings[f"{part}.converter"] = "org.apache.kafka.connect.json.JsonConverter"
        config = kafka.write_properties(directory / "worker.properties", settings)
        command = maven.java(maven.classpath(*ARTIFACTS), "org.apache.kafka.connect.cli.ConnectStandalone", config)
        self.process = Process(command, directory / "connect.log")
        self.process.wait_until(lambda: "Kafka Connect started" in self.process.output(), "Kafka Connect's start", 300)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    @contextlib.contextmanager
    def capturing(self, server: postgres.Postgres, database: str, partitions: int) -> Iterator[None]:
        """Streams each table, truncates included, to the topic `<database>.<schema>.<table>`."""
        config = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": HOST,
            "database.port": server.port,
            "database.user": postgres.USER,
            "database.dbname": database,
            "plugin.name": "pgoutput",
            "slot.name": database,
            "topic.prefix": database,
            "skipped.operations": "none",
            "poll.interval.ms": 50,
            "topic.creation.default.partitions": partitions,
            "topic.creation.default.replication.factor": 1,
        }
        self._call("PUT", f"/connectors/{database}/config", config)
        try:
            self.process.wait_until(lambda: self._is_streaming(server, database), "Debezium's snapshot", 300)
            yield
        finally:
            self._call("DELETE", f"/connectors/{database}")

    def _is_streaming(self, server: postgres.Postgres, database: str) -> bool:
        for task in self._call("GET", f"/connectors/{database}/status")["tasks"]:
            if task["state"] == "FAILED":
                raise RuntimeError(f"Debezium failed: {task['trace']}")
        with server.connect(database) as connection:
            streams = "SELECT FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid"
            return (
                connection.execute(f"{streams} WHERE slot_name = %s AND state = 'streaming'", [database]).rowcount > 0
            )

    def _call(self, method: str, path: str, body: object = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=120)) as connection:
            connection.request(
                method, path, body=json.dumps(body) if body else None, headers={"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            answer = response.read()
        if response.status >= 300:
            raise RuntimeError(f"Kafka Connect answered {method} {path} with {response.status}: {answer!r}")
        return json.loads(answer) if answer else None
