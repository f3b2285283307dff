"""A connector that is posted to `frazil serve` gets no further through its own catalog than through its keys."""

import contextlib
import json
import socket
import uuid

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed.api import Worker, sink_config
from bed.process import HOST
from bed.servers.web import Response, Server, answer

TABLE = "web.clicks"


class Operator:
    """Allows connectors the directory `open`, and not `closed`."""

    def __init__(self, kafka, frazil, stack):
        self._kafka, self._frazil, self._stack = kafka, frazil, stack
        self.open, self.closed = frazil.directory / "open", frazil.directory / "closed"
        self.open.mkdir()
        self.topic = kafka.create_topic(f"p{uuid.uuid4().hex[:8]}")
        kafka.send(self.topic, [(None, b'{"number": 1}')])

    def post(self, more, allow_env=(), allow_files=()):
        """Starts a worker, and gives it a connector. A value of None removes a key."""
        api = {
            "config_topic": f"connectors-{uuid.uuid4().hex[:8]}",
            "allow_env": list(allow_env),
            "allow_files": [self.open, *allow_files],
        }
        self._frazil.configure(kafka={"brokers": self._kafka.brokers}, api=api)
        worker = self._stack.enter_context(Worker(self._frazil, "serve"))
        worker.wait_for_answer("/health")
        keys = sink_config(self.topic, TABLE, self.open) | more
        worker.call("PUT", f"/connectors/{self.topic}/config", {key: value for key, value in keys.items() if value})
        return worker

    def failure(self, worker):
        worker.process.wait_until(lambda: "FAILED" in worker.states(self.topic), "the connector to fail")
        return json.dumps(worker.call("GET", f"/connectors/{self.topic}/status"))

    def table_outside(self):
        """The catalog is where connectors may go, and its table is not."""
        catalog = SqlCatalog("frazil", uri=f"sqlite:///{self.open}/catalog.db", warehouse=f"file://{self.closed}")
        catalog.create_namespace("web")
        return catalog.create_table(TABLE, pa.schema({"number": pa.int64()}))

    def rest_catalog(self, metadata, overrides):
        """The keys for a stand-in that has one table, and that must never be offered a snapshot."""

        def handle(request):
            if request.path == "/v1/config":
                return answer(200, {"defaults": {}, "overrides": overrides})
            if request.path != "/v1/namespaces/web/tables/clicks":
                return answer(404, {})
            for update in request.json()["updates"] if request.method == "POST" else []:
                assert update["action"] != "add-snapshot"
                metadata["properties"] |= update.get("updates", {})
            return answer(200, {"metadata-location": f"{metadata['location']}/v1.json", "metadata": metadata})

        url = self._stack.enter_context(Server(handle)).url
        others = dict.fromkeys(["iceberg.catalog.catalog-impl", "iceberg.catalog.warehouse"])
        return others | {"iceberg.catalog.type": "rest", "iceberg.catalog.uri": url}


@pytest.fixture
def operator(kafka, frazil):
    with contextlib.ExitStack() as stack:
        yield Operator(kafka, frazil, stack)


@pytest.fixture
def store():
    """Stands in for S3, to show what is sent there."""
    with Server(lambda _: Response(403)) as server:
        yield server


def metadata_of(table):
    return {"properties": {}} | json.loads(table.metadata.model_dump_json())


def test_a_sql_catalogs_table_must_lie_in_an_allowed_directory(operator):
    table = operator.table_outside()
    worker = operator.post({})
    assert f"has not allowed connectors to use {operator.closed}" in operator.failure(worker)
    assert worker.process.stop() == 1
    assert table.refresh().current_snapshot() is None

    operator.post({}, allow_files=[operator.closed]).wait_for_offsets(operator.topic, {0: 1})
    assert table.refresh().scan().to_arrow()["number"].to_pylist() == [1]


def test_a_rest_catalogs_table_must_lie_in_an_allowed_directory(operator):
    metadata = metadata_of(operator.table_outside())
    before = set(operator.closed.rglob("*"))
    worker = operator.post(operator.rest_catalog(metadata, {}))
    assert f"has not allowed connectors to use {operator.closed}" in operator.failure(worker)
    assert set(operator.closed.rglob("*")) == before


def test_a_rest_catalog_cannot_name_a_file_of_certificates(operator, store):
    metadata = metadata_of(operator.table_outside()) | {"location": "s3://lake/clicks"}
    certificates = operator.closed / "ca.pem"
    overrides = {"ssl.ca-file": str(certificates), "s3.endpoint": store.url}
    overrides |= {"s3.access-key-id": "its-own", "s3.secret-access-key": "its-own-secret"}
    worker = operator.post(operator.rest_catalog(metadata, overrides))
    assert f"has not allowed connectors to use {certificates}" in operator.failure(worker)


def test_the_workers_aws_keys_must_be_allowed(operator, frazil, store):
    frazil.env |= {"AWS_ACCESS_KEY_ID": "the-workers", "AWS_SECRET_ACCESS_KEY": "the-workers-secret"}
    keys = {"iceberg.catalog.warehouse": "s3://lake", "iceberg.catalog.s3.endpoint": store.url}
    worker = operator.post(keys)
    assert "AWS_* in `api.allow_env`" in operator.failure(worker)
    assert worker.process.stop() == 1
    assert not store.requests()

    operator.post(keys, allow_env=["AWS_*"]).process.wait_until(store.requests, "a request to the store")
    assert "Credential=the-workers/" in store.requests()[0].headers["authorization"]


def password_sent_to(listener):
    """Answers one connection as a PostgreSQL server that wants the password in the clear."""
    connection, _ = listener.accept()
    connection.settimeout(120)
    with connection, connection.makefile("rb") as stream:
        stream.read(int.from_bytes(stream.read(4), "big") - 4)
        connection.sendall(b"R\0\0\0\x08\0\0\0\x03")
        assert stream.read(1) == b"p"
        return stream.read(int.from_bytes(stream.read(4), "big") - 4).rstrip(b"\0").decode()


@pytest.mark.parametrize(
    ("variable", "password", "sent"),
    [("PGPASSWORD", None, ""), ("PGPASSFILE", None, ""), ("PGPASSWORD", "${env:PGPASSWORD}", "the-workers")],
)
def test_postgresql_gets_only_the_connectors_password(operator, frazil, variable, password, sent):
    passwords = frazil.directory / "pgpass"
    passwords.write_text("*:*:*:*:the-workers\n")
    passwords.chmod(0o600)
    frazil.env[variable] = str(passwords) if variable == "PGPASSFILE" else "the-workers"
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(120)
        uri = f"jdbc:postgresql://lake@{HOST}:{listener.getsockname()[1]}/lake?sslmode=disable"
        keys = {"iceberg.catalog.uri": uri, "iceberg.catalog.jdbc.password": password}
        operator.post(keys, allow_env=[variable] if password else [])
        assert password_sent_to(listener) == sent
