"""Dead letters beside a running worker, above all those of a table that has had no good record, and does not exist."""

import json
import time

import pytest

from bed import readers
from bed.sources.orders import Encoder, assert_same_rows

pytestmark = pytest.mark.full

OLD, NEW = "shop.old", "shop.new"
ROWS = 20


@pytest.fixture
def lacking(feed, frazil, registry):
    """The registry denies every schema while this set is not empty."""
    frazil.configure(errors={"tolerance": "all"}, schema_registry={"url": registry.url})
    feed.encoder = Encoder("avro", registry)
    denies, answer = set(), registry.answer
    registry.answer = lambda *request: (404, {"error_code": 40403}) if denies else answer(*request)
    return denies


def wait_for_end(worker, frazil, feed, table):
    worker.process.wait_until(lambda: frazil.offsets(table, feed.topic) == feed.ends(), f"{table} to catch up")


def letter_count(frazil):
    listed = json.loads(frazil.call("dead-letters", "list", "--json").stdout)
    return sum(group["count"] for group in listed["dead_letters"])


@pytest.fixture
def worker(feed, frazil, lacking, start):
    """It runs NEW, for which every record so far was bad. OLD has them all, and does not run."""
    feed.send(feed.orders.snapshot(ROWS))
    frazil.configure(tables={OLD: {"topics": [feed.topic]}})
    frazil.run("--until-idle")
    del frazil.settings["tables"]
    frazil.configure(tables={NEW: {"topics": [feed.topic]}})
    lacking.add("all")
    worker = start("run")
    worker.wait_for_metric("frazil_dead_letters_total", ROWS, table=NEW)
    lacking.clear()
    return worker


@pytest.mark.parametrize("command", [("dead-letters", "replay"), ("rebuild", OLD), ("drop", OLD, "--yes")])
def test_no_command_removes_the_letters_of_a_table_that_does_not_exist_yet(frazil, worker, command):
    frazil.call(*command, status=1 if "replay" in command else 0)
    assert letter_count(frazil) == ROWS


def test_a_table_is_not_created_past_letters_that_a_command_with_other_settings_has_removed(
    feed, frazil, worker, tmp_path
):
    other = tmp_path / "other.toml"
    other.write_text((frazil.directory / "frazil.toml").read_text().replace(NEW, OLD))
    frazil.call("dead-letters", "replay", "--config", other)
    assert letter_count(frazil) == 0
    feed.encoder = Encoder()
    feed.send(feed.orders.inserts(5))
    wait_for_end(worker, frazil, feed, NEW)
    assert_same_rows(readers.read_pyiceberg(frazil.location(NEW)), feed.orders.table())


def test_the_remedy_for_a_table_that_has_had_only_bad_records_works(feed, frazil, worker):
    assert feed.topic in frazil.call("dead-letters", "list", NEW).stdout
    assert "pause and resume the table" in frazil.call("dead-letters", "replay", NEW, status=1).stdout
    worker.call("PUT", f"/tables/{NEW}/pause")
    worker.process.wait_until(lambda: "is paused" in worker.process.output(), "the pause")
    worker.call("PUT", f"/tables/{NEW}/resume")
    wait_for_end(worker, frazil, feed, NEW)
    frazil.call("dead-letters", "replay")
    assert letter_count(frazil) == 0
    assert_same_rows(readers.read_pyiceberg(frazil.location(NEW)), feed.orders.table())


def test_a_schema_that_the_registry_has_again_is_found_within_a_second(feed, frazil, worker):
    time.sleep(1)
    feed.send(feed.orders.inserts(3))
    wait_for_end(worker, frazil, feed, NEW)
    assert letter_count(frazil) == ROWS
