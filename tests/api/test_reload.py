"""Changes without a restart: reloaded settings, rotated secrets, and tables that are paused."""

import concurrent.futures
import contextlib
import itertools
import signal
import threading
import time

import pytest

from bed import readers
from bed.api import sink_config
from bed.jobs.feed import Feed, follow
from bed.jobs.sink import DEAD_LETTERS
from bed.jobs.troubles import delete_topic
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


def wait_for_refusal(worker, told):
    worker.process.wait_until(lambda: told in (connector(worker)["reload_error"] or ""), told, 30)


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


@pytest.mark.full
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
        wait_for_refusal(worker, told)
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

    # A pause does not outlive its table.
    worker.call("PUT", f"/tables/{removed.table}/pause")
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
def test_a_paused_table_stays_so_when_it_gets_another_topic(kafka, feed, frazil, start):
    table, other = "shop.paused", kafka.create_topic(f"{feed.topic}2")
    frazil.configure(kafka={"topics": []}, tables={table: {"topics": [feed.topic], "mode": "append"}})
    feed.send(feed.orders.snapshot(5))
    worker = start("run")
    worker.process.wait_until(lambda: frazil.offsets(table, feed.topic), "the table")
    worker.call("PUT", f"/tables/{table}/pause")
    wait_for_state(worker, table, "paused")
    reload(worker, frazil, tables={table: {"topics": [other]}})
    worker.process.wait_until(lambda: worker.process.output().count("is paused") == 2, "the pause to hold", 20)


@pytest.mark.full
def test_the_log_tells_truly_of_a_topic_that_is_added_back_and_of_a_pause(kafka, frazil, start):
    table, topics = "shop.both", []
    for feed in (Feed(kafka, frazil), Feed(kafka, frazil)):
        feed.send(feed.orders.snapshot(5))
        topics.append(feed.topic)
    frazil.configure(kafka={"topics": topics[:1]}, tables={table: {"topics": topics, "mode": "append"}})
    worker = start("run")
    worker.process.wait_until(lambda: frazil.offsets(table, feed.topic) == feed.ends(), "the table")

    reload(worker, frazil, tables={table: {"topics": topics[:1]}})
    worker.process.wait_until(lambda: ENDED in worker.process.output(), "its end")
    feed.change(5)
    reload(worker, frazil, tables={table: {"topics": topics}})
    worker.process.wait_until(lambda: frazil.offsets(table, feed.topic) == feed.ends(), "the second topic")
    assert "was deleted" not in worker.process.output()

    reload(worker, frazil, tables={table: {"topics": topics[:1]}})
    worker.call("PUT", f"/connectors/{feed.group}/pause")
    worker.process.wait_until(lambda: "was told to" in worker.process.output(), "the pause")
    assert "was told to pause" in worker.process.output()


@pytest.mark.full
def test_a_table_whose_matched_topic_was_deleted_keeps_its_figures_through_a_reload(kafka, feed, frazil, start):
    del frazil.settings["kafka"]["topics"]
    frazil.configure(kafka={"topics_regex": f"{feed.group}\\..*"})
    feed.send(feed.orders.snapshot(5))
    worker = start("run")
    worker.wait_for_metric("frazil_table_rows", 5, table=feed.table)
    delete_topic(kafka, feed.topic)
    worker.process.wait_until(lambda: connector(worker)["missing_topics"], "the page to miss the topic")

    reload(worker, frazil, commit={"interval": "400ms"})
    time.sleep(3)
    assert [(own["name"], own["rows"]) for own in connector(worker)["tables"]] == [(feed.table, 5)]


@pytest.mark.full
def test_a_table_can_be_dropped_once_a_reload_has_removed_it(kafka, frazil, start):
    removed, kept = feeds = [Feed(kafka, frazil) for _ in range(2)]
    frazil.configure(kafka={"topics": [feed.topic for feed in feeds]})
    worker = start("run")
    removed.send(removed.orders.snapshot(20))
    removed.wait_for_table(worker.process)
    assert "a worker is running" in frazil.call("drop", removed.table, "--yes", status=1).stderr

    reload(worker, frazil, kafka={"topics": [kept.topic]})
    worker.process.wait_until(lambda: ENDED in worker.process.output(), "its end")
    frazil.call("drop", removed.table, "--yes")
    for feed in feeds:
        feed.change(20)
    kept.wait_for_table(worker.process)
    assert list(frazil.tables()) == [kept.table]


