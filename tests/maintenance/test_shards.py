"""Several `maintain --shard` processes share one table's compaction."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from bed.jobs.load import assert_snapshots_equal_their_cuts, under_load
from bed.process import Process
from bed.tables.stored import COMPACT, DATA

SHARDS = ["0/2", "1/2"]


def planned(orders, *arguments):
    found = re.search(r"compact (\d+) data files", orders.maintain(COMPACT, "--dry-run", *arguments).stdout)
    return int(found[1]) if found else 0


def maintain_together(orders):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda shard: orders.maintain(COMPACT, "--shard", shard).stdout, SHARDS))


@pytest.fixture
def partitioned(shop):
    shop.frazil.configure(defaults={"partition_by": ["bucket(32, id)"]})
    for _ in range(6):
        shop.send(shop.orders.snapshot(300))
        shop.run()
    shop.sync()


@pytest.mark.usefixtures("partitioned")
def test_shards_take_disjoint_partitions_and_leave_nothing(shop, orders):
    parts = [planned(orders, "--shard", shard) for shard in SHARDS]
    assert min(parts) > 0
    assert sum(parts) == planned(orders)
    assert all("compacted" in output for output in maintain_together(orders))
    assert planned(orders) == 0
    shop.assert_exact()


@pytest.mark.usefixtures("partitioned")
def test_a_killed_shard_costs_only_its_own_work(shop, orders):
    before, own = orders.on_disk(), planned(orders, "--shard", "0/2")
    command = shop.frazil.command("maintain", shop.table, COMPACT, "--shard", "0/2")
    with orders.locked_catalog(), Process(command, shop.frazil.directory / "shard.log") as shard:
        shard.wait_until(lambda: orders.on_disk() - before, "a new file")
        shard.stop(signal.SIGKILL)
    orders.maintain(COMPACT, "--shard", "1/2")
    assert planned(orders) == own
    orders.maintain(COMPACT, "--shard", "0/2")
    assert planned(orders) == 0
    shop.assert_exact()


@pytest.mark.full
def test_shards_split_one_partition_beside_a_running_sink(shop, orders, kafka, java):
    with under_load(shop, kafka) as load:
        load.worker.wait_until(lambda: len(orders.files(DATA)) >= 40, "small files")
        assert all("compacted" in output for output in maintain_together(orders))
        load.wait_for_more()
    assert_snapshots_equal_their_cuts(shop, java)


def test_only_the_first_shard_expires_snapshots(shop, orders):
    shop.sync(3)
    expiry = ["--set=history.min_age=0s", "--set=history.max_snapshots=1"]
    orders.maintain(*expiry, "--shard", "1/2")
    assert len(orders.ids()) == 3
    orders.maintain(*expiry, "--shard", "0/2")
    assert len(orders.ids()) == 1


@pytest.mark.parametrize("shard", ["2/2", "0/0", "1", "a/b", "0/99999999"])
def test_a_shard_that_does_not_exist_is_refused(frazil, shard):
    assert "two shards are 0/2 and 1/2" in frazil.call("maintain", "--shard", shard, status=2).stderr
