"""Publishing beside running workers."""

from bed.readers import engines
from bed.tables.lake import assert_same


def test_a_worker_publishes_as_it_goes_and_another_takes_over_after_a_kill(shop, orders, kafka):
    shop.publish_to(kafka)
    shop.frazil.configure(kafka={"properties": {"session.timeout.ms": "6000", "heartbeat.interval.ms": "300"}})
    orders.set(publish=["delta", "hudi"])

    def is_published():
        return [lag["snapshots"] for lag in orders.status()["publish_lag"].values()] == [0, 0]

    for _ in range(2):
        with shop.frazil.start() as worker:
            for _ in range(2):
                shop.change()
                shop.wait_for(worker)
                worker.wait_until(is_published, "both formats to catch up")
                assert_same(engines.read_deltalake(orders.uri("delta")), shop.orders.table())
                assert_same(engines.read_hudi(orders.uri("hudi")), shop.orders.table())
            shop.change()
