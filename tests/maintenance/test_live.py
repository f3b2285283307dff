"""Maintenance inside a running sink, and the commands beside one."""

import pytest

from bed.jobs.load import assert_snapshots_equal_their_cuts, under_load
from bed.tables.stored import COMPACT, DATA, plant

SHORT_MEMORY = {"history": {"min_age": "2s", "max_snapshots": 5}, "changelog": {"retention": "1s"}}


def compactions(orders):
    return {s["snapshot-id"] for s in orders.snapshots() if s["summary"]["operation"] == "replace"}


def test_a_busy_sink_maintains_its_table_even_with_one_turn_to_share(shop, orders, kafka, java):
    shop.frazil.configure(maintenance={"compact": True, "orphan_grace": "20s"}, materialize={"concurrency": 1})
    shop.frazil.configure(**SHORT_MEMORY)
    with under_load(shop, kafka) as load:
        changelog, first = orders.changelog(), orders.ids()[0]
        logged = changelog.paths(DATA)
        orphan = plant(orders.new_data_file())
        load.worker.wait_until(lambda: compactions(orders), "a compaction")
        load.worker.wait_until(lambda: first not in orders.ids(), "expiry")
        load.worker.wait_until(lambda: not any(path.exists() for path in logged), "trimming")
        load.worker.wait_until(lambda: not orphan.exists(), "orphan removal")
        load.wait_for_more()
    assert_snapshots_equal_their_cuts(shop, java)


@pytest.mark.parametrize("deletes", ["position", pytest.param("vector", marks=pytest.mark.full)])
def test_maintain_and_verify_beside_a_running_sink(shop, orders, kafka, java, deletes):
    shop.frazil.configure(defaults={"deletes": deletes})
    with under_load(shop, kafka) as load:
        for _ in range(2):
            load.worker.wait_until(lambda: len(orders.files(DATA)) >= 12, "small files")
            before = compactions(orders)
            orders.maintain(COMPACT, "--set=changelog.retention=0s")
            assert compactions(orders) > before
            shop.frazil.call("verify", shop.table)
        shop.frazil.call("verify", shop.table, "--against-kafka")
    assert_snapshots_equal_their_cuts(shop, java)
    orders.assert_one_vector_a_file()


def test_rebuild_beside_a_running_sink(shop, kafka):
    with under_load(shop, kafka) as load:
        load.wait_for_more()
        # The generator marks no row as a snapshot's last.
        shop.frazil.call("rebuild", shop.table, "--accept-loss")
        load.wait_for_more()
    shop.assert_exact()
    shop.frazil.call("verify", shop.table)


def test_the_index_follows_another_writer_without_reading_the_files_that_stayed(shop, orders, kafka):
    shop.publish_to(kafka)
    worker = shop.frazil.start()
    for _ in range(2):
        shop.change()
        shop.wait_for(worker)
    stayed = orders.paths(DATA)
    list(shop.orders.snapshot(100))
    orders.write(shop.orders.table()[-100:].to_pylist())
    # Whoever reads one of these now fails.
    for path in stayed:
        path.rename(path.with_suffix(".hidden"))
    shop.change()
    worker.wait_until(lambda: shop.frazil.offsets(shop.table, shop.topic) == shop.ends(), "the next commit")
    for path in stayed:
        path.with_suffix(".hidden").rename(path)
    shop.assert_exact()
