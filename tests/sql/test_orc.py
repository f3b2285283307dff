"""Iceberg tables of ORC files without field ids, as a migration from Hive leaves them."""

import datetime
import decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.orc
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table.name_mapping import create_mapping_from_schema
from pyiceberg.typedef import Record

from bed import readers
from bed.jobs.sink import ITEMS, assert_mentions
from sql.shell import assert_same


@pytest.fixture
def migrate(catalog):
    """The file lacks the partition column `place`."""

    def migrate(rows, schema=None, **options):
        catalog.create_namespace("shop_public")
        schema = (schema or rows.schema).append(pa.field("place", pa.string()))
        table = catalog.create_table(ITEMS, schema, properties={"format-version": "1"})
        table.update_spec().add_identity("place").commit()
        path = Path(table.location().removeprefix("file://")) / "000000_0"
        pyarrow.orc.write_table(rows, path, **options)
        file = DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=path.as_uri(),
            file_format=FileFormat.ORC,
            partition=Record("eu"),
            record_count=len(rows),
            file_size_in_bytes=path.stat().st_size,
        )
        file.spec_id = table.spec().spec_id
        with table.transaction() as transaction:
            mapping = create_mapping_from_schema(table.schema()).model_dump_json()
            transaction.set_properties({"schema.name-mapping.default": mapping})
            with transaction.update_snapshot().fast_append() as append:
                append.append_data_file(file)
        return table, path

    return migrate


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy", "zstd"])
def test_each_type_is_queried_after_a_rename(sql, migrate, compression):
    rows = pa.table(
        {
            "small": pa.array([-128, None], pa.int8()),
            "price": [decimal.Decimal("12.30"), None],
            "seen": [datetime.datetime(2026, 1, 31, 12, 0, 0, 123456), None],
            "day": [datetime.date(1999, 12, 31), None],
            "bytes": [b"\0\xff", None],
            "point": [{"x": 1.5, "tags": ["a", None]}, None],
            "counts": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int64())),
        }
    )
    table, _ = migrate(rows, compression=compression)
    table.update_schema().rename_column("small", "renamed").commit()
    expected = rows.rename_columns({"small": "renamed"}).append_column("place", pa.array(["eu"] * 2))
    assert_same(sql.arrow(f"SELECT * FROM {ITEMS}"), expected)
    assert sql.rows(f"SELECT place FROM {ITEMS}") == [("eu",)] * 2


@pytest.mark.parametrize("deletes", ["position", "vector", "equality", "rewrite"])
def test_it_is_taken_over_and_compacted_to_parquet(sql, sink, source, migrate, java, deletes):
    ids = range(30_000)
    migrate(pa.table({"id": pa.array(ids, pa.int32()), "v": [f"v{id}" for id in ids]}), stripe_size=1024)
    sink.set(adopt=True, deletes=deletes)
    sink.feed(source.update(id=1, v="ours"), source.delete(id=20_000))
    expected = {id: f"v{id}" for id in ids if id != 20_000} | {1: "ours"}
    assert dict(sql.rows(f"SELECT id, v FROM {ITEMS}")) == expected
    sink.frazil.call("maintain", ITEMS)
    assert FileFormat.ORC not in {entry.data_file.file_format for entry in readers.live_entries(sink.table())}
    rows = readers.rows(java.read(sink.table().metadata_location), "id")
    assert rows == [{"id": id, "v": v, "place": None if id == 1 else "eu"} for id, v in expected.items()]


def test_nanoseconds_are_cut_off(sql, migrate):
    migrate(pa.table({"seen": pa.array([1_999], pa.timestamp("ns"))}), pa.schema({"seen": pa.timestamp("us")}))
    assert sql.value(f"SELECT seen FROM {ITEMS}") == datetime.datetime(1970, 1, 1, microsecond=1)


def test_columns_that_only_their_order_names_are_not_read_as_nulls(sql, migrate):
    migrate(pa.table({"_col0": [1]}), pa.schema({"id": pa.int64()}))
    assert_mentions(sql.refusal(f"SELECT * FROM {ITEMS}", 1), "_col0", "name mapping")


def test_a_damaged_file_is_named(sql, migrate):
    _, path = migrate(pa.table({"id": [1]}))
    path.write_bytes(bytes(path.stat().st_size))
    assert_mentions(sql.refusal(f"SELECT * FROM {ITEMS}", 1), path.name)
