"""Workers of one group on Kafka, the REST catalog and S3. Each reaches the catalog through a gate of its own."""

import contextlib
import json
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from bed.frazil import FORMATS, Frazil
from bed.jobs.feed import follow
from bed.jobs.source import Source
from bed.process import wait_until
from bed.servers.kafka import Kafka
from bed.servers.rest import RestCatalog, adds_snapshot
from bed.servers.s3 import S3
from bed.servers.web import Layer, Request, Server, forward

T = TypeVar("T")
PROTOCOLS = ("classic", "consumer")
APPEND = {"mode": "append", "metadata_columns": ["partition", "offset"]}


def commits_rows(request: Request) -> bool:
    """Whether it adds a snapshot to a main table."""
    return adds_snapshot(request) and "/frazil_internal/" not in request.path


def table_of(request: Request) -> str:
    return request.path.rpartition("/")[2]


class Worker:
    def __init__(self, frazil: Frazil, name: str, gate: Server) -> None:
        self.name, self.gate, self._frazil = name, gate, frazil
        self._flags = ["--state-dir", frazil.directory / name, f"--set=catalog.uri={gate.url}"]
        self.start()

    def start(self) -> None:
        self.process = self._frazil.start(*self._flags, f'--set=kafka.properties."client.id"={self.name}')

    def freeze(self) -> None:
        os.kill(self.process.popen.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        os.kill(self.process.popen.pid, signal.SIGCONT)

    def health(self, source: Source) -> tuple[str | None, str]:
        """The table's state and last error, from `frazil status` beside this worker, with the worker's settings."""
        done = self._frazil.call("status", "--json", *self._flags, status=None)
        assert done.stdout, f"status printed nothing: {done.stderr}"
        status = json.loads(done.stdout)
        for entry in (entry for section in status.values() if isinstance(section, list) for entry in section):
            if source.table in (entry.get("name"), entry.get("table")):
                return entry["state"], entry.get("last_error") or entry.get("error") or ""
        return None, ""


class Site:
    def __init__(self, frazil: Frazil, kafka: Kafka, rest: RestCatalog, s3: S3) -> None:
        self.name = f"site{secrets.token_hex(4)}"
        self.frazil, self.kafka, self.catalog = frazil, kafka, rest.client(self.name)
        self.producer = kafka.producer({"message.timeout.ms": 0, "reconnect.backoff.max.ms": 500})
        self.sources: list[Source] = []
        self.workers: list[Worker] = []
        self._rest, self._s3, self._gates = rest, s3, contextlib.ExitStack()
        follow(frazil, kafka, self.name, topics_regex=rf"{self.name}\..*")
        catalog = {"type": "rest", "uri": rest.url, "warehouse": self.name, "properties": s3.properties()}
        frazil.warehouse = None
        # The workers' gates are one catalog under several addresses.
        frazil.configure(catalog=catalog | {"known_as": self.name}, commit={"interval": "500ms"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.process.kill()
        self.producer.purge()
        self._gates.close()

    def use_protocol(self, protocol: str) -> None:
        if protocol == "consumer":
            # The broker decides these.
            for name in ("session.timeout.ms", "heartbeat.interval.ms"):
                del self.frazil.settings["kafka"]["properties"][name]
        self.frazil.configure(kafka={"group_protocol": protocol})

    def gate_the_store(self, *layers: Layer) -> Server:
        gate = self._gates.enter_context(Server(self._s3.as_owner, *layers))
        self.frazil.configure(catalog={"properties": self._s3.address(gate.url)})
        return gate

    def add_source(self, name: str = "orders", partitions: int = 3, **settings: object) -> Source:
        topic = self.kafka.create_topic(f"{self.name}.public.{name}", partitions)
        self.sources.append(Source(topic, partitions, self.producer, self.catalog, self._s3, len(self.sources)))
        if settings:
            self.frazil.configure(tables={self.sources[-1].table: settings})
        return self.sources[-1]

    def add_a_source_of_each_kind(self) -> None:
        for deletes in FORMATS:
            self.add_source(deletes, deletes=deletes)
        self.add_source("appended", 3, **APPEND)

    def add_worker(self, *layers: Layer) -> Worker:
        gate = self._gates.enter_context(Server(forward(self._rest.url), *layers))
        self.workers.append(Worker(self.frazil, f"worker{len(self.workers)}", gate))
        return self.workers[-1]

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        assert worker.process.stop() == 0, worker.process.output()

    def members(self) -> list[Any]:
        return self.kafka.members(self.name)

    def is_shared_evenly(self) -> bool:
        held = [len(member.assignment.topic_partitions) for member in self.members()]
        partitions = sum(len(source.events) for source in self.sources)
        return len(held) == len(self.workers) and sum(held) == partitions and max(held) - min(held) <= 1

    def wait_until(self, condition: Callable[[], T | None], what: str, load: bool = True) -> T:
        """With `load`, every source keeps changing meanwhile. No worker may end by itself."""

        def checked() -> T | None:
            for worker in self.workers:
                assert worker.process.popen.poll() in (None, -signal.SIGKILL), worker.process.output()[-3000:]
            for source in self.sources if load else ():
                source.change(5)
            return condition()

        try:
            return wait_until(checked, what, 180)
        except TimeoutError as error:
            logs = "".join(f"\n{worker.name}:\n{worker.process.output()[-1500:]}" for worker in self.workers)
            raise TimeoutError(f"{error}, with {len(self.producer)} records not delivered yet{logs}") from None

    def keep_changing(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end, "time to pass")

    def advance(self, sources: Iterable[Source] | None = None, load: bool = False) -> None:
        """Changes the sources, and waits until their tables have those changes."""
        behind = {}
        for source in sources or self.sources:
            source.change()
            behind[source] = source.ends()

        def arrived() -> bool:
            for source in [source for source, ends in behind.items() if source.has_reached(ends)]:
                del behind[source]
            return not behind

        self.wait_until(arrived, "the tables to catch up", load)

    def finish(self) -> None:
        """The running workers catch up and end well, and every table is exact."""
        self.advance()
        for worker in self.workers:
            worker.process.popen.terminate()
        for worker in self.workers:
            assert worker.process.wait() == 0, worker.process.output()
        for source in self.sources:
            source.assert_exact()
