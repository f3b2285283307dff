"""The status page in Chromium. With PAGE_SCREENSHOT=FILE the test also takes the README's picture."""

import json
import os
import time

import pytest
from playwright.sync_api import expect

from bed import browser
from bed.api import EVERY_ADDRESS
from bed.jobs.feed import follow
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
        expect(page).to_have_title("All well · Frazil")

        kafka.send(topics["payments"], [(None, AVRO_FRAME)] * 40)
        kafka.send(topics["reviews"], [(None, json.dumps(WITH_MARKUP).encode())])
        for step in range(30 if "PAGE_SCREENSHOT" in os.environ else 1):
            kafka.send(topics["orders"], encoder.records(orders.changes(50 + 40 * (step % 7))))
            time.sleep(1)

        expect(row["orders"].locator(".pill")).to_have_text("running")
        expect(row["orders"]).to_contain_text("position deletes")
        expect(row["orders"].locator("td").nth(3)).to_contain_text(f"{len(orders.written_by):,}")
        expect(row["orders"].locator("polyline")).to_have_count(2)
        expect(row["payments"].locator(".pill")).to_have_text("stuck")
        expect(row["payments"].locator(".error")).to_contain_text("503")
        expect(row["payments"].locator("td").nth(1)).to_contain_text("40for")
        expect(row["reviews"].locator(".pill")).to_have_text("stopped")
        expect(row["reviews"].locator(".error")).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
        expect(page).to_have_title("2 in trouble · Frazil")
        if path := os.environ.get("PAGE_SCREENSHOT"):
            page.screenshot(path=path, full_page=True)

        page.get_by_label("Filter tables").fill("PAY")
        expect(page.locator("tbody")).to_have_count(1)
        assert complaints == []
        assert all(url.startswith(f"{worker.url}/") for url in urls)

        worker.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")


@pytest.mark.parametrize("given", ["when asked", "in the address"])
def test_beyond_loopback_it_opens_with_the_token_and_keeps_up(feed, start, given):
    feed.send(feed.orders.snapshot(10))
    worker = start("run", host=EVERY_ADDRESS)
    assert worker.ask_without_token("GET", "/ui").status == 401
    asked = given == "when asked"
    with browser.page(worker.token() if asked else None) as page:
        page.goto(worker.url if asked else worker.url.replace("//", f"//anyone:{worker.token()}@") + "/ui")
        rows = page.locator(f'[data-table="{feed.table}"] td').nth(3)
        expect(rows).to_contain_text("10")
        feed.send(feed.orders.snapshot(7))
        expect(rows).to_contain_text("17")
        assert worker.token() not in page.content()
