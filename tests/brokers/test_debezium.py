"""The whole chain: PostgreSQL, Debezium on Kafka Connect, Kafka, and a Frazil that keeps being killed."""

import contextlib
import shutil

import pytest

from bed import readers
from bed.frazil import FORMATS
from bed.jobs.feed import follow, kill_after_progress
from bed.process import wait_until
from bed.servers.connect import Connect
from bed.servers.relay import Relay
from bed.sources.workload import Workload

PARTITIONS = 3
TABLES = {f"items_{deletes}": deletes for deletes in FORMATS}


@pytest.fixture(scope="module")
def connect(tmp_path_factory, kafka):
    with Connect(tmp_path_factory.mktemp("connect"), kafka) as worker:
        yield worker


def wait_for_topics(kafka, topics):
    wait_until(lambda: set(topics) <= set(kafka.admin.list_topics(timeout=60).topics), f"the topics {topics}")


def wait_for_debezium(kafka, postgres, database):
    """Debezium reads the log in order, so the topic of a table made last appears after every earlier change."""
    with postgres.connect(database) as connection:
        connection.execute("CREATE TABLE marker (id int PRIMARY KEY); INSERT INTO marker VALUES (1)")
    wait_for_topics(kafka, [f"{database}.public.marker"])


def assert_has_the_hard_cases(messages):
    assert len({message.partition() for message in messages}) == PARTITIONS
    values = [message.value() for message in messages if message.value()]
    left_out = [value for value in values if b"__debezium_unavailable_value" in value]
    assert any(b'"op":"u"' in value for value in left_out), "no update left a TOAST value out"
    assert any(b'"op":"c"' in value for value in left_out), "no key change left a TOAST value out"
    assert any(b'"op":"t"' in value for value in values), "no truncate"


@pytest.mark.parametrize("encoding", ["json", "avro"])
def test_tables_equal_the_database_after_kills(kafka, connect, postgres, registry, frazil, java, encoding):
    database = postgres.create_database(f"shop_{encoding}")
    prefix = database if encoding == "json" else "relayed"
    routes = {f"{database}.public.{table}": f"{prefix}.public.{table}" for table in TABLES}
    workload = Workload(postgres, database, list(TABLES))
    follow(frazil, kafka, database, topics_regex=rf"{prefix}\.public\.items_.*")
    frazil.configure(
        schema_registry={"url": registry.url},
        tables={f"{prefix}_public.{table}": {"deletes": deletes} for table, deletes in TABLES.items()},
    )

    with contextlib.ExitStack() as stack:
        with connect.capturing(postgres, database, PARTITIONS):
            wait_for_topics(kafka, list(routes))
            relay = stack.enter_context(Relay(kafka, registry.url, routes)) if encoding == "avro" else None
            with workload:
                for life in range(6):
                    # The truncates fall into different lives, so the last ones still matter at the end.
                    if 1 <= life <= len(TABLES):
                        workload.truncate_and_refill(list(TABLES)[life - 1])
                    if life % 3 == 2:
                        shutil.rmtree(frazil.state_dir, ignore_errors=True)
                    kill_after_progress(frazil)
            wait_for_debezium(kafka, postgres, database)
        if relay:
            relay.catch_up()
    frazil.run("--until-idle")

    for topic in routes:
        assert_has_the_hard_cases(kafka.read(topic))
    assert bool(registry.requests) == (encoding == "avro")
    for table, deletes in TABLES.items():
        location = frazil.location(f"{prefix}_public.{table}")
        assert readers.rows(java.read(location), "region", "id") == workload.rows(table), table
        assert readers.delete_formats(location) <= {deletes}
