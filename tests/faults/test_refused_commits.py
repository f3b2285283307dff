"""A catalog applies a commit and reports a failure. Passing errors and lost races cost no finished work."""

import concurrent.futures
import itertools
import secrets
import threading
from urllib.parse import unquote

import pytest
from pyiceberg.catalog.glue import GlueCatalog

from bed.frazil import FORMATS, Frazil
from bed.jobs.remote import RemoteSink
from bed.jobs.sink import DEAD_LETTERS
from bed.jobs.site import table_of
from bed.process import wait_until
from bed.readers import live_entries
from bed.servers.faults import always
from bed.servers.glue import glue_error, operation
from bed.servers.rest import is_commit, rest_error
from bed.servers.s3 import BUCKET, s3_error
from bed.servers.web import HANG_UP, forward
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.schemas import INT, STRING

ANSWERS = {
    "409": rest_error(409, "CommitFailedException"),
    "400": rest_error(400, "BadRequestException"),
    "500": rest_error(500, "CommitStateUnknownException"),
    "nothing": HANG_UP,
}
KINDS = (*FORMATS, "appended")
EXPIRE = ("--set=history.min_age=0s", "--set=history.max_snapshots=1", "--set=changelog.retention=0s")


@pytest.fixture
def sink(frazil, rest, s3):
    name = f"lake{secrets.token_hex(4)}"
    frazil.warehouse = None
    frazil.configure(catalog={"type": "rest", "uri": rest.url, "warehouse": name, "properties": s3.properties()})
    return RemoteSink(frazil, s3, rest.client(name))


class Denial:
    """A layer that passes each commit on, and answers with `fault` if it landed."""

    def __init__(self, matches, fault):
        self.matches, self.fault, self.landed = matches, fault, []

    def __call__(self, request, onward):
        response = onward(request)
        if not self.matches(request) or response.status != 200:
            return response
        self.landed.append(request)
        return self.fault


class Sources:
    """The same changes on a topic for each delete format and on one that is appended, with some bad records."""

    def __init__(self, sink):
        self.sink, self.tables = sink, [Table({"v": INT}, kind) for kind in KINDS]
        self.rows, self.events, self.bad = {}, 0, 0
        self._rounds = itertools.count(1)
        sink.configure(errors={"tolerance": "all"}, maintenance={"compact": False})
        for deletes in FORMATS:
            sink.set(f"shop_public.{deletes}", deletes=deletes)
        sink.set("shop_public.appended", mode="append", metadata_columns=["offset"])

    def change(self):
        """Adds four rows, and changes and deletes one of those from the round before."""
        n = next(self._rounds)
        written, gone = [*range(4 * n, 4 * n + 4), 4 * n - 1], 4 * n - 2
        for table in self.tables:
            self.sink.write([table.update(id=id, v=n) for id in written], table.delete(id=gone))
        self.sink.write(Record(self.tables[0].topic, None, b"{not JSON"))
        self.rows = {id: v for id, v in self.rows.items() if id != gone} | dict.fromkeys(written, n)
        self.events += len(written) + 1
        self.bad += 1

    def assert_exact(self, kind=int):
        self.sink.assert_every_file_exists()
        for deletes in FORMATS:
            assert self.sink.column("v", f"shop_public.{deletes}") == {id: kind(v) for id, v in self.rows.items()}
        offsets = self.sink.arrow("shop_public.appended")["_offset"].to_pylist()
        assert len(offsets) == len(set(offsets)) == self.events
        assert len(self.sink.arrow(DEAD_LETTERS)) == self.bad


def commit_in_every_way(sink, gate, denial, may_stop=False):
    """With `may_stop`, a command may take the answer for a final refusal, and is then started again."""

    def call(*arguments):
        for _ in range(20 if may_stop else 0):
            if sink.frazil.call(*arguments, status=None).returncode == 0:
                return
        sink.frazil.call(*arguments)

    def sync():
        sources.change()
        call("run", "--from-file", sink.dump)

    sources = Sources(sink)
    gate.layers.insert(0, denial)
    sync()
    sink.assert_every_file_exists()
    # Compaction waits for several small files.
    gate.layers.remove(denial)
    for _ in range(4):
        sync()
    gate.layers.insert(0, denial)
    for table in sources.tables:
        table.columns["added"] = STRING
    sync()
    sources.assert_exact()

    call("maintain", "--set=maintenance.compact=true")
    sink.assert_every_file_exists()
    call("maintain", *EXPIRE)
    sources.assert_exact()

    sink.configure(defaults={"column_types": {"v": "string"}})
    sync()
    sources.assert_exact(str)


def kinds_of(request):
    for update in request.json()["updates"]:
        yield update["snapshot"]["summary"]["operation"] if "snapshot" in update else update["action"]