@pytest.mark.full
def test_what_was_read_before_a_new_mask_is_stored_under_it(kafka, feed, frazil, sink, start):
    frazil.configure(commit={"interval": "1h"}, errors={"tolerance": "all"})
    feed.send(feed.orders.snapshot(10))
    kafka.send(feed.topic, [(None, b"junk with a secret")])
    worker = start("run")
    worker.wait_for_metric("frazil_records_total", 11)

    reload(worker, frazil, commit={"interval": "300ms"}, tables={feed.table: {"mask": {"sku": "redact"}}})
    feed.wait_for_table(worker.process)
    assert set(readers.read_pyiceberg(frazil.location(feed.table))["sku"].to_pylist()) == {"***"}
    assert sink.arrow(DEAD_LETTERS)["value"].to_pylist() == [None]


@pytest.mark.full
def test_a_file_that_is_empty_or_cut_short_lifts_no_mask(feed, frazil, start):
    file = frazil.directory / "frazil.toml"
    frazil.configure(defaults={"exclude_if_present": ["password"]})
    cut_short = file.read_text()
    frazil.configure(tables={"shop.masked": {"topics": [feed.topic], "mask": {"sku": "redact"}}})
    feed.send(feed.orders.snapshot(10))
    worker = start("run")
    worker.process.wait_until(lambda: frazil.offsets("shop.masked", feed.topic) == feed.ends(), "the masked table")

    for text, told in ((cut_short, f"less of topic {feed.topic} would be masked"), ("", "frazil.toml is empty")):
        file.write_text(text)
        wait_for_refusal(worker, told)
    assert list(frazil.tables()) == ["shop.masked"]

    file.write_text(cut_short)
    worker.process.popen.send_signal(signal.SIGHUP)
    feed.wait_for_table(worker.process)


@pytest.mark.full
def test_an_excluded_topic_is_read_and_a_secret_emptied_only_on_sighup(kafka, frazil, registry, start, tmp_path):
    kept, excluded = feeds = [Feed(kafka, frazil) for _ in range(2)]
    secret, file = tmp_path / "token", frazil.directory / "frazil.toml"
    secret.write_text("first-secret\n")
    frazil.configure(
        kafka={"topics": [], "topics_regex": f"{kept.topic}|{excluded.topic}"},
        schema_registry={"url": registry.url, "token": f"${{file:{secret}}}"},
    )
    cut_short = file.read_text()
    frazil.configure(kafka={"exclude_topics_regex": excluded.topic})
    for feed in feeds:
        feed.send(feed.orders.snapshot(10))
    worker = start("run")
    kept.wait_for_table(worker.process)

    secret.write_text("")
    wait_for_refusal(worker, "the secret in `schema_registry.token` has become empty")
    secret.write_text("first-secret\n")
    file.write_text(cut_short)
    wait_for_refusal(worker, f"topic {excluded.topic} would no longer be left out")
    assert list(frazil.tables()) == [kept.table]

    worker.process.popen.send_signal(signal.SIGHUP)
    excluded.wait_for_table(worker.process)


@pytest.mark.full
def test_a_reload_that_stops_the_only_table_can_be_taken_back(feed, frazil, start):
    feed.send(feed.orders.snapshot(10))
    worker = start("run")
    feed.wait_for_table(worker.process)

    reload(worker, frazil, defaults={"mode": "append"})
    wait_for_state(worker, feed.table, "stopped")
    reload(worker, frazil, defaults={"mode": "upsert"})
    feed.change(10)
    feed.wait_for_table(worker.process)
    assert_equals_source(frazil, feed)
    assert worker.process.stop() == 0


