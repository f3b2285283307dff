"""The queries of docs/transactions.md, on a lake whose orders are ahead of its newest point."""

import re

import pytest

from bed.cache import CHECKOUT
from bed.readers.spark import spark_on
from bed.readers.trino import Trino
from transactions.shop import LINES, ORDERS, POINTS, Shop

SPARK, TRINO, DUCKDB = re.findall(r"(?s)```(?:python|sql)\n(.*?)```", (CHECKOUT / "docs/transactions.md").read_text())
AT_THE_POINT = {"orders": 2, "lines": 4}


@pytest.fixture
def locations(sink):
    shop = Shop(sink)
    sink.feed(shop.order(1))
    sink.feed(shop.order(2))
    sink.configure(transactions={"topics": []})
    sink.feed(shop.order(3))
    assert shop.ids()[0] == [1, 2, 3]
    return {name: sink.table(name).metadata_location for name in (POINTS, ORDERS, LINES)}


def test_duckdb(duckdb, locations):
    script = DUCKDB
    for name, location in locations.items():
        script = script.replace(f"{name.partition('.')[2].upper()}_METADATA", location)
    assert duckdb.execute(script).to_arrow_table().to_pylist() == [AT_THE_POINT]


@pytest.mark.usefixtures("locations")
def test_spark(spark, sink):
    names = {"spark": spark_on(spark, sink.frazil.local_warehouse())}
    exec(SPARK.replace("lake.", "frazil."), names)
    assert names["totals"].first().asDict() == AT_THE_POINT


@pytest.mark.full
def test_trino(tmp_path, locations):
    first, second, _ = TRINO.split(";")
    with Trino(tmp_path / "trino") as trino:
        for name, location in locations.items():
            trino.register(name, location)
        for row in trino.query(first):
            second = second.replace(f"{row['table'].partition('.')[2].upper()}_SNAPSHOT", str(row["snapshot_id"]))
        assert trino.query(second) == [AT_THE_POINT]
