"""How far a table is behind its source, and the troubles in Kafka that leave it without lag."""

import time

import pytest

from bed.api import Worker
from bed.jobs.connector import Connector
from bed.jobs.feed import follow
from bed.jobs.troubles import delete_topic, open_transaction
from bed.process import wait_until

HOUR = 3600
GAUGE = "frazil_table_staleness_seconds"


@pytest.fixture
def connector(kafka, frazil):
    connector = Connector(kafka)
    follow(frazil, kafka, connector.prefix, topics=[connector.topic])
    return connector


def status(frazil, connector):
    return frazil.tables().get(connector.table, {})


def wait_for_state(worker, frazil, connector, state):
    """Returns the table's status. It must come within the 30 seconds that are promised."""
    return worker.process.wait_until(
        lambda: (now := status(frazil, connector)).get("state") == state and now, f"the table to be {state}", 30
    )


def test_status_takes_the_staleness_from_source_times_and_heartbeats(connector, frazil):
    def assert_staleness(seconds):
        assert seconds <= status(frazil, connector)["staleness_seconds"] + 1 < seconds + 60

    connector.insert(age=2 * HOUR, sent_ago=2 * HOUR)
    frazil.run("--until-idle")
    # Without heartbeats nothing shows that the connector has run since its last change.
    assert_staleness(2 * HOUR)
    assert connector.table in frazil.call("status", "--max-staleness", "1m", status=1).stderr

    connector.beat()
    frazil.call("status", "--max-staleness", "1m")

    # A heartbeat makes up neither for a record that waits, nor for a connector that is behind.
    connector.insert(age=HOUR)
    connector.beat()
    assert_staleness(HOUR)
    frazil.run("--until-idle")
    assert_staleness(HOUR)

    del frazil.settings["kafka"]
    frazil.configure()
    assert status(frazil, connector)["staleness_seconds"] is None
    assert "unknown" in frazil.call("status", "--max-staleness", "9h", status=1).stderr


def test_a_quiet_table_is_fresh_until_its_connector_stops_and_stuck_once_its_topic_is_deleted(kafka, connector, frazil):
    def staleness():
        return worker.metric(GAUGE, table=connector.table)

    connector.insert(age=HOUR, sent_ago=HOUR)
    with Worker(frazil, "run") as worker:
        with connector.beating():
            worker.process.wait_until(lambda: staleness() in (0, 1, 2), "the table to be fresh", 30)
        worker.process.wait_until(lambda: 4 <= staleness() < HOUR, "the table to grow stale", 30)

        delete_topic(kafka, connector.topic)
        stuck = wait_for_state(worker, frazil, connector, "stuck")
        assert f"topic {connector.topic} was deleted" in stuck["last_error"]
        assert stuck["staleness_seconds"] is None
        assert worker.metric("frazil_table_state", table=connector.table, state="stuck") == 1
        assert staleness() >= 4
        assert worker.process.stop(timeout=30) == 0


def test_transaction_markers_are_no_records_that_wait(kafka, connector, frazil):
    with open_transaction(kafka, connector.topic, [connector.record(age=HOUR)]):
        pass
    wait_until(lambda: kafka.end_offsets(connector.topic) == {0: 2}, "the transaction marker")
    frazil.run("--until-idle")
    assert HOUR <= status(frazil, connector)["staleness_seconds"] + 1 < HOUR + 60


@pytest.mark.full
def test_an_open_transaction_makes_the_table_stuck_and_stale_until_it_ends(kafka, connector, frazil):
    connector.insert()
    with Worker(frazil, "run") as worker, connector.beating():
        worker.wait_for_metric("frazil_table_rows", 1, table=connector.table)
        with open_transaction(kafka, connector.topic, [connector.record()]):
            opened = time.monotonic()
            connector.insert()
            stuck = wait_for_state(worker, frazil, connector, "stuck")
            assert time.monotonic() - opened > 10
            assert "open transaction" in stuck["last_error"]
            assert "offset 1 " in stuck["last_error"]
            assert stuck["staleness_seconds"] >= 10
        wait_for_state(worker, frazil, connector, "running")
        worker.wait_for_metric("frazil_table_rows", 3, table=connector.table)
        frazil.call("status", "--max-staleness", "10s")
