"""Spark's procedures and a DELETE, against a table that Frazil is writing."""

import datetime
import re

import pytest

from bed.jobs.load import under_load
from bed.readers.spark import spark_on, start_spark
from bed.sources.orders import START, assert_same_rows
from bed.tables.stored import COMPACT

LOST_A_RACE = re.compile("ValidationException|CommitFailedException|Cannot commit|SQLITE_BUSY")
ROWS = 1000
# The DELETE matches only versions from the source's snapshot, so its outcome does not depend on when Spark reads.
FIRST_ROWS_END = (START + datetime.timedelta(milliseconds=ROWS)).replace(tzinfo=datetime.UTC)


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    session = start_spark(tmp_path_factory.mktemp("spark"))
    yield session
    session.stop()


def execute(session, load, statement):
    """Spark gives up when rows of its files change meanwhile, so the load turns to inserts after a lost race."""
    for attempts_left in reversed(range(10)):
        try:
            result = session.sql(statement).collect()
            break
        except Exception as error:
            if not (attempts_left and LOST_A_RACE.search(f"{type(error).__name__} {error}")):
                raise
            load.inserts_only = True
            load.wait_for_more()
    load.inserts_only = False
    for _ in range(2):
        load.wait_for_more()
    return result


@pytest.mark.parametrize("deletes", ["position", "vector"])
def test_spark_maintains_and_changes_a_table_under_load(shop, orders, kafka, java, spark, deletes):
    properties = {"write.delete.mode": "merge-on-read", "write.delete.isolation-level": "snapshot"}
    shop.frazil.configure(defaults={"deletes": deletes, "properties": properties}, commit={"interval": "1s"})
    session, table = spark_on(spark, shop.frazil.warehouse), f"frazil.{shop.table}"
    # Spark takes long over its first query; the load need not run meanwhile.
    session.sql("SELECT sum(id) FROM range(10)").collect()

    with under_load(shop, kafka, ROWS) as load:
        load.wait_for_more()
        options = "options => map('rewrite-all', 'true')"
        [done] = execute(session, load, f"CALL frazil.system.rewrite_data_files(table => '{table}', {options})")
        assert done.rewritten_data_files_count > 1

        execute(session, load, f"DELETE FROM {table} WHERE id % 3 = 0 AND updated_at <= '{FIRST_ROWS_END}'")
        target = orders.current()["snapshot-id"]
        for _ in range(2):
            load.wait_for_more()
        [done] = execute(session, load, f"CALL frazil.system.rollback_to_snapshot('{table}', {target})")
        assert done.previous_snapshot_id != target
        orders.assert_one_vector_a_file()

        limits = "older_than => TIMESTAMP '2999-01-01 00:00:00', retain_last => 1"
        [done] = execute(session, load, f"CALL frazil.system.expire_snapshots(table => '{table}', {limits})")
        assert done.deleted_data_files_count > 0

    source = shop.orders.table()
    kept = [row["id"] % 3 != 0 or row["updated_at"] > FIRST_ROWS_END for row in source.to_pylist()]
    assert not all(kept)
    assert_same_rows(java.read(orders.location()), source.filter(kept))
    orders.maintain(COMPACT)
    assert_same_rows(session.table(table).toArrow(), source.filter(kept))
    orders.assert_one_vector_a_file()