@pytest.mark.parametrize("answer", ANSWERS)
def test_every_kind_of_commit_lands_and_is_reported_as_failed(sink, rest, serve, answer):
    gate, denial = serve(forward(rest.url)), Denial(is_commit, ANSWERS[answer])
    sink.configure(catalog={"uri": gate.url})
    commit_in_every_way(sink, gate, denial, may_stop=answer == "400")

    met = {(table_of(request), kind) for request in denial.landed for kind in kinds_of(request)}
    assert met >= set(itertools.product(KINDS, ("add-schema", "remove-snapshots")))
    assert met >= {(kind, "replace") for kind in KINDS if kind != "rewrite"}
    assert met >= {(deletes, "overwrite") for deletes in FORMATS} | {("appended", "append"), ("dead_letters", "append")}
    assert any(table.startswith("shop_public_") and kind == "append" for table, kind in met)


@pytest.mark.parametrize(
    "error", ["ConcurrentModificationException", pytest.param("InvalidInputException", marks=pytest.mark.full)]
)
def test_glue_applies_every_kind_of_commit_and_reports_a_failure(frazil, glue, s3, serve, error):
    glue.empty()
    gate, warehouse = serve(forward(glue.url), glue.strictly), f"s3://{BUCKET}/glue{secrets.token_hex(4)}"
    properties = glue.properties(gate.url) | s3.properties()
    frazil.warehouse = None
    frazil.configure(catalog={"type": "glue", "warehouse": warehouse, "properties": properties})
    sink = RemoteSink(frazil, s3, GlueCatalog("glue", **glue.properties(), **s3.properties()))
    denial = Denial(lambda request: operation(request) == "UpdateTable", glue_error(error))
    commit_in_every_way(sink, gate, denial, may_stop=error == "InvalidInputException")
    assert denial.landed


def location_of(request):
    return f"s3:/{unquote(request.path)}"


@pytest.mark.parametrize("suffix", [".parquet", ".avro"], ids=["data file", "manifest"])
def test_a_passing_store_error_does_not_cost_the_key_index(site, suffix):
    store = site.gate_the_store()
    site.frazil.configure(maintenance={"compact": False})
    source, worker = site.add_source(partitions=1), site.add_worker()
    site.advance()
    site.advance()
    table = source.load()
    old_files = {entry.data_file.file_path for entry in live_entries(table)}

    def is_upload(request):
        location = location_of(request)
        return request.method == "PUT" and location.startswith(f"{table.location()}/") and location.endswith(suffix)

    store.log.clear()
    store.layers.append(always(is_upload, s3_error(503, "SlowDown")))
    source.change()
    # The store's client first retries by itself.
    site.wait_until(lambda: worker.health(source)[1], "the error to reach the table", load=False)
    store.layers.clear()
    site.advance()
    assert not {location_of(request) for request in store.requests() if request.method == "GET"} & old_files
    site.finish()


@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_a_type_rewrite_ends_while_another_worker_keeps_appending(sink, s3, serve, tmp_path, mode):
    source, name = Table({"v": INT}), "shop_public.items"
    sink.configure(defaults={"mode": mode}, maintenance={"compact": False})
    sink.feed([source.insert(id=id, v=id) for id in range(100)])
    [oldest] = [entry.data_file.file_path for entry in live_entries(sink.table())]
    ids, appended, done = itertools.count(101), [], threading.Event()

    def append(other):
        while not done.is_set():
            id = next(ids)
            # This worker does not know the new type, and may stop once the table has it.
            other.frazil.run("--from-file", other.write(source.insert(id=id, v=id, partition=1)), status=None)
            appended.append(id)

    def read_slowly(request, onward):
        """Whoever reads the oldest file loses the race, so a rewrite that starts over never ends."""
        if request.method == "GET" and location_of(request) == oldest:
            count = len(appended)
            wait_until(lambda: len(appended) > count + 1 or done.is_set(), "the other worker", pause=0.02)
        return onward(request)

    with Frazil(tmp_path / "other") as frazil, concurrent.futures.ThreadPoolExecutor(1) as pool:
        frazil.warehouse = None
        other = RemoteSink(frazil.configure(**sink.frazil.settings), s3, sink.catalog)
        # Its expiry removes the snapshots that would show a slow commit to have lost.
        other.configure(history={"min_age": "0s", "max_snapshots": 1})
        sink.configure(catalog={"properties": s3.address(serve(s3.as_owner, read_slowly).url)})
        sink.set(column_types={"v": "string"})
        dump = sink.write(source.insert(id=100, v=100))
        appending = pool.submit(append, other)
        try:
            sink.frazil.run("--from-file", dump, timeout=90)
        finally:
            done.set()
        appending.result()

    assert sink.types(name)["v"] == "string"
    sink.frazil.run("--from-file", other.dump)
    assert sink.column("v") == {id: str(id) for id in [*range(101), *appended]}
    sink.assert_every_file_exists()
