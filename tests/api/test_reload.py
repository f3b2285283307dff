"""Changes without a restart: reloaded settings, rotated secrets, and tables that are paused."""

import concurrent.futures
import contextlib
import itertools
import signal
import threading

import pytest

from bed import readers
from bed.jobs.feed import Feed, follow
from bed.sources.orders import Encoder, assert_same_rows
from bed.stream.debezium import Table
from bed.stream.dump import wire
from bed.stream.transactions import transaction

RELOADED = "the settings are reloaded"
ENDED = "it has ended, for new settings or a pause"


def reload(worker, frazil, **sections):
    """Changes the file, and sends no signal."""
    before = worker.process.output().count(RELOADED)
    frazil.configure(**sections)
    worker.process.wait_until(lambda: worker.process.output().count(RELOADED) > before, "the reload", 30)


def connector(worker):
    [only] = worker.call("GET", "/status")["connectors"]
    return only


def wait_for_state(worker, table, state):
    worker.wait_for_metric("frazil_table_state", 1, table=table, state=state)


def assert_equals_source(frazil, feed, table=None):
    assert_same_rows(readers.read_pyiceberg(frazil.location(table or feed.table)), feed.orders.table())


@contextlib.contextmanager
def changing(*feeds):
    done = threading.Event()

    def produce():
        while not done.wait(0.1):
            for feed in feeds:
                feed.change(3)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        try:
            yield
        finally:
            done.set()
        producing.result()


def test_under_load_a_table_is_added_and_one_changes_while_a_third_misses_no_commit(kafka, frazil, start):
    added, changed, steady = feeds = [Feed(kafka, frazil, partitions=2) for _ in range(3)]
    interval_ms = 1500
    frazil.configure(kafka={"topics": [changed.topic, steady.topic]}, commit={"interval": f"{interval_ms}ms"})
    for feed in feeds:
        feed.send(feed.orders.snapshot(30))
    worker = start("run")

    def commits():
        return sorted(own.timestamp_ms for own in readers.load(frazil.location(steady.table)).snapshots())

    with changing(*feeds):
        worker.process.wait_until(lambda: changed.stored() and steady.stored(), "the first commits")
        first = len(commits()) - 1
        topics, settings = [feed.topic for feed in feeds], {changed.table: {"properties": {"team": "sales"}}}
        reload(worker, frazil, kafka={"topics": topics}, tables=settings)
        worker.process.wait_until(added.stored, "the new table")
        last = len(commits())
        worker.process.wait_until(lambda: len(commits()) > last, "one more commit")
        times = commits()[first:]

    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 2 * interval_ms
    for feed in feeds:
        feed.wait_for_table(worker.process)
        assert_equals_source(frazil, feed)
    assert readers.load(frazil.location(changed.table)).properties["team"] == "sales"
    assert [changed.table in line for line in worker.process.output().splitlines() if ENDED in line] == [True]
    assert worker.process.stop() == 0


def test_settings_that_cannot_be_taken_are_reported_and_the_old_ones_stay(feed, frazil, start):
    feed.send(feed.orders.snapshot(10))
    worker, file = start("run"), frazil.directory / "frazil.toml"
    feed.wait_for_table(worker.process)
    good = file.read_text()

    for line, told in (
        ("memory = {", "frazil.toml"),
        ('memory = {limit = "512MiB"}', "`memory.limit` needs a restart"),
        ('tables = {"shop.odrers" = {exclude = ["note"]}}', "shop.odrers"),
    ):
        file.write_text(good + line)
        worker.process.popen.send_signal(signal.SIGHUP)
        worker.process.wait_until(lambda told=told: told in (connector(worker)["reload_error"] or ""), told, 30)
    assert worker.metric("frazil_config_reload_failed") == 1
    feed.change(10)
    feed.wait_for_table(worker.process)

    file.write_text(good)
    worker.wait_for_metric("frazil_config_reload_failed", 0)
    assert connector(worker)["reload_error"] is None
    assert ENDED not in worker.process.output()
    assert_equals_source(frazil, feed)


def test_a_table_is_paused_while_another_of_its_topic_goes_on(feed, frazil, start):
    paused, other = "shop.paused", "shop.other"
    frazil.configure(tables={name: {"topics": [feed.topic]} for name in (paused, other)})
    feed.send(feed.orders.snapshot(20))
    worker = start("run")

    def wait_for(table):
        worker.process.wait_until(lambda: frazil.offsets(table, feed.topic) == feed.ends(), f"{table} to catch up")

    wait_for(paused)
    assert worker.ask_without_token("PUT", f"/tables/{paused}/pause").status == 401
    assert worker.ask("PUT", "/tables/shop.unknown/pause").status == 404
    assert worker.call("PUT", f"/tables/{paused}/pause") == {"tables": [paused]}
    wait_for_state(worker, paused, "paused")
    before = feed.ends()
    reload(worker, frazil, tables={paused: {"properties": {"team": "sales"}}})
    feed.change(20)
    wait_for(other)
    assert frazil.offsets(paused, feed.topic) == before
    assert frazil.tables()[paused]["state"] == "paused"
    assert worker.ask("GET", "/readyz").status == 200

    worker.call("PUT", f"/tables/{paused}/resume")
    wait_for(paused)
    wait_for_state(worker, paused, "running")
    for table in (paused, other):
        assert_equals_source(frazil, feed, table)


