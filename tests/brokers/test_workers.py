"""Workers that are killed, stopped, and run side by side."""

import json
import signal

import pytest

from bed import readers
from bed.frazil import FORMATS
from bed.jobs.feed import kill_after_progress
from bed.sources.orders import assert_same_rows


def assert_each_snapshot_is_a_fold(java, location, feed):
    events = feed.events()
    for snapshot in readers.load(location).snapshots():
        cut = json.loads(snapshot.summary["frazil.state"])["offsets"].get(feed.topic, {})
        latest = {
            (envelope["after"] or envelope["before"])["id"]: envelope["after"]
            for partition, offset, envelope in events
            if offset < cut.get(str(partition), 0)
        }
        expected = sorted((row["id"], row["sku"]) for row in latest.values() if row)
        got = sorted((row["id"], row["sku"]) for row in java.read(location, snapshot.snapshot_id).to_pylist())
        assert got == expected, f"snapshot {snapshot.snapshot_id}, cut at {cut}"


@pytest.mark.parametrize("deletes", FORMATS)
def test_each_snapshot_is_the_fold_up_to_its_cut_despite_kills(feed, frazil, java, deletes):
    frazil.configure(defaults={"deletes": deletes})
    feed.send(feed.orders.snapshot(300))
    for _ in range(3):
        kill_after_progress(frazil, meanwhile=lambda: feed.change(40))
    frazil.run("--until-idle")

    location = frazil.location(feed.table)
    assert_same_rows(java.read(location), feed.orders.table())
    assert_each_snapshot_is_a_fold(java, location, feed)


def test_append_mode_stores_each_event_once_despite_kills(feed, frazil):
    frazil.configure(defaults={"mode": "append", "metadata_columns": ["partition", "offset"]})
    for _ in range(4):
        kill_after_progress(frazil, meanwhile=lambda: feed.change(100))
    frazil.run("--until-idle")

    rows = readers.read_pyiceberg(frazil.location(feed.table)).to_pylist()
    got = sorted((row["_partition"], row["_offset"], row["_op"]) for row in rows)
    assert got == sorted((partition, offset, envelope["op"]) for partition, offset, envelope in feed.events())
    assert frazil.tables()[feed.table]["changelog"] is None


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
def test_a_signal_flushes_what_is_buffered(kafka, feed, frazil, sent):
    filler = kafka.create_topic(f"{feed.group}.filler")
    frazil.configure(kafka={"topics": [feed.topic, filler]}, commit={"interval": "1h", "size": "256KiB"})
    feed.change(30)
    worker = frazil.start()
    # Only size can cause a commit here. Two commits of another table show that the orders were fetched long ago.
    for sent_before in (0, 1000):
        kafka.send(filler, [(None, json.dumps({"text": f"{number:01000}"}).encode()) for number in range(1000)])
        worker.wait_until(lambda n=sent_before: frazil.offsets(filler, filler).get(0, 0) > n, "a commit by size")
    assert feed.stored() == {}

    assert worker.stop(sent) == 0, worker.output()
    assert_same_rows(readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table())
    assert feed.ends().items() <= kafka.group_offsets(feed.group, feed.topic).items()


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_two_workers_share_a_topic_and_one_takes_over(kafka, feed, frazil, java, protocol):
    frazil.configure(kafka={"group_protocol": protocol})
    if protocol == "consumer":
        # Under this protocol the broker decides how long a session lasts.
        del frazil.settings["kafka"]["properties"]
        frazil.configure()

    def shared():
        feed.change(20)
        members = kafka.assignments(feed.group)
        return len(members) == 2 and all(members) and sum(map(len, members)) == 3

    feed.send(feed.orders.snapshot(300))
    first = frazil.start("--state-dir", "first")
    feed.wait_for_table(first)
    second = frazil.start("--state-dir", "second")
    second.wait_until(shared, "a share of the partitions")
    feed.change(200)
    feed.wait_for_table(first)
    assert_same_rows(java.read(frazil.location(feed.table)), feed.orders.table())

    feed.change(200)
    first.kill()
    feed.change(200)
    feed.wait_for_table(second)
    assert second.stop() == 0, second.output()
    assert_same_rows(java.read(frazil.location(feed.table)), feed.orders.table())
    assert_each_snapshot_is_a_fold(java, frazil.location(feed.table), feed)


def test_workers_that_both_own_a_table_keep_it_exact(feed, frazil, java):
    feed.send(feed.orders.snapshot(300))
    workers = [frazil.start("--set", f"name={feed.group}{n}", "--state-dir", f"state{n}") for n in range(2)]
    for _ in range(5):
        feed.change(100)
        for worker in workers:
            feed.wait_for_table(worker)
    for worker in workers:
        assert worker.stop() == 0, worker.output()

    assert_same_rows(java.read(frazil.location(feed.table)), feed.orders.table())
    assert_each_snapshot_is_a_fold(java, frazil.location(feed.table), feed)
