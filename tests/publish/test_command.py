"""Settings that cannot be exact, and `frazil publish` on tables that Frazil did not write."""

import pyarrow as pa
import pytest
from pyiceberg.types import LongType

from bed.readers import engines
from bed.tables.lake import assert_same

ROWS = pa.table({"id": pa.array([1, 2, 3], pa.int32()), "region": ["north east", "a/b", None]})


@pytest.fixture
def theirs(shop):
    """A partitioned table of PyIceberg's, whose paths hold escapes."""
    shop.catalog.create_namespace("other")
    table = shop.catalog.create_table("other.t", ROWS.schema)
    table.update_spec().add_identity("region").commit()
    table.append(ROWS)
    return table


@pytest.mark.parametrize(
    ("format", "deletes", "advice"),
    [
        ("delta", "equality", '"vector"'),
        *(("hudi", other, '"rewrite"') for other in ("equality", "position", "vector")),
    ],
)
def test_an_inexact_combination_names_the_format_to_use(shop, orders, format, deletes, advice):
    orders.set(publish=[format], deletes=deletes)
    shop.change()
    assert advice in shop.run(status=2)


def test_readers_turn_publishing_on(shop, orders):
    orders.set(readers=["databricks", "deltalake", "hudi"])
    shop.sync(2)
    assert orders.status()["deletes"] == "rewrite"
    orders.assert_delta()
    orders.assert_hudi()


@pytest.mark.parametrize(("format", "read"), [("delta", engines.read_deltalake), ("hudi", engines.read_hudi)])
def test_a_table_of_someone_elses(frazil, theirs, format, read):
    def publish_and_compare():
        uri = frazil.call("publish", "other.t", "--to", format).stdout.split()[-1]
        assert_same(read(uri), theirs.refresh().scan().to_arrow())

    publish_and_compare()
    assert_same(theirs.scan().to_arrow(), ROWS)
    theirs.delete("id = 2")
    theirs.update_schema().add_column("added", LongType()).commit()
    publish_and_compare()
    files = set(frazil.warehouse.rglob("*"))
    publish_and_compare()
    assert set(frazil.warehouse.rglob("*")) == files


def test_files_from_before_a_rename_are_refused(frazil, theirs):
    theirs.update_schema().rename_column("id", "key").commit()
    assert "other names or types" in frazil.call("publish", "other.t", "--to", "delta", status=1).stderr
    assert not list(frazil.warehouse.rglob("_delta_log"))


@pytest.mark.parametrize(
    ("column", "kind", "format", "reason"),
    [("at", pa.time64("us"), "delta", "has the type time"), ("a b", pa.int64(), "hudi", "only letters, digits and _")],
)
def test_a_column_that_the_format_lacks_is_refused(shop, column, kind, format, reason):
    rows = pa.table({column: pa.array([1], kind)})
    shop.catalog.create_namespace("other")
    shop.catalog.create_table("other.t", rows.schema).append(rows)
    assert reason in shop.frazil.call("publish", "other.t", "--to", format, status=1).stderr


@pytest.mark.parametrize(("deletes", "format"), [("equality", "delta"), ("position", "hudi")])
def test_deletes_that_the_format_cannot_carry_are_refused(shop, orders, deletes, format):
    orders.set(deletes=deletes)
    shop.sync(2)
    assert f"{deletes} deletes" in shop.frazil.call("publish", shop.table, "--to", format, status=1).stderr
    assert orders.status()["published"] == {}