@pytest.mark.full
def test_a_table_that_is_slow_to_end_holds_up_no_other(kafka, frazil, registry, start):
    slow, added = feeds = [Feed(kafka, frazil) for _ in range(2)]
    frazil.configure(kafka={"topics": [slow.topic]}, schema_registry={"url": registry.url})
    slow.encoder = Encoder("avro", registry)
    for feed in feeds:
        feed.send(feed.orders.snapshot(10))
    asked, released, answer = threading.Event(), threading.Event(), registry.answer

    def hold(*request):
        asked.set()
        released.wait(90)
        return answer(*request)

    registry.answer = hold
    worker = start("run")
    worker.process.wait_until(asked.is_set, "a request for the schema")
    reload(worker, frazil, tables={slow.table: {"properties": {"team": "sales"}}})
    topics, settings = [feed.topic for feed in feeds], {slow.table: {"properties": {"team": "finance"}}}
    reload(worker, frazil, kafka={"topics": topics}, tables=settings)
    worker.process.wait_until(lambda: added.stored() == added.ends(), "the new table", 20)

    released.set()
    worker.process.wait_until(lambda: ENDED in worker.process.output(), "its end")
    slow.change(10)
    slow.wait_for_table(worker.process)
    assert_equals_source(frazil, slow)
    assert readers.load(frazil.location(slow.table)).properties["team"] == "finance"


@pytest.mark.full
def test_a_token_is_rotated_by_the_swap_of_a_link(feed, frazil, start, tmp_path):
    """As in a Kubernetes volume, where each file is a link through `..data`."""
    old, new = "the-first-long-token", "the-second-long-token"

    def mount(token):
        (tmp_path / token).mkdir()
        (tmp_path / token / "token").write_text(token)
        (tmp_path / "..next").symlink_to(token)
        (tmp_path / "..next").rename(tmp_path / "..data")

    def status_with(token):
        return worker.ask_without_token("GET", "/status", headers={"authorization": f"Bearer {token}"}).status

    mount(old)
    (tmp_path / "token").symlink_to("..data/token")
    frazil.configure(api={"token": f"${{file:{tmp_path / 'token'}}}"})
    feed.send(feed.orders.snapshot(10))
    worker = start("run", token=old)
    feed.wait_for_table(worker.process)

    mount(new)
    worker.process.wait_until(lambda: status_with(new) == 200, "the new token", 15)
    assert status_with(old) == 401
    assert ENDED not in worker.process.output()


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


@pytest.mark.full
def test_a_posted_connector_takes_a_rotated_secret(feed, frazil, serve, registry, tmp_path):
    secret = tmp_path / "registry.properties"
    secret.write_text("token=first-secret\n")
    registry.authorization = "Bearer second-secret"
    feed.encoder = Encoder("avro", registry)
    feed.send(feed.orders.snapshot(10))
    frazil.settings = {}
    worker = serve(allow_files=[secret])
    config = sink_config(feed.topic, feed.table, frazil.warehouse)
    for part in ("key", "value"):
        del config[f"{part}.converter.schemas.enable"]
        config[f"{part}.converter"] = "io.confluent.connect.avro.AvroConverter"
        config[f"{part}.converter.schema.registry.url"] = registry.url
        config[f"{part}.converter.bearer.auth.token"] = f"${{file:{secret}:token}}"
    worker.call("PUT", f"/connectors/{feed.group}/config", config)
    worker.process.wait_until(lambda: "is stuck" in worker.process.output(), "a refusal", 30)

    secret.write_text("token=second-secret\n")
    worker.process.wait_until(lambda: feed.stored() == feed.ends(), "the new secret", 30)
    assert readers.read_pyiceberg(frazil.location(feed.table)).num_rows == 10
    assert "-secret" not in worker.process.output()


@pytest.mark.full
def test_posted_connectors_take_a_change_of_the_workers_file(frazil, serve, clicks):
    clicks.send(4)
    worker = serve()
    worker.call("PUT", f"/connectors/{clicks.name}/config", clicks.config)
    worker.wait_for_offsets(clicks.name, clicks.ends())

    def team():
        clicks.send(2)
        return readers.load(frazil.location(clicks.table)).properties.get("team")

    reload(worker, frazil, defaults={"properties": {"team": "sales"}})
    worker.process.wait_until(lambda: team() == "sales", "the new setting", 30)
    worker.wait_for_offsets(clicks.name, clicks.ends())
    clicks.assert_stored_once()

    frazil.configure(memory={"limit": "512MiB"})
    worker.process.wait_until(lambda: "`memory.limit` needs a restart" in worker.process.output(), "the refusal", 30)
    worker.wait_for_metric("frazil_config_reload_failed", 1, connector=clicks.name)
    del frazil.settings["memory"]
    frazil.configure()
    worker.wait_for_metric("frazil_config_reload_failed", 0, connector=clicks.name)
