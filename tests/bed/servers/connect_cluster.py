"""A distributed Kafka Connect worker, with a sink that drops its records."""

import uuid
from pathlib import Path

from bed import maven
from bed.api import Server
from bed.process import HOST, Process, free_port
from bed.servers import kafka

SINK = "bed.NullSinkConnector"
ARTIFACTS = (
    f"org.apache.kafka:connect-runtime:{kafka.VERSION}",
    f"org.apache.kafka:connect-json:{kafka.VERSION}",
    kafka.LOGGING,
)


def start(directory: Path, broker: kafka.Kafka) -> Server:
    port, group = free_port(), f"connect-{uuid.uuid4().hex[:8]}"
    settings: dict[str, object] = {
        "bootstrap.servers": broker.brokers,
        "listeners": f"http://{HOST}:{port}",
        "group.id": group,
        "plugin.discovery": "service_load",
        "offset.flush.interval.ms": 200,
        "offset.storage.partitions": 1,
        "status.storage.partitions": 1,
    }
    for store in ("config", "offset", "status"):
        settings |= {f"{store}.storage.topic": f"{group}-{store}", f"{store}.storage.replication.factor": 1}
    for part in ("key", "value"):
        settings[f"{part}.converter"] = "org.apache.kafka.connect.storage.StringConverter"
    services = directory / "plugins" / "META-INF" / "services"
    services.mkdir(parents=True)
    (services / "org.apache.kafka.connect.sink.SinkConnector").write_text(SINK)
    jars = maven.compiled([Path(__file__).parent / "java" / "NullSinkConnector.java"], maven.classpath(*ARTIFACTS))
    config = kafka.write_properties(directory / "worker.properties", settings)
    command = maven.java([directory / "plugins", *jars], "org.apache.kafka.connect.cli.ConnectDistributed", config)
    server = Server(Process(command, directory / "connect.log"), port)
    server.wait_for_answer("/health")
    return server
