"""`frazil translate` on Delta tables that delta-rs writes. Spark's tables are in test_spark.py."""

import datetime
import decimal
import json
import random
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from bed import readers
from bed.jobs.sink import assert_mentions
from bed.process import Process
from bed.readers import engines
from bed.servers.s3 import BUCKET
from sql import samples
from sql.shell import assert_same
from sql.translation import TABLE, Translation, files_in


@pytest.fixture
def translation(frazil, tmp_path):
    return Translation(frazil, tmp_path / "a lake")


def append(translation, *ids, **options):
    rows = pa.table({"id": ids, "place": pa.array([["a b/c", None, "é=%"][id % 3] for id in ids], pa.string())})
    write_deltalake(translation.source, rows, **{"mode": "append", "partition_by": ["place"]} | options)


def rows_of(translation, version=None):
    return DeltaTable(translation.source, version=version).to_pyarrow_table(engine="datafusion")


def test_each_new_version_becomes_a_snapshot(translation):
    append(translation, 0, 1, 2)
    append(translation, 3)
    assert_mentions(translation.run(), "version 1", "1 new snapshot")
    translation.assert_rows(rows_of(translation))
    location = translation.location()
    assert_mentions(translation.run(), "0 new snapshots")
    assert translation.location() == location

    DeltaTable(translation.source).delete("id = 1")
    DeltaTable(translation.source).create_checkpoint()
    more = pa.table({"id": [4], "place": ["d"], "added": [[1, 2]]})
    write_deltalake(translation.source, more, mode="append", schema_mode="merge")
    DeltaTable(translation.source).optimize.compact()
    translation.run()
    translation.assert_rows(rows_of(translation))
    assert translation.versions() == ["1", "2", "3", "4"]
    for snapshot in translation.table().snapshots():
        expected = rows_of(translation, int(snapshot.summary["frazil.translated-version"]))
        assert_same(readers.read_pyiceberg(translation.location(), snapshot.snapshot_id), expected)


def test_a_version_whose_files_are_gone_is_skipped(translation):
    append(translation, 0)
    translation.run()
    append(translation, 1)
    append(translation, 2, mode="overwrite")
    DeltaTable(translation.source).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert_mentions(translation.run(), "version 1 gets no snapshot")
    translation.assert_rows(rows_of(translation))


@pytest.mark.parametrize("partition_by", [[], ["n"]])
def test_statistics_prune_and_lose_no_row(sql, translation, partition_by):
    for number in range(6):
        write_deltalake(translation.source, samples.batch(number), mode="append", partition_by=partition_by)
    translation.run()
    samples.assert_filters_agree(sql, TABLE, rows_of(translation))
    assert len(translation.table().scan("id = 204").plan_files()) == 1 + len(partition_by)


def test_partition_values_of_each_type(translation, java):
    values = {
        "flag": True,
        "n": -5,
        "day": datetime.date(1969, 12, 31),
        "seen": datetime.datetime(2026, 1, 31, 12, 0, 0, 5, datetime.UTC),
        "price": decimal.Decimal("12.30"),
    }
    rows = pa.Table.from_pylist([{"id": 1, **values}, {"id": 2}])
    write_deltalake(translation.source, rows, partition_by=list(values))
    translation.run()
    assert_same(java.read(translation.location()), rows)


def test_a_kill_at_any_moment_is_harmless(translation, tmp_path):
    rng, kills = random.Random(1), 0
    append(translation, 0)
    translation.run()
    for id in range(1, 40):
        append(translation, id)
    while len(done := translation.versions()) < 40:
        with Process(translation.frazil.command("translate", translation.source, TABLE), tmp_path / "log") as process:
            while process.running() and translation.versions() == done:
                time.sleep(0.002)
            time.sleep(rng.random() / 50)
            kills += process.running()
        translation.assert_rows(rows_of(translation, int(translation.versions()[-1])))
    assert kills
    assert translation.versions() == [str(version) for version in range(40)]


def test_two_watchers_follow_the_table_and_its_mirror(translation, frazil, tmp_path):
    frazil.configure(mirror_catalogs={"analysts": {"uri": f"sqlite:///{tmp_path}/mirror.db"}})
    append(translation, 0)
    translation.run()
    command = frazil.command("translate", translation.source, TABLE, "--watch", "--interval", "50ms")
    with Process(command, tmp_path / "one.log") as one, Process(command, tmp_path / "other.log") as other:
        for id in range(1, 10):
            append(translation, id)
            one.wait_until(lambda id=id: str(id) in translation.versions(), f"version {id}")
        mirror = SqlCatalog("frazil", uri=f"sqlite:///{tmp_path}/mirror.db")
        one.wait_until(lambda: mirror.load_table(TABLE).metadata_location == translation.location(), "the mirror")
        assert (one.stop(), other.stop()) == (0, 0)
        assert "Z  INFO " in one.output()
    assert translation.versions() == [str(version) for version in range(10)]
    translation.assert_rows(rows_of(translation))


