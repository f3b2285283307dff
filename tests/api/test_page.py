"""The status page in Chromium. With PAGE_SCREENSHOT=FILE the test also takes the README's picture."""

import json
import os
import re
import signal
import time

import pytest
from confluent_kafka.admin import NewTopic
from playwright.sync_api import expect

from bed import browser
from bed.api import EVERY_ADDRESS
from bed.jobs.connector import Connector
from bed.jobs.feed import follow
from bed.servers.kafka import Kafka
from bed.servers.web import Response, Server
from bed.sources.orders import Encoder, Orders

MARKUP = "<img src=x onerror=alert(1)>"
# An error names a field that the schema lacks.
WITH_MARKUP = {"schema": {"type": "struct", "fields": [{"field": "id", "type": "int64"}]}, "payload": {MARKUP: 1}}
AVRO_FRAME = b"\0\0\0\0\x07\x02"


@pytest.fixture
def failing_registry():
    with Server(lambda _: Response(503, b"down for maintenance")) as server:
        yield server


def plain(count, **fields):
    return [(None, json.dumps({"id": number, **fields}).encode()) for number in range(count)]


def made_now(events):
    """The generated events have source times of long ago, which would make their table stale."""
    for key, event in events:
        yield key, event and event | {"source": event["source"] | {"ts_ms": time.time_ns() // 1_000_000}}


def row_of(page, table):
    return page.locator(f'[data-table="{table}"]')


def tile(page, label):
    return page.locator(".tile").filter(has=page.get_by_text(label, exact=True)).locator("strong")


def cells(page, part):
    return page.get_by_role("region", name=part).locator("td")


def await_refresh(page):
    """The second request is sent only after the first answer is drawn."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: "/status" in request.url)


def test_it_shows_a_healthy_table_a_stuck_one_and_an_error_that_holds_html(kafka, frazil, start, failing_registry):
    names = ("orders", "payments", "reviews")
    topics = {name: kafka.create_topic(f"store.public.{name}") for name in names}
    follow(frazil, kafka, "store", topics=list(topics.values()))
    frazil.configure(schema_registry={"url": failing_registry.url})
    orders, encoder = Orders(), Encoder()
    kafka.send(topics["orders"], encoder.records(orders.snapshot(2000)))
    kafka.send(topics["payments"], plain(900, cents=1250))
    kafka.send(topics["reviews"], plain(300, stars=5))
    worker = start("run")

    with browser.page() as page:
        urls, complaints = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.goto(worker.url)
        row = {name: page.locator(f'[data-table="store_public.{name}"]') for name in names}
        expect(page.locator("tbody", has_text="caught up")).to_have_count(3)
        expect(page.locator("tbody .pill")).to_have_text(["running"] * 3)

        kafka.send(topics["payments"], [(None, AVRO_FRAME)] * 40)
        kafka.send(topics["reviews"], [(None, json.dumps(WITH_MARKUP).encode())])
        for step in range(30 if "PAGE_SCREENSHOT" in os.environ else 1):
            kafka.send(topics["orders"], encoder.records(made_now(orders.changes(50 + 40 * (step % 7)))))
            time.sleep(1)

        expect(row["orders"].locator(".pill")).to_have_text("running")
        expect(row["orders"]).to_contain_text("position deletes")
        expect(row["orders"].locator("[data-label=Rows]")).to_contain_text(f"{len(orders.written_by):,}")
        expect(row["orders"].locator(".mark")).to_have_count(0)
        expect(row["orders"].locator("polyline")).to_have_count(2)
        expect(row["payments"].locator(".pill")).to_have_text("stuck")
        expect(row["payments"].locator(".error")).to_contain_text("503")
        expect(row["payments"].locator("[data-label=Lag]")).to_contain_text("40for")
        expect(row["reviews"].locator(".pill")).to_have_text("stopped")
        expect(row["reviews"].locator(".error")).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
        expect(page).to_have_title("2 in trouble · Frazil")
        if path := os.environ.get("PAGE_SCREENSHOT"):
            page.screenshot(path=path, full_page=True)

        page.set_viewport_size(browser.PHONE)
        assert browser.overflow(page) == 0
        for name in ("payments", "reviews"):
            box = row[name].locator(".error").bounding_box()
            assert 0 <= box["x"] < box["x"] + box["width"] <= browser.PHONE["width"]

        row["reviews"].get_by_role("link").click()
        wrong = page.get_by_role("region", name="What is wrong")
        expect(wrong.locator(".error")).to_contain_text(MARKUP)
        expect(wrong.locator(".remedy")).to_contain_text("/connectors/store/restart")
        expect(page.locator("main img")).to_have_count(0)
        assert browser.overflow(page) == 0
        page.go_back()

        # Only the topic's name has this dot.
        page.get_by_label("Filter tables").fill("STORE.public.pay")
        expect(page.locator("tbody th a")).to_have_text(["store_public.payments"])
        page.reload()
        expect(page.get_by_label("Filter tables")).to_have_value("STORE.public.pay")
        expect(page.locator("tbody th a")).to_have_text(["store_public.payments"])
        assert complaints == []
        assert all(url.startswith(f"{worker.url}/") for url in urls)

        page.get_by_label("Filter tables").fill("")
        expect(page.locator("tbody")).to_have_count(3)
        page.locator("footer").scroll_into_view_if_needed()
        worker.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        expect(page.get_by_role("heading", name="Frazil")).not_to_be_in_viewport()
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("given", ["when asked", "in the address"])
def test_beyond_loopback_it_opens_with_the_token_and_keeps_up(feed, start, given):
    feed.send(feed.orders.snapshot(10))
    worker = start("run", host=EVERY_ADDRESS)
    assert worker.ask_without_token("GET", "/ui").status == 401
    asked = given == "when asked"
    with browser.page(worker.token() if asked else None) as page:
        page.goto(worker.url if asked else worker.url.replace("//", f"//anyone:{worker.token()}@") + "/ui")
        rows = page.locator(f'[data-table="{feed.table}"] [data-label=Rows]')
        expect(rows).to_contain_text("10")
        feed.send(feed.orders.snapshot(7))
        expect(rows).to_contain_text("17")
        assert worker.token() not in page.content()


def test_a_table_opens_by_keyboard_to_a_view_with_its_own_address(kafka, frazil, start):
    topic, table = kafka.create_topic("viewed.public.parcels", 2), "viewed_public.parcels"
    other = kafka.create_topic("viewed.public.depots")
    follow(frazil, kafka, "viewed", topics=[topic, other])
    frazil.configure(errors={"tolerance": "all"})
    kafka.send(other, plain(1))
    kafka.send(topic, plain(5), partition=0)
    worker = start("run")
    with browser.page() as page:
        page.goto(f"{worker.url}/ui/")
        expect(row_of(page, table).locator("[data-label=Rows]")).to_contain_text("5")
        kafka.send(topic, [*plain(1, weight=2), (None, b"{"), (None, b"{"), (b"1", None)], partition=1)
        expect(row_of(page, table)).to_contain_text("2 dead letters")
        expect(row_of(page, "viewed_public.depots")).not_to_contain_text("dead letter")
        expect(page).to_have_title("1 with dead letters · Frazil")

        link = row_of(page, table).get_by_role("link")
        browser.tab_to(page, link)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=table)).to_be_focused()
        page.reload()
        expect(cells(page, "Partitions")).to_have_text(["0", "5", "5", "0", "1", "4", "4", "0"])
        expect(page.get_by_role("region", name="Dead letters")).to_contain_text("2 dead letters")
        expect(page.get_by_role("region", name="Dropped events")).to_contain_text("tombstones were skipped")
        expect(cells(page, "Schema changes").nth(1)).to_contain_text("added weight (long)")
        expect(cells(page, "Files and deletes").nth(1)).to_have_text("6")
        expect(page.get_by_role("region", name="Plots").get_by_role("img")).to_have_count(3)
        snapshots = json.loads(frazil.call("history", table, "--json").stdout)["snapshots"]
        expect(cells(page, "Recent commits").first).to_have_text(str(snapshots[-1]["snapshot_id"]))

        browser.tab_to(page, page.get_by_role("link", name="All tables"))
        page.keyboard.press("Enter")
        expect(link).to_be_focused()
        page.goto(f"{worker.url}/ui#table={MARKUP}")
        expect(page.locator("main")).to_contain_text(f"this worker knows no table {MARKUP}")
        expect(page.locator("main img")).to_have_count(0)
    assert frazil.tables()[table]["dead_letters"] == 2


def test_it_keeps_the_selection_and_the_focus_and_still_shows_a_new_failure(kafka, frazil, start):
    topics = [kafka.create_topic(f"kept.public.{name}") for name in ("a", "b", "c")]
    follow(frazil, kafka, "kept", topics=topics)
    for topic in topics:
        kafka.send(topic, plain(1))
    worker = start("run")
    with browser.page() as page:
        page.goto(worker.url)
        expect(page.locator("tbody", has_text="caught up")).to_have_count(3)
        expect(page).to_have_title("All well · Frazil")
        link = row_of(page, "kept_public.c").get_by_role("link")
        browser.tab_to(page, link)
        link.evaluate("(link) => getSelection().selectAllChildren(link)")

        kafka.send(topics[2], [(None, b"{")])
        expect(tile(page, "Tables")).to_have_text("1 in trouble")
        expect(page.locator("tbody th a").first).to_have_text("kept_public.c")
        expect(link).to_be_focused()
        assert page.evaluate("String(getSelection())") == "kept_public.c"


def test_a_mistyped_topic_is_not_green_and_the_lag_counts_a_table_not_created(kafka, frazil, start):
    topic = kafka.create_topic("typed.public.orders")
    follow(frazil, kafka, "typed", topics=[topic, "typed.public.odrers"])
    worker = start("run")
    with browser.page() as page:
        page.goto(worker.url)
        expect(tile(page, "Tables")).to_have_text("Topic not found")
        expect(page.locator(".connector .error")).to_contain_text("no topic for typed.public.odrers.")
        expect(page.locator("#summary .running, .connector .running")).to_have_count(0)
        assert worker.metric("frazil_missing_topics", connector="typed") == 1

        kafka.send(topic, [(None, b"{"), *plain(6)])
        expect(row_of(page, "typed_public.orders")).to_contain_text("not created yet")
        expect(tile(page, "Lag")).to_have_text("7")
        row_of(page, "typed_public.orders").get_by_role("link").click()
        expect(cells(page, "Partitions")).to_have_text(["0", "\N{EN DASH}", "7", "7"])


@pytest.mark.full
def test_a_stuck_table_is_not_said_to_be_caught_up_nor_to_be_missing_unless_that_is_known(feed, start):
    feed.send(feed.orders.snapshot(1))
    worker = start("run")
    worker.wait_for_metric("frazil_table_rows", 1)
    status = worker.call("GET", "/status")
    [connector] = status["connectors"]
    connector["tables"][0] |= {"state": "stuck", "lag": 0}
    connector["not_created"] = [{"table": "shop.unseen", "state": "stuck", "error": "the store does not answer"}]
    with browser.page() as page:
        page.route(re.compile(r"/status\?"), lambda route: route.fulfill(json=status))
        page.goto(worker.url)
        expect(row_of(page, feed.table).locator("[data-label=Lag]")).to_contain_text("none seen")
        expect(row_of(page, "shop.unseen")).to_contain_text("not loaded yet")


@pytest.mark.full
def test_no_table_is_expected_of_debeziums_own_topics(kafka, frazil, start):
    connector = Connector(kafka)
    connector.insert()
    connector.beat()
    begin = {"status": "BEGIN", "id": "1:2", "event_count": None, "data_collections": None, "ts_ms": 5}
    kafka.send(kafka.create_topic(f"{connector.prefix}.transaction"), [(b'{"id":"1:2"}', json.dumps(begin).encode())])
    empty = Connector(kafka, connector.prefix, "empty")
    follow(frazil, kafka, connector.prefix, topics_regex=f".*{connector.prefix}.*")
    worker = start("run")
    worker.wait_for_metric("frazil_table_rows", 1)

    def expected():
        return [table["name"] for table in worker.call("GET", "/status")["connectors"][0]["expected_tables"]]

    worker.process.wait_until(lambda: expected() == [empty.table], "only the empty topic's table", 15)


@pytest.mark.full
def test_trouble_comes_first_across_connectors_and_then_what_is_behind(new_clicks, serve):
    well, behind, failing = sorted((new_clicks() for _ in range(3)), key=lambda clicks: clicks.name)
    worker = serve()
    for clicks in (well, behind, failing):
        clicks.send(2)
        worker.call("PUT", f"/connectors/{clicks.name}/config", clicks.config)
        worker.wait_for_offsets(clicks.name, clicks.ends())
    worker.call("PUT", f"/connectors/{behind.name}/pause")
    worker.wait_for_states(behind.name, "PAUSED", "PAUSED")
    behind.send(2)
    failing.send_junk()
    with browser.page() as page:
        page.goto(worker.url)
        expect(row_of(page, behind.table).locator(".mark")).to_have_text("behind")
        expect(page.locator("tbody th a")).to_have_text([failing.table, behind.table, well.table])
        row_of(page, behind.table).get_by_role("link").click()
        expect(page.locator(".remedy")).to_contain_text(f"PUT /connectors/{behind.name}/resume")


@pytest.mark.full
def test_it_shows_a_paused_table_and_settings_that_do_not_load(kafka, frazil, start):
    topic, table = kafka.create_topic("held.public.orders"), "held_public.orders"
    follow(frazil, kafka, "held", topics=[topic])
    kafka.send(topic, plain(1))
    worker = start("run")
    with browser.page() as page:
        page.goto(worker.url)
        expect(row_of(page, table)).to_contain_text("caught up")
        worker.call("PUT", f"/tables/{table}/pause")
        expect(row_of(page, table).locator(".pill")).to_have_text("paused")
        expect(page).to_have_title("1 paused · Frazil")

        settings = frazil.directory / "frazil.toml"
        settings.write_text("[kafka")
        expect(page.locator(".connector .error")).to_have_text(re.compile("^the settings are not reloaded.*line 1"))
        expect(page).to_have_title("Settings not loaded · Frazil")

        frazil.configure()
        worker.call("PUT", f"/tables/{table}/resume")
        expect(page).to_have_title("All well · Frazil")


@pytest.mark.full
def test_neither_the_page_nor_the_log_says_that_a_table_works_before_it_does(feed, frazil, start, registry):
    frazil.configure(schema_registry={"url": registry.url})
    feed.encoder = Encoder("avro", registry)
    feed.send(feed.orders.snapshot(10))
    registry.outage = 503
    worker = start("run")
    with browser.page() as page:
        page.goto(worker.url)
        state = row_of(page, feed.table).locator(".pill")
        expect(state).to_have_text("stuck")
        asked = len(registry.requests)
        while len(registry.requests) < asked + 2:
            await_refresh(page)
            assert state.text_content() == "stuck"
        worker.process.popen.send_signal(signal.SIGHUP)
        worker.process.wait_until(lambda: worker.process.output().count("is stuck") >= 2, "the table to start again")
        worker.call("PUT", f"/tables/{feed.table}/pause")
        expect(state).to_have_text("paused")
        worker.call("PUT", f"/tables/{feed.table}/resume")
        expect(state).to_have_text("stuck")
        assert "working again" not in worker.process.output()

        registry.outage = None
        expect(row_of(page, feed.table).locator("[data-label=Rows]")).to_contain_text("10")
        expect(state).to_have_text("running")
        assert worker.process.output().count("working again") == 1

        page.goto(f"{worker.url}/ui#table={feed.table}")
        past = page.get_by_role("region", name="Last error")
        expect(past.locator(".error")).to_contain_text("503")
        expect(past.locator("time")).to_contain_text("UTC")
        expect(past.locator(".remedy")).to_contain_text("keeps trying")


@pytest.mark.full
def test_a_view_counts_the_rows_that_a_filter_leaves_out_and_the_replays(kafka, frazil, start):
    topic = kafka.create_topic("twice.public.orders")
    follow(frazil, kafka, "twice")
    tables = {"picked": {"where": "id > 3"}, "keyless": {"key": []}, "versions": {"mode": "scd2"}}
    frazil.configure(tables={f"twice.{name}": {"topics": [topic], **own} for name, own in tables.items()})
    orders, encoder = Orders(), Encoder()
    kafka.send(topic, encoder.records(orders.snapshot(10)))
    inserts = [(key, event) for key, event in orders.changes(200) if event and event["op"] == "c"][:20]
    worker = start("run")
    with browser.page() as page:
        page.goto(f"{worker.url}/ui#table=twice.picked")
        expect(cells(page, "Files and deletes").nth(1)).to_have_text("7")
        kafka.send(topic, encoder.records(inserts * 2))
        expect(cells(page, "Files and deletes").nth(1)).to_have_text("27")
        expect(cells(page, "Dropped events")).to_have_text(["Since its start: left out by its filter", "3"])
        for name in ("keyless", "versions"):
            page.goto(f"{worker.url}/ui#table=twice.{name}")
            expect(page.get_by_role("heading", name=f"twice.{name}")).to_be_focused()
            expect(cells(page, "Files and deletes").nth(1)).to_have_text("30")
            expect(cells(page, "Dropped events")).to_have_text(["Since its start: sent twice by the connector", "20"])


@pytest.mark.full
def test_the_one_that_fails_among_a_thousand_real_tables_is_found_on_a_phone_by_keyboard(frazil, start, tmp_path):
    topics = [f"wide.public.t{number}" for number in range(1000)]
    # So many topics would slow down the tests that share a broker.
    with Kafka(tmp_path / "kafka") as kafka:
        for created in kafka.admin.create_topics([NewTopic(topic, 1, 1) for topic in topics]).values():
            created.result()
        producer = kafka.producer()
        for topic in topics:
            producer.produce(topic, b'{"id": 1}')
        assert producer.flush(120) == 0
        frazil.configure(kafka={"brokers": kafka.brokers, "topics_regex": r"wide\..*"}, commit={"interval": "5s"})
        worker = start("run")
        worker.wait_for_metric("frazil_table_rows", 1000)
        with browser.page() as page:
            page.set_viewport_size(browser.PHONE)
            page.goto(worker.url)
            names = page.locator("tbody th a")
            expect(page.locator("#summary")).to_contain_text("1,000 tables")
            expect(page).to_have_title("All well · Frazil")
            expect(names).to_have_count(100)

            kafka.send(topics[987], [(None, b"{")], producer)
            expect(page).to_have_title("1 in trouble · Frazil")
            expect(names.first).to_have_text("wide_public.t987")
            assert browser.overflow(page) == 0
            browser.tab_to(page, names.first)
            page.keyboard.press("Enter")
            expect(page.get_by_role("region", name="What is wrong")).to_contain_text("offset 1")
            expect(cells(page, "Partitions")).to_have_text(["0", "1", "2", "1"])

            page.go_back()
            page.get_by_text("Show all 1,000 tables").press("Enter")
            expect(names).to_have_count(1000)


@pytest.mark.parametrize("shown", [100, pytest.param(1000, marks=pytest.mark.full)])
def test_a_thousand_tables_on_a_phone(kafka, frazil, start, shown):
    """The worker's answer about one table is multiplied, and given figures that would take hours to reach."""
    topic = kafka.create_topic(f"many{shown}.public.orders")
    follow(frazil, kafka, f"many{shown}", topics=[topic])
    kafka.send(topic, plain(1))
    worker = start("run")
    worker.wait_for_metric("frazil_table_rows", 1)
    status = worker.call("GET", "/status?points=1")
    [connector] = status["connectors"]
    [real] = connector["tables"]
    assert len(real["history"]) == 1
    long_name = "warehouse_inventory_public.customer_shipping_address_corrections"
    connector["tables"] = [real | {"name": f"many.t{number}", "topics": [f"topic-{number}"]} for number in range(997)]
    connector["tables"] += [
        real | {"name": "many.x", "staleness_seconds": 7200, "freshness_seconds": 1},
        real | {"name": "many.y", "lag": 1_020_304, "lag_seconds": 600, "behind": True},
        real | {"name": long_name, "state": "stuck", "last_error": "x" * 300},
    ]
    with browser.page() as page:
        page.route(re.compile(r"/status\?"), lambda route: route.fulfill(json=status))
        page.set_viewport_size(browser.PHONE)
        page.goto(worker.url)
        names = page.locator("tbody th a")
        expect(names).to_have_count(100)
        assert names.all_text_contents()[:4] == [long_name, "many.y", "many.x", "many.t0"]
        expect(page.locator(".mark")).to_have_text(["behind", "stale"])
        expect(row_of(page, "many.x").locator("[data-label=Staleness]")).to_have_text("2 h")
        expect(tile(page, "Lag")).to_have_text("1,020,304")
        *wrapped, _ = browser.lines(names.first)
        assert wrapped
        assert all(line.endswith((".", "_")) for line in wrapped)
        assert browser.overflow(page) == 0

        page.get_by_label("Filter tables").press_sequentially("topic-996")
        expect(names).to_have_text(["many.t996"])
        page.get_by_label("Filter tables").fill("")
        if shown > 100:
            page.get_by_text("Show all 1,000 tables").press("Enter")
            await_refresh(page)
            expect(names.nth(100)).to_be_focused()
        expect(names).to_have_count(shown)
