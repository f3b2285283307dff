"""Dead letters stay while some table may lack their changes, even one that does not exist yet."""

import json
import os
import pty
import subprocess
import time

import pytest

from bed import readers
from bed.jobs.feed import Feed
from bed.jobs.troubles import delete_topic
from bed.process import wait_until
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
    worker.wait_for_metric("frazil_table_state", 1, table=NEW, state="paused")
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


@pytest.fixture
def read(feed, frazil, lacking):
    """Sends inserts, and runs to their end. With `bad`, they become letters."""

    def read(count, bad=False, to=feed):
        to.send(to.orders.inserts(count))
        lacking.update(["all"] * bad)
        frazil.run("--until-idle")
        lacking.clear()

    return read


def test_dropping_a_routed_table_keeps_letters_that_may_name_another(frazil, read):
    frazil.configure(routing={"field": "customer_id", "table": "shop.c_{value}"}, defaults={"mode": "append"})
    read(1)
    read(2, bad=True)
    [table] = frazil.tables()
    frazil.call("drop", table, "--yes")
    assert letter_count(frazil) == 2


def test_drop_keeps_the_letters_of_a_table_that_was_created_while_it_asked(feed, frazil, read):
    frazil.configure(tables={OLD: {"topics": [feed.topic]}})
    read(5)
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(frazil.command("drop", OLD), stdin=terminal, stdout=terminal, stderr=terminal) as drop:
        try:
            printed = b""
            while b"[y/N]" not in printed:
                printed += os.read(keyboard, 4096)
            del frazil.settings["tables"]
            frazil.configure(tables={NEW: {"topics": [feed.topic]}})
            feed.encoder = Encoder()
            read(2, bad=True)
        finally:
            os.write(keyboard, b"y\n")
        assert drop.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)
    assert letter_count(frazil) == 5


def test_the_records_of_a_recreated_topic_are_not_taken_for_the_letters(feed, frazil, kafka, read):
    frazil.configure(defaults={"accept_gap": True})
    read(2)
    read(3, bad=True)
    delete_topic(kafka, feed.topic)
    wait_until(lambda: feed.topic not in kafka.admin.list_topics(timeout=10).topics, "the topic to be gone")
    kafka.create_topic(feed.topic, 3)
    feed.send(feed.orders.inserts(40), producer=kafka.producer())
    frazil.run("--until-idle")
    assert "recreated" in frazil.call("dead-letters", "replay", status=1).stdout
    assert letter_count(frazil) == 3


def test_a_table_that_was_given_up_with_its_topic_keeps_no_other_from_its_replay(feed, frazil, kafka, read):
    gone = Feed(kafka, frazil)
    gone.encoder = feed.encoder
    frazil.configure(kafka={"topics": [feed.topic]}, tables={"a.gone": {"topics": [gone.topic]}})
    for own in (feed, gone):
        read(2, to=own)
        read(1, bad=True, to=own)
    del frazil.settings["tables"]
    frazil.configure()
    delete_topic(kafka, gone.topic)
    assert "a.gone" in frazil.call("dead-letters", "replay", status=1).stdout
    assert_same_rows(readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table())
