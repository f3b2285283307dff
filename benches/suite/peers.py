"""The contenders on a JVM. Each stays up for all runs of a case, so that it is measured warm and without its start."""

import contextlib
import http.client
import json
import os
import re
import select
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from bed import maven
from bed.cache import program
from bed.process import HOST, Process, free_port
from bed.readers import ICEBERG, JAVA_ARTIFACTS
from bed.servers import kafka
from suite.events import Base, appended, folded
from suite.native import Figures
from suite.plan import Workload
from suite.stage import CATALOG, NAMESPACE, TABLE, Stage, snapshots

SPARK, FLINK, FLINK_KAFKA = "4.1.4", "2.1.2", "5.0.0"
# The sink needs a class that Kafka Connect 4.4 no longer has.
CONNECT = "4.2.1"
VERSIONS = {"Iceberg": ICEBERG, "Kafka": kafka.VERSION, "Kafka Connect": CONNECT, "Spark": SPARK, "Flink": FLINK}
HADOOP = [artifact for artifact in JAVA_ARTIFACTS if "hadoop" in artifact]
SQLITE = [artifact for artifact in JAVA_ARTIFACTS if "sqlite" in artifact]
CORES = len(os.sched_getaffinity(0))
PATIENCE_SECONDS = 3600


class Peer:
    jvm: Process

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.directory = stage.directory / stage.unique("peer")
        self.directory.mkdir()
        self.catalog = {"uri": f"jdbc:sqlite:{stage.warehouse}/catalog.db", "warehouse": stage.warehouse.as_uri()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.jvm.kill()

    def run(self, topic: str, workload: Workload) -> Figures:
        raise NotImplementedError

    def launch(self, jars: Sequence[Path], options: Sequence[str], *arguments: object, **popen: Any) -> None:
        common = ["-Djava.net.preferIPv4Stack=true", "-Duser.timezone=UTC", f"-Djava.io.tmpdir={self.directory}"]
        command = [program("java", maven.JDK), *common, *options, "-cp", os.pathsep.join(map(str, jars)), *arguments]
        env = {"SPARK_LOCAL_IP": HOST}
        self.jvm = Process(command, self.directory / "jvm.log", env, cwd=self.directory, **popen)

    @contextlib.contextmanager
    def measured(self) -> Iterator[Figures]:
        figures: Figures = {}
        wall, cpu = time.monotonic(), self._cpu_seconds()
        yield figures
        figures.update(wall_seconds=time.monotonic() - wall, cpu_seconds=self._cpu_seconds() - cpu)
        [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.jvm.popen.pid}/status").read_text())
        figures["peak_bytes"] = int(peak_kib) * 1024

    def _cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.jvm.popen.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Connect(Peer):
    """Apache Iceberg's sink in a standalone worker. It appends each event, and updates nothing."""

    # Those of Kafka's own start scripts.
    JVM = (
        *("-Xms256M", "-Xmx2G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35"),
        *("-XX:+ExplicitGCInvokesConcurrent", "-XX:MaxInlineLevel=15"),
    )

    def __init__(self, stage: Stage, encoding: str) -> None:
        super().__init__(stage)
        self._port = free_port()
        settings = {
            "bootstrap.servers": stage.kafka.brokers,
            "listeners": f"http://{HOST}:{self._port}",
            "offset.storage.file.filename": self.directory / "offsets",
            "plugin.discovery": "service_load",
            # A task without records answers the sink's coordinator only this often, by default once a minute.
            "offset.flush.interval.ms": 500,
        }
        for part in ("key", "value"):
            settings[f"{part}.converter"] = "org.apache.kafka.connect.json.JsonConverter"
            settings[f"{part}.converter.schemas.enable"] = json.dumps(encoding == "json")
        jars = maven.classpath(
            *(f"org.apache.kafka:connect-{module}:{CONNECT}" for module in ("runtime", "json")),
            kafka.LOGGING,
            *(f"org.apache.iceberg:iceberg-kafka-connect{module}:{ICEBERG}" for module in ("", "-transforms")),
            *JAVA_ARTIFACTS,
        )
        config = kafka.write_properties(self.directory / "worker.properties", settings)
        self.launch(jars, self.JVM, "org.apache.kafka.connect.cli.ConnectStandalone", config)
        self.jvm.wait_until(lambda: "Kafka Connect started" in self.jvm.output(), "Kafka Connect's start", 600)

    def run(self, topic: str, workload: Workload) -> Figures:
        name = self.stage.unique("sink")
        config = {
            "connector.class": "org.apache.iceberg.connect.IcebergSinkConnector",
            "tasks.max": CORES,
            "topics": topic,
            "transforms": "debezium",
            "transforms.debezium.type": "org.apache.iceberg.connect.transforms.DebeziumTransform",
            "iceberg.tables": f"{NAMESPACE}.{TABLE}",
            "iceberg.tables.auto-create-enabled": True,
            "iceberg.tables.auto-create-props.write.parquet.compression-level": 1,
            "iceberg.tables.evolve-schema-enabled": True,
            "iceberg.control.topic": self.stage.kafka.create_topic(f"{name}-control"),
            "iceberg.control.commit.interval-ms": 3000,
            "iceberg.control.commit.timeout-ms": 3000,
            "iceberg.kafka.bootstrap.servers": self.stage.kafka.brokers,
            "iceberg.catalog": CATALOG,
            "iceberg.catalog.catalog-impl": "org.apache.iceberg.jdbc.JdbcCatalog",
            **{f"iceberg.catalog.{key}": value for key, value in self.catalog.items()},
        }
        self.stage.reset(None)
        # Its tasks would race to create the catalog's own tables.
        self.stage.create_catalog().close()
        with self.measured() as figures:
            self._call("PUT", f"/connectors/{name}/config", config)
            self.jvm.wait_until(lambda: self._has_rows(name, len(workload.events)), "the last commit", PATIENCE_SECONDS)
        self._call("DELETE", f"/connectors/{name}")
        self.stage.check.table(self.stage.location(), appended(workload.events))
        return figures | {"commits": len(snapshots(self.stage.location()))}

    def _has_rows(self, name: str, rows: int) -> bool:
        summaries = snapshots(self.stage.location())
        if summaries and int(summaries[-1]["total-records"]) >= rows:
            return True
        # Read from the log, since asking the worker would cost it CPU.
        if failure := re.search(rf"ERROR .*id={name}-\d+\b.*unrecoverable.*(\n.*){{,60}}", self.jvm.output()):
            raise RuntimeError(failure[0])
        return False

    def _call(self, method: str, path: str, body: object = None) -> None:
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=300)) as connection:
            connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status >= 300:
                raise RuntimeError(f"Kafka Connect answered {method} {path} with {response.read()!r}")


