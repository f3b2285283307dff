"""Hudi tables in SQL, as Frazil publishes them. Those that Spark writes are in test_spark.py."""

import pytest

from bed.jobs.sink import ITEMS, assert_mentions
from bed.readers import engines
from bed.servers.s3 import BUCKET
from bed.tables.lake import Lake
from sql.shell import assert_same


@pytest.fixture
def published(sink, frazil):
    items = Lake(frazil, ITEMS)
    items.set(publish=["hudi"], deletes="rewrite")
    return items


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_each_instant_has_its_snapshots_rows(request, sql, sink, source, published, storage):
    s3 = request.getfixturevalue("s3") if storage == "s3" else None
    if s3:
        sink.configure(catalog={"warehouse": f"s3://{BUCKET}/hudi-queried", "properties": s3.properties()})
    sink.feed(source.insert(id=1, v="a"), source.insert(id=2, v="b"))
    sink.feed(source.update(id=1, v="c"))
    sink.feed(source.delete(id=2))
    uri = published.uri("hudi")
    assert_same(sql.arrow(f"SELECT * FROM lake_scan('{uri}')"), engines.read_hudi(uri, s3))
    instants = sql.rows(f"SELECT snapshot_id, committed_at FROM snapshots('{uri}')")
    for (instant, time), rows in zip(instants, [{1: "a", 2: "b"}, {1: "c", 2: "b"}, {1: "c"}], strict=True):
        for clause in f"VERSION AS OF {instant}", f"TIMESTAMP AS OF '{time.isoformat()}'":
            assert dict(sql.rows(f"SELECT id, v FROM hudi_scan('{uri}') FOR {clause}")) == rows
    assert sql.rows(f"SELECT record_count, file_count FROM partitions('{uri}')") == [(1, 1)]


def test_what_cannot_be_read_is_named(sql, sink, source, published):
    sink.feed(source.insert(id=1, v="a"))
    root = published.root() / "hudi"
    query = f"SELECT * FROM hudi_scan('{root}')"
    assert_mentions(sql.refusal(f"{query} FOR VERSION AS OF 5", 1), "no commit 5")
    assert_mentions(sql.refusal(f"{query} FOR TIMESTAMP AS OF '2001-01-01'", 1), "2001")
    assert_mentions(sql.refusal(f"SELECT * FROM changes('{root}')", 1), "populate.meta.fields")
    [file] = root.glob("*.parquet")
    file.unlink()
    assert_mentions(sql.refusal(query, 1), file.name, "is gone")
    properties = root / ".hoodie" / "hoodie.properties"
    properties.write_text(properties.read_text().replace("PARQUET", "HFILE"))
    assert_mentions(sql.refusal(query, 1), "HFILE")