def test_maintenance_expires_snapshots_and_leaves_the_sources_files(translation, frazil):
    for id in range(12):
        append(translation, 3 * id, mode="overwrite" if id == 3 else "append")
        translation.run()
    before = files_in(translation.source)
    frazil.configure(history={"min_age": "0s", "max_age": "0s", "max_snapshots": 1})
    frazil.call("maintain", TABLE)
    assert files_in(translation.source) == before
    assert translation.versions() == ["11"]
    translation.assert_rows(rows_of(translation))
    assert translation.table().properties["gc.enabled"] == "false"


def test_it_is_published_as_hudi_after_each_run(translation, frazil):
    frazil.configure(defaults={"publish": ["hudi"], "deletes": "rewrite"})
    append(translation, 0, 1, 2)
    for change in lambda: None, lambda: append(translation, 3), lambda: DeltaTable(translation.source).delete("id = 1"):
        change()
        translation.run()
        assert_same(engines.read_hudi(f"{translation.table().location()}/hudi"), rows_of(translation))
        translation.assert_rows(rows_of(translation))


def test_a_table_on_s3(frazil, translation, s3):
    uri, rows = f"s3://{BUCKET}/translated/source", pa.table({"id": [1, 2], "place": ["a b", "c%"]})
    write_deltalake(uri, rows, partition_by=["place"], storage_options=engines.storage_options(s3))
    frazil.configure(catalog={"properties": s3.properties()})
    frazil.call("translate", uri, TABLE)
    assert_same(readers.read_pyiceberg(translation.location(), properties=s3.properties()), rows)


def change_type(translation, column, kind):
    """As type widening does."""
    log = translation.source / "_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    [metadata] = [action for action in actions if "metaData" in action]
    schema = json.loads(metadata["metaData"]["schemaString"])
    next(field for field in schema["fields"] if field["name"] == column)["type"] = kind
    metadata["metaData"]["schemaString"] = json.dumps(schema)
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text(json.dumps(metadata))


def test_a_type_widens_only_as_iceberg_allows(translation):
    write_deltalake(translation.source, pa.table({"n": pa.array([1], pa.int32())}))
    translation.run()
    change_type(translation, "n", "long")
    translation.run()
    translation.assert_rows(pa.table({"n": [1]}))
    change_type(translation, "n", "double")
    assert_mentions(translation.refusal(), '"n" as double', "Int32")


def test_what_cannot_be_carried_is_refused_before_anything_is_written(translation):
    assert_mentions(translation.refusal(2), "no Delta Lake or Hudi table")
    with_id = pa.schema([pa.field("a", pa.int64(), metadata={"PARQUET:field_id": "7"})])
    write_deltalake(translation.source, pa.table({"a": [1]}))
    [file] = translation.source.glob("*.parquet")
    plain = file.read_bytes()
    pq.write_table(pa.table({"a": [1]}, with_id), file)
    commit = translation.source / "_delta_log" / f"{0:020}.json"
    commit.write_text(commit.read_text().replace(f'"size":{len(plain)}', f'"size":{file.stat().st_size}'))
    assert_mentions(translation.refusal(), file.name, "field id")

    append(translation, 1, mode="overwrite", schema_mode="overwrite")
    translation.run()
    append(translation, 2)
    append(translation, 3, mode="overwrite", schema_mode="overwrite", partition_by=[])
    assert_mentions(translation.refusal(), "partition columns", "new table")


def test_no_other_table_is_written_over(translation, frazil, catalog, sink, source, tmp_path):
    append(translation, 0)
    catalog.create_table("lake.theirs", pa.schema({"id": pa.int64()}))
    assert_mentions(frazil.call("translate", translation.source, "lake.theirs", status=2).stderr, "no translation")
    translation.run()
    other = Translation(frazil, frazil.warehouse / "lake" / "inside")
    append(other, 1)
    assert_mentions(other.run(status=2), "translated from")
    assert_mentions(frazil.call("translate", other.source, "lake.inside", status=2).stderr, "overlap")
    sink.set(TABLE, topics=[source.topic], adopt=True)
    assert_mentions(sink.feed(source.insert(id=1, v="a"), status=2), "frazil translate")
