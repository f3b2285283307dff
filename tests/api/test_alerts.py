"""The shipped alert rules in a real Prometheus, which scrapes a worker that meets real trouble."""

import contextlib
import threading
import uuid

import pytest
import yaml

from bed.cache import CHECKOUT
from bed.jobs.feed import follow
from bed.servers.connect import Connect
from bed.servers.prometheus import Prometheus
from bed.servers.s3 import BUCKET, S3
from bed.servers.web import Server, forward

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

LIMIT = 25


def hurried_rules():
    """The shipped rules, with seconds in place of their minutes."""
    text = (CHECKOUT / "docker/monitoring/alerts.yaml").read_text()
    assert "frazil_table_staleness_seconds) > 900" in text
    rules = yaml.safe_load(text.replace("> 900", f"> {LIMIT}"))["groups"][0]["rules"]
    # The first scrape can come some seconds after the first evaluation.
    return [rule | {"for": "1m" if rule["alert"] == "FrazilAbsent" else "5s"} for rule in rules]


@pytest.fixture
def watch(tmp_path):
    """Starts a Prometheus once the worker is ready."""
    with contextlib.ExitStack() as servers:

        def started(worker):
            worker.wait_for_answer("/readyz")
            target = worker.url.removeprefix("http://")
            return servers.enter_context(Prometheus(tmp_path / "prometheus", target, hurried_rules()))

        yield started


def ever_fired(prometheus):
    return prometheus.query('count_over_time(ALERTS{alertstate="firing"}[1h])')


def wait_for_alert(worker, prometheus, name, table):
    firing = f'ALERTS{{alertname="{name}",alertstate="firing",table="{table}"}}'
    worker.process.wait_until(lambda: prometheus.query(firing), f"the alert {name}", 90)


def wait_for_its_end(worker, prometheus, name):
    worker.process.wait_until(lambda: not prometheus.query(f'ALERTS{{alertname="{name}"}}'), f"the end of {name}", 180)


def healthy(feed, start, watch):
    feed.send(feed.orders.snapshot(10))
    worker = start("run")
    worker.wait_for_metric("frazil_table_rows", 10)
    prometheus = watch(worker)
    assert not prometheus.query('ALERTS{alertname="FrazilTableStuck"}')
    return worker, prometheus


def test_a_quiet_table_with_heartbeats_fires_none_until_its_connector_stops(
    kafka, postgres, frazil, start, watch, tmp_path
):
    name = postgres.create_database(f"quiet{uuid.uuid4().hex[:8]}")
    table = f"{name}_public.items"
    with (
        Connect(tmp_path, kafka) as connect,
        postgres.connect(name) as database,
        contextlib.ExitStack() as capture,
    ):
        database.execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")
        capture.enter_context(connect.capturing(postgres, name, 1))
        config = f"/connectors/{name}/config"
        connect.call("PUT", config, connect.call("GET", config) | {"heartbeat.interval.ms": "1000"})
        database.execute("INSERT INTO items VALUES (2)")
        topics = {f"{name}.public.items", f"__debezium-heartbeat.{name}"}
        connect.process.wait_until(lambda: topics <= set(kafka.admin.list_topics(timeout=60).topics), "a heartbeat")

        follow(frazil, kafka, name, topics=[f"{name}.public.items"])
        worker = start("run")
        worker.wait_for_metric("frazil_table_rows", 2)
        prometheus = watch(worker)
        # The table's snapshot is now old enough that a rule on its age would have fired.
        old = f"frazil_freshness_seconds > {2 * LIMIT}"
        worker.process.wait_until(lambda: prometheus.query(old), "a quiet while")
        assert ever_fired(prometheus) == []
        assert prometheus.query(f'frazil_table_staleness_seconds{{table="{table}"}} < {LIMIT}')

        connect.call("PUT", f"/connectors/{name}/stop")
        wait_for_alert(worker, prometheus, "FrazilTableStale", table)
        connect.resume(name)
        database.execute("INSERT INTO items VALUES (3)")
        wait_for_its_end(worker, prometheus, "FrazilTableStale")


def test_an_open_transaction_fires_an_alert(kafka, feed, start, watch):
    worker, prometheus = healthy(feed, start, watch)
    producer = kafka.producer({"transactional.id": feed.group, "transaction.timeout.ms": 600_000})
    producer.init_transactions(60)
    producer.begin_transaction()
    feed.send(feed.orders.changes(20), producer=producer)
    feed.change(20)
    wait_for_alert(worker, prometheus, "FrazilTableStuck", feed.table)
    producer.commit_transaction(60)
    wait_for_its_end(worker, prometheus, "FrazilTableStuck")


def test_a_deleted_topic_fires_an_alert(kafka, feed, start, watch):
    worker, prometheus = healthy(feed, start, watch)
    kafka.admin.delete_topics([feed.topic])[feed.topic].result()
    wait_for_alert(worker, prometheus, "FrazilTableStuck", feed.table)


def test_a_store_that_never_answers_fires_an_alert(frazil, feed, start, watch, tmp_path):
    answering = threading.Event()
    answering.set()

    def hold(request, onward):
        answering.wait()
        return onward(request)

    with S3(tmp_path / "s3") as s3, Server(forward(s3.url), hold) as gate:
        catalog = {"uri": f"sqlite:{tmp_path}/catalog.db", "warehouse": f"s3://{BUCKET}/{feed.group}"}
        frazil.configure(catalog=catalog | {"properties": s3.properties() | s3.address(gate.url)})
        worker, prometheus = healthy(feed, start, watch)
        answering.clear()
        try:
            feed.change(20)
            wait_for_alert(worker, prometheus, "FrazilTableStuck", feed.table)
        finally:
            answering.set()
        wait_for_its_end(worker, prometheus, "FrazilTableStuck")
        worker.process.kill()


def test_a_dead_letter_fires_an_alert(kafka, frazil, feed, start, watch):
    frazil.configure(errors={"tolerance": "all"})
    worker, prometheus = healthy(feed, start, watch)
    kafka.send(feed.topic, [(None, b'{"id": ')])
    wait_for_alert(worker, prometheus, "FrazilDeadLetters", feed.table)


def test_a_failed_reload_fires_an_alert(frazil, feed, start, watch):
    worker, prometheus = healthy(feed, start, watch)
    (frazil.directory / "frazil.toml").write_text("[tables")
    firing = 'ALERTS{alertname="FrazilReloadFailed",alertstate="firing"}'
    worker.process.wait_until(lambda: prometheus.query(firing), "the alert FrazilReloadFailed", 90)
    frazil.configure()
    wait_for_its_end(worker, prometheus, "FrazilReloadFailed")
