"""The Hudi timeline: shared files, archiving, and files that must never show."""

import pytest

from bed.jobs.shop import REFUSAL, commits_fail
from bed.readers import engines
from bed.tables.lake import FORGET, assert_same


@pytest.mark.parametrize("settings", [{}, {"mode": "append"}, {"partition_by": ["status"]}])
def test_files_are_shared_and_each_instant_equals_its_snapshot(shop, orders, settings):
    orders.set(publish=["hudi"], **settings)
    shop.sync(3)
    iceberg, uri = orders.iceberg(), orders.uri("hudi")
    assert orders.hudi_files() == orders.data_files()
    assert not list(orders.root().rglob("*_0-1-0_*")), "a file was copied"
    assert len(orders.instants()) == len(iceberg.snapshots())
    for instant, commit in orders.instants().items():
        named = iceberg.scan(snapshot_id=int(commit["extraMetadata"]["iceberg.snapshot-id"])).to_arrow()
        assert_same(engines.read_hudi(uri, instant=instant), named)


@pytest.mark.parametrize("deletes", ["position", "vector"])
def test_turning_it_on_leaves_one_copy_of_an_existing_table(shop, orders, deletes):
    shop.change()
    shop.frazil.run("--from-file", shop.dump, "--deletes", deletes)
    shop.sync(2)
    orders.set(publish=["hudi"])
    shop.run()
    orders.assert_hudi()
    assert orders.hudi_files() == orders.data_files()
    shop.frazil.configure(**FORGET)
    shop.sync()
    shop.assert_exact()
    orders.assert_hudi()
    assert not list((orders.root() / "data").iterdir())


def test_a_file_of_a_failed_commit_never_shows(shop, orders):
    orders.set(publish=["hudi"])
    shop.sync(2)
    directory = orders.root() / "hudi"
    committed, then = set(directory.glob("*.parquet")), shop.orders.table()

    shop.change()
    with commits_fail(shop), shop.frazil.start("--from-file", shop.dump, "--log", "debug") as worker:
        worker.wait_until(lambda: REFUSAL in worker.output(), "a commit that fails, to be killed after")
    lost = set(directory.glob("*.parquet")) - committed
    assert lost
    assert_same(engines.read_hudi(orders.uri("hudi")), then)

    # The retry has the same instant as the files that were lost.
    shop.run()
    orders.assert_hudi()
    shop.frazil.configure(**FORGET)
    shop.sync(2)
    assert min(orders.instants()) > max(path.stem.split("_")[-1] for path in lost)
    assert all(path.exists() for path in lost)
    orders.assert_hudi()

    shop.frazil.call("maintain", "--set=maintenance.orphan_grace=0s", "--set=maintenance.compact=false")
    assert not any(path.exists() for path in lost)
    orders.assert_hudi()
    shop.assert_exact()


def test_an_instant_that_was_decided_is_finished_after_a_crash(shop, orders):
    orders.set(publish=["hudi"])
    shop.sync(2)
    last = max((orders.root() / "hudi/.hoodie").glob("*commit"))
    written = last.read_bytes()
    last.unlink()
    assert orders.status()["publish_lag"]["hudi"]["snapshots"] == 1
    shop.run()
    assert last.read_bytes() == written


def test_a_tagged_snapshot_keeps_its_files_out_of_sight(shop, orders):
    orders.set(publish=["hudi"])
    shop.sync()
    table, tagged = shop.load(), orders.data_files()
    table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "audit").commit()
    shop.frazil.configure(**FORGET)
    shop.sync(3)
    shop.frazil.call("maintain", "--set=maintenance.orphan_grace=0s", "--set=maintenance.compact=false")
    assert len(orders.instants()) == 1
    assert all(engines.local(uri).exists() for uri in tagged)
    orders.assert_hudi()


def test_a_rollback_is_published(shop, orders):
    orders.set(publish=["hudi", "delta"])
    shop.sync()
    first, then = shop.load().current_snapshot().snapshot_id, shop.orders.table()
    shop.sync(2)
    shop.load().manage_snapshots().rollback_to_snapshot(first).commit()
    shop.frazil.call("publish", shop.table, "--to", "hudi,delta")
    assert_same(engines.read_hudi(orders.uri("hudi")), then)
    assert_same(engines.read_deltalake(orders.uri("delta")), then)


def test_a_copy_outlives_an_adoption_that_was_rolled_back(shop, orders):
    shop.sync()
    first = shop.load().current_snapshot().snapshot_id
    shop.frazil.call("publish", shop.table, "--to", "hudi")
    shop.load().manage_snapshots().rollback_to_snapshot(first).commit()
    with commits_fail(shop):
        assert REFUSAL in shop.frazil.call("publish", shop.table, "--to", "hudi", status=None).stderr
    shop.frazil.call("maintain", "--set=history.min_age=0s", "--set=history.max_age=1ms")
    assert len(shop.load().snapshots()) == 1
    orders.assert_hudi()
    shop.frazil.call("publish", shop.table, "--to", "hudi")
    assert orders.hudi_files() == orders.data_files()
    shop.assert_exact()


def test_another_writer_stops_publishing_and_nothing_else(shop, orders):
    orders.set(publish=["hudi"])
    shop.sync()
    before = orders.instants()
    (orders.root() / "hudi/.hoodie/29990101000000000.commit.requested").touch()
    assert "another writer made instant 29990101000000000" in shop.sync(status=1)
    shop.assert_exact()
    assert orders.instants() == before
    assert "another writer" in orders.status()["publish_lag"]["hudi"]["error"]
