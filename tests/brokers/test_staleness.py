"""How far a table is behind its source, and the troubles in Kafka that leave it without lag."""

import time

import pytest

from bed.api import Worker
from bed.jobs.connector import Connector
from bed.jobs.feed import follow
from bed.jobs.troubles import delete_topic, open_transaction
from bed.process import wait_until
from bed.servers.acl_kafka import AclKafka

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


def wait_until_it_is_stuck(worker, connector):
    def is_stuck():
        return worker.metric("frazil_table_state", table=connector.table, state="stuck") == 1

    worker.process.wait_until(is_stuck, "the worker to say that the table is stuck", 30)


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
        wait_until_it_is_stuck(worker, connector)
        assert staleness() >= 4
        assert worker.process.stop(timeout=30) == 0


@pytest.mark.full
@pytest.mark.parametrize("has_second_topic", [False, True])
def test_a_topic_that_was_deleted_before_the_start_makes_its_table_stuck(kafka, connector, frazil, has_second_topic):
    if has_second_topic:
        second = Connector(kafka, connector.prefix, "more")
        second.insert()
        frazil.configure(tables={connector.table: {"topics": [connector.topic, second.topic], "mode": "append"}})
    connector.insert()
    frazil.run("--until-idle")
    delete_topic(kafka, connector.topic)
    with Worker(frazil, "run") as worker:
        wait_until_it_is_stuck(worker, connector)
        assert f"topic {connector.topic} was deleted" in worker.ask("GET", "/readyz").body.decode()
    assert status(frazil, connector)["state"] == "stuck"
    assert connector.table in frazil.call("status", "--max-staleness", "9h", status=1).stderr


@pytest.mark.full
def test_avro_records_show_a_connector_that_is_behind(connector, frazil, registry):
    connector.registry = registry
    frazil.configure(schema_registry={"url": registry.url})
    connector.insert(age=2 * HOUR)
    connector.beat()
    frazil.run("--until-idle")
    assert status(frazil, connector)["staleness_seconds"] >= 2 * HOUR - 1

    connector.insert(age=HOUR)
    assert HOUR - 1 <= status(frazil, connector)["staleness_seconds"] < HOUR + 60

    del frazil.settings["schema_registry"]
    frazil.configure()
    refusal = frazil.call("status", "--max-staleness", "9h", status=1).stderr
    assert "--schema-registry" in refusal
    assert f"{connector.table} (unknown)" in refusal


@pytest.mark.full
@pytest.mark.parametrize("is_avro", [False, True])
def test_a_source_time_in_the_future_hides_no_connector_that_has_stopped(connector, frazil, registry, is_avro):
    connector.registry = registry if is_avro else None
    frazil.configure(schema_registry={"url": registry.url})
    connector.insert(age=-2 * HOUR, sent_ago=HOUR)
    frazil.run("--until-idle")
    assert HOUR - 1 <= status(frazil, connector)["staleness_seconds"] < HOUR + 60


@pytest.mark.full
def test_a_quiet_table_is_as_stale_as_its_connector_is_behind_in_another(kafka, connector, frazil):
    busy = Connector(kafka, connector.prefix, "busy")
    frazil.configure(kafka={"topics": [connector.topic, busy.topic]})
    connector.insert(age=2 * HOUR, sent_ago=2 * HOUR)
    busy.insert(age=HOUR)
    connector.beat()
    frazil.run("--until-idle")
    assert HOUR - 1 <= status(frazil, connector)["staleness_seconds"] < HOUR + 60


@pytest.mark.full
@pytest.mark.parametrize("shares_the_table", [False, True])
def test_a_topic_that_was_taken_out_of_the_settings_makes_nothing_stale(kafka, connector, frazil, shares_the_table):
    def read(*topics):
        tables = {connector.table: {"topics": topics, "mode": "append"}} if shares_the_table else {}
        frazil.configure(kafka={"topics": topics}, tables=tables)

    old = Connector(kafka)
    old.insert(age=HOUR, sent_ago=HOUR)
    connector.insert()
    read(connector.topic, old.topic)
    frazil.run("--until-idle")
    frazil.call("status", "--max-staleness", "10m", status=1)
    read(connector.topic)
    frazil.call("status", "--max-staleness", "10m")

    frazil.settings.pop("tables")
    frazil.configure(kafka={"topics": [Connector(kafka).topic]})
    assert "no tables that these settings feed" in frazil.call("status", "--max-staleness", "9h", status=1).stderr


@pytest.mark.full
def test_a_topic_that_is_made_again_stops_its_table_which_is_not_said_to_work(kafka, connector, frazil):
    connector.insert()
    with Worker(frazil, "run") as worker:
        worker.process.wait_until(lambda: status(frazil, connector).get("offsets"), "the table")
        delete_topic(kafka, connector.topic)
        wait_until_it_is_stuck(worker, connector)
        kafka.create_topic(connector.topic)
        worker.process.wait_until(lambda: "stopped:" in worker.process.output(), "the table to stop", 30)
        assert "working again" not in worker.process.output()


@pytest.mark.full
def test_a_listed_topic_whose_records_have_no_table_is_not_fresh(kafka, connector, frazil):
    connector.insert()
    frazil.run("--until-idle")
    new = Connector(kafka, connector.prefix, "new")
    frazil.configure(kafka={"topics": [connector.topic, new.topic]})
    frazil.call("status", "--max-staleness", "9h")
    new.insert()
    assert new.topic in frazil.call("status", "--max-staleness", "9h", status=1).stderr


@pytest.mark.full
def test_heartbeats_that_acls_hide_or_refuse_count_as_none(frazil, tmp_path):
    with AclKafka(tmp_path / "kafka") as broker:
        connector = Connector(broker)
        heartbeats = f"__debezium-heartbeat.{connector.prefix}"
        follow(frazil, broker, connector.prefix, topics=[connector.topic])
        frazil.configure(kafka=broker.login)
        broker.allow("topic", connector.topic, "read")
        broker.allow("group", connector.prefix, "read")
        connector.insert(age=HOUR, sent_ago=HOUR)
        connector.beat()
        frazil.run("--until-idle")
        assert status(frazil, connector)["staleness_seconds"] >= HOUR - 1

        broker.allow("topic", heartbeats, "describe")
        with Worker(frazil, "run") as worker:
            worker.wait_for_answer("/readyz")
            worker.process.wait_until(lambda: worker.metric(GAUGE, table=connector.table), "a staleness", 30)
            assert worker.metric(GAUGE, table=connector.table) >= HOUR - 1
            assert f"may not read topic {heartbeats}" in worker.process.output()

        broker.allow("topic", heartbeats, "read")
        connector.beat()
        frazil.call("status", "--max-staleness", "1m")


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
