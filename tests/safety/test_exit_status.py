"""A command exits with 0 only if it did all that it was asked."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed.jobs.feed import Feed
from bed.jobs.sink import ITEMS, assert_mentions
from bed.servers.web import Response, Server, answer
from bed.stream.debezium import Table
from bed.stream.dump import Record
from bed.stream.encoding import Converter
from bed.stream.schemas import INT

TOPIC = "shop.public.items"
OTHER = "shop_public.other"


def local(location):
    return Path(location.removeprefix("file://"))


def block_delta_log(frazil, table):
    """Puts a file in the place of Delta Lake's log, and returns it."""
    obstacle = local(frazil.location(table)).parents[1] / "_delta_log"
    shutil.rmtree(obstacle)
    obstacle.write_text("not a directory")
    return obstacle


@pytest.mark.parametrize("command", ["run", "maintain", "rebuild"])
def test_failed_publishing_fails_the_command(sink, command):
    sink.set(deletes="rewrite", publish=["delta"])
    sink.feed(Table().read(id=1, v="a", snapshot="last"))
    obstacle = block_delta_log(sink.frazil, ITEMS)
    dump = ["--from-file", sink.dump]
    arguments = {"run": dump, "maintain": [], "rebuild": [ITEMS, *dump]}[command]
    assert_mentions(sink.frazil.call(command, *arguments, status=1).stderr, ITEMS, "Delta Lake")
    assert sink.column("v") == {1: "a"}
    obstacle.unlink()
    sink.frazil.call(command, *arguments)


def test_a_worker_that_ends_while_publishing_fails_says_so(kafka, frazil):
    feed = Feed(kafka, frazil)
    frazil.configure(tables={feed.table: {"deletes": "rewrite", "publish": ["delta"]}})
    feed.send(feed.orders.snapshot(5))
    frazil.run("--until-idle")
    block_delta_log(frazil, feed.table)
    feed.send(feed.orders.snapshot(5))
    worker = frazil.start()
    feed.wait_for_table(worker)
    assert worker.stop() == 1, worker.output()


def test_failed_mirroring_fails_a_run_and_maintain(sink):
    uri = f"sqlite:///{sink.frazil.directory}/second.db"
    second = SqlCatalog("second", uri=uri, warehouse=(sink.frazil.directory / "second").as_uri())
    second.create_namespace("shop_public")
    second.create_table(ITEMS, pa.schema({"id": pa.int32()}))
    sink.configure(mirror_catalogs={"second": {"uri": uri, "name": "second"}})
    assert "is another table" in sink.feed(Table().insert(id=1, v="a"), status=1)
    assert "is another table" in sink.frazil.call("maintain", status=1).stderr
    assert sink.column("v") == {1: "a"}


def test_failed_final_maintenance_fails_the_run(sink):
    sink.set(mode="append", maintenance={"compact": False})
    for number in range(8):
        sink.feed(Record(TOPIC, None, {"id": number}))
    for task in sink.table().scan().plan_files():
        local(task.file.file_path).write_bytes(bytes(task.file.file_size_in_bytes))
    sink.set(maintenance={"compact": True})
    assert_mentions(sink.feed(Record(TOPIC, None, {"id": 8}), status=1), ITEMS, "maintenance")
    assert sink.offsets() == {0: 9}


def stop_items(sink, after_a_row=True):
    items = Table({"qty": INT})
    sink.write([items.insert(id=1)] * after_a_row)
    sink.feed(items.insert(id=2, qty="many"), Table(name="other").insert(id=1), status=1)


@pytest.mark.parametrize("created", [True, False], ids=["created", "not created"])
def test_status_fails_while_a_table_is_stopped_and_prints_in_full(sink, created):
    stop_items(sink, created)
    assert_mentions(sink.frazil.call("status", status=1).stdout, ITEMS, OTHER, "qty")
    printed = json.loads(sink.frazil.call("status", "--json", status=1).stdout)
    assert [table["name"] for table in printed["tables"]] == [ITEMS] * created + [OTHER]
    assert printed["tables" if created else "not_created"][0]["state"] == "stopped"

    sink.configure(errors={"tolerance": "all"})
    sink.feed()
    assert json.loads(sink.frazil.call("status", "--json").stdout)["unloadable"] == []


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: path.write_text("{")], ids=["missing", "damaged"])
def test_status_and_maintain_fail_on_a_table_that_cannot_be_loaded(sink, mishap):
    sink.feed(Table().insert(id=1))
    mishap(local(sink.locations()[ITEMS]))
    done = sink.frazil.call("status", status=1)
    assert ITEMS in done.stdout + done.stderr
    assert "No tables yet" not in done.stdout

    sink.frazil.run("--from-file", sink.write(Table(name="other").insert(id=1)), "--topics", "shop.public.other")
    printed = json.loads(sink.frazil.call("status", "--json", status=1).stdout)
    assert [table["name"] for table in printed["tables"]] == [OTHER]
    assert [(entry["table"], bool(entry["error"])) for entry in printed["unloadable"]] == [(ITEMS, True)]
    done = sink.frazil.call("maintain", status=1)
    assert ITEMS in done.stderr
    assert OTHER in done.stdout


