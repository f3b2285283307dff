"""Further catalogs list the table, and follow its commits."""

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from bed.servers.s3 import BUCKET
from bed.sources.orders import COLUMNS, assert_same_rows


@pytest.fixture
def second(shop):
    uri = f"sqlite:///{shop.frazil.directory}/second.db"
    shop.frazil.configure(mirror_catalogs={"second": {"uri": uri, "name": "second"}})
    return SqlCatalog("second", uri=uri, warehouse=(shop.frazil.directory / "second").as_uri())


def assert_follows(shop, orders, catalog):
    for _ in range(2):
        shop.sync()
        table = catalog.load_table(shop.table)
        assert table.metadata_location == orders.status()["metadata_location"]
        assert_same_rows(table.scan().to_arrow(), shop.orders.table())


def test_a_sql_catalog(shop, orders, second):
    assert_follows(shop, orders, second)


def test_a_rest_catalog(shop, orders, s3, rest):
    catalog = {"warehouse": f"s3://{BUCKET}/{shop.name}", "properties": s3.properties()}
    shop.frazil.configure(catalog=catalog, mirror_catalogs={"rest": {"uri": rest.url, "warehouse": shop.name}})
    assert_follows(shop, orders, rest.client(shop.name))


def test_glue_lists_all_three_formats(shop, orders, glue):
    mirror = {"type": "glue", "properties": glue.properties(), "formats": ["iceberg", "delta", "hudi"]}
    shop.frazil.configure(mirror_catalogs={"aws": mirror})
    orders.set(publish=["delta", "hudi"])
    shop.sync(2)
    assert glue.table(shop.table)["Parameters"]["metadata_location"] == orders.status()["metadata_location"]
    for format in ("delta", "hudi"):
        entry = glue.table(f"{shop.table}_{format}")
        assert entry["Parameters"]["spark.sql.sources.provider"] == format
        assert entry["StorageDescriptor"]["Location"] == orders.uri(format)
        assert [column["Name"] for column in entry["StorageDescriptor"]["Columns"]] == COLUMNS.names


def test_another_table_of_that_name_is_left_alone(shop, second):
    second.create_namespace(shop.table.split(".")[0])
    theirs = second.create_table(shop.table, COLUMNS).metadata_location
    assert "is another table" in shop.sync(status=1)
    assert second.load_table(shop.table).metadata_location == theirs
    shop.assert_exact()


def test_only_the_listed_tables(shop, second):
    shop.frazil.configure(mirror_catalogs={"second": {"tables": ["some.other"]}})
    shop.sync()
    assert not second.table_exists(shop.table)
