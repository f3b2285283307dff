import contextlib
import json
import socket
import uuid

import pytest

from bed import readers
from bed.api import Worker, sink_config
from bed.process import HOST


class Clicks:
    """A topic of numbered records, and a connector that appends them to a table."""

    def __init__(self, kafka, frazil):
        self._kafka, self._frazil = kafka, frazil
        self.name = f"c{uuid.uuid4().hex[:8]}"
        self.topic = kafka.create_topic(self.name, 2)
        self.table = f"web.{self.name}"
        self.config = sink_config(self.topic, self.table, frazil.warehouse)
        self.sent = 0

    def send(self, count):
        """Half of them to each partition."""
        for partition in (0, 1):
            numbers = range(self.sent + partition, self.sent + count, 2)
            records = [(None, json.dumps({"number": number}).encode()) for number in numbers]
            self._kafka.send(self.topic, records, partition=partition)
        self.sent += count

    def send_junk(self):
        self._kafka.send(self.topic, [(None, b'{"number": ')], partition=0)

    def ends(self):
        return self._kafka.end_offsets(self.topic)

    def assert_stored_once(self):
        numbers = readers.read_pyiceberg(self._frazil.location(self.table))["number"].to_pylist()
        assert sorted(numbers) == list(range(self.sent))


@pytest.fixture
def new_clicks(kafka, frazil):
    return lambda: Clicks(kafka, frazil)


@pytest.fixture
def clicks(new_clicks):
    return new_clicks()


@pytest.fixture
def start(frazil):
    """Starts a command of Frazil's that serves the API."""
    with contextlib.ExitStack() as workers:
        yield lambda *arguments, **options: workers.enter_context(Worker(frazil, *arguments, **options))


@pytest.fixture
def dead_address():
    """Refuses connections, and is held so that no other process comes to listen there."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield f"{HOST}:{holder.getsockname()[1]}"


@pytest.fixture
def config_topic():
    return f"connectors-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def serve(kafka, frazil, start, config_topic):
    """Starts a worker of `frazil serve`. Those of one test share their connectors."""

    def worker(allow_files=(), host=HOST, **api):
        api["allow_files"] = [frazil.warehouse, *allow_files]
        frazil.configure(kafka={"brokers": kafka.brokers}, api={"config_topic": config_topic, **api})
        started = start("serve", host=host)
        started.wait_for_answer("/health")
        return started

    return worker
