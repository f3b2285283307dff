"""What only a running sink can wait for."""

import time
import uuid

import pytest

from bed.jobs.feed import follow
from bed.stream.debezium import Table
from bed.stream.dump import wire
from bed.stream.transactions import TOPIC, transaction


class LiveShop:
    def __init__(self, frazil, kafka):
        self._frazil, self._kafka, self._producer = frazil, kafka, kafka.producer()
        prefix = f"live{uuid.uuid4().hex[:8]}"
        self._group = kafka.create_topic(f"{prefix}.transaction")
        self.orders, self.lines = (
            Table(name=name, topic=kafka.create_topic(f"{prefix}.public.{name}")) for name in ("orders", "lines")
        )
        follow(frazil, kafka, prefix, topics=[self.orders.topic, self.lines.topic])
        frazil.configure(transactions={"topics": [self._group]}, commit={"interval": "100ms"})

    def send(self, *records):
        for record in records:
            topic = self._group if record.topic == TOPIC else record.topic
            self._kafka.send(topic, [(wire(record.key), wire(record.value))], self._producer)

    def rows(self):
        return {name.partition(".")[2]: table["rows"] for name, table in self._frazil.tables().items() if table["rows"]}


@pytest.fixture
def shop(frazil, kafka):
    return LiveShop(frazil, kafka)


def test_a_pause_between_the_tables_of_a_snapshot_is_not_its_end(frazil, shop):
    shop.send(shop.orders.read("first", id=1), shop.orders.read("last_in_data_collection", id=2))
    with frazil.start() as worker:
        worker.wait_until(lambda: "may go on with another table" in frazil.call("status").stdout, "the first table")
        # Longer than the pause that shows the end after the last row of all.
        time.sleep(8)
        assert shop.rows() == {}
        shop.send(shop.lines.read("first_in_data_collection", id=10), shop.lines.read("last", id=20))
        worker.wait_until(lambda: shop.rows() == {"orders": 2, "lines": 2}, "both tables")


def test_a_transaction_waits_for_a_snapshot_that_the_producer_is_still_sending(frazil, shop):
    first, *rest = [shop.orders.read("true", id=id) for id in range(40)]
    shop.send(first, *transaction(700, shop.lines.insert(id=10)))
    with frazil.start() as worker:
        for row in rest:
            shop.send(row)
            time.sleep(0.25)
        assert worker.wait_until(shop.rows, "the first point")["orders"] == 40