def test_status_only_warns_of_a_strangers_table_that_it_may_not_read(frazil):
    routes = {
        "/v1/config": {"defaults": {}, "overrides": {}},
        "/v1/namespaces": {"namespaces": [["finance"]]},
        "/v1/namespaces/finance/tables": {"identifiers": [{"namespace": ["finance"], "name": "salaries"}]},
    }

    def handle(request):
        if "parent" in request.query:
            return answer(200, {"namespaces": []})
        return answer(200, routes[request.path]) if request.path in routes else answer(403, {})

    with Server(handle) as catalog:
        frazil.warehouse = None
        frazil.configure(catalog={"type": "rest", "uri": catalog.url})
        assert "finance.salaries" in frazil.call("status").stderr


def status_without_a_reader(frazil, *arguments):
    """As when `head` has had enough."""
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        return subprocess.run(frazil.command(*arguments), stdout=pipe, timeout=300).returncode


def test_a_closed_output_hides_no_difference_that_verify_finds(sink):
    sink.feed(Table().insert(id=1, v="a"))
    catalog = SqlCatalog("frazil", uri=f"sqlite:///{sink.frazil.warehouse}/catalog.db")
    catalog.load_table(ITEMS).delete("id = 1")
    assert status_without_a_reader(sink.frazil, "verify", ITEMS, "--against-kafka", "--from-file", sink.dump) == 1


def test_a_closed_output_turns_no_failure_into_success(sink):
    stop_items(sink)
    for arguments in (["status"], ["status", "--json"]):
        assert status_without_a_reader(sink.frazil, *arguments) == 1
    assert status_without_a_reader(sink.frazil, "scan", ITEMS) == 0


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--topics", f"{TOPIC},shop.public.itmes"], "shop.public.itmes"),
        (["--set", "kafka.topics=shop.public.itmes"], "shop.public.itmes"),
        (["--topics-regex", "items"], "topics_regex"),
    ],
    ids=["one of two", "the only one", "a pattern"],
)
def test_a_topic_that_the_dump_lacks_is_a_mistake(sink, flags, named):
    assert named in sink.frazil.run("--from-file", sink.write(Table().insert(id=1)), *flags, status=2).stderr
    assert not list(sink.frazil.directory.rglob("*.parquet"))


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT], ids=lambda sent: sent.name)
def test_a_signal_fails_a_run_that_has_not_reached_the_end_of_its_dump(sink, registry, sent):
    sink.configure(schema_registry={"url": registry.url})
    sink.convert, registry.outage = Converter(registry), 503
    worker = sink.frazil.start("--from-file", sink.write(Table().insert(id=1, v="a")))
    worker.wait_until(lambda: registry.requests, "a request for the schema")
    assert worker.stop(sent) == 1, worker.output()
    registry.outage = None
    sink.feed()
    assert sink.column("v") == {1: "a"}


@pytest.mark.parametrize(("flags", "status"), [(["--until-idle"], 1), ([], 0)], ids=["meant to end", "endless"])
def test_a_signal_before_the_first_record_fails_only_a_run_that_is_meant_to_end(kafka, frazil, flags, status):
    Feed(kafka, frazil).change(5)
    with Server(lambda _: Response(503)) as catalog:
        frazil.warehouse = None
        worker = frazil.configure(catalog={"type": "rest", "uri": catalog.url}).start(*flags)
        worker.wait_until(catalog.requests, "a request to the catalog")
        assert worker.stop() == status, worker.output()


class Held(Feed):
    """A table of five rows. An open transaction in its topic holds back its own record and the 2,000 after it."""

    def __init__(self, kafka, frazil):
        super().__init__(kafka, frazil, 1)
        self.send(self.orders.snapshot(5))
        frazil.run("--until-idle")
        self.transaction = kafka.producer({"transactional.id": self.group, "transaction.timeout.ms": 600_000})
        self.transaction.init_transactions()
        self.transaction.begin_transaction()
        self.send(self.orders.snapshot(1), producer=self.transaction)
        self.send(self.orders.snapshot(2000))


@pytest.fixture
def held(kafka, frazil):
    return Held(kafka, frazil)


def test_until_idle_is_not_caught_up_behind_an_open_transaction(held, frazil):
    log = frazil.run("--until-idle", status=1).stderr
    assert_mentions(log, "open transaction", held.topic)
    assert "caught up" not in log
    held.transaction.commit_transaction()
    assert "caught up" in frazil.run("--until-idle").stderr
    assert frazil.tables()[held.table]["rows"] == 2006


def test_until_idle_waits_for_a_transaction_that_ends_soon(held, frazil):
    worker = frazil.start("--until-idle")
    worker.wait_until(lambda: "reading 1 topics" in worker.output(), "the start")
    time.sleep(2)
    held.transaction.commit_transaction()
    assert worker.wait() == 0, worker.output()
    assert frazil.tables()[held.table]["rows"] == 2006


def test_verify_does_not_agree_behind_an_open_transaction(held, frazil):
    done = frazil.call("verify", held.table, "--against-kafka", status=1)
    assert "open transaction" in done.stdout + done.stderr
    assert "agrees with its topic" not in done.stdout + done.stderr


def test_rebuild_fails_behind_an_open_transaction(held, frazil):
    assert "open transaction" in frazil.call("rebuild", held.table, status=1).stderr
    assert frazil.tables()[held.table]["rows"] == 5
