"""The metrics and the status page show a group's point, and what it waits for."""

import re

from playwright.sync_api import expect

from bed import browser
from bed.cache import CHECKOUT
from bed.jobs.feed import follow
from bed.stream.debezium import Table
from bed.stream.dump import wire
from bed.stream.transactions import transaction

GROUP, TABLE = "till.transaction", "till_public.sales"


def test_a_missing_event_shows_until_it_comes(kafka, frazil, start):
    sales = Table(name="sales", topic=kafka.create_topic("till.public.sales"))
    kafka.create_topic(GROUP)
    follow(frazil, kafka, "till", topics=[sales.topic])
    frazil.configure(transactions={"topics": [GROUP], "timeout": "2s"}, naming={"table": "till_public.{table}"})

    def send(*records):
        for record in records:
            kafka.send(sales.topic if record.topic == sales.topic else GROUP, [(wire(record.key), wire(record.value))])

    def gauges():
        return {sample.name: sample.value for sample in worker.samples() if sample.labels.get("group") == GROUP}

    send(*transaction(700, sales.insert(id=1)))
    worker = start("run")
    worker.process.wait_until(lambda: gauges().get("frazil_point") == 1, "the first point")
    begin, first, second, end = transaction(701, sales.insert(id=2), sales.insert(id=3))
    send(begin, first, end)
    wanted = {
        "frazil_point": 1,
        "frazil_point_complete": 1,
        "frazil_group_waiting": 1,
        "frazil_group_missing_events": 1,
    }
    wanted["frazil_group_overdue"] = 1
    worker.process.wait_until(lambda: wanted.items() <= gauges().items(), "the timeout", 30)
    documented = re.findall(r"(?m)^\| `(frazil_(?:point|group)\w*)", (CHECKOUT / "docs/monitoring.md").read_text())
    assert set(gauges()) == set(documented)

    with browser.page() as page:
        page.goto(worker.url)
        line = page.locator(f'[data-group="{GROUP}"]')
        expect(line).to_contain_text("point 1, the source as of")
        expect(line).to_contain_text(f"transaction 701:99 lacks 1 of its 2 changes of public.sales, for table {TABLE}")
        expect(page.locator(f'[data-table="{TABLE}"] .pill')).to_have_text("stuck")
        send(second)
        expect(line).to_contain_text("point 2")
        expect(line).not_to_contain_text("Waiting")
        expect(page.locator(f'[data-table="{TABLE}"] .pill')).to_have_text("running")
    assert (gauges()["frazil_group_overdue"], gauges().get("frazil_group_missing_events", 0)) == (0, 0)