class Job(Peer):
    """A program of suite/java, which takes a topic on a line and answers when the table has it."""

    def start(self, name: str, artifacts: Sequence[str], options: Sequence[str], *arguments: object) -> None:
        jars = maven.compiled([Path(__file__).parent / "java" / f"{name}.java"], maven.classpath(*artifacts))
        opened = ("lang", "lang.invoke", "lang.reflect", "io", "net", "nio", "time", "util", "util.concurrent")
        packages = [*(f"java.{name}" for name in opened), "sun.nio.ch", "sun.nio.cs", "sun.util.calendar"]
        options = [*options, *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in packages)]
        self.launch(jars, options, name, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, topic: str, workload: Workload) -> Figures:
        topics, answers = self.jvm.popen.stdin, self.jvm.popen.stdout
        assert topics
        assert answers
        self.stage.reset(workload.base or Base(rows=0))
        before = len(snapshots(self.stage.location()))
        with self.measured() as figures:
            print(topic, file=topics, flush=True)
            if not select.select([answers], [], [], PATIENCE_SECONDS)[0] or not answers.readline():
                raise RuntimeError(f"the job did not finish:\n{self.jvm.output()[-6000:]}")
        self.stage.check.table(self.stage.location(), folded(workload.base, workload.events))
        return figures | {"commits": len(snapshots(self.stage.location())) - before}


class Spark(Job):
    def __init__(self, stage: Stage, encoding: str) -> None:
        super().__init__(stage)
        settings = {
            "master": f"local[{CORES}]",
            "app.name": "merge",
            "driver.host": HOST,
            "driver.bindAddress": HOST,
            "ui.enabled": "false",
            "log.level": "WARN",
            "sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
            "sql.session.timeZone": "UTC",
            "sql.shuffle.partitions": 2 * CORES,
            f"sql.catalog.{CATALOG}": "org.apache.iceberg.spark.SparkCatalog",
            **{f"sql.catalog.{CATALOG}.{key}": value for key, value in {"type": "jdbc", **self.catalog}.items()},
        }
        artifacts = [f"org.apache.spark:spark-{module}_2.13:{SPARK}" for module in ("sql", "sql-kafka-0-10")]
        artifacts += [f"org.apache.iceberg:iceberg-spark-runtime-{_minor(SPARK)}_2.13:{ICEBERG}", *SQLITE]
        options = ["-Xmx4g", "-Dio.netty.tryReflectionSetAccessible=true", *_properties("spark", settings)]
        table = f"{CATALOG}.{NAMESPACE}.{TABLE}"
        self.start("SparkMerge", artifacts, options, stage.kafka.brokers, encoding, table, self.directory)


class Flink(Job):
    def __init__(self, stage: Stage, _encoding: str) -> None:
        super().__init__(stage)
        settings = {
            "parallelism.default": CORES,
            "pipeline.object-reuse": "true",
            "execution.checkpointing.interval": "10s",
            "restart-strategy.type": "none",
            **{f"{server}.bind-host": HOST for server in ("jobmanager", "taskmanager")},
            "rest.bind-address": HOST,
        }
        modules = ("clients", "table-runtime", "connector-base")
        artifacts = [f"org.apache.flink:flink-{module}:{FLINK}" for module in modules]
        artifacts += [f"org.apache.flink:flink-connector-kafka:{FLINK_KAFKA}-{_minor(FLINK)}"]
        artifacts += [f"org.apache.iceberg:iceberg-flink-runtime-{_minor(FLINK)}:{ICEBERG}", *HADOOP, *SQLITE]
        options = ["-Xmx2g", *_properties("flink", settings)]
        table = f"{CATALOG}.{NAMESPACE}.{TABLE}"
        self.start("FlinkUpsert", artifacts, options, stage.kafka.brokers, table, *self.catalog.values())


PEERS = {"connect": Connect, "spark": Spark, "flink": Flink}


def _properties(prefix: str, settings: Mapping[str, object]) -> list[str]:
    return [f"-D{prefix}.{name}={value}" for name, value in settings.items()]


def _minor(version: str) -> str:
    return version.rpartition(".")[0]
