"""Choosing a delete format from the readers, and changing it on a live table."""

import threading

import pytest

from bed.jobs.topic import versions_in
from bed.readers import current_format
from bed.sources.orders import assert_same_rows


@pytest.mark.parametrize(
    ("readers", "deletes", "named"),
    [
        (["snowflake", "clickhouse"], "position", "clickhouse"),
        (["databricks"], "vector", "databricks"),
        (["databricks", "athena"], "rewrite", "athena"),
    ],
    ids=["position", "vector", "rewrite"],
)
def test_readers_pick_the_format_and_the_log_says_why(shop, readers, deletes, named):
    shop.frazil.configure(tables={shop.table: {"readers": readers}})
    log = shop.sync(2)

    assert any(deletes in line and named in line for line in log.splitlines())
    table = shop.load()
    assert (current_format(table), table.format_version) == (deletes, 3 if deletes == "vector" else 2)
    assert shop.frazil.tables()[shop.table]["deletes"] == deletes
    shop.assert_exact()


@pytest.mark.parametrize(
    ("reader", "deletes"),
    [("snowflake", "equality"), ("databricks", "position"), ("athena", "vector"), ("bigquery", "vector")],
)
def test_a_format_that_a_named_reader_cannot_read_is_refused(shop, reader, deletes):
    shop.frazil.configure(tables={shop.table: {"readers": ["spark", reader], "deletes": deletes}})
    shop.change()
    log = shop.run(status=2)
    assert reader in log
    assert deletes in log
    assert not shop.frazil.warehouse.exists()


def test_a_misspelt_reader_is_refused_with_the_right_name(shop):
    shop.frazil.configure(defaults={"readers": ["snowflak"]})
    shop.change()
    assert "snowflake" in shop.run(status=2)


def test_one_table_through_every_format_under_load(shop, broker, java):
    shop.publish_to(broker)
    shop.frazil.configure(defaults={"partition_by": ["gift"]})
    shop.change()
    steps = ["equality", "position", "rewrite", "equality", "vector"]
    for deletes in steps:
        shop.frazil.configure(defaults={"deletes": deletes})
        done = threading.Event()

        def load(done=done):
            while not done.wait(0.1):
                shop.change(5)

        producer = threading.Thread(target=load)
        producer.start()
        try:
            known = len(shop.load().snapshots()) if shop.catalog.table_exists(shop.table) else 0
            worker = shop.frazil.start()
            worker.wait_until(
                lambda known=known: shop.catalog.table_exists(shop.table) and len(shop.load().snapshots()) > known + 3,
                "a few commits",
            )
        finally:
            done.set()
            producer.join()
        shop.change()
        shop.wait_for(worker)
        assert worker.stop() == 0

        assert current_format(shop.load()) == deletes
        assert_same_rows(java.read(shop.load().metadata_location), shop.orders.table())

    table = shop.load()
    cuts = [shop.cut(snapshot) for snapshot in sorted(table.snapshots(), key=lambda s: s.sequence_number)]
    # Nothing was read again from the topic's start.
    for partition in shop.ends():
        offsets = [cut.get(partition, 0) for cut in cuts]
        assert offsets == sorted(offsets)
    shop.assert_logged_once()
    for snapshot in table.snapshots():
        rows = java.read(table.metadata_location, snapshot.snapshot_id)
        assert versions_in(rows) == shop.versions(shop.cut(snapshot))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("equality", "position"),
        ("equality", "vector"),
        ("position", "vector"),
        ("position", "equality"),
        ("vector", "rewrite"),
    ],
)
def test_a_quiet_table_is_converted_too(shop, java, old, new):
    shop.frazil.configure(defaults={"deletes": old})
    shop.sync(2)
    assert current_format(shop.load()) == old
    shop.frazil.configure(defaults={"deletes": new})
    shop.run()

    # A conversion may also leave no delete files at all.
    assert current_format(shop.load()) in (new, "rewrite")
    assert_same_rows(java.read(shop.load().metadata_location), shop.orders.table())
    assert shop.frazil.tables()[shop.table]["deletes"] == new


def test_vectors_upgrade_a_table_for_good(shop):
    shop.sync(2)
    shop.frazil.configure(defaults={"deletes": "vector"})
    assert "one-way" in shop.sync()
    assert shop.load().format_version == 3
    shop.assert_exact()

    before = shop.load().metadata_location
    shop.frazil.configure(defaults={"deletes": "position"})
    shop.change()
    refusal = shop.frazil.run("--from-file", shop.dump, status=None)
    assert refusal.returncode in (1, 2)
    assert "version 3" in refusal.stderr
    assert shop.load().metadata_location == before


@pytest.mark.parametrize("deletes", ["vector", "equality", "rewrite"])
def test_a_table_keeps_its_format_when_none_is_set(shop, java, deletes):
    shop.change()
    shop.frazil.run("--from-file", shop.dump, "--deletes", deletes)
    shop.sync()
    assert current_format(shop.load()) == deletes
    assert_same_rows(java.read(shop.load().metadata_location), shop.orders.table())
