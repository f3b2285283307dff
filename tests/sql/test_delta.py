"""Delta tables in SQL, as delta-rs and Frazil write them."""

import datetime
import decimal
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

from bed.jobs.sink import ITEMS, assert_mentions
from bed.servers.s3 import BUCKET
from bed.tables.lake import Lake
from sql import samples
from sql.shell import assert_same

DAY = 86_400


@pytest.fixture
def visits(tmp_path):
    """Five versions, a day apart, in a directory whose name needs escaping."""
    path = tmp_path / "a lake é" / "visits"
    rows = pa.table({"id": [1, 2, 3], "place": ["a b/c", None, "é=%"], "v": ["x", "y", "z"]})
    write_deltalake(path.as_uri(), rows, partition_by=["place"], configuration={"delta.enableChangeDataFeed": "true"})
    table = DeltaTable(path.as_uri())
    table.update({"v": "'changed'"}, predicate="id = 1")
    table.create_checkpoint()
    table.delete("id = 2")
    more = pa.table({"id": [4], "place": ["d"], "v": ["w"], "added": [[1, 2]]})
    write_deltalake(table, more, mode="append", schema_mode="merge")
    table.delete("id = 3")
    for version in range(5):
        os.utime(path / "_delta_log" / f"{version:020}.json", (DAY * (20_000 + version),) * 2)
    return path


def test_each_version_equals_its_writers(sql, visits):
    for version in range(5):
        expected = DeltaTable(visits.as_uri(), version=version).to_pyarrow_table(engine="datafusion")
        time = datetime.datetime.fromtimestamp(DAY * (20_000.5 + version), datetime.UTC)
        for clause in f"VERSION AS OF {version}", f"TIMESTAMP AS OF timestamp '{time:%F %T}'":
            assert_same(sql.arrow(f"SELECT * FROM delta_scan('{visits}') FOR {clause}"), expected, clause)
        assert sql.value(f"SELECT count(*) FROM delta_scan('{visits}', version => {version})") == len(expected)
    assert_same(sql.arrow(f"SELECT * FROM lake_scan('{visits}')"), expected)
    assert sql.rows(f"SELECT place FROM delta_scan('{visits}') ORDER BY 1") == [("a b/c",), ("d",)]
    assert_mentions(sql.refusal(f"FROM delta_scan('{visits}') FOR VERSION AS OF 5", 1), "newest is 4")
    assert_mentions(sql.refusal(f"FROM delta_scan('{visits}') FOR TIMESTAMP AS OF '2001-01-01'", 1), visits.name)


def test_the_change_feed(sql, visits):
    query = "SELECT _commit_version, _change_type, id, v FROM changes('{}', {}) ORDER BY 1, 2 DESC"
    expected = [(1, "update_preimage", 1, "x"), (1, "update_postimage", 1, "changed"), (2, "delete", 2, "y")]
    assert sql.rows(query.format(visits, "0, 2")) == expected
    assert sql.rows(query.format(visits, "3")) == [(4, "delete", 3, "z")]
    assert sql.rows(query.format(visits, "4")) == []
    assert sql.value(f"SELECT count(*) FROM changes('{visits}', until => 0)") == 3


def test_versions_files_and_partitions_are_tables(sql, visits):
    operations = sql.rows(f"SELECT snapshot_id, operation FROM snapshots('{visits}')")
    assert operations == list(enumerate(["WRITE", "UPDATE", "DELETE", "WRITE", "DELETE"]))
    assert sql.value(f"SELECT count(*) FROM files('{visits}') FOR VERSION AS OF 0") == 3
    assert sql.rows(f"SELECT partition, record_count FROM partitions('{visits}')") == [
        ("place=a b/c", 1),
        ("place=d", 1),
    ]


def test_timestamps_as_spark_stores_them_reach_the_year_9999(sql, tmp_path):
    rows = pa.table({"until": [datetime.datetime(year, 12, 31, tzinfo=datetime.UTC) for year in (1, 2026, 9999)]})
    write_deltalake(tmp_path / "t", rows, configuration={"delta.enableChangeDataFeed": "true"})
    [file], commit = (tmp_path / "t").glob("*.parquet"), tmp_path / "t" / "_delta_log" / f"{0:020}.json"
    size = file.stat().st_size
    pq.write_table(rows, file, use_deprecated_int96_timestamps=True)
    commit.write_text(commit.read_text().replace(f'"size":{size}', f'"size":{file.stat().st_size}'))
    for function in "delta_scan", "changes":
        assert_same(sql.arrow(f"SELECT until FROM {function}('{tmp_path}/t') WHERE until > '2000-01-01'"), rows[1:])


def test_an_empty_partition_value_is_null_in_filters_too(sql, tmp_path):
    write_deltalake(tmp_path / "t", pa.table({"id": [1, 2, 3], "p": ["", "a", None]}), partition_by=["p"])
    assert sql.rows(f"SELECT id FROM delta_scan('{tmp_path}/t') WHERE p IS NULL ORDER BY id") == [(1,), (3,)]


def test_types(sql, tmp_path):
    rows = pa.table(
        {
            "small": pa.array([-128, None], pa.int8()),
            "price": [decimal.Decimal("12.30"), None],
            "local": [datetime.datetime(1, 1, 1), None],
            "bytes": [b"\0\xff", None],
            "point": [{"x": 1.5, "tags": ["a", None]}, None],
            "counts": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int16())),
        }
    )
    write_deltalake(tmp_path / "t", rows)
    assert_same(sql.arrow(f"SELECT * FROM delta_scan('{tmp_path}/t')"), rows)


@pytest.mark.parametrize("partition_by", [[], ["n"]])
def test_pruning_loses_no_row(sql, tmp_path, partition_by):
    batches, settings = [samples.batch(number) for number in range(6)], WriterProperties(max_row_group_size=10)
    for rows in batches:
        write_deltalake(tmp_path / "t", rows, mode="append", partition_by=partition_by, writer_properties=settings)
    table = f"delta_scan('{tmp_path}/t')"
    samples.assert_filters_agree(sql, table, pa.concat_tables(batches))
    assert sql.planned(f"SELECT name FROM {table} WHERE id = 203 AND n IS NULL", "files") == 1


def test_an_unknown_feature_is_refused_by_name(sql, visits):
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": ["hovering"],
        "writerFeatures": ["hovering"],
    }
    (visits / "_delta_log" / f"{5:020}.json").write_text(json.dumps({"protocol": protocol}))
    assert_mentions(sql.refusal(f"SELECT * FROM delta_scan('{visits}')", 1), "hovering")


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_a_published_table_with_deletion_vectors_joins_its_original(request, sql, sink, source, frazil, storage):
    items = Lake(frazil, ITEMS)
    items.set(publish=["delta"], deletes="vector")
    sink.configure(maintenance={"compact": False})
    if storage == "s3":
        properties = request.getfixturevalue("s3").properties()
        sink.configure(catalog={"warehouse": f"s3://{BUCKET}/queried", "properties": properties})
    sink.feed(source.insert(id=id, v=f"v{id}") for id in range(10_000))
    sink.feed(source.update(id=1, v="changed"), source.delete(id=9000))
    delta = f"delta_scan('{items.uri('delta')}')"
    expected = {id: f"v{id}" for id in range(10_000) if id != 9000} | {1: "changed"}
    assert dict(sql.rows(f"SELECT id, v FROM {delta}")) == expected
    assert sql.value(f"SELECT count(*) FROM {delta} JOIN {ITEMS} USING (id, v)") == len(expected)
    assert sql.value(f"SELECT count(*) FROM lake_scan('{items.uri('delta')}')") == len(expected)
