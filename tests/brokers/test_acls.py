"""Frazil needs no consumer group but the one that the user named."""

import pytest

from bed import readers
from bed.api import Worker, sink_config
from bed.jobs.feed import Feed
from bed.jobs.sink import assert_mentions
from bed.process import wait_until
from bed.servers.acl_kafka import AclKafka
from bed.sources.orders import Orders, assert_same_rows


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with AclKafka(tmp_path_factory.mktemp("acl-kafka")) as server:
        yield server


@pytest.fixture
def feed(broker, frazil):
    """Frazil may read its topic, and has no group yet."""
    feed = Feed(broker, frazil, partitions=1)
    frazil.configure(kafka=broker.login)
    broker.allow("topic", feed.topic, "read")
    return feed


def test_a_partition_that_ends_in_aborted_records(broker, feed, frazil):
    """No record shows that the end was reached, so Frazil asks through another consumer."""
    broker.allow("group", feed.group, "read")
    feed.send(feed.orders.snapshot(10))
    producer = broker.producer({"transactional.id": feed.group})
    producer.init_transactions()
    producer.begin_transaction()
    feed.send(Orders().snapshot(5), producer=producer)
    producer.abort_transaction()
    wait_until(lambda: feed.ends() == {0: 16}, "the transaction marker")

    denied = broker.denied_groups()
    frazil.call("check")
    frazil.run("--until-idle")
    assert feed.stored() == feed.ends()
    assert_same_rows(readers.read_pyiceberg(frazil.location(feed.table)), feed.orders.table())
    assert broker.denied_groups() == denied


def test_a_group_that_is_not_allowed_is_named_with_its_setting(broker, feed, frazil):
    feed.change(10)
    worker = frazil.start()
    worker.wait_until(lambda: "authoriz" in worker.output().lower(), "a report of the refusal", 20)
    assert_mentions(worker.output(), "Kafka", feed.group, "`name`")


def test_check_finds_a_group_that_is_not_allowed(feed, frazil):
    feed.change(10)
    done = frazil.call("check", status=None)
    assert done.returncode in (1, 2), done.stdout
    assert_mentions(done.stdout + done.stderr, feed.group, "`name`")


@pytest.mark.full
def test_serve_needs_only_the_groups_of_its_connectors(broker, frazil):
    topic = broker.create_topic("clicks")
    broker.send(topic, [(None, b'{"number": 1}')])
    broker.allow("topic", topic, "read")
    broker.allow("topic", "connectors", "create", "read", "write", "describe_configs")
    broker.allow("group", "clicks", "read")
    frazil.configure(kafka=broker.login, api={"config_topic": "connectors", "allow_files": [frazil.warehouse]})
    config = sink_config(topic, "web.clicks", frazil.warehouse)

    with Worker(frazil, "serve") as first:
        first.wait_for_answer("/health")
        first.call("PUT", "/connectors/clicks/config", config)
        first.process.wait_until(lambda: "allow Describe" in first.process.output(), "a word on the sink's group")
        broker.allow("group", "connect-clicks", "describe")
        first.wait_for_offsets("clicks", {0: 1})
        assert first.process.stop() == 0
    broker.send(topic, [(None, b'{"number": 2}')])
    with Worker(frazil, "serve") as second:
        second.wait_for_states("clicks", "RUNNING", "RUNNING")
        second.wait_for_offsets("clicks", {0: 2})
    assert "authoriz" not in second.process.output().lower(), second.process.output()
