"""Kafka compacts, expires or loses a topic. tests/brokers/test_offsets.py has the cases between two runs."""

import time

import pytest

from bed.jobs.feed import Feed
from bed.process import wait_until
from bed.readers import read_pyiceberg
from bed.sources.orders import Encoder, Orders, assert_same_rows

COMPACTED = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}


def test_until_idle_ends_on_a_compacted_topic_whose_stored_offset_is_in_a_gap(kafka, frazil):
    feed = Feed(kafka, frazil)
    feed.topic = kafka.create_topic(f"{feed.group}.public.compacted", 2, COMPACTED)
    feed.table = f"{feed.group}_public.compacted"
    frazil.configure(kafka={"topics": [feed.topic]})
    producer = kafka.producer({"transactional.id": feed.group})
    producer.init_transactions()

    def transact(events, end):
        producer.begin_transaction()
        feed.send(events, producer=producer, partition=0)
        end()

    def has_gap(offset):
        # Only a segment that a later record has closed is cleaned.
        transact(feed.orders.changes(20), producer.commit_transaction)
        offsets = [message.offset() for message in kafka.read(feed.topic)]
        return len(offsets) < feed.ends()[0] // 2 and offset not in offsets

    def assert_catches_up():
        last = max(message.offset() for message in kafka.read(feed.topic))
        frazil.run("--until-idle")
        assert feed.stored()[0] > last
        assert_same_rows(read_pyiceberg(frazil.location(feed.table)), feed.orders.table())

    transact(feed.orders.snapshot(50), producer.commit_transaction)
    assert_catches_up()
    stored = feed.stored()[0]
    transact(feed.orders.changes(1000), producer.commit_transaction)
    transact(Orders().snapshot(20), producer.abort_transaction)
    wait_until(lambda: has_gap(stored + 1), "Kafka to compact the topic", pause=0.5)
    transact(Orders().snapshot(20), producer.abort_transaction)
    assert_catches_up()

    frazil.warehouse = frazil.directory / "from-the-start"
    assert_catches_up()


def test_silent_partitions_and_trailing_markers_hold_no_running_worker_back(site):
    source = site.add_source(partitions=4)
    site.add_worker()
    site.add_worker()
    site.wait_until(site.is_shared_evenly, "two workers", load=False)
    producer = site.kafka.producer({"transactional.id": site.name})
    producer.init_transactions()

    def transact(events, partition, end):
        producer.begin_transaction()
        site.kafka.send(source.topic, Encoder().records(events), producer, partition=partition)
        end()

    def wait_for_markers():
        # The broker writes a transaction's marker after it has answered.
        site.wait_until(lambda: site.kafka.end_offsets(source.topic) == ends, "the markers", load=False)
        site.wait_until(lambda: source.has_reached(ends), f"offsets {ends}", load=False)

    # Partition 0 falls silent, 1 gets aborted records only, 2 goes on, and 3 stays empty.
    transact(source.orders.snapshot(10), 0, producer.commit_transaction)
    ends = {0: 11, 1: 0, 2: 0, 3: 0}
    for _ in range(3):
        transact(Orders().snapshot(50), 1, producer.abort_transaction)
        transact(source.orders.snapshot(10), 2, producer.commit_transaction)
        ends |= {1: ends[1] + 51, 2: ends[2] + 11}
        wait_for_markers()
        assert_same_rows(source.load().scan().to_arrow(), source.orders.table())


def recreate(site, source):
    site.kafka.admin.delete_topics([source.topic])[source.topic].result()
    site.kafka.create_topic(source.topic)
    # Longer than the old one, so that the stored offset is valid in it.
    site.kafka.send(source.topic, Encoder().records(Orders().snapshot(500)))


def expire(site, source):
    # A fetch that the worker has left with the broker ends empty meanwhile.
    time.sleep(2)
    site.kafka.send(source.topic, Encoder().records(source.orders.snapshot(50)))
    site.kafka.delete_records(source.topic, 0, before=source.ends()[0] + 10)


@pytest.mark.parametrize(
    ("mishap", "frozen", "cause"),
    [(recreate, False, "was recreated"), (recreate, True, "was recreated"), (expire, True, "retention removed")],
    ids=["recreated", "recreated unseen", "expired"],
)
def test_lost_records_stop_that_table_of_a_running_worker_and_name_the_remedy(site, mishap, frozen, cause):
    source, other, worker = site.add_source(partitions=1), site.add_source("other"), site.add_worker()
    site.advance()
    site.sources.remove(source)
    expected = source.orders.table()
    if frozen:
        worker.freeze()
    mishap(site, source)
    worker.thaw()

    site.wait_until(lambda: worker.health(source)[0] == "stopped", "the table to stop")
    for words in (source.topic, cause, "frazil rebuild", "accept_gap"):
        assert words in worker.health(source)[1]
    site.advance()
    assert worker.health(other) == ("running", "")
    assert worker.process.stop() == 1
    other.assert_exact()
    assert_same_rows(source.load().scan().to_arrow(), expected)