@pytest.mark.full
def test_a_removed_table_stays_as_it_is_and_goes_on_when_it_is_back(kafka, frazil, start):
    removed, kept = feeds = [Feed(kafka, frazil) for _ in range(2)]
    frazil.configure(kafka={"topics": [feed.topic for feed in feeds]})
    worker = start("run")
    for feed in feeds:
        feed.send(feed.orders.snapshot(20))
        feed.wait_for_table(worker.process)

    reload(worker, frazil, kafka={"topics": [kept.topic]})
    worker.process.wait_until(lambda: [own["name"] for own in connector(worker)["tables"]] == [kept.table], "its end")
    before = removed.ends()
    for feed in feeds:
        feed.change(20)
    kept.wait_for_table(worker.process)
    assert removed.stored() == before

    reload(worker, frazil, kafka={"topics": [feed.topic for feed in feeds]})
    removed.wait_for_table(worker.process)
    assert_equals_source(frazil, removed)


@pytest.mark.full
def test_a_rotated_secret_is_read_again_without_the_api(feed, frazil, registry, tmp_path):
    secret = tmp_path / "token"
    secret.write_text("first-secret\n")
    registry.authorization = "Bearer second-secret"
    frazil.configure(schema_registry={"url": registry.url, "token": f"${{file:{secret}}}"})
    feed.encoder = Encoder("avro", registry)
    feed.send(feed.orders.snapshot(10))
    worker = frazil.start("--listen", "off")
    worker.wait_until(lambda: len(registry.requests) >= 4, "several refusals")
    assert "is stuck" in worker.output()
    assert "working again" not in worker.output()

    secret.write_text("second-secret\n")
    worker.wait_until(lambda: feed.stored() == feed.ends(), "the new secret", 30)
    assert_equals_source(frazil, feed)
    assert "-secret" not in worker.output()
    assert worker.stop() == 0


@pytest.mark.full
def test_a_group_takes_a_new_table_and_pauses_as_a_whole(kafka, frazil, start):
    sales, refunds = (
        Table(name=name, topic=kafka.create_topic(f"kiosk.public.{name}")) for name in ("sales", "refunds")
    )
    group, names = kafka.create_topic("kiosk.transaction"), ["kiosk_public.refunds", "kiosk_public.sales"]
    follow(frazil, kafka, "kiosk", topics=[sales.topic])
    frazil.configure(transactions={"topics": [group]})

    def send(number, *events):
        for record in transaction(number, *events):
            topic = record.topic if record.topic in (sales.topic, refunds.topic) else group
            kafka.send(topic, [(wire(record.key), wire(record.value))])

    def ids():
        tables = frazil.tables()
        locations = [tables[name]["metadata_location"] for name in names if name in tables]
        return [sorted(readers.read_pyiceberg(location)["id"].to_pylist()) for location in locations]

    send(700, sales.insert(id=1))
    worker = start("run")
    worker.process.wait_until(lambda: ids() == [[1]], "the first point")
    reload(worker, frazil, kafka={"topics": [sales.topic, refunds.topic]})
    send(701, sales.insert(id=2), refunds.insert(id=2))
    worker.process.wait_until(lambda: ids() == [[2], [1, 2]], "a point with both tables")

    assert worker.call("PUT", f"/tables/{names[0]}/pause") == {"tables": names}
    for name in names:
        wait_for_state(worker, name, "paused")
    send(702, sales.insert(id=3), refunds.insert(id=3))
    worker.wait_for_metric("frazil_lag_records", 2)
    assert ids() == [[2], [1, 2]]
    worker.call("PUT", f"/tables/{names[1]}/resume")
    worker.process.wait_until(lambda: ids() == [[2, 3], [1, 2, 3]], "a point after the pause")


@pytest.mark.full
def test_serve_runs_its_own_settings_beside_a_posted_connector(feed, frazil, serve, clicks):
    feed.send(feed.orders.snapshot(10))
    clicks.send(4)
    worker = serve()
    worker.call("PUT", f"/connectors/{clicks.name}/config", clicks.config)
    assert sorted(worker.call("GET", "/connectors")) == sorted([feed.group, clicks.name])
    worker.wait_for_offsets(clicks.name, clicks.ends())
    assert worker.ask("DELETE", f"/connectors/{feed.group}").status == 405

    reload(worker, frazil, tables={"shop.copy": {"topics": [feed.topic]}})
    worker.process.wait_until(lambda: frazil.offsets("shop.copy", feed.topic) == feed.ends(), "the new table")
    assert worker.process.stop() == 0
    assert_equals_source(frazil, feed, "shop.copy")
    clicks.assert_stored_once()
