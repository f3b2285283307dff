"""A worker on a real broker, and a source that does not stop changing."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator

from bed.jobs.shop import Shop
from bed.jobs.topic import versions_in
from bed.process import Process
from bed.readers import JavaReader
from bed.servers.kafka import Kafka


class Load:
    def __init__(self, shop: Shop, worker: Process) -> None:
        self.shop, self.worker = shop, worker
        self.inserts_only = False

    def step(self) -> None:
        self.shop.send(self.shop.orders.inserts(2) if self.inserts_only else self.shop.orders.changes(5))

    def wait_for_more(self) -> None:
        """Waits until the worker has committed events that were sent after this call."""
        sent = sum(self.shop.ends().values())

        def applied() -> bool:
            snapshot = self.shop.load().current_snapshot()
            assert snapshot
            assert snapshot.summary
            return bool(snapshot.summary["frazil.state"]) and sum(self.shop.cut(snapshot).values()) > sent

        self.worker.wait_until(applied, "another commit")


@contextlib.contextmanager
def under_load(shop: Shop, kafka: Kafka, rows: int = 100) -> Iterator[Load]:
    """After the block the worker has caught up and ended cleanly."""
    shop.publish_to(kafka)
    shop.send(shop.orders.snapshot(rows))
    load, done = Load(shop, shop.frazil.start()), threading.Event()
    shop.wait_for(load.worker)

    def produce() -> None:
        while not done.wait(0.1):
            load.step()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        try:
            yield load
        finally:
            done.set()
        producing.result()
    shop.change()
    load.worker.wait_until(lambda: shop.frazil.offsets(shop.table, shop.topic) == shop.ends(), "the last commit")
    assert load.worker.stop() == 0, load.worker.output()


def assert_snapshots_equal_their_cuts(shop: Shop, java: JavaReader) -> None:
    table = shop.load()
    for snapshot in table.snapshots():
        rows = java.read(table.metadata_location, snapshot.snapshot_id)
        assert versions_in(rows) == shop.versions(shop.cut(snapshot)), snapshot
